"""Sums rows that outgrow a CPU's cache a block at a time, together with their gradient.

A plain gradient reads the data from memory twice, and each array in between once or more. Here a
block of rows is read once, for both its sum and its gradient, and all else stays in the cache. That
is right if each row depends only on its own data and the latents, which `narrowing.py` proves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .._util import compat, devices
from ..flat.expressions import Expressions, Step, Value, evaluate, is_stored, upstream
from ..jaxpr.layout import PyTree
from .narrowing import Narrowed, can_narrow, narrowed

# Both sizes are round choices. Data smaller than CACHE_BYTES are taken to stay in the last-level
# cache, where blocks would only add a loop. A block has BLOCK_BYTES of data, to fit a core's own
# cache: a larger one spills out of it, and a smaller one spends its time on the loop.
CACHE_BYTES, BLOCK_BYTES = 2**24, 2**17
# A block of fewer rows is too short to vectorise, so the sum stays plain. This is a round choice.
_FEWEST_ROWS = 16


class RowSum(NamedTuple):
    """An array `rows` that is to be summed, with the `steps` that compute it from `inputs`.

    The rows lie along `axis`. The first `num_latents` inputs are floats that depend on the latents.
    """

    steps: list[Step]
    rows: Value
    inputs: list[Value]
    num_latents: int
    axis: int

    @staticmethod
    def of(rows: Value) -> "RowSum | None":
        """Returns the sum along the longest axis, or None if the steps cannot be narrowed.

        The result is also None if the rows depend on no latent.
        """
        if not rows.shape or rows.is_known:
            return None
        steps, leaves = upstream([rows], lambda x: is_stored(x) or max(rows.shape) not in x.shape)
        leaves = [x for x in leaves if not x.is_literal]
        latents = [
            x for x in leaves if not x.is_known and jnp.issubdtype(x.aval.dtype, jnp.floating)
        ]
        is_plain = (can_narrow(x.eqn) or x.eqn.primitive.name == "custom_jvp_call" for x in steps)
        inputs = latents + [x for x in leaves if x not in latents]
        found = RowSum(steps, rows, inputs, len(latents), int(np.argmax(rows.shape)))
        return found if latents and all(is_plain) else None

    @property
    def length(self) -> int:
        return self.rows.shape[self.axis]

    def all_rows(self) -> Callable:
        """Returns the function from `inputs` to `rows`. Unlike the steps, it holds no data."""
        staged = jax.make_jaxpr(
            lambda *xs: evaluate(self.steps, dict(zip(self.inputs, xs)), [self.rows])
        )(*(x.aval for x in self.inputs))
        return lambda *args: jax.core.eval_jaxpr(*compat.open_jaxpr(staged), *args)[0]

    def narrowed(self, size: int) -> Narrowed | None:
        """Returns the function that gives `size` rows and their tangents.

        That function takes the inputs, cut to those rows, and then the tangents of the latents. The
        result is None unless each row is computed from its own data and the latents.
        """
        types, all_rows = [x.aval for x in self.inputs], self.all_rows()

        def with_changes(*args: jax.Array) -> tuple:
            return _jvp(all_rows, args[: len(types)], dict(enumerate(args[len(types) :])))

        try:
            block = narrowed(with_changes, [*types, *types[: self.num_latents]], self.axis, size)
        except (NotImplementedError, ValueError):  # Some step has no derivative.
            return None
        pairs = zip(self.inputs, block.axes) if block else ()
        return None if any(axis is not None and not x.is_known for x, axis in pairs) else block


def weighted_sums(block: Narrowed, pieces: list, num_latents: int, weigh: Callable) -> tuple:
    """Returns the sum of a block's rows after `weigh`, and the gradient of that sum in the latents.

    `pieces` are the block's inputs, and `weigh` must be linear. The block's tangents are linear in
    those of the latents, so the gradient of their sum is the gradient of the rows' sum.
    """

    def sums(tangents: list) -> list:
        return [weigh(x).sum() for x in reversed(block.run(*pieces, *tangents))]

    slopes, value = jax.grad(sums, has_aux=True)([jnp.zeros_like(x) for x in pieces[:num_latents]])
    return value, tuple(slopes)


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

    return into.call(row_sum(found, by_blocks), *found.inputs)[0]


def _bytes(x: Value) -> int:
    return x.size * x.aval.dtype.itemsize


def row_sum(found: RowSum, quickly: Callable) -> Callable:
    """Returns the sum of the rows as a function of their inputs and of any more that `quickly`
    takes.

    `quickly` returns the sum and its gradient in the latents. Any other derivative, such as a
    Hessian or one in the data, is computed from all the rows.
    """
    all_rows, num_inputs, num_latents = found.all_rows(), len(found.inputs), found.num_latents
    value_and_slopes = jax.custom_jvp(quickly)

    def plain(*args: jax.Array) -> jax.Array:
        return all_rows(*args[:num_inputs]).sum()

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
    """Does what `jax.jvp` does, in only the arguments whose positions are keys of `tangents`."""

    def of(moving: dict[int, jax.Array]) -> PyTree:
        return fun(*(moving.get(i, x) for i, x in enumerate(args)))

    return jax.jvp(of, ({i: args[i] for i in tangents},), (tangents,))
