"""The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

The proposal is a step of Langevin diffusion, which drifts up the gradient and adds noise. An accept
step removes the bias of taking that step in finite time.
"""

import jax

from probprim import Target

from ..adaptation.tuning import Info, Tuning
from ..runtime import noise
from ..runtime.point import Point
from .integrators import draw_momentum, integrate
from .kernel import Kernel, built_in, init_point, metropolis


@built_in
def mala(*, target_acceptance: float = 0.574) -> Kernel:
    """Returns the Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    In whitened coordinates it proposes x + ε²∇log π(x)/2 + εξ, with ξ standard normal.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> inference.mcmc(model, inference.mala())(jax.random.key(0)).samples["x"].shape
    (4, 1000)
    """
    return Kernel(init_point, _step, target_acceptance, any_coordinates=True)


def _step(key: jax.Array, target: Target, point: Point, tuning: Tuning) -> tuple[Point, Info]:
    # The proposal is one leapfrog step, and the change in kinetic energy is its Hastings ratio.
    seed = noise.seed_of(key)
    start = draw_momentum(seed, point, tuning.metric)
    end = integrate(target, tuning.metric, start, tuning.step_size)
    point, acceptance = metropolis(seed, start.energy - end.energy, end.point, point)
    return point, {"lp": point.log_density, "acceptance_rate": acceptance, "n_steps": 1}
