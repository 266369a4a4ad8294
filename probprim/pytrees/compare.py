"""Finds where two pytrees first differ, for an error to show."""

from collections.abc import Callable

import jax
import numpy as np

from ..jaxpr.layout import ARRAY_TYPES, PyTree

_NUMERIC = (*ARRAY_TYPES, jax.ShapeDtypeStruct, int, float, complex)


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, _NUMERIC)


def outline(tree: PyTree) -> str:
    """Returns the tree as text of at most 400 characters, with each array shown as its shape."""

    def shown(leaf: PyTree) -> object:
        return _Text(f"array{list(np.shape(leaf))}") if is_numeric(leaf) else leaf

    leaves, treedef = jax.tree.flatten(tree)
    try:
        return f"{jax.tree.unflatten(treedef, map(shown, leaves))!r:.400}"
    except Exception:  # A class may refuse such leaves.
        return f"{treedef!s:.400}"


class _Text(str):
    """A string whose `repr` has no quotes."""

    __repr__ = str.__str__


def first_difference(
    expected: PyTree,
    given: PyTree,
    *,
    ignore_static: bool = False,
    is_wildcard: Callable[[PyTree], bool] = lambda _: False,
) -> tuple[str, PyTree, PyTree] | None:
    """Returns the first path at which two trees differ, and each tree's node there, or None.

    Structure, shapes and static data are compared, the last unless `ignore_static`. A node of
    `given` for which `is_wildcard` is true matches anything.
    """
    pending: list[tuple[tuple, PyTree, PyTree]] = [((), expected, given)]
    while pending:
        path, a, b = pending.pop()
        if is_wildcard(b):
            continue
        a_children, a_node = _children(a)
        b_children, b_node = _children(b)
        if is_numeric(a) or is_numeric(b):
            is_alike = is_numeric(a) and is_numeric(b) and np.shape(a) == np.shape(b)
        elif ignore_static:
            is_alike = type(a) is type(b) and list(a_children) == list(b_children)
        else:
            is_alike = a_node == b_node
        if not is_alike:
            return jax.tree_util.keystr(path) or "the root", a, b
        pairs = zip(a_children.items(), b_children.values())
        pending += reversed([((*path, key), x, y) for (key, x), y in pairs])
    return None


def _children(node: PyTree) -> tuple[dict, object]:
    """Returns a node's children by key, and its structure. For a leaf, that is the leaf itself."""
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        return {}, node
    return {path[0]: child for path, child in children}, treedef
