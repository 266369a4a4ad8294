"""Makes loops and branches. A small array passes through them as scalars, and a large in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .arithmetic import apply, convert
from .indexing import OFFSET, take, update
from .loop_order import memory_order, short_axes
from .nodes import Branch, LoopNode, Node, Parameter, Result, current_graph
from .stacks import column_indices, full, known_value, laid_out, resolved, stacked
from .views import Shape, StridedView, whole

Step = Callable[[list[StridedView]], list[StridedView]]


def _is_small(shape: Shape) -> bool:
    """Returns whether an array of this shape is unrolled into scalars along every axis."""
    return math.prod(shape[axis] for axis in short_axes(shape)) == math.prod(shape)


def _split(views: Sequence[StridedView]) -> Iterator[StridedView]:
    """Yields the parts that pass through a loop or a branch, leaving out empty arrays.

    A small array gives each of its scalars, and a large one is a single part.
    """
    for view in views:
        if _is_small(view.shape):
            axes = short_axes(view.shape)
            for index in column_indices(view.shape, axes):
                yield resolved(view.column(axes, index).transpose(()))
        elif view.size:
            yield laid_out(view)


def _joined(nodes: Sequence[Node], like: Sequence[StridedView]) -> list[StridedView]:
    """Returns arrays of the shapes of `like`, given a node for each part that `_split` yields."""
    remaining = iter(nodes)

    def join(view: StridedView) -> StridedView:
        if not view.size:
            return view
        if view.size == 1 or not _is_small(view.shape):
            return whole(next(remaining), view.shape, memory_order(view.shape))
        return stacked([whole(next(remaining), ()) for _ in range(view.size)], view.shape)

    return list(map(join, like))


def while_loop(
    goes_on: Callable[[list[StridedView]], StridedView], step: Step, start: list[StridedView]
) -> list[StridedView]:
    """Does what `lax.while_loop` does, on a list of arrays.

    The condition becomes the first carry, so it is computed before the loop and at the end of each
    pass.
    """
    graph = current_graph()
    start = [goes_on(start), *start]
    results = [Result(part.dtype, part.size, part) for part in _split(start)]
    with graph.inner_region(is_branch=False) as body:
        parameters = [graph.add(Parameter(result), body) for result in results]
        carries = step(_joined(parameters, start)[1:])
        ends = list(_split([goes_on(carries), *carries]))
    loop = LoopNode(results, [body], parameters)
    for result, end in zip(results, ends, strict=True):
        result.steps, result.sources = [loop], [end]
        graph.add(result, graph.region)
    return _joined(results, start)[1:]


def switch(
    index: StridedView, branches: Sequence[Callable[[], list[StridedView]]]
) -> list[StridedView]:
    """Returns the outputs of the branch that `index` numbers, or of the last if out of range."""
    graph, index = current_graph(), resolved(convert(index, OFFSET))
    number = known_value(index)
    if number is not None:
        return branches[number if 0 <= number < len(branches) else -1]()
    branch, ends = Branch([], [], [index]), []
    for run in branches:
        with graph.inner_region(is_branch=True) as region:
            outputs = run()
            ends.append(list(_split(outputs)))
        branch.regions.append(region)
    for sources in zip(*ends):
        result = graph.add(Result(sources[0].dtype, sources[0].size), graph.region)
        result.steps, result.sources = [branch], sources
        branch.results.append(result)
    return _joined(branch.results, outputs)


def scan(
    step: Callable[
        [list[StridedView], list[StridedView]], tuple[list[StridedView], list[StridedView]]
    ],
    start: list[StridedView],
    inputs: Sequence[StridedView],
    output_types: Sequence[tuple[Shape, Any]],
    length: int,
    reverse: bool = False,
) -> tuple[list[StridedView], list[StridedView]]:
    """Does what `lax.scan` does. `output_types` has the shape and dtype of each stacked output."""
    if length == 1:
        carries, rows = step(start, [x.row(0) for x in inputs])
        return carries, [row.broadcast((1, *row.shape)) for row in rows]
    outputs = [full(shape, 0, dtype) for shape, dtype in output_types]
    if length == 0:
        return start, outputs
    end = 1 + len(start)

    def one_pass(state: list[StridedView]) -> list[StridedView]:
        place = state[0]
        carries, rows = step(state[1:end], [take(x, [place]) for x in inputs])
        filled = [update(x, lambda x: x, row, [place]) for x, row in zip(state[end:], rows)]
        return [apply("add", place, -1 if reverse else 1), *carries, *filled]

    first, stop = (length - 1, -1) if reverse else (0, length)
    state = [full((), first, np.int32), *start, *outputs]
    state = while_loop(lambda state: apply("ne", state[0], stop), one_pass, state)
    return state[1:end], state[end:]
