"""Rules for Gamma and Poisson draws, which are made by rejection.

JAX has its own samplers only as lowerings for XLA. These split their keys in the same way, so both
compilers make the same draws.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random

from ..._util.compat import Equation
from ..graph.views import StridedView
from .translation import expand, rule


@rule("random_gamma")
def _random_gamma(eqn: Equation, keys: StridedView, shapes: StridedView) -> StridedView:
    static = (eqn.params["log_space"],)
    return expand(_gammas, static, [keys, shapes], [atom.aval for atom in eqn.invars])[0]


def _gammas(in_logs: bool, keys: jax.Array, shapes: jax.Array) -> jax.Array:
    """Returns a Gamma draw for each of `shapes`, whose leading axes are those of `keys`."""
    count = math.prod(shapes.shape[keys.ndim :])
    keys = jax.vmap(functools.partial(random.split, num=count))(keys.ravel())
    draws = lax.map(lambda pair: _gamma(in_logs, *pair), (keys.ravel(), shapes.ravel()))
    return draws.reshape(shapes.shape)


def _gamma(in_logs: bool, key: jax.Array, shape: jax.Array) -> jax.Array:
    """Draws one Gamma, or its log, by the method of Marsaglia and Tsang (2000).

    A shape below 1 is raised by 1, and the draw is then shrunk by a power of a uniform.
    """
    is_raised, dtype = ~(shape >= 1), shape.dtype
    d = jnp.where(is_raised, shape + 1, shape) - 1 / 3
    slope = 1 / 3 / jnp.sqrt(d)

    def until_accepted(propose: Callable, key: jax.Array) -> jax.Array:
        """Returns the first value that is accepted.

        `propose(key)` returns the next key, a value, and whether that value is rejected.
        """
        start = (key, jnp.ones_like(shape), True)
        return lax.while_loop(lambda state: state[2], lambda state: propose(state[0]), start)[1]

    def normal(key: jax.Array) -> tuple:
        key, own = random.split(key)
        x = random.normal(own, (), dtype)
        return key, x, 1 + x * slope <= 0

    def attempt(key: jax.Array) -> tuple:
        key, of_normal, of_uniform = random.split(key, 3)
        x = until_accepted(normal, of_normal)
        u, cube = random.uniform(of_uniform, (), dtype), (1 + x * slope) ** 3
        is_outside = jnp.log(u) >= x**2 / 2 + d * (1 - cube + jnp.log(cube))
        return key, cube, is_outside & (u >= 1 - 0.0331 * x**4)

    key, of_power = random.split(key)
    cube = until_accepted(attempt, key)
    if in_logs:
        log_u = -random.exponential(of_power, (), dtype)
        return jnp.log(d) + jnp.log(cube) + jnp.where(is_raised & (log_u != 0), log_u / shape, 0)
    u = 1 - random.uniform(of_power, (), dtype)
    return d * cube * jnp.where(is_raised, u ** (1 / shape), 1)


@rule("random_poisson")
def _random_poisson(eqn: Equation, keys: StridedView, rates: StridedView) -> StridedView:
    static = (eqn.outvars[0].aval.dtype,)
    return expand(_poissons, static, [keys, rates], [atom.aval for atom in eqn.invars])[0]


def _poissons(dtype: Any, keys: jax.Array, rates: jax.Array) -> jax.Array:
    """Draws by counting arrivals at rates under 10, and by transformed rejection from there up.

    Both methods run on the whole array, each with a harmless rate in place of the other's rates.
    """
    if keys.ndim:
        return jax.vmap(functools.partial(_poissons, dtype))(keys, rates)
    is_large = jnp.isfinite(rates) & (rates >= 10)
    small = _count_arrivals(keys, jnp.where(rates < 10, rates, 0))
    large = _transformed_rejection(keys, jnp.where(is_large, rates, 1e5))
    return jnp.where(rates == 0, 0, jnp.where(is_large, large.astype(dtype), small.astype(dtype)))


def _count_arrivals(key: jax.Array, rates: jax.Array) -> jax.Array:
    """Counts the exponential waits that end before each rate (Knuth, 1969)."""

    def wait(state: tuple) -> tuple:
        key, times, counts = state
        key, own = random.split(key)
        waits = -jnp.log(random.uniform(own, rates.shape, rates.dtype))
        return key, times + waits, counts + (times < rates)

    start = (key, jnp.zeros_like(rates), jnp.full(rates.shape, -1, jnp.int32))
    return lax.while_loop(lambda state: (state[1] < rates).any(), wait, start)[2]


def _transformed_rejection(key: jax.Array, rates: jax.Array) -> jax.Array:
    """Draws by the algorithm PTRS of Hörmann (1993), with that paper's letters and constants."""
    b = 0.931 + 2.53 * jnp.sqrt(rates)
    a, inverse_alpha = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)

    def attempt(state: tuple) -> tuple:
        key, counts, is_done = state
        key, of_u, of_v = random.split(key, 3)
        u, v = (random.uniform(own, rates.shape, rates.dtype) for own in (of_u, of_v))
        margin = 0.5 - abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + rates + 0.43)
        log_height = jnp.log(v * inverse_alpha / (a / margin**2 + b))
        is_under = log_height <= -rates + k * jnp.log(rates) - lax.lgamma(k + 1)
        is_inside = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_outside = (k < 0) | ((margin < 0.013) & (v > margin))
        return key, jnp.where(is_done, counts, k), is_done | is_inside | (is_under & ~is_outside)

    start = (key, jnp.zeros_like(rates), jnp.zeros(rates.shape, bool))
    return lax.while_loop(lambda state: ~state[2].all(), attempt, start)[1]
