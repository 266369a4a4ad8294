"""The linear map that makes a posterior look standard normal, fitted to draws and gradients.

The fit minimises the Fisher divergence to N(0, I) (Seyboldt, Carlson and Carpenter 2026). With C
and G the covariances of draws and gradients, the map's square Σ solves ΣGΣ = C. That is exact for
a Gaussian after d + 1 draws, wherever they lie.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Up to this size any number of directions may be corrected, at d² a step. Above it, _MAX_RANK.
DENSE_LIMIT = 128
_MAX_RANK = 32
# Up to this size, a product with a matrix costs less than asking whether it is needed.
_ALWAYS_MULTIPLY = 32
_RIDGE = 1e-5


class Metric(NamedTuple):
    """The map z -> scales * (z + correction z), with a symmetric correction of some rank.

    A rank of 0 is a diagonal metric, and a rank near the dimension a dense one. Above
    `DENSE_LIMIT` the correction is kept as `directions.T @ diag(correction) @ directions`.
    """

    scales: jax.Array
    rank: jax.Array
    correction: jax.Array
    directions: jax.Array | None

    def scale(self, z: jax.Array) -> jax.Array:
        """The displacement of `x` for a displacement `z` in whitened coordinates."""
        return self.scales * self._correct(z)

    def scale_gradient(self, gradient: jax.Array) -> jax.Array:
        """A gradient with respect to `x`, in whitened coordinates: the transpose of `scale`."""
        return self._correct(self.scales * gradient)

    def _correct(self, z: jax.Array) -> jax.Array:
        def corrected() -> jax.Array:
            if self.directions is None:
                return z + self.correction @ z
            return z + (self.correction * (self.directions @ z)) @ self.directions

        if z.size <= _ALWAYS_MULTIPLY:
            return corrected()
        return lax.cond(self.rank > 0, corrected, lambda: z)


def diagonal(scales: jax.Array) -> Metric:
    size, rank = scales.size, jnp.zeros((), jnp.int32)
    if size <= DENSE_LIMIT:
        return Metric(scales, rank, jnp.zeros((size, size)), None)
    return Metric(scales, rank, jnp.zeros(_MAX_RANK), jnp.zeros((_MAX_RANK, size)))


def fit(draws: jax.Array, gradients: jax.Array, count: jax.Array, previous: Metric) -> Metric:
    """The metric for the first `count` rows of draws and gradients."""
    size = draws.shape[1]
    used = jnp.arange(len(draws)) < count
    x, g = _centred(draws, used), _centred(gradients, used)
    x_spread, g_spread = _spread(x, count), _spread(g, count)
    # A gradient is blind to hard walls and says nothing on a plateau. There the draws' own
    # spread is the limit, loosely at first so that a scale that is far too small can grow.
    reach = 2 + 200 / count
    scales = jnp.minimum(jnp.sqrt(x_spread) / jnp.sqrt(g_spread), reach * x_spread)
    scales = jnp.where(g_spread > 0, scales, x_spread)
    scales = jnp.where(jnp.isfinite(scales) & (scales > 0), scales, previous.scales)
    plain = diagonal(scales)
    if size == 1:
        return plain

    def corrected() -> Metric:
        white_x = x / scales
        white_g = jnp.where((g_spread > 0).any(), g * scales, 0.0)
        fit_directions = _all_directions if size <= DENSE_LIMIT else _strongest_directions
        directions, stretches = fit_directions(white_x, white_g, count)
        limit = jnp.maximum(1.0, reach * _spread(white_x @ directions.T, count))
        excess = jnp.minimum(stretches, limit) - 1
        is_sound = jnp.isfinite(excess).all() & jnp.isfinite(directions).all() & (excess > -1).all()
        excess, directions = jnp.where(is_sound, excess, 0), jnp.where(is_sound, directions, 0)
        rank = (excess != 0).sum(dtype=jnp.int32)
        if size <= DENSE_LIMIT:
            return Metric(scales, rank, directions.T @ (excess[:, None] * directions), None)
        return Metric(scales, rank, excess, directions)

    enough = min(size + 2, 40) if size <= DENSE_LIMIT else 60
    return lax.cond(count >= enough, corrected, lambda: plain)


def _all_directions(x: jax.Array, g: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Leaves alone the directions whose stretch could be noise."""
    directions, stretches = solve_fisher(x, g)
    noise = jnp.minimum(0.5 * jnp.log(2.0), jnp.sqrt(x.shape[1] / count))
    return directions, jnp.where(jnp.abs(jnp.log(stretches)) > noise, stretches, 1.0)


def _strongest_directions(
    x: jax.Array, g: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With fewer draws than dimensions, noise alone makes directions look stretched.

    So half of the draws propose directions, and the other half measure them.
    """
    half = len(x) // 2
    proposing = (jnp.arange(half) < count // 2)[:, None]
    measuring = ((jnp.arange(len(x)) >= count // 2) & (jnp.arange(len(x)) < count))[:, None]
    x_fit, g_fit = jnp.where(proposing, x[:half], 0), jnp.where(proposing, g[:half], 0)
    basis, _ = jnp.linalg.qr(jnp.concatenate([x_fit, g_fit]).T)
    directions = solve_fisher(x_fit @ basis, g_fit @ basis)[0] @ basis.T
    x_size, g_size = (
        jnp.linalg.norm(jnp.where(measuring, v @ directions.T, 0), axis=0) for v in (x, g)
    )
    log_stretches = jnp.nan_to_num(0.5 * jnp.log(x_size / g_size), posinf=0, neginf=0)
    strength, strongest = lax.top_k(jnp.abs(log_stretches), _MAX_RANK)
    stretches = jnp.where(strength > 0.5 * jnp.log(3.0), jnp.exp(log_stretches[strongest]), 1.0)
    return directions[strongest], stretches


def solve_fisher(x: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors of Σ, as rows, and the square roots of its eigenvalues.

    With C = AᵀA, G = BᵀB and ABᵀ = USVᵀ, Σ is LLᵀ for L = AᵀU/√S. No covariance is formed, so
    Σ is positive definite in float32 too.
    """
    ridge = jnp.sqrt(_RIDGE) * jnp.eye(x.shape[1])
    a, b = (jnp.linalg.qr(jnp.concatenate([rows, ridge]), mode="r") for rows in (x, g))
    u, s, _ = jnp.linalg.svd(a @ b.T)
    vectors, stretches, _ = jnp.linalg.svd(a.T @ u / jnp.sqrt(s))
    return vectors.T, stretches


def _centred(rows: jax.Array, used: jax.Array) -> jax.Array:
    offsets = jnp.where(used[:, None], rows - rows[0], 0.0)  # Exact, however far from the origin.
    return jnp.where(used[:, None], offsets - offsets.sum(0) / used.sum(), 0.0)


def _spread(centred: jax.Array, count: jax.Array) -> jax.Array:
    """Each column's standard deviation, without the squares that would overflow float32."""
    largest = jnp.abs(centred).max(0)
    unit = centred / jnp.where(largest > 0, largest, 1.0)
    return largest * jnp.sqrt((unit**2).sum(0) / count)
