"""Sums rows that outgrow a CPU's cache a block at a time, with their gradient.

A plain gradient reads the data from memory twice, and each array in between once or more. A block
is read once, and all else stays in the cache.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .._util import compat, devices
from ..jaxpr.layout import PyTree
from .expressions import Expressions, Value, evaluate, is_stored, upstream
from .narrowing import Narrowed, can_narrow, narrowed

CACHE_BYTES, BLOCK_BYTES = 2**24, 2**17
_FEWEST_ROWS = 16


def sum_in_blocks(into: Expressions, rows: Value) -> Value | None:
    """Returns the sum of the rows by blocks, or None if that would be slower or is not provable.

    Each row must be computed from its own data and a few latents.
    """
    if devices.platform() != "cpu" or not rows.shape or rows.is_known:
        return None
    axis, count = int(np.argmax(rows.shape)), max(rows.shape)
    steps, leaves = upstream([rows], lambda x: is_stored(x) or count not in x.shape)
    leaves = [x for x in leaves if not x.is_literal]
    latents = [x for x in leaves if not x.is_known and jnp.issubdtype(x.aval.dtype, jnp.floating)]
    data_bytes = sum(_bytes(x) for x in leaves if x.is_known and count in x.shape)
    if data_bytes < CACHE_BYTES or not latents or sum(map(_bytes, latents)) > BLOCK_BYTES / 4:
        return None
    size = count * BLOCK_BYTES // data_bytes
    is_plain = (can_narrow(x.eqn) or x.eqn.primitive.name == "custom_jvp_call" for x in steps)
    if size < _FEWEST_ROWS or not all(is_plain):
        return None

    inputs, moving = latents + [x for x in leaves if x not in latents], range(len(latents))
    types = [x.aval for x in inputs]
    # A jaxpr holds on to none of the data, as the steps do.
    staged = jax.make_jaxpr(lambda *xs: evaluate(steps, dict(zip(inputs, xs)), [rows]))(*types)

    def all_rows(*args: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(*compat.open_jaxpr(staged), *args)[0]

    def with_changes(*args: jax.Array) -> tuple:
        return _jvp(all_rows, args[: len(types)], dict(zip(moving, args[len(types) :])))

    try:
        block = narrowed(with_changes, [*types, *types[: len(latents)]], axis, size)
    except (NotImplementedError, ValueError):  # It has no derivative.
        return None
    if block is None or any(a is not None and not x.is_known for x, a in zip(inputs, block.axes)):
        return None
    places = np.arange(size).reshape([-1 if i == axis else 1 for i in range(len(rows.shape))])
    return into.call(_total(all_rows, block, len(latents), count, places), *inputs)[0]


def _bytes(x: Value) -> int:
    return x.size * x.aval.dtype.itemsize


def _total(
    all_rows: Callable, block: Narrowed, num_latents: int, count: int, places: np.ndarray
) -> Callable:
    """Returns the sum of `all_rows` as a function, whose first arguments are the latents.

    Its value and its gradient in the latents go by blocks. Other derivatives use all rows at once.
    """

    def plain(*args: jax.Array) -> jax.Array:
        return all_rows(*args).sum()

    @jax.custom_jvp
    def value_and_slopes(*args: jax.Array) -> tuple:
        zeros = [jnp.zeros_like(x) for x in args[:num_latents]]

        def add(slopes: list, first: jax.Array) -> tuple[list, jax.Array]:
            start = jnp.minimum(first, count - places.size)  # The last block overlaps the rest.
            pieces = [
                x if axis is None else _cut(x, start, places.size, axis)
                for x, axis in zip(args, block.axes)
            ]

            def sums(tangents: list) -> list:
                terms = reversed(block.run(*pieces, *tangents))
                return [jnp.where(start + places >= first, x, 0).sum() for x in terms]

            more, value = jax.grad(sums, has_aux=True)(zeros)
            return [a + b for a, b in zip(slopes, more)], value

        slopes, values = lax.scan(add, zeros, jnp.arange(0, count, places.size))
        return values.sum(), tuple(slopes)

    def curvature(args: tuple, tangents: tuple) -> tuple:
        return _jvp(jax.value_and_grad(plain, tuple(range(num_latents))), args, _nonzero(tangents))

    def change(args: tuple, tangents: tuple) -> tuple:
        moving = _nonzero(tangents)
        if not moving or max(moving) >= num_latents:
            return _jvp(plain, args, moving)
        value, slopes = value_and_slopes(*args)
        return value, sum((slopes[i] * tangent).sum() for i, tangent in moving.items())

    total = jax.custom_jvp(lambda *args: value_and_slopes(*args)[0])
    total.defjvp(change, symbolic_zeros=True)
    value_and_slopes.defjvp(curvature, symbolic_zeros=True)
    return total


def _cut(x: jax.Array, start: jax.Array, size: int, axis: int) -> jax.Array:
    # XLA would not vectorise a matrix product with a slice.
    return lax.optimization_barrier(lax.dynamic_slice_in_dim(x, start, size, axis))


def _nonzero(tangents: Sequence[jax.Array | SymbolicZero]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}


def _jvp(fun: Callable, args: Sequence[jax.Array], tangents: dict[int, jax.Array]) -> tuple:
    """`jax.jvp`, in only the arguments whose positions are the keys of `tangents`."""

    def of(moving: dict[int, jax.Array]) -> PyTree:
        return fun(*(moving.get(i, x) for i, x in enumerate(args)))

    return jax.jvp(of, ({i: args[i] for i in tangents},), (tangents,))
