"""Each elementwise primitive at ordinary and extreme values, as scalars and as vectors."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import model_error
from jax import lax
from scipy import special

from probprim.native.llvm.operations import OPERATIONS

from .oracle import assert_like_xla, assert_same, extremes, natively

pytestmark = pytest.mark.usefixtures("x64")

FLOATS = ["float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
COMPARISONS = "eq ne lt le gt ge max min"
EXACT = {
    "f": (f"add sub mul div rem nextafter {COMPARISONS}", "neg abs sign floor ceil is_finite"),
    "i": (
        f"add sub mul div rem bitwise_and bitwise_or bitwise_xor {COMPARISONS} shift_left "
        "shift_right_logical shift_right_arithmetic",
        "neg sign square bitwise_not population_count clz",
    ),
    "b": (f"bitwise_and bitwise_or bitwise_xor {COMPARISONS}", "bitwise_not"),
}
# Each function comes with its true value, and the size below which its error is absolute.
ROUNDED = {
    "sqrt": (np.sqrt, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0),
    "cbrt": (np.cbrt, 0),
    "square": (np.square, 0),
    "exp": (np.exp, 0),
    "expm1": (np.expm1, 0),
    "log": (np.log, 0),
    "log1p": (np.log1p, 0),
    "logistic": (special.expit, 0),
    "tanh": (np.tanh, 0),
    "sin": (np.sin, 0),
    "cos": (np.cos, 0),
    "tan": (np.tan, 0),
    "asin": (np.arcsin, 0),
    "acos": (np.arccos, 0),
    "atan": (np.arctan, 0),
    "sinh": (np.sinh, 0),
    "cosh": (np.cosh, 0),
    "asinh": (np.arcsinh, 0),
    "acosh": (np.arccosh, 0),
    "atanh": (np.arctanh, 0),
    "erf": (special.erf, 0),
    "erfc": (special.erfc, 0),
    "bessel_i0e": (special.i0e, 0),
    "bessel_i1e": (special.i1e, 0),
    "lgamma": (special.gammaln, 10),
    "digamma": (special.digamma, 10),
}


def both_ways(fun):
    """Has a function of vectors also run on one element at a time, which takes other code."""
    return lambda *xs: (fun(*xs), lax.map(lambda row: fun(*row), xs))


def each(names):
    return both_ways(lambda *xs: {name: getattr(lax, name)(*xs) for name in names.split()})


def all_tuples(values, count=2):
    return [np.array(x, values.dtype) for x in zip(*itertools.product(values, repeat=count))]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_exact_operations_give_xlas_results(dtype):
    values = extremes(dtype)
    binary, unary = EXACT[values.dtype.kind.replace("u", "i")]
    unary += " abs" * (values.dtype.kind == "i")
    assert_like_xla(each(binary), *all_tuples(values), ulps=0)
    assert_like_xla(each(unary), values, ulps=0)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "bool"])
def test_conversions_saturate_and_wrap_as_xlas_do(dtype):
    def convert(x):
        kinds = [*FLOATS, *INTEGERS, "bool"]
        same_width = [t for t in kinds[:-1] if np.dtype(t).itemsize == x.dtype.itemsize]
        casts = [lax.bitcast_convert_type(x, t) for t in same_width if dtype != "bool"]
        return [x.astype(t) for t in kinds], casts

    values = extremes(dtype)
    assert_like_xla(both_ways(convert), values, ulps=0)
    assert_like_xla(lambda: [convert(jnp.asarray(x)) for x in values[-6:]], ulps=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_choosing_and_powers_give_xlas_results(dtype):
    def fun(x, y):
        rounded = [lax.round(x, method) for method in lax.RoundingMethod]
        powers = [x**n for n in (-2, -1, 0, 1, 2, 3, 5, -1.0, 1.0, 2.0)]
        chosen = lax.select_n(jnp.int32(x > y) + (x > 0), x, y, -x)
        return rounded, powers, chosen, lax.clamp(y, x, 2 * y), lax.atan2(x, y), lax.pow(x, y)

    assert_like_xla(both_ways(fun), *all_tuples(extremes(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_are_accurate_over_their_whole_range(dtype):
    rng = np.random.default_rng(0)
    spread = rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-8, 2.8, 3000)
    x = np.concatenate([spread, rng.uniform(-3, 3, 1000)]).astype(dtype)
    for results in natively(each(" ".join(ROUNDED)), x)(x):
        for name, (truth, floor) in ROUNDED.items():
            with np.errstate(all="ignore"):
                expected = truth(x.astype(float)).astype(dtype)
            # SciPy's own error is larger near a pole, and in erfc's far tail.
            ulps = 1000 if name in ("digamma", "erfc") and dtype == "float64" else 6
            assert_same(results[name], expected, ulps, floor, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_have_xlas_special_values(dtype):
    names = " ".join([*ROUNDED, "exp2", "erf_inv"])
    x = extremes(dtype)
    # XLA's own formulas lose digits far out, where only the kind of the result is compared.
    actual, expected = natively(each(names), x)(x), jax.jit(each(names))(x)
    for (path, one), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        what, is_near = jax.tree_util.keystr(path), ~(np.abs(x) > 100) | ~np.isfinite(other)
        if "digamma" in what:  # At 0 it is NaN before JAX 0.11, and since then the limit.
            other = np.where(x == 0, special.digamma(x), other)
        assert_same(one[is_near], np.asarray(other)[is_near], 200, 0.1, what)
        assert_same(np.isfinite(one), np.isfinite(other), what=what)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_inverse_error_function_is_right_into_the_tails(dtype):
    """XLA's own loses up to five digits there before JAX 0.12."""
    gaps = np.geomspace(np.finfo(dtype).eps, 1, 500)
    x = np.concatenate([1 - gaps, gaps - 1]).astype(dtype)
    for found in natively(both_ways(lax.erf_inv), x)(x):
        assert_same(found, special.erfinv(x.astype(float)).astype(dtype), ulps=8)


