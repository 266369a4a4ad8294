"""What the methods that approximate a `Target` share: their start, their end and their result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import probprim as pp
from probprim._util.keys import as_key

from ..initialization import modes
from ..initialization.gaussians import Approximation
from ..initialization.modes import Mode
from ..initialization.starts import explain_failure, finite_points
from ..results import psis
from ..results.fit import Fit, warnings_of
from ..results.fitted import Draws, Fitted
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import read
from ..runtime.point import Point
from ..runtime.precompute import precomputed

NUM_WEIGHTS = 4000
_NUM_STARTS = 8
# A model is scored on as many draws at once as make about this many numbers of its data.
_ELEMENTS_AT_ONCE = 2**20


class Outcome(NamedTuple):
    approximation: Any
    losses: jax.Array
    converged: jax.Array
    num_gradients: jax.Array
    quality: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnTarget:
    target: pp.Target
    params: Any
    model_params: Any = None
    task: Any = None  # If there are model parameters, what makes the model for others.

    is_custom = False

    @property
    def names(self) -> list[str]:
        return list(self.target.sources)

    def sample(self, key: jax.Array, count: int) -> Draws:
        return call(_sample, (count,), self.target, self.params, key)

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return call(log_weights, (count,), self.target, self.params, key)

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        x = self.target.unconstrain(values)
        return call(_log_prob, (), self.target, self.params, x)


def call(fun: Callable, static: tuple, *args: Any) -> Any:
    """`fun(*static, *args)`, compiled."""
    with machine.full_precision():
        return executors.current().call(fun, static, *args, hot=True)


def for_rows(fun: Callable, target: pp.Target, rows: jax.Array) -> Any:
    """`vmap`, in batches small enough for memory."""
    size = max([target.size, *map(np.size, jax.tree.leaves(target))])
    fitting = max(1, _ELEMENTS_AT_ONCE // size)
    batch = max(n for n in range(1, min(fitting, len(rows)) + 1) if len(rows) % n == 0)
    return jax.vmap(fun)(rows) if batch == len(rows) else lax.map(fun, rows, batch_size=batch)


def _draw(count: int, q: Approximation, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return q.draw(noise.normal_rows(noise.derive(noise.seed_of(key), 0), count, q.noise_size))


def _sample(count: int, target: pp.Target, q: Approximation, key: jax.Array) -> Draws:
    return for_rows(lambda x: Draws.of(target.trace(x)), target, _draw(count, q, key)[0])


def log_weights(count: int, target: pp.Target, q: Approximation, key: jax.Array) -> jax.Array:
    x, log_q = _draw(count, q, key)
    return for_rows(target.log_density, target, x) - log_q


def _log_prob(target: pp.Target, q: Approximation, x: jax.Array) -> jax.Array:
    log_jacobian = target.log_density(x) - target.trace(x).log_density
    return q.log_prob(x[None])[0] - log_jacobian


def _assess(target: pp.Target, q: Approximation, seed: jax.Array) -> psis.Quality:
    return psis.assess(log_weights(NUM_WEIGHTS, target, q, noise.key_of(seed)))


def assessed(target: pp.Target, outcome: Outcome, seed: jax.Array) -> Outcome:
    quality = call(_assess, (), target, outcome.approximation, seed)
    return outcome._replace(quality=read(quality))


def target_of(model: Callable) -> pp.Target:
    target = pp.unconstrain(model, discrete="sum")()
    arguments.require_latents(target)
    return target


def prepare(model: Callable, check: bool) -> tuple[pp.Target, pp.Target]:
    """A frozen model's target, and the same with the work on its data done."""
    target = target_of(model)
    if check:
        target.check()
    return target, precomputed(target)[1]()


def find_mode(target: pp.Target, seed: jax.Array, is_dense: bool) -> Mode:
    executor = executors.current()
    starts = jax.ShapeDtypeStruct((_NUM_STARTS, target.size), jnp.result_type(float))
    locate = executor.compile(modes.locate, (is_dense,), (target, starts, seed), hot=True)
    mode = executor.place(locate(target, finite_points(target, seed, _NUM_STARTS), seed))
    require_finite(target, mode.point)
    return mode


def require_finite(target: pp.Target, point: Point) -> None:
    def error() -> pp.ModelError:
        return explain_failure(target, np.asarray(point.position)[None], False, "The fit")

    executors.current().require(point.is_finite, error)


def from_either_start(
    fit_from: Callable[[Mode], Outcome], target: pp.Target, mode: Mode, seed: jax.Array
) -> Outcome:
    """The fit from the mode or, if that is poor and this is better, from the origin."""
    executor, first = executors.current(), assessed(target, fit_from(mode), seed)

    def better() -> Outcome:
        second = assessed(target, fit_from(executor.call(modes.at_origin, (), mode)), seed)
        is_better = second.quality.elbo > first.quality.elbo
        total = read(first.num_gradients) + read(second.num_gradients)
        return executor.cond(is_better, lambda: second, lambda: first)._replace(num_gradients=total)

    is_good = read(first.converged) & ~first.quality.is_poor
    best = executor.cond(is_good, lambda: first, better)
    return best._replace(num_gradients=read(best.num_gradients) + mode.num_gradients)


def as_fit(model: Callable, fitted: Fitted, outcome: Outcome, if_unconverged: str) -> Fit:
    fit = Fit(*outcome[1:], fitted, if_unconverged)
    return replace(executors.current().publish(fit), _model=model)


def reviewed(fit: Fit) -> Fit:
    executors.current().warn(lambda: warnings_of(fit))
    return fit


def method(
    model: Callable, check: bool, fit: Callable[[pp.Target, Any], Outcome], if_unconverged: str
) -> Callable[..., Fit]:
    """The function `(key, *args)` of a method that is given a target and a seed."""
    freeze = pp.freeze(model)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Fit:
        seed = seed_of(key)
        with machine.full_precision():
            frozen = freeze(*args, **kwargs)
            target, ready = prepare(frozen, check)
            outcome = fit(ready, seed)
            fitted = OnTarget(target, outcome.approximation)
            return reviewed(as_fit(frozen, fitted, outcome, if_unconverged))

    return run


def seed_of(key: Any) -> Any:
    return read(noise.seed_of(as_key(key)))
