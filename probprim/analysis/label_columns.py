"""Labels the rows of a table by the one of its columns that holds the labels of an axis.

polars has no index, and a table of pandas often has its groups in a column too. So `groups["u"]`
has the labels of `groups["g"]`, but only where it meets an axis that has those labels.
"""

from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from .._util.errors import ModelError, listed, usage_error
from .._util.labels import Label
from ..data import columns, notes
from ..data.indexes import Index
from ..data.rows import RowOrigin
from .side_tables import Side, Sources

# A column is read in full only if this many rows, and two for each label, look like labels. It is a
# round choice. Fewer could miss a column whose labels come late, and more would slow the staging of
# long tables.
_NUM_SAMPLED = 1000


def keyed_objects(labels: Set[Label], names: Set[str | None]) -> Iterator[tuple[Any, list[Index]]]:
    """Yields each value from a table, with an index for each column that may label its rows.

    Args:
        labels: The labels that any axis may have.
        names: The names of the columns and indexes that those came from.
    """
    keys: dict[tuple, dict[str, list[Label]]] = {}
    if not labels:
        return
    for value, what, every in notes.current().rows.values():
        indexes = []
        for rows in every:
            identity = id(rows.table), *map(id, rows.selections)
            if identity not in keys:
                keys[identity] = _keys(rows, labels, names)
            for name, cells in keys[identity].items():
                indexes.append(Index(f"{what}, by column {name!r},", rows.axis, cells, key=name))
        if indexes:
            yield value, indexes


def _keys(rows: RowOrigin, labels: Set[Label], names: Set[str | None]) -> dict[str, list[Label]]:
    """Returns the entries of each column that may label these rows, by the column's name.

    Such a column is mostly distinct, and has some of the `labels` or one of the `names`.
    """
    places = rows.places() if rows.selections else None
    if rows.selections and places is None:
        return {}
    every = columns.column_names(rows.table) or []
    keys = {}
    index = rows.table.index if hasattr(type(rows.table), "iloc") else ()
    has_own_labels = any(isinstance(x, str) and x in labels for x in index[:_NUM_SAMPLED])
    for name in (x for x in every if every.count(x) == 1):
        column, is_named = rows.table[name], str(name) in names
        if not is_named and (
            has_own_labels or "float" in str(getattr(column, "dtype", "")).lower()
        ):
            continue
        head = _cells(column, places, 2 * len(labels) + _NUM_SAMPLED)
        if 2 * len(set(head)) > len(head) and (is_named or not labels.isdisjoint(head)):
            cells = head if len(head) == rows.length else _cells(column, places, None)
            if places is None or not _is_lag(column, places, cells, labels):
                keys[str(name)] = cells
    return keys


def _is_lag(column: Any, places: np.ndarray, cells: list[Label], labels: Set[Label]) -> bool:
    """Returns whether rows are a run of a sorted table that leaves out a label, as `u[:-1]` is."""
    if (np.diff(places) != 1).any() or cells != sorted(cells, key=lambda x: (type(x) is str, x)):
        return False
    return not labels.isdisjoint(set(_cells(column, None, None)).difference(cells))


def _cells(column: Any, places: np.ndarray | None, length: int | None) -> list[Label]:
    """Returns a column's first `length` entries as labels, among the rows at `places` if given."""
    if places is None:
        part = getattr(column, "iloc", column)[:length]
    else:
        part = column.take(places[:length]) if hasattr(column, "take") else column[places[:length]]
    try:
        read = columns.read(part, "")
    except ModelError:  # A row that has no label leaves the others with theirs.
        read = np.asarray(part)
    if isinstance(read, columns.Coded):
        return read.cells.tolist()
    return list(map(columns.as_label, read.tolist()))


def labelling_side(
    candidates: Sequence[Side], wanted: Sequence[Label], names: Set[str | None], sources: Sources
) -> Side | None:
    """Returns the column that gives an array the labels of the axis that it meets, if one does.

    Args:
        wanted: The labels of that axis, in order.
        names: The names of the columns and indexes that those came from.
    """
    labels = set(wanted)
    if not labels or not sources.varies(candidates[0].slot, candidates[0].index.axis):  # type: ignore[arg-type]
        return None
    sharing = [x for x in candidates if not labels.isdisjoint(x.index.labels)]
    covering = [x for x in sharing if labels.issubset(x.index.labels) and x.index.is_unique]
    named = [x for x in sharing if x.index.key in names]
    is_text = isinstance(wanted[0], str)
    if not named and not is_text:
        # Whole numbers under another name may be the labels, or may be ranks or counts.
        doubtful = [x for x in covering if not sources.holds_its_labels(x)]
        orders = [[label for label in x.index.labels if label in labels] for x in doubtful]
        if doubtful and list(wanted) not in orders:
            raise _undecided(doubtful[-1], "those numbers may instead be ranks or counts", names)
        return None
    fitting = [x for x in named if x in covering] or named or covering or sharing
    for other in fitting[:-1]:
        if other in covering and not sources.agree(other, fitting[-1], wanted):
            reason = f"{other.index.what} has them in another order, with the same numbers"
            raise _undecided(fitting[-1], reason, names)
    return fitting[-1] if fitting else None


def _undecided(side: Side, reason: str, names: Set[str | None]) -> ModelError:
    """Returns the error for a column that may or may not label an array's rows."""
    name = min(filter(None, names), default=side.index.key)
    return usage_error(
        f"{side.index.what} has the labels {listed(side.index.labels)} of an axis that it meets, "
        f"but {reason}. So it is not known which entry belongs to which label.",
        f"Take it from one table, in which the column of those labels is named {name!r}.",
    )
