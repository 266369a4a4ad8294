"""Tells a table from a matrix, and numbers that JAX can take as they are from all other data."""

from typing import Any

import numpy as np

from . import columns
from .held import Held
from .precision import jax_dtype, why_unsafe


def widened(value: Any) -> Any:
    """Returns the data in a type in which arithmetic does not wrap round or overflow.

    Integers get 64 bits and a sign, where that holds them, and float16 becomes float64.
    """
    dtype: Any = value.dtype if hasattr(type(value), "dtype") else None
    if columns.library_of(value) == "polars":
        if dtype is None or not dtype.is_integer():
            return value
        signed = value.cast(int, strict=False)
        return signed if signed.null_count() == value.null_count() else value.cast(float)
    stored = getattr(dtype, "numpy_dtype", dtype)  # A nullable type of pandas has this attribute.
    if not isinstance(stored, np.dtype) or stored.kind not in "iuf" or stored == np.int64:
        return value
    if stored.kind == "f":
        return value.astype(float) if stored.itemsize < 4 else value
    if stored == np.uint64 and (value > np.iinfo(np.int64).max).sum():
        return value
    if stored is dtype:
        return value.astype(np.int64)
    return value.astype("int64[pyarrow]" if hasattr(dtype, "pyarrow_dtype") else "Int64")


def has_rows(value: Any, parent: Held | None) -> bool:
    """Returns whether a value is to be treated as a table, and not as a matrix.

    `parent` is what the value was computed from, or None for an argument of the model. A selection
    of numeric columns is a matrix, and a selection of rows is still a table.
    """
    names = columns.column_names(value)
    if names is None:
        return False
    if parent is None or columns.library_of(value) == "xarray" or hasattr(type(value), "collect"):
        return True
    if parent.has_rows and names == columns.column_names(parent.source):
        return True
    return not all(is_numeric(value[name]) for name in names)


def is_numeric(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "is_numeric"):
        return dtype.is_numeric() or str(dtype) == "Boolean"  # type: ignore[union-attr]
    return getattr(dtype, "kind", "O") in "biufc"


def plain_numbers(source: Any) -> np.ndarray | None:
    """Returns an object's numbers if JAX can take them with no further check, or else None."""
    if not hasattr(type(source), "__array__") or np.ma.is_masked(source):
        return None
    is_matrix = columns.column_names(source) is not None
    if not (is_matrix or is_numeric(source)):
        return None
    numbers = np.asarray(source)
    if is_matrix and numbers.dtype == object:  # It mixes flags with numbers.
        return plain_numbers(np.stack([np.asarray(source[x]) for x in source.columns], -1))
    if numbers.dtype.kind not in "biufc" or why_unsafe(numbers):
        return None
    if numbers.dtype.kind == "u":  # NumPy would promote uint64 and a signed type to a float.
        return numbers.astype(np.int64)
    return numbers.astype(np.promote_types(numbers.dtype, jax_dtype(numbers)), copy=False)


def num_rows(value: Any) -> int | None:
    """Returns an argument's length: None for a scalar, and 0 for a lazy table with no shape."""
    return next(iter(value.shape), None) if hasattr(type(value), "shape") else 0
