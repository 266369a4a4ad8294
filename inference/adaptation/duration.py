"""The ChEES adaptation, by which an ensemble also learns how long a trajectory should last.

The criterion of Hoffman, Radul and Sountsov (2021) is the mean squared change in a chain's squared
distance from the centre. It is low for a trajectory that barely moves, and for one that swings back
to the distance at which it began. Each transition of the chains gives an estimate of its slope,
which Adam climbs. The kernel takes `tuning.num_steps` steps, and reports a `Proposal`.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import Target

from ..runtime.point import Point
from ..storage.records import record
from .ensemble import CHAINS, EnsembleAdaptation
from .metric import Metric
from .tuning import Transition, Tuning
from .windows import Warmup

# The most steps of a trajectory before a duration has been learnt, a round choice. More waste
# gradients on a poor metric, and with fewer a chain is slow to reach the posterior.
EARLY_STEPS = 16
# The duration from which learning starts, a round choice near the quarter period, π/2, of a
# whitened Gaussian. A poor one costs only iterations of warm-up.
_FIRST_DURATION = 2.0
# How much of Adam's mean squared slope survives an update, and the largest change in the log
# duration, which is a factor of about √2. Both are judgements. With a shorter memory or a looser
# limit one noisy slope throws the duration, and with the opposite it learns slowly.
_DECAY, _LARGEST_UPDATE = 0.95, 0.35


class Proposal(NamedTuple):
    """The position and velocity at the end of a trajectory, whether or not it was accepted."""

    position: jax.Array
    velocity: jax.Array  # Whitened.


class WarmupPhase(NamedTuple):
    """Whether the chains share a step size yet, and whether they are to take no accept step."""

    is_shared: jax.Array
    is_unadjusted: jax.Array | bool = False


@record("duration")
class Duration(NamedTuple):
    """Adam's state for the log of the longest trajectory's duration."""

    log_duration: jax.Array
    log_average: jax.Array
    mean_square: jax.Array
    num_updates: jax.Array

    def update(self, slope: jax.Array, learning_rate: jax.Array | float) -> "Duration":
        """Returns the state after one step of Adam, without momentum, up this `slope`."""
        count = self.num_updates + 1
        mean_square = _DECAY * self.mean_square + (1 - _DECAY) * slope**2
        update = learning_rate * slope / (jnp.sqrt(mean_square / (1 - _DECAY**count)) + 1e-20)
        log_duration = self.log_duration + jnp.clip(update, -_LARGEST_UPDATE, _LARGEST_UPDATE)
        log_average = self.log_average + count**-0.75 * (log_duration - self.log_average)
        return Duration(log_duration, log_average, mean_square, count)


@dataclass(frozen=True)
class DurationAdaptation(EnsembleAdaptation):
    """An ensemble's adaptation that also learns a duration. Its `tuning.own` is a `WarmupPhase`.

    The shared step size is tuned by the chains' mean acceptance rate, or by the harmonic mean if
    `is_harmonic`.
    """

    is_harmonic: bool
    # The most steps of a trajectory before the chains share a step size, and after.
    early_steps: ClassVar[int] = EARLY_STEPS
    most_steps: ClassVar[int] = 1000

    def learning_rate(self, num_updates: jax.Array) -> jax.Array | float:
        return 0.025

    def init(
        self, target: Target, start: Point, length: jax.Array, target_acceptance: float | None
    ) -> Warmup:
        warmup = super().init(target, start, length, target_acceptance)
        log_duration, zero = jnp.log(_FIRST_DURATION) + jnp.zeros(()), jnp.zeros(())
        duration = Duration(log_duration, log_duration, zero, zero)
        return warmup._replace(shared=warmup.shared._replace(own=duration))

    def update(self, warmup: Warmup, transition: Transition) -> Warmup:
        """Moves the duration up the criterion, and tunes the step size by the common rate."""
        shared, info, tuning = warmup.shared, transition.info, transition.tuning
        seen = (transition.before, transition.report, info["acceptance_rate"], info["diverging"])
        before, proposal, acceptance, diverging = lax.all_gather(seen, CHAINS)
        elapsed = tuning.num_steps * lax.pmax(tuning.step_size, CHAINS)
        duration = lax.cond(
            shared.is_fitted & (lax.pmax(transition.iteration - warmup.length, CHAINS) < 0),
            lambda: shared.own.update(
                elapsed * _slope(shared.metric, before, proposal, acceptance),
                self.learning_rate(shared.own.num_updates),
            ),
            lambda: shared.own,
        )
        common = _harmonic_mean(acceptance, ~diverging) if self.is_harmonic else acceptance.mean()
        tuned_by = jnp.where(shared.is_fitted, common, info["acceptance_rate"])
        # The common rate has heeded the divergences already.
        info = {x: y for x, y in info.items() if x != "diverging"} | {"acceptance_rate": tuned_by}
        warmup = super().update(warmup, transition._replace(info=info))
        return warmup._replace(shared=shared._replace(own=duration))

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        """Adds a number of steps, which is the same for all chains and varies by iteration."""
        tuning = super().tuning(warmup, iteration)
        _, is_fitted, duration = warmup.shared
        iteration, length, step_size = lax.pmax(
            (iteration, warmup.length, tuning.step_size), CHAINS
        )
        # Halton's sequence spreads the number of steps evenly, up to the longest.
        bits = jnp.arange(16)
        share = ((((iteration + 1) >> bits) & 1) * 0.5 ** (bits + 1)).sum()
        log_duration = jnp.where(iteration < length, duration.log_duration, duration.log_average)
        longest = jnp.where(is_fitted, jnp.exp(log_duration) / step_size, self.early_steps)
        num_steps = jnp.clip(jnp.ceil(share * longest), 1, self.most_steps).astype(jnp.int32)
        return tuning._replace(num_steps=num_steps, own=WarmupPhase(is_fitted))


def _harmonic_mean(acceptance: jax.Array, is_sound: jax.Array) -> jax.Array:
    """Returns the harmonic mean of the sound chains' acceptance rates, times their share of all."""
    inverses = jnp.where(is_sound, 1 / acceptance, 0.0)
    return is_sound.mean() * is_sound.sum() / jnp.maximum(inverses.sum(), 1.0)


def _slope(
    metric: Metric, before: jax.Array, proposal: Proposal, acceptance: jax.Array
) -> jax.Array:
    """Returns the criterion's derivative by the duration, up to a constant factor.

    `before` and `proposal` have a row for each chain, which is weighted by its `acceptance` rate.
    """
    weights = acceptance / (acceptance.sum() + 1e-20)
    after, velocity = jax.tree.map(lambda x: jnp.where(weights[:, None] > 0, x, 0), proposal)
    start, end = metric.whiten(jnp.stack([before - before.mean(0), after - weights @ after]))
    slopes = ((end**2).sum(1) - (start**2).sum(1)) * (end * velocity).sum(1)
    return jnp.nan_to_num(weights @ jnp.where(weights > 0, slopes, 0), posinf=0, neginf=0)
