"""Log probabilities of tails and intervals, which keep their digits however far out they lie.

A CDF rounds to 1 in the upper tail and underflows in the lower, so its log is useless in both. Each
family here computes the log of a tail that it knows accurately, and `_either` gets the other tail
from that by log(1 - exp(x)). The mass of an interval is a difference of two tails, taken on the
side where they are small.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import softplus
from numpyro import distributions as dist
from numpyro.distributions import truncated
from numpyro.distributions.discrete import ZeroInflatedProbs

from .._util.errors import usage_error
from . import parts, supports
from .incomplete import log_beta_tail, log_gamma_tail
from .special import log1mexp, log_mixture, log_sigmoid, normal_log_cdf, normal_quantile, real

# 1 for the probability at or below a point, and -1 for that above it. It may be an array of both.
Sign = Any
Tail = Callable[[Any, jax.Array, Sign], jax.Array]

TAILS: dict[type, Tail] = {}
_TRUNCATED_NAMES = [
    f"{ends}Truncated{base}"
    for ends in ("Left", "Right", "TwoSided")
    for base in ("Distribution", "Gamma")
]
# The truncated classes that the installed version of NumPyro has.
TRUNCATED = tuple(getattr(truncated, name) for name in _TRUNCATED_NAMES if hasattr(truncated, name))
# The log of a number so small that it vanishes beside 1, even in float64, where that happens from
# about -37. Below it a first-order formula is exact. Much lower, float32 would underflow first.
_LOG_TINY = -40.0


def log_tail(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    """Returns log P(X <= x) where `sign` is 1, and log P(X > x) where it is -1.

    `x` may be infinite, or outside the support.
    """
    low, high = supports.bounds(d)
    is_count = supports.is_discrete(d)
    d = parts.unwrapped(d)
    x = jnp.floor(x) if is_count else x
    is_before = x < low if is_count else x <= low
    is_after = x >= high
    tail = parts.replacement(TAILS, d, "cdf") or _by_cdf
    inside = tail(d, jnp.where(is_before | is_after, inner_point(d, x), x), sign)
    return jnp.where(is_before | is_after, jnp.where(is_after == (sign > 0), 0.0, -jnp.inf), inside)


def has_tails(d: dist.Distribution) -> bool:
    """Returns whether `log_tail` works for `d`, by a registered tail or by its own `cdf`."""
    d = parts.unwrapped(d)
    return bool(parts.replacement(TAILS, d, "cdf")) or type(d).cdf is not dist.Distribution.cdf


def require_tails(d: Any, purpose: str) -> None:
    """Raises unless `d` is scalar, has tails and has no point mass.

    `purpose` is a word for the message, such as "truncated".
    """
    is_scalar = isinstance(d, dist.Distribution) and not d.event_shape
    if not (is_scalar and has_tails(d)) or parts.has_point_mass(d):
        raise usage_error(
            f"a {type(parts.unwrapped(d)).__name__} cannot be {purpose}.",
            "Use a scalar distribution that has a cdf, or put the log of the mass in a pp.factor.",
        )


def inner_point(d: dist.Distribution, like: jax.Array) -> jax.Array:
    """Returns a point inside the support, to stand in for an unused value.

    The unused branch of a `where` then makes no gradient NaN.
    """
    d = jax.lax.stop_gradient(parts.unwrapped(d))
    support = supports.support_of(d)
    if supports.is_whole_line(support) and hasattr(d, "scale"):
        return real(d.loc + d.scale)
    return real(support.feasible_like(like))


def nearer_tail(d: dist.Distribution, x: jax.Array) -> jax.Array:
    """Returns the sign of the smaller tail at `x`. Differences of small tails lose no digits."""
    d, x = jax.lax.stop_gradient((parts.unwrapped(d), x))
    is_symmetric = type(d) in (*_SYMMETRIC, dist.StudentT)
    # -0.7 is about log(1 / 2). Near the median either tail will do.
    return jnp.where(x > d.loc if is_symmetric else log_tail(d, x, -1) < -0.7, -1.0, 1.0)


def log_mass(d: dist.Distribution, low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns the log probability of low < x <= high."""
    sign = nearer_tail(d, low)
    large = log_tail(d, jnp.where(sign < 0, low, high), sign)
    small = log_tail(d, jnp.where(sign < 0, high, low), sign)
    is_empty = small >= large
    return jnp.where(is_empty, -jnp.inf, large + log1mexp(jnp.where(is_empty, -1.0, small - large)))


