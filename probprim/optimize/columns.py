"""On an accelerator, picks columns before a gather in place of after it.

In `intercept, slope = effects[group].T` the gather has several numbers for each row. Once the
columns are picked from `effects` itself, each has a gather of its own, whose gradient `scatters.py`
can add up without storing the rows.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from .._util import compat
from .._util.compat import Equation
from ..flat.expressions import Expressions, Value
from ..jaxpr.axes import follow
from .gathers import Grouping
from .narrowing import resized

# These primitives only pick or move entries.
_PICKS = {"slice", "split", "unstack", "squeeze", "transpose"}


def pick_before_gather(
    into: Expressions, eqn: Equation, operands: list[Value]
) -> list[Value] | None:
    """Returns the results of an equation that picks columns of a gather, as gathers, or None."""
    source = operands[0].step if eqn.primitive.name in _PICKS else None
    grouping = Grouping.of(source.eqn) if source else None
    if source is None or grouping is None or not grouping.is_gather:
        return None
    table, indices = source.operands
    in_table = [i for i in range(table.aval.ndim) if i not in grouping.whole_in_groups]
    in_rows = [i for i in range(grouping.rows.ndim) if i not in grouping.whole_in_rows]
    numbers = source.eqn.params["dimension_numbers"]
    is_by_one_index = indices.shape[1:] == (1,) and numbers.collapsed_slice_dims == (*in_table,)
    if not is_by_one_index or numbers.start_index_map != (*in_table,) or len(in_rows) != 1:
        return None
    if (axis := follow(eqn, 0, in_rows[0])) is None:
        return None
    on_table = resized(eqn, axis, table.shape[in_table[0]])
    options = {name: source.eqn.params[name] for name in ("mode", "fill_value")}

    def gathered(indices: jax.Array, columns: jax.Array) -> jax.Array:
        others = tuple(i for i in range(columns.ndim) if i != axis)
        sizes = [1 if i == axis else n for i, n in enumerate(columns.shape)]
        along = lax.GatherDimensionNumbers(others, (axis,), (axis,))
        return lax.gather(columns, indices, along, sizes, **options)

    def picked(table: jax.Array, indices: jax.Array) -> list[jax.Array]:
        columns = compat.rebind(on_table, [jnp.moveaxis(table, in_table, in_rows)])
        return list(map(functools.partial(gathered, indices), columns))

    return into.call(picked, table, indices)
