"""Run by test_vectorised.py, with the coordinator's address, a number, a folder and a task."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

address, number, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

import numpyro.distributions as dist  # noqa: E402

import probprim as pp  # noqa: E402
from probprim import inference  # noqa: E402
from probprim.inference.runtime.checkpoints import Checkpoints  # noqa: E402


def regression(x, y):
    pp.sample("y", dist.Normal(x @ pp.sample("b", dist.Normal(), sample_shape=2)), obs=y)


def write_or_die(self, result, write=Checkpoints.write):
    if number == 1 and result.state.num_owed <= 100:
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, result)


key, data = jax.random.key(0), np.load(folder / "data.npz")
options = {"kernel": inference.mala(), "num_chains": 3, "num_warmup": 150, "num_samples": 250}
saving = {"checkpoint": folder / "run", "checkpoint_every": 50}
if sys.argv[4] == "start":
    options["devices"] = jax.devices()
    whole = inference.mcmc(regression, **options)(key, data["x"], data["y"])
    if number == 0:
        np.save(folder / "whole.npy", whole.samples["b"])
    Checkpoints.write = write_or_die
    inference.mcmc(regression, **options, **saving)(key, data["x"], data["y"])
    sys.exit("The second process should have been killed.")

finish = inference.resume(regression, num_samples=None, **saving)
by_chains = finish(inference.load(folder / "run"), data["x"], data["y"])
rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
halves = (np.split(data[name].astype("f"), 2)[number] for name in "xy")
sharded = [jax.make_array_from_process_local_data(rows, half) for half in halves]
by_rows = inference.mcmc(regression, **options)(key, *sharded)
np.savez(folder / f"{number}.npz", chains=by_chains.samples["b"], rows=by_rows.samples["b"])
