"""Runs probprim and its peers on the easy and the hard posteriors, and saves the manual's table.

python benchmarks/speed.py --posteriordb PATH [--quick] [--against CHECKOUT]
"""

import argparse
import importlib.util
import json
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

import comparisons
import hard_vi
import jax
import measure
import scores
from contenders import CONTENDERS, NUM_CORES
from problems import EVERY_PROBLEM, POSTERIORS, forms_of

QUICK = [
    *("eight_schools", "kidiq", "arK", "garch", "hmm_example", "gauss_mix", "radon_mn", "irt_2pl"),
    *(f"{name}, as written" for name in ("eight_schools", "radon_slopes", "seeds", "gp_pois")),
]
# This names probprim as it is in another checkout. It has no rows in the table.
OTHER = "the other checkout"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--quick", action="store_true", help="probprim alone, on twelve posteriors")
    parser.add_argument("--problems", nargs="+", choices=POSTERIORS, default=POSTERIORS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="run it in turn with ours")
    parser.add_argument("--seeds", type=int, default=9, help="the most runs after the first")
    parser.add_argument("--rounds", type=int, default=2, help="processes for a quick first fit")
    parser.add_argument("--limit", type=float, help="seconds for a run, in place of each problem's")
    parser.add_argument("--results", type=Path, help="a file of measurements, to go on from")
    parser.add_argument("--vi", action="store_true", help="also judge vi on the hard posteriors")
    options = parser.parse_args()
    if not options.posteriordb.is_dir() or options.seeds < 1:
        parser.error("give posteriordb's folder, and at least one seed")
    if options.quick:
        options.problems, options.contenders = QUICK, ["probprim"]
    return options


def entries(posterior: str, options: argparse.Namespace) -> list[tuple[str, str]]:
    """Returns each form of the posterior that is to be fitted, with the sampler that fits it."""
    found = [
        (form, who)
        for who in options.contenders
        for form in forms_of(posterior, CONTENDERS[who].is_peer)
        if CONTENDERS[who].suits(EVERY_PROBLEM[form])
    ]
    return [(posterior, OTHER), *found] if options.against else found


def run(form: str, who: str, seeds: range, options: argparse.Namespace) -> dict:
    print(f"{form}: {who}, from seed {seeds.start}", file=sys.stderr, flush=True)
    limit = EVERY_PROBLEM[form].limit_seconds if options.limit is None else options.limit
    contender, checkout = ("probprim", options.against) if who == OTHER else (who, None)
    with measure.importing_from(checkout):
        record = measure.in_new_process(form, contender, options.posteriordb, seeds, limit)
    return record | {"contender": who, "round": seeds.start}


def measured(posterior: str, options: argparse.Namespace) -> list[dict]:
    """The samplers take turns, since a machine's speed drifts by more than some of them differ."""
    kept = options.results
    lines = kept.read_text().splitlines() if kept and kept.exists() else []
    forms = {posterior, *forms_of(posterior, is_peer=True)}
    records = [one for one in map(json.loads, lines) if one["problem"] in forms]
    for number in range(options.rounds):
        for entry in entries(posterior, options):
            earlier = [one for one in records if (one["problem"], one["contender"]) == entry]
            if len(earlier) > number or (earlier and not measure.is_quick(earlier[0])):
                continue
            seeds = range(number, number + 1) if number else range(options.seeds + 1)
            records.append(run(*entry, seeds, options))
            if kept:
                with kept.open("a") as file:
                    print(json.dumps(records[-1]), file=file)
    return records


def print_means(gains: comparisons.Gains) -> None:
    for title, some in gains.items():
        if some:
            mean, least = statistics.geometric_mean(some.values()), min(some, key=some.get)
            print(f"{title}: {mean:.2f} on {len(some)}, and least on {least}, {some[least]:.2f}")


def main() -> None:
    options = parse()
    jax.config.update("jax_enable_x64", True)
    packages = {name for who in options.contenders for name in CONTENDERS[who].packages}
    if absent := [name for name in packages if importlib.util.find_spec(name) is None]:
        sys.exit(f"Install {', '.join(absent)}, or name other --contenders.")
    first, warm = {}, {}
    for posterior in options.problems:
        records = measured(posterior, options)
        reference = scores.reference_of(posterior, records, options.posteriordb)
        found = scores.by_sampler(records, reference)
        other, ours = found.pop(OTHER, None), found.get("probprim")
        scores.save(posterior, found)
        if isinstance(other, scores.Score) and isinstance(ours, scores.Score):
            first[posterior], warm[posterior] = other.first / ours.first, ours.speed / other.speed
            print(f"Over {OTHER}: {first[posterior]:.2f} first, {warm[posterior]:.2f} warm")
        if options.vi and reference and EVERY_PROBLEM[posterior].form:
            hard_vi.save(posterior, reference, options.posteriordb)
    versions = [f"{name} {version(name)}" for name in sorted({"jax", *packages} - {"probprim"})]
    print(f"\n{', '.join(versions)}; {NUM_CORES} cores")
    print_means(comparisons.of_first_answers() | comparisons.of_warm_runs())
    print_means(comparisons.of_hard_posteriors())
    print_means({f"First answer, over {OTHER}": first, f"Warm, over {OTHER}": warm})


if __name__ == "__main__":
    main()
