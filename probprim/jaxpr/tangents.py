"""What the rules for custom derivatives share, when their zero tangents are symbolic."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def is_real(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def moving_positions(tangents: Sequence) -> list[int]:
    """Returns the positions of the tangents that are floats, and not known to be zero."""
    return [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero) and is_real(x)]


def varying_only(fun: Callable, args: Sequence, moving: list[int]) -> Callable:
    """Returns `fun` as a function of the arguments at the positions in `moving`.

    The other arguments keep their values in `args`.
    """
    return lambda *xs: fun(*(dict(enumerate(args)) | dict(zip(moving, xs))).values())
