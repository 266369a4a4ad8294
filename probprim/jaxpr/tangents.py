"""What the rules for custom derivatives share, when their zero tangents are symbolic."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def is_real(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def moving_positions(tangents: Sequence) -> list[int]:
    return [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero) and is_real(x)]


def varying_only(fun: Callable, args: Sequence, moving: list[int]) -> Callable:
    """`fun` as a function of the arguments at these positions."""
    return lambda *xs: fun(*(dict(enumerate(args)) | dict(zip(moving, xs))).values())
