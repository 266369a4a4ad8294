"""The search for starting points of finite density, and the site to blame if it fails."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import ModelError, Target
from probprim._util.errors import usage_error

from ..runtime import executors, noise
from ..runtime.arrays import keep_rows, namespace, read
from ..runtime.executors import Executor

# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS, MAX_ATTEMPTS = 10, 200
_MOST_FROM_PRIOR, _DRAWS_EACH, _OF_PRIOR = 4, 8, 2**30
_USE_INIT = " If only a small region is allowed, give a point in it as init=."


def candidate(target: Target, seed: jax.Array, attempt: jax.Array, from_prior: bool) -> jax.Array:
    """A point to try. In the widest boxes each coordinate has its own width, from 1e-3 to 1e7."""
    place, exponent = noise.uniform(seed, jnp.arange(2 * target.size)).reshape(2, -1).astype(float)
    if not from_prior:
        reach = jnp.clip((attempt - _BOX_ATTEMPTS) / 100, 0, 1)
        return (4 * place - 2) * 10 ** (reach * (10 * exponent - 3))
    drawn = target.sample_prior(noise.key_of(seed), 4 * place - 2)
    return jnp.where(jnp.isfinite(drawn), drawn, 4 * place - 2)


def spread_over_prior(count: int, target: Target, seed: jax.Array) -> jax.Array:
    """A Latin hypercube of the prior's quantiles, with NaN where a latent cannot be drawn.

    Unlike `count` draws, these cover each coordinate evenly and keep out of its far tails.
    """

    def draw(seed: jax.Array) -> jax.Array:
        # JAX draws a Poisson count only from its default generator.
        key = noise.key_of(seed) if target.discrete else noise.cheap_key(seed)
        return target.sample_prior(key, jnp.zeros(target.size))

    draws = lax.map(draw, noise.derive_many(noise.derive(seed, _OF_PRIOR), _DRAWS_EACH * count))
    quantiles = jnp.sort(draws, 0)[_DRAWS_EACH // 2 :: _DRAWS_EACH]
    strata = (jnp.arange(count)[:, None] + noise.below(seed, target.size, count)) % count
    rows = jnp.take_along_axis(quantiles, strata, 0)
    return jnp.where(jnp.isfinite(rows) & (draws != 0).any(0), rows, jnp.nan)


def prior_starts(
    executor: Executor, plain: Target, seed: Any, count: int, but: Iterable[str]
) -> Any:
    """`count` rows, of which the last few are spread over the prior, and the others are NaN.

    So are the coordinates of the latents in `but`.
    """
    num_drawn, is_left = min(count // 2, _MOST_FROM_PRIOR), np.zeros(plain.size, bool)
    for name in but:
        is_left[plain.slices[name]] = True
    nowhere = np.full((count, plain.size), np.nan, jnp.result_type(float))
    if not num_drawn or is_left.all():
        return nowhere
    drawn = read(executor.call(spread_over_prior, (num_drawn,), plain, seed))
    xp = namespace(drawn)
    return xp.concatenate([nowhere[num_drawn:], xp.where(is_left, xp.nan, drawn)])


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


def finite_points(
    target: Target, seed: jax.Array, count: int, plain: Target | None = None
) -> jax.Array:
    """Rows at which the density is finite, as far as `search` can find them.

    `plain` is the target before it was reparameterized, if it was.
    """
    executor, moved = executors.current(), target.reparameterization
    first = prior_starts(executor, plain or target, seed, count, moved.latents if moved else ())

    def attempt(from_prior: bool, number: Any) -> _Points:
        return executor.call(_try_points, (from_prior,), target, seed, number, first)

    return search(executor, attempt, keep_rows).positions


def _try_points(
    from_prior: bool, target: Target, seed: jax.Array, attempt: jax.Array, first: jax.Array
) -> _Points:
    def try_one(row: tuple[jax.Array, jax.Array]) -> _Points:
        x = candidate(target, noise.derive(row[0], attempt), attempt, from_prior)
        x = jnp.where((attempt > 0) | jnp.isnan(row[1]), x, row[1])
        return _Points(x, jnp.isfinite(target.log_density(x)))

    return lax.map(try_one, (noise.derive_many(seed, len(first)), first))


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


def _gradient_of_site(target: Target, name: str, x: np.ndarray) -> jax.Array:
    def log_prob(x: jax.Array) -> jax.Array:
        return target.trace(x).log_probs[name].sum()

    try:
        return jax.grad(log_prob)(x)
    except ValueError:  # A `while_loop` has only a forward derivative.
        return jax.jacfwd(log_prob)(x)


def _first_fault(target: Target, x: np.ndarray) -> tuple[str | None, str]:
    log_probs = target.trace(x).log_probs
    names = [name for name in target.sources if name in log_probs]
    for name in names:
        if not np.isfinite(log_probs[name]).all():
            return name, "log density"
    for name in names:
        if not np.isfinite(_gradient_of_site(target, name, x)).all():
            return name, "gradient"
    return None, "log density"
