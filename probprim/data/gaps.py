"""Traces a NaN or an infinity in a program's data back to the column that it came from.

A program's arrays have no names. So each array with such a gap is noted by a hash of its numbers,
with a description of the cell at which the gap entered.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._util.errors import describe_first
from . import columns, notes

# Stands for NaN in a hash. It is float32's least normal number, which data are unlikely to hold.
_FOR_NAN = float(np.finfo(np.float32).tiny)


def note(source: Any, numbers: np.ndarray, what: str, inherited: str | None = None) -> str | None:
    """Notes and returns a description of the first gap in `numbers`, or returns None if none.

    Args:
        source: The user's object that holds the numbers.
        what: The name of that object in errors.
        inherited: The description of a gap in the data from which `source` was computed.
    """
    if numbers.dtype.kind != "f" or np.isfinite(numbers).all():
        return None
    description = inherited or _first_gap(numbers, what, columns.column_names(source))
    notes.note_gap(_digest(numbers), description)
    return description


def origin(numbers: np.ndarray, gaps: Iterable[tuple[bytes, str]]) -> str | None:
    """Returns the description that was noted for an array, such as "column 'x' has nan at ..."."""
    return dict(gaps).get(_digest(numbers)) if numbers.dtype.kind == "f" else None


def _first_gap(numbers: np.ndarray, what: str, names: list | None) -> str:
    """Describes an array's first NaN or infinity, by its column if the columns have `names`."""
    is_gap = ~np.isfinite(numbers)
    if names and numbers.shape[1:] == (len(names),):
        place = int(is_gap.any(0).argmax())
        return _first_gap(numbers[:, place], f"column {names[place]!r}", None)
    if numbers.ndim > 1:
        what = f"{what}, of shape {numbers.shape},"
    return f"{what} has {describe_first(is_gap, numbers)}"


def _digest(numbers: np.ndarray) -> bytes:
    """Returns a hash that is the same in either precision, and for every kind of NaN."""
    with np.errstate(over="ignore"):
        single = np.nan_to_num(np.asarray(numbers, np.float32), nan=_FOR_NAN)
    return hashlib.blake2b(single.tobytes(), digest_size=16).digest()
