"""Anchors: the points around which a transport approximates a likelihood that is not Gaussian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target

from ..runtime.arrays import namespace, read
from ..runtime.executors import Executor
from .starts import prior_starts

NUM_ANCHORS = 32
GRADIENTS_OF_A_FIT = 2 * NUM_ANCHORS
_MOST_STEPS, _MOST_HALVINGS, _SMALL_GAIN = 30, 30, 1.0
# The coordinate at which the other latents are held. For a scale it means 0.37.
_HELD_AT = -1.0
_NUM_ROWS, _SHARE_OF_PRIOR = 4, 0.02


def first_anchors(
    executor: Executor, moved: Target, ready_at: Callable[[Any], Target], given: dict[str, Any]
) -> tuple[Any, Any]:
    """The transported latents' conditional mode by Newton's method, and the gradients it takes.

    `ready_at(anchors)` is the transported target `moved`, precomputed. The other latents are held
    at the values in `given`, if it has them, and otherwise at a size that suits the prior.
    """
    plain = moved.untransported
    assert moved.reparameterization is not None
    is_held = np.ones(plain.size, bool)
    for name in moved.reparameterization.latents:
        is_held[plain.slices[name]] = False
    # The first half of these rows is NaN, but where the prior has units or an offset of its own.
    foreign = prior_starts(executor, plain, np.zeros(2, np.uint32), 2 * _NUM_ROWS, given)[
        :_NUM_ROWS
    ]
    xp, centre = namespace(foreign), foreign.mean(0)
    usual = (is_held * _HELD_AT).astype(foreign.dtype)
    start: Any = xp.where(xp.isnan(centre), usual, centre)
    start = plain.unconstrain(given, fill=start) if given else start
    # The anchors' spread is the step by which the likelihood's curvature is measured.
    jitter = _SHARE_OF_PRIOR * xp.where(is_held | xp.isnan(centre), 0, foreign - centre)

    def repeated(x: Any) -> Any:
        return x + xp.tile(jitter, (NUM_ANCHORS // _NUM_ROWS, 1))

    def step(state: tuple) -> tuple:
        count, x, _ = state
        new, gain = read(executor.call(_newton_step, (), plain, ready_at(repeated(x)), x, is_held))
        return count + np.int32(1), new, gain

    def goes_on(state: tuple) -> Any:
        return (state[0] < _MOST_STEPS) & (state[2] > _SMALL_GAIN)

    first = (np.int32(0), read(start), np.full((), np.inf, start.dtype))
    count, x, _ = executor.while_loop(goes_on, step, first)
    return repeated(x), (count + 1) * GRADIENTS_OF_A_FIT


def _newton_step(
    plain: Target, ready: Target, x: jax.Array, is_held: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The transport's own mean is Newton's next point. The step is halved until it gains."""
    direction = ready.transport(jnp.where(is_held, x, 0))[0] - x

    def attempt(state: tuple) -> tuple:
        count, _, height, _ = state
        new = jnp.where(count < 0, x, x + direction * 0.5**count)
        value = plain.log_density(new)
        height = jnp.where(count < 0, value, height)
        return count + 1, new, height, value - height

    def has_failed(state: tuple) -> jax.Array:
        return ~(state[3] > 0) & (state[0] < _MOST_HALVINGS)

    zero = jnp.zeros((), x.dtype)
    _, new, _, gain = lax.while_loop(has_failed, attempt, (zero - 1, x, zero, zero))
    return jnp.where(gain > 0, new, x), gain


def transported(target: Target, rows: jax.Array) -> jax.Array:
    return lax.map(lambda z: target.transport(z)[0], rows)


def located(target: Target, rows: jax.Array) -> jax.Array:
    return lax.map(target.locate, rows)
