"""Lets a model compare a column with a label where JAX holds only the column's codes.

That is so in a plate, `vmap` or `scan`, where Python would find `row.g == "north"` false. The label
becomes a column of one row, and `analysis/labelling.py` later codes the two alike.
"""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util import stack
from .._util.patches import Patch
from .._util.stack import is_library
from . import columns, notes
from .arrays import noted_codes


def comparing_labels() -> contextlib.AbstractContextManager:
    """Returns a context in which a tracer of codes can be compared with a label by == or !=."""
    return _interception.applied()


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    """Replaces == and != on all of JAX's tracers while the context lasts."""
    originals = {name: getattr(jax.core.Tracer, name) for name in ("__eq__", "__ne__")}
    for name, original in originals.items():
        setattr(jax.core.Tracer, name, _taking_labels(original))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(jax.core.Tracer, name, original)


_interception = Patch(_intercepting)


def _taking_labels(compare: Callable) -> Callable:
    """Returns a tracer's method `compare`, changed to turn a label of the user's into a code."""

    def method(tracer: Any, other: Any) -> Any:
        if (
            isinstance(other, str | datetime.date | np.datetime64)
            and _interception.setting
            and notes.current().columns
            and jnp.issubdtype(tracer.dtype, jnp.integer)
            and not is_library(stack.caller().f_code.co_filename)
        ):
            other = _code_of(other)
        return compare(tracer, other)

    return method


def _code_of(label: Any) -> jax.Array:
    """Returns a label's code as a scalar, which is noted as a column of one row."""
    is_naive_time = isinstance(label, datetime.datetime) and label.tzinfo is None
    cells = np.array([np.datetime64(label) if is_naive_time else label])
    column: Any = columns.read(cells, f"the label {label!r}")
    # A scalar would enter the jaxpr as a literal, which the notes could not identify.
    return jnp.reshape(noted_codes(column), ())
