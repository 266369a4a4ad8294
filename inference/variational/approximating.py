"""What the methods that approximate a `Target` share: their start, their end and their result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp
from probprim._util import memory
from probprim._util.keys import as_key
from probprim._util.shards import on_each_shard

from ..initialization import modes, units
from ..initialization.approximations import Approximation
from ..initialization.modes import Mode
from ..initialization.starts import Attempts, Origins, best_attempt, explain_failure, finite_points
from ..results import psis
from ..results.fit import Fit, warnings_of
from ..results.fitted import Fitted
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import read
from ..runtime.derivatives import held, refuse_derivative
from ..runtime.point import Point
from ..runtime.precompute import precomputed
from . import implicit, missed_modes
from .fitted import OnTarget, call, log_weights

# The draws whose weights give a fit's ELBO and k-hat. It is a round choice, and each costs an
# evaluation of the model. Under about 2,200, the limit on k-hat would fall below 0.7.
NUM_WEIGHTS = 4000
# The least memory for each entry of a dense covariance: the Hessian, its factors and a copy, which
# make four numbers in float32.
_BYTES_OF_AN_ENTRY = 16
# The searches for a mode. It is a round choice: fewer would miss more modes, and each costs a run
# of L-BFGS. The docstring of `laplace` states the number.
_NUM_STARTS = 8


class Outcome(NamedTuple):
    """What a method found, before it becomes a `Fit`. The last two fields are filled in later."""

    approximation: Any
    losses: jax.Array
    converged: jax.Array
    num_gradients: jax.Array
    quality: Any = None
    other_mode: Any = None


def _assess(target: pp.Target, q: Approximation, seed: jax.Array) -> psis.Quality:
    return psis.assess(log_weights(NUM_WEIGHTS, target, q, noise.key_of(seed)))


def assessed(target: pp.Target, outcome: Outcome, seed: jax.Array) -> Outcome:
    """Returns the outcome with its `quality`, from the importance weights of new draws."""
    quality = call(_assess, (), target, outcome.approximation, seed)
    return outcome._replace(quality=read(quality))


def with_other_mode(target: pp.Target, outcome: Outcome, mode: Mode, seed: jax.Array) -> Outcome:
    """Returns an assessed outcome with its `other_mode`: any peak that it has left out."""
    other = missed_modes.other_mode(target, mode, outcome.approximation, outcome.quality.elbo, seed)
    return outcome._replace(other_mode=other)


def target_of(model: Callable, angles: Sequence[str] | None = None) -> pp.Target:
    """Returns a frozen model's target, with its discrete latents summed out."""
    target = pp.unconstrain(model, discrete="sum", angles=angles)()
    arguments.require_latents(target)
    return target


def find_mode(
    target: pp.Target, seed: jax.Array, is_dense: bool, plain: pp.Target | None = None
) -> Mode:
    """Returns the best mode that several searches find, or raises if no point is finite.

    If the searches end at no peak, and the scales there show that their units were mistaken, they
    start again in new units. With `is_dense`, the mode has a dense covariance too. `plain` is the
    target before any transport, for `finite_points`.
    """
    remedy = "Use inference.vi with its default guide, or with mean_field() or low_rank(rank)."
    memory.require(is_dense * _BYTES_OF_AN_ENTRY * target.size**2, "a dense covariance", remedy)
    executor = executors.current()
    rows: Any = jax.ShapeDtypeStruct((_NUM_STARTS, target.size), jnp.result_type(float))
    examples = (target, Origins(rows, rows), seed)
    locate = executor.compile(modes.locate, (is_dense,), examples, hot=True)

    def search(state: Attempts) -> Attempts:
        new = read(locate(target, state.origins, seed))
        is_first = state.number == 0
        scales = new.diagonal.scale
        used = state.origins.units[new.ends.log_density.argmax()]
        goes_on = new.point.is_finite & ~new.is_peak & units.are_mistaken(used, scales)
        # A funnel has no peak in any units, and is best left where the first search stopped.
        best = executor.cond(is_first | new.is_peak, lambda: new, lambda: state.best)
        best = best._replace(num_gradients=state.best.num_gradients + new.num_gradients)
        return state.followed_by(best, new.ends.position, scales, goes_on)

    origins = finite_points(target, seed, _NUM_STARTS, plain)
    mode = executor.place(best_attempt(search, origins, locate.types))
    require_finite(target, mode.point)
    return mode


def require_finite(target: pp.Target, point: Point) -> None:
    def error() -> pp.ModelError:
        return explain_failure(target, np.asarray(point.position)[None], False, "The fit")

    executors.current().require(point.is_finite, error)


def from_either_start(
    fit_from: Callable[[Mode], Outcome], target: pp.Target, mode: Mode, seed: jax.Array
) -> Outcome:
    """Returns the fit from the mode or, if that is poor or unconverged, the better of two.

    The second fit starts from the origin. The result has been assessed and checked for other modes.
    """
    executor = executors.current()
    first = assessed(target, fit_from(mode), seed)

    def better() -> Outcome:
        second = assessed(target, fit_from(executor.call(modes.at_origin, (), mode)), seed)
        is_better = second.quality.elbo > first.quality.elbo
        total = read(first.num_gradients) + read(second.num_gradients)
        return executor.cond(is_better, lambda: second, lambda: first)._replace(num_gradients=total)

    is_good = read(first.converged) & ~first.quality.is_poor
    best = executor.cond(is_good, lambda: first, better)
    best = best._replace(num_gradients=read(best.num_gradients) + mode.num_gradients)
    return with_other_mode(target, best, mode, seed)


def as_fit(
    model: Callable,
    fitted: Fitted,
    outcome: Outcome,
    if_unconverged: str,
    are_declared: bool = False,
) -> Fit:
    """Returns the outcome as a `Fit`. `if_unconverged` is the remedy that its warning gives."""
    angles = fitted.target.angles if hasattr(fitted, "target") else ()
    fit = Fit(*outcome[1:5], fitted, if_unconverged, _angles=angles, _other_mode=outcome.other_mode)
    return replace(executors.current().publish(fit), _model=model, _are_declared=are_declared)


def reviewed(fit: Fit) -> Fit:
    """Raises the fit's warnings, unless it is being traced, and returns the fit."""
    executors.current().warn(lambda: warnings_of(fit))
    return fit


def method(
    model: Callable,
    check: bool,
    fit: Callable[[pp.Target, Any], Outcome],
    if_unconverged: str,
    follow: implicit.Follow | None = None,
) -> Callable[..., Fit]:
    """Returns the function `(key, *args)` that freezes the model and calls `fit(target, seed)`.

    The function can be differentiated only if there is a way to `follow` the optimum.
    """
    freeze = pp.freeze(model)

    @on_each_shard
    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Fit:
        seed = seed_of(key)
        with machine.settings():
            frozen = freeze(*args, **kwargs)
            if follow is None:
                refuse_derivative(frozen, "this fit")
            target = target_of(frozen)
            if check:
                target.check()
            outcome = fit(precomputed(held(target))[1](), seed)
            fitted = OnTarget(target, outcome.approximation)
            made = reviewed(as_fit(frozen, fitted, outcome, if_unconverged))
            return implicit.differentiable(made, frozen, target, follow, seed) if follow else made

    return run


def seed_of(key: Any) -> Any:
    return read(noise.seed_of(as_key(key)))
