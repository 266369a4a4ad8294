"""Writes the result of a reduction as nested tuples, and puts such a record back in its place.

A record begins with its kind. A "digest" can only be compared. The others hold the numbers: one
"scalar", an "array" by position, or a "table" by the labels of its rows and its columns.
"""

import datetime
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import columns

Record = tuple


def recorded(result: Any, keys: Sequence[str] = ()) -> Record:
    """Returns a record that holds the result's numbers, or a digest if they cannot be held.

    Args:
        keys: The columns of a table that label its rows, if its index does not.
    """
    if is_scalar(result):
        return "scalar", *_scalar_record(result)
    if _is_labelled(result):
        rows, by_name = _cells(result, keys)
        if all(x.dtype.kind in "biufmM" for x in by_name.values()):
            return "table", rows, tuple((name, _numbers(x)) for name, x in by_name.items())
    elif np.asarray(result).dtype.kind in "biufmM":
        return "array", np.shape(result), _numbers(np.asarray(result))
    return digest_of(result)


def digest_of(result: Any, length: int | None = None) -> Record:
    """Returns a record by which another result can be compared with this one's first `length` rows.

    Whole numbers and text are hashed. Another machine may round differently, so real numbers are
    recorded by a random projection, and by the amount by which that may be off.
    """
    array = np.atleast_1d(np.asarray(result))[:length]
    if array.dtype.kind != "f":
        is_whole = array.dtype.kind in "biu"
        content = array.astype(np.int64).tobytes() if is_whole else repr(array.tolist()).encode()
        return "digest", len(array), hashlib.blake2b(content, digest_size=16).hexdigest()
    weights = np.random.RandomState(0).standard_normal(array.size)  # NumPy never changes these.
    terms = weights * np.nan_to_num(array.ravel(), posinf=0, neginf=0)
    # A round choice: less could take rounding for a change, and more could miss a small change.
    slack = 100 * np.finfo(array.dtype).eps * np.linalg.norm(terms)
    return "digest", len(array), float(terms.sum()), float(slack)


def agree(first: Any, second: Any) -> bool:
    """Returns whether two records, or two parts of records, differ only by rounding."""
    if type(first) is not tuple or type(second) is not tuple:
        is_real = isinstance(first, float) and isinstance(second, float)
        # The tolerance is a round choice, of about 100 times float32's precision.
        return math.isclose(first, second, rel_tol=1e-5) if is_real else first == second
    if len(first) == len(second) == 4 and first[:2] == second[:2] == ("digest", first[1]):
        return abs(first[2] - second[2]) <= max(first[3], second[3])
    return len(first) == len(second) and all(map(agree, first, second))


def is_scalar(result: Any) -> bool:
    return not np.ndim(result) and columns.library_of(result) != "xarray"


def restored(record: Record, result: Any, keys: Sequence[str] = ()) -> Any:
    """Returns `result` with the recorded numbers in place of its own, or None if they do not fit.

    The rows and columns of a table that the record lacks keep their own numbers.
    """
    kind, *content = record
    if kind not in ("scalar", "array", "table"):
        return None
    if kind == "scalar" and is_scalar(result):
        return _scalar(content[0], content[1], result)
    if kind == "table" and _is_labelled(result):
        return _table(content[0], content[1], result, keys)
    if kind == "table" and len(content[0]) > 1 and len(content[1]) == 1:
        numbers = content[1][0][1]  # The statistics of a table's columns meet those of a matrix.
    elif kind == "table":
        numbers = tuple(x for _, column in content[1] for x in column)
    else:
        numbers = content[-1] if kind == "array" else (content[-1],)
    if len(numbers) != np.size(result):
        return None
    array = _array(numbers, np.asarray(result).dtype).reshape(np.shape(result))
    if _is_labelled(result):
        rows, by_name = _cells(result, keys)
        by_column = zip(by_name, array.reshape(len(rows), -1).T)
        return _table(rows, [(name, _numbers(x)) for name, x in by_column], result, keys)
    return result.copy(data=array) if columns.library_of(result) == "xarray" else array


