"""The boundary: where data, as people pass them, become arrays."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .errors import ModelError, user_source
from .layout import PyTree

_DEEPEST_TREE = 400


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Masked:
    """An array with missing entries. Unlike NumPy's, it can pass through `vmap` and `scan`."""

    data: Any
    present: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> Any:
        return self.data.dtype


def is_masked(value: Any) -> bool:
    return isinstance(value, Masked)


def unmasked(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.data if is_masked(x) else x, tree, is_leaf=is_masked)


def require_finite(tree: PyTree, what: str, source: str | None = None) -> None:
    """Refuses a cycle. Once JAX has run into one, Python's count of its own depth stays wrong."""
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > _DEEPEST_TREE:
            raise ModelError(
                f"{what} contains itself, or is nested over {_DEEPEST_TREE} deep.",
                source or user_source(),
                "A pytree must be finite: remove the reference back to a parent.",
            )
        if not jax.tree_util.all_leaves([node]):
            visits = itertools.count()
            children = jax.tree.leaves(node, is_leaf=lambda _, visits=visits: next(visits) > 0)
            if not jax.tree_util.all_leaves(children):
                pending += [(child, depth + 1) for child in children]


def as_array(value: Any, what: str, source: str | None = None) -> Any:
    """One array, from whatever holds its numbers. `what` names it in errors."""
    if isinstance(value, jax.Array | Masked):
        return value
    require_finite(value, what, source)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biufc":
        raise ModelError(
            f"{what} is not an array of numbers: {value!r:.80}.",
            source or user_source(),
            "Pass numbers, in rows of equal length.",
        )
    if isinstance(value, np.ma.MaskedArray):
        return Masked(as_array(value.filled(0), what, source), ~np.ma.getmaskarray(value))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(x, int | float | np.number | np.bool_) for x in value) or (
        all(map(_is_list_of_numbers, value)) and len({np.shape(x) for x in value}) == 1
    )


def as_arguments(tree: PyTree, what: str) -> PyTree:
    """Turns lists of numbers and NumPy arrays into JAX arrays, and leaves all else as it is."""

    def convert(leaf: Any) -> Any:
        if not (isinstance(leaf, np.ndarray) or _is_list_of_numbers(leaf)):
            return leaf
        with jax.core.eval_context():
            return jax.device_put(as_array(leaf, what))

    require_finite(tree, what)
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
    converted = [convert(leaf) for leaf in leaves]
    unchanged = all(new is old for new, old in zip(converted, leaves))
    return tree if unchanged else treedef.unflatten(converted)


def as_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key)
    raise ModelError(
        f"the first argument must be one random key, not {key!r:.80}.",
        user_source(),
        "Pass jax.random.key(seed), then the model's arguments. For several keys, use jax.vmap.",
    )
