"""Keeps many like arrays as the rows of one. XLA takes minutes over thousands of separate arrays.

Handlers and models see a pytree's leaves one by one. So a stack is taken apart, but its rows are
remembered: stacking them again gives the stack back, and the unstacking is never compiled.
"""

import contextlib
import contextvars
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..jaxpr import layout
from ..jaxpr.layout import Layout, PyTree

# The fewest like arrays that are stacked, a round choice. Stacking fewer would add copies to
# programs that compile quickly anyway. Waiting for more would leave XLA more separate arrays.
SMALLEST_GROUP = 16
# The most numbers in an array that is stacked, a round choice. Larger arrays are not worth a copy,
# and a smaller limit would leave XLA more separate arrays.
LARGEST_ROW = 256


class _Origin(NamedTuple):
    """The stack from which a row was taken, and the row's place in it."""

    stacked: jax.Array
    place: int
    row: weakref.ref  # It removes this entry when the row goes, before its id can be reused.


_origins: contextvars.ContextVar[dict[int, _Origin]] = contextvars.ContextVar("origins")


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Remembers the origins of rows until the block ends. Keeping them would leak tracers."""
    token = _origins.set({})
    try:
        yield
    finally:
        _origins.get().clear()
        _origins.reset(token)


def stack(column: Sequence[Any]) -> jax.Array:
    """Stacks like arrays. Rows that all came from one stack are taken from it, and not joined."""
    known = _origins.get({})
    origins = [known[id(x)] for x in column if id(x) in known]
    if len(origins) == len(column) and len({id(one.stacked) for one in origins}) == 1:
        return take(origins[0].stacked, np.array([one.place for one in origins]))
    if all(map(_is_known, column)):
        return jnp.asarray(np.stack(column))
    distinct = {id(x): x for x in column}
    if len(distinct) == 1:
        return jax.lax.broadcast(column[0], [len(column)])
    places = {number: i for i, number in enumerate(distinct)}
    return take(jnp.stack(list(distinct.values())), np.array([places[id(x)] for x in column]))


def unstack(stacked: jax.Array, *, as_outputs: bool = False) -> Sequence[jax.Array]:
    """Returns the rows of a stack, and remembers where each came from.

    `as_outputs` compiles faster if the rows are outputs of a compiled program.
    """
    if _is_known(stacked):
        with jax.core.eval_context():
            rows = jax.device_put(list(np.asarray(stacked)))
    elif as_outputs:
        # XLA compiles a kernel for each fixed index, but only one for all that it cannot see.
        places = jax.lax.optimization_barrier(list(np.arange(len(stacked), dtype=np.uint32)))
        rows = [jax.lax.dynamic_index_in_dim(stacked, i, keepdims=False) for i in places]
    else:
        rows = jnp.unstack(stacked)
    known = _origins.get({})
    for i, row in enumerate(rows):
        forget = functools.partial(known.pop, id(row))
        known[id(row)] = _Origin(stacked, i, weakref.ref(row, forget))
    return rows


def split(vector: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Returns the arrays of these shapes that lie end to end in `vector`."""
    sizes = list(map(math.prod, shapes))
    starts = np.cumsum([0, *sizes])
    unstacked: dict[int, jax.Array] = {}
    for places in _groups(s if 0 < n <= LARGEST_ROW else None for s, n in zip(shapes, sizes)):
        indices = starts[places][:, None] + np.arange(sizes[places[0]])
        stacked = take(vector, indices.ravel()).reshape(-1, *shapes[places[0]])
        unstacked.update(zip(places, unstack(stacked)))
    if len(unstacked) == len(shapes):
        return [unstacked[i] for i in range(len(shapes))]
    pieces = jax.lax.split(vector, sizes) if len(sizes) > 1 else [vector]
    return [unstacked[i] if i in unstacked else x.reshape(shapes[i]) for i, x in enumerate(pieces)]


@dataclass(frozen=True)
class _StackedLayout(Layout):
    """The layout of a tree, some of whose arrays are rows of stacked operands.

    For each array of the tree, `places` has the number of its operand, and its row if that operand
    is a stack.
    """

    places: tuple[tuple[int, int | None], ...]

    def spread(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[i] for i, _ in self.places]


