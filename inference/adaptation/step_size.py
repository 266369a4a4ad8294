"""Tunes the step size by dual averaging, towards a target acceptance rate.

The log step size is set in proportion to the mean error in the acceptance rate so far, with a gain
that grows, which drives that mean to zero (Hoffman and Gelman 2014). Those step sizes are noisy, so
the draws are made with a weighted average of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probprim._util.errors import usage_error

from ..runtime.arrays import select
from ..storage.records import record

# Divergences never push the share of rejections that a chain aims at below this. It is a judgement:
# a lower floor makes steps very short, and a higher one leaves more divergences.
_FEWEST_REJECTIONS = 0.02


def acceptance_error(target_acceptance: float | None, info: dict[str, Any]) -> jax.Array | None:
    """Returns the target acceptance rate less the one in `info`, or None if there is no target."""
    if target_acceptance is None:
        return None
    if "acceptance_rate" not in info:
        raise usage_error(
            'the kernel has a target_acceptance, but its info has no "acceptance_rate".',
            "Report one from `step`, or leave target_acceptance as None.",
        )
    return target_acceptance - jnp.nan_to_num(info["acceptance_rate"] * 1.0)


def more_cautious(target_acceptance: Any, num_diverged: Any, count: Any) -> jax.Array:
    """Returns the acceptance rate to aim at after `num_diverged` of `count` transitions diverged.

    Each divergence halves the rejections that are allowed, down to a floor, since a step that suits
    the bulk of a posterior with varying curvature is too long for its tail. But divergences in over
    a fifth of the transitions come from a hard wall, which no step is short enough for.
    """
    is_wall = 5 * num_diverged > count + 25
    allowed = (1 - target_acceptance) * 0.5 ** jnp.where(is_wall, 0, num_diverged)
    return 1 - jnp.maximum(allowed, jnp.minimum(1 - target_acceptance, _FEWEST_REJECTIONS))


def first_step_size(target_acceptance: float | None, size: int) -> float:
    """Returns the step size with which warm-up begins, or 1 for a kernel that tunes none.

    The best step of Hamiltonian Monte Carlo shrinks with the fourth root of the `size`.
    """
    return 1.0 if target_acceptance is None else 0.5 * size**-0.25


@record("dual_averaging")
class DualAveraging(NamedTuple):
    """The state of Nesterov's dual averaging of the log step size.

    The scheme begins with the constants of Hoffman and Gelman (2014), and later reacts more slowly.
    A step that shrinks at once in every narrow place would hide the divergences that its average
    goes on to cause there.

    Attributes:
        centre: The log step size towards which the others are shrunk.
        error: The mean so far of the target acceptance rate less the one seen.
        log_step: The log of the next step size of warm-up.
        log_average: A weighted mean of `log_step`, which counts as one of `num_averaged` values.
    """

    centre: jax.Array
    error: jax.Array
    num_updates: jax.Array
    log_step: jax.Array
    log_average: jax.Array
    num_averaged: jax.Array

    @staticmethod
    def around(log_step: jax.Array) -> "DualAveraging":
        """Returns a state that has learnt nothing, and is centred on `log_step`."""
        zero = jnp.zeros(())
        return DualAveraging(log_step, zero, zero, log_step, log_step, zero)

    def update(self, acceptance_error: jax.Array) -> "DualAveraging":
        count, num_averaged = self.num_updates + 1, self.num_averaged + 1
        error = self.error + (acceptance_error - self.error) / (count + 10)
        damping = 0.05 * jnp.clip(count / 40, 1, 4)
        log_step = jnp.clip(self.centre - error * jnp.sqrt(count) / damping, -60.0, 5.0)
        log_average = self.log_average + num_averaged**-0.75 * (log_step - self.log_average)
        return DualAveraging(self.centre, error, count, log_step, log_average, num_averaged)

    def step_size(self, is_warming: jax.Array) -> jax.Array:
        """Returns the latest step size during warm-up, and the averaged one after it."""
        return jnp.exp(jnp.where(is_warming, self.log_step, self.log_average))

    def after_fit(self, is_early: jax.Array) -> "DualAveraging":
        """Returns the state with which to go on once the metric has been fitted again.

        An early fit changes the metric so much that tuning starts afresh. After a later one, the
        average counts for ten updates at most, so that it soon follows the new metric.
        """
        forgetful = self._replace(num_averaged=jnp.minimum(self.num_averaged, 10.0))
        return select(is_early, DualAveraging.around(self.log_average), forgetful)
