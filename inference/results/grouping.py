"""Matches the user's labels of groups to the points of an observed site.

A model may sort or filter its table, so the site's rows need not be those of the argument. The
frozen model keeps the tables and columns that it touched, and the one that holds the site's
observations has the site's rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from probprim._util.errors import describe_first, usage_error

from ..runtime.arrays import along
from .pointwise import Pointwise


class Groups(NamedTuple):
    """The number of each point's group, or -1 where it does not count, and the groups' labels."""

    codes: np.ndarray
    labels: np.ndarray
    name: str | None


class _Column(NamedTuple):
    """A column that the model touched, and the table or lone column that holds it."""

    frame: Any
    name: Any
    numbers: np.ndarray


def groups_of(given: Any, site: str, points: Pointwise, model: Any) -> Groups:
    """Returns the groups, given a label for each point of the site or for each of its rows.

    With None for the labels, each point is a group of its own.
    """
    counts, name = points.counts[site], getattr(given, "name", None)
    if given is None:
        given = np.arange(counts.size).reshape(counts.shape)
    else:
        given = _in_site_order(given, site, points, model)
    cells = np.asarray(given)
    if not cells.ndim or cells.shape != counts.shape[: cells.ndim]:
        raise usage_error(
            f"groups has the shape {cells.shape}, and the observations of {site!r} {counts.shape}.",
            "Give one label for each observation, such as a column of the table.",
        )
    is_used = counts.any(tuple(range(cells.ndim, counts.ndim)))
    if (is_absent := _is_absent(given, cells) & is_used).any():
        raise usage_error(
            f"groups has no label for an observation of {site!r}: "
            f"{describe_first(is_absent, cells)}.",
            "Give each a label, or drop those rows.",
        )
    try:
        labels, places = np.unique(cells[is_used], return_inverse=True)
    except TypeError:  # Labels of several types have no order.
        labels, places = np.unique(cells[is_used].astype(str), return_inverse=True)
    categories = getattr(getattr(given, "dtype", None), "categories", None)
    if hasattr(categories, "isin"):  # A pandas Categorical has an order of its own.
        order = np.argsort(categories.get_indexer(labels))  # type: ignore[union-attr]
        labels, places = labels[order], np.argsort(order)[places]
    if len(labels) < 2:
        raise usage_error(f"site {site!r} has only one observation or group.", "Give at least two.")
    codes = np.full(cells.shape, -1)
    codes[is_used] = places
    return Groups(
        np.where(counts, along(codes, counts), -1), labels, name if isinstance(name, str) else None
    )


def _is_absent(given: Any, cells: np.ndarray) -> np.ndarray:
    """Returns flags for the labels that are missing, such as NaN and None."""
    if hasattr(given, "isna"):
        return np.asarray(given.isna())
    nothing: Any = None
    return (cells != cells) | (cells.dtype == object and np.equal(cells, nothing))


def _in_site_order(given: Any, site: str, points: Pointwise, model: Any) -> Any:
    """Returns the labels in the order of the site's rows, or raises if that cannot be told."""
    shape = points.counts[site].shape
    if not (shape and np.ndim(given) == 1 and site in points.observed and model.frames):
        return given
    # Of several frames that hold the same numbers, the latest was made from the others.
    frames = [x for x in reversed(model.frames) if len(x) in (shape[0], len(given))]
    columns = [column for frame in frames for column in _columns(frame)]
    observed = jax.tree.leaves(points.observed[site])[0]
    present = jax.tree.leaves(points.present[site])[0] & along(points.counts[site], observed)
    own = _holding(columns, observed, present)
    if not own and any(_is_permuted(x.numbers, observed) for x in columns):
        raise _unmatched(site)  # NumPy or JAX has reordered them, and neither keeps row labels.
    if not any(_names(x.frame) for x in own):  # They were computed. The predictors have their rows.
        leaves = (x for x in jax.tree.leaves(model) if x.shape[:1] == shape[:1])
        own += [column for leaf in leaves for column in _holding(columns, leaf, True)]
    table = next((x.frame for x in own if _names(x.frame)), None)
    if table is not None and (column := _same_column(given, frames, table)) is not None:
        return column
    in_tables = [x for x in columns if x.frame is table or (table is None and _names(x.frame))]
    is_moved = any(
        x.name == y.name and _is_permuted(x.numbers, y.numbers)
        for x in columns
        for y in own + in_tables
    )
    if not own and not is_moved:
        own = [x for x in in_tables if len(x.numbers) == shape[0]]
    if own and hasattr(given, "iloc") and hasattr(own[0].frame, "iloc"):
        return _by_label(given, own[0], columns, site, is_moved)
    if is_moved:
        raise _unmatched(site)
    return given


