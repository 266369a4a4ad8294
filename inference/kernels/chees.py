"""Hamiltonian Monte Carlo for many chains, which learn the length of a trajectory together."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from probprim import Target

from ..adaptation.ensemble import CrowdStep, Proposal
from ..runtime import noise
from .hmc import trajectory
from .kernel import Info, Kernel, Point, Tuning, built_in, init_point


@built_in
def chees(*, target_acceptance: float = 0.651) -> Kernel:
    """ChEES-HMC (Hoffman, Radul and Sountsov 2021), for hundreds to thousands of chains.

    All chains take the same number of steps, so on an accelerator none waits for another. The
    acceptance rate that is tuned is their harmonic mean, which heeds the chain that does worst.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> fit = inference.mcmc(model, inference.chees(), num_chains=128, num_samples=50)
    >>> round(fit(jax.random.key(0)).summary()["x"]["r_hat_nested"], 1)
    1.0
    """
    return Kernel(init_point, CheesStep(), target_acceptance, num_warmup=400)


@dataclass(frozen=True)
class CheesStep(CrowdStep):
    def propose(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning, num_steps: jax.Array
    ) -> tuple[Point, Info, Proposal]:
        point, info, end = trajectory(noise.seed_of(key), target, point, tuning, num_steps)
        return point, info, Proposal(end.point.position, end.momentum)

    def pooled_acceptance(self, info: Info) -> jax.Array:
        is_sound = ~info["diverging"]
        inverses = jnp.where(is_sound, 1 / info["acceptance_rate"], 0.0)
        return is_sound.mean() * is_sound.sum() / jnp.maximum(inverses.sum(), 1.0)
