"""Runs chains from the host in short stretches, so that there is always a result to hand over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..results.posterior import Posterior
from ..runtime import driver
from ..runtime.checkpoints import Checkpoints
from ..runtime.progress import Progress
from .chain import Chain
from .plan import Plan
from .sampler import Sampler

_SECONDS_BETWEEN_LOOKS = 0.25


class Reached(NamedTuple):
    """The end of a stretch. It is replaced whole, so an interrupt cannot leave it half true."""

    chains: Chain
    num_draws: int
    scouting_round: Any = None


class Collector:
    """`describe(reached, (samples, active, stats))` makes the `Posterior` of the run so far."""

    def __init__(
        self,
        plan: Plan,
        sampler: Sampler,
        progress: Progress,
        checkpoints: Checkpoints,
        describe: Callable[[Reached, tuple], Posterior],
    ):
        self._plan, self._sampler, self._describe = plan, sampler, describe
        self._progress, self._checkpoints = progress, checkpoints
        self.reached: Reached | None = None
        self._stats: Any = None
        # Positions wait in one block, until it is full or they are asked for.
        self._positions: Any = None
        self._values: Any = None
        self._num_constrained = 0

    def scout(self, chains: Chain, last: Any, number: Any) -> Chain:
        """Runs round `number` of scouting, up to iteration `last`."""
        done = int(chains.iteration[chains.is_started].min(initial=last))
        self._progress.report(done, "scouting")
        while done < last:
            stop = min(self._next_stop(done), int(last))
            chains, _ = self._run(chains, done, stop)
            self._arrive(Reached(chains, 0, number), done, stop, "scouting")
            done = stop
        return chains

    def sample(self, chains: Chain) -> None:
        """Ends warm-up, and draws."""
        num_samples, thin, batch = self._plan.num_samples, self._plan.thin, self._sampler.batch
        done, num_diverged = int(chains.iteration[0]), 0
        first = max(done, int(chains.warmup.length[0]))
        for low in range(0, num_samples, batch):
            last = first + min(low + batch, num_samples) * thin
            while done < last:
                stop = min(self._next_stop(done), last)
                stop += (first - stop) % thin if stop > first else 0
                chains, block = self._run(chains, done, stop)
                begin, end = (max(at - first, 0) // thin for at in (done, stop))
                _copy(block.stats, self._stats, begin, end)
                if self._positions is None:
                    self._positions = self._room_for(block.positions, batch)
                _copy(block.positions, self._positions, begin - low, end - low)
                if "diverging" in block.stats:
                    num_diverged += int(block.stats["diverging"][:, : end - begin].sum())
                phase = f"sampling, {num_diverged} diverged" if end else "warm-up"
                self._arrive(Reached(chains, end), done, stop, phase)
                done = stop
            self._constrain((last - first) // thin)

    def result(self) -> Posterior:
        """The run up to its last whole stretch."""
        assert self.reached is not None
        count = self.reached.num_draws
        self._constrain(count)
        values = self._values or self._room_for(self._sampler.kept, 0).open()
        draws = (*values, self._stats)
        if count < self._plan.num_samples:
            draws = jax.tree.map(lambda x: x[:, :count], draws)
        return self._describe(self.reached, draws)

    def _next_stop(self, done: int) -> int:
        return min(max(self._progress.next_stop, done + 1), self._checkpoints.next_stop(done))

    def _run(self, chains: Chain, done: int, stop: int) -> Any:
        while not self._sampler.is_compiled_within(_SECONDS_BETWEEN_LOOKS):
            self._progress.report(done, "compiling")
        chains, block = self._sampler.run(chains, np.int32(stop))
        if self._stats is None:
            self._stats = self._room_for(block.stats, self._plan.num_samples)
        return chains, block

    def _arrive(self, reached: Reached, start: int, stop: int, phase: str) -> None:
        self.reached = reached
        self._progress.report(stop, phase)
        if self._checkpoints.is_due(start, stop):
            self._checkpoints.write(self.result())

    def _constrain(self, count: int) -> None:
        if count > self._num_constrained:
            found = self._sampler.constrain(self._positions)
            if self._values is None:
                self._values = self._room_for(found, self._plan.num_samples)
            _copy(found, self._values, count - 1 - (count - 1) % self._sampler.batch, count)
            self._num_constrained = count

    def _room_for(self, like: Any, length: int) -> Any:
        shape = (self._plan.num_chains, length)
        return jax.tree.map(lambda x: driver.zeros(shape + x.shape[2:], x.dtype), like)


def _copy(source: Any, destination: Any, begin: int, end: int) -> None:
    """Puts the first draws of `source` from `begin` to `end`."""
    for part, whole in zip(jax.tree.leaves(source), jax.tree.leaves(destination)):
        whole[:, begin:end] = part[:, : end - begin]
