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
# Fewer draws than these fit only the scales.
_DENSE_DRAWS = 40
_LOW_RANK_DRAWS = 60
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


def fit(rows: jax.Array, count: jax.Array, previous: Metric) -> Metric:
    """The metric for the first `count` draws, `rows[0]`, and their gradients, `rows[1]`."""
    size = rows.shape[2]
    used = (jnp.arange(rows.shape[1]) < count)[:, None]
    offsets = jnp.where(used, rows - rows[:, :1], 0.0)  # Exact, however far from the origin.
    centred = jnp.where(used, offsets - offsets.sum(1, keepdims=True) / count, 0.0)
    # Dividing by the largest entry keeps the squares within float32.
    largest = jnp.abs(centred).max(1, keepdims=True) + jnp.finfo(rows.dtype).tiny
    x_spread, g_spread = largest[:, 0] * jnp.sqrt(((centred / largest) ** 2).sum(1) / count)
    # A gradient is blind to hard walls and says nothing on a plateau. There the draws' own
    # spread is the limit, loosely at first so that a scale that is far too small can grow.
    reach = 2 + 200 / count
    scales = jnp.minimum(jnp.sqrt(x_spread) / jnp.sqrt(g_spread), reach * x_spread)
    scales = jnp.where(g_spread > 0, scales, x_spread)
    scales = jnp.where(jnp.isfinite(scales) & (scales > 0), scales, previous.scales)
    if size == 1:
        return diagonal(scales)

    white = centred * jnp.stack([1 / scales, scales])[:, None]
    if size <= DENSE_LIMIT:
        directions, stretches = _all_directions(white, count)
    else:
        directions, stretches, common = lax.cond(
            count >= _LOW_RANK_DRAWS,
            lambda: _strongest_directions(white, count),
            lambda: (jnp.zeros((_MAX_RANK, size)), jnp.ones(_MAX_RANK), jnp.ones(())),
        )
        scales, white = scales * common, white / common
    spreads = jnp.sqrt(((white[0] @ directions.T) ** 2).sum(0) / count)
    excess = jnp.minimum(stretches, jnp.maximum(1.0, reach * spreads)) - 1
    is_sound = (excess > -1).all() & (count >= min(size + 2, _DENSE_DRAWS))  # NaN fails this too.
    excess, directions = jnp.where(is_sound, excess, 0), jnp.where(is_sound, directions, 0)
    rank = (excess != 0).sum(dtype=jnp.int32)
    if size <= DENSE_LIMIT:
        return Metric(scales, rank, directions.T @ (excess[:, None] * directions), None)
    return Metric(scales, rank, excess, directions)


def _all_directions(rows: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Leaves alone the directions whose stretch could be noise."""
    directions, stretches = solve_fisher(rows)
    noise = jnp.minimum(0.5 * jnp.log(2.0), jnp.sqrt(rows.shape[2] / count))
    return directions, jnp.where(jnp.abs(jnp.log(stretches)) > noise, stretches, 1.0)


def _strongest_directions(rows: jax.Array, count: jax.Array) -> tuple[jax.Array, ...]:
    """The most stretched directions, their stretches, and the stretch common to all the rest.

    With fewer draws than dimensions, noise alone makes directions look stretched. So half of the
    draws propose directions, and the other half measure them.
    """
    proposes = (jnp.arange(rows.shape[1]) < count // 2)[:, None]
    proposing = jnp.where(proposes, rows, 0)[:, : rows.shape[1] // 2]
    basis, _ = jnp.linalg.qr(jnp.concatenate(proposing).T)
    directions = solve_fisher(proposing @ basis)[0] @ basis.T
    x_size, g_size = jnp.linalg.norm(jnp.where(proposes, 0, rows) @ directions.T, axis=1)
    log_stretches = jnp.nan_to_num(0.5 * jnp.log(x_size / g_size), posinf=0, neginf=0)
    common = jnp.minimum(jnp.median(log_stretches), 0.0)  # The scales have been capped already.
    log_stretches -= common
    strength, strongest = lax.top_k(jnp.abs(log_stretches), _MAX_RANK)
    stretches = jnp.where(strength > 0.5 * jnp.log(3.0), jnp.exp(log_stretches[strongest]), 1.0)
    return directions[strongest], stretches, jnp.exp(common)


def solve_fisher(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors of Σ, as rows, and the square roots of its eigenvalues.

    With C = AᵀA, G = BᵀB and ABᵀ = USVᵀ, Σ is LLᵀ for L = AᵀU/√S. No covariance is formed, so
    Σ is positive definite in float32 too.
    """
    ridge = jnp.sqrt(_RIDGE) * jnp.eye(rows.shape[2])
    a, b = jnp.linalg.qr(jnp.concatenate([rows, jnp.stack([ridge, ridge])], axis=1), mode="r")
    u, s, _ = jnp.linalg.svd(a @ b.T)
    vectors, stretches, _ = jnp.linalg.svd(a.T @ u / jnp.sqrt(s))
    return vectors.T, stretches
