"""Times each call that users make, just after they have changed the structure of their model.

python benchmarks/edits.py [--against CHECKOUT]
"""

import argparse
import functools
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import measure
import numpy as np
import numpyro.distributions as dist
from results import figure, record

import probprim as pp
from probprim import inference

NUM_ROWS, NUM_GROUPS = 200, 12
# The first version only warms the process, as the earlier cells of a notebook have.
NUM_VERSIONS = 4


def regression(version: int, x: Any, group: Any, y: Any = None) -> None:
    """Each version has one more power of x, and every other one has heavy tails."""
    mean = pp.sample("intercept", dist.Normal(0, 5))
    for power in range(1, version + 2):
        mean += pp.sample(f"slope{power}", dist.Normal()) * x**power
    noise = functools.partial(dist.StudentT, 5) if version % 2 else dist.Normal
    pp.sample("y", noise(mean, pp.sample("sigma", dist.HalfNormal(2))), obs=y)


def hierarchy(version: int, x: Any, group: Any, y: Any = None) -> None:
    """This has counts, with an effect for each group. Each version has one more power of x."""
    mu, tau = pp.sample("mu", dist.Normal()), pp.sample("tau", dist.HalfNormal(1))
    log_rate = pp.sample("effect", dist.Normal(mu, tau), sample_shape=NUM_GROUPS)[group]
    for power in range(1, version + 2):
        log_rate += pp.sample(f"slope{power}", dist.Normal(0, 0.5)) * x**power
    pp.sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)


def seconds_after_edits(call: str, family: Callable) -> float:
    """Returns the median over the versions. Only `call` is timed, and not the fit that it needs."""
    warnings.simplefilter("ignore")
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, group = rng.uniform(-1, 1, NUM_ROWS), rng.integers(NUM_GROUPS, size=NUM_ROWS)
    data = (x, group, rng.poisson(np.exp(1 + x / 2 + rng.normal(0, 0.5, NUM_GROUPS)[group])))
    times = []
    for version in range(NUM_VERSIONS):
        model = functools.partial(family, version)
        fit = functools.partial(inference.mcmc(model, progress=False), key, *data)
        draws = fit().samples if call == "predict" else None
        start = time.perf_counter()
        if call == "trace":
            result = pp.trace(model)(key, *data).values
        elif call == "predict":
            result = pp.predict(model)(key, draws, x, group)
        elif call == "mcmc":
            result = str(fit().summary())
        elif call == "vi":
            result = inference.vi(model, progress=False)(key, *data).elbo
        else:
            result = inference.smc(model, num_particles=1000)(key, *data).log_evidence
        jax.block_until_ready(result)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def in_new_process(call: str, family: Callable, checkout: Path | None = None) -> float:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool, measure.importing_from(checkout):
        return pool.submit(seconds_after_edits, call, family).result()


def main() -> None:
    calls, families = ["trace", "predict", "mcmc", "vi", "smc"], [regression, hierarchy]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", nargs="+", choices=calls, default=calls)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="run it in turn with ours")
    options = parser.parse_args()

    def cell(call: str, family: Callable) -> str:
        seconds = in_new_process(call, family)
        if options.against:
            gain = in_new_process(call, family, options.against) / seconds
            print(f"{call} of the {family.__name__}: {gain:.1f} times sooner than in the checkout")
        return figure(seconds)

    rows = ([f"`{call}`", *(cell(call, family) for family in families)] for call in options.calls)
    record("edits", ["Call", "A regression, s", "A hierarchy of counts, s"], rows)


if __name__ == "__main__":
    main()
