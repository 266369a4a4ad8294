"""Hamiltonian dynamics, with the momentum in whitened coordinates so that its mass is 1."""

from typing import NamedTuple

import jax

from probprim import Target

from ..adaptation.metric import Metric
from ..runtime import noise
from .kernel import Point, evaluate

# An energy error above this is a divergence, as in Stan.
MAX_ENERGY_ERROR = 1000.0


class Phase(NamedTuple):
    point: Point
    momentum: jax.Array
    force: jax.Array  # The gradient, whitened.

    @property
    def energy(self) -> jax.Array:
        return 0.5 * (self.momentum**2).sum() - self.point.log_density


def kick_off(seed: jax.Array, point: Point, metric: Metric) -> Phase:
    momentum = noise.once(noise.normal(seed, point.position.size))
    return Phase(point, momentum, metric.scale_gradient(point.gradient))


def leapfrog(target: Target, metric: Metric, phase: Phase, step_size: jax.Array) -> Phase:
    momentum = phase.momentum + 0.5 * step_size * phase.force
    point = evaluate(target, phase.point.position + step_size * metric.scale(momentum))
    force = metric.scale_gradient(point.gradient)
    return Phase(point, momentum + 0.5 * step_size * force, force)
