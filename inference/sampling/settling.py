"""Settles the coordinates of a run for good, once its pilot chains have ended.

The pilots' draws are the first sample of the posterior, so the transport is anchored at them, and
its form is changed if another would halve the work. Each chain then goes on from the same point of
the model in the new coordinates. This happens once and within warm-up, so the draws come from one
fixed kernel.
"""

import dataclasses
from typing import Any

from probprim import Target

from ..adaptation.windows import Warmup
from ..initialization import anchors, coordinates
from ..initialization.coordinates import NUM_PROBES, Coordinates, Probes
from ..runtime.arrays import namespace, read, take
from .chain import Chain
from .runs import Run
from .sampler import Sampler
from .starts import Starts


def settled(run: Run, starts: Starts, chains: Chain) -> tuple[Run, Chain]:
    """Returns the run anchored at the pilots' draws, in the form that those draws favour."""
    executor, options, target = run.sampler.executor, run.options, run.target

    def transported(rows: Any) -> Any:
        return read(executor.call(anchors.transported, (), run.ready(), rows))

    def latest(count: int) -> Probes:
        return read(executor.apply(_latest_draws, (count,), chains.warmup))

    may_change = executor.is_host and target.reparameterization
    probes = latest(NUM_PROBES) if may_change else None
    rivals = list(coordinates.rivals(target, options.reparameterize, probes)) if probes else []
    if not rivals and run.coordinates.anchors is None:
        return run, chains
    points = transported(latest(NUM_PROBES if rivals else anchors.NUM_ANCHORS).positions)
    spent = 0
    if rivals:
        target, spent = coordinates.best_at(executor, [target, *rivals], points, options.ready_at)
    ends = read(chains.state.position)
    # The first of the points are where the first chains are now.
    ends = points[: len(ends)] if len(ends) <= len(points) else transported(ends)
    new = Coordinates.of(target).at_draws(points)
    like, ready = options.precomputed(target, new.anchors)
    is_same = target is run.target
    if not is_same:
        run, starts = _in_another_form(run, starts, target, like)
    begun = starts.at(ready(), read(executor.call(anchors.located, (), ready(), ends)))
    spent += run.num_spent + new.gradients_of_a_fit
    run = dataclasses.replace(run, ready=ready, coordinates=new, num_spent=spent)
    return run, executor.apply(_moved, (is_same, options.adaptation.longest_wait), chains, begun)


def _in_another_form(run: Run, old: Starts, target: Target, like: Target) -> tuple[Run, Starts]:
    """Returns the run and its `Starts` with programs for `target`, whose example is `like`."""
    options = (
        run.options if target.reparameterization else run.options._replace(reparameterize=False)
    )
    adaptive = run.sampler.adaptive.as_of_now(target)
    starts = Starts(options, adaptive, like, old.key, old.num_warmup, {})
    sampler = Sampler(options, adaptive, like, starts.example)
    return dataclasses.replace(run, options=options, target=target, sampler=sampler), starts


def _latest_draws(count: int, warmup: Warmup) -> Probes:
    """Returns `count` stored draws, from each chain in turn and going back three at a time."""
    xp = namespace(warmup.draws)
    ages, chain = xp.divmod(xp.arange(count), len(warmup.draws))
    stored = warmup.num_stored[chain]
    ages = 3 * ages % xp.minimum((stored + 1) // 2, warmup.memory - 1)
    places = (stored - 1 - ages) % warmup.memory
    return Probes(warmup.draws[chain, places], warmup.gradients[chain, places])


def _moved(keeps_tuning: bool, longest_wait: int, chains: Chain, begun: Chain) -> Chain:
    """Moves the chains to their positions in the new coordinates, and clears their stored draws.

    The first chains of `begun` are at those positions. The metric and the step size start afresh
    too, unless `keeps_tuning`. The next fit waits for new draws, for a quarter as many iterations
    again or at most `longest_wait`, unless it was due later.
    """
    new = take(begun.sharing(None), slice(len(chains.iteration))).sharing(begun.warmup.shared)
    ring = {name: getattr(new.warmup, name) for name in ("draws", "gradients", "num_stored")}
    warmup = chains.warmup._replace(**ring) if keeps_tuning else new.warmup
    soonest = chains.iteration + (chains.iteration // 4).clip(max=longest_wait)
    warmup = warmup._replace(next_fit=namespace(soonest).maximum(warmup.next_fit, soonest))
    return chains._replace(state=new.state, log_density=new.log_density, warmup=warmup)
