"""Puts proxies around a model's arguments, and explains the errors that the data then cause."""

import copy
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._util.errors import ModelError, describe_first, usage_error
from .._util.stack import FailedCall, failed_calls, is_library
from ..jaxpr.layout import PyTree
from . import codes, columns, conversions
from .arrays import Proxy, as_array, is_list_of_numbers, on_device, require_finite
from .held import Held
from .proxies import FAILED_ON, converted, hold
from .sharding import with_automatic_axes
from .table import no_column

_NOT_TRACED = (
    "Data that are globals, or that a function such as pd.cut returns, are plain "
    "objects. Make them outside the model and pass them as arguments, or use jnp.asarray. For a "
    "function of no arguments, as like= takes, bind them with functools.partial(model, d)."
)
_NUMPYROS_STATEMENTS = {"numpyro.primitives", "numpyro.infer.autoguide"}
# How xarray, Arrow, polars and pandas say that a table lacks a column, other than by its bare name.
_NOT_FOUND = re.compile(
    r"""No variable named '(.+?)'\.|Field "(.+)" does not exist|"(.+?)" not found"""
    r"""|unable to find column "(.+?)";|(?:None of \[Index\()?\['(.+?)'[],]"""
)
_NOT_KNOWN = (
    "What jax.numpy computes has no value while a model is traced, and nor has a latent. Take "
    "sizes and tests from the data with NumPy or pandas, on arguments that are not JAX's "
    "arrays, and branch on a latent with lax.cond."
)


def with_arguments(model: Callable, args: tuple, kwargs: dict) -> Callable[[], PyTree]:
    """Returns a call of the model with proxies around its data, and tables in the fit's order."""
    tables = []

    def in_order(leaf: Any) -> Any:
        if not isinstance(leaf, Proxy) or not leaf.held.has_rows:
            return leaf
        tables.append(codes.in_fitted_order(leaf.held.source))
        return leaf if tables[-1] is leaf.held.source else hold(tables[-1], leaf.held.what)

    def convert(argument: PyTree, name: object) -> PyTree:
        return as_arguments(argument, f"argument {name!r} of the model", in_order)

    args = tuple(convert(x, i + 1) for i, x in enumerate(args))
    kwargs = {name: convert(x, name) for name, x in kwargs.items()}

    def call() -> PyTree:
        codes.note_orders(tables)
        with conversions.keeping_proxies(converted):
            return model(*args, **kwargs)

    return call


def as_arguments(tree: PyTree, what: str, then: Callable[[Any], Any] = lambda x: x) -> PyTree:
    """Returns the tree with a proxy around each holder of data, and `then` applied to each leaf."""

    def convert(leaf: Any, label: str) -> Any:
        if is_list_of_numbers(leaf):
            leaf = np.array(leaf)
        if type(leaf).__module__.startswith("formulaic."):  # Its matrices wrap a table or an array.
            leaf = getattr(leaf, "__wrapped__", leaf)
        if isinstance(leaf, Proxy) or not (
            isinstance(leaf, np.ndarray) or columns.library_of(leaf)
        ):
            return then(leaf)
        return then(hold(_protected(leaf), label))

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
    """Returns the tree with `convert(leaf, label)` for each leaf, where `label` names it in errors.

    A proxy or a list of numbers counts as one leaf, and a real scalar of NumPy's becomes one of
    Python's. If no leaf changes, the tree is not rebuilt.
    """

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
    changed = [of_leaf(path, leaf) for path, leaf in leaves]
    is_unchanged = all(new is old for new, (_, old) in zip(changed, leaves))
    return tree if is_unchanged else jax.tree.unflatten(structure, changed)


def _protected(holder: Any) -> Any:
    """Returns the same data in a read-only view or a shallow copy, if they are an array or a table.

    The model then cannot change the object that its caller holds.
    """
    if isinstance(holder, np.ndarray):
        view = holder.view()
        view.flags.writeable = False
        return view
    if columns.column_names(holder) is None:
        return holder
    return holder.copy(deep=False) if hasattr(holder, "copy") else copy.copy(holder)


