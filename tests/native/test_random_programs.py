"""Random jaxprs with nested control flow give the same results natively as under XLA.

A program is a list of steps, each of which makes a new array from earlier ones. Its numbers are
whole, and wrap, so that no rounding can excuse a difference. Set NATIVE_EXAMPLES for a longer run.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from .oracle import assert_like_xla

SHAPES = [(), (2,), (3,), (5,), (19,), (2, 3), (3, 7), (7, 2), (4, 5), (2, 5, 3)]
EXAMPLES = int(os.environ.get("NATIVE_EXAMPLES", 60))


def fitted(x, shape):
    return jnp.resize(x, shape) if x.size > 1 else jnp.full(shape, x.ravel()[0])


def first(x):
    return x.ravel()[-1]


def rows(x):
    return jnp.atleast_1d(x)


SIMPLE = {
    "add": lambda x, y: x + fitted(y, x.shape),
    "multiply": lambda x, y: x * first(y) + 1,
    "outer": lambda x, y: x.ravel()[:5, None] - y.ravel()[:7],
    "choose": lambda x, y: jnp.where(x % 3 == 0, fitted(y, x.shape), x),
    "divide": lambda x, y: x // (fitted(y, x.shape) % 5),
    "transpose": lambda x, y: x.T,
    "reverse": lambda x, y: rows(x)[::-1],
    "slice": lambda x, y: rows(x)[..., ::2],
    "row": lambda x, y: rows(x)[-1],
    "join": lambda x, y: jnp.concatenate([x.ravel(), y.ravel()])[-23:],
    "stack": lambda x, y: jnp.stack([x.ravel(), fitted(y, x.size)], x.ndim % 2),
    "pad": lambda x, y: jnp.pad(x.ravel(), (0, 2)) + jnp.pad(x.ravel(), (2, 0)),
    "sum": lambda x, y: rows(x).sum(y.ndim % rows(x).ndim),
    "centre": lambda x, y: x - x.max(),
    "accumulate": lambda x, y: lax.cumsum(rows(x)),
    "product": lambda x, y: rows(x) @ fitted(y, (rows(x).shape[-1], y.ndim + 2)),
    "index": lambda x, y: rows(x)[first(y) % 9 - 2],
    "gather": lambda x, y: x.ravel()[y % 30 - 5],
    "set": lambda x, y: rows(x).at[first(y) % 6].set(rows(x)[0] + 1),
    "set an end": lambda x, y: rows(x).at[..., -1].set(first(y)),
    "update": lambda x, y: lax.dynamic_update_index_in_dim(rows(x), rows(x)[-1], first(y) % 4, 0),
    "scatter": lambda x, y: x.ravel().at[y % 11].add(y).reshape(x.shape),
    "sort": lambda x, y: jnp.sort(rows(x)),
    "constant": lambda x, y: jnp.zeros_like(x),
}


def run(steps, arrays):
    """Returns the arrays, followed by those that the steps make. A step counts from the end."""
    arrays = list(arrays)
    for name, i, j, *bodies in steps:
        x, y = arrays[~(i % len(arrays))], arrays[~(j % len(arrays))]
        arrays += NESTED[name](arrays, x, y, *bodies) if bodies else [SIMPLE[name](x, y)]
    return arrays


def two_like(body, arrays, like):
    """Runs a body, which may read the arrays around it. With no steps it swaps its last two."""
    *_, a, b = run(body, arrays)
    return [x if x.shape == y.shape else fitted(x, y.shape) for x, y in zip((b, a), like)]


def _cond(arrays, x, y, one, other):
    branches = [lambda *xs, body=b: two_like(body, [*arrays, *xs], xs) for b in (one, other, [])]
    return lax.switch(first(x) % 4, branches, x, y)


def _while(arrays, x, y, body, _):
    def step(state):
        return [state[0] - 1, *two_like(body, [*arrays, *state], state[1:])]

    return lax.while_loop(lambda state: state[0] > 0, step, [first(y) % 4, x, y])[1:]


def _scan(arrays, x, y, body, other):
    def step(carries, row):
        return two_like(body, [*arrays, row, *carries], carries), run(other, [row, *carries])[-1]

    carries, outputs = lax.scan(step, [x, y], rows(y)[:5], reverse=len(body) % 2)
    return [*carries, outputs.reshape(len(outputs), -1)[:, :9]]


def _vmap(arrays, x, y, body, _):
    mapped = jax.vmap(lambda row: run(body, [*arrays, y, row])[-1])(rows(x)[:5])
    return [mapped.reshape(len(mapped), -1)[:, :9]]


NESTED = {"cond": _cond, "while": _while, "scan": _scan, "vmap": _vmap}


def steps(depth):
    places = st.integers(0, 5)
    step = st.tuples(st.sampled_from(list(SIMPLE)), places, places)
    if depth:
        inner = steps(depth - 1)
        step |= st.tuples(st.sampled_from(list(NESTED)), places, places, inner, inner)
    return st.lists(step, min_size=2 * (depth == 3), max_size=6)


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(steps(3), st.lists(st.sampled_from(SHAPES), min_size=2, max_size=3), st.integers(1, 3))
def test_a_random_program_gives_xlas_results(program, shapes, spacing):
    rng = np.random.default_rng(spacing)
    arrays = [np.array(rng.integers(-50, 50, shape), np.int32) for shape in shapes]
    # What is not returned may be fused, or overwritten in place.
    assert_like_xla(lambda *arrays: run(program, arrays)[::-spacing], *arrays)
