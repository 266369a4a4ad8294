"""Refuses tables and arrays that JAX would pair by position, where their labels say otherwise."""

import collections
import itertools
from typing import Any

import jax
import numpy as np

from .._util.errors import listed, usage_error
from ..core.staging import Program
from ..data import notes
from ..data.columns import as_label


def require_aligned(program: Program) -> None:
    _require_same_names(program)
    _require_same_rows(program)


def _require_same_names(program: Program) -> None:
    orders: dict[tuple, list[tuple[Any, str]]] = collections.defaultdict(list)
    for value, what, names in notes.current().named.values():
        orders[names].append((value, what))
    for first, second in itertools.combinations(orders, 2):
        if set(first) == set(second) and orders[first][0][0].shape == orders[second][0][0].shape:
            whats = [_first_used(program, orders[names]) for names in (first, second)]
            if all(whats):
                raise usage_error(
                    f"{whats[0]} has the columns or dimensions {listed(first)}, and {whats[1]} has "
                    f"{listed(second)}. The model would pair them by position.",
                    "Put them in one order. To pair them by position, use .to_numpy().",
                )


def _require_same_rows(program: Program) -> None:
    groups: list[list[tuple[Any, str]]] = []  # The objects of each group have the same index.
    indexed = [pair for pair in notes.current().indexed.values() if len(pair[0]) > 1]
    is_sorted = all(value.index.is_monotonic_increasing for value, _ in indexed)
    if is_sorted and not program.facts.labels:
        return
    for value, what in indexed:
        same = next((x for x in reversed(groups) if x[0][0].index.equals(value.index)), None)
        if same is None:
            groups.append(same := [])
        same.append((value, what))
    for i, group in enumerate(groups):
        index = group[0][0].index
        for other in () if is_sorted else groups[:i]:
            if _is_reordered(index, other[0][0].index):
                _refuse_both(_first_used(program, other), _first_used(program, group))
        for one in program.facts.labels.axes:
            if len(one.labels) == len(index) and _has_other_order(index, one.labels):
                _refuse_axis(_first_used(program, group), one.path)


def _is_reordered(index: Any, other: Any) -> bool:
    is_alike = len(index) == len(other) and index.nlevels == other.nlevels
    return is_alike and index.is_unique and bool(index.isin(other).all())


def _has_other_order(index: Any, row: tuple) -> bool:
    labels = tuple(map(as_label, index.tolist()))
    return labels != row and set(labels) == set(row)


def _first_used(program: Program, group: list[tuple[Any, str]]) -> str | None:
    """Names one of the objects whose numbers are among the program's data."""
    coded = {(x.what, x.codes.shape) for _, x in notes.current().columns.values()}
    for value, what in group:
        if (what, value.shape) in coded:
            return what
        try:
            numbers = np.asarray(value.astype(float))
        except (TypeError, ValueError):
            continue
        for x in program.data:
            if (
                x.shape == numbers.shape
                and x.dtype.kind in "biuf"
                and not isinstance(x, jax.core.Tracer)
            ):
                is_same = np.allclose(x, numbers, rtol=1e-6, atol=0, equal_nan=True)
                if is_same and (numbers != numbers[0]).any():
                    return what
    return None


def _refuse_both(first: str | None, second: str | None) -> None:
    if first and second:
        raise usage_error(
            f"{first} and {second} have the same row labels in different orders, and the model "
            "would pair them by position.",
            "To pair them by label, use y.loc[x.index]. To pair them by position, use .to_numpy().",
        )


def _refuse_axis(what: str | None, path: str) -> None:
    if what:
        raise usage_error(
            f"{what} has the labels of site {path!r} in another order, and the model would pair "
            "them by position.",
            "Put it in the order of the categories, or for text in sorted order: .sort_index().",
        )
