"""Explains why a column that was meant to hold numbers was read as text.

Nothing is converted here, since a cell such as "1,234" has two readings.
"""

import re
from typing import Literal, NamedTuple

import numpy as np

from .._util.errors import describe_first

Spelling = Literal["plain", "decimal", "thousands", "either", "symbols", "other"]
_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2})*(,\d{3})+(\.\d*)?")
_SYMBOLS = re.compile(r"[\s$€£¥₹%()'\N{RIGHT SINGLE QUOTATION MARK}\N{MINUS SIGN}]")
_FOR_DECIMAL = 'read the file with decimal="," in pandas, or decimal_comma=True in polars.'
_FOR_THOUSANDS = 'read the file with thousands="," in pandas, or remove them and convert to float.'
# A column with several of these spellings is reported by the one that comes first here.
_REMEDIES: dict[Spelling, str] = {
    "other": (
        "Correct such cells, or drop their rows. If they stand for missing values, list them in "
        "na_values= for pandas, or null_values= for polars, when you read the file."
    ),
    "symbols": (
        "Remove the units and spaces with .str.replace, write a negative number with a plain "
        "minus sign, and convert the column to float."
    ),
    "decimal": f"Its numbers have decimal commas: {_FOR_DECIMAL}",
    "thousands": f"Its commas separate thousands: {_FOR_THOUSANDS}",
    "either": (
        f"If its commas are decimal commas, {_FOR_DECIMAL} If they separate thousands, "
        f"{_FOR_THOUSANDS}"
    ),
}
_STORED_AS_TEXT = (
    "Its numbers are stored as text. Convert them with .astype(float) in pandas, or "
    ".str.strip_chars().cast(float) in polars."
)


class Misreading(NamedTuple):
    """Why a column is text, and how to mend that.

    `cell` describes the first cell at fault, as in "'n/a' at index 3 (1 of 20 values)".
    """

    cell: str
    remedy: str


def misreading(cells: np.ndarray, is_absent: np.ndarray) -> Misreading | None:
    """Returns what keeps the cells from being numbers, or None if under half look like numbers."""
    if cells.dtype.kind not in "OUT" or not cells.ndim:
        return None
    entries = cells[~is_absent].tolist()
    if not any(isinstance(x, str) for x in entries):
        return None
    spelling_of = {text: _spelling(text) for text in set(map(str, entries))}
    spellings = np.full(cells.shape, "", object)
    spellings[~is_absent] = [spelling_of[str(x)] for x in entries]
    if (spellings == "other").sum() > len(entries) / 2:
        return None
    found = [spelling for spelling in _REMEDIES if spelling in spelling_of.values()]
    quoted = np.vectorize(repr, otypes=[object])(cells.astype(object))
    if not found:
        return Misreading(describe_first(~is_absent, quoted), _STORED_AS_TEXT)
    if "decimal" in found or "thousands" in found:  # Those cells settle what the commas mean.
        spellings[spellings == "either"] = "decimal" if "decimal" in found else "thousands"
        found = [spelling for spelling in found if spelling != "either"]
    remedy = " ".join(_REMEDIES[spelling] for spelling in found)
    return Misreading(describe_first(spellings == found[0], quoted), remedy)


def _spelling(cell: str) -> Spelling:
    """Returns the way in which a cell writes a number, or "other" if it holds no number."""
    cell = cell.strip()
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell):
        return "plain"
    is_decimal, is_thousands = _DECIMAL_COMMA.fullmatch(cell), _THOUSANDS_COMMA.fullmatch(cell)
    if is_decimal:
        return "either" if is_thousands else "decimal"
    if is_thousands:
        return "thousands"
    bare = _SYMBOLS.sub("", cell)
    return "symbols" if bare != cell and _spelling(bare) != "other" else "other"
