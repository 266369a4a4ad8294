"""Finds which draws of a site each entry of a term depends on, and adds up their log weights.

Along each axis of the site, an entry's *span* runs from the first draw that it depends on to the
last. So a row's cost spans its own row, and the reward at a step spans the steps so far. A span may
hold too many draws, which adds variance and no bias.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.cache import cached
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from ..native import dispatch
from ..rewrites.points.marks import Cell, carry_marks, marks_of
from .rules import log_chance
from .terms import is_term

Shape = tuple[int, ...]


class Span(NamedTuple):
    """The draws from `start` up to `stop`, along one axis. Both broadcast to the term's shape."""

    start: Any
    stop: Any

    @property
    def width(self) -> int:
        """Returns the most draws that an entry spans. The span must not depend on traced data."""
        return int(np.max(self.stop - self.start, initial=0))


# By term, and then by each site that the term depends on, a span for each axis of that site.
Spans = dict[str, dict[str, list[Span]]]


def spans_of(program: Program, shapes: Mapping[str, Shape], with_data: bool = True) -> Spans:
    """Returns every term's spans over the sites in `shapes`, which has their log weights' shapes.

    With `with_data`, the spans follow the indices among the data, as in `z[group]`.
    """
    shapes = {name: shape or (1,) for name, shape in shapes.items()}
    probe, blind, trial = _survey(program.code, program.data_types, tuple(shapes.items()))
    if trial is None or not with_data:
        return _as_spans(blind, blind, shapes)
    return _as_spans(probe([x if _is_index(x) else None for x in program.data]), trial, shapes)


def total_over(spans: list[Span], log_weights: jax.Array) -> jax.Array:
    """Returns the sum of the log weights within the spans of each entry of a term.

    In general that is a signed sum of cumulative sums at the corners of the spans. An axis needs no
    cumulative sum if its span is the same for all entries, or is at most one draw wide.
    """
    table, corners = jnp.atleast_1d(log_weights), []
    for axis, span in enumerate(spans):
        is_known = isinstance(span.start, np.ndarray)
        if is_known and span.start.size == 1:
            table = jax.lax.slice_in_dim(table, span.start.item(), span.stop.item(), axis=axis)
            table = table.sum(axis, keepdims=True)
            corners.append([(np.zeros_like(span.start), 1)])
        elif is_known and span.width == 1:
            corners.append([(np.maximum(span.stop - 1, 0), span.stop > span.start)])
        else:
            padding = [(int(i == axis), 0) for i in range(table.ndim)]
            table = jnp.pad(table.cumsum(axis), padding)
            corners.append([(span.stop, 1), (span.start, -1)])
    each = (zip(*corner) for corner in itertools.product(*corners))
    return functools.reduce(jnp.add, (_at(table, at) * math.prod(signs) for at, signs in each))


def _at(table: jax.Array, places: tuple) -> jax.Array:
    """Returns `table[places]`, with no gather if that only adds or drops axes of length 1."""
    if all(isinstance(x, np.ndarray) for x in places):
        order = np.ravel_multi_index(places, table.shape)
        if np.array_equal(order.ravel(), np.arange(table.size)):
            return table.reshape(order.shape)
    return table[places]


def _is_index(x: Any) -> bool:
    """Returns whether some data may be indices, which means any vector of integers."""
    return len(x.shape) == 1 and jnp.issubdtype(x.dtype, jnp.integer)


def _as_spans(marks: Named, like: Named, shapes: Mapping[str, Shape]) -> Spans:
    """Turns a probe's marks into spans.

    `like` holds marks that are known on the host. Along any axis of a term on which those are
    constant, the spans are merged into one.
    """

    def span(pair: Any, example: np.ndarray, size: int) -> Span:
        axes = tuple(i for i in range(1, example.ndim) if not np.ptp(example, i).any())
        from_end, stop = pair.max(axes, keepdims=True)
        xp = np if isinstance(pair, np.ndarray) else jnp
        return Span(xp.asarray(xp.minimum(size - from_end, stop)), xp.asarray(stop))

    return {
        term: {
            name: list(map(span, marks[term][name], like[term][name], shapes[name]))
            for name in shapes
            if marks is not like or np.any(like[term][name])
        }
        for term in marks
    }


