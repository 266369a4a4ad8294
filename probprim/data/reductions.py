"""Recognises the calls by which NumPy, pandas, polars and their kin reduce a model's data."""

import builtins
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import codes, columns, expressions, notes, results, statistics
from .held import Held, Lineage

# The names of pandas' classes for moving windows.
_WINDOWS = re.compile(r"Rolling|Expanding|ExponentialMovingWindow")
_AGGREGATES = ("agg", "aggregate", "transform")
_COUNTS = ("size", "count", "len")
_FILLS = ("ffill", "bfill", "forward_fill", "backward_fill", "interpolate")
_PRODUCTS = ("matmul", "dot", "inner", "vdot")


def applied(
    name: str, function: Callable, operands: Sequence[Held], args: tuple, kwargs: dict
) -> Any:
    """Calls a function on the user's own objects, and returns the result to go on with.

    `operands` describe the data among the arguments. If the function reduces over the rows, its
    result is recorded, and may be replaced by the fit's.
    """
    held = operands[0]
    source, lineage = held.source, held.lineage
    if hasattr(type(source), "with_columns"):
        args, kwargs = expressions.with_fitted((args, kwargs), held)
    result = function(*args, **kwargs)
    if name == "getattr":
        return codes.in_fitted_codes(held, result) if args[1] == "codes" else result
    if lineage.num_rows is None:
        return result
    _note_origin(name, held, args, result)
    heeded = functools.partial(statistics.heeded, of=held.what, subset=lineage.subset)
    if is_grouped(source):
        if column := columns.name_of(getattr(source, "obj", None)):
            heeded = functools.partial(heeded, of=f"column {column!r}")
        return _by_group(name, source, (args[1:], kwargs), result, heeded)
    codes.note_coding(name, operands, kwargs)
    reduction = _reduction(name, held, args, kwargs, result)
    if reduction is None:
        return result
    if isinstance(result, tuple):  # Its first part stands for the whole, as Q does for QR.
        first = heeded(reduction, result=result[0])
        return result if first is result[0] else (first, *result[1:])
    return heeded(reduction, result=result)


def for_builtin(name: str | None, held: Held) -> list | None:
    """Records what one of Python's own functions is about to compute as it iterates over data.

    For `min`, `max` or `sum` of a column, returns a list of the one item to iterate over in place
    of the data. Otherwise returns None.
    """
    if name == "enumerate":
        codes.note_coding(name, [held], {})
    is_column = held.lineage.num_rows and len(getattr(held.source, "shape", ())) == 1
    if name not in ("min", "max", "sum") or not is_column or not len(held.source):
        return None
    result = getattr(builtins, name)(held.source)
    return [statistics.heeded(name, held.what, result, subset=held.lineage.subset)]


def lineage_of(name: str, operands: Sequence[Held], args: tuple) -> Lineage:
    """Returns the lineage of the result of a call."""
    lengths = (x.lineage.num_rows for x in operands if x.lineage.num_rows is not None)
    num_rows = None if _takes_one_row(name, operands[0].source, args) else next(lengths, None)
    subset = [label for x in operands for label in x.lineage.subset]
    if name in ("eq", "get_group", "query", "filter"):
        subset += filter(None, map(_as_selector, args))
    # An attribute, such as `.values`, is the same data in another holder.
    made_by = operands[0].lineage.made_by if name in ("getattr", "to_numpy", "sort") else name
    return Lineage(num_rows, tuple(dict.fromkeys(subset)), made_by)


def within(lineage: Lineage, label: Any) -> Lineage:
    """Returns the lineage of the subset of rows that have `label`."""
    return lineage._replace(subset=(*lineage.subset, results.row_label(label)))


def is_grouped(source: Any) -> bool:
    return type(source).__name__.endswith(("GroupBy", "Resampler"))


def lends_columns(name: str, source: Any, options: dict) -> bool:
    """Returns whether a method calls the user's function with a table, a column or a group."""
    if is_grouped(source):  # Only in these does pandas say which group the function is given.
        return name in ("apply", "transform") and type(source).__name__ == "SeriesGroupBy"
    is_by_column = options.get("axis", 0) in (0, "index") and columns.column_names(source)
    return name in ("pipe", "assign", *_AGGREGATES) or (name == "apply" and bool(is_by_column))


def _note_origin(name: str, held: Held, args: tuple, result: Any) -> None:
    """Records a column's first entry where it is an origin or a reference, as in `t - t[0]`."""
    firsts = notes.current().firsts
    if name == "getitem" and type(args[1]) is int and not args[1] and np.ndim(result) == 0:
        firsts[id(result)] = result
    elif name in ("sub", "truediv", "eq", "ne") and id(args[-1]) in firsts:
        first = [results.row_label(args[-1])]
        statistics.heeded("first entry", held.what, first, subset=held.lineage.subset)


def _takes_one_row(name: str, source: Any, args: tuple) -> bool:
    """Returns whether a call picks out single rows, as `x[3]` and iteration do."""
    if is_grouped(source) or name not in ("getitem", "iter", "iterrows"):
        return False
    if name != "getitem":
        return True
    first = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
    return np.isscalar(first) and columns.column_names(source) is None


