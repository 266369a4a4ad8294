"""Checks of the arguments that all algorithms share."""

import difflib
import numbers
import os
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.errors import usage_error


def count(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise usage_error(f"{name} is {value!r}.", f"Give an integer, at least {least}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise usage_error(f"{name} is {value!r}.", "Give a number between 0 and 1.")
    return float(value)


def names(value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def require_among(option: str, name: Any, known: Collection[str], what: str) -> None:
    if name not in known:
        matches = difflib.get_close_matches(str(name), known, n=1, cutoff=0.4)
        raise usage_error(
            f"{option} has {name!r}, but there is no such {what}.",
            f"Did you mean {matches[0]!r}?" if matches else f"There are: {', '.join(known):.300}.",
        )


def is_shape(node: Any) -> bool:
    """A leaf of a graph node's `shape`, which may be a pytree with tuples of its own."""
    return type(node) is tuple and all(isinstance(size, int) for size in node)


def require_latents(target: Target) -> None:
    if not target.size:
        raise usage_error("the model has no latent.", "Leave at least one site unobserved.")


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise usage_error(f"{name} is {value!r:.80}.", "Give the path of a file.")
    return os.fsdecode(value)


def devices(value: Any) -> tuple[Any, ...]:
    found = tuple(value) if isinstance(value, list | tuple) else ()
    if not found or not all(isinstance(x, jax.Device) for x in found) or len({*found}) < len(found):
        raise usage_error(
            f"devices is {value!r:.80}.", "Give a list of distinct ones, like jax.devices()."
        )
    return found


def random_key(key: Any, name: str = "the first argument") -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or shape != ():
        raise usage_error(
            f"{name} must be one random key, not {key!r:.80}.",
            "Pass jax.random.key(seed). To fit with several keys, use jax.vmap.",
        )
    return key
