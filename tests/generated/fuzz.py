"""Tries the properties on fresh cases for a given time, and prints each failure once it is shrunk.

`make fuzz MINUTES=30` runs this file. Each round has a process of its own, so the memory that JAX's
caches take is given back, and a crash ends only that round.
"""

import argparse
import collections
import concurrent.futures
import gc
import multiprocessing
import random
import sys
import time

import jax

from .cases import PROPERTIES
from .search import search

# A round tries this many times as many cases as the seeded run does.
_ROUND = 4


def _round(names, seed, deadline, known):
    # Tracing and compiling take nearly all the time, so these settings are those of the tests.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
    counts = collections.Counter()
    for name in random.Random(seed).sample(names, len(names)):
        if time.time() < deadline:
            found = search(name, seed, _ROUND * PROPERTIES[name].examples, deadline, known)
            counts.update(found.counts)
            for failure in found.failures:
                print(f"\n{failure}", flush=True)
    return counts, known


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30.0)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="the first one")
    parser.add_argument("--only", nargs="+", choices=PROPERTIES, default=list(PROPERTIES))
    options = parser.parse_args()
    deadline, seed = time.time() + 60 * options.minutes, options.seed
    counts, known = collections.Counter(passed=0, refused=0, failed=0), set()
    while time.time() < deadline:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            try:
                more, known = pool.submit(_round, options.only, seed, deadline, known).result()
            except concurrent.futures.BrokenExecutor:
                more = {"crashed": 1}
        counts.update(more)
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        print(f"After the round with seed {seed}: {totals}.", flush=True)
        seed += 1
    sys.exit(1 if counts["failed"] or counts["crashed"] else 0)


if __name__ == "__main__":
    main()
