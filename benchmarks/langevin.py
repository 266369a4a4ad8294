"""`sgld` beside BlackJAX's at equal error, and the cost of a step as the rows grow.

python benchmarks/langevin.py
"""

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.optimize import minimize
from results import figure, record
from scipy import special

import probprim as pp
from probprim import inference

KEY = jax.random.key(0)
NUM_ROWS, NUM_COLUMNS, BATCH, NUM_CHAINS, NUM_DRAWS = 100_000, 10, 100, 4, 1000
ERRORS = (0.1, 0.05)
TIMED_SEEDS = 30
THINNINGS = (1, 2, 4, 8, 16, 32, 64, 128)
# BlackJAX has no default step, so it gets the best of these shares of the smallest variance.
PEER_STEPS = (0.05, 0.1, 0.2)


def model(x: jax.Array, y: jax.Array) -> None:
    w = pp.sample("w", dist.Normal(0, 10), sample_shape=x.shape[1])
    pp.plate("rows", lambda x, y: pp.sample("y", dist.Bernoulli(logits=x @ w), obs=y))(x, y)


def make_data(num_rows: int, correlation: float) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    shared, own = rng.normal(size=(num_rows, 1)), rng.normal(size=(num_rows, NUM_COLUMNS))
    x = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    chances = special.expit(x @ rng.normal(size=NUM_COLUMNS) / NUM_COLUMNS**0.5)
    return jnp.asarray(x), jnp.asarray(rng.binomial(1, chances))


def log_prior(w: jax.Array) -> jax.Array:
    return -0.5 * (w @ w) / 100


def log_likelihood(w: jax.Array, row: Any) -> jax.Array:
    return row[1] * (row[0] @ w) - jax.nn.softplus(row[0] @ w)


@jax.jit
def peak_of(data: Any) -> jax.Array:
    def loss(w: jax.Array) -> jax.Array:
        return -(log_prior(w) + log_likelihood(w, data).sum()) / len(data[1])

    return minimize(loss, jnp.zeros(NUM_COLUMNS), method="BFGS").x


@functools.partial(jax.jit, static_argnums=0)
def blackjax_chain(thin: int, key: jax.Array, step_size: float, peak: jax.Array, data: Any) -> Any:
    import blackjax
    from blackjax.sgmcmc import gradients

    plain = gradients.grad_estimator(log_prior, log_likelihood, len(data[1]))
    sgld = blackjax.sgld(gradients.control_variates(plain, peak, data))

    def step(w: jax.Array, key: jax.Array) -> Any:
        rows_key, key = jax.random.split(key)
        rows = jax.random.randint(rows_key, (BATCH,), 0, len(data[1]))
        return sgld.step(key, w, (data[0][rows], data[1][rows]), step_size), None

    def draw(w: jax.Array, key: jax.Array) -> Any:
        return (jax.lax.scan(step, w, jax.random.split(key, thin))[0],) * 2

    return jax.lax.scan(draw, peak, jax.random.split(key, NUM_DRAWS))[1]


def blackjax_sgld(thin: int, step_size: float, _: Callable) -> Callable:
    """With control variates at the peak, which it finds once. Each core takes a chain."""

    def run(key: jax.Array, *data: Any) -> dict:
        peak = peak_of(data)
        with ThreadPoolExecutor() as threads:
            chains = threads.map(
                lambda key: np.asarray(blackjax_chain(thin, key, step_size, peak, data)),
                list(jax.random.split(key, NUM_CHAINS)),
            )
        return {"w": np.concatenate(list(chains))}

    return run


def shortest_runs(make: Callable[[int], Callable], reference: dict, data: Any) -> dict:
    """For each error, the first run length at which the median of five seeds is within it."""
    found: dict[float, Callable] = {}
    for thin in THINNINGS:
        runs = inference.compare(model, {"": make(thin)}, reference=reference)(KEY, *data).runs
        reached = np.median([max(run.mean_error, run.sd_error) for run in runs])
        found = {error: make(thin) for error in ERRORS if reached <= error} | found
        if len(found) == len(ERRORS):
            break
    return found


def contest(correlation: float) -> Iterator[list[str]]:
    data = make_data(NUM_ROWS, correlation)
    # With this many rows the posterior is Gaussian, to well within the error sought.
    exact = inference.laplace(model)(KEY, *data)
    reference = exact.sample(KEY, 200_000)
    narrowest = np.linalg.svd(exact.params.scale_tril, compute_uv=False).min() ** 2

    def ours(kernel: Callable) -> Callable:
        return lambda thin: functools.partial(
            inference.mcmc, kernel=kernel({"rows": BATCH}), thin=thin
        )

    def peers(share: float) -> Callable:
        return lambda thin: functools.partial(blackjax_sgld, thin, share * narrowest)

    makers = {"sgld": ours(inference.sgld), "sghmc": ours(inference.sghmc)}
    makers |= {f"BlackJAX {share}": peers(share) for share in PEER_STEPS}
    shortest = {name: shortest_runs(make, reference, data) for name, make in makers.items()}
    for error in ERRORS:
        chosen = {name: found[error] for name, found in shortest.items() if error in found}
        timed = inference.compare(model, chosen, reference=reference, num_seeds=TIMED_SEEDS)
        runs = timed(KEY, *data).runs
        sgld, sghmc, *others = (
            np.median([x.seconds for x in runs if x.algorithm == name] or np.inf) for name in makers
        )
        yield [str(correlation), str(error), *map(figure, (sgld, sghmc, min(others)))]


def step_cost(num_rows: int) -> str:
    data, kernel = make_data(num_rows, 0.0), inference.sgld({"rows": BATCH})

    def seconds(thin: int) -> float:
        run, times = inference.mcmc(model, kernel, num_chains=1, thin=thin), []
        for _ in range(4):
            start = time.perf_counter()
            run(KEY, *data)
            times.append(time.perf_counter() - start)
        return min(times)

    return figure((seconds(102) - seconds(2)) / (100 * NUM_DRAWS) * 1e6)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    header = ["Correlation of the columns", "Error", "`sgld`", "`sghmc`", "BlackJAX's SGLD"]
    record("langevin", header, (row for x in (0.0, 0.8) for row in contest(x)), keys=2)
    sizes = (10_000, 100_000, 1_000_000)
    record("langevin_steps", ["Rows", "µs a step"], ([f"{n:,}", step_cost(n)] for n in sizes))


if __name__ == "__main__":
    main()
