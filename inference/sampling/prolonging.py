"""Lets a default run go on if its chains have nearly mixed, and thins it to the length asked for.

In a hierarchy one or two scales often mix several times more slowly than all else. The remedy is a
longer run, which needs no new warm-up and no compiling, so the run applies it unasked.
"""

import dataclasses
from typing import Any, cast

import jax
import numpy as np

from probprim._util import memory
from probprim._util.labels import labelled, labels_of
from probprim._util.summary import Summary

from ..kernels.nuts import NutsStep
from ..results.diagnostics import would_mix_within
from ..results.posterior import Posterior, brief_summary
from ..runtime.arrays import read
from ..runtime.runner import Runner
from .chain import Chain
from .options import RunOptions
from .runs import Run, SamplingLoop
from .state import State

# A run grows to at most this many times its length. It is a judgement: a run that needs more has a
# fault that the user should hear of, and a lower one warns where waiting would have done.
_MOST_ROUNDS = 4
# Only a run of at least the default number of draws is prolonged. Whoever asks for fewer wants a
# quick look.
_FEWEST_DRAWS = 1000


def may_prolong(options: RunOptions) -> bool:
    """Returns whether a run with these options is long enough, and is NUTS on separate chains."""
    is_usual = isinstance(options.kernel.step, NutsStep) and not options.adaptation.is_ensemble
    return is_usual and options.num_samples >= _FEWEST_DRAWS


def prolonged(
    runner: Runner, run: Run, posterior: Posterior, summary: Summary
) -> tuple[Posterior, Summary]:
    """Returns the run's result after any further rounds of draws, and its brief summary.

    `summary` is that of `posterior`. An interrupt drops the round that is running, and only whole
    rounds are written to a checkpoint, so the result always has the number of draws asked for.
    """
    whole = posterior
    unsaved = Runner(runner.progress)  # It writes no checkpoints.
    for count in range(2, _MOST_ROUNDS + 1):
        if not would_mix_within(_MOST_ROUNDS / (count - 1), summary, posterior.stats):
            break
        # Joining the rounds copies them.
        if 2 * count * memory.size_of(posterior.samples) > memory.capacity():
            break
        whole = _with_another_round(unsaved, run, whole)
        if unsaved.was_interrupted:
            runner.was_interrupted = True
            break
        posterior = _thinned(whole, count)
        runner.checkpoints.write(posterior)
        summary = brief_summary(posterior)
    return posterior, summary


def _with_another_round(runner: Runner, run: Run, earlier: Posterior) -> Posterior:
    """Returns `earlier` with as many new draws appended as the run asks for."""
    again = dataclasses.replace(run, earlier=earlier, num_spent=0)
    state = cast(State, earlier.state)
    # The loop may use up the chains that it is given, and these are a copy on an accelerator.
    chains = run.sampler.executor.apply(_uncounted, (), state.chains)
    done = read(chains.iteration).max()
    loop = SamplingLoop(again, lambda start: (again, start))
    span = (done, done + run.options.num_samples)
    return runner.run([loop], chains, span, program=run.sampler.program)


def _uncounted(chains: Chain) -> Chain:
    return chains._replace(num_gradients=0 * chains.num_gradients)


def _thinned(posterior: Posterior, thin: int) -> Posterior:
    """Returns what a run with this `thin` would have made of the same transitions."""

    def last(draws: Any) -> np.ndarray:
        return np.ascontiguousarray(draws[:, thin - 1 :: thin])

    def covering(stat: Any) -> np.ndarray:
        by_draw = stat.reshape(len(stat), -1, thin, *stat.shape[2:])
        return by_draw.any(2) if stat.dtype == bool else last(stat)

    state = cast(State, posterior.state)
    return dataclasses.replace(
        posterior,
        samples=labelled(jax.tree.map(last, dict(posterior.samples)), labels_of(posterior.samples)),
        stats=jax.tree.map(covering, posterior.stats),
        active=jax.tree.map(last, posterior.active),
        state=dataclasses.replace(state, options=state.options._replace(thin=thin)),
    )
