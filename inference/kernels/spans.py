"""Finds the U-turns of a trajectory that grows one point at a time.

Its points form a binary tree, whose finished subtrees lie on a stack. Like carrying in a binary
counter, point number i merges once for each trailing one of i. A merged span starts where its
earlier part did, so the stack holds only the starts of spans, and a merge writes nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..runtime.arrays import get_row, put_row, take


class Start(NamedTuple):
    """A span's first momentum, the momentum just before it, and the sum of all those before it."""

    first: jax.Array
    previous: jax.Array
    before: jax.Array


def empty(depth: int, like: jax.Array) -> Start:
    """Returns a stack for a tree of this `depth`, with rows of the size and type of `like`."""
    return Start(*[jnp.zeros_like(like, shape=(depth + 1, len(like)))] * 3)


def with_far_end(stack: Start, momentum: jax.Array) -> Start:
    """Makes the lowest span, the whole old half, start at the end that is not growing."""
    return stack._replace(first=put_row(stack.first, 0, momentum))


def push(stack: Start, index: jax.Array, point: Start) -> tuple[Start, jax.Array, jax.Array]:
    """Adds point number `index`. Returns the stack, the place of its top, and whether it turned."""
    height = lax.population_count(index)
    stack = Start(*(put_row(rows, height, x) for rows, x in zip(stack, point)))

    def merge(state: Any) -> Any:
        bits, top, _ = state
        earlier, later = (Start(*(get_row(rows, i) for rows in stack)) for i in (top - 1, top))
        return bits >> 1, top - 1, _turns(earlier, later, point)

    def goes_on(state: Any) -> Any:
        bits, _, turned = state
        return ((bits & 1) == 1) & ~turned

    _, top, turned = lax.while_loop(goes_on, merge, (index, height, jnp.array(False)))
    return stack, top, turned


def push_four(
    stack: Start, index: jax.Array, points: Start, far_end: jax.Array
) -> tuple[Start, list[jax.Array], list[Any]]:
    """Adds four points from an `index` that 4 divides, with no loop (Dance et al. 2025).

    Returns the stack, and for each point the place of the top and whether it turned.
    """
    height, lowest = lax.population_count(index), lax.population_count(index + 4) - 1
    evens, last, pairs = take(points, np.s_[::2]), take(points, 3), points.first.reshape(2, 2, -1)
    pair_turned = ~((pairs * (pairs[:, :1] + pairs[:, 1:])).sum(-1) > 0).all(1)
    # What is left is to merge the two pairs, and then each earlier span, all side by side.
    stack = Start(*(put_row(rows, height, x) for rows, x in zip(stack, evens)))
    stack = with_far_end(stack, far_end)
    places = jnp.arange(len(stack.first) - 1, dtype=index.dtype)
    turned = _turns(take(stack, np.s_[:-1]), take(stack, np.s_[1:]), last)
    turned &= (lowest <= places) & (places <= height)
    top = jnp.where(pair_turned[1], height + 1, jnp.where(turned, places, lowest).max())
    turns = [False, pair_turned[0], False, pair_turned[1] | turned.any()]
    return stack, [height, height, height + 1, top], turns


def _turns(a: Start, b: Start, last: Start) -> jax.Array:
    """Returns whether the span made of `a` and then `b`, up to the point `last`, has turned back.

    The last two tests reach one point across the join. They catch the turns that the first
    misses on nearly isotropic Gaussians.
    """
    total = last.before + last.first
    spans = (
        (a.first, last.first, total - a.before),
        (a.first, b.first, b.before - a.before + b.first),
        (b.previous, last.first, total - b.before + b.previous),
    )
    progress = [(end * summed).sum(-1) for *ends, summed in spans for end in ends]
    return ~(functools.reduce(jnp.minimum, progress) > 0)
