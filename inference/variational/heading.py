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
    """The next heading: the latest move of the blocks' average, plus part of the old heading.

    Over several blocks, the moves along the valley add up while those across it cancel.
    """
    return optax.tree.add_scale(optax.tree.sub(new_average, old_average), _MEMORY, heading)


def slope_and_square(heading: Any, gradient: Any) -> jax.Array:
    slope = jnp.asarray(optax.tree.vdot(gradient, heading), float)
    return jnp.stack([slope, slope**2])


def is_downhill(sums: jax.Array, count: jax.Array, is_final: bool) -> jax.Array:
    """Whether the loss falls along the heading by more than noise, and by enough to matter.

    `sums` adds up `slope_and_square` over a block of `count` steps. A false alarm usually costs
    only one more block. A run of fixed length cannot go on, so its verdict `is_final`: a false
    alarm would warn the user, and stronger evidence is needed.
    """
    total, squares = sums
    standard_errors = 3 if is_final else 1
    return -total > jnp.maximum(standard_errors * jnp.sqrt(squares), _NEGLIGIBLE_NATS * count)
