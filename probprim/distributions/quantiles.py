"""Draws from a truncated distribution, by inverting the log of its base's nearer tail.

This is inversion of the CDF: a tail probability is drawn uniformly between the tails at the two
ends, and the draw is the point that has that tail. It is done in logs and on the side where the
tails are small, so it works however far out the interval lies. A Normal's quantile is computed
directly, and any other is found by bisection.
"""

import jax
import jax.numpy as jnp
from jax import lax
from numpyro import distributions as dist

from .._util.surrogates import with_value
from ..jaxpr.roots import root_near
from . import parts, supports
from .special import normal_quantile
from .tails import ends_of, log_kept, log_tail, nearer_tail


def sample_truncated(d: dist.Distribution, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns draws of the truncated `d`, with `shape` as their whole shape.

    A continuous draw has the derivatives of a quantile by the parameters.
    """
    base = parts.unwrapped(d.base_dist)
    low, high = ends_of(d)
    sign = nearer_tail(base, low)
    u = jax.random.uniform(key, shape, minval=jnp.finfo(low.dtype).eps / 4)
    beyond = log_tail(base, jnp.where(sign < 0, high, low), sign)
    log_p = jnp.logaddexp(beyond, jnp.log(u) + log_kept(d))
    if type(base) is dist.Normal:
        x = base.loc + base.scale * sign * normal_quantile(jnp.minimum(log_p, -1e-16))
        return jnp.clip(x, low, high)
    x = bisect(*lax.stop_gradient((base, log_p, sign, low, high)))
    if supports.is_discrete(base):
        return jnp.maximum(x, low + 1).astype(int)
    # The bisected value is kept, since rounding could take a step of Newton's method past an end.
    return with_value(root_near(x, excess, base, log_p, sign), x)


def excess(x: jax.Array, d: dist.Distribution, log_p: jax.Array, sign: jax.Array) -> jax.Array:
    """Returns the log tail at `x` less `log_p`, which is zero at the quantile."""
    return log_tail(d, x, sign) - log_p


def bisect(
    d: dist.Distribution, log_p: jax.Array, sign: jax.Array, low: jax.Array, high: jax.Array
) -> jax.Array:
    """Returns the least x above `low` at which the log tail on the side `sign` has passed `log_p`.

    It bisects the floats in their order, which takes a step for each bit at any scale.
    """
    whole = jnp.result_type(int)

    def rank(x: jax.Array) -> jax.Array:
        size = lax.bitcast_convert_type(jnp.abs(x), whole)
        return jnp.broadcast_to(jnp.where(x < 0, -size, size), log_p.shape)

    def value(rank: jax.Array) -> jax.Array:
        return jnp.sign(rank) * lax.bitcast_convert_type(jnp.abs(rank), log_p.dtype)

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, after = ends
        # This is the mean of the two ranks, rounded down, in a form that cannot overflow.
        middle = (before >> 1) + (after >> 1) + (before & after & 1)
        has_passed = (sign * (log_tail(d, value(middle), sign) - log_p) >= 0) & (middle > before)
        return jnp.where(has_passed, before, middle), jnp.where(has_passed, middle, after)

    return value(lax.fori_loop(0, jnp.iinfo(whole).bits, halve, (rank(low), rank(high)))[1])
