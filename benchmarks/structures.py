"""The time and memory of a gradient, as the groups or the steps of a chain grow.

python benchmarks/structures.py
"""

import functools
import time
from collections.abc import Callable

import hierarchies
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import unseen
from results import figure, record

import probprim as pp
from probprim.inference.runtime.precompute import precomputed
from probprim.inference.runtime.programs import compile_ahead

SIZES, REPEATS = (1000, 10_000, 100_000), 20


def written(model: Callable, data: dict) -> Callable:
    return functools.partial(model, hierarchies.Centred(pp), data)


def groups(size: int) -> Callable:
    x, y = np.random.default_rng(0).normal(size=(2, 5 * size))
    county = np.arange(5 * size) % size + 1
    data = {"J": size, "county_idx": county, "floor_measure": x, "log_radon": y}
    return written(hierarchies.radon_slopes, data)


def chain(size: int) -> Callable:
    x, w, y = np.random.default_rng(0).normal(size=(3, size))
    return written(hierarchies.drivers, {"n": size, "x": x, "w": w, "y": y})


def crossed(size: int) -> Callable:
    rng = np.random.default_rng(0)
    user, item, y = (rng.integers(n, size=5 * size) for n in (size, size // 5, 2))

    def model() -> None:
        logits = unseen.normals("user", 0, unseen.scale("of_users"), size)[user]
        logits += unseen.normals("item", 0, unseen.scale("of_items"), size // 5)[item]
        pp.sample("y", dist.Bernoulli(logits=unseen.normals("a", 0, 1) + logits), obs=y)

    return model


def nested_counts(size: int) -> Callable:
    y, parent = np.random.default_rng(0).poisson(3, size), np.arange(size) // 10

    def model() -> None:
        parents = unseen.normals("parent", 0, unseen.scale("of_parents"), size // 10)
        rates = unseen.normals("log_rate", parents[parent], unseen.scale("spread"), size)
        pp.sample("y", dist.Poisson(jnp.exp(rates)), obs=y)

    return model


def series_of_counts(size: int) -> Callable:
    y = np.random.default_rng(0).poisson(3, size)

    def model() -> None:
        rates = pp.sample("log_rate", dist.GaussianRandomWalk(unseen.scale("drift"), size))
        pp.sample("y", dist.Poisson(jnp.exp(rates)), obs=y)

    return model


def descend(repeats: int, target: pp.Target, x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(
        0, repeats, lambda _, x: x + 1e-12 * jax.grad(target.log_density)(x), x
    )


def cost(target: pp.Target, repeats: int) -> tuple[float, float]:
    """Returns the milliseconds and the megabytes of a gradient."""
    ready, x = precomputed(target)[1](), np.full(target.size, 0.1)
    with pp.compiler("xla"):  # It reports a program's working memory.
        program, seconds = (
            compile_ahead(descend, (repeats,), (ready, x), hot=True, is_alone=False),
            [],
        )
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(program(ready, x))
        seconds.append(time.perf_counter() - start)
    megabytes = program.executable.result().memory_analysis().temp_size_in_bytes / 2**20
    return 1000 * min(seconds) / repeats, megabytes


def row(make: Callable, form: str) -> list[str]:
    cells = []
    for size in SIZES:
        if form == "Laplace":
            target = pp.unconstrain(pp.marginalize(make(10 * size), method="laplace"))()
        else:
            target = pp.unconstrain(make(size))()
            if form != "as written":
                target = target.reparameterize(form=form)
                assert target.reparameterization is not None
        cells.append(cost(target, 1 if form == "Laplace" else REPEATS))
    growth = np.divide(cells[-1], cells[-2])
    name = f"{make.__name__.replace('_', ' ')}, {form}"
    first = SIZES[0] * (10 if form == "Laplace" else 1)
    return [
        name,
        f"{first:,}",
        *(figure(x[0]) for x in cells),
        figure(cells[-1][1]),
        *map(figure, growth),
    ]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    cases = [(make, form) for make in (groups, chain) for form in ("full", "collapsed")]
    cases += [(crossed, "tied"), (crossed, "as written")]
    cases += [(nested_counts, "Laplace"), (series_of_counts, "Laplace")]
    header = ["Structure", "Size", "ms", "ms at 10 times", "ms at 100 times", "MB at 100 times"]
    header += ["Last growth in time", "Last growth in memory"]
    record("structures", header, (row(*case) for case in cases))
