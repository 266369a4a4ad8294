"""Cheap random numbers for inner loops: a keyed hash of a counter.

Inside a CPU loop, each draw from JAX's generator takes over half a second to compile, and as long
to run as a small model's leapfrog step. This is two keyed rounds of MurmurHash3's finaliser.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from .arrays import barrier

# Counters from here up belong to `normal`, and from twice this up to `derive`. The ranges must not
# overlap, or different draws from one seed would share their bits.
_RESERVED = np.uint32(2**30)


def seed_of(key: jax.Array) -> jax.Array:
    """Returns a seed: two 32-bit words that stand for a key of any kind."""
    words = jax.random.key_data(key)
    return words if len(words) == 2 else words[:2] ^ _mix(words[-2:])


def derive(seed: jax.Array, number: Any) -> jax.Array:
    """Returns an independent seed for each number below 2**31."""
    halves = _bits(seed, 2 * _RESERVED + jnp.asarray(number).astype(jnp.uint32))
    return _bits(seed[::-1], halves + np.arange(2, dtype=np.uint32))


def derive_many(seed: jax.Array, count: int) -> jax.Array:
    """Returns the seeds that `derive` makes from the numbers below `count`, stacked."""
    return jax.vmap(derive, (None, 0))(seed, jnp.arange(count))


def nth(seed: jax.Array, number: jax.Array) -> jax.Array:
    """Returns a seed for each number, more cheaply than `derive`. `seed` must itself be random."""
    return seed + number.astype(jnp.uint32) * np.array([0x7F4A7C15, 0xBB67AE85], np.uint32)


def key_of(seed: jax.Array) -> jax.Array:
    """Returns a Threefry key of JAX's that has the seed's words."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def cheap_key(seed: jax.Array) -> jax.Array:
    """Returns a JAX key that uses this hash. A model's draws from it compile ten times sooner."""
    return jax.random.wrap_key_data(seed, impl=_HASH)


def uniform(seed: jax.Array, counter: Any) -> jax.Array:
    """Returns a float32 strictly between 0 and 1 for each counter below 2**30."""
    bits = _bits(seed, jnp.asarray(counter).astype(jnp.uint32))
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def normal(seed: jax.Array, size: int) -> jax.Array:
    """Returns a standard normal vector, independent of every `uniform` of the same seed."""
    centred = 2 * uniform(seed, _RESERVED + jnp.arange(size, dtype=jnp.uint32)) - 1
    return (2**0.5 * jax.lax.erf_inv(centred)).astype(float)


def normal_rows(seed: jax.Array, count: int, size: int) -> jax.Array:
    return normal(seed, count * size).reshape(count, size)


def below(seed: jax.Array, count: int, bound: int) -> jax.Array:
    """Returns `count` random integers, from 0 up to but not including `bound`.

    A float32 `uniform` has too few digits for a large bound.
    """
    bits = _bits(barrier(seed), jnp.arange(2 * count, dtype=jnp.uint32))
    # One remainder is uneven by up to bound / 2**32, and the sum of two by the square of that.
    first, second = jax.lax.rem(bits, np.uint32(bound)).reshape(2, count)
    return barrier(jax.lax.rem(first + second, np.uint32(bound)).astype(jnp.int32))


def _random_bits(seed: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    counters = 2 * jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    high, low = (_bits(seed, counters + i).astype(f"uint{width}") for i in range(2))
    return high << 32 | low if width == 64 else low


@functools.partial(jax.jit, inline=True)  # It is traced once for each shape, and then copied.
def _bits(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """Returns 32 random bits for each counter. The multiplier is 2**32 over the golden ratio."""
    return _mix(_mix(counter * np.uint32(0x9E3779B9) ^ seed[0]) ^ seed[1])


def _mix(bits: jax.Array) -> jax.Array:
    """Applies MurmurHash3's 32-bit finaliser, whose shifts and multipliers these are."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


_HASH = define_prng_impl(
    key_shape=(2,),
    seed=lambda number: derive(jnp.zeros(2, jnp.uint32), number),
    split=lambda seed, shape: derive_many(derive(seed, 0), math.prod(shape)).reshape(*shape, 2),
    random_bits=_random_bits,
    fold_in=lambda seed, number: _mix(
        seed + _mix(number ^ seed[::-1]) + np.arange(2, dtype=np.uint32)
    ),
    name="murmur",
    tag="mur",
)
