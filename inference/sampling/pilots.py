"""The first loop of a run, which keeps chains out of modes of negligible mass.

More chains than are needed run the early part of warm-up, as pilots. Any that ends far below the
best is replaced. `selection.py` says which go on.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from probprim import ModelError

from ..adaptation.outliers import beyond_valleys
from ..initialization.starts import explain_failure
from ..results.posterior import Posterior
from ..runtime.arrays import keep_rows, namespace, read, take
from .chain import Chain
from .runs import Run
from .selection import has_mass, mass_deficits, select
from .settling import settled
from .starts import MAX_ROUNDS, Starts, replaced
from .state import Pilots

# At most this many superchains of a quick warm-up start at outlying places. This is a round choice.
# One would be spent on a place that is no mode, and more take longer to forget.
_MOST_OUTLIERS = 2


class Round(NamedTuple):
    """The state of a `PilotLoop`: the number of the round, from 0, and its pilot chains."""

    number: Any
    chains: Chain


class PilotLoop:
    """A `Loop` of rounds. Each replaces the chains that did badly in the last."""

    def __init__(self, run: Run, starts: Starts):
        self._run, self._starts, self._executor = run, starts, run.sampler.executor
        self._stop = np.int32(starts.num_pilot_steps)

    def init(self, start: Round | None) -> Round:
        return start or Round(np.int32(0), self._starts.chains(self._run.ready()))

    def advance(self, state: Round, num_steps: int | None) -> Round:
        def next_round() -> Round:
            number, old = state.number + np.int32(1), state.chains
            new = self._starts.chains(self._run.ready(), number)
            return Round(number, self._executor.apply(replaced, (), self._is_good(old), old, new))

        has_ended = self._iteration(state.chains) >= self._stop
        number, chains = self._executor.cond(has_ended, next_round, lambda: state)
        stop = self._stop
        if num_steps is not None:
            stop = min(stop, self._iteration(chains) + num_steps)
        chains, _ = self._run.sampler.advance(self._run.ready(), chains, self._stop, stop)
        return Round(number, chains)

    def is_done(self, state: Round) -> Any:
        if not self._stop:
            return True
        options = self._run.options
        number, chains = state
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
        """Returns the run and the chains that go on, or raises an error if they cannot start."""
        chains, run, is_given = state.chains, self._run, self._starts.is_given
        if not is_given:
            count = run.options.num_chains
            num_distinct = run.options.num_superchains or count
            if self._stop:
                deficits = self._deficits(chains)
                best, run = select(run, chains, deficits, num_distinct)
            else:
                best = _started_first(read(chains.is_started))
            chains = self._executor.apply(_taken, (), chains, best[np.arange(count) % num_distinct])
            if run.options.is_quick:
                chains = self._moved_to_outliers(chains, state.chains)
                run = dataclasses.replace(run, num_spent=run.num_spent + count)

        def error() -> ModelError:
            positions, is_started = read((chains.state.position, chains.is_started))
            target = self._run.ready()
            return explain_failure(target, positions[~is_started], is_given)

        self._executor.require(chains.is_started, error)
        if not self._stop:
            return run, chains
        return settled(run, self._starts, chains)

    def _moved_to_outliers(self, chains: Chain, pilots: Chain) -> Chain:
        """Moves the last superchains to the pilots' farthest places that lie beyond a valley."""
        target, options = self._run.ready(), self._run.options
        places, positions = read((pilots.warmup.own.farthest, pilots.state.position))
        tried, is_beyond = read(self._executor.call(beyond_valleys, (), target, places, positions))
        places = places[tried[is_beyond][:_MOST_OUTLIERS]]
        if not len(places):
            return chains
        from_last = -(np.arange(options.num_chains) + 1) % options.num_superchains
        begun = self._starts.at(target, places[from_last % len(places)])
        return self._executor.apply(_moved, (), from_last < len(places), begun, chains)

    def _iteration(self, chains: Chain) -> Any:
        """Returns the iteration of the slowest chain. One that did not start counts as finished."""
        iteration, is_started = read((chains.iteration, chains.is_started))
        return namespace(is_started).where(is_started, iteration, self._stop).min()

    def _deficits(self, chains: Chain) -> Any:
        ends = (chains.is_started, chains.log_density, chains.warmup.metric.scales)
        return read(self._executor.apply(mass_deficits, (), *ends))

    def _is_good(self, chains: Chain) -> Any:
        return has_mass(self._deficits(chains), self._run.target.size)


def _started_first(is_started: Any) -> Any:
    """Returns the numbers of the chains that started, repeated to make up for the others."""
    xp, count = namespace(is_started), len(is_started)
    num_good = xp.where(is_started.any(), is_started.sum(), count)
    return xp.argsort(~is_started, stable=True)[xp.arange(count) % num_good]


def _moved(is_moved: Any, begun: Chain, chains: Chain) -> Chain:
    """Moves some chains to the states of the first of `begun`. They keep their tuning."""
    new = take((begun.state, begun.log_density), slice(len(is_moved)))
    state, log_density = keep_rows(is_moved, new, (chains.state, chains.log_density))
    return chains._replace(state=state, log_density=log_density)


def _taken(chains: Chain, best: Any) -> Chain:
    """Returns the chains numbered `best`. A chain that is repeated gets its own seed each time."""
    count = len(best)
    chosen = take(chains.sharing(None), best).sharing(chains.warmup.shared)
    # The work of the chains that are dropped still counts.
    dropped = (chains.num_gradients.sum() - chosen.num_gradients.sum()) * (np.arange(count) == 0)
    num_gradients = chosen.num_gradients + dropped.astype(chosen.num_gradients.dtype)
    return chosen._replace(seed=chains.seed[:count], num_gradients=num_gradients)
