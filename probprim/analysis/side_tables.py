"""Finds the labelled objects among a program's data, and puts them in the order of their axes.

A side table is a Series, a table or an xarray that has an entry for each label of some axis, such
as a prior mean for each group, or a matrix with a column for each coefficient. JAX copies a NumPy
array as it takes it in, so the objects are recognised among the data by their numbers.
"""

import collections
import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._util import compat
from .._util.errors import ModelError, listed, usage_error
from .._util.labels import Label, Row
from ..core.staging import Program
from ..data import columns, kinds, notes
from ..data.columns import Coded
from ..data.indexes import Index, indexes_of
from ..data.rows import shape_of
from .label_order import require_distinct

BY_POSITION = "To pair them by position, use .to_numpy()."
# About this many entries of an array pick out the few others with which it is compared in full. It
# is a round choice that affects only speed: fewer would leave more full comparisons, and more would
# make each probe dearer.
_NUM_PROBED = 16


@dataclass(frozen=True)
class Side:
    """An index, with the place of its array among the data, or None if JAX made the array."""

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

    def follows_a_column(self, index: Index) -> bool:
        """Returns whether an index repeats a column, and so labels the rows of the data."""
        alike = (x for x in self._coded.values() if x.codes.shape == (len(index.entries),))
        return any(tuple(x.cells.tolist()) == index.labels for x in alike)

    def varies(self, slot: int, axis: int) -> bool:
        """Returns whether the order of an array along an axis makes any difference."""
        array = np.moveaxis(np.asarray(self._data[slot]), axis, 0)
        return bool((array[:_NUM_PROBED] != array[:1]).any() or (array != array[:1]).any())

    def agree(self, first: Side, second: Side, labels: Sequence[Label]) -> bool:
        """Returns whether two indexes of one array give each of these labels the same entry."""
        array = np.asarray(self._data[first.slot])  # type: ignore[index]
        places = ({x: i for i, x in enumerate(side.index.labels)} for side in (first, second))
        a, b = (array.take([one[x] for x in labels], first.index.axis) for one in places)
        return np.array_equal(a, b, equal_nan=True)

    def holds_its_labels(self, side: Side) -> bool:
        """Returns whether an array is the very column that would label it."""
        return np.asarray(self._data[side.slot]).tolist() == list(side.index.labels)  # type: ignore[index]

    @functools.cached_property
    def _by_probe(self) -> dict[tuple, dict[bytes, list[int]]]:
        """Returns the places of the arrays of numbers, by shape and then by `_probe`."""
        slots: dict[tuple, dict] = collections.defaultdict(dict)
        noted = (*notes.current().indexed.values(), *notes.current().rows.values())
        shapes = {shape_of(one[0]) for one in noted}
        for slot, x in enumerate(self._data):
            is_read = slot in self._coded and self._coded[slot].source is not None
            is_real = getattr(x.dtype, "kind", "") in ("b", "i", "u", "f")
            if x.shape in shapes and is_real and compat.is_readable(x) and not is_read:
                slots[x.shape].setdefault(_probe(np.asarray(x)), []).append(slot)
        return slots

    def _find(self, value: Any) -> list[int]:
        as_codes = [slot for slot, column in self._coded.items() if column.source is value]
        alike = self._by_probe.get(shape_of(value))  # type: ignore[arg-type]
        numbers = _numbers_of(value) if alike and not as_codes else None
        if not alike or numbers is None:
            return as_codes
        return [i for i in alike.get(_probe(numbers), ()) if _holds(self._data[i], numbers)]


def _probe(array: np.ndarray) -> bytes:
    """Returns a few evenly spaced entries of an array, as bytes that ignore its precision."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array.flat[:: max(array.size // _NUM_PROBED, 1)].astype(np.float32).tobytes()


def _holds(datum: Any, numbers: np.ndarray) -> bool:
    """Returns whether an array of the program's data has these numbers, at its own precision."""
    array = np.asarray(datum)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = numbers.astype(array.dtype) if array.dtype.kind == "f" else numbers
    return np.array_equal(array, rounded) or np.array_equal(array, rounded, equal_nan=True)


def _numbers_of(value: Any) -> np.ndarray | None:
    """Returns the numbers that JAX would get for an object, or None if it holds only labels."""
    names = columns.column_names(value)
    if names is None and not kinds.is_numeric(value) and columns.library_of(value) != "pyarrow":
        return None
    numbers = np.asarray(value)
    if numbers.dtype.kind in "biuf":
        return numbers
    try:  # It has nullable columns, or columns of several types.
        each = [
            columns.read(x, "") for x in ([value] if names is None else [value[x] for x in names])
        ]
    except ModelError:
        return None
    arrays = [x.numbers if isinstance(x, Coded) else x for x in each]
    if any(x.dtype.kind == "c" or x.shape != arrays[0].shape for x in arrays):
        return None
    return arrays[0] if names is None else np.stack(arrays, -1)


def chosen(candidates: Sequence[Side], expected: Set) -> Side:
    """Returns the one among some objects with the same numbers that an array was made from.

    Objects that have all the `expected` labels are preferred, and of those the last is taken.
    """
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
    by_position = "" if index.key else f" {BY_POSITION}"
    if len(own) < len(index.labels):
        counts = collections.Counter(index.labels)
        raise usage_error(
            f"{index.what} has the label {counts.most_common(1)[0][0]!r} more than once, so it "
            f"cannot be matched with {what}.",
            f"Keep one entry for each label.{by_position}",
        )
    lacking = [label for label in wanted if label not in own]
    if lacking:
        require_distinct((*index.labels, *lacking), f"{index.what}, with {what},", None)
        raise usage_error(
            f"{index.what} has no entry for {listed(lacking)} of {what}. Its labels are "
            f"{listed(index.labels)}.",
            f"Give it an entry for each label, as with {'a join' if index.key else '.reindex()'}."
            f"{by_position}",
        )


def disagrees(side: Side, row: Row) -> bool:
    """Returns whether pairing a side table with `row` by position would mismatch a shared label."""
    shared = set(row).intersection(side.index.labels)
    return any(a != b and (a in shared or b in shared) for a, b in zip(side.index.labels, row))


def places_in(side: Side, row: Row, is_read_by_position: bool) -> np.ndarray | None:
    """Returns the place in a side table of each label of an axis, or None if it is in order."""
    index = side.index
    if index.labels == row:
        return None
    if side.slot is None or is_read_by_position:
        raise read_by_position(side, row)
    places: dict[Any, int] = {label: place for place, label in enumerate(index.labels)}
    return np.array([places[label] for label in row], int)


def read_by_position(side: Side, row: Row) -> ModelError:
    """Returns the error for a side table that is out of order and cannot be reordered."""
    key = side.index.key
    how = f"by sorting its table by {key!r}" if key else "with .loc or .sort_index()"
    return usage_error(
        f"{side.index.what} has the labels {listed(side.index.labels)}, but meets an axis that has "
        f"them in another order, {listed(row)}, and the model also reads it by position.",
        f"Put it in that order, as {how}.",
    )
