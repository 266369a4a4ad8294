"""The protocol of an adaptation, and the default one, which others extend.

The default tunes the step size by dual averaging. It fits the metric again whenever the run has
grown by 60%, each time to the later part of the draws so far. A better metric gives better draws
for the next fit, and the earliest draws, from far outside the posterior, are soon forgotten. The
last sixth of warm-up tunes only the step size, so that the step suits the final metric.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from probprim import Target

from ..initialization.units import are_changing, first_scales
from ..runtime.arrays import barrier, put_row, select
from ..runtime.point import Point
from ..storage.records import record
from . import metric
from .metric import Metric
from .step_size import DualAveraging, acceptance_error, first_step_size, more_cautious
from .tuning import NEVER, Transition, Tuning

# The fewest iterations between fits, and the fewest draws that a fit uses if there are so many. It
# is a round choice. Fewer give noisy scales, and more are slow to correct a bad start.
_SHORTEST_WINDOW = 5
# The most steps of a trajectory early in warm-up, which is a tree of depth 5. It is a judgement.
# More waste gradients on a poor metric, and with fewer a chain is slow to reach the posterior.
_EARLY_MAX_STEPS = 31
# The remembered draws are most of a chain's state, so a model of more than `_LARGE` coordinates
# keeps only `_SHORT_MEMORY`. Both are round choices, which trade memory for noise in the metric. At
# `_LARGE`, 256 draws and their gradients take 512 MiB in float32.
_LARGE, _SHORT_MEMORY = 2**18, 64


def early_length(length: Any) -> Any:
    """Returns the length of the early part of a warm-up, which is its first quarter.

    During that part a chain is finding its way, and takes short trajectories.
    """
    return length >> 2


@record("warmup")
class Warmup(NamedTuple):
    """The state of an adaptation, for one chain."""

    length: jax.Array
    next_fit: jax.Array  # The iteration at which `refit` is due.
    metric: Metric
    step: DualAveraging
    # The latest distinct draws and their gradients, in a ring, and how many there have been.
    draws: jax.Array
    gradients: jax.Array
    num_stored: jax.Array
    num_diverged: jax.Array  # In the later part of warm-up.
    # Records that a subclass adds: for this chain, and one for all the chains of an ensemble.
    own: Any = None
    shared: Any = None

    @property
    def memory(self) -> int:
        return self.draws.shape[-2]

    @property
    def is_fit_early(self) -> jax.Array:
        """Returns whether the next fit is due within the early part of warm-up."""
        return self.next_fit <= early_length(self.length)

    def newest_first(self, count: int) -> jax.Array:
        """Returns the latest draws and their gradients, in the shape (2, count, size)."""
        places = (self.num_stored - 1 - jnp.arange(count)) & (self.memory - 1)
        return jnp.stack([self.draws, self.gradients]).take(places, axis=1, mode="clip")


@dataclass(frozen=True)
class Adaptation:
    """The default warm-up, as pure functions of one chain's `Warmup`."""

    # Whether the chains must be vectorised, so as to learn from each other. See `ensemble.py`.
    is_ensemble: ClassVar[bool] = False
    # Whether a run may spend gradients of the whole density on pilot chains and on the metric.
    uses_gradients: ClassVar[bool] = True
    # How many draws a chain remembers, at most. It is a power of two.
    memory: ClassVar[int] = 256
    # The most iterations for which chains that have changed coordinates wait for their next fit.
    longest_wait: ClassVar[int] = NEVER

    def init(
        self, target: Target, start: Point, length: jax.Array, target_acceptance: float | None
    ) -> Warmup:
        """Returns the state for a warm-up of `length` iterations from the point `start`."""
        x, _, gradient = start
        first = metric.diagonal(jnp.where(length > 0, first_scales(x, gradient), 1.0))
        # A correction needs gradients, and an ensemble keeps one for all its chains.
        is_diagonal = bool(target.discrete) or self.is_ensemble or not self.uses_gradients
        log_step = jnp.log(first_step_size(target_acceptance, x.size)) + jnp.zeros(())
        memory = self.memory if x.size <= _LARGE else min(self.memory, _SHORT_MEMORY)
        ring = jnp.zeros((memory, x.size))
        return Warmup(
            length=length,
            next_fit=_fit_after(jnp.zeros_like(length), length),
            metric=Metric(first.scales, first.rank) if is_diagonal else first,
            step=DualAveraging.around(log_step),
            draws=ring.at[0].set(x),
            gradients=ring.at[0].set(gradient),
            num_stored=jnp.ones((), jnp.int32),
            num_diverged=jnp.zeros((), jnp.int32),
        )

    def update(self, warmup: Warmup, transition: Transition) -> Warmup:
        """Returns the state after a transition, from which it learns only during warm-up.

        This runs in the inner loop after every transition, so it must be cheap.
        """
        is_warming, step = transition.iteration < warmup.length, warmup.step
        wanted: Any = transition.target_acceptance
        num_diverged = warmup.num_diverged
        if wanted is not None and "diverging" in transition.info:
            # Divergences count only in the last five eighths of warm-up.
            num_late = transition.iteration - ((3 * early_length(warmup.length)) >> 1)
            num_diverged += is_warming & (num_late >= 0) & transition.info["diverging"]
            wanted = more_cautious(wanted, num_diverged, num_late)
        if (error := acceptance_error(wanted, transition.info)) is not None:
            step = select(is_warming, step.update(error), step)
        # Writing always, to the one slot that no fit reads, spares a branch in the inner loop.
        slot = warmup.num_stored & (warmup.memory - 1)
        has_moved = (transition.after != transition.before).any()
        return warmup._replace(
            step=step,
            num_diverged=num_diverged,
            draws=put_row(warmup.draws, slot, transition.after),
            gradients=put_row(warmup.gradients, slot, transition.gradient),
            num_stored=warmup.num_stored + (is_warming & has_moved),
        )

    def refit(self, warmup: Warmup) -> Warmup:
        """Fits the metric, or does other expensive work, and sets when the next fit is due."""
        next_fit = _fit_after(warmup.next_fit, warmup.length)
        share = jnp.where(warmup.is_fit_early, 1 / 3, jnp.where(next_fit == NEVER, 2 / 3, 1 / 2))
        shortest = jnp.minimum(warmup.num_stored, _SHORTEST_WINDOW)
        count = jnp.clip((share * warmup.num_stored).astype(jnp.int32), shortest, warmup.memory - 1)
        next_fit, count = barrier((next_fit, count))
        fitted = metric.fit(warmup.newest_first(warmup.memory), count, warmup.metric)
        # One fit changes a scale by a factor of 100 at most, so a unit of 1e12 takes many.
        soon = warmup.next_fit + _SHORTEST_WINDOW
        is_hurried = warmup.is_fit_early & are_changing(warmup.metric.scales, fitted.scales)
        return warmup._replace(
            next_fit=jnp.where(is_hurried, jnp.minimum(soon, next_fit), next_fit),
            metric=fitted,
            step=warmup.step.after_fit(warmup.is_fit_early),
        )

    def resumes_at(self, warmup: Warmup, iteration: jax.Array) -> jax.Array:
        """Returns the iteration at which an ensemble goes on after a fit. It may skip some."""
        return iteration

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        """Returns the settings for the transition of this `iteration`."""
        is_early = iteration < early_length(warmup.length)
        max_steps = jnp.where(is_early, _EARLY_MAX_STEPS, NEVER)
        step_size = warmup.step.step_size(iteration < warmup.length)
        return Tuning(step_size, warmup.metric, max_steps.astype(jnp.int32), is_early=is_early)


def _fit_after(iteration: jax.Array, length: jax.Array) -> jax.Array:
    """Returns when the fit after the one at `iteration` is due, or `NEVER` if that was the last."""
    div = jax.lax.div
    last = length - jnp.maximum(div(length, jnp.int32(6)), 10)
    following = iteration + jnp.maximum(div(3 * iteration, jnp.int32(5)), _SHORTEST_WINDOW)
    following = jnp.where(4 * following > 3 * last, last, following)
    return jnp.where(iteration < last, following, NEVER).astype(jnp.int32)
