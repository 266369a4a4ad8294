"""A Gaussian process's factor is as good in float32 as the matrix is in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, model_error, z_independent
from scipy import stats

import probprim as pp


def kernel(x, length, xp=jnp, jitter=1e-6):
    return xp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + jitter * xp.eye(len(x))


def centred(x, make=kernel):
    length = pp.sample("length", dist.LogNormal(0.0, 0.3))
    pp.sample("f", dist.MultivariateNormal(jnp.zeros(len(x)), make(x, length)))


def noncentred(x):
    root = jnp.linalg.cholesky(kernel(x, pp.sample("length", dist.LogNormal(0.0, 0.3))))
    white = pp.sample("white", dist.Normal(), sample_shape=len(x))
    pp.sample("f", dist.Normal(root @ white, 1e-3))


def by_pairs(x, length):
    pairs = jax.vmap(
        jax.vmap(lambda a, b: jnp.exp(-0.5 * ((a - b) / length) ** 2), (0, None)), (None, 0)
    )
    return pairs(x, x).at[np.diag_indices(len(x))].add(1e-6)


SPELLINGS = {
    "centred": centred,
    "noncentred": noncentred,
    "pairs": lambda x: centred(x, by_pairs),
    "no jitter": lambda x: centred(x, lambda x, length: kernel(x, length, jitter=0.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_prior_on_many_points_has_its_variance(spelling):
    f = pp.predict(SPELLINGS[spelling], num_samples=200)(KEY, {}, np.linspace(0, 5, 150))["f"]
    assert z_independent(f[:, ::50] ** 2, 1.0) < MAX_Z < z_independent(f[:, ::50] ** 2, 2.0)


@pytest.mark.slow
def test_a_process_is_extended():
    x = np.concatenate([np.linspace(0, 5, 40), np.linspace(0.01, 6, 60)])
    samples = pp.predict(centred, num_samples=100)(KEY, {}, x[:40])
    f = pp.predict(centred, extend="f")(KEY, samples, x)["f"]
    assert np.abs(f[:, 40] - samples["f"][:, 0]).max() < 0.1
    assert z_independent(f[:, -1] ** 2, 1.0) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("make", [kernel, by_pairs])
def test_the_density_is_that_of_float64(make):
    x = np.linspace(0, 5, 100).astype(np.float32)

    def normal(length):
        return stats.multivariate_normal(np.zeros(100), kernel(np.float64(x), length, np))

    f = normal(1.0).rvs(random_state=0).astype(np.float32)

    def density(length):
        value = pp.log_density(centred)({"length": length, "f": f}, jnp.asarray(x), make)
        return value - dist.LogNormal(0.0, 0.3).log_prob(length)

    value, slope = jax.value_and_grad(density)(1.0)
    assert abs(value - normal(1.0).logpdf(f)) < 0.02
    # The slope is found in float32, so it is right only as a share of its spread over data sets.
    others = normal(1.0).rvs(200, random_state=1)
    slopes = (normal(1.001).logpdf([f, *others]) - normal(0.999).logpdf([f, *others])) / 0.002
    assert abs(slope - slopes[0]) < 0.5 * slopes.std()


@pytest.mark.slow
@pytest.mark.parametrize("size", [30, 100])
@pytest.mark.parametrize("by_precision", [False, True])
def test_distances_that_numpy_computed_keep_their_digits(size, by_precision):
    def model(x):
        length = pp.sample("length", dist.Uniform(0.0, 1.0))
        matrix = jnp.exp(-0.5 * (x[:, None] - x) ** 2 / length**2) + 1e-6 * jnp.eye(size)
        given = {"precision_matrix": jnp.linalg.inv(matrix)} if by_precision else {}
        pp.sample("f", dist.MultivariateNormal(0.0, None if given else matrix, **given))

    x = np.linspace(0, 5, size)
    normal = stats.multivariate_normal(np.zeros(size), kernel(x, 0.5, np))
    f = normal.rvs(random_state=0).astype(np.float32)
    assert abs(pp.log_density(model)({"length": 0.5, "f": f}, x) - normal.logpdf(f)) < 0.02


def test_draws_that_are_not_numbers_are_refused():
    def model():
        correlation = pp.sample("correlation", dist.Uniform(1.1, 2.0))
        pp.sample(
            "f", dist.MultivariateNormal(jnp.zeros(8), correlation + (1 - correlation) * jnp.eye(8))
        )

    with model_error("site 'f' drew nan", "test_factors.py"):
        pp.predict(model, num_samples=3)(KEY, {})
    with model_error("site 'f' drew nan"):
        pp.trace(model)(KEY)
