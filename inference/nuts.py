"""The No-U-Turn sampler, as in Stan, with loops in place of recursion.

A trajectory doubles, in a random direction each time, until it turns back on itself or diverges.
The next state is drawn from all its points, each weighted by exp(-energy).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import ModelError, Target

from . import arguments, noise
from .kernel import (
    Info,
    Kernel,
    Point,
    Tuning,
    finite_or_impossible,
    get_row,
    init_point,
    put_row,
    select,
)
from .leapfrog import MAX_ENERGY_ERROR, Phase, kick_off, leapfrog

_DEEPEST = 20


def nuts(*, target_acceptance: float = 0.8, max_tree_depth: int = 10) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman 2014; Betancourt 2017).

    Args:
        target_acceptance: Raise it towards 1 for smaller steps, which may cure divergences.
        max_tree_depth: A trajectory has fewer than 2 to this power steps.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> posterior = inference.mcmc(model, inference.nuts(target_acceptance=0.9))(jax.random.key(0))
    >>> int(posterior.stats["diverging"].sum())
    0
    """
    if arguments.count("max_tree_depth", max_tree_depth) > _DEEPEST:
        raise ModelError(f"max_tree_depth is {max_tree_depth}.", None, f"Give at most {_DEEPEST}.")
    return Kernel(
        init_point, _step_function(int(max_tree_depth)), target_acceptance, num_warmup=400
    )


@functools.cache  # Equal kernels share their compiled code.
def _step_function(max_depth: int) -> functools.partial:
    return functools.partial(_step, max_depth)


class Span(NamedTuple):
    """The momenta of a run of consecutive points: at its two ends, and summed over it."""

    first: jax.Array
    last: jax.Array
    total: jax.Array


def turns(a: Span, b: Span) -> jax.Array:
    """Whether the run made of `a` and then `b` has turned back.

    The last two tests reach one point across the join. They catch the turns that the first
    misses on nearly isotropic Gaussians.
    """
    spans = (
        Span(a.first, b.last, a.total + b.total),
        Span(a.first, b.first, a.total + b.first),
        Span(a.last, b.last, a.last + b.total),
    )
    progress = [(end * span.total).sum() for span in spans for end in (span.first, span.last)]
    return ~(functools.reduce(jnp.minimum, progress) > 0)


def push(stack: Span, index: jax.Array, momentum: jax.Array) -> tuple[Span, jax.Array, jax.Array]:
    """Adds point number `index` to a binary tree, whose finished subtrees are on the stack.

    Like carrying in a binary counter, it merges once for each trailing one of `index`, and stops
    at a turn. Returns the stack, the place of its top, and whether there was a turn.
    """

    def merge(state: Any) -> Any:
        bits, top, later, _ = state
        earlier = _read(stack, top - 1)
        merged = Span(earlier.first, later.last, earlier.total + later.total)
        return bits >> 1, top - 1, merged, turns(earlier, later)

    state = (
        index,
        lax.population_count(index),
        Span(momentum, momentum, momentum),
        jnp.array(False),
    )
    _, top, span, turned = lax.while_loop(lambda s: (s[0] & 1 == 1) & ~s[3], merge, state)
    return _write(stack, top, span), top, turned


def _read(stack: Span, place: Any) -> Span:
    return Span(*(get_row(rows, place) for rows in stack))


def _write(stack: Span, place: Any, span: Span) -> Span:
    return Span(*(put_row(rows, place, row) for rows, row in zip(stack, span)))


class _Draw(NamedTuple):
    """One point, drawn from among several whose weights sum to exp(log_weight)."""

    point: Point
    energy: jax.Array
    log_weight: jax.Array


class _Trajectory(NamedTuple):
    end: Phase  # Where the integrator now is.
    stack: Span
    top: jax.Array  # It is 0 when the last doubling is complete.
    num_steps: jax.Array
    acceptance_sum: jax.Array
    turned: jax.Array
    diverged: jax.Array

    @property
    def has_stopped(self) -> jax.Array:
        return self.turned | self.diverged


