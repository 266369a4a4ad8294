"""The elementwise operations, by the names of JAX's primitives, each with the meaning XLA gives it.

To add one, add a line to `OPERATIONS`.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from . import elementary
from .assembly import BOOL, Register, subroutine, where
from .libraries import libm, special


def _extreme(for_floats: str, for_integers: str) -> Callable[[Register, Register], Register]:
    """Returns the operation "max" or "min", given the stems of LLVM's names for it."""

    def extreme(x: Register, y: Register) -> Register:
        if x.dtype == BOOL:
            return x | y if for_integers == "max" else x & y
        names = {"f": for_floats, "i": f"s{for_integers}", "u": f"u{for_integers}"}
        return x.intrinsic(names[x.dtype.kind], y)

    return extreme


def _abs(x: Register) -> Register:
    if x.dtype.kind == "f":
        return x.intrinsic("fabs")
    return x.intrinsic("abs", last=", i1 false") if x.dtype.kind == "i" else x


def _sign(x: Register) -> Register:
    return where(x > 0, 1, where(x < 0, -1, x))


def _safe_divisor(x: Register, y: Register) -> Register:
    """Returns `y`, with 1 in place of the divisors of `x` on which a processor would trap."""
    traps = y == 0
    if x.dtype.kind == "i":
        traps |= (x == np.iinfo(x.dtype).min) & (y == -1)
    return where(traps, 1, y)


def _divide(x: Register, y: Register) -> Register:
    """Returns x / y. As in XLA, an integer divided by 0 has all its bits set."""
    return x / y if x.dtype.kind == "f" else where(y == 0, -1, x / _safe_divisor(x, y))


def _remainder(x: Register, y: Register) -> Register:
    """Returns the remainder of x / y. As in XLA, an integer divided by 0 leaves itself."""
    return x % y if x.dtype.kind == "f" else where(y == 0, x, x % _safe_divisor(x, y))


def _logical_shift(
    shift: Callable[[Register, Register], Register],
) -> Callable[[Register, Register], Register]:
    """Returns `shift` as an operation that gives 0 for a shift by the type's width or more."""
    return lambda x, y: where(y.view("u") < x.width, shift(x.view("u"), y), 0)


def _shift_right_arithmetic(x: Register, y: Register) -> Register:
    return x.view("i") >> y.view("u").intrinsic("umin", x.width - 1)


def _total_order(x: Register) -> Register:
    """Returns integers in the order of these floats, from -NaN by -0 and 0 to NaN."""
    bits = x.view("i")
    return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@subroutine
def _threefry(key: Register, counter: Register) -> Register:
    """Returns the hash Threefry-2x32 of `counter`, with 20 rounds (Salmon et al. 2011).

    Each pair of words is one 64-bit number. The constants are the paper's.
    """
    k0, k1 = [(key >> shift).astype(np.uint32) for shift in (0, 32)]
    x0, x1 = [(counter >> shift).astype(np.uint32) for shift in (0, 32)]
    keys = [k0, k1, k0 ^ k1 ^ 0x1BD11BDA]
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = x1.intrinsic("fshl", x1, rotation) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + group
    return x0.astype(np.uint64) | (x1.astype(np.uint64) << 32)


# These take one number at a time, so a nest that holds one is serial.
SERIAL: dict[str, Callable[..., Register]] = {
    "sin": libm("sin"),
    "cos": libm("cos"),
    "tan": libm("tan"),
    "asin": libm("asin"),
    "acos": libm("acos"),
    "atan": libm("atan"),
    "atan2": libm("atan2"),
    "sinh": libm("sinh"),
    "cosh": libm("cosh"),
    "asinh": libm("asinh"),
    "acosh": libm("acosh"),
    "atanh": libm("atanh"),
    "cbrt": libm("cbrt"),
    "pow": libm("pow"),
    "erf": libm("erf"),
    "erfc": libm("erfc"),
    "nextafter": libm("nextafter"),
    "bessel_i0e": special("i0e"),
    "bessel_i1e": special("i1e"),
    "igamma": special("gammainc"),
    "igammac": special("gammaincc"),
    "regularized_incomplete_beta": special("betainc"),
}

# These take vectors, and some tens of instructions.
LONG: dict[str, Callable[..., Register]] = {
    "exp": elementary.exp,
    "exp2": lambda x: elementary.exp(x * math.log(2)),
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log2": lambda x: elementary.log(x) / math.log(2),
    "log1p": elementary.log1p,
    "logistic": lambda x: 1 / (elementary.exp(-x) + 1),
    "tanh": elementary.tanh,
    "erf_inv": elementary.erf_inv,
    "lgamma": elementary.lgamma,
    "digamma": elementary.digamma,
    "threefry": _threefry,
}

# A result is converted to its node's type afterwards, which is all that a conversion needs.
OPERATIONS: dict[str, Callable[..., Register]] = {
    **SERIAL,
    **LONG,
    "copy": lambda x: x,
    "select": where,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "neg": operator.neg,
    "abs": _abs,
    "sign": _sign,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x + 1) * (1 - x),
    "fma": lambda x, y, z: x.intrinsic("fma", y, z),
    "fmuladd": lambda x, y, z: x.intrinsic("fmuladd", y, z),
    "max": _extreme("maximum", "max"),
    "min": _extreme("minimum", "min"),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "is_finite": lambda x: x.intrinsic("fabs") < math.inf,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": _logical_shift(operator.lshift),
    "shift_right_logical": _logical_shift(operator.rshift),
    "shift_right_arithmetic": _shift_right_arithmetic,
    "population_count": lambda x: x.intrinsic("ctpop"),
    "clz": lambda x: x.intrinsic("ctlz", last=", i1 false"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round_away": lambda x: x.intrinsic("round"),
    "round_even": lambda x: x.intrinsic("roundeven"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "bits_of_float": lambda x: x.view("u"),
    "float_of_bits": lambda x: x.view("f"),
    "total_order": _total_order,
}
