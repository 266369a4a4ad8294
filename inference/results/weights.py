"""Importance weights, kept as logs that sum to one: updating, measuring and resampling them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

# `systematic` rounds each weight to a whole number of units, with this many in all. It is the
# largest power of two that int32 holds. With fewer, more small weights would round to nothing.
_UNITS = 2**30
# The bracket and the halvings of `temperature_step`. The step is near the smallest normal float32,
# and the halvings narrow the 83 units of its log to about float32's resolution.
_SMALLEST_STEP, _BISECTIONS = 1e-36, 28


def equal(count: int) -> jax.Array:
    """Returns the log weights of `count` particles that all weigh the same."""
    return jnp.full(count, -math.log(count), float)


def usable(log_likelihoods: jax.Array) -> jax.Array:
    """Returns the log likelihoods with -inf, and so no weight, for any NaN or infinity."""
    return jnp.where(jnp.isfinite(log_likelihoods), log_likelihoods, -jnp.inf)


def reweigh(log_weights: jax.Array, log_factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the weights times the factors, normalised, and the factors' weighted mean, in logs.

    If the log of that mean is -inf, the weights stay as they were.
    """
    # Taking the largest factor out first keeps the weights exact when all the factors are tiny.
    top = jnp.where(log_weights > -jnp.inf, log_factors, -jnp.inf).max()
    products = log_weights + (log_factors - top)
    total, is_dead = jax.nn.logsumexp(products), top == -jnp.inf
    return jnp.where(is_dead, log_weights, products - total), jnp.where(is_dead, top, top + total)


def bridge(before: jax.Array, after: jax.Array) -> jax.Array:
    """Returns the log of a factor's mean, from its logs at draws before and after it is applied.

    Each set of draws has to reach only halfway to the other (Meng and Wong 1996).
    """
    return jax.nn.logsumexp(before / 2) - jax.nn.logsumexp(-after / 2, where=after > -jnp.inf)


def effective_size(log_weights: jax.Array) -> jax.Array:
    weights = jnp.exp(log_weights - log_weights.max())
    return weights.sum() ** 2 / (weights**2).sum()


def systematic(uniform: Any, log_weights: jax.Array, count: int) -> jax.Array:
    """Returns the places of the particles at the quantiles (i + uniform) / count, in order.

    This is systematic resampling, in linear time.
    """
    # Sums of integers are exact, so rounding cannot choose a particle that has no weight.
    sums = jnp.cumsum(jnp.round(jax.nn.softmax(log_weights) * _UNITS).astype(jnp.int32))
    ends = jnp.ceil(sums / sums[-1] * count - uniform).astype(jnp.int32)
    ends = jnp.where(sums == sums[-1], count, ends)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"), dtype=jnp.int32)


def temperature_step(log_likelihoods: jax.Array, largest: jax.Array, wanted: Any) -> jax.Array:
    """Returns the power of the likelihoods, up to `largest`, that leaves an ESS of `wanted`."""
    centred = log_likelihoods - log_likelihoods.max()

    def halve(_: Any, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        is_safe = effective_size(jnp.exp(middle) * centred) >= wanted
        return jnp.where(is_safe, middle, ends[0]), jnp.where(is_safe, ends[1], middle)

    # A vague prior can need a first step of 1e-20, so it is the log that is bisected.
    ends = jnp.full_like(largest, math.log(_SMALLEST_STEP)), jnp.log(largest)
    low, _ = jax.lax.fori_loop(0, _BISECTIONS, halve, ends)
    return jnp.where(effective_size(largest * centred) >= wanted, largest, jnp.exp(low))
