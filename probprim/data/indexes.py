"""Reads the labels that a Series, a table or an xarray has along its own axes."""

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._util.errors import ModelError
from .._util.labels import Label
from . import columns

IndexKind = Literal["text", "dates", "numbers", "positions"]


@dataclass(frozen=True, eq=False)
class Index:
    """The labels along one axis of one of the user's objects.

    Attributes:
        what: The object's name in errors.
        axis: The number of the axis, counted from the end.
        entries: An index of pandas, or a list of the names of a table's columns.
        key: The column of the object's table that the entries came from, if they are no index.
    """

    what: str
    axis: int
    entries: Any
    is_of_columns: bool = False
    key: str | None = None

    @property
    def name(self) -> str | None:
        return self.key or columns.name_of(self.entries)

    @functools.cached_property
    def kind(self) -> IndexKind:
        """Returns what the entries are. They are "positions" if they cannot serve as labels.

        That covers 0, 1, 2, ..., an empty index and one of several levels. Whatever is neither text
        nor a number counts as "dates".
        """
        if isinstance(self.entries, list):
            return "text"
        if self.entries.nlevels > 1 or not len(self.entries):
            return "positions"
        first = self.entries[0]
        if isinstance(first, str):
            return "text"
        if not isinstance(first, int | float | np.number | np.bool_):
            return "dates"
        is_count = np.array_equal(self.entries, np.arange(len(self.entries)))
        return "positions" if is_count else "numbers"

    @functools.cached_property
    def labels(self) -> tuple[Label, ...]:
        """Returns the entries as labels, spelt as they would be if the index were a column."""
        if self.kind == "dates":
            try:
                coded = columns.read(self.entries, self.what)
            except ModelError:  # Durations, and dates with gaps, are no column's labels.
                coded = None
            if isinstance(coded, columns.Coded):
                return tuple(coded.cells.tolist())
        entries = self.entries if isinstance(self.entries, list) else self.entries.tolist()
        return tuple(map(columns.as_label, entries))

    @property
    def is_unique(self) -> bool:
        if isinstance(self.entries, list):
            return len(set(self.entries)) == len(self.entries)
        return bool(self.entries.is_unique)

    def equals(self, other: "Index") -> bool:
        if isinstance(self.entries, list) or isinstance(other.entries, list):
            return self.labels == other.labels
        return bool(self.entries.equals(other.entries))

    def names(self, groups: Set) -> bool:
        """Returns whether this index is meant to label an axis whose entries are these `groups`.

        Text always is. Numbers may instead be what is left of the row numbers of a larger table.
        """
        if self.kind in ("text", "positions"):
            return self.kind == "text"
        own = set(self.labels) if groups else set()
        if self.kind == "dates" or self.name is not None:
            return not own.isdisjoint(groups)
        return bool(groups) and own >= groups and own != set(range(len(own)))


def indexes_of(value: Any, what: str) -> list[Index]:
    """Returns an index for each of a value's axes that has one."""
    library, names = columns.library_of(value), columns.column_names(value)
    if library == "xarray":
        dims = value.dims if names is None else ()
        axes = ((i - len(dims), dim) for i, dim in enumerate(dims) if dim in value.indexes)
        return [Index(what, axis, value.indexes[dim]) for axis, dim in axes]
    if library == "pandas" and hasattr(value, "iloc"):
        rows = Index(what, -value.ndim, value.index)
        return [rows] if names is None else [rows, Index(what, -1, value.columns, True)]
    return [] if names is None else [Index(what, -1, names, True)]
