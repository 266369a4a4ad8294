"""Carries numbered marks through a jaxpr, to find which entries of its arguments a result reads.

Each entry of a result gets the highest mark among the entries that it may depend on, or 0 if it
depends on none that is marked. Arrays that are known, such as indices and masks, are computed
alongside, so `z[site]`, `repeat(z, 4)` and `one_hot(site) @ z` all pass on one mark to each row. A
primitive with no rule here mixes every axis that `axes.follow` does not know, which is always safe.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._util import compat
from ..._util.compat import Equation, Jaxpr
from ...jaxpr import axes, calls
from ...jaxpr.evaluation import Atom, evaluate_jaxpr
from ..sums.tabulate import is_choice_of_form

# For each primitive that only moves entries about, the operands that it takes them from.
_MOVED = dict.fromkeys(("broadcast_in_dim", "concatenate", "pad", "reshape", "rev"), slice(None))
_MOVED |= dict.fromkeys(("slice", "split", "stack", "tile", "unstack"), slice(None))
_MOVED |= {"gather": slice(1), "dynamic_slice": slice(1), "dynamic_update_slice": slice(2)}
_MOVED |= {"select_n": slice(1, None)}
# A matrix product is not searched for zeros if it has more multiplications than this, and more than
# an operand has entries. It is a round choice: a lower limit makes more products mix their rows,
# and a higher one costs time and memory, since the search forms every product.
_LARGEST_PRODUCT = 2**27


class Cell(NamedTuple):
    """An array of the jaxpr: its value if that is known, and its marks if it may have any."""

    value: Any = None
    marks: Any = None


def carry_marks(closed: Jaxpr, args: Sequence[Cell]) -> list[Cell]:
    """Returns the cells of the jaxpr's outputs."""
    return evaluate_jaxpr(closed, args, _apply, lambda atom, array: Cell(array))


def marks_of(cell: Cell, atom: Atom) -> jax.Array:
    """Returns the marks of a cell, which are all 0 if it has none."""
    return jnp.zeros(atom.aval.shape, jnp.int32) if cell.marks is None else cell.marks


def _apply(eqn: Equation, cells: list[Cell]) -> list[Cell]:
    """Returns the cells of an equation's results: their values if known, and else their marks."""
    name = eqn.primitive.name
    if all(x.value is not None for x in cells) and not eqn.effects:
        return list(map(Cell, compat.rebind(eqn, [x.value for x in cells])))
    if is_choice_of_form(eqn) or all(x.marks is None for x in cells):
        return [Cell()] * len(eqn.outvars)
    if calls.is_call(eqn):
        return carry_marks(calls.body_of(eqn), cells)
    if name == "scan":
        return _scan(eqn, cells)
    if name == "cond":
        return _cond(eqn, cells)
    return [Cell(None, x) for x in _exactly(eqn, cells) or _along_axes(eqn, cells)]


def _exactly(eqn: Equation, cells: list[Cell]) -> list | None:
    """Returns the results' marks, if a rule knows more about them than which axes are kept."""
    name, params, known = eqn.primitive.name, eqn.params, [x.value for x in cells]

    def marks(i: int) -> jax.Array:
        return marks_of(cells[i], eqn.invars[i])

    if name in _MOVED:
        moved = range(len(cells))[_MOVED[name]]
        operands = [marks(i) if i in moved else x for i, x in enumerate(known)]
        if any(x is None for x in operands):
            return None
        changes = {"fill_value": 0} if name == "gather" else {}
        return compat.rebind(eqn.replace(params=params | changes), operands)
    if name.startswith("scatter") and known[1] is not None:
        where = {"dimension_numbers": params["dimension_numbers"], "mode": params["mode"]}
        kept = marks(0)
        if name == "scatter":
            kept = lax.scatter(kept, known[1], jnp.zeros_like(marks(2)), **where)
        return [lax.scatter_max(kept, known[1], marks(2), **where)]
    if name.startswith("cum"):
        return [lax.cummax(marks(0), params["axis"], params["reverse"])]
    if name in ("mul", "dot_general") and any(x is not None for x in known):
        side = int(known[1] is not None)
        if name == "mul":
            return [jnp.where(known[side] == 0, 0, marks(1 - side))]
        factors = [marks(0), marks(1)]
        factors[side] = (known[side] != 0).astype(jnp.int32)
        return _highest_product(eqn, *factors)
    return None


