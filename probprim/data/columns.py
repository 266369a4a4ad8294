"""Reads the numbers or labels out of the objects of NumPy, pandas, polars, Arrow, xarray and SciPy.

None of those libraries is imported but NumPy.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from .._util.errors import ModelError, describe_first
from .._util.labels import Label
from .._util.stack import user_source
from . import text

LIBRARIES = ("pandas", "polars", "pyarrow", "xarray")
_DROP_ROWS = "Drop those rows, or fill them in."


@dataclass(frozen=True, eq=False)
class Coded:
    """A column of text, dates or categories, held as the place of each entry among `labels`.

    `what` names the column in errors, and `name` is its name in its table, if it has one.
    """

    codes: np.ndarray
    labels: tuple[Label, ...]
    what: str
    name: str | None
    is_categorical: bool
    # For categories that are numbers, each entry's own. That is what arithmetic sees.
    values: np.ndarray | None = None
    # Whether it came with its whole table, so that the model need not use it.
    is_optional: bool = False
    # Whether the order of its labels has a meaning, as that of dates or of ordered categories has.
    is_ordered: bool = False
    source: Any = None  # The user's own object, if the column was read from one.

    @property
    def numbers(self) -> np.ndarray:
        """Returns the entries if the categories are numbers, and otherwise the codes."""
        return self.codes if self.values is None else self.values

    @property
    def cells(self) -> np.ndarray:
        """Returns the label of each entry."""
        return np.array(self.labels, object)[self.codes]

    def as_optional(self) -> "Coded":
        return replace(self, is_optional=True)


def library_of(value: object) -> str:
    """Returns the one of `LIBRARIES` that made a value, "scipy" for a sparse matrix, or else ""."""
    for cls in type(value).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in LIBRARIES:
            return package
        if cls.__module__.startswith("scipy.sparse"):
            return "scipy"
    return ""


def column_names(value: Any) -> list[Hashable] | None:
    """Returns the names of a table's columns, or None if the value is no table."""
    if hasattr(type(value), "collect_schema"):  # A lazy table of polars warns of `.columns`.
        return list(value.collect_schema())
    for attribute in ("column_names", "columns", "data_vars") if library_of(value) else ():
        # An instance would offer a column of that name too.
        if hasattr(type(value), attribute):
            return list(getattr(value, attribute))
    return None


def name_of(column: Any) -> str | None:
    name = column.name if library_of(column) and hasattr(type(column), "name") else None
    return str(name) if isinstance(name, str | int) and name != "" else None


def read(column: Any, what: str, source: str | None = None) -> np.ndarray | Coded:
    """Returns a column's numbers, or a `Coded` if the column holds labels or categories.

    Numbers keep their own precision, and a missing one is NaN. A missing label is an error.
    """
    if library_of(column) == "scipy":
        return column.toarray()
    categories = getattr(getattr(column, "dtype", None), "categories", None)
    try:
        coding = _own_coding(column)
        if coding:
            return _categorical(column, *coding, what, source)
        array = np.asarray(column)
    except (ValueError, TypeError):
        raise not_numbers(column, what, source) from None
    if array.dtype.kind in "biufc":
        return array
    if not array.size:  # A file with only a header gives columns of text.
        raise no_rows(what, source)
    is_absent = _is_absent(column, array)
    entries = array[~is_absent]
    if array.dtype == object and all(
        isinstance(x, int | float | np.number | np.bool_ | Decimal) for x in entries
    ):
        known = np.array([_from_decimal(x) if isinstance(x, Decimal) else x for x in entries])
        if not is_absent.any():
            return known.reshape(array.shape)
        numbers = np.full(array.shape, np.nan)
        numbers[~is_absent] = known
        return numbers
    if not array.ndim or array.dtype.kind not in "OUTM":
        raise not_numbers(column, what, source)
    found = text.misreading(array, is_absent) if is_absent.any() else None
    if found:
        raise _misread(found, what, source, "If they are labels, drop the rows that have none.")
    _require_present(is_absent, "label", what, source)
    order = np.asarray(categories) if hasattr(categories, "to_numpy") else None
    try:
        codes, labels = _factorized(array, order)
    except TypeError:
        raise not_numbers(column, what, source) from None
    is_ordered = order is not None or not isinstance(entries.flat[0], str)
    name = name_of(column)
    is_categorical = categories is not None
    return Coded(codes, labels, what, name, is_categorical, is_ordered=is_ordered, source=column)


def has_missing_flags(column: Any) -> bool:
    """Returns whether a column of true and false has gaps, whose NaN JAX would take as true."""
    kind = (
        getattr(column, "dtype", None) if hasattr(column, "dtype") else getattr(column, "type", "")
    )
    return str(kind).lower().startswith("bool") and np.asarray(column).dtype != bool


def require_whole_flags(column: Any, numbers: np.ndarray, what: str) -> None:
    """Refuses a column of true and false that has gaps."""
    if has_missing_flags(column):
        _require_present(np.isnan(numbers), "flag", what, None)


def no_rows(what: str, source: str | None, consequence: str = "") -> ModelError:
    """Returns the error for empty data. `consequence` is the failure that they led to."""
    return ModelError(
        f"{what} has no rows. {consequence}".strip(),
        source or user_source(),
        "Check how the data were read, filtered or joined. To simulate from the prior, pass some "
        "rows to pp.predict.",
    )


