"""Hamiltonian Monte Carlo for many chains, which learn the length of a trajectory together.

The transition is that of `hmc.py`. Its number of steps comes from `adaptation/duration.py`
(Hoffman, Radul and Sountsov 2021), and after warm-up depends on the iteration alone, so the kernel
is exact.
"""

import jax
import jax.numpy as jnp

from probprim import Target

from ..adaptation.duration import EARLY_STEPS, DurationAdaptation, Proposal, WarmupPhase
from ..adaptation.tuning import FOR_ADAPTATION, Info, Tuning
from ..runtime import noise
from ..runtime.point import Point
from .hmc import trajectory
from .kernel import Kernel, built_in, init_point


@built_in
def chees(*, target_acceptance: float = 0.651) -> Kernel:
    """Returns ChEES-HMC (Hoffman, Radul and Sountsov 2021), for hundreds to thousands of chains.

    All chains take the same number of steps, so on an accelerator none waits for another. The
    acceptance rate that is tuned is their harmonic mean, which heeds the chain that does worst.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> fit = inference.mcmc(model, inference.chees(), num_chains=128, num_samples=50)
    >>> round(fit(jax.random.key(0)).summary()["x"]["r_hat_nested"], 1)
    1.0
    """
    adaptation = DurationAdaptation(is_harmonic=True)
    return Kernel(
        init_point,
        chees_step,
        target_acceptance,
        num_warmup=400,
        adaptation=adaptation,
        any_coordinates=True,
    )


def chees_step(key: jax.Array, target: Target, point: Point, tuning: Tuning) -> tuple[Point, Info]:
    """Makes one transition of HMC, and reports where its proposal ended to the adaptation."""
    key, num_steps = trajectory_length(key, tuning)
    is_unadjusted = isinstance(tuning.own, WarmupPhase) and tuning.own.is_unadjusted
    seed = noise.seed_of(key)
    point, info, end = trajectory(seed, target, point, tuning, num_steps, is_unadjusted)
    return point, info | {FOR_ADAPTATION: Proposal(end.point.position, end.momentum)}


def trajectory_length(key: jax.Array, tuning: Tuning) -> tuple[jax.Array, jax.Array]:
    """Returns a key that is still unused, and the number of steps to take.

    That is the number that all chains share or, for a chain on its own, a random one.
    """
    if tuning.num_steps is not None:
        return key, tuning.num_steps
    key, length_key = jax.random.split(key)
    longest = jnp.minimum(tuning.max_steps, EARLY_STEPS)
    return key, jax.random.randint(length_key, (), 1, longest + 1, jnp.int32)
