"""Factors and solves blocks of variables, each of which is tied only to the one before it.

Along a chain, factoring is the square-root information form of the Kalman filter, and solving is
its smoother. A group of effects is a chain of one block.

The slabs of a block are cut into the previous block's pieces, if it has one, then its own, and last
the two pieces of the other variables and of the constant. Arrays end in the axes (group, step).
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..optimize import prefixes
from ..optimize.stretches import scan_in_stretches
from .triangular import (
    NUM_TRAILING,
    Piece,
    Slab,
    cut,
    divided_by,
    eliminate,
    joined,
    substitute,
    times,
)

# The rows of one stretch of a scan hold about this many numbers, but a stretch is allowed at least
# this many steps. Both are judgements. A larger stretch is slow for the reason that `stretches.py`
# gives, and a shorter one spends its time on the outer loop.
_STRETCH, _SHORTEST_STRETCH = 12_000, 50


class Triangle(NamedTuple):
    """The rows of a triangular factor, with a list of pieces for each piece of a block.

    A list begins on the diagonal. It goes on with the block's later pieces, those of the following
    block if this is a chain, and the trailing ones.
    """

    rows: list[list[Piece]]

    @property
    def widths(self) -> list[int]:
        return [len(row[0]) for row in self.rows]

    @property
    def is_chain(self) -> bool:
        return len(self.rows[-1]) > 1 + NUM_TRAILING

    def trailing(self, position: int, width: int) -> jax.Array:
        """Returns all the rows of a trailing piece: 0 is the other variables, 1 the constant."""
        return self._stacked(lambda row: [row[position - NUM_TRAILING]], [width])

    def following(self) -> jax.Array:
        """Returns the columns of the following block in the chain, for all the rows."""
        first = -NUM_TRAILING - len(self.rows)
        return self._stacked(lambda row: row[first:-NUM_TRAILING], self.widths)

    def _stacked(self, pick: Callable, widths: list[int]) -> jax.Array:
        # The diagonal piece lends its shape, in case all the others are None.
        return jnp.concatenate([joined([row[0], *pick(row)], [0, *widths]) for row in self.rows], 1)

    def times(self, values: jax.Array) -> jax.Array:
        """Returns the product with the blocks' values, which are shaped (column, group, step)."""
        own = cut(values, self.widths)
        later = cut(jnp.roll(values, -1, -1), self.widths) if self.is_chain else []
        rows = (_sum_of_products(row, own[i:] + later) for i, row in enumerate(self.rows))
        return jnp.concatenate(list(rows))

    def solve(self, right: jax.Array) -> jax.Array:
        """Returns the blocks' values for which `times` gives `right`."""
        offsets = self._solve_each_block(right)
        if not self.is_chain:
            return offsets
        slopes = -jax.vmap(self._solve_each_block)(self.following())
        last = jnp.zeros_like(right[..., 0])
        if prefixes.pays(right.shape[-1], len(right)):
            backwards = slopes.transpose(3, 2, 1, 0)[::-1], offsets.T[::-1]
            return prefixes.linear_recurrence(last.T, *backwards)[::-1].T

        def step(later: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
            value = row[1] + times(row[0], later)
            return value, value

        return _scan(step, last, (slopes, offsets), reverse=True)[1]

    def _solve_each_block(self, right: jax.Array) -> jax.Array:
        """Solves by back substitution within each block, ignoring the following block."""
        solved: list[jax.Array] = []
        for row, part in zip(reversed(self.rows), reversed(cut(right, self.widths))):
            solved.insert(0, divided_by(row[0], part - _sum_of_products(row[1:], solved)))
        return jnp.concatenate(solved)


def _sum_of_products(pieces: Sequence[Piece], values: Sequence[jax.Array]) -> Any:
    return sum(times(piece, x) for piece, x in zip(pieces, values) if piece is not None)


def factor_blocks(slabs: list[Slab], count: int) -> tuple[Triangle, list[Slab]]:
    """Takes out the first `count` pieces. Returns their rows, and the slabs that are left."""
    rows: list = []
    for _ in range(count):
        row, slabs = eliminate(slabs)
        rows.append(row)
    return Triangle(rows), slabs


def factor_chains(
    slabs: list[Slab], constraints: list[list[Piece]], widths: list[int], num_others: int
) -> tuple[Triangle, list[Slab]]:
    """Takes every block of the chains out of the slabs, one step after another.

    Returns the blocks' rows of the triangular factor, and the slabs that are left. Those have only
    the two trailing pieces, and still end in the axes (group, step).

    `widths` are those of a block's pieces, and `num_others` is the width of the piece for the other
    variables. Each of the `constraints` is a list of pieces whose rows must be zero. They determine
    the first pieces of the previous block, one each, and become the factor's rows for those pieces.
    The squares of a slab whose sign is -1 are subtracted, so such rows are carried along the chain
    apart from the others.
    """
    like = next(x for x in jax.tree.leaves(slabs))
    *_, num_groups, num_steps = like.shape
    every = [*widths, num_others, 1]

    def filled(rows: Sequence, widths: list[int], batch: tuple) -> list[list[Piece]]:
        """Returns triangular rows with zeros for None, so that a loop's carry keeps its type."""
        return [
            [
                jnp.zeros((width, widths[i], *batch), like.dtype) if x is None and width else x
                for x, width in zip(row or itertools.repeat(None), widths[i:])
            ]
            for i, row in enumerate(rows)
        ]

    def step(carry: dict[int, list], given: tuple) -> tuple[dict[int, list], tuple]:
        """Takes out the previous block, and returns its rows and the slabs that are left.

        For each sign, the carry holds the rows in which all the steps so far bear on the latest
        block.
        """
        own, rows = given
        slabs = [*_spaced(carry, len(widths)), *own]
        for row in rows:
            slabs = substitute(slabs, row)
        top, slabs = factor_blocks(slabs, len(widths) - len(rows))
        new, left = {}, []
        for sign in carry:
            alike = [Slab(one.pieces) for one in slabs if one.sign == sign]
            known, rest = factor_blocks(alike, len(widths))
            new[sign] = filled(known.rows, every, (num_groups,))
            left += [Slab(one.pieces, sign) for one in rest]
        return new, ([*rows, *top.rows], left)

    # A standard normal block, tied to nothing, comes before the first.
    signs = sorted({1, *(one.sign for one in slabs)})
    first = {sign: filled([None] * len(widths), every, (num_groups,)) for sign in signs}
    for row in first[1]:
        row[0] += np.eye(len(row[0]), dtype=like.dtype)[..., None]
    is_parallel = prefixes.pays(num_steps, 2 * sum(widths)) and signs == [1] and not constraints
    if is_parallel:
        after = _all_carries(first, slabs, functools.partial(filled, widths=[*widths, *every]))
        before = jax.tree.map(lambda x, xs: _prepended(x, xs[..., :-1]), first, after)
        _, (tops, left) = jax.vmap(step, -1, -1)(before, (slabs, []))
        last = jax.tree.map(lambda xs: xs[..., -1], after)
    else:
        last, (tops, left) = _scan(step, first, (slabs, constraints))
    final = _spaced(last, len(widths))
    rest: list[Slab] = []
    end = [one.pieces[i:] for i, one in enumerate(final)]
    if len(signs) > 1:
        (end,), rest = factor_blocks(final, len(widths))
    tops = filled(tops, [*widths, *every], (num_groups, num_steps))
    end = filled(end, [*widths, *every], (num_groups,))
    triangle = Triangle(jax.tree.map(lambda xs, x: _appended(xs[..., 1:], x), tops, end))
    if is_parallel:
        return triangle, _residuals(triangle, slabs, num_others)
    at_the_end = functools.partial(jnp.pad, pad_width=[(0, 0)] * 3 + [(num_steps - 1, 0)])
    rest = [Slab(one.pieces[len(widths) :], one.sign) for one in rest]
    return triangle, left + jax.tree.map(lambda x: at_the_end(x[..., None]), rest)


def _prepended(first: jax.Array, others: jax.Array) -> jax.Array:
    return jnp.concatenate([first[..., None], others], -1)


def _appended(others: jax.Array, last: jax.Array) -> jax.Array:
    return jnp.concatenate([others, last[..., None]], -1)


def _spaced(carry: dict[int, list], count: int) -> list[Slab]:
    """Returns a carry's rows as slabs of the next step, with None for that step's own pieces."""
    return [
        Slab([*[None] * i, *row[:-NUM_TRAILING], *[None] * count, *row[-NUM_TRAILING:]], sign)
        for sign, rows in carry.items()
        for i, row in enumerate(rows)
    ]


def _all_carries(first: dict[int, list], slabs: list[Slab], filled: Callable) -> dict[int, list]:
    """Returns the carry after each step, by a parallel scan.

    A span of steps is summarised by the rows that it leaves on the blocks at its two ends. Two
    spans are joined by taking out the block between them, and that operation is associative.
    """
    count = len(first[1])
    *_, num_groups, num_steps = jax.tree.leaves(slabs)[0].shape

    def join(earlier: list, later: list) -> list:
        # The pieces are those of the middle, the start and the end, and then the trailing ones.
        gap, rows = [None] * count, []
        for i, (a, b) in enumerate(zip(earlier, later)):
            a, b = [None] * i + a, [None] * i + b
            rows += [[*a[count : 2 * count], *a[:count], *gap, *a[2 * count :]]]
            rows += [[*b[:count], *gap, *b[count:]]]
        span = factor_blocks(list(map(Slab, rows)), 3 * count)[0].rows[count:]
        return filled(span, batch=(num_groups,))

    is_first = np.arange(num_steps) == 0
    start = jax.tree.map(lambda x: x[..., None] * is_first, _spaced(first, count))
    spans = factor_blocks([*start, *slabs], 2 * count)[0].rows
    spans = prefixes.prefixes(join, _steps_first(filled(spans, batch=(num_groups, num_steps))))
    return {1: _steps_last(spans[count:])}


def _residuals(triangle: Triangle, slabs: list[Slab], num_others: int) -> list[Slab]:
    """Returns the slabs with the chains at their means, as functions of the trailing pieces."""
    widths = [num_others, 1]
    rest = [triangle.trailing(i, width) for i, width in enumerate(widths) if width]
    means = jax.vmap(triangle.solve)(-jnp.concatenate(rest))

    def at(mean: jax.Array, slab: Slab) -> jax.Array:
        before = jnp.pad(mean[..., :-1], [(0, 0), (0, 0), (1, 0)])
        return _sum_of_products(
            slab.pieces, cut(jnp.concatenate([before, mean]), triangle.widths * 2)
        )

    def residual(slab: Slab) -> jax.Array:
        like = jax.tree.leaves(slab)[0]
        own = joined([like, *slab.pieces[-NUM_TRAILING:]], [0, *widths])
        is_read = any(x is not None for x in slab.pieces[:-NUM_TRAILING])
        return own + jax.vmap(at, (0, None))(means, slab) if is_read else own

    return [Slab(cut(residual(slab), widths)) for slab in slabs]


def _steps_first(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)


def _steps_last(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def _scan(step: Callable, first: Any, rows: Any, **options: bool) -> tuple[Any, Any]:
    """Does what `lax.scan` does, along the last axis of the rows and in stretches."""
    leaves = jax.tree.leaves(rows)
    length, size = leaves[0].shape[-1], sum(x.size for x in leaves)
    longest = max(_STRETCH * length // size, _SHORTEST_STRETCH)
    # Stretches of one length spare a second loop for what is left over.
    even = (n for n in range(longest, longest // 2, -1) if length % n == 0)
    longest = length if length <= longest else next(even, longest)
    last, outs = scan_in_stretches(step, first, _steps_first(rows), length, longest, **options)
    return last, _steps_last(outs)
