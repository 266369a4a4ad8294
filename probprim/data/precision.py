"""Brings an array to JAX's precision, or says why that would change what it means."""

import jax
import numpy as np

from .._util.errors import ModelError, describe_first
from .._util.stack import user_source

TURN_ON_X64 = 'Call jax.config.update("jax_enable_x64", True) first, or centre and scale the data.'
_KINDS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
# Numbers near 1 that differ by very little are more likely rounding errors than measurements.
_LEAST_BLURRED = 16


def jax_dtype(array: np.ndarray | np.generic) -> np.dtype:
    """Narrow types are widened too, since arithmetic on int8 or float16 would overflow."""
    return np.dtype(jax.dtypes.canonicalize_dtype(_KINDS[array.dtype.kind]))


def in_jax_precision(array: np.ndarray, what: str, source: str | None) -> np.ndarray:
    if problem := why_unsafe(array):
        raise ModelError(f"{what} has {problem}.", source or user_source(), TURN_ON_X64)
    return array.astype(jax_dtype(array), copy=False)


def overflows(array: np.ndarray | np.generic) -> bool:
    """Whether it has whole numbers that JAX's integers cannot hold."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax_dtype(array))
    return bool(array.max() > limits.max or array.min() < limits.min)


def why_unsafe(array: np.ndarray) -> str | None:
    dtype = jax_dtype(array)
    if array.dtype == dtype or array.dtype.kind in "bc" or not array.size:
        return None
    if overflows(array):
        return f"{describe_first(array.astype(dtype) != array, array)}, which {dtype} cannot hold"
    if dtype.itemsize == 8:
        return None
    # Two passes clear most data. Whole numbers are tested too, since a latent makes floats of them.
    low, high = (float(f.reduce(array, axis=None)) for f in (np.fmin, np.fmax))
    size = max(-low, high)
    if not size > _LEAST_BLURRED or size < min(100 * (high - low), 1e38):
        return None
    with np.errstate(over="ignore"):
        held = array.astype(np.float32)
    if (is_lost := np.isinf(held) & np.isfinite(array)).any():
        return f"{describe_first(is_lost, array)}, which float32 cannot hold"
    if (is_blurred := _blurred(array, held)).any():
        return f"{describe_first(is_blurred, array)}, which float32 rounds coarsely"
    return None


def _blurred(array: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Flags the values whose rounding error is over 1% of the array's spread."""
    is_finite = np.isfinite(array)
    finite = array[is_finite].astype(float)
    errors = np.abs(np.where(is_finite, held, 0) - np.where(is_finite, array, 0).astype(float))
    if finite.size and np.ptp(finite) > 1e-14 * np.abs(finite).max():
        return (errors > 0.01 * finite.std()) & (np.abs(held) > _LEAST_BLURRED)
    # One repeated value has no spread to go by. A timestamp is known by its size.
    return (
        (errors > 0) & (np.abs(held) > 2**30) & (np.abs(held) < 2**41) & (array.dtype.kind == "f")
    )
