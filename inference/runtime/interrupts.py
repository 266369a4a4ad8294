"""Holds back an interrupt while the only copy of a run's state is inside a running program."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class _Held:
    """A handler of SIGINT that only notes the signal, and keeps the `usual` one for later."""

    usual: Callable
    has_come: bool = False

    def __call__(self, *_: Any) -> None:
        self.has_come = True


def hold() -> None:
    """Holds back any interrupt until the `stretch` that this is called in ends."""
    if callable(usual := _handler()) and not isinstance(usual, _Held):
        signal.signal(signal.SIGINT, _Held(usual))


@contextlib.contextmanager
def stretch() -> Iterator[None]:
    """Marks some work at whose end the usual handler returns, and gets any held interrupt."""
    try:
        yield
    finally:
        if isinstance(held := _handler(), _Held):
            signal.signal(signal.SIGINT, held.usual)
            if held.has_come:
                signal.raise_signal(signal.SIGINT)


def _handler() -> Any:
    """Returns the handler of SIGINT, or None in other threads than the main one.

    Only the main thread is ever interrupted.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None
