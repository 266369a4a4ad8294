"""Turns whatever holds the numbers of an observation or a value into arrays."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.digests import digest
from .._util.errors import ModelError
from .._util.stack import user_source
from ..jaxpr.layout import PyTree
from . import columns, gaps, notes, rows
from .columns import Coded
from .masked import Masked
from .precision import in_jax_precision
from .sharding import with_automatic_axes
from .table import Table

# The depth at which a pytree is taken to contain itself. It is a round choice below Python's
# default recursion limit of 1,000. Lower would refuse more finite trees, and much higher would pass
# trees that are too deep to flatten.
_DEEPEST_TREE = 400


class Proxy:
    """The base of the classes in `proxies.py`. `held.source` is the user's own object."""

    held: Any


def require_finite(tree: PyTree, what: str, source: str | None = None) -> None:
    """Refuses a pytree that contains itself, or is nested too deeply to flatten.

    If JAX met a cycle, Python's recursion counter would stay wrong.
    """
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > _DEEPEST_TREE:
            raise ModelError(
                f"{what} contains itself, or is nested over {_DEEPEST_TREE} deep.",
                source or user_source(),
                "A pytree must be finite: remove the reference back to a parent.",
            )
        if not isinstance(node, Proxy) and not jax.tree_util.all_leaves([node]):
            children = _children(node)
            if not jax.tree_util.all_leaves(children):
                pending += [(child, depth + 1) for child in children]


def _children(node: Any) -> list[Any]:
    """Returns the immediate children of a pytree's node."""
    visits = itertools.count()
    return jax.tree.leaves(node, is_leaf=lambda _: next(visits) > 0)


def source_of(value: Any) -> Any:
    """Returns the user's own object, with no proxy around it."""
    return value.held.source if isinstance(value, Proxy) else value


def as_array(value: Any, what: str, source: str | None = None) -> Any:
    """Returns one array, or a `Masked` one, from whatever object holds the numbers.

    `what` names the value in errors, and `source` is the user's line that they point to.
    """
    value = source_of(value)
    if isinstance(value, jax.Array | Masked):
        return with_automatic_axes(value)
    if is_table(value):
        note_index(value, what)
        if isinstance(value, Table):
            return value.to_numpy()
        table = as_table(value, what, source, lambda x, what: _numbers(x, what, source))
        return np.stack([table[x] for x in table], axis=-1)
    if isinstance(value, np.ma.MaskedArray):
        data = np.asarray(value)
        data = as_array(np.where(np.ma.getmaskarray(value), _typical(value), data), what, source)
        if not np.ma.is_masked(value):
            notes.current().complete.add(digest([data]))
            return data
        return Masked(np.where(value.mask, 0, data).astype(data.dtype), ~np.ma.getmaskarray(value))
    if isinstance(value, list | tuple):
        require_finite(value, what, source)
        leaves = jax.tree.leaves(value)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.asarray(value)
        if any(isinstance(leaf, np.ma.MaskedArray) for leaf in leaves):
            return as_array(np.ma.stack(value), what, source)
    return _numbers(value, what, source, noted_codes)


def _numbers(value: Any, what: str, source: str | None, code: Callable | None = None) -> Any:
    """Returns the array of one column, in JAX's precision.

    If the column's categories are not numbers and `code` is given, `code(column)` makes the array.
    """
    name = columns.name_of(value)
    if name and f"column {name!r}" not in what:
        what = f"{what} (column {name!r})"
    column = columns.read(value, what, source)
    if isinstance(column, Coded) and not column.is_categorical:
        raise columns.not_numbers(np.asarray(value), what, source)
    note_index(value, what)
    if code and isinstance(column, Coded) and column.values is None:
        return code(column)
    numbers = column.numbers if isinstance(column, Coded) else column
    if name:
        gaps.note(value, numbers, f"column {name!r}")
    return in_jax_precision(numbers, what, source)


def noted_codes(column: Coded) -> jax.Array:
    """Returns a column's codes, with a note by which the labelling can change them."""
    codes = on_device(in_jax_precision(column.codes.astype(int), column.what, None))
    notes.current().columns[id(codes)] = codes, column
    return codes


def _typical(value: np.ma.MaskedArray) -> Any:
    """Returns an entry that is present, to stand under the mask during the test of precision.

    A 0 there would widen the spread of the data, and so hide coarse rounding.
    """
    present = np.asarray(value.compressed())
    return present[0] if present.size else np.zeros((), value.dtype)


def note_frame(value: Any) -> None:
    """Notes a table or a column, by which groups can later be matched to a site's rows."""
    is_frame = hasattr(type(value), "head") and hasattr(type(value), "shape")
    if is_frame and columns.library_of(value) in ("pandas", "polars"):
        notes.current().frames[id(value)] = value


def note_index(value: Any, what: str) -> None:
    """Notes an object that has labels along its axes, which JAX will not see."""
    note_frame(value)
    library = columns.library_of(value)
    if not library or not hasattr(type(value), "shape"):
        return
    names = columns.column_names(value)
    if library == "xarray":
        if not hasattr(value, "indexes"):
            return
        names = value.dims if value.ndim > 1 else None
    if names is not None or library == "xarray" or (library == "pandas" and hasattr(value, "iloc")):
        notes.current().indexed[id(value)] = value, what
    if names is not None:
        notes.current().named[id(value)] = value, what, tuple(names)


def on_device(tree: PyTree) -> PyTree:
    """Returns the tree with each leaf that is not yet a JAX array copied into one.

    Without the copy, JAX might share the memory of a NumPy array, which its owner can write to.
    """
    with jax.core.eval_context():
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x)), tree
        )


def is_table(value: object) -> bool:
    return isinstance(value, Table) or columns.column_names(source_of(value)) is not None


def as_table(
    frame: Any, what: str, source: str | None = None, read: Callable | None = None
) -> Table:
    """Returns a data frame as a `Table`, in which a column that cannot be read holds its error.

    `read(column, what)` makes each column's array. By default it is `as_array`.
    """
    frame = source_of(frame)
    if isinstance(frame, Table):
        return frame
    names = columns.column_names(frame) or []
    table = {}
    note_index(frame, what)
    for name in names:
        label = f"column {name!r} of {what}"
        try:
            if names.count(name) > 1:
                problem = f"{what} has {names.count(name)} columns named {name!r}."
                raise ModelError(problem, source or user_source(), "Rename or drop all but one.")
            column = frame[name]
            table[name] = read(column, label) if read else as_array(column, label, source)
            note_index(column, label)
            rows.note_result("getitem", [frame], (frame, name), {}, column, label)
        except ModelError as error:
            table[name] = str(error)
    coded = notes.current().columns
    return Table(table, frozenset(name for name, x in table.items() if id(x) in coded))


def is_list_of_numbers(value: object) -> bool:
    """Returns whether a value is a non-empty list of numbers, or a rectangular nest of them."""
    if type(value) is not list or not value:
        return False
    return all(isinstance(x, int | float | np.number | np.bool_) for x in value) or (
        all(map(is_list_of_numbers, value)) and len({np.shape(x) for x in value}) == 1
    )
