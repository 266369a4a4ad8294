"""What the methods that approximate a `Target` share: their start, their end and their result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import probprim as pp

from ..initialization import modes
from ..initialization.faults import explain_failure
from ..initialization.gaussians import Approximation
from ..initialization.modes import Mode
from ..results import psis
from ..results.fit import Draws, Fit, Fitted, review
from ..runtime import arguments, driver, noise

NUM_WEIGHTS = 4000
INTERRUPTED = "It was interrupted, so .elbo is the mean of its last steps, and .khat is unknown."
_LAST_LOSSES = 100
# A model is scored on as many draws at once as make about this many numbers of its data.
_ELEMENTS_AT_ONCE = 2**20


class Outcome(NamedTuple):
    approximation: Any
    losses: jax.Array
    converged: Any
    num_gradients: Any
    quality: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnTarget:
    target: pp.Target
    params: Any
    model_params: Any = None
    task: Any = None  # If there are model parameters, what makes the model for others.

    @property
    def names(self) -> list[str]:
        return list(self.target.sources)

    def sample(self, key: jax.Array, count: int) -> Draws:
        return _call(_sample, (count,), self.target, self.params, key)

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return _call(log_weights, (count,), self.target, self.params, key)

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        x = self.target.unconstrain(values)
        return _call(_log_prob, (), self.target, self.params, x)


def _call(fun: Callable, static: tuple, *args: Any) -> Any:
    with driver.full_precision():
        return driver.Prepared(fun, static, args, hot=True)(*args)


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
    quality = _call(_assess, (), target, outcome.approximation, seed)
    return outcome._replace(quality=jax.tree.map(driver.read, quality))


def prepare(model: Callable, check: bool) -> tuple[pp.Target, pp.Target]:
    """A frozen model's target, and the same with the work on its data done."""
    target = pp.unconstrain(model, discrete="sum")()
    arguments.require_latents(target)
    if check:
        target.check()
    return target, driver.Prepared(pp.Target.precompute, (), (target,))(target)


def find_mode(target: pp.Target, seed: jax.Array, is_dense: bool) -> Mode:
    mode = _call(modes.locate, (is_dense,), target, seed)
    if driver.on_host():
        mode = driver.to_host(mode)
        require_finite(target, mode.point)
    return mode


def require_finite(target: pp.Target, point: Any) -> None:
    if not (np.isfinite(point.log_density) and np.isfinite(point.gradient).all()):
        raise explain_failure(target, np.asarray(point.position)[None], False, "The fit")


def from_either_start(
    fit_from: Callable[[Mode], Outcome], target: pp.Target, mode: Mode, seed: jax.Array
) -> Outcome:
    """The fit from the mode or, if that is doubtful and this is better, from the origin."""
    first = assessed(target, fit_from(mode), seed)

    def better() -> Outcome:
        second = assessed(target, fit_from(driver.Prepared(modes.plain, (), (mode,))(mode)), seed)
        is_better = second.quality.elbo > first.quality.elbo
        total = driver.read(first.num_gradients) + driver.read(second.num_gradients)
        return driver.either(is_better, lambda: second, lambda: first)._replace(num_gradients=total)

    is_good = driver.read(first.converged) & ~first.quality.is_poor
    found = driver.either(is_good, lambda: first, better)
    return found._replace(num_gradients=driver.read(found.num_gradients) + mode.num_gradients)


def cut_short(outcomes: Sequence[Outcome]) -> Outcome:
    """The best of the fits made before an interrupt, judged by its last losses alone."""

    def elbo(outcome: Outcome) -> Any:
        return -np.nanmean(outcome.losses[-_LAST_LOSSES:])

    best = max(outcomes, key=elbo)
    unknown = np.full_like(elbo(best), np.nan)
    return best._replace(
        converged=np.array(False),
        num_gradients=sum(driver.read(one.num_gradients) for one in outcomes),
        quality=psis.Quality(elbo(best), unknown, unknown, unknown),
    )


def finish(
    model: Callable, fitted: Fitted, outcome: Outcome, if_unconverged: str, stacklevel: int = 5
) -> Fit:
    fit = Fit(*outcome[1:], fitted, if_unconverged)
    if not driver.on_host():
        return replace(fit, _model=model)
    review(fit, stacklevel)
    return replace(jax.device_put(fit), _model=model)


def method(
    model: Callable, check: bool, fit: Callable[[pp.Target, Any], Outcome], if_unconverged: str
) -> Callable[..., Fit]:
    """The function `(key, *args)` of a method that is given a target and a seed."""
    freeze = pp.freeze(model)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Fit:
        seed = seed_of(key)
        with driver.full_precision():
            frozen = freeze(*args, **kwargs)
            target, ready = prepare(frozen, check)
            outcome = fit(ready, seed)
            fitted = OnTarget(target, outcome.approximation)
            return finish(frozen, fitted, outcome, if_unconverged, stacklevel=4)

    return run


def seed_of(key: Any) -> Any:
    return driver.read(noise.seed_of(arguments.random_key(key)))


def compiled(fun: Callable, *static: Any) -> Callable:
    return functools.partial(_call, fun, static)


def no_losses() -> Any:
    return np.zeros(0, jnp.result_type(float))
