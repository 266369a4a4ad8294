"""`chees` and `mams` on the reference posteriors, beside BlackJAX's, in ESS per gradient.

python benchmarks/many_chains.py --posteriordb PATH
"""

import argparse
import functools
import importlib.util
import multiprocessing
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agreement
import jax
import jax.numpy as jnp
import models
import posteriordb
from problems import PROBLEMS
from results import figure, record

import probprim as pp
from probprim import inference

NUM_CHAINS, NUM_SAMPLES, PEER_WARMUP = 128, 500, 1000
KEY = jax.random.key(0)
# The draws by name, and the gradients that they took, warm-up included.
Result = tuple[dict[str, Any], int]


def ours(kernel: Callable, model: Callable, data: dict) -> Result:
    fit = inference.mcmc(model, kernel(), num_chains=NUM_CHAINS, num_samples=NUM_SAMPLES)
    posterior = fit(KEY, data)
    return posterior.samples, int(posterior.num_gradients)


def theirs(algorithm: Callable, model: Callable, data: dict) -> Result:
    """BlackJAX gets our density, and the usual starting box."""

    @jax.jit
    def run(target: pp.Target) -> Result:
        start_key, key = jax.random.split(KEY)
        start = jax.random.uniform(start_key, (NUM_CHAINS, target.size), minval=-2, maxval=2)
        positions, gradients = algorithm(target.precompute().log_density, start, key)
        runs = jax.vmap(jax.vmap(target.trace))(positions)
        return runs.values | runs.deterministic, gradients

    return run(pp.unconstrain(model)(data))


def _draw(step: Callable, state: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    def one(state: Any, key: jax.Array) -> Any:
        state, info = step(key, state)
        return state, (state.position, info.num_integration_steps)

    return jax.lax.scan(one, state, jax.random.split(key, NUM_SAMPLES))[1]


def blackjax_chees(density: Callable, start: jax.Array, key: jax.Array) -> Any:
    import blackjax
    import optax

    warmup_key, key = jax.random.split(key)
    warmup = blackjax.chees_adaptation(density, NUM_CHAINS, mass_matrix_estimation="diagonal")
    optimizer = optax.adam(0.025, b1=0.0, b2=0.95)
    (states, tuned), history = warmup.run(warmup_key, start, 0.1, optimizer, PEER_WARMUP)
    draw = functools.partial(_draw, blackjax.dhmc(density, **tuned).step)
    positions, steps = jax.vmap(draw)(states, jax.random.split(key, NUM_CHAINS))
    return positions, steps.sum() + history.info.num_integration_steps.sum()


def blackjax_mams(density: Callable, start: jax.Array, key: jax.Array) -> Any:
    import blackjax
    from blackjax.mcmc import adjusted_mclmc_dynamic as mams

    kernel = mams.build_kernel(mams.make_random_trajectory_length_fn(True))

    def one_chain(x: jax.Array, key: jax.Array) -> Any:
        keys = jax.random.split(key, 3)
        state, tuned, tuning_steps = blackjax.adjusted_mclmc_find_L_and_step_size(
            kernel, density, PEER_WARMUP, mams.init(x, density, keys[0]), keys[1], 0.9, 0.5, 0.5
        )
        step = functools.partial(
            kernel,
            logdensity_fn=density,
            step_size=tuned.step_size,
            inverse_mass_matrix=tuned.inverse_mass_matrix,
            integration_steps_params=(tuned.L / tuned.step_size,),
        )
        positions, steps = _draw(step, state, keys[2])
        return positions, 2 * (steps.sum() + tuning_steps)

    positions, gradients = jax.vmap(one_chain)(start, jax.random.split(key, NUM_CHAINS))
    return positions, jnp.sum(gradients)


SAMPLERS = {
    "chees": functools.partial(ours, inference.chees),
    "BlackJAX ChEES": functools.partial(theirs, blackjax_chees),
    "mams": functools.partial(ours, inference.mams),
    "BlackJAX MAMS": functools.partial(theirs, blackjax_mams),
}


def measured(name: str, who: str, root: Path) -> str:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    problem = PROBLEMS[name]
    draws = posteriordb.load_reference(root, problem.source)
    model = functools.partial(getattr(models, problem.model), pp)
    samples, gradients = SAMPLERS[who](model, problem.data(root))
    found = agreement.moments({site: samples[site] for site in draws})
    reference, text = agreement.moments(draws), figure(1000 * found.ess / int(gradients))
    if agreement.agrees(found, reference):
        return text
    return f"{text} (R-hat {found.r_hat:.3f}, z {agreement.worst_z(found, reference):.1f})"


def cell(name: str, who: str, options: argparse.Namespace) -> str:
    """A badly tuned run can take hours, and only a process of its own can be stopped."""
    with multiprocessing.get_context("spawn").Pool(1) as process:
        result = process.apply_async(measured, (name, who, options.posteriordb))
        process.close()
        result.wait(options.limit)
        if not result.ready():
            return f"over {options.limit:.0f} s"
        process.join()  # One that is killed leaves its locks behind.
        return result.get()


def main() -> None:
    names = [name for name, problem in PROBLEMS.items() if problem.has_reference_draws]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--alone", action="store_true", help="leave BlackJAX out")
    parser.add_argument("--limit", type=float, default=300, help="seconds that a run may take")
    options = parser.parse_args()
    samplers = options.samplers
    if options.alone or importlib.util.find_spec("blackjax") is None:
        samplers = [who for who in samplers if "BlackJAX" not in who]
    rows = ([name, *(cell(name, who, options) for who in samplers)] for name in options.problems)
    record("many_chains", ["Posterior", *samplers], rows)


if __name__ == "__main__":
    main()
