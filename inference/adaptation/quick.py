"""A warm-up for many short chains, which ends as soon as the ensemble shows that it is done.

On an accelerator the wait is the number of gradients that each chain takes in turn. Hundreds of
chains measure in a few iterations what one chain measures in hundreds, as in the late-adjusted
parallel sampler (LAPS; arXiv:2601.16696). The warm-up has two phases, each of short windows.

1. The chains find the posterior. They share a metric that is fitted to the better half of them, and
   each has its own step size. `chees` and `mams` take no accept step. The phase ends when the best
   log densities have stopped rising, and lie close together.
2. The chains restart in superchains, with an exact kernel. A few may start at the places that
   `outliers.py` finds. The phase ends when the chains have forgotten which superchain they are in,
   their means have stopped drifting, their step size has settled, and none is stranded.

A phase ends early by skipping to the iteration at which it would have ended anyway. So the loops
around it need not know. One metric cannot serve chains that are spread over several modes or many
orders of magnitude. So if the tests do not pass soon, the ensemble gives up, and `mcmc` starts
again with the usual warm-up, in which each pilot has its own scales.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from scipy import stats

from probprim import Target

from ..runtime.arrays import select
from ..runtime.point import Point
from ..storage.records import record
from .duration import DurationAdaptation, WarmupPhase
from .ensemble import CHAINS, EnsembleAdaptation, fit_to_chains
from .outliers import farthest
from .step_size import DualAveraging, more_cautious
from .tuning import GAVE_UP, NEVER, Transition, Tuning
from .windows import Adaptation, Warmup, early_length

# The points from which the chains restart. The error of a mean that they still remember is divided
# by this number, and fewer would make the analysis of variance weak.
NUM_SUPERCHAINS = 16
# The iterations between two fits. Each fit costs about as much as a few gradients.
_WINDOW = 4
# A phase ends after this many windows in a row have passed its test. One alone can pass by chance.
_PASSES = 2
# The chance that a window fails a test although the chains are in equilibrium.
_FALSE_ALARMS = 0.05
# The log densities have stopped rising if they move by less than this share of their usual spread.
_CALM = 0.25
# Above this share of divergent transitions, the step size aims at half as many rejections.
_MOST_DIVERGENT = 0.0025
# The share of Newton's step that the log step size takes in each iteration. A larger one would
# follow the noise of a single chain's acceptance.
_GAIN = 0.6
# While a chain is far from the posterior, a longer trajectory is wasted on a poor metric.
_EARLY_MAX_STEPS = 7
# The acceptance rate at which pilots aim. It is a round choice, and is low so that they travel
# fast.
_EARLY_ACCEPTANCE = 0.7
# The ensemble gives up after this many gradients for a chain, which is about what the usual warm-up
# takes on an easy posterior. A lower limit gives up on curved posteriors that would have passed.
# The limit on the steps of a trajectory keeps one window from spending far more than that.
_MOST_GRADIENTS, _MOST_STEPS = 1500, 127


@record("window")
class Window(NamedTuple):
    """What one chain has seen since the last fit.

    Attributes:
        first: The chain's position, and then its log density, at that fit.
        totals: The number of transitions, the sum of their acceptance rates, and the number of
            divergences.
        farthest: The farthest position at which this chain had a good density as a pilot, or NaN.
        log_density: The log density at the chain's latest position.
        target_acceptance: The acceptance rate that the chain aims at, which divergences raise.
        num_gradients: The gradients that the chain has taken since the run began.
        num_passed: The windows in a row that have passed this phase's test.
        resumes_at: The iteration to which the chain skips after a fit, if it is not there yet.
    """

    first: jax.Array
    log_density: jax.Array
    totals: jax.Array
    num_passed: jax.Array
    resumes_at: jax.Array
    target_acceptance: jax.Array
    num_gradients: jax.Array
    farthest: jax.Array


@dataclass(frozen=True)
class QuickAdaptation(EnsembleAdaptation):
    """The quick warm-up, for an ensemble whose kernel chooses its own number of steps.

    `shared.is_fitted` is false in the first phase, and each chain's `own` is a `Window`.
    """

    longest_wait = _WINDOW

    def init(
        self, target: Target, start: Point, length: jax.Array, target_acceptance: float | None
    ) -> Warmup:
        warmup, zero = super().init(target, start, length, target_acceptance), jnp.int32(0)
        first = jnp.append(start.position, start.log_density)
        nowhere = jnp.full(target.size, jnp.nan)
        wanted = jnp.asarray(target_acceptance, float)
        scales = jnp.exp(lax.pmean(jnp.log(jnp.nan_to_num(warmup.metric.scales, nan=1.0)), CHAINS))
        return warmup._replace(
            next_fit=jnp.int32(1),
            own=Window(first, start.log_density, jnp.zeros(3), zero, zero, wanted, zero, nowhere),
            shared=warmup.shared._replace(metric=warmup.shared.metric._replace(scales=scales)),
        )

    def update(self, warmup: Warmup, transition: Transition) -> Warmup:
        """Moves the step size towards the wanted acceptance rate, and adds to the `Window`."""
        info, is_fitted = transition.info, warmup.shared.is_fitted
        acceptance = jnp.nan_to_num(info["acceptance_rate"])
        wanted = jnp.where(is_fitted, warmup.own.target_acceptance, _EARLY_ACCEPTANCE)
        # Near the target, the rate of rejection grows as the square of the step size.
        change = _GAIN * (acceptance - wanted) / (2 * jnp.maximum(1 - wanted, 0.1))
        change = jnp.where(is_fitted, jnp.maximum(change, -1.0), 2 * change)
        is_warming = transition.iteration < warmup.length
        log_step = jnp.clip(warmup.step.log_step + is_warming * change, -60.0, 5.0)
        totals = warmup.own.totals + jnp.array([1.0, acceptance, info.get("diverging", False)])
        spent = warmup.own.num_gradients + jnp.asarray(info["n_steps"], jnp.int32)
        stored = super().update(warmup, transition._replace(target_acceptance=None))
        return stored._replace(
            step=DualAveraging.around(log_step),
            own=warmup.own._replace(log_density=info["lp"], totals=totals, num_gradients=spent),
        )

    def refit(self, warmup: Warmup) -> Warmup:
        """Tests the window that has just ended, fits the shared metric, and plans the next window.

        The first phase covers the iterations up to `early_length(length)`, and the second covers
        the rest of warm-up. A phase that has passed in `_PASSES` successive windows ends here, by
        setting `own.resumes_at` to its last iteration. A phase that runs out of iterations or
        gradients without passing sets that field to `GAVE_UP`.

        Every chain computes the same verdict from all the chains' rows. A *row* is a position
        followed by its log density.
        """
        now, length = lax.pmax((warmup.next_fit, warmup.length), CHAINS)
        is_early = now <= early_length(length)
        latest = jnp.append(warmup.newest_first(1)[0, 0], warmup.own.log_density)
        before, after = lax.all_gather((warmup.own.first, latest), CHAINS)
        wanted, has_settled = _reviewed_acceptance(warmup)
        has_mixed = has_settled & _have_forgotten(after) & _have_no_drift(before, after)
        has_mixed &= _are_together(after)
        has_passed = jnp.where(is_early, _have_arrived(before, after), has_mixed)
        num_passed = lax.pmax(has_passed * (warmup.own.num_passed + 1), CHAINS)
        end = jnp.where(is_early, early_length(length), length)
        has_ended = num_passed >= _PASSES
        is_spent = (now == end) | (lax.pmean(warmup.own.num_gradients, CHAINS) > _MOST_GRADIENTS)
        is_last, resumes_at = has_ended & ~is_early, jnp.where(has_ended, end, now)

        shared = warmup.shared._replace(is_fitted=has_ended | ~is_early)
        used = jnp.where(is_early, len(after) // 2, len(after))
        order = jnp.where(is_early, _best_first(after[:, -1]), jnp.arange(len(after)))
        fitted = lax.cond(
            is_last,
            lambda: shared.metric,
            lambda: fit_to_chains(warmup, shared.metric, order, used, is_early),
        )
        log_steps = lax.all_gather(warmup.step.log_step, CHAINS)[order]
        common = jnp.where(is_early, jnp.median(log_steps[: len(after) // 2]), log_steps.mean())
        # A window that confirms a pass is as long as all before it, so that a slow drift shows.
        elapsed = resumes_at - early_length(length)
        gap = jnp.maximum(jnp.where(num_passed > 0, elapsed, elapsed // 4), _WINDOW)
        next_fit = jnp.minimum(resumes_at + gap, jnp.where(shared.is_fitted, length, end))
        own = warmup.own._replace(
            first=latest,
            totals=jnp.zeros_like(warmup.own.totals),
            num_passed=num_passed * ~has_ended,
            resumes_at=jnp.where(is_spent & ~has_ended, GAVE_UP, resumes_at),
            target_acceptance=wanted,
            farthest=lax.cond(
                is_early,
                lambda: _farthest_good_place(warmup.own, latest, before, after),
                lambda: warmup.own.farthest,
            ),
        )
        return warmup._replace(
            next_fit=jnp.where(is_last, NEVER, next_fit),
            # A chain's own scales move nothing. They show how wide its mode is.
            metric=Adaptation.refit(self, warmup).metric,
            step=select(shared.is_fitted, DualAveraging.around(common), warmup.step),
            own=own,
            shared=shared._replace(metric=fitted),
        )

    def resumes_at(self, warmup: Warmup, iteration: jax.Array) -> jax.Array:
        return jnp.maximum(iteration, warmup.own.resumes_at)

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        tuning = super().tuning(warmup, iteration)
        later = jnp.where(iteration < warmup.length, _MOST_STEPS, NEVER)
        max_steps = jnp.where(tuning.is_early, _EARLY_MAX_STEPS, later).astype(jnp.int32)
        return tuning._replace(metric=warmup.shared.metric, max_steps=max_steps)


@dataclass(frozen=True)
class QuickDurationAdaptation(DurationAdaptation, QuickAdaptation):
    """The quick warm-up for `chees` and `mams`, which also learns the duration of a trajectory."""

    early_steps, most_steps = 6, _MOST_STEPS

    def learning_rate(self, num_updates: jax.Array) -> jax.Array:
        """Returns Adam's rate, which starts high since there are few iterations and little noise.

        It falls to the usual rate, or the duration would wander where the criterion is flat.
        """
        return jnp.maximum(0.2 / (1 + num_updates / 10), super().learning_rate(num_updates))

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        tuning = super().tuning(warmup, iteration)
        return tuning._replace(own=WarmupPhase(tuning.own.is_shared, tuning.is_early))


def quickened(adaptation: Adaptation) -> Adaptation:
    """Returns the quick form of one of the library's adaptations for an ensemble."""
    if isinstance(adaptation, DurationAdaptation):
        return QuickDurationAdaptation(adaptation.is_harmonic)
    return QuickAdaptation()


