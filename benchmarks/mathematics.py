"""Times `expectation` and its kin, at 1,000 rows and at a hundred times that.

python benchmarks/mathematics.py
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from results import figure, record

import probprim as pp

KEY = jax.random.key(0)


def flags(y: Any) -> jax.Array:
    return ((pp.sample("z", dist.Bernoulli(logits=y)) - y) ** 2).sum()


def walk(y: Any) -> jax.Array:
    return jnp.exp(jnp.cumsum(0.01 * pp.sample("x", dist.Normal(), sample_shape=len(y))))


def scaled(y: Any) -> None:
    x = pp.sample("x", dist.Normal(), sample_shape=len(y))
    pp.deterministic("y", jnp.exp(pp.sample("scale", dist.HalfNormal()) * x))


def mixture(y: Any, shift: float = 0.0) -> None:
    means = pp.sample("means", dist.Normal(0, 5), sample_shape=3)
    z = pp.sample("z", dist.Categorical(jnp.ones(3) / 3), sample_shape=len(y))
    pp.sample("y", dist.Normal(means[z] + shift), obs=y)


def latents(y: Any) -> dict:
    return {"means": jnp.arange(3.0), "z": (y > 1).astype(int)}


def gradient(estimator: str) -> Callable:
    return lambda y: jax.grad(pp.expectation(flags, estimators={"z": estimator}), 1)(KEY, y)


CALLS: dict[str, Callable] = {
    **{f"`expectation`, {x}": gradient(x) for x in ("score", "measure_valued", "enumerate")},
    "`as_distribution`": lambda y: pp.as_distribution(walk)(y).log_prob(y),
    "`condition`": lambda y: pp.log_density(pp.condition(scaled, {"y": y}))({"scale": 1.0}, y),
    "`complete_conditional`, Normal": lambda y: (
        pp.complete_conditional(mixture, "means")(latents(y), y).mean
    ),
    "`complete_conditional`, finite": lambda y: (
        pp.complete_conditional(mixture, "z")(latents(y), y).probs
    ),
    "`counterfactual`": lambda y: pp.counterfactual(mixture, lambda y: mixture(y, 1.0))(
        KEY, latents(y), y
    )["y"],
}


def cells(call: Callable, num_rows: int) -> list[str]:
    """Returns the milliseconds of the first call, of a later one, and of one under `jit`."""
    y = jnp.asarray(np.random.default_rng(0).lognormal(0, 0.3, num_rows), float)

    def timed(fun: Callable) -> float:
        start = time.perf_counter()
        jax.block_until_ready(fun(y))
        return 1000 * (time.perf_counter() - start)

    first, jitted = timed(call), jax.jit(call)
    later = (min(timed(fun) for _ in range(5)) for fun in (call, jitted))
    return list(map(figure, (first, *later)))


if __name__ == "__main__":
    header = ["Call", "Rows", "First, ms", "Again, ms", "Under `jit`, ms"]
    rows = ([x, f"{n:,}", *cells(CALLS[x], n)] for x in CALLS for n in (1000, 100_000))
    record("mathematics", header, rows, keys=2)
