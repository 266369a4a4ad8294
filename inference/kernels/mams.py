"""The Metropolis-adjusted microcanonical sampler (Robnik, Cohn-Gordon and Seljak 2025).

A trajectory moves at a constant speed in a random direction, which the gradient only turns. The
turns do not preserve volume, and the log of their Jacobian plays the part of kinetic energy. With
that in the accept step, the transition leaves the target invariant.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import ModelError, Target

from ..adaptation.duration import DurationAdaptation, Proposal
from ..adaptation.tuning import FOR_ADAPTATION, Info, Tuning
from ..runtime import noise
from ..runtime.point import Point, evaluate
from .chees import chees_step, trajectory_length
from .integrators import MAX_ENERGY_ERROR
from .kernel import Kernel, built_in, finite_or_impossible, init_point, metropolis

# The share of a step that each outer kick takes, in the two-stage integrator of least error
# (McLachlan 1995). Any other share is exact too, but needs shorter steps.
_OUTER_KICK = 0.1931833275


@built_in
def mams(*, target_acceptance: float = 0.9) -> Kernel:
    """Returns MAMS (Robnik, Cohn-Gordon and Seljak 2025), for hundreds to thousands of chains.

    It needs at least two coordinates. The chains learn the length of a trajectory together, by
    the criterion of `chees`. The first quarter of warm-up is by HMC.

    >>> model = lambda: pp.sample("x", dist.Normal(), sample_shape=5)
    >>> fit = inference.mcmc(model, inference.mams(), num_chains=128, num_samples=50)
    >>> round(float(fit(jax.random.key(0)).samples["x"].std()), 1)
    1.0
    """
    adaptation = DurationAdaptation(is_harmonic=False)
    return Kernel(
        _init, _step, target_acceptance, num_warmup=400, adaptation=adaptation, any_coordinates=True
    )


def _init(key: jax.Array, target: Target, x: jax.Array) -> Point:
    if target.size < 2:
        raise ModelError(
            "mams() needs at least two coordinates, and this model has one.",
            next(iter(target.sources.values())),
            "Use chees() or nuts().",
        )
    return init_point(key, target, x)


class _Phase(NamedTuple):
    point: Point
    force: jax.Array  # The gradient, whitened.
    direction: jax.Array
    kinetic_change: jax.Array


def kick(direction: jax.Array, force: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the unit vector `direction` turned towards the force, and the kinetic change."""
    size, freedom = jnp.linalg.norm(force), force.size - 1
    unit = force / jnp.where(size > 0, size, 1.0)
    along, delta = unit @ direction, time * size / freedom
    # The hyperbolic functions of delta, times exp(-delta), so that none overflows.
    fall = jnp.expm1(-delta)
    sinh = -fall * (1 + fall / 2)
    turned = (1 + fall) * direction + (sinh + along * fall**2 / 2) * unit
    change = freedom * (delta + jnp.log1p((along - 1) * sinh))
    return turned / jnp.linalg.norm(turned), change


def _step(key: jax.Array, target: Target, point: Point, tuning: Tuning) -> tuple[Point, Info]:
    """Makes one transition, by HMC until the chains share a step size and by MAMS after that."""

    def by_hmc() -> tuple[Point, Info]:
        # HMC gathers speed on the way from a distant start, as constant-speed dynamics cannot.
        moved, info = chees_step(key, target, point, tuning)
        del info["energy"]
        return moved, info

    by_mams = functools.partial(_transition, key, target, point, tuning)
    return by_mams() if tuning.own is None else lax.cond(tuning.own.is_shared, by_mams, by_hmc)


def _transition(key: jax.Array, target: Target, point: Point, tuning: Tuning) -> tuple[Point, Info]:
    """Makes one transition of MAMS, each of whose steps takes two gradients."""
    key, num_steps = trajectory_length(key, tuning)
    seed, metric = noise.seed_of(key), tuning.metric
    # At this speed, a step size means about what it does in HMC.
    speed = target.size**0.5
    length = speed * tuning.step_size

    def kicked(phase: _Phase, share: jax.Array) -> _Phase:
        direction, change = kick(phase.direction, phase.force, share * length)
        return _Phase(phase.point, phase.force, direction, phase.kinetic_change + change)

    def half_step(count: jax.Array, phase: _Phase) -> _Phase:
        # The outer kicks of neighbouring steps have the same force, so they are made as one.
        outer = jnp.where(count == 0, 1, 2) * _OUTER_KICK
        phase = kicked(phase, jnp.where(count % 2 == 0, outer, 1 - 2 * _OUTER_KICK))
        moved = phase.point.position + length / 2 * metric.scale(phase.direction)
        point = evaluate(target, moved)
        return phase._replace(point=point, force=metric.scale_gradient(point.gradient))

    direction = noise.normal(seed, target.size)
    direction /= jnp.linalg.norm(direction)
    start = _Phase(point, metric.scale_gradient(point.gradient), direction, jnp.zeros(()))
    end = kicked(lax.fori_loop(0, 2 * num_steps, half_step, start), jnp.array(_OUTER_KICK))
    gain = end.point.log_density - point.log_density
    log_ratio = finite_or_impossible(gain - end.kinetic_change)
    chosen, acceptance = metropolis(seed, log_ratio, end.point, point)
    info = {
        "lp": chosen.log_density,
        "acceptance_rate": acceptance,
        "diverging": log_ratio < -MAX_ENERGY_ERROR,
        "n_steps": 2 * num_steps,
        FOR_ADAPTATION: Proposal(end.point.position, speed * end.direction),
    }
    return chosen, info
