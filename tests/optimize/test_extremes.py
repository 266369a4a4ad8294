"""Each optimisation of a density in float32, against the plain density in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import probprim as pp


def single(*arrays):
    """Data that float32 holds exactly, so that the two precisions have the same."""
    return [x.astype(np.float32) if x.dtype.kind == "f" else x for x in map(np.asarray, arrays)]


def groups(group, se, y):
    a = pp.sample("a", dist.Normal(0, 100), sample_shape=2)
    pp.sample("y", dist.Normal(a[group], se), obs=y)


def many_rows():
    rng = np.random.default_rng(1)
    group = rng.integers(2, size=2_000_000)
    y = rng.normal(37, 0.3, len(group))
    return (
        groups,
        single(group, np.full(len(y), 0.3), y),
        [y[group == i].mean() for i in (0, 1)],
        3e-4,
    )


def slopes(group, x, y, scale, noise):
    b = pp.sample("b", dist.Normal(0, 1), sample_shape=2)
    pp.sample("y", dist.Normal((scale * b)[group] * x, noise), obs=y)


def at_scale(of_x, of_y):
    rng = np.random.default_rng(1)
    group, x = rng.integers(2, size=1000), rng.normal(size=1000)
    y = x + rng.normal(size=1000)
    return slopes, single(group, of_x * x, of_y * y, of_y / of_x, of_y), [1.0, 1.0], 0.05


def line(x, y):
    a, b = pp.sample("ab", dist.Normal(0, 1e4), sample_shape=2)
    pp.sample("y", dist.Normal(a + b * x, 1.0), obs=y)


def far_from_zero():
    rng = np.random.default_rng(1)
    x = 2015.0 + rng.integers(10, size=100_000)
    x, y = single(x, 0.01 * x + rng.normal(size=len(x)))
    return line, (x, y), np.polyfit(x.astype(float), y, 1)[::-1], [3e-3, 1.5e-6]


def fixed_mean(y, unit):
    pp.sample("y", dist.Normal(0.0, unit * pp.sample("sd", dist.Normal(1, 0.1))), obs=y)


def only_a_scale(unit):
    rng = np.random.default_rng(1)
    return fixed_mean, single(unit * rng.normal(size=1000), unit), [1.0], 0.02


def curve(x, y, unit):
    pp.sample("y", dist.Normal(unit * jnp.sin(pp.sample("a", dist.Normal()) * x), unit), obs=y)


def kept_rows(unit):
    rng = np.random.default_rng(1)
    x = rng.normal(size=1000)
    return curve, single(x, unit * (np.sin(x) + rng.normal(size=1000)), unit), [1.0], 0.05


def logistic(x, y):
    pp.sample("y", dist.Bernoulli(logits=x @ pp.sample("b", dist.Normal(), sample_shape=2)), obs=y)


def blocks():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2_000_000, 2))
    return logistic, single(x, rng.logistic(size=len(x)) < x.sum(1)), [1.0, 1.0], 2e-3


CASES = {
    "millions of rows": many_rows,
    "a tiny predictor": lambda: at_scale(1e-20, 1.0),
    "a huge predictor": lambda: at_scale(1e20, 1.0),
    "a tiny outcome": lambda: at_scale(1.0, 1e-22),
    "a huge outcome": lambda: at_scale(1.0, 1e22),
    "far from zero": far_from_zero,
    "tiny data with a known mean": lambda: only_a_scale(1e-18),
    "huge data with a known mean": lambda: only_a_scale(1e18),
    "tiny rows that stay": lambda: kept_rows(1e-22),
    "huge rows that stay": lambda: kept_rows(1e22),
    "blocks": blocks,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_optimised_gradient_is_right_to_a_tenth_of_a_standard_deviation(name):
    model, data, centre, sd = CASES[name]()
    (points,) = single(np.add(centre, np.multiply.outer([-2, 0, 2], np.ones(len(centre)) * sd)))

    def scores(target):
        return jax.lax.map(jax.value_and_grad(target.log_density), jnp.asarray(points, float))

    values, slopes = jax.jit(lambda x: scores(x.precompute()))(pp.unconstrain(model)(*data))
    with jax.enable_x64(True):
        wide = [x.astype(float) if x.dtype.kind == "f" else x for x in data]
        expected = jax.device_get(jax.jit(scores)(pp.unconstrain(model)(*wide)))
    assert np.abs((np.asarray(slopes) - expected[1]) * sd).max() < 0.1
    np.testing.assert_allclose(values, expected[0], rtol=1e-6, atol=0.01)


@pytest.mark.slow
def test_work_in_64_bits_survives_vmap_and_derivatives_by_the_data():
    _, (group, x, y, *_), *_ = at_scale(1.0, 1.0)

    def density(y, is_precomputed):
        target = pp.unconstrain(slopes)(group, x, y, 1.0, 1.0)
        return (target.precompute() if is_precomputed else target).log_density(jnp.ones(2))

    found, expected = (
        jax.vmap(jax.value_and_grad(jax.jit(lambda y, flag=flag: density(y, flag))))(
            np.stack([y, -y])
        )
        for flag in (True, False)
    )
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_groups_of_a_million_rows_are_integrated_out_exactly():
    model, data, centre, sd = many_rows()
    marginal = pp.trace(pp.marginalize(model, "a"))
    draws = jax.lax.map(
        lambda key: marginal(key, *data).deterministic["a"], jax.random.split(jax.random.key(0), 3)
    )
    assert np.abs(draws - np.array(centre)).max() < 4 * sd
