"""What many chains learn together: one metric, and for some kernels one trajectory length.

Each chain first finds its own way, with its own scales. After that the chains' latest draws are a
better sample than any one chain's past.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probprim import Target

from ..kernels.kernel import Info, Point, Tuning, select
from ..runtime import driver
from ..sampling.chain import Chain
from . import metric, windows
from .windows import DualAveraging

# The metric is fitted to about this many draws. Its low-rank form costs their number cubed.
_DENSE_ROWS, _LOW_RANK_ROWS = 1024, 256
_FIRST_DURATION = 2.0
_EARLY_STEPS, _MAX_STEPS = 16, 1000
_LEARNING_RATE, _DECAY, _LARGEST_UPDATE = 0.025, 0.95, 0.35


class Pool(NamedTuple):
    metric: metric.Metric
    is_fitted: jax.Array
    # Adam's state for the log of the longest trajectory's duration.
    log_duration: jax.Array
    log_average: jax.Array
    mean_square: jax.Array
    num_updates: jax.Array


class Proposal(NamedTuple):
    position: jax.Array
    velocity: jax.Array  # Whitened.


class CrowdStep:
    """A transition whose step size and number of steps all chains share."""

    def propose(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning, num_steps: jax.Array
    ) -> tuple[Point, Info, Proposal]:
        raise NotImplementedError

    # What `propose` is replaced by until the chains share a metric, if anything.
    scout: Any = None

    def pooled_acceptance(self, info: Info) -> jax.Array:
        return info["acceptance_rate"].mean()

    def __call__(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        """For a chain on its own, which has no duration to go by."""
        key, length_key = jax.random.split(key)
        longest = jnp.minimum(tuning.max_steps, _EARLY_STEPS)
        num_steps = jax.random.randint(length_key, (), 1, longest + 1, jnp.int32)
        return self.propose(key, target, point, tuning, num_steps)[:2]


def begin(size: int) -> Pool:
    log_duration, zero = jnp.log(_FIRST_DURATION) + jnp.zeros(()), jnp.zeros(())
    first = metric.diagonal(jnp.ones(size))
    return Pool(first, jnp.array(False), log_duration, log_duration, zero, zero)


def tuning(pool: Pool | None, chain: Chain) -> Tuning:
    own = chain.warmup.tuning(chain.iteration)
    if pool is None:
        return own._replace(metric=metric.Unbranched(*own.metric))
    shared = pool.metric._replace(scales=own.metric.scales)
    return own._replace(metric=shared if driver.is_cpu() else metric.Unbranched(*shared))


def refit(chains: Chain) -> Chain:
    pool, tuners = chains.pool, jax.vmap(windows.refit)(chains.warmup)

    def pooled() -> tuple[Pool, Any]:
        count, size = chains.state.position.shape
        wanted = _DENSE_ROWS if size <= metric.DENSE_LIMIT else _LOW_RANK_ROWS
        depth = min(-(-wanted // count), tuners.memory - 1)
        latest = jax.vmap(lambda one: one.newest_first(depth), out_axes=2)(tuners)
        rows = latest.reshape(2, depth * count, size)[:, :wanted]
        num_rows = jnp.minimum(count * jnp.minimum(tuners.num_stored.min(), depth), wanted)
        typical = jnp.exp(jnp.log(chains.warmup.metric.scales).mean(0))
        fitted = metric.fit(rows, num_rows, pool.metric._replace(scales=typical))
        afresh = DualAveraging.around(tuners.step.log_average.mean())
        step = select(pool.is_fitted, tuners.step, afresh)
        scales = jnp.broadcast_to(fitted.scales, (count, size))
        shared = tuners._replace(metric=tuners.metric._replace(scales=scales), step=step)
        return pool._replace(metric=fitted, is_fitted=jnp.array(True)), shared

    is_late = (chains.warmup.next_fit > windows.early_length(chains.warmup.length)).all()
    pool, tuners = jax.lax.cond(is_late, pooled, lambda: (pool, tuners))
    return chains._replace(warmup=tuners, pool=pool)


def agree_on_step_size(chains: Chain) -> Chain:
    """If warm-up has just ended. Their mean is less noisy, and no chain then lags behind."""
    step, has_ended = chains.warmup.step, chains.iteration == chains.warmup.length
    step = step._replace(
        log_average=jnp.where(has_ended, step.log_average.mean(), step.log_average)
    )
    return chains._replace(warmup=chains.warmup._replace(step=step))


def choose_length(pool: Pool, chains: Chain, step_sizes: jax.Array) -> jax.Array:
    """The number of steps. Halton's sequence spreads it evenly, up to the longest."""
    iteration, length = chains.iteration.max(), chains.warmup.length.max()
    bits = jnp.arange(16)
    share = (((iteration + 1 >> bits) & 1) * 0.5 ** (bits + 1)).sum()
    duration = jnp.exp(jnp.where(iteration < length, pool.log_duration, pool.log_average))
    longest = jnp.where(pool.is_fitted, duration / step_sizes.max(), _EARLY_STEPS)
    return jnp.clip(jnp.ceil(share * longest), 1, _MAX_STEPS).astype(jnp.int32)


def learn_duration(
    pool: Pool, before: jax.Array, proposal: Proposal, acceptance: jax.Array, elapsed: jax.Array
) -> Pool:
    """Climbs the ChEES criterion: the squared change in squared distance from the centre."""
    weights = acceptance / (acceptance.sum() + 1e-20)
    after, velocity = jax.tree.map(lambda x: jnp.where(weights[:, None] > 0, x, 0), proposal)
    start, end = pool.metric.whiten(jnp.stack([before - before.mean(0), after - weights @ after]))
    slopes = elapsed * ((end**2).sum(1) - (start**2).sum(1)) * (end * velocity).sum(1)
    slope = jnp.nan_to_num(weights @ jnp.where(weights > 0, slopes, 0), posinf=0, neginf=0)
    count = pool.num_updates + 1
    mean_square = _DECAY * pool.mean_square + (1 - _DECAY) * slope**2
    update = _LEARNING_RATE * slope / (jnp.sqrt(mean_square / (1 - _DECAY**count)) + 1e-20)
    log_duration = pool.log_duration + jnp.clip(update, -_LARGEST_UPDATE, _LARGEST_UPDATE)
    log_average = pool.log_average + count**-0.75 * (log_duration - pool.log_average)
    return Pool(pool.metric, pool.is_fitted, log_duration, log_average, mean_square, count)
