"""Computes with many like pytrees at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from ..jaxpr import layout
from ..jaxpr.layout import PyTree
from . import rows


def in_groups(fun: Callable, items: Sequence[tuple]) -> Iterator[tuple[list[int], PyTree]]:
    """The places of some items, and `fun(*item)` for them: stacked, unless there is only one."""
    if len(items) < rows.SMALLEST_GROUP:
        yield from (([i], fun(*item)) for i, item in enumerate(items))
        return
    flat = [layout.flatten(item) for item in items]
    groups: dict[Any, list[int]] = {}
    for i, (arrays, form) in enumerate(flat):
        types = ((one.shape, one.dtype) for one in map(jax.typeof, arrays))
        groups.setdefault((form, *types), []).append(i)
    for (form, *_), places in groups.items():
        if len(places) < rows.SMALLEST_GROUP:
            yield from (([i], fun(*items[i])) for i in places)
            continue
        columns = [rows.stack(column) for column in zip(*(flat[i][0] for i in places))]
        each = jax.vmap(lambda row, form=form: fun(*form.build(row)), axis_size=len(places))
        yield places, each(columns)


def map_alike(fun: Callable, items: Sequence[tuple], *, as_outputs: bool = False) -> list[PyTree]:
    """`[fun(*item) for item in items]`. For `as_outputs`, see `rows.unstack`."""
    results: list[PyTree] = [None] * len(items)
    for places, found in in_groups(fun, items):
        leaves, tree = jax.tree.flatten(found)
        columns = [
            rows.unstack(x, as_outputs=as_outputs) if len(places) > 1 else [x] for x in leaves
        ]
        for row, place in enumerate(places):
            results[place] = jax.tree.unflatten(tree, [column[row] for column in columns])
    return results


def sum_alike(fun: Callable, items: Sequence[tuple]) -> jax.Array:
    """`sum(fun(*item) for item in items)`."""
    terms = (x.sum(0) if len(places) > 1 else x for places, x in in_groups(fun, items))
    return sum(terms)  # type: ignore[return-value]
