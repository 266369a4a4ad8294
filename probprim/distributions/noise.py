"""The noise behind a draw, and the draw that another distribution makes of the same noise.

A scalar's noise is its quantile, which is drawn within the step of the CDF if the scalar is
discrete. It is held as the log of the nearer tail, so that an outlier keeps its digits. Classes
have no order, so their noise is a Gumbel variable for each (Oberst and Sontag 2019). A Gaussian
vector's noise is the quantile of each entry given those before it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from .._util.surrogates import with_value
from ..jaxpr.roots import root_near
from . import parts, supports
from .quantiles import bisect, excess
from .special import normal_log_cdf, normal_quantile, real
from .tails import both_chances, has_tails, log_tail, nearer_tail

_FLAGS = (dist.BernoulliProbs, dist.BernoulliLogits)
_GAUSSIANS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


class Quantile(NamedTuple):
    """The log probability at or below a value where `sign` is 1, and above it where that is -1."""

    log_p: jax.Array
    sign: jax.Array


def kind_of(part: parts.Part) -> str | None:
    """Returns "classes" or "quantile", or None if the noise behind a draw is not defined."""
    d = parts.unwrapped(part)
    if not isinstance(d, dist.Distribution) or parts.has_point_mass(d):
        return None
    if _has_no_order(d):
        return "classes"
    is_scalar = not d.event_shape and (has_tails(d) or isinstance(d, _FLAGS))
    return "quantile" if is_scalar or isinstance(d, _GAUSSIANS) else None


def behind(d: dist.Distribution, key: jax.Array, x: jax.Array) -> Any:
    """Draws the noise with which the unwrapped distribution `d` makes `x`, given that it made `x`.

    So `made_of(d, noise)` gives `x` again, and another distribution gives a counterfactual draw.
    For unordered classes, the noise has a last axis with a Gumbel for each class, to which the
    logits are yet to be added. Otherwise it is a `Quantile`. A continuous `x` fixes its noise, so
    `key` is used only for a discrete one.
    """
    if _has_no_order(d):
        # The top of the Gumbels is independent of its place, and the others are truncated by it.
        logits = jnp.broadcast_to(_logits(d), (*x.shape, d.probs.shape[-1]))
        gumbels = jax.random.gumbel(key, logits.shape, logits.dtype)
        top = jnp.take_along_axis(gumbels, x[..., None], -1)
        below = -jnp.logaddexp(logits - top, -gumbels)
        return jnp.where(jax.nn.one_hot(x, logits.shape[-1], dtype=bool), top - logits, below)
    if type(d) is dist.Normal or isinstance(d, _GAUSSIANS):
        z = _standardised(d, x)
        return Quantile(normal_log_cdf(-jnp.abs(z)), jnp.where(z > 0, -1.0, 1.0))
    if not supports.is_discrete(d):
        sign = jnp.broadcast_to(nearer_tail(d, x), x.shape)
        return Quantile(log_tail(d, x, sign), sign)
    below, above = _log_tail(d, real(x) - 1, 1), _log_tail(d, real(x), -1)
    # The margin keeps the quantile off the ends of its step, where it could round to a neighbour.
    u = jax.random.uniform(key, x.shape, minval=1e-6, maxval=1 - 1e-6)
    mass = d.log_prob(x)
    lower = jnp.logaddexp(below, mass + jnp.log(u))
    upper = jnp.logaddexp(above, mass + jnp.log1p(-u))
    return Quantile(jnp.minimum(lower, upper), jnp.where(lower < upper, 1.0, -1.0))


def made_of(d: dist.Distribution, noise: Any) -> jax.Array:
    """Returns the draw that an unwrapped distribution makes of some noise."""
    if _has_no_order(d):
        logits = _logits(d)
        return jnp.where(logits > -jnp.inf, logits + noise, -jnp.inf).argmax(-1)
    log_p, sign = noise
    if type(d) is dist.Normal or isinstance(d, _GAUSSIANS):
        z = sign * normal_quantile(log_p)
        is_scalar = type(d) is dist.Normal
        return d.loc + (d.scale * z if is_scalar else (d.scale_tril @ z[..., None])[..., 0])
    if isinstance(d, _FLAGS):
        return sign * (_log_tail(d, jnp.zeros(()), sign) - log_p) < 0
    low, high = map(real, supports.bounds(d))
    fixed = jax.lax.stop_gradient((d, log_p, sign, low - supports.is_discrete(d), high))
    x = bisect(*fixed)
    if supports.is_discrete(d):
        return jnp.floor(x)
    return with_value(root_near(x, excess, d, log_p, sign), x)


def _has_no_order(d: dist.Distribution) -> bool:
    """Returns whether `d` draws unordered classes.

    An OrderedLogistic is a Categorical too, but it has tails, and so an order.
    """
    return isinstance(d, dist.CategoricalProbs | dist.CategoricalLogits) and not has_tails(d)


def _logits(d: Any) -> jax.Array:
    """Returns the log probability of each class. NumPyro's `logits` would clip a chance of zero."""
    return jax.nn.log_softmax(
        real(d.logits if isinstance(d, dist.CategoricalLogits) else jnp.log(d.probs))
    )


def _log_tail(d: dist.Distribution, x: jax.Array, sign: Any) -> jax.Array:
    """Does what `tails.log_tail` does, and for a Bernoulli too."""
    if not isinstance(d, _FLAGS):
        return log_tail(d, x, sign)
    success, failure = both_chances(d)
    below = jnp.where(x < 0, 0.0, jnp.where(x < 1, failure, 1.0))
    return jnp.log(
        jnp.where(sign > 0, below, jnp.where(x < 0, 1.0, jnp.where(x < 1, success, 0.0)))
    )


def _standardised(d: Any, x: jax.Array) -> jax.Array:
    """Returns the independent standard normals from which the Gaussian `d` makes `x`."""
    if type(d) is dist.Normal:
        return (x - d.loc) / d.scale
    lower = jnp.broadcast_to(d.scale_tril, (*x.shape, x.shape[-1]))
    return solve_triangular(lower, (x - d.loc)[..., None], lower=True)[..., 0]
