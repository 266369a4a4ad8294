"""An accelerator's parallel scans give the density and gradient of a CPU's loops."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import as_on_an_accelerator, close
from jax import lax
from scipy import signal

import probprim as pp
from probprim._util import devices
from probprim.optimize import prefixes

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=37)
MOVES = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.5, 0.0, 0.5]])


def recurrence(step, first=0.5, **options):
    def model():
        a = jnp.tanh(pp.sample("a", dist.Normal(), sample_shape=2))
        last, means = lax.scan(lambda x, y: step(a, x, y), first, Y, **options)
        pp.sample("y", dist.Normal(means + sum(jax.tree.leaves(last))), obs=Y)

    return lambda: pp.unconstrain(model)()


def hidden_markov():
    means = pp.sample("means", dist.Normal(), sample_shape=3)

    def series(ys):
        def step(state, y):
            state = pp.sample("state", dist.Categorical(jnp.asarray(MOVES)[state]))
            pp.sample("y", dist.Normal(means[state]), obs=y)
            return state, None

        lax.scan(step, 0, ys)

    jax.vmap(series)(np.stack([Y, 2 * Y]))


def trend():
    scale, slope = pp.sample("scale", dist.HalfNormal()), pp.sample("slope", dist.Normal())
    moves = np.array([[0.9, 0.2], [0.0, 0.7]])
    x = pp.sample("x", dist.GaussianStateSpace(len(Y), moves, scale_tril=scale * np.eye(2)))
    pp.sample("y", dist.Normal(x[:, 0] + slope * np.arange(len(Y))), obs=Y)


def long_loops(make):
    """Returns the number of loops over the steps, and the density and its gradient."""
    target = jax.jit(pp.Target.precompute)(make())
    traced = jax.jit(jax.value_and_grad(target.log_density))
    x = np.linspace(-0.7, 0.9, target.size)
    lengths = map(int, re.findall(r"length=(\d+)", str(traced.trace(x).jaxpr)))
    return sum(length > 6 for length in lengths), jax.device_get(traced(x))


PARALLEL = {
    "GARCH": recurrence(lambda a, x, y: (a[0] * x + jnp.exp(a[1] * y), jnp.sqrt(x**2))),
    "reversed": recurrence(lambda a, x, y: (a[0] * y * x + a[1], x), reverse=True),
    "second order": recurrence(
        lambda a, x, y: ((a[0] * x[0] + a[1] * x[1] + y, x[0]), x[1]), (0.1, 0.2)
    ),
    "a lag feeds a sum": recurrence(
        lambda a, x, y: ((jnp.sin(a[0] * y), a[1] * x[1] + x[0] ** 2), x[1]), (0.1, 0.2)
    ),
    "a counter": recurrence(lambda a, x, y: ((x[0] + 1, a[0] * x[1] + x[0] % 3), x[1]), (0, 0.2)),
    "hidden Markov": lambda: pp.unconstrain(hidden_markov, discrete="sum")(),
    "transported": lambda: pp.unconstrain(trend)().reparameterize(),
    "integrated": lambda: pp.unconstrain(pp.marginalize(trend, ["x", "slope"]))(),
}
SEQUENTIAL = {
    "nonlinear": recurrence(lambda a, x, y: (jnp.tanh(a[0] * x + y), x)),
    "a threshold": recurrence(lambda a, x, y: (jnp.where(x > 0, a[0], a[1]) * x + y, x)),
}


@pytest.mark.parametrize("name", PARALLEL | SEQUENTIAL)
def test_a_chain_is_no_loop_if_a_parallel_scan_serves(name, x64):
    make = (PARALLEL | SEQUENTIAL)[name]
    expected = long_loops(make)[1]
    with as_on_an_accelerator():
        count, found = long_loops(make)
    close(found, expected, 1e-8)
    assert (count == 0) == (name in PARALLEL)


@pytest.mark.parametrize(
    ("lanes", "is_quick_at_doubles", "width", "expected"),
    [(4, True, 13, True), (1024, True, 13, False), (1024, False, 1, True), (64, False, 13, False)],
)
def test_a_parallel_scan_heeds_the_chains_and_the_card(
    lanes, is_quick_at_doubles, width, expected, accelerator, monkeypatch
):
    monkeypatch.setattr(devices, "is_quick_at_doubles", lambda: is_quick_at_doubles)
    with devices.in_lanes(lanes):
        assert prefixes.pays(500, width) == expected
        assert not prefixes.pays(10**8, width)


def test_the_number_of_chains_is_part_of_what_is_compiled(accelerator):
    def loops(lanes):
        with devices.in_lanes(lanes):
            return str(jax.make_jaxpr(lambda: target.precompute().log_density(x))())

    target = PARALLEL["GARCH"]()
    x = np.zeros(target.size)
    assert loops(1) == loops(1) != loops(10**7)


def smooth_trend():
    """Its roots are nearly 1, and its data are made by the same recurrence in float64."""
    shocks = 0.01 * np.random.default_rng(0).normal(size=1000)
    roots = np.float32([1.998, -0.99801])
    y = signal.lfilter([1], [1, *-roots.astype(float)], shocks)

    def model():
        a, e = pp.sample("a", dist.Normal(), sample_shape=2), pp.sample("e", dist.Cauchy(0 * y))
        means = lax.scan(
            lambda x, e: ((new := a[0] * x[0] + a[1] * x[1] + e, x[0]), new), (0.0, 0.0), e
        )
        pp.sample("y", dist.Normal(means[1], 0.1), obs=y)

    return model, np.r_[roots, shocks]


def late_growth():
    seeds = np.arange(200) >= 180

    def model():
        rate = pp.sample("rate", dist.Normal())
        pp.factor("f", -jnp.log1p(lax.scan(lambda x, y: (rate * x + y,) * 2, 0.0, seeds)[1]))

    return model, np.array([1.65])


def change_point():
    def model():
        stay = pp.sample("stay", dist.Beta(1.0, 1.0))
        moves = jnp.array([[stay, 1 - stay], [0, 1]])

        def step(state, y):
            state = pp.sample("state", dist.Categorical(moves[state]))
            return state, pp.sample("y", dist.Normal(state), obs=y)

        lax.scan(step, 0, Y)

    return model, np.ones(1)


@pytest.mark.parametrize("case", [smooth_trend, late_growth, change_point])
def test_float32_is_as_good_as_in_a_loop(case):
    model, x = case()

    def at_x():
        target = jax.jit(pp.Target.precompute)(pp.unconstrain(model, discrete="sum")())
        value, slope = jax.jit(jax.vmap(jax.value_and_grad(target.log_density)))(np.stack([x, x]))
        return float(value[0]), np.asarray(slope[0])

    with jax.enable_x64(True):
        height, slope = at_x()
    with as_on_an_accelerator():
        found = at_x()
    close(found[0], height, 1e-3)
    if case is change_point:  # In a loop too, the others' gradients are all rounding, or overflow.
        close(found[1], slope, 1e-3)
