"""The vectors that sum to zero within each of several parts, and a bijection onto them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms


class ZeroSums(constraints.Constraint):
    """The vectors whose entries sum to zero within each part. An entry that is alone is free.

    Attributes:
        parts: The number of each entry's part.
        shares: For each part, 1 over its number of entries, or 0 if it has only one.
        free: The entries that have a coordinate, which are all but the last of each part.
        places: For each entry, the place of its coordinate. A part's last has the one past the end.
    """

    event_dim = 1  # type: ignore[assignment]

    def __init__(self, parts: np.ndarray):
        counts = np.bincount(parts)
        last = len(parts) - 1 - np.unique(parts[::-1], return_index=True)[1]
        self.parts, self.shares = parts.astype(np.int32), np.where(counts > 1, 1 / counts, 0)
        self.free = np.setdiff1d(np.arange(len(parts)), last[counts > 1]).astype(np.int32)
        self.places = np.full(len(parts), len(self.free), np.int32)
        self.places[self.free] = np.arange(len(self.free))

    def tree_flatten(self) -> tuple:
        names = ("parts", "shares", "free", "places")
        return tuple(getattr(self, name) for name in names), (names, {})

    def means(self, x: jax.Array) -> jax.Array:
        """Returns the mean of each entry's part, or 0 for an entry that is alone."""
        sums = jnp.zeros((*x.shape[:-1], len(self.shares)), x.dtype).at[..., self.parts].add(x)
        return (sums * self.shares)[..., self.parts]

    def spread(self, coordinates: jax.Array) -> jax.Array:
        """Returns the coordinates in the places of their entries, with 0 for each part's last."""
        return jnp.pad(coordinates, [(0, 0)] * (coordinates.ndim - 1) + [(0, 1)])[..., self.places]

    def __call__(self, x: Any) -> jax.Array:
        x = jnp.asarray(x, float)
        size = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1)
        return (jnp.abs(self.means(x)) <= 10 * jnp.finfo(x.dtype).eps * size).all(-1)

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return jnp.zeros_like(prototype)


class _Reflection(transforms.Transform):
    """A map onto `ZeroSums` that keeps lengths, so that its Jacobian is 1.

    The coordinates fill all but the last entry of each part. A Householder reflection then takes
    the direction of that last entry to the line of the part's sum, so the sum becomes zero.
    """

    domain = constraints.real_vector

    def __init__(self, support: ZeroSums):
        self.support = support

    def tree_flatten(self) -> tuple:
        return (self.support,), (("support",), {})

    @property
    def codomain(self) -> ZeroSums:  # type: ignore[override]
        return self.support

    def _reflected(self, x: jax.Array) -> jax.Array:
        support = self.support
        root = jnp.sqrt(support.shares)[support.parts]
        normal = jnp.where(support.places == len(support.free), 1 + root, root)
        return x - normal * support.means(normal * x) / jnp.where(root > 0, root**2 * (1 + root), 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._reflected(self.support.spread(x))

    def _inverse(self, y: jax.Array) -> jax.Array:
        return self._reflected(y)[..., self.support.free]

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        return jnp.zeros(x.shape[:-1], x.dtype)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], len(self.support.free))


biject_to.register(ZeroSums, _Reflection)
