"""Rows of cells as text or as HTML. The first row is the header, and the first column the names."""

import html
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

Cells = Sequence[Sequence[str]]
Alignment = Literal["left", "right"]  # Of all columns but the first.
# How many names `abridged` shows, a round choice that keeps the list to about a line.
_MOST_NAMES = 10


def is_concrete(value: Any) -> bool:
    """Returns whether a leaf has numbers to show, and is not a tracer, a shape or anything else."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    return is_array and not isinstance(value, jax.core.Tracer)


def abridged(names: Sequence[str]) -> str:
    """Returns the first few names, joined by commas, with a count of the rest."""
    hidden = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {hidden} more" if hidden > 0 else "")


def as_text(rows: Cells, align: Alignment = "right") -> str:
    pad = str.rjust if align == "right" else str.ljust
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def as_html(
    rows: Cells, caption: str = "", notes: Sequence[str] = (), align: Alignment = "right"
) -> str:
    """Returns the rows as an HTML table, with a caption above and notes below.

    All text is escaped, so that a user's names stay text. The classes turn MathJax off.
    """

    def line(tag: str, row: Sequence[str]) -> str:
        cells = [f'<th style="text-align:left">{html.escape(row[0])}</th>']
        cells += [f'<{tag} style="text-align:{align}">{html.escape(x)}</{tag}>' for x in row[1:]]
        return f"<tr>{''.join(cells)}</tr>"

    above = f"<p><b>{html.escape(caption)}</b></p>" if caption else ""
    body = "".join(line("td", row) for row in rows[1:])
    below = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{above}<table><thead>{line("th", rows[0])}'
        f"</thead><tbody>{body}</tbody></table>{below}</div>"
    )
