"""`Bounded`: a prior whose latent the observations confine to part of its support."""

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from . import parts, samplers, scoring, supports, tails
from .truncated import Truncated


class Bounded(dist.Distribution):
    """The base distribution, for a latent whose likelihood is zero below `low` and above `high`.

    Its density, support and draws are the base's. Only the latent's coordinates differ: they cover
    just the interval, so that a sampler meets no wall. Both ends have the shape of a draw.
    """

    pytree_data_fields = ("base_dist", "low", "high")

    def __init__(self, base_dist: dist.Distribution, low: jax.Array, high: jax.Array):
        least, most = supports.bounds(base_dist)
        low, high = jnp.maximum(low, least), jnp.minimum(high, most)
        is_empty = ~(low < high)  # The likelihood is then zero in any coordinates.
        self.base_dist = base_dist
        self.low, self.high = jnp.where(is_empty, least, low), jnp.where(is_empty, most, high)
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return supports.support_of(self.base_dist)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return scoring.score(self.base_dist, value, trusted=True)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return samplers.sample(self.base_dist.expand_by(sample_shape), key)

    def log_mass(self) -> jax.Array:
        """Returns the log of the prior probability that all entries lie between their ends."""
        if _is_flat(self.base_dist):
            return jnp.zeros(())
        return tails.log_mass(parts.unwrapped(self.base_dist), self.low, self.high).sum()

    def confined(self) -> dist.Distribution:
        """Returns the prior, given that each entry lies between its ends."""
        if _is_flat(self.base_dist):
            return self.base_dist
        return Truncated(parts.unwrapped(self.base_dist), self.low, self.high)


def can_be_bounded(prior: object) -> bool:
    """Returns whether a prior's entries are independent and continuous, with a known tail."""
    if not isinstance(prior, dist.Distribution):
        return False
    d, support = prior, supports.elementwise(supports.support_of(prior))
    while isinstance(d, dist.ExpandedDistribution | dist.Independent):
        d = d.base_dist
    intervals = constraints.greater_than | constraints.less_than | constraints.interval
    is_interval = support is constraints.real or isinstance(support, intervals)
    is_proper = not isinstance(d, dist.MaskedDistribution) and not d.event_shape
    return is_interval and (_is_flat(d) or (is_proper and tails.has_tails(d)))


def _is_flat(prior: dist.Distribution) -> bool:
    return isinstance(parts.unwrapped(prior), dist.ImproperUniform)
