"""The No-U-Turn sampler, as in Stan, with loops in place of recursion.

A trajectory doubles, in a random direction each time, until it turns back on itself or diverges.
The next state is drawn from all its points, each weighted by exp(-energy).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation.tuning import Info, Tuning
from ..runtime import arguments, noise
from ..runtime.arrays import barrier, select
from ..runtime.point import Point
from . import spans
from .integrators import (
    MAX_ENERGY_ERROR,
    Integrator,
    Phase,
    draw_momentum,
    gradients_per_step,
    integrate,
    leapfrog,
    require_reversible,
)
from .kernel import Kernel, built_in, finite_or_impossible, init_point

_DEEPEST = 20


@built_in
def nuts(
    *,
    target_acceptance: float = 0.8,
    max_tree_depth: int = 10,
    integrator: Integrator | None = None,
) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017).

    Args:
        target_acceptance: Raise it towards 1 for smaller steps, which may cure divergences.
        max_tree_depth: A trajectory has fewer than 2 to this power steps.
        integrator: `integrator(kick, drift, phase, step_size)` makes one step from calls of
            `kick(phase, time)` and `drift(phase, time)`, which each return the next phase. The
            calls must read the same backwards. By default, the leapfrog.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> posterior = inference.mcmc(model, inference.nuts(target_acceptance=0.9))(jax.random.key(0))
    >>> int(posterior.stats["diverging"].sum())
    0
    """
    if arguments.count("max_tree_depth", max_tree_depth) > _DEEPEST:
        raise usage_error(f"max_tree_depth is {max_tree_depth}.", f"Give at most {_DEEPEST}.")
    if integrator is not None:
        require_reversible(integrator)
    step = NutsStep(int(max_tree_depth), integrator or leapfrog)
    return Kernel(init_point, step, target_acceptance, num_warmup=400, any_coordinates=True)


class _Draw(NamedTuple):
    """One point, drawn from among several whose weights sum to `weight`."""

    point: Point
    energy: jax.Array
    weight: jax.Array


class Trajectory(NamedTuple):
    seed: jax.Array
    start_energy: jax.Array
    log_unit: jax.Array  # Weights are in units of the largest so far, so none overflows.
    step_size: jax.Array  # Its sign is the direction.
    end: Phase  # Where the integrator now is.
    other_end: Phase
    old: _Draw
    new: _Draw  # From the half that is being added.
    momentum_sum: jax.Array
    stack: spans.Start
    top: jax.Array  # It is 0 when the last doubling is complete.
    num_steps: jax.Array
    acceptance_sum: jax.Array
    turned: jax.Array
    diverged: jax.Array

    @property
    def has_stopped(self) -> jax.Array:
        return self.turned | self.diverged

    @property
    def is_doubling(self) -> jax.Array:
        return (self.top > 0) & ~self.has_stopped

    def uniform(self, purpose: int) -> jax.Array:
        return noise.uniform(self.seed, 3 * self.num_steps + purpose)


