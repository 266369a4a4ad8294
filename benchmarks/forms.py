"""The default's choice of coordinates, beside the others that it could have made.

python benchmarks/forms.py --only by_hand --posteriordb PATH
python benchmarks/forms.py --only unseen
"""

import argparse
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import agreement
import jax
import numpy as np
import unseen
from problems import EVERY_PROBLEM, HARD_POSTERIORS, forms_of
from results import figure, record
from scores import MOST_DIVERGENCES

import probprim as pp
from probprim import inference
from probprim._util.forms import ROUGHNESS

NUM_SEEDS = 3
# A first run that takes this long is the only one, and counts with its compilation.
LONG_SECONDS = 6


class Rate(NamedTuple):
    """The median of the effective draws a second, and the most divergences in a run."""

    speed: float
    divergences: int
    form: str

    @property
    def cells(self) -> list[str]:
        return [figure(self.speed), str(self.divergences)]


def rate(model: Callable, sites: list[str], choice: Any) -> Rate:
    runs = []
    for seed in range(NUM_SEEDS + 1):
        start = time.perf_counter()
        run = inference.mcmc(model, reparameterize=choice, progress=False)(jax.random.key(seed))
        seconds = time.perf_counter() - start
        ess = agreement.moments({name: run.samples[name] for name in sites}).ess
        runs.append((ess / seconds, int(np.sum(run.stats["diverging"]))))
        if seconds > LONG_SECONDS:
            break
    speeds, divergences = zip(*runs[1:] or runs)
    return Rate(statistics.median(speeds), max(divergences), run.state.coordinates.form or "none")


def by_hand(posterior: str, root: Path) -> list[list[str]]:
    """Runs our own sampler on the forms that an expert would write, with no transport."""
    data = EVERY_PROBLEM[posterior].data(root)

    def model(name: str) -> Callable:
        return functools.partial(EVERY_PROBLEM[name].program(pp), data)

    sites = list(pp.unconstrain(model(posterior))().slices)
    ours = rate(model(posterior), sites, True)
    others = [rate(model(name), sites, False) for name in forms_of(posterior, is_peer=True)]
    clean = [x.speed for x in others if not x.divergences]
    gain = figure(ours.speed / max(clean)) if clean else ""
    name, by_hand = posterior.partition(",")[0], zip(("Non-centred", "Centred"), others)
    rows = [[name, "Default", ours.form, *ours.cells, gain]]
    return rows + [[name, label, "", *one.cells, ""] for label, one in by_hand]


def on_unseen(name: str) -> list[str]:
    model = unseen.MODELS[name]
    plain = pp.unconstrain(model)()
    choices = [x for x in ROUGHNESS if plain.reparameterize(form=x).reparameterization]
    ours, *others = (rate(model, list(plain.slices), x) for x in (True, *choices, False))
    clean = [x for x in others if x.divergences <= max(MOST_DIVERGENCES, ours.divergences)]
    best = max([*clean, ours], key=lambda x: x.speed)
    share = 1 if best.form == ours.form else ours.speed / best.speed
    return [name, ours.form, *ours.cells, best.form, figure(best.speed), f"{share:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("by_hand", "unseen"), required=True)
    parser.add_argument("--posteriordb", type=Path, metavar="PATH")
    parser.add_argument("--problems", nargs="+")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    if options.only == "by_hand":
        header = ["Posterior", "Sampled", "Form", "ESS/s", "Divergences", "Gain"]
        posteriors = options.problems or HARD_POSTERIORS
        rows = (row for x in posteriors for row in by_hand(x, options.posteriordb))
        record("forms_by_hand", header, rows, keys=2)
    else:
        header = ["Model", "Chosen form", "Its ESS/s", "Divergences"]
        header += ["Best form", "Its best ESS/s", "Share"]
        record("forms_unseen", header, map(on_unseen, options.problems or unseen.MODELS))


if __name__ == "__main__":
    main()
