"""Computes sufficient statistics for a sum of squares: a few rows that stand for all the rows.

If A = QR and Q has orthonormal columns, then |Ax| = |Rx| for every x. So the small triangle R can
replace the design matrix A. With group effects, each group's own columns are factored within that
group, and one more triangle covers what is left of the columns that all the groups share.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .gram_schmidt import project_out, project_out_by_group


class Factors(NamedTuple):
    """Triangular factors for the sum over rows i of `(local[i] @ v[group[i]] + shared[i] @ u)**2`.

    The factors come from a QR decomposition, since the normal equations lose half the digits.
    """

    # Arrays over groups have that axis last, where a CPU can vectorise it.
    local: jax.Array  # (local, local, group)
    mixed: jax.Array  # (shared, local and group)
    shared: jax.Array  # (row, shared)


def factor(local: jax.Array, shared: jax.Array, group: jax.Array | None, count: int) -> Factors:
    """Returns the factors, by Gram-Schmidt within each group and then QR of what is left.

    `local` and `shared` are shaped (row, column). `group` gives each row one of `count` groups, or
    is None if there is only one.
    """
    width, matrix = local.shape[1], jnp.concatenate([local, shared], axis=1).T[:, None]
    if group is None:
        top, left = project_out(matrix, width, lambda x: x.sum(-1), lambda x: x[..., None])
    else:
        top, left = project_out_by_group(matrix, width, group, count)
    mixed = top[width:].reshape(-1, width * count)
    return Factors(top[:width], mixed, jnp.linalg.qr(left[:, 0].T, mode="r"))


def sum_of_squares(factors: Factors, v: jax.Array | None, u: jax.Array, unit: Any) -> jax.Array:
    """Returns the sum of squares of the original rows, each multiplied by `unit`.

    `v` is shaped (local, group), and None stands for zeros.
    """
    top = u @ factors.mixed
    if v is not None:
        top += (factors.local * v[:, None]).sum(0).ravel()
    return ((unit * top) ** 2).sum() + ((unit * (factors.shared @ u)) ** 2).sum()
