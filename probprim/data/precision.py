"""Brings an array to JAX's precision, or says why that would change what it means.

Unless 64 bits are turned on, JAX narrows all data to 32. That is refused if a number overflows, or
if rounding blurs the differences between the numbers, as it does for timestamps.
"""

import jax
import numpy as np

from .._util.errors import ModelError, describe_first
from .._util.stack import user_source

TURN_ON_X64 = 'Call jax.config.update("jax_enable_x64", True) first, or centre and scale the data.'
_KINDS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
# Numbers up to this size never count as blurred: those near 1 that differ by very little are more
# likely rounding errors than measurements. The value is a judgement. Lower would refuse such noise,
# and higher would pass more measurements that float32 cannot tell apart.
_LEAST_BLURRED = 16


def jax_dtype(array: np.ndarray | np.generic) -> np.dtype:
    """Returns JAX's default type for an array's kind of number.

    Narrow types are widened too, since arithmetic on int8 or float16 would overflow.
    """
    return np.dtype(jax.dtypes.canonicalize_dtype(_KINDS[array.dtype.kind]))


def in_jax_precision(array: np.ndarray, what: str, source: str | None) -> np.ndarray:
    """Returns the array in JAX's default type, or raises if that would change its meaning."""
    problem = why_unsafe(array)
    if problem:
        raise ModelError(f"{what} has {problem}.", source or user_source(), TURN_ON_X64)
    return array.astype(jax_dtype(array), copy=False)


def overflows(array: np.ndarray | np.generic) -> bool:
    """Returns whether an array has whole numbers that JAX's integers cannot hold."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax_dtype(array))
    return bool(array.max() > limits.max or array.min() < limits.min)


def why_unsafe(array: np.ndarray) -> str | None:
    """Describes the first entry that JAX's precision would spoil, or else returns None."""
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
    # Data within 100 ranges of zero keep their differences, unless they near float32's limit, 3e38.
    if not size > _LEAST_BLURRED or size < min(100 * (high - low), 1e38):
        return None
    with np.errstate(over="ignore"):
        held = array.astype(np.float32)
    is_lost = np.isinf(held) & np.isfinite(array)
    if is_lost.any():
        return f"{describe_first(is_lost, array)}, which float32 cannot hold"
    is_blurred = _blurred(array, held)
    if is_blurred.any():
        return f"{describe_first(is_blurred, array)}, which float32 rounds coarsely"
    return None


def _blurred(array: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Flags the entries whose rounding to float32, `held`, errs by over 1% of the array's sd."""
    is_finite = np.isfinite(array)
    finite = array[is_finite].astype(float)
    errors = np.abs(np.where(is_finite, held, 0) - np.where(is_finite, array, 0).astype(float))
    # A relative range below 1e-14 is float64's own rounding, and so counts as no spread.
    if finite.size and np.ptp(finite) > 1e-14 * np.abs(finite).max():
        return (errors > 0.01 * finite.std()) & (np.abs(held) > _LEAST_BLURRED)
    # One repeated value has no spread to go by. A timestamp is known by its size: 2**30 is the
    # year 2004 in seconds since 1970, and 2**41 is 2039 in milliseconds.
    return (
        (errors > 0) & (np.abs(held) > 2**30) & (np.abs(held) < 2**41) & (array.dtype.kind == "f")
    )
