"""Which axes an equation keeps apart: entry i along one reaches only entry i of its results."""

import math
from typing import Any

from jax.extend import core

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .calls import CallPrimitive

# Each removes the axes, or works along the axis, in the parameter of this name.
REMOVE_AXES = {"squeeze": "dimensions", "unstack": "axis", "argmax": "axes", "argmin": "axes"}
REMOVE_AXES |= {f"reduce_{op}": "axes" for op in ("sum", "prod", "max", "min", "and", "or")}
ALONG_AXES = {"concatenate": "dimension", "sort": "dimension", "split": "axis", "rev": "dimensions"}
ALONG_AXES |= {f"cum{op}": "axis" for op in ("sum", "prod", "max", "min", "logsumexp")}
_ON_MATRICES = {"cholesky", "lu", "eigh", "qr", "svd"}
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "closed_call"}


def is_call(eqn: Equation) -> bool:
    return eqn.primitive.name in _CALLS or isinstance(eqn.primitive, CallPrimitive)


def follow(eqn: Equation, position: int, axis: int) -> int | None:
    """The axis of every result that this axis of an operand becomes. None if it is not kept."""
    size, found = eqn.invars[position].aval.shape[axis], _follow(eqn, position, axis)
    if found is None or any(x.aval.shape[found : found + 1] != (size,) for x in eqn.outvars):
        return None
    return int(found)


def _follow(eqn: Equation, position: int, axis: int) -> int | None:
    name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[position].aval.shape
    if compat.is_elementwise(eqn) or name in ("slice", "tile"):
        return axis
    if name in REMOVE_AXES:
        gone = _as_tuple(params[REMOVE_AXES[name]])
        return None if axis in gone else axis - sum(other < axis for other in gone)
    if name in ALONG_AXES:
        return None if axis in _as_tuple(params[ALONG_AXES[name]]) else axis
    if name in ("dynamic_slice", "dynamic_update_slice"):  # A whole axis can only start at 0.
        windows = eqn.invars[1] if name == "dynamic_update_slice" else eqn.outvars[0]
        return axis if windows.aval.shape[axis] == eqn.invars[0].aval.shape[axis] else None
    if name in _ON_MATRICES:
        return axis if axis < len(shape) - 2 else None
    if is_call(eqn):
        return _through_jaxpr(compat.inner_jaxprs(eqn)[0], position, axis)
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "stack":
            return axis + (axis >= params["axis"])
        case "pad":
            return None if any(params["padding_config"][axis]) else axis
        case "reshape":
            return _reshaped(shape, params, axis)
        case "triangular_solve":
            free = len(shape) - (1 if params["left_side"] else 2)
            return axis if axis < len(shape) - 2 or (position == 1 and axis == free) else None
        case "dot_general":
            return _multiplied(eqn, position, axis)
        case "gather":
            return _gathered(eqn, position, axis)
    return _scattered(eqn, position, axis) if name.startswith("scatter") else None


def _as_tuple(axes: Any) -> tuple[int, ...]:
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _reshaped(shape: tuple[int, ...], params: dict, axis: int) -> int | None:
    order = list(params["dimensions"] or range(len(shape)))
    before, new = math.prod(shape[i] for i in order[: order.index(axis)]), params["new_sizes"]
    fits = (i for i, size in enumerate(new) if (math.prod(new[:i]), size) == (before, shape[axis]))
    return next(fits, None)


def _multiplied(eqn: Equation, position: int, axis: int) -> int | None:
    summed, batch = eqn.params["dimension_numbers"]
    if axis in batch[position]:
        return list(batch[position]).index(axis)
    free = [
        (side, i)
        for side in (0, 1)
        for i in range(eqn.invars[side].aval.ndim)
        if i not in (*summed[side], *batch[side])
    ]
    return len(batch[0]) + free.index((position, axis)) if (position, axis) in free else None


def _gathered(eqn: Equation, position: int, axis: int) -> int | None:
    dims, (operand, _) = eqn.params["dimension_numbers"], eqn.invars
    batch = [i for i in range(eqn.outvars[0].aval.ndim) if i not in dims.offset_dims]
    if position == 1:
        return batch[axis] if axis < len(batch) else None
    if axis in dims.operand_batching_dims:
        return batch[dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]]
    gone = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    kept = [i for i in range(operand.aval.ndim) if i not in gone]
    return dims.offset_dims[kept.index(axis)] if axis in kept else None


def _scattered(eqn: Equation, position: int, axis: int) -> int | None:
    dims, (operand, _, updates) = eqn.params["dimension_numbers"], eqn.invars
    if position == 0:
        return axis
    if position == 2 and axis in dims.update_window_dims:
        gone = (*dims.inserted_window_dims, *dims.operand_batching_dims)
        kept = [i for i in range(operand.aval.ndim) if i not in gone]
        return kept[dims.update_window_dims.index(axis)]
    if position == 2:
        axis = [i for i in range(updates.aval.ndim) if i not in dims.update_window_dims].index(axis)
    return dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims)).get(axis)


def _through_jaxpr(closed: Jaxpr, position: int, axis: int) -> int | None:
    jaxpr, _ = compat.open_jaxpr(closed)
    axes: dict[Any, int | None] = {jaxpr.invars[position]: axis}

    def reached(atoms: list) -> list[tuple[int, Any]]:
        pairs = (pair for pair in enumerate(atoms) if not isinstance(pair[1], core.Literal))
        return [(i, axes[atom]) for i, atom in pairs if atom in axes]

    for eqn in jaxpr.eqns:
        found = {one if one is None else follow(eqn, i, one) for i, one in reached(eqn.invars)}
        if found:
            axes.update(dict.fromkeys(eqn.outvars, found.pop() if len(found) == 1 else None))
    # Results that the operand does not reach are right for any axis of its length.
    found = {one for _, one in reached(jaxpr.outvars)} or {axis}
    return found.pop() if len(found) == 1 else None
