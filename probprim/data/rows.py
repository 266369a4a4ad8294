"""Follows the rows of a table into its columns, and into the values that are computed from them.

A column has no labels of its own, but another column of its table may label its rows.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import columns, notes

# The results of these calls have other rows than their operands, or the same in another order.
_MOVES = re.compile(
    r"(arg_?|lex)?(sort|partition)\w*|(top|bottom)_k|take\w*|gather\w*|reverse|flip\w*|roll|shuffle"
    r"|sample|unique\w*|mode|value_counts|\w*(quantile|percentile)|join\w*|merge\w*|bincount|sql"
    r"|pivot\w*|solve|inv|cholesky|eig\w*"
)
# pandas keeps each row's index through these, so that the index shows where the row went.
_SELECTS = re.compile(
    r"getitem|sort_(values|index)|drop\w*|head|tail|take|sample|query|reindex|n(larg|small)est"
)
_RELABELS = ("reset_index", "set_index", "set_axis")


class RowOrigin(NamedTuple):
    """The table for each of whose rows, or of some selected rows, one axis of a value has an entry.

    Attributes:
        axis: The value's axis, counted from the end.
        length: The length of that axis.
        pandas_index: The value's own index, if it has one.
        selections: For each call that selected rows, the index before and after it, or else None
            and its mask.
    """

    table: Any
    axis: int
    length: int
    pandas_index: Any = None
    selections: tuple[tuple[Any, Any], ...] = ()

    def places(self) -> np.ndarray | None:
        """Returns the table's row for each entry, or None if the indexes do not show it."""
        places = np.arange(len(self.table))
        for before, after in self.selections:
            if before is None:
                places = places[after]
                continue
            if not before.is_unique or before.nlevels != after.nlevels:
                return None
            found = before.get_indexer(after)
            if (found < 0).any():
                return None
            places = places[found]
        return places


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Returns a value's shape, or None if it only leads to data, as `.loc` or a lazy table does."""
    if hasattr(type(value), "shape"):
        return tuple(value.shape)
    is_arrow = columns.library_of(value) == "pyarrow" and hasattr(value, "null_count")
    return (len(value),) if is_arrow else None


def rows_of(value: Any) -> list[RowOrigin]:
    """Returns an origin for each table whose rows a value has. A table has its own rows too."""
    noted = notes.current().rows.get(id(value))
    found = list(noted[2]) if noted else []
    if _is_table(value):
        found.append(RowOrigin(value, -2, len(value), _index_of(value)))
    return found


def note_result(
    name: str, sources: Sequence[Any], args: tuple, kwargs: dict, result: Any, what: str
) -> None:
    """Notes which tables' rows a call's result has from `sources`, the data among its arguments."""
    names = set(columns.column_names(result) or ()) if _is_table(result) else set()
    if name == "getitem" or name in ("matmul", "dot"):
        sources = [x for x in sources if x is args[0]]
    found = {}
    for place, source in enumerate(sources):
        for rows in rows_of(source):
            if names and names.issuperset(columns.column_names(rows.table) or ()):
                continue  # The result has every column that could label it.
            kept = _followed(rows, name, source, place, (args, kwargs), result)
            if kept:
                found[id(kept.table), kept.axis, *map(id, kept.selections)] = kept
    if found and not any(result is x for x in sources):
        notes.current().rows[id(result)] = result, what, tuple(found.values())


