"""Sequential Monte Carlo by adaptive tempering, from the prior to the posterior.

The particles follow the densities prior * likelihood ** power, as the power rises from 0 to 1 (Del
Moral, Doucet and Jasra 2006). Each stage takes the largest step in the power that keeps a set share
of the particles effective. It weights them by the likelihood to that step, resamples them, and
moves them by a kernel that leaves the new density invariant. The evidence is the product of the
ratios of successive normalising constants, and each ratio is bridged between the particles before
and after its stage.
"""

import dataclasses
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import probprim as pp
from probprim._util import memory
from probprim._util.errors import usage_error
from probprim._util.keys import as_key
from probprim._util.shards import on_each_shard

from ..adaptation.tuning import Tuning
from ..initialization.anchors import NUM_ANCHORS
from ..initialization.coordinates import Coordinates, proposed
from ..initialization.starts import explain_failure
from ..kernels.chees import chees
from ..kernels.kernel import Kernel, fingerprint, init_state, require_kernel
from ..results import weights
from ..results.fitted import Draws
from ..results.particles import DeferredWarning, Particles, warnings_of, with_labels
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import read, take
from ..runtime.derivatives import refuse_derivative
from ..runtime.runner import Runner
from . import moves, prior

# A run gives up after this many stages, and its table of statistics has this many rows. It is a
# round choice: fewer would end slow but sound runs, and more would prolong hopeless ones.
_MOST_STAGES = 1000
# A stage with fewer effective particles than this gets a warning. It is a judgement: a higher value
# warns of sound runs with few particles, and a lower one misses a collapse.
_FEWEST_EFFECTIVE = 20
# The columns of `_Population.stats`, which has a row for each stage.
_STATS = ("temperature", "ess", "step_size", "num_moves")


class _Options(NamedTuple):
    """The options of a run, which are static arguments of its compiled programs."""

    kernel: Kernel
    num_particles: int
    num_moves: int | None
    target_ess: float
    mesh: Mesh | None
    fingerprint: Hashable = None  # The fingerprint of the user's kernel.
    # Whether the transports factor twice. The data decide that before the transports are traced.
    is_refined: bool = False


# The least memory that a particle needs for each coordinate: a position, a gradient and a momentum,
# before a move and after it, at 4 bytes each. A higher figure could refuse a run that would fit.
_BYTES_OF_A_COORDINATE = 24


