"""Adds up rows by group with gathers, from tables of indices that are made once.

Each group's rows are cut into chunks of one width, and a gather and a sum add up many chunks at
once. The sum of each group's first chunk goes straight into its total. The sums of the further
chunks are the rows of the next level, which treats them in the same way. No shape depends on the
data, and a very large group costs no more than many small ones.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A GPU adds up a wide chunk with this many threads at a time, so widths are rounded up to it.
_WARP = 32
# A launch takes as long as reading about this many entries of each of a thousand chains.
_ENTRIES_OF_A_LAUNCH = 8000


class Tables(NamedTuple):
    """The indices with which `totals` adds up rows by group.

    Each table is shaped (chunk, width), and has the places of the entries that each chunk adds up.
    The place past the end is padding.

    Attributes:
        of_rows: The rows' first chunks, one for each group, and then any further chunks.
        further: The further chunks of each later level that has any.
        last: The first chunks of all later levels side by side, as places in those levels' joined
            rows. It is None if there are no later levels.
    """

    of_rows: list[Any]
    further: list[jax.Array]
    last: jax.Array | None


def _levels(num_rows: int, num_groups: int, narrowest: int) -> list[tuple[int, int]]:
    """Returns each level's width, and the most further chunks that it can have.

    A chunk is at least as wide as the mean group, so no level has more further chunks than there
    are groups.
    """
    mean = math.ceil(num_rows / num_groups)
    width = min(max(mean if mean < _WARP else mean + -mean % _WARP, narrowest), num_rows)
    count = (num_rows - 1) // width
    return [(width, count), *(_levels(count, num_groups, narrowest) if count else ())]


def tables(owners: jax.Array, num_groups: int) -> Tables:
    """Returns the tables, given each row's group, or `num_groups` for a row that is in none."""

    def cost(levels: list[tuple[int, int]]) -> int:
        return sum((num_groups + count) * width + _ENTRIES_OF_A_LAUNCH for width, count in levels)

    levels = min((_levels(len(owners), num_groups, 2**power) for power in range(1, 12)), key=cost)
    order, sizes = jnp.argsort(owners), jnp.bincount(owners, length=num_groups + 1)[:-1]
    groups, firsts, further = jnp.arange(num_groups), [], []
    for width, count in levels:
        firsts.append(_table(order, sizes, groups, jnp.zeros_like(groups), width))
        if count:
            chunks = jnp.maximum(sizes - 1, 0) // width
            # The spare chunks fall to the last group, past the end of its rows.
            owner = jnp.repeat(groups, chunks, total_repeat_length=count)
            number = 1 + jnp.arange(count) - (jnp.cumsum(chunks) - chunks)[owner]
            further.append(_table(order, sizes, owner, number, width))
            order, sizes = jnp.arange(count), chunks
    starts = np.cumsum([0, *map(len, further)]).tolist()
    moved = [
        jnp.where(table + start < end, table + start, starts[-1])
        for table, start, end in zip(firsts[1:], starts, starts[1:])
    ]
    return Tables([firsts[0], *further[:1]], further[1:], jnp.hstack(moved) if moved else None)


def _table(
    order: jax.Array, sizes: jax.Array, owner: jax.Array, number: jax.Array, width: int
) -> jax.Array:
    """Returns the table of some chunks, given each one's group and its number within that group.

    `order` has the rows' places sorted by group, and `sizes` the number of rows in each group.
    """
    within = width * number[:, None] + jnp.arange(width)
    places = order.take((jnp.cumsum(sizes) - sizes)[owner, None] + within, mode="clip")
    return jnp.where(within < sizes[owner, None], places, len(order)).astype(jnp.int32)


def sums(rows: jax.Array, table: jax.Array) -> jax.Array:
    """Returns the sum of the rows in each chunk of a table."""
    padded = jnp.pad(rows, [(0, 1)] + [(0, 0)] * (rows.ndim - 1)).at[table]
    # Only the padding is read twice, and its derivative is never used.
    taken = padded.get(mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)
    return taken.sum(1)


def totals(sums_of: Callable[[Any], jax.Array], tables: Tables) -> jax.Array:
    """Returns each group's total. `sums_of` adds up the chunks of each of `tables.of_rows`."""
    total, *levels = map(sums_of, tables.of_rows)
    for table in tables.further:
        levels.append(sums(levels[-1], table))
    return total if tables.last is None else total + sums(jnp.concatenate(levels), tables.last)
