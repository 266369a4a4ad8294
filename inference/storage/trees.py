"""Pytrees as JSON. A user's class becomes a dict of its fields, and a template brings it back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probprim._util.errors import usage_error

ARRAYS = (jax.Array, np.ndarray, np.generic)
_SCALARS = (str, int, float, type(None))


def encode(tree: Any, put: Callable[[Any], dict]) -> Any:
    """Returns a pytree in a form that JSON can hold.

    `put(array)` stores an array, and returns the dict that stands for that array.
    """
    if isinstance(tree, ARRAYS):
        return put(tree)
    if isinstance(tree, _SCALARS):
        return tree
    if type(tree) in (list, tuple):
        items = [encode(item, put) for item in tree]
        return items if type(tree) is list else {"tuple": items}
    if (opened := _opened(tree)) is None:
        return None  # Such as a function in an Equinox module. A template has it.
    return {"dict": [[name, encode(child, put)] for name, child in opened[0].items()]}


def decode(node: Any, get: Callable[[dict], Any]) -> Any:
    """Returns the tree that `encode` wrote as `node`. `get` fetches the array for a dict."""
    match node:
        case list():
            return [decode(item, get) for item in node]
        case {"tuple": list(items)}:
            return tuple(decode(item, get) for item in items)
        case {"dict": list(pairs)}:
            children = {name: decode(child, get) for name, child in pairs}
            sorted(children)  # JAX could not flatten keys that cannot be ordered.
            return children
        case dict():
            return get(node)
    return node


def restore(template: Any, tree: Any, what: str) -> Any:
    """Returns the leaves of `tree` in the classes of `template`, matched by their fields' names.

    `what` names the tree in the error that is raised if the structures differ.
    """
    wanted, saved = _opened(template), _opened(tree)
    if wanted is None and saved is None:
        return template if tree is None and not hasattr(template, "shape") else tree
    if wanted is None or saved is None or wanted[0].keys() != saved[0].keys():
        fields = [f"the fields {list(x[0])}" if x else "an array" for x in (saved, wanted)]
        raise usage_error(
            f"the saved form of {what} has {fields[0]:.200}, but a {type(template).__name__} with "
            f"{fields[1]:.200} was given.",
            "Give the structure that the run had.",
        )
    return wanted[1].unflatten([restore(x, saved[0][name], what) for name, x in wanted[0].items()])


def _opened(node: Any) -> tuple[dict[str | int, Any], Any] | None:
    """Returns a node's children by name and the structure that holds them, or None for a leaf."""
    if node is None or jax.tree_util.all_leaves([node]):
        return None
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    names = [_name(key) for (key,), _ in children]
    is_usable = len(set(names)) == len(names) and len(set(map(type, names))) < 2
    return dict(zip(names if is_usable else range(len(names)), (x for _, x in children))), structure


def _name(key: Any) -> str | int:
    name = next((getattr(key, x) for x in ("key", "name", "idx") if hasattr(key, x)), key)
    return name if type(name) in (str, int) else str(name)
