"""`Summary`: a table with one row for each scalar in a set of draws."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probprim._util import tables
from probprim._util.labels import Labels, Row, path_text

from ..runtime import arguments, executors, machine
from ..runtime.arrays import along, namespace, read
from . import convergence

COLUMNS = (
    "mean",
    "sd",
    "q5",
    "q50",
    "q95",
    "mcse_mean",
    "mcse_sd",
    "ess_bulk",
    "ess_tail",
    "r_hat",
)
_ELEMENTS_AT_ONCE = 2**18
# An accelerator takes batches of this many numbers, if there are enough draws to fill one.
_ELEMENTS_ON_A_DEVICE = 2**23
_SHOWN_ROWS, _WORST_ROWS = 60, 3
_SIGN_OF_BETTER = {"r_hat": -1, "r_hat_nested": -1, "ess_bulk": 1, "ess_tail": 1}


class Summary(Mapping[str, dict[str, float]]):
    """Statistics by row and then column, as in `summary["theta[0]"]["mean"]`.

    A row that has a label, such as `effect[south]`, is also found by its position, as `effect[2]`.
    """

    def __init__(
        self, labels: list[str], columns: dict[str, np.ndarray], positional: Sequence[str] = ()
    ):
        self._rows = {label: i for i, label in enumerate(labels)}
        self._places = {label: i for i, label in enumerate(positional)} | self._rows
        self._columns = columns

    def __getitem__(self, label: str) -> dict[str, float]:
        return {name: float(column[self._places[label]]) for name, column in self._columns.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def column(self, name: str) -> np.ndarray:
        """One statistic, for all rows in order."""
        return self._columns[name]

    def to_dataframe(self) -> Any:
        """The table as a pandas DataFrame, with the rows' names as its index."""
        import pandas as pd  # type: ignore[import-untyped]

        rows = list(self._rows.values())
        return pd.DataFrame({name: x[rows] for name, x in self._columns.items()}, list(self))

    def to_string(self) -> str:
        """The whole table as text. Printing a long one shows only some of its rows."""
        return tables.as_text(self._cells(list(self)))

    def __repr__(self) -> str:
        return "\n".join([tables.as_text(self._cells(self._shown())), *self._notes()])

    def _repr_html_(self) -> str:
        return tables.as_html(self._cells(self._shown()), notes=self._notes())

    def _cells(self, labels: Sequence[str]) -> tables.Rows:
        return [["", *self._columns], *([label, *_cells(self[label])] for label in labels)]

    def _shown(self) -> list[str]:
        """In order: the rows with the worst diagnostics, and the first of each site."""
        labels = list(self)
        if len(labels) <= _SHOWN_ROWS:
            return labels
        seen: collections.Counter[str] = collections.Counter()
        ranks = np.zeros(len(labels))
        for i, site in enumerate(label.partition("[")[0] for label in labels):
            ranks[i] = seen[site]
            seen[site] += 1
        for name in self._columns.keys() & _SIGN_OF_BETTER:
            scores = np.nan_to_num(_SIGN_OF_BETTER[name] * self._columns[name], nan=-np.inf)
            ranks[np.argsort(scores[list(self._rows.values())], stable=True)[:_WORST_ROWS]] = -1
        return [labels[i] for i in np.sort(np.argsort(ranks, stable=True)[:_SHOWN_ROWS])]

    def _notes(self) -> list[str]:
        if (hidden := len(self) - _SHOWN_ROWS) <= 0:
            return []
        worst = ", none with a worse R-hat or ESS" * ("r_hat" in self._columns)
        return [f"... and {hidden} more rows{worst}. .to_string() and .to_dataframe() have all."]


def _cells(row: dict[str, float]) -> list[str]:
    # Three figures of the standard deviation set the precision of the whole row.
    sd = row.get("sd", 0.0)
    decimals = max(0, 2 - math.floor(math.log10(sd))) if 0 < sd < math.inf else 3
    usual = f".{decimals}f" if decimals < 9 and not abs(row.get("mean", 0.0)) > 1e12 else ".4e"
    formats = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f", "r_hat_nested": ".3f"}
    return [format(value, formats.get(name, usual)) for name, value in row.items()]


