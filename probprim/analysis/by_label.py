"""Matches the values that are given for sites with the sites' own axes, by label."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import ModelError, listed
from .._util.labels import Label, Labels, Row, labels_of, path_text, unlabelled
from .._util.stack import user_source
from ..core.inventory import Entry, Inventory
from ..data.arrays import require_finite, source_of
from ..data.indexes import Index, indexes_of
from ..data.table import Table
from ..jaxpr.layout import PyTree
from .label_order import require_distinct

# What becomes of an entry that the value lacks: an error, an error that points to `extend`, a draw.
IfNew = Literal["refuse", "suggest", "draw"]
_REMEDIES = {
    "refuse": "Give a value for each label, or drop those rows. pp.predict can draw the new "
    "entries, with extend=[...].",
    "suggest": "Name the latents that have that axis in predict(model, extend=[...]), to draw the "
    "new entries, or drop those rows.",
}


class Arranged(NamedTuple):
    """One array of a site's value, in the order of the site's labels.

    Attributes:
        places: For each axis that was rearranged, the place that each entry had, or -1 for none.
        rows: The labels that the given array had, by axis.
    """

    array: Any
    places: dict[int, np.ndarray]
    rows: dict[int, Row]


def paths_of(entry: Entry) -> list[str]:
    """Returns the name of each array in a site's value, as a summary shows it."""
    leaves = jax.tree.leaves_with_path(entry.spec.tree.unflatten(entry.spec.leaves))
    return [entry.spec.name + path_text(path) for path, _ in leaves]


def has_labels(values: Any) -> bool:
    """Returns whether some values by name have a record of labels, or an index of their own."""
    record = labels_of(values)
    if record.axes or record.columns:
        return True
    return _is_by_name(values) and any(_own_indexes(x) for x in values.values())


def _is_by_name(values: Any) -> bool:
    """Returns whether `values` map names to values that may need to be put in order.

    A `Table` does not: its columns are arrays already, whose indexes `labelling.py` heeds.
    """
    return isinstance(values, Mapping) and not isinstance(values, Table)


def in_order(sites: Inventory, labels: Labels, values: Any) -> Any:
    """Returns values by name in a dict with no record, and in the order of the sites' `labels`.

    Whatever is no site's value is passed on, for the caller to refuse.
    """
    if not _is_by_name(values):
        return values
    matched = unlabelled(values)
    record = labels_of(values)
    if not (labels.axes and has_labels(values)):
        return matched
    for name, value in matched.items():
        if name in sites and any(path in labels for path in paths_of(sites[name])):
            each = arranged(sites[name], value, record, labels, "refuse")
            if any(one.places for one in each):
                matched[name] = sites[name].spec.tree.unflatten([one.array for one in each])
    return matched


def arranged(
    entry: Entry, value: PyTree, record: Labels, labels: Labels, if_new: IfNew
) -> list[Arranged]:
    """Returns each array of a site's value in the order of the model's `labels`.

    A Series, a table or an xarray goes by its own index, and any other array by the `record` of
    its draws. An axis that lacks labels on either side is left as it is.
    """
    result = []
    arrays, indexes = entry.arrays(value), _indexes_by_leaf(entry, value)
    for array, own, path, shape in zip(arrays, indexes, paths_of(entry), entry.shapes):
        new = labels.get(path, {})
        old = {
            axis: row
            for axis, row in record.get(path, {}).items()
            if -axis <= array.ndim and array.shape[axis] == len(row)
        }
        for index in (x for x in own if -x.axis <= len(shape)):
            if index.names(set(new.get(index.axis, ())) - {None}):
                old[index.axis] = index.labels
        moves = {}
        for axis in (x for x in old if x in new and old[x] != new[x]):
            moves[axis] = _places(entry, old[axis], new[axis], if_new)
            array = taken(array, moves[axis], axis)
        result.append(Arranged(array, moves, old))
    return result


def taken(array: Any, places: np.ndarray, axis: int) -> Any:
    """Returns the entries at these places along an axis. A place of -1 gets any entry."""
    return jax.tree.map(
        lambda x: (np if isinstance(x, np.ndarray) else jnp).take(x, np.maximum(places, 0), axis),
        array,
    )


def _places(entry: Entry, old: Row, new: Row, if_new: IfNew) -> np.ndarray:
    """Returns the place in `old` of each label of `new`, or -1."""
    what, source = f"site {entry.spec.name!r}", entry.spec.source
    by_label: dict = {label: place for place, label in enumerate(old) if label is not None}
    if len(by_label) + old.count(None) < len(old):
        raise entry.spec.error(
            "was given a value that has some label more than once.", "Keep one entry for each."
        )
    unseen = [label for label in new if label is not None and label not in by_label]
    if unseen:
        require_distinct((*old, *unseen), f"{what}, with its value,", source)
    if unseen and if_new != "draw":
        raise unseen_labels(what, unseen, source, _REMEDIES[if_new])
    places = np.array([by_label.get(label, -1) for label in new], np.int64)
    if if_new == "refuse":  # The entries that no row reads take the values that are left over.
        unread, left = np.flatnonzero(places < 0), np.setdiff1d(np.arange(len(old)), places)
        if len(unread) > len(left):
            raise entry.spec.error(
                f"has an axis of length {len(new)}, but its value has only {len(old)} labels.",
                "Give the axis an entry for each label and no more, as with .nunique().",
            )
        places[unread] = left[: len(unread)]
    return places


def _own_indexes(value: PyTree) -> list[Index]:
    """Returns the indexes of all the Series, tables and xarrays in a value."""
    if isinstance(value, jax.Array):
        return []
    require_finite(value, "a site's value")
    leaves = jax.tree.leaves(value, is_leaf=lambda x: source_of(x) is not x)
    return [index for leaf in leaves for index in indexes_of(source_of(leaf), "the value")]


def _indexes_by_leaf(entry: Entry, value: PyTree) -> list[list[Index]]:
    """Returns, for each array of a site, the indexes that the given value has for it."""
    tree, source = entry.spec.tree, source_of(value)
    if jax.tree_util.treedef_is_leaf(tree):
        return [indexes_of(source, "the value")]
    if hasattr(source, "iloc") and source.ndim == 2:  # Each column is one array of the site.
        source = {name: source[name] for name in source}
    try:
        return [indexes_of(source_of(leaf), "the value") for leaf in tree.flatten_up_to(source)]
    except ValueError:  # It is a table with no index, or holds constants too.
        return [[] for _ in entry.shapes]


def unseen_labels(
    what: str, labels: Iterable[Label | None], source: str | None, remedy: str
) -> ModelError:
    """Returns the error for labels that new data have and the samples lack."""
    problem = f"{what} has labels that the samples lack: {listed(labels)}."
    return ModelError(problem, source or user_source(), remedy)
