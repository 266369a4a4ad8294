"""What it costs to watch a run: the bar's share of the time, and the delay after an interrupt.

python benchmarks/watching.py
"""

import contextlib
import functools
import io
import signal
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import numpyro.distributions as dist
from results import record

import probprim as pp
from probprim import inference
from probprim.inference.runtime import progress

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def logistic(x: Any, y: Any) -> None:
    weights = pp.sample("weights", dist.Normal(), sample_shape=x.shape[1])
    pp.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return RNG.normal(size=(rows, 10)), RNG.integers(2, size=rows)


def seconds(fun: Callable[[], Any]) -> float:
    with contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        jax.block_until_ready(fun())
        return time.perf_counter() - start


def cost_of_bar(name: str, method: Callable, rows: int, repeats: int, **options: Any) -> None:
    """Against no bar and no stops for it. Runs take turns, since a machine's speed drifts."""
    arguments = (KEY, *data(rows))

    def watched() -> Any:
        return method(logistic, progress=True, **options)(*arguments)

    def unwatched() -> Any:
        with mock.patch.object(progress, "_stride", lambda rate: 10**9):
            return method(logistic, progress=False, **options)(*arguments)

    seconds(watched)
    pairs = [(seconds(watched), seconds(unwatched)) for _ in range(repeats)]
    ratio = statistics.median(a / b for a, b in pairs)
    record("watching", ["Run", "Time with the bar"], [[f"{name}, {rows:,} rows", f"{ratio:.2f}"]])


def seconds_after_signal(run: Callable[[], Any], wait: float) -> float:
    """The signal is real, and comes `wait` seconds after the run's first steps."""
    report, sent = progress.Progress.report, []

    def send() -> None:
        sent.append(time.perf_counter())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def noted(self: Any, done: int, phase: str) -> None:
        report(self, done, phase)
        if done and timer.ident is None:
            timer.start()

    timer = threading.Timer(wait, send)
    with mock.patch.object(progress.Progress, "report", noted):
        jax.block_until_ready(run())
    return time.perf_counter() - sent[0]


def delay_of_interrupt(name: str, method: Callable, rows: int, **options: Any) -> None:
    run = functools.partial(method(logistic, progress=False, **options), KEY, *data(rows))
    delay = max(seconds_after_signal(run, wait) for wait in (0.1, 0.7, 2.3))
    record("watching", ["Run", "Delay, s"], [[f"{name}, {rows:,} rows", f"{delay:.2f}"]])


if __name__ == "__main__":
    warnings.simplefilter("ignore", inference.InferenceWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cost_of_bar("NUTS", inference.mcmc, 50, 101)
    cost_of_bar("NUTS", inference.mcmc, 3000, 9)
    cost_of_bar("VI", inference.vi, 50, 9, num_steps=10_000)
    long = {"num_samples": 10**5}
    for rows in (3000, 200_000):
        delay_of_interrupt("NUTS", inference.mcmc, rows, **long)
    delay_of_interrupt(
        "ChEES", inference.mcmc, 3000, kernel=inference.chees(), num_chains=32, **long
    )
    delay_of_interrupt("VI", inference.vi, 50_000, num_steps=10**5)