def _as_selector(operand: Any) -> str | None:
    """Returns the text by which an operand names a subset of the rows, or None if it names none."""
    if expressions.is_expression(operand):
        return str(operand) if "==" in str(operand) else None
    is_label = isinstance(operand, str | int | np.integer | tuple)
    return results.row_label(operand) if is_label else None


def _reduction(name: str, held: Held, args: tuple, kwargs: dict, result: Any) -> str | None:
    """Returns the name under which a call is recorded, or None if it ties no rows together."""
    source = held.source
    if _WINDOWS.search(type(source).__name__):
        return f"rolling_{name}" if np.ndim(result) else None
    if name in _FILLS or (name == "fill_null" and "strategy" in kwargs):
        return name if hasattr(result, "equals") and not result.equals(source) else None
    if name == "argsort":  # By itself it only puts the rows in order.
        return "rank" if held.lineage.made_by == "argsort" else None
    if name in _PRODUCTS and len(args) == 2:
        is_summed = np.shape(args[0])[-1:] == (held.lineage.num_rows,)
        is_summed &= held.lineage.num_rows not in np.shape(result) and args[0] is source
        return "product" if is_summed and not np.isscalar(args[1]) else None
    if name in ("eval", "query") and isinstance(args[-1], str):
        return name if any(map(statistics.ties_rows, re.findall(r"\.(\w+)\(", args[-1]))) else None
    if name in _AGGREGATES:
        inner = [x for x in _function_names((args[1:], kwargs)) if statistics.ties_rows(x)]
        # Prefer a function that is no centre, so that the result is only compared with the fit's.
        name = min(inner, key=statistics.is_centre, default="")
        args = args[:1]
    is_reduction = statistics.ties_rows(name) and _is_over_rows(name, held, args[1:], kwargs)
    return name if is_reduction else None


def _is_over_rows(name: str, held: Held, args: tuple, kwargs: dict) -> bool:
    """Returns whether a reduction runs along the axis that has the length of the model's data."""
    source = held.source
    shape = getattr(source, "shape", ())
    if len(shape) < 2 or columns.library_of(source) == "polars":
        return bool(shape)
    is_numpy = isinstance(source, np.ndarray)
    # These functions take one other argument before the axis.
    place = int(bool(re.search("quantile|percentile|norm|diff|shift|roll", name)))
    positional = args[place : place + 1] if statistics.is_summary(name) or is_numpy else ()
    default = -1 if is_numpy and name == "diff" else None
    axes = kwargs.get("axis", kwargs.get("dim", next(iter(positional), default)))
    dims = source.dims if hasattr(type(source), "dims") else ("index", "columns")
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    numbers = [list(dims).index(x) if isinstance(x, str) and x in dims else x for x in axes]
    if not all(isinstance(x, int | np.integer) for x in numbers):
        return True
    numbers = [x % len(shape) for x in numbers]
    return statistics.is_over_rows(name, shape, held.lineage.num_rows or 0, numbers)


def _by_group(name: str, grouped: Any, arguments: tuple, result: Any, heeded: Callable) -> Any:
    """Records a method of grouped rows that ties rows together, and returns the result to use.

    A summary is matched with the fit's by each group's label. `arguments` holds the call's args,
    without the grouped object, and its kwargs.
    """
    inner = list(_function_names(arguments)) if name in (*_AGGREGATES, "apply") else [name]
    renamed = dict.fromkeys(_COUNTS, "group size")
    if name == "transform":
        renamed["first"] = "first of group"
    inner = [renamed.get(x, x) for x in inner if x or not lends_columns(name, grouped, {})]
    if name == "ngroup":
        heeded(name, result=list(map(results.row_label, grouped.size().index)))
        return result
    tying = sorted((x for x in inner if not x or statistics.ties_rows(x)), key=statistics.is_centre)
    if not tying:
        return result
    if not all(map(statistics.is_summary, tying)):
        is_unordered = columns.library_of(result) == "polars"
        heeded(name, result=result.sort(result.columns) if is_unordered else result)
        return result
    if name != "transform":
        keys = getattr(grouped, "by" if columns.library_of(grouped) == "polars" else "keys", ())
        names = [str(getattr(x, "name", x)) for x in _flattened(keys)]
        return heeded(tying[0], result=result, keys=names)
    own = grouped.agg(*arguments[0], **arguments[1])
    fitted = heeded(tying[0], result=own)
    if fitted is own:
        return result
    places = grouped.ngroup()
    rows = fitted.iloc[places.fillna(0).astype(int)].set_axis(result.index)
    return rows.where(places.notna(), axis=0)


def _function_names(arguments: tuple) -> Iterator[str]:
    """Yields the name of each function that is given to `agg`, or "" for the user's own."""
    args, kwargs = arguments
    has_options = bool(args) and isinstance(args[0], str)
    # In pandas, `name=(column, function)` names an aggregate.
    named = [x[-1] if isinstance(x, tuple) else x for x in kwargs.values()]
    for function in _flattened(args[:1] if has_options else [args, named]):
        if expressions.is_expression(function):
            yield expressions.last_method(function.meta.undo_aliases()) or ""
        elif isinstance(function, str):
            yield function
        elif callable(function):
            yield function.__name__ if getattr(function, "__module__", "") == "numpy" else ""


def _flattened(tree: Any) -> Iterator[Any]:
    """Yields the leaves of nested tuples, lists and dicts."""
    if isinstance(tree, tuple | list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _flattened(branch)
    else:
        yield tree
