"""Does the sums by group of a scatter-add, and of a gather's gradient, as `chunks.py` describes.

JAX would do each by a scatter. On a GPU, atomic sums would keep one key from repeating its
draws, and without them XLA sorts the rows of all the chains in every gradient. But the groups are
data, so they can be sorted once.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._util import compat, devices
from .._util.compat import Equation
from ..jaxpr.axes import follow
from ..jaxpr.evaluation import evaluate_jaxpr
from . import chunks
from .chunks import Tables

# Groups are numbered in floats, and float32 counts exactly up to here.
_MOST_ENTRIES = 2**24


class Grouping(NamedTuple):
    """A gather from an array of `groups` to one of `rows`, or a scatter-add the other way.

    Some axes pass whole from the one array to the other, as the columns do in `effects[group]`.
    They are `whole_in_groups` and `whole_in_rows`. The other axes number the groups and the rows.
    """

    eqn: Equation
    groups: jax.core.ShapedArray
    rows: jax.core.ShapedArray
    whole_in_groups: tuple[int, ...]
    whole_in_rows: tuple[int, ...]

    @staticmethod
    def of(eqn: Equation) -> "Grouping | None":
        """Returns the grouping of a gather or scatter-add of floats whose indices may repeat.

        The result is None for any other equation, and on a CPU, where a scatter is quick.
        """
        name = eqn.primitive.name
        if name not in ("gather", "scatter-add") or eqn.params["unique_indices"]:
            return None
        groups, _, rows, *_ = (x.aval for x in (*eqn.invars, *eqn.outvars))
        is_real = jnp.issubdtype(groups.dtype, jnp.floating) and rows.size > 0
        if devices.platform() == "cpu" or not (is_real and 0 < groups.size < _MOST_ENTRIES):
            return None
        numbers = eqn.params["dimension_numbers"]
        if name == "gather":
            moves = {axis: follow(eqn, 0, axis) for axis in range(groups.ndim)}
            whole = {a: b for a, b in moves.items() if b is not None and b in numbers.offset_dims}
        else:
            moves = {axis: follow(eqn, 2, axis) for axis in numbers.update_window_dims}
            whole = {b: a for a, b in moves.items() if b is not None}
        return Grouping(eqn, groups, rows, tuple(whole), tuple(whole.values()))

    @property
    def is_gather(self) -> bool:
        return self.eqn.primitive.name == "gather"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.groups.shape[axis] for axis in self.whole_in_groups)

    @property
    def num_columns(self) -> int:
        """The entries of one row, or of one group."""
        return math.prod(self.whole_shape)

    def as_rows(self, rows: jax.Array) -> jax.Array:
        """Returns some or all of the `rows` as an array shaped (row, *whole_shape)."""
        last = range(-len(self.whole_shape), 0)
        return jnp.moveaxis(rows, self.whole_in_rows, last).reshape(-1, *self.whole_shape)

    def as_groups(self, x: jax.Array) -> jax.Array:
        """Returns an array shaped (group, *whole_shape) in the shape of the `groups`."""
        others = [n for axis, n in enumerate(self.groups.shape) if axis not in self.whole_in_groups]
        last = range(-len(self.whole_shape), 0)
        return jnp.moveaxis(x.reshape(*others, *self.whole_shape), last, self.whole_in_groups)

    def tables(self, indices: jax.Array) -> Tables:
        """Returns the tables of `chunks.py` for these indices.

        Each row's group is found by passing the groups' numbers through the equation.
        """
        count = self.groups.size // self.num_columns
        numbers = self.as_groups(
            jnp.arange(1, count + 1, dtype=jnp.float32).repeat(self.num_columns)
        )
        if self.is_gather:
            found = jax.jvp(lambda x: self._apply(x, indices), (numbers,), (numbers,))[1]
        else:
            options = {x: self.eqn.params[x] for x in ("dimension_numbers", "mode")}
            add = functools.partial(jax.lax.scatter_add, 0 * numbers, indices, **options)
            (found,) = jax.vjp(add, jnp.zeros(self.rows.shape, numbers.dtype))[1](numbers)
        owners = self.as_rows(found).reshape(-1, self.num_columns)[:, 0].astype(jnp.int32) - 1
        return chunks.tables(jnp.where(owners < 0, count, owners), count)

    def totals(self, rows: jax.Array, tables: Tables) -> jax.Array:
        """Returns the sums of the `rows`, in the shape of the `groups`."""
        sums_of = functools.partial(chunks.sums, self.as_rows(rows))
        return self.as_groups(chunks.totals(sums_of, tables))

    def gather(self) -> Callable:
        """Returns the gather as a function of its operands and the `tables`.

        Its derivative is the transpose of `totals`.
        """
        gather = jax.custom_jvp(lambda groups, indices, tables: self._apply(groups, indices))

        @gather.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
            rows = gather(*primals)
            spread = jax.linear_transpose(lambda x: self.totals(x, primals[2]), rows)
            return rows, spread(tangents[0])[0]

        return gather

    def scatter(self, totals: Callable) -> Callable:
        """Returns the scatter-add as a function of its operands and the tables.

        `totals` takes the rows and those tables. The derivative remains a scatter-add, since that
        transposes to a gather.
        """
        scatter = jax.custom_jvp(lambda groups, indices, *rest: groups + totals(*rest))

        @scatter.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
            return scatter(*primals), self._apply(tangents[0], primals[1], tangents[2])

        return scatter

    def _apply(self, *operands: jax.Array) -> jax.Array:
        return compat.rebind(self.eqn, operands)[0]


def with_tables(fun: Callable, *args: jax.Array) -> jax.Array:
    """Returns `fun(*args)`, in which each gather and scatter-add makes its tables as it runs."""

    def apply(eqn: Equation, operands: list) -> list:
        if (grouping := Grouping.of(eqn)) is None:
            return compat.rebind(eqn, operands)
        operation = grouping.gather() if grouping.is_gather else grouping.scatter(grouping.totals)
        return [operation(*operands, grouping.tables(operands[1]))]

    return evaluate_jaxpr(jax.make_jaxpr(fun)(*args), args, apply)[0]
