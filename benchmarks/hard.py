"""Hard posteriors: probprim on each as it is first written, and the peers on two other forms.

python benchmarks/hard.py --posteriordb PATH [--results FILE]
"""

import argparse
import json
import math
import statistics
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import agreement
import comparisons
import jax
import measure
import numpy as np
import results
from agreement import Moments
from problems import EVERY_PROBLEM, HARD
from results import figure

import probprim as pp
from probprim import inference

LARGE = ("bym2", "ovarian")
PEERS, PEERS_FORMS = ("NumPyro", "BlackJAX", "nutpie"), ("centred", "non-centred")
MOST_DIVERGENCES = 4
# What makes a reference where posteriordb has none and no peer's run was clean.
CAREFUL = "nutpie, careful"


class Result(NamedTuple):
    """Medians over the seeds. `cold` is the time from the model to 400 effective draws."""

    who: str
    speed: float
    cold: float
    divergences: int
    runs: list[Moments]


def measured(name: str, form: str, who: str, options: argparse.Namespace) -> dict:
    """From the file that `--results` names if it is there, and else measured and added to it."""
    problem = f"{name}, {form}"
    kept = options.results
    lines = kept.read_text().splitlines() if kept and kept.exists() else []
    for record in map(json.loads, lines):
        if (record["problem"], record["contender"]) == (problem, who):
            return record
    print(f"{problem}: {who}", file=sys.stderr, flush=True)
    seeds = range(1 if who == CAREFUL else 3)
    limit = options.limit * (4 if name in LARGE or who in (CAREFUL, "probprim") else 1)
    record = measure.in_new_process(problem, who, options.posteriordb, seeds, limit)
    if kept:
        with kept.open("a") as file:
            print(json.dumps(record), file=file)
    return record


def result(record: dict) -> Result | None:
    """A run counts even if it has not converged, which favours the peers."""
    if not (runs := record["runs"]):
        return None
    each = [Moments(*run["moments"]) for run in runs]
    warm = [(x.ess / run["seconds"]) for x, run in zip(each, runs) if run["is_warm"]]
    speed = statistics.median(warm or [each[0].ess / runs[0]["seconds"]])
    cold = record["cold"] + max(400 - each[0].ess, 0) / speed
    who = f"{record['contender']}, {record['problem'].partition(', ')[2]}"
    return Result(who, speed, cold, max(run["divergences"] for run in runs), each)


def reference_of(name: str, peers: list[Result], options: argparse.Namespace) -> Moments | None:
    if known := EVERY_PROBLEM[f"{name}, as written"].reference(options.posteriordb):
        return known
    clean = [x for one in peers if one.divergences <= MOST_DIVERGENCES for x in one.runs]
    if not (converged := [x for x in clean if x.has_converged]) and name not in LARGE:
        careful = result(measured(name, "non-centred", CAREFUL, options))
        converged = [x for x in careful.runs if x.has_converged] if careful else []
    return agreement.pooled(converged) if converged else None


def variational_errors(name: str, reference: Moments, root: Path) -> str:
    """The worst errors of a mean and of a standard deviation, in the reference's deviations."""
    problem = EVERY_PROBLEM[f"{name}, as written"]
    data = problem.data(root)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = inference.vi(problem.program(pp))(jax.random.key(0), data)
    draws = fit.sample(jax.random.key(1), 4000)
    sites = sorted(measure.reported(f"{name}, as written", root, data))
    flat = np.hstack([np.reshape(draws[site], (4000, -1)) for site in sites])
    sds = np.sqrt(reference.variances)
    errors = np.abs([(flat.mean(0) - reference.means) / sds, flat.std(0) / sds - 1]).max(1)
    has_warned = any(x.category is pp.InferenceWarning for x in caught)
    return f"{errors[0]:.2f}, {errors[1]:.2f}" + ", warns" * has_warned


def row_of(name: str, options: argparse.Namespace) -> list[str]:
    """Its gains are over NumPyro warm, the best peer warm and NumPyro cold."""
    ours = result(measured(name, "as written", "probprim", options))
    forms = PEERS_FORMS[name in LARGE :]
    records = [
        measured(name, form, who, options)
        for who in PEERS[: 1 if name in LARGE else 3]
        for form in forms
    ]
    peers = list(filter(None, map(result, records)))
    if ours is None:
        return [name, "over the limit", *[""] * 6]
    reference = reference_of(name, peers, options)
    is_good = [agreement.agrees(x, reference) if reference else x.has_converged for x in ours.runs]
    verdict = (
        f"{sum(is_good)}/{len(is_good)}{'' if reference else ' converge'} ({ours.divergences})"
    )
    numpyro = [one for one in peers if one.who.startswith("NumPyro")]
    bests = [max(some, key=lambda one: one.speed, default=None) for some in (numpyro, peers)]
    gains = [ours.speed / one.speed if one else math.nan for one in bests]
    gains.append(min((one.cold for one in numpyro), default=math.nan) / ours.cold)
    rivals = [
        f"{figure(x.speed)} ({x.who}; {x.divergences})" if x else "over the limit" for x in bests
    ]
    errors = (
        variational_errors(name, reference, options.posteriordb)
        if reference and name not in LARGE
        else ""
    )
    cells = [name, verdict, figure(ours.speed), figure(ours.cold), *rivals]
    return [*cells, ", ".join("-" if math.isnan(x) else figure(x) for x in gains), errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--problems", nargs="+", choices=HARD, default=HARD)
    parser.add_argument("--limit", type=float, default=45, help="seconds for a peer's run")
    parser.add_argument("--results", type=Path, help="a file of measurements, to go on from")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    header = ["Posterior", "Agree (most divergences)", "ESS/s", "Cold, s", "NumPyro's ESS/s"]
    rows = (row_of(name, options) for name in options.problems)
    results.record("hard", [*header, "Best peer's", "Gains", "`vi`"], rows)
    for title, gains in comparisons.of_hard_posteriors().items():
        print(f"{title}: {statistics.geometric_mean(gains.values()):.2f}, on {len(gains)} models")


if __name__ == "__main__":
    main()
