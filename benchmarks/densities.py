"""The compiled density and gradient, over hand-written JAX and over NumPyro's densities.

python benchmarks/densities.py [--posteriordb PATH]
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist
from jax import lax
from overheads import ratio, seconds
from problems import PROBLEMS, logistic_data, volatility_data
from results import record

import probprim as pp
from probprim.distributions.stable import LOG_DENSITIES

RNG = np.random.default_rng(0)


def normal(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> jax.Array:
    return jnp.sum(-0.5 * ((x - loc) / scale) ** 2 - jnp.log(scale))


# Each is the density of a model of models.py, up to a constant, over the same coordinates.
def eight_schools(data: dict, x: jax.Array) -> jax.Array:
    mu, tau, z = x[0], jnp.exp(x[1]), x[2:]
    prior = normal(mu, 0, 5) - jnp.log1p((tau / 5) ** 2) + x[1] + normal(z)
    return prior + normal((data["y"] - mu - tau * z) / data["sigma"])


def radon(data: dict, x: jax.Array) -> jax.Array:
    spread, sigma, alpha = jnp.exp(x[3]), jnp.exp(x[4]), x[5:]
    prior = normal(x[:3], 0, 10) + normal(spread) + normal(sigma) + x[3] + x[4]
    mean = alpha[data["county_idx"] - 1] + x[1] * data["log_uppm"] + x[2] * data["floor_measure"]
    return prior + normal(alpha, x[0], spread) + normal(data["log_radon"], mean, sigma)


def logistic(data: dict, x: jax.Array) -> jax.Array:
    logits = data["X"] @ x
    return normal(x) + jnp.sum(data["y"] * logits - jax.nn.softplus(logits))


def volatility(data: dict, x: jax.Array) -> jax.Array:
    phi, sigma, z = jnp.tanh(x[1] / 2), jnp.exp(x[2]), x[3:]
    _, h = lax.scan(lambda h, shock: (phi * h + shock,) * 2, jnp.zeros(()), sigma * z)
    prior = normal(x[0], 0, 5) + jnp.log1p(-(phi**2)) + normal(sigma) + x[2] + normal(z)
    return prior - 0.5 * jnp.sum(data["y"] ** 2 * jnp.exp(-x[0] - h) + x[0] + h)


def counts_model(ppl: Any, data: dict) -> None:
    sigma = ppl.sample("sigma", dist.HalfNormal())

    def step(level: jax.Array, count: jax.Array) -> tuple[jax.Array, None]:
        level = ppl.sample("level", dist.Normal(level, sigma))
        ppl.sample("y", dist.Poisson(jnp.exp(level)), obs=count)
        return level, None

    lax.scan(step, 0.0, data["y"])


def counts(data: dict, x: jax.Array) -> jax.Array:
    sigma = jnp.exp(x[0])

    def step(carry: Any, inputs: Any) -> Any:
        (before, total), (level, count) = carry, inputs
        return (level, total + normal(level, before, sigma) + count * level - jnp.exp(level)), None

    return normal(sigma) + x[0] + lax.scan(step, (0.0, 0.0), (x[1:], data["y"]))[0][1]


def radon_data(size: int = 1000, groups: int = 85) -> dict[str, Any]:
    columns = dict(zip(("log_uppm", "floor_measure", "log_radon"), RNG.normal(size=(3, size))))
    return columns | {"J": groups, "county_idx": 1 + RNG.integers(groups, size=size)}


SCHOOLS = {"J": 8, "y": 10 * RNG.normal(size=8), "sigma": RNG.uniform(9, 18, 8)}
BY_HAND = {
    "Eight schools": (models.eight_schools, eight_schools, SCHOOLS),
    "Regression by group": (models.radon, radon, radon_data()),
    "Logistic regression": (models.logistic, logistic, logistic_data(2000, 20)),
    "Volatility (a scan)": (models.volatility, volatility, volatility_data()),
    "Counts (sites in a scan)": (counts_model, counts, {"y": RNG.poisson(3, 500)}),
}


def gradients(density: Callable, data: Any, size: int, count: int = 200) -> Callable[[], Any]:
    """A loop of values and gradients of `density(data, x)`, as in a sampler."""

    def loop(data: Any, x: jax.Array) -> jax.Array:
        step = jax.value_and_grad(functools.partial(density, data))
        return lax.fori_loop(0, count, lambda _, x: x + 1e-12 * sum(step(x)), x)

    args = jax.device_put((data, np.full(size, 0.1)))
    return functools.partial(jax.jit(loop).lower(*args).compile(), *args)


def of_target(target: pp.Target, count: int = 200, rewrites: bool = False) -> Callable[[], Any]:
    prepared = jax.jit(lambda target: target.precompute(sufficient_statistics=rewrites))(target)
    return gradients(pp.Target.log_density, prepared, target.size, count)


def over_hand_written(model: Callable, by_hand: Callable, data: dict) -> str:
    target = pp.unconstrain(model)(pp, data)
    x = RNG.normal(size=target.size) / 10
    expected = jax.jit(jax.grad(by_hand, 1))(data, x)
    np.testing.assert_allclose(jax.grad(target.log_density)(x), expected, rtol=1e-7, atol=1e-9)
    plain = gradients(by_hand, data, target.size)
    count = 200 if min(seconds(plain), seconds(plain)) > 0.002 else 5000
    return f"{ratio(of_target(target, count), gradients(by_hand, data, target.size, count)):.2f}"


def over_numpyros(name: str, root: Path) -> str:
    def compiled(scope: str) -> Callable[[], Any]:
        model = pp.scope(functools.partial(getattr(models, PROBLEMS[name].model), pp), scope)
        return of_target(pp.unconstrain(model)(PROBLEMS[name].data(root)))

    stable = compiled("stable")
    with mock.patch.dict(LOG_DENSITIES, clear=True):
        original = compiled("original")
    return f"{ratio(stable, original):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, metavar="PATH")
    root = parser.parse_args().posteriordb
    jax.config.update("jax_enable_x64", True)
    rows = ([name, over_hand_written(*case)] for name, case in BY_HAND.items())
    record("density_by_hand", ["Model", "Time"], rows)
    if root:
        names = (
            "diamonds",
            "gp_pois_regr",
            "hmm_example",
            "gauss_mix",
            "lotka_volterra",
            "irt_2pl",
        )
        record(
            "density_stable", ["Posterior", "Time"], ([x, over_numpyros(x, root)] for x in names)
        )


if __name__ == "__main__":
    main()
