"""Finds the labelled objects among a program's data, and puts them in the order of their axes.

A side table is a Series, a table or an xarray that has an entry for each label of some axis, such
as a prior mean for each group, or a matrix with a column for each coefficient. JAX copies a NumPy
array as it takes it in, so the objects are recognised among the data by their numbers.
"""

import collections
import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from .._util import compat
from .._util.errors import ModelError, listed, usage_error
from .._util.labels import Label, Row
from ..core.staging import Program
from ..data import columns, notes
from ..data.columns import Coded
from ..data.indexes import Index, indexes_of
from .label_order import require_distinct

BY_POSITION = "To pair them by position, use .to_numpy()."
# This many entries of an array pick out the few others with which it is compared in full.
_NUM_PROBED = 16


class Side(NamedTuple):
    """An index, and the place among the data of its array. That is None if JAX made the array."""

    index: Index
    slot: int | None


class Sources:
    """The user's labelled objects that the staging has seen, and their places among the data."""

    def __init__(self, program: Program, coded: Mapping[int, Coded]):
        self._data, self._coded = program.data, coded
        noted = notes.current().indexed.values()
        self.objects = [(x, indexes) for x, what in noted if (indexes := indexes_of(x, what))]
        self._slots: dict[int, list[int]] = {}

    def slots_of(self, value: Any) -> list[int]:
        """Returns the places of the arrays that hold an object's numbers, or its codes."""
        if id(value) not in self._slots:
            self._slots[id(value)] = self._find(value)
        return self._slots[id(value)]

    def varies(self, slot: int, axis: int) -> bool:
        """Returns whether the order of an array along an axis makes any difference."""
        array = np.asarray(self._data[slot])
        return bool((array != array.take([0], axis)).any())

    @functools.cached_property
    def _by_probe(self) -> dict[tuple, list[int]]:
        slots = collections.defaultdict(list)
        shapes = {tuple(value.shape) for value, _ in notes.current().indexed.values()}
        for slot, x in enumerate(self._data):
            if x.shape in shapes and compat.is_readable(x) and x.dtype.kind in "biuf":
                slots[_probe(np.asarray(x), slot in self._coded)].append(slot)
        return slots

    def _find(self, value: Any) -> list[int]:
        if not any(shape == tuple(value.shape) for shape, *_ in self._by_probe):
            return []
        numbers, is_coded = _numbers_of(value)
        if numbers is None:
            return []
        arrays = ((i, np.asarray(self._data[i])) for i in self._by_probe[_probe(numbers, is_coded)])
        with np.errstate(over="ignore", invalid="ignore"):
            return [i for i, x in arrays if np.array_equal(x, numbers.astype(x.dtype), True)]


def _probe(array: np.ndarray, is_coded: bool) -> tuple:
    with np.errstate(over="ignore", invalid="ignore"):
        entries = array.flat[:: max(array.size // _NUM_PROBED, 1)].astype(np.float32)
    return array.shape, is_coded, entries.tobytes()


def _numbers_of(value: Any) -> tuple[np.ndarray | None, bool]:
    """Returns the numbers that JAX would get for an object, and whether they are codes."""
    names = columns.column_names(value)
    try:
        read = [
            columns.read(x, "")
            for x in ([value] if names is None else map(value.__getitem__, names))
        ]
    except ModelError:
        return None, False
    arrays = [x.numbers if isinstance(x, Coded) else x for x in read]
    if not arrays or any(x.dtype.kind == "c" or x.shape != arrays[0].shape for x in arrays):
        return None, False
    return (
        (arrays[0], isinstance(read[0], Coded)) if names is None else (np.stack(arrays, -1), False)
    )


def chosen(candidates: Sequence[Side], expected: Set) -> Side:
    """Returns the one among some objects with the same numbers that an array was made from."""
    fitting = [x for x in candidates if expected and expected <= set(x.index.labels)] or candidates
    last = fitting[-1].index
    for other in (x.index for x in fitting):
        if other.labels != last.labels and set(other.labels) == set(last.labels):
            raise usage_error(
                f"{other.what} and {last.what} have the same numbers under labels in different "
                "orders, so the model cannot tell which of them it was given.",
                "Put them in one order, as with .sort_index().",
            )
    return fitting[-1]


def require_labels(side: Side, wanted: Sequence[Label], what: str) -> None:
    """Refuses a side table that lacks one of the labels of `what`, or has one twice."""
    index, own = side.index, set(side.index.labels)
    if len(own) < len(index.labels):
        counts = collections.Counter(index.labels)
        raise usage_error(
            f"{index.what} has the label {counts.most_common(1)[0][0]!r} more than once, so it "
            f"cannot be matched with {what}.",
            f"Keep one entry for each label. {BY_POSITION}",
        )
    lacking = [label for label in wanted if label not in own]
    if lacking:
        require_distinct((*index.labels, *lacking), f"{index.what}, with {what},", None)
        raise usage_error(
            f"{index.what} has no entry for {listed(lacking)} of {what}. Its labels are "
            f"{listed(index.labels)}.",
            f"Give it an entry for each label, as with .reindex(). {BY_POSITION}",
        )


def disagrees(side: Side, row: Row) -> bool:
    """Returns whether pairing by position would pair one of its labels with another's place."""
    shared = set(row).intersection(side.index.labels)
    return any(a != b and (a in shared or b in shared) for a, b in zip(side.index.labels, row))


def places_in(side: Side, row: Row, is_read_by_position: bool) -> np.ndarray | None:
    """Returns the place in a side table of each label of an axis, or None if it is in order."""
    index = side.index
    if index.labels == row:
        return None
    if side.slot is None or is_read_by_position:
        raise read_by_position(side, row)
    places = {label: place for place, label in enumerate(index.labels)}
    return np.array([places[label] for label in row])  # type: ignore[index]


def read_by_position(side: Side, row: Row) -> ModelError:
    return usage_error(
        f"{side.index.what} has the labels {listed(side.index.labels)}, but meets an axis that has "
        f"them in another order, {listed(row)}, and the model also reads it by position.",
        "Put it in that order, as with .loc or .sort_index().",
    )
