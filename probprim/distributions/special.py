"""Forms of special functions that keep their digits where the usual ones cancel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special
from numpyro import distributions as dist


def stirling_rest(k: jax.Array) -> jax.Array:
    """log k! - (k log k - k), which stays small as k grows."""
    is_large = k > 30
    large, small = jnp.where(is_large, k, 30.0), jnp.where(is_large | (k == 0), 1.0, k)
    series = (
        0.5 * jnp.log(2 * jnp.pi * large)
        + (1 / 12 - (1 / 360 - large**-2 / 1260) / large**2) / large
    )
    direct = special.gammaln(small + 1) - small * jnp.log(small) + small
    return jnp.where(is_large, series, jnp.where(k == 0, 0.0, direct))


def deviance(k: jax.Array, mean: jax.Array) -> jax.Array:
    """k log(k / mean) + mean - k, as in Loader's saddle-point form of the binomial."""
    is_zero = (k == 0).astype(mean.dtype)
    ratio = mean * ((1 - is_zero) / (k + is_zero)) + is_zero
    # Both uses must see the same rounded ratio. This keeps a fused multiply-add from one of them.
    ratio = jnp.where(ratio < 0, jnp.nan, ratio)
    return k * (ratio - 1 - jnp.log(ratio)) + is_zero * mean


def refined(plain: jax.Array, size: jax.Array, exact: Callable, *args: jax.Array) -> jax.Array:
    """Returns `plain`, or `exact(*args)` if `size` is so large that `plain` loses its digits.

    Only the value loses digits, so the gradient is always that of the plain form.
    """
    fixed, size, args = jax.lax.stop_gradient((plain, size, args))
    if jax.default_backend() != "cpu":  # A branch would wait for the host.
        return with_value(plain, exact(*args))
    is_large = needs_exact_form(size > (1e5 if plain.dtype == jnp.float64 else 100))
    return with_value(plain, jax.lax.cond(is_large, lambda: exact(*args), lambda: fixed))


@jax.jit  # `rewrites.sums` recognises this call by its name in the jaxpr.
def needs_exact_form(is_large: jax.Array) -> jax.Array:
    return is_large.any()


