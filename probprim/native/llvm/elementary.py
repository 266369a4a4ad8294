"""The functions that models call most, written for vectors, which the C library does not take.

Most bring their argument into a narrow range by an identity, and sum a series there, with as many
terms as the type's digits need. Special cases are selected, and never branched to, so that all
lanes run the same instructions. A scalar's exponential or logarithm goes to the C library.

Each function is within a few units in the last place, except that `lgamma` and `digamma` keep that
error in absolute terms near their zeros, as XLA's do.
"""

import math
from collections.abc import Sequence

import numpy as np

from .assembly import Register, subroutine, where
from .libraries import libm

# The logarithm of 2 is split so that the first part times an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
# These are the Bernoulli numbers B2, B4 and so on, which make Stirling's series.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# From here on that series is exact to float64. A lower start would lose digits, and a higher one
# would take more steps in `_raised`.
_STIRLING_FROM = 10

# These are the polynomials of Giles (2012), "Approximating the erfinv function", which XLA uses
# too. Each comes with the least w for which it holds, and the centre of its variable.
# fmt: off
_ERF_INV: dict[int, list[tuple[float, float, Sequence[float]]]] = {32: [
    (0, 2.5, (
        1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-06,
        -3.5233877e-06, 3.43273939e-07, 2.81022636e-08,
    )),
    (5, 3, (
        2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844,
        0.00134934322, 0.000100950558, -0.000200214257,
    )),
], 64: [
    (0, 3.125, (
        1.6536545626831027, 0.24015818242558962, -0.006033670871430149, -0.000740702534166267,
        0.00018673420803405714, -1.3882523362786469e-05, -1.3654692000834679e-06,
        4.2347877827932404e-07, -2.9070369957882005e-08, -4.112633980346984e-09,
        1.0512122733215323e-09, -5.415412054294628e-11, -1.2975133253453532e-11,
        2.6335093153082323e-12, -8.151934197605472e-14, -4.054566272975207e-14,
        6.637638134358324e-15, 2.0972767875968562e-17, -1.333171662854621e-16,
        1.1157877678025181e-17, 1.28584807152564e-18, -1.6850591381820166e-19,
        -3.64441206401782e-21,
    )),
    (6.25, 3.25, (
        3.0838856104922208, 1.0052589676941592, 0.005370914553590064, -0.003751208507569241,
        0.002491442096107851, -0.0016882755560235047, 0.0009532893797373805,
        -0.0003550375203628475, 2.4031110387097894e-05, 6.828485145957318e-05,
        -4.7318229009055734e-05, 1.2475304481671779e-05, 2.9234449089955446e-06,
        -4.013867526981546e-06, 1.5027403968909828e-06, 1.8239629214389228e-08,
        -2.7517406297064545e-07, 9.075656193888539e-08, 2.2137376921775787e-09,
    )),
    (16, 5, (
        4.849906401408584, 1.0103004648645344, -0.00013871931833623122, -0.00021503011930044477,
        7.599527703001776e-05, -1.968177810553167e-05, 4.526062597223154e-06, -9.9298272942317e-07,
        2.2900482228026655e-07, -6.771199775845234e-08, 2.914795345090108e-08,
        -1.496002662714924e-08, 7.61570120807834e-09, -3.789465440126737e-09,
        1.5076572693500548e-09, -2.555641816996525e-10, -2.7109920616438573e-11,
    )),
]}
# fmt: on


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Evaluates a polynomial whose constant term comes first in `coefficients`.

    Even and odd powers are summed apart, which halves the chain of instructions that wait on each
    other.
    """
    square, halves = x * x, []
    for terms in (coefficients[1::2], coefficients[::2]):
        total = x.like(terms[-1])
        for coefficient in terms[-2::-1]:
            total = total.intrinsic("fmuladd", square, coefficient)
        halves.append(total)
    return halves[0].intrinsic("fmuladd", x, halves[1])


def _exponential(x: Register) -> tuple[Register, Register]:
    """Returns exp(x), and exp(r) - 1, where x = k log 2 + r and |r| is at most half of log 2."""
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    reach = 1.05 * math.log(info.max)  # From here on, the result overflows or underflows.
    x = where(x < -reach, -reach, x)
    x = where(x > reach, reach, x)
    # Adding this rounds to a whole number, and leaves k + 2 * bias in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + 2 * bias
    rounded = x.intrinsic("fmuladd", 1 / math.log(2), rounder)
    k = rounded - rounder
    r = k.intrinsic("fmuladd", -_LN2_LOW, k.intrinsic("fmuladd", -_LN2_HIGH, x))
    terms = [1 / math.factorial(n) for n in range(2, 14 if x.width == 64 else 8)]
    excess = (r * r).intrinsic("fmuladd", _polynomial(r, terms), r)
    # The factor 2**k is applied in two halves, since near either end it is no float itself.
    bits = rounded.view("u")
    half = bits >> 1
    first, second = ((part << info.nmant).view("f") for part in (half, bits - half))
    return excess.intrinsic("fmuladd", first, first) * second, excess


@subroutine
def _exp(x: Register) -> Register:
    return _exponential(x)[0]


@subroutine
def _expm1(x: Register) -> Register:
    power, excess = _exponential(x)
    # Under half of log 2, k is 0, so the excess is the result itself.
    return where(x.intrinsic("fabs") < 0.34, excess, power - 1)


def _logarithm(x: Register) -> Register:
    """Returns log(x), from a split of x as 2**k (1 + f) with 1 + f within a factor √2 of 1.

    With s = f / (2 + f), log(1 + f) is the series of 2 atanh(s).
    """
    info = np.finfo(x.dtype)
    one, least = (int(x.dtype.type(y).view(f"u{x.width // 8}")) for y in (1, math.sqrt(0.5)))
    bits = x.view("u") + (one - least)
    f = ((bits & (2**info.nmant - 1)) + least).view("f") - 1
    # The exponent is made a float by putting it in the lowest bits of a large one.
    large = x.like(2.0**info.nmant)
    k = ((bits >> info.nmant) | large.view("u")).view("f") - (2.0**info.nmant + info.maxexp - 1)
    s = f / (f + 2)
    square = s * s
    series = _polynomial(square, [2 / n for n in range(3, 23 if x.width == 64 else 11, 2)])
    small = s.intrinsic("fmuladd", square.intrinsic("fmuladd", series, -f), f)
    result = k.intrinsic("fmuladd", _LN2_HIGH, k.intrinsic("fmuladd", _LN2_LOW, small))
    result = where(x > 0, result, where(x == 0, -math.inf, x.like(math.nan)))
    return where(x == math.inf, x, result)


@subroutine
def _log(x: Register) -> Register:
    return _logarithm(x)


@subroutine
def _log1p(x: Register) -> Register:
    """Returns log(1 + x), corrected to first order for what rounding took from the sum."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _logarithm(rounded) + where(lost == lost, lost, 0)


