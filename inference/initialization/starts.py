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
from .units import LEARNABLE, power_of_two, unit_near

# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS, MAX_ATTEMPTS = 10, 200
_MOST_FROM_PRIOR, _DRAWS_EACH, _OF_PRIOR = 4, 8, 2**30
# A prior excludes the box if its centre is this many of its widths away.
_MOST_WIDTHS = 10
_MOST_SEARCHES = 4
_USE_INIT = " If only a small region is allowed, give a point in it as init=."


def candidate(target: Target, seed: jax.Array, attempt: jax.Array, from_prior: bool) -> jax.Array:
    """A point to try. In the widest boxes each coordinate has its own width, from 1e-3 to 1e7."""
    place, exponent = noise.uniform(seed, jnp.arange(2 * target.size)).reshape(2, -1).astype(float)
    if not from_prior:
        reach = jnp.clip((attempt - _BOX_ATTEMPTS) / 100, 0, 1)
        return (4 * place - 2) * 10 ** (reach * (10 * exponent - 3))
    drawn = target.sample_prior(noise.key_of(seed), 4 * place - 2)
    return jnp.where(jnp.isfinite(drawn), drawn, 4 * place - 2)


def _draw_from_prior(count: int, target: Target, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns enough draws for `count` starts, and a random shift for each coordinate."""

    def draw(seed: jax.Array) -> jax.Array:
        # JAX draws a Poisson count only from its default generator.
        key = noise.key_of(seed) if target.discrete else noise.cheap_key(seed)
        return target.sample_prior(key, jnp.zeros(target.size))

    draws = lax.map(draw, noise.derive_many(noise.derive(seed, _OF_PRIOR), _DRAWS_EACH * count))
    return draws, noise.below(seed, target.size, count)


def _latin_hypercube(count: int, draws: Any, shifts: Any) -> Any:
    """Returns `count` rows of the draws' quantiles, with NaN where a latent cannot be drawn.

    Unlike so many draws, these cover each coordinate evenly and keep out of its far tails.
    """
    xp = namespace(draws)
    quantiles = xp.sort(draws, 0)[_DRAWS_EACH // 2 :: _DRAWS_EACH]
    rows = xp.take_along_axis(quantiles, (xp.arange(count)[:, None] + shifts) % count, 0)
    return xp.where(xp.isfinite(rows) & (draws != 0).any(0), rows, xp.nan)


def prior_starts(
    executor: Executor, plain: Target, seed: Any, count: int, but: Iterable[str]
) -> Any:
    """`count` rows, of which the last few are spread over the prior, and the others are NaN.

    So are the coordinates of the latents in `but`. Where the prior all but excludes the usual box,
    as one near 1e-12 or 101,325 does, no row is left to that box.
    """
    num_drawn, is_left = min(count // 2, _MOST_FROM_PRIOR), np.zeros(plain.size, bool)
    for name in but:
        is_left[plain.slices[name]] = True
    nowhere = np.full((count, plain.size), np.nan, jnp.result_type(float))
    if not num_drawn or is_left.all():
        return nowhere
    draws, shifts = executor.call(_draw_from_prior, (num_drawn,), plain, seed)
    drawn = _latin_hypercube(num_drawn, *read((draws, shifts)))
    xp = namespace(drawn)
    drawn = xp.where(is_left, xp.nan, drawn)
    centre, width = drawn.mean(0), xp.ptp(drawn, 0) / 2
    is_foreign = (width > 0) & ((width < 1 / LEARNABLE) | (abs(centre) > 2 + _MOST_WIDTHS * width))
    box = np.random.default_rng(0).uniform(-1, 1, nowhere[num_drawn:].shape).astype(nowhere.dtype)
    return xp.concatenate([xp.where(is_foreign, centre + width * box, xp.nan), drawn])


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


class Origins(NamedTuple):
    """A row for each search: where it begins, and the units in which it moves."""

    positions: jax.Array
    units: jax.Array


def finite_points(
    target: Target, seed: jax.Array, count: int, plain: Target | None = None
) -> Origins:
    """Returns rows at which the density is finite, as far as `search` can find them.

    Those from the prior have its width as their unit. The others have 1, in case it is vague.
    `plain` is the target before it was reparameterized, if it was.
    """
    executor, moved = executors.current(), target.reparameterization
    first = prior_starts(executor, plain or target, seed, count, moved.latents if moved else ())

    def attempt(from_prior: bool, number: Any) -> _Points:
        return executor.call(_try_points, (from_prior,), target, seed, number, first)

    xp = namespace(first)
    is_drawn = ~xp.isnan(first)
    highest, lowest = (xp.where(is_drawn, first, end) for end in (-xp.inf, xp.inf))
    widths = xp.where(is_drawn, (highest.max(0) - lowest.min(0)) / 2, 1)
    return Origins(search(executor, attempt, keep_rows).positions, unit_near(widths))


class Attempts(NamedTuple):
    """The `best` result of a `number` of searches, and where the next begins if one `goes_on`."""

    number: Any
    best: Any
    origins: Origins
    goes_on: Any

    def followed_by(self, best: Any, positions: Any, scales: Any, goes_on: Any) -> "Attempts":
        units = namespace(scales).broadcast_to(power_of_two(scales), positions.shape)
        return Attempts(self.number + np.int32(1), best, Origins(positions, units), goes_on)


def best_attempt(attempt: Callable[[Attempts], Attempts], origins: Origins, types: Any) -> Any:
    """Returns the best result of an optimiser, which starts again if it stalled in wrong units.

    A flat or vague prior says nothing of the units, so they are measured where the search ended.
    The first attempt is given zeros of the result's `types` as the best so far.
    """
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    first = Attempts(np.int32(0), blank, origins, np.True_)
    return (
        executors.current()
        .while_loop(lambda state: state.goes_on & (state.number < _MOST_SEARCHES), attempt, first)
        .best
    )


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
