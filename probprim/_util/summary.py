"""`Summary`: a table with one row for each scalar in a set of draws."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import tables
from .quantities import Quantity

# A long table prints this many rows, and among them this many of the worst by each diagnostic. Both
# are round choices, and affect only what is printed.
_SHOWN_ROWS, _WORST_ROWS = 60, 3
# For each diagnostic, 1 if a larger value is better, and -1 if a smaller one is.
_SIGN_OF_BETTER = {"r_hat": -1, "r_hat_nested": -1, "ess_bulk": 1, "ess_tail": 1}


class Summary(Mapping[str, dict[str, float]]):
    """Statistics by row and then column, as in `summary["theta[0]"]["mean"]`.

    A row that has a label, such as `effect[south]`, is also found by its position, as `effect[2]`.
    """

    def __init__(
        self, labels: list[str], columns: dict[str, np.ndarray], positional: Sequence[str] = ()
    ):
        self._rows = {label: i for i, label in enumerate(labels)}
        self._places = {label: i for i, label in enumerate(positional)} | self._rows
        self._columns = columns

    @classmethod
    def of(cls, rows: list[Quantity], names: Sequence[str], parts: list[np.ndarray]) -> "Summary":
        """Returns the table whose values, shaped (column, row), were computed in these parts."""
        values = np.concatenate(parts, axis=1) if parts else np.zeros((len(names), 0))
        positional = [row.positional_title for row in rows]
        return cls([row.title for row in rows], dict(zip(names, values)), positional)

    def __getitem__(self, label: str) -> dict[str, float]:
        return {name: float(column[self._places[label]]) for name, column in self._columns.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def column(self, name: str) -> np.ndarray:
        """Returns one statistic, for all rows in order."""
        return self._columns[name]

    def to_dataframe(self) -> Any:
        """Returns the table as a pandas DataFrame, with the rows' names as its index."""
        import pandas as pd  # type: ignore[import-untyped]

        rows = list(self._rows.values())
        return pd.DataFrame({name: x[rows] for name, x in self._columns.items()}, list(self))

    def to_string(self) -> str:
        """Returns the whole table as text. Printing a long table shows only some of its rows."""
        return tables.as_text(self._cells(list(self)))

    def __repr__(self) -> str:
        return "\n".join([tables.as_text(self._cells(self._shown())), *self._notes()])

    def _repr_html_(self) -> str:
        return tables.as_html(self._cells(self._shown()), notes=self._notes())

    def _cells(self, labels: Sequence[str]) -> tables.Cells:
        return [["", *self._columns], *([label, *_cells(self[label])] for label in labels)]

    def _shown(self) -> list[str]:
        """Returns the names of the rows to print, in the table's order.

        A long table keeps the rows with the worst diagnostics, and then the first rows of each
        site.
        """
        labels = list(self)
        if len(labels) <= _SHOWN_ROWS:
            return labels
        seen: collections.Counter[str] = collections.Counter()
        ranks = np.zeros(len(labels))
        for i, site in enumerate(label.partition("[")[0] for label in labels):
            ranks[i] = seen[site]
            seen[site] += 1
        for name in self._columns.keys() & _SIGN_OF_BETTER:
            scores = np.nan_to_num(_SIGN_OF_BETTER[name] * self._columns[name], nan=-np.inf)
            ranks[np.argsort(scores[list(self._rows.values())], stable=True)[:_WORST_ROWS]] = -1
        return [labels[i] for i in np.sort(np.argsort(ranks, stable=True)[:_SHOWN_ROWS])]

    def _notes(self) -> list[str]:
        """Returns the line that says how many rows are not printed, if any are not."""
        hidden = len(self) - _SHOWN_ROWS
        if hidden <= 0:
            return []
        worst = ", none with a worse R-hat or ESS" if "r_hat" in self._columns else ""
        return [f"... and {hidden} more rows{worst}. .to_string() and .to_dataframe() have all."]


def _cells(row: dict[str, float]) -> list[str]:
    """Returns the statistics of one row as text."""
    # Three figures of the standard deviation set the precision of the whole row.
    sd = row.get("sd", 0.0)
    decimals = max(0, 2 - math.floor(math.log10(sd))) if 0 < sd < math.inf else 3
    usual = f".{decimals}f" if decimals < 9 and not abs(row.get("mean", 0.0)) > 1e12 else ".4e"
    formats = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f", "r_hat_nested": ".3f"}
    return [format(value, formats.get(name, usual)) for name, value in row.items()]
