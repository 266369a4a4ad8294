"""Corrects a diagonal stand-in along the few directions in which crossed effects are tied.

Each factor's effects can all rise while the intercept falls, and the likelihood does not change. A
diagonal D misses that. With E the directions of each factor's mean and of each coefficient, the
block form of the BFGS update,

    D + HE (E'HE)⁺ E'H - DE (E'DE)⁻¹ E'D,

agrees with the true curvature H along E. Each of its two terms has a low rank, so a triangular
factor is corrected for it by a small Cholesky factorisation (Andrews 1968).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from ..flat.expressions import Value
from .dependence import INDEXED
from .elimination import Factor
from .system import System

# The cost grows as the square of the number of directions. Beyond about this many, the full form is
# no dearer. The value is a judgement, and a lower one denies some models the tied form.
_MOST_DIRECTIONS = 48
# This share of the diagonal is never taken away, so that float32 finds a positive precision. It is
# a round choice. A smaller share is lost to rounding, and a larger one spoils the correction.
_KEPT = 1e-4


def directions(system: System, predictors: Sequence[Value]) -> np.ndarray | None:
    """Returns E, shaped (direction, variable), or None if the predictors cross no two factors."""
    marks = [system.marks[x] for x in predictors]
    read = sorted(i for i in frozenset().union(*marks) if i in range(len(system.priors)))
    factors = [i for i in read if system.is_scaled(system.priors[i])]
    starts = np.cumsum([0, *(x.size for x in system.variables)])
    labels, count = [], 0
    for i in read:
        shape = list(system.variables[i].shape)
        if i in factors and shape:  # The entries along its longest axis share a direction.
            shape[np.argmax(shape)] = 1
        own = count + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        labels.append(np.broadcast_to(own, system.variables[i].shape).ravel())
        count += own.size
    if len(factors) < 2 or count > _MOST_DIRECTIONS or not any(INDEXED in x for x in marks):
        return None
    flags = np.zeros((count, system.size), bool)
    for i, own in zip(read, labels):
        flags[own, starts[i] + np.arange(len(own))] = True
    return flags


def cost(flags: np.ndarray) -> int:
    """Returns the operations that the correction adds to a factorisation."""
    count, size = flags.shape
    return 12 * count * (count + 4) * size + 150_000


class _Update(NamedTuple):
    """A map M for which MM' is the inverse of I + sign V'V, where V is the `rows`.

    `lower` is the Cholesky factor of I + sign VV'.
    """

    rows: jax.Array
    lower: jax.Array
    sign: int

    def forwards(self, x: jax.Array) -> jax.Array:
        """Applies M to a vector."""
        inner = solve_triangular(self._raised(), self.rows @ x, lower=True)
        return x - self.sign * solve_triangular(self.lower, inner, 1, lower=True) @ self.rows

    def transposed(self, xs: jax.Array) -> jax.Array:
        """Applies M' to each row of `xs`."""
        inner = solve_triangular(self.lower, self.rows @ xs.T, lower=True)
        return xs - self.sign * solve_triangular(self._raised(), inner, 1, lower=True).T @ self.rows

    def backwards(self, x: jax.Array) -> jax.Array:
        """Applies the inverse of M to a vector."""
        inner = solve_triangular(self._raised(), self.rows @ x, 1, lower=True)
        return x + self.sign * inner @ self.rows

    def _raised(self) -> jax.Array:
        return self.lower + jnp.eye(len(self.lower))


def _update(rows: jax.Array, sign: int) -> _Update:
    return _Update(rows, jnp.linalg.cholesky(jnp.eye(len(rows)) + sign * rows @ rows.T), sign)


class Ties(NamedTuple):
    """An affine map from standard normal coordinates to those of the diagonal form."""

    added: _Update
    removed: _Update
    shift: jax.Array

    def log_det(self) -> jax.Array:
        return -jnp.log(jnp.diagonal(self.added.lower) * jnp.diagonal(self.removed.lower)).sum()

    def forwards(self, z: jax.Array) -> jax.Array:
        return self.added.forwards(self.removed.forwards(z + self.shift))

    def backwards(self, white: jax.Array) -> jax.Array:
        return self.removed.backwards(self.added.backwards(white)) - self.shift


def ties_of(
    flags: np.ndarray,
    curvature: Callable[[jax.Array], jax.Array],
    diagonal: jax.Array,
    centre: jax.Array,
    triangle: Factor,
    power: Any,
) -> Ties:
    """Returns the correction of a diagonal form, whose factor is `triangle`.

    Args:
        flags: The `directions`.
        curvature: Multiplies a vector by the stand-in's whole curvature, whose `diagonal` is given.
        centre: The point at which the correction leaves the stand-in's slope as it is.
        power: The weight of the likelihood, or None.
    """
    sizes = jnp.sqrt((flags * diagonal).sum(1, keepdims=True))
    units = flags / jnp.where(sizes > 0, sizes, np.inf)
    products = jax.vmap(curvature)(units)
    values, vectors = jnp.linalg.eigh(units @ products.T)
    added = (vectors * jnp.where(values > _KEPT**1.25, values, np.inf) ** -0.5).T @ products
    both = jnp.concatenate([added, (1 - _KEPT) ** 0.5 * units * diagonal])
    both = both if power is None else power**0.5 * both
    up, down = jnp.split(jax.vmap(triangle.solve_transposed)(both), 2)
    white = triangle.whiten(centre)
    first = _update(up, 1)
    moved = first.transposed(jnp.vstack([down, (up @ white) @ up - (down @ white) @ down]))
    second = _update(moved[:-1], -1)
    return Ties(first, second, second.transposed(moved[-1:])[0])
