"""Rules for random keys. A generator's own functions are JAX code, so they are translated too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._util import compat
from ..._util.compat import Equation
from ..graph.arithmetic import apply, convert
from ..graph.stacks import full, iota, reshape, stack
from ..graph.views import StridedView
from .translation import KEY, expand, is_key, rule

_WORD = np.dtype(np.uint32)


def _joined(first: StridedView, second: StridedView) -> StridedView:
    """Packs two arrays of 32-bit words into one of 64-bit numbers, with `first` in the low half."""
    return apply("or", convert(first, KEY), apply("shift_left", convert(second, KEY), 32))


def _halves(pairs: StridedView) -> list[StridedView]:
    """Returns the low and the high word of each 64-bit number."""
    return [convert(pairs, _WORD), convert(apply("shift_right_logical", pairs, 32), _WORD)]


@rule("random_wrap")
def _wrap(eqn: Equation, words: StridedView) -> StridedView:
    return _joined(*map(words.move_axis(-1, 0).row, range(2)))


@rule("random_unwrap")
def _unwrap(eqn: Equation, keys: StridedView) -> StridedView:
    return stack(_halves(keys), keys.ndim)


@rule("threefry2x32")
def _threefry(eqn: Equation, *words: StridedView) -> list[StridedView]:
    return _halves(apply("threefry", _joined(*words[:2]), _joined(*words[2:])))


@rule("iota_2x32_shape")
def _counters(eqn: Equation) -> list[StridedView]:
    """Returns the high and the low word of each entry's position in the array.

    The high word is 0, since no array here has 2**32 entries.
    """
    aval = eqn.outvars[0].aval
    return [full(aval.shape, 0, _WORD), reshape(iota(aval.size, _WORD), aval.shape)]


@rule("random_seed", "random_split", "random_fold_in")
def _new_keys(eqn: Equation, *operands: StridedView) -> StridedView:
    arguments = (eqn.params["shape"],) if "shape" in eqn.params else ()
    static = (eqn.primitive.name.removeprefix("random_"), eqn.outvars[0].aval.dtype, arguments)
    return expand(_keys_of, static, operands, [atom.aval for atom in eqn.invars])[0]


def _keys_of(method: str, dtype: Any, arguments: tuple, *operands: jax.Array) -> jax.Array:
    """Returns the keys that a generator's `seed`, `split` or `fold_in` makes of each operand."""
    make = getattr(compat.generator_of(dtype), method)
    return jax.random.wrap_key_data(
        _on_each(lambda *x: make(*x, *arguments), operands), dtype=dtype
    )


@rule("random_bits")
def _bits(eqn: Equation, keys: StridedView) -> StridedView | list[StridedView]:
    static = (eqn.params["bit_width"], eqn.params["shape"], len(eqn.outvars))
    streams = expand(_bits_of, static, [keys], [eqn.invars[0].aval])
    return streams if eqn.primitive.multiple_results else streams[0]


def _bits_of(width: int, shape: tuple, count: int, keys: jax.Array) -> list[jax.Array]:
    generator = compat.generator_of(keys.dtype)
    return _on_each(lambda key: compat.random_streams(generator, key, width, shape, count), [keys])


def _on_each(fun: Callable, operands: Sequence[jax.Array]) -> Any:
    """Maps `fun` over all axes of the operands, and passes each key to it as two words."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    for _ in shape:
        fun = jax.vmap(fun)
    arrays = (jax.numpy.broadcast_to(x, shape) for x in operands)
    return fun(*(jax.random.key_data(x) if is_key(x.dtype) else x for x in arrays))
