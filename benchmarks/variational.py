"""The approximate methods on the reference posteriors, beside NumPyro's SVI and BlackJAX.

python benchmarks/variational.py --posteriordb PATH
"""

import argparse
import functools
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import optax
import posteriordb
from numpyro.infer import SVI, Trace_ELBO, autoguide
from problems import PROBLEMS, logistic_data
from results import figure, note, record

import probprim as pp
from probprim import inference
from probprim.inference.results import psis
from probprim.inference.workbench.discrepancy import errors

NUM_DRAWS = 10_000
RATES = (0.001, 0.01, 0.1, 1.0)
# NumPyro is looked at after these numbers of steps, and stops at the first that is good enough.
CHECKPOINTS = (250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000)
KEY = jax.random.key(0)


class Result(NamedTuple):
    """The errors are the worst: of a mean, in posterior sds, and of an sd, as a share of it."""

    mean_error: float
    sd_error: float
    khat: float
    gradients: int
    seconds: float
    has_warned: bool = False

    @property
    def is_good(self) -> bool:
        return self.mean_error <= 0.2 and self.sd_error <= 0.2

    @property
    def cells(self) -> list[str]:
        accuracy = [f"{self.mean_error:.2g}", f"{self.sd_error:.2g}", f"{self.khat:.1f}"]
        cost = [figure(self.gradients / 1000), figure(1000 * self.seconds)]
        is_good, has_warned = ("yes" if x else "no" for x in (self.is_good, self.has_warned))
        return [is_good, *accuracy, has_warned, *cost]


