"""Writes as residuals the distributions that are Gaussian, or that a Gaussian can stand in for."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from ..distributions import parts, supports
from ..distributions.icar import ICAR
from .triangular import solve_upper

_MULTIVARIATE = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)
SERIAL = (dist.GaussianRandomWalk, dist.GaussianStateSpace)
# The log density of these is, but for a constant, minus half the sum of their squared residuals.
GAUSSIAN = (dist.Normal, *_MULTIVARIATE, *SERIAL)
_CONSTRAINED = (dist.LogNormal, dist.ZeroSumNormal, ICAR)
LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
# A flat prior gets a residual with this scale, so that the precision is never singular. It is a
# round choice. A smaller scale would act as a prior, and with a far larger one the row's squared
# weight would underflow in float32.
_FLAT_SCALE = 1e8
# A field of more entries than this is taken to be independent: see `is_large_field`. This is a
# round choice, between the cost of factoring a field and the correlations left to the sampler.
_LARGEST_DENSE_FIELD = 64


class Residual(NamedTuple):
    """A `difference` and a `scale` of one shape, whose ratio is about standard normal."""

    difference: jax.Array
    scale: jax.Array


def has_residual(part: parts.Part) -> bool:
    """Returns whether `residual` knows this distribution, once its wrappers are removed."""
    d = parts.unwrapped(part)
    if type(d) is dist.ImproperUniform:
        return supports.is_whole_line(d.support)
    return type(d) in (
        *GAUSSIAN,
        *_CONSTRAINED,
        *LOCATION_SCALE,
        dist.MultivariateStudentT,
        dist.CAR,
    )


def is_large_field(d: parts.Part) -> bool:
    """Returns whether a distribution is a field whose entries are taken to be independent.

    Each entry then has its variance given the others. Factoring the graph of a map costs a thousand
    gradients of its density. Independent entries cost one, and still remove the funnel between a
    field and its scale.
    """
    is_field = isinstance(d, ICAR | dist.CAR | dist.ZeroSumNormal)
    return is_field and math.prod(d.event_shape) > _LARGEST_DENSE_FIELD


def residual(d: dist.Distribution, value: jax.Array, coordinates: jax.Array | None) -> Residual:
    """Returns the residual of a value under a distribution that has no wrappers.

    `coordinates` are the value's unconstrained coordinates in a target, or None if it has none.
    """
    scale = getattr(d, "scale", 1.0)
    if isinstance(d, dist.ImproperUniform):
        difference, scale = value, _FLAT_SCALE
    elif isinstance(d, dist.LogNormal):
        difference = (jnp.log(value) if coordinates is None else coordinates) - d.loc
    elif isinstance(d, dist.ZeroSumNormal):
        difference = value if coordinates is None else coordinates
        scale = parts.unwrapped(d.base_dist).scale
    elif isinstance(d, ICAR) and is_large_field(d) and coordinates is not None:
        difference, scale = coordinates * jnp.sqrt(d.precisions()), jnp.expand_dims(scale, -1)
    elif isinstance(d, ICAR):
        difference, scale = d.contrasts(value), jnp.expand_dims(scale, -1)
    elif isinstance(d, dist.GaussianRandomWalk):
        difference, scale = value - _before(value, -1), jnp.expand_dims(scale, -1)
    elif isinstance(d, dist.GaussianStateSpace):
        first = jnp.arange(d.num_steps)[:, None] == 0
        before = _before(value, -2) + jnp.where(first, jnp.expand_dims(_start(d), -2), 0)
        steps = value - jnp.einsum("...ij,...tj->...ti", d.transition_matrix, before)
        difference = _whitened(jnp.expand_dims(d.scale_tril, -3), steps)
    elif isinstance(d, dist.CAR) and is_large_field(d):
        difference = (value - d.loc) * jnp.sqrt(d.adj_matrix @ np.ones(d.event_shape))
        scale = jnp.expand_dims(d.conditional_precision, -1) ** -0.5
    elif isinstance(d, dist.CAR):
        root = jnp.linalg.cholesky(d.precision_matrix)
        difference = jnp.einsum("...ji,...j->...i", root, value - d.loc)
    elif d.event_dim:
        difference = _whitened(d.scale_tril, value - d.loc)
    else:
        difference = value - d.loc
    return Residual(difference, jnp.broadcast_to(jnp.asarray(scale, float), difference.shape))


def mode(part: dist.Distribution) -> jax.Array:
    """Returns the value at which all the residuals of a `GAUSSIAN` distribution are zero."""
    return jnp.broadcast_to(jnp.asarray(parts.unwrapped(part).mean, float), part.shape())


def _start(d: dist.GaussianStateSpace) -> jax.Array:
    start = getattr(d, "initial_value", None)
    return jnp.zeros(1) if start is None else start


def _before(x: jax.Array, axis: int) -> jax.Array:
    """Shifts x one place on along an axis, with a zero first."""
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (1, -1, 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


def _whitened(tril: jax.Array, x: jax.Array) -> jax.Array:
    """Returns the inverse of `tril` times x. Draws that share a factor share its inverse."""
    identity = jnp.broadcast_to(jnp.eye(tril.shape[-1]), tril.shape)
    inverse = solve_upper(jnp.swapaxes(tril, -1, -2), identity)
    return jnp.einsum("...ji,...j->...i", inverse, x)
