"""Drives every fit by stochastic gradients, whatever its guide.

After each round of steps, the rule of `newton.py` examines the round's average. If the optimum is
further than noise explains, the fit takes Newton's step towards it and looks again. That crosses a
narrow valley in which the optimiser only crawls. Otherwise a longer round follows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ..results import psis
from ..results.fit import Fit
from ..runtime import noise
from ..runtime.arrays import namespace, read
from ..runtime.executors import Executor
from ..runtime.runner import Runner
from . import descent, newton
from .approximating import NUM_WEIGHTS, Outcome, reviewed
from .descent import BLOCK, Order, Schedule, Walk
from .fitted import call

# Newton's steps go on while each leaves less than this share of the distance, up to about this
# many. A round costs about as much as the most of them. Both are judgements: higher ones spend
# examinations on small gains, and lower ones leave a valley to the slower optimiser.
_LEAST_GAIN, _MOST_NEWTON_STEPS = 0.7, 5
# An examination fails if fewer than this share of its draws have a finite gradient. It is a round
# choice: at 1 a single bad draw would fail it, and a low one would trust a biased mean.
_LEAST_FINITE = 0.9
_REMEDY = (
    "Give it more steps with num_steps=, or less noise with a larger batch_size= or more draws in "
    "its objective=, and look at Fit.losses."
)
_UNFINISHED = "It was interrupted, so .elbo is the mean of its last steps, and .khat is unknown."
# The losses whose mean is the ELBO of the bar, and of an interrupted fit. It is a round choice:
# fewer would be noisy, and more would lag.
_LAST_LOSSES = 100


class Descent(NamedTuple):
    """The state of a descent after `num_steps` steps.

    The present round has `length` steps, of which `place` are made, and began at the vector
    `start`.
    """

    walk: Walk
    losses: Any
    num_steps: Any
    place: Any
    length: Any
    start: Any
    is_converged: Any
    num_examined: Any  # The draws that examinations have taken.


class _Polish(NamedTuple):
    """The state of the examinations and Newton's steps that follow one round."""

    count: Any
    point: Any
    distance: Any
    is_converged: Any
    goes_on: Any
    num_examined: Any