@cached
def _survey(code: Code, data_types: tuple, shapes: tuple) -> tuple[Callable, Named, Named | None]:
    """Returns a function from the data to the marks, and its results for no data and for a trial.

    The trial has made-up indices. It is None if they make no difference.
    """
    with jax.core.eval_context():
        probe = _prober(code, data_types, dict(shapes))
        quick = dispatch.quickly_compiled(probe)
        blind = jax.device_get(quick([None] * len(data_types)))
        made_up = [
            np.arange(x.size, dtype=x.dtype) % 2 if _is_index(x) else None for x in data_types
        ]
        trial = jax.device_get(quick(made_up)) if jax.tree.leaves(made_up) else blind
    is_same = jax.tree.all(jax.tree.map(np.array_equal, blind, trial))
    return probe, blind, None if is_same else trial


def _prober(code: Code, data_types: tuple, shapes: Mapping[str, Shape]) -> Callable:
    """Returns a function from the data to the marks that reach each term from each site.

    A mark is a positive integer on an entry of a site. Each entry of a term gets the highest mark
    among the entries that it depends on, or 0 if there are none. `shapes` has the shape of the log
    weights of each site that is marked. Data that are not known are passed as None.

    The marks are keyed by term and then by site, and are shaped (axis of the site, 2, *term's
    shape). The first of each pair counts the axis from its end, and so finds the first draw that is
    read. The second counts from its start, and finds the last.
    """
    sites = code.sites
    drawn = {name: sites[name].stacked(jax.ShapeDtypeStruct) for name in sites.names("latent")}
    own = {name: jax.ShapeDtypeStruct(shape, bool) for name, shape in shapes.items()}

    def terms(data: list, drawn: Named, own: Named) -> Named:
        # This undoes the axis that `spans_of` gave to a scalar.
        own = {
            name: x.reshape(()) if x.shape == (1,) and sites[name].axes != (1,) else x
            for name, x in own.items()
        }
        given = {name: (x, own.get(name)) for name, x in drawn.items()}
        results = run_program(Program(data, code), _tied, None, given)[1]
        return {name: x for name, x in results.items() if is_term(name)}

    jaxpr, types = jax.make_jaxpr(terms, return_shape=True)(list(data_types), drawn, own)

    def carried(data: list, marks: Named) -> Named:
        cells = [*map(Cell, data), *[Cell()] * len(jax.tree.leaves(drawn))]
        cells += [Cell(None, marks.get(name)) for name in sorted(own)]
        outs = map(marks_of, carry_marks(jaxpr, cells), compat.open_jaxpr(jaxpr)[0].outvars)
        return jax.tree.unflatten(jax.tree.structure(types), outs)

    def probe(data: list) -> Named:
        by_site = {}
        for name, shape in shapes.items():
            places = jnp.indices(shape, jnp.int32)
            marks = jnp.stack([jnp.stack([n - x, x + 1]) for n, x in zip(shape, places)])
            by_site[name] = jax.vmap(jax.vmap(functools.partial(carried, data)))({name: marks})
        return {term: {name: by_site[name][term] for name in shapes} for term in types}

    return probe


def _tied(site: Site, key: Key, given: tuple | None) -> tuple[PyTree, PyTree]:
    """Passes on a latent's value, made to depend on its distribution's parameters and its marks.

    `given` holds the value, and the flags that bear the site's marks or else None.
    """
    if given is None:
        return site.obs, site.obs

    def tie(x: jax.Array) -> jax.Array:
        for flags in (jnp.isnan(log_chance(site, given[0])), given[1]):
            if flags is not None:
                x = jnp.where(jnp.expand_dims(flags, range(flags.ndim, x.ndim)), x, x)
        return x

    return jax.tree.map(tie, given[0]), None
