"""Writes the named files into a folder, or with no names, all that this script knows.

    PYTHONPATH=tests python tests/inference/storage/write_files.py FOLDER [NAME ...]

While a version is not yet released, write its files again after each change to it. Write all of
them for its release. After that they are never written again: later releases must open them as
they are.
"""

import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from line import (
    COUNTS,
    OTHER_KERNELS,
    START,
    Line,
    X,
    Y,
    by_region,
    centred,
    groups,
    guide,
    levels,
    products,
    regression,
)
from moved import MODELS

from probprim import inference

KEY, SHORT = jax.random.key(0), {"num_chains": 2, "num_samples": 100}
FITS = {
    "full_rank": inference.laplace(regression),
    "mean_field": inference.vi(regression, inference.mean_field(), num_steps=400),
    "low_rank": inference.vi(regression, inference.low_rank(1), num_steps=400),
    "mixture": inference.pathfinder(regression, num_paths=2),
    "flow": inference.vi(regression, inference.flow(num_layers=1, width=2), num_steps=400),
    "custom": inference.vi(regression, inference.custom_guide(guide, START), num_steps=2000),
}
# For each file, a method and the arguments of its model.
RESULTS = {
    "posterior": (inference.mcmc(regression, **SHORT), X, Y),
    "particles": (inference.smc(regression, num_particles=100), X, Y),
    "labelled": (inference.mcmc(by_region, **SHORT), np.repeat(["east", "west"], 3), Y),
    "centred": (inference.mcmc(centred, **SHORT), X + 3, Y),
    "transported": (inference.mcmc(groups, **SHORT), COUNTS),
    "fit_transported": (inference.vi(groups), COUNTS),
    "fit_diagonal": (inference.vi(products),),
    "ensemble": (inference.mcmc(regression, inference.chees(), num_chains=8, num_samples=25), X, Y),
}
for name, method in FITS.items():
    RESULTS[f"fit_{name}"] = (method, X, Y)
for name, kernel in OTHER_KERNELS.items():
    RESULTS[name] = (inference.mcmc(levels, kernel, **SHORT), Y)
for name, model in MODELS.items():
    RESULTS[name] = (inference.mcmc(model, **SHORT),)
    RESULTS[f"fit_{name}"] = (inference.vi(model, inference.mean_field(), num_steps=400),)


def write_pilots(path):
    """Keeps the first checkpoint of a run, which it writes before its pilot chains have ended."""
    init = {"line": Line(0.0, 0.0)}
    pilots = inference.mcmc(regression, init=init, checkpoint_every=50, checkpoint=path, **SHORT)
    save, left = inference.Posterior.save, [True]
    with mock.patch.object(
        inference.Posterior, "save", lambda *x: left and left.pop() and save(*x)
    ):
        pilots(KEY, X, Y)


if __name__ == "__main__":
    warnings.simplefilter("ignore", inference.InferenceWarning)
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for name in sys.argv[2:] or [*RESULTS, "pilots"]:
        if name == "pilots":
            write_pilots(folder / "pilots.npz")
        else:
            method, *arguments = RESULTS[name]
            method(KEY, *arguments).save(folder / f"{name}.npz")
