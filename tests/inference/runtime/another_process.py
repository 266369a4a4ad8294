"""Run by test_stopping.py: resumes the checkpoints in a folder, and dies while saving."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
from line import X, Y, regression

import probprim as pp
from probprim import inference

jax.config.update("jax_disable_most_optimizations", True)
folder, resume = Path(sys.argv[1]), inference.resume(regression, num_samples=None)
for name in sys.argv[2:]:
    loaded = inference.load(folder / name)
    resume(loaded, X, Y).save(folder / name)
try:
    resume(loaded, X, Y + 1e-6)
except pp.ModelError:
    np.lib.format.write_array = lambda *_, **__: os._exit(9)  # As abrupt as a kill.
    loaded.save(folder / name)
