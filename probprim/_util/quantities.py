"""Takes draws apart into named scalars, and describes each by its moments and an interval.

The arrays here are shaped (runs..., chain, draw, ...), where the runs are those of a `vmap`.
"""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .errors import require_among, usage_error
from .labels import Labels, Row, path_text

# The numbers in one batch of quantities. It is a round choice, large enough to vectorise and small
# enough for a CPU's cache.
ELEMENTS_AT_ONCE = 2**18


class Quantity(NamedTuple):
    """One scalar of a site. `draws` and the flags in `active` are shaped (chain, draw).

    `title` names the scalar by its labels, as `effect[south]`, and `positional_title` by its
    position, as `effect[2]`.
    """

    title: str
    positional_title: str
    draws: np.ndarray
    active: np.ndarray


@dataclass(frozen=True)
class Interval:
    """The interval that a summary shows: its probability, and whether it is "central" or "hdi"."""

    prob: float = 0.9
    kind: str = "central"

    def __post_init__(self) -> None:
        if not isinstance(self.prob, numbers.Real) or not 0 < self.prob < 1:
            raise usage_error(
                f"prob is {self.prob!r}.", "Give a number between 0 and 1, like 0.95."
            )
        if self.kind not in ("central", "hdi"):
            raise usage_error(f"interval is {self.kind!r}.", 'Give "central" or "hdi".')

    @property
    def levels(self) -> list[float]:
        """The levels of the central interval's ends, with that of the median between them."""
        return [round((1 + sign * float(self.prob)) / 2, 12) for sign in (-1, 0, 1)]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of what `describe` returns."""
        low, median, high = (f"q{100 * level:.7g}" for level in self.levels)
        if self.kind == "hdi":
            low, high = "hdi_low", "hdi_high"
        return ("mean", "sd", low, median, high)


def describe(draws: Any, interval: Interval) -> Any:
    """Returns a row for each of `interval.columns`, given draws shaped (quantity, draw)."""
    xp: Any = jnp if isinstance(draws, jax.Array) else np
    count = draws.shape[1]
    sd = draws.std(1, ddof=1) if count > 1 else xp.full(len(draws), np.nan)
    # NumPy sorts far sooner than it finds a quantile of draws that are in no order.
    ordered = xp.sort(draws, axis=1)
    low, median, high = xp.quantile(ordered, xp.array(interval.levels), axis=1)
    if interval.kind == "hdi":
        span = min(math.floor(round(interval.prob * count, 6)), count - 1)
        first = (ordered[:, span:] - ordered[:, : count - span]).argmin(1, keepdims=True)
        low, high = (xp.take_along_axis(ordered, first + i, 1)[:, 0] for i in (0, span))
    return xp.stack([draws.mean(1), sd, low, median, high])


def describe_active(draws: np.ndarray, active: np.ndarray, interval: Interval) -> np.ndarray:
    """Returns `describe` of the active draws, given arrays shaped (quantity, chain, draw)."""
    table = describe(draws.reshape(len(draws), -1), interval)
    for i in np.flatnonzero(~active.all((1, 2))):
        table[:, i] = describe(draws[i][active[i]][None], interval)[:, 0]
    return table


def chosen(samples: Mapping[str, Any], order: Sequence[str], sites: Any) -> dict[str, Any]:
    """Returns the samples of the named `sites`, or if that is None, of all those in `order`."""
    if sites is None:
        return {name: samples[name] for name in order if name in samples}
    names = [sites] if isinstance(sites, str) else list(sites)
    for name in names:
        require_among("sites", name, samples, "site among the draws")
    return {name: samples[name] for name in names}


def _arrays(samples: Mapping, active: Mapping) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each array's path, its draws, and its flags shaped to broadcast against the draws."""
    for name, tree in samples.items():
        flags = np.asarray(active.get(name, True))
        for path, leaf in jax.tree.leaves_with_path(tree):
            new_axes = (1,) * (np.ndim(leaf) - flags.ndim)
            yield name + path_text(path), np.asarray(leaf), flags.reshape(flags.shape + new_axes)


