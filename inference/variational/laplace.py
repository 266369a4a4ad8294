"""Laplace's approximation: the Gaussian that matches the peak of the density."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probprim import Target

from ..results.fit import Fit
from . import approximating, implicit


def laplace(model: Callable, *, check: bool = True) -> Callable[..., Fit]:
    """Laplace's approximation on the unconstrained scale, as a function `(key, *args)`.

    The peak is the best of eight runs of L-BFGS. The result is exact for a Gaussian posterior
    (Tierney and Kadane 1986).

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
