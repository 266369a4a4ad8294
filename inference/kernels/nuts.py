"""The No-U-Turn sampler, as in Stan, with loops in place of recursion.

A trajectory doubles, in a random direction each time, until it turns back on itself or diverges
(Hoffman and Gelman 2014). A new half that turns within itself or diverges is thrown away, so every
point that is kept would have built the same trajectory with the same probability. Drawing the next
state from those points, each weighted by exp(-energy), therefore leaves the target invariant
(Betancourt 2017). The draw is updated as points are added, so only a few are ever stored.
`spans.py` finds the U-turns.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation.tuning import Info, Tuning
from ..runtime import arguments, machine, noise
from ..runtime.arrays import barrier, select, take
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

# The largest `max_tree_depth` that is allowed, a round choice. It means a million gradients for one
# draw.
_DEEPEST = 20


@built_in
def nuts(
    *,
    target_acceptance: float = 0.8,
    max_tree_depth: int = 10,
    integrator: Integrator | None = None,
) -> Kernel:
    """Returns the No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017).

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


class _Ends(NamedTuple):
    """The two ends of a trajectory."""

    step_size: jax.Array  # Its sign is the direction.
    growing: Phase  # Where the integrator now is.
    other: Phase


class _Draw(NamedTuple):
    """One point, drawn from among several whose weights sum to `weight`."""

    point: Any
    energy: jax.Array
    weight: jax.Array


class _Tally(NamedTuple):
    """What the energies and the U-turns so far have decided."""

    seed: jax.Array
    start_energy: jax.Array
    log_unit: jax.Array  # Weights are in units of the largest so far, so none overflows.
    old: _Draw
    new: _Draw  # The draw from the half that is being added.
    top: jax.Array  # The top of the stack of spans. It is 0 when the last doubling is complete.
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
        """Returns this step's random number for a `purpose`.

        Purpose 0 draws within the new half, 1 chooses a direction, and 2 chooses between the
        halves.
        """
        return noise.uniform(self.seed, 3 * self.num_steps + purpose)

    def with_points(self, old: Any, new: Any) -> "_Tally":
        return self._replace(old=self.old._replace(point=old), new=self.new._replace(point=new))


class Trajectory(NamedTuple):
    """A transition in progress. `stack` holds the starts of its finished subtrees."""

    ends: _Ends
    tally: _Tally
    momentum_sum: jax.Array
    stack: spans.Start


