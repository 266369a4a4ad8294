"""Fits the values that a transformation is given to the sites of a model on new data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import ModelError, listed
from .._util.labels import LabelledAxis, Labels, Row, labels_of, unlabelled
from ..analysis.by_label import arranged, has_labels, in_order, paths_of, taken
from ..analysis.labelling import with_labels
from ..analysis.row_data import RAW
from ..core.inventory import Entry, Inventory
from ..core.staging import Model, Program
from ..data import notes
from ..data.notes import Facts
from ..jaxpr.layout import PyTree
from .given import stage_given


class Gap(NamedTuple):
    """An axis of one of a site's arrays, counted from the end, along which some entries are new."""

    axis: int
    is_at_end: bool  # Whether all the known entries come first.
    drops_some: bool  # Whether the samples have entries that the model now lacks.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Given:
    """A site's draws, and what in them is to be drawn again.

    Attributes:
        known: For each array, which entries the samples had. None stands for all.
        was_inactive: For a site in a branch, flags for the draws that did not take it.
        gaps: For each array, the axes along which some entries are new.
    """

    value: PyTree
    known: list[jax.Array] | None = None
    was_inactive: jax.Array | None = None
    gaps: tuple[tuple[Gap, ...], ...] = field(default=(), metadata={"static": True})


def stage_matched(
    model: Model, args: tuple, kwargs: dict, values: Any, *, whole: bool = True
) -> tuple[Program, Any]:
    """Returns the program as `stage_given` makes it, and the values in the order of its labels.

    Args:
        whole: If false, the program's columns are yet to be coded by the transformation around it.
            Its facts then have the labels that ordered the values, which the caller must keep.
    """
    record = labels_of(values)
    if record.statistics and not whole:
        notes.tag("replayed")
    if whole or not (has_labels(values) or _fit_any_labels(values)):
        program = stage_given(model, args, kwargs, values, whole=whole)
        return program, in_order(program.sites, program.facts.labels, values)
    with notes.taking(known=notes.current().known | Labels(record.axes, record.columns)):
        program = stage_given(model, args, kwargs, values, whole=False)
        own = with_labels(program).facts.labels
    labels = _kept_labels(program.sites, values, record) | Labels(own.axes, own.columns)
    program = replace(program, facts=program.facts | Facts(labels))
    return program, in_order(program.sites, labels, values)


def _fit_any_labels(values: Any) -> bool:
    """Returns whether each value for a site that the draws label is one number, such as 0.

    Such values suit any labels, since their order does not matter.
    """
    known = notes.current().known
    if not known.axes or not isinstance(values, dict):
        return False
    names = [x for x in values if any(f"{path}.".startswith(f"{x}.") for path in known)]
    leaves = jax.tree.leaves([values[name] for name in names])
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return all(np.size(x) == 1 for x in leaves) and len(leaves) == len(names)
    each = [np.concatenate([[], *map(np.ravel, jax.tree.leaves(values[x]))]) for x in names]
    return bool(names) and all((numbers == numbers[:1]).all() for numbers in each)


def _kept_labels(sites: Inventory, values: Mapping, record: Labels) -> Labels:
    """Returns the labels that the values give to their sites, for a column outside to index."""
    axes = []
    for entry in (sites[name] for name in values if name in sites):
        if entry.role != "latent":
            continue
        each = arranged(entry, values[entry.spec.name], record, Labels(), "refuse")
        for one, path, shape in zip(each, paths_of(entry), entry.shapes):
            rows = ((axis, row) for axis, row in one.rows.items() if -axis <= len(shape))
            axes += [LabelledAxis(path, i, None, row) for i, row in rows if shape[i] == len(row)]
    return Labels(tuple(axes))


def matched(
    program: Program, samples: Mapping, active: Mapping, extend: Sequence[str]
) -> tuple[dict[str, Given], tuple[int, ...]]:
    """Returns a `Given` for each random site in the samples, and the leading axes that they share.

    `active` has the flags of the draws in branches, where known. The sites in `extend` may have new
    entries.
    """
    sites, labels = program.sites, labels_of(samples)
    if isinstance(samples, Mapping):  # The fit may have been non-centred where this model is not.
        samples = {
            x: draws
            for x, draws in unlabelled(samples).items()
            if x in sites or _stem(x) not in samples
        }
    sites.check_names(samples, "predict", ("latent", "observed", "deterministic"))
    extend = [_as_latent(sites, name) for name in extend]
    sites.check_names(dict.fromkeys(extend), "extend", ("latent", "observed"))
    if not samples:
        return {}, ()
    # A frozen model stays non-centred, so there the draws replace a deterministic value.
    names = [
        name
        for name in samples
        if sites[name].role != "deterministic"
        or (name + RAW in sites and name + RAW not in samples)
    ]
    first = sites[next(x for x in sites if x in (names or samples))]
    shape = first.arrays(samples[first.spec.name])[0].shape
    leading = shape[: max(len(shape) - len(first.shapes[0]), 0)]
    given = {}
    for name in names:
        one = _fitted(
            sites[name], samples[name], leading, labels, program.facts.labels, name in extend
        )
        if sites[name].in_branch and sites[name].role != "deterministic":
            flags = _was_inactive(program, sites[name], one, leading, active.get(name))
            one = replace(one, was_inactive=flags)
        given[name] = one
    return given, leading


def _stem(name: object) -> str | None:
    """Returns the site whose non-centred latent has this name, or None for any other name."""
    return name.removesuffix(RAW) if isinstance(name, str) and name.endswith(RAW) else None


