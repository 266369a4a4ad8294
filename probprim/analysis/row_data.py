"""Finds the data that give each entry of an unlabelled latent its own distribution.

The draws of such a latent, as in `Normal(b * year, 1)`, can be matched to new rows only by
position. That is sound only if those rows are the fit's, so the draws keep a digest of them.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.cache import cached
from .._util.compat import Equation
from .._util.labels import Labels
from ..core.inventory import Entry
from ..core.staging import Code, Program
from ..data.columns import Coded
from ..data.notes import Facts, Notes
from ..data.results import agree, digest_of
from ..jaxpr.dataflow import NO_MARKS, Marks
from .by_label import paths_of
from .roles import DataFlow

# The suffix of the latent that takes the place of a site that is made non-centred.
RAW = "/raw"


def with_row_data(program: Program, written: Program, noted: Notes) -> Program:
    """Returns the program with each latent's row data among its facts.

    The data are read from the program as it was `written`, whose columns are not yet recoded.
    """
    if not any(_is_latent(written.code, x) and any(y.shapes) for x, y in written.sites.items()):
        return program
    labels = program.facts.labels
    predictors = frozenset((labels.predictors or ()) + (noted.known.predictors or ()))
    found = []
    for name, slots in _slots_by_latent(written.code, predictors).items():
        arrays = [written.data[slot] for slot in sorted(slots)]
        arrays = [x for x in arrays if _has_row_for_each(x, written.sites[name], labels)]
        columns = [noted.columns[id(x)][1] if id(x) in noted.columns else x for x in arrays]
        if columns:
            found.append((name, tuple(columns)))
    return dataclasses.replace(program, facts=program.facts | Facts(row_data=tuple(found)))


def with_row_digests(facts: Facts) -> Facts:
    """Returns the facts with the record of their row data, for draws to carry."""
    rows = tuple(
        (name, tuple((x.shape, digest_of(x)) for x in map(_cells, arrays)))
        for name, arrays in facts.row_data
    )
    return dataclasses.replace(facts, labels=dataclasses.replace(facts.labels, rows=rows))


def has_other_rows(program: Program, record: Labels, name: str) -> bool:
    """Returns whether a latent's row data do not begin with those for which it was drawn.

    A rewrite may add an array or take one away, so one must have taken the place of another.
    """
    old, new = dict(record.rows).get(name), dict(program.facts.row_data).get(name)
    if not old or not new:
        return False
    matches = np.array([[_begins_with(x, *one) for one in old] for x in map(_cells, new)])
    return not (matches.any(0).all() or matches.any(1).all())


def _begins_with(array: np.ndarray, shape: tuple[int, ...], digest: tuple) -> bool:
    """Returns whether an array's leading block of this shape agrees with the digest."""
    if array.ndim != len(shape):
        return False
    start = array[tuple(map(slice, shape))]
    return start.shape == shape and agree(digest_of(start), digest)


def _cells(data: Any) -> np.ndarray:
    """Returns a column's labels, whatever their codes, or else real numbers, whatever the type."""
    if isinstance(data, Coded) and data.values is None:
        return data.cells
    array = np.asarray(data.values if isinstance(data, Coded) else data)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _has_row_for_each(array: Any, entry: Entry, labels: Labels) -> bool:
    """Returns whether an array's rows run along an unlabelled axis of a site.

    Axes are known by their lengths, and no axis of the array may have a labelled axis's length.
    """
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype == bool
    if not array.ndim or not (is_real or jnp.issubdtype(array.dtype, jnp.integer)):
        return False
    for path, shape in zip(paths_of(entry), entry.shapes):
        labelled = labels.get(path, {})
        sizes = {shape[axis] for axis in range(-len(shape), 0) if axis not in labelled}
        if array.shape[0] in sizes and all(len(x) not in array.shape for x in labelled.values()):
            return compat.is_readable(array)
    return False


def _is_latent(code: Code, name: str) -> bool:
    """Returns whether the user wrote this site as a latent, even if it is now non-centred."""
    entry = code.sites[name]
    is_drawn = entry.role == "latent" and not entry.spec.is_partial and not name.endswith(RAW)
    return is_drawn or name + RAW in code.sites


@cached
def _slots_by_latent(code: Code, predictors: frozenset[str]) -> dict[str, Marks]:
    """Returns, for each latent, the places among the data of the arrays that reach it."""
    flow = _Parameters(code, predictors)
    flow.run(code.jaxpr, [])
    return flow.by_site


class _Parameters(DataFlow):
    """Follows the data to the latents, through deterministic values and observed predictors."""

    def __init__(self, code: Code, predictors: Collection[str]):
        super().__init__(code.slots)
        self._code, self._predictors = code, predictors

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        marks = NO_MARKS.union(*(ins[i] for i in spec.observation))
        if _is_latent(self._code, spec.name):
            parameters = (ins[i] for i in jax.tree.leaves(spec.outline))
            self.by_site[spec.name] = marks.union(self.by_site.get(spec.name, ()), *parameters)
        elif spec.kind == "deterministic" or spec.name in self._predictors:
            return [marks] * len(eqn.outvars)
        return [NO_MARKS] * len(eqn.outvars)
