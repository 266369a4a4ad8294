"""Moves a population by a kernel that is tuned from the population, until it has mixed.

The metric is fitted to the particles once, and the step size follows their mean acceptance after
each move. Mixing is judged on each coordinate and on the log density. For a quantity in
equilibrium, its mean squared change over twice its variance is 1 less its correlation with where it
began, and that is called its distance here. The moves end when every distance is near 1, or has
stopped growing, as it does when the particles cannot leave their modes.
"""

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

# The most moves in a stage, unless the user sets their number. It is a round choice: fewer would
# leave slow kernels unmixed, and more would prolong a stage that never mixes.
MOST_MOVES = 500
# The count of gradients for a kernel that does not report them.
UNCOUNTED = -1
# A quantity has mixed when its correlation with where it began is below this. It is a judgement: a
# lower value costs moves, and a higher one leaves resampled copies alike.
_MIXED = 0.25
# Diffusion doubles a squared distance in twice the time, but within a mode the distance levels off.
# It has levelled if it grew by less than this factor over the latter half of the moves, of which
# there must be at least so many. Both are judgements: a factor near 2, or fewer moves, would take
# slow diffusion for mixing, and a factor near 1 would wait on noise.
_LEVELLED, _FEWEST_TO_LEVEL = 1.25, 4
# The duration of a trajectory: about pi / 2, a quarter of the period of a standard normal, after
# which its position is independent. A shorter one diffuses, and a longer one turns back.
_DURATION = 1.6
# The most steps in a trajectory whose length all the particles share, and in one whose length the
# kernel chooses for each particle, as NUTS does. The first is a round choice: fewer steps make
# small step sizes diffuse, and more make each move dear.
_LONGEST_SHARED, _LONGEST_OWN = 32, 127
# The most particles to which a dense metric is fitted. It is a round choice: fewer give a noisier
# metric, and more cost time, and a gradient each if the kernel keeps none.
_DENSE_ROWS = 512


def first_tuning(kernel: Kernel, size: int) -> Tuning:
    """Returns the tuning of the first stage, with a unit metric over `size` coordinates.

    A step size that adapts starts at `size ** -0.25`, which is how that of HMC scales.
    """
    step_size = 1.0 if kernel.target_acceptance is None else size**-0.25
    unit = metric.diagonal(jnp.ones(size))
    return Tuning(jnp.full((), step_size, float), unit, jnp.int32(_LONGEST_OWN))


def retuned(kernel: Kernel, step_size: jax.Array, info: Info) -> jax.Array:
    """Returns the step size, moved towards the kernel's target acceptance rate.

    A population measures its acceptance rate so well that this can be nearly a Newton step.
    """
    if (errors := acceptance_error(kernel.target_acceptance, info)) is None:
        return step_size
    wanted: Any = kernel.target_acceptance
    # The gain and the limits are judgements, which keep one odd move from ruining the step size.
    error = logit(jnp.clip(wanted - errors.mean(), 0.01, 0.99)) - logit(wanted)
    return jnp.minimum(step_size * jnp.exp(jnp.clip(0.35 * error, -1, 0.5)), 100.0)


class Moved(NamedTuple):
    """The particles after some moves, with what those moves cost and how far they went."""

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
    """Moves each particle `num_moves` times, or if that is None, until the population has mixed.

    `positions` has a row for each particle. `states` are the particles' states on the last target,
    for a kernel that has a `refresh`. Returns the moved particles, and the next stage's tuning.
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
        is_wanted = (num_moves is not None) | ~moved.has_mixed
        has_started = jnp.isfinite(watched[:, -1]).any()
        return is_wanted & has_started & (moved.num_moves < limit)

    has_gradients = kernel.cached(take(states, 0)) is not None
    spent = count if has_gradients else min(count, metric.most_rows(size, _DENSE_ROWS))
    counts = jnp.int32(0), jnp.full((), spent, int)
    blank = jnp.zeros((limit + 1, size + 1))
    first = Moved(machine.divide(mesh, states), tuning.step_size, *counts, jnp.array(False), blank)
    moved = lax.while_loop(is_running, one_move, first)
    return moved, tuning._replace(step_size=moved.step_size)


def _key(seed: jax.Array, number: jax.Array) -> jax.Array:
    return noise.key_of(noise.nth(seed, number))


def _transition(
    kernel: Kernel, target: Target, tuning: Tuning, number: jax.Array, seed: jax.Array, state: Any
) -> Any:
    """Takes one particle's move of this `number`, and returns its state and the kernel's info."""
    key, typical = _key(seed, number + 1), tuning.step_size
    if kernel.target_acceptance is not None:
        # Some short steps free a particle from a narrow place, and no trajectory is periodic.
        tuning = tuning._replace(step_size=typical * (0.3 + 1.4 * noise.uniform(seed, number)))
    length = jnp.clip(jnp.round(_DURATION / typical), 1, _LONGEST_SHARED).astype(jnp.int32)
    return kernel.step(key, target, state, tuning._replace(num_steps=length))


def _fit_metric(
    kernel: Kernel, target: Target, states: Any, previous: metric.Metric
) -> metric.Metric:
    """Fits a metric to the positions and gradients of evenly spaced particles."""
    count, size = states.position.shape
    some = take(states, slice(None, None, -(-count // metric.most_rows(size, _DENSE_ROWS))))
    gradients = jax.vmap(lambda state: gradient_at(kernel, target, state))(some)
    rows = jnp.stack([some.position, jnp.nan_to_num(gradients, posinf=0, neginf=0)])
    return metric.fit(rows, jnp.int32(len(gradients)), previous)


def _watched(kernel: Kernel, target: Target, states: Any) -> jax.Array:
    """Returns a row for each particle: its coordinates, and then its log density.

    The log density is watched because the next stage's weights depend on it.
    """
    log_densities = jax.vmap(lambda state: log_density_at(kernel, target, state))(states)
    return jnp.column_stack([states.position, log_densities])


def _standardiser(rows: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that centres and scales each column as in `rows`.

    Its values are bounded, so that a few particles far out in a tail do not decide.
    """
    centre = rows.mean(0)
    spread = jnp.abs(rows - centre).mean(0) + jnp.finfo(rows.dtype).tiny
    return lambda rows: jnp.clip((rows - centre) / spread, -4, 4)
