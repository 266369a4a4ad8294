"""Hamiltonian dynamics, with the momentum in whitened coordinates so that its mass is 1."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation.metric import Metric
from ..runtime import noise
from ..runtime.arrays import barrier
from ..runtime.point import Point, evaluate

# An energy error above this is a divergence, as in Stan. An unstable trajectory soon passes any
# limit, so the value matters little, but a far lower one would flag steps that are only too long.
MAX_ENERGY_ERROR = 1000.0
# An integrator is called as `integrator(kick, drift, phase, step_size)`. It returns the next phase,
# and so do `kick(phase, time)` and `drift(phase, time)`.
Integrator = Callable[[Callable, Callable, Any, Any], Any]


class Phase(NamedTuple):
    """A point of a trajectory, with its momentum in whitened coordinates."""

    point: Point
    momentum: jax.Array
    force: jax.Array  # The gradient, whitened.

    @property
    def energy(self) -> jax.Array:
        return 0.5 * (self.momentum**2).sum() - self.point.log_density


def draw_momentum(seed: jax.Array, point: Point, metric: Metric) -> Phase:
    """Returns the phase at `point` with a new standard normal momentum."""
    momentum = barrier(noise.normal(seed, point.position.size))
    return Phase(point, momentum, metric.scale_gradient(point.gradient))


def leapfrog(kick: Callable, drift: Callable, phase: Any, step_size: Any) -> Any:
    """Makes one step of the leapfrog `Integrator`: half a kick, a drift, and half a kick.

    A kick moves the momentum by the force, and a drift moves the position by the momentum.
    """
    return kick(drift(kick(phase, 0.5 * step_size), step_size), 0.5 * step_size)


def integrate(
    target: Target, metric: Metric, phase: Phase, step_size: Any, integrator: Integrator = leapfrog
) -> Phase:
    """Returns the phase after one step of the integrator."""

    def kick(phase: Phase, time: jax.Array) -> Phase:
        return phase._replace(momentum=phase.momentum + time * phase.force)

    def drift(phase: Phase, time: jax.Array) -> Phase:
        point = evaluate(target, phase.point.position + time * metric.scale(phase.momentum))
        return Phase(point, phase.momentum, metric.scale_gradient(point.gradient))

    return integrator(kick, drift, phase, step_size)


def gradients_per_step(integrator: Integrator) -> int:
    """Returns the number of gradients in one step, which is the number of drifts.

    To count those, the integrator is run on a counter in place of a phase.
    """
    return integrator(lambda count, time: count, lambda count, time: count + 1, 0, 1.0)


def require_reversible(integrator: Integrator) -> None:
    """Raises an error unless a step with time reversed undoes a step, as tested on a pendulum.

    A sampler is exact only with such an integrator.
    """
    remedy = "Give a function (kick, drift, phase, step_size) whose calls read the same backwards."
    if not callable(integrator):
        raise usage_error(f"the integrator is {integrator!r:.80}.", remedy)

    def kick(phase: Any, time: Any) -> Any:
        return phase[0], phase[1] - time * jnp.sin(phase[0])

    def drift(phase: Any, time: Any) -> Any:
        return phase[0] + time * phase[1], phase[1]

    with jax.ensure_compile_time_eval():
        end = integrator(kick, drift, integrator(kick, drift, (1.0, 0.5), 1.0), -1.0)
    if not np.allclose(end, (1.0, 0.5), atol=1e-5):
        raise usage_error("the integrator is not reversible, so the draws would be biased.", remedy)
