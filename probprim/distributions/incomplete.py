"""The incomplete beta and gamma functions, in logs and with derivatives in every argument.

JAX's own underflow in the far tails, and lack the derivatives by their shapes. Both are one
continued fraction (DiDonato and Morris 1992). It is a primitive, so that the analyses of a model
see that it works entry by entry, and so that its loop can be differentiated in reverse.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .special import binomial_rest, deviance, stirling_rest


def log_beta_tail(a: jax.Array, b: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
    """Returns the log mass of Beta(a, b) on one side of `x`, and whether that side is the lower.

    `y` is 1 - x, which the caller may know to more digits.
    """
    total = a + b
    front = binomial_rest(a, b) + jnp.log(a * (b / total))
    return _tail(front - deviance(a, total * x) - deviance(b, total * y), a, b, x, y)


def log_gamma_tail(a: jax.Array, z: jax.Array) -> tuple[jax.Array, Any]:
    """Returns the log mass of Gamma(a, 1) on one side of `z`, and whether that side is the lower.

    Gamma(a, 1) is the limit of b times Beta(a, b), so this takes a b that is huge for the type.
    """
    b = jnp.asarray(1e30 if z.dtype == jnp.float64 else 1e16, z.dtype)
    return _tail(jnp.log(a) - stirling_rest(a) - deviance(a, z), a, b, z / b, 1 - z / b)


def _tail(log_front: jax.Array, *arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log of a tail, and whether it is the lower, given `arguments` of a, b, x and y.

    The tail is the factor exp(`log_front`) over the continued fraction. The fraction converges
    quickly only on the smaller side, so that is the side which is computed.
    """
    a, b, x, y = jnp.broadcast_arrays(*arguments)
    is_below = x * (b + 1) < y * (a + 1)
    ordered = (jnp.where(is_below, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    return log_front - _log_fraction_p.bind(*ordered, by=()), is_below


def _log_fraction(a: jax.Array, b: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the log of the continued fraction, evaluated from its innermost term outwards."""

    def denominator(m: jax.Array) -> jax.Array:
        last = (a + m) / (a + 2 * m + 1) * (a * y - b * x + 1 + m * (1 + y))
        return m + m * ((b - m) * x) / jnp.maximum(a + 2 * m - 1, 1) + last

    def outwards(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        m, inner = state
        shares = (a + (m - 1)) / (a + (2 * m - 1)) * ((a + b + (m - 1)) * x / (a + (2 * m - 1)))
        return m - 1, denominator(m - 1) + shares * m * ((b - m) * x) / inner

    # The depth cannot wait for the value to settle: at a whole b that is long before its slope.
    # It grows as the root of the smaller shape. The numbers are judgements: a shallower fraction
    # loses digits near the mean, and a deeper one costs time. The clip bounds that time.
    least, factor = (100, 2) if x.dtype == jnp.float64 else (25, 1)
    size = jnp.clip(jnp.nan_to_num(jax.lax.stop_gradient(jnp.minimum(a, b))), 0, 1e8).max(initial=0)
    depth = least + factor * jnp.ceil(jnp.sqrt(size))
    _, fraction = jax.lax.while_loop(lambda s: s[0] > 0, outwards, (depth, denominator(depth)))
    return jnp.log(fraction)


@functools.partial(jax.jit, static_argnames="by")
def _derivative(*arguments: jax.Array, by: tuple[int, ...]) -> jax.Array:
    """Returns the log fraction, differentiated in turn by the arguments at the positions `by`.

    The arguments are a, b, x and y. As y is 1 - x, a derivative by x moves y the opposite way.
    """
    arguments = tuple(jnp.broadcast_arrays(*arguments))
    if not by:
        return _log_fraction(*arguments)
    steps = (by[0] == 0, by[0] == 1, by[0] == 2, -(by[0] == 2))
    tangents = tuple(jnp.full_like(x, step) for x, step in zip(arguments, steps))
    return jax.jvp(functools.partial(_derivative, by=by[1:]), arguments, tangents)[1]


def _jvp(primals: Sequence, tangents: Sequence, *, by: tuple[int, ...]) -> tuple:
    value = _log_fraction_p.bind(*primals, by=by)
    moving = [i for i in range(3) if type(tangents[i]) is not ad.Zero]
    terms = (_log_fraction_p.bind(*primals, by=(i, *by)) * tangents[i] for i in moving)
    return value, sum(terms, jnp.zeros_like(value))


def _result_type(*avals: Any, by: tuple[int, ...]) -> Any:
    return jax.core.ShapedArray(jnp.broadcast_shapes(*(x.shape for x in avals)), avals[0].dtype)


_log_fraction_p = core.Primitive("log_beta_fraction")
_log_fraction_p.def_impl(_derivative)
_log_fraction_p.def_abstract_eval(_result_type)
mlir.register_lowering(_log_fraction_p, mlir.lower_fun(_derivative, multiple_results=False))
ad.primitive_jvps[_log_fraction_p] = _jvp
batching.defbroadcasting(_log_fraction_p)
