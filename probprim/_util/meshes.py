"""Steps out of a mesh with explicit axes, under which each operation would need an annotation."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
from jax.sharding import AxisType

from . import compat

_has_left = contextvars.ContextVar("has_left", default=False)


def is_explicit() -> bool:
    """Returns whether the user has made a mesh with explicit axes active.

    Results must then lie on no other mesh. The answer stays true inside `outside_explicit`.
    """
    return _has_left.get() or AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types


@contextlib.contextmanager
def outside_explicit() -> Iterator[None]:
    """Leaves a mesh with explicit axes until the block ends, unless the call is being traced."""
    with contextlib.ExitStack() as stack:
        if is_explicit() and compat.is_eager():
            stack.callback(_has_left.reset, _has_left.set(True))
            stack.enter_context(jax.set_mesh(None))
        yield
