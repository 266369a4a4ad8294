"""Forms of special functions that keep their digits where the usual ones cancel."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special
from jax.typing import ArrayLike
from numpyro import distributions as dist

from .._util import devices
from .._util.surrogates import with_value
from ..jaxpr.roots import root_near


def real(x: ArrayLike) -> jax.Array:
    """Returns `x` as an array of JAX's default float type."""
    return jnp.asarray(x, float)


def stirling_rest(k: jax.Array) -> jax.Array:
    """Returns log k! - (k log k - k), which stays small as k grows.

    At 0 the slope of k log k is infinite. This function and `deviance` both leave that term out
    there, so that their sum has the right derivatives by k.
    """
    is_large = k > 30  # From there, three terms of Stirling's series err by under 1e-13.
    large, small = jnp.where(is_large, k, 30.0), jnp.where(is_large, 1.0, k)
    series = (
        0.5 * jnp.log(2 * jnp.pi * large)
        + (1 / 12 - (1 / 360 - large**-2 / 1260) / large**2) / large
    )
    direct = special.gammaln(small + 1) - small * jnp.log(jnp.where(k == 0, 1.0, small)) + small
    direct = with_value(direct, jnp.where(k == 0, 0.0, direct))  # `gammaln(1)` is not quite 0.
    return jnp.where(is_large, series, direct)


def binomial_rest(successes: jax.Array, failures: jax.Array) -> jax.Array:
    """Returns the log of a binomial coefficient, less the entropy term that is nearly all of it."""
    return stirling_rest(successes + failures) - stirling_rest(successes) - stirling_rest(failures)


def deviance(k: jax.Array, mean: jax.Array) -> jax.Array:
    """Returns k log(k / mean) + mean - k, as in the saddle-point form of Loader (2000)."""
    is_zero = (k == 0).astype(mean.dtype)
    ratio = mean * (1 / jnp.where(k == 0, 1, k))
    # Both uses must see the same rounded ratio. This keeps a fused multiply-add from one of them.
    # With a count of 0 the log matters only to derivatives by k, and the floor keeps it finite.
    floor = is_zero * float(jnp.finfo(mean.dtype).tiny) ** 0.5
    ratio = jnp.where(ratio < floor, jnp.where(k == 0, floor, jnp.nan), ratio)
    return k * ((1 - is_zero) * ratio - 1 - log_with_finite_slope(ratio)) + is_zero * mean


def refined(plain: jax.Array, size: jax.Array, exact: Callable, *args: jax.Array) -> jax.Array:
    """Returns `plain`, or `exact(*args)` if `size` is so large that `plain` loses its digits.

    Only the value loses digits, so the gradient is always that of the plain form.
    """
    fixed, size, args = jax.lax.stop_gradient((plain, size, args))
    # The plain form errs by about size * log(size) roundings. The limits are round choices.
    is_large = size > (1e5 if plain.dtype == jnp.float64 else 100)

    def where_large() -> jax.Array:
        # The exact form can overflow far out in a tail, where the plain one has enough digits.
        value = exact(*args)
        return jnp.where(is_large & jnp.isfinite(value), value, fixed)

    if devices.platform() != "cpu":  # A branch would wait for the host.
        return with_value(plain, where_large())
    return with_value(plain, jax.lax.cond(needs_exact_form(is_large), where_large, lambda: fixed))


@jax.jit  # `rewrites.sums` recognises this call by its name in the jaxpr.
def needs_exact_form(is_large: jax.Array) -> jax.Array:
    return is_large.any()


@jax.custom_jvp
def log_with_finite_slope(x: jax.Array) -> jax.Array:
    """Returns log(x), with a finite slope at 0, so that an unused log(0) spoils no gradient."""
    return jnp.log(x)


