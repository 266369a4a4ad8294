"""`Target.precompute` keeps the density, and takes the rows out of it only where it may."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxprs_in_params

import probprim as pp

pytestmark = pytest.mark.slow
ROWS, GROUPS = 301, 7
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS)
# The last group has no rows, and the one before it has a single row.
GROUP, OTHER = np.append(RNG.integers(GROUPS - 2, size=ROWS - 1), 5), RNG.integers(3, size=ROWS)

# Terms of a mean, in the latents: a table `a` by group, a vector `b` and a matrix `m` by group.
AFFINE = {
    "product": lambda a, b, m: X @ b,
    "collinear": lambda a, b, m: b[0] * X[:, 0] + b[1] * (2 * X[:, 0]) + b[2],
    "by group": lambda a, b, m: a[GROUP],
    "slope by group": lambda a, b, m: jnp.exp(a)[GROUP] * X[:, 1] / 3,
    "row by group": lambda a, b, m: (m[GROUP] * X).sum(1),
    "einsum": lambda a, b, m: jnp.einsum("ij,ij->i", m[GROUP], X),
    "column by group": lambda a, b, m: m[GROUP, 1] - m[GROUP][:, 2],
    "crossed": lambda a, b, m: b[OTHER],
    "not centred": lambda a, b, m: (b[0] + b[1] * a)[GROUP],
    "reversed": lambda a, b, m: a[GROUP][::-1],
    "accumulated": lambda a, b, m: jnp.cumsum(a[GROUP]) / ROWS,
    "shifted": lambda a, b, m: jnp.roll(a[GROUP], 1),
    "chosen": lambda a, b, m: jnp.where(X[:, 0] > 0, a[GROUP], b[0] + 1),
    "filled": lambda a, b, m: a.at[GROUP + 3].get(mode="fill", fill_value=2.0),
    "wrapped": lambda a, b, m: a[GROUP - 2],
    "mapped": lambda a, b, m: jax.vmap(lambda g, x: m[g] @ x)(GROUP, X),
}
NOT_AFFINE = {
    "nonlinear": lambda a, b, m: jnp.tanh(X @ b),
    "product of latents": lambda a, b, m: a[GROUP] * (X @ b),
    "quotient": lambda a, b, m: X[:, 0] / (5 + a[GROUP] ** 2),
    "kinked": lambda a, b, m: jnp.where(X @ b > 100, 0.0, X @ b),
    "rounded": lambda a, b, m: (X @ b).astype(int).astype(float),
    "half stopped": lambda a, b, m: lax.stop_gradient(X @ b),
}


def regression(mean, observe=lambda mean, sigma: pp.sample("y", dist.Normal(mean, sigma), obs=Y)):
    def model():
        shapes = {"a": (GROUPS,), "b": (3,), "m": (GROUPS, 3)}
        latents = {k: pp.sample(k, dist.Normal(), sample_shape=x) for k, x in shapes.items()}
        observe(mean(**latents), pp.sample("sigma", dist.HalfNormal()))

    return pp.unconstrain(model)()


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def left_to_do(target, **options):
    prepared = jax.eval_shape(lambda target: target.precompute(**options), target)
    gradient = jax.make_jaxpr(lambda target, x: jax.grad(target.log_density)(x))
    return list(equations(gradient(prepared, np.zeros(target.size))))


def visits_rows(target, **options):
    eqns = left_to_do(target, **options)
    return any(ROWS in var.aval.shape for eqn in eqns for var in eqn.outvars)


def assert_same_density(target, tolerance=1e-10):
    def both(target, x):
        return [jax.value_and_grad(one.log_density)(x) for one in (target.precompute(), target)]

    close(*jax.jit(both)(target, np.cos(np.arange(target.size))), tolerance)


@pytest.mark.parametrize("term", AFFINE)
def test_an_affine_mean_costs_nothing_for_each_row(term, x64):
    target = regression(AFFINE[term])
    assert not visits_rows(target)
    assert_same_density(target)


@pytest.mark.parametrize("term", NOT_AFFINE)
def test_a_mean_that_only_looks_affine_is_left_alone(term):
    assert visits_rows(regression(NOT_AFFINE[term]))


@settings(max_examples=8)
@given(st.lists(st.sampled_from([*AFFINE, *NOT_AFFINE]), min_size=2, max_size=4))
def test_random_models_keep_their_density(names):
    terms = [(AFFINE | NOT_AFFINE)[name] for name in names]
    with jax.enable_x64(True):
        assert_same_density(regression(lambda **latents: sum(term(**latents) for term in terms)))


def by_rows(mean, sigma):
    jax.vmap(lambda m, y: pp.sample("y", dist.Normal(m, sigma), obs=y))(mean, Y)


LIKELIHOODS = {
    "under vmap": (by_rows, False),
    "known scales": (lambda m, s: pp.sample("y", dist.Normal(m, 1 + X[:, 0] ** 2), obs=Y), False),
    "log-normal": (lambda m, s: pp.sample("y", dist.LogNormal(m, s), obs=np.exp(Y)), None),
    "by hand": (lambda m, s: pp.factor("y", -((Y - m) ** 2) * s), False),
    "replicates": (lambda m, s: pp.sample("y", dist.Normal(m, s), obs=X.T), False),
    "own scales": (lambda m, s: pp.sample("y", dist.Normal(m, s + X[:, 0] ** 2), obs=Y), True),
    "masked": (lambda m, s: pp.sample("y", dist.Normal(m, s), obs=Y, mask=Y > 0), True),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_ways_to_write_a_likelihood(name, x64):
    observe, needs_rows = LIKELIHOODS[name]
    target = regression(lambda a, b, m: a[GROUP] + X @ b, observe)
    assert needs_rows is None or visits_rows(target) == needs_rows
    assert_same_density(target)


def test_it_can_be_turned_off_and_is_not_used_where_it_costs_more():
    assert visits_rows(regression(AFFINE["product"]), sufficient_statistics=False)

    def crossed():
        a, b = (pp.sample(name, dist.Normal(), sample_shape=100) for name in "ab")
        mean = a[np.arange(ROWS) % 100] + b[np.arange(ROWS) // 4]
        pp.sample("y", dist.Normal(mean), obs=Y)

    assert visits_rows(pp.unconstrain(crossed)())


def test_float32_keeps_its_digits_far_from_the_origin():
    rng = np.random.default_rng(1)
    x = (2000 + 10 * rng.normal(size=20_000)).astype(np.float32)
    y = (3 * x + rng.normal(size=len(x))).astype(np.float32)

    def model():
        b = pp.sample("b", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pp.sample("y", dist.Normal(b[0] + b[1] * x), obs=y)

    points = np.array([[0.0, 3.0], [2.0, 2.999], [0.02, 3.0]], np.float32)
    exact = -0.5 * ((y - points.astype(float) @ [np.ones(len(x)), x]) ** 2).sum(1)
    scores = jax.jit(lambda target: jax.vmap(target.precompute().log_density)(points))
    assert np.abs(np.diff(scores(pp.unconstrain(model)()) - exact)).max() < 0.3
    # Sums of squares and products are far off. BLAS is avoided: its rounding depends on the CPU.
    columns, weights = np.stack([np.ones_like(x), x, y]), np.c_[points, -np.ones(3, np.float32)]
    products = (columns[:, None] * columns).sum(2)
    squared = -0.5 * (weights[:, :, None] * products * weights[:, None]).sum((1, 2))
    assert np.abs(np.diff(squared - exact)).max() > 100


def test_work_on_the_data_leaves_a_scan(x64):
    def model(counts, weights):
        def step(level, count):
            level = pp.sample("level", dist.Normal(jnp.log(weights).sum() * level))
            return level, pp.sample("y", dist.Poisson(jnp.exp(level)), obs=count)

        lax.scan(step, 0.0, counts, reverse=True)

    target = pp.unconstrain(model)([3, 0, 50, 7], [1.1, 1.2])
    assert "lgamma" in str(jax.make_jaxpr(target.log_density)(np.zeros(4)))
    assert "lgamma" not in {eqn.primitive.name for eqn in left_to_do(target)}
    assert_same_density(target)


@pytest.mark.parametrize("reverse", [False, True])
def test_expensive_work_that_needs_no_carry_leaves_a_scan(reverse, x64):
    def model(y):
        scale = pp.sample("scale", dist.HalfNormal())

        def step(level, one):
            new = pp.sample("level", dist.Normal(jnp.tanh(level), scale), sample_shape=2).sum()
            # Under vmap both branches would run, and the root would spoil the gradient.
            safe = lax.cond(new > 0, jnp.sqrt, jnp.negative, new)
            pp.sample("y", dist.Normal(jnp.sin(new * scale + one) + safe + level), obs=one)
            return new, None

        lax.scan(step, 0.0, y, reverse=reverse)

    def in_the_scan(density):
        eqns = equations(jax.make_jaxpr(density)(np.zeros(target.size)).jaxpr)
        (scan,) = (eqn for eqn in eqns if eqn.primitive.name == "scan")
        return {eqn.primitive.name for eqn in equations(scan.params["jaxpr"])}

    target = pp.unconstrain(model)(Y[:9])
    assert "sin" in in_the_scan(target.log_density)
    assert in_the_scan(target.precompute().log_density) & {"sin", "tanh", "cond"} == {
        "tanh",
        "cond",
    }
    assert_same_density(target)


def test_effects_are_kept():
    seen = []
    target = regression(lambda a, b, m: (jax.debug.callback(seen.append, b[0]), X @ b)[1])
    jax.block_until_ready(target.precompute().log_density(np.ones(target.size)))
    assert seen == [1.0]


def test_logarithms_of_exponentials_cancel(x64):
    def model():
        x = pp.sample("x", dist.Normal()) * X[:, 0]
        pp.sample("y", dist.Normal(0, jnp.exp(x)), obs=Y)
        pp.sample("by variance", dist.Normal(x, jnp.exp(x / 2)), obs=Y)
        pp.sample("k", dist.Poisson(jnp.exp(x)), obs=GROUP)
        pp.sample("exposed", dist.Poisson(OTHER * jnp.exp(x)), obs=OTHER)

    assert_same_density(pp.unconstrain(model)())
    simpler = pp.unconstrain(
        lambda: pp.sample("y", dist.Poisson(pp.sample("r", dist.Exponential())), obs=3)
    )
    assert "log" not in {eqn.primitive.name for eqn in left_to_do(simpler())}
