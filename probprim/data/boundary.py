"""A model's arguments on their way in, and the errors that they cause on the way out."""

import copy
import re
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._util.errors import (
    ModelError,
    describe_first,
    format_source,
    is_library,
    listed,
    nearest,
    usage_error,
)
from ..jaxpr.layout import PyTree
from . import columns
from .arrays import Proxy, as_array, is_list_of_numbers, on_device, require_finite
from .held import Held
from .proxies import FAILED_ON, hold
from .sharding import with_automatic_axes

_NOT_TRACED = (
    "Data that are globals, or that a function such as pd.cut or np.asarray returns, are plain "
    "objects. Make them outside the model and pass them as arguments, or use jnp.asarray."
)
_NUMPYROS_STATEMENTS = {"numpyro.primitives", "numpyro.infer.autoguide"}
_NOT_KNOWN = (
    "What jax.numpy computes has no value while a model is traced, and nor has a latent. Take "
    "sizes and tests from the data with NumPy or pandas, on arguments that are not JAX's "
    "arrays, and branch on a latent with lax.cond."
)


def as_arguments(tree: PyTree, what: str) -> PyTree:
    """Puts a proxy around each holder of data, and leaves everything else as it is."""

    def convert(leaf: Any, label: str) -> Any:
        if is_list_of_numbers(leaf):
            leaf = np.array(leaf)
        if isinstance(leaf, Proxy) or not (
            isinstance(leaf, np.ndarray) or columns.library_of(leaf)
        ):
            return leaf
        return hold(_protected(leaf), label)

    return _converted(convert, tree, what)


def as_arrays(tree: PyTree, what: str) -> PyTree:
    """Turns each holder of data into JAX arrays, and leaves everything else as it is."""

    def convert(leaf: Any, label: str) -> Any:
        if is_list_of_numbers(leaf):
            return on_device(as_array(leaf, label))
        proxy = as_arguments(leaf, label)
        if not isinstance(proxy, Proxy):
            return leaf
        return proxy.held.rows if proxy.held.has_rows else proxy.held.array

    return _converted(convert, tree, what)


def _converted(convert: Callable[[Any, str], Any], tree: PyTree, what: str) -> PyTree:
    def of_leaf(path: tuple, leaf: Any) -> Any:
        if (
            not isinstance(leaf, Proxy)
            and isinstance(leaf, np.generic)
            and leaf.dtype.kind in "biuf"
        ):
            return leaf.item()
        label = f"{jax.tree_util.keystr(path)} of {what}" if path else what
        return with_automatic_axes(convert(leaf, label))

    # Deeper in a tree, an empty list is more likely the children of a node.
    if type(tree) is list and not tree:
        tree = np.zeros(0)
    require_finite(tree, what)
    leaves, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda x: isinstance(x, Proxy) or is_list_of_numbers(x)
    )
    converted = [of_leaf(path, leaf) for path, leaf in leaves]
    is_unchanged = all(new is old for new, (_, old) in zip(converted, leaves))
    return tree if is_unchanged else jax.tree.unflatten(structure, converted)


def _protected(holder: Any) -> Any:
    """The same data, in an object that the model cannot change for its owner."""
    if isinstance(holder, np.ndarray):
        view = holder.view()
        view.flags.writeable = False
        return view
    if columns.column_names(holder) is None:
        return holder
    return holder.copy(deep=False) if hasattr(holder, "copy") else copy.copy(holder)


def explain(error: Exception) -> None:
    """Raises a `ModelError` if the data, or their meeting with JAX, caused this other error."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    is_users = [not _is_dependency(frame) for frame, _ in frames]
    modules = {frame.f_globals.get("__name__") for frame, _ in frames}
    is_unconverted = (
        modules & _NUMPYROS_STATEMENTS and "probprim.interop.from_numpyro" not in modules
    )
    if is_unconverted and not isinstance(error, ModelError):
        raise usage_error(
            "a model or guide that is written for NumPyro was passed as it is.",
            "Pass pp.from_numpyro(model), and pp.from_numpyro(guide).",
        ) from error
    if isinstance(error, ModelError) or not any(is_users):
        return
    last = max(i for i, flag in enumerate(is_users) if flag)
    code = frames[last][0].f_code
    source, text = (
        format_source(code.co_filename, frames[last][1], code.co_name),
        str(error).strip(),
    )
    failure = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}".rstrip(".") + "."
    if (held := getattr(error, FAILED_ON, None)) is not None:
        raise _failure_on(held, error, failure, source) from error
    if "distribution got invalid" in text:
        remedy = "Correct the parameter, or the data that it is computed from."
        raise ModelError(text, source, remedy) from error
    if "non-tuple sequence for multidimensional indexing" in text:
        remedy = "Pass it as an argument of the model, in np.array(...) if it is of text."
        raise ModelError("a list is used as an index.", source, remedy) from error
    inner = [x for frame, _ in frames[last + 1 :] for x in list(frame.f_locals.values())]
    operands = [y for x in inner for y in (x if type(x) in (tuple, list) else (x,))]
    for held in (x.held for x in operands if isinstance(x, Proxy)):
        if "Indexer" in text:
            _require_whole_index(held, source, error)
    if isinstance(
        error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError
    ):
        raise ModelError(
            f"the model needs the value of a traced array. {failure}", source, _NOT_KNOWN
        ) from error
    has_holder = any(isinstance(x, Proxy) or columns.library_of(x) for x in operands)
    has_holder |= any(isinstance(x, np.ndarray) and x.dtype.kind in "OUT" for x in operands)
    is_about_types = isinstance(error, TypeError | IndexError) and "shape" not in failure
    if isinstance(error, jax.errors.TracerArrayConversionError) or (has_holder and is_about_types):
        raise ModelError(
            f"some data cannot meet JAX as they are. {failure}", source, _NOT_TRACED
        ) from error


def _is_dependency(frame: Any) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    others = ("numpy", "scipy", "contextlib", "functools", *columns.LIBRARIES)
    return package in others or is_library(frame.f_code.co_filename)


def _failure_on(held: Held, error: Exception, failure: str, source: str) -> ModelError:
    names = columns.column_names(held.source)
    wanted = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
    if names and (quoted := re.match(r"No variable named '(\w+)'", str(wanted))):  # From xarray.
        wanted = quoted[1]
    if names and isinstance(error, KeyError | AttributeError) and str(wanted).isidentifier():
        hint = f"Did you mean {match!r}? " if (match := nearest(wanted, map(str, names))) else ""
        return ModelError(
            f"the table has no column {wanted!r}.", source, f"{hint}It has {listed(names)}."
        )
    remedy = (
        "Correct the expression, or drop or fill missing values. If it works outside the model, "
        "compute it there and pass the result in."
    )
    if isinstance(error, KeyError):
        remedy = "pandas looks rows up by their label. For a position, use .iloc or .to_numpy()."
    return ModelError(f"an expression on {held.what} failed. {failure}", source, remedy)


def _require_whole_index(held: Held, source: str, error: Exception) -> None:
    values = np.asarray(held.array)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ModelError(
            f"an index is not of integers: {held.what} has a missing value, "
            f"{describe_first(np.isnan(values), values)}.",
            source,
            "Drop the rows in which it is missing.",
        ) from error
    if values.dtype.kind == "f":
        remedy = (
            'Use .astype(int) if it holds positions, or .astype("category") if it holds labels.'
        )
        raise ModelError(
            f"{held.what} is an index, but not of integers.", source, remedy
        ) from error
