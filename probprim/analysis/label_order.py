"""Refuses labels whose spelling would give other groups, or another order, than was meant."""

import re
from collections.abc import Iterable, Sequence

from .._util.errors import ModelError, listed
from .._util.labels import Label, Row
from .._util.stack import user_source
from ..data.columns import Coded

_MONTH_OR_DAY = re.compile(
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)",
    re.IGNORECASE,
)


def require_distinct(labels: Iterable[Label | None], what: str, source: str | None) -> None:
    """Refuses two labels that differ only by spaces at their ends."""
    by_bare_text: dict[str, str] = {}
    for label in labels:
        if isinstance(label, str) and by_bare_text.setdefault(label.strip(), label) != label:
            raise ModelError(
                f"{what} has the labels {by_bare_text[label.strip()]!r} and {label!r}, which "
                "differ only by spaces at their ends.",
                source or user_source(),
                "Remove the spaces, with .str.strip() in pandas or .str.strip_chars() in polars. "
                "If they are separate groups, rename one.",
            )


def require_order(group: Sequence[Coded], row: Row, source: str | None) -> None:
    """Refuses text as the labels of an axis whose order matters, unless it sorts as it reads."""
    texts = [label for label in row if isinstance(label, str)]
    if any(column.is_ordered for column in group) or texts != sorted(texts):
        return
    if len(texts) < 2 or _sorts_as_it_reads(texts):
        return
    # Categories may have been put in this order by hand, but dates that were sorted as text not.
    is_dated = any(re.search(r"\d", x) for x in texts) or all(map(_MONTH_OR_DAY.match, texts))
    if is_dated or not any(column.is_categorical for column in group):
        raise ModelError(
            f"{group[0].what} indexes an axis whose order matters, as that of a random walk does, "
            f"but text has no order. The alphabet would give {listed(texts, 5)}.",
            source or user_source(),
            "Convert dates with pd.to_datetime, or .str.to_date() in polars. Give other labels "
            "their order with pd.Categorical(column, categories, ordered=True), or a polars Enum.",
        )


def _sorts_as_it_reads(texts: list[str]) -> bool:
    """Returns whether the labels are like "2020-02-03", "2020Q1", "week 07" or "a", "b", "c"."""
    if all(len(x) == 1 for x in texts) and "".join(texts).lower() in "abcdefghijklmnopqrstuvwxyz":
        return True
    if len({re.sub(r"\d", "0", x) for x in texts}) > 1:
        return False
    fields = list(zip(*(re.findall(r"\d+", x) for x in texts)))
    varying = [field for field in fields if len(set(field)) > 1]
    is_time_of_day = bool(re.fullmatch(r"[\d:]+", texts[0]))
    return len(varying) == 1 or len(fields[0][0]) == 4 or is_time_of_day
