"""Finds an interval for each entry of an array, outside which some result of a jaxpr is negative.

The condition that a result is not negative is passed back through the equations, one at a time.
An equation with no rule here passes nothing back, so an interval may be too wide, but never too
narrow.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.fingerprint import is_float
from ..flat.affinity import COPIES
from ..jaxpr import calls
from ..jaxpr.evaluation import evaluate_jaxpr

Interval = tuple[jax.Array, jax.Array]
# The inverse of an equation in its unknown operand, and where that inverse is decreasing.
Inverse = tuple[Callable[[jax.Array], jax.Array], Any]

_INVERSES_OF_INCREASING = {
    "exp": lambda y: jnp.log(jnp.maximum(y, 0)),
    "expm1": lambda y: jnp.log1p(jnp.maximum(y, -1)),
    "log": jnp.exp,
    "log1p": jnp.expm1,
    "logistic": lambda y: logit(jnp.clip(y, 0, 1)),
    "sqrt": lambda y: jnp.where(y < 0, -jnp.inf, y * y),
}


class Unknown:
    """An array whose value is not known. Its `interval` is None until a condition reaches it."""

    def __init__(self, like: Any):
        self.shape, self.dtype = like.shape, like.dtype
        self.interval: Interval | None = None

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    def narrow(self, low: Any, high: Any) -> None:
        """Intersects the interval with another, which may be of the array after broadcasting."""
        shape = jnp.broadcast_shapes(self.shape, jnp.shape(low), jnp.shape(high))
        padded = (1,) * (len(shape) - len(self.shape)) + self.shape
        axes = [axis for axis, size in enumerate(padded) if size == 1]
        low, high = (jnp.broadcast_to(x, shape).astype(self.dtype) for x in (low, high))
        low = jnp.where(jnp.isnan(low), -jnp.inf, low).max(axes, initial=-jnp.inf)
        high = jnp.where(jnp.isnan(high), jnp.inf, high).min(axes, initial=jnp.inf)
        low, high = low.reshape(self.shape), high.reshape(self.shape)
        if self.interval is not None:
            low, high = jnp.maximum(low, self.interval[0]), jnp.minimum(high, self.interval[1])
        self.interval = low, high


def require_nonnegative(jaxpr: Jaxpr, args: Sequence[Any]) -> None:
    """Narrows the `Unknown`s among `args`, given that no result of the jaxpr is negative."""
    pending: list[tuple[Equation, list, list[Unknown]]] = []

    def apply(eqn: Equation, operands: list) -> list:
        if not any(isinstance(x, Unknown) for x in operands):
            return compat.rebind(eqn, operands)
        if calls.can_inline(eqn):
            return evaluate_jaxpr(calls.body_of(eqn), operands, apply)
        pending.append((eqn, operands, [Unknown(var.aval) for var in eqn.outvars]))
        return pending[-1][2]

    for result in evaluate_jaxpr(jaxpr, args, apply):
        if isinstance(result, Unknown):
            result.narrow(0.0, jnp.inf)
    for eqn, operands, results in reversed(pending):
        if not all(x.is_real for x in operands if isinstance(x, Unknown)):
            continue
        for position, result in enumerate(results):
            if result.interval is not None and result.is_real:
                for operand, interval in _passed_back(eqn, operands, position, result.interval):
                    operand.narrow(*interval)


def _passed_back(
    eqn: Equation, operands: list, position: int, interval: Interval
) -> Iterator[tuple[Unknown, Interval]]:
    """Yields what the interval of the result at `position` implies for each unknown operand."""
    name, (low, high) = eqn.primitive.name, interval
    unknowns = [(i, x) for i, x in enumerate(operands) if isinstance(x, Unknown)]
    for i, operand in unknowns:
        if name in COPIES:
            yield operand, _of_copy(eqn, operands, i, position, interval)
        elif name == "select_n":
            yield operand, _only_where(operands[0] == i - 1, interval)
        elif len(unknowns) > 1:
            return
        elif name == "max":
            yield operand, (jnp.where(operands[1 - i] < low, low, -jnp.inf), high)
        elif name == "min":
            yield operand, (low, jnp.where(operands[1 - i] > high, high, jnp.inf))
        elif name == "mul":
            is_nonzero = operands[1 - i] != 0
            factor = jnp.where(is_nonzero, operands[1 - i], 1)
            quotient = _mapped(interval, lambda y, factor=factor: y / factor, factor < 0)
            yield operand, _only_where(is_nonzero, quotient)
        else:
            inverse = _inverse(name, operands, i)
            if inverse is not None:
                yield operand, _mapped(interval, *inverse)


def _inverse(name: str, operands: list, unknown: int) -> Inverse | None:
    """Returns the inverse of a monotone equation in its operand number `unknown`, or None."""
    if name in _INVERSES_OF_INCREASING:
        return _INVERSES_OF_INCREASING[name], False
    if name == "neg":
        return jnp.negative, True
    if name == "add":
        return lambda y: y - operands[1 - unknown], False
    if name == "sub" and unknown == 0:
        return lambda y: y + operands[1], False
    if name == "sub":
        return lambda y: operands[0] - y, True
    if name == "div" and unknown == 0:
        return lambda y: y * operands[1], operands[1] < 0
    if name == "pow" and unknown == 1:
        return lambda y: jnp.log(jnp.maximum(y, 0)) / jnp.log(operands[0]), operands[0] < 1
    return None


def _mapped(interval: Interval, inverse: Callable, is_decreasing: Any) -> Interval:
    """Returns an interval's image under `inverse`, with its ends swapped where that decreases."""

    def carry(end: jax.Array) -> jax.Array:
        # An end that is infinite, before or after, must add no NaN to a gradient.
        limit = jax.lax.stop_gradient(inverse(end))
        is_finite = jnp.isfinite(end) & jnp.isfinite(limit)
        return jnp.where(is_finite, inverse(jnp.where(is_finite, end, 0.5)), limit)

    low, high = map(carry, interval)
    return jnp.where(is_decreasing, high, low), jnp.where(is_decreasing, low, high)


def _only_where(applies: Any, interval: Interval) -> Interval:
    """Returns the interval where `applies` is true, and the whole line elsewhere."""
    return jnp.where(applies, interval[0], -jnp.inf), jnp.where(applies, interval[1], jnp.inf)


def _of_copy(
    eqn: Equation, operands: list, unknown: int, position: int, interval: Interval
) -> Interval:
    """Intersects the intervals of all the copies that an equation makes of each entry.

    The equation shows where the entries go when it is applied to their numbers, counted from 1.
    """
    operand = operands[unknown]
    size = math.prod(operand.shape)
    if size > 2 ** jnp.finfo(operand.dtype).nmant:  # Its type cannot hold the numbers.
        return jnp.array(-jnp.inf), jnp.array(jnp.inf)
    stand_ins = [
        jnp.zeros(var.aval.shape, var.aval.dtype) if is_float(var) else x
        for var, x in zip(eqn.invars, operands)
    ]
    stand_ins[unknown] = jnp.arange(1, size + 1, dtype=operand.dtype).reshape(operand.shape)
    places = jnp.nan_to_num(compat.rebind(eqn, stand_ins)[position]).astype(int)
    low = jnp.full(size + 1, -jnp.inf, interval[0].dtype).at[places].max(interval[0])
    high = jnp.full(size + 1, jnp.inf, interval[1].dtype).at[places].min(interval[1])
    return low[1:].reshape(operand.shape), high[1:].reshape(operand.shape)
