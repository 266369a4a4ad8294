"""Puts a fit's centres and scales into the expressions of polars, such as `pl.col("x").mean()`."""

import functools
import io
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import statistics
from .held import Held

_LAST_METHOD = re.compile(r"\.(\w+)\((\[[^\[\]]*\]|[^()]*)\)$")


def is_expression(value: Any) -> bool:
    """Returns whether a value is an expression of polars, without importing polars."""
    return hasattr(type(value), "meta")


def last_method(expression: Any) -> str | None:
    """Returns the name of the method that was applied last, as the expression's text shows it."""
    found = _LAST_METHOD.search(str(expression))
    return found[1] if found else None


def with_fitted(tree: Any, table: Held) -> Any:
    """Returns a call's arguments, with the fit's value in place of each centre or scale in them."""
    if type(tree) in (tuple, list):
        return type(tree)(with_fitted(x, table) for x in tree)
    if type(tree) is dict:
        return {name: with_fitted(x, table) for name, x in tree.items()}
    if not is_expression(tree) or not any(map(_reduces, _parts(tree))):
        return tree
    each = _for_each_column(tree, table)
    fitted = [_fitted(one, table, []) for one in each]
    if all(map(operator.is_, each, fitted)):
        return tree
    return fitted[0] if len(each) == 1 else sys.modules["polars"].struct(fitted).struct.unnest()


def _reduces(expression: Any) -> bool:
    """Returns whether an expression's last method computes from more than one row."""
    return statistics.ties_rows(last_method(expression) or "")


def _parts(expression: Any) -> Iterator[Any]:
    """Yields an expression and all the expressions inside it."""
    yield expression
    for part in expression.meta.pop():
        yield from _parts(part)


def _for_each_column(expression: Any, table: Held) -> list:
    """Returns one expression for each column that `expression` selects, if it selects several.

    Otherwise the list holds only `expression`.
    """
    polars = sys.modules["polars"]
    leaves = (x for x in _parts(expression) if not x.meta.pop())
    selector = next((x for x in leaves if x.meta.has_multiple_outputs()), None)
    rows = table.source.lazy()
    if selector is None or len(rows.select(expression).collect_schema()) == 1:
        return [expression]
    names = rows.select(selector).collect_schema()
    return [_replaced(expression, [(selector, polars.col(name))]) for name in names]


def _replaced(expression: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    """Returns the expression with the first of each pair replaced by the second.

    Polars has no call that replaces a part of an expression, so its JSON text is edited.
    """
    if all(old is new for old, new in pairs):
        return expression
    texts = {_as_text(old): _as_text(new) for old, new in pairs}
    pattern = "|".join(map(re.escape, texts))
    text = re.sub(pattern, lambda found: texts[found[0]], _as_text(expression))
    return sys.modules["polars"].Expr.deserialize(io.StringIO(text), format="json")


def _as_text(expression: Any) -> str:
    return expression.meta.serialize(format="json")


def _fitted(expression: Any, table: Held, keys: list) -> Any:
    """Returns an expression with the fit's centres and scales, within the groups of `keys`."""
    parts = expression.meta.pop()[::-1]
    if parts and str(expression).startswith(f"{parts[0]}.over("):
        parts, keys = parts[:1], parts[1:]
    elif _reduces(expression):
        return _fitted_reduction(expression, table, keys)
    return _replaced(expression, [(part, _fitted(part, table, keys)) for part in parts])


def _fitted_reduction(reduction: Any, table: Held, keys: list) -> Any:
    """Records a reduction of the table, and returns the expression to use in its place.

    That is the reduction itself, or else the fit's value: a literal, or with `keys` a look-up by
    group.
    """
    polars = sys.modules["polars"]
    rows = table.source.lazy()
    name = str(last_method(reduction))
    own = rows.select(reduction.over(keys) if keys else reduction).collect()
    column = own.columns[0]
    heeded = functools.partial(
        statistics.heeded, name, f"column {column!r}", subset=table.lineage.subset
    )
    if not statistics.is_summary(name) or (len(own) > 1 and not keys):
        heeded(own)
        return reduction
    if not keys:
        value = own.item()
        fitted = heeded(value)
        return reduction if fitted is value else polars.lit(fitted).alias(column)
    group = polars.struct([key.alias(f"key {i}") for i, key in enumerate(keys)])
    by_group = rows.select(group.struct.unnest()).collect().hstack(own).unique(maintain_order=True)
    fitted = heeded(by_group, keys=by_group.columns[:-1])
    if fitted is by_group:
        return reduction
    return group.replace_strict(fitted.drop(column).to_struct(), fitted[column]).alias(column)
