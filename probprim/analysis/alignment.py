"""Refuses tables and arrays that JAX would pair by position, where their labels say otherwise.

`labelling.py` has by then put in order the side tables of each labelled axis. These are the rest.
"""

import collections
import itertools
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from .._util.errors import listed, usage_error
from .._util.labels import Labels
from ..data import notes
from ..data.indexes import Index
from .side_tables import BY_POSITION, Side, Sources

# Rows with repeated labels count as lagged if one is the other moved by up to this many places. It
# is a round choice that covers a year of daily rows. Less would refuse long lags that are meant,
# and more would lengthen the search.
_LONGEST_LAG = 400


def require_aligned(
    sources: Sources,
    labels: Labels,
    ordered: Set[tuple[int, int]],
    meetings: Sequence[tuple[list[Side], list[Side]]],
    has_chain: bool = False,
) -> None:
    """Refuses any two objects that the model would pair by position, against their labels.

    Args:
        ordered: The place among the data, and the axis, of each side table that is in order.
        meetings: The pairs of other axes that the model pairs up, as `groups_of` returns them.
        has_chain: Whether something in the model runs along an axis, as a running sum does.
    """
    _require_same_names(sources, ordered)
    _require_same_rows(sources, ordered)
    _require_order_of_axes(sources, labels, ordered, has_chain)
    for first, second in meetings:
        pairs = [(a.index, b.index) for a in first for b in second]
        # Constant numbers, such as zeros, are the same in every order.
        sides = first[0], second[0]
        is_telling = all(x.slot is None or sources.varies(x.slot, x.index.axis) for x in sides)
        if is_telling and not any(a.equals(b) for a, b in pairs):
            _require_same_entries(sources, *pairs[-1])


def _is_loose(sources: Sources, value: Any, axis: int, ordered: Set[tuple[int, int]]) -> bool:
    """Returns whether the model uses an object in its own order along `axis`, and that matters."""
    slots = sources.slots_of(value)
    return any((slot, axis) not in ordered and sources.varies(slot, axis) for slot in slots)


def _require_same_names(sources: Sources, ordered: Set[tuple[int, int]]) -> None:
    """Refuses two matrices of one shape that have the same column names in different orders."""
    orders: dict[tuple, list[tuple[Any, str]]] = collections.defaultdict(list)
    for value, what, names in notes.current().named.values():
        orders[names].append((value, what))

    def first_used(names: tuple) -> str | None:
        return next((what for x, what in orders[names] if _is_loose(sources, x, -1, ordered)), None)

    for first, second in itertools.combinations(orders, 2):
        if set(first) == set(second) and orders[first][0][0].shape == orders[second][0][0].shape:
            whats = [first_used(first), first_used(second)]
            if all(whats):
                raise usage_error(
                    f"{whats[0]} has the columns or dimensions {listed(first)}, and {whats[1]} has "
                    f"{listed(second)}. The model would pair them by position.",
                    f"Put them in one order. {BY_POSITION}",
                )


def _require_same_rows(sources: Sources, ordered: Set[tuple[int, int]]) -> None:
    """Refuses two objects with the same row labels in different orders, wherever they are used."""
    rows = [(x, i) for x, indexes in sources.objects for i in indexes if not i.is_of_columns]
    if all(index.entries.is_monotonic_increasing for _, index in rows):
        return
    groups: list[list[tuple[Any, Index]]] = []  # The objects of each group have the same index.
    for value, index in rows:
        same = next((x for x in reversed(groups) if x[0][1].equals(index)), None)
        if same is None:
            same = []
            groups.append(same)
        same.append((value, index))

    def first_used(group: list[tuple[Any, Index]]) -> Index | None:
        return next((i for x, i in group if _is_loose(sources, x, i.axis, ordered)), None)

    for first, second in itertools.combinations(groups, 2):
        a, b = first[0][1].entries, second[0][1].entries
        if len(a) == len(b) and a.nlevels == b.nlevels and a.is_unique and a.isin(b).all():
            used = first_used(first), first_used(second)
            if used[0] and used[1]:
                raise _in_other_orders(used[0], used[1])


