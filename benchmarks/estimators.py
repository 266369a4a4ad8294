"""Times the training of discrete autoencoders, with `elbo` and with NumPyro's `TraceGraph_ELBO`.

taskset -c 0 python benchmarks/estimators.py
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import TraceGraph_ELBO
from results import figure, record

import probprim as pp
from probprim import inference

ROWS = 1000
# The bits of a code, the pixels of an image, and the goal as a multiple of the loss of the decoder
# and the codes that made the data. The larger model's linear encoder cannot get below about 1.12.
CASES = ((8, 64, 1.07), (8, 64, 1.0), (32, 256, 1.25), (32, 256, 1.15))
STEPS_A_CALL, MOST_STEPS, MOST_SECONDS = 10, 10_000, 5
RATES, SEEDS = (0.1, 0.03, 0.3, 0.01), range(3)


def log_chance(logits: jax.Array, flags: jax.Array) -> jax.Array:
    return (flags * logits - jax.nn.softplus(logits)).sum(-1)


def simulate(bits: int, pixels: int) -> tuple[jax.Array, float]:
    """Returns the images, and their loss for each row under the truth."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 2 * (8 / bits) ** 0.5, (bits, pixels))
    logits = jnp.asarray((rng.integers(0, 2, (ROWS, bits)) - 0.5) @ weights)
    images = jnp.asarray(rng.logistic(size=logits.shape) < logits, float)
    return images, bits * np.log(2) - log_chance(logits, images).mean()


def encode(params: dict, image: jax.Array) -> jax.Array:
    return (image - 0.5) @ params["encoder"] + params["code_bias"]


def decode(params: dict, code: jax.Array) -> jax.Array:
    return (code - 0.5) @ params["decoder"] + params["pixel_bias"]


@jax.jit
def judged_loss(params: dict, images: jax.Array) -> jax.Array:
    """Returns the loss for each row, on eight draws that are always the same."""
    logits = encode(params, images)
    codes = jax.random.logistic(jax.random.key(9), (8, *logits.shape)) < logits
    log_joint = log_chance(decode(params, codes), images) - logits.shape[1] * np.log(2)
    return (log_chance(logits, codes) - log_joint).mean()


def ours(objective: Callable, params: dict, key: jax.Array, images: jax.Array) -> jax.Array:
    def model(image: jax.Array) -> None:
        code = pp.sample("code", dist.Bernoulli(0.5), sample_shape=params["code_bias"].shape)
        pp.sample("image", dist.Bernoulli(logits=decode(params, code)), obs=image)

    def guide(image: jax.Array) -> None:
        pp.sample("code", dist.Bernoulli(logits=encode(params, image)))

    return -objective(key, pp.plate("rows", model), pp.plate("rows", guide), images)


def theirs(num_particles: int, params: dict, key: jax.Array, images: jax.Array) -> jax.Array:
    def model() -> None:
        with numpyro.plate("rows", ROWS):
            prior = dist.Bernoulli(0.5).expand(params["code_bias"].shape).to_event(1)
            pixels = dist.Bernoulli(logits=decode(params, numpyro.sample("code", prior)))
            numpyro.sample("image", pixels.to_event(1), obs=images)

    def guide() -> None:
        with numpyro.plate("rows", ROWS):
            numpyro.sample("code", dist.Bernoulli(logits=encode(params, images)).to_event(1))

    return TraceGraph_ELBO(num_particles).loss(key, {}, model, guide)


def race(loss: Callable, bits: int, pixels: int, goal: float) -> list[str]:
    """Returns the cells for the learning rate whose median time to the goal is least."""
    images, true_loss = simulate(bits, pixels)

    def advance(state: Any, key: jax.Array, rate: jax.Array, images: jax.Array) -> Any:
        def step(state: Any, key: jax.Array) -> tuple[Any, None]:
            gradient = jax.grad(loss)(state[0], key, images)
            updates, memory = optax.adam(rate).update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), memory), None

        return jax.lax.scan(step, state, jax.random.split(key, STEPS_A_CALL))[0]

    def begin(seed: int) -> Any:
        first, second = 0.1 * jax.random.normal(jax.random.key(seed), (2, bits, pixels))
        params = {"encoder": first.T, "decoder": second}
        params |= {"code_bias": jnp.zeros(bits), "pixel_bias": jnp.zeros(pixels)}
        return params, optax.adam(1.0).init(params)

    examples, began = (begin(0), jax.random.key(0), np.float32(0), images), time.perf_counter()
    compiled = jax.jit(advance).lower(*examples).compile()
    compiling = time.perf_counter() - began

    def run(rate: float, seed: int, limit: float) -> tuple[float, float]:
        state, seconds = begin(seed), 0.0
        keys = jax.random.split(jax.random.key(seed), MOST_STEPS // STEPS_A_CALL)
        for call, key in enumerate(keys):
            began = time.perf_counter()
            state = jax.block_until_ready(compiled(state, key, np.float32(rate), images))
            seconds += time.perf_counter() - began
            if judged_loss(state[0], images) <= goal * true_loss:
                return seconds, (call + 1) * STEPS_A_CALL
            if seconds > limit:
                break
        return np.inf, np.inf

    best = (MOST_SECONDS, np.inf, np.nan)
    for rate in RATES:
        best = min(best, (*sorted(run(rate, seed, best[0]) for seed in SEEDS)[1], rate))
    seconds, steps, rate = best
    if np.isinf(steps):
        return ["", "", f"over {MOST_SECONDS}", figure(compiling)]
    return [str(rate), f"{steps:,}", figure(seconds), figure(compiling)]


CONTENDERS = {
    "`elbo()`": functools.partial(ours, inference.elbo()),
    "NumPyro, 1 particle": functools.partial(theirs, 1),
    "NumPyro, 4 particles": functools.partial(theirs, 4),
}

if __name__ == "__main__":
    header = ["Bits", "Goal", "Objective", "Best rate", "Steps", "Seconds", "Compiling, s"]
    rows = (
        [str(case[0]), str(case[2]), name, *race(CONTENDERS[name], *case)]
        for case, name in itertools.product(CASES, CONTENDERS)
    )
    record("estimators", header, rows, keys=3)