@jax.custom_jvp
def with_value(plain: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `plain`."""
    return value


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[0]))


@jax.custom_jvp
def log_with_finite_slope(x: jax.Array) -> jax.Array:
    """`log(x)`, with a finite derivative at 0, so that an unused log(0) spoils no gradient."""
    return jnp.log(x)


log_with_finite_slope.defjvps(lambda tangent, _, x: tangent / jnp.where(x == 0, 1.0, x))


def log_sigmoid(x: jax.Array) -> jax.Array:
    """Takes one exponential for value and gradient together, and has the right slope at 0."""
    return jnp.where(x < 0, x, 0.0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


@jax.custom_jvp
def _normal_log_cdf(z: jax.Array) -> jax.Array:
    """Uses the asymptotic series near underflow. It is faster than `special.log_ndtr`."""
    is_far = z < (-30.0 if z.dtype == jnp.float64 else -10.0)
    far = jnp.where(is_far, z, -1.0)
    w = 1 / far**2
    series = (1 - w * (1 - 3 * w * (1 - 5 * w * (1 - 7 * w)))) / (-far * (2 * jnp.pi) ** 0.5)
    inside = jnp.where(is_far, series, 0.5 * special.erfc(-z * 0.5**0.5))
    return jnp.log(inside) - jnp.where(is_far, 0.5 * far**2, 0.0)


@_normal_log_cdf.defjvp
def _normal_log_cdf_slope(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    z, value = primals[0], _normal_log_cdf(*primals)
    is_far = z < (-1e3 if z.dtype == jnp.float64 else -30.0)
    near = jnp.exp(jnp.where(is_far, 0.0, -0.5 * z**2 - value)) * (2 * jnp.pi) ** -0.5
    return value, tangents[0] * jnp.where(is_far, -z - 1 / jnp.where(is_far, z, 1.0), near)


def log_partial_moment(mean: jax.Array, power: int) -> jax.Array:
    """log E[max(r, 0) ** power] for r ~ N(mean, 1), from the ratios of successive moments."""
    is_far = mean < -2
    near, far = jnp.where(is_far, 0.0, mean), jnp.where(is_far, mean, -2.0)
    # Their recurrence is stable upwards near the centre, and downwards in the tail.
    upward = [near + jnp.exp(dist.Normal().log_prob(near) - _normal_log_cdf(near))]
    for n in range(1, power):
        upward.append(near + n / upward[-1])
    orders = jnp.arange(1.0, power + 64, dtype=far.dtype)
    _, downward = jax.lax.scan(lambda r, n: (n / (r - far),) * 2, -far, orders, reverse=True)
    ratios = jnp.where(is_far, downward[:power], jnp.stack(upward))
    return _normal_log_cdf(mean) + jnp.log(ratios).sum(0)


def log1mexp(x: jax.Array) -> jax.Array:
    """log(1 - exp(x)), for negative x."""
    is_near = x > -0.7
    near, far = jnp.where(is_near, x, -0.7), jnp.where(is_near, -0.7, x)
    return jnp.where(is_near, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def _laplace_log_cdf(z: jax.Array) -> jax.Array:
    return jnp.where(z < 0, z - jnp.log(2.0), jnp.log1p(-0.5 * jnp.exp(-jnp.where(z < 0, 0.0, z))))


# The log CDF of each symmetric family, standardised.
_SYMMETRIC: dict[type, Callable] = {
    dist.Normal: _normal_log_cdf,
    dist.Logistic: log_sigmoid,
    dist.Laplace: _laplace_log_cdf,
    dist.Cauchy: lambda z: jnp.log(jnp.arctan2(1.0, -z) / jnp.pi),
}


def log_tail(d: dist.Distribution, x: jax.Array, sign: int | jax.Array) -> jax.Array:
    """The log probability below x where `sign` is 1, and above x where it is -1."""

    def by_sign(below: Callable[[], jax.Array], above: Callable[[], jax.Array]) -> jax.Array:
        if isinstance(sign, int):
            return below() if sign > 0 else above()
        return jnp.where(sign > 0, below(), above())

    d = _unexpanded(d)
    if type(d) in _SYMMETRIC:
        return _SYMMETRIC[type(d)](sign * (x - d.loc) / d.scale)
    if isinstance(d, dist.StudentT | dist.SoftLaplace):
        return jnp.log(d.cdf(d.loc + sign * (x - d.loc)))
    if isinstance(d, dist.LogNormal):
        return _normal_log_cdf(sign * (jnp.log(x) - d.loc) / d.scale)
    if isinstance(d, dist.Exponential | dist.Weibull):
        hazard = x * d.rate if isinstance(d, dist.Exponential) else (x / d.scale) ** d.concentration
        return by_sign(lambda: log1mexp(-hazard), lambda: -hazard)
    if isinstance(d, dist.Gamma):
        args = d.concentration, x * d.rate
        return jnp.log(by_sign(lambda: special.gammainc(*args), lambda: special.gammaincc(*args)))
    if isinstance(d, dist.Beta):
        a, b = d.concentration1, d.concentration0
        return jnp.log(by_sign(lambda: d.cdf(x), lambda: special.betainc(b, a, 1 - x)))
    return jnp.log(by_sign(lambda: d.cdf(x), lambda: 1 - d.cdf(x)))


def _unexpanded(d: dist.Distribution) -> dist.Distribution:
    return _unexpanded(d.base_dist) if isinstance(d, dist.ExpandedDistribution) else d


def _nearer_tail(d: dist.Distribution, x: jax.Array) -> jax.Array:
    """Returns the `sign` for `log_tail` that picks the smaller tail, which is the accurate one."""
    d, x = jax.lax.stop_gradient((_unexpanded(d), x))
    return jnp.where(x > d.loc if type(d) in _SYMMETRIC else d.cdf(x) > 0.5, -1.0, 1.0)


def inner_point(d: dist.Distribution, like: jax.Array) -> jax.Array:
    """A stand-in for a value that is not used, so that no gradient is NaN."""
    d = jax.lax.stop_gradient(_unexpanded(d))
    is_symmetric = type(d) in _SYMMETRIC or isinstance(d, dist.StudentT)
    return d.loc + d.scale if is_symmetric else d.support.feasible_like(like)


def log_mass(d: dist.Distribution, low: jax.Array, high: jax.Array) -> jax.Array:
    """The log probability of an interval. An end may be infinite."""
    stand_in = inner_point(d, low)
    sign = jnp.where(jnp.isinf(low), 1.0, _nearer_tail(d, low))
    inner, outer = jnp.where(sign < 0, low, high), jnp.where(sign < 0, high, low)
    tails = [log_tail(d, jnp.where(jnp.isinf(x), stand_in, x), sign) for x in (inner, outer)]
    large = jnp.where(jnp.isinf(inner), 0.0, tails[0])
    rest = log1mexp(jnp.where(jnp.isinf(outer), -1.0, tails[1] - large))
    return large + jnp.where(jnp.isinf(outer), 0.0, rest)


def normal_score(d: dist.Distribution, x: jax.Array) -> jax.Array:
    """The standard normal quantile of the same rank as x."""
    if type(normal := _unexpanded(d)) is dist.Normal:
        return (x - normal.loc) / normal.scale
    sign = _nearer_tail(d, x)
    tail = log_tail(d, x, sign)
    far = -jnp.sqrt(-2 * tail - jnp.log(-4 * jnp.pi * tail))
    z = jnp.where(tail > -60, special.ndtri(jnp.exp(tail)), far)
    for _ in range(2):  # Newton's method. Its last step carries the gradient.
        z = jax.lax.stop_gradient(z)
        log_cdf, slope = jax.jvp(_normal_log_cdf, (z,), (jnp.ones_like(z),))
        z += (tail - log_cdf) / slope
    return sign * z