def not_numbers(column: Any, what: str, source: str | None) -> ModelError:
    """Returns the error for a value that should be an array of numbers and is not."""
    return misread_numbers(column, what, source) or ModelError(
        f"{what} is not an array of numbers: {column!r:.80}.",
        source or user_source(),
        "Pass numbers, in rows of equal length. Text can index a latent; to observe it, use "
        '.astype("category"). For dates, count from a start, as in (t - t.min()).dt.days.',
    )


def misread_numbers(column: Any, what: str, source: str | None) -> ModelError | None:
    """Returns the error for a column of text that looks like numbers, or None for any other."""
    try:
        cells = np.asarray(column)
        found = text.misreading(cells, _is_absent(column, cells))
    except (ValueError, TypeError):  # It is ragged, or is no array at all.
        return None
    return _misread(found, what, source) if found else None


def _misread(found: text.Misreading, what: str, source: str | None, note: str = "") -> ModelError:
    return ModelError(
        f"{what} is not an array of numbers: it has the text {found.cell}.",
        source or user_source(),
        f"{found.remedy} {note}".strip(),
    )


def _from_decimal(number: Decimal) -> int | float:
    """Returns an integer for a decimal with no places, so that it can be a count or an index."""
    exponent = number.as_tuple().exponent
    return int(number) if exponent == 0 and abs(number) < 2**63 else float(number)


def _own_coding(column: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the codes and the categories that pandas or Arrow keep for a column, if it has any.

    The code of a missing entry is -1.
    """
    library, dtype = library_of(column), getattr(column, "dtype", None)
    if hasattr(getattr(dtype, "categories", None), "get_indexer"):
        coded = column.data if library == "xarray" else getattr(column, "cat", column)
        return np.asarray(coded.codes), np.asarray(coded.categories)
    if library == "pandas" and hasattr(dtype, "pyarrow_dtype"):
        return _own_coding(getattr(column, "array", column).__arrow_array__())
    if library != "pyarrow" or not hasattr(getattr(column, "type", None), "index_type"):
        return None
    if hasattr(column, "chunks"):  # Each chunk may have a dictionary of its own.
        column = column.unify_dictionaries().combine_chunks()
    places = column.indices.cast("int64").fill_null(-1)
    # A null may also be an entry of the dictionary.
    is_present = np.asarray(column.dictionary.is_valid())
    codes = np.append(np.where(is_present, np.cumsum(is_present) - 1, -1), -1)
    return codes[np.asarray(places)], np.asarray(column.dictionary.drop_null())


def _categorical(
    column: Any, codes: np.ndarray, categories: np.ndarray, what: str, source: str | None
) -> np.ndarray | Coded:
    """Returns a categorical column as a `Coded`, or as numbers if it is numeric and has gaps."""
    is_numeric = categories.dtype.kind in "biuf"
    if is_numeric and (codes < 0).any():
        return np.where(codes < 0, np.nan, categories[codes])
    _require_present(codes < 0, "category", what, source)
    values = categories[codes] if is_numeric else None
    kind = column.type if library_of(column) == "pyarrow" else getattr(column, "dtype", None)
    is_ordered = bool(getattr(kind, "ordered", False)) or categories.dtype.kind == "M"
    labels = _as_labels(categories)
    return Coded(
        codes, labels, what, name_of(column), True, values, is_ordered=is_ordered, source=column
    )


def _is_absent(column: Any, array: np.ndarray) -> np.ndarray:
    """Flags the missing entries of a column, whose NumPy form is `array`."""
    if hasattr(column, "isna"):
        return np.asarray(column.isna())
    nothing: Any = None
    return np.asarray((array != array) | (array.dtype == object and np.equal(array, nothing)))


def _require_present(is_absent: np.ndarray, noun: str, what: str, source: str | None) -> None:
    if is_absent.any():
        place = describe_first(is_absent, np.full(is_absent.shape, "")).strip()
        raise ModelError(
            f"{what} has a missing {noun} {place}.", source or user_source(), _DROP_ROWS
        )


def _factorized(
    array: np.ndarray, order: np.ndarray | None
) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Returns the code of each entry, and the labels that the codes stand for.

    The labels are sorted, as `groupby` and `np.unique` sort them, unless the array holds objects
    and an `order` is given.
    """
    if array.dtype != object:
        distinct, codes = np.unique(array, return_inverse=True)
        return codes.reshape(array.shape), _as_labels(distinct)
    entries = array.ravel().tolist()  # A dict is ten times quicker than sorting the objects.
    ordered = sorted(set(entries)) if order is None else order.tolist()
    places = {label: i for i, label in enumerate(ordered)}
    codes = np.fromiter(map(places.__getitem__, entries), np.int32, len(entries))
    return codes.reshape(array.shape), _as_labels(np.fromiter(ordered, object))


def _as_labels(distinct: np.ndarray) -> tuple[Label, ...]:
    if distinct.dtype.kind == "M":
        return tuple(np.datetime_as_string(distinct, unit="auto").tolist())
    return tuple(map(as_label, distinct.tolist()))


def as_label(value: object) -> Label:
    """Returns a value as a label: an `int` if it is a whole number, and otherwise its text."""
    is_whole = isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if is_whole else str(value)  # type: ignore[call-overload]
