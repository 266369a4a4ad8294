"""Makes `jax.debug_nans` watch the model's own operations, and not the library's.

An algorithm meets NaN in the usual course of things, as at a step that it goes on to reject.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from . import compat, stack
from .compat import Equation
from .errors import ModelError

_is_watching = contextvars.ContextVar("is_watching", default=False)


def is_watching() -> bool:
    """Returns whether the user has turned `jax.debug_nans` on."""
    return _is_watching.get() or jax.debug_nans.value


@contextlib.contextmanager
def unwatched_library() -> Iterator[None]:
    """Turns JAX's own test for NaN off until the block ends, and remembers whether it was on."""
    with contextlib.ExitStack() as stack:
        if is_watching():
            stack.callback(_is_watching.reset, _is_watching.set(True))
            stack.enter_context(jax.debug_nans(False))
        yield


def watched(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation of the model. While watching, a NaN is an error at the user's line."""
    if not (_is_watching.get() and stack.is_users_own_operation(eqn)):
        return compat.rebind(eqn, operands)
    try:
        with jax.debug_nans(True):
            return compat.rebind(eqn, operands)
    except FloatingPointError:
        raise ModelError(
            f"{eqn.params.get('name', eqn.primitive.name)} made a NaN, and jax.debug_nans is on.",
            stack.equation_source(eqn),
            "Keep its arguments in range for all values of the latents.",
        ) from None
