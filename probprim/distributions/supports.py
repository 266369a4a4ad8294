"""Tests of membership in a NumPyro constraint, and bijections onto one."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to, constraints

Constraint = Any


def elementwise(support: Constraint) -> Constraint:
    """The constraint without the grouping of its elements into events."""
    return support.base_constraint if isinstance(support, constraints.independent) else support


def is_whole_line(support: Constraint) -> bool:
    return elementwise(support) is constraints.real


def contains(support: Constraint, x: jax.Array) -> jax.Array:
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
    keep = jnp.expand_dims(keep, tuple(range(-support.event_dim, 0)))
    return jnp.where(keep, x, jnp.asarray(filler).astype(x.dtype))


def bijection(support: Constraint) -> Any:
    """A map from real arrays onto the support, or None if there is none."""
    try:
        return biject_to(support)
    except NotImplementedError:
        return None
