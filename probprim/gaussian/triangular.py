"""QR factors and triangular solves, for stacks of matrices.

Narrow ones are written out column by column, since a call of LAPACK costs more than their work.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

WIDEST_UNROLLED = 4


def eliminate(
    matrix: jax.Array, count: int, first_doubtful: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Projects the first `count` columns out of the others.

    Returns the first `count` rows of R, with a positive diagonal, and what is left of the other
    columns. No product of the matrix with itself is formed, so float32 keeps its digits. Columns
    from `first_doubtful` on may depend on the earlier ones, and then get a row of zeros.
    """
    if count > WIDEST_UNROLLED and first_doubtful is not None:
        return project_out(matrix, count, lambda x: x.sum(-2), lambda x: x[..., None, :])
    if count > WIDEST_UNROLLED:
        q, r = jnp.linalg.qr(matrix[..., :count])
        top = jnp.swapaxes(q, -1, -2) @ matrix[..., count:]
        signs = jnp.where(jnp.diagonal(r, 0, -2, -1) < 0, -1, 1)[..., None]
        return signs * jnp.concatenate([r, top], -1), matrix[..., count:] - q @ top
    rows, whole = [], matrix
    for i in range(count):
        column = matrix[..., :1]
        products = (column * matrix).sum(-2)
        if first_doubtful is not None and i >= first_doubtful:
            inverse = _inverse_norm(products[..., :1], (whole[..., i : i + 1] ** 2).sum(-2))
        else:
            inverse = lax.rsqrt(products[..., :1])
        row = products * inverse
        matrix = matrix[..., 1:] - column * (row[..., 1:] * inverse)[..., None, :]
        rows.append(jnp.pad(row, [(0, 0)] * (row.ndim - 1) + [(i, 0)]))
    return jnp.stack(rows, -2), matrix


def project_out(
    matrix: jax.Array, count: int, by_block: Callable, by_row: Callable
) -> tuple[jax.Array, jax.Array]:
    """`eliminate`, as a loop over columns of which any may depend on the earlier ones.

    `by_block` sums the rows of each matrix in the stack, and `by_row` gives each row that sum.
    """

    def project(matrix: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        i, square_before = step
        column = lax.dynamic_slice_in_dim(matrix, i, 1, -1)
        unit, row = column * by_row(_inverse_norm(by_block(column**2), square_before[..., None])), 0
        for _ in range(2):  # The second pass removes what rounding left in a long sum.
            part = by_block(unit * matrix)
            row, matrix = row + part, matrix - unit * by_row(part)
        return matrix, jnp.where(jnp.arange(matrix.shape[-1]) >= i, row, 0)

    squares = jnp.moveaxis(by_block(matrix[..., :count] ** 2), -1, 0)
    left, rows = lax.scan(project, matrix, (jnp.arange(count), squares))
    return jnp.moveaxis(rows, 0, -2), left[..., count:]


def _inverse_norm(square: jax.Array, square_before: jax.Array) -> jax.Array:
    """It is 0 for a column of which projections have left only rounding errors."""
    is_left = square > (8 * jnp.finfo(square.dtype).eps) ** 2 * square_before
    return jnp.where(is_left, lax.rsqrt(jnp.where(is_left, square, 1)), 0)


def solve_upper(upper: jax.Array, right: jax.Array) -> jax.Array:
    """`right` is a stack of matrices too."""
    size = upper.shape[-1]
    if size > WIDEST_UNROLLED:
        return solve_triangular(upper, right)
    rows: dict[int, jax.Array] = {}
    for i in reversed(range(size)):
        known = sum(upper[..., i, j, None] * row for j, row in rows.items())
        rows[i] = (right[..., i, :] - known) / upper[..., i, i, None]
    return jnp.stack([rows[i] for i in range(size)], -2)
