"""Converts between a list of like pytrees and one pytree with a leading axis."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import usage_error
from ..data.arrays import require_finite
from ..jaxpr.layout import Packed, PyTree, TreeDef, pack
from .compare import first_difference, is_numeric, outline


def stack(trees: Iterable[PyTree], *, ignore_static: bool = False) -> PyTree:
    """Returns one pytree whose arrays have a new leading axis, with an entry for each of `trees`.

    Args:
        ignore_static: Take the first tree's static parts, such as the function of a
            `jax.tree_util.Partial`, and do not require the others' to be equal.

    >>> pp.stack([{"a": 1, "b": "text"}, {"a": 2, "b": "text"}])
    {'a': Array([1, 2], dtype=int32), 'b': 'text'}
    """
    trees = list(trees)
    if not trees:
        raise usage_error("there are no trees to stack.", "Give at least one.")
    require_finite(trees, "a tree to stack")
    flat = [jax.tree.flatten(tree) for tree in trees]

    def signature(leaves: list, treedef: TreeDef) -> tuple:
        return treedef, [np.shape(x) if is_numeric(x) else (x,) for x in leaves]

    wanted = signature(*flat[0])
    for index, (tree, one) in enumerate(zip(trees, flat)):
        if signature(*one) == wanted:
            continue
        if difference := first_difference(trees[0], tree, ignore_static=ignore_static):
            path, first, other = difference
            raise usage_error(
                f"tree {index} differs from tree 0 at {path}: it has {outline(other)} where "
                f"tree 0 has {outline(first)}.",
                "Give all the same structure and shapes. If their static parts differ but mean "
                "the same, pass ignore_static=True.",
            )
    return jax.tree.unflatten(flat[0][1], map(_stack_leaves, zip(*(leaves for leaves, _ in flat))))


def _stack_leaves(leaves: Sequence[Any]) -> Any:
    if not is_numeric(leaves[0]):
        return leaves[0]
    try:  # JAX would compile a program with an operand for each tree.
        return jnp.asarray(np.stack(leaves), jnp.result_type(*leaves))
    except TypeError:  # Tracers, or random keys.
        return jnp.stack(leaves)


def unstack(tree: PyTree) -> list[PyTree]:
    """Returns a list with one pytree for each entry of the leading axis. It inverts `stack`.

    >>> [int(tree["a"]) for tree in pp.unstack({"a": jnp.arange(3)})]
    [0, 1, 2]
    """
    require_finite(tree, "the tree to unstack")
    leaves, treedef = jax.tree.flatten_with_path(tree)
    lengths = [(path, np.shape(leaf)[:1]) for path, leaf in leaves if is_numeric(leaf)]
    if not lengths:
        raise usage_error("the tree to unstack has no array.", "Give it one.")
    for path, length in lengths:
        if not length or length != lengths[0][1]:
            raise usage_error(
                f"the tree to unstack, {outline(tree)}, has no common leading axis: see "
                f"{jax.tree_util.keystr(path) or 'the root'}.",
                "Give every array a leading axis of the same length.",
            )
    (size,) = lengths[0][1]
    columns = [list(leaf) if is_numeric(leaf) else [leaf] * size for _, leaf in leaves]
    return [jax.tree.unflatten(treedef, row) for row in zip(*columns)]


def list_map(
    fun: Callable[[PyTree], PyTree], *, devices: Sequence | None = None, ignore_static: bool = False
) -> Callable[..., list[PyTree]]:
    """Returns a function that computes `[fun(tree) for tree in trees]` as one vectorised call.

    That function takes the trees as its positional arguments.

    Args:
        devices: The devices among which to share the trees. `fun` is then compiled, as with
            `jax.jit`.
        ignore_static: As for `stack`.

    >>> [int(x) for x in pp.list_map(lambda tree: tree["a"] + 1)({"a": 1}, {"a": 5})]
    [2, 6]
    """
    if devices is not None and not len(devices):
        raise usage_error("list_map was given no devices.", "Give some, or None.")

    def vectorized(stacked: Packed, size: int) -> Packed:
        if devices is not None:
            mesh = jax.sharding.Mesh(np.array(devices), ("trees",))
            sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("trees"))
            # Unlike device_put, a constraint takes any length, so nothing is padded.
            stacked = jax.lax.with_sharding_constraint(stacked, sharding)
        return jax.vmap(lambda one: _packed(fun(one.unpack())), axis_size=size)(stacked)

    call = vectorized if devices is None else jax.jit(vectorized, static_argnums=1)

    def mapped(*trees: PyTree) -> list[PyTree]:
        if not trees:
            return []
        results = call(pack(stack(trees, ignore_static=ignore_static)), len(trees))
        packed = unstack(results) if results.arrays else [results] * len(trees)
        return [one.unpack() for one in packed]

    return mapped


def _packed(result: PyTree) -> Packed:
    require_finite(result, "the function's result")
    return pack(result)
