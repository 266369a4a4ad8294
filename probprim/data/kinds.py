"""Tells a table from a matrix, and numbers that JAX can take as they are from all other data."""

from typing import Any

import numpy as np

from . import columns
from .held import Held
from .precision import jax_dtype, why_unsafe


def widened(value: Any) -> Any:
    """Returns the same data in 64 bits, with a sign, so that arithmetic does not wrap round."""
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
    """A selection of columns is a matrix, and a selection of rows is still a table."""
    if (names := columns.column_names(value)) is None:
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
    """Its numbers, if JAX can take them as they are, with no check left to make."""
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
    """Returns the length of an argument, or 0 if it has none yet, as a lazy table has not."""
    return next(iter(value.shape), None) if hasattr(type(value), "shape") else 0