def _names(frame: Any) -> list:
    """Returns the names of a table's columns, or an empty list for a lone column."""
    return list(frame.columns) if hasattr(type(frame), "columns") else []


def _columns(frame: Any) -> Iterator[_Column]:
    """Yields the numeric columns of a table, or the column itself."""
    names = _names(frame)
    for column in map(frame.__getitem__, names) if names else [frame]:
        has_codes = hasattr(column, "iloc") and hasattr(column, "cat")
        numbers = np.asarray(column.cat.codes if has_codes else column)
        if numbers.ndim == 1 and numbers.dtype.kind in "biuf":
            yield _Column(frame, column.name, numbers.astype(np.float32))


def _holding(columns: Sequence[_Column], array: Any, present: Any) -> list[_Column]:
    """Returns the columns that have an array's numbers, or its first column's, where present."""
    if not array.size or array.dtype.kind not in "biuf":
        return []
    numbers, present = (
        np.broadcast_to(x, array.shape).reshape(len(array), -1)[:, 0] for x in (array, present)
    )
    numbers = numbers[present].astype(np.float32)
    if (numbers == numbers[:1]).all():  # A constant says nothing about the order of the rows.
        return []
    alike = (x for x in columns if len(x.numbers) == len(array))
    return [x for x in alike if np.array_equal(x.numbers[present], numbers, equal_nan=True)]


def _is_permuted(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two arrays have the same numbers in a different order."""
    if first.shape != second.shape:
        return False
    first, second = first.astype(np.float32), second.astype(np.float32)
    is_same = np.array_equal(first, second, equal_nan=True)
    return not is_same and np.array_equal(np.sort(first), np.sort(second), equal_nan=True)


def _same_column(given: Any, frames: Sequence, table: Any) -> Any:
    """Returns the column of the site's `table` that `given` is in one of `frames`, or None."""
    cells = np.asarray(given).astype(str)
    for frame in (x for x in frames if len(x) == len(cells)):
        if (
            hasattr(given, "iloc")
            and hasattr(frame, "iloc")
            and not frame.index.equals(given.index)
        ):
            continue
        for name in _names(frame):
            if name not in _names(table) or getattr(given, "name", name) != name:
                continue
            theirs, own = (np.asarray(x[name]).astype(str) for x in (frame, table))
            if np.array_equal(theirs, cells) and np.isin(own, cells).all():
                return table[name]
    return None


def _by_label(given: Any, own: _Column, columns: list[_Column], site: str, is_moved: bool) -> Any:
    """Returns a Series in the order of the row labels of `own`, which has the site's rows."""
    rows = own.frame.index
    if rows.equals(given.index) and not is_moved:
        return given
    if not given.index.is_unique:
        raise _unmatched(site)
    if np.array_equal(rows, np.arange(len(rows))) and (is_moved or len(rows) < len(given)):
        # The model may have numbered its rows afresh, as `reset_index` does.
        earlier = [x for x in columns if x.name == own.name and hasattr(x.frame, "iloc")]
        same = [x.numbers for x in earlier if x.frame.index.equals(given.index)]
        places = given.index.get_indexer(rows)
        if not same or not np.array_equal(same[-1][places], own.numbers, equal_nan=True):
            raise _unmatched(site)
    if not (is_known := rows.isin(given.index)).all():
        raise usage_error(
            f"groups has no label for the row {rows[~is_known][0]!r} of site {site!r}.",
            "Take it from the model's table. To pair them by position, use groups.to_numpy().",
        )
    return given.reindex(rows)


def _unmatched(site: str) -> Exception:
    return usage_error(
        f"the model reorders or drops the rows of site {site!r}, and groups has no row labels that "
        "would follow them.",
        "Sort or filter the table before you pass it, and take groups from the result.",
    )
