"""Makes the nodes of elementwise operations, and skips those whose result is already known."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from .loop_order import loop_order
from .nodes import Map, current_graph
from .stacks import by_columns, cuts, full, known_value, segments, stacked
from .views import StridedView, whole

BOOL = np.dtype(bool)
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# These are the operations that indices and masks are made of, so they are done while compiling.
_FOLDS: dict[str, Any] = _COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}
# A sum is taken piece by piece up to this many pieces, which is a round choice. With more, each sum
# would be slow to make, and with fewer, more zeros would be added at run time.
_MOST_SEGMENTS = 24


def apply(operation: str, *operands: Any, dtype: Any = None) -> StridedView:
    """Applies an elementwise operation. Arrays are broadcast, and numbers take the arrays' type.

    The result has the type of the last operand, unless it is a comparison or `dtype` is given.
    """
    views = [x for x in operands if type(x) is StridedView]
    shape, kind = views[0].shape, views[-1].dtype
    if len(views) < len(operands) or any(view.shape != shape for view in views):
        shape = np.broadcast_shapes(*[view.shape for view in views])
        views = [
            x.broadcast(shape) if type(x) is StridedView else full(shape, x, kind) for x in operands
        ]
    if dtype is None:
        dtype = BOOL if operation in _COMPARISONS else kind
    if 0 in shape:
        return full(shape, 0, dtype)
    return by_columns(functools.partial(_simplified, operation, np.dtype(dtype)), *views)


def convert(view: StridedView, dtype: Any) -> StridedView:
    return view if view.dtype == dtype else apply("copy", view, dtype=dtype)


def select(flag: StridedView, if_true: Any, if_false: Any) -> StridedView:
    return apply("select", flag, if_true, if_false)


def neutral(operation: str, dtype: np.dtype) -> Any:
    """Returns the number that the operation combines with any other to give that other."""
    if operation in ("add", "or", "xor", "mul"):
        return int(operation == "mul")
    if dtype == BOOL:
        return operation != "max"
    if operation == "and":
        return ~dtype.type(0)
    if dtype.kind == "f":
        return math.inf if operation == "min" else -math.inf
    return np.iinfo(dtype).max if operation == "min" else np.iinfo(dtype).min


def _simplified(operation: str, dtype: np.dtype, *views: StridedView) -> StridedView:
    """Returns the operation's result for one column, with no new node if it can be folded."""
    known = [known_value(view) for view in views]
    if all(value is not None for value in known):
        with np.errstate(all="ignore"):
            if operation in _FOLDS:
                return full(views[0].shape, _FOLDS[operation](*known), dtype)
            # NumPy and XLA differ on a float that no integer can hold.
            if operation == "copy" and (views[0].dtype.kind != "f" or dtype.kind == "f"):
                return full(views[0].shape, known[0].astype(dtype), dtype)
    if operation == "select" and (known[0] is not None or views[1] == views[2]):
        return views[1] if known[0] else views[2]
    if operation in ("add", "mul", "and", "or"):
        for place, value in enumerate(known):
            if value is not None and value == neutral(operation, dtype):
                return views[1 - place]
    if operation == "add":
        total = _sum_in_segments(*views)
        if total is not None:
            return total
    return map_node(operation, dtype, *views)


def _sum_in_segments(x: StridedView, y: StridedView) -> StridedView | None:
    """Adds two vectors piece by piece if one is padded with zeros, and otherwise returns None.

    The derivative of a slice is padded so, and adding its zeros then costs nothing.
    """
    if not (hasattr(x.node, "starts") or hasattr(y.node, "starts")) or x.size not in x.shape:
        return None
    vectors = [view.transpose([x.shape.index(x.size)]) for view in (x, y)]
    places = sorted({*cuts(vectors[0]), *cuts(vectors[1])})
    if not 0 < len(places) < _MOST_SEGMENTS:
        return None
    pairs = list(zip(*(segments(vector, places) for vector in vectors)))
    if not any(known_value(piece) == 0 for piece in itertools.chain(*pairs)):
        return None
    return stacked([apply("add", *pair) for pair in pairs], x.shape)


def map_node(operation: str, dtype: np.dtype, *views: StridedView) -> StridedView:
    """Returns a view of one `Map` node, which holds its axes in the order of its loops."""
    graph, shape = current_graph(), views[0].shape
    order = [axis for axis in range(len(shape)) if any(view.strides[axis] for view in views)]
    if order and operation != "gather":
        # What a loop reads again and again is first copied into the order that suits the loop.
        home = graph.home(views)
        is_invariant = [graph.home([view]) is not home for view in views]
        varying = [view for view, is_fixed in zip(views, is_invariant) if not is_fixed]
        order = loop_order(order, varying)
        views = tuple(
            _in_order(view, order) if is_fixed and view.strides[order[-1]] not in (0, 1) else view
            for view, is_fixed in zip(views, is_invariant)
        )
    else:
        order = loop_order(order, views)
    operands = tuple([view.transpose(order) for view in views])
    return whole(graph.shared(Map, operation, dtype, operands), shape, order)


def _in_order(view: StridedView, order: list[int]) -> StridedView:
    """Returns a copy of `view` whose memory holds its varying axes in this order."""
    order = [axis for axis in order if view.strides[axis]]
    node = current_graph().shared(Map, "copy", view.dtype, (view.transpose(order),))
    return whole(node, view.shape, order)
