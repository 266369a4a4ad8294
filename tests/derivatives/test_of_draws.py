"""Derivatives of draws: from a marginal model's conditional, and from truncated distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_independent
from scipy import stats

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow


def normal(scale, y):
    pp.sample("y", dist.Normal(pp.sample("mu", dist.Normal(0, scale))), obs=y)


def gamma(rate, y):
    pp.sample("y", dist.Exponential(pp.sample("mu", dist.Gamma(2.0, rate))), obs=y)


def beta(a, y):
    pp.sample("y", dist.Binomial(5, pp.sample("mu", dist.Beta(a, 2.0))), obs=y)


@pytest.mark.parametrize(
    ("model", "mean"),
    [
        (normal, lambda scale, y: y * scale**2 / (1 + scale**2)),
        (gamma, lambda rate, y: 3 / (rate + y)),
        (beta, lambda a, y: (a + y) / (a + 7)),
    ],
)
def test_a_marginal_model_draws_with_the_derivatives_of_the_posterior(model, mean):
    def draws(*args):
        return pp.predict(pp.marginalize(model, "mu"), num_samples=4000)(KEY, {}, *args)["mu"]

    slopes = jax.jit(jax.jacfwd(draws, (0, 1)))(1.5, 2.0)
    for found, expected in zip(slopes, jax.grad(mean, (0, 1))(1.5, 2.0)):
        found = np.ravel(found)
        assert abs(found.mean() - expected) < MAX_Z * found.std() / len(found) ** 0.5 + 1e-5


def test_unused_draws_do_not_hinder_a_second_derivative_in_reverse():
    def density(a):
        return pp.log_density(pp.marginalize(beta, "mu"))({}, a, 2.0)

    def exact(a):
        return stats.betabinom.logpmf(2, 5, a, 2.0)

    expected = (exact(1.501) - 2 * exact(1.5) + exact(1.499)) / 1e-6
    close(float(jax.jit(jax.grad(jax.grad(density)))(1.5)), expected, 1e-4)


@pytest.mark.parametrize(
    ("base", "frozen"), [(dist.Normal, stats.norm), (dist.Cauchy, stats.cauchy)]
)
def test_a_truncated_draw_has_the_derivatives_of_a_quantile(base, frozen, x64):
    def draw(loc):
        def step(loc, _):
            return loc, pp.sample("x", dist.TruncatedDistribution(base(loc, 1.0), low=1.0))

        return pp.trace(lambda: jax.lax.scan(step, loc, length=1))(KEY).values["x"][0]

    def all_orders(loc):
        first = jax.grad(draw)
        return draw(loc), first(loc), jax.grad(first)(loc), jax.jacfwd(jax.jacfwd(first))(loc)

    x, *found = map(float, jax.jit(all_orders)(0.3))
    share = frozen.sf(x, 0.3) / frozen.sf(1, 0.3)
    steps = np.linspace(-0.05, 0.05, 9)
    series = np.polyfit(steps, frozen.isf(share * frozen.sf(1, 0.3 + steps), 0.3 + steps), 8)[::-1]
    close(found, list(series[1:4] * [1, 2, 6]), 1e-5)


def test_the_particle_filter_has_unbiased_second_derivatives():
    y = np.array([0.5, 1.5, 1.0])

    def model(drift):
        def step(x, y):
            x = pp.sample("x", dist.Normal(x + drift))
            return x, pp.sample("y", dist.Normal(x), obs=y)

        jax.lax.scan(step, 0.0, y)

    def evidence(drift, key):
        return jnp.exp(inference.particle_filter(model, num_particles=20)(key, drift).log_evidence)

    def exact(drift):
        times = np.arange(1, 4)
        covariance = np.minimum.outer(times, times) + np.eye(3)
        return stats.multivariate_normal.pdf(y, drift * times, covariance)

    found = jax.jit(jax.vmap(jax.hessian(evidence), (None, 0)))(0.2, jax.random.split(KEY, 2000))
    assert z_independent(found, (exact(0.201) - 2 * exact(0.2) + exact(0.199)) / 1e-6) < MAX_Z
