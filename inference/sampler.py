"""`Sampler`: the compiled pieces of one run, and the loops that join them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim import ModelError, Target

from . import chain, driver, warmup
from .chain import Chain, Rows
from .kernel import Kernel
from .progress import Progress

# The host collects draws in blocks of at most this many rows, and this many numbers.
_BLOCK_ROWS = 1000
_BLOCK_ELEMENTS = 2**20
# Above this many latents, optimising the metric's fit saves more time than it takes.
_HOT_FIT_SIZE = 32
# The draws are gathered in NumPy, and then copied to JAX.
_COPIES = 2


class Plan(NamedTuple):
    """What a run keeps: `num_samples` draws, one in every `thin`, of the sites in `keep`."""

    kernel: Kernel
    num_chains: int
    num_samples: int
    thin: int
    keep: tuple[str, ...] | None


class Sampler:
    """Runs chains that look like `example`."""

    def __init__(self, plan: Plan, target: Target, example: Chain):
        self._plan, self._target, self._capacity = plan, target, plan.num_samples
        if driver.on_host():
            self._capacity = max(1, min(_BLOCK_ROWS, _BLOCK_ELEMENTS // target.size))
        # The slowest to compile comes first.
        static, examples = (self._capacity, plan.thin, plan.kernel), (target, example, np.int32(0))
        self._advance = driver.Prepared(chain.advance, static, examples, hot=True)
        is_hot = target.size > _HOT_FIT_SIZE
        self._refit = driver.Prepared(warmup.refit, (), (example.warmup,), hot=is_hot)
        self._batch = min(self._capacity, plan.num_samples)
        shape = (plan.num_chains, self._batch, target.size)
        positions = jax.ShapeDtypeStruct(shape, example.state.position.dtype)
        self._constrain = driver.Prepared(
            chain.constrain, (plan.keep,), (target, positions), hot=True
        )
        self._refuse_if_too_large()

    def _refuse_if_too_large(self) -> None:
        block = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self._constrain.types))
        stats = sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(self._advance.types[1].stats)
        )
        each_draw = block / self._batch + stats / self._capacity * self._plan.num_chains
        size, memory = each_draw * self._plan.num_samples, driver.memory_size()
        if _COPIES * size > memory:
            raise ModelError(
                f"the draws would take {size / 1e9:,.1f} GB, and twice that while they are "
                f"collected, but there are {memory / 1e9:,.1f} GB of memory.",
                None,
                "Ask for fewer draws with a larger thin=, or name the sites you need in keep=.",
            )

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

    def sample(self, chains: Chain, progress: bool | None) -> tuple[Chain, Any]:
        """Ends warm-up and draws. Returns the chains, and (samples, active, stats)."""
        if driver.on_host():
            return self._sample_in_blocks(chains, progress)
        chains, rows = driver.each(self._sample_at_once, chains)
        return chains, (*self._constrain(self._target, rows.positions).open(), rows.stats)

    def _sample_at_once(self, one: Chain) -> tuple[Chain, Rows]:
        length = self._plan.num_samples * self._plan.thin
        one, rows = self.run(one, jnp.maximum(one.iteration, one.warmup.length) + length)
        # No error can be raised from inside a trace, so a chain that never ran must look like one.
        return one, rows._replace(positions=jnp.where(one.is_started, rows.positions, jnp.nan))

    def _sample_in_blocks(self, chains: Chain, shown: bool | None) -> tuple[Chain, Any]:
        _, num_chains, num_samples, thin, _ = self._plan
        done = int(chains.iteration[0])
        first = max(done, int(chains.warmup.length[0]))
        samples = jax.tree.map(
            lambda x: _empty(num_chains, num_samples, x, 2), self._constrain.types
        )
        rows = self._advance.types[1]
        stats = jax.tree.map(lambda x: _empty(num_chains, num_samples, x, 1), rows.stats)
        positions = _empty(num_chains, self._batch, rows.positions, 1)
        with Progress(done, first + num_samples * thin, shown) as progress:
            for low in range(0, num_samples, self._batch):
                high = min(low + self._batch, num_samples)
                while done < first + high * thin:
                    stop = min(progress.next_stop, first + high * thin)
                    stop += (first - stop) % thin if stop > first else 0
                    chains, block = driver.each(
                        functools.partial(self.run, stop=np.int32(stop)), chains
                    )
                    begin, end = (max(at - first, 0) // thin for at in (done, stop))
                    _copy(block.stats, stats, begin, end)
                    _copy(block.positions, positions, begin - low, end - low)
                    done = stop
                    progress.report(done, "warm-up" if done < first else "sampling")
                _copy(self._constrain(self._target, positions), samples, low, high)
        return chains, (*samples.open(), stats)


def _empty(num_chains: int, length: int, like: Any, num_leading: int) -> np.ndarray:
    return np.zeros((num_chains, length, *like.shape[num_leading:]), like.dtype)


def _copy(source: Any, destination: Any, begin: int, end: int) -> None:
    for part, whole in zip(jax.tree.leaves(source), jax.tree.leaves(destination)):
        whole[:, begin:end] = np.asarray(part)[:, : end - begin]
