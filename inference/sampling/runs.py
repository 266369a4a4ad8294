"""`Run`, which the loops of MCMC share, and the loop that ends warm-up and makes the draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.labels import labelled

from ..initialization.coordinates import Coordinates
from ..initialization.other_modes import OtherMode
from ..results.posterior import Posterior
from ..runtime.arrays import namespace, read
from ..runtime.bundle import Bundle
from ..storage.trees import restore
from .chain import Chain, RawDraws
from .options import RunOptions
from .sampler import Draws, Sampler
from .state import Pilots, State, latent_sizes


@dataclass(frozen=True)
class Run:
    """What the loops of one run share: its options, its target and its compiled programs.

    `model` is the user's, frozen. `target` is in the form of the `coordinates`, and is given their
    anchors as it is precomputed. The new draws are added to those of `earlier`, if any.
    """

    options: RunOptions
    model: Any
    target: Target
    ready: Callable[[], Target]  # Waits for the precomputed target.
    sampler: Sampler
    coordinates: Coordinates
    earlier: Posterior | None = None
    other_mode: OtherMode | None = None
    num_spent: Any = 0  # The gradients that no chain has counted.

    def posterior(
        self, chains: Chain, draws: Draws, num_draws: int, pilots: Pilots | None = None
    ) -> Posterior:
        """Returns the result for these chains and their `num_draws` draws, after any `earlier`."""
        state = State(
            chains,
            self.options,
            latent_sizes(self.target),
            tuple(self.target.sources),
            self.target.rewrites,
            self.model,
            num_owed=self.options.num_samples - num_draws,
            pilots=pilots,
            coordinates=self.coordinates,
            angles=self.target.angles,
            other_mode=self.other_mode,
        )
        num_gradients = read(chains.num_gradients).sum() + self.num_spent
        samples, active, stats = draws
        if "n_steps" not in stats:
            num_gradients = np.full((), np.nan, jnp.result_type(float))
        if earlier := self.earlier:
            shared = [name for name in stats if name in earlier.stats]
            old = (dict(earlier.samples), earlier.active, {x: earlier.stats[x] for x in shared})
            new = (samples, active, {x: stats[x] for x in shared})
            # Draws from a file have dicts in place of the user's classes.
            old = restore(new, old, "the earlier draws")
            samples, active, stats = jax.tree.map(_appended, old, new)
            num_gradients = num_gradients + read(earlier.num_gradients)
        return Posterior(labelled(samples, self.model.labels), stats, active, num_gradients, state)


def _appended(old: Any, new: Any) -> Any:
    return namespace(new).concatenate([read(old), new], axis=1)


class Sampled(NamedTuple):
    """The state of a `SamplingLoop`."""

    chains: Chain
    first_kept: Any  # The iteration at which this call's first draw begins.
    iteration: Any
    num_draws: int = 0
    block: RawDraws | None = None  # The block that is being filled, where it was computed.
    # The draws of all full blocks. Later states write to the same arrays, but only to later rows.
    draws: Draws | None = None


class SamplingLoop:
    """A `Loop` that ends warm-up and makes the draws, a block at a time.

    `chosen(start)` returns the run and the chains with which the loop begins.
    """

    def __init__(self, run: Run, chosen: Callable[[Any], tuple[Run, Chain]]):
        self._run, self._chosen = run, chosen
        self._num_samples, self._thin = run.options.num_samples, run.options.thin

    @property
    def run(self) -> Run:
        """Returns the run that was chosen, once the loop has begun."""
        return self._run

    @property
    def _sampler(self) -> Sampler:
        return self._run.sampler

    def init(self, start: Any) -> Sampled:
        self._run, chains = self._chosen(start)
        iteration, length = (x.max() for x in read((chains.iteration, chains.warmup.length)))
        return Sampled(chains, namespace(iteration).maximum(iteration, length), iteration)

    def advance(self, state: Sampled, num_steps: int | None) -> Sampled:
        first, thin, num_filled = state.first_kept, self._thin, self._num_filled(state)
        begin = state.num_draws - num_filled
        end = min(begin + self._sampler.block_size, self._num_samples)
        stop, num_draws = first + end * thin, end
        if num_steps is not None and int(state.iteration) + num_steps < stop:
            stop = int(state.iteration) + num_steps
            stop += (first - stop) % thin if stop > first else 0  # It ends on a kept draw.
            num_draws = max(int(stop - first), 0) // thin
        target = self._run.ready()
        chains, block = self._sampler.advance(target, state.chains, first + begin * thin, stop)
        if num_filled:
            block = self._sampler.executor.apply(
                _joined, (), state.block, block, np.int32(num_filled)
            )
        state = state._replace(chains=chains, iteration=stop, num_draws=num_draws, block=block)
        if num_draws < end:
            return state
        return state._replace(block=None, draws=self._with_block(state, begin))

    def is_done(self, state: Sampled) -> bool:
        return state.num_draws == self._num_samples

    def result(self, state: Sampled) -> Posterior:
        count, draws = state.num_draws, state.draws or self._sampler.room_for(0)
        if not self.is_done(state):
            if num_filled := self._num_filled(state):
                draws = self._with_block(state, count - num_filled)
            draws = jax.tree.map(lambda x: x[:, :count], draws)
        return self._run.posterior(state.chains, draws, count)

    def status(self, state: Sampled) -> tuple[int, str]:
        if not state.num_draws:
            return int(state.iteration), "warm-up"
        num_filled = self._num_filled(state)
        full = state.draws[2] if state.draws else {}
        flags = full.get("diverging", np.zeros((0, 0), bool))
        count = flags[:, : state.num_draws - num_filled].sum()
        if state.block:
            executor = self._sampler.executor
            count += int(executor.apply(_num_diverged, (), state.block.stats, np.int32(num_filled)))
        return int(state.iteration), f"sampling, {count} diverged"

    def _num_filled(self, state: Sampled) -> int:
        """Returns the number of draws in the block that is being filled."""
        return 0 if state.block is None else state.num_draws % self._sampler.block_size

    def _with_block(self, state: Sampled, begin: int) -> Draws:
        """Returns all the draws so far, given that the block begins with draw number `begin`."""
        assert state.block is not None
        new = self._sampler.draws(self._run.ready(), state.block, state.chains.is_started)
        if self._sampler.block_size == self._num_samples:
            return new
        draws = state.draws or self._sampler.room_for(self._num_samples)
        for whole, part in zip(jax.tree.leaves(draws), jax.tree.leaves(new)):
            whole[:, begin : state.num_draws] = part[:, : state.num_draws - begin]
        return draws


def _joined(old: RawDraws, new: RawDraws, num_old: Any) -> RawDraws:
    """Returns a block with the first `num_old` draws of `old`, and the rest from `new`."""

    def join(old: Any, new: Any) -> Any:
        xp = namespace(new)
        return xp.where(xp.arange(new.shape[1])[:, None] < num_old, old, new)

    return jax.tree.map(join, old, new)


def _num_diverged(stats: Bundle, num_filled: Any) -> Any:
    if (flags := stats.open().get("diverging")) is None:
        return 0
    return (flags * (namespace(flags).arange(flags.shape[1]) < num_filled)).sum()
