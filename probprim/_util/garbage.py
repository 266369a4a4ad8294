"""Keeps Python's garbage collector out of the way of tracing."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the garbage collector until the block ends.

    A trace keeps most of what it makes, so the collector would search all memory in vain.
    """
    if not gc.isenabled():  # Whoever turned it off, perhaps another thread, turns it on again.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
