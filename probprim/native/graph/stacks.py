"""Makes arrays from constants and from pieces of other arrays, without copying until it must.

A `Stack` is its pieces laid end to end. A view that falls within one piece is passed on to that
piece, so a stack that is only ever taken apart again is never written to memory.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .loop_order import LANES, loop_order, memory_order, short_axes
from .nodes import Buffer, Constant, Store, current_graph
from .views import Shape, StridedView, row_major, whole


class Stack(Buffer):
    """A buffer of pieces laid end to end. `starts` has the offset of each, and then the size."""

    def __init__(self, pieces: tuple[StridedView, ...]):
        self.operands = pieces
        self.starts = [0, *itertools.accumulate(piece.size for piece in pieces)]
        super().__init__(pieces[0].dtype, self.starts[-1])

    @functools.cached_property
    def writers(self) -> Sequence[Store]:
        places = (
            StridedView(self, piece.shape, row_major(piece.shape), start)
            for piece, start in zip(self.operands, self.starts)
        )
        return [one for pair in zip(places, self.operands) for one in stores(*pair)]


def stores(
    place: StridedView,
    values: StridedView,
    offsets: StridedView | None = None,
    mask: StridedView | None = None,
    combine: str | None = None,
) -> Iterator[Store]:
    """Yields a `Store` for each column, with its axes in the order of its loops.

    An axis along which the offsets vary stays whole, so that the last write to a place wins.
    """
    axes = [a for a in short_axes(place.shape) if offsets is None or not offsets.strides[a]]
    for index in column_indices(place.shape, axes):
        views: list = [x and resolved(x.column(axes, index)) for x in (values, offsets, mask)]
        views.append(place.column(axes, index))
        loops = [axis for axis, length in enumerate(views[0].shape) if length > 1]
        order = loop_order(loops, list(filter(None, views)))
        views = [view and view.transpose(order) for view in views]
        yield Store(views[3], views[0], views[1], views[2], combine)


def constant(values: Any, dtype: Any = None) -> StridedView:
    array = np.array(values, dtype, order="C")
    if array.size > 1:
        return whole(Constant(array.reshape(-1)), array.shape)
    return full(array.shape, array.flat[0] if array.size else 0, array.dtype)


def full(shape: Shape, value: Any, dtype: Any) -> StridedView:
    """Returns an array that repeats one number, which takes no memory of its own."""
    return StridedView(
        current_graph().number(np.array(value, dtype)), tuple(shape), (0,) * len(shape)
    )


def iota(length: int, dtype: Any = np.int32) -> StridedView:
    return constant(np.arange(length).astype(dtype))


def known_value(view: StridedView) -> Any:
    """Returns the number that fills the array, or None if no such number is known."""
    is_known = type(view.node) is Constant and view.is_uniform
    return view.node.values[view.offset] if is_known else None


def resolved(view: StridedView) -> StridedView:
    """Returns `view` as a view of the piece of a stack in which it lies, if there is one.

    A view of one element of a constant becomes a view of the shared node for that number.
    """
    node = view.node
    while type(node) is Stack:
        first, last = view.extent()
        place = bisect.bisect_right(node.starts, first) - 1
        piece = node.operands[place]
        if last >= node.starts[place + 1] or piece.ndim > 1:
            return view
        (step,) = piece.strides
        offset = piece.offset + (view.offset - node.starts[place]) * step
        view = StridedView(piece.node, view.shape, tuple([s * step for s in view.strides]), offset)
        node = view.node
    if type(node) is Constant and node.size > 1 and view.is_uniform:
        return full(view.shape, node.values[view.offset], node.dtype)
    return view


def cuts(vector: StridedView) -> list[int]:
    """Returns the places at which a vector passes from one piece of a stack to the next."""
    if type(vector.node) is not Stack or vector.strides != (1,):
        return []
    places = (start - vector.offset for start in vector.node.starts)
    return [place for place in places if 0 < place < vector.size]


def segments(vector: StridedView, places: Sequence[int]) -> list[StridedView]:
    """Returns the stretches into which `vector` falls when it is cut at `places`."""
    ends = [0, *places, vector.size]
    return [resolved(vector.slice(0, *pair)) for pair in itertools.pairwise(ends)]


def _pieces(view: StridedView) -> Iterator[StridedView]:
    """Yields the array's elements in order, as vectors wherever that takes only a few."""
    view = resolved(view)
    vector = view.reshaped((view.size,))
    if vector is not None:
        if vector.size == 1:
            yield vector
        else:
            places = range(1, vector.size) if vector.size < LANES else cuts(vector)
            yield from segments(vector, places)
        return
    view = view.transpose([axis for axis, length in enumerate(view.shape) if length > 1])
    if 0 in short_axes(view.shape):
        for place in range(view.shape[0]):
            yield from _pieces(view.row(place))
    else:
        yield view


