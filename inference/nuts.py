"""The No-U-Turn sampler, as in Stan, with loops in place of recursion.

A trajectory doubles, in a random direction each time, until it turns back on itself or diverges.
The next state is drawn from all its points, each weighted by exp(-energy).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import ModelError, Target

from . import arguments
from .kernel import Info, Kernel, Point, Tuning, finite_or_impossible, init_point, select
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


def push(stack: Span, index: jax.Array, momentum: jax.Array) -> tuple[Span, Span, jax.Array]:
    """Adds leaf number `index` to a binary tree, whose finished subtrees are on the stack.

    Like carrying in a binary counter, it merges once for each trailing one of `index`. Returns
    the stack, the span now on top, and whether any merge turned.
    """

    def merge(state: Any) -> Any:
        bits, height, later, _ = state
        earlier = Span(*(lax.dynamic_index_in_dim(x, height - 1, keepdims=False) for x in stack))
        merged = Span(earlier.first, later.last, earlier.total + later.total)
        return bits >> 1, height - 1, merged, turns(earlier, later)

    leaf = Span(momentum, momentum, momentum)
    state = (index, lax.population_count(index), leaf, jnp.array(False))
    _, height, top, turned = lax.while_loop(lambda s: (s[0] & 1 == 1) & ~s[3], merge, state)
    stack = Span(*(lax.dynamic_update_index_in_dim(x, y, height, 0) for x, y in zip(stack, top)))
    return stack, top, turned


class _Tree(NamedTuple):
    """Consecutive points of the trajectory, with a candidate drawn from among them."""

    end: Phase  # Where the integrator now is.
    span: Span
    candidate: Point
    candidate_energy: jax.Array
    log_weight: jax.Array
    num_steps: jax.Array
    acceptance_sum: jax.Array
    turned: jax.Array
    diverged: jax.Array


def _step(
    max_depth: int, key: jax.Array, target: Target, point: Point, tuning: Tuning
) -> tuple[Point, Info]:
    momentum_key, tree_key = jax.random.split(key)
    seed = jax.random.key_data(tree_key)
    start = kick_off(momentum_key, point, tuning.metric)
    start_energy = start.energy
    zero, no = jnp.zeros_like(start_energy), jnp.array(False)
    leaf = Span(start.momentum, start.momentum, start.momentum)
    root = _Tree(start, leaf, point, start_energy, zero, jnp.uint32(0), zero, no, no)

    def grow(old: _Tree, stack: Span, size: jax.Array, step_size: jax.Array) -> tuple[_Tree, Span]:
        """A new tree of `size` points beyond the end of `old`, unless it turns or diverges."""

        def add_leaf(state: tuple[_Tree, Span]) -> tuple[_Tree, Span]:
            tree, stack = state
            end = leapfrog(target, tuning.metric, tree.end, step_size)
            energy = end.energy
            leaf_weight = finite_or_impossible(start_energy - energy)
            log_weight = jnp.logaddexp(tree.log_weight, leaf_weight)
            take = _uniform(seed, size + tree.num_steps) < jnp.exp(leaf_weight - log_weight)
            stack, span, turned = push(stack, tree.num_steps, end.momentum)
            return _Tree(
                end,
                span,
                *select(take, (end.point, energy), (tree.candidate, tree.candidate_energy)),
                log_weight,
                tree.num_steps + 1,
                tree.acceptance_sum + jnp.exp(jnp.minimum(leaf_weight, 0.0)),
                turned,
                leaf_weight < -MAX_ENERGY_ERROR,
            ), stack

        empty = root._replace(end=old.end, log_weight=zero - jnp.inf)
        return lax.while_loop(lambda s: _is_open(s[0], size), add_leaf, (empty, stack))

    def double(state: Any) -> Any:
        old, other_end, step_size, depth, stack = state
        # The leaves use the counters below 2**_DEEPEST.
        flip = _uniform(seed, depth + 2**_DEEPEST) < 0.5
        reversed_span = Span(old.span.last, old.span.first, old.span.total)
        end, other_end, span, step_size = select(
            flip,
            (other_end, old.end, reversed_span, -step_size),
            (old.end, other_end, old.span, step_size),
        )
        new, stack = grow(old._replace(end=end), stack, jnp.uint32(1) << depth, step_size)
        is_valid = ~(new.turned | new.diverged)
        # Favouring the new half, at this level only, moves further and is still reversible.
        chance = jnp.exp(new.log_weight - old.log_weight)
        take = is_valid & (_uniform(seed, depth + 2 ** (_DEEPEST + 1)) < chance)
        merged = _Tree(
            new.end,
            Span(span.first, new.span.last, span.total + new.span.total),
            *select(
                take, (new.candidate, new.candidate_energy), (old.candidate, old.candidate_energy)
            ),
            jnp.logaddexp(old.log_weight, new.log_weight),
            old.num_steps + new.num_steps,
            old.acceptance_sum + new.acceptance_sum,
            new.turned | turns(span, new.span),
            new.diverged,
        )
        return merged, other_end, step_size, depth + 1, stack

    max_steps = jnp.minimum(2**max_depth - 1, tuning.max_steps).astype(jnp.uint32)
    stack = Span(*[jnp.zeros((max_depth, *point.position.shape), point.position.dtype)] * 3)
    state = (root, start, tuning.step_size, jnp.uint32(0), stack)
    tree, _, _, depth, _ = lax.while_loop(lambda s: _is_open(s[0], max_steps), double, state)
    return tree.candidate, {
        "lp": tree.candidate.log_density,
        "energy": tree.candidate_energy,
        "acceptance_rate": tree.acceptance_sum / tree.num_steps,
        "diverging": tree.diverged,
        "n_steps": tree.num_steps.astype(jnp.int32),
        "tree_depth": depth.astype(jnp.int32),
        "reached_max_treedepth": ~(tree.turned | tree.diverged),
    }


def _is_open(tree: _Tree, size: jax.Array) -> jax.Array:
    return (tree.num_steps < size) & ~(tree.turned | tree.diverged)


def _uniform(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """A uniform number for each counter: two keyed rounds of MurmurHash3's finaliser.

    On a small model, a draw from JAX's generator costs as much as the leapfrog step.
    """
    bits = counter * np.uint32(0x9E3779B9)
    for word in (seed[0], seed[1]):
        bits ^= word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