def _highest_product(eqn: Equation, left: jax.Array, right: jax.Array) -> list | None:
    """Returns what `dot_general` would if it took the maximum in place of the sum."""
    (summed, batch), shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    count, length = (math.prod(left.shape[i] for i in some[0]) for some in (batch, summed))
    if not 0 < math.prod(shape) * length <= max(_LARGEST_PRODUCT, left.size, right.size):
        return None

    def as_rows(side: int, x: jax.Array) -> jax.Array:
        free = [i for i in range(x.ndim) if i not in (*batch[side], *summed[side])]
        return x.transpose(*batch[side], *free, *summed[side]).reshape(count, -1, length)

    return [(as_rows(0, left)[:, :, None] * as_rows(1, right)[:, None]).max(-1).reshape(shape)]


def _along_axes(eqn: Equation, cells: list[Cell]) -> list[jax.Array]:
    """Returns the results' marks, if each entry reads the whole of every axis that is not kept."""
    results = [marks_of(Cell(), var) for var in eqn.outvars]
    for position, (_, marks) in enumerate(cells):
        if marks is None:
            continue
        places = [axes.follow(eqn, position, axis) for axis in range(marks.ndim)]
        kept = [x for x in places if x is not None]
        marks = marks.max([i for i, x in enumerate(places) if x is None], initial=0)
        marks = marks.transpose([kept.index(x) for x in sorted(kept)])
        results = [
            jnp.maximum(x, lax.broadcast_in_dim(marks, x.shape, sorted(kept))) for x in results
        ]
    return results


def _cond(eqn: Equation, cells: list[Cell]) -> list[Cell]:
    """Returns the marks of the branch that is taken.

    If that is not known, it returns the highest marks among all the branches and the index.
    """
    index, *operands = cells
    each = [carry_marks(branch, operands) for branch in eqn.params["branches"]]
    by_result = [[marks_of(x, var) for x in some] for var, *some in zip(eqn.outvars, *each)]
    if index.value is not None:
        return [Cell(None, lax.select_n(index.value, *some)) for some in by_result]
    of_index = marks_of(index, eqn.invars[0])
    return [Cell(None, functools.reduce(jnp.maximum, some, of_index)) for some in by_result]


def _scan(eqn: Equation, cells: list[Cell]) -> list[Cell]:
    """Carries the marks through every step of a scan.

    A carry must keep one structure, so this first finds which carries stay known, and which ever
    get marks.
    """
    consts, init, xs = compat.split_scan_operands(eqn, cells)

    def step(carry: list[Cell], row: list[Cell]) -> tuple[list[Cell], list[Cell]]:
        outs = carry_marks(eqn.params["jaxpr"], [*consts, *carry, *row])
        return joined(outs[: len(init)], carry), outs[len(init) :]

    def joined(carry: list[Cell], other: list[Cell]) -> list[Cell]:
        """Returns `carry`, unknown wherever `other` is, and with marks wherever `other` has any."""
        return [
            Cell(
                None if b.value is None else a.value,
                a.marks if b.marks is None else marks_of(a, var),
            )
            for a, b, var in zip(carry, other, eqn.outvars)
        ]

    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    while True:
        before, init = init, joined(init, jax.eval_shape(step, init, row)[0])
        if len({jax.tree.structure(init), jax.tree.structure(before)}) == 1:
            break
    carry, ys = lax.scan(step, init, xs, eqn.params["length"], eqn.params["reverse"])
    return [*carry, *ys]
