"""Rules for the primitives that act on each element by itself."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._util.compat import Equation
from ..errors import Unsupported
from ..graph.arithmetic import BOOL, apply, convert, select
from ..graph.stacks import full, known_value
from ..graph.views import StridedView
from ..llvm.elementary import BERNOULLI
from ..llvm.operations import OPERATIONS
from .translation import expand, rule

# After so many terms, the asymptotic series of polygamma up to this order is exact to float64.
# Fewer terms or a higher order would lose digits, and each further term costs a division.
_TERMS, _HIGHEST_ORDER = 12, 4


@rule(*(name for name in OPERATIONS if hasattr(lax, f"{name}_p")))
def _operation(eqn: Equation, *operands: StridedView) -> StridedView:
    dtype = eqn.outvars[0].aval.dtype
    if eqn.params.get("out_dtype") is not None:
        operands = tuple(convert(view, dtype) for view in operands)
    return apply(eqn.primitive.name, *operands, dtype=dtype)


@rule("add_any")
def _add_any(eqn: Equation, x: StridedView, y: StridedView) -> StridedView:
    return apply("add", x, y)


@rule("copy", "stop_gradient", "name", "stage", "not_differentiated")
def _identity(eqn: Equation, x: StridedView) -> StridedView:
    return x


@rule("optimization_barrier")
def _barrier(eqn: Equation, *operands: StridedView) -> tuple[StridedView, ...]:
    """Passes the operands on, since this compiler never regroups arithmetic or repeats it."""
    return operands


@rule("device_put")
def _device_put(eqn: Equation, *operands: StridedView) -> tuple[StridedView, ...]:
    if any(device is not None for device in eqn.params["devices"]):
        raise Unsupported("it moves an array to a device")
    return operands


@rule("with_value")
def _with_value(eqn: Equation, plain: StridedView, value: StridedView) -> StridedView:
    return value.broadcast(eqn.outvars[0].aval.shape)


@rule("log_beta_fraction")
def _written_in_jax(eqn: Equation, *operands: StridedView) -> StridedView:
    """Translates a primitive by tracing its own implementation, which is JAX code."""
    static = (eqn.primitive, tuple(eqn.params.items()))
    return expand(_evaluate, static, operands, [atom.aval for atom in eqn.invars])[0]


def _evaluate(primitive: Any, params: tuple, *operands: Any) -> Any:
    return primitive.impl(*operands, **dict(params))


@rule("convert_element_type")
def _convert(eqn: Equation, x: StridedView) -> StridedView:
    return convert(x, eqn.outvars[0].aval.dtype)


@rule("bitcast_convert_type")
def _bitcast(eqn: Equation, x: StridedView) -> StridedView:
    dtype = eqn.outvars[0].aval.dtype
    if dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("it reinterprets numbers at another width")
    if (dtype.kind == "f") == (x.dtype.kind == "f"):
        return convert(x, dtype)
    return apply("float_of_bits" if dtype.kind == "f" else "bits_of_float", x, dtype=dtype)


@rule("select_n")
def _select_n(eqn: Equation, which: StridedView, *cases: StridedView) -> StridedView:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(which if which.dtype == BOOL else apply("ge", which, number), case, result)
    return result


@rule("clamp")
def _clamp(eqn: Equation, low: StridedView, x: StridedView, high: StridedView) -> StridedView:
    return apply("min", apply("max", x, low), high)


@rule("round")
def _round(eqn: Equation, x: StridedView) -> StridedView:
    is_away = eqn.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
    return apply("round_away" if is_away else "round_even", x)


@rule("integer_pow")
def _integer_pow(eqn: Equation, x: StridedView) -> StridedView:
    return _power(x, eqn.params["y"])


@rule("polynomial")
def _polynomial(eqn: Equation, x: StridedView, *coefficients: StridedView) -> StridedView:
    total = coefficients[-1].broadcast(eqn.outvars[0].aval.shape)
    for coefficient in coefficients[-2::-1]:
        total = apply("add", apply("mul", total, x), coefficient)
    return total


@rule("polygamma")
def _polygamma(eqn: Equation, order: StridedView, x: StridedView) -> StridedView:
    """Translates polygamma of a low, constant order, as the higher derivatives of `lgamma` have."""
    if known_value(order) not in range(1, _HIGHEST_ORDER + 1):
        raise Unsupported("it has polygamma of an order that is high or not constant")
    static, aval = (int(known_value(order)),), eqn.outvars[0].aval
    return expand(_polygamma_of, static, [x.broadcast(aval.shape)], [aval])[0]


def _polygamma_of(order: int, x: jax.Array) -> jax.Array:
    """Returns polygamma as a multiple of Hurwitz's zeta function.

    That function is the sum of (x + k)**-s over k >= 0, where s is `order + 1`.
    """
    s = order + 1

    def zeta(q: jax.Array) -> jax.Array:
        """Sums the first terms, and then the rest by the formula of Euler and Maclaurin."""
        inverse = 1 / (q + _TERMS)
        weights = (
            b * math.comb(s + 2 * n - 2, order) / (2 * n) for n, b in enumerate(BERNOULLI, 1)
        )
        rest = sum(weight * inverse ** (2 * n) for n, weight in enumerate(weights, 1))
        first = sum((1 / (q + k)) ** s for k in reversed(range(_TERMS)))
        return first + inverse**order * (1 / order + inverse / 2 + rest)

    # The terms at negative numbers are the difference of two sums that run the other way.
    start = jnp.where(x < 0, x - jnp.floor(x), x)
    negative = jnp.where(x < 0, zeta(1 - start) - zeta(1 - x), 0)
    return (-1) ** s * math.factorial(order) * (zeta(start) + (-1) ** s * negative)


@rule("pow")
def _pow(eqn: Equation, x: StridedView, y: StridedView) -> StridedView:
    if known_value(y) in (-1, 1, 2):  # These are exact as products, which take vectors.
        return _power(x, int(known_value(y))).broadcast(np.broadcast_shapes(x.shape, y.shape))
    return apply("pow", x, convert(y, x.dtype))


def _power(x: StridedView, exponent: int) -> StridedView:
    """Returns `x` to a whole power, by repeated squaring."""
    factors = []
    for digit in reversed(f"{abs(exponent):b}"):
        factors += [x] * int(digit)
        x = apply("mul", x, x)
    product = functools.reduce(functools.partial(apply, "mul"), factors, full(x.shape, 1, x.dtype))
    return apply("div", 1, product) if exponent < 0 else product
