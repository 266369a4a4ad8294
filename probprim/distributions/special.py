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
    has_count = k > 0
    ratio = jnp.where(has_count, mean * (1 / jnp.where(has_count, k, 1.0)), 1.0)
    # Both uses must see the same rounded ratio. This keeps a fused multiply-add from one of them.
    ratio = jnp.where(ratio < 0, jnp.nan, ratio)
    return jnp.where(has_count, k * (ratio - 1 - jnp.log(ratio)), mean)


def deviance_from_log(k: jax.Array, log_mean: jax.Array) -> jax.Array:
    """The same, for a mean that may underflow."""
    has_count = k > 0
    log_ratio = log_mean - jnp.log(jnp.where(has_count, k, 1.0))
    excess = jnp.expm1(log_ratio)
    return jnp.where(has_count, k * (excess - jnp.where(has_count, log_ratio, 0.0)), excess + 1)


def log1mexp(x: jax.Array) -> jax.Array:
    """log(1 - exp(x)), for negative x."""
    is_near = x > -0.7
    near, far = jnp.where(is_near, x, -0.7), jnp.where(is_near, -0.7, x)
    return jnp.where(is_near, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def _laplace_log_cdf(z: jax.Array) -> jax.Array:
    return jnp.where(z < 0, z - jnp.log(2.0), jnp.log1p(-0.5 * jnp.exp(-jnp.where(z < 0, 0.0, z))))


# The log CDF of each symmetric family, standardised.
_SYMMETRIC = {
    dist.Normal: special.log_ndtr,
    dist.Logistic: jax.nn.log_sigmoid,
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
        return special.log_ndtr(sign * (jnp.log(x) - d.loc) / d.scale)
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
