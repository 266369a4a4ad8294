import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains, z_normal, z_of_ranks
from jax import lax
from jax.scipy import special
from jax.scipy.stats import norm
from scipy import integrate, stats

import probprim as pp
from probprim import inference

MATRIX = np.array([[2.0, 0.5, 0.0], [-1.0, 1.0, 0.3], [0.2, 0.0, 1.5]], "f")


def normal(name="x", shape=()):
    return pp.sample(name, dist.Normal(), sample_shape=shape)


def test_exp_of_a_normal_is_a_lognormal():
    d = pp.as_distribution(lambda m, s: jnp.exp(m + s * normal()))(0.5, 2.0)
    points, truth = np.array([-1.0, 0.0, 0.1, 3.0]), stats.lognorm(2.0, scale=np.exp(0.5))
    assert isinstance(d, dist.Distribution)
    close(d.log_prob(points), truth.logpdf(points))
    assert z_of_ranks(d.sample(KEY, (4000,)), truth) < MAX_Z
    assert d.support.lower_bound == 0
    assert np.isfinite(jax.grad(d.log_prob)(-1.0))


def recursion(x):
    def step(carry, noise):
        last, variance = carry
        variance = 0.3 + 0.2 * last**2 + 0.5 * variance
        new = 0.5 * last + jnp.sqrt(variance) * noise
        return (new, variance), new

    return lax.scan(step, (0.0, 1.0), x)[1]


def coupling(x):
    first, rest = jnp.split(x, [1])
    return jnp.concatenate([rest * jnp.exp(first) + first**2, jnp.tanh(first)])


BIJECTIONS = {
    "sigmoid": jax.nn.sigmoid,
    "softplus": lambda x: 1 - jax.nn.softplus(2 * x),
    "cube": lambda x: jnp.sinh(x**3 / 4),
    "reciprocal": lambda x: 2 / jnp.sqrt(jnp.exp(x) ** 2),
    "power": lambda x: 2.0 ** jnp.expm1(x / 3) + 1,
    "probit": lambda x: special.logit(norm.cdf(x)),
    "matrix": lambda x: MATRIX @ x + 1,
    "rows": lambda x: jnp.tanh(x[None] @ MATRIX / 4)[0],
    "any affine map": lambda x: jnp.stack([x.sum(), x[0] - x[1], x[2] + x[2]]),
    "cumsum": lambda x: jnp.cumsum(jnp.exp(x))[::-1],
    "banana": lambda x: jnp.stack([x[0], x[1] + x[0] ** 2, x[2] * jnp.exp(x[1])]),
    "permutation": lambda x: x[np.array([2, 0, 1])].at[0].set(jnp.exp(x[2])),
    "coupling": coupling,
    "scan": recursion,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[] if x in ("scan", "banana") else pytest.mark.slow)
        for x in BIJECTIONS
    ],
)
def test_a_bijection_has_the_determinant_of_its_jacobian(name):
    fun, x = BIJECTIONS[name], jnp.array([0.3, -0.8, 1.1])
    d = pp.as_distribution(lambda: fun(normal(shape=3)))()
    log_det = jnp.linalg.slogdet(jax.jacfwd(fun)(x))[1]
    close(d.log_prob(fun(x)), norm.logpdf(x).sum() - log_det, 1e-4)
    assert d.support(d.sample(KEY, (100,))).all()


def by_cond():
    right = lambda: jnp.exp(pp.sample("b", dist.Normal(0.5)))  # noqa: E731
    return lax.cond(pp.sample("k", dist.Bernoulli(0.3)), right, lambda: 2 * normal("a"))


def by_where():
    a, b = normal("a"), pp.sample("b", dist.LogNormal(0.5))
    return jnp.where(pp.sample("k", dist.Bernoulli(0.3)), b, 2 * a)


def from_one_noise():
    x = normal()
    return jnp.where(pp.sample("k", dist.Bernoulli(0.3)), jnp.exp(0.5 + x), 2 * x)


@pytest.mark.parametrize(
    "model",
    [by_cond, *(pytest.param(x, marks=pytest.mark.slow) for x in (by_where, from_one_noise))],
)
@pytest.mark.parametrize("rows", [None, pytest.param(30, marks=pytest.mark.slow)])
def test_a_branch_makes_a_mixture(model, rows):
    y = np.linspace(-2, 3, 30)
    truth = np.log(0.3 * stats.lognorm(1, scale=np.exp(0.5)).pdf(y) + 0.7 * stats.norm(0, 2).pdf(y))
    if rows:
        whole = pp.as_distribution(lambda: jax.vmap(model, axis_size=rows)())()
        close(whole.log_prob(y), truth.sum(), 1e-4)
    else:
        close(pp.as_distribution(model)().log_prob(y), truth, 1e-4)


@pytest.mark.slow
def test_latents_that_are_not_fixed_are_summed_integrated_or_dropped():
    def classes():
        k = pp.sample("k", dist.Categorical(jnp.array([0.2, 0.8])), sample_shape=40)
        return jnp.array([-1.0, 2.0])[k] + jnp.array([0.5, 1.0])[k] * normal(shape=40)

    def shared():
        pp.sample("unused", dist.Cauchy())
        return jnp.exp(2 * normal("mean") + normal(shape=3))

    def centred():
        return pp.sample("x", dist.Normal(2 * normal("mean")), sample_shape=3)

    y = np.linspace(0.5, 2, 40)
    mixture = 0.2 * stats.norm(-1, 0.5).pdf(y) + 0.8 * stats.norm(2).pdf(y)
    close(pp.as_distribution(classes)().log_prob(y), np.log(mixture).sum(), 1e-4)
    joint, y = stats.multivariate_normal(np.zeros(3), 4 + np.eye(3)), y[:3]
    close(pp.as_distribution(centred)().log_prob(y), joint.logpdf(y), 1e-4)
    close(pp.as_distribution(shared)().log_prob(np.exp(y)), joint.logpdf(y) - y.sum(), 1e-4)


