"""Reads and writes at places that are known only at run time, and reduces along axes.

An indexed view has one axis in front for each index. Every index is clamped to its axis here, in
`_offsets`, which is why no data can make a program reach outside its buffers.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .arithmetic import apply, convert, map_node, neutral
from .loop_order import memory_order
from .nodes import Buffer, current_graph
from .stacks import by_columns, column_indices, full, known_value, laid_out, resolved, stores
from .views import StridedView, whole

# The type of an offset, which counts elements.
OFFSET = np.dtype(np.int32)
# A reduction of this many numbers or fewer is written out, with no loop. It is a round choice: more
# would lengthen the code, and fewer would make more tiny loops, each with a buffer.
MOST_UNROLLED = 8


def widened(index: StridedView) -> StridedView:
    """Returns an index in a type that can hold the length of any axis."""
    return convert(index, OFFSET) if index.dtype.itemsize < OFFSET.itemsize else index


def _offsets(indexed: StridedView, indices: Sequence[StridedView]) -> StridedView:
    """Returns, for each entry, how many elements the clamped indices move it from index 0."""
    first, last = indexed.extent()
    assert first >= 0 and last < indexed.node.size
    total = full(indexed.shape[len(indices) :], 0, OFFSET)
    for index, length, stride in zip(indices, indexed.shape, indexed.strides):
        if stride:
            clamped = convert(apply("min", apply("max", widened(index), 0), length - 1), OFFSET)
            total = apply("add", total, apply("mul", clamped, stride))
    return total


def _first_choice(
    indexed: StridedView, offsets: StridedView
) -> tuple[StridedView, StridedView | None]:
    """Returns the view at index 0 of its indexed axes, and the offsets that remain to be added.

    An offset that is known becomes a part of the view, and None is returned in its place.
    """
    view = indexed.transpose(range(indexed.ndim - offsets.ndim, indexed.ndim))
    shift = known_value(resolved(offsets))
    if shift is None:
        return view, offsets
    return view._replace(offset=view.offset + int(shift)), None


def take(source: StridedView, indices: Sequence[StridedView]) -> StridedView:
    """Returns the array whose entry `p` is `source[indices[0][p], indices[1][p], ..., p]`."""

    def take_column(source: StridedView, *indices: StridedView) -> StridedView:
        view, offsets = _first_choice(source, _offsets(source, indices))
        return view if offsets is None else map_node("gather", view.dtype, view, resolved(offsets))

    shape = source.shape[len(indices) :]
    if not indices or 0 in shape:
        return source.transpose(range(len(indices), source.ndim))
    return by_columns(take_column, source, *(index.broadcast(shape) for index in indices))


def update(
    base: StridedView,
    window: Callable[[StridedView], StridedView],
    values: StridedView,
    indices: Sequence[StridedView] = (),
    mask: StridedView | None = None,
    combine: str | None = None,
) -> StridedView:
    """Returns a copy of `base` with the values written where `take(window(base), indices)` reads.

    See `Store` for `mask` and `combine`.
    """
    if not values.size or not base.size:
        return base
    buffer = Buffer(base.dtype, base.size, laid_out(base))
    result = whole(buffer, base.shape, memory_order(base.shape))
    indexed = window(result)
    place, offsets = _first_choice(indexed, _offsets(indexed, indices))
    buffer.steps += stores(place, values, offsets, mask and mask.broadcast(values.shape), combine)
    graph = current_graph()
    graph.add(buffer, graph.home(filter(None, (buffer.base, values, offsets, mask))))
    return result


def reduce(operation: str, view: StridedView, axes: Sequence[int]) -> StridedView:
    """Returns `view` reduced along `axes` by a binary operation, such as "add"."""
    kept = [axis for axis in range(view.ndim) if axis not in axes]
    shape, dtype = tuple(view.shape[axis] for axis in kept), view.dtype
    if not view.size:
        return full(shape, neutral(operation, dtype), dtype)
    if math.prod(view.shape[axis] for axis in axes) <= MOST_UNROLLED:
        terms = [view.column(axes, i).transpose(kept) for i in column_indices(view.shape, axes)]
        return functools.reduce(functools.partial(apply, operation), terms)
    view = convert(view, accumulator(operation, dtype))
    start = full(shape, neutral(operation, view.dtype), view.dtype)
    total = update(start, lambda x: x.broadcast(view.shape, kept), view, combine=operation)
    return convert(total, dtype)


def accumulator(operation: str, dtype: np.dtype) -> np.dtype:
    """Returns the type in which a long reduction keeps its total.

    A sum of float32 is kept in float64, since adding its terms in turn would lose more than XLA
    does.
    """
    return np.dtype(np.float64) if operation == "add" and dtype == np.float32 else dtype
