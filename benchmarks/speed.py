"""Runs probprim beside NumPyro, BlackJAX and nutpie, and saves the rows of the manual's tables.

python benchmarks/speed.py --posteriordb PATH [--quick]
"""

import argparse
import importlib.util
import json
import math
import platform
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

import comparisons
import measure
import tables
from contenders import CONTENDERS, NUM_CORES
from problems import PROBLEMS

QUICK = ["eight_schools", "kidiq", "mesquite", "arK"]
# A peer whose first cold fit is this many times the fastest peer's is not timed again.
OUT_OF_THE_RACE = 1.5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=4, help="runs besides the cold one")
    parser.add_argument("--rounds", type=int, help="cold fits of the fastest: 3, or 1 if quick")
    parser.add_argument("--limit", type=float, help="seconds for a run, in place of each problem's")
    parser.add_argument("--results", type=Path, help="a file of measurements, to go on from")
    options = parser.parse_args()
    if not options.posteriordb.is_dir() or options.seeds < 1:
        parser.error("give posteriordb's folder, and at least one seed")
    if options.rounds is None:
        options.rounds = 1 if options.quick else 3
    return options


def run(problem: str, who: str, seeds: range, options: argparse.Namespace) -> dict:
    print(f"{problem}: {who}, from seed {seeds.start}", file=sys.stderr, flush=True)
    limit = PROBLEMS[problem].limit_seconds if options.limit is None else options.limit
    return measure.in_new_process(problem, who, options.posteriordb, seeds, limit)


def keep(record: dict, records: tables.Records, results: Path | None) -> None:
    records[record["problem"], record["contender"]] = record
    if results:
        with results.open("a") as file:
            print(json.dumps(record), file=file)


def repeat_cold_fits(
    problem: str, contenders: list[str], records: tables.Records, options: argparse.Namespace
) -> None:
    """The contenders take turns, since a machine's speed drifts by more than they differ."""
    found = {who: records.get((problem, who), {}) for who in contenders}
    firsts = {
        who: record["cold"]
        for who, record in found.items()
        if record.get("cold", math.inf) < measure.LONG_SECONDS
    }
    peers = {who: cold for who, cold in firsts.items() if CONTENDERS[who].is_peer}
    cutoff = OUT_OF_THE_RACE * min(peers.values(), default=math.inf)
    close = [who for who in firsts if who not in peers or peers[who] < cutoff]
    for seed in range(1, options.rounds):
        for who in close:
            later = found[who].setdefault("later_colds", [])
            if len(later) < seed:
                again = run(problem, who, range(seed, seed + 1), options)
                later.append(again.get("cold", math.inf))
                keep(found[who], records, options.results)


def main() -> None:
    options = parse()
    problems = QUICK if options.quick else options.problems
    packages = {name for who in options.contenders for name in CONTENDERS[who].packages}
    absent = {name for name in packages if importlib.util.find_spec(name) is None}
    if absent:
        print(f"Left out, since they are not installed: {', '.join(absent)}", file=sys.stderr)
    records = {}
    if options.results and options.results.exists():
        for record in map(json.loads, options.results.read_text().splitlines()):
            records[record["problem"], record["contender"]] = record
    contenders = [who for who in options.contenders if not absent & set(CONTENDERS[who].packages)]
    for problem in problems:
        for who in contenders:
            is_hopeless = CONTENDERS[who].is_dense and not PROBLEMS[problem].suits_dense_metric
            if (problem, who) in records or is_hopeless:
                continue
            keep(run(problem, who, range(options.seeds + 1), options), records, options.results)
        repeat_cold_fits(problem, contenders, records, options)
        tables.save_row(records, problem, options.posteriordb)
    versions = [f"{name} {version(name)}" for name in sorted(packages - absent - {"probprim"})]
    print(f"jax {version('jax')}, {', '.join(versions)}; {NUM_CORES} {platform.machine()} cores")
    for title, gains in comparisons.of_nuts().items():
        print(f"{title}: {statistics.geometric_mean(gains.values()):.2f}")


if __name__ == "__main__":
    main()
