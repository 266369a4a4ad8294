"""`smc` beside BlackJAX's at equal error, and how the time of `particle_filter` grows.

python benchmarks/particles.py [--only smc | filter]
"""

import argparse
import functools
import importlib.util
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist
from problems import SCHOOLS, logistic_data, volatility_data
from results import figure, record
from scipy import special, stats

import probprim as pp
from probprim import inference

KEY = jax.random.key(0)
NUM_SEEDS = 200
# BlackJAX has no defaults, so it gets the better of these: moves in a stage, and steps in a move.
PEER_SETTINGS = ((10, 1), (4, 3))
MODES, SHARES, MODE_SD, PRIOR_SD = np.outer([-2, 2], np.ones(10)), np.array([0.25, 0.75]), 0.5, 3.0


def two_modes() -> None:
    x = pp.sample("x", dist.Normal(0, PRIOR_SD), sample_shape=10)
    each = dist.Normal(MODES, MODE_SD).log_prob(x).sum(1)
    pp.factor("modes", jax.nn.logsumexp(each + np.log(SHARES)))


def two_modes_truth(_: Callable) -> tuple[dict, float]:
    rng, total = np.random.default_rng(0), PRIOR_SD**2 + MODE_SD**2
    centres = MODES[rng.choice(2, 400_000, p=SHARES)] * PRIOR_SD**2 / total
    draws = rng.normal(centres, PRIOR_SD * MODE_SD / total**0.5)
    return {"x": draws}, stats.norm.logpdf(MODES[0], 0, total**0.5).sum()


def truth_by_nuts(model: Callable) -> tuple[dict, float]:
    """The evidence is by importance sampling, from a Student t with the moments of the draws."""
    target, kernel = pp.unconstrain(model)(), inference.nuts(target_acceptance=0.9)
    samples = inference.mcmc(model, kernel, num_samples=20_000)(KEY).samples
    draws = {name: samples[name].reshape(-1, *samples[name].shape[2:]) for name in target.slices}
    x = np.asarray(jax.vmap(target.unconstrain)(draws))
    proposal = stats.multivariate_t(x.mean(0), np.cov(x.T), df=8, seed=0)
    x = proposal.rvs(200_000)
    ratios = jax.lax.map(target.log_density, x, batch_size=1000) - proposal.logpdf(x)
    return draws, special.logsumexp(ratios) - np.log(len(x))


