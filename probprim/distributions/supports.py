"""The support of a distribution, tests of membership in it, and bijections onto it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.discrete import ZeroInflatedProbs

from ..jaxpr.layout import PyTree

_WITH_THEIR_BASES_SUPPORT = (
    dist.ExpandedDistribution,
    dist.MaskedDistribution,
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
)
_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)


def elementwise(support: Constraint) -> Constraint:
    """The constraint without the grouping of its elements into events."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_whole_line(support: Constraint) -> bool:
    return elementwise(support) is constraints.real


def is_static(support: PyTree) -> bool:
    """Whether a constraint, or a tree of them, has no array among its parameters."""
    return not any(isinstance(x, jax.Array) for x in jax.tree.leaves(support))


def integer_bounds(support: Constraint) -> tuple[ArrayLike, ArrayLike] | None:
    """Returns the least and greatest value of a finite support, or None for any other."""
    support = elementwise(support)
    if support is constraints.boolean:
        return 0, 1
    is_finite = isinstance(support, constraints.integer_interval)
    return (support.lower_bound, support.upper_bound) if is_finite else None


def is_discrete(d: dist.Distribution) -> bool:
    return support_of(d).is_discrete


def bounds(d: dist.Distribution) -> tuple[ArrayLike, ArrayLike]:
    """The ends of a distribution's support, which may be infinite."""
    support = elementwise(support_of(d))
    if support is constraints.circular:
        return -jnp.pi, jnp.pi
    if isinstance(d, dist.Levy):  # Its support does not survive as a pytree.
        return d.loc, jnp.inf
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def name_of(support: Constraint) -> str:
    return type(support).__name__.lstrip("_")


def event_axes(owner: Constraint | dist.Distribution) -> tuple[int, ...]:
    """Returns the trailing axes of a value that make up one event."""
    return tuple(range(-owner.event_dim, 0))


def contains(support: Constraint, x: ArrayLike) -> jax.Array:
    """Whether each event of `x` is in the support's closure, up to rounding.

    NumPyro's own tests reject the end of a half line, where many densities are finite, and
    reject float32 simplexes of a few dozen entries.
    """
    x = jnp.asarray(x)
    if isinstance(support, constraints.independent):
        inside = contains(support.base_constraint, x)
        return inside.all(tuple(range(-support.reinterpreted_batch_ndims, 0)))
    if isinstance(support, constraints.greater_than):
        return x >= support.lower_bound
    if isinstance(support, constraints.less_than):
        return x <= support.upper_bound
    if support is constraints.simplex:
        return (x >= 0).all(-1) & (jnp.abs(x.sum(-1) - 1) <= _tolerance(x))
    if support is constraints.corr_matrix:
        diagonal = jnp.diagonal(x, axis1=-2, axis2=-1)
        has_unit_diagonal = (jnp.abs(diagonal - 1) <= _tolerance(x)).all(-1)
        return has_unit_diagonal & contains(constraints.positive_definite, x)
    if support is constraints.positive_definite:
        size = jnp.abs(x).max((-2, -1), keepdims=True)
        is_symmetric = (jnp.abs(x - x.mT) <= _tolerance(x) * size).all((-2, -1))
        return is_symmetric & jnp.isfinite(jnp.linalg.cholesky(x)).all((-2, -1))
    return support(x)


def _tolerance(x: jax.Array) -> float:
    return max(1e-5, 4 * x.shape[-1] ** 0.5 * float(jnp.finfo(jnp.result_type(x, float)).eps))


def replace_events(keep: jax.Array, x: jax.Array, support: Constraint) -> jax.Array:
    """`x`, with a point of the support wherever `keep` is false, so that no NaN can arise."""
    try:
        filler = jax.lax.stop_gradient(support.feasible_like(x))
    except NotImplementedError:
        filler = jnp.ones_like(x)
    keep = jnp.expand_dims(keep, event_axes(support))
    return jnp.where(keep, x, jnp.asarray(filler).astype(x.dtype))