def ends_of(d: dist.Distribution) -> tuple[jax.Array, jax.Array]:
    """Returns the ends for which the truncated `d` keeps the part low < x <= high of its base.

    An open end is infinite. For a count, `low` is one less than the least count that is allowed.
    """
    low, high = getattr(d, "low", None), getattr(d, "high", None)
    low, high = real(-jnp.inf if low is None else low), real(jnp.inf if high is None else high)
    return jnp.ceil(low) - 1 if supports.is_discrete(d.base_dist) else low, high


def log_kept(d: dist.Distribution) -> jax.Array:
    """Returns the log of the mass that a truncated distribution keeps of its base."""
    low, high = ends_of(d)
    if getattr(d, "high", None) is None:
        return log_tail(d.base_dist, low, -1)
    if getattr(d, "low", None) is None:
        return log_tail(d.base_dist, high, 1)
    return log_mass(d.base_dist, low, high)


def normal_score(d: dist.Distribution, x: jax.Array) -> jax.Array:
    """Returns the z at which a standard normal's CDF equals the CDF of `d` at `x`."""
    if type(normal := parts.unwrapped(d)) is dist.Normal:
        return (x - normal.loc) / normal.scale
    sign = nearer_tail(d, x)
    return sign * normal_quantile(log_tail(d, x, sign))


def tail_of(*classes: type) -> Callable[[Tail], Tail]:
    """Returns a decorator that registers a function as the `log_tail` of these classes.

    The function is given only points inside the support.
    """

    def register(tail: Tail) -> Tail:
        TAILS.update(dict.fromkeys(classes, tail))
        return tail

    return register


def _either(log_p: jax.Array, is_below: Any, sign: Sign) -> jax.Array:
    """Returns the log tail that `sign` asks for, given `log_p`, the log of one tail.

    The given tail is the lower one where `is_below` is true, and otherwise the upper.
    """
    is_known = is_below == (sign > 0)
    if is_known is True:
        return log_p
    return jnp.where(is_known, log_p, log1mexp(jnp.where(is_known, -1.0, log_p)))


