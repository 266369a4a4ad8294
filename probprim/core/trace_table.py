"""Rows of cells, the first of which is the header, as text or as HTML."""

import html
from typing import Any

import jax
import numpy as np

from ..jaxpr.layout import ARRAY_TYPES, PyTree

Rows = list[list[str]]
_SHOWN_SITES, _SHOWN_NUMBERS = 30, 4


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(caption: str, rows: Rows) -> str:
    def line(tag: str, row: list[str]) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
        return f"<tr>{''.join(cells)}</tr>"

    return (  # The classes turn MathJax off.
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(caption)}</b></p>'
        f"<table><thead>{line('th', rows[0])}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows[1:])}</tbody></table></div>"
    )


def of_trace(run: Any) -> tuple[str, Rows]:
    """Its caption and its rows."""
    by_role = {
        "latent": run.values,
        "deterministic": run.deterministic,
        "observed": run.observed,
    }
    sites = {name: (role, x) for role, found in by_role.items() for name, x in found.items()}
    sites |= {name: ("factor", x) for name, x in run.log_probs.items() if name not in sites}
    sites = {name: sites[name] for name in run._order if name in sites}
    rows = [["site", "role", "shape", "value", "log density"]]
    for name, (role, value) in list(sites.items())[:_SHOWN_SITES]:
        is_idle = _is_concrete(flags := run.active[name]) and not np.any(flags)
        terms = run.log_probs.get(name)
        score = _preview(np.asarray(terms).sum()) if _is_concrete(terms) else ""
        shape = str(getattr(value, "shape", ""))
        rows.append([name, role, shape, "idle" if is_idle else _preview(value), score])
    if len(sites) > _SHOWN_SITES:
        rows.append([f"and {len(sites) - _SHOWN_SITES} more", "", "", "", ""])
    is_scored = _is_concrete(run._log_density) and not run._unrecorded
    return "Trace" + (f" of log density {_preview(run._log_density)}" if is_scored else ""), rows


def _is_concrete(value: Any) -> bool:
    is_array = isinstance(value, ARRAY_TYPES) and isinstance(value.dtype, np.dtype)
    return is_array and not isinstance(value, jax.core.Tracer)


def _preview(value: PyTree) -> str:
    if not jax.tree_util.all_leaves([value]):
        return f"{type(value).__name__} of {len(jax.tree.leaves(value))} arrays"
    if not _is_concrete(value):
        return f"{value!r:.40}"
    first = np.asarray(value).flat[:_SHOWN_NUMBERS].tolist()
    numbers = [f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in first]
    return ", ".join(numbers + ["..."] * (value.size > _SHOWN_NUMBERS))
