"""Brings an array to JAX's precision, and says so if that changes what it means."""

import warnings

import jax
import numpy as np

from .._util.errors import InferenceWarning, ModelError, describe_first, user_source

TURN_ON_X64 = 'Call jax.config.update("jax_enable_x64", True) first, or centre and scale the data.'


def in_jax_precision(array: np.ndarray, what: str, source: str | None) -> np.ndarray:
    """Narrow types are widened too, since arithmetic on int8 or float16 would overflow."""
    kind = {"b": bool, "i": int, "u": int, "f": float, "c": complex}[array.dtype.kind]
    dtype = jax.dtypes.canonicalize_dtype(kind)
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        held = array.astype(dtype)
    is_lost = held != array if kind is int else np.isinf(held) & np.isfinite(array)
    if is_lost.any():
        problem = f"{what} has {describe_first(is_lost, array)}, which {dtype} cannot hold."
        raise ModelError(problem, source or user_source(), TURN_ON_X64)
    if dtype == np.float32 and (is_blurred := _blurred(array, held)).any():
        problem = f"{what} has {describe_first(is_blurred, array)}, which float32 rounds coarsely."
        message = str(ModelError(problem, source or user_source(), TURN_ON_X64))
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return held


def _blurred(array: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Flags the values above 2**24 whose rounding error is over 1% of the array's spread."""
    is_large = (np.abs(held) > 2**24) & (np.abs(held) < 2**53)
    if not is_large.any():
        return is_large
    errors = np.abs(np.where(is_large, held, 0) - np.where(is_large, array, 0))
    return errors > 0.01 * array[np.isfinite(array)].std()
