"""Sites made in a Python loop keep their density, and cost the steps of one."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close
from hypothesis import given, settings
from hypothesis import strategies as st

import probprim as pp

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(64, 5, 3)), RNG.normal(size=(64, 5))


def chain(count):
    x = 0.0
    for i in range(count):
        x = pp.sample(f"x{i}", dist.Normal(0.5 * x, 1 + i / 10))


def counts(count):
    for i in range(count):
        rate = pp.sample(f"rate{i}", dist.Gamma(2.0, 1.0))
        pp.sample(f"n{i}", dist.Poisson(rate), obs=i % 4)


def groups(count):
    means = [pp.sample(f"mean{j}", dist.Normal()) for j in range(3)]
    for i in range(count):
        b = pp.sample(f"b{i}", dist.Normal(means[i % 3]), sample_shape=3)
        pp.sample(f"y{i}", dist.Bernoulli(logits=X[i] @ b), obs=Y[i] > 0)


def indexed(count):
    table = pp.sample("table", dist.HalfNormal(), sample_shape=(count, 2))
    for i in np.random.default_rng(0).permutation(count).tolist():
        pp.sample(f"w{i}", dist.Laplace(table[i, 0], table[i // 2, 1]), obs=Y[i])


def recursion(count):
    level = 0.0
    for i in range(count):
        level = 0.9 * level + pp.sample(f"shock{i}", dist.Normal())
        pp.sample(f"seen{i}", dist.Normal(level), obs=Y[i, 0])


def pooled(count):
    parts = [pp.sample(f"part{i}", dist.Exponential(1 + i)) for i in range(count)]
    pp.sample("whole", dist.Normal(sum(parts), parts[3]), obs=2.0)
    pp.factor("twice", (twice := parts[0] + parts[1]) + twice)


def branches(count):
    for i in range(count):
        u = pp.sample(f"u{i}", dist.Normal())
        pp.factor(f"f{i}", jax.lax.cond(u > 0, jnp.sqrt, lambda u, i=i: u * (i % 2), u))


def own_rules(count):
    """The functions differ only in their derivatives."""
    for i in range(count):
        same = jax.custom_jvp(lambda v: v)
        same.defjvp(lambda v, dv, i=i: (v[0], (1 + i % 2) * dv[0]))
        pp.factor(f"g{i}", same(pp.sample(f"v{i}", dist.Normal())))


def empty(count):
    for i in range(count):
        pp.factor(f"h{i}", pp.sample(f"none{i}", dist.Normal(), sample_shape=0).sum())
    pp.sample("one", dist.Normal())


FLAT = [chain, counts, groups, indexed, branches, own_rules]
MODELS = [*FLAT, recursion, pooled, empty]


def assert_same_density(model):
    def both(target, x):
        return [jax.value_and_grad(one.log_density)(x) for one in (target.precompute(), target)]

    target = pp.unconstrain(model)()
    close(*jax.jit(both)(target, np.cos(np.arange(target.size))), 1e-11)


def num_steps(model, count):
    target = jax.eval_shape(lambda target: target.precompute(), pp.unconstrain(model)(count))
    return len(jax.make_jaxpr(pp.Target.log_density)(target, np.zeros(target.size)).eqns)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_density_and_its_gradient_are_kept(model, x64):
    assert_same_density(lambda: model(33 if model in (branches, own_rules) else 18))


@pytest.mark.slow
@pytest.mark.parametrize("model", FLAT)
def test_more_sites_take_no_more_steps(model):
    assert num_steps(model, 44) == num_steps(model, 36)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.tuples(st.sampled_from(MODELS), st.integers(4, 20)), min_size=2, max_size=3))
def test_random_mixtures_of_loops_keep_their_density(parts):
    def model():
        for i, (part, count) in enumerate(parts):
            pp.scope(part, f"part{i}")(count)

    with jax.enable_x64(True):
        assert_same_density(model)


def test_a_large_array_in_a_branch_is_not_copied_for_each_site():
    def model():
        for i in range(16):
            u = pp.sample(f"u{i}", dist.Normal())
            pp.factor(
                f"f{i}", jax.lax.cond(u > 0, lambda u, x: (u * x).sum(), lambda u, x: u, u, X)
            )

    target = pp.unconstrain(model)().precompute()
    program = jax.make_jaxpr(target.log_density)(np.zeros(16))
    assert max(var.aval.size for eqn in program.eqns for var in eqn.outvars) <= X.size


def test_a_callback_runs_once_for_each_site():
    seen = []

    def model():
        for i in range(16):
            jax.debug.callback(seen.append, pp.sample(f"x{i}", dist.Normal()))

    target = pp.unconstrain(model)().precompute()
    seen.clear()
    target.log_density(np.arange(16.0)).block_until_ready()
    assert sorted(map(float, seen)) == list(range(16))


@pytest.mark.slow
@pytest.mark.parametrize(
    "advance",
    [
        lambda z, shock, rate: z + shock,
        lambda z, shock, rate: rate * z + 0.1 + rate * shock,
        lambda z, shock, rate: z + 0.1 * jnp.tanh(rate * z) * z + shock,
    ],
)
def test_a_recurrence_in_a_python_loop_becomes_a_scan(advance):
    def model(ys):
        z, rate = 0.0, pp.sample("rate", dist.Beta(2.0, 2.0))
        for i in range(len(ys)):
            z = advance(z, pp.sample(f"shock{i}", dist.Normal()), rate)
            pp.sample(f"y{i}", dist.Normal(z), obs=ys[i])

    target = pp.unconstrain(model)(np.linspace(0, 1, 40))
    ready, x = target.precompute(), jnp.cos(jnp.arange(41.0)) / 2
    close(*(jax.value_and_grad(one.log_density)(x) for one in (ready, target)), 1e-4)
    program = str(jax.make_jaxpr(ready.log_density)(x))
    assert program.count("scan[") == 1 and program.count(" sub ") < 30
