"""Pathfinder: the best of the Gaussians that L-BFGS passes on its way to a peak.

At each point of its path, L-BFGS has an estimate of the inverse Hessian, and so a Gaussian (Zhang
et al. 2022). A path from the tails to a peak crosses the bulk of the posterior, so the Gaussian
with the highest ELBO is kept, even where the peak is a poor guide. Several paths make a mixture,
weighted by importance sampling. If that is poor and its units were mistaken, the paths start again
in better ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from probprim import Target
from probprim._util.memory import map_in_batches

from ..initialization import modes, units
from ..initialization.approximations import Mixture, log_determinant, log_standard_normal
from ..initialization.starts import Attempts, Origins, best_attempt, finite_points
from ..results import psis
from ..results.fit import Fit
from ..runtime import arguments, executors, noise
from ..runtime.arrays import read, select, take
from ..runtime.point import Point
from ..storage.records import record
from . import approximating
from .fitted import call

# The draws that score each Gaussian on a path, and those from each path that weigh the mixture.
# They are round choices: fewer choose more by luck, and each costs an evaluation of the model.
_ELBO_DRAWS, _DRAWS_FOR_WEIGHTS = 25, 250
# A path learns the curvature as it goes, so one that starts again is drawn with this many times the
# scales at the peak. It is a judgement: a nearer start would end before it had learnt much.
_DEVIATIONS_AWAY = 4


def pathfinder(
    model: Callable, *, num_paths: int = 4, history: int = 10, check: bool = True
) -> Callable[..., Fit]:
    """Returns a function `(key, *args)` that runs multi-path Pathfinder (Zhang et al. 2022).

    The `Fit` is a mixture of each path's best Gaussian, weighted by the mass that it finds. Its
    `resample` gives the paper's draws. The cost is linear in the dimension.

    >>> model = lambda: pp.sample("x", dist.Normal(3, 2), sample_shape=4)
    >>> abs(float(inference.pathfinder(model)(jax.random.key(0)).elbo)) < 0.01
    True
    """
    num_paths = arguments.count("num_paths", num_paths)
    history = arguments.count("history", history)

    def fit(target: Target, seed: jax.Array) -> approximating.Outcome:
        executor = executors.current()
        starts = finite_points(target, seed, num_paths)
        run = executor.compile(_run, (history,), (target, starts, seed), hot=True)

        def attempt(state: Attempts) -> Attempts:
            outcome, end = read(run(target, state.origins, seed))
            executor.cond(
                state.number == 0, lambda: approximating.require_finite(target, end), lambda: None
            )
            new, old = approximating.assessed(target, outcome, seed), state.best
            is_better = (state.number == 0) | (new.quality.elbo > old.quality.elbo)
            best = executor.cond(is_better, lambda: new, lambda: old)
            best = best._replace(num_gradients=old.num_gradients + new.num_gradients)

            def in_new_units() -> Attempts:
                positions, scales, spent = read(call(_around, (num_paths,), target, end, seed))
                goes_on = units.are_mistaken(state.origins.units[-1], scales)
                counted = best._replace(num_gradients=best.num_gradients + spent)
                return state.followed_by(counted, positions, scales, goes_on)

            ended = state._replace(best=best, goes_on=np.False_)
            return executor.cond(is_better & new.quality.is_poor, in_new_units, lambda: ended)

        number: Any = jax.ShapeDtypeStruct((), jnp.result_type(float))
        types = run.types[0]._replace(quality=psis.Quality(number, number, number, number))
        return best_attempt(attempt, starts, types)

    return approximating.method(
        model, check, fit, "No path found a usable Gaussian. Use inference.vi."
    )


@record("stretched")
class Stretched(NamedTuple):
    """Independent normals, stretched by `tril` within the span of an orthonormal `basis`."""

    loc: jax.Array
    scale: jax.Array
    basis: jax.Array
    tril: jax.Array

    @property
    def noise_size(self) -> int:
        return len(self.loc)

    def _log_volume(self) -> jax.Array:
        return jnp.log(self.scale).sum() + log_determinant(self.tril)

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        within = noise @ self.basis
        offset = noise + (within @ self.tril.T - within) @ self.basis.T
        return self.loc + self.scale * offset, log_standard_normal(noise) - self._log_volume()

    def log_prob(self, x: jax.Array) -> jax.Array:
        z = (x - self.loc) / self.scale
        within = z @ self.basis
        z += (solve_triangular(self.tril, within.T, lower=True).T - within) @ self.basis.T
        return log_standard_normal(z) - self._log_volume()


class _History(NamedTuple):
    """The latest moves and the falls in the gradient, oldest first, with zeros for none yet."""

    moves: jax.Array
    falls: jax.Array
    diagonal: jax.Array

    def extended(self, old: Point, new: Point, unit: jax.Array) -> "_History":
        """Returns the history with the move from `old` to `new`, if its curvature is usable."""
        s, y, alpha = new.position - old.position, old.gradient - new.gradient, self.diagonal
        a, b, c = (alpha * y**2).sum(), s @ y, (s**2 / alpha).sum()
        diagonal = b / (a / alpha + y**2 - a / c * (s / alpha) ** 2)
        grown = _History(jnp.vstack([self.moves[1:], s]), jnp.vstack([self.falls[1:], y]), diagonal)
        is_usable = (b > 0) & (((unit * y) ** 2).sum() <= 1e12 * b)
        return select(is_usable & (diagonal > 0).all(), grown, self)

    def gaussian(self, point: Point) -> Stretched:
        """Returns the Gaussian whose mean is a quasi-Newton step from `point`.

        Its covariance is the inverse Hessian that BFGS makes from the diagonal and the pairs.
        """
        scale = jnp.sqrt(self.diagonal)
        moves, falls = self.moves / scale, self.falls * scale
        basis, _ = jnp.linalg.qr(jnp.vstack([falls[::-1], moves[::-1]]).T)

        def update(root: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            # Updating a square root keeps the covariance positive in float32.
            s, y = pair
            b, pulled = s @ y, y @ root
            new = root - jnp.outer(s, pulled / b)
            return jnp.where(b > 0, modes.triangular(jnp.c_[new, s / jnp.sqrt(b)]), root), None

        tril, _ = lax.scan(update, jnp.eye(basis.shape[1]), (moves @ basis, falls @ basis))
        slope = scale * point.gradient
        within = slope @ basis
        step = slope + basis @ (tril @ (within @ tril) - within)
        return Stretched(point.position + scale * step, scale, basis, tril)


def _one_path(length: int, target: Target, origin: Origins, seed: jax.Array) -> tuple:
    """Returns a path's highest ELBO, the Gaussian that had it, its end, and the gradients used."""
    z = noise.normal_rows(noise.derive(seed, 1), _ELBO_DRAWS, target.size)

    def step(state: Any) -> Any:
        old, history, best = state
        lbfgs = modes.lbfgs_step(target.log_density, old)
        history = history.extended(old.point, lbfgs.point, origin.units)
        q = history.gaussian(lbfgs.point)
        x, log_q = q.draw(z)
        elbo = (map_in_batches(target.log_density, x) - log_q).mean()
        return lbfgs, history, select(elbo > best[0], (elbo, q), best)

    lbfgs = modes.lbfgs_init(target.log_density, *origin)
    none = jnp.zeros((length, target.size))
    history = _History(none, none, origin.units**2)
    rank = min(2 * length, target.size)
    first = Stretched(none[0], origin.units, jnp.eye(target.size, rank), jnp.eye(rank))
    start = (lbfgs, history, (jnp.full((), -jnp.inf), first))
    lbfgs, _, best = lax.while_loop(lambda state: state[0].is_running, step, start)
    return *best, lbfgs.point, lbfgs.num_gradients


