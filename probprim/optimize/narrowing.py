"""Runs a function that works row by row on only some of its rows.

The axis of the rows is followed backwards from the results, through each equation, to the
arguments. If no equation mixes entries along that axis, then running the same equations on some
rows of the arguments gives those rows of the results.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..jaxpr.axes import REMOVE_AXES, follow
from ..jaxpr.calls import body_of, is_call
from ..jaxpr.evaluation import Atom, evaluate_jaxpr

# The primitives that can be narrowed, besides elementwise ones. Each in _SHAPES has a parameter
# that spells out its result's shape, and must be changed. Those in _SHAPELESS have none.
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_SHAPELESS = {"dot_general", "transpose", "gather", *REMOVE_AXES}


def can_narrow(eqn: Equation) -> bool:
    is_listed = eqn.primitive.name in (*_SHAPES, *_SHAPELESS) or compat.is_elementwise(eqn)
    return is_listed and len(eqn.outvars) == 1 and not eqn.effects


class Narrowed(NamedTuple):
    """A function `run` that takes each argument cut along its entry of `axes`, or whole if None."""

    run: Callable[..., list]
    axes: list[int | None]


def narrowed(
    fun: Callable, types: Sequence[jax.core.ShapedArray], axis: int, size: int
) -> Narrowed | None:
    """Returns `fun` for `size` rows along this axis of its results, or None if rows may mix.

    Custom derivatives are lost, so `run` must not be differentiated where it is not linear.
    """
    nested = jax.make_jaxpr(fun)(*types)
    flat = jax.make_jaxpr(lambda *args: evaluate_jaxpr(nested, args, _inlined))(*types)
    jaxpr, _ = compat.open_jaxpr(flat)
    axes = _row_axes(jaxpr, axis)
    if axes is None or any(axes.get(var) is not None for var in jaxpr.constvars):
        return None
    count = jaxpr.outvars[0].aval.shape[axis]
    if any(count in var.aval.shape for var, along in axes.items() if along is None):
        return None

    def apply(eqn: Equation, operands: list) -> list:
        result = eqn.outvars[0]
        if result not in axes:
            return [None] * len(eqn.outvars)
        return compat.rebind(resized(eqn, axes[result], size), operands)

    return Narrowed(lambda *args: evaluate_jaxpr(flat, args, apply), [*map(axes.get, jaxpr.invars)])


def resized(eqn: Equation, axis: int | None, size: int) -> Equation:
    """Returns the equation for `size` entries along an axis of its result that it keeps whole."""
    name = (_SHAPES | {"slice": "limit_indices"}).get(eqn.primitive.name)
    if name is None or axis is None:
        return eqn
    shape = tuple(size if i == axis else n for i, n in enumerate(eqn.params[name]))
    return eqn.replace(params=eqn.params | {name: shape})


def _inlined(eqn: Equation, operands: list) -> list:
    if is_call(eqn):
        return evaluate_jaxpr(body_of(eqn), operands, _inlined)
    return compat.rebind(eqn, operands)


def _row_axes(jaxpr: Jaxpr, axis: int) -> dict[Atom, int | None] | None:
    """Maps each variable that the outputs need to the axis of its rows, or to None if it has none.

    Returns None if some equation mixes the rows.
    """
    axes: dict[Atom, int | None] = dict.fromkeys(jaxpr.outvars, axis)
    for eqn in reversed(jaxpr.eqns):
        if not any(var in axes for var in eqn.outvars):
            continue
        if not can_narrow(eqn):
            return None
        wanted, name = axes[eqn.outvars[0]], eqn.primitive.name
        sources = [source_axis(eqn, i, wanted) for i in range(len(eqn.invars))]
        is_from_rows = any(source is not None for source in sources)
        if wanted is not None and not is_from_rows and name != "broadcast_in_dim":
            return None
        if name == "gather" and sources[0] is not None:  # Its windows would have to shrink.
            return None
        for atom, source in zip(eqn.invars, sources):
            if not isinstance(atom, core.Literal) and axes.setdefault(atom, source) != source:
                return None
    return axes


def source_axis(eqn: Equation, position: int, wanted: int | None) -> int | None:
    """Returns the axis of the operand at `position` that becomes the result's `wanted`, or None."""
    choices = () if wanted is None else range(eqn.invars[position].aval.ndim)
    return next((axis for axis in choices if follow(eqn, position, axis) == wanted), None)
