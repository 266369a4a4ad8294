"""Moves a population by a kernel that is tuned from the population, until it has mixed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logit
from jax.sharding import Mesh

from probprim import Target

from ..adaptation import metric
from ..adaptation.step_size import acceptance_error
from ..adaptation.tuning import Info, Tuning
from ..kernels.kernel import Kernel, gradient_at, log_density_at, refreshed
from ..runtime import machine, noise
from ..runtime.arrays import take

MOST_MOVES = 500
UNCOUNTED = -1  # The gradients of a kernel that does not report them.
# The correlation with where it began, under which a quantity has mixed.
_MIXED = 0.25
# Diffusion doubles a squared distance in twice the time. Within a mode, it levels off.
_LEVELLED, _FEWEST_TO_LEVEL = 1.25, 4
# A quarter of the period of a standard normal, after which its position is independent.
_DURATION = 1.6
_LONGEST_SHARED, _LONGEST_OWN = 32, 127
_DENSE_ROWS = 512


def first_tuning(kernel: Kernel, size: int) -> Tuning:
    step_size = 1.0 if kernel.target_acceptance is None else size**-0.25
    unit = metric.diagonal(jnp.ones(size))
    return Tuning(jnp.full((), step_size, float), unit, jnp.int32(_LONGEST_OWN))


def retuned(kernel: Kernel, step_size: jax.Array, info: Info) -> jax.Array:
    """A population measures its acceptance rate so well that this can be nearly a Newton step."""
    if (errors := acceptance_error(kernel.target_acceptance, info)) is None:
        return step_size
    wanted: Any = kernel.target_acceptance
    error = logit(jnp.clip(wanted - errors.mean(), 0.01, 0.99)) - logit(wanted)
    return jnp.minimum(step_size * jnp.exp(jnp.clip(0.35 * error, -1, 0.5)), 100.0)


class Moved(NamedTuple):
    states: Any
    step_size: jax.Array
    num_moves: jax.Array
    num_gradients: jax.Array
    has_mixed: jax.Array
    # After each move, 1 less each quantity's correlation with where it began.
    distances: jax.Array


def move(
    kernel: Kernel,
    num_moves: int | None,
    mesh: Mesh | None,
    seed: jax.Array,
    target: Target,
    positions: jax.Array,
    states: Any,
    tuning: Tuning,
) -> tuple[Moved, Tuning]:
    """`num_moves` transitions of each particle, or if that is None, as many as it takes.

    `states` are those on the last target, for a kernel that has a `refresh`.
    """
    count, size = positions.shape
    limit = num_moves or MOST_MOVES
    # Made inside the loop, a particle's seed would be hashed again for each of its coordinates.
    own = machine.divide(mesh, noise.derive_many(seed, count))
    states = jax.vmap(lambda seed, *old: refreshed(kernel, _key(seed, jnp.int32(1)), target, *old))(
        own, positions, states
    )
    tuning = tuning._replace(metric=_fit_metric(kernel, target, states, tuning.metric))
    watched = _watched(kernel, target, states)
    standardise = _standardiser(watched)
    start = standardise(watched)
    variances = start.var(0)

    def one_move(old: Moved) -> Moved:
        number = old.num_moves + 1
        now = tuning._replace(step_size=old.step_size)
        transition = functools.partial(_transition, kernel, target, now, number)
        states, info = jax.vmap(transition)(own, old.states)
        squares = ((standardise(_watched(kernel, target, states)) - start) ** 2).mean(0)
        # What does not vary at all is the same in every particle, or they are all one particle.
        distance = jnp.where(variances > 0, squares / (2 * variances), squares > 0)
        distance = distance.at[-1].set(jnp.where(variances[-1] > 0, distance[-1], 1))
        halfway = old.distances[number // 2]
        has_levelled = (number >= _FEWEST_TO_LEVEL) & (distance < _LEVELLED * halfway)
        return Moved(
            machine.divide(mesh, states),
            retuned(kernel, old.step_size, info),
            number,
            old.num_gradients + jnp.asarray(info["n_steps"], int).sum()
            if "n_steps" in info
            else jnp.full((), UNCOUNTED, int),
            ((distance > 1 - _MIXED) | has_levelled).all(),
            old.distances.at[number].set(distance),
        )

    def is_running(moved: Moved) -> jax.Array:
        # Under vmap, a run that could not start comes here too, and must not hold up the rest.
        is_wanted = ((num_moves is not None) | ~moved.has_mixed) & jnp.isfinite(
            watched[:, -1]
        ).any()
        return is_wanted & (moved.num_moves < limit)

    has_gradients = kernel.cached(take(states, 0)) is not None
    spent = count if has_gradients else min(count, metric.most_rows(size, _DENSE_ROWS))
    counts = jnp.int32(0), jnp.full((), spent, int)
    none = jnp.zeros((limit + 1, size + 1))
    first = Moved(machine.divide(mesh, states), tuning.step_size, *counts, jnp.array(False), none)
    moved = lax.while_loop(is_running, one_move, first)
    return moved, tuning._replace(step_size=moved.step_size)


def _key(seed: jax.Array, number: jax.Array) -> jax.Array:
    return noise.key_of(noise.nth(seed, number))


def _transition(
    kernel: Kernel, target: Target, tuning: Tuning, number: jax.Array, seed: jax.Array, state: Any
) -> Any:
    key, typical = _key(seed, number + 1), tuning.step_size
    if kernel.target_acceptance is not None:
        # Some short steps free a particle from a narrow place, and no trajectory is periodic.
        tuning = tuning._replace(step_size=typical * (0.3 + 1.4 * noise.uniform(seed, number)))
    length = jnp.clip(jnp.round(_DURATION / typical), 1, _LONGEST_SHARED).astype(jnp.int32)
    return kernel.step(key, target, state, tuning._replace(num_steps=length))


def _fit_metric(
    kernel: Kernel, target: Target, states: Any, previous: metric.Metric
) -> metric.Metric:
    count, size = states.position.shape
    some = take(states, slice(None, None, -(-count // metric.most_rows(size, _DENSE_ROWS))))
    gradients = jax.vmap(lambda state: gradient_at(kernel, target, state))(some)
    rows = jnp.stack([some.position, jnp.nan_to_num(gradients, posinf=0, neginf=0)])
    return metric.fit(rows, jnp.int32(len(gradients)), previous)


def _watched(kernel: Kernel, target: Target, states: Any) -> jax.Array:
    """The coordinates, and the log density, on which the next weights depend."""
    log_densities = jax.vmap(lambda state: log_density_at(kernel, target, state))(states)
    return jnp.column_stack([states.position, log_densities])


def _standardiser(rows: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Its values are bounded, so that a few particles far out in a tail do not decide."""
    centre = rows.mean(0)
    spread = jnp.abs(rows - centre).mean(0) + jnp.finfo(rows.dtype).tiny
    return lambda rows: jnp.clip((rows - centre) / spread, -4, 4)
