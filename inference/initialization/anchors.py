"""Finds anchors: the points around which a transport approximates a non-Gaussian likelihood.

Before there are any draws, the anchors lie at the mode of the transported latents, with the other
latents held still. A transport that is anchored at a point takes zero to the peak of a quadratic
approximation there, which is one step of Newton's method. So anchoring and moving in turn finds the
mode. A transport is exact whatever its anchors, so poor ones cost only speed.
"""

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

# The number of anchors, a round choice. Fewer give a noisier approximation, and more a slower fit.
NUM_ANCHORS = 32
# The gradients that are counted for anchoring a transport once.
GRADIENTS_OF_A_FIT = 2 * NUM_ANCHORS
# The limits on Newton's steps and on the halvings of each, and the gain in log density at which the
# search ends. They are round choices. An earlier end leaves the pilots a poorer transport, and a
# later one refines anchors that the pilots' draws will replace.
_MOST_STEPS, _MOST_HALVINGS, _SMALL_GAIN = 30, 30, 1.0
# The coordinate at which the other latents are held, which for a scale means 0.37. It is a
# judgement. A far smaller scale pins the mode to the prior's mean, and a far larger one lets it
# follow the noise in the data.
_HELD_AT = -1.0
# Where a prior has units of its own, the anchors are jittered by this share of the offsets of this
# many points within the prior. Both are round choices. A smaller jitter is lost in rounding, and a
# larger one measures the curvature far from the mode.
_NUM_ROWS, _SHARE_OF_PRIOR = 4, 0.02


def first_anchors(
    executor: Executor, moved: Target, ready_at: Callable[[Any], Target], given: dict[str, Any]
) -> tuple[Any, Any]:
    """Returns anchors at the transported latents' conditional mode, and the gradients spent.

    `ready_at(anchors)` is the transported target `moved`, precomputed. The other latents are held
    at their values in `given`. One that is not given is held at the coordinate `_HELD_AT`, or at
    its prior's centre if that prior all but excludes the usual box of starts.
    """
    plain = moved.untransported
    assert moved.reparameterization is not None
    is_held = np.ones(plain.size, bool)
    for name in moved.reparameterization.latents:
        is_held[plain.slices[name]] = False
    rows = prior_starts(executor, plain, np.zeros(2, np.uint32), 2 * _NUM_ROWS, given)
    # The first half of the rows is NaN, except where the prior has units or an offset of its own.
    foreign = rows[:_NUM_ROWS]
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
        count, _, gain = state
        return (count < _MOST_STEPS) & (gain > _SMALL_GAIN)

    first = (np.int32(0), read(start), np.full((), np.inf, start.dtype))
    count, x, _ = executor.while_loop(goes_on, step, first)
    return repeated(x), (count + 1) * GRADIENTS_OF_A_FIT


def _newton_step(
    plain: Target, ready: Target, x: jax.Array, is_held: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the next point of Newton's method from `x`, and its gain in log density.

    The full step leads to the mean of the transport `ready`, and is halved until it gains. If no
    step does, the point is `x`.
    """
    direction = ready.transport(jnp.where(is_held, x, 0))[0] - x

    def attempt(state: tuple) -> tuple:
        count, _, height, _ = state
        new = jnp.where(count < 0, x, x + direction * 0.5**count)
        value = plain.log_density(new)
        height = jnp.where(count < 0, value, height)
        return count + 1, new, height, value - height

    def has_failed(state: tuple) -> jax.Array:
        count, _, _, gain = state
        return ~(gain > 0) & (count < _MOST_HALVINGS)

    # The attempt numbered -1 only measures the height at `x`.
    zero = jnp.zeros((), x.dtype)
    _, new, _, gain = lax.while_loop(has_failed, attempt, (zero - 1, x, zero, zero))
    return jnp.where(gain > 0, new, x), gain


def transported(target: Target, rows: jax.Array) -> jax.Array:
    """Returns the model's own `x` for each row of the target's coordinates."""
    return lax.map(lambda z: target.transport(z)[0], rows)


def located(target: Target, rows: jax.Array) -> jax.Array:
    """Returns the target's coordinates for each row of the model's own `x`."""
    return lax.map(target.locate, rows)