@dataclass(frozen=True)
class _Loop:
    """A `Loop` that takes a block at a time. `approximation` is a function of the parameters."""

    schedule: Schedule
    executor: Executor
    block: Callable[[Order, Walk], Walk]
    first: Walk  # It is on the host.
    approximation: Callable[[Any], Any]
    gradients_per_step: float
    may_be_mean: np.ndarray

    def init(self, _: None) -> Descent:
        length = np.int32(self.schedule.num_steps or self.schedule.first_round)
        losses = np.full(self.schedule.limit + BLOCK, np.nan, self.first.losses.dtype)
        losses = namespace(self.first.losses).asarray(losses)
        zero, no = 0 * length, length < 0  # These have the types that the later states will have.
        return Descent(self.first, losses, zero, zero, length, self.first.average, no, zero)

    def advance(self, state: Descent, num_steps: int | None) -> Descent:
        xp = namespace(state.losses)
        count = xp.minimum(state.length - state.place, BLOCK)
        order = Order(state.num_steps, count, state.place, state.length, self.first.average)
        walk = self.executor.place(state.walk)  # A round begins with arrays on the host.
        walk = self.executor.interruptibly(functools.partial(self.block, order), walk)
        new = xp.where(xp.arange(BLOCK) < count, read(walk.losses), np.nan)
        if self.executor.is_host:
            losses = state.losses
            losses[state.num_steps :][:BLOCK] = new
        else:
            losses = jax.lax.dynamic_update_slice(state.losses, new, [state.num_steps])
        state = Descent(walk, losses, state.num_steps + count, state.place + count, *state[4:])
        with np.errstate(all="ignore"):
            has_ended = state.place == state.length
            return self.executor.cond(has_ended, lambda: self._after_round(state), lambda: state)

    def _after_round(self, state: Descent) -> Descent:
        """Examines the round's average, takes any of Newton's steps, and sets up the next round."""
        schedule = self.schedule
        walk = read(state.walk)
        xp = namespace(state.losses)
        # The draws for one gradient, and the `few` for one difference of gradients.
        count = xp.maximum(schedule.num_averaged(state.length) // newton.AVERAGED_PER_DRAW, 8)
        few = xp.maximum(count // 32, 2)
        budget = newton.Budget(count, few, xp.maximum(2 * count // few, 10), schedule.patience)
        measure = functools.partial(self._measure, walk)
        # The user's own optimiser or number of steps is kept to, and may hold some parameters.
        may_step = schedule.optimizer is None and not schedule.num_steps
        is_free = (walk.average != self.first.average) | (schedule.optimizer is None)
        kinds = newton.Kinds(is_free, self.may_be_mean)

        def examine(old: _Polish) -> _Polish:
            first = schedule.limit + old.num_examined
            earlier = xp.where(state.num_steps > state.length, state.start, old.point)
            verdict = newton.examine(
                self.executor, measure, old.point, earlier, kinds, first, budget
            )
            point, spent = old.point, 0 * count
            if may_step:
                point, spent = self.executor.cond(
                    verdict.length > 0,
                    lambda: newton.stepped(self.executor, measure, old.point, verdict, first, few),
                    lambda: (point, spent),
                )
            is_gaining = (verdict.length > 0) & (verdict.distance < _LEAST_GAIN * old.distance)
            goes_on = is_gaining & ~verdict.is_converged & (old.count < _MOST_NEWTON_STEPS)
            total = old.num_examined + verdict.num_draws + spent
            facts = (verdict.distance, verdict.is_converged, goes_on & may_step, total)
            return _Polish(old.count + 1, point, *facts)

        no = count < 0
        start = _Polish(
            0 * count, walk.average, walk.loss * 0 + np.inf, no, ~no, state.num_examined
        )
        end = self.executor.while_loop(lambda x: x.goes_on, examine, start)
        memory = self.first.memory if schedule.optimizer is None else walk.memory
        # Each round adds two thirds to the steps so far. The last takes all that are left.
        left = schedule.limit - state.num_steps
        length = xp.maximum(2 * state.num_steps // 3, schedule.first_round)
        return state._replace(
            walk=self.first._replace(
                params=self._params(end.point), memory=memory, average=end.point
            ),
            place=0 * state.place,
            length=xp.where(left < 3 * length, left, length),
            start=end.point,
            is_converged=end.is_converged,
            num_examined=end.num_examined,
        )

    def _measure(
        self, walk: Walk, point: Any, first: Any, count: Any, direction: Any
    ) -> newton.Means:
        """Returns the means over `count` draws at a fixed point, as a `newton.Measure` does."""
        still = self.first._replace(params=self._params(point), memory=walk.memory)
        direction = direction.astype(walk.average.dtype)
        sums = read(self.block(Order(first, count, 0 * count, 0 * count, direction), still))
        is_sound = sums.num_finite >= _LEAST_FINITE * count
        share = namespace(point).where(is_sound, 1 / sums.num_finite, np.nan)
        return newton.Means(share * sums.loss, share * sums.gradient, share * sums.square)

    def _params(self, vector: Any) -> Any:
        """Returns a flat vector in the structure and dtypes of the parameters."""
        leaves, tree = jax.tree.flatten(self.first.params)
        pieces = namespace(vector).split(vector, np.cumsum([x.size for x in leaves])[:-1])
        arrays = [x.reshape(y.shape).astype(y.dtype) for x, y in zip(pieces, leaves)]
        return jax.tree.unflatten(tree, arrays)

    def is_done(self, state: Descent) -> Any:
        return state.is_converged | (state.num_steps >= self.schedule.limit)

    def result(self, state: Descent) -> Outcome:
        num_losses = state.num_steps if self.executor.is_host else self.schedule.limit
        return Outcome(
            # JAX would write a NumPy scalar into the next program, and so compile for each fit.
            self.approximation(self.executor.publish(self._params(read(state.walk.average)))),
            state.losses[:num_losses],
            state.is_converged,
            (state.num_steps + state.num_examined) * self.gradients_per_step,
        )

    def status(self, state: Descent) -> tuple[int, str]:
        latest = state.losses[max(state.num_steps - _LAST_LOSSES, 0) : state.num_steps]
        return int(state.num_steps), f"ELBO {-latest.mean():.2f}" if len(latest) else ""


def _block(schedule: Schedule, loss: Callable, operands: tuple, *args: Any) -> Walk:
    return descent.run_block(schedule, functools.partial(loss, *operands), *args)


class Driver:
    """The descents of one fit. If it is cut short, the best of them so far is the result.

    `as_fit(outcome, if_unconverged)` gives an outcome its model. Only `descend` can do without it.
    """

    def __init__(self, runner: Runner, seed: Any, as_fit: Any = None):
        self._runner, self._seed, self._as_fit = runner, seed, as_fit
        self._outcomes: list[Outcome] = []

    def descend(
        self,
        schedule: Schedule,
        loss: Callable,
        params: Any,
        approximation: Callable[[Any], Any],
        gradients_per_step: float,
        operands: tuple | None = None,
        may_be_mean: Any = None,
    ) -> Outcome:
        """Minimises the mean of `loss(params, seed)`, and returns `approximation(params)` there.

        A loss that may close over the user's code and data is traced again in every fit. One that
        is given `operands` takes those first, and is found again by its hash. `may_be_mean` is a
        tree of flags like the parameters, if it is known that only some of those set the means.
        """
        executor, seed = self._runner.executor, self._seed
        if operands is None or schedule.optimizer is not None:
            begin = executor.compile_closure(functools.partial(descent.begin, schedule), params)
        else:
            begin = executor.compile(descent.begin, (schedule,), (params,))
        first = read(begin(params))
        zero: Any = np.int32(0)
        order = Order(zero, zero, zero, zero, first.average)
        if operands is None:
            whole = functools.partial(descent.run_block, schedule, loss)
            program = executor.compile_closure(whole, seed, order, first, has_state=True)
        else:
            examples = (operands, seed, order, first)
            compiled = executor.compile(_block, (schedule, loss), examples, hot=True, state=3)
            program = functools.partial(compiled, operands)
        block = functools.partial(program, seed)
        flags = [np.ones(len(first.average), bool)] if may_be_mean is None else may_be_mean
        flags = np.concatenate([np.ravel(x) for x in jax.tree.leaves(flags)])
        loop = _Loop(schedule, executor, block, first, approximation, gradients_per_step, flags)
        outcome = self._runner.run([loop], None, (0, schedule.limit), as_saved=self._so_far)
        self._outcomes.append(outcome)
        if self._runner.was_interrupted:
            raise KeyboardInterrupt
        return outcome

    def fit(self, work: Callable[[], Outcome]) -> Fit:
        """Returns the `Fit` that `work` makes, or the best so far if it is interrupted.

        `work` calls `descend` once or more, and returns the outcome that it has assessed.
        """
        with self._runner.interruptible():
            fit = self._as_fit(work(), _REMEDY)
        if self._runner.was_interrupted:
            if not self._outcomes:
                raise KeyboardInterrupt
            fit = self._so_far()
        self._runner.checkpoints.write(fit)
        return reviewed(fit)

    def fit_once(self, *args: Any, num_weights: int = NUM_WEIGHTS) -> Fit:
        """Makes one descent, with the arguments of `descend`, of a guide that weighs its draws."""

        def work() -> Outcome:
            outcome, key = self.descend(*args), noise.key_of(jax.numpy.asarray(self._seed))
            log_weights = outcome.approximation.log_weights(key, num_weights)
            return outcome._replace(quality=read(call(psis.assess, (), log_weights)))

        return self.fit(work)

    def _so_far(self, *latest: Outcome) -> Fit:
        """Returns the descent with the best recent losses, as a `Fit` that has not converged."""

        def elbo(outcome: Outcome) -> Any:
            return -np.nanmean(outcome.losses[-_LAST_LOSSES:])

        outcomes = [*self._outcomes, *latest]
        best = max(outcomes, key=elbo)
        unknown: Any = np.full_like(elbo(best), np.nan)
        quality = psis.Quality(elbo(best), unknown, unknown, unknown)
        num_gradients = sum(one.num_gradients for one in outcomes)
        totals: dict[str, Any] = {"converged": np.array(False), "num_gradients": num_gradients}
        return self._as_fit(best._replace(quality=quality, **totals), _UNFINISHED)
