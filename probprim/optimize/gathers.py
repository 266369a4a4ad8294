"""On an accelerator, makes the gradient of `a[group]` a sum over all the rows for each group.

It is otherwise a scatter. With atomic sums one key would not repeat its draws, and without them
XLA sorts the rows in every gradient, which takes some sixty launches.
"""

import functools

import jax
import jax.numpy as jnp

from .._util import compat, devices
from .._util.compat import Equation
from ..flat.expressions import Expressions, Value, is_stored, upstream

# With more rows times groups, such sums for a thousand chains are more work than those launches.
_MOST_ELEMENTS = 2**21


def use_dense_sums(expressions: Expressions, results: list[Value]) -> None:
    """Changes the gathers at known places that `results` need. Other passes must have run."""
    if devices.platform() == "cpu":
        return
    for step in upstream(results, is_stored)[0]:
        if step.eqn.primitive.name != "gather" or step.eqn.params["unique_indices"]:
            continue
        (source, indices), (out,) = step.operands, step.results
        is_real = jnp.issubdtype(source.aval.dtype, jnp.floating)
        if is_real and indices.is_known and 0 < source.size * out.size <= _MOST_ELEMENTS:
            (matrix,) = expressions.call(functools.partial(_matrix, step.eqn, source.aval), indices)
            (new,) = expressions.call(_with_dense_sum(step.eqn), source, indices, matrix)
            assert new.step is not None
            step.eqn, step.operands = new.step.eqn, new.operands


def _gather(eqn: Equation, source: jax.Array, indices: jax.Array) -> jax.Array:
    return compat.rebind(eqn, [source, indices])[0]


def _matrix(eqn: Equation, like: jax.core.ShapedArray, indices: jax.Array) -> jax.Array:
    """Which entry of the source each entry of the result reads, as flags along a last axis."""

    def flat(source: jax.Array) -> jax.Array:
        return _gather(eqn, source.reshape(like.shape), indices)

    return jax.jacfwd(flat)(jnp.zeros(like.size, like.dtype)) != 0


def _with_dense_sum(eqn: Equation) -> jax.custom_jvp:
    gather = jax.custom_jvp(lambda source, indices, matrix: _gather(eqn, source, indices))

    @gather.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        # A matrix product would spread the NaN of a constant entry's gradient to all the others.
        return gather(*primals), jnp.where(primals[2], tangents[0].ravel(), 0).sum(-1)

    return gather
