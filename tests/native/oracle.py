"""Runs one jaxpr through the native compiler and through XLA, which is the oracle."""

import jax
import numpy as np

from probprim.native import dispatch
from probprim.native.rules.translation import is_key


def natively(fun, *args, is_hot=True):
    with dispatch.compiler("native"):
        return dispatch.lower(jax.jit(fun).trace(*args)).compile(is_hot)


def assert_same(actual, expected, ulps=4, floor=0.0, what=""):
    """Floats may differ by `ulps` units in the last place of the larger of them and `floor`."""
    if is_key(expected.dtype):
        actual, expected = map(jax.random.key_data, (actual, expected))
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    info = np.finfo(expected.dtype)
    tolerance = ulps * float(info.eps)
    least = max(tolerance * floor, 2 * float(info.tiny))
    np.testing.assert_allclose(actual, expected, tolerance, least, err_msg=what)


def assert_like_xla(fun, *args, ulps=4, floor=0.0):
    """Also checks that the native code leaves its arguments as they were."""
    before = [np.copy(x) if isinstance(x, np.ndarray) else x for x in args]
    actual, expected = natively(fun, *args)(*args), jax.jit(fun)(*before)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert_same(one, other, ulps, floor, jax.tree_util.keystr(path))
    for old, new in zip(before, args):
        assert not isinstance(old, np.ndarray) or old.tobytes() == new.tobytes()


def extremes(dtype):
    """Returns ordinary numbers of this type, and those at which arithmetic has special cases."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 100, -1, -2, -7, -100])
        ends = np.array([info.min, info.min + 1, info.max - 1, info.max], dtype)
        return np.concatenate([small.astype(dtype), ends])
    info = np.finfo(dtype)
    sizes = [0, 4 * info.tiny, 1e-20, 1e-7, 0.1, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 7.3, 20, 88, 100]
    sizes += [700, 800, 2.0**31, 1e10, 2.0**63, 1e30, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes)), np.nan], dtype)
