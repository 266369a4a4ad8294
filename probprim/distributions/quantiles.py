"""Draws from a truncated distribution, by inverting the log of its base's nearer tail."""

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
    """A continuous draw has the derivatives of a quantile by the parameters."""
    base, (low, high) = parts.unwrapped(d.base_dist), ends_of(d)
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
    return log_tail(d, x, sign) - log_p


def bisect(
    d: dist.Distribution, log_p: jax.Array, sign: jax.Array, low: jax.Array, high: jax.Array
) -> jax.Array:
    """The least x above `low` at which the tail has passed `log_p`.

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
        middle = (before >> 1) + (after >> 1) + (before & after & 1)
        has_passed = (sign * (log_tail(d, value(middle), sign) - log_p) >= 0) & (middle > before)
        return jnp.where(has_passed, before, middle), jnp.where(has_passed, middle, after)

    return value(lax.fori_loop(0, jnp.iinfo(whole).bits, halve, (rank(low), rank(high)))[1])
