"""Rules for reductions along axes, and for their running forms."""

import math

import numpy as np

from ..._util.compat import Equation
from ..graph.arithmetic import apply, convert, neutral, select
from ..graph.control import scan
from ..graph.indexing import MOST_UNROLLED, accumulator, reduce
from ..graph.stacks import full, iota, stack
from ..graph.views import StridedView
from .translation import rule

_OPERATIONS = {"sum": "add", "prod": "mul"}


@rule(*(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")))
def _reduce(eqn: Equation, x: StridedView) -> StridedView:
    name = eqn.primitive.name.removeprefix("reduce_")
    return reduce(_OPERATIONS.get(name, name), x, eqn.params["axes"])


@rule("argmax", "argmin")
def _position_of_extreme(eqn: Equation, x: StridedView) -> StridedView:
    """Returns the place of the extreme. The first of equals wins, and a NaN beats any number."""
    x = x.move_axis(eqn.params["axes"][0], 0)
    extreme = reduce(eqn.primitive.name.removeprefix("arg"), x, [0])
    is_extreme = apply("or", apply("eq", x, extreme), apply("ne", x, x))
    places = select(is_extreme, iota(x.shape[0]).broadcast(x.shape, [0]), x.shape[0])
    return convert(reduce("min", places, [0]), eqn.params["index_dtype"])


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(eqn: Equation, x: StridedView) -> StridedView:
    """Returns the running totals along an axis, unrolled if it is short and otherwise by a scan."""
    name, axis = eqn.primitive.name.removeprefix("cum"), eqn.params["axis"]
    operation, rows = _OPERATIONS.get(name, name), x.move_axis(axis, 0)
    length, order = rows.shape[0], -1 if eqn.params["reverse"] else 1
    dtype = accumulator(operation, x.dtype)

    def step(
        totals: list[StridedView], row: list[StridedView]
    ) -> tuple[list[StridedView], list[StridedView]]:
        pair = totals[0], convert(row[0], dtype)
        total = _log_add_exp(*pair) if name == "logsumexp" else apply(operation, *pair)
        return [total], [convert(total, x.dtype)]

    start = -math.inf if name == "logsumexp" else neutral(operation, dtype)
    totals, results = [full(rows.shape[1:], start, dtype)], []
    if length > MOST_UNROLLED:
        (result,) = scan(step, totals, [rows], [(rows.shape, x.dtype)], length, order < 0)[1]
        return result.move_axis(0, axis)
    for place in range(length)[::order]:
        totals, result_row = step(totals, [rows.row(place)])
        results += result_row
    return stack(results[::order], axis)


def _log_add_exp(x: StridedView, y: StridedView) -> StridedView:
    gap = apply("sub", x, y)
    total = apply("log1p", apply("exp", apply("neg", apply("abs", gap))))
    is_infinite = apply("eq", x, y), apply("eq", apply("abs", x), np.inf)
    return select(apply("and", *is_infinite), x, apply("add", apply("max", x, y), total))
