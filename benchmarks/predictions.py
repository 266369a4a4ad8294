"""The peak memory and the time of `predict` and `to_arviz`, on many rows and on few.

python benchmarks/predictions.py [CALL ...]
"""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from results import figure, record

import probprim as pp
from probprim import inference

KEY = jax.random.key(0)
NUM_GROUPS = 20
SIZES = [(50_000, 4000), (500_000, 400)]


def regression(x: np.ndarray, group: np.ndarray, y: np.ndarray) -> None:
    level = pp.sample("level", dist.Normal(0, 5), sample_shape=NUM_GROUPS)
    slope, noise = pp.sample("slope", dist.Normal(0, 5)), pp.sample("noise", dist.LogNormal())
    pp.sample("y", dist.Normal(level[group] + slope * x, noise), obs=y)


def table(num_rows: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=num_rows), np.arange(num_rows) % NUM_GROUPS
    return x, group, 0.1 * group + 2 * x + rng.normal(size=num_rows)


def arrays_of(data: Any) -> list[np.ndarray]:
    groups = ("posterior", "log_likelihood", "posterior_predictive")
    return [x.values for name in groups if name in data for x in data[name].data_vars.values()]


def prepared(call: str, num_rows: int, num_draws: int) -> Callable[[], Any]:
    """Fits the model, and returns the call that is to be measured."""
    warnings.simplefilter("ignore")
    data = table(num_rows)
    if call.startswith("to_arviz"):
        import arviz  # noqa: F401  Its import is no part of the call.

        fit = inference.laplace(regression)(KEY, *data)
        key = KEY if "predictive" in call else None
        return lambda: arrays_of(fit.to_arviz(n=num_draws, predictive=key))
    samples = inference.laplace(regression)(KEY, *table(1000)).sample(KEY, num_draws)
    predict = pp.predict(regression, **({"expected": True} if "expected" in call else {}))
    return lambda: jax.block_until_ready(predict(KEY, samples, *data))


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def large(call: str, num_rows: int, num_draws: int) -> list[str]:
    """The first call of a process. Its peak is counted from the memory in use before it."""
    run = prepared(call, num_rows, num_draws)
    if sys.platform == "linux":  # The fit's own peak would hide a part of the call's.
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    before, start = peak_bytes(), time.perf_counter()
    size = sum(x.nbytes for x in jax.tree.leaves(run()))
    seconds, peak = time.perf_counter() - start, peak_bytes() - before
    return [f"{size / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{peak / size:.2f}", figure(seconds)]


def small() -> list[str]:
    run, times = prepared("predict", 100, 100), []
    for _ in range(51):
        start = time.process_time()
        run()
        times.append(1000 * (time.process_time() - start))
    return [figure(times[0]), figure(min(times))]


def in_new_process(fun: Callable, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fun, *args).result()


def main() -> None:
    calls = sys.argv[1:] or ["predict", "predict, expected", "to_arviz", "to_arviz, predictive"]
    header = ["Call", "Rows", "Draws", "Result, GB", "Peak, GB", "Peak / result", "Time, s"]
    rows = (
        [call, f"{size[0]:,}", f"{size[1]:,}", *in_new_process(large, call, *size)]
        for call in calls
        for size in SIZES
    )
    record("predictions", header, rows, keys=3)
    header = ["Call", "First, ms", "Repeated, ms"]
    record("predictions_small", header, [["100 rows, 100 draws", *in_new_process(small)]])


if __name__ == "__main__":
    main()
