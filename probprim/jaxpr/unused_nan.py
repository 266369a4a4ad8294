"""Keeps a NaN that does not reach a function's value out of its derivatives.

In a masked row the backward pass multiplies a cotangent of 0 by what the forward pass saved. If a
predictor was NaN, so is the product. Any finite number in its place gives the right 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .layout import PyTree
from .tangents import is_real, moving_positions, varying_only


def ignoring_unused_nan(fun: Callable[..., jax.Array], *args: PyTree) -> jax.Array:
    """Returns the scalar `fun(*args)`, whose first two derivatives ignore any unused NaN."""
    leaves, tree = jax.tree.flatten(args)

    def flat(*leaves: Any) -> jax.Array:
        return fun(*jax.tree.unflatten(tree, leaves))

    def rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        moving = moving_positions(tangents)

        def value_and_gradient(*primals: Any) -> tuple[jax.Array, tuple]:
            value, pull_back = jax.vjp(
                varying_only(flat, primals, moving), *(primals[i] for i in moving)
            )
            return value, without_nan(pull_back)(jnp.ones_like(value))

        value, gradient = _with_clean_tangents(value_and_gradient)(*primals)
        slopes = ((slope * tangents[i]).sum() for slope, i in zip(gradient, moving))
        return value, sum(slopes, jnp.zeros_like(value))

    guarded = jax.custom_jvp(flat)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(*leaves)


def _with_clean_tangents(fun: Callable) -> Callable:
    """Returns `fun`, with a derivative rule that replaces each NaN that its forward pass saved."""

    def rule(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        moving = moving_positions(tangents)
        out, linear = jax.linearize(
            varying_only(fun, primals, moving), *(primals[i] for i in moving)
        )
        return out, without_nan(linear)(*(tangents[i] for i in moving))

    guarded = jax.custom_jvp(fun)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded


def without_nan(linear: Callable) -> Callable:
    """Returns a linear function from `jax.vjp` or `jax.linearize`, with 1 for each NaN it holds.

    Such a function is a pytree, whose leaves are what the forward pass saved.
    """
    return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 1, x) if is_real(x) else x, linear)
