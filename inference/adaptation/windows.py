"""Warm-up, shared by all kernels: the step size by dual averaging, the metric at intervals.

The metric is fitted again whenever the run has grown by 60%, each time to the later part of
the draws so far. The last stretch tunes only the step size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..kernels.kernel import Tuning, put_row, select
from ..runtime import noise
from . import metric

# How many draws a chain remembers, alone and in a crowd. Both are powers of two.
_MEMORY, _MEMORY_IN_CROWD = 256, 32
_SHORTEST_WINDOW = 5
_EARLY_MAX_STEPS = 31
_NEVER = 2**31 - 1


def early_length(length: Any) -> Any:
    """For this many iterations a chain is finding its way, and takes short trajectories."""
    return length >> 2


class DualAveraging(NamedTuple):
    """Nesterov's scheme, with the constants of Hoffman and Gelman (2014)."""

    centre: jax.Array
    error: jax.Array
    num_updates: jax.Array
    log_step: jax.Array
    log_average: jax.Array
    num_averaged: jax.Array

    @staticmethod
    def around(log_step: jax.Array) -> "DualAveraging":
        zero = jnp.zeros(())
        return DualAveraging(log_step, zero, zero, log_step, log_step, zero)

    def update(self, shortfall: jax.Array) -> "DualAveraging":
        count, num_averaged = self.num_updates + 1, self.num_averaged + 1
        error = self.error + (shortfall - self.error) / (count + 10)
        log_step = jnp.clip(self.centre - error * jnp.sqrt(count) / 0.05, -60.0, 5.0)
        log_average = self.log_average + num_averaged**-0.75 * (log_step - self.log_average)
        return DualAveraging(self.centre, error, count, log_step, log_average, num_averaged)


class Warmup(NamedTuple):
    length: jax.Array
    next_fit: jax.Array
    metric: metric.Metric
    step: DualAveraging
    # The latest distinct draws and their gradients, in a ring, and how many there have been.
    draws: jax.Array
    gradients: jax.Array
    num_stored: jax.Array

    @property
    def memory(self) -> int:
        return self.draws.shape[-2]

    def newest_first(self, count: int) -> jax.Array:
        """The latest draws and their gradients, stacked."""
        places = (self.num_stored - 1 - jnp.arange(count)) & (self.memory - 1)
        return jnp.stack([self.draws, self.gradients]).take(places, axis=1, mode="clip")

    def tuning(self, iteration: jax.Array) -> Tuning:
        log_step = jnp.where(iteration < self.length, self.step.log_step, self.step.log_average)
        max_steps = jnp.where(iteration < early_length(self.length), _EARLY_MAX_STEPS, _NEVER)
        return Tuning(jnp.exp(log_step), self.metric, max_steps.astype(jnp.int32))


def begin(
    length: jax.Array, x: jax.Array, gradient: jax.Array, adapts_step: bool, in_crowd: bool = False
) -> Warmup:
    # Steep directions start with short steps. Flat ones start at 1, and grow as they are explored.
    steepness = jnp.where(jnp.isfinite(gradient) & (length > 0), jnp.abs(gradient), 1.0)
    first = metric.diagonal(jax.lax.rsqrt(jnp.maximum(steepness, 1.0)))
    ring = jnp.zeros((_MEMORY_IN_CROWD if in_crowd else _MEMORY, x.size))
    return Warmup(
        length=length,
        next_fit=_fit_after(jnp.zeros_like(length), length),
        metric=metric.Metric(first.scales, first.rank) if in_crowd else first,
        step=DualAveraging.around(
            jnp.log(0.5 * x.size**-0.25 if adapts_step else 1.0) + jnp.zeros(())
        ),
        draws=ring.at[0].set(x),
        gradients=ring.at[0].set(gradient),
        num_stored=jnp.ones((), jnp.int32),
    )


def observe(
    warmup: Warmup,
    iteration: jax.Array,
    x: jax.Array,
    gradient: jax.Array,
    shortfall: Any,
    has_moved: jax.Array,
) -> Warmup:
    """Takes in one transition. `shortfall` is the wanted acceptance rate less the one seen."""
    is_warming = iteration < warmup.length
    if shortfall is not None:
        warmup = warmup._replace(
            step=select(is_warming, warmup.step.update(shortfall), warmup.step)
        )
    # Writing always, to the one slot that no fit reads, spares a branch in the inner loop.
    slot = warmup.num_stored & (warmup.memory - 1)
    return warmup._replace(
        draws=put_row(warmup.draws, slot, x),
        gradients=put_row(warmup.gradients, slot, gradient),
        num_stored=warmup.num_stored + (is_warming & has_moved),
    )


def refit(warmup: Warmup) -> Warmup:
    """Fits the metric. It is due when the number of iterations reaches `next_fit`."""
    next_fit = _fit_after(warmup.next_fit, warmup.length)
    is_early = warmup.next_fit <= early_length(warmup.length)
    share = jnp.where(is_early, 1 / 3, jnp.where(next_fit == _NEVER, 2 / 3, 1 / 2))
    shortest = jnp.minimum(warmup.num_stored, _SHORTEST_WINDOW)
    count = jnp.clip((share * warmup.num_stored).astype(jnp.int32), shortest, warmup.memory - 1)
    next_fit, count = noise.once((next_fit, count))
    rows = warmup.newest_first(warmup.memory)
    step = after_fit(warmup, warmup.step)
    return warmup._replace(
        next_fit=next_fit, metric=metric.fit(rows, count, warmup.metric), step=step
    )


def after_fit(warmup: Warmup, step: DualAveraging) -> DualAveraging:
    """Early fits change the metric so much that what was learnt about the step size is void."""
    return select(
        warmup.next_fit <= early_length(warmup.length),
        DualAveraging.around(step.log_average),
        step._replace(num_averaged=jnp.minimum(step.num_averaged, 10.0)),
    )


def _fit_after(iteration: jax.Array, length: jax.Array) -> jax.Array:
    div = jax.lax.div
    last = length - jnp.maximum(div(length, jnp.int32(6)), 10)
    following = iteration + jnp.maximum(div(3 * iteration, jnp.int32(5)), _SHORTEST_WINDOW)
    following = jnp.where(4 * following > 3 * last, last, following)
    return jnp.where(iteration < last, following, _NEVER).astype(jnp.int32)
