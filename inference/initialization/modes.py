"""Finds the posterior's location and scales, before anything is fitted to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from probprim import Target

from ..runtime import noise
from ..runtime.arrays import select, take
from ..runtime.point import Point
from .gaussians import FullRank, MeanField

# Up to this many coordinates, a covariance matrix is affordable.
DENSE_LIMIT = 300
MAX_ITERATIONS = 1000
_SCALE_ROUNDS, _SCALE_DRAWS = 12, 16
_TINY_GAIN, _SMALL_GAIN = 1e-11, 0.01
_MAX_RESTARTS = 4
# A larger Hessian is made a row at a time, to spare memory.
_ROWS_AT_ONCE = 16


class LBFGSState(NamedTuple):
    point: Point
    memory: optax.OptState
    num_iterations: jax.Array
    num_gradients: jax.Array
    has_stalled: jax.Array

    @property
    def is_running(self) -> jax.Array:
        return ~self.has_stalled & (self.num_iterations < MAX_ITERATIONS)


def lbfgs_init(density: Callable, x: jax.Array) -> LBFGSState:
    point = Point(x, *jax.value_and_grad(density)(x))
    memory = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), optax.lbfgs().init(x))
    return LBFGSState(point, memory, jnp.int32(0), jnp.int32(1), ~point.is_finite)


def lbfgs_step(density: Callable, state: LBFGSState, least_gain: Any = _TINY_GAIN) -> LBFGSState:
    def loss(x: jax.Array) -> jax.Array:
        return jnp.nan_to_num(-density(x), nan=jnp.inf, posinf=jnp.inf, neginf=jnp.inf)

    x, height, slope = state.point
    step, memory = optax.lbfgs().update(
        -slope, state.memory, x, value=-height, grad=-slope, value_fn=loss
    )
    value, gradient, tries = (
        optax.tree.get(memory, name) for name in ("value", "grad", "num_linesearch_steps")
    )
    new = Point(x + step, -value, -gradient)
    gain = jnp.where(new.is_finite, new.log_density - height, -1.0)
    return LBFGSState(
        select(gain >= 0, new, state.point),
        memory,
        state.num_iterations + 1,
        state.num_gradients + tries.astype(jnp.int32),
        gain <= jnp.finfo(x.dtype).eps * jnp.abs(height) + least_gain,
    )


def maximize(density: Callable, x: jax.Array, least_gain: Any = _TINY_GAIN) -> LBFGSState:
    start = lbfgs_init(density, x)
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


def locate(is_dense: bool, target: Target, starts: jax.Array, seed: jax.Array) -> Mode:
    """The highest of the points that L-BFGS reaches from the rows of `starts`."""

    def optimise(x: jax.Array) -> tuple[Point, jax.Array]:
        end = maximize(target.log_density, x)
        return end.point, end.num_gradients

    points, counts = lax.map(optimise, starts)
    heights = jnp.where(
        jax.vmap(lambda point: point.is_finite)(points), points.log_density, -jnp.inf
    )
    point = take(points, heights.argmax())
    mode = describe(is_dense, target, point, seed)
    return mode._replace(num_gradients=counts.sum() + mode.num_gradients)


def approach(target: Target, x: jax.Array, seed: jax.Array) -> Mode:
    """A point within a standard deviation of the peak above `x`, if the curvature can show that.

    L-BFGS can stall on a narrow ridge, above all in float32. Newton's step then carries it on.
    """
    if len(x) > DENSE_LIMIT:
        return describe(False, target, maximize(target.log_density, x).point, seed)

    def newton_step(mode: Mode) -> jax.Array:
        (x, height, slope), tril = mode.point, mode.dense.scale_tril
        new = x + tril @ (slope @ tril)
        return jnp.where(target.log_density(new) > height, new, x)

    def restart(state: tuple[Any, Mode]) -> tuple[Any, Mode]:
        count, mode = state
        start = lax.cond(count == 0, lambda: x, lambda: newton_step(mode))
        end = maximize(target.log_density, start, jnp.where(count == 0, _SMALL_GAIN, _TINY_GAIN))
        return count + 1, describe(True, target, end.point, seed)

    nowhere = Point(x, x[0], x)
    blank = Mode(nowhere, MeanField(x, x), FullRank(x, jnp.diag(x)), jnp.array(False), jnp.int32(0))
    return lax.while_loop(lambda s: ~s[1].is_peak & (s[0] < _MAX_RESTARTS), restart, (0, blank))[1]


def describe(is_dense: bool, target: Target, point: Point, seed: jax.Array) -> Mode:
    if not is_dense:
        diagonal = _scales_from_gradients(target, point.position, seed)
        count = jnp.int32(_SCALE_ROUNDS * _SCALE_DRAWS)
        return Mode(point, diagonal, None, jnp.array(True), count)
    curvature = -hessian(target.log_density, point.position)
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
    """By reverse mode twice, since some models have no forward derivative."""
    _, pull_back = jax.vjp(jax.grad(fun), x)
    if len(x) <= _ROWS_AT_ONCE:
        return jax.vmap(pull_back)(jnp.eye(len(x)))[0]
    return lax.map(pull_back, jnp.eye(len(x)))[0]


def triangular(root: jax.Array) -> jax.Array:
    """The Cholesky factor of `root @ root.T`, without forming it."""
    upper = jnp.linalg.qr(root.T, mode="r")
    return upper.T * jnp.where(jnp.diagonal(upper) < 0, -1, 1)


def _scales_from_gradients(target: Target, x: jax.Array, seed: jax.Array) -> MeanField:
    """Finds the scales s at which the gradients at draws of N(x, s²) have the spread 1 / s."""

    def refine(number: jax.Array, scales: jax.Array) -> jax.Array:
        z = noise.normal_rows(noise.nth(seed, number + 1), _SCALE_DRAWS, len(x))
        spread = lax.map(jax.grad(target.log_density), x + scales * z).std(0)
        wanted = jnp.nan_to_num(jnp.sqrt(scales / spread), nan=0.0)
        return jnp.clip(wanted, scales / 10, scales * 10)

    return MeanField(x, lax.fori_loop(jnp.int32(0), _SCALE_ROUNDS, refine, jnp.full(len(x), 0.01)))


def at_origin(mode: Mode) -> Mode:
    """A start at the origin, for a density such as a funnel, whose peak says nothing."""
    zeros, ones = jnp.zeros_like(mode.point.position), jnp.ones_like(mode.point.position)
    dense = None if mode.dense is None else FullRank(zeros, jnp.diag(ones))
    return mode._replace(diagonal=MeanField(zeros, ones), dense=dense)
