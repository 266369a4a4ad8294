"""On an accelerator, rewrites a density so that neither it nor its gradient scatters.

The gradient of `a[group]` adds up one number for each row of each chain. Those numbers are not
stored if they are cheap to compute. Instead the data are put in the order of the chunks once, and
each chunk computes its own rows as it adds them up, which XLA does in one kernel.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._util import compat, devices
from ..flat.expressions import Expressions, Step, Value, is_stored, upstream
from . import chunks
from .chunks import Tables
from .gathers import Grouping
from .narrowing import Narrowed
from .row_sums import RowSum, row_sum

# Each gather's gradient computes all the rows again, so rows with more gathers than this are stored
# once instead. So are rows with any of the primitives in _DEAR. Both are judgements.
_MOST_GATHERS = 6
_DEAR = {"dot_general", "lgamma", "digamma"}


def sum_with_gradient(into: Expressions, rows: Value) -> Value | None:
    """Returns the sum of rows that read latents by group, with the steps of its gradient recorded.

    `avoid_scatters` can then see how the rows of each scatter-add are computed. The result is None
    on a CPU, and for other rows.
    """
    found = None if devices.platform() == "cpu" else RowSum.of(rows)
    if found is None or not (_is_cheap(found) and any(map(_grouping, found.steps))):
        return None
    all_rows, latents = found.all_rows(), tuple(range(found.num_latents))
    return row_sum(into, found, jax.value_and_grad(lambda *xs: all_rows(*xs).sum(), latents))


def avoid_scatters(expressions: Expressions, results: list[Value]) -> bool:
    """Rewrites the gathers and scatter-adds that `results` need, if their indices are known.

    The steps are changed in place, so this must run after every other rewrite. The last step is
    changed first, so that each sees the earlier ones as they were. Returns whether any was changed.
    """
    steps = upstream(results, is_stored)[0]
    changed = [(step, grouping) for step in steps if (grouping := _grouping(step))]
    for step, grouping in reversed(changed):
        tables = expressions.call_with_trees(grouping.tables, step.operands[1])
        if grouping.is_gather:
            operation = grouping.gather()
        elif in_chunks := _in_chunks(expressions, grouping, step.operands[2], tables):
            totals, tables = in_chunks
            operation = grouping.scatter(totals)
        else:
            operation = grouping.scatter(grouping.totals)
        new = expressions.call_with_trees(operation, *step.operands, tables)
        step.eqn, step.operands = new.step.eqn, new.operands
    return bool(changed)


def _grouping(step: Step) -> Grouping | None:
    """Returns the step's grouping if its tables can be made once, in little memory, else None."""
    grouping = Grouping.of(step.eqn)
    if grouping is None or not step.operands[1].is_known:
        return None
    # Indices that change in a scan need tables for every step, each with an entry for every group.
    is_sparse = grouping.groups.size > grouping.rows.size
    return None if is_sparse and compat.is_batched(step.operands[1].known) else grouping


def _is_cheap(found: RowSum) -> bool:
    """Returns whether computing the rows again costs less than storing them.

    XLA stores a matrix product anyway, and any step that has several numbers for each row.
    """
    names = [step.eqn.primitive.name for step in found.steps]
    is_narrow = all(x.size <= found.length for step in found.steps for x in step.results)
    return is_narrow and _DEAR.isdisjoint(names) and names.count("gather") <= _MOST_GATHERS


def _in_chunks(
    into: Expressions, grouping: Grouping, rows: Value, tables: Tables
) -> tuple[Callable, Tables] | None:
    """Returns a function like `grouping.totals` that computes the rows itself, and its tables.

    In those tables, the rows' places are replaced by a mask of the padding and by the rows' inputs.
    The result is None unless each row is cheap, and depends only on its own data and the latents.
    """
    found = RowSum.of(rows)
    if found is None or grouping.num_columns > 1 or not _is_cheap(found):
        return None
    if (block := found.narrowed_rows(tables.of_rows[0].shape[1])) is None:
        return None

    def in_order(table: Value) -> list[Value]:
        def take(x: Value, axis: int) -> Value:
            return into.call(functools.partial(jnp.take, axis=axis, mode="clip"), x, table)[0]

        pieces = [x if axis is None else take(x, axis) for x, axis in zip(found.inputs, block.axes)]
        return [*into.call(lambda places: places < found.length, table), *pieces]

    totals = functools.partial(_totals, grouping, block)
    return totals, tables._replace(of_rows=list(map(in_order, tables.of_rows)))


def _totals(grouping: Grouping, block: Narrowed, _: jax.Array, tables: Tables) -> jax.Array:
    def sum_of_chunk(is_row: jax.Array, *pieces: jax.Array) -> jax.Array:
        return jnp.where(is_row, block.run(*pieces)[0].ravel(), 0).sum()

    def sums_of(arrays: list[jax.Array]) -> jax.Array:
        axes = (0, *block.axes)
        # Without the barrier, two sums would share their rows, and XLA would store those.
        own = lax.optimization_barrier({i: x for i, x in enumerate(arrays) if axes[i] is not None})
        return jax.vmap(sum_of_chunk, axes)(*(own.get(i, x) for i, x in enumerate(arrays)))

    return grouping.as_groups(chunks.totals(sums_of, tables))
