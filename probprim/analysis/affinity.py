"""Proves that one value is an affine function of others, and that rows do not mix."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from .expressions import Step, Value, upstream

_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "copy"}
_ELEMENTWISE |= {"convert_element_type"}
_REARRANGEMENTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile"}
_REARRANGEMENTS |= {"split", "stack", "unstack", "concatenate", "pad"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_LINEAR_IN_THE_FIRST = {"div", "gather", "dynamic_slice"}
_LINEAR = _ELEMENTWISE | _REARRANGEMENTS | _PRODUCTS | _LINEAR_IN_THE_FIRST
_LINEAR |= {"reduce_sum", "cumsum"}


class Affine(NamedTuple):
    """`result` is an affine function of `inputs`, computed by `steps`."""

    result: Value
    inputs: list[Value]
    steps: list[Step]


def is_affine(step: Step) -> bool:
    """In all its operands that are not known, jointly."""
    name, unknown = step.eqn.primitive.name, [not x.is_known for x in step.operands]
    values = [x for x in (*step.operands, *step.results) if not x.is_known]
    types = {x.aval.dtype for x in values} if name in _LINEAR else set()
    if len(types) != 1 or not jnp.issubdtype(types.pop(), jnp.floating):
        return False
    if name in _PRODUCTS:
        return sum(unknown) == 1
    return name not in _LINEAR_IN_THE_FIRST or not any(unknown[1:])


def affine_part(result: Value, is_input: Callable[[Value], bool]) -> Affine:
    """Goes back from `result` to values that `is_input` picks, or that no affine step makes."""

    def is_leaf(value: Value) -> bool:
        return value.is_known or is_input(value) or not (value.step and is_affine(value.step))

    steps, leaves = upstream([result], is_leaf)
    return Affine(result, [x for x in leaves if not x.is_known], steps)


def keeps_rows_apart(affine: Affine, source: Value) -> bool:
    """Whether row i of `source` reaches only row i of the result."""
    axes = {source: 0}
    for step in affine.steps:
        found = {_follow(step, i, axes[x]) for i, x in enumerate(step.operands) if x in axes}
        if None in found or len(found) > 1:
            return False
        for axis in found:
            if any(x.shape[axis] != source.shape[0] for x in step.results):  # type: ignore[index]
                return False
            axes.update(dict.fromkeys(step.results, axis))  # type: ignore[arg-type]
    return axes.get(affine.result) == 0


def _follow(step: Step, position: int, axis: int) -> int | None:
    """The axis of the results that an axis of an operand becomes, if that keeps its length."""
    name, params = step.eqn.primitive.name, step.eqn.params
    if name in _ELEMENTWISE or name == "slice":
        return axis
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return list(params["permutation"]).index(axis)
    if name in ("reduce_sum", "squeeze", "unstack"):
        gone = params.get("axes", params.get("dimensions", (params.get("axis"),)))
        return None if axis in gone else axis - sum(other < axis for other in gone)
    if name == "reshape":
        return 0 if axis == 0 and params["dimensions"] is None and step.results[0].shape else None
    if name == "split":
        return None if axis == params["axis"] else axis
    if name == "dot_general":
        batch = list(params["dimension_numbers"][1][position])
        return batch.index(axis) if axis in batch else None
    return None
