"""Roots of equations, entry by entry, with derivatives from the implicit function theorem.

If r(x, a) = 0 at the root, then dx = -(∂r/∂a) da / (∂r/∂x). A custom rule applies that formula at
the root, so the derivative does not depend on how the guess was found. Each entry of the residual
must depend only on the same entry of x, so that one forward pass gives all the slopes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .layout import PyTree
from .tangents import moving_positions, varying_only


def root_near(guess: jax.Array, residual: Callable[..., jax.Array], *args: PyTree) -> jax.Array:
    """Returns the x at which `residual(x, *args)` is zero, by two steps of Newton's method.

    The derivatives by `args`, of any order, are those of the exact root. Where the residual has no
    usable slope, x stays at the guess.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(x: jax.Array, *leaves: Any) -> jax.Array:
        return residual(x, *jax.tree.unflatten(tree, leaves))

    def error_and_gain(x: jax.Array, *leaves: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the residual, and how far the root lies from x for each unit of it."""
        error, slope = jax.jvp(lambda x: flat(x, *leaves), (x,), (jnp.ones_like(x),))
        is_sound = jnp.isfinite(error) & jnp.isfinite(1 / slope)
        gain = jnp.where(is_sound, -1 / jnp.where(is_sound, slope, 1), 0)
        return jnp.where(is_sound, error, 0), gain

    # Inside a `scan` JAX may differentiate the steps themselves, which is right to third order.
    @jax.custom_jvp
    def root(x: jax.Array, *leaves: Any) -> jax.Array:
        for _ in range(2):
            x += jnp.multiply(*error_and_gain(x, *leaves))
        return x

    def rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        at_root = (root(*primals), *primals[1:])
        moving = moving_positions(tangents)
        inputs = [at_root[i] for i in moving]
        changes = [tangents[i] for i in moving]
        _, change = jax.jvp(varying_only(flat, at_root, moving), inputs, changes)
        return at_root[0], change * error_and_gain(*at_root)[1]

    root.defjvp(rule, symbolic_zeros=True)
    return root(jax.lax.stop_gradient(guess), *leaves)
