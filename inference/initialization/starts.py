"""Searches for starting points of finite density, and finds the site to blame if there is none.

The first tries are in the box (-2, 2) or spread over the prior. A row that fails tries again in
that box, and then in turn from the prior and in ever wider boxes. Rows that have started are kept.
"""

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

# The attempts in the box (-2, 2), and the attempts in all. The later ones alternate between the
# prior and wider boxes. Both are round choices: fewer miss a small support, and more delay the
# error for a model that cannot start.
_BOX_ATTEMPTS, MAX_ATTEMPTS = 10, 200
# The most starts that are spread over the prior, and the draws from which each is a quantile. Both
# are round choices. More starts leave fewer in the box, which suits a vague prior better, and fewer
# draws let a start fall in a far tail.
_MOST_FROM_PRIOR, _DRAWS_EACH = 4, 8
# The number from which the seed of those draws is derived. Any that nothing else uses would do.
_PRIOR_STREAM = 2**30
# A prior excludes the box if its centre is this many of its widths away. It is a judgement: a lower
# one gives up the box for ordinary priors, and a higher one starts chains far in a tail.
_MOST_WIDTHS = 10
# The most times that an optimiser runs, each in newly measured units. It is a round choice, which
# bounds the work where no units help.
_MOST_SEARCHES = 4
_USE_INIT = " If only a small region is allowed, give a point in it as init=."


def candidate(target: Target, seed: jax.Array, attempt: jax.Array, from_prior: bool) -> jax.Array:
    """Returns a point to try, from the prior or from a box that widens with the `attempt`.

    In the widest boxes each coordinate has its own width, from 1e-3 to 1e7.
    """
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

    draws = lax.map(draw, noise.derive_many(noise.derive(seed, _PRIOR_STREAM), _DRAWS_EACH * count))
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
    """Returns `count` starts, of which the last few are spread over the prior and the rest are NaN.

    NaN leaves a coordinate to the usual box, and the latents named in `but` are NaN in every row.
    Where the prior all but excludes that box, as one near 1e-12 or 101,325 does, every row is
    filled from within the prior.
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
    """Makes attempts until every row has started or none are left, and returns the rows.

    `attempt(from_prior, number)` returns rows that have `.is_started`, each made from a
    `candidate`. `merge(flags, old, new)` keeps the old rows that are flagged.
    """

    def is_running(state: tuple[Any, Any]) -> Any:
        count, rows = state
        return ~read(rows.is_started).all() & (count <= MAX_ATTEMPTS)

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

    Rows from the prior have its width as their unit. The others have 1, in case the prior is vague.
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
    """The `best` result of a `number` of searches, whether another follows, and its `origins`."""

    number: Any
    best: Any
    origins: Origins
    goes_on: Any

    def followed_by(self, best: Any, positions: Any, scales: Any, goes_on: Any) -> "Attempts":
        """Counts one more search. The next begins at `positions`, in units near `scales`."""
        units = namespace(scales).broadcast_to(power_of_two(scales), positions.shape)
        return Attempts(self.number + np.int32(1), best, Origins(positions, units), goes_on)


def best_attempt(attempt: Callable[[Attempts], Attempts], origins: Origins, types: Any) -> Any:
    """Returns the best result of an optimiser, which starts again if it stalled in wrong units.

    A flat or vague prior says nothing of the units, so they are measured where the search ended.
    The first attempt is given zeros of the result's `types` as the best so far.
    """
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    first = Attempts(np.int32(0), blank, origins, np.True_)

    def goes_on(state: Attempts) -> Any:
        return state.goes_on & (state.number < _MOST_SEARCHES)

    return executors.current().while_loop(goes_on, attempt, first).best


def _try_points(
    from_prior: bool, target: Target, seed: jax.Array, attempt: jax.Array, first: jax.Array
) -> _Points:
    """Makes one attempt for each row. Attempt 0 uses the entries of `first` that are not NaN."""

    def try_one(row: tuple[jax.Array, jax.Array]) -> _Points:
        x = candidate(target, noise.derive(row[0], attempt), attempt, from_prior)
        x = jnp.where((attempt > 0) | jnp.isnan(row[1]), x, row[1])
        return _Points(x, jnp.isfinite(target.log_density(x)))

    return lax.map(try_one, (noise.derive_many(seed, len(first)), first))


def explain_failure(
    target: Target, points: np.ndarray, is_given: bool, who: str = "MCMC"
) -> ModelError:
    """Returns an error that names the site most often at fault among the first failed `points`."""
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
        f"{remedies[what]}." + (_USE_INIT if who == "MCMC" else ""),
    )


def _gradient_of_site(target: Target, name: str, x: np.ndarray) -> jax.Array:
    def log_prob(x: jax.Array) -> jax.Array:
        return target.trace(x).log_probs[name].sum()

    try:
        return jax.grad(log_prob)(x)
    except ValueError:  # A `while_loop` has only a forward derivative.
        return jax.jacfwd(log_prob)(x)


def _first_fault(target: Target, x: np.ndarray) -> tuple[str | None, str]:
    """Returns the first site that is not finite at `x`, and whether its density or gradient is not.

    The name is None if no single site is at fault.
    """
    log_probs = target.trace(x).log_probs
    names = [name for name in target.sources if name in log_probs]
    for name in names:
        if not np.isfinite(log_probs[name]).all():
            return name, "log density"
    for name in names:
        if not np.isfinite(np.asarray(_gradient_of_site(target, name, x))).all():
            return name, "gradient"
    return None, "log density"
