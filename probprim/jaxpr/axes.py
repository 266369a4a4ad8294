"""Finds the axes that an equation keeps: entry i along one affects only entry i of its results.

Each known primitive has a rule for where an operand's axis goes. The axis counts as kept only if
every result has the same length there. A primitive with no rule is taken to mix every axis, which
is always safe. Throughout, `position` is the number of the operand, and None stands for an axis
whose entries are mixed.
"""

import math
from collections.abc import Sequence, Set

from .._util import compat
from .._util.compat import Equation
from .calls import body_of, is_call
from .evaluation import evaluate_jaxpr

# For each primitive, the parameter that names the axes which it removes, or works along.
REMOVE_AXES = {"squeeze": "dimensions", "unstack": "axis", "argmax": "axes", "argmin": "axes"}
REMOVE_AXES |= {f"reduce_{op}": "axes" for op in ("sum", "prod", "max", "min", "and", "or")}
ALONG_AXES = {"concatenate": "dimension", "sort": "dimension", "split": "axis", "rev": "dimensions"}
ALONG_AXES |= {f"cum{op}": "axis" for op in ("sum", "prod", "max", "min", "logsumexp")}
_ON_MATRICES = {"cholesky", "lu", "eigh", "qr", "svd"}


def follow(eqn: Equation, position: int, axis: int) -> int | None:
    """Returns the axis of the results that an operand's axis becomes, or None if it is mixed."""
    size = eqn.invars[position].aval.shape[axis]
    kept = _follow(eqn, position, axis)
    if kept is None or any(x.aval.shape[kept : kept + 1] != (size,) for x in eqn.outvars):
        return None
    return int(kept)


def follow_all(eqn: Equation, axes: Sequence[Set]) -> list[Set]:
    """Follows one axis of some earlier array from all the operands, and returns a set per result.

    `axes` has a set for each operand. A value's set holds the axis of that value which the earlier
    axis has become, or None if the entries have been mixed. The set is empty if the earlier array
    does not affect the value.
    """
    kept = {x if x is None else follow(eqn, i, x) for i, some in enumerate(axes) for x in some}
    return [kept if len(kept) < 2 else {None}] * len(eqn.outvars)


def _follow(eqn: Equation, position: int, axis: int) -> int | None:
    """Returns where the primitive's rule puts an axis, without checking its length."""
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
        return _through_call(eqn, position, axis)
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


def _as_tuple(axes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(axes) if isinstance(axes, Sequence) else (axes,)


def _reshaped(shape: tuple[int, ...], params: dict, axis: int) -> int | None:
    """Returns the axis of a reshape's result that `axis` becomes, or None if there is none.

    The two axes must have the same length, and so must the products of the axes before them.
    """
    order = list(params["dimensions"] or range(len(shape)))
    before = math.prod(shape[i] for i in order[: order.index(axis)])
    new = params["new_sizes"]
    matches = (
        i for i, size in enumerate(new) if (math.prod(new[:i]), size) == (before, shape[axis])
    )
    return next(matches, None)


def _multiplied(eqn: Equation, position: int, axis: int) -> int | None:
    """Follows an axis through `dot_general`, whose result has batch axes and then free ones."""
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
    """Follows an axis of a gather's array (position 0) or of its indices (position 1)."""
    dims = eqn.params["dimension_numbers"]
    operand, _ = eqn.invars
    batch = [i for i in range(eqn.outvars[0].aval.ndim) if i not in dims.offset_dims]
    if position == 1:
        return batch[axis] if axis < len(batch) else None
    if axis in dims.operand_batching_dims:
        return batch[dims.start_indices_batching_dims[dims.operand_batching_dims.index(axis)]]
    gone = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    kept = [i for i in range(operand.aval.ndim) if i not in gone]
    return dims.offset_dims[kept.index(axis)] if axis in kept else None


def _scattered(eqn: Equation, position: int, axis: int) -> int | None:
    """Follows an axis of a scatter's array (position 0), its indices (1) or its updates (2)."""
    dims = eqn.params["dimension_numbers"]
    operand, _, updates = eqn.invars
    if position == 0:
        return axis
    if position == 2 and axis in dims.update_window_dims:
        gone = (*dims.inserted_window_dims, *dims.operand_batching_dims)
        kept = [i for i in range(operand.aval.ndim) if i not in gone]
        return kept[dims.update_window_dims.index(axis)]
    if position == 2:
        axis = [i for i in range(updates.aval.ndim) if i not in dims.update_window_dims].index(axis)
    return dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims)).get(axis)


def _through_call(eqn: Equation, position: int, axis: int) -> int | None:
    """Follows an axis through the body of a call, whose results must all agree on it."""
    args: list[Set] = [{axis} if i == position else set() for i in range(len(eqn.invars))]
    outs = evaluate_jaxpr(body_of(eqn), args, follow_all, lambda *_: set())
    # If the operand affects no result, then any axis of the right length will do.
    kept = set().union(*outs) or {axis}
    return kept.pop() if len(kept) == 1 else None


def pooled_axes(eqn: Equation) -> Sequence[int]:
    """Returns the axes along which an equation, or the first inside it, sums, sorts or scatters."""
    name = eqn.primitive.name
    if name.startswith(("reduce_", "argm")) and name not in ("reduce_or", "reduce_and"):
        return eqn.params.get("axes", ())
    if name.startswith("cum") or name in ("sort", "scatter-add", "qr", "svd"):
        return (eqn.params.get("axis", eqn.params.get("dimension", 0)),)
    if name == "dot_general":  # A product with a matrix is more often a linear predictor.
        return () if eqn.outvars[0].aval.ndim else (0,)
    if name != "jit":
        return ()
    if eqn.params["name"] in ("diff", "_roll_dynamic", "_roll_static"):
        return (0,) if eqn.invars[0].aval.ndim == 1 else ()
    inner = (x for jaxpr in compat.inner_jaxprs(eqn) for x in jaxpr.eqns)
    return next(filter(None, map(pooled_axes, inner)), ())