def quantities(
    samples: Mapping[str, Any], active: Mapping[str, Any], num_run_axes: int, labels: Labels
) -> Iterator[Quantity]:
    """Yields each scalar of each run. A site that `active` lacks is active in every draw."""

    def by_quantity(array: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(array, (num_run_axes, num_run_axes + 1), (-2, -1))
        return moved.reshape(math.prod(moved.shape[:-2]), *moved.shape[-2:])

    def titles(path: str, shape: tuple[int, ...], rows: Mapping[int, Row]) -> Iterator[str]:
        for run in np.ndindex(shape[:num_run_axes]):
            prefix = f"run {', '.join(map(str, run))}: " if run else ""
            yield from (prefix + x for x in _titles(path, shape[num_run_axes + 2 :], rows))

    for path, leaf, is_active in _arrays(samples, active):
        flags = by_quantity(np.broadcast_to(is_active, leaf.shape))
        # What was never drawn, such as an entry that is not missing, has no row.
        is_drawn: Any = np.full(len(flags), flags.size) if is_active.all() else flags.any((1, 2))
        by_label = titles(path, leaf.shape, labels.get(path, {}))
        by_position = titles(path, leaf.shape, {})
        scalars = map(Quantity, by_label, by_position, by_quantity(leaf), flags)
        yield from itertools.compress(scalars, is_drawn)


def _titles(path: str, shape: tuple[int, ...], labels: Mapping[int, Row]) -> Iterator[str]:
    """Yields a title such as `effect[south]` for each entry of one draw of an array."""

    def along_axis(axis: int) -> list[str]:
        row: Sequence = labels.get(axis, ())
        if len(row) != shape[axis]:  # An axis that the user has sliced has lost its labels.
            row = [None] * shape[axis]
        texts = [str(i if label is None else label) for i, label in enumerate(row)]
        # A position with no label must not pass for a label that is a number.
        is_ambiguous = any(isinstance(label, int) for label in row)
        return [f"#{x}" if is_ambiguous and label is None else x for x, label in zip(texts, row)]

    for element in itertools.product(*map(along_axis, range(-len(shape), 0))):
        yield path + (f"[{', '.join(element)}]" if element else "")


def in_batches(rows: list[Quantity], num_elements: int) -> list[list[Quantity]]:
    """Divides the quantities into batches of at most `num_elements` numbers, or of one quantity."""
    step = max(1, num_elements // rows[0].draws.size) if rows else 1
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def stacked(batch: list[Quantity]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the draws in double precision, and their flags, shaped (quantity, chain, draw)."""
    return np.array([x.draws for x in batch], float), np.array([x.active for x in batch])


def draw_axes(num_run_axes: int, *names: str) -> list[str]:
    """Returns these names of axes, after a name for each axis of the runs."""
    runs = ["run"] if num_run_axes == 1 else [f"run_{i}" for i in range(num_run_axes)]
    return [*runs, *names]


def as_dataframe(
    samples: Mapping[str, Any], active: Mapping[str, Any], axes: Mapping[str, int], labels: Labels
) -> Any:
    """Returns a pandas DataFrame with a row for each draw, and NaN where a draw is not active.

    Args:
        axes: The name and length of each of the leading axes, which become the index.
    """
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas: pip install pandas") from error
    index = pd.MultiIndex.from_product(list(map(range, axes.values())), names=list(axes))
    index = index if len(axes) > 1 else index.get_level_values(0)
    frames = [pd.DataFrame(index=index)]
    for path, leaf, is_active in _arrays(samples, active):
        titles = list(_titles(path, leaf.shape[len(axes) :], labels.get(path, {})))
        frame = pd.DataFrame(leaf.reshape(len(index), len(titles)), index, titles, copy=True)
        if not is_active.all():
            flags = np.broadcast_to(is_active, leaf.shape).reshape(frame.shape)
            frame = frame.where(flags).loc[:, flags.any(0)]
        frames.append(frame)
    return pd.concat(frames, axis=1)
