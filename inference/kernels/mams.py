"""The Metropolis-adjusted microcanonical sampler: dynamics at a constant speed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from probprim import ModelError, Target

from ..adaptation.ensemble import CrowdStep, Proposal
from ..runtime import noise
from .chees import CheesStep
from .integrators import MAX_ENERGY_ERROR
from .kernel import (
    Info,
    Kernel,
    Point,
    Tuning,
    built_in,
    evaluate,
    finite_or_impossible,
    init_point,
    metropolis,
)

# The share of a step that each outer kick takes, in the integrator of least error.
_OUTER_KICK = 0.1931833275


@built_in
def mams(*, target_acceptance: float = 0.9) -> Kernel:
    """MAMS (Robnik, Cohn-Gordon and Seljak 2025), for hundreds to thousands of chains.

    It needs at least two coordinates. The chains learn the length of a trajectory together, by
    the criterion of `chees`. The first quarter of warm-up is by HMC.

    >>> model = lambda: pp.sample("x", dist.Normal(), sample_shape=5)
    >>> fit = inference.mcmc(model, inference.mams(), num_chains=128, num_samples=50)
    >>> round(float(fit(jax.random.key(0)).samples["x"].std()), 1)
    1.0
    """
    return Kernel(_init, _Step(), target_acceptance, num_warmup=400)


def _init(key: jax.Array, target: Target, x: jax.Array) -> Point:
    if target.size < 2:
        raise ModelError(
            "mams() needs at least two coordinates, and this model has one.",
            target.sources[next(iter(target.slices))],
            "Use chees() or nuts().",
        )
    return init_point(key, target, x)


class _Flight(NamedTuple):
    point: Point
    force: jax.Array  # The gradient, whitened.
    direction: jax.Array
    kinetic_change: jax.Array


def kick(direction: jax.Array, force: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Turns a unit vector towards the force. Also returns the change in kinetic energy."""
    size, freedom = jnp.linalg.norm(force), force.size - 1
    unit = force / jnp.where(size > 0, size, 1.0)
    along, delta = unit @ direction, time * size / freedom
    # The hyperbolic functions of delta, times exp(-delta), so that none overflows.
    fall = jnp.expm1(-delta)
    sinh = -fall * (1 + fall / 2)
    turned = (1 + fall) * direction + (sinh + along * fall**2 / 2) * unit
    change = freedom * (delta + jnp.log1p((along - 1) * sinh))
    return turned / jnp.linalg.norm(turned), change


@dataclass(frozen=True)
class _Step(CrowdStep):
    def scout(self, *args: Any) -> tuple[Point, Info, Proposal]:
        """HMC gathers speed on its way from a distant start, which constant speed cannot."""
        point, info, proposal = CheesStep().propose(*args)
        del info["energy"]
        return point, info, proposal

    def propose(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning, num_steps: jax.Array
    ) -> tuple[Point, Info, Proposal]:
        seed, metric = noise.seed_of(key), tuning.metric
        # At this speed, a step size means about what it does in HMC.
        speed = target.size**0.5
        length = speed * tuning.step_size

        def kicked(flight: _Flight, share: jax.Array) -> _Flight:
            direction, change = kick(flight.direction, flight.force, share * length)
            return _Flight(flight.point, flight.force, direction, flight.kinetic_change + change)

        def half_step(count: jax.Array, flight: _Flight) -> _Flight:
            # The outer kicks of neighbouring steps have the same force, so they are made as one.
            outer = jnp.where(count == 0, 1, 2) * _OUTER_KICK
            flight = kicked(flight, jnp.where(count % 2 == 0, outer, 1 - 2 * _OUTER_KICK))
            moved = flight.point.position + length / 2 * metric.scale(flight.direction)
            point = evaluate(target, moved)
            return flight._replace(point=point, force=metric.scale_gradient(point.gradient))

        direction = noise.normal(seed, target.size)
        direction /= jnp.linalg.norm(direction)
        start = _Flight(point, metric.scale_gradient(point.gradient), direction, jnp.zeros(()))
        end = kicked(jax.lax.fori_loop(0, 2 * num_steps, half_step, start), jnp.array(_OUTER_KICK))
        gain = end.point.log_density - point.log_density
        log_ratio = finite_or_impossible(gain - end.kinetic_change)
        chosen, acceptance = metropolis(seed, log_ratio, end.point, point)
        info = {
            "lp": chosen.log_density,
            "acceptance_rate": acceptance,
            "diverging": log_ratio < -MAX_ENERGY_ERROR,
            "n_steps": 2 * num_steps,
        }
        return chosen, info, Proposal(end.point.position, speed * end.direction)
