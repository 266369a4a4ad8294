"""Finds the U-turns of a trajectory that grows one point at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .kernel import get_row, put_row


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

    height = lax.population_count(index)
    # A merged span starts where its earlier part did, so only its total need be carried.
    stack = stack._replace(first=put_row(stack.first, height, momentum))

    def merge(state: Any) -> Any:
        bits, top, total, _ = state
        earlier = Span(*(get_row(rows, top - 1) for rows in stack))
        later = Span(get_row(stack.first, top), momentum, total)
        return bits >> 1, top - 1, earlier.total + total, turns(earlier, later)

    state = (index, height, momentum, jnp.array(False))
    _, top, total, turned = lax.while_loop(lambda s: (s[0] & 1 == 1) & ~s[3], merge, state)
    last, total = put_row(stack.last, top, momentum), put_row(stack.total, top, total)
    return Span(stack.first, last, total), top, turned


def push_at_once(
    stack: Span, index: jax.Array, momentum: jax.Array
) -> tuple[Span, jax.Array, jax.Array]:
    """`push`, with every merge made side by side, so that vectorised chains have no inner loop."""
    places = jnp.arange(len(stack.total), dtype=index.dtype)
    height, lowest = lax.population_count(index), lax.population_count(index + 1) - 1
    is_held = (places < height)[:, None]
    # Row i is the span from place i to the new point.
    totals = momentum + (places[:, None] <= places) @ jnp.where(is_held, stack.total, 0)
    merged = Span(jnp.where(is_held, stack.first, momentum), momentum, totals)
    later = Span(*(jnp.vstack([x[1:], momentum]) if x.ndim > 1 else x for x in merged))
    found = jax.vmap(turns, (0, Span._make([0, None, 0])))(stack, later)
    turned = found & is_held[:, 0] & (places >= lowest)
    top = jnp.where(turned, places, lowest).max()
    span = Span(get_row(merged.first, top), momentum, get_row(totals, top))
    stack = Span(*(jnp.where((places == top)[:, None], *pair) for pair in zip(span, stack)))
    return stack, top, turned.any()


def with_ends(stack: Span, first: jax.Array, last: jax.Array) -> Span:
    """The stack, with these at the ends of its lowest span."""
    return Span(put_row(stack.first, 0, first), put_row(stack.last, 0, last), stack.total)
