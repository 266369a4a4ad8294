"""Lists the elementwise functions that are one to one, with their inverses and their images."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from .._util import compat
from .._util.compat import Equation
from ..jaxpr import calls

INF = math.inf


class Monotone(NamedTuple):
    """The `inverse` of a monotone function, whose values lie between `low` and `high`."""

    inverse: Callable[[jax.Array], jax.Array]
    low: float = -INF
    high: float = INF


def _inverse_softplus(y: jax.Array) -> jax.Array:
    return y + jnp.log(-jnp.expm1(-y))


# The monotone functions, by the name of a primitive or of a function that JAX calls as one
# equation.
MONOTONE = {
    "exp": Monotone(jnp.log, 0),
    "exp2": Monotone(jnp.log2, 0),
    "expm1": Monotone(jnp.log1p, -1),
    "log": Monotone(jnp.exp),
    "log1p": Monotone(jnp.expm1),
    "sqrt": Monotone(jnp.square, 0),
    "rsqrt": Monotone(lambda y: y**-2, 0),
    "cbrt": Monotone(lambda y: y**3),
    "logistic": Monotone(special.logit, 0, 1),
    "logit": Monotone(jax.nn.sigmoid),
    "softplus": Monotone(_inverse_softplus, 0),
    "tanh": Monotone(jnp.arctanh, -1, 1),
    "atanh": Monotone(jnp.tanh),
    "sinh": Monotone(jnp.arcsinh),
    "asinh": Monotone(jnp.sinh),
    "atan": Monotone(jnp.tan, -math.pi / 2, math.pi / 2),
    "asin": Monotone(jnp.sin, -math.pi / 2, math.pi / 2),
    "acos": Monotone(jnp.cos, 0, math.pi),
    "acosh": Monotone(jnp.cosh, 0),
    "erf": Monotone(lax.erf_inv, -1, 1),
    "erfc": Monotone(lambda y: -special.ndtri(y / 2) / math.sqrt(2), 0, 2),
    "erf_inv": Monotone(lax.erf),
    "ndtr": Monotone(special.ndtri, 0, 1),
    "_ndtri": Monotone(special.ndtr),
}
# The primitives that pass on their operand's numbers, perhaps in another type.
IDENTITIES = ("copy", "stop_gradient", "convert_element_type", "name")


def name_of(eqn: Equation) -> str:
    """Returns the name of the library's function that the equation calls, or of its primitive."""
    is_users = calls.is_call(eqn) and compat.is_users_function(calls.body_of(eqn))
    return eqn.primitive.name if is_users else calls.function_name(eqn)


def inverse_of(eqn: Equation, operands: list, is_positive: bool) -> Callable | None:
    """Returns the inverse of an equation in its unknown operand, or None if none is known.

    `operands` has None in place of the unknown one. The inverse takes the equation's result, and
    returns that operand and flags for where the result is possible. `is_positive` says that the
    operand is never negative.
    """
    name = name_of(eqn)
    place = [x is None for x in operands].index(True)
    other: Any = operands[1 - place] if len(operands) == 2 else None
    kinds = {x.aval.dtype.kind for x in (eqn.invars[place], *eqn.outvars)}
    linear: dict[str, Callable] = dict.fromkeys(IDENTITIES, lambda y: y)
    linear |= {"neg": lambda y: -y, "add": lambda y: y - other}
    linear["sub"] = lambda y: other - y if place else y + other
    if kinds == {"f"}:
        linear["mul"] = lambda y: y / other
        if place == 0:
            linear["div"] = lambda y: y * other
    if name in linear and len(kinds) == 1:
        return lambda y: (linear[name](y), True)
    if kinds != {"f"}:
        return None
    if name in MONOTONE and len(operands) == 1:
        return _within(MONOTONE[name])
    if name == "div":
        return _where(lambda y: y != 0, lambda y: other / y, 1.0)
    if name == "pow" and place:
        return _within(Monotone(lambda y: jnp.log(y) / jnp.log(other), 0))
    power: Any = {"square": 2, "abs": 1, "integer_pow": eqn.params.get("y"), "pow": other}.get(name)
    if name == "integer_pow" and eqn.params["y"] % 2:
        return _where(lambda y: y != 0, lambda y: jnp.sign(y) * abs(y) ** (1 / power), 1.0)
    if power is None or not is_positive or (name == "integer_pow" and not power):
        return None
    return _within(Monotone(lambda y: y ** (1 / power), 0))


def _within(function: Monotone) -> Callable:
    """Returns the function's inverse, guarded against results that lie outside its image."""
    inverse, low, high = function
    inside = (max(low, -1) + min(high, 2)) / 2  # Any finite point of the image would do.
    return _where(lambda y: (low < y) & (y < high), inverse, inside)


def _where(is_possible: Callable, inverse: Callable, inside: float) -> Callable:
    """Returns an inverse that also reports where its argument `is_possible`.

    An impossible argument is replaced by the number `inside`, so that no gradient is NaN.
    """

    def safe(y: jax.Array) -> tuple[jax.Array, Any]:
        flags = is_possible(y)
        return inverse(jnp.where(flags, y, inside)), flags

    return safe