def flatten(tree: PyTree) -> tuple[list[Any], Layout]:
    """Flattens a tree as `layout.flatten` does, but passes many like arrays as one stack.

    Those are the remembered rows of a stack, and small constants of one shape and type.
    """
    arrays, plain = layout.flatten(tree)
    if len(arrays) < SMALLEST_GROUP:
        return arrays, plain
    known = _origins.get({})

    def kind(x: Any) -> Hashable:
        if id(x) in known:
            return id(known[id(x)].stacked)
        is_small = _is_known(x) and np.size(x) <= LARGEST_ROW
        return (np.shape(x), jax.typeof(x).dtype) if is_small else None

    operands: list[Any] = []
    places: dict[int, tuple[int, int | None]] = {}
    for group in _groups(map(kind, arrays)):
        column = [arrays[i] for i in group]
        stacked: Any
        if id(column[0]) in known:
            stacked, rows = known[id(column[0])].stacked, [known[id(x)].place for x in column]
        else:
            stacked, rows = np.array(column, jax.typeof(column[0]).dtype), [*range(len(column))]
        places.update((i, (len(operands), row)) for i, row in zip(group, rows))
        operands.append(stacked)
    for i in (i for i in range(len(arrays)) if i not in places):
        places[i] = (len(operands), None)
        operands.append(arrays[i])
    in_order = tuple(places[i] for i in range(len(arrays)))
    return operands, _StackedLayout(plain.tree, plain.leaves, in_order)


def unflatten(form: Layout, arrays: Sequence[Any]) -> PyTree:
    """Returns the tree that `flatten` took apart, with JAX arrays for leaves."""
    if not isinstance(form, _StackedLayout):
        return form.build(map(jnp.asarray, arrays))
    rows = {i: unstack(arrays[i]) for i in {i for i, row in form.places if row is not None}}
    return form.build(
        jnp.asarray(arrays[i]) if row is None else rows[i][row] for i, row in form.places
    )


def _places_by_kind(kinds: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    places: dict[Hashable, list[int]] = {}
    for i, kind in enumerate(kinds):
        places.setdefault(kind, []).append(i)
    return places


def _groups(kinds: Iterable[Hashable]) -> list[list[int]]:
    """Returns the positions of each kind that is common enough to stack, except for None."""
    groups = _places_by_kind(kinds)
    return [x for kind, x in groups.items() if kind is not None and len(x) >= SMALLEST_GROUP]


def take(array: jax.Array, indices: np.ndarray) -> jax.Array:
    """Returns the rows of `array` at these indices, as a slice if they rise in equal steps."""
    steps = np.unique(np.diff(indices))
    if len(steps) == 1 and steps[0] > 0:  # A slice has a far quicker gradient than a gather.
        return jax.lax.slice_in_dim(array, int(indices[0]), int(indices[-1]) + 1, int(steps[0]))
    return jnp.take(array, indices, axis=0, mode="clip")


def _is_known(x: Any) -> bool:
    """Returns whether `x` has numbers that NumPy can hold: it is no tracer and no random key."""
    return not isinstance(x, jax.core.Tracer) and isinstance(jax.typeof(x).dtype, np.dtype)


def in_groups(fun: Callable, items: Sequence[tuple]) -> Iterator[tuple[list[int], PyTree]]:
    """Applies `fun` to like items by `vmap`, and yields each group's positions and stacked results.

    An item that is in no group is yielded alone, and its result has no extra axis.
    """
    if len(items) < SMALLEST_GROUP:
        yield from (([i], fun(*item)) for i, item in enumerate(items))
        return
    flat = [layout.flatten(item) for item in items]
    kinds = [(form, *((x.shape, x.dtype) for x in map(jax.typeof, xs))) for xs, form in flat]
    for places in _places_by_kind(kinds).values():
        if len(places) < SMALLEST_GROUP:
            yield from (([i], fun(*items[i])) for i in places)
            continue
        columns = [stack(column) for column in zip(*(flat[i][0] for i in places))]
        build = flat[places[0]][1].build
        each = jax.vmap(lambda row, build=build: fun(*build(row)), axis_size=len(places))
        yield places, each(columns)


def map_alike(fun: Callable, items: Sequence[tuple], *, as_outputs: bool = False) -> list[PyTree]:
    """Returns `[fun(*item) for item in items]`, with one `vmap` for each group of like items.

    For `as_outputs`, see `unstack`.
    """
    results: list[PyTree] = [None] * len(items)
    for places, result in in_groups(fun, items):
        leaves, tree = jax.tree.flatten(result)
        columns = [unstack(x, as_outputs=as_outputs) if len(places) > 1 else [x] for x in leaves]
        for row, place in enumerate(places):
            results[place] = jax.tree.unflatten(tree, [column[row] for column in columns])
    return results


def sum_alike(fun: Callable, items: Sequence[tuple]) -> jax.Array:
    """Returns `sum(fun(*item) for item in items)`, with one `vmap` for each group of like items."""
    terms = (x.sum(0) if len(places) > 1 else x for places, x in in_groups(fun, items))
    return sum(terms)  # type: ignore[return-value]
