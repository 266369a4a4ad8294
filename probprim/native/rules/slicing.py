"""Rules for gathers, scatters and dynamic slices, which all move a window by an array's entries."""

import functools
from collections.abc import Sequence

from jax import lax

from ..._util.compat import Equation
from ..errors import Unsupported
from ..graph.arithmetic import BOOL, apply, neutral, select
from ..graph.indexing import take, update, widened
from ..graph.stacks import full
from ..graph.views import Shape, StridedView
from .translation import rule

_MODE = lax.GatherScatterMode


def _windows(
    x: StridedView, indexed: Sequence[int], shape: Shape, axes: dict[int, int], sizes: Shape
) -> StridedView:
    """Returns every place of a window in `x`, with an axis in front for each indexed axis.

    The window has `sizes` along the axes of `x`. `axes` maps those to the axes of `shape`.
    """
    if not x.size:
        raise Unsupported("it indexes an empty array")
    lengths = [*(x.shape[axis] - sizes[axis] + 1 for axis in indexed), *shape]
    strides = [*(x.strides[axis] for axis in indexed), *[0] * len(shape)]
    for axis, place in axes.items():
        strides[len(indexed) + place] = x.strides[axis]
    strides = [stride * (length > 1) for stride, length in zip(strides, lengths)]
    return StridedView(x.node, tuple(lengths), tuple(strides), x.offset)


def _slices(x: StridedView, shape: Shape) -> StridedView:
    """Returns every slice of `x` that has this shape, with an axis in front for each start."""
    return _windows(x, range(x.ndim), shape, {axis: axis for axis in range(x.ndim)}, shape)


@rule("dynamic_slice")
def _dynamic_slice(eqn: Equation, x: StridedView, *starts: StridedView) -> StridedView:
    return take(_slices(x, eqn.outvars[0].aval.shape), starts)


@rule("dynamic_update_slice")
def _dynamic_update_slice(
    eqn: Equation, x: StridedView, values: StridedView, *starts: StridedView
) -> StridedView:
    if values.shape == x.shape:
        return values
    return update(x, lambda base: _slices(base, values.shape), values, starts)


class _Indexing:
    """The dimension numbers of a gather or a scatter, which have the same five fields in order.

    `shape` is that of the gather's result, or of the scatter's updates.
    """

    def __init__(
        self, numbers: Sequence[Sequence[int]], x: StridedView, starts: StridedView, shape: Shape
    ):
        window_axes, collapsed, self._indexed, batched, batched_starts = numbers
        batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
        kept = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batched)]
        self._shape, self._axes = shape, dict(zip(kept, window_axes))
        self._sizes = tuple(shape[self._axes[a]] if a in kept else 1 for a in range(x.ndim))
        self._axes |= {axis: batch_axes[other] for axis, other in zip(batched, batched_starts)}
        rows = starts.move_axis(-1, 0)
        self.indices = [rows.row(i).broadcast(shape, batch_axes) for i in range(rows.shape[0])]

    def windows(self, x: StridedView) -> StridedView:
        """Returns every window of `x` that the indices could choose, for `take` or `update`."""
        return _windows(x, self._indexed, self._shape, self._axes, self._sizes)

    def is_inside(self, x: StridedView) -> StridedView:
        """Returns, for each entry, whether its window lies wholly inside `x`."""
        flags = [full(self._shape, True, BOOL)]
        for index, length in zip(map(widened, self.indices), self.windows(x).shape):
            flags += [apply("ge", index, 0), apply("lt", index, length)]
        return functools.reduce(functools.partial(apply, "and"), flags)


@rule("gather")
def _gather(eqn: Equation, x: StridedView, starts: StridedView) -> StridedView:
    indexing = _Indexing(eqn.params["dimension_numbers"], x, starts, eqn.outvars[0].aval.shape)
    taken = take(indexing.windows(x), indexing.indices)
    if eqn.params["mode"] in (_MODE.CLIP, _MODE.PROMISE_IN_BOUNDS):
        return taken
    if eqn.params["mode"] != _MODE.FILL_OR_DROP or x.dtype != eqn.invars[0].aval.dtype:
        raise Unsupported("it has an unknown form of gather")
    return select(indexing.is_inside(x), taken, eqn.params["fill_value"])


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(
    eqn: Equation, x: StridedView, starts: StridedView, values: StridedView
) -> StridedView:
    """Writes the windows, and as XLA does, drops any that is not wholly inside unless it clips."""
    combine = eqn.primitive.name.partition("-")[2] or None
    if combine is None and eqn.params["update_jaxpr"] is not None:
        raise Unsupported("it has a scatter that applies a function")
    if combine == "sub":
        combine, values = "add", apply("neg", values)
    indexing = _Indexing(eqn.params["dimension_numbers"], x, starts, values.shape)
    mask = None if eqn.params["mode"] == _MODE.CLIP else indexing.is_inside(x)
    if mask and combine:
        values = select(mask, values, neutral(combine, x.dtype))
        mask = None
    return update(x, indexing.windows, values, indexing.indices, mask, combine)
