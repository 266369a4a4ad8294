"""How memory grows with draws and refits, and how costs grow with rows and sites.

python benchmarks/scaling.py
"""

import functools
import multiprocessing
import tracemalloc
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import models
import numpy as np
import numpyro.distributions as dist
from densities import of_target, radon_data
from measure import peak_megabytes
from overheads import ratio, seconds
from problems import logistic_data
from results import note, record

import probprim as pp
from probprim import inference

SIZE = 1000


def in_new_process(fun: Callable, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fun, *args).result()


def peak_with_draws(num_samples: int) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    model = functools.partial(pp.sample, "x", dist.Normal(), sample_shape=SIZE)
    fit = inference.mcmc(model, inference.hmc(num_steps=2), num_warmup=100, num_samples=num_samples)
    return fit(jax.random.key(0)).samples["x"].nbytes / 2**20, peak_megabytes()


def peaks_over_refits() -> list[float]:
    warnings.simplefilter("ignore")
    fit, peaks = inference.mcmc(functools.partial(models.radon, pp), num_samples=200), []
    for seed in range(51):
        fit(jax.random.key(seed), radon_data(20_000, 20))
        peaks.append(peak_megabytes())
    return peaks


def with_sites(count: int) -> Callable:
    def model() -> None:
        x = 0.0
        for i in range(count):
            x = pp.sample(f"x{i}", dist.Normal(0.5 * x))

    return model


def with_rows(count: int) -> Callable:
    return functools.partial(models.logistic, pp, jax.device_put(logistic_data(count, 10)))


def growth(make: Callable[[int], Callable], small: int, count: int) -> list[str]:
    """At ten times the size: time and memory for a gradient, and time and memory for tracing."""
    pair = make(10 * small), make(small)
    loops = [of_target(pp.unconstrain(model)(), count, rewrites=True) for model in pair]
    analyses = [loop.func.memory_analysis() for loop in loops]
    memory = [one.temp_size_in_bytes + one.argument_size_in_bytes for one in analyses]

    def trace(model: Callable) -> None:
        jax.clear_caches()
        target = pp.unconstrain(model)()
        jax.make_jaxpr(jax.grad(target.log_density))(np.zeros(target.size, "f"))

    def traced_memory(model: Callable) -> int:
        tracemalloc.start()
        trace(model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    times = [min(seconds(functools.partial(trace, model)) for _ in range(2)) for model in pair]
    found = ratio(*loops, 11), *(a / b for a, b in (memory, times, map(traced_memory, pair)))
    return [f"{x:.1f}" for x in found]


def main() -> None:
    (few, low), (many, high) = (in_new_process(peak_with_draws, n) for n in (4000, 40_000))
    slope = (high - low) / (many - few)
    note("memory", "Peak", f"{slope:.2f} times the draws kept, plus {low - slope * few:.0f} MB")
    peaks = in_new_process(peaks_over_refits)
    note("memory", "Peak after 1 and 50 refits", f"{peaks[1]:.0f} and {peaks[50]:.0f} MB")
    cases = {
        "10,000 to 100,000 rows": (with_rows, 10_000, 20),
        "100,000 to 1,000,000 rows": (with_rows, 100_000, 5),
        "30 to 300 sites": (with_sites, 30, 5000),
    }
    header = ["Growth", "Gradient, time", "Gradient, memory", "Tracing, time", "Tracing, memory"]
    record("scaling", header, ([name, *growth(*case)] for name, case in cases.items()))


if __name__ == "__main__":
    main()
