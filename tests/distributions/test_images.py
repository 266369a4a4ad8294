"""A transformed distribution's support is the image of its base's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains
from numpyro.distributions import transforms as tr
from scipy import stats

import probprim as pp
from probprim import inference

SCALES = np.array([1.0, 2.0, 3.0, 5.0])


def transformed(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


def dirichlet():
    return dist.Dirichlet(jnp.full(4, 2.0))


def normals():
    return dist.Normal(jnp.zeros(4)).to_event(1)


def is_falling(x):
    return (np.diff(x) < 0).all()


# Each has a distribution, its number of coordinates, and a test of one value.
CASES = {
    "scaled simplex": (
        lambda: transformed(dirichlet(), tr.AffineTransform(0.0, 4.0)),
        3,
        lambda x: np.isclose(x.sum(), 4) and (x > 0).all(),
    ),
    "shifted simplex": (
        lambda: transformed(dirichlet(), tr.AffineTransform(1000.0, SCALES)),
        3,
        lambda x: np.isclose(((x - 1000) / SCALES).sum(), 1, atol=1e-3),
    ),
    "log of a simplex": (
        lambda: transformed(dirichlet(), tr.ExpTransform().inv),
        3,
        lambda x: np.isclose(np.exp(x).sum(), 1),
    ),
    "scaled zero sum": (
        lambda: transformed(dist.ZeroSumNormal(1.0, (4,)), tr.AffineTransform(1.0, 3.0)),
        3,
        lambda x: np.isclose(x.sum(), 4, atol=1e-4),
    ),
    "reversed order": (
        lambda: transformed(normals(), tr.OrderedTransform(), tr.AffineTransform(0.0, -2.0)),
        4,
        is_falling,
    ),
    "composed": (
        lambda: transformed(
            dist.Normal(), tr.ComposeTransform([tr.ExpTransform(), tr.AffineTransform(5.0, 2.0)])
        ),
        1,
        lambda x: x > 5,
    ),
    "reshaped": (
        lambda: transformed(dist.Gamma(jnp.full(4, 2.0)), tr.ReshapeTransform((2, 2), (4,))),
        4,
        lambda x: (x > 0).all(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_coordinates_cover_the_values_that_are_drawn(case):
    make, size, is_inside = CASES[case]

    def model():
        pp.sample("x", make())

    target = pp.unconstrain(model)()
    point = 0.7 * np.cos(np.arange(size) + 1.0)
    assert target.size == size
    assert is_inside(np.asarray(target.constrain(point)["x"]))
    close(target.unconstrain(target.constrain(point)), point, 2e-3)
    run = pp.trace(model)(KEY)
    assert is_inside(np.asarray(run.values["x"])) and np.isfinite(run.log_probs["x"]).all()


def test_a_latent_scale_leaves_the_density_of_the_coordinates_as_it_was():
    def scaled():
        scale = pp.sample("scale", dist.LogNormal(), sample_shape=(2, 4))
        pp.sample("x", transformed(dirichlet(), tr.AffineTransform(0.0, scale)))

    def plain():
        pp.sample("scale", dist.LogNormal(), sample_shape=(2, 4))
        pp.sample("x", dirichlet(), sample_shape=(2,))

    point = np.cos(np.arange(14.0))
    first, second = (pp.unconstrain(model)().log_density for model in (scaled, plain))
    close(jax.value_and_grad(first)(point), jax.value_and_grad(second)(point), 1e-4)


def test_a_scaled_zero_sum_normal_has_the_density_of_a_wider_one():
    x = np.array([1.0, -3.0, 0.5, 1.5])

    def model():
        pp.sample("x", transformed(dist.ZeroSumNormal(1.0, (4,)), tr.AffineTransform(0.0, 3.0)))

    covariance = 9 * (np.eye(4) - 1 / 4)
    truth = stats.multivariate_normal(np.zeros(4), covariance, allow_singular=True).logpdf(x)
    close(pp.log_density(model)({"x": x}), truth)
    assert pp.log_density(model)({"x": x + 1}) == -np.inf


def test_a_scaled_count_keeps_its_probabilities_and_has_no_coordinates():
    def model(y=None):
        pp.sample("y", transformed(dist.Poisson(2.0), tr.AffineTransform(1.0, 0.1)), obs=y)

    close(pp.log_density(model)({}, np.array([1.0, 1.3])), stats.poisson(2).logpmf([0, 3]).sum())
    assert pp.log_density(model)({"y": 1.25}) == -np.inf
    with model_error("site 'y'", "no bijection"):
        pp.unconstrain(model)()


def test_cutpoints_that_a_simplex_induces_heed_their_anchor():
    def model():
        pp.sample("c", transformed(dist.Dirichlet(jnp.ones(3)), tr.SimplexToOrderedTransform(2.0)))

    for cuts in np.array([[1.0, 2.5], [0.0, 25.0]]):
        truth = np.log(2) + stats.logistic(2).logpdf(cuts).sum()
        close(pp.log_density(model)({"c": cuts}), truth)


def test_a_scaled_correlation_factor_is_refused():
    def model():
        pp.sample("x", transformed(dist.LKJCholesky(3), tr.AffineTransform(0.0, 2.0)))

    with model_error("site 'x'", "test_images.py", "Sample from the base"):
        pp.unconstrain(model)()


@pytest.mark.slow
def test_a_scaled_dirichlet_is_fitted():
    counts = np.array([60, 24, 36, 40])

    def model():
        effect = pp.sample("effect", transformed(dirichlet(), tr.AffineTransform(0.0, 4.0)))
        pp.sample("y", dist.Poisson(20 * effect), obs=counts)

    draws = inference.mcmc(model)(KEY).samples["effect"]
    assert z_chains(draws, 4 * (counts + 2) / (counts + 2).sum()) < MAX_Z
    assert z_chains(draws, 4 * counts / counts.sum()) > MAX_Z