def summarize(
    samples: dict[str, Any],
    active: dict[str, Any],
    num_run_axes: int,
    *,
    labels: Labels = Labels(),
    brief: bool = False,
    num_superchains: int = 0,
    independent: bool = False,
    most_rows: int | None = None,
) -> Summary:
    """Arrays are shaped (runs..., chain, draw, ...).

    A `brief` table has only ESS and R-hat, and takes them as perfect where they are plainly fine.
    For `independent` draws it has neither.
    """
    quantities = list(
        itertools.islice(_quantities(samples, active, num_run_axes, labels), most_rows)
    )
    titles, positional, rows = ([one[i] for one in quantities] for i in range(3))
    names = (COLUMNS[-3:] if brief else COLUMNS) + ("r_hat_nested",) * bool(num_superchains)
    names = COLUMNS[:5] if independent else names

    def part(batch: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        draws, active = zip(*batch)
        with np.errstate(all="ignore"):
            table = _brief_table if brief else _table
            return table(np.array(draws, float), np.array(active), names, num_superchains)

    def part_on_device(batch: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        if not all(_is_ordinary(*row) for row in batch):
            return part(batch)
        # The last batch is filled up, so that all have one shape.
        draws = np.array([batch[i % len(batch)][0] for i in range(len(batches[0]))])
        table = executors.current().call(_of_all_draws, (names, num_superchains), draws)
        return read(table)[:, : len(batch)].astype(float)

    is_large = sum(draws.size for draws, _ in rows) >= _ELEMENTS_ON_A_DEVICE
    is_on_device = is_large and not machine.is_cpu()
    batches = _batches(rows, _ELEMENTS_ON_A_DEVICE if is_on_device else _ELEMENTS_AT_ONCE)
    parts = list(map(part_on_device, batches)) if is_on_device else _on_cores(part, batches)
    values = np.concatenate(parts, axis=1) if parts else np.zeros((len(names), 0))
    return Summary(titles, dict(zip(names, values)), positional)


def _quantities(
    samples: dict[str, Any], active: dict[str, Any], num_run_axes: int, labels: Labels
) -> Iterator[tuple[Any, ...]]:
    """Each scalar's title by label and by position, with its draws and whether they are active."""
    for name, tree in samples.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            leaf = np.asarray(leaf)
            is_active = along(active[name], leaf)
            flags = _by_quantity(np.broadcast_to(is_active, leaf.shape), num_run_axes)
            # What was never drawn, such as an entry that is not missing, has no row.
            is_drawn: Any = (
                np.full(len(flags), flags.size) if is_active.all() else flags.any((1, 2))
            )
            full = name + path_text(path)
            titles = (
                _titles(full, leaf.shape, num_run_axes, x) for x in (labels.get(full, {}), {})
            )
            rows = zip(_by_quantity(leaf, num_run_axes), flags)
            yield from itertools.compress(zip(*titles, rows), is_drawn)


def _titles(
    name: str, shape: tuple[int, ...], num_run_axes: int, labels: Mapping[int, Row]
) -> Iterator[str]:
    def along_axis(axis: int) -> list[str]:
        row = labels.get(axis, [None] * shape[axis])
        texts = [str(i if label is None else label) for i, label in enumerate(row)]
        # A position with no label must not pass for a label that is a number.
        is_ambiguous = any(isinstance(label, int) for label in row)
        return [f"#{x}" if is_ambiguous and label is None else x for x, label in zip(texts, row)]

    axes = [along_axis(axis) for axis in range(num_run_axes + 2 - len(shape), 0)]
    for run in np.ndindex(shape[:num_run_axes]):
        prefix = f"run {', '.join(map(str, run))}: " if run else ""
        for element in itertools.product(*axes):
            yield prefix + name + (f"[{', '.join(element)}]" if element else "")


def chosen(samples: Mapping[str, Any], order: Sequence[str], sites: Any) -> dict[str, Any]:
    """The samples of these sites, or else of all in program order."""
    names = [x for x in order if x in samples] if sites is None else arguments.names(sites)
    for name in names:
        arguments.require_among("summary", name, samples, "site among the draws")
    return {name: samples[name] for name in names}


def _by_quantity(array: np.ndarray, num_run_axes: int) -> np.ndarray:
    moved = np.moveaxis(array, (num_run_axes, num_run_axes + 1), (-2, -1))
    return moved.reshape(math.prod(moved.shape[:-2]), *moved.shape[-2:])


def _batches(rows: list[tuple[np.ndarray, np.ndarray]], num_elements: int) -> list[list]:
    """Enough quantities at a time to vectorise, and few enough for a cache or a device."""
    step = max(1, num_elements // rows[0][0].size) if rows else 1
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _on_cores(fun: Callable, batches: list) -> list:
    return machine.on_all_cores(fun, batches) if len(batches) > 1 else list(map(fun, batches))


def _is_ordinary(draws: np.ndarray, active: np.ndarray) -> bool:
    """Whether all its draws count, and JAX's present precision holds them."""
    return bool(active.all()) and np.can_cast(draws.dtype, jax.dtypes.canonicalize_dtype(float))


def _of_all_draws(names: tuple[str, ...], groups: int, draws: Any) -> np.ndarray:
    draws = draws.astype(float, copy=False)
    return _statistics(draws.reshape(len(draws), -1), draws, names, groups)


def _brief_table(
    draws: np.ndarray, active: np.ndarray, names: tuple[str, ...], groups: int
) -> np.ndarray:
    table = np.array([[np.inf if "ess" in name else 1.0] * len(draws) for name in names])
    is_unclear = ~(convergence.is_plainly_mixed(draws, groups) & active.all((1, 2)))
    if is_unclear.any():
        table[:, is_unclear] = _table(draws[is_unclear], active[is_unclear], names, groups)
    return table


def _table(
    draws: np.ndarray, active: np.ndarray, names: tuple[str, ...], groups: int
) -> np.ndarray:
    table = _of_all_draws(names, groups, draws)
    for i in np.flatnonzero(~active.all((1, 2))):
        # Diagnostics need chains of one length, so each gives as many draws as the shortest has.
        chains = [chain[flags] for chain, flags in zip(draws[i], active[i])]
        even = np.array([chain[: min(map(len, chains))] for chain in chains])
        table[:, i] = _statistics(np.concatenate(chains)[None], even[None], names, groups)[:, 0]
    return table


def _statistics(
    pooled: np.ndarray, chains: np.ndarray, names: tuple[str, ...], groups: int
) -> np.ndarray:
    columns: dict[str, np.ndarray] = {}
    xp = namespace(chains)
    is_finite = xp.isfinite(chains).all((1, 2))
    if "mean" in names and pooled.size:
        columns["mean"] = pooled.mean(1)
        columns["q5"], columns["q50"], columns["q95"] = xp.quantile(
            pooled, xp.array([0.05, 0.5, 0.95]), axis=1
        )
        if pooled.shape[1] > 1:
            columns["sd"] = pooled.std(1, ddof=1)
    if groups and chains.size:
        columns["r_hat_nested"] = xp.where(
            is_finite, convergence.nested_r_hat(chains, groups), np.nan
        )
        # Chains too short for an estimate are worth at least a draw each.
        columns["ess_bulk"] = columns["ess_tail"] = xp.where(is_finite, chains.shape[1], np.nan)
    if "r_hat" in names and chains.shape[2] >= convergence.MIN_DRAWS:
        r_hat, bulk_ess = convergence.r_hat_and_bulk_ess(chains)
        measures = {"r_hat": r_hat, "ess_bulk": bulk_ess, "ess_tail": convergence.tail_ess(chains)}
        if "mcse_mean" in names:
            measures["mcse_mean"] = convergence.mcse_mean(chains)
            measures["mcse_sd"] = convergence.mcse_sd(chains)
        columns |= {name: xp.where(is_finite, x, np.nan) for name, x in measures.items()}
    return xp.array([columns.get(name, xp.full(len(pooled), np.nan)) for name in names])
