"""Sufficient statistics for a sum of squares: a few rows that stand for all of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Factors(NamedTuple):
    """Triangular factors for the sum over rows i of `(local[i] @ v[group[i]] + shared[i] @ u)**2`.

    They come from a QR decomposition, since the normal equations would lose half the digits.
    """

    # Arrays over groups have that axis last, where a CPU can vectorise it.
    local: jax.Array  # (local, local, group)
    mixed: jax.Array  # (shared, local and group)
    shared: jax.Array  # (row, shared)


def factor(local: jax.Array, shared: jax.Array, group: jax.Array | None, count: int) -> Factors:
    """Gram-Schmidt within each of `count` groups, then QR of what is left. None is one group."""
    width, columns = local.shape[1], jnp.concatenate([local, shared], axis=1)

    def within(x: jax.Array) -> jax.Array:
        return x.sum(0, keepdims=True) if group is None else jax.ops.segment_sum(x, group, count)

    def spread(x: jax.Array) -> jax.Array:
        return x if group is None else x[group]

    rows = []
    for i in range(width):
        first, columns = columns[:, :1], columns[:, 1:]
        length = jnp.sqrt(within(first**2))
        unit = first / spread(jnp.where(length > 0, length, 1.0))
        along = jnp.zeros(())
        for _ in range(2):  # The second pass takes out the rounding of the first.
            part = within(unit * columns)
            columns, along = columns - unit * spread(part), along + part
        rows.append(jnp.concatenate([jnp.zeros((count, i)), length, along], axis=1))
    top = jnp.stack(rows).transpose(2, 0, 1).astype(columns.dtype)
    return Factors(
        top[:width], top[width:].reshape(-1, width * count), jnp.linalg.qr(columns, mode="r")
    )


def sum_of_squares(factors: Factors, v: jax.Array | None, u: jax.Array, unit: Any) -> jax.Array:
    """Of the rows times `unit`. `v` is shaped (local, group), and None stands for zeros."""
    top = u @ factors.mixed
    if v is not None:
        top += (factors.local * v[:, None]).sum(0).ravel()
    return ((unit * top) ** 2).sum() + ((unit * (factors.shared @ u)) ** 2).sum()
