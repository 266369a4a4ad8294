"""`Sampler`: the compiled pieces of one run."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.errors import usage_error

from ..runtime import driver
from ..runtime.bundle import Bundle, bundle
from . import chain, vectorized
from .chain import Chain, Rows
from .plan import Plan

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
    program = driver.Prepared(_precompute_the_new, static, (target,))
    given = jax.device_put(jax.tree.leaves(target))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given]
    return _filled(program.types, types), functools.cache(lambda: _filled(program(target), given))


def _precompute(sufficient_statistics: bool, target: Target) -> Target:
    return target.precompute(sufficient_statistics=sufficient_statistics)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Given:
    """Stands for a leaf of a program's argument, which the program would copy to return it."""

    place: int


def _precompute_the_new(sufficient_statistics: bool, target: Target) -> Target:
    given = {id(x): _Given(place) for place, x in enumerate(jax.tree.leaves(target))}
    return jax.tree.map(lambda x: given.get(id(x), x), _precompute(sufficient_statistics, target))


def _filled(target: Target, given: list) -> Target:
    def is_given(x: Any) -> bool:
        return isinstance(x, _Given)

    return jax.tree.map(lambda x: given[x.place] if is_given(x) else x, target, is_leaf=is_given)


def _advance(*args: Any) -> tuple[Bundle, Rows, tuple]:
    """`chain.advance`, with what is small in a bundle. The rest is not worth a copy."""
    moved, rows = chain.advance(*args)
    tuner: Any = moved.warmup
    small = moved._replace(warmup=tuner._replace(metric=None, draws=None, gradients=None))
    return bundle(small), rows, (tuner.metric, tuner.draws, tuner.gradients)


class Sampler:
    """Runs stacked chains that look like `example`, but for their number."""

    def __init__(self, plan: Plan, like: Target, target: Callable[[], Target], example: Chain):
        self._plan, self._target, self._capacity = plan, target, plan.num_samples
        self._notes: dict[str, Any] = {}
        if driver.on_host():
            shared = _BLOCK_ELEMENTS_TOGETHER if plan.together else _BLOCK_ELEMENTS_APART
            self._capacity = max(1, min(_BLOCK_ROWS, shared // (plan.num_chains * like.size)))
        self.batch = min(self._capacity, plan.num_samples)
        shape = (plan.num_chains, self.batch, like.size)
        positions = jax.ShapeDtypeStruct(shape, example.state.position.dtype)
        static = (plan.keep, plan.together)
        self._constrain: Callable
        if plan.together:
            looping: tuple = (plan._replace(num_samples=0, keep=None), self._capacity)
            self._run_together = driver.spread(vectorized.run, looping, plan.mesh)
            mesh = plan.mesh if plan.has_sharded_data else None
            self._constrain = driver.spread(chain.constrain, static, mesh)
            self.kept = jax.eval_shape(self._constrain, like, positions)
        else:
            # The slowest to compile comes first.
            looping = (self._capacity, plan.thin, plan.kernel)
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), example)
            examples = (like, one, np.int32(0))
            self._advance = driver.Prepared(_advance, looping, examples, hot=True)
            self._notes = self._advance.notes
            is_hot = math.prod(shape) > _HOT_BLOCK
            self._constrain = driver.Prepared(
                chain.constrain, static, (like, positions), hot=is_hot
            )
            self.kept = self._constrain.types
        self._refuse_if_too_large()

    def _refuse_if_too_large(self) -> None:
        block = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.kept))
        size, memory = block / self.batch * self._plan.num_samples, driver.memory_size()
        if size > 0.8 * memory:
            raise usage_error(
                f"the draws would take {size / 1e9:,.1f} GB, "
                f"but there are {memory / 1e9:,.1f} GB of memory.",
                "Ask for fewer draws with a larger thin=, or name the sites you need in keep=.",
            )

    @property
    def rate(self) -> float | None:
        """Iterations a second, when this program last ran. A warm run need not feel its way."""
        return self._notes.get("rate")

    def is_compiled_within(self, seconds: float) -> bool:
        return self._plan.together or self._advance.is_compiled_within(seconds)

    def run(self, chains: Chain, stop: Any) -> tuple[Chain, Rows]:
        """Up to iteration `stop`. The draws on the way must fit in one block."""
        target, start = self._target(), time.perf_counter()
        if self._plan.together:
            found = self._run_together(target, chains, stop)
            found = driver.to_host(jax.block_until_ready(found)) if driver.on_host() else found
        else:
            found = self._run_apart(target, chains, stop)
        if driver.on_host():
            self._notes["rate"] = (stop - chains.iteration.min()) / (time.perf_counter() - start)
        return found

    def _run_apart(self, target: Target, chains: Chain, stop: Any) -> tuple[Chain, Rows]:
        # After warm-up its memory changes no more, and can be far larger than a block of draws.
        is_tuned = driver.on_host() and np.all(chains.iteration >= chains.warmup.length)
        has_no_draws = driver.on_host() and np.all(stop <= chains.warmup.length)

        def advance(one: Chain) -> tuple:
            small, rows, memory = self._advance(target, one, stop)
            if has_no_draws:
                rows = jax.tree.map(lambda x: np.empty((0, *x.shape[1:]), x.dtype), rows)
            return small, rows, () if is_tuned else memory

        small, rows, memory = driver.each(advance, chains)
        moved, learnt = small.open(), dict(zip(("metric", "draws", "gradients"), memory))
        tuner = chains.warmup if is_tuned else moved.warmup._replace(**learnt)
        return moved._replace(warmup=tuner), rows._replace(stats=rows.stats.open())

    def constrain(self, positions: Any) -> tuple[dict, dict]:
        """The samples at one block of positions, and whether they are active."""
        found = self._constrain(self._target(), positions)
        return (driver.to_host(found) if driver.on_host() else found).open()

    def sample(self, chains: Chain) -> tuple[Chain, tuple]:
        """Inside a trace: ends warm-up and draws. Returns the chains, and (samples, active, stats).

        On the host, a `Collector` does this a stretch at a time.
        """
        first = jnp.maximum(chains.iteration, chains.warmup.length).max()
        chains, rows = self.run(chains, first + self._plan.num_samples * self._plan.thin)
        # No error can be raised from inside a trace, so a chain that never ran must look like one.
        positions = jnp.where(chains.is_started[:, None, None], rows.positions, jnp.nan)
        return chains, (*self.constrain(positions), rows.stats)
