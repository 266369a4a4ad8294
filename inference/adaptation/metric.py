"""The linear map that makes a posterior look standard normal, fitted to draws and gradients.

The fit minimises the Fisher divergence to N(0, I) (Seyboldt, Carlson and Carpenter 2026). With C
and G the covariances of draws and gradients, the map's square Σ solves ΣGΣ = C. That is exact for
a Gaussian after d + 1 draws, wherever they lie.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..runtime.arrays import barrier
from ..storage.records import record

# Up to this many coordinates any number of directions may be corrected, at d² operations a step. It
# is a round choice: if higher, the product outweighs a cheap gradient, and if lower, more models
# keep correlations that a low rank cannot remove.
LARGEST_DENSE_METRIC = 128
# The most directions that are corrected above `LARGEST_DENSE_METRIC`, and the most that a cheaper
# branch of the product handles. Both are round choices. Each direction costs every step some time,
# and each one that is left out lengthens trajectories.
_MAX_RANK, _SMALL_RANK = 32, 4
# The rough relative cost of a step at rank 0, `_SMALL_RANK` and `_MAX_RANK`, unless gradients are
# very cheap. Higher figures forgo corrections that would pay, and lower ones make some that do not.
_STEP_COSTS = (1.0, 1.4, 2.5)
# Up to about this size, a product with a matrix costs less than the branch that could skip it.
_ALWAYS_MULTIPLY = 32
# With fewer draws than these, only the scales are fitted, though d + 2 suffice for a dense
# correction. Both are judgements. With fewer a correction is mostly noise, and with more the chain
# runs for longer without one.
_DENSE_DRAWS = 40
_LOW_RANK_DRAWS = 60
# What is added to the diagonal of the whitened sums of products, a round choice. Without it they
# are singular if there are fewer draws than coordinates. A larger one hides narrow directions.
_RIDGE = 1e-5
# XLA splits a longer sum into blocks in float32, which makes it slower than a matrix product.
_LONGEST_PLAIN_SUM = 32


@record("metric")
class Metric(NamedTuple):
    """The map z -> scales * (z + C z), from whitened coordinates to displacements of `x`.

    `Metric(scales)` is diagonal. The symmetric correction C is `matrix` if that is given, and
    otherwise `directions.T @ diag(excess) @ directions`, for orthonormal rows `directions`.

    Attributes:
        rank: If given, how many of the first directions have an excess. The rest are skipped.

    >>> inference.Metric(jnp.array([1.0, 10.0])).scale(jnp.ones(2)).tolist()
    [1.0, 10.0]
    """

    scales: jax.Array
    rank: jax.Array | None = None
    matrix: jax.Array | None = None
    excess: jax.Array | None = None
    directions: jax.Array | None = None

    def scale(self, z: jax.Array) -> jax.Array:
        """Returns the displacement of `x` for a displacement `z` in whitened coordinates."""
        return self._correct(z, self.scales)

    def scale_gradient(self, gradient: jax.Array) -> jax.Array:
        """Returns a gradient by `x` in whitened coordinates. This is the transpose of `scale`."""
        return self._correct(self.scales * gradient, 1)

    def among(self, places: np.ndarray) -> "Metric":
        """Returns the part of the map that acts within the coordinates numbered `places`."""
        matrix = None if self.matrix is None else self.matrix[np.ix_(places, places)]
        directions = None if self.directions is None else self.directions[:, places]
        return Metric(self.scales[places], self.rank, matrix, self.excess, directions)

    def whiten(self, rows: jax.Array) -> jax.Array:
        """Returns each row in whitened coordinates. This is the inverse of `scale`."""
        z = rows / self.scales
        if self.matrix is not None:
            return z @ jnp.linalg.inv(jnp.eye(len(self.scales)) + self.matrix)
        if self.directions is None or self.excess is None:
            return z
        return z + (z @ self.directions.T * (1 / (1 + self.excess) - 1)) @ self.directions

    def _product(self, matrix: jax.Array, z: jax.Array) -> jax.Array:
        return matrix @ z

    def _correct_in_full(self, z: jax.Array, factor: jax.Array | int) -> jax.Array:
        """Returns `factor * (z + C z)`, whatever the rank of the correction C."""
        if self.matrix is not None:
            return factor * (z + self._product(self.matrix, z))
        if self.directions is None or self.excess is None:
            return factor * z
        amounts = self.excess * (self.directions @ z)
        return factor * (z + amounts @ self.directions)

    def _correct(self, z: jax.Array, factor: jax.Array | int) -> jax.Array:
        """Returns `factor * (z + C z)`, by the cheapest branch that the rank allows."""
        in_full = functools.partial(self._correct_in_full, z, factor)
        if self.directions is None or self.excess is None or self.rank is None:
            return in_full()
        directions, excess = self.directions, self.excess

        def along_few() -> jax.Array:
            # XLA would not vectorise a matrix product with a slice.
            rows = directions[:_SMALL_RANK]
            amounts = barrier(excess[:_SMALL_RANK] * (rows * z).sum(-1))
            return factor * sum((amount * row for amount, row in zip(amounts, rows)), z)

        form = (self.rank > 0).astype(jnp.int32) + (self.rank > _SMALL_RANK)
        return lax.switch(form, [lambda: factor * z, along_few, in_full])


class OnOneCore(Metric):
    """A metric for one chain on a CPU, which multiplies by its matrix with sums.

    For one vector, XLA's sums beat its matrix product, unless it splits the sums into blocks.
    """

    def _product(self, matrix: jax.Array, z: jax.Array) -> jax.Array:
        is_plain_sum = len(z) <= _LONGEST_PLAIN_SUM or z.dtype == np.float64
        return (matrix * z).sum(-1) if is_plain_sum else matrix @ z


class Unbranched(Metric):
    """A metric that always applies its whole correction, whatever the rank.

    On an accelerator a branch waits for the host, and under `vmap` all branches are taken.
    """

    _correct = Metric._correct_in_full


class Fused(Unbranched):
    """An unbranched metric for a GPU, which multiplies by its matrix with sums.

    A GPU fuses a sum into the kernel around it, while a matrix product is a launch of its own.
    """

    def _product(self, matrix: jax.Array, z: jax.Array) -> jax.Array:
        return (matrix * z).sum(-1)


def most_rows(size: int, dense: int) -> int:
    """Returns the most draws to fit to, which is `dense` if a metric of this `size` is dense.

    A low-rank fit costs the cube of the number of draws, so it takes fewer.
    """
    return dense if size <= LARGEST_DENSE_METRIC else 256


def diagonal(scales: jax.Array) -> Metric:
    """Returns a diagonal metric, with room for the correction that `fit` may add."""
    size, rank = scales.size, jnp.zeros((), jnp.int32)
    matrix = jnp.zeros((size, size)) if size <= LARGEST_DENSE_METRIC else None
    if size <= _ALWAYS_MULTIPLY:
        return Metric(scales, rank, matrix)
    count = _MAX_RANK if matrix is None else _SMALL_RANK
    return Metric(scales, rank, matrix, jnp.zeros(count), jnp.zeros((count, size)))


def _assembled(scales: jax.Array, excess: jax.Array, directions: jax.Array) -> Metric:
    """Returns the metric with this correction, in arrays of the shapes that `diagonal` gives."""
    made = diagonal(scales)._replace(rank=(excess != 0).sum(dtype=jnp.int32))
    if made.matrix is not None:
        made = made._replace(matrix=directions.T @ (excess[:, None] * directions))
    if made.excess is None:
        return made
    # Beside a matrix, the few strongest directions are kept as a cheaper form for a low rank.
    _, first = lax.top_k(jnp.abs(jnp.log1p(excess)), len(made.excess))
    return made._replace(excess=excess[first], directions=directions[first])


def fit(rows: jax.Array, count: jax.Array, previous: Metric) -> Metric:
    """Returns the metric for the first `count` draws, `rows[0]`, and their gradients, `rows[1]`.

    The result has a correction only if `previous` has room for one. A coordinate about which the
    draws say nothing keeps its `previous` scale.
    """
    size = rows.shape[2]
    used = (jnp.arange(rows.shape[1]) < count)[:, None]
    offsets = jnp.where(used, rows - rows[:, :1], 0.0)  # Exact, however far from the origin.
    centred = barrier(jnp.where(used, offsets - offsets.sum(1, keepdims=True) / count, 0.0))
    unit: Any = 1.0
    if rows.dtype != np.float64:  # The squares could overflow.
        unit = jnp.abs(centred).max(1) + jnp.finfo(rows.dtype).tiny
    x_spread, g_spread = unit * jnp.sqrt(((centred.swapaxes(0, 1) / unit) ** 2).sum(0) / count)
    # A gradient is blind to hard walls and says nothing on a plateau. There the draws' own
    # spread is the limit, loosely at first so that a scale that is far too small can grow.
    reach = 2 + 200 / count
    scales = jnp.minimum(jnp.sqrt(x_spread) / jnp.sqrt(g_spread), reach * x_spread)
    scales = jnp.where(g_spread > 0, scales, x_spread)
    scales = jnp.where(jnp.isfinite(scales) & (scales > 0), scales, previous.scales)
    if size == 1 or (previous.matrix is None and previous.directions is None):
        return previous._replace(scales=scales)

    least = min(size + 2, _DENSE_DRAWS) if size <= LARGEST_DENSE_METRIC else _LOW_RANK_DRAWS
    return lax.cond(
        count >= least, lambda: _corrected(scales, centred, count, reach), lambda: diagonal(scales)
    )


def _corrected(scales: jax.Array, rows: jax.Array, count: jax.Array, reach: jax.Array) -> Metric:
    """Returns the metric with these `scales`, and a correction fitted to the centred `rows`.

    No direction is widened beyond `reach` times the spread of the draws along it. If the fit fails,
    the correction is zero.
    """
    white = rows * jnp.stack([1 / scales, scales])[:, None]
    if scales.size <= LARGEST_DENSE_METRIC:
        white = compress(white)
        directions, stretches = _all_directions(white, count)
    else:
        directions, stretches, common = _strongest_directions(white, count)
        scales, white = scales * common, white / common
    spreads = jnp.sqrt(((white[0] @ directions.T) ** 2).sum(0) / count)
    excess = barrier(jnp.minimum(stretches, jnp.maximum(1.0, reach * spreads)) - 1)
    is_sound = (excess > -1).all()  # NaN fails this too.
    excess, directions = jnp.where(is_sound, excess, 0), jnp.where(is_sound, directions, 0)
    return _assembled(scales, excess, directions)


def _all_directions(rows: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns every direction and its stretch, which is set to 1 where it could be noise."""
    directions, stretches = solve_fisher(rows)
    noise = jnp.minimum(0.5 * jnp.log(2.0), jnp.sqrt(rows.shape[2] / count))
    return directions, jnp.where(jnp.abs(jnp.log(stretches)) > noise, stretches, 1.0)