def bijection(support: Constraint) -> transforms.Transform | None:
    """A map from real arrays onto the support, or None if there is none."""
    try:
        return biject_to(support)
    except NotImplementedError:
        return None


def support_of(d: dist.Distribution) -> Constraint:
    """Corrects the supports that NumPyro declares too wide, too narrow or without a bijection."""
    if isinstance(d, _WITH_THEIR_BASES_SUPPORT):
        return support_of(d.base_dist)
    if isinstance(d, dist.Independent):
        return constraints.independent(support_of(d.base_dist), d.reinterpreted_batch_ndims)
    if isinstance(d, dist.TwoSidedTruncatedDistribution):
        return Between(d.low, d.high)
    if isinstance(d, ZeroInflatedProbs):  # Its base may exclude zero.
        low, high = bounds(d.base_dist)
        if hasattr(elementwise(support_of(d.base_dist)), "upper_bound"):
            return constraints.integer_interval(_at_most_zero(low), high)
        return constraints.integer_greater_than(_at_most_zero(low))
    if isinstance(d, dist.MixtureGeneral):
        return _widest([support_of(component) for component in d.component_distributions])
    if isinstance(d, dist.MixtureSameFamily):
        return _widest([support_of(d.component_distribution)])
    if isinstance(d, dist.IntervalCensoredDistribution):  # Its values are pairs of bounds.
        return constraints.real_vector
    if type(d) is dist.TransformedDistribution and (image := _image(d)) is not None:
        return constraints.independent(image, d.event_dim) if d.event_dim else image
    return constraints.real if d.support is None else d.support


def _at_most_zero(x: ArrayLike) -> ArrayLike:
    return min(x, 0) if isinstance(x, int) else jnp.minimum(x, 0)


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
    base = elementwise(support_of(d.base_dist))
    bounded = constraints.greater_than | constraints.less_than | constraints.interval
    if base is constraints.real and set(map(type, d.transforms)) <= {transforms.AffineTransform}:
        return base
    is_interval = base is constraints.real or isinstance(base, bounded)
    if not (is_interval and all(isinstance(one, _MONOTONE) for one in d.transforms)):
        return None
    ends = [getattr(base, "lower_bound", -jnp.inf), getattr(base, "upper_bound", jnp.inf)]
    for transform in d.transforms:
        ends = [_carry(transform, jnp.asarray(end, float)) for end in ends]
    return Between(jnp.minimum(*ends), jnp.maximum(*ends))


def _carry(transform: transforms.Transform, end: jax.Array) -> jax.Array:
    """Transforms an interval's end. One at infinity, or at 0 under a power, gets no gradient."""
    limit = jax.lax.stop_gradient(transform)(jax.lax.stop_gradient(end))
    is_fixed = jnp.isinf(end) | ((end == 0) & isinstance(transform, transforms.PowerTransform))
    return jnp.where(is_fixed, limit, transform(jnp.where(is_fixed, 1.0, end)))


class Between(constraints.interval):
    """An interval either of whose ends may be infinite."""

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return _OntoBetween(self.lower_bound, self.upper_bound)(jnp.zeros(jnp.shape(prototype)))


class _OntoBetween(transforms.Transform):
    """A sigmoid, an exponential from either end, or the identity, by which ends are finite."""

    def __init__(self, low: ArrayLike, high: ArrayLike):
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
        self, x: jax.Array, y: jax.Array, intermediates: None = None
    ) -> jax.Array:
        has_low, has_high, _, _, width = self._ends()
        bounded = jnp.log(width) - jax.nn.softplus(x) - jax.nn.softplus(-x)
        return jnp.where(has_low & has_high, bounded, jnp.where(has_low | has_high, x, 0.0))


biject_to.register(Between, lambda ends: _OntoBetween(ends.lower_bound, ends.upper_bound))
