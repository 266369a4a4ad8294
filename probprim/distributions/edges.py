"""Bijections for the priors that can gather their mass closer to an edge than a float can tell.

Dirichlet(0.01) has half of its mass at entries under 1e-38, and Beta(0.1, 0.1) a tenth within 1e-7
of 1. The value must be rounded there, and its density is then that of the rounded value. Each
Jacobian here makes up the difference, so that the density of the coordinates is exact.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

from . import parts, supports
from .bounded import Bounded
from .images import OntoImage
from .special import log_sigmoid


def bijection(part: parts.Part, support: constraints.Constraint) -> transforms.Transform | None:
    """Returns a map from real arrays onto the `support` of one leaf of `part`.

    The result is None if no such map is known, as for a discrete support. A `Bounded` part is
    mapped between its bounds, and an `Image` by way of its base. A simplex, a Beta and a Gamma get
    the bijections of this module. Any other support gets `supports.bijection`.
    """
    d, inner = parts.unwrapped(part), supports.elementwise(support)
    if isinstance(d, Bounded):
        return supports.bijection(supports.Between(d.low, d.high))
    if isinstance(inner, supports.Image):
        onto_base = None if inner.base.is_discrete else bijection(None, inner.base)
        return onto_base and OntoImage(onto_base, inner)
    if inner is constraints.simplex:
        return _StickBreaking(d.concentration if type(d) is dist.Dirichlet else 1.0)
    if type(d) in (dist.Beta, dist.BetaProportion):
        return _Sigmoid(d.concentration1, d.concentration0)
    if type(d) in (dist.Gamma, dist.Chi2):
        return _Exponential(d.concentration)
    return supports.bijection(support)


def _floored(log_x: jax.Array) -> jax.Array:
    """Raises `log_x` far enough above underflow that a density's slope at x is finite.

    The slope goes as 1 / x. The margin of exp(10) is a round choice that leaves room for its
    factor.
    """
    return jnp.maximum(log_x, math.log(jnp.finfo(log_x.dtype).tiny) + 10)


class _NearEdge(transforms.Transform):
    """A bijection for a density that goes as distance ** (shape - 1) near an edge.

    `shapes` has the prior's concentrations, from which the Jacobian corrects for a rounded value.
    """

    def __init__(self, *shapes: Any):
        self.shapes = shapes

    def tree_flatten(self) -> tuple:
        return (self.shapes,), (("shapes",), {})


class _Exponential(_NearEdge):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.exp(_floored(x))

    def _inverse(self, y: jax.Array) -> jax.Array:
        return jnp.log(y)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        return x + (self.shapes[0] - 1) * (x - _floored(x))


class _Sigmoid(_NearEdge):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.minimum(jax.nn.sigmoid(_floored(x)), 1 - jnp.finfo(x.dtype).eps)

    def _inverse(self, y: jax.Array) -> jax.Array:
        return jnp.log(y) - jnp.log1p(-y)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        a, b = self.shapes
        log_rest = log_sigmoid(-x)
        near_one = jnp.minimum(b - 1, 0) * (log_rest - jnp.log1p(-y))
        return x + 2 * log_rest + (a - 1) * (x - _floored(x)) + near_one


class _StickBreaking(_NearEdge):
    """Stick-breaking onto a simplex, in logs, so that the last entry can be as small as any."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.exp(_floored(self._logs(x)))

    def _logs(self, x: jax.Array) -> jax.Array:
        """Returns the log of each entry of the simplex, with no floor."""
        x, zero = x - self._offsets(x), jnp.zeros((*x.shape[:-1], 1), x.dtype)
        taken, left = log_sigmoid(x), jnp.cumsum(log_sigmoid(-x), -1)
        return jnp.concatenate([taken, zero], -1) + jnp.concatenate([zero, left], -1)

    def _offsets(self, x: jax.Array) -> jax.Array:
        """Returns the shifts that map the origin to the simplex whose entries are all equal."""
        return jnp.log(jnp.arange(x.shape[-1], 0, -1.0))

    def _inverse(self, y: jax.Array) -> jax.Array:
        later = jax.lax.cumsum(y[..., 1:], y.ndim - 1, reverse=True)
        return jnp.log(y[..., :-1]) - jnp.log(later) + self._offsets(later)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        logs = self._logs(x)
        return (logs + (self.shapes[0] - 1) * (logs - _floored(logs))).sum(-1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - 1)
