"""Checks a device, and then times vectorised chains and variational fits beside NumPyro's.

make gpu

It needs only JAX, NumPyro and Optax, and makes its own data. What matters most runs first, each row
is saved when it is known, and it stops at a limit of time.
"""

import argparse
import functools
import itertools
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import agreement
import gpu_checks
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
from results import figure, record

import probprim as pp
from probprim import inference
from probprim._util import cache, devices
from probprim._util.points import Points
from probprim.inference.results.pointwise import pointwise
from probprim.inference.results.summary import summarize
from probprim.inference.runtime import gpus, machine

NUM_SAMPLES, BATCH, _REPEATS = 1000, 1000, 20
KEY, DEVICE = jax.random.key(1), jax.devices()[0].device_kind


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
    # The length of warm-up is no part of the program, so a short one compiles it.
    inference.mcmc(model, kernel(), devices=devices, num_warmup=100, **options)(KEY, data)
    fit = inference.mcmc(model, kernel(), devices=devices, **options)
    return lambda key: fit(key, data)


def theirs(problem: Problem, num_chains: int) -> Callable:
    """Its vectorised NUTS, in one program so that it is compiled once."""
    data = {name: jnp.asarray(x) if np.ndim(x) else x for name, x in problem.source().items()}
    chains = jax.vmap(lambda key: numpyro_chain(problem, dense=False)(key, data)[0])
    return jax.jit(lambda key: chains(jax.random.split(key, num_chains))).lower(KEY).compile()


