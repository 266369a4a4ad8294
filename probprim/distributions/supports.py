"""The support of a distribution, tests of membership in it, and bijections onto it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.discrete import ZeroInflatedProbs
from numpyro.distributions.transforms import Transform

from ..jaxpr.layout import PyTree

_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)


def elementwise(support: Constraint) -> Constraint:
    """Returns the constraint without the grouping of its elements into events."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_whole_line(support: Constraint) -> bool:
    return elementwise(support) is constraints.real


def is_static(support: PyTree) -> bool:
    """Returns whether a constraint, or a tree of them, has no JAX array among its parameters."""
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
    """Returns the lower and upper end of a distribution's support, which may be infinite."""
    support = elementwise(support_of(d))
    if support is constraints.circular:
        return -jnp.pi, jnp.pi
    if isinstance(d, dist.Levy):  # Its support does not survive as a pytree.
        return d.loc, jnp.inf
    return getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)


def name_of(support: Constraint) -> str:
    return repr(support) if isinstance(support, Image) else type(support).__name__.lstrip("_")


def event_axes(owner: Constraint | dist.Distribution) -> tuple[int, ...]:
    """Returns the trailing axes of a value that make up one event."""
    return tuple(range(-owner.event_dim, 0))


def contains(support: Constraint, x: ArrayLike) -> jax.Array:
    """Returns whether each event of `x` is in the support's closure, up to rounding.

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
    """Returns the relative rounding error that is allowed in a sum along the last axis of `x`.

    Such an error grows as the root of the length. The factor and the floor are round choices: less
    would reject valid values, and more would accept values that are off the support.
    """
    return max(1e-5, 4 * x.shape[-1] ** 0.5 * float(jnp.finfo(jnp.result_type(x, float)).eps))


def replace_events(keep: jax.Array, x: jax.Array, support: Constraint) -> jax.Array:
    """Returns `x` with a point of the support in each event where `keep` is false.

    The density of the replaced events then gives no NaN.
    """
    try:
        filler = jax.lax.stop_gradient(support.feasible_like(x))
    except NotImplementedError:
        filler = jnp.ones_like(x)
    keep = jnp.expand_dims(keep, event_axes(support))
    return jnp.where(keep, x, jnp.asarray(filler).astype(x.dtype))


def bijection(support: Constraint) -> Transform | None:
    """Returns a map from real arrays onto the support, or None if there is none."""
    try:
        return biject_to(support)
    except NotImplementedError:
        return None


def support_of(d: dist.Distribution) -> Constraint:
    """Returns the support of `d`.

    It corrects the supports that NumPyro declares too wide, too narrow or without a bijection.
    """
    if isinstance(d, dist.ExpandedDistribution | dist.MaskedDistribution):
        return support_of(d.base_dist)
    if isinstance(d, dist.LeftCensoredDistribution | dist.RightCensoredDistribution):
        return _of_censored(d)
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
    if type(d).support is dist.TransformedDistribution.support:
        image = _image(elementwise(support_of(d.base_dist)), _steps(d.transforms))
        grouped = d.event_dim - image.event_dim
        return constraints.independent(image, grouped) if grouped else image
    return constraints.real if d.support is None else d.support


def _of_censored(d: dist.Distribution) -> Constraint:
    """Returns the base's support, but lets a censored value pass an end that is a parameter."""
    support = support_of(d.base_dist)
    if support.is_discrete or is_static(support):
        return support
    low, high = bounds(d.base_dist)
    if isinstance(d, dist.RightCensoredDistribution):
        return Between(jnp.where(d.censored, -jnp.inf, low), high)
    return Between(low, jnp.where(d.censored, jnp.inf, high))


def _at_most_zero(x: ArrayLike) -> ArrayLike:
    return min(x, 0) if isinstance(x, int) else jnp.minimum(x, 0)


def _widest(supports: list[Constraint]) -> Constraint:
    """Returns a support that contains all of `supports`, for a mixture.

    Each component still applies its own support when it is scored.
    """
    first = supports[0]
    if not jax.tree.leaves(supports) and all(type(one) is type(first) for one in supports):
        return first
    is_discrete = all(one.is_discrete for one in supports)
    widest = constraints.integer_greater_than(-(2**31)) if is_discrete else constraints.real
    return constraints.independent(widest, first.event_dim) if first.event_dim else widest


def _steps(chain: Sequence[Transform]) -> list[Transform]:
    """Returns the simple transforms that a chain applies, in their order."""
    steps = []
    for one in chain:
        if isinstance(one, transforms.ComposeTransform):
            steps += _steps(one.parts)
        elif isinstance(one, transforms.IndependentTransform):
            steps += _steps([one.base_transform])
        else:
            steps.append(one)
    return steps


