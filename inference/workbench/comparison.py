"""`Comparison`: the table and the plot of `compare`."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probprim._util import tables

from .report import Report, panels

_MARKERS = "osD^vPX"


class Trial(NamedTuple):
    """One algorithm on one model with one seed.

    Attributes:
        model: The model's name, which is empty if there is only one.
        budget: The algorithm's place in its list, or 0.
        joint_error: The maximum mean discrepancy. Exact draws have up to about 0.03.
        ess: The least bulk ESS of chains, or the ESS of weights. NaN if there are neither.
        num_gradients: NaN if the result does not count them.
        first_seconds: The time of an earlier run, which compiled the algorithm.
        warnings: The text of each `InferenceWarning`.
        measures: By name, the value of each of the `measures` of `compare`.
    """

    model: str
    algorithm: str
    budget: int
    seed: int
    mean_error: float
    sd_error: float
    joint_error: float
    ess: float
    num_gradients: float
    seconds: float
    first_seconds: float
    warnings: tuple[str, ...]
    measures: dict[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Report):
    """The report of `compare`. It prints as a table of medians over the seeds.

    Attributes:
        runs: A named tuple for each run, ready for `pandas.DataFrame`.
    """

    runs: list[Trial]
    _refusals: list[str]

    def _content(self) -> tuple[str, tables.Cells, list[str]]:
        titles = [
            "mean error",
            "sd error",
            "joint error",
            "ESS",
            "gradients",
            "seconds",
            "first run",
        ]
        rows = [["", *titles, *self.runs[0].measures, "warned"]]
        listed = {run.algorithm for run in self.runs if run.budget}
        for (model, name, budget), runs in _grouped(self.runs, lambda run: run[:3]).items():
            label = f"{model}{model and ': '}{name}" + f" [{budget}]" * (name in listed)
            medians = np.median([[*run[4:11], *run.measures.values()] for run in runs], axis=0)
            warned = f"{sum(bool(run.warnings) for run in runs)}/{len(runs)}"
            rows.append([label, *map(_formatted, medians), warned])
        seeds = len({run.seed for run in self.runs})
        caption = f"The worst errors, in reference sds, and the cost: medians of {seeds} seeds"
        return caption, rows, [text.splitlines()[0] for text in self._refusals]

    def plot(self) -> Any:
        """Returns a matplotlib figure of the largest error, against gradients and against time.

        Each model has a row. Marks are medians over the seeds, and a band or bar spans all seeds.
        """
        by_model = _grouped(self.runs, lambda run: run.model)
        names = list(_grouped(self.runs, lambda run: run.algorithm))
        styles = {
            name: {"color": f"C{i % 10}", "marker": marker}
            for (i, name), marker in zip(enumerate(names), itertools.cycle(_MARKERS))
        }
        figure, axes = panels(len(by_model), 2, (4.2, 3.0))
        lines = {}
        for row, (model, runs) in zip(axes, by_model.items()):
            row[1].sharey(row[0])
            row[0].set_ylabel("Worst error, in reference sds")
            for axis, cost, title in zip(
                row, ("num_gradients", "seconds"), ("Gradients", "Seconds")
            ):
                axis.set(xscale="log", yscale="log", xlabel=title)
                axis.set_title(model, parse_math=False)
                for name, own in _grouped(runs, lambda run: run.algorithm).items():
                    lines[name] = _draw(axis, own, cost, styles[name])
                _label_decades(axis.xaxis, axis.get_xlim(), axis.set_xlim)
            _label_decades(row[0].yaxis, row[0].get_ylim(), row[0].set_ylim)
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
        return figure


def _draw(axis: Any, runs: list[Trial], cost: str, style: dict) -> Any:
    """Plots one algorithm's largest error against the field `cost`, and returns the line."""
    points = [
        np.array([[getattr(run, cost) or np.nan, max(run[4:7])] for run in some])
        for some in _grouped(runs, lambda run: run.budget).values()
    ]
    costs, medians = np.array([np.median(x, axis=0) for x in points]).T
    low, high = np.array([(x[:, 1].min(), x[:, 1].max()) for x in points]).T
    if len(points) > 1:
        axis.fill_between(costs, low, high, color=style["color"], alpha=0.2, linewidth=0)
    else:
        axis.vlines(costs, low, high, color=style["color"], alpha=0.3, linewidth=6)
    return axis.plot(costs, medians, markersize=6, **style)[0]


def _label_decades(axis: Any, limits: tuple[float, float], set_limits: Callable) -> None:
    """Widens a log axis to whole decades, and labels only those.

    Less than a decade would crowd the labels, and make much of a small difference.
    """
    low, high = np.log10(limits)
    set_limits(10 ** np.floor(low), 10 ** np.ceil(high))
    axis.set_minor_formatter("")


def _grouped(runs: Iterable[Trial], by: Callable[[Trial], Any]) -> dict[Any, list[Trial]]:
    groups: dict[Any, list[Trial]] = {}
    for run in runs:
        groups.setdefault(by(run), []).append(run)
    return groups


def _formatted(x: float) -> str:
    """Formats a number for the table."""
    return "-" if np.isnan(x) else f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}"
