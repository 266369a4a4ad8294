"""Ensemble adaptation: many vectorised chains learn one metric and one step size.

Each chain first finds its own way, with its own scales. After that the chains' latest draws are a
better sample than any one chain's past. The code is written for one chain, and reaches the others
by collectives over the `vmap` axis named `CHAINS`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import Target

from ..runtime.arrays import select
from ..runtime.point import Point
from ..storage.records import record
from . import metric
from .metric import Metric
from .step_size import DualAveraging
from .tuning import NEVER, Tuning
from .windows import Adaptation, Warmup

# The name of the `vmap` axis along which an ensemble's chains lie.
CHAINS = "probprim_chains"
# The most draws to which a dense shared metric is fitted, a round choice of eight for each
# coordinate at `metric.LARGEST_DENSE_METRIC`. Fewer give a noisier metric, and more a slower fit.
_DENSE_ROWS = 1024


@record("ensemble")
class EnsembleState(NamedTuple):
    """What all the chains share: a metric, and whether it has been fitted to them yet."""

    metric: Metric
    is_fitted: jax.Array
    own: Any = None  # A record that a subclass adds.


@dataclass(frozen=True)
class EnsembleAdaptation(Adaptation):
    """An adaptation whose chains tune themselves early in warm-up, and then share a metric."""

    is_ensemble = True
    memory = 32  # Many chains supply the draws for a fit, so each keeps few.

    def init(
        self, target: Target, start: Point, length: jax.Array, target_acceptance: float | None
    ) -> Warmup:
        warmup = super().init(target, start, length, target_acceptance)
        shared = EnsembleState(metric.diagonal(jnp.ones(target.size)), jnp.array(False))
        next_fit = jnp.where(length > 0, jnp.minimum(warmup.next_fit, length), NEVER)
        return warmup._replace(next_fit=next_fit, shared=shared)

    def refit(self, warmup: Warmup) -> Warmup:
        """Fits each chain's own scales early in warm-up, and the shared metric after that.

        The last call is due when warm-up ends. It fits nothing, and gives every chain the geometric
        mean of their step sizes.
        """
        is_last = warmup.next_fit == warmup.length
        alone = super().refit(warmup)
        alone = alone._replace(
            next_fit=jnp.minimum(lax.pmax(alone.next_fit, CHAINS), warmup.length)
        )
        is_shared = lax.pmax((~warmup.is_fit_early & ~is_last).astype(int), CHAINS) > 0
        fitted = lax.cond(is_shared, lambda: _share_metric(warmup, alone), lambda: alone)
        step = warmup.step._replace(log_average=lax.pmean(warmup.step.log_average, CHAINS))
        agreed = warmup._replace(next_fit=jnp.int32(NEVER), step=step, shared=fitted.shared)
        return select(is_last, agreed, fitted)

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        shared = warmup.shared.metric._replace(scales=warmup.metric.scales)
        return super().tuning(warmup, iteration)._replace(metric=shared)


def fit_to_chains(
    warmup: Warmup, previous: Metric, order: jax.Array, num_used: Any, is_moving: Any
) -> Metric:
    """Returns the metric for the latest draws of the first `num_used` chains in this `order`.

    If the ensemble `is_moving`, only the very last draw of each chain counts.
    """
    count, size = len(order), warmup.draws.shape[-1]
    wanted = metric.most_rows(size, _DENSE_ROWS)
    depth = min(-(-wanted // count), warmup.memory - 1)
    latest = lax.all_gather(warmup.newest_first(depth), CHAINS, axis=2)[:, :, order]
    num_stored = jnp.where(is_moving, 1, jnp.minimum(lax.pmin(warmup.num_stored, CHAINS), depth))
    rows = latest.reshape(2, depth * count, size)[:, :wanted]
    return metric.fit(rows, jnp.minimum(num_used * num_stored, wanted), previous)


def _share_metric(before: Warmup, alone: Warmup) -> Warmup:
    """Returns `alone` with one metric that is fitted to all the chains' latest draws.

    `before` is a chain's warm-up before its own fit, and `alone` is the same after that fit.
    """
    count, shared = lax.axis_size(CHAINS), before.shared
    typical = jnp.exp(lax.pmean(jnp.log(before.metric.scales), CHAINS))
    previous = shared.metric._replace(scales=typical)
    fitted = fit_to_chains(before, previous, jnp.arange(count), count, False)
    afresh = DualAveraging.around(lax.pmean(alone.step.log_average, CHAINS))
    return alone._replace(
        metric=alone.metric._replace(scales=fitted.scales),
        step=select(shared.is_fitted, alone.step, afresh),
        shared=shared._replace(metric=fitted, is_fitted=jnp.array(True)),
    )
