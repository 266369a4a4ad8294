"""Chooses the compiler for each of the library's own programs, before anything of it runs."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax

from .._util import compat, devices
from .._util.errors import usage_error
from .._util.garbage import uncollected
from .errors import Unsupported
from .executable import Executable

Choice = Literal["auto", "xla", "native"]
# The most elements in any array of a native program. With a larger array XLA is faster, since it
# divides the work between cores and stores less of it. The value is a round choice, and a lower one
# would make more programs wait for XLA's compiler.
MOST_ELEMENTS = 2**22

_choice: contextvars.ContextVar[Choice] = contextvars.ContextVar("compiler", default="auto")
_log = logging.getLogger("probprim.compiler")
chosen = _choice.get


def compiler(choice: Choice) -> contextlib.AbstractContextManager[None]:
    """Sets which compiler the library's own programs go to, within a `with` block of this thread.

    Under your own `jax.jit`, `vmap` or `grad`, a call is a part of your program, which JAX compiles
    whatever is chosen here.

    Args:
        choice: With `"auto"`, the default, probprim compiles a small program for the CPU itself,
            and gives any other to XLA. The logger `probprim.compiler` has the reason, at the level
            `INFO`. With `"native"` that reason is a `ModelError`. With `"xla"`, XLA gets them all.

    >>> with pp.compiler("native"):
    ...     run = pp.trace(lambda: pp.sample("x", dist.Normal()))(jax.random.key(0))
    >>> list(run.values)
    ['x']
    """
    if choice not in get_args(Choice):
        raise usage_error(f"there is no compiler {choice!r}.", "Use 'auto', 'xla' or 'native'.")
    return _choosing(choice)


@contextlib.contextmanager
def _choosing(choice: Choice) -> Iterator[None]:
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def leave_to_xla(name: str, reason: str) -> None:
    """Reports why a program goes to XLA, which is an error only if "native" was chosen."""
    if chosen() == "native":
        raise usage_error(
            f"the program {name!r} cannot be compiled natively, since {reason}.",
            "Use pp.compiler('auto'), which gives such a program to XLA.",
        )
    if chosen() == "auto":
        _log.info("XLA compiles %r, since %s.", name, reason)


def lower(traced: Any, most_elements: int = MOST_ELEMENTS) -> Executable | None:
    """Returns an `Executable` of what `jax.jit(fun).trace` made, or None if that is for XLA.

    The executable has still to be compiled.
    """
    if chosen() == "xla":
        return None
    try:
        if devices.platform() != "cpu":
            raise Unsupported(f"it is for a {devices.platform().upper()}")
        for option in ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"):
            if getattr(jax.config, option):
                raise Unsupported(f"{option} is on")
        with uncollected():
            plain = traced.lojax.jaxpr  # Here JAX has written out its higher primitives.
            return Executable(plain, jax.tree.structure(traced.out_info), most_elements)
    except Unsupported as reason:
        leave_to_xla(traced.fun_name, str(reason))
        return None


class Jitted:
    """Does what `jax.jit(fun, **options)` does, with native code wherever `lower` gives it.

    Its code is for JAX's settings at the first call. So to reuse one, keep it in `_util.cache`,
    whose keys hold those settings.
    """

    def __init__(self, fun: Callable, most_elements: int = MOST_ELEMENTS, **options: Any):
        self._name, self._most_elements = fun.__name__, most_elements
        self._for_xla = jax.jit(fun, **options)
        self._executables: dict[tuple, Executable | None] = {}
        self.trace = self._for_xla.trace

    def __call__(self, *args: Any) -> Any:
        executable = self._executable(args)
        return self._for_xla(*args) if executable is None else jax.device_put(executable(*args))

    def _executable(self, args: tuple) -> Executable | None:
        """Returns the native code for arguments of these types, or None if the call is for XLA."""
        leaves, tree = jax.tree.flatten(args)
        if not compat.is_eager() or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return None
        if devices.is_elsewhere(leaves):
            leave_to_xla(self._name, "its data lie on other devices")
            return None
        key = (chosen(), tree, *map(jax.typeof, leaves))
        if key not in self._executables:
            lowered = lower(self.trace(*args), self._most_elements)
            self._executables[key] = lowered and lowered.compile()
        return self._executables[key]


def quickly_compiled(fun: Callable) -> Jitted:
    """Compiles a function that seldom runs. If it goes to XLA, XLA does not optimise it."""
    return Jitted(fun, compiler_options={"xla_backend_optimization_level": 0})
