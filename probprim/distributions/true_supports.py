"""Supports, where the one that NumPyro declares is too wide, too narrow or has no bijection."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

from .supports import Constraint, elementwise

_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)


def support(d: dist.Distribution) -> Constraint:
    if isinstance(d, dist.ExpandedDistribution | dist.MaskedDistribution):
        return support(d.base_dist)
    if isinstance(d, dist.Independent):
        return constraints.independent(support(d.base_dist), d.reinterpreted_batch_ndims)
    if isinstance(d, dist.TwoSidedTruncatedDistribution):
        return Between(d.low, d.high)
    if isinstance(d, dist.MixtureGeneral):
        return _widest([support(component) for component in d.component_distributions])
    if isinstance(d, dist.MixtureSameFamily):
        return _widest([support(d.component_distribution)])
    if isinstance(d, dist.IntervalCensoredDistribution):  # Its values are pairs of bounds.
        return constraints.real_vector
    if type(d) is dist.TransformedDistribution and (image := _image(d)) is not None:
        return constraints.independent(image, d.event_dim) if d.event_dim else image
    return constraints.real if d.support is None else d.support


def _widest(supports: list[Constraint]) -> Constraint:
    """A support that holds all of these. Each component still applies its own."""
    first = supports[0]
    if not jax.tree.leaves(supports) and all(type(one) is type(first) for one in supports):
        return first
    is_discrete = all(one.is_discrete for one in supports)
    widest = constraints.integer_greater_than(-(2**31)) if is_discrete else constraints.real
    return constraints.independent(widest, first.event_dim) if first.event_dim else widest


def _image(d: dist.TransformedDistribution) -> Constraint | None:
    """The base's interval, carried through transforms that each move it monotonically."""
    base = elementwise(support(d.base_dist))
    is_bounded = isinstance(
        base, constraints.greater_than | constraints.less_than | constraints.interval
    )
    if not all(isinstance(one, _MONOTONE) for one in d.transforms):
        return None
    if base is constraints.real and all(
        type(one) is transforms.AffineTransform for one in d.transforms
    ):
        return base
    if not (is_bounded or base is constraints.real):
        return None
    ends = [getattr(base, "lower_bound", -jnp.inf), getattr(base, "upper_bound", jnp.inf)]
    for transform in d.transforms:
        ends = [_carry(transform, jnp.asarray(end, float)) for end in ends]
    return Between(jnp.minimum(*ends), jnp.maximum(*ends))


def _carry(transform: Any, end: jax.Array) -> jax.Array:
    """An end at 0 or infinity often has no derivative, and its image then needs none."""
    limit = jax.lax.stop_gradient(transform)(jax.lax.stop_gradient(end))
    is_fixed = jnp.isinf(end) | ((end == 0) & isinstance(transform, transforms.PowerTransform))
    return jnp.where(is_fixed, limit, transform(jnp.where(is_fixed, 1.0, end)))


class Between(constraints.interval):
    """An interval either of whose ends may be infinite."""

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return _OntoBetween(self.lower_bound, self.upper_bound)(jnp.zeros(jnp.shape(prototype)))


class _OntoBetween(transforms.Transform):
    """A sigmoid, an exponential from either end, or the identity, by which ends are finite."""

    def __init__(self, low: Any, high: Any):
        self.low, self.high = low, high

    def tree_flatten(self) -> tuple:
        return (self.low, self.high), (("low", "high"), {})

    def _ends(self) -> tuple[jax.Array, ...]:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0.0), jnp.where(has_high, self.high, 0.0)
        return has_low, has_high, low, high, jnp.where(has_low & has_high, high - low, 1.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        has_low, has_high, low, high, width = self._ends()
        gap = jnp.exp(jnp.where(has_low ^ has_high, x, 0.0))
        from_low = low + jnp.where(has_high, width * jax.nn.sigmoid(x), gap)
        return jnp.where(has_low, from_low, jnp.where(has_high, high - gap, x))

    def _inverse(self, y: jax.Array) -> jax.Array:
        has_low, has_high, low, high, _ = self._ends()
        above = jnp.log(jnp.where(has_low, y - low, 1.0))
        below = jnp.log(jnp.where(has_high, high - y, 1.0))
        return jnp.where(has_low, above - below, jnp.where(has_high, below, y))

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: Any = None
    ) -> jax.Array:
        has_low, has_high, _, _, width = self._ends()
        bounded = jnp.log(width) - jax.nn.softplus(x) - jax.nn.softplus(-x)
        return jnp.where(has_low & has_high, bounded, jnp.where(has_low | has_high, x, 0.0))


biject_to.register(Between, lambda ends: _OntoBetween(ends.lower_bound, ends.upper_bound))