def _by_cdf(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    is_lower = sign > 0
    cdf = d.cdf(x)
    return jnp.log(jnp.where(is_lower, cdf, 1 - cdf))


def _by_hazard(log_hazard: jax.Array, sign: Sign) -> jax.Array:
    """Returns a log tail from the log of the cumulative hazard.

    The upper tail is exp(-hazard). Where the hazard is tiny, the lower tail is the hazard itself.
    """
    is_tiny = log_hazard < _LOG_TINY
    return _either(jnp.where(is_tiny, log_hazard, -jnp.exp(log_hazard)), is_tiny, sign)


def _laplace_log_cdf(z: jax.Array) -> jax.Array:
    return _either(jnp.where(z < 0, z, -z) - jnp.log(2.0), z < 0, 1)


def _soft_laplace_log_cdf(z: jax.Array) -> jax.Array:
    far = jnp.where(z < 0, z, -z)
    near = jnp.maximum(far, -20.0)  # From there on, arctan(t) is t to every digit of float64.
    return _either(jnp.log(2 / jnp.pi * jnp.arctan(jnp.exp(near))) + far - near, z < 0, 1)


# The log CDF of each symmetric family, standardised.
_SYMMETRIC: dict[type, Callable] = {
    dist.Normal: normal_log_cdf,
    dist.Logistic: log_sigmoid,
    dist.Laplace: _laplace_log_cdf,
    dist.SoftLaplace: _soft_laplace_log_cdf,
    dist.Cauchy: lambda z: jnp.log(jnp.arctan2(1.0, -z) / jnp.pi),
}


@tail_of(*_SYMMETRIC)
def _symmetric(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    return parts.replacement(_SYMMETRIC, d, "cdf")(sign * (x - d.loc) / d.scale)


@tail_of(dist.StudentT)
def _student_t(d: dist.StudentT, x: jax.Array, sign: Sign) -> jax.Array:
    z, df = (x - d.loc) / d.scale, real(d.df)
    z += jnp.where(jnp.abs(z) < 1e-15, 2e-15, 0.0)  # At 0 the slope would be 0 times infinity.
    near = jnp.clip(z, -1e12, 1e12)  # From there on the tail is a power.
    beyond = log_beta_tail(df / 2, real(0.5), df / (df + near**2), near**2 / (df + near**2))
    further = df * jnp.log(jnp.where(z == near, 1.0, jnp.abs(z) / 1e12))
    return _either(_either(*beyond, 1) - further - jnp.log(2.0), z < 0, sign)


def _abs_normal_tail(z: jax.Array, sign: Sign) -> jax.Array:
    """Returns a log tail of |Z| at `z`, where Z is standard normal."""
    is_small = z < 1
    near = jnp.log(jax.lax.erf(jnp.where(is_small, z, 1.0) * 0.5**0.5))
    return _either(jnp.where(is_small, near, normal_log_cdf(-z) + jnp.log(2.0)), is_small, sign)


@tail_of(dist.HalfNormal)
def _half_normal(d: dist.HalfNormal, x: jax.Array, sign: Sign) -> jax.Array:
    return _abs_normal_tail(x / d.scale, sign)


@tail_of(dist.Levy)
def _levy(d: dist.Levy, x: jax.Array, sign: Sign) -> jax.Array:
    return _abs_normal_tail(jnp.sqrt(d.scale / (x - d.loc)), -sign)


@tail_of(dist.HalfCauchy)
def _half_cauchy(d: dist.HalfCauchy, x: jax.Array, sign: Sign) -> jax.Array:
    return jnp.log(2 / jnp.pi * jnp.arctan((x / d.scale) ** sign))


@tail_of(dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
def _asymmetric_laplace(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    scale, kappa = d.scale, getattr(d, "asymmetry", None)
    if kappa is None:
        kappa = jnp.sqrt(d.quantile / (1 - d.quantile))
        scale = scale * kappa / d.quantile
    z = (x - d.loc) / scale
    rate = jnp.where(z < 0, -1 / kappa, kappa)
    return _either(-rate * z - jnp.log1p(rate**2), z < 0, sign)


@tail_of(dist.Exponential)
def _exponential(d: dist.Exponential, x: jax.Array, sign: Sign) -> jax.Array:
    return _either(-x * d.rate, False, sign)


@tail_of(dist.Weibull)
def _weibull(d: dist.Weibull, x: jax.Array, sign: Sign) -> jax.Array:
    return _by_hazard(d.concentration * jnp.log(x / d.scale), sign)


@tail_of(dist.Gumbel)
def _gumbel(d: dist.Gumbel, x: jax.Array, sign: Sign) -> jax.Array:
    return _by_hazard((d.loc - x) / d.scale, -sign)


@tail_of(dist.Gompertz)
def _gompertz(d: dist.Gompertz, x: jax.Array, sign: Sign) -> jax.Array:
    return _either(-d.concentration * jnp.expm1(x * d.rate), False, sign)


@tail_of(dist.Dagum)
def _dagum(d: dist.Dagum, x: jax.Array, sign: Sign) -> jax.Array:
    far = d.sharpness * jnp.log(d.scale / x)
    near = jnp.maximum(far, _LOG_TINY)
    return _by_hazard(jnp.log(d.concentration * softplus(near)) + far - near, -sign)


@tail_of(dist.Kumaraswamy)
def _kumaraswamy(d: dist.Kumaraswamy, x: jax.Array, sign: Sign) -> jax.Array:
    far = d.concentration1 * jnp.log(x)
    near = jnp.maximum(far, _LOG_TINY)
    return _by_hazard(jnp.log(-d.concentration0 * log1mexp(near)) + far - near, sign)


@tail_of(dist.LowerTruncatedPowerLaw)
def _power_law(d: dist.LowerTruncatedPowerLaw, x: jax.Array, sign: Sign) -> jax.Array:
    return _either((1 + d.alpha) * jnp.log(x / d.low), False, sign)


@tail_of(dist.Uniform, dist.DiscreteUniform)
def _uniform(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    low = d.low - d.support.is_discrete
    return jnp.log(jnp.where(sign > 0, x - low, d.high - x) / (d.high - low))


@tail_of(dist.Gamma)
def _gamma(d: dist.Gamma, x: jax.Array, sign: Sign) -> jax.Array:
    return _either(*log_gamma_tail(real(d.concentration), x * d.rate), sign)


@tail_of(dist.Beta)
def _beta(d: dist.Beta, x: jax.Array, sign: Sign) -> jax.Array:
    return _either(*log_beta_tail(real(d.concentration1), real(d.concentration0), x, 1 - x), sign)


@tail_of(dist.Poisson)
def _poisson(d: dist.Poisson, k: jax.Array, sign: Sign) -> jax.Array:
    return _either(*log_gamma_tail(k + 1, real(d.rate)), -sign)


@tail_of(dist.BinomialProbs, dist.BinomialLogits)
def _binomial(d: dist.Distribution, k: jax.Array, sign: Sign) -> jax.Array:
    failures = jnp.maximum(d.total_count - k, 1)
    return _either(*log_beta_tail(k + 1, failures, *both_chances(d)), -sign)


@tail_of(dist.GammaPoisson)
def _negative_binomial(d: dist.GammaPoisson, k: jax.Array, sign: Sign) -> jax.Array:
    rate = real(d.rate)
    chances = rate / (1 + rate), 1 / (1 + rate)
    return _either(*log_beta_tail(real(d.concentration), k + 1, *chances), sign)


@tail_of(dist.GeometricProbs, dist.GeometricLogits)
def _geometric(d: dist.Distribution, k: jax.Array, sign: Sign) -> jax.Array:
    log_failure = log_sigmoid(-real(d.logits)) if _has_logits(d) else jnp.log1p(-real(d.probs))
    return _either((k + 1) * log_failure, False, sign)


@tail_of(dist.OrderedLogistic)
def _ordered_logistic(d: dist.OrderedLogistic, k: jax.Array, sign: Sign) -> jax.Array:
    is_next = k[..., None] == jnp.arange(d.cutpoints.shape[-1])
    return log_sigmoid(sign * (jnp.where(is_next, d.cutpoints, 0).sum(-1) - d.predictor))


@tail_of(ZeroInflatedProbs)
def _zero_inflated(d: dist.Distribution, k: jax.Array, sign: Sign) -> jax.Array:
    return _either(jnp.log1p(-real(d.gate)) + log_tail(d.base_dist, k, -1), False, sign)


def _has_logits(d: dist.Distribution) -> bool:
    return "logits" in d.arg_constraints


def both_chances(d: dist.Distribution) -> tuple[jax.Array, jax.Array]:
    """Returns the chances of a success and a failure, to as many digits as the parameter gives."""
    if _has_logits(d):
        return jax.nn.sigmoid(real(d.logits)), jax.nn.sigmoid(-real(d.logits))
    return real(d.probs), 1 - real(d.probs)


@tail_of(dist.TransformedDistribution)
def _transformed(d: dist.TransformedDistribution, x: jax.Array, sign: Sign) -> jax.Array:
    if isinstance(d, dist.FoldedDistribution):
        beyond = jnp.logaddexp(log_tail(d.base_dist, x, -1), log_tail(d.base_dist, -x, 1))
        return jnp.where(sign > 0, log_mass(d.base_dist, -x, x), beyond)
    for transform in reversed(d.transforms):
        x, sign = transform.inv(x), sign * transform.sign
    return log_tail(d.base_dist, x, sign)


@tail_of(dist.MixtureSameFamily, dist.MixtureGeneral)
def _mixture(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    if isinstance(d, dist.MixtureGeneral):
        each = (log_tail(one, x, sign) for one in d.component_distributions)
        tails = jnp.stack(jnp.broadcast_arrays(*each), -1)
    else:
        tails = log_tail(d.component_distribution, x[..., None], jnp.expand_dims(sign, -1))
    return log_mixture(d.mixing_distribution, tails)


@tail_of(*TRUNCATED)
def of_truncated(d: dist.Distribution, x: jax.Array, sign: Sign) -> jax.Array:
    """Returns a log tail of a truncated distribution, as a share of the mass that it keeps."""
    low, high = ends_of(d)
    ends = jnp.where(sign > 0, low, x), jnp.where(sign > 0, x, high)
    return log_mass(d.base_dist, *ends) - log_kept(d)
