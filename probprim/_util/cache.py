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

MAX_ENTRIES = 256

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_entries: collections.OrderedDict = collections.OrderedDict()
_lock = threading.Lock()


class Fingerprint:
    """A large tuple that is hashed only once."""

    def __init__(self, *parts: Hashable):
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self.parts == other.parts)


def lookup(key: Hashable, make: Callable[[], _Value]) -> _Value:
    """The value for `key`, made now if there is none. The least recently used one gives way."""
    key = Fingerprint(key, devices.num_lanes(), *jax.config.values.values())
    with _lock:
        if (entry := _entries.get(key)) is not None:
            _entries.move_to_end(entry[0])
            return entry[1]
    value = make()  # Outside the lock, since making one value looks up others.
    with _lock:
        _entries[key] = (key, value)
        if len(_entries) > MAX_ENTRIES:
            _entries.popitem(last=False)
    return value


def cached(fun: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """Keeps the results of a function that depends on nothing but its hashable arguments."""

    @functools.wraps(fun)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        return lookup((fun, args, tuple(kwargs.items())), lambda: fun(*args, **kwargs))

    return call
