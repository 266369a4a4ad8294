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


def runs(model: Callable, name: str, root: Path, names: list[str], **options: object) -> str:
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
    return f"{np.median(speeds):,.0f}; {max(divergences)}; {agreeing}/{SEEDS}"


def summed(name: str, root: Path) -> list[str]:
    data, by_hand = PROBLEMS[name].data(root), getattr(models, name)
    targets = [pp.unconstrain(x)(pp, data) for x in (pp.marginalize(UNSUMMED[name]), by_hand)]
    x = np.random.default_rng(0).normal(size=targets[0].size)
    np.testing.assert_allclose(*(jax.grad(one.log_density)(x) for one in targets), rtol=1e-7)
    cost = ratio(*(of_target(target, 1000) for target in targets))
    names = list(posteriordb.load_reference(root, PROBLEMS[name].source))
    return [name, f"{cost:.2f}", *(runs(x, name, root, names) for x in (by_hand, UNSUMMED[name]))]


def rewritten(name: str, root: Path) -> list[str]:
    model, lower, conjugate, acceptance = HIERARCHIES[name]
    data = PROBLEMS[name].data(root)
    start = time.perf_counter()
    degrees = inference.learn_centring(model, lower)(jax.random.key(0), pp, data)
    seconds = time.perf_counter() - start
    versions = [
        model,
        pp.noncenter(model, lower),
        pp.noncenter(model, lower, centring=degrees),
        pp.marginalize(model, conjugate),
    ]
    names = list(pp.unconstrain(model)(pp, data).slices)
    kernel = inference.nuts(target_acceptance=acceptance)
    cells = [runs(x, name, root, names, kernel=kernel, num_samples=2000) for x in versions]
    return [name, *cells, f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, metavar="PATH", required=True)
    parser.add_argument("names", nargs="*", default=[*UNSUMMED, *HIERARCHIES])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", inference.InferenceWarning)
    header = [
        "Posterior",
        "Gradient, over that summed by hand",
        "Summed by hand",
        "With its latents",
    ]
    record("sums", header, (summed(x, options.posteriordb) for x in options.names if x in UNSUMMED))
    header = [
        "Posterior",
        "Centred",
        "`noncenter`",
        "Learnt centring",
        "`marginalize`",
        "Learning it",
    ]
    rows = (rewritten(x, options.posteriordb) for x in options.names if x in HIERARCHIES)
    record("rewrites", header, rows)


if __name__ == "__main__":
    main()
