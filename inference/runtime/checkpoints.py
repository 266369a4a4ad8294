"""When a run writes itself to a file."""

import os
import sys
import time
from typing import Any

import jax

from probprim._util.errors import usage_error, warn

from . import arguments, executors

# The least time between writes, and the largest share of a run that writing may take. They are
# round choices, between the work that a crash loses and the time that writing costs.
_SECONDS_BETWEEN_WRITES = 30.0
_LARGEST_SHARE_OF_TIME = 0.05
# The iterations between writes in a run of several processes, which is a round choice too. They
# must all write at the same iterations, so their clocks have no say.
_ITERATIONS_OF_PROCESSES = 500


class Checkpoints:
    """The schedule on which a run is saved: each `every` iterations, or else by the clock.

    Without a path, nothing is ever due.
    """

    def __init__(self, path: Any, every: int | None):
        self._path = None if path is None else arguments.path("checkpoint", path)
        self._every = None if every is None else arguments.count("checkpoint_every", every)
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES
        if self._path is None:
            if every is not None:
                raise usage_error("checkpoint_every needs a file.", "Pass checkpoint=path.")
            return
        executors.require_host(
            "a run under jit or vmap cannot write checkpoints.",
            "Call it directly, which compiles it too, or save its result afterwards.",
        )
        folder = os.path.dirname(os.path.realpath(self._path))
        if os.path.isdir(self._path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise usage_error(
                f"the checkpoint {self._path!r} cannot be written.",
                "Name a file in a folder that exists, and that you may write to.",
            )
        if every is None and jax.process_count() > 1:
            self._every = _ITERATIONS_OF_PROCESSES

    def next_stop(self, done: int) -> int:
        """Returns the first iteration after `done` at which the run must stop for a write."""
        return (done // self._every + 1) * self._every if self._every else sys.maxsize

    def is_due(self, start: int, stop: int) -> bool:
        """Returns whether to write now, after the iterations from `start` to `stop`."""
        if self._every:
            return stop >= self.next_stop(start)
        return self._path is not None and time.monotonic() >= self._due

    def write(self, result: Any) -> None:
        """Saves the result, if there is a path and this is the first process."""
        if self._path is None or jax.process_index():
            return
        start = time.monotonic()
        try:
            result.save(self._path)
        except OSError as error:  # A full disk must not end the run.
            warn(f"The checkpoint could not be written: {error}. Save the result elsewhere.")
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_WRITES, (now - start) / _LARGEST_SHARE_OF_TIME)