def smc(
    model: Callable,
    *,
    num_particles: int,
    kernel: Kernel | None = None,
    num_moves: int | None = None,
    target_ess: float = 0.5,
    progress: bool | None = None,
    check: bool = True,
    devices: Sequence[jax.Device] | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Callable[..., Particles]:
    """Returns tempered SMC (Del Moral, Doucet and Jasra 2006), as a pure function `(key, *args)`.

    Particles are drawn from the prior, which must be proper. Each stage raises the power of the
    likelihood, resamples them, and moves them by a kernel whose metric and step size they set.

    Args:
        kernel: Any exact `Kernel`. By default, HMC with one number of steps for all particles.
        num_moves: Transitions in each stage. By default, as many as the particles need to mix.
        target_ess: The share of the particles that stay effective in a stage.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        devices: Divide the particles equally between these JAX devices.
        checkpoint: A file to which the particles are saved every 30 seconds, and at the end.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> particles = inference.smc(model, num_particles=4000)(jax.random.key(0), 2.0)
    >>> round(float(particles.log_evidence)), round(particles.summary()["m"]["mean"])
    (-2, 1)
    """
    make_target = pp.unconstrain(prior.drawable(model, "smc"), discrete="keep")
    make_summed = pp.unconstrain(prior.drawable(pp.marginalize(model), "smc"))
    options = _Options(
        # Short steps cost no more here, since fewer moves are needed, and they reach narrow places.
        chees(target_acceptance=0.9) if kernel is None else require_kernel(kernel),
        arguments.count("num_particles", num_particles, least=2),
        None if num_moves is None else arguments.count("num_moves", num_moves),
        arguments.probability("target_ess", target_ess),
        arguments.mesh(devices),
    )
    if not options.kernel.exact:
        raise usage_error(
            "this kernel, like sgld and sghmc, is not exact, so it cannot move particles.",
            "Use mala(), say.",
        )
    # Unequal shares can crash XLA's partitioner.
    mesh = options.mesh
    if mesh and (extra := num_particles % mesh.size):
        raise usage_error(
            f"{num_particles:,} particles do not divide equally between {mesh.size} devices.",
            f"Use num_particles={num_particles - extra + mesh.size}.",
        )

    @on_each_shard
    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Particles:
        key, runner = as_key(key), Runner(progress, checkpoint)
        with machine.settings(num_particles):
            target = make_target(*args, **kwargs)
            if target.discrete:
                target = make_summed(*args, **kwargs)
            arguments.require_latents(target)
            refuse_derivative(target, "smc")
            if check:
                target.check()
            moved = proposed(target, options.kernel.any_coordinates, may_collapse=False)
            current = options._replace(
                fingerprint=fingerprint(options.kernel, target),
                is_refined=Coordinates.of(moved).is_refined,
            )
            loop = _TemperingLoop(current, target, key)
            with machine.one_blas_thread():
                particles = runner.run([loop], key, (0, 100))
        runner.checkpoints.write(particles)
        runner.executor.warn(lambda: warnings_of(particles, in_summary=False))
        return particles

    return run


class _Population(NamedTuple):
    """Equally weighted particles, between two stages."""

    seed: jax.Array
    stage: jax.Array
    temperature: jax.Array
    positions: jax.Array
    states: Any  # The kernel's states if it has a `refresh`, and otherwise None.
    log_likelihoods: jax.Array
    log_evidence: jax.Array
    tuning: Tuning
    stats: jax.Array
    num_gradients: jax.Array
    num_unmixed: jax.Array  # The number of stages whose particles did not mix.
    # How many draws from the prior had a finite log likelihood, and how many had NaN or +inf.
    num_possible: jax.Array
    num_invalid: jax.Array


class _TemperingLoop:
    """A `Loop` of stages. Its progress is the power of the likelihood, in hundredths."""

    def __init__(self, options: _Options, target: pp.Target, key: jax.Array):
        is_sharded = machine.mesh_of_data(target) is not None
        executor = executors.current(vectorised=is_sharded, mesh=options.mesh)
        self._executor, self._target, self._ready = executor, target, target
        remedy = "Use fewer particles, or a model with fewer latents."
        memory.require(
            _BYTES_OF_A_COORDINATE * options.num_particles * target.size, "the particles", remedy
        )
        self._begin = executor.compile(_begin, (options,), (target, key), hot=True)
        self._advance = executor.compile(_advance, (options,), self._begin.types, True, state=1)
        self._finish = executor.compile(_finish, (options,), (target, self._begin.types[1]))

    def init(self, key: jax.Array) -> _Population:
        self._ready, population = self._begin(self._target, key)
        self._executor.require(
            population.num_possible,
            lambda: explain_failure(self._target, np.asarray(population.positions), False, "smc"),
        )
        return population

    def advance(self, population: _Population, num_steps: int | None) -> _Population:
        return self._executor.interruptibly(lambda x: self._advance(self._ready, x), population)

    def is_done(self, population: _Population) -> Any:
        power, stage, alive = read(
            (population.temperature, population.stage, population.num_possible)
        )
        return (power >= 1) | (stage >= _MOST_STAGES) | (alive == 0)

    def result(self, population: _Population) -> Particles:
        labels = self._target.model.labels
        if not self._executor.is_host:
            return with_labels(_counted(self._finish(self._target, population)), labels)
        is_done = self.is_done(population)
        particles = (
            self._finish(self._target, population) if is_done else self._cut_short(population)
        )
        particles = _counted(particles) if particles.num_gradients.item() < 0 else particles
        stats = take(read(particles.stats), slice(int(population.stage)))
        return with_labels(dataclasses.replace(particles, stats=jax.device_put(stats)), labels)

    def status(self, population: _Population) -> tuple[int, str]:
        power = float(population.temperature)
        return int(100 * power), f"stage {int(population.stage)}, power {power:.2g}"

    def _cut_short(self, population: _Population) -> Particles:
        """Returns an interrupted run's particles, weighted by the rest of the likelihood."""
        power = np.asarray(population.temperature)
        ended = population._replace(temperature=jax.device_put(np.ones_like(power)))
        particles = self._finish(self._target, ended)
        rest: Any = (1 - power) * population.log_likelihoods
        log_weights, gain = weights.reweigh(particles.log_weights, rest)
        text = (
            "The run was interrupted when the power of the likelihood was {:.3g}. Weights make up "
            "the rest, so look at the effective number of particles before you trust them."
        )
        return dataclasses.replace(
            particles,
            log_weights=log_weights,
            log_evidence=particles.log_evidence + gain,
            _warnings=(DeferredWarning(np.array(True), power, text), *particles._warnings),
        )


def _counted(particles: Particles) -> Particles:
    """Returns the particles with NaN for `num_gradients` if the kernel does not count them."""
    count = particles.num_gradients
    return dataclasses.replace(particles, num_gradients=jnp.where(count < 0, jnp.nan, count))


def _begin(options: _Options, target: pp.Target, key: jax.Array) -> tuple[pp.Target, _Population]:
    """Returns the precomputed target, and a first population that is drawn from the prior."""

    def draw(seed: jax.Array) -> jax.Array:
        normal = noise.normal(seed, target.size)
        return target.sample_prior(noise.key_of(noise.derive(seed, 0)), normal)

    def begin(seed: jax.Array, x: jax.Array) -> Any:
        return init_state(options.kernel, noise.key_of(noise.derive(seed, 1)), ready.temper(0), x)

    seed = noise.seed_of(key)
    zero = jnp.zeros((), int)
    ready = target.precompute()
    seeds = machine.divide(
        options.mesh, noise.derive_many(noise.derive(seed, 0), options.num_particles)
    )
    positions = jax.vmap(draw)(seeds)
    log_likelihoods = jax.vmap(ready.log_likelihood)(positions)
    return ready, _Population(
        seed=noise.derive(seed, 1),
        stage=zero,
        temperature=jnp.zeros(()),
        positions=positions,
        states=jax.vmap(begin)(seeds, positions) if options.kernel.refresh else None,
        log_likelihoods=weights.usable(log_likelihoods),
        log_evidence=jnp.zeros(()),
        tuning=moves.first_tuning(options.kernel, target.size),
        stats=jnp.full((_MOST_STAGES, len(_STATS)), jnp.nan, float),
        num_gradients=zero,
        num_unmixed=zero,
        num_possible=jnp.isfinite(log_likelihoods).sum(),
        num_invalid=(~(log_likelihoods < jnp.inf)).sum(),
    )


def _advance(options: _Options, target: pp.Target, population: _Population) -> _Population:
    """Runs one stage: raises the power, then weights, resamples and moves the particles."""
    count = options.num_particles
    seed = noise.derive(population.seed, population.stage)
    old_power = population.temperature
    # No step is small enough to save a particle whose likelihood is zero.
    wanted = options.target_ess * jnp.isfinite(population.log_likelihoods).sum()
    step = weights.temperature_step(population.log_likelihoods, 1 - old_power, wanted)
    power = jnp.where(step == 1 - old_power, 1.0, old_power + step)
    log_weights, _ = weights.reweigh(weights.equal(count), step * population.log_likelihoods)
    parents = weights.systematic(noise.uniform(seed, 0), log_weights, count)
    positions, states = machine.divide(
        options.mesh, take((population.positions, population.states), parents)
    )
    tempered = _in_best_coordinates(options, target.temper(power), positions)
    moved, tuning = moves.move(
        options.kernel,
        options.num_moves,
        options.mesh,
        seed,
        tempered,
        jax.vmap(tempered.locate)(positions),
        states,
        population.tuning,
    )
    positions = jax.vmap(tempered.transport)(moved.states.position)[0]
    row = jnp.array([power, weights.effective_size(log_weights), moved.step_size, moved.num_moves])
    log_likelihoods = weights.usable(jax.vmap(target.log_likelihood)(positions))
    return population._replace(
        stage=population.stage + 1,
        temperature=power,
        positions=positions,
        states=moved.states if options.kernel.refresh else None,
        log_likelihoods=log_likelihoods,
        log_evidence=population.log_evidence
        + weights.bridge(step * population.log_likelihoods, step * log_likelihoods),
        tuning=tuning,
        stats=population.stats.at[population.stage].set(row),
        num_gradients=jnp.where(
            moved.num_gradients < 0, moves.UNCOUNTED, population.num_gradients + moved.num_gradients
        ),
        num_unmixed=population.num_unmixed + ~moved.has_mixed,
    )


def _in_best_coordinates(options: _Options, tempered: pp.Target, positions: jax.Array) -> pp.Target:
    """Returns the tempered target under a transport that is anchored at some of the particles.

    The transport is made for this stage's power, so it removes a hierarchy's funnel at every power.
    If the kernel or the model allows none, the target is returned as it is.
    """
    is_allowed = options.kernel.any_coordinates and not options.kernel.refresh
    moved = proposed(tempered, is_allowed, may_collapse=False, refine=options.is_refined)
    if moved is tempered:
        return tempered
    spread = positions[:: -(-len(positions) // NUM_ANCHORS)]
    return Coordinates.of(moved).at_draws(spread).anchored(moved).precompute()


def _finish(options: _Options, target: pp.Target, population: _Population) -> Particles:
    """Returns the population as `Particles`, which hold NaN if the power did not reach 1."""
    # No error can be raised from inside a trace, so a run that did not end must look like one.
    has_ended = population.temperature == 1
    positions = machine.divide(options.mesh, jnp.where(has_ended, population.positions, jnp.nan))
    samples, active = jax.vmap(lambda x: Draws.of(target.trace(x)))(positions)
    stats = dict(zip(_STATS, population.stats.T))
    return Particles(
        samples,
        weights.equal(options.num_particles),
        jnp.where(has_ended, population.log_evidence, jnp.nan),
        active,
        stats,
        population.num_gradients,
        _warnings(options, population, jnp.nanmin(stats["ess"])),
        tuple(target.sources),
    )


def _warnings(
    options: _Options, population: _Population, smallest_ess: jax.Array
) -> tuple[DeferredWarning, ...]:
    remedy = (
        "Leave num_moves out, or raise it."
        if options.num_moves
        else f"Try a kernel that uses gradients, a non-centred model, or num_moves above "
        f"{moves.MOST_MOVES}."
    )
    return (
        DeferredWarning(
            population.temperature != 1,
            population.temperature,
            "The power of the likelihood got no further than {:.3g}, so the results are NaN. "
            "Check that the prior can explain the data, or lower target_ess.",
        ),
        DeferredWarning(
            population.num_invalid > 0,
            population.num_invalid,
            "The density is NaN or infinite at {} of the draws from the prior, which were given "
            "no weight. Use a less vague prior, or look for a root or log that a latent can spoil.",
        ),
        DeferredWarning(
            smallest_ess < _FEWEST_EFFECTIVE,
            smallest_ess,
            "Only {:.0f} particles were effective in one stage. Use more, or a prior that puts "
            "more of them where the data are possible.",
        ),
        DeferredWarning(
            population.num_unmixed > 0,
            population.num_unmixed,
            "The particles did not mix in {} of the stages, so the draws and the evidence may be "
            "biased. " + remedy,
        ),
    )
