"""New data of the same shape compile nothing, and are never mistaken for the old."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, compilations
from jax import lax
from numpyro.distributions import constraints
from scipy import stats

import probprim as pp
from probprim._util import cache, compat

DATA = np.zeros(3)
SHIFT = 0.0


def observe(y, loc=0.0):
    return pp.sample("y", dist.Normal(loc, 1.0), obs=y)


def top_level_step(carry, i):
    return carry, observe(jnp.asarray(DATA)[i] - SHIFT)


@jax.jit
def top_level_jit():
    return observe(DATA, SHIFT)


def top_level_step_without_sites(total, _):
    return total + SHIFT, None


WAYS = {
    "argument": lambda: (observe, DATA, SHIFT),
    "list": lambda: (observe, DATA.tolist(), SHIFT),
    "condition": lambda: (pp.condition(observe, {"y": DATA}), None, SHIFT),
    "global": lambda: (lambda: observe(DATA, SHIFT),),
    "vmap": lambda: (lambda: jax.vmap(lambda y: observe(y, 1.0 * SHIFT))(DATA),),
    "cond": lambda: (lambda: lax.cond(True, lambda: observe(DATA, SHIFT), lambda: jnp.zeros(3)),),
    "inner jit": lambda: (lambda: observe(jax.jit(lambda: jnp.asarray(DATA) - SHIFT)()),),
    "top-level scan": lambda: (lambda: lax.scan(top_level_step, None, jnp.arange(3)),),
    "top-level jit": lambda: (top_level_jit,),
    "plate": lambda: (lambda: pp.plate("rows", lambda y: observe(y, SHIFT))(DATA),),
    "top-level jit in a plate": lambda: (lambda: pp.plate("rows", lambda _: top_level_jit())([0]),),
    "top-level scan without sites": lambda: (
        lambda: observe(DATA, lax.scan(top_level_step_without_sites, 0.0, length=1)[0]),
    ),
    "custom derivative": lambda: (lambda: observe(DATA, jax.nn.relu(jnp.abs(SHIFT))),),
}


@pytest.mark.parametrize("way", WAYS)
def test_new_data_give_their_own_result_without_compiling(way, monkeypatch):
    def check(seed):
        monkeypatch.setitem(globals(), "DATA", np.random.default_rng(seed).normal(size=3))
        monkeypatch.setitem(globals(), "SHIFT", seed + 0.5)
        model, *args = WAYS[way]()
        expected = stats.norm.logpdf(DATA, SHIFT).sum()
        close(pp.log_density(model)({}, *args), expected)
        close(pp.trace(model)(KEY, *args).log_density, expected)

    with compilations() as first:
        cache._entries.clear() if way == "argument" else None
        check(0)
    with compilations() as later:
        check(1)
        check(2)
    assert first or way != "argument"
    assert later == []


def test_a_new_count_compiles_nothing():
    def model(n, k):
        pp.sample("k", dist.Binomial(n, 0.5), obs=k)

    pp.log_density(model)({}, 10, 3)
    with compilations() as later:
        close(pp.log_density(model)({}, 12, 5), stats.binom.logpmf(5, 12, 0.5))
    assert later == []


def test_programs_that_differ_in_more_than_data_are_told_apart():
    def model(fun):
        pp.factor("f", fun(jnp.arange(1.0, 4.0)))

    functions = [
        lambda x: x[0],
        lambda x: x[1],
        lambda x: x**2.0,
        lambda x: x**3.0,
        lambda x: x - x[::-1] * x,
        lambda x: x * x - x[::-1],
        lambda x: jax.nn.leaky_relu(-x, 0.1),
        lambda x: jax.nn.leaky_relu(-x, 0.2),
    ]
    for fun in functions:
        close(pp.log_density(model)({}, fun), fun(jnp.arange(1.0, 4.0)).sum())


def test_a_derivative_rule_with_new_data_is_not_mistaken_for_the_old():
    def model(slope):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
        pp.factor("f", identity(pp.sample("x", dist.Normal())))

    for slope in (2.0, 3.0):
        close(jax.grad(pp.log_density(model))({"x": 0.0}, slope)["x"], slope)


def test_a_users_distribution_may_read_a_global(monkeypatch):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Shifted:
        support = constraints.real

        def sample(self, key):
            return jax.random.normal(key) + SHIFT

        def log_prob(self, x):
            return -((x - SHIFT) ** 2)

    for shift in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        close(pp.log_density(lambda: pp.sample("x", Shifted()))({"x": 0.0}), -(shift**2))


def test_the_cache_keeps_no_data_and_no_tracer():
    y = jnp.arange(17.0)
    reference = weakref.ref(y)
    pp.log_density(observe)({}, y)
    del y
    gc.collect()
    assert reference() is None
    with jax.checking_leaks():
        jax.jit(lambda y: pp.log_density(observe)({}, y))(jnp.arange(19.0))


@pytest.mark.slow
def test_the_cache_is_bounded():
    def score(name):
        return pp.log_density(lambda: pp.factor(name, 1.0))({})

    for i in range(cache.MAX_ENTRIES + 6):
        score(f"site {i}")
    with compilations() as again:
        score(f"site {cache.MAX_ENTRIES + 5}")
        score("site 0")
    assert len(again) == 1


def test_static_arguments_reach_the_model_as_they_are():
    seen = []
    pp.trace(lambda *args, **kwargs: seen.extend([*args, kwargs]))(
        KEY, 3, "a", True, (1, 2), [1, 2], key=4
    )
    assert seen[:4] == [3, "a", True, (1, 2)]
    assert [type(x) for x in seen[:4]] == [int, str, bool, tuple]
    assert isinstance(seen[4], np.ndarray)
    assert seen[5] == {"key": 4}


def test_jaxs_caches_are_bypassed_only_for_a_function_that_outlives_the_model(monkeypatch):
    def lasting(carry, _):
        return pp.sample("x", dist.Normal(carry)), None

    def model(step):
        jax.vmap(lambda x: jax.lax.scan(step(), x, length=2))(np.zeros(3))

    bypasses, bypass = [], compat.bypass_trace_caches
    monkeypatch.setattr(compat, "bypass_trace_caches", lambda: bypasses.append(1) or bypass())
    pp.graph(pp.scope(model, "a"))(lambda: lambda *args: lasting(*args))
    assert not bypasses
    pp.graph(model)(lambda: lasting)
    assert bypasses
