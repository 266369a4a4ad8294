"""The primitives that move, reduce, sort, draw and factorise, on shapes that take different code.

An axis shorter than 4 is unrolled, and a longer one may or may not fill whole vectors.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from .oracle import assert_like_xla, extremes

SHAPES = [(1, 1), (2, 3), (3, 37), (37, 2), (5, 16), (121, 7)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])
pytestmark = pytest.mark.usefixtures("x64")


def normal(shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def with_extremes(shape, dtype, seed=0):
    return np.random.default_rng(seed).choice(extremes(dtype), shape)


@each_shape
def test_layout(shape):
    def fun(x):
        moved = [x.T, x[::-1], x[:, ::2], x[1:, :-1], x.T.ravel(), x[::-1, ::-2].reshape(-1)]
        moved += [
            jnp.concatenate([x, -x, x[:0]]),
            jnp.hstack([x, x[:, :1], x]),
            jnp.tile(x, (2, 3)),
        ]
        moved += [jnp.stack([x, x * 2], axis) for axis in range(3)]
        moved += [*jnp.unstack(x[:3]), *jnp.split(x.ravel(), [0, 1]), jnp.tril(x), jnp.roll(x, 1)]
        moved += [lax.pad(x, 9.0, [(1, 2, 1), (0, 1, 0)]), lax.pad(x, x[0, 0], [(-1, 2, 2)] * 2)]
        moved += [lax.reshape(x, (x.size,), (1, 0)), jnp.broadcast_to(x[:1], (4, *shape))]
        return moved, [y + 1 for y in moved], jax.grad(lambda x: (x[1:] * x[:-1, ::-1]).sum())(x)

    assert_like_xla(fun, normal(shape), floor=1)


@each_shape
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8", "bool"])
def test_reductions_at_extremes(shape, dtype):
    def fun(x):
        reductions = [jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any, jnp.all]
        running = [] if dtype == "bool" else [lax.cummax, lax.cummin]
        if x.dtype.kind in "iu":
            reductions += [jnp.sum, jnp.prod, jnp.bitwise_xor.reduce, jnp.bitwise_and.reduce]
            running += [lax.cumsum, lax.cumprod]
        totals = [f(x, axis=axis) for f in reductions for axis in (0, 1, None)]
        return totals, [f(x, axis, reverse=bool(axis)) for f in running for axis in (0, 1)]

    assert_like_xla(fun, with_extremes(shape, dtype), ulps=0)


@each_shape
@each_float
def test_sums_and_products(shape, dtype):
    def fun(x):
        totals = [
            f(x, axis) for f in (jnp.sum, jnp.prod, jax.nn.logsumexp) for axis in (0, 1, None)
        ]
        running = [lax.cumsum, lax.cumprod, lax.cumlogsumexp]
        masked = jnp.where(x > 1, x, -jnp.inf)
        scans = [f(x, axis, reverse=not axis) for f in running for axis in (0, 1)]
        return totals, scans, lax.cumlogsumexp(masked), masked.sum(0), x[:0].sum(0)

    assert_like_xla(fun, 1 + normal(shape, dtype) / 20, ulps=60)


def test_a_long_sum_of_float32_keeps_its_digits():
    assert_like_xla(
        lambda x: (x.sum(), x.reshape(-1, 4).sum(0)), np.full(10**6, 0.1, "f4"), ulps=30
    )


@each_shape
@pytest.mark.parametrize("index_type", ["int8", "uint8", "int32", "uint32", "int64"])
def test_indices_out_of_range_are_treated_as_xla_treats_them(shape, index_type):
    def fun(x, rows, distinct):
        results, columns = [], rows[::-1]
        for mode in ("clip", "fill"):
            results += [x.at[rows].get(mode=mode), x.at[:, rows].get(mode=mode)]
            results += [x.at[rows, columns].get(mode=mode), x.at[rows].add(x[0], mode=mode)]
            results += [x.at[rows, columns].max(0.5, mode=mode), x.at[:, rows].mul(2, mode=mode)]
            results += [x.at[rows].min(0, mode=mode), x.at[rows, 0].subtract(1, mode=mode)]
        results += [x.at[distinct].set(distinct[:, None] * 1.0, mode="drop"), x[rows]]
        window = (min(2, shape[0]), (shape[1] + 1) // 2)
        for i in (1, 11, 14, -4, -1):
            starts = rows[i], rows[i - 1]
            results += [lax.dynamic_slice(x, starts, window, allow_negative_indices=False)]
            results += [lax.dynamic_update_slice(x, -x[: window[0], : window[1]], starts)]
        each_row = jnp.resize(rows, shape[0])
        results += [jax.vmap(lambda y, i: (y[i], y.at[i].set(3), y.at[i].add(3)))(x, each_row)]
        return results

    distinct = np.array([0, 4, 2, 36, 37, 120], index_type)
    assert_like_xla(fun, normal(shape), extremes(index_type), distinct, ulps=20, floor=1)


@each_shape
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_sorting(shape, dtype):
    def fun(x, y):
        sorts = [f(x, axis) for f in (jnp.sort, jnp.argsort) for axis in (0, 1)]
        found = jnp.searchsorted(jnp.sort(x.ravel()), y)
        return sorts, lax.sort((x, y), 0, num_keys=2), lax.top_k(x, (shape[1] + 1) // 2), found

    assert_like_xla(fun, with_extremes(shape, dtype), with_extremes(shape, dtype, 1), ulps=0)


@pytest.mark.parametrize("shape", [(), (3,), (37,), (5, 6)], ids=str)
@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_xlas(shape, is_partitionable):
    def fun(key, seed):
        keys = jax.random.split(jax.random.fold_in(key, seed), 5)
        bits = [jax.random.bits(key, shape, dtype) for dtype in ("uint32", "uint64")]
        draws = [jax.random.uniform(key, shape, dtype) for dtype in ("float32", "float64")]
        draws += [jax.random.randint(key, shape, -3, 1000), jax.random.permutation(key, 20)]
        mapped = jax.vmap(lambda key: jax.random.bits(jax.random.split(key)[1], shape))(keys)
        return keys, keys[seed % 5], jax.random.key(seed), bits, draws, mapped

    with jax.threefry_partitionable(is_partitionable):
        assert_like_xla(fun, jax.random.key(1), np.int64(2**40 + 7), ulps=0)


@pytest.mark.slow
@each_float
def test_samplers_give_xlas_draws(dtype):
    def fun(key, a):
        draws = [f(key, a.shape, dtype) for f in (jax.random.normal, jax.random.exponential)]
        draws += [jax.random.gamma(key, a, dtype=dtype), jax.random.categorical(key, a, shape=(9,))]
        draws += [jax.random.loggamma(key, a[:, None] * a[:2], dtype=dtype)]
        draws += [jax.vmap(jax.random.gamma, (0, None))(jax.random.split(key), a).astype(dtype)]
        return (
            draws,
            [jax.random.randint(key, (5,), -3, 1000, f"int{width}") for width in (8, 32, 64)],
            jax.random.poisson(key, a),
            jax.random.binomial(key, 30, 1 / (1 + a), dtype=dtype),
        )

    assert_like_xla(
        fun, jax.random.key(2), np.geomspace(0.3, 50, 11, dtype=dtype), ulps=100, floor=0.1
    )


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (2, 3, 2), (3, 40, 1), (9, 5, 37), (20, 30, 17)], ids=str
)
@each_float
def test_products(sizes, dtype):
    def fun(x, y):
        pairs = [(x[0], y[0]), (x, y), (x, y[0]), (x[0, 0], y[0]), (y[0].T, x[0].T), (x[0], x[1].T)]
        whole = jnp.int32(10 * x[0]) @ jnp.int32(10 * y[0])
        return [a @ b for a, b in pairs], jnp.einsum("bij,bjk->ki", x, y), whole

    m, k, n = sizes
    assert_like_xla(fun, normal((2, m, k), dtype), normal((2, k, n), dtype, 1), ulps=20, floor=10)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 6, 6), (40, 40)], ids=str)
@each_float
def test_factorisations(shape, dtype):
    def fun(x):
        a = x @ x.mT / shape[-1] + jnp.eye(shape[-1], dtype=dtype)
        root, tall = jnp.linalg.cholesky(a), jnp.concatenate([a, x], -2)
        solve = functools.partial(lax.linalg.triangular_solve, a, x)
        solved = [solve(left_side=s, lower=t, transpose_a=s == t) for s in (0, 1) for t in (0, 1)]
        values, vectors = jnp.linalg.eigh(a)
        u, s, vt = jnp.linalg.svd(tall, full_matrices=False)
        rebuilt = (vectors * values[..., None, :]) @ vectors.mT, (u * s[..., None, :]) @ vt
        qrs = [jnp.linalg.qr(y, mode) for y in (tall, tall.mT) for mode in ("reduced", "complete")]
        others = lax.linalg.lu(x), jnp.linalg.solve(a, x), jnp.linalg.slogdet(x), linalg.expm(-a)
        slope = jax.grad(lambda a: jnp.linalg.cholesky(a).sum() + jnp.linalg.inv(a).sum())(a)
        return root, solved, values, s, rebuilt, qrs, others, slope

    assert_like_xla(fun, normal(shape, dtype), ulps=300, floor=1)


@pytest.mark.parametrize("entry", [-1.0, np.nan, np.inf])
def test_a_factorisation_that_fails_gives_what_xla_gives(entry):
    a = np.stack([np.eye(5), np.diag([1, 2, entry, 3, 4])])
    # Before the column of a NaN, what a factor holds depends on the version of JAX.
    first = 2 * int(np.isnan(entry))
    assert_like_xla(lambda a: jnp.diagonal(jnp.linalg.cholesky(a), 0, 1, 2)[:, first:], a)
    assert_like_xla(lambda a: lax.linalg.lu(a * 0)[1:], a)
    if not np.isinf(entry):
        assert_like_xla(lambda a: jnp.linalg.svd(a, compute_uv=False), a)
