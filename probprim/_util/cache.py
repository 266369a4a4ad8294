"""The one cache, for compiled code and for what is worked out from a program's structure.

A key must cover all that its value depends on. JAX's settings are added here, and a function of
the user's enters a key by its fingerprint. Values hold no data, so the cache keeps none alive.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

from . import devices

# The most values that the cache holds, a round choice. With fewer, a notebook that alternates
# between models compiles them again. With more, old executables keep their memory for longer.
MAX_ENTRIES = 256

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_entries: collections.OrderedDict = collections.OrderedDict()
_lock = threading.Lock()


class Fingerprint:
    """A large tuple that is hashed only once, for use as a key."""

    def __init__(self, *parts: Hashable):
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self.parts == other.parts)


def lookup(key: Hashable, make: Callable[[], _Value]) -> _Value:
    """Returns the value for `key`, and calls `make` for it if the cache has none.

    When the cache is full, the least recently used value is dropped.
    """
    key = Fingerprint(key, devices.num_lanes(), *jax.config.values.values())
    with _lock:
        entry = _entries.get(key)
        if entry is not None:
            stored_key, value = entry
            _entries.move_to_end(stored_key)  # That very object is found with no long comparison.
            return value
    value = make()  # Outside the lock, since making one value looks up others.
    with _lock:
        _entries[key] = (key, value)
        if len(_entries) > MAX_ENTRIES:
            _entries.popitem(last=False)
    return value


def cached(fun: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """Wraps a function so that its results are kept in the cache.

    The function must depend on nothing but its arguments, which must be hashable.
    """

    @functools.wraps(fun)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        return lookup((fun, args, tuple(kwargs.items())), lambda: fun(*args, **kwargs))

    return call