@pytest.mark.parametrize("name", ["log2", "one_minus_square", "fma", "fmuladd", "polynomial"])
def test_the_primitives_of_newer_versions(name):
    if not hasattr(lax, name):
        pytest.skip("This JAX does not have it.")
    x, y, z = np.random.default_rng(0).normal(size=(3, 21))
    rest = {"log2": (), "one_minus_square": (), "polynomial": ([y, 2.0, z, -0.5],)}.get(
        name, (y, z)
    )
    assert_like_xla(lambda x: getattr(lax, name)(x, *rest), x, floor=10)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_higher_derivatives_of_lgamma(order, dtype):
    x = np.array([*np.geomspace(1e-3, 1e6, 40), -0.3, -2.75, -20.125, 0, np.inf, np.nan], dtype)
    derivative = lax.digamma
    for _ in range(order):
        derivative = jax.grad(derivative)
    exact = special.polygamma(order, x.astype(float)).astype(dtype)
    assert_same(natively(jax.vmap(derivative), x)(x), exact, ulps=40)


def test_the_tangent_of_an_integer_may_pass_through_a_program():
    def fun(x, n):
        scaled = jax.jit(lambda x, n: (x * n, n + 1))
        return jax.jvp(scaled, (x, n), (x, np.zeros(n.shape, jax.dtypes.float0)))

    x, n = np.linspace(0, 1, 9), np.arange(9)
    assert_like_xla(lambda x, n: fun(x, n)[1][0], x, n)
    with model_error("derivative by an integer"):
        natively(fun, x, n)


@pytest.mark.slow
def test_incomplete_functions_give_xlas_results():
    values = np.array([0, 1e-3, 0.3, 1, 2.5, 40, np.inf, -1, np.nan])
    a, x = all_tuples(values)
    # At a shape of 0 or infinity the native result is the limit, which XLA gives only for some x.
    is_proper = (a != 0) & (a != np.inf)
    assert_like_xla(each("igamma igammac"), a[is_proper], x[is_proper], ulps=1e4, floor=1e-3)
    assert_like_xla(each("betainc"), *all_tuples(values, 3), ulps=1e4, floor=1e-3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_numbers_below_the_least_normal_count_as_zero_only_inside(dtype):
    x = np.full(9, np.finfo(dtype).tiny / 4, dtype)
    assert_like_xla(both_ways(lambda x: (x * 1e30, x > 0, jnp.log(x), 1 / x)), x)
    assert np.all(x * 2 > 0)


def test_every_operation_is_in_some_test():
    tested = {*ROUNDED, *" ".join(itertools.chain(*EXACT.values())).replace("bitwise_", "").split()}
    tested |= {"exp2", "erf_inv", "igamma", "igammac", "regularized_incomplete_beta", "atan2"}
    tested |= {"log2", "one_minus_square", "fma", "fmuladd"}
    primitives = {name for name in OPERATIONS if hasattr(lax, f"{name}_p")}
    assert primitives - tested == {"copy", "pow"}


def test_the_comparison_can_fail():
    x = extremes("float32")
    with pytest.raises(AssertionError):
        assert_same(natively(functools.partial(jnp.fmax, 0), x)(x), jnp.maximum(0, x))
