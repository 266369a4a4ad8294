"""What `marginalize` and `noncenter` cost and gain, and whether they agree with the reference.

python benchmarks/rewrites.py --posteriordb PATH [NAME ...]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import agreement
import jax
import models
import numpy as np
import posteriordb
from densities import of_target
from overheads import ratio
from problems import PROBLEMS
from results import record

import probprim as pp
from probprim import inference

SEEDS = 3
UNSUMMED = {"hmm_example": models.hmm_with_states, "gauss_mix": models.mixture_with_labels}
# The model, its hierarchical latents, those that are conjugate, and the target acceptance.
HIERARCHIES = {
    "eight_schools": (models.centred_schools, ["theta"], ["theta"], 0.95),
    "radon_mn": (models.radon, ["alpha"], ["alpha"], 0.8),
    "irt_2pl": (models.irt_2pl, ["theta", "a", "b"], ["mu_b"], 0.8),
}


def runs(model: Callable, name: str, root: Path, names: list[str], **options: object) -> list[str]:
    """The median of ESS per second once compiled, the most divergences, and runs that agree."""
    data, reference = PROBLEMS[name].data(root), PROBLEMS[name].reference(root)
    fit = inference.mcmc(model, keep=names, reparameterize=False, **options)
    fit(jax.random.key(SEEDS), pp, data)
    speeds, divergences, agreeing = [], [], 0
    for seed in range(SEEDS):
        start = time.perf_counter()
        posterior = fit(jax.random.key(seed), pp, data)
        seconds, found = time.perf_counter() - start, agreement.moments(posterior.samples)
        speeds.append(found.ess / seconds)
        divergences.append(int(posterior.stats["diverging"].sum()))
        agreeing += agreement.agrees(found, reference) if reference else found.has_converged
    return [f"{np.median(speeds):,.0f}", str(max(divergences)), f"{agreeing}/{SEEDS}"]


def summed(name: str, root: Path) -> list[list[str]]:
    data, by_hand = PROBLEMS[name].data(root), getattr(models, name)
    targets = [pp.unconstrain(x)(pp, data) for x in (pp.marginalize(UNSUMMED[name]), by_hand)]
    x = np.random.default_rng(0).normal(size=targets[0].size)
    np.testing.assert_allclose(*(jax.grad(one.log_density)(x) for one in targets), rtol=1e-7)
    cost = ratio(*(of_target(target, 1000) for target in targets))
    names = list(posteriordb.load_reference(root, PROBLEMS[name].source))
    return [
        [name, "Summed by hand", "1.00", *runs(by_hand, name, root, names)],
        [name, "With its latents", f"{cost:.2f}", *runs(UNSUMMED[name], name, root, names)],
    ]


def rewritten(name: str, root: Path) -> list[list[str]]:
    model, lower, conjugate, acceptance = HIERARCHIES[name]
    data = PROBLEMS[name].data(root)
    start = time.perf_counter()
    degrees = inference.learn_centring(model, lower)(jax.random.key(0), pp, data)
    seconds = time.perf_counter() - start
    versions = {
        "Centred": (model, ""),
        "`noncenter`": (pp.noncenter(model, lower), ""),
        "Learnt centring": (pp.noncenter(model, lower, centring=degrees), f"{seconds:.0f}"),
        "`marginalize`": (pp.marginalize(model, conjugate), ""),
    }
    names = list(pp.unconstrain(model)(pp, data).slices)
    kernel = inference.nuts(target_acceptance=acceptance)
    return [
        [name, form, *runs(version, name, root, names, kernel=kernel, num_samples=2000), learning]
        for form, (version, learning) in versions.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, metavar="PATH", required=True)
    parser.add_argument("names", nargs="*", default=[*UNSUMMED, *HIERARCHIES])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", inference.InferenceWarning)
    root, of_runs = options.posteriordb, ["ESS/s", "Divergences", "Agree"]
    rows = (row for x in options.names if x in UNSUMMED for row in summed(x, root))
    record("sums", ["Posterior", "Model", "Time of a gradient", *of_runs], rows, keys=2)
    rows = (row for x in options.names if x in HIERARCHIES for row in rewritten(x, root))
    record("rewrites", ["Posterior", "Form", *of_runs, "Learning, s"], rows, keys=2)


if __name__ == "__main__":
    main()
