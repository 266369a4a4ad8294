"""Fits posteriordb's reference posteriors with probprim and NumPyro, and prints a table.

python benchmarks/reference.py --posteriordb PATH
"""

import argparse
import multiprocessing
import platform
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from contenders import Measurement, Settings, measure
from models import MODELS

# The settings are tried in this order, until every run of probprim agrees with the reference.
LADDER = (Settings(), Settings(4000, 0.95), Settings(4000, 0.99))
HEADER = (
    "Posterior", "Settings", "Agrees", "Worst z", "R-hat", "ESS", "Divergent",
    "Cold s", "NumPyro", "Gain", "ESS/s", "NumPyro", "Gain", "NumPyro agrees",
)  # fmt: skip


def in_new_process(*args: object) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()  # type: ignore[arg-type]


def num_agreeing(result: Measurement) -> int:
    return sum(run.agreement.holds for run in [result.cold, *result.warm])


def ess_per_second(result: Measurement) -> float:
    """The median of the runs that agree, so that a stuck chain does not flatter the other side."""
    runs = [run for run in result.warm if run.agreement.holds] or result.warm
    return statistics.median(run.agreement.ess / run.seconds for run in runs)


def describe(settings: Settings) -> str:
    if settings == Settings():
        return "default"
    return f"{settings.num_samples} draws, acceptance {settings.target_acceptance}"


def accuracy_cells(result: Measurement) -> list[str]:
    runs = [result.cold, *result.warm]
    return [
        f"{num_agreeing(result)}/{len(runs)}",
        f"{max(run.agreement.z for run in runs):.1f}",
        f"{max(run.agreement.r_hat for run in runs):.3f}",
        f"{min(run.agreement.ess for run in runs):.0f}",
        f"{max(run.divergences for run in runs)}",
    ]


def print_row(*cells: str) -> None:
    print("| " + " | ".join([*cells, *[""] * (len(HEADER) - len(cells))]) + " |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--seeds", type=int, default=3, help="warm runs, besides the cold one")
    parser.add_argument("--only", default="", help="only posteriors whose name has this in it")
    options = parser.parse_args()
    posteriors = [name for name in MODELS if options.only in name]
    if not options.posteriordb.is_dir() or not posteriors or options.seeds < 1:
        parser.error("give posteriordb's folder, at least one seed, and a name that matches")

    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro"))
    print(f"{packages}; {multiprocessing.cpu_count()} cores, {platform.machine()}; float64\n")
    print_row(*HEADER)
    print_row(*["---"] * len(HEADER))
    gains, all_agree = [], True
    for posterior in posteriors:
        for settings in LADDER:
            task = (options.posteriordb, posterior, settings, options.seeds)
            ours = in_new_process("probprim", *task)
            cells = [posterior.split("-")[0], describe(settings), *accuracy_cells(ours)]
            if num_agreeing(ours) == options.seeds + 1:
                break
            print_row(*cells)
        else:
            all_agree = False
            continue
        theirs = in_new_process("numpyro", *task)
        cold = ours.cold.seconds, theirs.cold.seconds
        warm = ess_per_second(ours), ess_per_second(theirs)
        gains.append((cold[1] / cold[0], warm[0] / warm[1]))
        cells += [f"{cold[0]:.1f}", f"{cold[1]:.1f}", f"{gains[-1][0]:.1f}"]
        cells += [f"{warm[0]:,.0f}", f"{warm[1]:,.0f}", f"{gains[-1][1]:.1f}"]
        print_row(*cells, accuracy_cells(theirs)[0])
    if gains:
        cold_gain, warm_gain = map(statistics.geometric_mean, zip(*gains))
        print(
            f"\nGeometric mean gain: {cold_gain:.2f} cold, {warm_gain:.2f} in ESS/s once compiled"
        )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
