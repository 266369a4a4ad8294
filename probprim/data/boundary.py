"""The boundary: where data, as people pass them, become arrays."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import ModelError, user_source
from ..jaxpr.layout import PyTree
from .masked import Masked
from .precision import in_jax_precision
from .sharding import with_automatic_axes
from .table import Table

_DEEPEST_TREE = 400


def require_finite(tree: PyTree, what: str, source: str | None = None) -> None:
    """Refuses a tree with a cycle. If JAX met one, Python's recursion counter would stay wrong."""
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
            children = _children(node)
            if not jax.tree_util.all_leaves(children):
                pending += [(child, depth + 1) for child in children]


def _children(node: PyTree) -> list[PyTree]:
    visits = itertools.count()
    return jax.tree.leaves(node, is_leaf=lambda _: next(visits) > 0)


def as_array(value: Any, what: str, source: str | None = None) -> Any:
    """One array, from whatever holds its numbers. `what` names it in errors."""
    if isinstance(value, jax.Array | Masked):
        return with_automatic_axes(value)
    if is_table(value):
        table = as_table(value, what, source)
        columns = [table[name] for name in table]
        return (jnp if isinstance(value, Table) else np).stack(columns, axis=-1)
    if isinstance(value, np.ma.MaskedArray):
        data = as_array(value.filled(0), what, source)
        return Masked(data, ~np.ma.getmaskarray(value)) if np.ma.is_masked(value) else data
    if isinstance(value, list | tuple):
        require_finite(value, what, source)
        leaves = jax.tree.leaves(value)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.asarray(value)
        if any(isinstance(leaf, np.ma.MaskedArray) for leaf in leaves):
            return as_array(np.ma.stack(value), what, source)
    if _package(value) == "pandas":
        if getattr(value, "name", None) is not None and repr(value.name) not in what:
            what = f"{what} (column {value.name!r})"
        array = _from_pandas(value, what, source)
    else:
        array = _from_numpy(value)
    if array.dtype.kind not in "biufc":
        raise ModelError(
            f"{what} is not an array of numbers: {array if array.ndim else value!r:.80}.",
            source or user_source(),
            'Pass numbers, in rows of equal length. For labels, use codes or .astype("category").',
        )
    return in_jax_precision(array, what, source)


def _package(value: object) -> str:
    """Tells pandas' and xarray's objects apart without importing either."""
    packages = [cls.__module__.partition(".")[0] for cls in type(value).__mro__]
    return next((name for name in packages if name in ("pandas", "xarray")), "")


def _from_numpy(value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:  # None stands for a missing number.
            return np.array([np.nan if x is None else x for x in array.flat]).reshape(array.shape)
        return array
    except ValueError:
        return np.asarray(None)


def _from_pandas(series: Any, what: str, source: str | None) -> np.ndarray:
    """Missing numbers become NaN. Categories of text become their codes."""
    if not hasattr(series, "isna"):
        return np.asarray(None)
    absent = np.asarray(series.isna())
    categories = getattr(series.dtype, "categories", None)
    if categories is not None and categories.dtype.kind not in "biuf":
        if absent.any():
            raise ModelError(
                f"{what} has a missing category at index {absent.argmax()} "
                f"({absent.sum()} in all).",
                source or user_source(),
                "Drop those rows, or pass np.ma.masked_less(column.cat.codes, 0).",
            )
        return np.asarray(getattr(series, "cat", series).codes)
    known = _from_numpy(series[~absent].to_numpy() if absent.any() else series.to_numpy())
    if not absent.any() or known.dtype.kind not in "biuf":
        return known
    array = np.full(absent.shape, np.nan)
    array[~absent] = known
    return array


def is_table(value: object) -> bool:
    has_columns = _package(value) and (hasattr(value, "columns") or hasattr(value, "data_vars"))
    return bool(has_columns) or isinstance(value, Table)


def as_table(frame: Any, what: str, source: str | None = None) -> Table:
    if isinstance(frame, Table):
        return frame
    columns = {}
    for name in frame:
        try:
            columns[name] = as_array(frame[name], f"column {name!r} of {what}", source)
        except ModelError as error:
            columns[name] = str(error)
    return Table(columns)


def _is_list_of_numbers(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(x, int | float | np.number | np.bool_) for x in value) or (
        all(map(_is_list_of_numbers, value)) and len({np.shape(x) for x in value}) == 1
    )


def as_arguments(tree: PyTree, what: str) -> PyTree:
    """Turns all holders of data into JAX arrays, and leaves everything else as it is."""

    def convert(path: tuple, leaf: Any) -> Any:
        label = f"{jax.tree_util.keystr(path)} of {what}" if path else what
        if isinstance(leaf, np.generic) and leaf.dtype.kind in "biuf":
            return leaf.item()
        if is_table(leaf):
            held = as_table(leaf, label)
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "US":
            return leaf  # Text, such as labels, stays as it is.
        elif isinstance(leaf, np.ndarray) or _package(leaf) or _is_list_of_numbers(leaf):
            held = as_array(leaf, label)
        else:
            return with_automatic_axes(leaf)
        with jax.core.eval_context():
            return jax.device_put(held)

    # Deeper in a tree, an empty list is more likely the children of a node.
    if isinstance(tree, list) and not tree:
        tree = np.zeros(0)
    require_finite(tree, what)
    leaves, treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_list_of_numbers)
    converted = [convert(path, leaf) for path, leaf in leaves]
    unchanged = all(new is old for new, (_, old) in zip(converted, leaves))
    return tree if unchanged else jax.tree.unflatten(treedef, converted)