def timed(fun: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(fun()), time.perf_counter() - start


def ours(method: Callable, model: Callable, data: dict, reference: dict) -> Result:
    def resampled(model: Callable) -> Callable:
        def run(*args: Any) -> Any:
            fit = method(model)(*args)
            return SimpleNamespace(
                sample=fit.resample, khat=fit.khat, num_gradients=fit.num_gradients
            )

        return run

    report = inference.compare(
        functools.partial(model, pp),
        {"ours": resampled if method is inference.pathfinder else method},
        reference=reference,
        num_seeds=1,
        measures={"khat": lambda fit: fit.khat},
    )
    (run,) = report(KEY, data).runs
    costs = int(run.num_gradients), run.seconds, bool(run.warnings)
    return Result(run.mean_error, run.sd_error, run.measures["khat"], *costs)


def numpyro_svi(model: Callable, data: dict, reference: dict) -> Result:
    """Its full-rank guide: the soonest good fit at any rate, or else the best at the end."""
    arrays = {name: jnp.asarray(x) if np.ndim(x) else x for name, x in data.items()}
    bound = functools.partial(model, numpyro, arrays)
    guide = autoguide.AutoMultivariateNormal(bound)
    start = SVI(bound, guide, optax.adam(1.0), Trace_ELBO()).init(KEY)

    def with_rate(rate: Any) -> SVI:
        svi = SVI(bound, guide, optax.adam(rate), Trace_ELBO())
        svi.init(KEY)
        return svi

    @jax.jit
    def advance(state: Any, rate: float, count: int) -> Any:
        svi = with_rate(rate)
        return jax.lax.fori_loop(0, count, lambda _, state: svi.stable_update(state)[0], state)

    @jax.jit
    def judge(state: Any) -> Any:
        params = with_rate(1.0).get_params(state)
        keys = jax.random.split(KEY, 2000)
        log_weights = jax.lax.map(lambda key: -Trace_ELBO().loss(key, params, bound, guide), keys)
        return guide.sample_posterior(KEY, params, sample_shape=(NUM_DRAWS,)), psis.smooth(
            log_weights
        )[1]

    start, results = advance(start, 1.0, 0), []
    advance(start, 1.0, 0)
    for rate in RATES:
        state, seconds = start, 0.0
        for done, steps in zip((0, *CHECKPOINTS), CHECKPOINTS):
            state, taken = timed(functools.partial(advance, state, rate, steps - done))
            draws, khat = judge(state)
            seconds += taken
            result = Result(*errors(draws, reference)[:2], float(khat), steps, seconds)
            if result.is_good:
                break
        results.append(result)
    if good := [result for result in results if result.is_good]:
        return min(good, key=lambda result: result.seconds)
    return min(results, key=lambda result: max(result[:2]))


def blackjax_pathfinder(model: Callable, data: dict, reference: dict) -> Result:
    """One path from the usual box, with our density, and then the same resampling as ours."""
    from blackjax.vi import pathfinder

    target = pp.unconstrain(model)(pp, data)
    start = jax.random.uniform(KEY, (target.size,), minval=-2, maxval=2)

    @jax.jit
    def run(target: pp.Target) -> Any:
        return pathfinder.approximate(KEY, target.precompute().log_density, start, 25, maxiter=200)

    @jax.jit
    def judge(state: Any) -> Any:
        x, log_q = pathfinder.sample(KEY, state, NUM_DRAWS)
        log_weights, khat = psis.smooth(jax.lax.map(target.log_density, x) - log_q)
        chosen = jax.random.choice(KEY, x, (NUM_DRAWS,), p=jax.nn.softmax(log_weights))
        runs = jax.lax.map(target.trace, chosen)
        return runs.values | runs.deterministic, khat

    jax.block_until_ready(run(target))
    (state, info), seconds = timed(lambda: run(target))
    draws, khat = judge(state)
    # It does not count its gradients, so this counts its iterations, which is fewer.
    iterations = len(np.unique(info.path.position, axis=0))
    return Result(*errors(draws, reference)[:2], float(khat), iterations, seconds)


def step_costs() -> None:
    def model(x: Any, y: Any) -> None:
        beta = pp.sample("beta", numpyro.distributions.Normal(), sample_shape=10)
        row = lambda x, y: pp.sample("y", numpyro.distributions.Bernoulli(logits=x @ beta), obs=y)  # noqa: E731
        pp.plate("rows", row)(x, y)

    def guide(params: Any, *_: Any) -> None:
        pp.sample("beta", numpyro.distributions.Normal(params[0], jnp.exp(params[1])))

    for rows in (100_000, 1_000_000):
        data, times = jax.device_put(tuple(logistic_data(rows, 10).values())), []
        for steps in (10_000, 110_000):
            custom = inference.custom_guide(guide, jnp.zeros((2, 10)))
            run = inference.vi(model, custom, num_steps=steps, batch_size={"rows": 100})
            times.append([timed(functools.partial(run, KEY, *data))[1] for _ in range(2)][1])
        note(
            "vi_others", f"A step with 100 of {rows:,} rows", f"{10 * (times[1] - times[0]):.0f} µs"
        )


def funnel_variance() -> None:
    fit = inference.vi(functools.partial(models.funnel, pp), inference.flow(), reparameterize=False)
    found = [fit(jax.random.key(seed)).sample(KEY, 100_000)["v"].var() for seed in range(3)]
    measure = "The variance of the neck of Neal's funnel, truly 9, by `flow()` on three seeds"
    note("vi_others", measure, f"{min(found):.1f} to {max(found):.1f}")


METHODS = {
    name: functools.partial(ours, getattr(inference, name))
    for name in ("vi", "laplace", "pathfinder", "batch_and_match", "dadvi")
} | {"NumPyro SVI": numpyro_svi, "BlackJAX Pathfinder": blackjax_pathfinder}


def main() -> None:
    names = [name for name, problem in PROBLEMS.items() if problem.has_reference_draws]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, required=True, metavar="PATH")
    parser.add_argument("--problems", nargs="*", choices=names, default=names)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--table-only", action="store_true", help="skip the funnel and minibatches")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    has_blackjax = importlib.util.find_spec("blackjax") is not None
    methods = [name for name in options.methods if has_blackjax or "BlackJAX" not in name]
    results: list[dict[str, Result]] = []

    def rows(name: str) -> list[list[str]]:
        problem, root = PROBLEMS[name], options.posteriordb
        reference = posteriordb.load_reference(root, problem.source)
        case = (getattr(models, problem.model), problem.data(root), reference)
        results.append({method: METHODS[method](*case) for method in methods})
        return [[name, method, *result.cells] for method, result in results[-1].items()]

    header = ["Posterior", "Method", "Accurate", "Error of a mean", "Error of a deviation", "k-hat"]
    header += ["Warns", "Gradients, thousands", "ms"]
    record("approximations", header, (x for name in options.problems for x in rows(name)), keys=2)
    print("| Good |", *(f"{sum(x[method].is_good for x in results)} |" for method in methods))
    if results and {"vi", "NumPyro SVI"} <= set(methods):
        gains = [x["NumPyro SVI"].seconds / x["vi"].seconds for x in results if x["vi"].is_good]
        print(f"\nvi is good at least {statistics.geometric_mean(gains):.1f} times sooner")
    if not options.table_only:
        funnel_variance()
        step_costs()


if __name__ == "__main__":
    main()
