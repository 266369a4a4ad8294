"""Gram-Schmidt for many matrices at once, whose rows may lie in any order.

Each column in turn is normalised and projected out of the others. The projection is made twice,
which keeps the columns orthogonal to within rounding. No product of a matrix with itself is formed,
so float32 keeps its digits. The method needs only sums over each matrix's rows, so the rows need no
sorting.

A matrix here is shaped (column, row, ...), so that the long axes come last, where a CPU can
vectorise them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._util import devices
from ..jaxpr.doubles import in_double
from .gathers import with_tables

# A sum of more terms than this, added up in turn, loses two of float32's digits, since its error
# grows as the root of their number. Longer sums are made in float64, which is slower, or on an
# accelerator by chunks, which keeps the digits too.
_MANY_ROWS = 10_000


def project_out(
    matrix: jax.Array, count: int, by_block: Callable, by_row: Callable
) -> tuple[jax.Array, jax.Array]:
    """Projects the first `count` columns out of the others, within each block of rows.

    A column that depends on the earlier ones gets a row of zeros.

    Args:
        by_block: Sums the rows of each block, from (column, row, ...) to (column, ...).
        by_row: Gives each row the sum of its block.

    Returns:
        The first `count` rows of each block's triangular factor, shaped (column, row, ...), and
        what is left of the other columns.
    """

    def project(matrix: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        i, square_before = step
        column = lax.dynamic_slice_in_dim(matrix, i, 1)
        square = by_block(column**2)
        # Two passes leave at most this much of a column that depends on the earlier ones.
        is_left = square > (8 * jnp.finfo(square.dtype).eps) ** 4 * square_before
        unit = column * by_row(inverse_root(jnp.where(is_left, square, 0)))
        row = jnp.zeros(())
        for _ in range(2):  # The second pass removes what rounding left of the first.
            part = by_block(unit * matrix)
            row, matrix = row + part, matrix - unit * by_row(part)
        return matrix, jnp.where(lax.broadcasted_iota(i.dtype, row.shape, 0) >= i, row, 0)

    numbers = jnp.arange(count, dtype=jnp.int32)
    left, rows = lax.scan(project, matrix, (numbers, jnp.abs(by_block(matrix[:count] ** 2))))
    return rows.swapaxes(0, 1), left[count:]


def project_out_by_group(
    matrix: jax.Array, count: int, group: jax.Array, num_groups: int
) -> tuple[jax.Array, jax.Array]:
    """Does what `project_out` does, for a matrix shaped (column, row, member).

    Each member has some rows, and belongs to a `group`, whose rows make one block.
    """

    def add_up(zeros: jax.Array, x: jax.Array, group: jax.Array) -> jax.Array:
        return zeros.at[:, group].add(x.sum(1), mode="clip")

    def by_block(x: jax.Array) -> jax.Array:
        arguments = (jnp.zeros((len(x), num_groups), x.dtype), x, group)
        precisely = in_double if devices.platform() == "cpu" else with_tables
        return precisely(add_up, *arguments) if len(group) > _MANY_ROWS else add_up(*arguments)

    return project_out(matrix, count, by_block, lambda x: x.take(group, 1, mode="clip")[:, None])


@jax.custom_jvp
def inverse_root(square: jax.Array) -> jax.Array:
    """Returns `square**-0.5`, or 0 where the square is not positive.

    JAX's own derivative forms `square**-1.5`, which overflows sooner.
    """
    return jnp.where(square <= 0, 0, lax.rsqrt(square))


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = inverse_root(*primals)
    return inverse, -0.5 * inverse * (inverse * (inverse * tangents[0]))
