"""Gaussian algebra in float32, far from zero and in odd units, against a float64 Kalman filter."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import probprim as pp

pytestmark = pytest.mark.slow
NOISE, FIRST_SPREAD = 10.0, 100.0


def scanned(start, drift, noise, y):
    def step(level, one):
        level = pp.sample("level", dist.Normal(level, drift))
        pp.sample("y", dist.Normal(level, noise), obs=one)
        return level, None

    jax.lax.scan(step, start, y)


def random_walk(start, drift, noise, y):
    level = pp.sample("level", dist.GaussianRandomWalk(drift, len(y)))
    pp.sample("y", dist.Normal(start + level, noise), obs=y)


def local_level(chain):
    def model(offset, unit, y):
        log_drift = pp.sample("log_drift", dist.ImproperUniform(dist.constraints.real, (), ()))
        start = pp.sample("start", dist.Normal(offset, unit * FIRST_SPREAD))
        chain(start, unit * jnp.exp(log_drift), unit * NOISE, y)

    return model


def kalman(log_drift, offset, unit, y):
    mean, variance, total = 0.0, FIRST_SPREAD**2, -len(y) * np.log(float(unit))
    for one in (y.astype(float) - float(offset)) / float(unit):
        variance += np.exp(2 * log_drift)
        spread = variance + NOISE**2
        total -= 0.5 * (np.log(2 * np.pi * spread) + (one - mean) ** 2 / spread)
        mean, variance = mean + variance / spread * (one - mean), variance * NOISE**2 / spread
    return total


def value_and_slope(log_drift, *data):
    change = kalman(log_drift + 1e-4, *data) - kalman(log_drift - 1e-4, *data)
    return kalman(log_drift, *data), change / 2e-4


def data_at(offset, unit):
    y = offset + unit * NOISE * np.random.default_rng(0).normal(size=500)
    return [np.asarray(x, np.float32) for x in (offset, unit, y)]


@pytest.mark.parametrize("chain", [scanned, random_walk])
def test_a_marginal_level_is_the_kalman_filters_at_any_offset_and_in_any_units(chain):
    marginal = pp.log_density(pp.marginalize(local_level(chain), ["start", "level"]))
    run = jax.jit(jax.value_and_grad(lambda x, *data: marginal({"log_drift": x}, *data)))
    for offset, unit in [(0, 1), (1000, 1), (101_325, 1), (1e15, 1e12), (1e-9, 1e-12)]:
        data = data_at(offset, unit)
        for log_drift in np.log([1, 1e-2, 1e-4, 1e-6]):
            actual = run(np.float32(log_drift), *data)
            np.testing.assert_allclose(actual, value_and_slope(log_drift, *data), atol=0.03)


def test_a_transported_level_near_101325_has_the_exact_density():
    """The transport of a Gaussian model leaves the marginal times a standard normal."""
    data, model = data_at(101_325, 1), local_level(scanned)
    plain = pp.unconstrain(model)(*data)
    z = np.random.default_rng(1).normal(size=501)

    def worst_error(target):
        run, errors = jax.jit(jax.value_and_grad(target.log_density)), []
        for log_drift in np.log([1, 0.1, 0.01]):
            value, gradient = run(np.r_[log_drift, z].astype(np.float32))
            marginal, slope = value_and_slope(log_drift, *data)
            exact = marginal - 0.5 * (z @ z + len(z) * np.log(2 * np.pi))
            errors += [value - exact, *(gradient - np.r_[slope, -z])]
        return np.abs(errors).max()

    assert worst_error(plain.reparameterize()) < 0.05
    assert worst_error(plain.reparameterize(refine=False)) > 1


def test_only_a_transport_far_from_zero_pays_for_refinement():
    def is_refined(model, *data):
        return pp.unconstrain(model)(*data).reparameterize().reparameterization.is_refined

    def with_a_constant(y):
        scanned(pp.sample("start", dist.Normal(101_325.0)), pp.sample("s", dist.LogNormal()), 1, y)

    offset, unit, y = data_at(101_325, 1)
    assert not is_refined(local_level(scanned), *data_at(0, 1))
    assert is_refined(local_level(scanned), offset, unit, y + 50 * np.arange(500))
    assert is_refined(with_a_constant, y - offset)