def _followed(
    rows: RowOrigin, name: str, source: Any, place: int, arguments: tuple, result: Any
) -> RowOrigin | None:
    """Returns the origin of the rows of a call's result, or None if they cannot be followed.

    Args:
        rows: The origin of the rows of `source`, which is one of the call's operands.
        name: The name of the function or method that was called.
        place: The position of `source` among the operands that are data.
        arguments: The call's positional arguments and its keyword arguments, as a pair.
    """
    args, kwargs = arguments
    shape = shape_of(result)
    index = _index_of(result)
    is_grouped = type(source).__name__.endswith("GroupBy")
    if kwargs.get("ignore_index") or (is_grouped and shape and name != "transform"):
        return None
    if index is not None and rows.pandas_index is not None and name not in _RELABELS:
        kept = rows._replace(axis=-result.ndim, length=len(index), pandas_index=index)
        if _SELECTS.fullmatch(name) and not index.equals(rows.pandas_index):
            return kept._replace(selections=(*rows.selections, (rows.pandas_index, index)))
        is_moved = _MOVES.fullmatch(name) and not _SELECTS.fullmatch(name)
        return kept if not is_moved and index.equals(rows.pandas_index) else None
    if _MOVES.fullmatch(name) or _has_moving_expression([*args, *kwargs.values()]):
        return None
    if shape is None:
        return rows
    mask = _mask_of(name, source, args[1:]) if rows.axis == -len(shape_of(source) or ()) else None
    if mask is not None and mask.dtype == bool and mask.shape == (rows.length,):
        selections = (*rows.selections, (None, mask))
        return RowOrigin(rows.table, -len(shape), int(mask.sum()), index, selections)
    if name == "getitem" and not _takes_every_row(source, args[1], rows.axis):
        return None
    axis = _axis_in(shape, rows, args[1] if name == "getattr" else name, source, place, arguments)
    return None if axis is None else rows._replace(axis=axis, pandas_index=index)


def _mask_of(name: str, source: Any, args: tuple) -> np.ndarray | None:
    """Returns the array by which a NumPy or polars call may select rows, or None if there is none.

    The caller must check that the array holds one flag for each row.
    """
    if name == "drop_nulls" and not _is_table(source):
        return ~np.asarray(source.is_null())
    if name not in ("getitem", "filter") or len(args) != 1:
        return None
    key = args[0][0] if type(args[0]) is tuple and args[0] else args[0]
    if type(key).__name__ == "Expr" and _is_table(source):
        key = source.select(key).to_series().fill_null(False)
    return np.asarray(key) if shape_of(key) else None


def _axis_in(
    shape: tuple[int, ...], rows: RowOrigin, name: str, source: Any, place: int, arguments: tuple
) -> int | None:
    """Returns the axis of a result that has the rows, counted from the end, or None if none has.

    The axis is known by its length. If several have that length, the function's `name` decides.
    """
    args, kwargs = arguments
    axes = [i - len(shape) for i, size in enumerate(shape) if size == rows.length]
    before = shape_of(source) or ()
    is_reduced = len(axes) < before.count(rows.length) and not _is_table(source)
    if is_reduced and name not in ("getitem", "matmul", "dot"):
        over = kwargs.get("axis", args[-1])
        if type(over) is not int or over % len(before) == rows.axis % len(before):
            return None
    if len(axes) < 2:
        return next(iter(axes), None)
    if name in ("T", "transpose"):
        return -1 - len(shape) - rows.axis
    if name == "stack" and len(before) == 1:
        return -2 if kwargs.get("axis", args[1] if args[1:] else 0) else -1
    is_first = name == "column_stack" or (name == "outer" and not place)
    if is_first:
        return -2
    return rows.axis if rows.axis in axes else None


def _takes_every_row(source: Any, key: Any, axis: int) -> bool:
    """Returns whether `source[key]` leaves the rows as they are."""
    if _is_table(source) and type(key) is not tuple:
        names = key if isinstance(key, list) else [key]
        return all(isinstance(x, str) for x in names)
    parts = [x for x in (key if type(key) is tuple else (key,)) if x is not None]
    rank = len(shape_of(source) or ())
    for i in [i for i, x in enumerate(parts) if x is Ellipsis]:
        parts[i : i + 1] = [slice(None)] * (rank - len(parts) + 1)
    own = parts[rank + axis :][:1]
    return bool(rank) and all(isinstance(x, slice) and x == slice(None) for x in own)


def _has_moving_expression(arguments: Sequence[Any]) -> bool:
    """Returns whether an expression of polars moves rows, as `pl.col("u").sort_by("g")` does."""
    flat = (y for x in arguments for y in (x if type(x) in (list, tuple) else (x,)))
    texts = (str(x) for x in flat if type(x).__name__ == "Expr")
    return any(_MOVES.fullmatch(name) for x in texts for name in re.findall(r"\.(\w+)\(", x))


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "shape") and columns.column_names(value) is not None


def _index_of(value: Any) -> Any:
    return value.index if hasattr(type(value), "iloc") else None
