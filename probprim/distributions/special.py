"""Forms of special functions that keep their digits where the usual ones cancel."""

from typing import Any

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


def log_sigmoid(x: jax.Array) -> jax.Array:
    """With one exponential for value and gradient together, and the right slope at 0."""
    return jnp.where(x < 0, x, 0.0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


def _normal_log_cdf(z: jax.Array) -> jax.Array:
    """Where the CDF nears underflow, its asymptotic series. Faster than `special.log_ndtr`."""
    is_far = z < (-30.0 if z.dtype == jnp.float64 else -10.0)
    far = jnp.where(is_far, z, -1.0)
    w = 1 / far**2
    series = (1 - w * (1 - 3 * w * (1 - 5 * w * (1 - 7 * w)))) / (-far * (2 * jnp.pi) ** 0.5)
    inside = jnp.where(is_far, series, 0.5 * special.erfc(-z * 0.5**0.5))
    return jnp.log(inside) - jnp.where(is_far, 0.5 * far**2, 0.0)


def log1mexp(x: jax.Array) -> jax.Array:
    """log(1 - exp(x)), for negative x."""
    is_near = x > -0.7
    near, far = jnp.where(is_near, x, -0.7), jnp.where(is_near, -0.7, x)
    return jnp.where(is_near, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def _laplace_log_cdf(z: jax.Array) -> jax.Array:
    return jnp.where(z < 0, z - jnp.log(2.0), jnp.log1p(-0.5 * jnp.exp(-jnp.where(z < 0, 0.0, z))))


# The log CDF of each symmetric family, standardised.
_SYMMETRIC = {
    dist.Normal: _normal_log_cdf,
    dist.Logistic: log_sigmoid,
    dist.Laplace: _laplace_log_cdf,
    dist.Cauchy: lambda z: jnp.log(jnp.arctan2(1.0, -z) / jnp.pi),
}


def log_tail(d: Any, x: jax.Array, sign: Any) -> jax.Array:
    """The log probability below x if `sign` is 1, or above x if it is -1."""
    while isinstance(d, dist.ExpandedDistribution):
        d = d.base_dist
    if type(d) in _SYMMETRIC:
        return _SYMMETRIC[type(d)](sign * (x - d.loc) / d.scale)
    if isinstance(d, dist.StudentT | dist.SoftLaplace):
        return jnp.log(d.cdf(d.loc + sign * (x - d.loc)))
    if isinstance(d, dist.LogNormal):
        return _normal_log_cdf(sign * (jnp.log(x) - d.loc) / d.scale)
    if isinstance(d, dist.Exponential | dist.Weibull):
        hazard = x * d.rate if isinstance(d, dist.Exponential) else (x / d.scale) ** d.concentration
        return log1mexp(-hazard) if sign > 0 else -hazard
    if isinstance(d, dist.Gamma):
        return jnp.log(
            (special.gammainc if sign > 0 else special.gammaincc)(d.concentration, x * d.rate)
        )
    return jnp.log(d.cdf(x)) if sign > 0 else jnp.log1p(-d.cdf(x))


def log_mass(d: Any, low: Any, high: Any) -> jax.Array:
    """The log probability of an interval under a symmetric distribution. An end may be infinite."""
    # Of the two tails, the one that the interval lies in has digits to subtract.
    sign = jnp.where(low > d.loc, -1.0, 1.0)
    inner, outer = jnp.where(sign < 0, low, high), jnp.where(sign < 0, high, low)
    tails = [log_tail(d, jnp.where(jnp.isinf(x), d.loc + d.scale, x), sign) for x in (inner, outer)]
    large = jnp.where(jnp.isinf(inner), 0.0, tails[0])
    rest = log1mexp(jnp.where(jnp.isinf(outer), -1.0, tails[1] - large))
    return large + jnp.where(jnp.isinf(outer), 0.0, rest)
