"""`walnuts` beside NUTS, `dais` beside NumPyro's, and the guided filter beside one by hand.

python benchmarks/methods.py [--only neck | easy | dais | filter]
"""

import argparse
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax.scipy.stats import norm
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDAIS
from results import figure, record
from scipy import stats

import probprim as pp
from probprim import inference

KEY = jax.random.key(0)
NECK, NUM_CHAINS, NUM_DRAWS = -5.0, 32, 20_000


def with_step(kernel: inference.Kernel, size: float) -> inference.Kernel:
    """With a fixed step size, and the identity as its metric."""

    def step(key: jax.Array, target: pp.Target, state: Any, tuning: inference.Tuning) -> Any:
        fixed = inference.Tuning(size, inference.Metric(jnp.ones(target.size)))
        return kernel.step(key, target, state, fixed)

    return dataclasses.replace(kernel, step=step, target_acceptance=None)


def neck() -> None:
    """Each chain's relative error in P(v < -5), after so many gradients."""
    model, mass = inference.problems.get("opaque_funnel").model, stats.norm.cdf(NECK / 3)
    kernels = {"`walnuts()`": inference.walnuts(), "`nuts()`": inference.nuts()}
    kernels |= {f"NUTS, step {x}": with_step(inference.nuts(), x) for x in (0.2, 0.1, 0.05, 0.025)}
    budgets = (100_000, 300_000, 1_000_000)
    for name, kernel in kernels.items():
        errors = []
        for key in jax.random.split(KEY, NUM_CHAINS // 4):
            run = inference.mcmc(model, kernel, num_samples=NUM_DRAWS // 4, keep=["v"])(key)
            while run.stats["n_steps"].sum(1).min() < budgets[-1]:
                run = inference.resume(model, num_samples=NUM_DRAWS // 4)(run)
            spent, is_inside = np.cumsum(run.stats["n_steps"], 1), run.samples["v"] < NECK
            errors.append(
                [np.mean(np.asarray(is_inside), 1, where=spent <= x) / mass - 1 for x in budgets]
            )
        row = [name, *(f"{x:.2f}" for x in np.sqrt(np.mean(np.square(errors), (0, 2))))]
        record("walnuts_neck", ["Gradients", *(f"{x:,}" for x in budgets)], [row])


def easy() -> None:
    """The least bulk ESS for 1,000 gradients, warm-up included."""
    names = ["normal", "ill_conditioned", "hierarchy", "chain", "sparse_simplex"]
    kernels = {"walnuts": inference.walnuts(), "nuts": inference.nuts()}
    runs = inference.compare(names, kernels, num_seeds=3)(KEY).runs
    rates = [
        [
            np.median([1000 * x.ess / x.num_gradients for x in runs if x[:2] == (name, kernel)])
            for name in names
        ]
        for kernel in kernels
    ]
    rows = ([f"`{name}`", *map(figure, row)] for name, row in zip(kernels, rates))
    record("walnuts_easy", ["Kernel", *names], rows)


def fastest(*funs: Callable[[], Any]) -> np.ndarray:
    """The least seconds of each, taken in turn, after a run that compiles."""

    def seconds(fun: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(fun())
        return time.perf_counter() - start

    return np.min([list(map(seconds, funs)) for _ in range(6)][1:], 0)


def logistic(sample: Callable, x: jax.Array, y: jax.Array) -> None:
    b = sample("b", dist.Normal().expand(x.shape[1:]).to_event())
    sample("y", dist.Bernoulli(logits=x @ b), obs=y)


def dais() -> None:
    """Microseconds for a step of 8 transitions and 4 draws: the slope between two lengths."""
    rows = []
    for shape in ((100, 5), (1000, 25)):
        rng = np.random.default_rng(0)
        data = jnp.asarray(rng.normal(size=shape)), jnp.asarray(rng.integers(2, size=shape[0]))
        model, peers_model = (functools.partial(logistic, x.sample) for x in (pp, numpyro))
        svi = SVI(peers_model, AutoDAIS(peers_model, K=8), optax.adam(0.01), Trace_ELBO(4))
        state = svi.init(KEY, *data)

        @functools.partial(jax.jit, static_argnums=0)
        def peer(count: int, state: Any, *data: jax.Array, svi: SVI = svi) -> Any:
            return jax.lax.scan(lambda state, _: svi.update(state, *data), state, length=count)

        lengths = (500, 3500)
        ours = [
            functools.partial(inference.vi(model, inference.dais(8), num_steps=n), KEY, *data)
            for n in lengths
        ]
        times = fastest(*ours, *(functools.partial(peer, n, state, *data) for n in lengths))
        each = 1e6 * (times[1::2] - times[::2]) / (lengths[1] - lengths[0])
        rows.append([f"{shape[0]:,} rows, {shape[1]} predictors", *map(figure, each)])
    record("dais", ["Regression", "`dais`", "`AutoDAIS`"], rows)


def walk(ys: jax.Array) -> None:
    def step(x: jax.Array, y: jax.Array) -> tuple:
        x = pp.sample("x", dist.Normal(0.9 * x))
        return x, pp.sample("y", dist.Normal(x, 0.5), obs=y)

    jax.lax.scan(step, 0.0, ys)


def guess(ys: jax.Array) -> None:
    jax.lax.scan(
        lambda x, y: (pp.sample("x", dist.Normal(0.18 * x + 0.8 * y, 0.45)), None), 0.0, ys
    )


def by_hand(count: int, key: jax.Array, ys: jax.Array) -> jax.Array:
    """The same filter, with systematic resampling when under half the particles are effective."""

    def step(state: tuple, row: tuple) -> tuple:
        (x, log_weights), (key, y) = state, row
        offset_key, key = jax.random.split(key)

        def resampled() -> tuple:
            levels = (jnp.arange(count) + jax.random.uniform(offset_key)) / count
            parents = jnp.searchsorted(jnp.cumsum(jnp.exp(log_weights)), levels)
            return x[parents], jnp.full(count, -np.log(count), float)

        x, log_weights = jax.lax.cond(
            jnp.exp(2 * log_weights).sum() > 2 / count, resampled, lambda: state
        )
        mean = 0.18 * x + 0.8 * y
        new = mean + 0.45 * jax.random.normal(key, (count,))
        log_weights += (
            norm.logpdf(new, 0.9 * x) + norm.logpdf(y, new, 0.5) - norm.logpdf(new, mean, 0.45)
        )
        gain = jax.nn.logsumexp(log_weights)
        return (new, log_weights - gain), gain

    start = jnp.zeros(count), jnp.full(count, -np.log(count), float)
    return jax.lax.scan(step, start, (jax.random.split(key, len(ys)), ys))[1].sum()


def guided_filter() -> None:
    """Nanoseconds for one particle's step, in a jitted estimate of the evidence."""
    ys, rows = pp.predict(walk)(KEY, {}, jnp.zeros(500))["y"], []
    for count in (100, 1000, 10_000):
        run = inference.particle_filter(walk, num_particles=count, proposal=guess)
        funs = (
            jax.jit(lambda *args, run=run: run(*args).log_evidence),
            jax.jit(functools.partial(by_hand, count)),
        )
        times = fastest(*(functools.partial(fun, KEY, ys) for fun in funs))
        rows.append([f"{count:,}", *map(figure, 1e9 * times / count / len(ys))])
    record("guided_filter", ["Particles", "`particle_filter`", "By hand"], rows)


def main() -> None:
    parts = {"neck": neck, "easy": easy, "dais": dais, "filter": guided_filter}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    warnings.simplefilter("ignore", pp.InferenceWarning)
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
