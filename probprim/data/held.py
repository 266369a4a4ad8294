"""`Held`: one of the user's objects inside a model, and the array that JAX sees of it."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import columns, gaps, notes
from .arrays import Proxy, as_array, as_table, note_index, on_device
from .columns import Coded
from .precision import in_jax_precision, overflows


class Lineage(NamedTuple):
    """How an object was computed from an argument of the model.

    Attributes:
        num_rows: The length of that argument, or None if the object is a single one of its rows.
        subset: The labels by which its rows were selected, as in `d.g == "north"`.
        made_by: The name of the function that returned it.
    """

    num_rows: int | None = None
    subset: tuple[str, ...] = ()
    made_by: str = ""


@dataclass(eq=False)
class Held:
    """One of the user's objects inside a model, with what is known of where it came from.

    `source` is the object, and `what` names it in errors. If it `has_rows`, it is a table that
    enters `vmap` and `scan` column by column, and not as one matrix.
    """

    source: Any
    what: str
    has_rows: bool = False
    # If it has a NaN or an infinity, a description of the cell that this came from.
    gap: str | None = None
    lineage: Lineage = field(default_factory=Lineage)

    @functools.cached_property
    def array(self) -> Any:
        """Checks the data, and returns them as a JAX array or a `Masked` of JAX arrays."""
        if isinstance(self.source, np.ma.MaskedArray) or columns.column_names(self.source):
            return on_device(as_array(self.source, self.what))
        return _column(self.source, self.what, False)

    @functools.cached_property
    def rows(self) -> Any:
        """Returns the data as a `Table`, whose columns of labels the model need not use."""
        return as_table(self.source, self.what, read=functools.partial(_column, is_optional=True))

    def has_changed(self) -> None:
        """Forgets the cached arrays, after the model has assigned to the object."""
        for name in ("array", "rows"):
            vars(self).pop(name, None)


def _column(source: Any, what: str, is_optional: bool) -> jax.Array:
    """Returns a column as a JAX array, and notes its labels or its gaps."""
    column = columns.read(source, what)
    if isinstance(column, Coded):
        note_index(source, what)
        codes = on_device(in_jax_precision(_held_as(column.numbers), what, None))
        notes.current().columns[id(codes)] = codes, column.as_optional() if is_optional else column
        return codes
    columns.require_whole_flags(source, column, what)
    gaps.note(source, column, what)
    return on_device(in_jax_precision(_held_as(column), what, None))


def _held_as(numbers: np.ndarray) -> np.ndarray:
    """Returns the numbers, as floats if they are too large for JAX's integers.

    Such whole numbers can then still serve in arithmetic.
    """
    return numbers.astype(float) if overflows(numbers) else numbers


def sparse_product(left: Any, right: Any) -> jax.Array:
    """Returns `left @ right`, where one is a proxy of a SciPy matrix and the other a JAX array."""
    is_left = isinstance(left, Proxy)
    held = (left if is_left else right).held
    matrix, dense = (held.source, right) if is_left else (held.source.T, left.T)
    if jnp.ndim(dense) not in (1, 2) or len(dense) != matrix.shape[1]:
        raise TypeError(f"matmul got the shapes {left.shape} and {right.shape}.")
    entries = matrix.tocoo()
    values, rows, places = (
        on_device(as_array(x, held.what)) for x in (entries.data, entries.row, entries.col)
    )
    terms = (values * dense[places].T).T
    product = jax.ops.segment_sum(terms, rows, matrix.shape[0])
    return product if is_left else product.T
