"""The time and memory of a gradient, as the groups or the steps of a chain grow.

python benchmarks/structures.py
"""

import functools
import time
from collections.abc import Callable

import hierarchies
import jax
import numpy as np
from results import figure, record

import probprim as pp
from probprim.inference.runtime.precompute import precomputed
from probprim.inference.runtime.programs import compile_ahead

SIZES, REPEATS = (1000, 10_000, 100_000), 20


def groups(size: int) -> tuple[Callable, dict, list[str]]:
    x, y = np.random.default_rng(0).normal(size=(2, 5 * size))
    county = np.arange(5 * size) % size + 1
    data = {"J": size, "county_idx": county, "floor_measure": x, "log_radon": y}
    return hierarchies.radon_slopes, data, ["a", "b", "mu_a", "mu_b"]


def chain(size: int) -> tuple[Callable, dict, list[str]]:
    x, w, y = np.random.default_rng(0).normal(size=(3, size))
    data = {"n": size, "x": x, "w": w, "y": y}
    return hierarchies.drivers, data, ["beta", "month", "start", "level"]


def descend(target: pp.Target, x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(
        0, REPEATS, lambda _, x: x + 1e-12 * jax.grad(target.log_density)(x), x
    )


def cost(target: pp.Target) -> str:
    ready, x = precomputed(target)[1](), np.full(target.size, 0.1)
    with pp.compiler("xla"):  # It reports a program's working memory.
        program, seconds = compile_ahead(descend, (), (ready, x), hot=True, is_alone=False), []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(program(ready, x))
        seconds.append(time.perf_counter() - start)
    megabytes = program.executable.result().memory_analysis().temp_size_in_bytes / 2**20
    return f"{figure(1000 * min(seconds) / REPEATS)} ms, {figure(megabytes)} MB"


def row(make: Callable, is_marginal: bool) -> list[str]:
    cells = [f"{make.__name__}, {'`marginalize`' if is_marginal else 'transported'}"]
    for size in SIZES:
        model, data, names = make(size)
        model = functools.partial(model, hierarchies.Centred(pp))
        target = pp.unconstrain(pp.marginalize(model, names) if is_marginal else model)(data)
        target = target.reparameterize()
        cells.append(
            cost(target) if is_marginal or target.reparameterization else "not transported"
        )
    return cells


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rows = (row(make, is_marginal) for make in (groups, chain) for is_marginal in (False, True))
    record("structures", ["Structure", *(f"{size:,}" for size in SIZES)], rows)
