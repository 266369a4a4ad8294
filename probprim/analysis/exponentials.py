"""Cancels what a density does to a parameter that is an exponential, as scales and rates are."""

import jax.numpy as jnp
import numpy as np

from ..core import compat
from ..core.compat import Equation
from .expressions import Expressions, Value


def rewrite_exp(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    if not operands or not jnp.issubdtype(operands[0].aval.dtype, jnp.floating):
        return None
    x = operands[0]
    if eqn.primitive.name == "ge" and x.operation == "exp" and _is_zero(operands[1]):
        return into.call(lambda: jnp.ones(eqn.outvars[0].aval.shape, bool))
    if not _is_logarithm(eqn):
        return None
    if x.operation == "exp":
        return x.operands
    for factor, power in (x.operands, x.operands[::-1]) if x.operation == "mul" else ():
        # Outside the range of floats this differs from the plain form, which is then the wrong one.
        if factor.is_known and power.operation == "exp":
            return into.call(lambda factor, y: jnp.log(factor) + y, factor, *power.operands)
    return None


def _is_zero(x: Value) -> bool:
    return x.is_literal and bool(np.all(x.known == 0))


def _is_logarithm(eqn: Equation) -> bool:
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive.name == "log"
    (body,) = compat.inner_jaxprs(eqn)
    is_log = [one.primitive.name for one in body.eqns] == ["log"] and len(eqn.invars) == 1
    return is_log and len(eqn.outvars) == 1 and not compat.is_users_function(body)
