"""Evaluates a jaxpr on tables, and so proves which entries of its arguments each result reads.

Each equation is mapped over the leading axes of its operands, and their reads are restated in the
axes of its results. Where an operand's axis cannot be followed to a result, the variables' axes
that were read along it become `mixed`. That may overstate what an entry reads, but never
understates it, so an unknown primitive costs only speed.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import cond_p, jit_p
from jax.typing import ArrayLike

from ..._util import compat
from ..._util.compat import Equation, Jaxpr
from ...core.walker import every_branch
from ...distributions.special import needs_exact_form
from ...jaxpr import axes, calls
from ...jaxpr.evaluation import Atom, equation_key, evaluate_jaxpr
from .tables import At, Lookup, Read, Tabulated, all_names, axes_read_along, is_too_large

# These primitives work on an axis of any length, so a constant axis need not be filled in.
_RESIZABLE = {*axes.REMOVE_AXES, *axes.ALONG_AXES}
_RESIZABLE |= {"transpose", "stack", "reshape", "gather", "dot_general"}
_CHOICE_OF_FORM = needs_exact_form.__name__  # type: ignore[attr-defined]
# These primitives leave an array's total as it is, so its `parts` still hold.
_KEEPS_THE_SUM = {"transpose", "reshape", "squeeze"}


class Tabulator:
    """Evaluates jaxprs on tables.

    Equal computations share one table, so that two uses of `z[group]` are known to be equal.
    Without `allows_lookups`, such an index mixes the axis that it reads.
    """

    def __init__(self, allows_lookups: bool = True):
        self._allows_lookups = allows_lookups
        self._seen: dict[Hashable, list[Tabulated]] = {}

    def run(self, closed: Jaxpr, args: Sequence[Tabulated]) -> list[Tabulated]:
        return evaluate_jaxpr(closed, args, self._once, self._constant)

    def call(
        self, fun: Callable, tables: Sequence[Tabulated], dtypes: Sequence[np.dtype]
    ) -> list[Tabulated]:
        """Traces `fun` at the tables' shapes and these `dtypes`, and evaluates it on the tables."""
        types = (jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(tables, dtypes))
        return self.run(jax.make_jaxpr(fun)(*types), tables)

    def _constant(self, atom: Atom, array: ArrayLike) -> Tabulated:
        if not isinstance(atom, core.Literal):
            return Tabulated(atom.aval.shape, jnp.asarray(array))
        value = np.asarray(array, atom.aval.dtype)  # type: ignore[attr-defined]
        key = (value.dtype, value.shape, value.tobytes())
        return self._seen.setdefault(key, [Tabulated(value.shape, value)])[0]

    def _once(self, eqn: Equation, operands: list[Tabulated]) -> list[Tabulated]:
        """Applies the equation, unless an equal one has been applied to the same tables."""
        if (key := equation_key(eqn, operands)) not in self._seen:
            self._seen[key] = self.apply(eqn, operands)
        return self._seen[key]

    def apply(self, eqn: Equation, operands: list[Tabulated]) -> list[Tabulated]:
        """Returns the tables of one equation's results."""
        name = eqn.primitive.name
        if is_choice_of_form(eqn):
            shape = eqn.outvars[0].aval.shape  # Under `vmap` it has axes.
            return [Tabulated(shape, np.ones((1,) * len(shape), bool))]
        if calls.can_inline(eqn):
            return self.run(calls.body_of(eqn), operands)
        if eqn.primitive is cond_p and calls.is_control_flow(eqn) and is_symbolic(operands):
            dtypes = [atom.aval.dtype for atom in eqn.invars]
            return self.call(functools.partial(_select_branch, eqn), operands, dtypes)
        parts = operands[0].parts if name in _KEEPS_THE_SUM else ()
        if eqn.primitive is lax.concatenate_p:
            operands = _joined(eqn, operands)
        else:
            operands = [self._carried(eqn, i, operands) for i in range(len(operands))]
        names, mixed = all_names(operands), frozenset().union(*(x.mixed for x in operands))
        if mixed or is_too_large(names) or any(x.array is None for x in operands):
            arrays = [None] * len(eqn.outvars)
        else:
            arrays = _compute(eqn, operands, names)
        return [
            Tabulated(x.aval.shape, array, names, mixed, parts)
            for x, array in zip(eqn.outvars, arrays)
        ]

    def _carried(self, eqn: Equation, position: int, operands: list[Tabulated]) -> Tabulated:
        """Returns the operand at `position`, with its reads restated in the axes of the results."""
        table = operands[position]
        lost: set = set()

        def move(at: At) -> At:
            if not isinstance(at.axis, int):
                return at
            if (axis := axes.follow(eqn, position, at.axis)) is not None:
                return at._replace(axis=axis)
            if eqn.primitive is lax.slice_p:
                moved = _sliced(eqn, at)
            else:
                is_lookup = eqn.primitive is lax.gather_p and position == 0 and self._allows_lookups
                moved = _looked_up(eqn, operands[1], at) if is_lookup else None
            if moved is None:
                lost.update(axes_read_along(table, at.axis))
            return moved or At(None)

        return dataclasses.replace(table.moved(move), mixed=table.mixed | lost)


def is_choice_of_form(eqn: Equation) -> bool:
    """Returns whether the equation picks one of two formulas for a density.

    Both formulas are right, so the choice ties no rows together, though it may read them all.
    """
    return eqn.primitive is jit_p and eqn.params["name"] == _CHOICE_OF_FORM


