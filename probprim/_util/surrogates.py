"""Gives one expression the derivatives of another.

This is a primitive, and not a `custom_jvp` function. When JAX differentiates a `scan` in reverse,
it replaces each such function by its body, so that a second derivative no longer sees the rule.
"""

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def with_value(plain: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, with the derivatives of `plain` at every order.

    The compiler drops whatever part of `plain` no derivative needs.
    """
    return _with_value_p.bind(plain, value)


def _stretched(x: jax.Array, *others: jax.Array) -> jax.Array:
    """Broadcasts `x` against the others, as is needed if `vmap` has batched only one operand."""
    return jnp.broadcast_to(x, jnp.broadcast_shapes(*map(jnp.shape, (x, *others))))


def _value(plain: jax.Array, value: jax.Array) -> jax.Array:
    return _stretched(value, plain)


_with_value_p = core.Primitive("with_value")
_with_value_p.def_impl(_value)
_with_value_p.def_effectful_abstract_eval(core.primitives.add_p.abstract_eval)
mlir.register_lowering(_with_value_p, mlir.lower_fun(_value, multiple_results=False))
ad.defjvp(_with_value_p, _stretched, None)
batching.defbroadcasting(_with_value_p)