def exp(x: Register) -> Register:
    return libm("exp")(x) if x.lanes == 1 else _exp(x)


def expm1(x: Register) -> Register:
    return libm("expm1")(x) if x.lanes == 1 else _expm1(x)


def log(x: Register) -> Register:
    # The C library would not take a number below the least normal float for 0, as a sum does.
    return libm("log")(x + 0) if x.lanes == 1 else _log(x)


def log1p(x: Register) -> Register:
    return libm("log1p")(x) if x.lanes == 1 else _log1p(x)


def tanh(x: Register) -> Register:
    excess = expm1(x.intrinsic("fabs") * -2)
    return (excess / (excess + 2)).intrinsic("copysign", x)


@subroutine
def erf_inv(x: Register) -> Register:
    w = -log((1 - x) * (x + 1))
    (_, centre, coefficients), *tails = _ERF_INV[x.width]
    ratio, root = _polynomial(w - centre, coefficients), w.intrinsic("sqrt")
    for least, centre, coefficients in tails:
        ratio = where(w < least, ratio, _polynomial(root - centre, coefficients))
    return where(x.intrinsic("fabs") == 1, math.inf, ratio) * x


def _sin_pi(x: Register) -> Register:
    """Returns sin(pi x) for x from -1/2 to 1/2."""
    terms = [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(1, 23, 2)]
    return x * _polynomial(x * x, terms)


def _raised(z: Register) -> tuple[Register, Register, Register]:
    """Moves a small z up to where Stirling's series holds.

    Returns the new z, the product of the numbers that it passed, and that product's derivative.
    """
    product, slope = z, z.like(1)
    for step in range(1, _STIRLING_FROM):
        factor = z + step
        product, slope = product * factor, slope.intrinsic("fmuladd", factor, product)
    is_small = z < _STIRLING_FROM
    raised = where(is_small, z + _STIRLING_FROM, z)
    return raised, where(is_small, product, 1), where(is_small, slope, 0)


@subroutine
def lgamma(x: Register) -> Register:
    """Returns log |Gamma(x)|, by Stirling's series in float64.

    A negative x is reflected: |Gamma(-z)| Gamma(z) = pi / |z sin(pi z)|.
    """
    narrow, x = x.dtype, x.astype(np.float64)
    # Just below 0 the reflection would overflow, and there the function is even.
    z, is_negative = x.intrinsic("fabs"), x < -1e-200
    y, product, _ = _raised(z)
    inverse = 1 / y
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI, 1)]
    series = inverse * _polynomial(inverse * inverse, terms) + (math.log(2 * math.pi) - 1) / 2
    stirling = (y - 0.5) * (log(y) - 1) + series
    sine = _sin_pi(z - z.intrinsic("roundeven")).intrinsic("fabs")
    result = stirling - log(where(is_negative, product / z * math.pi / sine, product))
    result = where(is_negative, -result, where((x == 1) | (x == 2), 0, result))
    return where((z == math.inf) | (is_negative & (sine == 0)), math.inf, result).astype(narrow)


@subroutine
def digamma(x: Register) -> Register:
    """Returns psi(x), by the derivative of Stirling's series in float64.

    A negative x is reflected: psi(1 - x) - psi(x) = pi / tan(pi x).
    """
    narrow, x = x.dtype, x.astype(np.float64)
    is_positive = x > 0
    y, product, slope = _raised(where(is_positive, x, 1 - x))
    inverse = 1 / y
    square = inverse * inverse
    series = square * _polynomial(square, [b / (2 * n) for n, b in enumerate(BERNOULLI, 1)])
    result = log(y) - (inverse * 0.5 + series + slope / product)
    fraction = x - x.intrinsic("roundeven")
    cotangent = _sin_pi(0.5 - fraction.intrinsic("fabs")) / _sin_pi(fraction)
    reflected = where(fraction == 0, math.nan, result - cotangent * math.pi)
    reflected = where(x == 0, -1 / x, reflected)
    return where(is_positive, result, reflected).astype(narrow)
