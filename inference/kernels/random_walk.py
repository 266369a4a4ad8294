"""Random-walk Metropolis (Metropolis et al. 1953).

The Gaussian proposal is symmetric, so accepting it by the ratio of the densities alone leaves the
target invariant.
"""

from typing import NamedTuple

import jax

from probprim import Target

from ..adaptation.tuning import Info, Tuning
from ..runtime import noise
from .kernel import Kernel, built_in, metropolis


class _State(NamedTuple):
    position: jax.Array
    log_density: jax.Array


@built_in
def random_walk(*, target_acceptance: float = 0.234) -> Kernel:
    """Returns Metropolis with Gaussian proposals shaped by the metric (Metropolis et al. 1953).

    It needs no gradient. Warm-up uses one if the model has it.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> run = inference.mcmc(model, inference.random_walk(), num_samples=5000)
    >>> run(jax.random.key(0)).samples["x"].shape
    (4, 5000)
    """
    return Kernel(_init, _step, target_acceptance, num_warmup=2000, any_coordinates=True)


def _init(key: jax.Array, target: Target, x: jax.Array) -> _State:
    return _State(x, target.log_density(x))


def _step(key: jax.Array, target: Target, state: _State, tuning: Tuning) -> tuple[_State, Info]:
    seed = noise.seed_of(key)
    direction = tuning.metric.scale(noise.normal(seed, state.position.size))
    proposed = _init(key, target, state.position + tuning.step_size * direction)
    log_ratio = proposed.log_density - state.log_density
    state, acceptance = metropolis(seed, log_ratio, proposed, state)
    return state, {"lp": state.log_density, "acceptance_rate": acceptance, "n_steps": 0}
