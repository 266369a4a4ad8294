"""One library on one posterior, in a process of its own, so that the first fit is really cold."""

import functools
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpyro
import posteriordb
from models import MODELS
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import constrain_fn

import probprim as pp
from probprim import inference

NUM_CHAINS = 4
NUMPYRO_WARMUP = 1000


class Settings(NamedTuple):
    num_samples: int = 1000
    target_acceptance: float = 0.8


class Run(NamedTuple):
    seconds: float
    agreement: posteriordb.Agreement
    divergences: int


class Measurement(NamedTuple):
    cold: Run
    warm: list[Run]


# From a seed to the draws by name and the divergence flags.
Fit = Callable[[int], tuple[dict[str, Any], Any]]


def probprim_fits(model: Callable, data: dict, settings: Settings) -> tuple[Fit, Fit]:
    def fit(seed: int) -> tuple[dict[str, Any], Any]:
        kernel = inference.nuts(target_acceptance=settings.target_acceptance)
        run = inference.mcmc(
            functools.partial(model, pp), kernel, num_samples=settings.num_samples, progress=False
        )
        posterior = run(jax.random.key(seed), data)
        return posterior.samples, posterior.stats["diverging"]

    return fit, fit


def numpyro_fits(model: Callable, data: dict, settings: Settings) -> tuple[Fit, Fit]:
    """`MCMC.run` compiles on every call, so once warm its kernel runs in one jitted loop."""

    def kernel() -> NUTS:
        bound = functools.partial(model, numpyro, data)
        return NUTS(bound, target_accept_prob=settings.target_acceptance)

    def cold(seed: int) -> tuple[dict[str, Any], Any]:
        mcmc = MCMC(
            kernel(),
            num_warmup=NUMPYRO_WARMUP,
            num_samples=settings.num_samples,
            num_chains=NUM_CHAINS,
            chain_method="parallel",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(True), mcmc.get_extra_fields(True)["diverging"]

    @jax.jit
    def one_chain(key: jax.Array) -> tuple[dict[str, Any], Any]:
        nuts = kernel()

        def step(state: Any, _: None) -> Any:
            state = nuts.sample(state, (), {})
            return state, (state.z, state.diverging)

        start = nuts.init(key, NUMPYRO_WARMUP, None, (), {})
        _, path = jax.lax.scan(step, start, length=NUMPYRO_WARMUP + settings.num_samples)
        z, diverging = jax.tree.map(lambda x: x[NUMPYRO_WARMUP:], path)
        return jax.vmap(lambda one: constrain_fn(nuts.model, (), {}, one, True))(z), diverging

    executable = functools.cache(lambda: one_chain.lower(jax.random.key(0)).compile())

    def warm(seed: int) -> tuple[dict[str, Any], Any]:
        keys, run = list(jax.random.split(jax.random.key(seed), NUM_CHAINS)), executable()
        with ThreadPoolExecutor(NUM_CHAINS) as threads:
            chains = list(threads.map(lambda key: jax.block_until_ready(run(key)), keys))
        return jax.tree.map(lambda *xs: jax.numpy.stack(xs), *chains)

    return cold, warm


def measure(
    library: str, root: Path, posterior: str, settings: Settings, seeds: int
) -> Measurement:
    if library == "numpyro":  # Its parallel chains need a device each.
        jax.config.update("jax_num_cpu_devices", NUM_CHAINS)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    reference = posteriordb.load_reference(root, posterior)
    make_fits = {"probprim": probprim_fits, "numpyro": numpyro_fits}[library]
    cold, warm = make_fits(MODELS[posterior], posteriordb.load_data(root, posterior), settings)
    jax.devices()  # Starting the backend is neither library's work.

    def timed(fit: Fit, seed: int) -> Run:
        start = time.perf_counter()
        samples, diverging = jax.block_until_ready(fit(seed))
        seconds = time.perf_counter() - start
        return Run(seconds, posteriordb.compare(samples, reference), int(diverging.sum()))

    first = timed(cold, 0)
    if warm is not cold:
        warm(0)
    return Measurement(first, [timed(warm, seed) for seed in range(1, seeds + 1)])
