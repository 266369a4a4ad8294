"""Writes a file of each kind into a folder, for a new version of the format.

Files of earlier versions are never written again: later releases must open them as they are.
Run it with tests/ on PYTHONPATH.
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
    groups,
    guide,
    levels,
    regression,
)

from probprim import inference

FITS = {
    "full_rank": inference.laplace(regression),
    "mean_field": inference.vi(regression, inference.mean_field(), num_steps=400),
    "low_rank": inference.vi(regression, inference.low_rank(1), num_steps=400),
    "mixture": inference.pathfinder(regression, num_paths=2),
    "flow": inference.vi(regression, inference.flow(num_layers=1, width=2), num_steps=400),
    "custom": inference.vi(regression, inference.custom_guide(guide, START), num_steps=2000),
}
PARTICLES = inference.smc(regression, num_particles=100)

if __name__ == "__main__":
    warnings.simplefilter("ignore", inference.InferenceWarning)
    folder, arguments = Path(sys.argv[1]), (jax.random.key(0), X, Y)
    folder.mkdir()
    for name, method in FITS.items():
        method(*arguments).save(folder / f"fit_{name}.npz")
    PARTICLES(*arguments).save(folder / "particles.npz")
    short = {"num_chains": 2, "num_samples": 100}
    inference.mcmc(regression, **short)(*arguments).save(folder / "posterior.npz")
    regions = np.repeat(["east", "west"], 3)
    inference.mcmc(by_region, **short)(arguments[0], regions, Y).save(folder / "labelled.npz")
    inference.mcmc(groups, **short)(arguments[0], COUNTS).save(folder / "transported.npz")
    inference.vi(groups)(arguments[0], COUNTS).save(folder / "fit_transported.npz")
    ensemble = inference.mcmc(regression, inference.chees(), num_chains=8, num_samples=25)
    ensemble(*arguments).save(folder / "ensemble.npz")
    for name, kernel in OTHER_KERNELS.items():
        inference.mcmc(levels, kernel, **short)(arguments[0], Y).save(folder / f"{name}.npz")
    pilots = inference.mcmc(
        regression,
        init={"line": Line(0.0, 0.0)},
        checkpoint_every=50,
        checkpoint=folder / "pilots.npz",
        **short,
    )
    save, left = inference.Posterior.save, [True]
    with mock.patch.object(
        inference.Posterior, "save", lambda *x: left and left.pop() and save(*x)
    ):
        pilots(*arguments)
