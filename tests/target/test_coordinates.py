"""Latents at the edge of their support, angles, and densities with only a forward derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, model_error, tolerated, z_chains
from scipy import special, stats

import probprim as pp
from probprim import inference


@pytest.mark.slow
def test_every_empty_class_of_a_sparse_dirichlet_is_alike():
    def model():
        p = pp.sample("p", dist.Dirichlet(jnp.full(5, 0.1)))
        pp.sample("counts", dist.Multinomial(13, p), obs=[9, 0, 4, 0, 0])

    with tolerated("diverged"):
        draws = inference.mcmc(model, num_samples=2000)(KEY).samples["p"]
    is_tiny = draws[..., [1, 3, 4]] < 1e-10
    assert z_chains(is_tiny, stats.beta.cdf(1e-10, 0.1, 13.4)) < MAX_Z < z_chains(is_tiny, 0.03)


@pytest.mark.parametrize(
    ("d", "exact"),
    [
        (
            dist.Beta(0.01, 0.02),
            lambda x: 0.01 * x - 0.03 * np.logaddexp(0, x) - special.betaln(0.01, 0.02),
        ),
        (
            dist.Dirichlet(jnp.array([0.01, 0.02])),
            lambda x: 0.01 * x - 0.03 * np.logaddexp(0, x) - special.betaln(0.01, 0.02),
        ),
        (dist.Gamma(0.01, 1e-6), lambda x: stats.loggamma.logpdf(x + np.log(1e-6), 0.01)),
    ],
)
def test_the_density_of_the_coordinates_is_exact_where_the_value_is_rounded(d, exact):
    target = pp.unconstrain(lambda: pp.sample("x", d))()
    x = np.array(
        [-500.0, -90.0, -20.0, 0.5, 14.0, *[20.0, 500.0] * (d.support != dist.constraints.positive)]
    )
    values, slopes = jax.vmap(jax.value_and_grad(target.log_density))(x[:, None])
    close((values, slopes[:, 0]), (exact(x), (exact(x + 1e-4) - exact(x - 1e-4)) / 2e-4), 1e-4)


def test_a_simplex_has_the_coordinates_that_saved_runs_use():
    target, x = (
        pp.unconstrain(lambda: pp.sample("p", dist.Dirichlet(jnp.ones(4))))(),
        jnp.array([0.3, -2.0, 1.0]),
    )
    close(target.constrain(x)["p"], dist.biject_to(dist.constraints.simplex)(x))


BEARINGS = np.array([3.0, -3.05, 2.9, -2.8, 3.1])


def bearing(prior, y=BEARINGS):
    pp.sample("y", dist.VonMises(pp.sample("angle", prior), 10.0), obs=y)


def exact_sine(prior_concentration):
    """The mean of the angle's sine, and the log evidence."""
    pull = 10 * np.exp(1j * BEARINGS).sum() + prior_concentration
    log_evidence = np.log(special.i0(abs(pull)) / special.i0(prior_concentration))
    sine = special.i1(abs(pull)) / special.i0(abs(pull)) * np.sin(np.angle(pull))
    return sine, log_evidence - 5 * np.log(2 * np.pi * special.i0(10))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "kappa"), [(dist.VonMises(0.0, 0.5), 0.5), (dist.Uniform(-np.pi, np.pi), 0.0)]
)
def test_every_chain_crosses_the_ends_of_an_angle(prior, kappa, tmp_path):
    model = functools.partial(bearing, prior)
    posterior = inference.mcmc(model)(KEY)
    angles, (sine, log_evidence) = posterior.samples["angle"], exact_sine(kappa)
    assert (np.abs((angles > 0).mean(1) - 0.55) < 0.2).all()
    assert z_chains(np.sin(angles), sine) < MAX_Z < z_chains(np.sin(angles), sine + 0.05)
    found = inference.evidence(posterior)(KEY)
    assert abs(found.log_evidence - log_evidence) < MAX_Z * found.error
    posterior.save(tmp_path / "run")
    with tolerated(*TOO_SHORT):
        more = inference.resume(model, num_samples=10)(inference.load(tmp_path / "run"))
    assert more.samples["angle"].shape == (4, 1010)


@pytest.mark.slow
def test_other_algorithms_see_both_sides_of_an_angle():
    model, (sine, log_evidence) = (
        functools.partial(bearing, dist.VonMises(0.0, 0.5)),
        exact_sine(0.5),
    )
    particles = inference.smc(model, num_particles=4000)(KEY)
    with tolerated("k-hat"):
        fit = inference.vi(model)(KEY)
    for angles in (particles.samples["angle"], fit.sample(KEY, 4000)["angle"]):
        assert abs(np.sin(angles).mean() - sine) < 0.015
    assert abs(particles.log_evidence - log_evidence) < 0.15 and abs(fit.elbo - log_evidence) < 0.15
    with model_error("'angle'", "plane"):
        fit.log_prob({"angle": 3.0})
    assert inference.geweke(model, inference.mala(), num_chains=1000, num_steps=10)(KEY).passed


def test_a_uniform_latent_is_an_angle_only_if_the_density_has_its_period():
    def model(period):
        hour = pp.sample("hour", dist.Uniform(0, 24))
        pp.sample("y", dist.Normal(jnp.cos(2 * jnp.pi * (hour - 3) / period)), obs=0.3)

    assert pp.unconstrain(model)(24.0).angles == ("hour",)
    assert pp.unconstrain(model)(30.0).size == pp.unconstrain(model, angles=())(24.0).size == 1


def cube_root(x):
    def improve(state):
        return state[0] - (state[0] ** 3 - x) / (3 * state[0] ** 2), state[0]

    return jax.lax.while_loop(lambda s: jnp.abs(s[0] - s[1]) > 1e-5, improve, (x + 1, x))[0]


def solved(root):
    pp.sample("y", dist.Normal(root(pp.sample("x", dist.LogNormal())), 0.2), obs=[1.4, 1.7])


@pytest.mark.slow
def test_a_solver_in_a_while_loop_is_differentiated_forwards():
    model, closed = (functools.partial(solved, root) for root in (cube_root, jnp.cbrt))
    close(*(jax.grad(pp.log_density(one))({"x": 2.0}) for one in (model, closed)), 1e-4)
    close(*(inference.laplace(one)(KEY).params for one in (model, closed)), 1e-3)
    logs = np.linspace(-2, 4, 2000)
    heights = stats.norm.logpdf([[1.4], [1.7]], np.exp(logs / 3), 0.2).sum(0) - logs**2 / 2
    expected, draws = (
        logs @ special.softmax(heights),
        np.log(inference.mcmc(model)(KEY).samples["x"]),
    )
    assert z_chains(draws, expected) < MAX_Z < z_chains(draws, expected + 0.1)
    assert abs(inference.vi(model, check=False)(KEY).params.loc[0] - expected) < 0.05
