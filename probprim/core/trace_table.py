"""Rows of cells, the first of which is the header, as text or as HTML."""

import html

Rows = list[list[str]]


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
