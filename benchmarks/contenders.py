"""The samplers. Each takes a problem and its data, compiles what it can, and returns a `Fit`."""

import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import hierarchies
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import NUTS, util
from problems import Problem

import probprim as pp
from probprim import inference
from probprim.inference.runtime import machine
from probprim.optimize.blocks import CACHE_BYTES

NUM_CHAINS = 4
NUM_CORES = machine.num_cores()
NUM_SAMPLES = STANS_WARMUP = 1000
SHORTEST_RUN = 100
NUTPIES_WARMUP = {"diag": 400, "low_rank": 800}  # These are its defaults.
STAN_PROGRAMS = Path(__file__).parent / "stan"

# From a seed to the draws by name, the number of gradients and the number of divergences.
Fit = Callable[[int], tuple[dict[str, Any], int, int]]


def probprim(problem: Problem, data: dict) -> Fit:
    model = problem.program(pp)

    def fit(seed: int) -> Any:
        posterior = inference.mcmc(model, progress=False)(jax.random.key(seed), data)
        return (
            posterior.samples,
            posterior.num_gradients,
            np.asarray(posterior.stats["diverging"]).sum(),
        )

    return fit


def _fastest_layout(one_chain: Callable, data: dict) -> Fit:
    outgrows_cache = sum(np.asarray(x).nbytes for x in data.values()) > CACHE_BYTES
    return (_vectorised if outgrows_cache else _on_threads)(one_chain, data)


def _vectorised(one_chain: Callable, data: dict) -> Fit:
    """One pass over the data serves all chains, and XLA divides it between the cores."""

    def whole(seed: int, data: dict) -> Any:
        keys = jax.vmap(jax.random.key)(NUM_CHAINS * seed + jnp.arange(NUM_CHAINS))
        samples, steps, diverging = jax.vmap(one_chain, (0, None))(keys, data)
        return samples, steps.sum(), diverging.sum()

    data = jax.device_put(data)
    program = jax.jit(whole).lower(0, data).compile()
    return lambda seed: jax.device_get(program(seed, data))


def _on_threads(one_chain: Callable, data: dict) -> Fit:
    """One program for a whole chain, and a thread for each core.

    That is faster than NumPyro's `MCMC.run`, cold and warm, and than vectorised chains unless
    the data outgrow the cache.
    """
    # XLA folds small data into the program, to its gain, but takes minutes over large ones.
    large = {name: jnp.asarray(x) for name, x in data.items() if np.size(x) > 50_000}
    small = {name: jnp.asarray(x) if np.ndim(x) else x for name, x in data.items()}
    whole = jax.jit(lambda seed, large: one_chain(jax.random.key(seed), small | large))
    program = whole.lower(0, large).compile()

    def run(seed: int) -> Any:
        return jax.device_get(program(seed, large))

    def fit(seed: int) -> Any:
        with ThreadPoolExecutor(NUM_CORES) as threads:
            chains = threads.map(run, range(NUM_CHAINS * seed, NUM_CHAINS * (seed + 1)))
        samples, steps, diverging = jax.tree.map(lambda *xs: np.stack(xs), *chains)
        return samples, steps.sum(), diverging.sum()

    return fit


def numpyro_nuts(problem: Problem, data: dict, dense: bool) -> Fit:
    return _fastest_layout(numpyro_chain(problem, dense), data)


def _lengths(problem: Problem, usual_warmup: int = STANS_WARMUP) -> list[int]:
    """Returns a peer's iterations of warm-up, and its draws."""
    return [
        max(round(problem.share_for_peers * x), SHORTEST_RUN) for x in (usual_warmup, NUM_SAMPLES)
    ]


def numpyro_chain(problem: Problem, dense: bool) -> Callable:
    num_warmup, num_samples = _lengths(problem)

    def one_chain(key: jax.Array, data: dict) -> Any:
        model = functools.partial(problem.program(numpyro), data)
        nuts = NUTS(model, dense_mass=dense)

        def step(state: Any, _: None) -> Any:
            state = nuts.sample(state, (), {})
            return state, (state.z, state.num_steps, state.diverging)

        start = nuts.init(key, num_warmup, None, (), {})
        _, (z, steps, diverging) = jax.lax.scan(step, start, length=num_warmup + num_samples)
        z, diverging = jax.tree.map(lambda x: x[num_warmup:], (z, diverging))
        samples = jax.vmap(lambda one: util.constrain_fn(model, (), {}, one, True))(z)
        return samples, steps, diverging

    return one_chain


