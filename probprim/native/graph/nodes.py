"""The values of a program, the steps that write them, and the nested regions in which they live.

A node is a flat run of numbers. Its `operands` are the views that it reads, and its `writers` are
the steps that fill it. A `Map` is both a value and the step that computes it.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..errors import Unsupported
from .views import Shape, StridedView

# LLVM's time grows faster than the length of one function: 110,000 operations take about 40 s.
# XLA is slower still on the draws of hundreds of sites, so a lower value gains nothing there. This
# one is a round choice, which bounds the memory that LLVM takes.
_MOST_NODES = 400_000


@dataclass(eq=False)
class Region:
    """The whole program, a loop's body or one branch, with its nodes in order of creation.

    `depth` counts the regions around it. Once it is no longer open, its nodes cannot be shared.
    """

    depth: int
    nodes: list["Node"] = field(default_factory=list)
    is_open: bool = True


# Arguments and constants belong to no region of the program.
OUTSIDE = Region(-1)


class Node:
    """A flat run of `size` numbers of one type, which is computed in `region`."""

    dtype: np.dtype
    size: int
    region: Region = OUTSIDE
    operands: Sequence[StridedView] = ()

    @property
    def writers(self) -> Sequence[Any]:
        """Returns the steps that fill this node, in order."""
        return ()


class Argument(Node):
    def __init__(self, dtype: np.dtype, size: int):
        self.dtype, self.size = dtype, size


class Constant(Node):
    def __init__(self, values: np.ndarray):
        self.values, self.dtype, self.size = values, values.dtype, values.size


class Map(Node):
    """An elementwise operation, whose operands all have the shape `domain`.

    The operation "gather" is the exception to being elementwise: it reads its first operand further
    on, by as many elements as its second says.
    """

    def __init__(self, operation: str, dtype: np.dtype, operands: tuple[StridedView, ...]):
        self.operation, self.dtype, self.operands = operation, dtype, operands
        self.domain = operands[0].shape
        self.size = math.prod(self.domain)

    @property
    def writers(self) -> Sequence[Any]:
        return (self,)


@dataclass(eq=False)
class Store:
    """A step that writes `values` into `place`, which is a view of a buffer with the same shape.

    Each value goes `offsets` elements further on, and only where `mask` is true. With `combine`,
    such as "add", the value is combined with what is there, so a place with a stride of 0 makes a
    sum.
    """

    place: StridedView
    values: StridedView
    offsets: StridedView | None = None
    mask: StridedView | None = None
    combine: str | None = None

    @property
    def domain(self) -> Shape:
        return self.place.shape

    @property
    def operands(self) -> list[StridedView]:
        return [view for view in (self.values, self.offsets, self.mask) if view is not None]


class Buffer(Node):
    """Memory that begins as a copy of `base`, if there is one, and is then changed by its writers.

    The base is contiguous or uniform. If nothing reads it later, its memory is taken over.
    """

    def __init__(self, dtype: np.dtype, size: int, base: StridedView | None = None):
        self.dtype, self.size, self.base = dtype, size, base
        self.steps: list[Any] = []

    @property
    def writers(self) -> Sequence[Any]:
        return self.steps


class Result(Buffer):
    """What a loop carries, a branch returns or a routine writes. One number needs no memory.

    Its `sources` have its value at the end of each region of its writer.
    """

    sources: Sequence[StridedView] = ()


class Parameter(Node):
    """A loop's carry, as the body of the loop sees it."""

    def __init__(self, result: Result):
        self.result, self.dtype, self.size = result, result.dtype, result.size


@dataclass(eq=False)
class LoopNode:
    """A step that runs its one region for as long as its first result is true."""

    results: list[Result]
    regions: list[Region]
    parameters: list[Parameter]
    operands: Sequence[StridedView] = ()


@dataclass(eq=False)
class Branch:
    """A step that runs the region which its operand numbers, or the last if there is none such."""

    results: list[Result]
    regions: list[Region]
    operands: Sequence[StridedView]


@dataclass(eq=False)
class LibraryNode:
    """A step that calls a routine of BLAS or LAPACK with the address of each argument.

    The routine reads the arguments that are views, and writes those that are buffers.
    """

    routine: str
    arguments: list[StridedView | Buffer]

    @property
    def operands(self) -> list[StridedView]:
        return [one for one in self.arguments if isinstance(one, StridedView)]

    @property
    def results(self) -> list[Buffer]:
        return [one for one in self.arguments if isinstance(one, Buffer)]


_Node = TypeVar("_Node", bound=Node)
_graph: contextvars.ContextVar["NodeGraph"] = contextvars.ContextVar("graph")


class NodeGraph:
    """A program under construction. It merges equal nodes, and lifts each out of what loops it can.

    A node never leaves a branch, since it would then cost time when the branch is not taken.
    """

    def __init__(self, most_elements: int):
        self.most_elements = most_elements
        # `_outermost` is as far as a new node may be lifted: the nearest branch, or the root.
        self.root = self.region = self._outermost = Region(0)
        self._shared: dict[Hashable, Any] = {}
        self._num_nodes = 0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes this the graph that `current_graph` returns, within a `with` block."""
        token = _graph.set(self)
        try:
            yield
        finally:
            _graph.reset(token)

    @contextlib.contextmanager
    def inner_region(self, is_branch: bool) -> Iterator[Region]:
        """Opens the region of a loop's body or a branch, for the nodes made in a `with` block."""
        before = self.region, self._outermost
        self.region = Region(self.region.depth + 1)
        if is_branch:
            self._outermost = self.region
        yield self.region
        self.region.is_open = False
        self.region, self._outermost = before

    def home(self, operands: Iterable[StridedView]) -> Region:
        """Returns the outermost region in which a node with these operands may be computed."""
        region = self._outermost
        for view in operands:
            if view.node.region.depth > region.depth:
                region = view.node.region
        return region

    def add(self, node: _Node, region: Region) -> _Node:
        """Appends `node` to `region`, and raises `Unsupported` if the program is now too long."""
        self._num_nodes += 1
        if self._num_nodes > _MOST_NODES:
            raise Unsupported(f"it has over {_MOST_NODES:,} operations")
        node.region = region
        region.nodes.append(node)
        return node

    def shared(self, kind: Callable[..., _Node], *arguments: Hashable) -> _Node:
        """Returns the node `kind(*arguments)`, which is made only if no equal one is in scope."""
        key = (kind, arguments)
        node = self._shared.get(key)
        if node is None or not node.region.is_open:
            node = self._shared[key] = kind(*arguments)
            self.add(node, self.home(node.operands))
        return node

    def number(self, value: np.ndarray) -> Constant:
        """Returns the one node for a constant of one element."""
        key = (value.dtype, value.tobytes())
        if key not in self._shared:
            self._shared[key] = Constant(value.reshape(1))
        return self._shared[key]


current_graph = _graph.get