def _scalar_record(value: Any) -> tuple[str, Any]:
    """Returns a scalar's kind ("date", "seconds", "number" or "text") and its plain value."""
    if isinstance(value, datetime.date):
        return "date", value.isoformat()
    if isinstance(value, datetime.timedelta):
        return "seconds", value.total_seconds()
    array = np.asarray(value)
    if array.dtype.kind in "biufmM":
        return "number", _numbers(array)[0]
    return "text", None if value is None else str(value)


def _scalar(kind: str, value: Any, like: Any) -> Any:
    """Returns the scalar that `_scalar_record` wrote, in the type of `like`."""
    if kind == "date":
        return type(like).fromisoformat(value)
    if kind == "seconds":
        return type(like)(seconds=value)
    if kind == "text":
        return value if isinstance(like, str | None) else type(like)(value)
    number = _array((value,), np.asarray(like).dtype)[0]
    return number if hasattr(like, "dtype") else number.item()


def _numbers(array: np.ndarray) -> tuple:
    """Returns the entries as Python's numbers, with times in nanoseconds and None for NaN."""
    if array.dtype.kind in "mM":
        array = array.astype(f"{array.dtype.kind}8[ns]").view(np.int64)
    return tuple(None if math.isnan(x) else x for x in array.ravel().tolist())


def _array(numbers: Sequence, like: np.dtype) -> np.ndarray:
    """Returns the array that `_numbers` wrote, as times or reals if the type `like` is of those."""
    if like.kind in "mM":
        return np.array(numbers, np.int64).view(f"{like.kind}8[ns]")
    array = np.array([np.nan if x is None else x for x in numbers])
    return array.astype(like) if like.kind == "f" else array


def _is_labelled(result: Any) -> bool:
    """Returns whether a result is a Series or a table of pandas, or a table of polars."""
    return hasattr(type(result), "iloc") or hasattr(type(result), "with_columns")


def _cells(table: Any, keys: Sequence[str]) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """Returns the label of each row of a Series or a table, and its other columns by name."""
    names = columns.column_names(table)
    if names is None:
        return tuple(map(row_label, table.index)), {"": np.asarray(table)}
    keys = [name for name in keys if name in names]
    index = getattr(table, "index", None) if columns.library_of(table) == "pandas" else None
    by_position = range(len(table)) if index is None else index
    labels = zip(*(table[x] for x in keys)) if keys else by_position
    by_name = {str(name): np.asarray(table[name]) for name in names if name not in keys}
    return tuple(map(row_label, labels)), by_name


def row_label(label: Any) -> str:
    """Returns a row's label, or its tuple of labels, as text that is the same in every library."""
    parts = label if isinstance(label, tuple) else (label,)
    plain = (x.item() if isinstance(x, np.number) else x for x in parts)
    return ", ".join(repr(columns.as_label(x)) for x in plain)


def _table(rows: Sequence[str], by_column: Sequence, like: Any, keys: Sequence[str]) -> Any:
    """Returns the Series or table `like`, with the recorded numbers wherever their labels match.

    `rows` labels the recorded rows, and `by_column` pairs each column's name with its numbers. The
    result is None if the two have no column in common.
    """
    own_rows, own_columns = _cells(like, keys)
    if len(by_column) == len(own_columns) == 1:  # A Series has no name for its one column.
        by_column = [(*own_columns, by_column[0][1])]
    if own_columns.keys().isdisjoint(name for name, _ in by_column):
        return None
    places = {label: place for place, label in enumerate(rows)}
    taken = np.array([places.get(label, -1) for label in own_rows], int)
    changed = {
        name: np.where(taken >= 0, _array(numbers, own.dtype)[taken], own)
        for name, numbers in by_column
        if numbers and (own := own_columns.get(name)) is not None
    }
    names = columns.column_names(like)
    if names is None:
        return type(like)(changed.get("", like), index=like.index, name=like.name)
    content = {name: changed.get(str(name), like[name]) for name in names}
    is_indexed = columns.library_of(like) == "pandas"
    return type(like)(content, index=like.index) if is_indexed else type(like)(content)
