"""Follows a model's data through the calls that would hide them: `np.asarray`, `max` and their kin.

Neither NumPy's converters nor Python's built-ins offer a hook to their argument. So the converters
are wrapped, and a built-in is recognised from its caller's bytecode. Otherwise a mean of
`np.asarray(d.x)` would go unrecorded, and new data would be centred on their own mean.
"""

import contextlib
import dis
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType

from .._util import stack
from .._util.patches import Patch
from .._util.stack import is_library

# By module, the functions that would return a plain object for a proxy.
_CONVERTERS = {
    "numpy": ("array", "asarray", "asanyarray", "ascontiguousarray"),
    "numpy.ma": ("array", "masked_invalid", "masked_where", "masked_equal", "masked_values"),
    "pandas": ("concat", "get_dummies", "merge", "to_datetime", "to_numeric", "to_timedelta"),
}
# The packages whose functions fit something to their data, such as a scale or a design.
FITTING_PACKAGES = ("scipy", "sklearn", "patsy", "formulaic")
_BUILTINS = {"min", "max", "sum", "enumerate"}
_INSTALLED = re.compile(r"(site|dist)-packages")


def keeping_proxies(converted: Callable) -> contextlib.AbstractContextManager:
    """Returns a context in which `np.asarray` is `partial(converted, np.asarray)`, and so on.

    Only this thread sees that, in the user's code and in `FITTING_PACKAGES`. JAX and the other
    libraries still get the function itself.
    """
    return _conversions.applied(converted)


def _is_watched(frame: FrameType) -> bool:
    """Returns whether a frame runs a function of the user's, or of a package that fits data."""
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_installed = is_library(code.co_filename) or _INSTALLED.search(code.co_filename)
    return code.co_name != "<module>" and (package in FITTING_PACKAGES or not is_installed)


def _converter(name: str) -> property:
    """Returns a module's property, which gives watched code a wrapper for the function `name`."""

    def get(module: ModuleType) -> Callable:
        function, converted = vars(module)[name], _conversions.setting
        is_watched = converted is not None and _is_watched(stack.caller())
        return functools.partial(converted, function) if is_watched else function

    return property(get, lambda module, function: vars(module).update({name: function}))


# For each module, a subclass of `ModuleType` that has those properties.
_WATCHED = {
    package: type("module", (ModuleType,), {name: _converter(name) for name in names})
    for package, names in _CONVERTERS.items()
}


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    """Gives each imported module in `_WATCHED` its subclass while the context lasts."""
    modules = [sys.modules[name] for name in _WATCHED if type(sys.modules.get(name)) is ModuleType]
    for module in modules:
        module.__class__ = _WATCHED[module.__name__]
    try:
        yield
    finally:
        for module in modules:
            module.__class__ = ModuleType


_conversions = Patch(_watching)


def builtin_called(frame: FrameType) -> str | None:
    """Returns the name of the built-in reduction that a frame is calling with one argument."""
    names = _BUILTINS.intersection(frame.f_code.co_names).difference(frame.f_globals)
    if not names:
        return None
    run = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti]
    if "CALL" not in run[-1].opname or run[-1].arg != 1:
        return None
    # A call's span in the source begins where the name of its function does.
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in run]
    loaded = (x.argval for x, start in zip(run, starts) if start == starts[-1])
    called = [x for x in loaded if isinstance(x, str)]
    return called[0] if len(called) == 1 and called[0] in names else None
