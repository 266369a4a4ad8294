"""Turns the records of measure.py into tables. A run that disagrees does not count."""

import itertools
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import agreement
from agreement import Moments
from contenders import CONTENDERS
from problems import PROBLEMS

Records = dict[tuple[str, str], dict]


class Score(NamedTuple):
    cold: float
    speed: float
    efficiency: float
    megabytes: float
    num_agreeing: int
    num_runs: int
    divergences: int


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = list(header)
    print()
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)


def figure(x: float) -> str:
    return f"{float(f'{x:.3g}'):,.0f}" if x >= 10 else f"{x:.2g}" if x < 1 else f"{x:.1f}"


def _others(records: Records, problem: str, who: str) -> Moments | None:
    """Where there is no reference, the runs of the other peers make one."""
    runs = [
        Moments(*run["moments"])
        for (name, peer), record in records.items()
        if name == problem and CONTENDERS[peer].is_peer and peer != who
        for run in record["runs"]
    ]
    converged = [run for run in runs if run.has_converged]
    return agreement.pooled(converged) if converged else None


def _score(record: dict, reference: Moments | None) -> Score | str:
    """The medians of the runs that agree, or why there are none."""
    if not record["runs"] or reference is None:
        return record.get("failure", "no reference")
    good = [run for run in record["runs"] if agreement.agrees(Moments(*run["moments"]), reference)]
    warm = [(Moments(*run["moments"]).ess, run) for run in good if run["is_warm"]]
    if not warm:
        return "disagrees"
    return Score(
        statistics.median([record["cold"], *record.get("later_colds", [])]),
        statistics.median(ess / run["seconds"] for ess, run in warm),
        statistics.median(1000 * ess / run["gradients"] for ess, run in warm),
        record["megabytes"],
        len(good),
        len(record["runs"]),
        max(run["divergences"] for run in record["runs"]),
    )


def show(records: Records, problems: list[str], root: Path) -> None:
    scores: dict[str, dict[str, Score | str]] = {}
    for problem in problems:
        reference = PROBLEMS[problem].reference(root)
        scores[problem] = {
            who: _score(record, reference or _others(records, problem, who))
            for (name, who), record in records.items()
            if name == problem
        }
    columns = [who for who in CONTENDERS if any(who in row for row in scores.values())]
    cells: dict[str, Callable[[Score], str]] = {
        "Warm, ESS/s": lambda s: figure(s.speed),
        "Cold, s": lambda s: figure(s.cold),
        "ESS per 1,000 gradients": lambda s: figure(s.efficiency),
        "Peak memory, MB": lambda s: figure(s.megabytes),
        "Runs that agree (most divergences)": (
            lambda s: f"{s.num_agreeing}/{s.num_runs} ({s.divergences})"
        ),
    }
    for title, cell in cells.items():
        found = ([name, *(row.get(who, "") for who in columns)] for name, row in scores.items())
        rows = ([x if isinstance(x, str) else cell(x) for x in row] for row in found)
        print_table([title, *columns], rows)
    for who in columns:
        if not CONTENDERS[who].is_peer:
            _show_gains(scores, who)


def _show_gains(scores: dict[str, dict[str, Score | str]], who: str) -> None:
    titles = ("Warm, over NumPyro's defaults", "Warm, over the best peer", "Cold, over the fastest")
    gains: list[dict[str, float]] = [{}, {}, {}]
    for problem, row in scores.items():
        scored = {name: score for name, score in row.items() if isinstance(score, Score)}
        peers = {name: score for name, score in scored.items() if CONTENDERS[name].is_peer}
        if who not in scored or not peers:
            continue
        if "NumPyro" in peers:
            gains[0][problem] = scored[who].speed / peers["NumPyro"].speed
        gains[1][problem] = scored[who].speed / max(peer.speed for peer in peers.values())
        gains[2][problem] = min(peer.cold for peer in peers.values()) / scored[who].cold
    rows = [[name, *(figure(x[name]) if name in x else "" for x in gains)] for name in scores]
    means = [f"**{statistics.geometric_mean(x.values()):.2f}**" if x else "" for x in gains]
    print_table([f"Gain of {who}", *titles], [*rows, ["Geometric mean", *means]])
