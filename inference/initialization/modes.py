"""Finds the posterior's location and scales, before anything is fitted to it.

L-BFGS (Liu and Nocedal 1989) climbs from each start. The shape of the density at the highest end is
then measured, by the Hessian if that is affordable and otherwise by the spread of nearby gradients.
An optimiser can stall short of a peak, so the end counts as one only if, by that shape, the peak is
within a standard deviation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from probprim import Target
from probprim._util.quotients import with_safe_quotients

from ..runtime import noise
from ..runtime.arrays import select, take
from ..runtime.point import Point, evaluate, first_order_density
from .approximations import FullRank, MeanField
from .starts import Origins
from .units import widest_unit

# Up to this many coordinates, a covariance matrix is affordable. It is a round choice. A Hessian
# costs gradients in proportion to the size, and without one the correlations are unknown.
DENSE_LIMIT = 300
# The most iterations of one search, a round choice. Fewer cut short an ill-conditioned search, and
# more waste time on a density that has no peak.
MAX_ITERATIONS = 1000
# Without a Hessian, the scales are found in this many rounds of this many gradients. Both are round
# choices. A round changes a scale tenfold at most, so fewer rounds reach fewer units, and fewer
# draws give noisier scales.
_SCALE_ROUNDS, _SCALE_DRAWS = 12, 16
# The gains in log density at which a full search and a rough one end, both judgements. A larger one
# stops a search on a ridge, and a smaller one spends gradients on digits that nothing needs.
# `_TINY_GAIN` is also the squared residual at which conjugate gradients end.
_TINY_GAIN, _SMALL_GAIN = 1e-11, 0.01
# The most searches that `approach` makes, and the most conjugate gradients in a Newton step between
# two. They are round choices, which bound the work on a density that has no peak.
_MAX_RESTARTS, _MOST_CONJUGATE_STEPS = 4, 100
# A Hessian with more rows than this round choice is made a row at a time, which is slower but
# spares memory.
_ROWS_AT_ONCE = 16
# L-BFGS squares its gradients, so a steeper density is scaled down to this slope. Its square, 2⁸⁸,
# leaves room for sums below 2¹²⁸, where float32 overflows.
_STEEPEST = 2.0**44


class LBFGSState(NamedTuple):
    """The state of a search by L-BFGS.

    `point` is in the density's own terms. The optimiser's `memory` is of the density times
    `weight`, over `x` divided by `units`.
    """

    point: Point
    memory: optax.OptState
    num_iterations: jax.Array
    num_gradients: jax.Array
    has_stalled: jax.Array
    units: jax.Array
    weight: jax.Array

    @property
    def is_running(self) -> jax.Array:
        return ~self.has_stalled & (self.num_iterations < MAX_ITERATIONS)


def lbfgs_init(density: Callable, x: jax.Array, units: Any = 1.0) -> LBFGSState:
    point = Point(x, *jax.value_and_grad(density)(x))
    memory = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), optax.lbfgs().init(x))
    units = jnp.broadcast_to(jnp.asarray(units, x.dtype), x.shape)
    weight = jnp.minimum(_STEEPEST / jnp.abs(units * point.gradient).max(), 1.0)
    return LBFGSState(point, memory, jnp.int32(0), jnp.int32(1), ~point.is_finite, units, weight)


def lbfgs_step(density: Callable, state: LBFGSState, least_gain: Any = _TINY_GAIN) -> LBFGSState:
    """Takes one step uphill, and marks the search as stalled unless it gains over `least_gain`."""
    x, height, slope = state.point
    units, weight = state.units, state.weight

    def loss(z: jax.Array) -> jax.Array:
        value = -weight * density(units * z)
        return jnp.nan_to_num(value, nan=jnp.inf, posinf=jnp.inf, neginf=jnp.inf)

    uphill = -weight * units * slope
    step, memory = optax.lbfgs().update(
        uphill, state.memory, x / units, value=-weight * height, grad=uphill, value_fn=loss
    )
    value, gradient, tries = (
        optax.tree.get(memory, name) for name in ("value", "grad", "num_linesearch_steps")
    )
    new = Point(x + units * step, -value / weight, -gradient / units / weight)
    gain = jnp.where(new.is_finite, new.log_density - height, -1.0)
    return state._replace(
        point=select(gain >= 0, new, state.point),
        memory=memory,
        num_iterations=state.num_iterations + 1,
        num_gradients=state.num_gradients + tries.astype(jnp.int32),
        has_stalled=gain <= jnp.finfo(x.dtype).eps * jnp.abs(height) + least_gain,
    )


def maximize(
    density: Callable, x: jax.Array, least_gain: Any = _TINY_GAIN, units: Any = 1.0
) -> LBFGSState:
    """Runs L-BFGS from `x` until it stalls or has made `MAX_ITERATIONS` iterations."""
    start = lbfgs_init(density, x, units)
    return lax.while_loop(
        lambda c: c.is_running, lambda c: lbfgs_step(density, c, least_gain), start
    )


class Mode(NamedTuple):
    """The highest point that was found, and the shape of the density there."""

    point: Point
    diagonal: MeanField  # Each coordinate's scale, given the others.
    dense: Any  # A `FullRank`, or None if it was not asked for.
    is_peak: jax.Array
    num_gradients: jax.Array
    ends: Any = None  # The `Point` that each search reached, if there were several.


def locate(is_dense: bool, target: Target, starts: Origins, seed: jax.Array) -> Mode:
    """Returns the highest of the points that L-BFGS reaches from the rows of `starts`."""

    def optimise(start: Origins) -> tuple[Point, jax.Array]:
        end = maximize(partial(first_order_density, target), start.positions, units=start.units)
        return end.point, end.num_gradients

    points, counts = lax.map(optimise, starts)
    heights = jnp.where(
        jax.vmap(lambda point: point.is_finite)(points), points.log_density, -jnp.inf
    )
    point = take(points, heights.argmax())
    mode = describe(is_dense, target, point, seed)
    return mode._replace(num_gradients=counts.sum() + mode.num_gradients, ends=points)


def approach(target: Target, x: jax.Array, seed: jax.Array, is_dense: bool) -> Mode:
    """Returns a point within a standard deviation of the peak above `x`, if the search finds one.

    L-BFGS can stall on a narrow ridge, above all in float32. Newton's step then carries it on.
    """

    def restart(state: tuple[Any, jax.Array, Mode]) -> tuple[Any, jax.Array, Mode]:
        count, start, before = state
        end = maximize(target.log_density, start, jnp.where(count == 0, _SMALL_GAIN, _TINY_GAIN))
        x, height, slope = end.point
        mode = describe(is_dense, target, end.point, seed)
        if is_dense:
            step, spent = mode.dense.scale_tril @ (slope @ mode.dense.scale_tril), jnp.int32(0)
        else:
            step, spent = _newton_step(target.log_density, end.point, mode.diagonal.scale)
            mode = mode._replace(is_peak=slope @ step < 1)
        spent += before.num_gradients + end.num_gradients + mode.num_gradients
        # More of a search that ran out of steps would only take as long again.
        count = jnp.where(end.has_stalled, count + 1, _MAX_RESTARTS)
        start = jnp.where(target.log_density(x + step) > height, x + step, x)
        return count, start, mode._replace(num_gradients=spent)

    def goes_on(state: tuple[Any, jax.Array, Mode]) -> jax.Array:
        count, _, mode = state
        return ~mode.is_peak & (count < _MAX_RESTARTS)

    dense = FullRank(x, jnp.diag(x)) if is_dense else None
    blank = Mode(Point(x, x[0], x), MeanField(x, x), dense, jnp.array(False), jnp.int32(0))
    _, _, mode = lax.while_loop(goes_on, restart, (jnp.int32(0), x, blank))
    return mode


def _newton_step(density: Callable, point: Point, scales: jax.Array) -> tuple[jax.Array, Any]:
    """Returns Newton's step from a point, and the gradients that finding it took.

    The step is solved for by conjugate gradients in units of `scales`, which stop early if the
    density curves upwards.
    """
    _, times_hessian = jax.vjp(jax.grad(density), point.position)

    def improve(state: tuple) -> tuple:
        count, step, residual, direction, _ = state
        pushed = -scales * times_hessian(scales * direction)[0]
        curvature, square = direction @ pushed, residual @ residual
        length = jnp.where(curvature > 0, square / curvature, 0)
        left = residual - length * pushed
        goes_on = (curvature > 0) & (left @ left > _TINY_GAIN) & (count < most)
        return (
            count + 1,
            step + length * direction,
            left,
            left + left @ left / square * direction,
            goes_on,
        )

    slope, most = scales * point.gradient, min(2 * len(scales), _MOST_CONJUGATE_STEPS)
    first = (jnp.int32(0), jnp.zeros_like(slope), slope, slope, jnp.array(True))
    count, step, *_ = lax.while_loop(lambda state: state[-1], improve, first)
    return scales * step, 2 * count


def describe(is_dense: bool, target: Target, point: Point, seed: jax.Array) -> Mode:
    """Measures the shape of the density at a point, by its Hessian if `is_dense`."""
    if not is_dense:
        diagonal = _scales_from_gradients(target, point.position, seed)
        count = jnp.int32(_SCALE_ROUNDS * _SCALE_DRAWS)
        return Mode(
            point, diagonal, None, jnp.abs(point.gradient * diagonal.scale).max() < 1, count
        )
    curvature = -_jacobian(lambda x: evaluate(target, x).gradient, point.position)
    scales = lax.rsqrt(jnp.abs(jnp.diagonal(curvature)))
    scales = jnp.where(jnp.isfinite(scales) & (scales > 0), scales, 1.0)
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(scales[:, None] * curvature * scales))
    widths = lax.rsqrt(jnp.maximum(jnp.abs(values), 10 * jnp.finfo(scales.dtype).eps))
    tril = scales[:, None] * triangular(vectors * widths)
    # Newton's step is nothing at a true peak, but for what rounding hid from L-BFGS.
    step = point.gradient @ tril
    is_peak = (values > 0).all() & (step @ step < 1)
    loc = point.position + jnp.where(is_peak, tril @ step, 0)
    count = jnp.int32(2 * target.size)
    return Mode(point, MeanField(loc, scales), FullRank(loc, tril), is_peak, count)


def hessian(fun: Callable, x: jax.Array) -> jax.Array:
    return _jacobian(jax.grad(fun), x)


def _jacobian(gradient: Callable, x: jax.Array) -> jax.Array:
    """Differentiates a gradient in reverse mode, since some models have no forward derivative."""
    _, pull_back = jax.vjp(with_safe_quotients(gradient, x), x)
    if len(x) <= _ROWS_AT_ONCE:
        return jax.vmap(pull_back)(jnp.eye(len(x)))[0]
    return lax.map(pull_back, jnp.eye(len(x)))[0]


def triangular(root: jax.Array) -> jax.Array:
    """Returns the Cholesky factor of `root @ root.T`, without forming that product."""
    upper = jnp.linalg.qr(root.T, mode="r")
    return upper.T * jnp.where(jnp.diagonal(upper) < 0, -1, 1)


def _scales_from_gradients(target: Target, x: jax.Array, seed: jax.Array) -> MeanField:
    """Finds the scales s at which the gradients at draws of N(x, s²) have the spread 1 / s."""

    def refine(number: jax.Array, scales: jax.Array) -> jax.Array:
        z = noise.normal_rows(noise.nth(seed, number + 1), _SCALE_DRAWS, len(x))
        spread = lax.map(partial(evaluate, target), x + scales * z).gradient.std(0)
        wanted = jnp.nan_to_num(jnp.sqrt(scales / spread), nan=0.0)
        return jnp.clip(wanted, scales / 10, scales * 10)

    return MeanField(x, lax.fori_loop(jnp.int32(0), _SCALE_ROUNDS, refine, 0.01 * widest_unit(x)))


def at_origin(mode: Mode) -> Mode:
    """Returns the mode with a standard normal shape, for a useless peak such as a funnel's."""
    zeros, ones = jnp.zeros_like(mode.point.position), jnp.ones_like(mode.point.position)
    dense = None if mode.dense is None else FullRank(zeros, jnp.diag(ones))
    return mode._replace(diagonal=MeanField(zeros, ones), dense=dense)
