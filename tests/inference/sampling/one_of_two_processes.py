"""Run by test_vectorised.py, with the coordinator's address, this process's number and a folder."""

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


def regression(x, y):
    pp.sample("y", dist.Normal(x @ pp.sample("b", dist.Normal(), sample_shape=2)), obs=y)


key, data = jax.random.key(0), np.load(folder / "data.npz")
options = {"kernel": inference.mala(), "num_chains": 3, "num_warmup": 150, "num_samples": 250}
rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
halves = (np.split(data[name].astype("f"), 2)[number] for name in "xy")
sharded = [jax.make_array_from_process_local_data(rows, half) for half in halves]
by_chains = inference.mcmc(regression, devices=jax.devices(), **options)(key, data["x"], data["y"])
by_rows = inference.mcmc(regression, **options)(key, *sharded)
np.savez(folder / f"{number}.npz", chains=by_chains.samples["b"], rows=by_rows.samples["b"])
