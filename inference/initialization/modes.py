"""Finds the posterior's location and scales, before anything is fitted to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from probprim import Target

from ..kernels.kernel import Point, select
from ..runtime import noise
from .gaussians import FullRank, MeanField

# Up to this many coordinates, a covariance matrix is affordable.
DENSE_LIMIT = 300
MAX_ITERATIONS = 1000
_NUM_STARTS, _MAX_ATTEMPTS, _BOX_ATTEMPTS = 8, 100, 10
_SCALE_ROUNDS, _SCALE_DRAWS = 12, 16
_TINY_GAIN, _SMALL_GAIN = 1e-11, 0.01
_MAX_CLIMBS = 4
# A larger Hessian is made a row at a time, to spare memory.
_ROWS_AT_ONCE = 16


class Climb(NamedTuple):
    """The state of L-BFGS."""

    point: Point
    memory: Any
    num_iterations: jax.Array
    num_gradients: jax.Array
    has_stalled: jax.Array

    @property
    def goes_on(self) -> jax.Array:
        return ~self.has_stalled & (self.num_iterations < MAX_ITERATIONS)


def begin_climb(density: Callable, x: jax.Array) -> Climb:
    point = Point(x, *jax.value_and_grad(density)(x))
    memory = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), optax.lbfgs().init(x))
    return Climb(point, memory, jnp.int32(0), jnp.int32(1), ~_is_finite(point))


def climb_once(density: Callable, climb: Climb, least_gain: Any = _TINY_GAIN) -> Climb:
    def loss(x: jax.Array) -> jax.Array:
        return jnp.nan_to_num(-density(x), nan=jnp.inf, posinf=jnp.inf, neginf=jnp.inf)

    x, height, slope = climb.point
    step, memory = optax.lbfgs().update(
        -slope, climb.memory, x, value=-height, grad=-slope, value_fn=loss
    )
    value, gradient, tries = (
        optax.tree.get(memory, name) for name in ("value", "grad", "num_linesearch_steps")
    )
    new = Point(x + step, -value, -gradient)
    gain = jnp.where(_is_finite(new), new.log_density - height, -1.0)
    return Climb(
        select(gain >= 0, new, climb.point),
        memory,
        climb.num_iterations + 1,
        climb.num_gradients + tries.astype(jnp.int32),
        gain <= jnp.finfo(x.dtype).eps * jnp.abs(height) + least_gain,
    )


def maximize(density: Callable, x: jax.Array, least_gain: Any = _TINY_GAIN) -> Climb:
    start = begin_climb(density, x)
    return lax.while_loop(lambda c: c.goes_on, lambda c: climb_once(density, c, least_gain), start)


def _is_finite(point: Point) -> jax.Array:
    return jnp.isfinite(point.log_density) & jnp.isfinite(point.gradient).all()


def random_start(target: Target, seed: jax.Array) -> jax.Array:
    """A point of finite density in the box (-2, 2), or failing that in ever more varied boxes."""

    def attempt(state: Any) -> Any:
        count = state[0]
        draws = noise.uniform(noise.derive(seed, count), jnp.arange(2 * target.size))
        place, exponent = draws.reshape(2, -1).astype(float)
        x = noise.in_box(place, exponent, (count - _BOX_ATTEMPTS) / 50)
        return count + 1, x, jnp.isfinite(target.log_density(x))

    first = (0, jnp.zeros(target.size), False)
    return lax.while_loop(lambda s: ~s[2] & (s[0] < _MAX_ATTEMPTS), attempt, first)[1]


class Mode(NamedTuple):
    """The highest point that was found, and the shape of the density there."""

    point: Point
    diagonal: MeanField  # Each coordinate's scale, given the others.
    dense: Any  # A `FullRank`, or None if that was not asked for.
    is_peak: jax.Array
    num_gradients: jax.Array


def locate(is_dense: bool, target: Target, seed: jax.Array) -> Mode:
    def climb(number: jax.Array) -> tuple[Point, jax.Array]:
        found = maximize(target.log_density, random_start(target, noise.derive(seed, number)))
        return found.point, found.num_gradients

    points, counts = lax.map(climb, jnp.arange(_NUM_STARTS))
    heights = jnp.where(jax.vmap(_is_finite)(points), points.log_density, -jnp.inf)
    point = jax.tree.map(lambda x: x[heights.argmax()], points)
    mode = describe(is_dense, target, point, seed)
    return mode._replace(num_gradients=counts.sum() + mode.num_gradients)


def approach(target: Target, x: jax.Array, seed: jax.Array) -> Mode:
    """A point within a standard deviation of the peak above `x`, if the curvature can show that.

    A climb can stall on a narrow ridge, above all in float32. Newton's step then carries it on.
    """
    if len(x) > DENSE_LIMIT:
        return describe(False, target, maximize(target.log_density, x).point, seed)

    def leap(mode: Mode) -> jax.Array:
        (x, height, slope), tril = mode.point, mode.dense.scale_tril
        new = x + tril @ (slope @ tril)
        return jnp.where(target.log_density(new) > height, new, x)

    def climb(state: tuple[Any, Mode]) -> tuple[Any, Mode]:
        count, mode = state
        start = lax.cond(count == 0, lambda: x, lambda: leap(mode))
        found = maximize(target.log_density, start, jnp.where(count == 0, _SMALL_GAIN, _TINY_GAIN))
        return count + 1, describe(True, target, found.point, seed)

    nowhere = Point(x, x[0], x)
    blank = Mode(nowhere, MeanField(x, x), FullRank(x, jnp.diag(x)), jnp.array(False), jnp.int32(0))
    return lax.while_loop(lambda s: ~s[1].is_peak & (s[0] < _MAX_CLIMBS), climb, (0, blank))[1]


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
    # Newton's step is nothing at a true peak, but for what rounding hid from the climb.
    step = point.gradient @ tril
    is_peak = (values > 0).all() & (step @ step < 1)
    loc = point.position + jnp.where(is_peak, tril @ step, 0)
    count = jnp.int32(2 * target.size)
    return Mode(point, MeanField(loc, scales), FullRank(loc, tril), is_peak, count)


def hessian(fun: Callable, x: jax.Array) -> jax.Array:
    """In reverse mode, which is all that some models have."""
    _, pull_back = jax.vjp(jax.grad(fun), x)
    if len(x) <= _ROWS_AT_ONCE:
        return jax.vmap(pull_back)(jnp.eye(len(x)))[0]
    return lax.map(pull_back, jnp.eye(len(x)))[0]


def triangular(root: jax.Array) -> jax.Array:
    """The Cholesky factor of `root @ root.T`, without forming it."""
    upper = jnp.linalg.qr(root.T, mode="r")
    return upper.T * jnp.where(jnp.diagonal(upper) < 0, -1, 1)


def _scales_from_gradients(target: Target, x: jax.Array, seed: jax.Array) -> MeanField:
    """Where the scales are right, the gradient at a draw is as spread as one over them."""

    def refine(number: jax.Array, scales: jax.Array) -> jax.Array:
        z = noise.normal_rows(noise.nth(seed, number + 1), _SCALE_DRAWS, len(x))
        spread = lax.map(jax.grad(target.log_density), x + scales * z).std(0)
        wanted = jnp.nan_to_num(jnp.sqrt(scales / spread), nan=0.0)
        return jnp.clip(wanted, scales / 10, scales * 10)

    return MeanField(x, lax.fori_loop(jnp.int32(0), _SCALE_ROUNDS, refine, jnp.full(len(x), 0.01)))


def plain(mode: Mode) -> Mode:
    """A start at the origin, for a density such as a funnel, whose peak says nothing."""
    zeros, ones = jnp.zeros_like(mode.point.position), jnp.ones_like(mode.point.position)
    dense = None if mode.dense is None else FullRank(zeros, jnp.diag(ones))
    return mode._replace(diagonal=MeanField(zeros, ones), dense=dense)
