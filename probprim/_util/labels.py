"""The labels that text and categories give to axes, and the dict of draws that carries them.

A fit's record, `Labels`, must reach `predict` however the user has rearranged the draws. So each
key of the draws is a `Name`, a string that carries the record into any dict that reuses the key.
"""

import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from . import stack

Label = str | int
# The labels along one axis. A place that no row of the data reads has None.
Row = tuple[Label | None, ...]


class LabelledAxis(NamedTuple):
    """The labels along one axis of a site, and the name of the column that gave them.

    `axis` counts from the end, so that it stays true when draws add leading axes.
    """

    path: str  # A site's name, followed by the path to the array if its value is a pytree.
    axis: int
    column: str | None
    labels: Row


class Statistic(NamedTuple):
    """A result that a model computed over the rows of its data, such as a column's mean."""

    function: str  # Its name and options, as in "std(ddof=0)".
    of: str  # The data that it was computed from, as errors name them.
    code: str  # The text of the user's line.
    occurrence: int  # How many like statistics that line had computed before this one.
    result: tuple  # Nested tuples of numbers and text, as `data/results.py` encodes them.


@dataclass(frozen=True)
class Labels(Mapping[str, dict[int, Row]]):
    """The record of what a model has learnt from its data.

    As a mapping it gives labels by site and then by axis, as in
    `labels["effect"][-1] == ("north", "south")`.

    Attributes:
        columns: For each named column of text or categories, the label of each of its codes.
        unlearnt: The parameters of a NumPyro model that were held at their first values.
        statistics: What the model computed over the rows of its data.
        orders: The names of the columns of each table that the model was given, in their order.
        interventions: Each site that `intervene` had set, with a digest of its value. None stands
            for draws that have no record of them.
        predictors: The observed sites that `predict` keeps by default. None stands for no record.
        observed: Each observed site, with a digest of its data if it has gaps that are inferred.
            Two records that differ only in these, or in the next two, are equal.
        gaps: Each site whose gaps are inferred, with a digest of their places.
        rows: Each latent that has data for each of its unlabelled entries, with the shape and the
            digest of each array of those data.
    """

    axes: tuple[LabelledAxis, ...] = ()
    columns: tuple[tuple[str, Row], ...] = ()
    unlearnt: frozenset[str] = frozenset()
    statistics: tuple[Statistic, ...] = ()
    orders: tuple[tuple[Label, ...], ...] = ()
    interventions: tuple[tuple[str, str], ...] | None = None
    predictors: tuple[str, ...] | None = None
    observed: tuple[tuple[str, str], ...] | None = field(default=None, compare=False)
    gaps: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    rows: tuple[tuple[str, tuple], ...] = field(default=(), compare=False)

    def __getitem__(self, path: str) -> dict[int, Row]:
        if axes := {one.axis: one.labels for one in self.axes if one.path == path}:
            return axes
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(one.path for one in self.axes))

    def __len__(self) -> int:
        return len(set(self))

    def __bool__(self) -> bool:
        return self != Labels()

    def __repr__(self) -> str:
        return f"Labels({dict(self)})"

    def __or__(self, other: "Labels") -> "Labels":
        axes = {one[:2]: one for one in (*self.axes, *other.axes)}
        columns = tuple(dict(self.columns + other.columns).items())
        statistics = {one[:4]: one for one in (*self.statistics, *other.statistics)}
        return Labels(
            tuple(axes.values()),
            columns,
            self.unlearnt | other.unlearnt,
            tuple(statistics.values()),
            tuple(dict.fromkeys(self.orders + other.orders)),
            _joined(self.interventions, other.interventions),
            _joined(self.predictors, other.predictors),
            _joined(self.observed, other.observed),
            tuple(dict(other.gaps + self.gaps).items()),
            tuple(dict(self.rows + other.rows).items()),
        )

    def under(self, prefix: str) -> "Labels":
        """Returns the record with `prefix/name` for each site that was set, kept or observed."""

        def renamed(pairs: tuple | None) -> tuple | None:
            return pairs and tuple((f"{prefix}/{name}", digest) for name, digest in pairs)

        return replace(
            self,
            interventions=renamed(self.interventions),
            predictors=self.predictors and tuple(f"{prefix}/{x}" for x in self.predictors),
            observed=renamed(self.observed),
            gaps=renamed(self.gaps) or (),
            rows=renamed(self.rows) or (),
        )


def _joined(first: tuple | None, second: tuple | None) -> tuple | None:
    """Returns the distinct items of both tuples, or None if both are None."""
    if first is None or second is None:
        return second if first is None else first
    return tuple(dict.fromkeys(first + second))


def path_text(path: tuple) -> str:
    """Returns the path to a leaf of a pytree as text, such as ".weights.0"."""
    return "".join("." + jax.tree_util.keystr((key,), simple=True) for key in path)


@dataclass(frozen=True, eq=False)
class Learnt:
    """The values of a NumPyro model's `param`s, with which some draws were made."""

    params: Mapping[str, Any]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Learnt):
            return False
        (own, tree), (others, other_tree) = (jax.tree.flatten(x.params) for x in (self, other))
        return bool(tree == other_tree) and all(map(_are_equal, own, others))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash(frozenset(self.params))


def _are_equal(first: Any, second: Any) -> bool:
    """Returns whether two arrays are known to be equal. A tracer equals only itself."""
    is_traced = isinstance(first, jax.core.Tracer) or isinstance(second, jax.core.Tracer)
    return first is second or (not is_traced and np.array_equal(first, second))


