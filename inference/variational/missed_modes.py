"""Looks among the peaks that the search for a start met, for one that a fit has left out.

Importance weights cannot show a mode that the fit never draws from. So each search that ended far
from the best is examined. Its end counts if it is a peak, a valley lies between the two, and the
fit has too little density there. Its mass is then compared by Laplace's approximation.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target

from ..initialization import modes
from ..initialization.approximations import Approximation
from ..initialization.modes import Mode
from ..initialization.other_modes import (
    LEAST_LOG_SHARE,
    LEAST_SEPARATION,
    Cloud,
    OtherMode,
    kind_of,
    rough_log_mass,
    unlabelled,
    worst_of,
)
from ..runtime import executors, noise
from ..runtime.arrays import read
from ..runtime.point import Point

# A fit covers a peak if its log density there falls short of the posterior's by less than this,
# with the ELBO for the log evidence. It is a judgement, a factor of 20: a lower one would report
# peaks that the fit only underweights.
_MOST_SHORTFALL = 3.0
# The draws around each of two peaks that tell whether one is a relabelling of the other. It is a
# round choice, since rough means and spreads are enough.
_NUM_DRAWS = 16


def other_mode(target: Target, mode: Mode, q: Approximation, elbo: Any, seed: Any) -> OtherMode:
    """Returns the most serious peak among `mode.ends` that `q` leaves out, if there is one."""
    executor = executors.current()
    ends, best, scales = read((mode.ends, mode.point, mode.diagonal.scale))
    separations = Cloud(ends.position, scales).separation(Cloud(best.position, scales))
    is_far = (separations > LEAST_SEPARATION).any(1)

    def kinds() -> Any:
        return read(executor.call(_kinds, (), target, mode, is_far, q, elbo, seed, hot=True))

    none = np.zeros(len(is_far), np.int32)
    return worst_of(target, executor.cond(is_far.any(), kinds, lambda: none), separations)


def _kinds(
    target: Target, best: Mode, is_far: jax.Array, q: Approximation, elbo: Any, seed: jax.Array
) -> jax.Array:
    """Returns the `ModeKind` of each search's end, or 0 where it is no missed peak."""

    def around(mode: Mode) -> Any:
        gaussian = mode.diagonal if mode.dense is None else mode.dense
        return unlabelled(
            target, gaussian.draw(noise.normal_rows(seed, _NUM_DRAWS, target.size))[0]
        )

    def kind(end: Point) -> jax.Array:
        mode = modes.describe(best.dense is not None, target, end, seed)
        line = jnp.linspace(end.position, best.point.position, 7)[1:-1]
        has_valley = ~(lax.map(target.log_density, line) > end.log_density - 1).all()
        is_covered = q.log_prob(end.position[None])[0] > end.log_density - elbo - _MOST_SHORTFALL
        is_heavy = _log_mass(mode) - _log_mass(best) > LEAST_LOG_SHARE
        is_copy = target.has_mixture and ~around(mode).is_apart(around(best))
        is_missed = mode.is_peak & has_valley & ~is_covered
        return jnp.where(is_missed, kind_of(is_copy, is_heavy), 0).astype(jnp.int32)

    def kind_if_far(row: tuple[jax.Array, Point]) -> jax.Array:
        return lax.cond(row[0] & row[1].is_finite, kind, lambda _: jnp.int32(0), row[1])

    return lax.map(kind_if_far, (is_far, best.ends))


def _log_mass(mode: Mode) -> jax.Array:
    """Returns Laplace's estimate of the log of a mode's mass, up to a constant."""
    scales = mode.diagonal.scale if mode.dense is None else jnp.diagonal(mode.dense.scale_tril)
    return rough_log_mass(mode.point.log_density, scales)