@log_with_finite_slope.defjvp
def _finite_slope(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Returns log(x) and its tangent. The log has a finite slope too, for a second derivative."""
    (x,), (tangent,) = primals, tangents
    nonzero = jnp.where(x == 0, 1.0, x)
    return with_value(jnp.log(nonzero), jnp.log(x)), tangent / nonzero


def largest_exponent(like: jax.Array) -> float:
    """Returns the log of the largest number of this type that a second derivative can square."""
    return math.log(jnp.finfo(like.dtype).max) / 2 - 1


def log_mixture(mixing: dist.Distribution, log_terms: jax.Array) -> jax.Array:
    """Returns the log of the mean of `exp(log_terms)` over the classes along its last axis.

    Probabilities stay outside any logarithm, so the derivative by one that is 0 is finite.
    """
    if not isinstance(mixing, dist.CategoricalProbs):
        return jax.nn.logsumexp(log_terms + jax.nn.log_softmax(real(mixing.logits)), -1)
    weights = real(mixing.probs)
    fixed_weights, fixed_terms = jax.lax.stop_gradient((weights, log_terms))
    top = (fixed_terms + jnp.log(fixed_weights)).max(-1, keepdims=True)
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    # A term with no weight may be far above the others. The cap keeps its exponential finite.
    shifted, cap = log_terms - top, jnp.where(weights == 0, largest_exponent(top), jnp.inf)
    shifted = jnp.where(shifted > cap, cap, shifted)
    return top[..., 0] + log_with_finite_slope((weights * jnp.exp(shifted)).sum(-1))


def log_sigmoid(x: jax.Array) -> jax.Array:
    """Returns log(sigmoid(x)), with the right slope at 0.

    The value and the gradient together take only one exponential.
    """
    return jnp.where(x < 0, x, 0.0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


@jax.custom_jvp
def normal_log_cdf(z: jax.Array) -> jax.Array:
    """Returns the log CDF of a standard normal, faster than `special.log_ndtr` does.

    Where `erfc` nears underflow in the type of `z`, it uses the asymptotic series.
    """
    is_far = z < (-30.0 if z.dtype == jnp.float64 else -10.0)
    far = jnp.where(is_far, z, -1.0)
    w = 1 / far**2
    series = (1 - w * (1 - 3 * w * (1 - 5 * w * (1 - 7 * w)))) / (-far * (2 * jnp.pi) ** 0.5)
    inside = jnp.where(is_far, series, 0.5 * special.erfc(-z * 0.5**0.5))
    return jnp.log(inside) - jnp.where(is_far, 0.5 * far**2, 0.0)


@normal_log_cdf.defjvp
def _normal_log_cdf_slope(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    z, value = primals[0], normal_log_cdf(*primals)
    # Far out, z**2 / 2 and the value cancel, so the slope comes from its own asymptotic series.
    is_far = z < (-1e3 if z.dtype == jnp.float64 else -30.0)
    near = jnp.exp(jnp.where(is_far, 0.0, -0.5 * z**2 - value)) * (2 * jnp.pi) ** -0.5
    return value, tangents[0] * jnp.where(is_far, -z - 1 / jnp.where(is_far, z, 1.0), near)


def log_partial_moment(mean: jax.Array, power: int) -> jax.Array:
    """Returns log E[max(r, 0) ** power] for r ~ N(mean, 1), from ratios of successive moments."""
    is_far = mean < -2
    near, far = jnp.where(is_far, 0.0, mean), jnp.where(is_far, mean, -2.0)
    # The ratios' recurrence is stable upwards near the centre, and downwards in the tail. There it
    # starts from a guess about 64 orders higher, a round number of steps in which to forget it.
    upward = [near + jnp.exp(dist.Normal().log_prob(near) - normal_log_cdf(near))]
    for n in range(1, power):
        upward.append(near + n / upward[-1])
    orders = jnp.arange(1.0, power + 64, dtype=far.dtype)
    _, downward = jax.lax.scan(lambda r, n: (n / (r - far),) * 2, -far, orders, reverse=True)
    ratios = jnp.where(is_far, downward[:power], jnp.stack(upward))
    return normal_log_cdf(mean) + jnp.log(ratios).sum(0)


def log1mexp(x: jax.Array) -> jax.Array:
    """Returns log(1 - exp(x)) for negative x, changing its form near -log 2 (Mächler 2012)."""
    is_near = x > -0.7
    near, far = jnp.where(is_near, x, -0.7), jnp.where(is_near, -0.7, x)
    return jnp.where(is_near, jnp.log(-jnp.expm1(near)), jnp.log1p(-jnp.exp(far)))


def normal_quantile(log_p: jax.Array) -> jax.Array:
    """Returns the z below which a standard normal has the log probability `log_p`."""
    # Newton's method starts from an asymptotic guess where exp(log_p) nears float32's underflow.
    far = -jnp.sqrt(-2 * log_p - jnp.log(-4 * jnp.pi * log_p))
    z = jnp.where(log_p > -60, special.ndtri(jnp.exp(log_p)), far)
    return root_near(z, lambda z, log_p: normal_log_cdf(z) - log_p, log_p)
