"""Judges `vi` on a hard posterior, against the reference that speed.py has found for it."""

import warnings
from pathlib import Path

import jax
import measure
import numpy as np
from agreement import Moments
from problems import EVERY_PROBLEM
from results import record

import probprim as pp
from probprim import inference


def save(posterior: str, reference: Moments, root: Path) -> None:
    """The errors are the worst of any quantity, in the reference's standard deviations."""
    problem = EVERY_PROBLEM[posterior]
    data = problem.data(root)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = inference.vi(problem.program(pp))(jax.random.key(0), data)
    draws = fit.sample(jax.random.key(1), 4000)
    sites = sorted(measure.reported(posterior, root, data))
    flat = np.hstack([np.reshape(draws[site], (4000, -1)) for site in sites])
    sds = np.sqrt(reference.variances)
    errors = np.abs([(flat.mean(0) - reference.means) / sds, flat.std(0) / sds - 1]).max(1)
    has_warned = any(x.category is pp.InferenceWarning for x in caught)
    row = [problem.model, *(f"{x:.2f}" for x in errors), "yes" if has_warned else "no"]
    record("hard_vi", ["Posterior", "Error of a mean", "Error of a deviation", "Warns"], [row])
