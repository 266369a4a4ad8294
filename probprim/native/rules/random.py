"""Rules for random keys. A generator's own functions are JAX code, so they are translated too."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..._util import compat
from ..._util.compat import Equation
from ..graph.arithmetic import apply, convert
from ..graph.stacks import full, iota, reshape, stack
from ..graph.views import View
from .translation import KEY, expand, is_key, rule

_WORD = np.dtype(np.uint32)


def _joined(first: View, second: View) -> View:
    return apply("or", convert(first, KEY), apply("shift_left", convert(second, KEY), 32))


def _halves(pairs: View) -> list[View]:
    return [convert(pairs, _WORD), convert(apply("shift_right_logical", pairs, 32), _WORD)]


@rule("random_wrap")
def _wrap(eqn: Equation, words: View) -> View:
    return _joined(*map(words.move_axis(-1, 0).row, range(2)))


@rule("random_unwrap")
def _unwrap(eqn: Equation, keys: View) -> View:
    return stack(_halves(keys), keys.ndim)


@rule("threefry2x32")
def _threefry(eqn: Equation, *words: View) -> list[View]:
    return _halves(apply("threefry", _joined(*words[:2]), _joined(*words[2:])))


@rule("iota_2x32_shape")
def _counters(eqn: Equation) -> list[View]:
    """The high word of each counter is 0, since no array here has 2**32 entries."""
    aval = eqn.outvars[0].aval
    return [full(aval.shape, 0, _WORD), reshape(iota(aval.size, _WORD), aval.shape)]


@rule("random_seed", "random_split", "random_fold_in", "random_bits")
def _generate(eqn: Equation, *operands: View) -> View:
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    arguments = [eqn.params[x] for x in ("bit_width", "shape") if x in eqn.params]
    dtype = result.dtype if is_key(result.dtype) else eqn.invars[0].aval.dtype
    static = (name if name == "random_bits" else name.removeprefix("random_"), dtype, *arguments)
    return expand(_on_each_key, (static,), operands, [atom.aval for atom in eqn.invars])[0]


def _on_each_key(static: tuple, *operands: Any) -> jax.Array:
    name, dtype, *arguments = static
    method = getattr(compat.generator_of(dtype), name)

    def on_one(*scalars: Any) -> jax.Array:
        words = (jax.random.key_data(x) if is_key(x.dtype) else x for x in scalars)
        result = method(*words, *arguments)
        return result if name == "random_bits" else jax.random.wrap_key_data(result, dtype=dtype)

    shape = np.broadcast_shapes(*(x.shape for x in operands))
    fun: Callable = on_one
    for _ in shape:
        fun = jax.vmap(fun)
    return fun(*(jax.numpy.broadcast_to(x, shape) for x in operands))
