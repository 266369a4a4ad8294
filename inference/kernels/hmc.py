"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011).

A transition draws a momentum, and follows Hamilton's equations with the leapfrog integrator. That
map is reversible and preserves volume, so accepting its end with probability min(1, exp(-energy
error)) leaves the target invariant. Only a quick warm-up skips the accept step.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from probprim import Target

from ..adaptation.tuning import Info, Tuning
from ..runtime import arguments, noise
from ..runtime.arrays import select
from ..runtime.point import Point
from .integrators import MAX_ENERGY_ERROR, Phase, draw_momentum, integrate
from .kernel import Kernel, built_in, finite_or_impossible, init_point, metropolis

# The variance of the energy error that unadjusted dynamics may have, for each coordinate. It biases
# a Gaussian's variance by about a tenth, which the first exact transitions remove. A larger one
# leaves them more bias, and a smaller one shortens the steps.
_ERROR_OF_A_COORDINATE = 0.05
# Below this, an unadjusted trajectory has blown up, and gets the accept step after all. It is a
# round choice, at an energy error of about three times the allowed one. A higher one rejects useful
# moves, and a lower one lets a chain be thrown far away.
_LEAST_SOUNDNESS = 1e-4


@built_in
def hmc(*, num_steps: int = 8, target_acceptance: float = 0.8) -> Kernel:
    """Returns a kernel of Hamiltonian Monte Carlo (Neal 2011).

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


def _soundness(energy_error: jax.Array, gain: jax.Array, size: int) -> jax.Array:
    """Returns what stands for the acceptance rate of an unadjusted trajectory, from 0 to 1.

    The bias of such dynamics goes with the variance of the energy error for each coordinate (Robnik
    and Seljak 2024). A chain that has just made a large `gain` in log density is far from the
    posterior, so it can bear a larger error.
    """
    allowed = 1 + _ERROR_OF_A_COORDINATE * size + jnp.maximum(gain / 4, 0) ** 2
    return jnp.nan_to_num(jnp.exp(-(energy_error**2) / allowed))


def trajectory(
    seed: jax.Array,
    target: Target,
    point: Point,
    tuning: Tuning,
    num_steps: jax.Array,
    is_unadjusted: jax.Array | bool = False,
) -> tuple[Point, Info, Phase]:
    """Makes one transition of `num_steps` leapfrog steps.

    Returns the next point, the statistics, and the phase in which the proposal ended. If
    `is_unadjusted`, the proposal is taken without an accept step unless it has blown up.
    """
    start = draw_momentum(seed, point, tuning.metric)
    end = jax.lax.fori_loop(
        0,
        num_steps,
        lambda _, phase: integrate(target, tuning.metric, phase, tuning.step_size),
        start,
    )
    log_ratio = finite_or_impossible(start.energy - end.energy)
    chosen, acceptance = metropolis(seed, log_ratio, end, start)
    if is_unadjusted is not False:
        gain = end.point.log_density - point.log_density
        soundness = _soundness(log_ratio, gain, target.size)
        is_taken = is_unadjusted & (soundness > _LEAST_SOUNDNESS)
        chosen = select(is_taken, end, chosen)
        acceptance = jnp.where(is_unadjusted, soundness, acceptance)
    info = {
        "lp": chosen.point.log_density,
        "energy": chosen.energy,
        "acceptance_rate": acceptance,
        "diverging": log_ratio < -MAX_ENERGY_ERROR,
        "n_steps": num_steps,
    }
    return chosen.point, info, end
