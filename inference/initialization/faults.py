"""Finds the site to blame when no chain can start."""

import collections

import jax
import numpy as np

from probprim import ModelError, Target
from probprim._util.errors import usage_error

_USE_INIT = " If only a small region is allowed, give a point in it as init=."


def explain_failure(
    target: Target, points: np.ndarray, is_given: bool, who: str = "MCMC"
) -> ModelError:
    faults = collections.Counter(_first_fault(target, x) for x in points[:4])
    name, what = faults.most_common(1)[0][0]
    where = "at the values in init" if is_given else "at any point that was tried"
    remedies = {
        "log density": "Check that its data lie in its support and that its parameters are valid",
        "gradient": "Look before it for a root, log or norm at 0, or a NaN that jnp.where hides",
    }
    if name is None:
        return usage_error(
            f"{who} cannot start: the {what} is not finite {where}.", "Try another init=."
        )
    return ModelError(
        f"{who} cannot start: the {what} of site {name!r} is not finite {where}.",
        target.sources[name],
        f"{remedies[what]}." + _USE_INIT * (who == "MCMC"),
    )


def _first_fault(target: Target, x: np.ndarray) -> tuple[str | None, str]:
    log_probs = target.trace(x).log_probs
    names = [name for name in target.sources if name in log_probs]
    for name in names:
        if not np.isfinite(log_probs[name]).all():
            return name, "log density"
    for name in names:
        gradient = jax.grad(lambda x, name=name: target.trace(x).log_probs[name].sum())(x)
        if not np.isfinite(gradient).all():
            return name, "gradient"
    return None, "log density"
