"""Sums each distinct row of the data once, times the number of rows that are like it.

A survey of many people in a few cells, with a binary answer, has far fewer distinct rows than rows.
The distinct rows are found on the host, since their number is a shape. Equal rows of data give
equal terms only if each term reads nothing but its own row and the latents, so that is proved
for each sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from ..flat.expressions import Expressions, Value
from .narrowing import can_narrow, source_axis
from .row_sums import RowSum, row_sum, weighted_sums

# With fewer rows than this, merging saves less than a step of the sampler costs. A higher limit
# would miss real savings. This is a round choice.
_FEWEST_ROWS = 1024
# If so many random rows are all distinct, then few rows are alike, and the search ends without
# sorting them all. This is a round choice. A smaller sample misses like rows in large data.
_SAMPLE = 4096


class LikeRows(NamedTuple):
    """The index of the first row of each kind, and each kind's count. Padding has a count of 0."""

    first: Any
    counts: Any


def find_like_rows(data: list) -> LikeRows | None:
    """Returns the like rows of the longest arrays, or None unless merging at least halves them."""
    arrays = _longest(data)
    count = len(arrays[0]) if arrays else 0
    if count < _FEWEST_ROWS or not all(map(compat.is_readable, arrays)):
        return None
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in arrays):
        return None
    arrays = list(map(np.asarray, arrays))
    sample = np.random.default_rng(0).choice(count, min(count, _SAMPLE), replace=False)
    if len(np.unique(_as_bytes([x[sample] for x in arrays]))) == len(sample):
        return None
    _, first, counts = np.unique(_as_bytes(arrays), return_index=True, return_counts=True)
    # Rounding the number up by at most a quarter lets similar data share the compiled code.
    step = 1 << max(len(first).bit_length() - 3, 0)
    padding = (0, -len(first) % step)
    if 2 * (len(first) + padding[1]) > count:
        return None
    return LikeRows(
        np.pad(first, padding).astype(np.int32), np.pad(counts, padding).astype(np.int32)
    )


def _longest(data: Sequence) -> list:
    """Returns the non-empty arrays whose first axis is the longest among the data."""
    count = max((len(x) for x in data if np.ndim(x) and x.size), default=0)
    return [x for x in data if np.shape(x)[:1] == (count,) and x.size]


def _as_bytes(arrays: list[np.ndarray]) -> np.ndarray:
    """Returns one string of bytes for each row of all the arrays."""
    whole = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays])
    return whole.view(f"V{whole.shape[1]}")[:, 0]


def sum_of_like_rows(
    into: Expressions, rows: Value, data: Sequence, like: LikeRows
) -> Value | None:
    """Returns the sum by the distinct rows, or None if that cannot be proved right."""
    arrays = _longest(data)
    found = RowSum.of(rows)
    if found is None or found.length != len(arrays[0]):
        return None
    block, roots = found.narrowed(len(like.first)), set(map(id, arrays))
    pairs = list(zip(found.inputs, block.axes)) if block else []
    if block is None or not all(axis is None or _follows(x, axis, roots) for x, axis in pairs):
        return None
    counts = jnp.expand_dims(like.counts, [i for i in range(len(rows.shape)) if i != found.axis])
    taken = [
        jnp.take(x.known, like.first, axis, mode="clip") for x, axis in pairs if axis is not None
    ]
    axes, count = block.axes[: len(pairs)], found.num_latents

    def value_and_slopes(*args: jax.Array) -> tuple:
        counts, *rest = args[len(axes) :]
        pieces = [x if axis is None else rest.pop(0) for x, axis in zip(args, axes)]
        return weighted_sums(block, pieces, count, lambda x: jnp.where(counts > 0, counts * x, 0))

    extra = map(into.constant, [counts.astype(rows.aval.dtype), *taken])
    return row_sum(into, found, value_and_slopes, *extra)


def _follows(value: Value, axis: int, roots: set[int]) -> bool:
    """Returns whether each entry along an axis is one function of that row of the root arrays."""
    if value.step is None:
        return axis == 0 and id(value.known) in roots
    eqn = value.step.eqn
    if not (can_narrow(eqn) or eqn.primitive.name in ("concatenate", "stack", "slice")):
        return False
    sources = [(x, source_axis(eqn, i, axis)) for i, x in enumerate(value.operands)]
    rows = [(x, source) for x, source in sources if source is not None]
    is_made_of_rows = bool(rows) or eqn.primitive.name == "broadcast_in_dim"
    return is_made_of_rows and all(_follows(x, source, roots) for x, source in rows)