def stacked(
    views: Sequence[StridedView], shape: Shape, order: Sequence[int] | None = None
) -> StridedView:
    """Returns the array whose memory is these arrays end to end, with its axes in this order."""
    pieces = tuple([piece for view in views for piece in _pieces(view)])
    return whole(current_graph().shared(Stack, pieces), shape, order)


def reshape(view: StridedView, shape: Shape) -> StridedView:
    """Returns the array in another shape: by new strides if possible, and otherwise as a stack."""
    return view.reshaped(shape) or resolved(view).reshaped(shape) or stacked([view], shape)


def in_memory(view: StridedView) -> StridedView:
    """Returns the array as a contiguous stretch of memory."""
    view = resolved(view)
    has_memory = view.node.size > 1 or type(view.node) is Constant
    return view if view.is_contiguous and has_memory else stacked([view], view.shape)


def settled(view: StridedView) -> StridedView:
    """Returns the array in a form that one copy or fill can write: contiguous, or uniform."""
    view = resolved(view)
    return view if view.is_uniform else in_memory(view)


def laid_out(view: StridedView) -> StridedView:
    """Returns the settled array, with its axes in the order in which a buffer holds them."""
    return settled(view.transpose(memory_order(view.shape)))


def concatenate(views: Sequence[StridedView], axis: int) -> StridedView:
    shape = list(views[0].shape)
    shape[axis] = sum(view.shape[axis] for view in views)
    views = [view for view in views if view.size]
    if len(views) == 1:
        return views[0]
    outer = [other for other in short_axes(tuple(shape)) if other != axis]
    order = [*outer, axis]
    order += [other for other in range(len(shape)) if other not in order]
    columns = [
        view.column(outer, index).transpose(order)
        for index in column_indices(shape, outer)
        for view in views
    ]
    return stacked(columns, tuple(shape), order)


def stack(rows: Sequence[StridedView], axis: int = 0) -> StridedView:
    return concatenate([row.broadcast((1, *row.shape)).move_axis(0, axis) for row in rows], axis)


def column_indices(shape: Sequence[int], axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yields each combination of places along `axes`, in row-major order."""
    return itertools.product(*[range(shape[axis]) for axis in axes])


def by_columns(fun: Callable[..., StridedView], *views: StridedView) -> StridedView:
    """Applies an elementwise function to each column of the arrays, which have one shape.

    An axis along which none of them varies is computed only once. The first array may have further
    axes in front, which `fun` must take away.
    """
    shape = views[-1].shape
    if not shape:
        return fun(*map(resolved, views))
    varying = [a for a in range(-len(shape), 0) if any(view.strides[a] for view in views)]
    needed = tuple([n if a - len(shape) in varying else 1 for a, n in enumerate(shape)])
    if needed != shape:
        views = tuple(v._replace(shape=v.shape[: -len(shape)] + needed) for v in views)
    axes = [axis - len(shape) for axis in short_axes(needed)]
    if not axes:
        return fun(*map(resolved, views)).broadcast(shape)
    columns = [
        fun(*[resolved(view.column(axes, index)) for view in views])
        for index in column_indices(shape, axes)
    ]
    return stacked(columns, needed, memory_order(needed)).broadcast(shape)
