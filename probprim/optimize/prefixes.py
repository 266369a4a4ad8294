"""A parallel scan, for accelerators, on which each iteration of a loop costs some launches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._util import devices
from ..jaxpr.doubles import in_double

# A shorter loop has no more launches than a parallel scan.
_SHORTEST = 32
# Joining two steps costs the cube of the state's size, where taking one costs its square.
_WIDEST = 16
# The products of numbers that a card makes in the time of the launches of one step of a loop. A
# parallel scan works in float64, at which most cards are 32 or 64 times slower.
_WORK_OF_A_STEP, _SLOWDOWN = 4e6, 32
# The most numbers in the matrices of one pass. A gradient holds about four times as many doubles.
_MOST_NUMBERS = 2**24


def may_pay(length: int, width: int) -> bool:
    """Returns whether a parallel scan suits a series of so many steps, and so wide a state."""
    return devices.platform() != "cpu" and length >= _SHORTEST and width <= _WIDEST


def pays(length: int, width: int) -> bool:
    """Returns whether it also takes less than a loop on this card, for all the lanes together."""
    if not may_pay(length, width):
        return False
    work = devices.num_lanes() * width**3 * math.log2(length)
    work *= 1 if devices.is_quick_at_doubles() else _SLOWDOWN
    return work <= _WORK_OF_A_STEP and devices.num_lanes() * length * width**2 <= _MOST_NUMBERS


def prefixes(join: Callable[[Any, Any], Any], steps: Any) -> Any:
    """Each step joined to all those before it, by an associative `join(earlier, later)`.

    Each pass doubles the span of every step (Hillis and Steele 1986). That is more arithmetic than
    `lax.associative_scan` does, but half the launches, and `join` is compiled only once.
    """
    length = len(jax.tree.leaves(steps)[0])

    @jax.checkpoint
    def double(spans: Any, shift: jax.Array) -> tuple[Any, None]:
        def one(has_earlier: jax.Array, earlier: Any, later: Any) -> Any:
            pick = functools.partial(jnp.where, has_earlier)
            return jax.tree.map(pick, join(earlier, later), later)

        shifted = jax.tree.map(lambda x: jnp.roll(x, shift, 0), spans)
        return jax.vmap(one)(jnp.arange(length) >= shift, shifted, spans), None

    return lax.scan(double, steps, 1 << jnp.arange((length - 1).bit_length()))[0]


def linear_recurrence(first: jax.Array, slopes: jax.Array, offsets: jax.Array) -> jax.Array:
    """The vector x after each step of `x = slope @ x + offset`.

    It is solved in 64 bits, since near a unit root the slopes' products lose more digits than a
    loop does. Its derivative is the solution of another such recurrence.
    """

    def residuals(xs: jax.Array) -> jax.Array:
        earlier = jnp.concatenate([jnp.zeros_like(xs[:1]), xs[:-1]])
        return xs - _product(slopes, earlier[..., None])[..., 0]

    def forwards(_: Callable, right: jax.Array) -> jax.Array:
        return in_double(_from_zero, slopes, right)

    def backwards(_: Callable, right: jax.Array) -> jax.Array:
        return in_double(_from_zero, jnp.roll(slopes, -1, 0)[::-1].mT, right[::-1])[::-1]

    start = offsets[0] + _product(slopes[0], first[..., None])[..., 0]
    right = jnp.concatenate([start[None], offsets[1:]])
    return lax.custom_linear_solve(residuals, right, forwards, backwards)


def _from_zero(slopes: jax.Array, offsets: jax.Array) -> jax.Array:
    def join(earlier: tuple, later: tuple) -> tuple:
        # A product that overflows must still leave a state of zero at zero.
        slope = jnp.nan_to_num(_product(later[0], earlier[0]), nan=jnp.nan)
        return slope, _product(later[0], earlier[1]) + later[1]

    return prefixes(join, (slopes, offsets[..., None]))[1][..., 0]


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """As a sum, which XLA fuses with what is around it."""
    return (a[..., None] * b[..., None, :, :]).sum(-2)