def _require_order_of_axes(
    sources: Sources, labels: Labels, ordered: Set[tuple[int, int]], has_chain: bool
) -> None:
    """Refuses an object that has an axis's labels in another order, and was not reordered.

    That happens when the analysis could not follow the object to the axis.
    """
    rows = {row: f"column {name!r}" for name, row in labels.columns}
    rows |= {one.labels: f"site {one.path!r}" for one in labels.axes if one.column}
    rows = {one.labels: f"site {one.path!r}" for one in labels.axes} | rows
    of_columns = {row for _, row in labels.columns}
    lengths = set(map(len, rows))
    for value, indexes in sources.objects:
        for index in (x for x in indexes if len(x.entries) in lengths):
            alike = [row for row in rows if set(row) == set(index.labels)]
            alike = [row for row in alike if row in of_columns] or alike
            if not alike or index.labels in alike:
                continue
            # A running sum of a latent hides it from the column, and leaves it its own labels.
            is_hidden = has_chain and index.labels in rows
            if not is_hidden and sources.follows_a_column(index):
                continue
            if _is_loose(sources, value, index.axis, set() if is_hidden else ordered):
                raise usage_error(
                    f"{index.what} has the labels of {rows[alike[0]]} in another order, and the "
                    "model would pair them by position.",
                    "Put it in the order of the categories, or for text and dates in sorted order: "
                    ".sort_index().",
                )


def _require_same_entries(sources: Sources, first: Index, second: Index) -> None:
    """Refuses two axes that the model pairs up, if they are of the same things but out of step."""
    if len(first.entries) != len(second.entries):
        return
    a, b = first.labels, second.labels
    if collections.Counter(a) == collections.Counter(b):
        raise _in_other_orders(first, second)
    if first.is_of_columns or second.is_of_columns or first.name != second.name:
        return
    is_incomplete = _has_lost_gaps(sources, first) and _has_lost_gaps(sources, second)
    if not is_incomplete and (
        not _is_out_of_step(first, second) or _is_looked_up(sources, first, second)
    ):
        return
    place = next((i for i, pair in enumerate(zip(a, b)) if pair[0] != pair[1]), None)
    if place is not None:
        raise usage_error(
            f"{first.what} and {second.what} have different rows, and the model would pair them by "
            f"position: the row labelled {a[place]!r} with that labelled {b[place]!r}.",
            f'Drop rows from the whole table, as with d.dropna(subset=["x", "y"]). {BY_POSITION}',
        )


def _is_out_of_step(first: Index, second: Index) -> bool:
    """Returns whether two indexes select from one table's rows, and neither lags the other."""
    a, b = first.labels, second.labels
    if first.is_unique and second.is_unique:
        places = {label: place for place, label in enumerate(b)}
        shared = np.array([(i, places[x]) for i, x in enumerate(a) if x in places]).reshape(-1, 2)
        offsets = set((shared[:, 0] - shared[:, 1]).tolist())
        is_lag = len(offsets) == 1 and offsets != {0}
        return bool(offsets) and not is_lag and bool((np.diff(shared[:, 1]) > 0).all())
    if first.is_unique or second.is_unique or first.kind == "text" or set(a).isdisjoint(b):
        return False
    lags = range(1, min(max(len(a) // 4, 1), _LONGEST_LAG) + 1)
    return not any(x[k] == y[0] and x[k:] == y[:-k] for k in lags for x, y in [(a, b), (b, a)])


def _series(sources: Sources) -> list[Any]:
    return [x for x, _ in sources.objects if hasattr(x, "iloc") and x.ndim == 1]


def _has_lost_gaps(sources: Sources, index: Index) -> bool:
    """Returns whether an index is what `dropna` leaves of some column that the model has read."""
    longer = (x for x in _series(sources) if len(x) > len(index.entries) and x.hasnans)
    return any(x.dropna().index.equals(index.entries) for x in longer)


def _is_looked_up(sources: Sources, *indexes: Index) -> bool:
    """Returns whether an index is the values of some column, as that of `u[d.county]` is."""
    looked_up = [x.entries for x in indexes if x.kind != "positions"]
    numbers = (x for x in _series(sources) if x.dtype.kind in "iu" and not x.hasnans)
    return any(np.array_equal(x, entries) for x in numbers for entries in looked_up)


def _in_other_orders(first: Index, second: Index) -> Exception:
    noun = "labels" if first.is_of_columns or second.is_of_columns else "row labels"
    return usage_error(
        f"{first.what} and {second.what} have the same {noun} in different orders, and the model "
        "would pair them by position.",
        f"To pair them by label, use y.loc[x.index], or .sel in xarray. {BY_POSITION}",
    )