def _as_latent(sites: Inventory, name: str) -> str:
    """Returns the name of the site that is drawn for this name, with or without non-centring."""
    if name + RAW in sites:
        return name + RAW
    return name if name in sites else _stem(name) or name


def _fitted(
    entry: Entry,
    value: PyTree,
    leading: tuple[int, ...],
    old: Labels,
    new: Labels,
    is_extended: bool,
) -> Given:
    """Returns one site's draws in the shape and order of the new data, with new entries flagged.

    `old` has the labels of the draws, and `new` those of the program.
    """
    arrays, known, gaps = [], [], []
    each = arranged(entry, value, old, new, "draw" if is_extended else "suggest")
    for (array, moves, rows), shape, path in zip(each, entry.shapes, paths_of(entry)):
        flags, own_gaps = np.ones(shape, bool), []
        for axis in range(-len(shape), 0) if array.ndim == len(leading) + len(shape) else ():
            old_row, new_row = rows.get(axis), new.get(path, {}).get(axis)
            if old_row is not None and new_row is not None:
                size, places = len(old_row), moves.get(axis)
            else:
                size = array.shape[axis]
                places = _by_position(entry, size, shape[axis], old_row, new_row, is_extended)
                array = array if places is None else taken(array, places, axis)
            if places is None or (places >= 0).all():
                continue
            is_known = places >= 0
            flags &= is_known.reshape(-1, *[1] * (-axis - 1))
            _require_drawable(entry, axis + len(shape), is_known)
            count = int(is_known.sum())
            own_gaps.append(Gap(axis, bool(is_known[:count].all()), count < size))
        arrays.append(array)
        known.append(flags)
        gaps.append(tuple(own_gaps))
    value = entry.conform(entry.spec.tree.unflatten(arrays), leading)
    is_returned = is_extended or any(gaps)
    return Given(value, list(map(jnp.asarray, known)) if is_returned else None, None, tuple(gaps))


def _by_position(
    entry: Entry, old_size: int, size: int, old: Row | None, new: Row | None, is_extended: bool
) -> np.ndarray | None:
    """Returns the place in the samples of each entry of an axis that lacks labels on one side.

    The place of a new entry is -1, and None means no change.
    """
    name, source = entry.spec.name, entry.spec.source
    if new is not None and (None in new or size != old_size):
        raise ModelError(
            f"the draws of site {name!r} have no labels for an axis of length {old_size}, and the "
            f"data have {sum(x is not None for x in new)}, so they cannot be matched.",
            source,
            "Pass .samples, or a dict that is made from its items, as {**samples} is: the keys "
            "carry the labels.",
        )
    if new is None and old and old != tuple(range(old_size)) and isinstance(old[0], int):
        raise ModelError(
            f"the draws of site {name!r} are labelled by the numbers {listed(old)}, but the new "
            "data have no such labels.",
            source,
            'Index it by categories, as in the fit: .astype("category").',
        )
    if size > old_size and is_extended:
        return np.where(np.arange(size) < old_size, np.arange(size), -1)
    if size != old_size > 1:
        afresh = f"To draw it afresh, as for other rows, leave {name!r} out of the samples."
        longer = f"To keep those entries and draw the rest, use predict(model, extend=[{name!r}])."
        raise ModelError(
            f"the draws of site {name!r} have an axis of length {old_size}, but the site's shape "
            f"is {entry.shapes[0]}.",
            source,
            f"{longer} {afresh}" if size > old_size else f"Give them the same shape. {afresh}",
        )
    return None


def _require_drawable(entry: Entry, axis: int, is_known: np.ndarray) -> None:
    """Refuses new steps of a scan that come before known ones.

    A scan's steps are drawn in turn, so a new one cannot be conditioned on those after it.
    """
    if axis >= len(entry.frames) or entry.frames[axis].kind != "scan":
        return
    in_turn = is_known[::-1] if entry.frames[axis].is_reversed else is_known
    if not in_turn[: in_turn.sum()].all():
        raise entry.spec.error(
            "has new steps that its scan takes before known ones, which they would ignore.",
            "Extend a scan only past its last step. For a gap, fit with those observations masked.",
        )


def _was_inactive(
    program: Program, entry: Entry, one: Given, leading: tuple[int, ...], active: Any
) -> jax.Array | None:
    """Returns flags for the draws in which a site was inactive, or None if there are none.

    Without `active`, a continuous draw of zero counts as inactive, unless all the draws are zero
    and the model has no intervention.
    """
    shape = leading + entry.axes
    if active is not None and np.shape(active) == shape:
        flags = ~jnp.asarray(active)
        return flags if isinstance(flags, jax.core.Tracer) or flags.any() else None
    zeros = [(x == 0).all(tuple(range(len(shape), x.ndim))) for x in jax.tree.leaves(one.value)]
    is_zero = jnp.all(jnp.array(zeros), axis=0)
    is_intervened = "intervened" in program.facts.tags
    is_traced = isinstance(is_zero, jax.core.Tracer)
    if not (is_traced or is_zero.any()):
        return None
    if any(leaf.dtype.kind == "f" for leaf in entry.spec.leaves):
        # Draws that are all zero are more likely a value that the user has chosen.
        return is_zero & (is_intervened | ~is_zero.all())
    if is_intervened:
        raise entry.spec.error(
            "is in a branch, and its draws do not say whether a 0 is a value or was inactive.",
            "Pass the Posterior itself, or the whole result of predict, which have .active.",
        )
    return jnp.zeros(shape, bool)
