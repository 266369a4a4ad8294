"""Does a piece of work in 64 bits, whatever JAX's setting.

Added up in turn, a million numbers in float32 lose three of their seven digits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._util import compat
from .._util.compat import Equation
from . import calls
from .evaluation import evaluate_jaxpr
from .layout import PyTree

# A sum is widened if an operand has at least this many entries, a round choice. A shorter sum loses
# too little to be worth the casts, and a higher limit would let longer ones lose digits.
_FEWEST_TERMS = 256
# The parameters of these primitives fix the types of their operands.
_OF_FIXED_WIDTH = {"bitcast_convert_type", "conv_general_dilated", "fft", "pure_callback"}
# For each primitive that accumulates, the same operation in the precision of its operands.
_SUMS: dict[str, Callable[[dict, list], jax.Array]] = {
    "reduce_sum": lambda params, xs: xs[0].sum(params["axes"]),
    "cumsum": lambda params, xs: lax.cumsum(xs[0], params["axis"], params["reverse"]),
    "dot_general": lambda params, xs: lax.dot_general(xs[0], xs[1], params["dimension_numbers"]),
    "scatter-add": lambda params, xs: lax.scatter_add(
        xs[0], xs[1], xs[2], params["dimension_numbers"], mode=params["mode"]
    ),
}


def in_double(fun: Callable, *args: PyTree) -> PyTree:
    """Returns `fun(*args)`, with floats widened on the way in and rounded on the way out.

    A later `vmap` binds the operations of `fun` again in 32 bits. They survive that only if they
    hold no constant and no matrix product.
    """
    if jnp.result_type(float) == jnp.float64:
        return fun(*args)

    def cast(tree: PyTree, old: Any, new: Any) -> PyTree:
        return jax.tree.map(lambda x: jnp.asarray(x, new) if x.dtype == old else x, tree)

    @jax.custom_jvp
    def wide(*args: PyTree) -> PyTree:
        with jax.enable_x64(True):
            return cast(fun(*cast(args, jnp.float32, jnp.float64)), jnp.float64, jnp.float32)

    # JAX would transpose the wide operations after its setting has been restored, and fail.
    wide.defjvp(lambda primals, tangents: (wide(*primals), jax.jvp(fun, primals, tangents)[1]))
    return wide(*args)


def rebind_in_double(eqn: Equation, operands: list) -> list:
    """Applies an equation as `compat.rebind` does, but adds up a long float32 sum in 64 bits."""
    is_long = any(x.aval.size >= _FEWEST_TERMS for x in eqn.invars)
    is_sum = is_long and eqn.primitive.name in _SUMS
    if not (is_sum and eqn.outvars[0].aval.dtype == jnp.result_type(float) == jnp.float32):
        return compat.rebind(eqn, operands)
    add_up = functools.partial(_SUMS[eqn.primitive.name], eqn.params)
    return [in_double(add_up, list(map(jnp.asarray, operands)))]


def rebind_widened(eqn: Equation, operands: list) -> list:
    """Applies a float32 equation in 64 bits. The caller must have turned on `jax.enable_x64`.

    An equation stays in 32 bits if it has effects, if its parameters fix its types, or if it holds
    a jaxpr and is neither a call nor a sum, as a loop does.
    """
    if calls.is_call(eqn) and eqn.params.get("name") == "inv":  # Its solver holds narrow jaxprs.
        return [jnp.linalg.inv(jnp.asarray(operands[0], jnp.float64))]
    if calls.is_call(eqn):
        return evaluate_jaxpr(calls.body_of(eqn), operands, rebind_widened)
    is_sum = eqn.primitive.name in _SUMS
    is_narrow = eqn.primitive.name in _OF_FIXED_WIDTH or (compat.inner_jaxprs(eqn) and not is_sum)
    width = jnp.float32 if is_narrow or eqn.effects else jnp.float64
    dtypes = [width if var.aval.dtype == jnp.float32 else var.aval.dtype for var in eqn.invars]
    operands = [jnp.asarray(x, dtype) for x, dtype in zip(operands, dtypes)]
    if eqn.primitive is lax.convert_element_type_p and eqn.params["new_dtype"] == jnp.float32:
        return [operands[0].astype(width)]
    if is_sum:
        return [_SUMS[eqn.primitive.name](eqn.params, operands)]
    return compat.rebind(eqn, operands)
