"""The mean of what `predict` would draw from a distribution, where NumPyro's own is lacking."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.stats import norm
from numpyro import distributions as dist
from numpyro.distributions import transforms

from ..jaxpr.layout import PyTree
from . import parts, scoring, supports, tails
from .truncated import Truncated

_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_TRUNCATED: tuple[type[dist.Distribution], ...] = (Truncated, *tails.TRUNCATED)
# A sum over counts ends where the log of the share of the mass that is left is under this. It is a
# round choice, a share of about 1e-11. A higher one biases the mean, and a lower takes more steps.
_LOG_OF_NEGLIGIBLE = -25.0


def mean_of(part: parts.Part) -> PyTree:
    """Returns the mean in the shape of a draw, or raises `NotImplementedError` if it is unknown.

    The mean of a category is that of its code, and a censored time has the mean of the event's.
    """
    if isinstance(part, parts.Repeated):
        return part.vectorize(lambda: mean_of(part.base))()
    if not isinstance(part, dist.Distribution):
        if not hasattr(part, "mean"):
            raise NotImplementedError
        return part.mean() if callable(part.mean) else part.mean
    inner = parts.unwrapped(part)
    is_interval = isinstance(inner, dist.IntervalCensoredDistribution)
    shape = part.shape()[:-1] if is_interval else part.shape()
    return jnp.broadcast_to(jnp.asarray(_of_innermost(inner), float), shape)


def _of_innermost(d: dist.Distribution) -> jax.Array:
    """Returns the mean of an unwrapped distribution, before it is broadcast to a draw's shape."""
    if isinstance(d, _CENSORED):
        return mean_of(d.base_dist)
    if isinstance(d, dist.CategoricalProbs | dist.CategoricalLogits):
        return (d.probs * jnp.arange(d.probs.shape[-1])).sum(-1)
    if isinstance(d, _TRUNCATED):
        if type(parts.unwrapped(d.base_dist)) is dist.Normal:
            return _of_truncated_normal(d)
        if supports.is_discrete(d.base_dist):
            return _of_truncated_count(d)
    if type(d) is dist.TransformedDistribution and all(
        isinstance(x, transforms.AffineTransform) for x in d.transforms
    ):
        return transforms.ComposeTransform(d.transforms)(mean_of(d.base_dist))
    return d.mean


def _of_truncated_normal(d: dist.Distribution) -> jax.Array:
    base, log_kept = parts.unwrapped(d.base_dist), tails.log_kept(d)

    def density_at(end: jax.Array) -> jax.Array:
        is_open = jnp.isinf(end)
        z = (jnp.where(is_open, base.loc, end) - base.loc) / base.scale
        return jnp.where(is_open, 0.0, jnp.exp(norm.logpdf(z) - log_kept))

    low, high = tails.ends_of(d)
    return base.loc + base.scale * (density_at(low) - density_at(high))


def _of_truncated_count(d: dist.Distribution) -> jax.Array:
    """Returns the mean by summing over the kept counts, from the least, until no mass is left."""
    base = d.base_dist
    low, high = tails.ends_of(d)
    log_kept = tails.log_kept(d)
    first = jnp.broadcast_to(jnp.maximum(low + 1, supports.bounds(base)[0]), d.shape())

    def goes_on(state: tuple) -> jax.Array:
        log_left = tails.log_tail(base, state[0] - 1, -1) - log_kept
        return ((state[0] <= high) & (log_left > _LOG_OF_NEGLIGIBLE)).any()

    def add_count(state: tuple) -> tuple:
        count, mass, total = state
        chance = jnp.where(count <= high, jnp.exp(scoring.score(base, count) - log_kept), 0.0)
        return count + 1, mass + chance, total + count * chance

    zeros = jnp.zeros_like(first)
    _, mass, total = lax.while_loop(goes_on, add_count, (first, zeros, zeros))
    return total / mass