def _step(
    max_depth: int, key: jax.Array, target: Target, point: Point, tuning: Tuning
) -> tuple[Point, Info]:
    seed = noise.seed_of(key)
    start = kick_off(seed, point, tuning.metric)
    start_energy = start.energy
    zero, no = jnp.zeros_like(start_energy), jnp.array(False)

    def uniform(trajectory: _Trajectory, purpose: int) -> jax.Array:
        return noise.uniform(seed, 3 * trajectory.num_steps + purpose)

    def extend(step_size: jax.Array, state: tuple[_Trajectory, _Draw]) -> tuple[_Trajectory, _Draw]:
        """One more point, which replaces the new half's draw in proportion to its weight."""
        trajectory, draw = state
        end = leapfrog(target, tuning.metric, trajectory.end, step_size)
        new = _Draw(end.point, end.energy, finite_or_impossible(start_energy - end.energy))
        total = jnp.logaddexp(draw.log_weight, new.log_weight)
        draw = select(uniform(trajectory, 0) < jnp.exp(new.log_weight - total), new, draw)
        num_steps = trajectory.num_steps + 1
        stack, top, turned = push(trajectory.stack, num_steps, end.momentum)
        acceptance_sum = trajectory.acceptance_sum + jnp.exp(jnp.minimum(new.log_weight, 0.0))
        diverged = new.log_weight < -MAX_ENERGY_ERROR
        trajectory = _Trajectory(end, stack, top, num_steps, acceptance_sum, turned, diverged)
        return trajectory, draw._replace(log_weight=total)

    def double(state: Any) -> Any:
        trajectory, other_end, step_size, old = state
        span = _read(trajectory.stack, 0)
        end, other_end, span, step_size = select(
            uniform(trajectory, 1) < 0.5,
            (other_end, trajectory.end, Span(span.last, span.first, span.total), -step_size),
            (trajectory.end, other_end, span, step_size),
        )
        trajectory, new = lax.while_loop(
            lambda s: (s[0].top > 0) & ~s[0].has_stopped,
            functools.partial(extend, step_size),
            (
                trajectory._replace(
                    end=end, stack=_write(trajectory.stack, 0, span), top=jnp.uint32(1)
                ),
                old._replace(log_weight=zero - jnp.inf),
            ),
        )
        # A half that turned within itself, or diverged, is thrown away. A sound one is favoured
        # over the old half, which moves further and is still reversible.
        is_sound = (trajectory.top == 0) & ~trajectory.diverged
        take = is_sound & (uniform(trajectory, 2) < jnp.exp(new.log_weight - old.log_weight))
        total = jnp.logaddexp(old.log_weight, new.log_weight)
        return trajectory, other_end, step_size, select(take, new, old)._replace(log_weight=total)

    max_steps = jnp.minimum(2**max_depth - 1, tuning.max_steps).astype(jnp.uint32)
    stack = Span(*[jnp.tile(start.momentum, (max_depth, 1))] * 3)
    root = _Trajectory(start, stack, jnp.uint32(0), jnp.uint32(0), zero, no, no)
    trajectory, _, _, draw = lax.while_loop(
        lambda s: (s[0].num_steps < max_steps) & ~s[0].has_stopped,
        double,
        (root, start, tuning.step_size, _Draw(point, start_energy, zero)),
    )
    return draw.point, {
        "lp": draw.point.log_density,
        "energy": draw.energy,
        "acceptance_rate": trajectory.acceptance_sum / trajectory.num_steps,
        "diverging": trajectory.diverged,
        "n_steps": trajectory.num_steps.astype(jnp.int32),
        "tree_depth": (32 - lax.clz(trajectory.num_steps)).astype(jnp.int32),
        "reached_max_treedepth": ~trajectory.has_stopped,
    }
