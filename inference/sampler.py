"""`Sampler`: the compiled pieces of one run, and the loops that join them."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import ModelError, Target

from . import chain, driver, together
from .chain import Chain, Rows
from .plan import Plan
from .progress import Progress

# The host collects draws in blocks of at most this many rows, and about this many numbers.
_BLOCK_ROWS = 1000
_BLOCK_ELEMENTS_APART, _BLOCK_ELEMENTS_TOGETHER = 2**20, 2**24
# Above this many numbers in a block, optimising their constraint saves more time than it takes.
_HOT_BLOCK = 2**17


def precomputed(plan: Plan, target: Target) -> tuple[Target, Callable[[], Target]]:
    """The types of the target with the work on its data done, and a function that waits for it."""
    # Factoring would bring all the rows to one device.
    static = (plan.sufficient_statistics and not plan.has_sharded_data,)
    if plan.together or not driver.on_host():
        ready = driver.spread(_precompute, static, plan.mesh, gather=False)(target)
        return ready, lambda: ready
    program = driver.Prepared(_precompute, static, (target,))
    return program.types, functools.cache(lambda: program(target))


def _precompute(sufficient_statistics: bool, target: Target) -> Target:
    return target.precompute(sufficient_statistics=sufficient_statistics)


class Sampler:
    """Runs stacked chains that look like `example`, but for their number."""

    def __init__(self, plan: Plan, like: Target, target: Callable[[], Target], example: Chain):
        self._plan, self._target, self._capacity = plan, target, plan.num_samples
        self._rate: float | None = None
        if driver.on_host():
            shared = _BLOCK_ELEMENTS_TOGETHER if plan.together else _BLOCK_ELEMENTS_APART
            self._capacity = max(1, min(_BLOCK_ROWS, shared // (plan.num_chains * like.size)))
        self._batch = min(self._capacity, plan.num_samples)
        shape = (plan.num_chains, self._batch, like.size)
        positions = jax.ShapeDtypeStruct(shape, example.state.position.dtype)
        static = (plan.keep, plan.together)
        self._constrain: Callable
        if plan.together:
            looping: tuple = (plan._replace(num_samples=0, keep=None), self._capacity)
            self._run_together = driver.spread(together.run, looping, plan.mesh)
            mesh = plan.mesh if plan.has_sharded_data else None
            self._constrain = driver.spread(chain.constrain, static, mesh)
            self._kept = jax.eval_shape(self._constrain, like, positions)
        else:
            # The slowest to compile comes first.
            looping = (self._capacity, plan.thin, plan.kernel)
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), example)
            examples = (like, one, np.int32(0))
            self._advance = driver.Prepared(chain.advance, looping, examples, hot=True)
            is_hot = math.prod(shape) > _HOT_BLOCK
            self._constrain = driver.Prepared(
                chain.constrain, static, (like, positions), hot=is_hot
            )
            self._kept = self._constrain.types
        self._refuse_if_too_large()

    def _refuse_if_too_large(self) -> None:
        block = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._kept))
        size, memory = block / self._batch * self._plan.num_samples, driver.memory_size()
        if size > 0.8 * memory:
            raise ModelError(
                f"the draws would take {size / 1e9:,.1f} GB, "
                f"but there are {memory / 1e9:,.1f} GB of memory.",
                None,
                "Ask for fewer draws with a larger thin=, or name the sites you need in keep=.",
            )

    def run(self, chains: Chain, stop: Any) -> tuple[Chain, Rows]:
        """Up to iteration `stop`. The draws on the way must fit in one block."""
        target, start = self._target(), time.perf_counter()
        if self._plan.together:
            found = self._run_together(target, chains, stop)
            found = driver.to_host(found) if driver.on_host() else found
        else:
            found = driver.each(lambda one: self._advance(target, one, stop), chains)
        if driver.on_host():
            self._rate = (stop - chains.iteration.min()) / (time.perf_counter() - start)
        return found

    def sample(self, chains: Chain, progress: bool | None) -> tuple[Chain, Any]:
        """Ends warm-up and draws. Returns the chains, and (samples, active, stats)."""
        if driver.on_host():
            return self._sample_in_blocks(chains, progress)
        first = jnp.maximum(chains.iteration, chains.warmup.length).max()
        chains, rows = self.run(chains, first + self._plan.num_samples * self._plan.thin)
        # No error can be raised from inside a trace, so a chain that never ran must look like one.
        positions = jnp.where(chains.is_started[:, None, None], rows.positions, jnp.nan)
        return chains, (*self._constrain(self._target(), positions).open(), rows.stats)

    def _sample_in_blocks(self, chains: Chain, shown: bool | None) -> tuple[Chain, Any]:
        num_samples, thin = self._plan.num_samples, self._plan.thin
        done = int(chains.iteration[0])
        first = max(done, int(chains.warmup.length[0]))
        samples = stats = positions = None
        with Progress(done, first + num_samples * thin, shown, self._rate) as progress:
            for low in range(0, num_samples, self._batch):
                high = min(low + self._batch, num_samples)
                while done < first + high * thin:
                    stop = min(progress.next_stop, first + high * thin)
                    stop += (first - stop) % thin if stop > first else 0
                    chains, block = self.run(chains, np.int32(stop))
                    begin, end = (max(at - first, 0) // thin for at in (done, stop))
                    stats = _copy(block.stats, stats, num_samples, begin, end)
                    positions = _copy(
                        block.positions, positions, self._batch, begin - low, end - low
                    )
                    done = stop
                    progress.report(done, "warm-up" if done < first else "sampling")
                values = driver.to_host(self._constrain(self._target(), positions)).open()
                samples = _copy(values, samples, num_samples, low, high)
        return chains, (*samples, stats)  # type: ignore[misc]


def _copy(source: Any, destination: Any, length: int, begin: int, end: int) -> Any:
    """Puts the first draws of `source` from `begin` to `end`. None is a new destination."""
    if destination is None:
        destination = jax.tree.map(
            lambda x: driver.zeros((len(x), length, *x.shape[2:]), x.dtype), source
        )
    for part, whole in zip(jax.tree.leaves(source), jax.tree.leaves(destination)):
        whole[:, begin:end] = part[:, : end - begin]
    return destination
