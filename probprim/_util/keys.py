"""The check of a random key, which is the first argument of most functions here."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import compat, meshes
from .errors import usage_error


def as_key(key: Any, name: str = "the first argument") -> jax.Array:
    """Returns `key` as one typed key, or raises an error that calls the argument `name`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return _off_the_mesh(key)
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return _off_the_mesh(jax.random.wrap_key_data(key))
    raise usage_error(
        f"{name} must be one random key, not {key!r:.80}.",
        "Pass jax.random.key(seed). For several keys, use jax.vmap.",
    )


def _off_the_mesh(key: jax.Array) -> jax.Array:
    """Returns a copy of the key that lies on no mesh, if a mesh with explicit axes is active."""
    if not (meshes.is_explicit() and compat.is_eager()):
        return key
    words = np.asarray(jax.random.key_data(key))
    with meshes.outside_explicit():
        return jax.random.wrap_key_data(jax.device_put(words), impl=jax.random.key_impl(key))
