"""Geweke's test: whether a kernel leaves the joint distribution of latents and data as it is.

A right kernel keeps the distribution of the latents given the data, and a fresh draw of the data
keeps theirs given the latents. A chain that alternates the two therefore stays in the joint
distribution (Geweke 2004). Here many independent chains start at exact draws, so the means of
bounded test functions along them are compared with those of fresh draws by a plain z-test. The
chains run three times: to find scales, to tune the step size, and for the test.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import probprim as pp
from probprim._util.errors import warn
from probprim._util.keys import as_key

from ..adaptation.metric import Metric
from ..adaptation.tuning import Tuning
from ..kernels.kernel import Kernel, has_random_state, init_state, refreshed, require_kernel
from ..particles import moves
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import read, take
from .joint import Joint
from .report import Verdict

# These sizes are round choices. A larger one costs time, and a smaller one weakens the test.
_TUNING_STEPS = 25  # The steps of the run that tunes the step size.
_FRESH_DRAWS = 4  # The independent draws with which each chain is compared.
_MAX_STEPS = 31  # The `max_steps` of the kernel's tuning, which limits a trajectory's length.
_STEPS_IN_A_ROW = 2  # The transitions on one data set. The second reads the state of the first.
# A chain whose first state is random is first run for this many times its length. It is a round
# choice too: less could fail a right kernel that has not reached equilibrium.
_BURN_IN = 4
# A kernel that moves in a smaller share of its steps fails, since one that stands still keeps any
# distribution. It is a judgement: a higher share would fail right kernels that often reject.
_FEWEST_MOVES = 0.05
# By test function, what a negative and a positive difference say of the kernel's draws.
_SYMPTOMS = (("too low", "too high"), ("too narrow", "too wide"))


class _Setting(NamedTuple):
    """All that is fixed during a run of the chains.

    Attributes:
        number: Which of the three runs this is, so that each has its own random numbers.
        adapts: Whether the step size is tuned, from `step_size` on.
        scales: The metric's scale for each coordinate.
        centres: The centre of each quantity, for the test functions.
        spreads: The spread of each quantity, likewise.
    """

    number: Any
    num_steps: Any
    adapts: Any
    step_size: Any
    scales: Any
    centres: Any
    spreads: Any


class _Outcome(NamedTuple):
    """The result of one run. Each field but the step size has a row for each chain."""

    start: Any  # The first position.
    quantities: Any  # The quantities at that position.
    differences: Any  # The mean of each test function along the chain, less that of fresh draws.
    jumps: Any  # The share of steps that moved.
    step_size: Any
    is_stale: Any  # Whether `refresh` left something as it was that depends on the data.


def geweke(
    model: Callable,
    kernel: Kernel,
    *,
    num_chains: int = 2000,
    num_steps: int = 50,
    level: float = 0.01,
) -> Callable[..., Verdict]:
    """Returns the joint distribution test of a kernel (Geweke 2004), as a function `(key, *args)`.

    Each chain starts at a draw of the latents and data, and then alternates two steps of the kernel
    with fresh data and `Kernel.refresh`. If the kernel is right, it stays in that joint
    distribution, however slowly it mixes. The location and spread of every latent, deterministic
    value and the log likelihood are compared with those of independent draws. The report has
    `.passed` and `.p_values`.

    A state that `init` draws, as a pseudo-marginal kernel's is, does not start in equilibrium, and
    fresh data would disturb it. Such chains keep their data, and first run four times as long.

    Args:
        level: The chance, at most, that a right kernel fails.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> inference.geweke(model, inference.random_walk())(jax.random.key(0), 0.0).passed
    True
    """
    kernel = require_kernel(kernel)
    num_chains = arguments.count("num_chains", num_chains, least=100)
    num_steps = arguments.count("num_steps", num_steps)
    level = arguments.probability("level", level)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Verdict:
        joint, key = Joint("geweke", model, args, kwargs), as_key(key)
        size = jax.eval_shape(functools.partial(_fresh, joint), noise.seed_of(key))[0].size
        unit = functools.partial(np.ones, dtype=jnp.result_type(float))
        step_size = unit(()) * (1 if kernel.target_acceptance is None else size**-0.25)
        count = len(joint.labels)
        setting = _Setting(
            np.int32(0), np.int32(0), False, step_size, unit(size), 0 * unit(count), unit(count)
        )
        with machine.settings():
            program = executors.current().compile_closure(
                functools.partial(_run_chains, joint, kernel, num_chains, key), setting
            )
            # Other chains set the scales and the step size, so that neither depends on the state.
            pilot = read(program(setting))
            centres, spreads = _location_and_scale(pilot.quantities)
            scales = _location_and_scale(pilot.start)[1]
            setting = setting._replace(scales=scales, centres=centres, spreads=spreads)
            tuned = program(
                setting._replace(number=np.int32(1), num_steps=np.int32(_TUNING_STEPS), adapts=True)
            )
            setting = setting._replace(
                number=np.int32(2), num_steps=np.int32(num_steps), step_size=tuned.step_size
            )
            report = _judge(joint.labels, level, num_steps, read(program(setting)))
        warn(*report._warnings)
        return report

    return run


def _location_and_scale(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's centre and spread, by quantiles, since a prior may have no moments."""
    finite = np.nan_to_num(rows, posinf=0, neginf=0)
    low, middle, high = np.quantile(finite, [0.16, 0.5, 0.84], axis=0).astype(rows.dtype)
    return middle, np.where(high > low, (high - low) / 2, 1)


