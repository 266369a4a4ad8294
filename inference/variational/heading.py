"""A test for a slow descent along a narrow valley, among any number of parameters.

The noise across a valley cancels in a block's average, so the averages move along its floor. That
direction is the heading. The next block's gradients show whether the loss still falls along it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

_MEMORY = 0.5
_NEGLIGIBLE_NATS = 0.05


def after(heading: Any, old_average: Any, new_average: Any) -> Any:
    """Earlier moves count too, since a longer stretch of the floor holds no more noise."""
    return optax.tree.add_scale(optax.tree.sub(new_average, old_average), _MEMORY, heading)


def slope_and_square(heading: Any, gradient: Any) -> jax.Array:
    slope = jnp.asarray(optax.tree.vdot(gradient, heading), float)
    return jnp.stack([slope, slope**2])


def is_downhill(sums: jax.Array, count: jax.Array, is_final: bool) -> jax.Array:
    """`sums` adds up `slope_and_square` over a block of `count` steps.

    A false alarm costs one more block, unless the verdict `is_final`, when it would be a warning.
    """
    total, squares = sums
    standard_errors = 3 if is_final else 1
    return -total > jnp.maximum(standard_errors * jnp.sqrt(squares), _NEGLIGIBLE_NATS * count)