@pytest.mark.slow
def test_sites_in_a_scan_and_a_tree_of_outputs():
    def model(decay):
        scale, count = pp.sample("scale", dist.HalfNormal()), pp.sample("n", dist.Poisson(3.0))
        step = lambda x, _: (decay * x + scale * normal(),) * 2  # noqa: E731
        return {"path": lax.scan(step, 0.0, length=50)[1], "variance": scale**2, "n": count + 1}

    def truth(decay, value):
        scale, path = jnp.sqrt(value["variance"]), value["path"]
        steps = norm.logpdf(path, decay * jnp.append(0.0, path[:-1]), scale).sum()
        return steps + norm.logpdf(scale) - jnp.log(scale) + stats.poisson(3).logpmf(2)

    value = pp.as_distribution(model)(0.5).sample(KEY) | {"n": 3}
    ours = jax.jit(jax.value_and_grad(lambda x: pp.as_distribution(model)(x).log_prob(value)))
    close(ours(0.7), jax.value_and_grad(truth)(0.7, value), 1e-4)


@pytest.mark.slow
def test_a_sub_model_is_a_site_of_another_model():
    def log_normal(mean):
        return jnp.exp(mean + normal())

    def model(y):
        rate = pp.sample("rate", pp.as_distribution(log_normal)(0.0))
        pp.sample("y", pp.as_distribution(log_normal)(jnp.log(rate)), obs=y)

    y = np.exp([0.5, 1.0, 1.5])
    draws = np.log(inference.mcmc(model)(KEY, y).samples["rate"])
    assert z_normal(draws, 0.75, 0.5) < MAX_Z
    assert z_normal(draws, 0.5, 0.5) > MAX_Z


@pytest.mark.slow
def test_two_fits_in_turn_equal_one_joint_fit():
    def first(y):
        mean, rate = normal("mean"), pp.sample("rate", dist.LogNormal())
        pp.sample("y", dist.Normal(mean + jnp.log(rate)), obs=y)

    def second(prior, y):
        latents = pp.sample("latents", prior)
        pp.sample("y", dist.Normal(latents["mean"] + jnp.log(latents["rate"])), obs=y)

    y = np.linspace(1, 3, 10)
    prior = inference.vi(first)(KEY, y[:4]).as_distribution()
    draws = inference.mcmc(lambda y: second(prior, y))(KEY, y[4:]).samples["latents"]
    for x in (draws["mean"], np.log(draws["rate"])):
        assert z_normal(x, y.sum() / 21, (11 / 21) ** 0.5) < MAX_Z


def product():
    scale = pp.sample("scale", dist.Gamma(3.0, 2.0))
    pp.deterministic("y", jnp.exp(scale * normal(shape=4)))


def test_condition_solves_a_deterministic_site_for_a_latent():
    y = np.array([0.5, 1.0, 2.0, 9.0])
    observed = pp.condition(product, {"y": y})
    truth = stats.gamma(3, scale=0.5).logpdf(1.3) + stats.lognorm(1.3).logpdf(y).sum()
    close(pp.log_density(observed)({"scale": 1.3}), truth)
    run = pp.trace(observed)(KEY)
    close(run.deterministic, {"x": np.log(y) / run.values["scale"], "y": y})


@pytest.mark.slow
def test_its_posterior_is_that_of_the_written_likelihood():
    y = np.array([0.5, 1.0, 2.0, 9.0])

    def moment(power):
        weight = lambda s: stats.gamma(3, scale=0.5).pdf(s) * stats.lognorm(s).pdf(y).prod()  # noqa: E731
        return integrate.quad(lambda s: s**power * weight(s), 0, 30)[0]

    kernel = inference.nuts(target_acceptance=0.95)
    draws = inference.mcmc(pp.condition(product, {"y": y}), kernel)(KEY).samples["scale"]
    assert z_chains(draws, moment(1) / moment(0)) < MAX_Z


REFUSALS = {
    "square": (lambda: normal() ** 2, "no inverse"),
    "rounded": (lambda: jnp.maximum(normal(), 0), "no inverse of max"),
    "twice": (lambda: jnp.tile(normal(shape=1), 2), "'x'"),
    "part": (lambda: normal(shape=2)[0], "'x'"),
    "atom": (lambda: jnp.where(pp.sample("k", dist.Bernoulli(0.5)), normal(), 0.0), "'x'"),
    "scale": (lambda: pp.sample("s", dist.HalfNormal()) * normal(), "does not fix 's'"),
    "simplex": (lambda: 2 * pp.sample("p", dist.Dirichlet(jnp.ones(3))), "tied together"),
    "observed": (lambda: pp.sample("y", dist.Normal(), obs=1.0), "weighs"),
    "singular": (lambda: (x := normal(shape=3)) - x.mean(), "singular"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_an_output_with_no_known_density_is_refused_with_its_line(case):
    model, fragment = REFUSALS[case]
    with model_error(fragment, "test_as_distribution.py"):
        pp.as_distribution(model)()


@pytest.mark.slow
def test_a_fit_has_no_density_outside_its_support():
    fit = inference.vi(lambda: pp.sample("s", dist.LogNormal()))(KEY)
    assert fit.as_distribution().log_prob({"s": -1.0}) == -np.inf
