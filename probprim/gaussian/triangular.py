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
    matrix: jax.Array, count: int, first_doubtful: int | None = None, is_careful: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Projects the first `count` columns out of the others.

    Returns the first `count` rows of R, with a positive diagonal, and what is left of the other
    columns. No product of the matrix with itself is formed, so float32 keeps its digits. Columns
    from `first_doubtful` on may depend on the earlier ones, and then get a row of zeros. With
    `is_careful`, more work keeps the digits of light rows beside very heavy ones.
    """
    if count > WIDEST_UNROLLED and first_doubtful is not None:
        sums = (lambda x: x.sum(-2), lambda x: x[..., None, :])
        return project_out(matrix, count, *sums, is_careful=is_careful)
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
            square_before = (whole[..., i : i + 1] ** 2).sum(-2)
            inverse = _inverse_norm(products[..., :1], square_before, is_careful)
        else:
            inverse = _rsqrt(products[..., :1])
        row = products * inverse
        before = matrix[..., 1:]
        matrix = before - column * (row[..., 1:] * inverse)[..., None, :]
        if is_careful:
            matrix = _without_error(matrix, before, column * inverse[..., None, :])
        rows.append(jnp.pad(row, [(0, 0)] * (row.ndim - 1) + [(i, 0)]))
    return jnp.stack(rows, -2), matrix


def project_out(
    matrix: jax.Array, count: int, by_block: Callable, by_row: Callable, is_careful: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`eliminate`, as a loop over columns of which any may depend on the earlier ones.

    `by_block` sums the rows of each matrix in the stack, and `by_row` gives each row that sum.
    """

    def project(matrix: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        i, square_before = step
        column = lax.dynamic_slice_in_dim(matrix, i, 1, -1)
        inverse = _inverse_norm(by_block(column**2), square_before[..., None], is_careful)
        unit, row = column * by_row(inverse), 0
        for _ in range(2):  # The second pass removes what rounding left in a long sum.
            part = by_block(unit * matrix)
            row, matrix = row + part, matrix - unit * by_row(part)
        return matrix, jnp.where(jnp.arange(matrix.shape[-1]) >= i, row, 0)

    squares = jnp.moveaxis(by_block(matrix[..., :count] ** 2), -1, 0)
    left, rows = lax.scan(project, matrix, (jnp.arange(count), squares))
    return jnp.moveaxis(rows, 0, -2), left[..., count:]


def _without_error(left: jax.Array, before: jax.Array, unit: jax.Array) -> jax.Array:
    """Cleans what was `left` when the column `unit` was projected out of the columns `before`.

    Where some rows are a million times heavier than others, as in a chain with a tiny drift, their
    rounding errors would outweigh the light rows. A second projection removes the error from the
    row that dominates `unit`. In any other row, an entry that is no larger than its error is zero.
    """
    old, before, unit = lax.stop_gradient((left, before, unit))
    new = old - unit * (unit * old).sum(-2, keepdims=True)
    error = 8 * jnp.finfo(new.dtype).eps * jnp.abs(before) * (1 - unit**2)
    return left - old + jnp.where(jnp.abs(new) < error, 0, new)


def _inverse_norm(square: jax.Array, square_before: jax.Array, is_careful: bool) -> jax.Array:
    """Returns 1 over a column's norm, or 0 if projections have left only rounding errors in it."""
    error = (8 * jnp.finfo(square.dtype).eps) ** (2 if is_careful else 1)
    is_left = square > error**2 * square_before
    return jnp.where(is_left, _rsqrt(jnp.where(is_left, square, 1)), 0)


@jax.custom_jvp
def _rsqrt(square: jax.Array) -> jax.Array:
    """Returns `square**-0.5`. JAX's derivative forms `square**-1.5`, which overflows sooner."""
    return lax.rsqrt(square)


@_rsqrt.defjvp
def _rsqrt_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _rsqrt(*primals)
    return inverse, -0.5 * inverse * (inverse * (inverse * tangents[0]))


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
