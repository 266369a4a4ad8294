"""Stochastic gradient descent that knows when to slow down, and when to stop.

It runs in blocks. While the parameters are travelling, a block's gradients point one way, and
their sum outgrows their noise. Once it does not, the rate falls. After a few such falls the last
block's average is the answer. No test involves the loss, whose level is arbitrary.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..kernels.kernel import select
from ..runtime import driver, noise
from ..runtime.progress import Progress

MOST_STEPS = 20_000
REMEDY = "Give it more steps with num_steps=, or another optimizer=, and look at Fit.losses."
_NUM_LEVELS, _FALL = 3, 1 / 3
# Over a block, the mean of (summed gradient)² / (summed squares) is 1 for pure noise.
_MOST_DRIFT = 1.5
_MOST_SKIPPED = 0.1
# An interrupt can wait for a block as quick as this, which spares it the cost of a thread.
_QUICK_SECONDS = 0.1

# From the parameters and a seed to an estimate of the loss.
Loss = Callable[[Any, jax.Array], jax.Array]


class Schedule(NamedTuple):
    """With `num_steps`, all are taken. Without an `optimizer`, it is Adam at `learning_rate`."""

    optimizer: Any
    learning_rate: float
    largest_norm: float
    num_steps: int | None
    block: int

    @property
    def limit(self) -> int:
        return self.num_steps or MOST_STEPS

    def transformation(self) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        rate: Any = self.learning_rate
        if self.num_steps:
            rate = optax.cosine_decay_schedule(rate, self.num_steps, alpha=0.01)
        # A short memory of squares lets it forget the huge gradients of a bad start.
        return optax.chain(optax.clip_by_global_norm(self.largest_norm), optax.adam(rate, b2=0.99))


class Descent(NamedTuple):
    params: Any
    average: Any  # Over the last block.
    memory: Any
    losses: jax.Array
    num_steps: jax.Array
    level: jax.Array
    is_settled: jax.Array


def begin(schedule: Schedule, params: Any) -> Descent:
    params = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), params)
    memory, losses = (
        schedule.transformation().init(params),
        jnp.full(schedule.limit, jnp.nan, float),
    )
    return Descent(params, params, memory, losses, jnp.int32(0), jnp.int32(0), jnp.array(False))


def run_block(schedule: Schedule, loss: Loss, seed: jax.Array, descent: Descent) -> Descent:
    transformation = schedule.transformation()
    slowing = 1.0 if schedule.num_steps else _FALL**descent.level
    # The first block takes the remainder, so that the last is whole.
    count = (schedule.limit - descent.num_steps - 1) % schedule.block + 1

    def step(number: jax.Array, carry: Any) -> Any:
        params, memory, losses, totals, num_skipped = carry
        value, gradient = jax.value_and_grad(loss)(params, noise.nth(noise.derive(seed, 1), number))
        is_finite = jnp.isfinite(value) & jnp.isfinite(optax.tree.norm(gradient))
        updates, new_memory = transformation.update(gradient, memory, params)
        new = optax.apply_updates(params, optax.tree.scale(slowing, updates))
        params, memory = select(is_finite, (new, new_memory), (params, memory))
        gradient = jax.tree.map(lambda x: jnp.where(is_finite, x, 0), gradient)
        terms = (
            optax.tree.sub(params, descent.params),
            gradient,
            jax.tree.map(jnp.square, gradient),
        )
        totals = optax.tree.add(totals, terms)
        return params, memory, losses.at[number].set(value), totals, num_skipped + ~is_finite

    zeros = optax.tree.zeros_like(descent.params)
    start = (descent.params, descent.memory, descent.losses, (zeros,) * 3, 0)
    end = descent.num_steps + count
    params, memory, losses, totals, num_skipped = lax.fori_loop(descent.num_steps, end, step, start)
    average = jax.tree.map(
        lambda x, moved: x + moved / count.astype(x.dtype), descent.params, totals[0]
    )
    is_settled = _has_no_drift(*totals[1:]) & (num_skipped <= _MOST_SKIPPED * count)
    return Descent(params, average, memory, losses, end, descent.level + is_settled, is_settled)


def _has_no_drift(sums: Any, squares: Any) -> jax.Array:
    sums, squares = (
        jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(x))]) for x in (sums, squares)
    )
    drift = jnp.where(squares > 0, sums**2 / squares, 0)
    count = jnp.maximum((squares > 0).sum(), 1)
    is_small = drift.sum() / count < _MOST_DRIFT + 4 / jnp.sqrt(count)
    return is_small & (drift.max() < 2 * jnp.log(count) + 9)


class Descended(NamedTuple):
    params: Any
    losses: jax.Array
    converged: jax.Array
    num_steps: jax.Array
    was_interrupted: bool


def descend(
    schedule: Schedule, one_block: Callable[[Descent], Descent], start: Descent, shown: bool | None
) -> Descended:
    """After an interrupt it gives the last whole block's result, if there is one."""

    def goes_on(descent: Descent) -> Any:
        is_unfinished = bool(schedule.num_steps) | (driver.read(descent.level) < _NUM_LEVELS)
        return is_unfinished & (driver.read(descent.num_steps) < schedule.limit)

    def losses_of(descent: Descent) -> Any:
        return np.asarray(descent.losses)[: int(descent.num_steps)]

    end, was_interrupted = start, False
    if not driver.on_host():
        end = lax.while_loop(goes_on, one_block, start)
        losses = end.losses
    else:
        try:
            with Progress(0, schedule.limit, shown, None) as progress:
                is_quick = False
                while goes_on(end):
                    began = time.perf_counter()
                    end = one_block(end) if is_quick else driver.interruptibly(one_block, end)
                    losses = losses_of(end)
                    is_quick = time.perf_counter() - began < _QUICK_SECONDS
                    progress.report(len(losses), f"ELBO {-losses[-schedule.block :].mean():.2f}")
        except KeyboardInterrupt:
            if end is start:
                raise
            losses, was_interrupted = losses_of(end), True
    is_done = (
        driver.read(end.is_settled) if schedule.num_steps else driver.read(end.level) >= _NUM_LEVELS
    )
    return Descended(end.average, losses, is_done, driver.read(end.num_steps), was_interrupted)
