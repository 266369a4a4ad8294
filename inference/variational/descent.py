"""The compiled part of a fit by stochastic gradients: one block of steps.

The steps come in rounds. Over a round the rate falls along a cosine, and the parameters of its last
part are averaged (Polyak and Juditsky 1992). A block can also stand still and only add up its
gradients, which is how `newton.py` measures the loss without compiling anything more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from ..runtime import noise
from ..runtime.arrays import select

# The most steps of descent in one call of the program. It is a round choice: fewer would cost more
# calls from the host, and more would make the bar and an interrupt wait.
BLOCK = 250
# The steps after which a fit without `num_steps` gives up, and warns. It is a round choice.
_MOST_STEPS = 20_000
# The rate at the end of a round, as a share of that at its start. It is a round choice: a higher
# one leaves more noise in the last steps, and at zero they would not move.
_LAST_RATE = 0.01
# Adam remembers the squares of this many gradients, so that it soon forgets those of a bad start.
# It is a round choice, a tenth of Adam's usual memory. A shorter one makes the steps' sizes noisy.
_SHORT_MEMORY = 100
# The norm at which a gradient is clipped, as a multiple of the root mean square of recent ones. One
# huge gradient would stall Adam for a long time. It is a judgement: near 1, ordinary gradients
# would be clipped too.
_LARGEST_GRADIENT = 2

# From the parameters and a seed to an estimate of the loss.
Loss = Callable[[Any, jax.Array], jax.Array]


class Schedule(NamedTuple):
    """The optimiser of a descent, and the lengths of its rounds.

    With `num_steps`, there is one round of that length. Without an `optimizer`, Adam is used.

    Attributes:
        first_round: The steps of the first round. An automatic guide starts near its optimum, and
            needs fewer.
        patience: For `newton.Budget`. Parameters in which the loss is about round need less.
        tree: The structure in which the user's optimiser sees the parameters' arrays.
    """

    optimizer: optax.GradientTransformation | None
    learning_rate: float
    num_steps: int | None
    first_round: int = 500
    patience: int = 8
    tree: Any = None

    @property
    def limit(self) -> int:
        """The most steps that a descent may take."""
        return self.num_steps or _MOST_STEPS

    def shown(self, params: Any) -> Any:
        """Returns the parameters in the structure that the user's optimiser sees."""
        return params if self.tree is None else self.tree.unflatten(jax.tree.leaves(params))

    def num_averaged(self, length: Any) -> Any:
        """Returns how many of the last steps are averaged, in a round of this `length`.

        That is half. A run of fixed length may still be travelling at its middle, so it averages a
        fifth.
        """
        return (length + 4) // 5 if self.num_steps else length // 2


class Order(NamedTuple):
    """What a block is to do: `num_steps` steps, whose draws are numbered from `first`.

    Attributes:
        place: The steps of this round before the block.
        length: The steps of the whole round. If it is 0, the parameters stand still.
        direction: A vector along which to add up the squares of the slopes.
    """

    first: jax.Array
    num_steps: jax.Array
    place: jax.Array
    length: jax.Array
    direction: jax.Array


class Walk(NamedTuple):
    """Where the optimiser is, and the sums over the steps of its round. Vectors are flat.

    Attributes:
        average: The mean of the parameters over the part of the round that is averaged, so far.
        gradient: The sum of the gradients, as `loss` is of the losses.
        square: The sum of the squared slopes along the order's `direction`.
        num_finite: The steps whose loss and gradient were finite. The others are skipped.
        losses: Those of the latest block.
    """

    params: Any
    memory: optax.OptState
    average: jax.Array
    gradient: jax.Array
    square: jax.Array
    loss: jax.Array
    num_finite: jax.Array
    losses: jax.Array


def begin(schedule: Schedule, params: Any) -> Walk:
    """Returns the walk before its first step."""
    params = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), params)
    memory = (schedule.optimizer or optax.adam(1.0)).init(schedule.shown(params))
    memory = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), memory)
    vector, zero = ravel_pytree(params)[0].astype(float), jnp.zeros(())
    return Walk(params, memory, vector, 0 * vector, zero, zero, zero, jnp.zeros(BLOCK))


def update(
    schedule: Schedule, order: Order, loss: Callable, walk: Walk, value: Any, gradient: Any
) -> tuple[Any, optax.OptState]:
    """Returns the optimiser's updates and its new state, for the step at `order.place`."""

    def own(shown: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(walk.params), jax.tree.leaves(shown))

    optimizer = schedule.optimizer
    slope = schedule.shown(gradient)
    share = _LAST_RATE + (1 - _LAST_RATE) * (1 + jnp.cos(jnp.pi * order.place / order.length)) / 2
    if optimizer is None:
        # Clipping moves the optimum if the noise is skewed. So does Adam's division by a mean that
        # includes the gradient's own square. The steps that are averaged are therefore not clipped,
        # and have a long memory.
        window = schedule.num_averaged(order.length)
        adam = walk.memory[0]
        is_travelling = order.length - order.place > window
        span = jnp.where(is_travelling, _SHORT_MEMORY, jnp.maximum(2 * window, _SHORT_MEMORY))
        usual = jnp.sqrt(optax.tree.sum(adam.nu) / (1 - (1 - 1 / _SHORT_MEMORY) ** adam.count))
        excess = optax.tree.norm(slope) / (_LARGEST_GRADIENT * usual)
        is_clipped = is_travelling & (excess > 1) & (usual > 0)
        slope = jax.tree.map(lambda x: jnp.where(is_clipped, x / excess, x).astype(x.dtype), slope)
        optimizer = optax.adam(schedule.learning_rate, b2=1 - 1 / span)
    elif schedule.num_steps:
        share = jnp.ones(())
    updates, memory = optax.with_extra_args_support(optimizer).update(
        slope,
        walk.memory,
        schedule.shown(walk.params),
        value=value,
        grad=slope,
        value_fn=lambda x: loss(own(x)),
    )
    typed = jax.tree.map(lambda x, like: x.astype(like.dtype), memory, walk.memory)
    return optax.tree.scale(share, own(updates)), typed


def run_block(schedule: Schedule, loss: Loss, seed: jax.Array, order: Order, walk: Walk) -> Walk:
    """Returns the walk after the steps of an order. A step that is not finite is skipped."""

    def step(number: jax.Array, walk: Walk) -> Walk:
        def now(params: Any) -> jax.Array:
            return loss(params, noise.nth(noise.derive(seed, 1), order.first + number))

        value, gradient = jax.value_and_grad(now)(walk.params)
        flat = ravel_pytree(gradient)[0]
        place = order.place + number
        updates, memory = update(schedule, order._replace(place=place), now, walk, value, gradient)
        is_finite = jnp.isfinite(value + flat @ flat)
        moves = is_finite & (order.length > 0) & jnp.isfinite(optax.tree.norm(updates))
        new = optax.apply_updates(walk.params, updates)
        params, memory = select(moves, (new, memory), (walk.params, walk.memory))
        num_averaged = jnp.maximum(
            place + 1 - order.length + schedule.num_averaged(order.length), 1
        )
        flat = jnp.where(is_finite, flat, 0)
        return Walk(
            params,
            memory,
            walk.average + (ravel_pytree(params)[0] - walk.average) / num_averaged,
            walk.gradient + flat,
            walk.square + (flat @ order.direction) ** 2,
            walk.loss + jnp.where(is_finite, value, 0),
            walk.num_finite + is_finite,
            walk.losses.at[number].set(value, mode="drop"),
        )

    return lax.fori_loop(0, order.num_steps, step, walk)