def blackjax_nuts(problem: Problem, data: dict, dense: bool) -> Fit:
    """BlackJAX has no language for models, so NumPyro makes the density."""
    import blackjax

    num_warmup, num_samples = _lengths(problem)

    def one_chain(key: jax.Array, data: dict) -> Any:
        model = functools.partial(problem.program(numpyro), data)
        start_key, warmup_key, key = jax.random.split(key, 3)
        start, potential, *_ = util.initialize_model(start_key, model)
        warmup = blackjax.window_adaptation(
            blackjax.nuts,
            lambda z: -potential(z),
            is_mass_matrix_diagonal=not dense,
            adaptation_info_fn=lambda state, info, adaptation: info.num_integration_steps,
        )
        (state, tuned), warmup_steps = warmup.run(warmup_key, start.z, num_warmup)
        nuts = blackjax.nuts(lambda z: -potential(z), **tuned)

        def step(state: Any, key: jax.Array) -> Any:
            state, info = nuts.step(key, state)
            return state, (state.position, info.num_integration_steps, info.is_divergent)

        keys = jax.random.split(key, num_samples)
        _, (z, steps, diverging) = jax.lax.scan(step, state, keys)
        samples = jax.vmap(lambda one: util.constrain_fn(model, (), {}, one, True))(z)
        return samples, steps.sum() + warmup_steps.sum(), diverging

    return _fastest_layout(one_chain, data)


def nutpie_nuts(problem: Problem, data: dict, adaptation: str) -> Fit:
    import nutpie
    import pymc
    import pymc_hierarchies
    import pymc_models
    import threadpoolctl

    with pymc.Model() as model:
        if problem.form is None:
            getattr(pymc_models, problem.model)(data)
        else:
            form = getattr(pymc_hierarchies, problem.form.__name__)()
            getattr(pymc_hierarchies, problem.model)(form, data)
    program = nutpie.compile_pymc_model(model)
    # With more threads than cores, a product with a large matrix takes nearly twice as long.
    threadpoolctl.threadpool_limits(max(1, NUM_CORES // NUM_CHAINS), "blas")
    num_warmup, num_samples = _lengths(problem, NUTPIES_WARMUP[adaptation])

    def fit(seed: int) -> Any:
        run = nutpie.sample(
            program,
            tune=num_warmup,
            draws=num_samples,
            chains=NUM_CHAINS,
            cores=NUM_CORES,
            seed=seed + 1,
            adaptation=adaptation,
            progress_bar=False,
        )
        steps = run.sample_stats.n_steps.sum() + run.warmup_sample_stats.n_steps.sum()
        samples = {name: x.values for name, x in run.posterior.data_vars.items()}
        return samples, steps, run.sample_stats.diverging.sum()

    return fit


def _stan_file(problem: Problem) -> Path:
    return STAN_PROGRAMS / ("hard" if problem.form else "") / f"{problem.model}.stan"


def _stan_code(problem: Problem) -> str:
    """A hard posterior is centred by a second file if it has one, or else by losing its offsets."""
    file = _stan_file(problem)
    if problem.form is not hierarchies.Vectorised:
        return file.read_text()
    centred = file.with_stem(f"{file.stem}_centred")
    return re.sub(r"<offset=.*?>", "", (centred if centred.exists() else file).read_text())


def stanli_nuts(problem: Problem, data: dict) -> Fit:
    """Stan lets no latent share a name with data, so such a latent gets the suffix `_effects`."""
    import stanli

    model = stanli.Model(stan_code=_stan_code(problem), data=data)
    num_warmup, num_samples = _lengths(problem)

    def fit(seed: int) -> Any:
        run = model.sample(
            chains=NUM_CHAINS,
            seed=seed + 1,
            warmup=num_warmup,
            samples=num_samples,
            save_warmup=True,
            refresh=0,
        )
        samples = {
            name.removesuffix("_effects"): run.draws(name)[:, num_warmup:] for name in run.variables
        }
        diverging = run["divergent__"].reshape(NUM_CHAINS, -1)[:, num_warmup:]
        return samples, run["n_leapfrog__"].sum(), diverging.sum()

    return fit


class Contender(NamedTuple):
    prepare: Callable[[Problem, dict], Fit]
    packages: tuple[str, ...]  # The first is the library.
    # A setting other than the library's default runs only on the easy posteriors.
    is_variant: bool = False
    is_dense: bool = False

    @property
    def is_peer(self) -> bool:
        return self.packages[0] != "probprim"

    def suits(self, problem: Problem) -> bool:
        if self.prepare is stanli_nuts:
            return _stan_file(problem).exists()
        if self.is_variant and problem.form:
            return False
        return problem.suits_dense_metric or not self.is_dense


_with = functools.partial
CONTENDERS = {
    "probprim": Contender(probprim, ("probprim",)),
    "stanli": Contender(stanli_nuts, ("stanli",)),
    "NumPyro": Contender(_with(numpyro_nuts, dense=False), ("numpyro",)),
    "NumPyro dense": Contender(_with(numpyro_nuts, dense=True), ("numpyro",), True, True),
    "BlackJAX": Contender(_with(blackjax_nuts, dense=False), ("blackjax",)),
    "BlackJAX dense": Contender(_with(blackjax_nuts, dense=True), ("blackjax",), True, True),
    "nutpie": Contender(_with(nutpie_nuts, adaptation="diag"), ("nutpie", "pymc")),
    "nutpie low-rank": Contender(
        _with(nutpie_nuts, adaptation="low_rank"), ("nutpie", "pymc"), True
    ),
}
