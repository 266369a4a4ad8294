"""Rules for the primitives that only rearrange elements. Most make a view, and no code."""

import itertools

from ..._util.compat import Equation
from ..graph import stacks
from ..graph.indexing import update
from ..graph.views import StridedView
from .translation import rule


def _shape(eqn: Equation) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape


@rule("iota")
def _iota(eqn: Equation) -> StridedView:
    aval, axis = eqn.outvars[0].aval, eqn.params["dimension"]
    return stacks.iota(aval.shape[axis], aval.dtype).broadcast(aval.shape, [axis])


@rule("empty", "empty2")
def _empty(eqn: Equation) -> StridedView:
    return stacks.full(_shape(eqn), 0, eqn.outvars[0].aval.dtype)


@rule("broadcast_in_dim")
def _broadcast(eqn: Equation, x: StridedView) -> StridedView:
    return x.broadcast(_shape(eqn), eqn.params["broadcast_dimensions"])


@rule("reshape", "squeeze")
def _reshape(eqn: Equation, x: StridedView) -> StridedView:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return stacks.reshape(x if order is None else x.transpose(order), _shape(eqn))


@rule("transpose")
def _transpose(eqn: Equation, x: StridedView) -> StridedView:
    return x.transpose(eqn.params["permutation"])


@rule("rev")
def _reverse(eqn: Equation, x: StridedView) -> StridedView:
    for axis in eqn.params["dimensions"]:
        x = x.slice(axis, x.shape[axis] - 1, -1, -1)
    return x


@rule("slice")
def _slice(eqn: Equation, x: StridedView) -> StridedView:
    steps = eqn.params["strides"] or (1,) * x.ndim
    for axis, bounds in enumerate(
        zip(eqn.params["start_indices"], eqn.params["limit_indices"], steps)
    ):
        x = x.slice(axis, *bounds)
    return x


@rule("split")
def _split(eqn: Equation, x: StridedView) -> list[StridedView]:
    ends = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    return [x.slice(eqn.params["axis"], *pair) for pair in itertools.pairwise(ends)]


@rule("unstack")
def _unstack(eqn: Equation, x: StridedView) -> list[StridedView]:
    rows = x.move_axis(eqn.params["axis"], 0)
    return list(map(rows.row, range(rows.shape[0])))


@rule("concatenate")
def _concatenate(eqn: Equation, *pieces: StridedView) -> StridedView:
    return stacks.concatenate(pieces, eqn.params["dimension"])


@rule("stack")
def _stack(eqn: Equation, *rows: StridedView) -> StridedView:
    return stacks.stack(rows, eqn.params["axis"])


@rule("tile")
def _tile(eqn: Equation, x: StridedView) -> StridedView:
    paired = tuple(itertools.chain(*zip(eqn.params["reps"], x.shape)))
    return stacks.reshape(x.broadcast(paired, range(1, 2 * x.ndim, 2)), _shape(eqn))


@rule("pad")
def _pad(eqn: Equation, x: StridedView, filler: StridedView) -> StridedView:
    if not x.size:
        return filler.broadcast(_shape(eqn))
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        x = _pad_axis(x, filler, axis, int(low), int(high), int(interior))
    return x


def _pad_axis(
    x: StridedView, filler: StridedView, axis: int, low: int, high: int, interior: int
) -> StridedView:
    """Pads one axis at its ends and between its entries. A negative `low` or `high` trims it."""

    def filled(length: int) -> StridedView:
        return filler.broadcast((*x.shape[:axis], max(length, 0), *x.shape[axis + 1 :]))

    length = (x.shape[axis] - 1) * (interior + 1) + 1
    if length > x.shape[axis]:
        x = update(filled(length), lambda base: base.slice(axis, 0, length, interior + 1), x)
    padded = stacks.concatenate([filled(low), x, filled(high)], axis)
    return padded.slice(axis, max(-low, 0), padded.shape[axis] + min(high, 0))