def _refreshed(joint: Joint, seed: jax.Array, kept: dict, x: Any) -> tuple[jax.Array, pp.Target]:
    """Draws the data and the latents that are not `kept`, and returns the point and its target.

    The latents in `kept` keep their part of `x`.
    """
    values, observed = joint.simulate(noise.key_of(noise.derive(seed, 0)), kept)
    target = joint.call(pp.unconstrain(observed, discrete="keep"))
    # The values do not fix an inactive latent's coordinates, or an angle's radius.
    fill = noise.normal(seed, target.size)
    fill = target.sample_prior(noise.key_of(noise.derive(seed, 3)), fill) if target.angles else fill
    for part in (target.slices[name] for name in kept):
        fill = fill.at[part].set(x[part])
    return target.unconstrain(values, fill=fill), target


def _fresh(joint: Joint, seed: jax.Array) -> tuple[jax.Array, dict, jax.Array]:
    """Returns an independent draw from the joint distribution: `x`, and what `_measured` gives."""
    x, target = _refreshed(joint, seed, {}, None)
    return x, *_measured(joint, target, x)


def _measured(joint: Joint, target: pp.Target, x: jax.Array) -> tuple[dict, jax.Array]:
    """Returns the latents at `x` that can be kept when the data are redrawn, and the quantities.

    A latent that depends on the data cannot be kept.
    """
    run = target.trace(x)
    kept = {name: value for name, value in run.values.items() if name not in joint.after_data}
    return kept, joint.quantities(run)


def _run_chains(
    joint: Joint, kernel: Kernel, count: int, key: jax.Array, setting: _Setting
) -> _Outcome:
    """Runs `count` chains that start at independent draws from the joint distribution."""
    seed, size = noise.derive(noise.seed_of(key), setting.number), len(setting.scales)
    # Not diagonal, so that a kernel which confuses the metric with its transpose is caught.
    slant = jnp.full((1, size), size**-0.5, float)
    metric = Metric(setting.scales, jnp.int32(1), None, jnp.full(1, 0.5, float), slant)

    def tests(quantities: jax.Array) -> jax.Array:
        """Returns two bounded functions of each quantity, to test its location and spread."""
        bounded = jnp.arctan((quantities - setting.centres) / (2 * setting.spreads))
        return jnp.stack([bounded, bounded**2], -2)

    seeds = noise.derive_many(noise.derive(seed, 0), _FRESH_DRAWS * count)
    draws = jax.vmap(functools.partial(_fresh, joint))(seeds)
    start, first_kept, quantities = jax.tree.map(lambda x: x[:count], draws)
    origins = (jax.vmap(noise.derive, (0, None))(seeds[:count], 4), first_kept, start)
    example = jax.eval_shape(lambda row: _refreshed(joint, *row)[1], take(origins, 0))
    _require_movable(kernel, example)
    keeps_data = has_random_state(kernel, example)
    # A latent that depends on the data is drawn with them, which only `init` can follow.
    keeps_state = keeps_data or (kernel.refresh is not None and not joint.after_data)

    def transition(step_size: jax.Array, seed: jax.Array, origin: tuple, state: Any) -> Any:
        x, target = _refreshed(joint, *origin)
        key = noise.key_of(noise.derive(seed, 1))
        if not keeps_state:
            state = init_state(kernel, key, target, x)
        elif kernel.refresh is not None:
            state = kernel.refresh(key, target, state)
        tuning = Tuning(step_size, metric, jnp.int32(_MAX_STEPS))

        def advance(old: Any, seed: jax.Array) -> tuple[Any, tuple]:
            new, info = kernel.step(noise.key_of(seed), target, old, tuning)
            return new, ((new.position != old.position).any(), info)

        keys = noise.derive_many(noise.derive(seed, 2), _STEPS_IN_A_ROW)
        state, (moved, info) = jax.lax.scan(advance, state, keys)
        # The quantities use the data that the steps saw: new data would hide a kernel's error.
        kept, quantities = _measured(joint, target, state.position)
        return (
            state.position,
            kept,
            state if keeps_state else None,
            tests(quantities),
            moved.mean(),
            take(info, 0),
        )

    def step(number: jax.Array, carry: Any) -> Any:
        x, kept, states, sums, jumps, step_size = carry
        seeds = noise.derive_many(noise.derive(seed, number + burn_in + 1), count)
        x, kept, states, values, moved, info = jax.vmap(transition, (None, 0, 0, 0))(
            step_size, seeds, origins if keeps_data else (seeds, kept, x), states
        )
        step_size = jnp.where(setting.adapts, moves.retuned(kernel, step_size, info), step_size)
        is_counted = number >= 0  # The steps of the burn-in have negative numbers.
        return x, kept, states, sums + is_counted * values, jumps + is_counted * moved, step_size

    begin = functools.partial(_first_state, joint, kernel)
    states, is_stale = jax.vmap(begin)(*origins) if keeps_state else (None, jnp.zeros(count, bool))
    expected = tests(draws[2]).reshape(_FRESH_DRAWS, count, 2, -1).mean(0)
    first = (
        start,
        first_kept,
        states,
        jnp.zeros_like(expected),
        jnp.zeros(count),
        setting.step_size,
    )
    length = setting.num_steps
    burn_in = jnp.where(setting.adapts, 0, _BURN_IN * keeps_data * length)
    *_, sums, jumps, step_size = jax.lax.fori_loop(-burn_in, length, step, first)
    return _Outcome(
        start, quantities, sums / length - expected, jumps / length, step_size, is_stale
    )


