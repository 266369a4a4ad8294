"""A progress bar, and the pace at which a run reports to it."""

import sys
import time

import jax
from tqdm import tqdm

_SECONDS_BETWEEN_REPORTS = 0.5
_FIRST_STRIDE = 100
_DELAY = 0.5


class Progress:
    """Says how far to run next, so that the host hears from the chains about twice a second."""

    def __init__(self, done: int, total: int, shown: bool | None, rate: float | None):
        if shown is None:
            shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        # A quick run ends before its bar would appear.
        self._bar = tqdm(initial=done, total=total, disable=not shown, delay=_DELAY, leave=False)
        self._done, self._stride, self._time = done, _stride(rate), time.perf_counter()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    @property
    def next_stop(self) -> int:
        return min(self._done + self._stride, self._bar.total)

    def report(self, done: int, phase: str) -> None:
        now = time.perf_counter()
        rate = (done - self._done) / max(now - self._time, 1e-6)
        self._stride = _stride(rate)
        self._bar.set_description(phase, refresh=False)
        self._bar.update(done - self._done)
        self._done, self._time = done, now


def _stride(rate: float | None) -> int:
    # Processes must all stop at the same iterations, so their clocks have no say.
    if rate is None or jax.process_count() > 1:
        return _FIRST_STRIDE
    return max(10, int(rate * _SECONDS_BETWEEN_REPORTS))
