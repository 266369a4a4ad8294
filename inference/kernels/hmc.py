"""Hamiltonian Monte Carlo."""

import functools

import jax
import jax.numpy as jnp

from probprim import Target

from ..runtime import arguments, noise
from .integrators import MAX_ENERGY_ERROR, Phase, kick_off, leapfrog
from .kernel import (
    Info,
    Kernel,
    Point,
    Tuning,
    built_in,
    finite_or_impossible,
    init_point,
    metropolis,
)


@built_in
def hmc(*, num_steps: int = 8, target_acceptance: float = 0.8) -> Kernel:
    """Hamiltonian Monte Carlo (Neal 2011).

    Each trajectory takes from 1 to `2 * num_steps - 1` leapfrog steps, uniformly at random, since
    a fixed length can come back to where it began.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> inference.mcmc(model, inference.hmc(num_steps=4))(jax.random.key(0)).samples["x"].shape
    (4, 1000)
    """
    step = _step_function(arguments.count("num_steps", num_steps))
    return Kernel(init_point, step, target_acceptance, num_warmup=600)


@functools.cache  # Equal kernels share their compiled code.
def _step_function(mean_steps: int) -> functools.partial:
    return functools.partial(_step, mean_steps)


def _step(
    mean_steps: int, key: jax.Array, target: Target, point: Point, tuning: Tuning
) -> tuple[Point, Info]:
    seed = noise.seed_of(key)
    length = 1 + (noise.uniform(seed, 1) * (2 * mean_steps - 1)).astype(jnp.int32)
    return trajectory(seed, target, point, tuning, jnp.minimum(length, tuning.max_steps))[:2]


def trajectory(
    seed: jax.Array, target: Target, point: Point, tuning: Tuning, num_steps: jax.Array
) -> tuple[Point, Info, Phase]:
    """One transition of this many steps, and where its proposal ended."""
    start = kick_off(seed, point, tuning.metric)
    end = jax.lax.fori_loop(
        0,
        num_steps,
        lambda _, phase: leapfrog(target, tuning.metric, phase, tuning.step_size),
        start,
    )
    log_ratio = finite_or_impossible(start.energy - end.energy)
    chosen, acceptance = metropolis(seed, log_ratio, end, start)
    info = {
        "lp": chosen.point.log_density,
        "energy": chosen.energy,
        "acceptance_rate": acceptance,
        "diverging": log_ratio < -MAX_ENERGY_ERROR,
        "n_steps": num_steps,
    }
    return chosen.point, info, end