def blackjax_smc(
    num_particles: int, num_moves: int, num_steps: int, dense: bool, model: Callable
) -> Callable:
    """Adaptive tempering with HMC, tuned from the particles, as one program on our density."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    target = pp.unconstrain(model)()

    def stage(carry: Any) -> Any:
        key, state, step_size, log_evidence, count = carry
        key, stage_key = jax.random.split(key)
        spread = jnp.cov(state.particles.T) if dense else state.particles.var(0)
        tuned = {"step_size": step_size, "inverse_mass_matrix": spread}
        algorithm = blackjax.adaptive_tempered_smc(
            target.log_prior,
            target.log_likelihood,
            functools.partial(blackjax.hmc.build_kernel(), num_integration_steps=num_steps),
            blackjax.hmc.init,
            extend_params(tuned),
            resampling.systematic,
            0.5,
            num_mcmc_steps=num_moves,
        )
        state, info = algorithm.step(stage_key, state)
        step_size *= jnp.exp(jnp.nan_to_num(info.update_info.acceptance_rate).mean() - 0.7)
        return key, state, step_size, log_evidence + info.log_likelihood_increment, count + 1

    @jax.jit
    def program(key: jax.Array) -> dict:
        keys = jax.random.split(key, num_particles + 1)
        start = jax.vmap(target.sample_prior, (0, None))(keys[1:], jnp.zeros(target.size))
        first = (keys[0], blackjax.smc.tempered.init(start), 0.7 * target.size**-0.25, 0.0, 0)
        _, state, _, log_evidence, count = jax.lax.while_loop(
            lambda carry: carry[1].tempering_param < 1, stage, first
        )
        return {
            "samples": jax.vmap(target.constrain)(state.particles),
            "log_weights": jnp.log(state.weights),
            "log_evidence": log_evidence,
            "num_gradients": count * num_particles * (1 + num_moves * num_steps),
        }

    return lambda key: types.SimpleNamespace(**program(key))


def smc_row(name: str, model: Callable, truth: Callable, count: int, dense: bool) -> list[str]:
    algorithms = {"smc": functools.partial(inference.smc, num_particles=count)}
    for moves, steps in PEER_SETTINGS if importlib.util.find_spec("blackjax") else ():
        peer = functools.partial(blackjax_smc, count, moves, steps, dense)
        algorithms[f"BlackJAX, {moves} x {steps}"] = peer
    reference, log_evidence = truth(model)
    report = inference.compare(
        model,
        algorithms,
        reference=reference,
        num_seeds=NUM_SEEDS,
        measures={"evidence error": lambda found: abs(found.log_evidence - log_evidence)},
    )(KEY)
    print(f"\n{name}\n{report}", flush=True)

    def costs(who: str) -> np.ndarray:
        """Errors fall as the root of the work, so this is the time to reach an error of 0.03."""
        runs = [run for run in report.runs if run.algorithm == who]
        errors = [(max(x.mean_error, x.sd_error), x.measures["evidence error"]) for x in runs]
        return np.median([x.seconds for x in runs]) * np.mean(np.square(errors), 0) / 0.03**2

    ours, *peers = map(costs, algorithms)
    best = np.min(peers, axis=0) if peers else np.full(2, np.nan)
    return [name, *(figure(x) for pair in zip(ours, best) for x in pair)]


def regression_data(num_rows: int = 100, num_columns: int = 5) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, 1)) + 0.3 * rng.normal(size=(num_rows, num_columns))
    return {"X": x, "D": num_columns, "y": rng.normal(x.sum(1))}


def smc_table() -> None:
    def on(model: Callable, data: dict) -> tuple[Callable, Callable]:
        return functools.partial(model, pp, data), truth_by_nuts

    # The number of particles, and whether BlackJAX needs a dense metric.
    problems = {
        "eight schools": (*on(models.eight_schools, SCHOOLS), 8000, False),
        "two modes": (two_modes, two_modes_truth, 1000, False),
        "logistic": (*on(models.logistic, logistic_data(100, 20)), 1000, False),
        "regression": (*on(models.sblrc, regression_data()), 1000, True),
    }
    rows = (smc_row(name, *problem) for name, problem in problems.items())
    titles = ["Moments: `smc`", "Moments: BlackJAX", "Evidence: `smc`", "Evidence: BlackJAX"]
    record("smc", ["Problem", *titles], rows)


def volatility(ys: jax.Array, shocks_first: bool) -> None:
    """Drawing the shocks first gives each particle an array as long as the scan."""

    def step(h: jax.Array, row: Any) -> Any:
        h = 0.95 * h + 0.25 * (row[1] if shocks_first else pp.sample("shock", dist.Normal()))
        return h, pp.sample("y", dist.Normal(0, jnp.exp((h - 1) / 2)), obs=row[0])

    shocks = pp.sample("shock", dist.Normal(), sample_shape=len(ys)) if shocks_first else None
    jax.lax.scan(step, 0.0, (ys, shocks))


def filter_row(num_steps: int, num_particles: int) -> list[str]:
    ys, cells = volatility_data(num_steps)["y"], []
    for shocks_first in (False, True):
        run, times = inference.particle_filter(volatility, num_particles=num_particles), []
        for _ in range(3):
            start = time.perf_counter()
            jax.block_until_ready(run(KEY, ys, shocks_first))
            times.append(time.perf_counter() - start)
        cells += [figure(min(times)), figure(1e9 * min(times) / (num_steps * num_particles))]
    return [f"{num_steps:,}", f"{num_particles:,}", *cells]


def filter_table() -> None:
    sizes = ((1000, 1000), (4000, 1000), (16_000, 1000), (1000, 4000), (1000, 16_000))
    titles = ["Seconds", "ns for a particle's step", "Seconds, shocks drawn first", "ns"]
    record("filter", ["Steps", "Particles", *titles], (filter_row(*x) for x in sizes), keys=2)


def main() -> None:
    parts = {"smc": smc_table, "filter": filter_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    for part in [only] if only else parts:
        parts[part]()


if __name__ == "__main__":
    main()
