"""A progress bar, and the pace at which a run reports to it."""

import sys
import time
from typing import ClassVar

import jax
from tqdm import tqdm

# All these numbers are round choices. More frequent reports would cost more calls from the host,
# and rarer ones would make the bar jerky.
_SECONDS_BETWEEN_REPORTS = 0.5
# The steps between reports before their speed is known, and in a run of several processes.
_FIRST_STRIDE, _STRIDE_OF_PROCESSES = 10, 100
# The seconds before a bar appears.
_DELAY = 0.5
# The width of the bar in a notebook, which has no terminal to ask.
_NOTEBOOK_COLUMNS = 90
_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}] {desc}"


class Progress:
    """A progress bar that also sets the pace of a run.

    Its `stride` is the number of steps to run next, for about two reports a second.
    """

    # A fit inside `compare`, say, shows no bar of its own. A notebook cannot draw two.
    _open: ClassVar[set["Progress"]] = set()

    def __init__(self, done: int, total: int, shown: bool | None, rate: float | None):
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        if shown is None and not self._open:
            shown = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._bar = tqdm(
            initial=done,
            total=total,
            disable=not shown,
            delay=_DELAY,  # A quick run ends before its bar would appear.
            leave=False,
            miniters=0,
            bar_format=_FORMAT,
            # Text needs no widget extension. A notebook would show stderr in red.
            file=sys.stdout if in_notebook else sys.stderr,
            ncols=_NOTEBOOK_COLUMNS if in_notebook else None,
        )
        self.done, self.stride, self._time = done, _stride(rate), time.perf_counter()

    def __enter__(self) -> "Progress":
        self._open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.discard(self)
        self._bar.close()

    def report(self, done: int, phase: str) -> None:
        """Shows that `done` steps are made, and sets `stride` from the speed of the latest."""
        now = time.perf_counter()
        if done > self.done:
            self.stride = _stride((done - self.done) / max(now - self._time, 1e-6))
        self._bar.set_description_str(phase, refresh=False)
        self._bar.update(done - self.done)
        self.done, self._time = done, now


def _stride(rate: float | None) -> int:
    """Returns the steps between reports, at a `rate` in steps a second, which may be unknown."""
    # Processes must all stop at the same iterations, so their clocks have no say.
    if jax.process_count() > 1:
        return _STRIDE_OF_PROCESSES
    return _FIRST_STRIDE if rate is None else max(1, int(rate * _SECONDS_BETWEEN_REPORTS))
