"""Rules for sorting and for the comparisons that it uses.

A sort is a bitonic network (Batcher 1968), which merges sorted blocks of twice the length in each
round. Each pass compares every entry with a partner, so the passes are vector code, and their
number does not depend on the data. The entries' places are the last key, which makes it stable.
"""

import math
from collections.abc import Sequence

from ..._util.compat import Equation
from ..errors import Unsupported
from ..graph.arithmetic import apply, select
from ..graph.control import scan
from ..graph.indexing import OFFSET, take
from ..graph.stacks import constant, iota
from ..graph.views import StridedView
from .translation import rule

# The longest axis that is sorted natively, which is a round choice. The network does log(n) times
# the work of XLA's sort, and beyond this that outweighs the gain from its vectors.
_LONGEST = 2**15


def _ordered(x: StridedView) -> StridedView:
    """Returns integers that are in the total order of these numbers."""
    return apply("total_order", x, dtype=f"i{x.dtype.itemsize}") if x.dtype.kind == "f" else x


@rule("lt_to", "le_to", "eq_to")
def _compare_in_total_order(eqn: Equation, x: StridedView, y: StridedView) -> StridedView:
    return apply(eqn.primitive.name.removesuffix("_to"), _ordered(x), _ordered(y))


def _take_along_last(x: StridedView, places: StridedView) -> StridedView:
    """Returns the entries of `x` at `places` along its last axis."""
    rows = x.move_axis(-1, 0)
    return take(rows.broadcast((x.shape[-1], *places.shape), range(x.ndim)), [places])


def _sorting_order(keys: Sequence[StridedView]) -> StridedView:
    """Returns the places that sort the last axis by these integer keys. Ties keep their order."""
    length = keys[0].shape[-1]
    if length > _LONGEST:
        raise Unsupported(f"it sorts {length:,} numbers")
    places = iota(length).broadcast(keys[0].shape)
    # An entry's partner is its place with these bits flipped. Each merge begins by mirroring a
    # block, so every pair is put in rising order, and a partner past the end can be ignored.
    flips = []
    for level in range((length - 1).bit_length()):
        flips += [2 ** (level + 1) - 1, *(2**lower for lower in reversed(range(level)))]

    def one_pass(
        columns: list[StridedView], flip: list[StridedView]
    ) -> tuple[list[StridedView], list[StridedView]]:
        partners = apply("xor", places, flip[0])
        others = [_take_along_last(column, partners) for column in columns]
        is_less = apply("lt", others[-1], columns[-1])
        for other, own in zip(others[-2::-1], columns[-2::-1]):
            is_less = select(apply("eq", other, own), is_less, apply("lt", other, own))
        is_wanted = apply("eq", is_less, apply("lt", places, partners))
        swaps = apply("and", is_wanted, apply("lt", partners, length))
        return [select(swaps, other, own) for other, own in zip(others, columns)], []

    return scan(one_pass, [*keys, places], [constant(flips, OFFSET)], [], len(flips))[0][-1]


@rule("sort")
def _sort(eqn: Equation, *operands: StridedView) -> list[StridedView]:
    def key_of(x: StridedView) -> StridedView:
        """Returns integers in JAX's order for sorting, in which -0 equals 0 and NaN is last."""
        if x.dtype.kind == "f":
            x = select(apply("ne", x, x), math.nan, select(apply("eq", x, 0), 0, x))
        return _ordered(x)

    axis = eqn.params["dimension"]
    rows = [x.move_axis(axis, -1) for x in operands]
    order = _sorting_order(list(map(key_of, rows[: eqn.params["num_keys"]])))
    return [_take_along_last(x, order).move_axis(-1, axis) for x in rows]


@rule("top_k")
def _top_k(eqn: Equation, x: StridedView) -> list[StridedView]:
    axis = eqn.params.get("axis", -1)
    x = x.move_axis(axis, -1)
    order = _sorting_order([apply("not", _ordered(x))]).slice(x.ndim - 1, 0, eqn.params["k"])
    return [view.move_axis(-1, axis) for view in (_take_along_last(x, order), order)]
