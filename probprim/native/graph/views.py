"""An array is a strided view of a node, as in NumPy, so that slicing or transposing it is free."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class StridedView(NamedTuple):
    """An array whose element `i` is element `offset + sum(i * strides)` of a node.

    An axis of length 1 always has a stride of 0, so views of the same elements are equal.
    """

    node: Any
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_uniform(self) -> bool:
        """Returns whether the array repeats a single element."""
        return not any(self.strides)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == row_major(self.shape)

    def extent(self) -> tuple[int, int]:
        """Returns the first and the last element of the node that the view reaches."""
        first = last = self.offset
        for length, stride in zip(self.shape, self.strides):
            if stride < 0:
                first += (length - 1) * stride
            else:
                last += (length - 1) * stride
        return first, last

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "StridedView":
        """Stretches the array to a shape. Its own axes become `axes`, by default the last ones."""
        if shape == self.shape:
            return self
        strides = [0] * len(shape)
        for axis, stride in zip(range(-self.ndim, 0) if axes is None else axes, self.strides):
            strides[axis] = stride
        return StridedView(self.node, tuple(shape), tuple(strides), self.offset)

    def transpose(self, axes: Sequence[int]) -> "StridedView":
        """Keeps these axes, in this order. Of an axis that is left out, it keeps the first row."""
        shape, strides = self.shape, self.strides
        return StridedView(
            self.node,
            tuple([shape[axis] for axis in axes]),
            tuple([strides[axis] for axis in axes]),
            self.offset,
        )

    def move_axis(self, source: int, destination: int) -> "StridedView":
        axes = [axis for axis in range(self.ndim) if axis != source % self.ndim]
        axes.insert(destination % self.ndim, source)
        return self.transpose(axes)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "StridedView":
        length = len(range(start, stop, step))
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step * (length > 1)
        offset = self.offset + start * self.strides[axis]
        return StridedView(self.node, tuple(shape), tuple(strides), offset)

    def column(self, axes: Iterable[int], index: Iterable[int]) -> "StridedView":
        """Takes one place along each of these axes, and keeps them with a length of 1."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, place in zip(axes, index):
            offset += place * strides[axis]
            shape[axis], strides[axis] = 1, 0
        return StridedView(self.node, tuple(shape), tuple(strides), offset)

    def row(self, place: int) -> "StridedView":
        """Returns the array at `place` along the first axis, which is dropped."""
        offset = self.offset + place * self.strides[0]
        return StridedView(self.node, self.shape[1:], self.strides[1:], offset)

    def reshaped(self, shape: Shape) -> "StridedView | None":
        """Returns the same elements in another shape, or None if no strides can give that."""
        # Neighbouring axes that step evenly merge into a run, with a length and a stride. Each
        # new axis must then divide what is left of one run.
        runs: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides):
            if length == 1:
                continue
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
        strides, left, step = [], 1, 0
        for length in shape:
            if left == 1 and length > 1:
                left, step = runs.pop(0)
            if left % length:
                return None
            left //= length
            strides.append(left * step * (length > 1))
        return StridedView(self.node, tuple(shape), tuple(strides), self.offset)


def row_major(shape: Shape) -> Shape:
    """Returns the strides of a contiguous array, with 0 for each axis of length 1."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step * (length > 1))
        step *= length
    return tuple(strides[::-1])


def whole(node: Any, shape: Shape, order: Sequence[int] | None = None) -> StridedView:
    """Views all of a node, whose memory holds these axes in this order, the last varying fastest.

    The array is the same all along any other axis.
    """
    if order is None:
        return StridedView(node, shape, row_major(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step * (shape[axis] > 1)
        step *= shape[axis]
    return StridedView(node, shape, tuple(strides))
