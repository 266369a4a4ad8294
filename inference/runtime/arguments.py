"""Checks of the arguments that all algorithms share."""

import numbers
import os
from typing import Any

import jax
from jax.sharding import Mesh

from probprim import Target
from probprim._util.errors import require_among as require_among
from probprim._util.errors import usage_error

from . import machine


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Returns the argument called `name`, or raises unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise usage_error(f"{name} is {value!r}.", f"Give an integer, at least {least}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    """Returns the argument called `name`, or raises unless it is strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise usage_error(f"{name} is {value!r}.", "Give a number between 0 and 1.")
    return float(value)


def names(value: Any) -> tuple[str, ...]:
    """Returns one name, or a sequence of names, as a tuple."""
    return (value,) if isinstance(value, str) else tuple(value)


def is_shape(node: Any) -> bool:
    """Returns whether a node is one shape. A site's `shape` may be a pytree with other tuples."""
    return type(node) is tuple and all(isinstance(size, int) for size in node)


def require_latents(target: Target) -> None:
    if not target.size:
        raise usage_error("the model has no latent.", "Leave at least one site unobserved.")


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise usage_error(f"{name} is {value!r:.80}.", "Give the path of a file.")
    return os.fsdecode(value)


def mesh(devices: Any) -> Mesh | None:
    """Returns the mesh of the user's `devices`, or None if there are none."""
    if devices is None:
        return None
    items = tuple(devices) if isinstance(devices, list | tuple) else ()
    if not items or not all(isinstance(x, jax.Device) for x in items) or len({*items}) < len(items):
        raise usage_error(
            f"devices is {devices!r:.80}.", "Give a list of distinct ones, like jax.devices()."
        )
    return machine.mesh_of(items)
