"""Pareto-smoothed importance sampling (Vehtari et al. 2024)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..storage.records import record

# Weights whose tail spans less than this, in the log, are equal for all purposes.
_FLAT = 0.01
_NEARLY_EQUAL, _FAR_FROM_EQUAL = 0.95, 0.3


@record("quality")
class Quality(NamedTuple):
    """What a set of importance weights says about the approximation that made them."""

    elbo: jax.Array
    khat: jax.Array
    efficiency: jax.Array  # The effective sample size, as a share of the draws.
    highest_khat: jax.Array

    @property
    def is_poor(self) -> jax.Array:
        # k-hat is noisy, and blind to scale: it can be high for weights that hardly differ.
        has_heavy_tail = (self.khat > self.highest_khat) & (self.efficiency < _NEARLY_EQUAL)
        return has_heavy_tail | (self.efficiency < _FAR_FROM_EQUAL)


def assess(log_weights: jax.Array) -> Quality:
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    efficiency = jnp.nan_to_num(1 / (jax.nn.softmax(log_weights) ** 2).sum() / len(log_weights))
    highest = jnp.full((), min(0.7, 1 - 1 / math.log10(len(log_weights))), float)
    return Quality(log_weights.mean(), smooth(log_weights)[1], efficiency, highest)


def smooth(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log weights with a fitted tail, and the shape k-hat of that tail."""
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    count = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    top, places = jax.lax.top_k(log_weights, count + 1)
    floor = jnp.exp(top[-1] - top[0])
    shape, scale = _fit_pareto(jnp.exp(top[-2::-1] - top[0]) - floor)
    levels = (jnp.arange(count) + 0.5) / count
    tail = jnp.log(floor + scale * jnp.expm1(-shape * jnp.log1p(-levels)) / shape)
    is_flat = top[0] - top[-1] < _FLAT
    smoothed = log_weights.at[places[-2::-1]].set(top[0] + jnp.minimum(tail, 0))
    has_fit = ~is_flat & jnp.isfinite(tail).all()
    khat = jnp.where(is_flat, 0.0, jnp.where(has_fit, shape, jnp.inf))
    return jnp.where(has_fit, smoothed, log_weights), khat


def _fit_pareto(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Zhang and Stephens's estimate, from ascending excesses, with a weak prior on the shape."""
    count, size = len(x), 30 + math.isqrt(len(x))
    quartile = x[int(count / 4 + 0.5) - 1]
    thetas = 1 / x[-1] + (1 - jnp.sqrt(size / (jnp.arange(size) + 0.5))) / (3 * quartile)
    shapes = jnp.log1p(-thetas[:, None] * x).mean(1)
    theta = jax.nn.softmax(count * (jnp.log(-thetas / shapes) - shapes - 1)) @ thetas
    shape = jnp.log1p(-theta * x).mean()
    return (count * shape + 5) / (count + 10), -shape / theta
