"""Changes another library for the threads that ask, and restores it when the last has finished."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Patch:
    """A change to global state that all threads share, with a setting that each has for itself.

    `installed()` returns a context manager that makes the change and undoes it. The patched code
    reads `setting`, and must behave as the original does in a thread where that is None.
    """

    def __init__(self, installed: Callable[[], contextlib.AbstractContextManager]):
        self._installed = installed
        self._setting: contextvars.ContextVar[Any] = contextvars.ContextVar("setting", default=None)
        self._lock = threading.Lock()
        self._num_users = 0
        self._undo = contextlib.ExitStack()

    @property
    def setting(self) -> Any:
        return self._setting.get()

    @contextlib.contextmanager
    def applied(self, setting: Any = True) -> Iterator[None]:
        """Keeps the change installed, with this thread's `setting`, until the block ends."""
        with self._lock:
            if not self._num_users:
                self._undo.enter_context(self._installed())
            self._num_users += 1
        token = self._setting.set(setting)
        try:
            yield
        finally:
            self._setting.reset(token)
            with self._lock:
                self._num_users -= 1
                if not self._num_users:
                    self._undo.close()