def _require_movable(kernel: Kernel, target: pp.Target) -> None:
    if target.discrete and kernel.discrete != "keep":
        raise pp.ModelError(
            f"site {target.discrete[0]!r} is a discrete latent, which this kernel cannot move.",
            target.sources[target.discrete[0]],
            "Test the kernel as a block of inference.gibbs.",
        )


def _first_state(
    joint: Joint, kernel: Kernel, seed: jax.Array, kept: dict, x: jax.Array
) -> tuple[Any, jax.Array]:
    """Returns a chain's first state, and whether the kernel's `refresh` leaves it stale.

    A state is stale if `refresh` overlooks a change of the data that `init` does not.
    """
    x, target = _refreshed(joint, seed, kept, x)
    key = noise.key_of(noise.derive(seed, 1))
    state = init_state(kernel, key, target, x)
    if kernel.refresh is None:
        return state, jnp.array(False)
    other = _refreshed(joint, noise.derive(seed, 2), kept, x)[1]
    renewed = (refreshed(kernel, key, one, x, state) for one in (target, other))
    leaves = zip(*map(jax.tree.leaves, (state, kernel.init(key, other, x), *renewed)))
    return state, jnp.array([jnp.any(a != b) & jnp.all(c == d) for a, b, c, d in leaves]).any()


def _judge(labels: list[str], level: float, num_steps: int, outcome: _Outcome) -> Verdict:
    """Returns the verdict of a z-test on the chains' mean differences.

    The chains are independent and start in equilibrium, so their means need no ESS.
    """
    is_nan = np.isnan(outcome.differences).any((1, 2))
    differences = outcome.differences[~is_nan].astype(float)
    faults, cautions = [], []
    if is_nan.mean() > 0.01:
        faults.append(
            f"{is_nan.sum():,} of the chains met NaN, from the kernel or from a prior so vague "
            "that its draws round to the edge of their support."
        )
    elif is_nan.any():
        cautions.append(f"{is_nan.sum()} of the chains met NaN, and were left out.")
    if outcome.is_stale.mean() > 0.25:
        faults.append("The kernel's refresh leaves a part of the state as it was for other data.")
    if outcome.jumps.mean() < _FEWEST_MOVES:
        faults.append(
            f"The kernel moved in {outcome.jumps.mean():.1%} of its steps, so the test shows "
            "nothing. Give it a target_acceptance, or test it on fewer data."
        )
    z = np.zeros(differences.shape[1:])
    if len(differences) > 1:
        # Rounding alone makes a constant quantity differ a little.
        z = differences.mean(0) / np.hypot(
            differences.std(0, ddof=1) / len(differences) ** 0.5, 1e-6
        )
    worst = zip(labels, abs(z).argmax(0), z.T)
    return Verdict(
        # Each quantity has two tests, and each test two tails.
        p_values=dict(zip(labels, np.minimum(4 * special.ndtr(-abs(z).max(0)), 1).tolist())),
        _level=level,
        _title=f"Geweke's test by {len(is_nan):,} chains of {num_steps:,} steps",
        _symptoms={name: _SYMPTOMS[which][int(both[which] > 0)] for name, which, both in worst},
        _faults=faults,
        _warnings=cautions,
    )
