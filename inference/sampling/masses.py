"""Weighs a mode by Laplace's formula, from the draws of a pilot chain that is in it.

A chain's own metric is a poor guide to a mode's volume: it has not learnt the correlations yet, and
the transport may be anchored in another mode. So the transport is anchored at these draws, and the
curvature is measured by differences of the gradient.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target

from ..initialization import anchors
from ..initialization.coordinates import Coordinates
from ..runtime.arrays import read
from .runs import Run

# The most coordinates for which modes are weighed. The curvature takes gradients in proportion to
# the size, and at this size eight modes take about a quarter of those of a whole run. Above it,
# modes are judged only by the rougher estimate in `selection.py`.
LARGEST_WEIGHED = 128
# The curvature is the mean over this many draws, of differences across this share of the draws'
# spread. Both are round choices. Fewer draws or a shorter step see only local bumps, more draws
# cost gradients, and a longer step leaves the mode.
_NUM_POINTS, _STEP = 8, 0.3
# No direction is taken to be wider than this many times the spread of the draws. It is a judgement.
# A higher one lets a flat direction inflate the mass, and a lower one understates a mode that the
# chain has not yet crossed.
_WIDEST = 3
# Unless a mode is Gaussian, its draws disagree about the height of its peak. The noise in its log
# mass is at most this many times their standard deviation, over the number of distinct draws. That
# is about three standard errors on products of 10 and 100 logistic, Student-t or gamma densities.
_NOISE = 24


def gradients_of_a_mass(size: int, num_draws: int) -> int:
    return num_draws + 2 * _NUM_POINTS * size


def log_mass(run: Run, draws: Any) -> tuple[float, float]:
    """Returns the log mass around some draws, up to a constant, and a bound on its noise.

    Both are NaN if the draws are near no peak.
    """
    executor = run.sampler.executor
    points = read(executor.call(anchors.transported, (), run.ready(), draws))
    ready = run.options.ready_at(run.target, Coordinates.of(run.target).at_draws(points).anchors)
    shape = read(executor.call(_local_shape, (), ready, points))
    heights, slopes, changes, steps = (np.asarray(x, float) for x in shape)
    if not np.isfinite(changes).all():
        return np.nan, np.nan
    curvatures, directions = np.linalg.eigh(-(changes + changes.T) / 2)  # In units of the steps.
    curvatures = np.maximum(np.abs(curvatures), (_STEP / _WIDEST) ** 2)
    # Each draw tells the height of the peak, exactly so if the mode is Gaussian.
    rises = ((slopes * steps @ directions) ** 2 / curvatures).sum(1) / 2
    if not np.median(rises) < len(steps) + 5:  # A settled chain's draws have about half as much.
        return np.nan, np.nan
    peaks, log_volume = heights + rises, np.log(steps).sum() - np.log(curvatures).sum() / 2
    return np.median(peaks) + log_volume, _NOISE * peaks.std() / len(np.unique(draws, axis=0))


def _local_shape(target: Target, points: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the heights and slopes of the log density at `points`, its Hessian, and the steps.

    The Hessian is a mean of differences across one step in each coordinate, and is in units of
    those steps.
    """
    positions = lax.map(target.locate, points)
    steps = _STEP * positions.std(0)
    moves = jnp.concatenate([jnp.diag(steps), -jnp.diag(steps)])
    around = positions[:: len(points) // _NUM_POINTS, None] + moves
    every = jnp.concatenate([positions, around.reshape(-1, target.size)])
    heights, slopes = lax.map(jax.value_and_grad(target.log_density), every)
    above, below = slopes[len(points) :].reshape(-1, 2, target.size, target.size).mean(0)
    return heights[: len(points)], slopes[: len(points)], (above - below) / 2 * steps, steps
