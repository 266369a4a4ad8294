"""Vectorised chains and variational fits beside NumPyro's. It makes its own data.

python benchmarks/gpu.py
"""

import argparse
import functools
import itertools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import agreement
import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro
import numpyro.distributions as dist
from contenders import numpyro_chain
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.optim import Adam
from problems import Problem, logistic_data
from tables import figure, print_table

import probprim as pp
from probprim import inference
from probprim.inference.runtime import machine

NUM_SAMPLES, BATCH = 1000, 1000
_ONE_AT_A_TIME = threading.Lock()  # NumPyro keeps its handlers in a global stack.


def response_data(num_items: int = 20, num_people: int = 100) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    a, b = rng.lognormal(0, 0.5, (num_items, 1)), rng.normal(size=(num_items, 1))
    logits = a * (rng.normal(size=num_people) - b)
    return {"I": num_items, "J": num_people, "y": (rng.logistic(size=logits.shape) < logits) * 1}


def correlated_logistic_data() -> dict[str, Any]:
    data = logistic_data(1000, 25)
    return data | {"X": data["X"] + 0.5 * data["X"][:, :1]}


PROBLEMS = {
    "logistic": Problem("logistic", correlated_logistic_data),
    "irt_2pl": Problem("irt_2pl", response_data),
}


def ours(kernel: Callable, problem: Problem, num_chains: int) -> Callable:
    model, data = functools.partial(getattr(models, problem.model), pp), problem.source()
    devices = jax.devices()[:1] if machine.is_cpu() else None  # A CPU vectorises only if asked.
    options = {"num_chains": num_chains, "num_samples": NUM_SAMPLES, "progress": False}
    fit = inference.mcmc(model, kernel(), devices=devices, **options)
    fit(jax.random.key(0), data)
    return lambda key: fit(key, data).samples


def theirs(problem: Problem, num_chains: int) -> Callable:
    """Its vectorised NUTS, in one program so that it is compiled once."""
    data = {name: jnp.asarray(x) if np.ndim(x) else x for name, x in problem.source().items()}
    chains = jax.vmap(lambda key: numpyro_chain(problem, dense=False)(key, data)[0])
    whole = jax.jit(lambda key: chains(jax.random.split(key, num_chains)))
    with _ONE_AT_A_TIME:
        lowered = whole.lower(jax.random.key(0))
    return lowered.compile()


# Each returns a function from a key to draws, with nothing left to compile.
SAMPLERS = {
    "NumPyro": theirs,
    "nuts": functools.partial(ours, inference.nuts),
    "chees": functools.partial(ours, inference.chees),
    "mams": functools.partial(ours, inference.mams),
}


def measure(fit: Callable) -> tuple[float, agreement.Moments]:
    start = time.perf_counter()
    samples = jax.block_until_ready(fit(jax.random.key(1)))
    return time.perf_counter() - start, agreement.moments(samples)


def described(seconds: float, found: agreement.Moments, reference: agreement.Moments) -> str:
    text = f"{figure(found.ess / seconds)}; {figure(seconds)} s"
    if agreement.agrees(found, reference):
        return text
    return f"{text} (R-hat {found.r_hat:.3f}, z {agreement.worst_z(found, reference):.1f})"


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    cases = list(itertools.product(options.chains, options.problems, options.bits))

    def prepare(make: Callable, num_chains: int, name: str, bits: int) -> Callable:
        with jax.enable_x64(bits == 64):
            return make(PROBLEMS[name], num_chains)

    # All compile side by side, before anything is timed.
    with ThreadPoolExecutor(machine.num_cores()) as threads:
        fits = [
            [threads.submit(prepare, one, *case) for one in SAMPLERS.values()] for case in cases
        ]
    for (num_chains, name, bits), ready in zip(cases, fits):
        with jax.enable_x64(bits == 64):
            results = [measure(fit.result()) for fit in ready]
        cells = [described(*result, results[0][1]) for result in results]
        peer, nuts, *_ = (found.ess / seconds for seconds, found in results)
        yield [f"{num_chains:,}", name, f"float{bits}", *cells, figure(nuts / peer)]


def our_rows(x: Any, y: Any) -> None:
    beta = pp.sample("beta", dist.Normal(), sample_shape=x.shape[1])
    pp.plate("rows", lambda x, y: pp.sample("y", dist.Bernoulli(logits=x @ beta), obs=y))(x, y)


def their_rows(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal().expand(x.shape[1:]).to_event())
    with numpyro.plate("rows", len(y), subsample_size=BATCH) as rows:
        numpyro.sample("y", dist.Bernoulli(logits=x[rows] @ beta), obs=y[rows])


def variational_rows(num_steps: int, num_rows: int) -> Iterator[list[str]]:
    """Seconds once compiled, and the ELBO over the last tenth of the steps."""

    def svi(model: Callable, make_guide: Callable, num_draws: int) -> Callable:
        def run(key: jax.Array, *data: Any) -> jax.Array:
            fit = SVI(model, make_guide(model), Adam(0.005), Trace_ELBO(num_draws))
            start = fit.init(key, *data)
            return jax.lax.scan(lambda state, _: fit.update(state, *data), start, length=num_steps)[
                1
            ]

        return jax.jit(run)

    def vi(model: Callable, guide: Any, num_draws: int, **options: Any) -> Callable:
        objective = inference.elbo(num_draws)
        fit = inference.vi(model, guide, objective=objective, num_steps=num_steps, **options)
        return lambda key, *data: fit(key, *data).losses

    def cell(fit: Callable, *data: Any) -> str:
        jax.block_until_ready(fit(jax.random.key(0), *data))
        start = time.perf_counter()
        losses = np.asarray(fit(jax.random.key(1), *data))
        return f"{figure(time.perf_counter() - start)} s, {-losses[-num_steps // 10 :].mean():.2f}"

    peer = svi(functools.partial(models.funnel, numpyro), autoguide.AutoIAFNormal, 1024)
    mine = vi(functools.partial(models.funnel, pp), inference.flow(), 1024)
    yield ["A funnel, 1,024 draws a step: IAF, RealNVP", cell(peer), cell(mine)]
    data = jax.device_put(tuple(logistic_data(num_rows, 25).values()))
    peer = svi(their_rows, autoguide.AutoMultivariateNormal, 16)
    mine = vi(our_rows, None, 16, batch_size={"rows": BATCH})
    yield [f"{BATCH:,} of {num_rows:,} rows a step", cell(peer, *data), cell(mine, *data)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--chains", nargs="+", type=int, default=[1024, 4])
    parser.add_argument("--bits", nargs="+", type=int, choices=[32, 64], default=[32, 64])
    parser.add_argument("--steps", type=int, default=3000, help="of each variational fit")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the minibatched model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print_table(["Chains", "Model", "Precision", *SAMPLERS, "nuts over NumPyro"], rows(options))
    fits = variational_rows(options.steps, options.rows)
    print_table(["Time and ELBO", "NumPyro", "probprim"], fits)


if __name__ == "__main__":
    main()
