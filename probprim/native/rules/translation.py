"""Walks a jaxpr, and hands each equation to the rule for its primitive.

A rule takes the equation and a view of each operand, and returns a view of each result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..._util import compat
from ..._util.cache import cached
from ..._util.compat import Equation, Jaxpr
from ...jaxpr import calls
from ..errors import Unsupported
from ..graph.nodes import current_graph
from ..graph.stacks import constant, full
from ..graph.views import StridedView

# The two words of a random key are one element, so that no rule of layout need know of keys.
KEY = np.dtype(np.uint64)
_DTYPES = {np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()}  # noqa: SIM905

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable], Callable]:
    """Returns a decorator that registers a function as the rule for the primitives so named."""

    def enter(fun: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, fun))
        return fun

    return enter


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_void(aval: Any) -> bool:
    """Returns whether `aval` is an integer's tangent, which has no numbers and is held as False."""
    return getattr(aval, "dtype", None) == jax.dtypes.float0


def element_type(aval: Any) -> np.dtype:
    """Returns the type in which an array's elements are held, if this compiler takes the array."""
    dtype = getattr(aval, "dtype", None)
    if is_void(aval):
        dtype = np.dtype(bool)
    elif dtype not in _DTYPES:
        if not is_key(dtype) or dtype.itemsize != KEY.itemsize:  # type: ignore[union-attr]
            raise Unsupported(f"it has a value of type {aval}")
        dtype = KEY
    if aval.size > current_graph().most_elements:
        raise Unsupported(f"it has an array of {aval.size:,} numbers")
    return dtype  # type: ignore[return-value]


def as_numpy(value: Any, aval: Any) -> np.ndarray:
    """Returns an array in the form in which compiled code reads it."""
    if is_key(aval.dtype):
        return np.ascontiguousarray(jax.random.key_data(value)).view(KEY).reshape(value.shape)
    return np.asarray(value, aval.dtype, order="C")


def translate(closed: Jaxpr, operands: Sequence[StridedView]) -> list[StridedView]:
    """Adds the work of a jaxpr to the current graph, and returns a view of each output."""
    jaxpr, constants = compat.open_jaxpr(closed)
    views = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        views[variable] = _constant(value, variable.aval)

    def read(atom: Any) -> StridedView:
        return _constant(atom.val, atom.aval) if type(atom) is core.Literal else views[atom]

    for eqn in jaxpr.eqns:
        views.update(zip(eqn.outvars, _results(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.outvars))


def _constant(value: Any, aval: Any) -> StridedView:
    dtype = element_type(aval)
    if is_void(aval):
        return full(aval.shape, False, dtype)
    if not compat.is_readable(value):
        raise Unsupported("it closes over a value that is being traced")
    return constant(as_numpy(value, aval), dtype)


def _results(eqn: Equation, operands: list[StridedView]) -> Sequence[StridedView]:
    """Returns a view of each result of one equation, checked against the equation's types."""
    types = [(out.aval.shape, element_type(out.aval)) for out in eqn.outvars]
    if all(not out.aval.size or is_void(out.aval) for out in eqn.outvars):
        return [full(shape, 0, dtype) for shape, dtype in types]
    if calls.is_call(eqn):
        return translate(calls.body_of(eqn), operands)
    # A newer JAX may change a primitive's options or its results, in a way that no rule heeds.
    try:
        results = _rule_for(eqn.primitive)(eqn, *operands)
        results = results if eqn.primitive.multiple_results else [results]
        found = [(view.shape, view.dtype) for view in results]
        if found != types:
            raise TypeError(f"The rule gave {found}.")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"it has an unknown form of {eqn.primitive.name}") from error
    return results


@functools.lru_cache(maxsize=1024)
def _rule_for(primitive: core.Primitive) -> Callable:
    """Returns the rule for a primitive, or raises `Unsupported`.

    JAX does not export all its primitives, so rules go by name. Another primitive with the name of
    one in `jax.lax` gets no rule.
    """
    exported = getattr(jax.lax, f"{primitive.name}_p", primitive)
    if primitive.name not in RULES or exported is not primitive:
        raise Unsupported(f"it has the operation {primitive.name}")
    return RULES[primitive.name]


def expand(
    fun: Callable, static: tuple, operands: Sequence[StridedView], avals: Sequence
) -> list[StridedView]:
    """Translates `fun(*static, *operands)`, which is written in JAX, at these types."""
    types = tuple((aval.shape, aval.dtype) for aval in avals)
    return translate(_traced(fun, static, types), operands)


@cached
def _traced(fun: Callable, static: tuple, types: tuple) -> Jaxpr:
    examples = (jax.ShapeDtypeStruct(*one) for one in types)
    return jax.make_jaxpr(functools.partial(fun, *static))(*examples)