def explain(error: Exception) -> None:
    """Raises a `ModelError` in place of an `error` from staging a model, if its cause is known.

    The known causes are faults in the data, data that cannot meet JAX, a traced array whose value
    is needed, and a NumPyro model that was not converted. For any other cause this function
    returns, and the caller raises the original error.
    """
    calls = failed_calls(error)
    is_users = [not _is_dependency(call) for call in calls]
    modules = {call.module for call in calls}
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
    source = calls[last].source
    text = str(error).strip()
    failure = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}".rstrip(".") + "."
    failed_on: list[Held] = getattr(error, FAILED_ON, [])
    if failed_on:
        _require_column(failed_on[0], error, source)
    _require_rows(calls, error, failure, source)
    if failed_on:
        raise _failure_on(failed_on, error, failure, source) from error
    if "distribution got invalid" in text:
        remedy = "Correct the parameter, or the data that it is computed from."
        raise ModelError(text, source, remedy) from error
    if "non-tuple sequence for multidimensional indexing" in text:
        remedy = "Pass it as an argument of the model, in np.array(...) if it is of text."
        raise ModelError("a list is used as an index.", source, remedy) from error
    # The operands of the failed call are among the locals of the library's frames below the user's.
    inner = [x for call in calls[last + 1 :] for x in call.values]
    operands = [y for x in inner for y in (x if type(x) in (tuple, list) else (x,))]
    for held in (x.held for x in operands if isinstance(x, Proxy)):
        if "'scale' argument should be positive" in text:
            _require_positive_weights(held, source, error)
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


def failing_line(error: Exception) -> str:
    """Returns the innermost line of the user's code that was running when an error was raised."""
    sources = [call.source for call in failed_calls(error) if not _is_dependency(call)]
    return sources[-1] if sources else "an unknown line"


def _is_dependency(call: FailedCall) -> bool:
    """Returns whether a call ran a library's code, and not the user's."""
    others = ("numpy", "scipy", "contextlib", "functools", *columns.LIBRARIES)
    return call.module.partition(".")[0] in others or is_library(call.filename)


def _require_rows(calls: list[FailedCall], error: Exception, failure: str, source: str) -> None:
    """Blames an error on an empty argument of the model, if there is one."""
    variables = (x for call in calls for x in call.values)
    for held in (x.held for x in variables if isinstance(x, Proxy)):
        is_table = columns.column_names(held.source) is not None
        is_about_size = re.search(r"empty|zero|\b0\b|positive|NaN|None", failure)
        if (is_table or is_about_size) and getattr(held.source, "shape", ())[:1] == (0,):
            raise columns.no_rows(held.what, source, failure) from error


def _require_column(table: Held, error: Exception, source: str) -> None:
    """Raises a `ModelError` if `error` came from asking a table for a column."""
    names, wanted = columns.column_names(table.source), _wanted_column(error)
    if not names or wanted is None:
        return
    if wanted in names and isinstance(error, AttributeError):
        raise ModelError(
            f"a {columns.library_of(table.source)} table does not offer column {wanted!r} as an "
            "attribute.",
            source,
            f'Use brackets, as in d["{wanted}"].',
        ) from error
    if wanted not in names:
        raise no_column(wanted, names, source) from error


def _wanted_column(error: Exception) -> str | None:
    """Returns the name that an error says was not found, or None for another kind of error."""
    if isinstance(error, AttributeError):
        return error.name
    text = next(iter(error.args), None)
    if not isinstance(text, str):
        return None
    quoted = _NOT_FOUND.match(text)
    if quoted:
        return next(filter(None, quoted.groups()))
    return text if isinstance(error, KeyError) else None


def _failure_on(operands: list[Held], error: Exception, failure: str, source: str) -> ModelError:
    """Returns the error for a failed operation on these data, which may be misread numbers."""
    is_about_text = not isinstance(error, LookupError | AttributeError) and re.search(
        r"\bstr(ing)?\b|conver|numeric|literal", failure, re.IGNORECASE
    )
    for held in operands if is_about_text else ():
        names = columns.column_names(held.source)
        parts = [(held.source[x], f"column {x!r}") for x in names or ()]
        for column, what in parts or [(held.source, held.what)]:
            misread = columns.misread_numbers(column, what, source)
            if misread:
                return misread
    held = operands[0]
    remedy = (
        "Correct the expression, or drop or fill missing values. If it works outside the model, "
        "compute it there and pass the result in."
    )
    if isinstance(error, KeyError):
        remedy = "pandas looks rows up by their label. For a position, use .iloc or .to_numpy()."
    return ModelError(f"an expression on {held.what} failed. {failure}", source, remedy)


def _require_positive_weights(held: Held, source: str, error: Exception) -> None:
    """Raises the error for weights that NumPyro's `scale` handler has refused."""
    weights = np.asarray(held.array)
    raise ModelError(
        f"NumPyro's scale must be positive, but {held.what} has "
        f"{describe_first(weights <= 0, weights)}.",
        source,
        "Drop the rows that have no weight, or hide them with handlers.mask and weigh them by 1.",
    ) from error


def _require_whole_index(held: Held, source: str, error: Exception) -> None:
    """Raises a `ModelError` if data that JAX refused as an index are real numbers."""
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