def _strongest_directions(rows: jax.Array, count: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the most stretched directions, their stretches, and the stretch of all the rest.

    With fewer draws than dimensions, noise alone makes directions look stretched. So half of the
    draws propose directions, and the other half measure them.
    """
    proposes = (jnp.arange(rows.shape[1]) < count // 2)[:, None]
    proposing = jnp.where(proposes, rows, 0)[:, : rows.shape[1] // 2]
    basis, _ = jnp.linalg.qr(jnp.concatenate(proposing).T)
    directions = solve_fisher(compress(proposing @ basis))[0] @ basis.T
    x_size, g_size = jnp.linalg.norm(jnp.where(proposes, 0, rows) @ directions.T, axis=1)
    log_stretches = jnp.nan_to_num(0.5 * jnp.log(x_size / g_size), posinf=0, neginf=0)
    common = jnp.minimum(jnp.median(log_stretches), 0.0)  # The scales have been capped already.
    log_stretches -= common
    order = jnp.argsort(-jnp.abs(log_stretches))
    ranked, strongest = log_stretches[order], order[:_MAX_RANK]
    is_strong = jnp.abs(ranked[:_MAX_RANK]) > 0.5 * jnp.log(3.0)
    is_used = is_strong & (jnp.arange(_MAX_RANK) < _rank_that_pays(ranked, rows.shape[2]))
    stretches = jnp.where(is_used, jnp.exp(ranked[:_MAX_RANK]), 1.0)
    return directions[strongest], stretches, jnp.exp(common)


def _rank_that_pays(log_stretches: jax.Array, size: int) -> jax.Array:
    """Returns the rank at which a trajectory costs least, given log stretches from the strongest
    on.

    Where many directions are stretched alike, correcting some of them costs more than it saves. A
    trajectory takes steps in proportion to the widest scale, times (Σ scale⁻⁴)^¼.
    """
    ranks = jnp.array([0, _SMALL_RANK, _MAX_RANK])
    left = jnp.where(jnp.arange(len(log_stretches)) < ranks[:, None], 0.0, log_stretches)
    stiffness = jnp.exp(-4 * left).sum(1) + max(size - len(log_stretches), 0)
    cost = jnp.exp(left.max(1)) * stiffness**0.25 * jnp.array(_STEP_COSTS)
    return ranks[cost.argmin()]


def compress(rows: jax.Array) -> jax.Array:
    """Returns a square triangular factor for each matrix in `rows`, the draws and the gradients.

    Each factor has the same sums of products of columns as its matrix, but for a small ridge.
    """
    ridge = _RIDGE**0.5 * jnp.eye(rows.shape[2])
    # One at a time, since a batch would keep a core free: see `compat.waits_for_threads`.
    return jnp.stack([jnp.linalg.qr(jnp.concatenate([x, ridge]), mode="r") for x in rows])


def solve_fisher(compressed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the eigenvectors of Σ, as rows, and the square roots of its eigenvalues.

    With C = AᵀA, G = BᵀB and ABᵀ = USVᵀ, Σ is LLᵀ for L = AᵀU/√S. No covariance is formed, so
    Σ is positive definite in float32 too.
    """
    a, b = compressed
    u, s, _ = jnp.linalg.svd(a @ b.T)
    vectors, stretches, _ = jnp.linalg.svd(a.T @ u / jnp.sqrt(s))
    return vectors.T, stretches
