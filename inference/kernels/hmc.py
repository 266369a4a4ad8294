"""Hamiltonian Monte Carlo."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from probprim import Target

from ..adaptation.tuning import Info, Tuning
from ..runtime import arguments, noise
from ..runtime.point import Point
from .integrators import MAX_ENERGY_ERROR, Phase, draw_momentum, integrate
from .kernel import Kernel, built_in, finite_or_impossible, init_point, metropolis


@built_in
def hmc(*, num_steps: int = 8, target_acceptance: float = 0.8) -> Kernel:
    """Hamiltonian Monte Carlo (Neal 2011).

    Each trajectory takes from 1 to `2 * num_steps - 1` leapfrog steps, uniformly at random, since
    a fixed length can come back to where it began.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> inference.mcmc(model, inference.hmc(num_steps=4))(jax.random.key(0)).samples["x"].shape
    (4, 1000)
    """
    step = _Step(arguments.count("num_steps", num_steps))
    return Kernel(init_point, step, target_acceptance, num_warmup=600, any_coordinates=True)


@dataclass(frozen=True)
class _Step:
    mean_steps: int

    def __call__(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        seed = noise.seed_of(key)
        length = 1 + (noise.uniform(seed, 1) * (2 * self.mean_steps - 1)).astype(jnp.int32)
        return trajectory(seed, target, point, tuning, jnp.minimum(length, tuning.max_steps))[:2]


def trajectory(
    seed: jax.Array, target: Target, point: Point, tuning: Tuning, num_steps: jax.Array
) -> tuple[Point, Info, Phase]:
    """One transition of this many steps, and where its proposal ended."""
    start = draw_momentum(seed, point, tuning.metric)
    end = jax.lax.fori_loop(
        0,
        num_steps,
        lambda _, phase: integrate(target, tuning.metric, phase, tuning.step_size),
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
