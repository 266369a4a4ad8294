"""On an accelerator, makes the gradient of `a[group]` a product with a matrix of zeros and ones.

It is otherwise a scatter. With atomic sums one key would not repeat its draws, and without them
XLA sorts the rows in every gradient, which takes some sixty launches.
"""

import functools

import jax
import jax.numpy as jnp

from .._util import compat, devices
from .._util.compat import Equation
from .expressions import Expressions, Value, is_stored, upstream

# A product with a larger matrix, for a thousand chains, is more work than those launches.
_MOST_ELEMENTS = 2**22


def use_products(expressions: Expressions, results: list[Value]) -> None:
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
            (new,) = expressions.call(_with_product(step.eqn), source, indices, matrix)
            assert new.step is not None
            step.eqn, step.operands = new.step.eqn, new.operands


def _gather(eqn: Equation, source: jax.Array, indices: jax.Array) -> jax.Array:
    return compat.rebind(eqn, [source, indices])[0]


def _matrix(eqn: Equation, like: jax.core.ShapedArray, indices: jax.Array) -> jax.Array:
    """The gather's Jacobian, with the result's axes and then one for the source."""

    def flat(source: jax.Array) -> jax.Array:
        return _gather(eqn, source.reshape(like.shape), indices)

    return jax.jacfwd(flat)(jnp.zeros(like.size, like.dtype))


def _with_product(eqn: Equation) -> jax.custom_jvp:
    gather = jax.custom_jvp(lambda source, indices, matrix: _gather(eqn, source, indices))

    @gather.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        return gather(*primals), jnp.matmul(primals[2], tangents[0].ravel(), precision="highest")

    return gather
