"""Decides which axes of an array are unrolled, and which one the vector instructions run along."""

import functools
import math
from collections.abc import Sequence

from .views import Shape, StridedView

# The lanes of the narrowest vector, which is 16 bytes of float32. An axis is short if it cannot
# fill that.
LANES = 4
# The most columns into which an array is split. Each column repeats the code, so this allows a 3 x
# 3 matrix for each row and no more. An array with more keeps its short loops.
_MOST_COLUMNS = 9
# Rough costs, counted in loads, of the arithmetic on one vector and of starting a loop. They are
# judgements. A wrong one picks a slower order of loops.
_ARITHMETIC, _START = 4, 8


@functools.lru_cache(maxsize=1024)
def short_axes(shape: Shape) -> tuple[int, ...]:
    """Returns the axes along which an array is split into columns, each of which is a node.

    A stack of small matrices is then a few long vectors, and a small array is a few scalars.
    """
    short = tuple(axis for axis, length in enumerate(shape) if 1 < length < LANES)
    is_one_column = sum(length >= LANES for length in shape) <= 1
    return short if is_one_column and math.prod(shape[a] for a in short) <= _MOST_COLUMNS else ()


def memory_order(shape: Shape) -> list[int]:
    """Returns the order in which a buffer holds its axes, so that each column is contiguous."""
    short = short_axes(shape)
    return [*short, *(axis for axis in range(len(shape)) if axis not in short)]


def loop_order(axes: list[int], views: Sequence[StridedView]) -> list[int]:
    """Returns `axes` in the order of their loops, outermost first, to read `views` quickly.

    The innermost is the axis with the least estimated cost for each element. The others go by
    falling stride in the view that varies along the most axes.
    """
    if len(axes) < 2:
        return axes
    fullest = max(views, key=lambda view: sum(map(bool, view.strides)))
    axes = sorted(axes, key=lambda axis: -(abs(fullest.strides[axis]) or math.inf))

    def cost_of_an_element(axis: int) -> float:
        length = fullest.shape[axis]
        loads = sum(1 if view.strides[axis] in (0, 1) else LANES for view in views)
        return (_START + math.ceil(length / LANES) * (_ARITHMETIC + loads)) / length

    innermost = min(reversed(axes), key=cost_of_an_element)
    return [*(axis for axis in axes if axis != innermost), innermost]
