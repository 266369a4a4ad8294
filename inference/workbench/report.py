"""What the reports share: their text and HTML forms, a verdict, and a figure."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probprim._util import tables

# A verdict prints only this many of its worst quantities, a round number that keeps it short.
_SHOWN_ROWS = 8


class Report:
    """A result that shows itself as a caption, a table and notes, in text or in HTML."""

    def _content(self) -> tuple[str, tables.Cells, list[str]]:
        """Returns the caption, the table and the notes."""
        raise NotImplementedError

    def __repr__(self) -> str:
        caption, rows, notes = self._content()
        return "\n".join([caption, tables.as_text(rows), *notes])

    def _repr_html_(self) -> str:
        caption, rows, notes = self._content()
        return tables.as_html(rows, caption, notes)


@dataclass(frozen=True, eq=False, repr=False)
class Verdict(Report):
    """A test of each of several quantities.

    Attributes:
        passed: Whether nothing was found. It is also the report's truth value.
        p_values: By quantity, before any allowance for how many there are.
    """

    p_values: dict[str, float]
    _level: float
    _title: str
    # By quantity, what is wrong with it if it fails.
    _symptoms: dict[str, str]
    # What fails the test whatever the p-values, and what only makes it less reliable.
    _faults: list[str]
    _warnings: list[str]

    @property
    def passed(self) -> bool:
        return not self._faults and min(self.p_values.values()) >= self._threshold

    def __bool__(self) -> bool:
        return self.passed

    @property
    def _threshold(self) -> float:
        """Bonferroni's threshold for a p-value, which holds however the quantities are related."""
        return self._level / len(self.p_values)

    def _worst(self, count: int) -> list[str]:
        """Returns the names of the `count` quantities with the smallest p-values."""
        return sorted(self.p_values, key=self.p_values.__getitem__)[:count]

    def _content(self) -> tuple[str, tables.Cells, list[str]]:
        failing = {name for name, p in self.p_values.items() if p < self._threshold}
        rows = [
            [name, f"{self.p_values[name]:.2g}", self._symptoms[name] if name in failing else "ok"]
            for name in self._worst(_SHOWN_ROWS)
        ]
        count = (
            f"{len(failing)} of {len(self.p_values)} quantities have p < {self._threshold:.2g}."
            + f" The {len(rows)} smallest are shown." * (len(rows) < len(self.p_values))
        )
        caption = f"{self._title}: {'passed' if self.passed else 'FAILED'}"
        return caption, [["", "p", ""], *rows], [count, *self._faults, *self._warnings]


def panels(num_rows: int, num_columns: int, size: tuple[float, float]) -> tuple[Any, np.ndarray]:
    """Returns a figure, and its axes by row and column, each of this size in inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib, which is in the extra `plot`.") from error
    inches = (size[0] * num_columns + 0.5, size[1] * num_rows + 0.7)
    return pyplot.subplots(
        num_rows, num_columns, figsize=inches, squeeze=False, layout="constrained"
    )
