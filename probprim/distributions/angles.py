"""An angle as the direction of a point in the plane, so that it can pass from π to -π.

Coordinates on an interval would put a wall at its two ends, which are the same angle. A point in
the plane meets no wall. Its distance from the centre is one more variable, with a log-normal
density of its own. Nothing else depends on that distance, so the angle's distribution is unchanged.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

from . import parts, scoring, supports

# The standard deviation of the log of the distance, which is a judgement. A wider ring would make a
# funnel of a narrow angle, and a thinner one would force short steps around it.
RING_WIDTH = 0.2
# The centre of the ring, placed so that the origin of the coordinates lies on the ring.
_CENTRE = np.array([-1, 0])


class Angle(dist.Distribution):
    """The base distribution, with the two ends of its support joined."""

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: dist.Distribution):
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        circle = _Circle(*supports.bounds(self.base_dist))
        return constraints.independent(circle, self.event_dim) if self.event_dim else circle

    def log_prob(self, value: jax.Array) -> jax.Array:
        return scoring.score(self.base_dist, value, trusted=True)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.base_dist.sample(key, sample_shape)


def joined(part: parts.Part) -> parts.Part:
    """Returns `part` as an `Angle` if it is circular or uniform, and otherwise unchanged."""
    if not isinstance(part, dist.Distribution):
        return part
    is_uniform = type(parts.unwrapped(part)) is dist.Uniform
    return Angle(part) if is_uniform or is_circular(supports.support_of(part)) else part


def is_circular(support: Any) -> bool:
    return supports.elementwise(support) is constraints.circular


def is_in_plane(support: constraints.Constraint) -> bool:
    """Returns whether `support` is an `Angle`'s, whose coordinates are points in the plane."""
    return isinstance(supports.elementwise(support), _Circle)


def at_distance(point: jax.Array, distance: jax.Array) -> jax.Array:
    """Returns the point that has the same angle as `point`, at `distance` from the centre."""
    return (point - _CENTRE) * (distance / distance_of(point))[..., None] + _CENTRE


def distance_of(point: jax.Array) -> jax.Array:
    """Returns the distance from the centre of each point, whose last axis has length 2."""
    return jnp.linalg.norm(point - _CENTRE, axis=-1)


class _Circle(constraints.interval):
    """An interval whose two ends are the same point."""


class _FromPlane(transforms.Transform):
    """The map from a point in the plane to its angle, scaled to lie between `low` and `high`.

    Its "Jacobian" includes the density of the point's distance. Its inverse sets that distance to
    1.
    """

    def __init__(self, low: Any, high: Any):
        self.low, self.high = low, high

    def tree_flatten(self) -> tuple:
        return (self.low, self.high), (("low", "high"), {})

    def __call__(self, x: jax.Array) -> jax.Array:
        turns = jnp.arctan2(x[..., 1], x[..., 0] - _CENTRE[0]) / (2 * jnp.pi)
        angle = (self.low + self.high) / 2 + (self.high - self.low) * turns
        return jnp.clip(angle, self.low, self.high)

    def _inverse(self, y: jax.Array) -> jax.Array:
        angle = 2 * jnp.pi * (y - (self.low + self.high) / 2) / (self.high - self.low)
        return jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1) + _CENTRE

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        log_distance = jnp.log(distance_of(x))
        stretch = jnp.log((self.high - self.low) / (2 * jnp.pi))
        return norm.logpdf(log_distance, scale=RING_WIDTH) - 2 * log_distance + stretch

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape, 2)


biject_to.register(_Circle, lambda circle: _FromPlane(circle.lower_bound, circle.upper_bound))
