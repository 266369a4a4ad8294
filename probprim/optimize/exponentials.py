"""Simplifies logarithms, quotients and sign tests of `exp(y)`, as a scale or a rate often is."""

import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.compat import Equation
from ..flat.expressions import Expressions, Value


def rewrite_exp(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    """Returns cheaper values for the results of an equation, or None if no rule applies.

    The rules turn `exp(y) >= 0` into true, `x / exp(y)` into `x * exp(-y)`, `x / 2` into `0.5 * x`,
    `log(exp(y))` into `y`, and `log(c * exp(y))` into `log(c) + y` where `c` is known.
    """
    if not operands or not jnp.issubdtype(operands[0].aval.dtype, jnp.floating):
        return None
    x = operands[0]
    if eqn.primitive.name == "ge" and x.operation == "exp" and _is_number(operands[1], 0):
        return into.call(lambda: jnp.ones(eqn.outvars[0].aval.shape, bool))
    if eqn.primitive.name == "div" and operands[1].operation == "exp" and operands[1].size > 1:
        # With its gradient, a quotient takes three divisions for each element.
        return into.call(lambda x, y: x * jnp.exp(-y), x, *operands[1].operands)
    if eqn.primitive.name == "div" and x.size > 1 and _is_number(operands[1], 2):
        # As from a log variance to a log scale. XLA keeps the division.
        return into.call(lambda x: 0.5 * x, x)
    if not _is_logarithm(eqn):
        return None
    if x.operation == "exp":
        return x.operands
    for factor, power in (x.operands, x.operands[::-1]) if x.operation == "mul" else ():
        # Where `exp` overflows or underflows, the two forms differ, and this one is right.
        if factor.is_known and power.operation == "exp":
            return into.call(lambda factor, y: jnp.log(factor) + y, factor, *power.operands)
    return None


def _is_number(x: Value, number: int) -> bool:
    return x.is_literal and not x.shape and bool(np.all(x.known == number))


def _is_logarithm(eqn: Equation) -> bool:
    """Returns whether the equation is `log`, alone or with a library's derivative rule."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive.name == "log"
    (body,) = compat.inner_jaxprs(eqn)
    is_log = [one.primitive.name for one in body.eqns] == ["log"] and len(eqn.invars) == 1
    return is_log and len(eqn.outvars) == 1 and not compat.is_users_function(body)
