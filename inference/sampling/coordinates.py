"""Settles the coordinates of a run, once its pilot chains have ended. They never change after that.

A transport that is cheap, or that a chain or a field needs, is used from the start, and is now
anchored at the pilots' draws. One that is expensive has been on trial: the pilots ran without it,
and it is taken up only if they met a funnel.
"""

import dataclasses
from typing import Any

import numpy as np

from probprim import Target

from ..adaptation.windows import Warmup
from ..initialization import anchors
from ..runtime import executors
from ..runtime.arrays import namespace, read, take
from .chain import Chain
from .runs import Run
from .sampler import Sampler
from .starts import Starts
from .state import densities

# In a funnel, the log of some latent's conditional scale has at least this spread, or this range.
_LEAST_SPREAD, _LEAST_RANGE = 0.15, 0.7
# Or it drifts, as in the neck of a funnel of very many groups: it has at least this spread, and
# this correlation between draws.
_LEAST_DRIFT, _LEAST_CORRELATION = 0.02, 0.6
_NUM_PROBES = 64


def on_trial(moved: Target, choice: bool | str, has_pilots: bool) -> bool:
    may_choose = choice != "always" and has_pilots and executors.current().is_host
    return may_choose and bool(moved.reparameterization and moved.reparameterization.is_doubtful)


def settled(run: Run, starts: Starts, chains: Chain) -> tuple[Run, Chain]:
    if run.on_trial is not None:
        if _has_funnel(run, chains):
            return _taken_up(run, starts, chains)
        options = run.options._replace(reparameterize=False)
        return dataclasses.replace(run, options=options, on_trial=None), chains
    if run.anchors is None:
        return run, chains
    executor = run.sampler.executor

    def transported(rows: Any) -> Any:
        return read(executor.call(anchors.transported, (), run.ready(), rows))

    points = transported(executor.apply(_latest_draws, (anchors.NUM_ANCHORS,), chains.warmup))
    ends = read(chains.state.position)
    # The first of the points are where the first chains are now.
    ends = points[: len(ends)] if len(ends) <= len(points) else transported(ends)
    ready = run.options.precomputed(run.target, points)[1]
    begun = starts.at(ready(), read(executor.call(anchors.located, (), ready(), ends)))
    spent = run.num_spent + anchors.GRADIENTS_OF_A_FIT
    run = dataclasses.replace(run, ready=ready, anchors=points, num_spent=spent)
    return run, executor.apply(_moved, (True,), chains, begun)


def _taken_up(run: Run, starts: Starts, chains: Chain) -> tuple[Run, Chain]:
    target, options, executor = run.on_trial, run.options, run.sampler.executor
    assert target is not None
    points = anchors.blank_anchors(target)
    if points is not None:
        points = read(executor.apply(_latest_draws, (len(points),), chains.warmup))
    like, ready = options.precomputed(target, points)
    adaptive = run.sampler.adaptive.as_of_now(target)
    starts = Starts(options, adaptive, like, starts.key, starts.num_warmup, {})
    sampler = Sampler(options, adaptive, like, starts.example)
    positions = read(executor.call(anchors.located, (), ready(), read(chains.state.position)))
    moved = executor.apply(_moved, (False,), chains, starts.at(ready(), positions))
    spent = run.num_spent + anchors.GRADIENTS_OF_A_FIT * (points is not None)
    new: dict[str, Any] = {"target": target, "ready": ready, "sampler": sampler, "anchors": points}
    return dataclasses.replace(run, **new, on_trial=None, num_spent=spent), moved


def _has_funnel(run: Run, chains: Chain) -> bool:
    """Measures the density's curvature along one direction in each latent, at many draws."""
    assert run.on_trial is not None and run.on_trial.reparameterization is not None
    warmup, executor = chains.warmup, run.sampler.executor
    count, scales = len(warmup.draws), np.median(read(warmup.metric.scales), 0)
    points = read(executor.apply(_latest_draws, (max(_NUM_PROBES, 2 * count),), warmup))
    signs = np.random.default_rng(0).choice([-1, 1], len(scales))

    def at(points: np.ndarray) -> np.ndarray:
        rows = points.astype(scales.dtype)
        return np.asarray(executor.call(densities, (), run.ready(), rows), float)

    heights = at(points)
    parts = [run.target.slices[name] for name in run.on_trial.reparameterization.latents]
    # The conditional of a mean narrows with its effects' prior, however well the data know them.
    for part in [x for x in parts if x.stop - x.start > 1] or parts:
        step = np.zeros_like(scales)
        step[part] = (signs * scales)[part]
        with np.errstate(invalid="ignore", divide="ignore"):
            log_scales = -0.5 * np.log(2 * heights - at(points + step) - at(points - step))
            spread, changes = log_scales.std(), log_scales[count:] - log_scales[:-count]
            correlation = 1 - (changes**2).mean() / (2 * spread**2)
        if not (spread < _LEAST_SPREAD and np.ptp(log_scales) < _LEAST_RANGE):
            return True
        if spread > _LEAST_DRIFT and correlation > _LEAST_CORRELATION:
            return True
    return False


def _latest_draws(count: int, warmup: Warmup) -> Any:
    """From each chain in turn, going back a few draws at a time."""
    xp = namespace(warmup.draws)
    ages, chain = xp.divmod(xp.arange(count), len(warmup.draws))
    stored = warmup.num_stored[chain]
    ages = 3 * ages % xp.minimum((stored + 1) // 2, warmup.memory - 1)
    return warmup.draws[chain, (stored - 1 - ages) % warmup.memory]


def _moved(keeps_tuning: bool, chains: Chain, begun: Chain) -> Chain:
    """The chains, where the first of those `begun` are. They forget their draws."""
    new = take(begun.sharing(None), slice(len(chains.iteration))).sharing(begun.warmup.shared)
    ring = {name: getattr(new.warmup, name) for name in ("draws", "gradients", "num_stored")}
    warmup = chains.warmup._replace(**ring) if keeps_tuning else new.warmup
    soonest = chains.iteration + chains.iteration // 4
    warmup = warmup._replace(next_fit=namespace(soonest).maximum(warmup.next_fit, soonest))
    return chains._replace(state=new.state, log_density=new.log_density, warmup=warmup)