def _by_superchain(rows: jax.Array) -> jax.Array:
    """Returns the rows shaped (member, superchain, column), without any that are left over."""
    each = len(rows) // NUM_SUPERCHAINS
    return rows[: each * NUM_SUPERCHAINS].reshape(each, NUM_SUPERCHAINS, -1)


def _best_first(log_densities: jax.Array) -> jax.Array:
    return jnp.argsort(-jnp.nan_to_num(log_densities, nan=-jnp.inf))


def _have_arrived(before: jax.Array, after: jax.Array) -> jax.Array:
    """Returns whether the better log densities are level, and spread no more than a posterior's."""
    count, spread = len(after), _spread(after)
    old, new = (x[_best_first(x[:, -1]), -1] for x in (before, after))
    rises = jnp.array([(new - old)[: count // share].mean() for share in (2, 16)])
    return (abs(rises) < _CALM * spread).all() & (new[count // 16] - new[count // 2] < 4 * spread)


def _are_together(rows: jax.Array) -> jax.Array:
    """Returns whether no log density is further below the median than heavy tails would explain."""
    return rows[:, -1].min() > jnp.median(rows[:, -1]) - 10 - 2 * rows.shape[1]


def _farthest_good_place(
    own: Window, latest: jax.Array, before: jax.Array, after: jax.Array
) -> jax.Array:
    """Returns this chain's farthest place whose density was near the median's or above, or NaN.

    A lone pilot may leave its mode again, so its earlier place counts until the median rises.
    """
    old_median, median = (jnp.nanmedian(x[:, -1]) for x in (before, after))
    rows = jnp.stack([own.first, latest])
    new = jnp.where(rows[:, -1:] > median - 2 - _spread(after), rows[:, :-1], jnp.nan)
    earlier = jnp.where(median - old_median > _CALM * _spread(after), jnp.nan, own.farthest)
    return farthest(jnp.vstack([new, earlier]), after[:, :-1])


def _spread(rows: jax.Array) -> float:
    """Returns the standard deviation of the log density of a Gaussian of as many coordinates."""
    return (rows.shape[1] / 2) ** 0.5


def _moments(rows: jax.Array, like: jax.Array) -> jax.Array:
    """Returns each column of the rows, standardised as in `like`, and then its square."""
    offsets = like - like[0]  # This is exact, however far from the origin they lie.
    unit = jnp.abs(offsets).mean(0)
    standard = (rows - like[0] - offsets.mean(0)) / jnp.where(unit > 0, unit, 1)
    return jnp.concatenate([standard, standard**2], 1)


def _have_forgotten(rows: jax.Array) -> jax.Array:
    """Returns whether an analysis of variance finds no difference between the superchains."""
    moments = _by_superchain(_moments(rows, rows))
    each = len(moments)
    between, within = each * moments.mean(0).var(0, ddof=1), moments.var(0, ddof=1).mean(0)
    freedom = NUM_SUPERCHAINS - 1, NUM_SUPERCHAINS * (each - 1)
    return (between <= stats.f.isf(_FALSE_ALARMS / len(within), *freedom) * within).all()


def _have_no_drift(before: jax.Array, after: jax.Array) -> jax.Array:
    """Returns whether a paired test finds no change in any mean. Slow chains make it sharper."""
    changes = _moments(after, after) - _moments(before, after)
    limit = stats.norm.isf(_FALSE_ALARMS / 2 / changes.shape[1])
    return (abs(changes.mean(0)) <= limit * changes.std(0) / len(changes) ** 0.5).all()


def _reviewed_acceptance(warmup: Warmup) -> tuple[jax.Array, jax.Array]:
    """Returns the acceptance rate to aim at next, and whether the last window was near its aim."""
    count, accepted, diverged = lax.psum(warmup.own.totals, CHAINS)
    wanted: Any = lax.pmax(warmup.own.target_acceptance, CHAINS)
    is_near = accepted / count > wanted - (1 - wanted) / 2
    is_rough = warmup.shared.is_fitted & is_near & (diverged > _MOST_DIVERGENT * count)
    cautious = jnp.where(is_rough, more_cautious(wanted, 1, NEVER // 2), wanted)
    return cautious, is_near & (cautious == wanted) & (accepted / count < (1 + wanted) / 2)
