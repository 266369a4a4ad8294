"""Keeps the codes of categories and the order of a table's columns as they were in a fit.

A function that makes codes of its own, or that another package fits to the data, is recorded so
that a change is refused.
"""

import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from .._util import stack
from .._util.labels import Labels
from . import columns, kinds, notes, results, statistics
from .conversions import FITTING_PACKAGES
from .held import Held

# The functions that give codes to a column's labels.
_CODERS = {"factorize", "get_dummies", "to_dummies", "to_physical", "Categorical"}
# The functions that make codes when they are given the result of `unique`.
_USERS_OF_LEVELS = {"searchsorted", "enumerate", "eq", "equal"}
# The functions of other packages whose result for one row depends on the other rows.
_FITTERS = re.compile(
    r"g?zscore|rankdata|iqr|median_abs_deviation|q?cut|\w*scale|fit|fit_transform|crosstab"
    r"|dmatrix|dmatrices|model_matrix|get_model_matrix|f?mean|median|p?stdev|p?variance"
)
# The packages whose functions are recorded, and those that their calls may pass through.
_PACKAGES = {"pandas", "statistics", *FITTING_PACKAGES}
_HELPERS = {"numpy", "functools", "narwhals", "wrapt"}


def in_fitted_codes(categories: Held, codes: Any) -> Any:
    """Returns pandas' `.codes` as the fit had them, with any new categories after the fit's."""
    if not hasattr(categories.source, "categories"):
        return codes
    own = [results.row_label(label) for label in categories.source.categories]
    places = {x: i for i, x in enumerate(statistics.with_fitted_first(categories.what, own))}
    numbers = np.array([*map(places.__getitem__, own), -1])[np.asarray(codes)]
    return type(codes)(numbers, index=codes.index) if hasattr(codes, "index") else numbers


def note_coding(name: str, operands: Sequence[Held], options: dict) -> None:
    """Records a call of a method or of a NumPy function, if the call gives codes to labels."""
    held = operands[0]
    if name in _CODERS or (name == "unique" and options.get("return_inverse")):
        statistics.heeded(name, held.what, _levels(held.source, name, options))
    elif name in _USERS_OF_LEVELS:
        for levels in (x for x in operands if x.lineage.made_by == "unique"):
            statistics.heeded("unique", levels.what, _levels(levels.source, "factorize", {}))


def note_free_function(held: Held, frame: FrameType) -> bool:
    """Records the function of another package that is reading the data, if it ties the rows.

    The function's result cannot be seen. So a function that codes is recorded by the labels that it
    is given, and any other by all its data. Returns whether `frame` belongs to one of `_PACKAGES`.
    """
    if stack.package_of(frame) not in _PACKAGES:
        return False
    call = stack.entry_call(frame, _PACKAGES | _HELPERS)
    if call is None:
        return True
    name, options, source = call
    if not (name in _CODERS or _FITTERS.fullmatch(name)) or _has_state(options):
        return True
    own = (f"{name}()", held.what, source.partition(": ")[2])
    if all(one[:3] != own for one in notes.current().statistics):
        is_coder = name in _CODERS
        result = _levels(held.source, name, options) if is_coder else np.asarray(held.source)[None]
        statistics.heeded(own[0], held.what, result, source=source)
    return True


def _has_state(options: Any) -> bool:
    """Returns whether a function was given its categories, its bins or a fitted formula."""
    formula = options.get("spec", options.get("formula_like", options.get("self")))
    has_categories = options.get("categories") is not None or options.get("dtype") is not None
    has_bins = np.ndim(options.get("bins", 0)) > 0
    is_fitted = type(formula).__name__ in ("ModelSpec", "ModelSpecs", "ModelMatrix", "DesignInfo")
    return (has_categories and "self" in options) or has_bins or is_fitted


def _levels(source: Any, function: str, options: Any) -> list[str]:
    """Returns the labels of a column, or of a table's columns of labels, in the order of codes."""
    names = columns.column_names(source)
    if names is not None:
        chosen = options.get("columns") or [x for x in names if not kinds.is_numeric(source[x])]
        chosen = [chosen] if isinstance(chosen, str) else chosen
        return [repr([_levels(source[name], function, {}) for name in chosen])]
    is_by_appearance = function == "factorize" and not options.get("sort")
    categories: Any = getattr(getattr(source, "dtype", None), "categories", None)
    if hasattr(categories, "get_indexer") and function not in ("factorize", "unique"):
        return list(map(results.row_label, categories))
    entries = np.asarray(source).ravel().tolist()
    if function == "to_physical":
        return sorted(map(repr, set(zip(source.to_physical(), entries))))
    distinct = [x for x in dict.fromkeys(entries) if x is not None and x == x]
    return list(map(results.row_label, distinct if is_by_appearance else sorted(distinct)))


def note_orders(tables: Sequence[Any]) -> None:
    """Records the order of the columns of each table that the model is given."""
    names = (columns.column_names(table) or () for table in tables)
    orders = tuple(dict.fromkeys(tuple(map(columns.as_label, x)) for x in names if len(x) > 1))
    notes.report(notes.Facts(Labels(orders=orders)))


def in_fitted_order(table: Any) -> Any:
    """Returns the table, with the columns that it shares with one of the fit's in that order."""
    names = columns.column_names(table) or []
    by_label = dict(zip(map(columns.as_label, names), names))
    orders = [[x for x in order if x in by_label] for order in notes.current().known.orders]
    most = max(map(len, orders), default=0)
    orders = [order for order in orders if len(order) == most > 1]
    shared = set(orders[0] if orders else ())
    if not orders or [x for x in by_label if x in shared] in orders or len(by_label) < len(names):
        return table
    remaining = iter(orders[0])
    chosen = [by_label[next(remaining) if x in shared else x] for x in by_label]
    return table.select(chosen) if columns.library_of(table) == "pyarrow" else table[chosen]
