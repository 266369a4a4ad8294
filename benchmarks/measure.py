"""One contender on one problem, in a process of its own, so that the first fit is really cold."""

import contextlib
import importlib
import logging
import logging.handlers
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import agreement
import hierarchies
import jax
import posteriordb
from contenders import CONTENDERS
from problems import EVERY_PROBLEM

import probprim as pp

# No further seed is started once three runs have taken this long, or fewer 40 times as long.
ENOUGH_SECONDS = 3
# A first fit that takes this long stands for a warm one, compilation and all, and is not repeated.
LONG_SECONDS = 100
# A first fit that takes less than this is timed in several processes.
QUICK_SECONDS = 3
# The compiler's log has this name for the sampler's loop.
LOOP = "advance"


@contextlib.contextmanager
def importing_from(checkout: Path | None) -> Iterator[None]:
    """A process that is started meanwhile gets its probprim from that checkout, if one is given."""
    usual = sys.path
    sys.path = [str(checkout), *usual] if checkout else usual
    try:
        yield
    finally:
        sys.path = usual


def is_quick(record: dict) -> bool:
    return record.get("cold", QUICK_SECONDS) < QUICK_SECONDS


def in_new_process(problem: str, contender: str, root: Path, seeds: range, limit: float) -> dict:
    """The record of a measurement. If a run takes over `limit` seconds, of the runs before it."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    record: dict[str, Any] = {"problem": problem, "contender": contender, "runs": []}
    with tempfile.TemporaryDirectory() as cache:
        args = (problem, contender, root, seeds, cache, sender)
        process = context.Process(target=_measure, args=args, daemon=True)
        process.start()
        sender.close()
        deadline = time.perf_counter() + limit
        try:
            while time.perf_counter() < deadline:
                if receiver.poll(1):
                    record, deadline = record | receiver.recv(), time.perf_counter() + limit
            record["failure"] = f"over {limit:.0f} s"
        except EOFError:
            process.join()
            if process.exitcode:
                record["failure"] = "failed"
        process.kill()
    return record


def peak_megabytes() -> float:
    """Returns the peak of this process's resident memory."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, `ru_maxrss` would start from the peak of the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def _measure(name: str, who: str, root: Path, seeds: range, cache: str, sender: Connection) -> None:
    problem, contender = EVERY_PROBLEM[name], CONTENDERS[who]
    # Nobody starts with compiled code on disk.
    os.environ |= {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    data = problem.data(root)
    for package in contender.packages:  # Importing and starting JAX are nobody's work.
        importlib.import_module(package)
    jax.devices()
    fallbacks, logger = (
        logging.handlers.BufferingHandler(1000),
        logging.getLogger("probprim.compiler"),
    )
    logger.addHandler(fallbacks)
    logger.setLevel(logging.INFO)
    sender.send({"is_peer": contender.is_peer})  # The limit starts anew with each message.

    start = time.perf_counter()
    fit = contender.prepare(problem, data)
    preparation, runs, spent = time.perf_counter() - start, [], 0.0
    for seed in seeds:
        start = time.perf_counter()
        samples, gradients, divergences = jax.block_until_ready(fit(seed))
        seconds = time.perf_counter() - start
        if not runs:
            sender.send({"cold": preparation + seconds, "megabytes": peak_megabytes()})
            sender.send({"loop_is_xlas": any(x.args[0] == LOOP for x in fallbacks.buffer)})
            sites = reported(name, root, data)
        runs.append(
            {
                "seconds": seconds,
                # A peer's program is ready before its first fit, while probprim's is not.
                "is_warm": bool(runs) or contender.is_peer or seconds > LONG_SECONDS,
                "gradients": int(gradients),
                "divergences": int(divergences),
                "moments": agreement.moments({site: samples[site] for site in sites}),
            }
        )
        sender.send({"runs": runs})
        spent += seconds
        if spent > ENOUGH_SECONDS * (1 if len(runs) >= 3 else 40) and runs[-1]["is_warm"]:
            break


def reported(name: str, root: Path, data: dict) -> list[str]:
    """What the reference has, or else all the latents."""
    problem = EVERY_PROBLEM[name]
    if problem.has_reference_draws:
        return list(posteriordb.load_reference(root, problem.source))
    written = problem._replace(form=problem.form and hierarchies.Centred)
    return list(pp.unconstrain(written.program(pp))(data).slices)
