"""Runs probprim beside NumPyro, BlackJAX and nutpie, and prints the tables of the manual.

python benchmarks/speed.py --posteriordb PATH [--quick]
"""

import argparse
import importlib.util
import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import measure
import tables
from contenders import CONTENDERS, NUM_CORES
from problems import PROBLEMS

QUICK = ["eight_schools", "kidiq", "mesquite", "arK"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=4, help="runs besides the cold one")
    parser.add_argument("--limit", type=float, default=900, help="seconds that a run may take")
    parser.add_argument("--results", type=Path, help="a file of measurements, to go on from")
    options = parser.parse_args()
    if not options.posteriordb.is_dir() or options.seeds < 1:
        parser.error("give posteriordb's folder, and at least one seed")
    return options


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
    for problem in problems:
        for who in options.contenders:
            is_hopeless = CONTENDERS[who].is_dense and not PROBLEMS[problem].suits_dense_metric
            if (problem, who) in records or is_hopeless or absent & set(CONTENDERS[who].packages):
                continue
            print(f"{problem}: {who}", file=sys.stderr, flush=True)
            task = (problem, who, options.posteriordb, options.seeds, options.limit)
            records[problem, who] = measure.in_new_process(*task)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(records[problem, who]), file=file)
    versions = [f"{name} {version(name)}" for name in sorted(packages - absent - {"probprim"})]
    print(f"jax {version('jax')}, {', '.join(versions)}; {NUM_CORES} {platform.machine()} cores")
    tables.show(records, problems, options.posteriordb)


if __name__ == "__main__":
    main()