def _image(base: Constraint, steps: list[Transform]) -> Constraint:
    """Returns the set of the values that the transforms make from a support.

    NumPyro declares the last transform's codomain. That is the image only if each transform is
    given the whole of its domain.
    """
    bounded = constraints.greater_than | constraints.less_than | constraints.interval
    if base is constraints.real and set(map(type, steps)) <= {transforms.AffineTransform}:
        return base
    is_interval = base is constraints.real or isinstance(base, bounded)
    if is_interval and all(isinstance(one, _MONOTONE) for one in steps):
        return _interval_image(base, steps)
    while steps and _fills(base, elementwise(steps[0].domain)):
        base, steps = elementwise(steps[0].codomain), steps[1:]
    return Image(base, steps) if steps else base


def _fills(support: Constraint, domain: Constraint) -> bool:
    """Returns whether `support` is known to cover the whole of a transform's `domain`."""
    return support is constraints.real or (is_static([support, domain]) and support == domain)


def _interval_image(base: Constraint, steps: list[Transform]) -> "Between":
    """Returns the interval onto which the monotone `steps` map the interval `base`."""
    low = jnp.asarray(getattr(base, "lower_bound", -jnp.inf), float)
    high = jnp.asarray(getattr(base, "upper_bound", jnp.inf), float)
    for transform in steps:
        is_reversed = _is_decreasing(transform)
        ends = _mapped_end(transform, low), _mapped_end(transform, high)
        low, high = jnp.where(is_reversed, *ends[::-1]), jnp.where(is_reversed, *ends)
    return Between(low, high)


def _is_decreasing(transform: Transform) -> ArrayLike:
    if isinstance(transform, transforms.AffineTransform):
        return transform.scale < 0
    return isinstance(transform, transforms.PowerTransform) and transform.exponent < 0


def _mapped_end(transform: Transform, end: jax.Array) -> jax.Array:
    """Returns the image of an interval's end under a monotone transform.

    An end at infinity, or at 0 under a power, gets no gradient.
    """
    if isinstance(transform, transforms.AffineTransform):
        limit = jnp.where(_is_decreasing(transform), -end, end)
    else:
        limit = jax.lax.stop_gradient(transform)(jax.lax.stop_gradient(end))
    is_fixed = jnp.isinf(end) | ((end == 0) & isinstance(transform, transforms.PowerTransform))
    return jnp.where(is_fixed, limit, transform(jnp.where(is_fixed, 1.0, end)))


class Image(Constraint):
    """The values that a chain of transforms makes from a base support, such as a scaled simplex."""

    def __init__(self, base: Constraint, steps: list[Transform]):
        self.base, self.steps = base, steps

    def tree_flatten(self) -> tuple:
        return (self.base, self.steps), (("base", "steps"), {})

    def __repr__(self) -> str:
        return f"transformed {name_of(self.base)}"

    @property
    def transform(self) -> Transform:
        return transforms.ComposeTransform(self.steps)

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        ungrouped = max(self.base.event_dim - self.transform.domain.event_dim, 0)
        return self.transform.codomain.event_dim + ungrouped

    @property
    def is_hyperplane(self) -> bool:
        """Returns whether the base is a set of vectors with a fixed sum."""
        is_zero_sum = isinstance(self.base, constraints.zero_sum) and self.base.event_dim == 1
        return is_zero_sum or self.base is constraints.simplex

    def __call__(self, x: jax.Array) -> jax.Array:
        # The inverse is rounded, so it is first put back on a base that has no thickness.
        before = self.transform.inv(x)
        if self.base.is_discrete:
            nearest = jnp.round(before)
            is_reached = jnp.isclose(before, nearest, atol=1e-5)
        elif self.is_hyperplane:
            excess = before.sum(-1, keepdims=True) - (self.base is constraints.simplex)
            shares = jnp.abs(before) + jnp.finfo(before.dtype).tiny
            nearest = before - excess * shares / shares.sum(-1, keepdims=True)
            size = jnp.abs(x).max(event_axes(self), keepdims=True)
            is_reached = jnp.abs(self.transform(nearest) - x) <= _tolerance(x) * size
        else:
            nearest, is_reached = before, contains(self.steps[-1].codomain, x)
        batch_rank = x.ndim - self.event_dim
        tests = contains(self.base, nearest), is_reached
        return jnp.logical_and(*(one.all(range(batch_rank, one.ndim)) for one in tests))

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        before = jnp.zeros(self.transform.inverse_shape(jnp.shape(prototype)))
        return self.transform(self.base.feasible_like(before))


class Between(constraints.interval):
    """An interval either of whose ends may be infinite."""

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return _OntoBetween(self.lower_bound, self.upper_bound)(jnp.zeros(jnp.shape(prototype)))


class _OntoBetween(Transform):
    """The map onto an interval, chosen entry by entry by which of its ends are finite.

    It is a sigmoid for two finite ends, an exponential for one, and the identity for none.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike):
        self.low, self.high = low, high

    def tree_flatten(self) -> tuple:
        return (self.low, self.high), (("low", "high"), {})

    def _ends(self) -> tuple[jax.Array, ...]:
        """Returns `(has_low, has_high, low, high, width)`, with finite stand-ins for infinities."""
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
