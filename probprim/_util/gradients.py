"""What `expectation` and the variational objectives both need to know about gradient estimators."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from numpyro import distributions as dist


def has_pathwise_gradient(part: Any) -> bool:
    """Returns whether a draw from this distribution is a smooth function of its parameters."""
    wrappers = dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution
    if isinstance(part, wrappers | dist.TransformedDistribution):
        return has_pathwise_gradient(part.base_dist)
    if isinstance(part, dist.Delta):
        return True
    return bool(getattr(part, "has_rsample", False)) and not getattr(part, "is_discrete", False)


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0.0)


@jax.custom_jvp
def differential(coefficient: jax.Array, x: jax.Array) -> jax.Array:
    """Returns zeros, whose derivative is `coefficient` times the derivative of `x`.

    It adds a control variate to a gradient. A later derivative moves both factors, which
    `stop_gradient` would prevent. So if that gradient has a mean of zero for all values of the
    parameters, every higher derivative has a mean of zero too.
    """
    # An analysis of what depends on what must see that the result is made from both arguments.
    product = coefficient * x
    zeros = jnp.zeros_like(product)
    return jnp.where(jnp.isnan(product), zeros, zeros)


def _differential_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    zeros, change = differential(*jax.lax.stop_gradient(primals)), tangents[1]
    return zeros, zeros if isinstance(change, SymbolicZero) else primals[0] * change


differential.defjvp(_differential_jvp, symbolic_zeros=True)
