"""On an accelerator, adds up by group with gathers, as in the gradient of `a[group]`.

Such a sum is otherwise a scatter. With atomic sums one key would not repeat its draws, and without
them XLA sorts the rows of all the chains in every gradient. But the groups are data, so they can be
sorted once. Each group's rows are cut into chunks of one width, and a gather and a sum add up all
the chunks at once. The chunks' sums are then added up in the same way, until each group has one. No
shape depends on the data, and a very large group costs no more than many small ones.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._util import compat, devices
from .._util.compat import Equation
from ..flat.expressions import Expressions, Value, is_stored, upstream

# Entries are numbered in floats, and float32 counts exactly up to here.
_MOST_ENTRIES = 2**24
# A launch takes as long as reading about this many entries of each of a thousand chains.
_ENTRIES_OF_A_LAUNCH = 2000


def avoid_scatters(expressions: Expressions, results: list[Value]) -> None:
    """Rewrites gathers and scatter-adds so that neither they nor their gradients scatter.

    This applies to the steps that `results` need whose indices are known and may repeat, and does
    nothing on a CPU. The steps are changed in place, so this must run after every other rewrite.
    """
    if devices.platform() == "cpu":
        return
    for step in upstream(results, is_stored)[0]:
        eqn, name = step.eqn, step.eqn.primitive.name
        if name not in ("gather", "scatter-add") or eqn.params["unique_indices"]:
            continue
        groups, indices, *updates = step.operands
        rows = (updates or step.results)[0]
        is_real = jnp.issubdtype(groups.aval.dtype, jnp.floating)
        if is_real and indices.is_known and 0 < groups.size < _MOST_ENTRIES and rows.size:
            plan = functools.partial(_tables_of, eqn, groups.aval, rows.aval)
            operation = _as_scatter(eqn) if updates else _as_gather(eqn)
            (new,) = expressions.call(operation, *step.operands, *expressions.call(plan, indices))
            assert new.step is not None
            step.eqn, step.operands = new.step.eqn, new.operands


def _apply(eqn: Equation, *operands: jax.Array) -> jax.Array:
    return compat.rebind(eqn, operands)[0]


def _tables_of(
    eqn: Equation, groups: jax.core.ShapedArray, rows: jax.core.ShapedArray, indices: jax.Array
) -> list[jax.Array]:
    """Returns the `tables` for a gather or a scatter-add with these indices.

    Each row's group is found by passing the groups' numbers through the equation.
    """
    numbers = jnp.arange(1, groups.size + 1, dtype=jnp.float32).reshape(groups.shape)
    if eqn.primitive.name == "gather":
        found = jax.jvp(lambda x: _apply(eqn, x, indices), (numbers,), (numbers,))[1]
    else:
        options = {x: eqn.params[x] for x in ("dimension_numbers", "mode")}
        add = functools.partial(jax.lax.scatter_add, jnp.zeros_like(numbers), indices, **options)
        (found,) = jax.vjp(add, jnp.zeros(rows.shape, numbers.dtype))[1](numbers)
    owners = found.ravel().astype(jnp.int32) - 1
    return tables(jnp.where(owners < 0, groups.size, owners), groups.size)


def _num_chunks(num_rows: int, num_groups: int, width: int) -> list[int]:
    """Returns the most chunks that each level can have. The last has one for each group."""
    counts, largest = [num_rows], num_rows
    while largest > width:
        counts.append(min(counts[-1], counts[-1] // width + num_groups))
        largest = math.ceil(largest / width)
    return [*counts[1:], num_groups]


def tables(owners: jax.Array, num_groups: int) -> list[jax.Array]:
    """Returns the tables of indices with which `totals` adds up rows by group, one for each level.

    `owners` has each row's group, or `num_groups` for a row that is in none. A table is shaped
    (chunk, width), and has the places of the entries that each chunk adds up. The first table
    indexes the rows, and each later one the chunks' sums from the level before. The place past the
    end is padding. The last table has one chunk for each group.
    """

    def cost(width: int) -> int:
        return sum(
            x * width + _ENTRIES_OF_A_LAUNCH for x in _num_chunks(len(owners), num_groups, width)
        )

    width = min((min(2**power, len(owners)) for power in range(2, 12)), key=cost)
    counts, made = _num_chunks(len(owners), num_groups, width), []
    order, sizes = jnp.argsort(owners), jnp.bincount(owners, length=num_groups + 1)[:-1]
    for level, count in enumerate(counts, 1):
        chunks = -(-sizes // width) if level < len(counts) else jnp.ones_like(sizes)
        # The spare chunks fall to the last group, past the end of its entries.
        owner = jnp.repeat(jnp.arange(num_groups), chunks, total_repeat_length=count)
        number = jnp.arange(count) - (jnp.cumsum(chunks) - chunks)[owner]
        within = width * number[:, None] + jnp.arange(width)
        places = order.take((jnp.cumsum(sizes) - sizes)[owner, None] + within, mode="clip")
        made.append(jnp.where(within < sizes[owner, None], places, len(order)).astype(jnp.int32))
        order, sizes = jnp.arange(count), chunks
    return made


def totals(rows: jax.Array, tables: tuple[jax.Array, ...]) -> jax.Array:
    """Returns the sum of a vector's entries in each group."""
    for table in tables:
        # Only the padding is read twice, and its derivative is never used.
        padded = jnp.pad(rows, (0, 1)).at[table]
        rows = padded.get(
            mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        ).sum(1)
    return rows


def _as_gather(eqn: Equation) -> Callable:
    """Returns the gather, with a derivative whose transpose is `totals`."""
    gather = jax.custom_jvp(lambda groups, indices, *tables: _apply(eqn, groups, indices))

    @gather.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        rows = gather(*primals)
        like = jax.ShapeDtypeStruct((rows.size,), rows.dtype)
        spread = jax.linear_transpose(lambda x: totals(x, primals[2:]), like)
        return rows, spread(tangents[0].ravel())[0].reshape(rows.shape)

    return gather


def _as_scatter(eqn: Equation) -> Callable:
    """Returns a function that computes the scatter-add with `totals`.

    The derivative remains a scatter-add, since that transposes to a gather.
    """

    @jax.custom_jvp
    def scatter(
        groups: jax.Array, indices: jax.Array, rows: jax.Array, *tables: jax.Array
    ) -> jax.Array:
        return groups + totals(rows.ravel(), tables).reshape(groups.shape)

    @scatter.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        return scatter(*primals), _apply(eqn, tangents[0], primals[1], tangents[2])

    return scatter
