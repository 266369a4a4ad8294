"""The first loop of a run, which keeps chains out of modes of negligible mass.

More chains than are needed run the early part of warm-up, as pilots. Any that ends far below the
best is dropped. Modes of comparable mass are all kept, so that R-hat can see them.
"""

from typing import Any, NamedTuple

import numpy as np

from probprim import ModelError

from ..initialization.starts import explain_failure
from ..results.posterior import Posterior
from ..runtime.arrays import namespace, read, take
from .chain import Chain
from .coordinates import settled
from .runs import Run
from .starts import MAX_ROUNDS, Starts, replaced
from .state import Pilots


class Round(NamedTuple):
    number: Any
    chains: Chain


class PilotLoop:
    """A `Loop` of rounds. Each replaces the chains that did badly in the last."""

    def __init__(self, run: Run, starts: Starts):
        self._run, self._starts, self._executor = run, starts, run.sampler.executor
        self._stop = np.int32(starts.num_pilot_steps)

    def init(self, start: Round | None) -> Round:
        return start or Round(np.int32(0), self._starts.chains(self._run.ready(), np.int32(0)))

    def advance(self, state: Round, num_steps: int | None) -> Round:
        def next_round() -> Round:
            number, old = state.number + np.int32(1), state.chains
            new = self._starts.chains(self._run.ready(), number)
            return Round(number, self._executor.apply(replaced, (), self._is_good(old), old, new))

        has_ended = self._iteration(state.chains) >= self._stop
        number, chains = self._executor.cond(has_ended, next_round, lambda: state)
        stop = (
            self._stop
            if num_steps is None
            else min(self._stop, self._iteration(chains) + num_steps)
        )
        return Round(
            number, self._run.sampler.advance(self._run.ready(), chains, self._stop, stop)[0]
        )

    def is_done(self, state: Round) -> Any:
        if not self._stop:
            return True
        options, (number, chains) = self._run.options, state
        # An ensemble has enough good chains to copy.
        has_enough = (
            options.adaptation.is_ensemble or self._is_good(chains).sum() >= options.num_chains
        )
        is_last = has_enough | (number >= MAX_ROUNDS - 1) | ~read(chains.is_started).any()
        return (self._iteration(chains) >= self._stop) & is_last

    def result(self, state: Round) -> Posterior:
        pilots = Pilots(self._starts.key, state.number, self._starts.given)
        return self._run.posterior(state.chains, self._run.sampler.room_for(0), 0, pilots)

    def status(self, state: Round) -> tuple[int, str]:
        return int(self._iteration(state.chains)), "pilot chains"

    def chosen(self, state: Round) -> tuple[Run, Chain]:
        """The run and the chains that go on. If they could not start, it raises the reason."""
        chains, options, is_given = state.chains, self._run.options, self._starts.is_given
        if not is_given:
            is_good = self._is_good(chains) if self._stop else chains.is_started
            sizes = (options.num_chains, options.num_superchains or options.num_chains)
            chains = self._executor.apply(_choose, sizes, chains, is_good)

        def error() -> ModelError:
            positions, is_started = read((chains.state.position, chains.is_started))
            target = self._run.ready()
            return explain_failure(target, positions[~is_started], is_given)

        self._executor.require(chains.is_started, error)
        if not self._stop:
            return self._run, chains
        return settled(self._run, self._starts, chains)

    def _iteration(self, chains: Chain) -> Any:
        iteration, is_started = read((chains.iteration, chains.is_started))
        return namespace(is_started).where(is_started, iteration, self._stop).min()

    def _is_good(self, chains: Chain) -> Any:
        ends = (chains.is_started, chains.log_density, chains.warmup.metric.scales)
        return read(self._executor.apply(_has_mass, (), *ends))


def _has_mass(is_started: Any, log_density: Any, scales: Any) -> Any:
    """Compares the log mass around each chain, roughly: its density times its metric's volume."""
    xp = namespace(scales)
    log_mass = xp.where(is_started, log_density + xp.log(scales).sum(-1), -xp.inf)
    return log_mass > log_mass.max() - (10 + 2 * scales.shape[-1])


def _choose(count: int, num_distinct: int, chains: Chain, is_good: Any) -> Chain:
    """The first good chains. If there are too few they are repeated, each with its own key."""
    xp = namespace(is_good)
    places, num_good = xp.arange(count), xp.where(is_good.any(), is_good.sum(), len(is_good))
    best = xp.argsort(~is_good, stable=True)[places % num_distinct % num_good]
    chosen = take(chains.sharing(None), best).sharing(chains.warmup.shared)
    # The work of the chains that are dropped still counts.
    dropped = (chains.num_gradients.sum() - chosen.num_gradients.sum()) * (places == 0)
    num_gradients = chosen.num_gradients + dropped.astype(chosen.num_gradients.dtype)
    return chosen._replace(seed=chains.seed[:count], num_gradients=num_gradients)
