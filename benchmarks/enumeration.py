"""A gradient of large hidden Markov models, summed out by probprim and by NumPyro's enumeration.

python benchmarks/enumeration.py

NumPyro needs funsor for it. The data have the size of the JSB chorales, and are made here.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import initialize_model
from results import figure, record

import probprim as pp

NUM_SERIES, NUM_STEPS, NUM_FLAGS = 229, 129, 51


def rows_of(name: str, *shape: int) -> jax.Array:
    return numpyro.sample(name, dist.Dirichlet(jnp.ones(shape)).to_event(len(shape) - 1))


def chances_of(*shape: int) -> jax.Array:
    return numpyro.sample("chances", dist.Beta(1.0, 3.0).expand([*shape, NUM_FLAGS]).to_event())


def over_steps(step: Callable, count: int, flags: Any, lengths: Any, history: int = 1) -> None:
    """`step(states, earlier_flags)` returns the next states, and the chance of each flag."""

    def body(carry: tuple, now: jax.Array) -> tuple:
        states, earlier, t = carry
        with numpyro.plate("series", len(lengths), dim=-2):  # noqa: SIM117
            with numpyro.handlers.mask(mask=(t < lengths)[:, None]):
                states, chances = step(states, earlier)
                with numpyro.plate("flags", NUM_FLAGS, dim=-1):
                    numpyro.sample("y", dist.Bernoulli(chances), obs=now)
        return (states, now, t + 1), None

    first = ((jnp.zeros((len(lengths), 1), int),) * count, jnp.zeros_like(flags[0]), 0)
    scan(body, first, flags, history=history)


def move(name: str, chances: jax.Array) -> jax.Array:
    return numpyro.sample(name, dist.Categorical(chances), infer={"enumerate": "parallel"})


def plain(*data: Any) -> None:
    moves, chances = rows_of("moves", 16, 16), chances_of(16)

    def step(states: tuple, _: Any) -> tuple:
        x = move("x", moves[states[0]])
        return (x,), chances[x.squeeze(-1)]

    over_steps(step, 1, *data)


def autoregressive(*data: Any) -> None:
    moves, chances = rows_of("moves", 16, 16), chances_of(16, 2)

    def step(states: tuple, earlier: jax.Array) -> tuple:
        x = move("x", moves[states[0]])
        return (x,), chances[x, earlier, jnp.arange(NUM_FLAGS)]

    over_steps(step, 1, *data)


def factorial(*data: Any) -> None:
    first, second, chances = rows_of("first", 4, 4), rows_of("second", 4, 4), chances_of(4, 4)

    def step(states: tuple, _: Any) -> tuple:
        w, x = move("w", first[states[0]]), move("x", second[states[1]])
        return (w, x), chances[w, x, jnp.arange(NUM_FLAGS)]

    over_steps(step, 2, *data)


def second_order(*data: Any) -> None:
    moves, chances = rows_of("moves", 8, 8, 8), chances_of(8)

    def step(states: tuple, _: Any) -> tuple:
        x = move("x", moves[states])
        return (states[1], x), chances[x.squeeze(-1)]

    over_steps(step, 2, *data, history=2)


def milliseconds(fun: Callable, *args: Any) -> float:
    slope, times = jax.jit(jax.value_and_grad(fun)), []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(slope(*args))
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def row(model: Callable, alone: bool) -> list[str]:
    rng = np.random.default_rng(0)
    flags = rng.binomial(1, 0.08, (NUM_STEPS, NUM_SERIES, NUM_FLAGS))
    data = jax.device_put((flags, rng.integers(25, NUM_STEPS + 1, NUM_SERIES)))
    target = jax.jit(pp.Target.precompute)(
        pp.unconstrain(pp.from_numpyro(model), discrete="sum")(*data)
    )
    x = rng.normal(size=target.size)
    times = [milliseconds(lambda x, target: target.log_density(x), x, target)]
    if not alone:
        start, make, *_ = initialize_model(
            jax.random.key(0), model, model_args=data, dynamic_args=True
        )
        times.append(milliseconds(lambda z, data: make(*data)(z), start.z, data))
    return [model.__name__, *map(figure, times)]


def main() -> None:
    models = {x.__name__: x for x in (plain, autoregressive, factorial, second_order)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--alone", action="store_true", help="leave NumPyro out")
    options = parser.parse_args()
    header = ["Model", "probprim, ms", "NumPyro, ms"][: 2 if options.alone else 3]
    record("enumeration", header, (row(models[name], options.alone) for name in options.models))


if __name__ == "__main__":
    main()
