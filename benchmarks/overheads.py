"""What probprim adds: `primitive`, stable log densities, many leaves, and `check`.

python benchmarks/overheads.py [PART ...]
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from results import note, record

import probprim as pp
from probprim import inference
from probprim.distributions.stable import LOG_DENSITIES

ROWS = 2000
RNG = np.random.default_rng(0)


def seconds(fun: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(fun())
    return time.perf_counter() - start


def ratio(first: Callable[[], Any], second: Callable[[], Any], repeats: int = 41) -> float:
    """The median over runs taken in turn, since a machine's speed drifts."""
    jax.block_until_ready((first(), second()))
    return statistics.median(seconds(first) / seconds(second) for _ in range(repeats))


def primitives() -> None:
    def layers(tree: dict) -> dict:
        return {"out": jnp.tanh(jnp.tanh(tree["x"] @ tree["w"]) @ tree["w"]), "w": tree["w"] ** 2}

    def recurrence(tree: dict) -> dict:
        return {
            "out": lax.scan(lambda h, x: (jnp.tanh(tree["w"] @ h + x), h), tree["x"][0], tree["x"])[
                1
            ]
        }

    tree = {"x": jnp.asarray(RNG.normal(size=(ROWS, 64))), "w": jnp.eye(64)}
    found = []
    for fun in (layers, recurrence):
        for transform in (lambda f: f, jax.grad):
            pair = [
                jax.jit(transform(lambda t, f=f: f(t)["out"].sum()))
                for f in (pp.primitive(fun), fun)
            ]
            found.append(ratio(*(lambda f=f: f(tree) for f in pair)))
    measure = "`primitive(f)` over `f`, compiled: two layers or a scan, value or gradient"
    note("overheads", measure, f"{min(found):.2f} to {max(found):.2f}")


def stable_densities() -> None:
    x, counts = RNG.normal(size=ROWS), RNG.binomial(10, 0.4, ROWS)
    likelihoods = {
        "Bernoulli": lambda eta: (dist.Bernoulli(logits=eta), counts % 2),
        "Binomial": lambda eta: (dist.Binomial(10, logits=eta), counts),
        "Poisson": lambda eta: (dist.Poisson(jnp.exp(eta)), counts),
        "NegativeBinomial2": lambda eta: (dist.NegativeBinomial2(jnp.exp(eta), 3.0), counts),
        "Gamma": lambda eta: (dist.Gamma(2.0, jnp.exp(eta)), counts + 1.0),
        "StudentT": lambda eta: (dist.StudentT(4.0, eta), x),
        "TruncatedNormal": lambda eta: (dist.TruncatedNormal(eta, low=0.0), np.abs(x)),
        "OrderedLogistic": lambda eta: (dist.OrderedLogistic(eta, jnp.arange(3.0)), counts % 4),
    }

    def gradients(likelihood: Callable, name: str) -> Callable[[], Any]:
        def model() -> None:
            d, y = likelihood(pp.sample("b", dist.Normal()) * x)
            pp.sample(name, d, obs=y)

        def loop(target: pp.Target) -> jax.Array:
            step = jax.value_and_grad(target.precompute().log_density)
            return lax.fori_loop(0, 100, lambda _, b: b + 1e-9 * sum(step(b)), jnp.zeros(1))

        target = pp.unconstrain(model)()
        executable = jax.jit(loop).lower(target).compile()
        return lambda: executable(target)

    for name, likelihood in likelihoods.items():
        stable = gradients(likelihood, "stable")
        with mock.patch.dict(LOG_DENSITIES, clear=True):
            original = gradients(likelihood, "original")
        record("families", ["Likelihood", "Time"], [[name, f"{ratio(stable, original):.2f}"]])


def leaves() -> None:
    for size in (100, 1000, 10_000):
        run = jax.make_jaxpr(pp.trace(many_leaves(size)))
        taken = seconds(lambda run=run: run(jax.random.key(0)))
        note(
            "overheads", f"Tracing a site of {size:,} leaves", f"{1e3 * taken / size:.1f} ms a leaf"
        )


def many_leaves(size: int) -> Callable[[], Any]:
    prior = {i: dist.Normal(float(i), 1.0) for i in range(size)}
    return lambda: pp.sample("x", prior)


def leaves_under_jit() -> None:
    taken = seconds(lambda: jax.jit(pp.trace(many_leaves(10_000)))(jax.random.key(0)))
    note("overheads", "Compiling `jit(trace(...))` of 10,000 leaves", f"{taken:.0f} s")


def leaves_under_mcmc() -> None:
    for size in (1000, 10_000):
        start = time.perf_counter()
        posterior = inference.mcmc(many_leaves(size))(jax.random.key(0))
        sampled = time.perf_counter()
        column = posterior.summary().column
        times = f"{sampled - start:.0f} s, then {time.perf_counter() - sampled:.0f} s"
        note("overheads", f"A first `mcmc` on {size:,} leaves, and its summary", times)
        for moment, truth in (("mean", np.arange(size)), ("sd", 1.0)):
            z = (column(moment) - truth) / column(f"mcse_{moment}")
            print(
                f"  errors of the {moment}, in Monte Carlo standard errors: "
                f"root mean square {np.sqrt(np.mean(z**2)):.2f}, largest {np.abs(z).max():.1f}"
            )


def first_fit(check: bool) -> float:
    def model(group: Any, x: Any, y: Any) -> None:
        spread, sigma = (pp.sample(name, dist.HalfNormal()) for name in ("spread", "sigma"))
        level = spread * pp.sample("z", dist.Normal(), sample_shape=8)
        pp.sample("y", dist.Normal(level[group] + pp.sample("b", dist.Normal()) * x, sigma), obs=y)

    data = RNG.integers(8, size=200), *RNG.normal(size=(2, 200))
    key = jax.random.key(0)
    return seconds(lambda: inference.mcmc(model, check=check)(key, *data))


def checking() -> None:
    def in_new_process(check: bool) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(first_fit, check).result()

    found = statistics.median(in_new_process(True) / in_new_process(False) for _ in range(7))
    note("overheads", "A first fit with `check` over one without", f"{found:.2f}")


if __name__ == "__main__":
    print(f"JAX {jax.__version__}, float32")
    parts = (primitives, stable_densities, leaves, leaves_under_jit, leaves_under_mcmc, checking)
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
