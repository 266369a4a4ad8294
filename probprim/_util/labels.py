"""The labels that text and categories give to axes, and the dict of draws that carries them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

Label = str | int
# A place along an axis that no row of the data reads has no label.
Row = tuple[Label | None, ...]


class LabelledAxis(NamedTuple):
    """`axis` counts from the end, so that it stays true when draws add leading axes."""

    path: str  # A site's name, followed by the path to the array if its value is a pytree.
    axis: int
    column: str | None
    labels: Row


class Statistic(NamedTuple):
    """A result that a model computed over the rows of its data, such as a column's mean."""

    function: str  # Its name and options, as in "std(ddof=0)".
    of: str  # The data that it was computed from, as errors name them.
    code: str  # The text of the user's line.
    occurrence: int  # How many like it that line had computed before.
    result: tuple  # Nested tuples of numbers and text, as `data/results.py` encodes them.


@dataclass(frozen=True)
class Labels(Mapping[str, dict[int, Row]]):
    """By site and then by axis, as in `labels["effect"][-1] == ("north", "south")`.

    Attributes:
        columns: For each named column of text or categories, the label of each of its codes.
        unlearnt: The parameters of a NumPyro model that were held at their first values.
        statistics: What the model computed over the rows of its data.
        orders: The names of the columns of each table that the model was given, in their order.
        interventions: Each site that `intervene` had set, with a digest of its value. None stands
            for draws that have no record of them.
        predictors: The observed sites that `predict` keeps by default. None stands for no record.
    """

    axes: tuple[LabelledAxis, ...] = ()
    columns: tuple[tuple[str, Row], ...] = ()
    unlearnt: frozenset[str] = frozenset()
    statistics: tuple[Statistic, ...] = ()
    orders: tuple[tuple[Label, ...], ...] = ()
    interventions: tuple[tuple[str, str], ...] | None = None
    predictors: tuple[str, ...] | None = None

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
        )


def _joined(first: tuple | None, second: tuple | None) -> tuple | None:
    if first is None or second is None:
        return second if first is None else first
    return tuple(dict.fromkeys(first + second))


def path_text(path: tuple) -> str:
    return "".join("." + jax.tree_util.keystr((key,), simple=True) for key in path)


@dataclass(frozen=True, eq=False)
class Learnt:
    """The values of a NumPyro model's `param`s, with which some draws were made."""

    params: Mapping[str, Any]


@jax.tree_util.register_pytree_with_keys_class
class Samples(dict):
    """Draws by name, with their axes' `labels` and what was `learnt`, for `predict`.

    `jax.tree.map` and `|` keep those two.
    """

    def __init__(self, draws: Mapping[str, Any], labels: Labels, learnt: Learnt | None = None):
        super().__init__(draws)
        self.labels, self.learnt = labels, learnt

    def __or__(self, other: Mapping) -> "Samples":  # type: ignore[override]
        return Samples({**self, **other}, self.labels | labels_of(other), self.learnt)

    def __ror__(self, other: Mapping) -> "Samples":  # type: ignore[override]
        return Samples({**other, **self}, self.labels, self.learnt)

    def copy(self) -> "Samples":
        return self | {}

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(x), self[x]) for x in names], (
            names,
            self.labels,
            self.learnt,
        )

    @classmethod
    def tree_unflatten(cls, static: Any, draws: Any) -> "Samples":
        return cls(dict(zip(static[0], draws)), *static[1:])


def labels_of(samples: object) -> Labels:
    return samples.labels if isinstance(samples, Samples) else Labels()


def labelled(
    draws: Mapping[str, Any], labels: Labels, learnt: Learnt | None = None
) -> dict[str, Any]:
    return Samples(draws, labels, learnt) if labels or learnt else dict(draws)
