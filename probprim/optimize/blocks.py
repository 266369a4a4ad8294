"""Sums rows that outgrow a CPU's cache a block at a time, together with their gradient.

A plain gradient reads the data from memory twice, and each array in between once or more. Here a
block of rows is read once, for both its sum and its gradient, and all else stays in the cache. That
is right if each row depends only on its own data and the latents, which `narrowing.py` proves.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._util import devices
from ..flat.expressions import Expressions, Value
from .row_sums import RowSum, row_sum, weighted_sums

# Both sizes are round choices. Data smaller than CACHE_BYTES are taken to stay in the last-level
# cache, where blocks would only add a loop. A block has BLOCK_BYTES of data, to fit a core's own
# cache: a larger one spills out of it, and a smaller one spends its time on the loop.
CACHE_BYTES, BLOCK_BYTES = 2**24, 2**17
# A block of fewer rows is too short to vectorise, so the sum stays plain. This is a round choice.
_FEWEST_ROWS = 16


def sum_in_blocks(into: Expressions, rows: Value) -> Value | None:
    """Returns the sum of the rows by blocks, or None if that would be slower or is not provable."""
    if devices.platform() != "cpu" or (found := RowSum.of(rows)) is None:
        return None
    count, num_latents = found.length, found.num_latents
    data_bytes = sum(_bytes(x) for x in found.inputs if x.is_known and count in x.shape)
    if data_bytes < CACHE_BYTES or sum(map(_bytes, found.inputs[:num_latents])) > BLOCK_BYTES / 4:
        return None
    size = count * BLOCK_BYTES // data_bytes
    if size < _FEWEST_ROWS or (block := found.narrowed(size)) is None:
        return None
    places = np.arange(size).reshape([-1 if i == found.axis else 1 for i in range(len(rows.shape))])

    def by_blocks(*args: jax.Array) -> tuple:
        def add(slopes: list, first: jax.Array) -> tuple[list, jax.Array]:
            start = jnp.minimum(first, count - size)  # The last block overlaps the rest.
            pieces = [
                x if axis is None else _cut(x, start, size, axis)
                for x, axis in zip(args, block.axes)
            ]
            value, more = weighted_sums(
                block, pieces, num_latents, lambda x: jnp.where(start + places >= first, x, 0)
            )
            return [a + b for a, b in zip(slopes, more)], value

        zeros = [jnp.zeros_like(x) for x in args[:num_latents]]
        slopes, values = lax.scan(add, zeros, jnp.arange(0, count, size))
        return values.sum(), tuple(slopes)

    return row_sum(into, found, by_blocks)


def _bytes(x: Value) -> int:
    return x.size * x.aval.dtype.itemsize


def _cut(x: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    # XLA would not vectorise a matrix product with a slice.
    return lax.optimization_barrier(lax.dynamic_slice_in_dim(x, start, size, axis))