@dataclass(frozen=True)
class NutsStep:
    """A transition, made whole or four points at a time, with the same random numbers."""

    max_depth: int
    integrator: Integrator

    def __call__(
        self, key: jax.Array, target: Target, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        def add_point(path: Trajectory) -> Trajectory:
            ends, tally, momentum_sum, stack = path
            end = integrate(target, tuning.metric, ends.growing, ends.step_size, self.integrator)
            start = spans.Start(end.momentum, ends.growing.momentum, momentum_sum)
            stack, top, turned = spans.push(stack, tally.num_steps + 1, start)
            tally = _weighed(tally, end.point, end.energy, top, turned)
            return Trajectory(ends._replace(growing=end), tally, momentum_sum + end.momentum, stack)

        def double(path: Trajectory) -> Trajectory:
            ends = _either_way(path.ends, barrier(path.tally.uniform(1) < 0.5))
            stack = spans.with_far_end(path.stack, ends.other.momentum)
            path = Trajectory(ends, _open_half(path.tally), path.momentum_sum, stack)
            path = lax.while_loop(lambda path: path.tally.is_doubling, add_point, path)
            return path._replace(tally=_close_half(path.tally))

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
        tally = _Tally(seed, start.energy, zero, draw, draw, none, none, zero, no, no)
        # A trajectory reads only the rows of its stack that it wrote, or that nothing writes.
        stack = spans.empty(self.max_depth, start.momentum) if spent is None else spent.stack
        return Trajectory(
            _Ends(zero + tuning.step_size, start, start), tally, start.momentum, stack
        )

    def extend(self, target: Target, path: Trajectory, tuning: Tuning) -> Trajectory:
        """Integrates four points ahead, and only then finds how many of them count.

        So vectorised chains keep their books once for four gradients. The start is point 0, and a
        whole tree has a power of two of points, so few are wasted.
        """
        first = (path.tally.num_steps + 1) >> 2 << 2  # Rounded down to a multiple of four.
        numbers = first + jnp.arange(4, dtype=first.dtype)
        coins = noise.uniform(path.tally.seed, 3 * (numbers - 1) + 1) < 0.5
        step: Any = functools.partial(self._look_ahead, target, tuning, path.tally.start_energy)
        ends, (phases, energies, previous) = lax.scan(
            step,
            path.ends,
            (coins & (lax.population_count(numbers) == 1), numbers > 0),
            unroll=not machine.is_cpu(),  # A GPU would launch a copy for each result of each step.
        )
        sums = [jnp.where(first > 0, path.momentum_sum, 0)]
        for momentum in phases.momentum:
            sums.append(sums[-1] + momentum)
        starts = spans.Start(phases.momentum, previous, jnp.stack(sums[:4]))
        stack, tops, turns = spans.push_four(path.stack, first, starts, ends.other.momentum)

        # The points are drawn by their places in a list, and fetched at the end.
        points = [path.tally.old.point, path.tally.new.point]
        points += [take(phases.point, i) for i in range(4)]
        tally = path.tally.with_points(0, 1)
        for i in range(4):
            new = select(tally.top == 0, _open_half(tally), tally)
            new = _weighed(new, 2 + i, energies[i], tops[i], turns[i], _as_it_is)
            new = select(new.is_doubling, new, _close_half(new, _as_it_is))
            tally = select((numbers[i] > 0) & self._goes_on(tally, tuning), new, tally)
        tally = barrier(tally)
        old, new = (
            jax.tree.map(functools.partial(lax.select_n, draw.point), *points)
            for draw in (tally.old, tally.new)
        )
        return Trajectory(ends, tally.with_points(old, new), sums[4], stack)

    def is_running(self, path: Trajectory, tuning: Tuning) -> jax.Array:
        return self._goes_on(path.tally, tuning)

    def finalize(self, path: Trajectory) -> tuple[Point, Info]:
        tally = path.tally
        return tally.old.point, {
            "lp": tally.old.point.log_density,
            "energy": tally.old.energy,
            "acceptance_rate": tally.acceptance_sum / tally.num_steps,
            "diverging": tally.diverged,
            "n_steps": tally.num_steps.astype(jnp.int32) * gradients_per_step(self.integrator),
            "tree_depth": (32 - lax.clz(tally.num_steps)).astype(jnp.int32),
            "reached_max_treedepth": ~tally.has_stopped,
        }

    def _goes_on(self, tally: _Tally, tuning: Tuning) -> jax.Array:
        max_steps = jnp.minimum(2**self.max_depth - 1, tuning.max_steps).astype(jnp.uint32)
        return ((tally.num_steps < max_steps) | (tally.top > 0)) & ~tally.has_stopped

    def _look_ahead(
        self, target: Target, tuning: Tuning, start_energy: jax.Array, ends: _Ends, plan: tuple
    ) -> tuple[_Ends, tuple[Phase, jax.Array, jax.Array]]:
        """Takes one step, and returns the new ends and `(phase, energy, previous momentum)`.

        `plan` is a pair of flags: whether to change ends first, and whether to move at all. Point 0
        is the start of the trajectory, so it does not move.
        """
        turns_back, moves = plan
        ends = _either_way(ends, turns_back)
        last = ends.growing
        end = integrate(target, tuning.metric, last, moves * ends.step_size, self.integrator)
        # No step is taken from a point that diverged, so the model is never given a NaN.
        is_sound = finite_or_impossible(start_energy - end.energy) >= -MAX_ENERGY_ERROR
        return ends._replace(growing=select(is_sound, end, last)), (end, end.energy, last.momentum)


def _either_way(ends: _Ends, turns_back: jax.Array) -> _Ends:
    """Swaps the ends and reverses the direction of time, if `turns_back`."""
    return select(turns_back, _Ends(-ends.step_size, ends.other, ends.growing), ends)


def _as_it_is(flag: jax.Array) -> jax.Array:
    """Returns the flag unchanged. One that chooses only between numbers needs no barrier."""
    return flag


def _open_half(tally: _Tally) -> _Tally:
    """Begins a doubling, whose new half has no weight yet."""
    empty = tally.new._replace(weight=jnp.zeros_like(tally.new.weight))
    return tally._replace(new=empty, top=jnp.uint32(1))


def _weighed(
    tally: _Tally,
    point: Any,
    energy: jax.Array,
    top: jax.Array,
    turned: jax.Array,
    once: Callable = barrier,
) -> _Tally:
    """Adds a point, which replaces the new half's draw in proportion to its weight.

    `top` and `turned` are what `spans` returned for the point. `once` is applied to the flag that
    chooses the draw, so that XLA computes the flag only once.
    """
    log_weight = finite_or_impossible(tally.start_energy - energy)
    ratio = jnp.exp(-jnp.abs(log_weight - tally.log_unit))
    weight, shrinkage = select(log_weight > tally.log_unit, (1.0, ratio), (ratio, 1.0))
    total = shrinkage * tally.new.weight + weight
    is_taken = once(tally.uniform(0) * total < weight)
    return tally._replace(
        log_unit=jnp.maximum(tally.log_unit, log_weight),
        old=tally.old._replace(weight=shrinkage * tally.old.weight),
        new=select(is_taken, _Draw(point, energy, total), tally.new._replace(weight=total)),
        top=top,
        num_steps=tally.num_steps + 1,
        acceptance_sum=tally.acceptance_sum + jnp.exp(jnp.minimum(log_weight, 0.0)),
        turned=turned,
        diverged=log_weight < -MAX_ENERGY_ERROR,
    )


def _close_half(tally: _Tally, once: Callable = barrier) -> _Tally:
    """Ends a doubling, and chooses between the draws of the old half and the new.

    A new half that turned within itself, or diverged, is thrown away. A sound one is favoured over
    the old half, which moves the chain further and is still reversible.
    """
    old, new = tally.old, tally.new
    is_sound = (tally.top == 0) & ~tally.diverged
    is_taken = once(is_sound & (tally.uniform(2) * old.weight < new.weight))
    return tally._replace(old=select(is_taken, new, old)._replace(weight=old.weight + new.weight))
