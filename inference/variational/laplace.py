"""Laplace's approximation: the Gaussian that matches the peak of the density.

Around its peak, the log density is a quadratic to second order. The Gaussian with that mean and
curvature is exact for a Gaussian posterior, and close where the data fix every latent well.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probprim import Target

from ..results.fit import Fit
from . import approximating, implicit


def laplace(model: Callable, *, check: bool = True) -> Callable[..., Fit]:
    """Returns a function `(key, *args)` that fits Laplace's approximation.

    It lies on the unconstrained scale, at the best peak of eight runs of L-BFGS. The result is
    exact for a Gaussian posterior (Tierney and Kadane 1986).

    >>> fit = inference.laplace(lambda: pp.sample("x", dist.Normal(3, 2)))(jax.random.key(0))
    >>> round(float(fit.params.loc[0]), 3), round(float(fit.params.scale_tril[0, 0]), 3)
    (3.0, 2.0)
    """
    remedy = "No peak was found, as happens in a funnel. Use a non-centred model, or inference.vi."
    return approximating.method(model, check, _fit, remedy, implicit.follow_peak)


def _fit(target: Target, seed: jax.Array) -> approximating.Outcome:
    mode = approximating.find_mode(target, seed, is_dense=True)
    no_losses: Any = np.zeros(0, mode.point.position.dtype)
    outcome = approximating.Outcome(mode.dense, no_losses, mode.is_peak, mode.num_gradients)
    return approximating.with_other_mode(
        target, approximating.assessed(target, outcome, seed), mode, seed
    )
