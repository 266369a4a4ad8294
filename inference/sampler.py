"""`Sampler`: the compiled pieces of one run, and the loops that join them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target

from . import chain, driver, warmup
from .chain import Chain, Rows
from .kernel import Kernel
from .progress import Progress

# The host collects draws in blocks of at most this many rows, and this many numbers.
_BLOCK_ROWS = 1000
_BLOCK_ELEMENTS = 2**20
# Above this many latents, optimising the metric's fit saves more time than it takes.
_HOT_FIT_SIZE = 32


class Sampler:
    """Runs chains that look like `example`, and keeps `shape`, (chains, draws), of their draws."""

    def __init__(self, kernel: Kernel, target: Target, example: Chain, shape: tuple[int, int]):
        self._target, self._num_samples = target, shape[1]
        self._capacity = self._num_samples
        if driver.on_host():
            self._capacity = max(1, min(_BLOCK_ROWS, _BLOCK_ELEMENTS // target.size))
        # The slowest to compile comes first.
        static, examples = (self._capacity, kernel), (target, example, np.int32(0))
        self._advance = driver.Prepared(chain.advance, static, examples, hot=True)
        is_hot = target.size > _HOT_FIT_SIZE
        self._refit = driver.Prepared(warmup.refit, (), (example.warmup,), hot=is_hot)
        positions = jax.ShapeDtypeStruct((*shape, target.size), example.state.position.dtype)
        self._constrain = driver.Prepared(chain.constrain, (), (target, positions), hot=True)

    def run(self, one: Chain, stop: Any) -> tuple[Chain, Rows]:
        """One chain, up to iteration `stop`. The draws on the way must fit in one block."""

        def is_short(state: tuple[Chain, Rows]) -> Any:
            return driver.read(state[0].is_started) & (driver.read(state[0].iteration) < stop)

        def to_next_fit(state: tuple[Chain, Rows]) -> tuple[Chain, Rows]:
            one, rows = self._advance(self._target, state[0], stop)
            is_due = driver.read(one.iteration) == driver.read(one.warmup.next_fit)
            fitted = driver.either(is_due, lambda: self._refit(one.warmup), lambda: one.warmup)
            return one._replace(warmup=fitted), rows

        return driver.repeat_while(is_short, to_next_fit, (one, self._advance.zeros()[1]))

    def sample(self, chains: Chain, progress: bool | None) -> tuple[Chain, dict, dict, dict]:
        """Ends warm-up and draws. Returns the chains, the samples, `active` and the statistics."""
        if driver.on_host():
            chains, rows = self._sample_in_blocks(chains, progress)
        else:
            chains, rows = driver.each(self._sample_at_once, chains)
        return chains, *self._constrain(self._target, rows.positions), rows.stats

    def _sample_at_once(self, one: Chain) -> tuple[Chain, Rows]:
        one, rows = self.run(one, jnp.maximum(one.iteration, one.warmup.length) + self._num_samples)
        # No error can be raised from inside a trace, so a chain that never ran must look like one.
        return one, rows._replace(positions=jnp.where(one.is_started, rows.positions, jnp.nan))

    def _sample_in_blocks(self, chains: Chain, shown: bool | None) -> tuple[Chain, Rows]:
        done = int(chains.iteration[0])
        first = max(done, int(chains.warmup.length[0]))
        shape = (len(chains.iteration), self._num_samples)
        rows = jax.tree.map(
            lambda x: np.empty(shape + x.shape[1:], x.dtype), self._advance.types[1]
        )
        with Progress(done, first + self._num_samples, shown) as progress:
            while done < first + self._num_samples:
                stop = min(progress.next_stop, max(done, first) + self._capacity)
                chains, block = driver.each(lambda one, s=stop: self.run(one, np.int32(s)), chains)
                begin, end = max(done - first, 0), max(stop - first, 0)
                for whole, part in zip(jax.tree.leaves(rows), jax.tree.leaves(block)):
                    whole[:, begin:end] = part[:, : end - begin]
                done = stop
                progress.report(done, "warm-up" if done < first else "sampling")
        return chains, rows
