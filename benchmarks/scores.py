"""Turns what measure.py found into rows of the table. Every run counts, converged or not."""

import statistics
from pathlib import Path
from typing import NamedTuple

import agreement
from agreement import Moments
from problems import EVERY_PROBLEM
from results import figure, record

HEADER = [
    *("Posterior", "Sampler", "Seconds to 400 effective draws", "Warm, ESS/s"),
    *("ESS for 1,000 gradients", "Peak MB", "Agree", "Divergences", "Note"),
]
# A peer's runs serve as a reference only if none has more divergences than this.
MOST_DIVERGENCES = 4


class Score(NamedTuple):
    """These are medians. `first` is the time from the model to 400 effective draws."""

    first: float
    speed: float
    efficiency: float
    megabytes: float
    verdict: str
    divergences: str
    note: str


def reference_of(posterior: str, records: list[dict], root: Path) -> Moments | None:
    """Where posteriordb has no draws, the peers' clean and converged runs make a reference."""
    if known := EVERY_PROBLEM[posterior].reference(root):
        return known
    if EVERY_PROBLEM[posterior].has_false_mode:
        return None
    runs = [
        Moments(*run["moments"])
        for one in records
        if one.get("is_peer") and all(x["divergences"] <= MOST_DIVERGENCES for x in one["runs"])
        for run in one["runs"]
    ]
    converged = [run for run in runs if run.has_converged]
    return agreement.pooled(converged) if converged else None


def _ess(run: dict) -> float:
    return Moments(*run["moments"]).ess


def _score(processes: list[dict], reference: Moments | None) -> Score | str:
    """Scores one sampler on one form, or says why its first process made no run."""
    main = processes[0]
    if not (runs := main["runs"]):
        return main.get("failure", "failed")
    warm = [run for run in runs if run["is_warm"]] or runs
    speed = statistics.median(_ess(run) / run["seconds"] for run in warm)
    lacking = max(agreement.MIN_ESS - statistics.median(map(_ess, runs)), 0)
    first = statistics.median(one["cold"] for one in processes if one["runs"]) + lacking / speed
    each = [Moments(*run["moments"]) for run in runs]
    good = sum(agreement.agrees(x, reference) if reference else x.has_converged for x in each)
    divergences = max(run["divergences"] for run in runs)
    return Score(
        first,
        speed,
        statistics.median(1000 * _ess(run) / run["gradients"] for run in warm),
        main["megabytes"],
        f"{good}/{len(runs)}{'' if reference else ' converge'}",
        str(divergences),
        _note_of_peer(main["problem"]) if main["is_peer"] else "XLA" * main["loop_is_xlas"],
    )


def _note_of_peer(name: str) -> str:
    share = EVERY_PROBLEM[name].share_for_peers
    return name.partition(", ")[2] + f", {share:.0%} of a run" * (share < 1)


def by_sampler(records: list[dict], reference: Moments | None) -> dict[str, Score | str]:
    """A peer that ran on two forms gets its sooner first answer, and the rest from its faster."""
    processes: dict[str, dict[str, list[dict]]] = {}
    for one in records:
        processes.setdefault(one["contender"], {}).setdefault(one["problem"], []).append(one)
    found: dict[str, Score | str] = {}
    for who, forms in processes.items():
        each = [_score(some, reference) for some in forms.values()]
        if scored := [x for x in each if isinstance(x, Score)]:
            fastest = max(scored, key=lambda x: x.speed)
            found[who] = fastest._replace(first=min(x.first for x in scored))
        else:
            found[who] = each[0]
    return found


def save(posterior: str, scores: dict[str, Score | str]) -> None:
    def cells(score: Score | str) -> list[str]:
        if isinstance(score, str):
            return [score, *[""] * 6]
        return [*map(figure, score[:4]), score.verdict, score.divergences, score.note]

    record("nuts", HEADER, ([posterior, who, *cells(x)] for who, x in scores.items()), keys=2)
