"""The search for starting points of finite density, and the site to blame if it fails."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import ModelError, Target
from probprim._util.errors import usage_error

from ..runtime import executors, noise
from ..runtime.arrays import keep_rows, read
from ..runtime.executors import Executor

# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS, MAX_ATTEMPTS = 10, 200
_USE_INIT = " If only a small region is allowed, give a point in it as init=."


def candidate(target: Target, seed: jax.Array, attempt: jax.Array, from_prior: bool) -> jax.Array:
    """A point to try. In the widest boxes each coordinate has its own width, from 1e-3 to 1e7."""
    place, exponent = noise.uniform(seed, jnp.arange(2 * target.size)).reshape(2, -1).astype(float)
    if not from_prior:
        reach = jnp.clip((attempt - _BOX_ATTEMPTS) / 100, 0, 1)
        return (4 * place - 2) * 10 ** (reach * (10 * exponent - 3))
    drawn = target.sample_prior(noise.key_of(seed), 4 * place - 2)
    return jnp.where(jnp.isfinite(drawn), drawn, 4 * place - 2)


def search(executor: Executor, attempt: Callable[[bool, Any], Any], merge: Callable) -> Any:
    """Makes attempts until every row has started.

    `attempt(from_prior, number)` returns rows that have `.is_started`, each made from a
    `candidate`. `merge(flags, old, new)` keeps the old rows that are flagged.
    """

    def is_running(state: tuple[Any, Any]) -> Any:
        return ~read(state[1].is_started).all() & (state[0] <= MAX_ATTEMPTS)

    def retry(state: tuple[Any, Any]) -> tuple[Any, Any]:
        count, rows = state
        # The last attempt repeats the first, whose failure is the one to explain.
        number = count % np.int32(MAX_ATTEMPTS)
        from_prior = (number >= _BOX_ATTEMPTS) & (number % 2 == 1)
        new = executor.cond(
            from_prior, lambda: attempt(True, number), lambda: attempt(False, number)
        )
        return count + np.int32(1), executor.apply(merge, (), rows.is_started, rows, new)

    return executor.while_loop(is_running, retry, (np.int32(1), attempt(False, np.int32(0))))[1]


class _Points(NamedTuple):
    positions: jax.Array
    is_started: jax.Array


def finite_points(target: Target, seed: jax.Array, count: int) -> jax.Array:
    """Rows at which the density is finite, as far as `search` can find them."""
    executor = executors.current()

    def attempt(from_prior: bool, number: Any) -> _Points:
        return executor.call(_try_points, (count, from_prior), target, seed, number)

    return search(executor, attempt, keep_rows).positions


def _try_points(
    count: int, from_prior: bool, target: Target, seed: jax.Array, attempt: jax.Array
) -> _Points:
    def try_one(seed: jax.Array) -> _Points:
        x = candidate(target, noise.derive(seed, attempt), attempt, from_prior)
        return _Points(x, jnp.isfinite(target.log_density(x)))

    return lax.map(try_one, noise.derive_many(seed, count))


def explain_failure(
    target: Target, points: np.ndarray, is_given: bool, who: str = "MCMC"
) -> ModelError:
    faults = collections.Counter(_first_fault(target, x) for x in points[:4])
    name, what = faults.most_common(1)[0][0]
    where = "at the values in init" if is_given else "at any point that was tried"
    remedies = {
        "log density": "Check that its data lie in its support and that its parameters are valid",
        "gradient": "Look before it for a root, log or norm at 0, or a NaN that jnp.where hides",
    }
    if name is None:
        return usage_error(
            f"{who} cannot start: the {what} is not finite {where}.", "Try another init=."
        )
    return ModelError(
        f"{who} cannot start: the {what} of site {name!r} is not finite {where}.",
        target.sources[name],
        f"{remedies[what]}." + _USE_INIT * (who == "MCMC"),
    )


def _first_fault(target: Target, x: np.ndarray) -> tuple[str | None, str]:
    log_probs = target.trace(x).log_probs
    names = [name for name in target.sources if name in log_probs]
    for name in names:
        if not np.isfinite(log_probs[name]).all():
            return name, "log density"
    for name in names:
        gradient = jax.grad(lambda x, name=name: target.trace(x).log_probs[name].sum())(x)
        if not np.isfinite(gradient).all():
            return name, "gradient"
    return None, "log density"