def timed(fun: Callable, *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(fun(*args))
    return time.perf_counter() - start, result


@functools.cache
def peer(num_chains: int, name: str, bits: int) -> tuple[float, agreement.Moments]:
    seconds, samples = timed(theirs(PROBLEMS[name], num_chains), KEY)
    return seconds, agreement.moments(samples)


def race(kernel: Callable, num_chains: int, name: str, bits: int) -> None:
    with jax.enable_x64(bits == 64):
        seconds, posterior = timed(ours(kernel, PROBLEMS[name], num_chains), KEY)
        peers_seconds, reference = peer(num_chains, name, bits)
    found = agreement.moments(posterior.samples)
    speeds = found.ess / seconds, reference.ess / peers_seconds
    verdict = f"R-hat {found.r_hat:.3f}, z {agreement.worst_z(found, reference):.1f}"
    case = [DEVICE, f"{num_chains:,}", name, f"float{bits}", f"`{kernel.__name__}`"]
    row = [*case, *map(figure, (*speeds, speeds[0] / speeds[1])), verdict]
    header = ["Device", "Chains", "Model", "Precision", "Kernel", "ESS/s", "NumPyro's", "Gain"]
    record("vectorised", [*header, "Agreement"], [row], keys=5)


def after_sampling(num_chains: int) -> None:
    """On 50 rows, so that the pointwise log likelihood of every draw fits in memory."""
    problem = Problem("logistic", functools.partial(logistic_data, 50, 25))
    sampling, posterior = timed(ours(inference.nuts, problem, num_chains), KEY)
    model = functools.partial(models.logistic, pp, problem.source())
    works = (
        lambda: summarize(posterior.samples, posterior.active, 0),
        lambda: pointwise(model, dict(posterior.samples), ("y",), Points()),
    )
    seconds = [sampling, *([timed(work)[0] for _ in range(2)][1] for work in works)]
    row = [DEVICE, f"{num_chains:,}", *map(figure, seconds)]
    header = ["Device", "Chains", "Sampling, s", "Summary, s", "Pointwise log likelihood, s"]
    record("after_sampling", header, [row], keys=2)


def cost_of_options(num_chains: int) -> None:
    """The time of a run without each of the options that probprim gives the GPU's compiler."""

    def row(left_out: str) -> list[str]:
        options = {name: x for name, x in gpus.FOR_NVIDIA.items() if name != left_out}
        with mock.patch.object(gpus, "FOR_NVIDIA", options), mock.patch.dict(cache._entries):
            cache._entries.clear()
            fit = inference.mcmc(gpu_checks.groups, num_chains=num_chains, num_samples=100)
            runs = [timed(fit, KEY, gpu_checks.GROUP, gpu_checks.Y - 12)[0] for _ in range(2)]
        return [DEVICE, left_out, figure(runs[1])]

    names = ["none", "xla_gpu_exclude_nondeterministic_ops", "xla_gpu_enable_command_buffer"]
    record("gpu_options", ["Device", "Option left out", "Seconds"], map(row, names), keys=2)


def gradients() -> Iterator[list[str]]:
    """Yields the microseconds of all the chains' gradients, in a loop on the device."""

    def repeated(target: pp.Target, xs: jax.Array) -> jax.Array:
        slopes = jax.vmap(jax.grad(target.log_density))
        return jax.lax.fori_loop(0, _REPEATS, lambda _, xs: xs + 1e-9 * slopes(xs), xs)

    def started(name: str, count: int, changes: dict) -> tuple[Future, tuple]:
        with devices.exact_products(), devices.in_lanes(count):
            cache._entries.clear()
            target = gpu_checks.as_sampled(name)
            args = target, jnp.zeros((count, target.size))
            lowered = jax.jit(repeated).lower(*args)
        return compilers.submit(lowered.compile, gpus.compiler_options() | changes), args

    def microseconds(program: Future, args: tuple) -> str:
        return figure(min(timed(program.result(), *args)[0] for _ in range(3)) * 1e6 / _REPEATS)

    cases = list(itertools.product(gpu_checks.GRADIENTS, (4, 1024)))
    atomic = {"xla_gpu_exclude_nondeterministic_ops": False} if devices.is_nvidia() else {}
    with ThreadPoolExecutor() as compilers:
        columns = [[started(*case, {}) for case in cases]]
        with gpu_checks.plainly():
            columns += [[started(*case, changes) for case in cases] for changes in ({}, atomic)]
    for (name, count), *each in zip(cases, *columns):
        yield [DEVICE, name, f"{count:,}", *itertools.starmap(microseconds, each)]


def time_gradients() -> None:
    header = ["Device", "Gradient", "Chains", "µs", "Plain", "Plain, with atomic sums"]
    record("gpu_gradients", header, gradients(), keys=3)


def short_chains(num_chains: int, name: str) -> None:
    """Times ten draws of each chain once compiled, with the default warm-up and with a full one."""
    model, data = (
        functools.partial(getattr(models, PROBLEMS[name].model), pp),
        PROBLEMS[name].source(),
    )

    def cells(num_warmup: int | None) -> list[str]:
        options = {"num_chains": num_chains, "num_samples": 10, "num_warmup": num_warmup}
        fit = inference.mcmc(model, inference.mams(), progress=False, **options)
        (first, _), (seconds, posterior) = (timed(fit, KEY, data) for _ in range(2))
        return [figure(posterior.num_gradients / num_chains), figure(seconds), figure(first)]

    header = ["Device", "Model", "Warm-up", "Gradients", "Seconds", "With compiling"]
    rows = ([DEVICE, name, str(x or "default"), *cells(x)] for x in (None, 400))
    record("gpu_short_chains", header, rows, keys=3)


def our_rows(x: Any, y: Any) -> None:
    beta = pp.sample("beta", dist.Normal(), sample_shape=x.shape[1])
    pp.plate("rows", lambda x, y: pp.sample("y", dist.Bernoulli(logits=x @ beta), obs=y))(x, y)


def their_rows(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal().expand(x.shape[1:]).to_event())
    with numpyro.plate("rows", len(y), subsample_size=BATCH) as rows:
        numpyro.sample("y", dist.Bernoulli(logits=x[rows] @ beta), obs=y[rows])


def variational_rows(num_steps: int, num_rows: int) -> Iterator[list[str]]:
    """Steps a second once compiled, and the ELBO over the last tenth of the steps."""

    def svi(model: Callable, make_guide: Callable, num_draws: int) -> Callable:
        def run(key: jax.Array, *data: Any) -> jax.Array:
            fit = SVI(model, make_guide(model), Adam(0.005), Trace_ELBO(num_draws))
            start = fit.init(key, *data)
            _, losses = jax.lax.scan(lambda x, _: fit.update(x, *data), start, length=num_steps)
            return losses

        return jax.jit(run)

    def vi(model: Callable, guide: Any, num_draws: int, **options: Any) -> Callable:
        objective = inference.elbo(num_draws)
        fit = inference.vi(model, guide, objective=objective, num_steps=num_steps, **options)
        return lambda key, *data: fit(key, *data).losses

    def row(name: str, *fits: Callable, data: tuple = ()) -> list[str]:
        runs = [[timed(fit, KEY, *data) for _ in range(2)][1] for fit in fits]
        rates = [num_steps / seconds for seconds, _ in runs]
        elbos = [f"{-np.mean(losses[-num_steps // 10 :]):.2f}" for _, losses in runs]
        return [DEVICE, name, *map(figure, (*rates, rates[0] / rates[1])), ", ".join(elbos)]

    yield row(
        f"{BATCH:,} of {num_rows:,} rows",
        vi(our_rows, None, 16, batch_size={"rows": BATCH}),
        svi(their_rows, autoguide.AutoMultivariateNormal, 16),
        data=jax.device_put(tuple(logistic_data(num_rows, 25).values())),
    )
    yield row(
        "A funnel, by a flow",
        vi(functools.partial(models.funnel, pp), inference.flow(), 1024, reparameterize=False),
        svi(functools.partial(models.funnel, numpyro), autoguide.AutoIAFNormal, 1024),
    )


def variational(num_steps: int, num_rows: int) -> None:
    header = ["Device", "Fit", "Steps/s", "NumPyro's", "Gain", "ELBOs"]
    record("vi_steps", header, variational_rows(num_steps, num_rows), keys=2)


def check(name: str, passes: Callable[[], bool]) -> None:
    is_right = passes()
    record(
        "checks", ["Device", "Check", "Result"], [[DEVICE, name, "ok" if is_right else "WRONG"]], 2
    )
    if not is_right:
        raise AssertionError(f"The check of {name} failed.")


def jobs(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each with the name of its part, in the order of importance."""
    many, bind = options.chains, functools.partial
    for name, passes in gpu_checks.checks(many).items():
        yield "checks", bind(check, name, passes)
    for name in options.problems:
        yield "nuts", bind(race, inference.nuts, many, name, 32)
    yield "vi", bind(variational, options.steps, options.rows)
    yield "gradients", time_gradients
    for name in options.problems:
        yield "short", bind(short_chains, many, name)
    yield "diagnostics", bind(after_sampling, many)
    yield "options", bind(cost_of_options, many)
    for kernel, name in itertools.product((inference.chees, inference.mams), options.problems):
        yield "ensembles", bind(race, kernel, many, name, 32)
    for (count, bits), name in itertools.product(((4, 32), (many, 64)), options.problems):
        yield "others", bind(race, inference.nuts, count, name, bits)


def main() -> None:
    parts = ["checks", "nuts", "vi", "gradients", "short"]
    parts += ["diagnostics", "options", "ensembles", "others"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--chains", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3000, help="of each variational fit")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the minibatched model")
    parser.add_argument("--limit", type=float, default=460, help="seconds for the whole")
    options, failures = parser.parse_args(), []
    warnings.simplefilter("ignore")
    print(f"JAX {jax.__version__} on {DEVICE}")

    def work() -> None:
        for part, job in jobs(options):
            try:
                if part in options.only:
                    job()
            except Exception:  # Time on a device is short, so the later jobs still run.
                traceback.print_exc()
                failures.append(part)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(options.limit)
    print("Stopped at the limit." if worker.is_alive() else "Done.", f"Failures: {failures}.")
    sys.stdout.flush()
    os._exit(bool(failures))  # A usual exit would wait for the program that is running.


if __name__ == "__main__":
    main()