def _around(
    count: int, target: Target, end: Point, seed: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns starts around the end of a path, the scales there, and the gradients they took."""
    mode = modes.describe(False, target, end, seed)
    z = noise.normal_rows(noise.derive(seed, 0), count, target.size)
    starts = mode.diagonal.draw(_DEVIATIONS_AWAY * z)[0]
    return starts, mode.diagonal.scale, mode.num_gradients


def _run(
    length: int, target: Target, starts: Origins, seed: jax.Array
) -> tuple[approximating.Outcome, Point]:
    """Returns the mixture of all the paths, and the highest end. `length` is that of a history."""
    num_paths = len(starts.positions)
    seeds = jax.vmap(noise.derive, (None, 0))(seed, jnp.arange(num_paths) + 2)
    elbos, paths, ends, counts = lax.map(
        lambda row: _one_path(length, target, *row), (starts, seeds)
    )
    z = noise.normal_rows(noise.derive(seed, 1), _DRAWS_FOR_WEIGHTS, target.size)
    x = jax.vmap(lambda one: one.draw(z)[0])(paths).reshape(-1, target.size)
    log_q = Mixture(paths, jnp.zeros(num_paths)).log_prob(x)
    log_weights, _ = psis.smooth(map_in_batches(target.log_density, x) - log_q)
    mixture = Mixture(paths, jax.nn.logsumexp(log_weights.reshape(num_paths, -1), axis=1))
    highest = jnp.nan_to_num(ends.log_density, nan=-jnp.inf).argmax()
    outcome = approximating.Outcome(mixture, -elbos, jnp.isfinite(elbos).any(), counts.sum())
    return outcome, take(ends, highest)