def is_symbolic(tables: Sequence[Tabulated]) -> bool:
    """Returns whether some table is more than a plain array, so control flow must be opened."""
    return any(x.reads or x.array is None for x in tables)


def _select_branch(eqn: Equation, index: jax.Array, *operands: jax.Array) -> list:
    """Evaluates every branch of a `cond`, and selects the results of the one at `index`."""
    branches = list(map(core.jaxpr_as_fun, eqn.params["branches"]))
    return every_branch(index, list(operands), lambda i, xs: branches[i](*xs), len(branches))


def _sliced(eqn: Equation, at: At) -> At | None:
    """Returns an index restated in the result of a slice, or None if the slice has a stride."""
    length = eqn.outvars[0].aval.shape[at.axis]
    if length > 1 and eqn.params["strides"] and eqn.params["strides"][at.axis] != 1:
        return None
    shift = at.shift + int(eqn.params["start_indices"][at.axis])
    return At(None if length == 1 else at.axis, shift, at.lookup)


def _looked_up(eqn: Equation, indices: Tabulated, at: At) -> At | None:
    """Returns an index restated in the result of a gather, or None if no `Lookup` can state it."""
    dims = eqn.params["dimension_numbers"]
    long = [axis for axis, size in enumerate(indices.shape[:-1]) if size != 1]
    if at.lookup or indices.names or indices.mixed or len(long) > 1:
        return None
    if at.axis not in dims.start_index_map or eqn.params["slice_sizes"][at.axis] != 1:
        return None
    length = eqn.invars[0].aval.shape[at.axis]
    lookup = Lookup(indices, dims.start_index_map.index(at.axis), length, at.shift)
    return At(axes.follow(eqn, 1, long[0]) if long else None, 0, lookup)


def _joined(eqn: Equation, pieces: list[Tabulated]) -> list[Tabulated]:
    """Returns the pieces of a concatenation, with their reads restated in the axes of the whole."""
    axis = eqn.params["dimension"]
    start, renamed = 0, []
    along = frozenset().union(*(axes_read_along(piece, axis) for piece in pieces))

    def moved(read: Read, is_single: bool) -> Read:
        index = [
            At(axis, at.shift - start, at.lookup)
            if at.axis == axis or (is_single and at.axis is None and (read.variable, i) in along)
            else at
            for i, at in zip(read.variable.plates, read.indices)
        ]
        return Read(read.variable, tuple(index))

    for piece in pieces:
        is_single = piece.shape[axis] == 1
        renamed.append(
            piece.renamed([moved(x, is_single) if isinstance(x, Read) else x for x in piece.names])
        )
        start += piece.shape[axis]
    return renamed


def _compute(eqn: Equation, operands: list[Tabulated], names: tuple) -> list:
    """Returns the arrays of an equation's results, with a leading axis for each of `names`."""
    if eqn.primitive in (lax.broadcast_in_dim_p, lax.slice_p):
        return [_rearranged(eqn, operands[0])]
    constant = _constant_axes(eqn, operands)
    arrays = []
    for i, x in enumerate(operands):
        is_short = [
            bool(constant) and axes.follow(eqn, i, a) in constant for a in range(len(x.shape))
        ]
        own = tuple(name for name in names if name in x.names)
        arrays.append(Tabulated(x.shape, x.over(own), own).whole(_shortened(x.shape, is_short)))
    if eqn.primitive is lax.reshape_p:
        sizes = _shortened(
            eqn.params["new_sizes"], [i in constant for i in range(eqn.outvars[0].aval.ndim)]
        )
        eqn = eqn.replace(params=eqn.params | {"new_sizes": sizes})

    def apply(*arrays: jax.Array) -> list:
        return compat.rebind(eqn, arrays)

    for name in reversed(names):
        apply = jax.vmap(apply, tuple(0 if name in x.names else None for x in operands))
    return apply(*arrays)


def _shortened(shape: Sequence[int], flags: Sequence[bool]) -> tuple[int, ...]:
    """Returns the shape with a length of 1 on each flagged axis."""
    return tuple(1 if flag else size for size, flag in zip(shape, flags))


def _constant_axes(eqn: Equation, operands: list[Tabulated]) -> set[int]:
    """Returns the axes of the results along which no operand varies."""
    if not (eqn.primitive.name in _RESIZABLE or compat.is_elementwise(eqn)):
        return set()
    is_constant: dict[int | None, bool] = {}
    for i, x in enumerate(operands):
        for axis in range(len(x.shape)):
            result_axis = axes.follow(eqn, i, axis)
            is_constant[result_axis] = is_constant.get(result_axis, True) and x.is_constant(axis)
    fixed = eqn.params["dimension_numbers"].offset_dims if eqn.primitive is lax.gather_p else ()
    return {axis for axis, flag in is_constant.items() if flag and axis is not None} - set(fixed)


def _rearranged(eqn: Equation, x: Tabulated) -> jax.Array:
    """Returns a table's array after a broadcast or a slice, with its constant axes kept short."""
    leading, params = len(x.names), eqn.params
    if eqn.primitive is lax.broadcast_in_dim_p:
        new = set(range(len(params["shape"]))) - set(params["broadcast_dimensions"])
        return jnp.expand_dims(x.array, [leading + axis for axis in new])
    strides = params["strides"] or (1,) * len(x.shape)
    windows = map(slice, params["start_indices"], params["limit_indices"], strides)
    own = [slice(None) if x.is_constant(i) else window for i, window in enumerate(windows)]
    return x.array[(..., *own)]
