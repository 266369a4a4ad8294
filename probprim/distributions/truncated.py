"""`Truncated`: a scalar distribution, or a count, cut off at one end or both."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .._util.errors import usage_error
from . import scoring, supports, tails
from .quantiles import sample_truncated


class Truncated(dist.Distribution):
    """The base distribution, given that `low <= x <= high`. An end that is None is open.

    Inside a model, NumPyro's `TruncatedDistribution` makes one for any base that it lacks itself.

    >>> positive = pp.Truncated(dist.Poisson(2.0), low=1)
    >>> round(float(jnp.exp(positive.log_prob(1))), 3)
    0.313
    """

    pytree_data_fields = ("base_dist", "low", "high")

    def __init__(
        self,
        base_dist: dist.Distribution,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ):
        tails.require_tails(base_dist, "truncated")
        _require_some_value(base_dist, low, high)
        self.base_dist = base_dist
        self.low, self.high = (x if x is None else jnp.asarray(x) for x in (low, high))
        shapes = (x.shape for x in (self.low, self.high) if x is not None)
        super().__init__(
            jnp.broadcast_shapes(base_dist.batch_shape, *shapes), validate_args=validate_args
        )

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        low, high = tails.ends_of(self)
        least, most = supports.bounds(self.base_dist)
        if not supports.is_discrete(self.base_dist):
            return supports.Between(jnp.maximum(low, least), jnp.minimum(high, most))
        first = jnp.maximum(low + 1, least).astype(int)
        if self.high is None and not supports.integer_bounds(self.base_dist.support):
            return constraints.integer_greater_than(first)
        return constraints.integer_interval(first, jnp.floor(jnp.minimum(high, most)).astype(int))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        value = jnp.asarray(value)
        log_prob = scoring.score(self.base_dist, value) - tails.log_kept(self)
        return jnp.where(supports.contains(self.support, value), log_prob, -jnp.inf)

    def cdf(self, value: ArrayLike) -> jax.Array:
        return jnp.exp(tails.log_tail(self, jnp.asarray(value, float), 1))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return sample_truncated(self, key, self.shape(sample_shape))


def _require_some_value(base: dist.Distribution, low: Any, high: Any) -> None:
    """Raises if the ends are known, and no value of the base's kind lies between them."""
    if any(x is None or isinstance(x, jax.core.Tracer) for x in (low, high)):
        return
    low, high = np.asarray(low), np.asarray(high)
    if np.any(np.ceil(low) > high if supports.is_discrete(base) else low > high):
        raise usage_error(
            f"the truncation from {low!s:.80} to {high!s:.80} leaves no value.",
            "Give a low under the high.",
        )


tails.tail_of(Truncated)(tails.of_truncated)
