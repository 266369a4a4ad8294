"""A sum over rows that each depend only on their own data and the latents.

Such a sum and its gradient can be computed from the rows in any order or grouping. The modules that
do so describe it by a `RowSum`, and give the result its derivatives with `row_sum`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .._util import compat
from ..flat.expressions import Expressions, Step, Value, evaluate, is_stored, upstream
from ..jaxpr.layout import PyTree
from .gathers import with_tables
from .narrowing import Narrowed, can_narrow, narrowed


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

    def narrowed_rows(self, size: int) -> Narrowed | None:
        """Returns the function that gives `size` rows, or None if rows may depend on each other."""
        return narrowed(self.all_rows(), [x.aval for x in self.inputs], self.axis, size)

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


def row_sum(into: Expressions, found: RowSum, quickly: Callable, *more: Value) -> Value:
    """Returns the sum of the rows, as `quickly` computes it from their inputs and from `more`.

    `quickly` returns the sum and its gradient in the latents. Any other derivative, such as a
    Hessian or one in the data, is computed from all the rows.
    """
    all_rows, num_latents = found.all_rows(), found.num_latents

    def plain(*args: jax.Array) -> jax.Array:
        return with_tables(all_rows, *args).sum()

    def curvature(primals: tuple, tangents: tuple) -> tuple:
        both = jax.value_and_grad(plain, tuple(range(num_latents)))
        return _jvp(both, primals[0], _nonzero(tangents[0]))

    def change(primals: tuple, tangents: tuple) -> tuple:
        moving = _nonzero(tangents[0])
        if not moving or max(moving) >= num_latents:
            return _jvp(plain, primals[0], moving)
        value, slopes = value_and_slopes(*primals)
        return value, sum((slopes[i] * tangent).sum() for i, tangent in moving.items())

    # These two only pass on what `quickly` has `made`, and give it derivatives in the rows' inputs.
    value_and_slopes = jax.custom_jvp(lambda args, made: made)
    total = jax.custom_jvp(lambda args, made: made[0])
    value_and_slopes.defjvp(curvature, symbolic_zeros=True)
    total.defjvp(change, symbolic_zeros=True)

    def summed(*args: jax.Array) -> jax.Array:
        held = lax.stop_gradient(args[:num_latents])
        return total(args[: len(found.inputs)], quickly(*held, *args[num_latents:]))

    return into.call(summed, *found.inputs, *more)[0]


def _nonzero(tangents: Sequence[jax.Array | SymbolicZero]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}


def _jvp(fun: Callable, args: Sequence[jax.Array], tangents: dict[int, jax.Array]) -> tuple:
    """Does what `jax.jvp` does, in only the arguments whose positions are keys of `tangents`."""

    def of(moving: dict[int, jax.Array]) -> PyTree:
        return fun(*(moving.get(i, x) for i, x in enumerate(args)))

    return jax.jvp(of, ({i: args[i] for i in tangents},), (tangents,))
