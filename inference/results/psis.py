"""Pareto-smoothed importance sampling (Vehtari et al. 2024).

A few huge weights make an importance estimate noisy. The tail of the weights is close to a
generalised Pareto distribution, so one is fitted to the largest weights, which are then replaced by
its quantiles. Its shape, k-hat, is also a diagnostic: only the moments of order below 1 / k-hat
exist. The length of the tail, the prior on its shape and the limit on k-hat are the paper's.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..storage.records import record

# Weights whose tail spans less than this, in the log, are equal for all purposes. It is a round
# choice: with a far lower one, the tail of an exact fit would be fitted to rounding errors.
_FLAT = 0.01
# Above the first efficiency a high k-hat is ignored, and below the second a fit is poor whatever
# its k-hat. Both are judgements: raising either warns about more fits.
_NEARLY_EQUAL, _FAR_FROM_EQUAL = 0.95, 0.3


@record("quality")
class Quality(NamedTuple):
    """What a set of importance weights says about the approximation that made them."""

    elbo: jax.Array
    khat: jax.Array
    efficiency: jax.Array  # The effective sample size, as a share of the draws.
    highest_khat: jax.Array  # The largest k-hat at which so many draws can be trusted.

    @property
    def is_poor(self) -> jax.Array:
        # k-hat is noisy, and blind to scale: it can be high for weights that hardly differ.
        has_heavy_tail = (self.khat > self.highest_khat) & (self.efficiency < _NEARLY_EQUAL)
        return has_heavy_tail | (self.efficiency < _FAR_FROM_EQUAL)


def assess(log_weights: jax.Array) -> Quality:
    """Returns the quality of an approximation, from log p - log q at its draws."""
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    efficiency = jnp.nan_to_num(1 / (jax.nn.softmax(log_weights) ** 2).sum() / len(log_weights))
    highest = jnp.full((), min(0.7, 1 - 1 / math.log10(len(log_weights))), float)
    return Quality(log_weights.mean(), smooth(log_weights)[1], efficiency, highest)


def smooth(log_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log weights with a fitted tail, and the shape k-hat of that tail.

    The shape is 0 if the tail is flat, and infinite if the fit fails. No tail is then replaced.
    """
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
    """Returns the shape and scale of a generalised Pareto distribution, from ascending excesses.

    It is the estimate of Zhang and Stephens (2009), with a weak prior that draws the shape to 0.5.
    """
    count, size = len(x), 30 + math.isqrt(len(x))
    quartile = x[int(count / 4 + 0.5) - 1]
    thetas = 1 / x[-1] + (1 - jnp.sqrt(size / (jnp.arange(size) + 0.5))) / (3 * quartile)
    shapes = jnp.log1p(-thetas[:, None] * x).mean(1)
    theta = jax.nn.softmax(count * (jnp.log(-thetas / shapes) - shapes - 1)) @ thetas
    shape = jnp.log1p(-theta * x).mean()
    return (count * shape + 5) / (count + 10), -shape / theta
