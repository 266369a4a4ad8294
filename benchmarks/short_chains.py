"""Counts the gradients that each of 1,024 chains takes in turn, which is the wait on a GPU.

python benchmarks/short_chains.py [--samplers mams LAPS] [--problems banana ...]
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from results import figure, record

import probprim as pp
from probprim import inference
from probprim.inference.workbench.problems import Problem

NUM_CHAINS, NUM_DRAWS, SEEDS = 1024, 10, range(3)
LARGEST_ERROR = 0.01
# The gradients that LAPS may take before its accept step, and with it.
LAPS_STEPS, LAPS_TRAJECTORY = (500, 4500), 15


def squares(values: dict[str, Any], names: list[str], num_axes: int) -> Any:
    """Returns the square of each continuous coordinate, along a last axis."""
    arrays = (values[name] for name in names)
    return jnp.concatenate([x.reshape(*x.shape[:num_axes], -1) ** 2 for x in arrays], -1)


def error_of(problem: Problem, names: list[str], means: Any) -> Any:
    """Returns the largest squared error of a mean of x², over the variance of x²."""
    truth = np.asarray(squares(problem.reference, names, 1), float)[:, : means.shape[-1]]
    mean, variance = truth.mean(0), truth.var(0)
    if names == ["v", "x"]:  # No sample shows the moments of a funnel's mouth, so they are exact.
        mean[1:], variance[1:] = np.exp(4.5), 3 * np.exp(18) - np.exp(9)
    return ((np.asarray(means) - mean) ** 2 / variance).max(-1)


def ours(kernel: Callable, problem: Problem, target: pp.Target) -> list[str]:
    """Returns the median count, the largest error, and the number of runs that warned."""
    fit = inference.mcmc(problem.model, kernel(), num_chains=NUM_CHAINS, num_samples=NUM_DRAWS)
    names, counts, errors, num_warned = list(target.slices), [], [], 0
    for seed in SEEDS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", inference.InferenceWarning)
            posterior = fit(jax.random.key(seed))
        counts.append(posterior.num_gradients / NUM_CHAINS)
        errors.append(error_of(problem, names, squares(posterior.samples, names, 2).mean((0, 1))))
        num_warned += bool(caught)
    return [figure(np.median(counts)), f"{max(errors):.1g}", str(num_warned)]


def laps(problem: Problem, target: pp.Target) -> list[str]:
    """Returns the median count after which the mean of the last ten states stays accurate."""
    from blackjax.adaptation.laps import laps as run

    names, counts = list(target.slices), []
    for seed in SEEDS:
        info, cost, *_ = run(
            target.log_density,
            functools.partial(jax.random.uniform, shape=(target.size,), minval=-2, maxval=2),
            target.size,
            *LAPS_STEPS,
            NUM_CHAINS,
            Mesh(np.array(jax.devices()[:1]), ("chains",)),
            jax.random.key(seed),
            steps_per_sample=LAPS_TRAJECTORY,
            # It has room for no more of them than there are coordinates.
            observables_for_bias=lambda x: squares(target.constrain(x), names, 0)[: target.size],
            contract=lambda means: means,
        )
        first, second = (np.asarray(info[phase]["bias"]) for phase in ("phase_1", "phase_2"))
        spent = np.cumsum([1] * len(first) + [cost * LAPS_TRAJECTORY] * len(second))
        windows = np.lib.stride_tricks.sliding_window_view(np.r_[first, second], NUM_DRAWS, 0)
        is_wrong = ~(error_of(problem, names, windows.mean(-1)) < LARGEST_ERROR)
        last = np.flatnonzero(np.r_[True, is_wrong])[-1] + NUM_DRAWS - 1
        counts.append(spent[last] if last < len(spent) else np.inf)
    count = np.median(counts)
    return [figure(count) if np.isfinite(count) else f"over {sum(LAPS_STEPS):,}", "", ""]


SAMPLERS = {
    "mams": functools.partial(ours, inference.mams),
    "chees": functools.partial(ours, inference.chees),
    "LAPS": laps,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--problems", nargs="+", default=inference.problems.names())
    options = parser.parse_args()

    def row(name: str, sampler: str) -> list[str]:
        problem = inference.problems.get(name)
        target = pp.unconstrain(problem.model, discrete="sum")()
        return [name, sampler, *SAMPLERS[sampler](problem, target)]

    rows = (row(name, sampler) for name in options.problems for sampler in options.samplers)
    record(
        "short_chains", ["Problem", "Sampler", "Gradients", "Error", "Runs that warned"], rows, 2
    )