class Name(str):
    """A site's name as a key of some draws, which takes their record into any dict made from them.

    A name equals its text, and hashes like it. JAX compares the keys of two dicts with `!=`, so
    that operator also tells two records apart. Otherwise `jit` would run what it had compiled for
    one fit's labels on another fit's draws.
    """

    labels: Labels
    learnt: Learnt | None

    def __ne__(self, other: object) -> bool:
        has_other_record = isinstance(other, Name) and _record(self) != _record(other)
        return (has_other_record and not stack.is_mapping_trees()) or str.__ne__(self, other)


@dataclass(frozen=True, eq=False)
class _Structure:
    """The static part of `Samples`. Two can be mapped over together if their axes are alike."""

    names: tuple[str, ...]
    labels: Labels
    learnt: Learnt | None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure) or self.names != other.names:
            return False
        if _record(self) == _record(other):
            return True
        return stack.is_mapping_trees() and dict(self.labels) == dict(other.labels)

    def __hash__(self) -> int:
        return hash(self.names)


def _record(holder: Name | _Structure) -> tuple[Labels, Learnt | None]:
    return holder.labels, holder.learnt


def _with_record(draws: Mapping[str, Any], labels: Labels, learnt: Learnt | None) -> dict[str, Any]:
    """Returns the draws in a plain dict, with each text key made a `Name` that has this record."""

    def as_name(key: str) -> Name:
        name = Name(key)
        name.labels, name.learnt = labels, learnt
        return name

    return {as_name(key) if isinstance(key, str) else key: x for key, x in draws.items()}


@jax.tree_util.register_pytree_with_keys_class
class Samples(dict):
    """Draws by name, with the `labels` of their axes and what was `learnt`, for `predict`.

    `jax.tree.map` and `|` keep both attributes, and so does any other dict that has the same key
    objects.
    """

    def __init__(self, draws: Mapping[str, Any], labels: Labels, learnt: Learnt | None = None):
        super().__init__(_with_record(draws, labels, learnt))
        self.labels, self.learnt = labels, learnt

    def __or__(self, other: Mapping) -> "Samples":  # type: ignore[override]
        learnt = learnt_of(other) or self.learnt
        return Samples({**self, **other}, _overlaid(self, other), learnt)

    def __ror__(self, other: Mapping) -> "Samples":  # type: ignore[override]
        learnt = self.learnt or learnt_of(other)
        return Samples({**other, **self}, _overlaid(other, self), learnt)

    def copy(self) -> "Samples":
        return self | {}

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        names = tuple(sorted(unlabelled(self)))
        children = [(jax.tree_util.DictKey(x), self[x]) for x in names]
        return children, _Structure(names, self.labels, self.learnt)

    @classmethod
    def tree_unflatten(cls, static: Any, draws: Any) -> "Samples":
        return cls(dict(zip(static.names, draws)), static.labels, static.learnt)


def _overlaid(lower: Mapping, upper: Mapping) -> Labels:
    """Returns the record of `lower | upper`."""
    return (
        labels_of(lower) | labels_of(upper) | _own_axes(labels_of(lower), set(lower) - set(upper))
    )


def _own_axes(labels: Labels, names: set[str]) -> Labels:
    """Returns the labels of these sites' axes, without the rest of the record."""

    def is_own(path: str) -> bool:
        stems = (path[:i] for i, letter in enumerate(path) if letter == ".")
        return path in names or not names.isdisjoint(stems)

    return Labels(tuple(one for one in labels.axes if is_own(one.path)))


def _names(samples: object) -> list[Name]:
    """Returns the keys of `samples` that carry a record."""
    return [x for x in samples if isinstance(x, Name)] if isinstance(samples, Mapping) else []


def labels_of(samples: object) -> Labels:
    """Returns the record of some draws, which is empty if they have none.

    If the keys of a plain dict come from several fits, each site's axes keep their own labels.
    """
    if isinstance(samples, Samples):
        return samples.labels
    names = _names(samples)
    records = list({id(name.labels): name.labels for name in names}.values())
    if len(records) == 1:
        return records[0]
    own = [_own_axes(x, {name for name in names if name.labels is x}) for x in records]
    return functools.reduce(operator.or_, records + own, Labels())


def learnt_of(samples: object) -> Learnt | None:
    """Returns the values of the NumPyro parameters with which some draws were made, if any."""
    if isinstance(samples, Samples):
        return samples.learnt
    return next((name.learnt for name in _names(samples) if name.learnt), None)


def unlabelled(draws: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the draws in a dict with no record, which is how they enter a compiled function."""
    return {str(key) if isinstance(key, Name) else key: x for key, x in draws.items()}


def labelled(
    draws: Mapping[str, Any], labels: Labels, learnt: Learnt | None = None
) -> dict[str, Any]:
    """Returns the draws with this record, in place of any that they had.

    They stay a plain dict, to JAX too, unless there are labels or parameters to look up.
    """
    if labels.axes or labels.unlearnt or learnt:
        return Samples(draws, labels, learnt)
    return keyed(draws, labels)


def keyed(draws: Mapping[str, Any], labels: Labels) -> dict[str, Any]:
    """Returns the draws in a plain dict, whose keys alone carry this record."""
    return _with_record(draws, labels, None) if labels else unlabelled(draws)
