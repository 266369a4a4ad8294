"""Vectorised chains beside NumPyro's, in ESS per second. It needs only JAX and NumPyro.

python benchmarks/gpu.py
"""

import argparse
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import agreement
import jax
import jax.numpy as jnp
import models
import numpy as np
from contenders import numpyro_chain
from problems import Problem, logistic_data
from tables import figure, print_table

import probprim as pp
from probprim import inference

NUM_SAMPLES = 1000


def response_data(num_items: int = 20, num_people: int = 100) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    a, b = rng.lognormal(0, 0.5, (num_items, 1)), rng.normal(size=(num_items, 1))
    logits = a * (rng.normal(size=num_people) - b)
    return {"I": num_items, "J": num_people, "y": (rng.logistic(size=logits.shape) < logits) * 1}


def correlated_logistic_data() -> dict[str, Any]:
    data = logistic_data(1000, 25)
    return data | {"X": data["X"] + 0.5 * data["X"][:, :1]}


PROBLEMS = {
    "logistic": Problem("logistic", correlated_logistic_data),
    "irt_2pl": Problem("irt_2pl", response_data),
}


def ours(kernel: Callable, problem: Problem, num_chains: int) -> Callable:
    model, data = functools.partial(getattr(models, problem.model), pp), problem.source()
    options = {"num_chains": num_chains, "num_samples": NUM_SAMPLES, "progress": False}
    fit = inference.mcmc(model, kernel(), devices=jax.devices()[:1], **options)
    return lambda key: fit(key, data).samples


def numpyro(problem: Problem, num_chains: int) -> Callable:
    """Its vectorised NUTS, in one program so that it is compiled once."""
    data = {name: jnp.asarray(x) if np.ndim(x) else x for name, x in problem.source().items()}
    chains = jax.vmap(lambda key: numpyro_chain(problem, dense=False)(key, data)[0])
    return jax.jit(lambda key: chains(jax.random.split(key, num_chains)))


SAMPLERS = {
    "NumPyro": numpyro,
    "nuts": functools.partial(ours, inference.nuts),
    "chees": functools.partial(ours, inference.chees),
    "mams": functools.partial(ours, inference.mams),
}


def measure(fit: Callable) -> tuple[float, agreement.Moments]:
    jax.block_until_ready(fit(jax.random.key(0)))
    start = time.perf_counter()
    samples = jax.block_until_ready(fit(jax.random.key(1)))
    seconds = time.perf_counter() - start
    found = agreement.moments(samples)
    return found.ess / seconds, found


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for name, bits, num_chains in itertools.product(options.problems, options.bits, options.chains):
        jax.config.update("jax_enable_x64", bits == 64)
        results = [measure(make(PROBLEMS[name], num_chains)) for make in SAMPLERS.values()]
        cells = [
            figure(speed) + ("" if agreement.agrees(found, results[0][1]) else " (disagrees)")
            for speed, found in results
        ]
        yield [
            name,
            f"float{bits}",
            f"{num_chains:,}",
            *cells,
            figure(results[1][0] / results[0][0]),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--chains", nargs="+", type=int, default=[4, 1024])
    parser.add_argument("--bits", nargs="+", type=int, choices=[32, 64], default=[32, 64])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print_table(["ESS/s", "Precision", "Chains", *SAMPLERS, "nuts over NumPyro"], rows(options))


if __name__ == "__main__":
    main()