@dataclass(frozen=True)
class NutsStep:
    """A transition, whole or one gradient at a time. The two use the same random numbers."""

    max_depth: int
    integrator: Integrator

    def __call__(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        def double(path: Trajectory) -> Trajectory:
            path = lax.while_loop(
                lambda path: path.is_doubling,
                lambda path: _add_point(self.integrator, target, tuning, path, spans.push),
                _with_far_end(_open_half(path)),
            )
            return _close_half(path)

        start = self.init_trajectory(key, point, tuning)
        return self.finalize(
            lax.while_loop(lambda path: self.is_running(path, tuning), double, start)
        )

    def init_trajectory(
        self, key: jax.Array, point: Point, tuning: Tuning, spent: Trajectory | None = None
    ) -> Trajectory:
        seed = noise.seed_of(key)
        start = draw_momentum(seed, point, tuning.metric)
        zero, none, no = jnp.zeros_like(start.energy), jnp.uint32(0), jnp.array(False)
        draw = _Draw(point, start.energy, zero + 1)
        # A trajectory reads only the rows of its stack that it wrote, or that nothing writes.
        stack = spans.empty(self.max_depth, start.momentum) if spent is None else spent.stack
        origin = (seed, start.energy, zero, zero + tuning.step_size, start, start, draw, draw)
        return Trajectory(*origin, start.momentum, stack, none, none, zero, no, no)

    def extend(self, target: Target, path: Trajectory, tuning: Tuning) -> Trajectory:
        """One step of the integrator, with no loop or branch (Dance et al. 2025)."""
        path = select(path.top == 0, _open_half(path), path)
        path = _add_point(self.integrator, target, tuning, _with_far_end(path), spans.push_at_once)
        return select(path.is_doubling, path, _close_half(path))

    def is_running(self, path: Trajectory, tuning: Tuning) -> jax.Array:
        max_steps = jnp.minimum(2**self.max_depth - 1, tuning.max_steps).astype(jnp.uint32)
        return ((path.num_steps < max_steps) | (path.top > 0)) & ~path.has_stopped

    def finalize(self, path: Trajectory) -> tuple[Point, Info]:
        return path.old.point, {
            "lp": path.old.point.log_density,
            "energy": path.old.energy,
            "acceptance_rate": path.acceptance_sum / path.num_steps,
            "diverging": path.diverged,
            "n_steps": path.num_steps.astype(jnp.int32) * gradients_per_step(self.integrator),
            "tree_depth": (32 - lax.clz(path.num_steps)).astype(jnp.int32),
            "reached_max_treedepth": ~path.has_stopped,
        }


def _open_half(path: Trajectory) -> Trajectory:
    end, other_end, step_size = select(
        barrier(path.uniform(1) < 0.5),
        (path.other_end, path.end, -path.step_size),
        (path.end, path.other_end, path.step_size),
    )
    return path._replace(
        step_size=step_size,
        end=end,
        other_end=other_end,
        new=path.new._replace(weight=jnp.zeros_like(path.new.weight)),
        top=jnp.uint32(1),
    )


def _with_far_end(path: Trajectory) -> Trajectory:
    return path._replace(stack=spans.with_far_end(path.stack, path.other_end.momentum))


def _add_point(
    integrator: Integrator, target: Target, tuning: Tuning, path: Trajectory, push: Callable
) -> Trajectory:
    """One more point, which replaces the new half's draw in proportion to its weight."""
    end = integrate(target, tuning.metric, path.end, path.step_size, integrator)
    log_weight = finite_or_impossible(path.start_energy - end.energy)
    ratio = jnp.exp(-jnp.abs(log_weight - path.log_unit))
    weight, shrinkage = select(log_weight > path.log_unit, (1.0, ratio), (ratio, 1.0))
    total = shrinkage * path.new.weight + weight
    take = barrier(path.uniform(0) * total < weight)
    point = spans.Start(end.momentum, path.end.momentum, path.momentum_sum)
    stack, top, turned = push(path.stack, path.num_steps + 1, point)
    return path._replace(
        log_unit=jnp.maximum(path.log_unit, log_weight),
        end=end,
        old=path.old._replace(weight=shrinkage * path.old.weight),
        new=select(take, _Draw(end.point, end.energy, total), path.new._replace(weight=total)),
        momentum_sum=path.momentum_sum + end.momentum,
        stack=stack,
        top=top,
        num_steps=path.num_steps + 1,
        acceptance_sum=path.acceptance_sum + jnp.exp(jnp.minimum(log_weight, 0.0)),
        turned=turned,
        diverged=log_weight < -MAX_ENERGY_ERROR,
    )


def _close_half(path: Trajectory) -> Trajectory:
    # A half that turned within itself, or diverged, is thrown away. A sound one is favoured over
    # the old half, which moves further and is still reversible.
    old, new = path.old, path.new
    is_sound = (path.top == 0) & ~path.diverged
    take = barrier(is_sound & (path.uniform(2) * old.weight < new.weight))
    return path._replace(old=select(take, new, old)._replace(weight=old.weight + new.weight))
