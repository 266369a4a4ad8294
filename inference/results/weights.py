"""Importance weights, kept as logs that sum to one: updating, measuring and resampling them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

_UNITS = 2**30
_SMALLEST_STEP, _BISECTIONS = 1e-36, 28


def equal(count: int) -> jax.Array:
    return jnp.full(count, -math.log(count), float)


def usable(log_likelihoods: jax.Array) -> jax.Array:
    """A particle whose likelihood is NaN or infinite gets no weight."""
    return jnp.where(jnp.isfinite(log_likelihoods), log_likelihoods, -jnp.inf)


def reweigh(log_weights: jax.Array, log_factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new weights, and the log of the factors' weighted mean. If that is -inf, none change."""
    # Taking the largest factor out first keeps the weights exact when all the factors are tiny.
    top = jnp.where(log_weights > -jnp.inf, log_factors, -jnp.inf).max()
    products = log_weights + (log_factors - top)
    total, is_dead = jax.nn.logsumexp(products), top == -jnp.inf
    return jnp.where(is_dead, log_weights, products - total), jnp.where(is_dead, top, top + total)


def bridge(before: jax.Array, after: jax.Array) -> jax.Array:
    """The log of a factor's mean, from its logs at draws before and after it weights them.

    Each set of draws has to reach only halfway to the other (Meng and Wong 1996).
    """
    return jax.nn.logsumexp(before / 2) - jax.nn.logsumexp(-after / 2, where=after > -jnp.inf)


def effective_size(log_weights: jax.Array) -> jax.Array:
    weights = jnp.exp(log_weights - log_weights.max())
    return weights.sum() ** 2 / (weights**2).sum()


def systematic(uniform: Any, log_weights: jax.Array, count: int) -> jax.Array:
    """The particles at the quantiles (i + uniform) / count, in order. It takes linear time."""
    # Sums of integers are exact, so rounding cannot choose a particle that has no weight.
    sums = jnp.cumsum(jnp.round(jax.nn.softmax(log_weights) * _UNITS).astype(jnp.int32))
    ends = jnp.ceil(sums / sums[-1] * count - uniform).astype(jnp.int32)
    ends = jnp.where(sums == sums[-1], count, ends)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)


def temperature_step(log_likelihoods: jax.Array, largest: jax.Array, wanted: Any) -> jax.Array:
    """The power of the likelihoods, up to `largest`, whose effective sample size is `wanted`."""
    centred = log_likelihoods - log_likelihoods.max()

    def halve(_: Any, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        is_safe = effective_size(jnp.exp(middle) * centred) >= wanted
        return jnp.where(is_safe, middle, ends[0]), jnp.where(is_safe, ends[1], middle)

    # A vague prior can need a first step of 1e-20, so it is the log that is bisected.
    ends = jnp.full_like(largest, math.log(_SMALLEST_STEP)), jnp.log(largest)
    low, _ = jax.lax.fori_loop(0, _BISECTIONS, halve, ends)
    return jnp.where(effective_size(largest * centred) >= wanted, largest, jnp.exp(low))
