"""Sequential Monte Carlo by adaptive tempering, from the prior to the posterior."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import probprim as pp
from probprim._util.errors import usage_error

from ..initialization.faults import explain_failure
from ..kernels.chees import chees
from ..kernels.kernel import Kernel, Tuning, require_kernel
from ..kernels.langevin import LangevinStep
from ..results import weights
from ..results.fit import Draws
from ..results.particles import Doubt, Particles, reviewed
from ..runtime import arguments, driver, noise
from ..runtime.progress import Progress
from ..sampling.plan import devices_of_data
from . import moves, prior

_MOST_STAGES = 1000
_FEWEST_EFFECTIVE = 20
_STATS = ("temperature", "ess", "step_size", "num_moves")


class _Plan(NamedTuple):
    kernel: Kernel
    num_particles: int
    num_moves: int | None
    target_ess: float
    mesh: Mesh | None

    def divided(self, tree: Any) -> Any:
        if self.mesh is None:
            return tree
        by_particle = NamedSharding(self.mesh, PartitionSpec(*self.mesh.axis_names))
        return jax.lax.with_sharding_constraint(tree, by_particle)


def smc(
    model: Callable,
    *,
    num_particles: int,
    kernel: Kernel | None = None,
    num_moves: int | None = None,
    target_ess: float = 0.5,
    progress: bool | None = None,
    check: bool = True,
    devices: Sequence[Any] | None = None,
) -> Callable[..., Particles]:
    """Tempered SMC (Del Moral, Doucet and Jasra 2006), as a pure function `(key, *args)`.

    Particles are drawn from the prior, which must be proper. Each stage raises the power of the
    likelihood, resamples them, and moves them by a kernel whose metric and step size they set.

    Args:
        kernel: Any `Kernel`. By default, HMC in which all particles take the same number of steps.
        num_moves: Transitions in each stage. By default, as many as the particles need to mix.
        target_ess: The share of the particles that stay effective in a stage.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        devices: Divide the particles equally between these JAX devices.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> particles = inference.smc(model, num_particles=4000)(jax.random.key(0), 2.0)
    >>> round(float(particles.log_evidence)), round(particles.summary()["m"]["mean"])
    (-2, 1)
    """
    make_target = pp.unconstrain(prior.drawable(model, "smc"), discrete="keep")
    make_summed = pp.unconstrain(prior.drawable(pp.marginalize(model), "smc"))
    plan = _Plan(
        # Short steps cost no more here, since fewer moves are needed, and they reach narrow places.
        chees(target_acceptance=0.9) if kernel is None else require_kernel(kernel),
        arguments.count("num_particles", num_particles, least=2),
        None if num_moves is None else arguments.count("num_moves", num_moves),
        arguments.probability("target_ess", target_ess),
        None if devices is None else Mesh(np.array(arguments.devices(devices)), ("particles",)),
    )
    if isinstance(plan.kernel.step, LangevinStep):
        raise usage_error(
            "sgld and sghmc are not exact, so they cannot move particles.", "Use mala(), say."
        )
    # Unequal shares can crash XLA's partitioner.
    if plan.mesh is not None and (extra := num_particles % plan.mesh.size):
        raise usage_error(
            f"{num_particles:,} particles do not divide equally between {plan.mesh.size} devices.",
            f"Use num_particles={num_particles - extra + plan.mesh.size}.",
        )

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Particles:
        key = arguments.random_key(key)
        with driver.full_precision():
            target = make_target(*args, **kwargs)
            if target.discrete:
                target = make_summed(*args, **kwargs)
            arguments.require_latents(target)
            begin, advance, finish = _programs(plan, target, key)
            if check:  # By now they are compiling in the background.
                target.check()
            ready, cloud = begin(target, key)
            if not driver.on_host():
                cloud = jax.lax.while_loop(_goes_on, functools.partial(advance, ready), cloud)
                return finish(target, cloud)
            if not int(cloud.num_possible):
                raise explain_failure(target, np.asarray(cloud.positions), False, "smc")
            cloud, was_interrupted = _temper(functools.partial(advance, ready), cloud, progress)
            found = _cut_short(finish, target, cloud) if was_interrupted else finish(target, cloud)
        stats = {name: np.asarray(x)[: int(cloud.stage)] for name, x in found.stats.items()}
        return reviewed(dataclasses.replace(found, stats=jax.device_put(stats)))

    return run


def _temper(advance: Callable, cloud: "_Cloud", shown: bool | None) -> tuple["_Cloud", bool]:
    """The last whole stage, and whether an interrupt ended the run there."""
    try:
        # BLAS's own threads would spin on the cores after each fit of the metric.
        with Progress(0, 100, shown, None) as bar, driver.blas().limit(limits=1):
            while _goes_on(cloud):
                cloud = driver.interruptibly(advance, cloud)
                power = float(cloud.temperature)
                bar.report(int(100 * power), f"stage {int(cloud.stage)}, power {power:.2g}")
    except KeyboardInterrupt:
        return cloud, True
    return cloud, False


def _cut_short(finish: Callable, target: pp.Target, cloud: "_Cloud") -> Particles:
    """The particles so far, weighted by the rest of the likelihood."""
    power = np.asarray(cloud.temperature)
    found = finish(target, cloud._replace(temperature=jax.device_put(np.ones_like(power))))
    log_weights, gain = weights.reweigh(found.log_weights, (1 - power) * cloud.log_likelihoods)
    text = (
        "The run was interrupted when the power of the likelihood was {:.3g}. Weights make up the "
        "rest, so look at the effective number of particles before you trust them."
    )
    return dataclasses.replace(
        found,
        log_weights=log_weights,
        log_evidence=found.log_evidence + gain,
        _doubts=(Doubt(np.array(True), power, text), *found._doubts),
    )


def _programs(plan: _Plan, target: pp.Target, key: jax.Array) -> Sequence[Callable]:
    if plan.mesh is not None or devices_of_data(target) or not driver.on_host():
        return [driver.spread(fun, (plan,), plan.mesh) for fun in (_begin, _advance, _finish)]
    begin = driver.Prepared(_begin, (plan,), (target, key), hot=True)
    advance = driver.Prepared(_advance, (plan,), begin.types, hot=True)
    return begin, advance, driver.Prepared(_finish, (plan,), (target, begin.types[1]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tempered:
    """A `Target` whose likelihood is raised to a power."""

    target: pp.Target
    power: jax.Array

    def log_density(self, x: jax.Array) -> jax.Array:
        # Only the whole density has had its work on the data done beforehand.
        return (1 - self.power) * self.target.log_prior(x) + self.power * self.target.log_density(x)

    def log_likelihood(self, x: jax.Array) -> jax.Array:
        return self.power * (self.target.log_density(x) - self.target.log_prior(x))

    def precompute(self, **options: Any) -> "Tempered":
        return Tempered(self.target.precompute(**options), self.power)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.target, name)


class _Cloud(NamedTuple):
    """Equally weighted particles, between two stages."""

    seed: jax.Array
    stage: jax.Array
    temperature: jax.Array
    positions: jax.Array
    log_likelihoods: jax.Array
    log_evidence: jax.Array
    tuning: Tuning
    stats: jax.Array
    num_gradients: jax.Array
    num_unmixed: jax.Array
    # Of the draws from the prior: those with some likelihood, and those with an undefined one.
    num_possible: jax.Array
    num_invalid: jax.Array


def _log_likelihoods(target: pp.Target, positions: jax.Array) -> jax.Array:
    return jax.vmap(Tempered(target, jnp.ones(())).log_likelihood)(positions)


def _begin(plan: _Plan, target: pp.Target, key: jax.Array) -> tuple[pp.Target, _Cloud]:
    def draw(seed: jax.Array) -> jax.Array:
        normal = noise.normal(seed, target.size)
        x = target.sample_prior(noise.key_of(noise.derive(seed, 0)), normal)
        return prior.with_pseudo_prior(target, x, normal)

    seed, zero, ready = noise.seed_of(key), jnp.zeros((), int), target.precompute()
    seeds = plan.divided(moves.seeds(noise.derive(seed, 0), plan.num_particles))
    positions = jax.vmap(draw)(seeds)
    found = _log_likelihoods(ready, positions)
    return ready, _Cloud(
        seed=noise.derive(seed, 1),
        stage=zero,
        temperature=jnp.zeros(()),
        positions=positions,
        log_likelihoods=weights.usable(found),
        log_evidence=jnp.zeros(()),
        tuning=moves.first_tuning(plan.kernel, target.size),
        stats=jnp.full((_MOST_STAGES, len(_STATS)), jnp.nan, float),
        num_gradients=zero,
        num_unmixed=zero,
        num_possible=jnp.isfinite(found).sum(),
        num_invalid=(~(found < jnp.inf)).sum(),
    )


def _goes_on(cloud: _Cloud) -> Any:
    power, stage, alive = map(driver.read, (cloud.temperature, cloud.stage, cloud.num_possible))
    return (power < 1) & (stage < _MOST_STAGES) & (alive > 0)


def _advance(plan: _Plan, target: pp.Target, cloud: _Cloud) -> _Cloud:
    count, seed, left = plan.num_particles, noise.derive(cloud.seed, cloud.stage), cloud.temperature
    # No step is small enough to save a particle whose likelihood is zero.
    wanted = plan.target_ess * jnp.isfinite(cloud.log_likelihoods).sum()
    step = weights.temperature_step(cloud.log_likelihoods, 1 - left, wanted)
    power = jnp.where(step == 1 - left, 1.0, left + step)
    log_weights, _ = weights.reweigh(weights.equal(count), step * cloud.log_likelihoods)
    parents = weights.systematic(noise.uniform(seed, 0), log_weights, count)
    moved, tuning = moves.move(
        plan.kernel,
        plan.num_moves,
        plan.divided,
        seed,
        Tempered(target, power),
        plan.divided(cloud.positions[parents]),
        cloud.tuning,
    )
    row = jnp.array([power, weights.effective_size(log_weights), moved.step_size, moved.num_moves])
    found = weights.usable(_log_likelihoods(target, moved.states.position))
    return cloud._replace(
        stage=cloud.stage + 1,
        temperature=power,
        positions=moved.states.position,
        log_likelihoods=found,
        log_evidence=cloud.log_evidence
        + weights.bridge(step * cloud.log_likelihoods, step * found),
        tuning=tuning,
        stats=cloud.stats.at[cloud.stage].set(row),
        num_gradients=cloud.num_gradients + moved.num_gradients,
        num_unmixed=cloud.num_unmixed + ~moved.has_mixed,
    )


def _finish(plan: _Plan, target: pp.Target, cloud: _Cloud) -> Particles:
    # No error can be raised from inside a trace, so a run that did not end must look like one.
    has_ended = cloud.temperature == 1
    positions = plan.divided(jnp.where(has_ended, cloud.positions, jnp.nan))
    samples, active = jax.vmap(lambda x: Draws.of(target.trace(x)))(positions)
    stats = dict(zip(_STATS, cloud.stats.T))
    return Particles(
        samples,
        weights.equal(plan.num_particles),
        jnp.where(has_ended, cloud.log_evidence, jnp.nan),
        active,
        stats,
        cloud.num_gradients,
        _doubts(plan, cloud, jnp.nanmin(stats["ess"])),
        tuple(target.sources),
    )


def _doubts(plan: _Plan, cloud: _Cloud, smallest_ess: jax.Array) -> tuple[Doubt, ...]:
    remedy = (
        "Leave num_moves out, or raise it."
        if plan.num_moves
        else f"Try a kernel that uses gradients, a non-centred model, or num_moves above "
        f"{moves.MOST_MOVES}."
    )
    return (
        Doubt(
            cloud.temperature != 1,
            cloud.temperature,
            "The power of the likelihood got no further than {:.3g}, so the results are NaN. "
            "Check that the prior can explain the data, or lower target_ess.",
        ),
        Doubt(
            cloud.num_invalid > 0,
            cloud.num_invalid,
            "The density is NaN or infinite at {} of the draws from the prior, which were given "
            "no weight. Use a less vague prior, or look for a root or log that a latent can spoil.",
        ),
        Doubt(
            smallest_ess < _FEWEST_EFFECTIVE,
            smallest_ess,
            "Only {:.0f} particles were effective in one stage. Use more, or a prior that puts "
            "more of them where the data are possible.",
        ),
        Doubt(
            cloud.num_unmixed > 0,
            cloud.num_unmixed,
            "The particles did not mix in {} of the stages, so the draws and the evidence may be "
            "biased. " + remedy,
        ),
    )
