"""Handles data that lie on several devices, or in several processes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._util import meshes


def is_sharded(x: Any) -> bool:
    """Returns whether a value is a concrete JAX array that is placed on a mesh of devices."""
    is_placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_placed and isinstance(x.sharding, NamedSharding)


def with_automatic_axes(x: Any) -> Any:
    """Returns the same buffers on automatic mesh axes, which need no annotations in a model.

    While a mesh with explicit axes is active, JAX allows no others, so the array is made whole.
    """
    if is_sharded(x) and meshes.is_explicit():
        return gathered(x) if isinstance(x.dtype, np.dtype) else x
    if not is_sharded(x) or AxisType.Explicit not in x.sharding.mesh.axis_types:
        return x
    mesh = Mesh(x.sharding.mesh.devices, x.sharding.mesh.axis_names)
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        x.shape, NamedSharding(mesh, x.sharding.spec), shards
    )


def gathered(x: Any) -> np.ndarray:
    """Returns the whole array in NumPy. If it spans processes, all of them must call this."""
    if is_sharded(x) and not x.is_fully_addressable:
        x = jax.jit(lambda x: x, out_shardings=NamedSharding(x.sharding.mesh, PartitionSpec()))(x)
    return np.asarray(x)
