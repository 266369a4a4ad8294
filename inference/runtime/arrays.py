"""Small operations on arrays and on pytrees of them, which may be JAX's or NumPy's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def select(flag: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Returns one of two pytrees of the same structure, by a flag that may be traced."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), if_true, if_false)


def get_row(rows: jax.Array, place: Any) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(rows, place, keepdims=False, allow_negative_indices=False)


def put_row(rows: jax.Array, place: Any, row: jax.Array) -> jax.Array:
    """Returns `rows` with `row`, which may be a block of rows, written at `place`."""
    place = jnp.asarray(place, jnp.int32)  # XLA aborts if it shards an unsigned place unevenly.
    return jax.lax.dynamic_update_index_in_dim(rows, row, place, 0, allow_negative_indices=False)


def take(tree: Any, places: Any) -> Any:
    """Returns every leaf indexed by `places`. None adds a leading axis."""
    return jax.tree.map(lambda x: x[places], tree)


def keep_rows(flags: Any, kept: Any, others: Any) -> Any:
    """Returns, in every leaf, the flagged rows of `kept`, and the rows of `others` elsewhere."""
    return jax.tree.map(lambda a, b: namespace(b).where(along(flags, b), a, b), kept, others)


def along(flags: Any, array: Any) -> Any:
    """Returns flags for the leading axes of an array, shaped to broadcast against that array."""
    flags = read(flags)
    return flags.reshape(flags.shape + (1,) * (array.ndim - flags.ndim))


def barrier(tree: Any) -> Any:
    """Stops XLA from compiling and computing the tree again in each kernel that reads it."""
    return jax.lax.optimization_barrier(tree)


def namespace(array: Any) -> Any:
    """Returns `jax.numpy` for an array or a tracer of JAX's, and otherwise NumPy."""
    return jnp if isinstance(array, jax.Array) else np


def read(tree: Any) -> Any:
    """Returns the leaves as NumPy arrays, since each eager JAX operation on them would compile.

    Tracers and random keys stay as they are.
    """

    def read_leaf(leaf: Any) -> Any:
        if type(leaf) is np.ndarray:
            return leaf
        is_numeric = not hasattr(leaf, "dtype") or isinstance(leaf.dtype, np.dtype)
        return np.asarray(leaf) if is_numeric and not isinstance(leaf, jax.core.Tracer) else leaf

    return jax.tree.map(read_leaf, tree)


def types_of(tree: Any) -> Any:
    """Returns each leaf as its shape and dtype, in JAX's present precision."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(*shape_and_dtype(leaf)), tree)


def shape_and_dtype(leaf: Any) -> tuple[tuple[int, ...], Any]:
    leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return leaf.shape, leaf.dtype
