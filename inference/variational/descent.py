"""Stochastic gradient descent that knows when to slow down, and when to stop.

It runs in blocks. While the parameters are travelling, a block's gradients point one way, and
their sum outgrows their noise. Once it does not, the rate falls. After a few such falls the last
block's average is the answer. No test involves the loss, whose level is arbitrary.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..results import psis
from ..results.fit import Fit
from ..runtime import executors, noise
from ..runtime.arrays import read, select
from ..runtime.executors import Executor
from ..runtime.runner import Runner
from . import axes, heading
from .flat import Outcome, reviewed

MOST_STEPS = 20_000
_SHORT_BLOCK, _LONG_BLOCK = 100, 500
_REMEDY = "Give it more steps with num_steps=, or another optimizer=, and look at Fit.losses."
_NUM_LEVELS, _FALL = 3, 1 / 3
# Over a block, the mean of (summed gradient)² / (summed squares) is 1 for pure noise.
_MOST_DRIFT = 1.5
_MOST_SKIPPED = 0.1
# The drift of n steps is at most n, so fewer could not fail the test.
_FEWEST_TO_TEST = 10
_UNFINISHED = "It was interrupted, so .elbo is the mean of its last steps, and .khat is unknown."
_LAST_LOSSES = 100

# From the parameters and a seed to an estimate of the loss.
Loss = Callable[[Any, jax.Array], jax.Array]


class Schedule(NamedTuple):
    """With `num_steps`, all are taken. Without an `optimizer`, it is Adam at `learning_rate`.

    The optimiser sees the parameters' arrays in the structure `tree`, if that is given.
    """

    optimizer: optax.GradientTransformation | None
    learning_rate: float
    largest_norm: float
    num_steps: int | None
    block: int = _SHORT_BLOCK
    tree: Any = None
    learns_axes: bool = False

    def shown(self, params: Any) -> Any:
        return params if self.tree is None else self.tree.unflatten(jax.tree.leaves(params))

    def for_unwhitened(self) -> "Schedule":
        """Nothing is known of the units of a user's own parameters, so drift is tested rarely.

        The answer is the last block's average, so that block must leave out most of a fixed run.
        """
        block = min(max(self.limit // 5, _SHORT_BLOCK), _LONG_BLOCK)
        return self._replace(block=block, learns_axes=True)

    @property
    def limit(self) -> int:
        return self.num_steps or MOST_STEPS

    def transformation(self) -> optax.GradientTransformation:
        if self.optimizer is not None:
            return self.optimizer
        rate: Any = self.learning_rate
        if self.num_steps:
            rate = optax.cosine_decay_schedule(rate, self.num_steps, alpha=0.01)
        # A short memory of squares lets it forget the huge gradients of a bad start.
        return optax.chain(optax.clip_by_global_norm(self.largest_norm), optax.adam(rate, b2=0.99))


class Descent(NamedTuple):
    params: Any
    # The means of the parameters and of the loss over the last block.
    average: Any
    mean_loss: jax.Array
    memory: optax.OptState
    losses: jax.Array
    num_steps: jax.Array
    level: jax.Array
    is_settled: jax.Array
    axes: jax.Array | None  # The principal axes of the last block's gradients, as columns.
    heading: Any  # Only where the axes leave some parameters out.


def begin(schedule: Schedule, params: Any) -> Descent:
    params = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), params)
    memory = schedule.transformation().init(schedule.shown(params))
    memory = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), memory)
    losses = jnp.full(schedule.limit, jnp.nan, float)
    zero = jnp.int32(0)
    own_axes = axes.first(params) if schedule.learns_axes else None
    needs_heading = schedule.learns_axes and not axes.span_all(params)
    nowhere = optax.tree.zeros_like(params) if needs_heading else None
    return Descent(
        params, params, losses[0], memory, losses, zero, zero, jnp.array(False), own_axes, nowhere
    )


def update(
    schedule: Schedule,
    loss: Callable,
    params: Any,
    memory: optax.OptState,
    along: jax.Array | None = None,
) -> tuple:
    """Returns the loss, its gradient, the optimiser's updates and its new state.

    The optimiser works in the axes `along`, if they are given.
    """

    def own(shown: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(shown))

    value, gradient = jax.value_and_grad(loss)(params)
    slope = schedule.shown(gradient if along is None else axes.multiplied(along.T, gradient))
    updates, memory = optax.with_extra_args_support(schedule.transformation()).update(
        slope,
        memory,
        schedule.shown(params),
        value=value,
        grad=slope,
        value_fn=lambda x: loss(own(x)),
    )
    updates = own(updates) if along is None else axes.multiplied(along, own(updates))
    return value, gradient, updates, memory


def run_block(schedule: Schedule, loss: Loss, seed: jax.Array, descent: Descent) -> Descent:
    slowing = 1.0 if schedule.num_steps else _FALL**descent.level
    # The first block takes the remainder, so that the last is whole.
    count = (schedule.limit - descent.num_steps - 1) % schedule.block + 1
    # A user's optimiser may treat each parameter in its own way, so it sees them as they are.
    along = descent.axes if schedule.optimizer is None else None
    has_heading = descent.heading is not None

    def step(place: jax.Array, carry: Any) -> Any:
        params, memory, losses, totals, num_skipped, path = carry
        number = descent.num_steps + place.astype(count.dtype)
        now = noise.nth(noise.derive(seed, 1), number)
        value, gradient, updates, new_memory = update(
            schedule, lambda x: loss(x, now), params, memory, along
        )
        is_finite = jnp.isfinite(value + optax.tree.norm(gradient) + optax.tree.norm(updates))
        gradient = jax.tree.map(lambda x: jnp.where(is_finite, x, 0), gradient)
        path = None if path is None else path.with_step(place, params, gradient)
        new = optax.apply_updates(params, optax.tree.scale(slowing, updates))
        params, memory = select(is_finite, (new, new_memory), (params, memory))
        terms = (
            optax.tree.sub(params, descent.params),
            gradient,
            jax.tree.map(jnp.square, gradient),
            value,
            heading.slope_and_square(descent.heading, gradient) if has_heading else None,
        )
        totals = optax.tree.add(totals, terms)
        return params, memory, losses.at[number].set(value), totals, num_skipped + ~is_finite, path

    zeros = optax.tree.zeros_like(descent.params)
    start = (
        descent.params,
        descent.memory,
        descent.losses,
        (zeros, zeros, zeros, jnp.zeros(()), jnp.zeros(2) if has_heading else None),
        0,
        None if descent.axes is None else axes.blank_path(descent.axes, schedule.block),
    )
    # With a fixed count, a GPU need not wait for the host to read the condition of each step.
    length = count if schedule.limit % schedule.block else schedule.block
    end = descent.num_steps + count
    params, memory, losses, totals, num_skipped, path = lax.fori_loop(0, length, step, start)
    average = jax.tree.map(
        lambda x, moved: x + moved / count.astype(x.dtype), descent.params, totals[0]
    )
    is_settled = (num_skipped <= _MOST_SKIPPED * count) & (count >= _FEWEST_TO_TEST)
    is_settled &= _has_no_drift(*totals[1:3])
    new_axes = None
    if descent.axes is not None:
        new_axes, gradients = axes.principal(path, schedule.learning_rate)
        new_axes = jnp.where(count == schedule.block, new_axes, descent.axes)
        is_level = _has_no_drift(gradients.sum(0), jnp.square(gradients).sum(0))
        is_settled &= is_level | axes.is_creeping(path, params)
    new_heading = None
    if has_heading:
        is_settled &= ~heading.is_downhill(totals[4], count, is_final=bool(schedule.num_steps))
        new_heading = heading.after(descent.heading, descent.average, average)
    if along is not None:  # Adam's moments belong to the old axes.
        memory = optax.tree.set(memory, mu=zeros, nu=zeros)
    level, mean_loss = descent.level + is_settled, totals[3] / count
    return Descent(
        params, average, mean_loss, memory, losses, end, level, is_settled, new_axes, new_heading
    )


def _has_no_drift(sums: Any, squares: Any) -> jax.Array:
    sums, squares = (
        jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(x))]) for x in (sums, squares)
    )
    drift = jnp.where(squares > 0, sums**2 / squares, 0)
    count = jnp.maximum((squares > 0).sum(), 1)
    is_small = drift.sum() / count < _MOST_DRIFT + 4 / jnp.sqrt(count)
    return is_small & (drift.max() < 2 * jnp.log(count) + 9)


@dataclass(frozen=True)
class DescentLoop:
    """A `Loop` that takes a block at a time. `approximation` is a function of the parameters."""

    schedule: Schedule
    one_block: Callable[[Descent], Descent]
    approximation: Callable[[Any], Any]
    gradients_per_step: float = 1

    def init(self, start: Descent) -> Descent:
        return start

    def advance(self, descent: Descent, num_steps: int | None) -> Descent:
        return self._executor.interruptibly(self.one_block, descent)

    def is_done(self, descent: Descent) -> Any:
        has_no_steps = read(descent.num_steps) >= self.schedule.limit
        return has_no_steps if self.schedule.num_steps else has_no_steps | _has_converged(descent)

    def result(self, descent: Descent) -> Outcome:
        losses, num_steps = read((descent.losses, descent.num_steps))
        return Outcome(
            # JAX would write a NumPy scalar into the next program, and so compile for each fit.
            self.approximation(self._executor.publish(descent.average)),
            losses[:num_steps] if self._executor.is_host else losses,
            read(descent.is_settled) if self.schedule.num_steps else _has_converged(descent),
            num_steps * self.gradients_per_step,
        )

    def status(self, descent: Descent) -> tuple[int, str]:
        return int(descent.num_steps), f"ELBO {-float(descent.mean_loss):.2f}"

    @functools.cached_property
    def _executor(self) -> Executor:
        return executors.current()


def _has_converged(descent: Descent) -> Any:
    return read(descent.level) >= _NUM_LEVELS


class Descents:
    """The descents of one fit. If it is cut short, the best of them so far is the result.

    `as_fit(outcome, if_unconverged)` gives an outcome its model.
    """

    def __init__(self, runner: Runner, as_fit: Callable[[Outcome, str], Fit]):
        self._runner, self._as_fit = runner, as_fit
        self._outcomes: list[Outcome] = []

    def run(self, loop: DescentLoop, start: Descent) -> Outcome:
        outcome = self._runner.run([loop], start, (0, loop.schedule.limit), as_saved=self._so_far)
        self._outcomes.append(outcome)
        if self._runner.was_interrupted:
            raise KeyboardInterrupt
        return outcome

    def fit(self, work: Callable[[], Outcome]) -> Fit:
        """`work` calls `run` once or more, and returns the outcome that it has assessed."""
        with self._runner.interruptible():
            fit = self._as_fit(work(), _REMEDY)
        if self._runner.was_interrupted:
            if not self._outcomes:
                raise KeyboardInterrupt
            fit = self._so_far()
        self._runner.checkpoints.write(fit)
        return reviewed(fit)

    def _so_far(self, *latest: Outcome) -> Fit:
        def elbo(outcome: Outcome) -> Any:
            return -np.nanmean(outcome.losses[-_LAST_LOSSES:])

        outcomes = [*self._outcomes, *latest]
        best = max(outcomes, key=elbo)
        unknown: Any = np.full_like(elbo(best), np.nan)
        quality = psis.Quality(elbo(best), unknown, unknown, unknown)
        num_gradients = sum(one.num_gradients for one in outcomes)
        totals: dict[str, Any] = {"converged": np.array(False), "num_gradients": num_gradients}
        return self._as_fit(best._replace(quality=quality, **totals), _UNFINISHED)
