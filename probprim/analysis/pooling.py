"""Refuses to extend a latent whose fitted entries would then mean something else.

In `a - a.mean()`, each group's effect depends on all the entries of `a`. A new entry would shift
the effects of the old groups, which the data had fixed. So a site may read a growing axis entry by
entry, or pooled as in a forecast of a total, but not both. A running sum pools nothing, since an
entry depends only on those before it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jax.extend.core import primitives

from .._util import compat, stack
from .._util.compat import Atom, Equation
from .._util.errors import ModelError
from ..core.primitives import site_effect, vmapped_p
from ..core.staging import Program
from ..jaxpr.axes import ALONG_AXES, REMOVE_AXES, follow
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow

_REDUCTIONS = REMOVE_AXES.keys() - {"squeeze", "unstack"}
_INDEXINGS = ("gather", "dynamic_slice")
# A matrix that comes from one of these is taken to be triangular.
_ORDERINGS = {"cholesky", "triangular_solve", "lt", "le", "gt", "ge"}
# Two further marks: that a value may be a triangular matrix, and that it was gathered from the
# growing entries.
_ORDERED, _INDEXED = "ordered", "indexed"


class Growth(NamedTuple):
    """An axis, counted from the end, of an array of a site, to which a prediction adds entries."""

    site: str
    leaf: int
    axis: int
    num_fitted: int  # How many entries at its start are the fit's.


@dataclass(frozen=True)
class _Entries:
    """A mark that a value reads the growing axis entry by entry.

    Attributes:
        axis: Its own axis, counted from the end, that has those entries. It is 0 inside a loop over
            that axis, and None if there is no such axis, as after indexing.
        is_weighted: Whether it was multiplied by a larger array, as on the way to a matrix product.
    """

    growth: Growth
    axis: int | None = None
    is_weighted: bool = False


@dataclass(frozen=True)
class _Pooled:
    """A mark that a value depends on all the entries at once, from the user's line `source`.

    A value that `is_doubtful` came from a square matrix. That may be a design matrix, with a row
    for each observation, so it counts only if the value is then indexed.
    """

    growth: Growth
    source: str | None = None
    is_doubtful: bool = False


def require_unshifted(program: Program, growths: Sequence[Growth]) -> None:
    """Raises an error if new entries along these axes would change what the fitted ones predict."""
    if growths:
        _Pooling(program, growths).run(program.code.jaxpr, [])


class _Pooling(SiteFlow):
    """A flow of `_Entries` and `_Pooled`, which raises at a site that gets both for one axis."""

    def __init__(self, program: Program, growths: Sequence[Growth]):
        self._program, self._growths = program, growths

    def constant(self, atom: Atom, array: object) -> Marks:
        if atom.aval.ndim != 2:
            return NO_MARKS
        slots = self._program.code.slots
        array = self._program.data[slots[id(atom)]] if id(atom) in slots else array
        is_full = array is not None and compat.is_readable(array) and _is_full(array)
        return NO_MARKS if is_full else Marks({_ORDERED})

    def enters(self, eqn: Equation) -> bool:
        # A function with a derivative of its own, such as `jax.nn.softmax`, may pool too.
        return eqn.primitive is primitives.custom_jvp_call_p or super().enters(eqn)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive is vmapped_p:
            in_axes, out_axes = eqn.params["in_axes"], eqn.params["out_axes"]
        elif eqn.primitive is primitives.scan_p:
            _, carry, xs = compat.split_scan_operands(eqn, ins)
            in_axes = [None] * (len(ins) - len(xs)) + [0] * len(xs)
            out_axes = [None] * len(carry) + [0] * (len(eqn.outvars) - len(carry))
        else:
            return _with_source(eqn, ins, super().through(control, eqn, ins))
        outs = super().through(control, eqn, list(map(_into_loop, ins, in_axes, eqn.invars)))
        return list(map(_out_of_loop, outs, out_axes, eqn.outvars))

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        marks = NO_MARKS.union(*ins)
        # A recorded value that is not indexed, such as each group's share, may well change.
        if spec.kind == "sample" or _INDEXED in marks:
            _require_one_reading(marks, spec.name)
        if spec.kind == "deterministic" and len(ins) == len(spec.leaves):
            return ins
        return [
            Marks(
                _Entries(growth, growth.axis if -growth.axis <= leaf.ndim else 0)
                for growth in self._growths
                if (growth.site, growth.leaf) == (spec.name, number)
            )
            for number, leaf in enumerate(spec.leaves)
        ]

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        name, marks = eqn.primitive.name, set()
        for position, some in enumerate(ins):
            for mark in some:
                if isinstance(mark, _Entries) and mark.axis:
                    marks |= _followed(eqn, position, mark, ins)
                elif isinstance(mark, _Pooled) and name in _INDEXINGS:
                    marks.add(replace(mark, is_doubtful=False))
                else:
                    marks.add(mark)
        if name in _ORDERINGS:
            marks.add(_ORDERED)
        if name == "gather" and any(isinstance(mark, _Entries) for mark in ins[0]):
            marks.add(_INDEXED)
        return [Marks(marks)] * len(eqn.outvars)


def _with_source(eqn: Equation, ins: list[Marks], outs: list[Marks]) -> list[Marks]:
    """Gives the equation's line to the pooling that it did.

    The equations inside a function such as `jnp.std` have the line of whoever first called it.
    """
    if site_effect in eqn.effects:
        return outs
    earlier = {mark.source for marks in ins for mark in marks if isinstance(mark, _Pooled)}

    def named(mark: object) -> object:
        if isinstance(mark, _Pooled) and mark.source not in earlier:
            return replace(mark, source=stack.equation_source(eqn))
        return mark

    return [Marks(map(named, marks)) for marks in outs]


def _is_full(matrix: object) -> bool:
    """Returns whether a matrix is nearly square, and its early rows read its last column."""
    rows, columns = np.shape(matrix)  # type: ignore[call-overload]
    is_square = min(rows, columns) > 1 and abs(rows - columns) <= 1
    return is_square and bool(np.asarray(matrix)[:-2, -1].any())


def _followed(eqn: Equation, position: int, mark: _Entries, ins: list[Marks]) -> set:
    """Returns the marks that the results of an equation get from a growing axis of an operand."""
    name, operand, result = eqn.primitive.name, eqn.invars[position].aval, eqn.outvars[0].aval
    axis = operand.ndim + (mark.axis or 0)
    if axis < 0:
        return {_Entries(mark.growth)}
    kept = follow(eqn, position, axis)
    if kept is not None:
        is_weighted = mark.is_weighted or (name == "mul" and result.size > operand.size)
        return {_Entries(mark.growth, kept - result.ndim, is_weighted)}
    pooled = _Pooled(mark.growth)
    if name in _REDUCTIONS:
        return {_Entries(mark.growth) if mark.is_weighted else pooled}
    if name == "dot_general":
        other = eqn.invars[1 - position].aval
        num_results = math.prod(other.shape) // max(1, operand.shape[axis])
        if num_results == 1:
            return {pooled}
        is_square = num_results - operand.shape[axis] in (0, 1)
        along = _Entries(mark.growth, -1 if is_square and result.ndim == 1 else None)
        is_mixed = is_square and _ORDERED not in ins[1 - position]
        return {along, replace(pooled, is_doubtful=True)} if is_mixed else {along}
    if name == "slice":
        start, limit = (eqn.params[x][axis] for x in ("start_indices", "limit_indices"))
        if limit <= mark.growth.num_fitted:
            return set()
        # The last entry, as a reference level, is another entry than it was.
        return {pooled} if start == operand.shape[axis] - 1 else {mark}
    if name == "sort":
        return {pooled}
    if name in ALONG_AXES:
        later = eqn.invars[position + 1 :] if name == "concatenate" else ()
        # What is appended to the entries, such as a zero, is no longer in the same place.
        if eqn.params.get("reverse") or sum(x.aval.shape[axis] for x in later) == 1:
            return {mark, replace(pooled, is_doubtful=bool(later))}
        return {mark}
    return {_Entries(mark.growth)}


def _into_loop(marks: Marks, axis: int | None, var: Atom) -> Marks:
    """Returns the marks of one slice of `var`, inside a loop or `vmap` over `axis`."""

    def inside(mark: _Entries) -> _Entries:
        gone = (axis or 0) - var.aval.ndim
        own = mark.axis or 0
        return replace(mark, axis=0 if own == gone else own + (own < gone))

    is_moved = axis is not None
    return Marks(inside(x) if is_moved and isinstance(x, _Entries) and x.axis else x for x in marks)


def _out_of_loop(marks: Marks, axis: int | None, var: Atom) -> Marks:
    """Returns the marks of the slices that a loop or `vmap` stacks along `axis` of `var`."""

    def outside(mark: _Entries) -> _Entries:
        if axis is None:
            return replace(mark, axis=mark.axis or None)
        new, own = axis - var.aval.ndim, mark.axis or 0
        return replace(mark, axis=own - (own <= new) if own else new)

    return Marks(outside(x) if isinstance(x, _Entries) and x.axis is not None else x for x in marks)


def _require_one_reading(marks: Marks, reader: str) -> None:
    """Refuses the site `reader` if it reads a growing axis both entry by entry and pooled."""
    read = {mark.growth for mark in marks if isinstance(mark, _Entries)}
    for mark in marks:
        if isinstance(mark, _Pooled) and not mark.is_doubtful and mark.growth in read:
            name = mark.growth.site
            raise ModelError(
                f"site {name!r} has new entries, and site {reader!r} reads each of its entries "
                "together with all the others, so the predictions for the fitted ones would shift.",
                mark.source,
                "Compute over the fitted entries alone, as in a - a[:n].mean(), where n is their "
                "number. Or fit again with the new rows included, and their observations masked.",
            )
