"""Keeps the second derivative of a quotient within the range of float32.

JAX differentiates `x / s` twice by way of `s**-3`, which is 0 above 7e12 and infinite below 1e-13.
The whole derivative is far from those ends, since it has other powers of `s` as factors. So
each `s**-2` in the gradient's jaxpr is replaced by `(1 / s) * (1 / s)`, which is the same number
up to rounding, and whose derivative forms no cube.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import primitives

from . import compat
from .compat import Equation, Jaxpr


def with_safe_quotients(gradient: Callable, x: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns `gradient` for arrays like `x`, in a form whose own derivative does not overflow."""
    jaxpr, consts = compat.open_jaxpr(jax.make_jaxpr(gradient)(x))
    return lambda x: jax.core.eval_jaxpr(_rewritten(jaxpr), consts, x)[0]


def _rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """Returns the jaxpr with `_inverse_square` in place of each power of -2, at any depth."""
    return jaxpr.replace(eqns=list(map(_rewritten_equation, jaxpr.eqns)))


def _rewritten_equation(eqn: Equation) -> Equation:
    if _is_inverse_square(eqn):
        params = compat.jit_params(_inverse_square, [eqn.invars[0].aval])
        return eqn.replace(primitive=primitives.jit_p, params=params)
    return eqn.replace(params={name: _rewritten_param(x) for name, x in eqn.params.items()})


def _rewritten_param(value: Any) -> Any:
    if type(value) is tuple:  # The branches of a `cond`.
        return tuple(map(_rewritten_param, value))
    if not (compat.is_jaxpr(value) and _has_inverse_square(value)):
        return value
    jaxpr, consts = compat.open_jaxpr(value)
    if not hasattr(value, "consts"):
        return _rewritten(jaxpr)
    return jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, _rewritten(jaxpr), consts))(
        *value.in_avals
    )


def _is_inverse_square(eqn: Equation) -> bool:
    """Returns whether the equation is `s**-2`, which the first derivative of `x / s` holds."""
    return eqn.primitive is primitives.integer_pow_p and eqn.params["y"] == -2


def _has_inverse_square(jaxpr: Jaxpr) -> bool:
    return any(
        _is_inverse_square(eqn) or any(map(_has_inverse_square, compat.inner_jaxprs(eqn)))
        for eqn in compat.open_jaxpr(jaxpr)[0].eqns
    )


def _inverse_square(x: jax.Array) -> list[jax.Array]:
    """Returns `x**-2`. Its derivative is a product of factors, of which none is a cube."""
    inverse = 1 / x
    return [inverse * inverse]
