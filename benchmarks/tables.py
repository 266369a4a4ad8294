"""Turns what measure.py found into rows of the data files. A run that disagrees does not count."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import agreement
from agreement import Moments
from contenders import CONTENDERS
from problems import PROBLEMS
from results import figure, record

Records = dict[tuple[str, str], dict]


class Score(NamedTuple):
    cold: float
    speed: float
    efficiency: float
    megabytes: float
    num_agreeing: int
    num_runs: int
    divergences: int


def _others(records: Records, problem: str, who: str) -> Moments | None:
    """Where there is no reference, the runs of the other peers make one."""
    runs = [
        Moments(*run["moments"])
        for (name, peer), one in records.items()
        if name == problem and CONTENDERS[peer].is_peer and peer != who
        for run in one["runs"]
    ]
    converged = [run for run in runs if run.has_converged]
    return agreement.pooled(converged) if converged else None


def _score(measured: dict, reference: Moments | None) -> Score | str:
    """The medians of the runs that agree, or why there are none."""
    if not measured["runs"] or reference is None:
        return measured.get("failure", "no reference")
    good = [
        run for run in measured["runs"] if agreement.agrees(Moments(*run["moments"]), reference)
    ]
    warm = [(Moments(*run["moments"]).ess, run) for run in good if run["is_warm"]]
    if not warm:
        return "disagrees"
    return Score(
        statistics.median([measured["cold"], *measured.get("later_colds", [])]),
        statistics.median(ess / run["seconds"] for ess, run in warm),
        statistics.median(1000 * ess / run["gradients"] for ess, run in warm),
        measured["megabytes"],
        len(good),
        len(measured["runs"]),
        max(run["divergences"] for run in measured["runs"]),
    )


def save_row(records: Records, problem: str, root: Path) -> None:
    reference = PROBLEMS[problem].reference(root)
    scores = {
        who: _score(measured, reference or _others(records, problem, who))
        for (name, who), measured in records.items()
        if name == problem
    }
    cells: dict[str, Callable[[Score], str]] = {
        "nuts_warm": lambda s: figure(s.speed),
        "nuts_cold": lambda s: figure(s.cold),
        "nuts_efficiency": lambda s: figure(s.efficiency),
        "nuts_memory": lambda s: figure(s.megabytes),
        "nuts_agreement": lambda s: f"{s.num_agreeing}/{s.num_runs} ({s.divergences})",
    }
    for name, cell in cells.items():
        row = [x if isinstance(x, str) else cell(x) for x in scores.values()]
        record(name, ["Posterior", *scores], [[problem, *row]])
