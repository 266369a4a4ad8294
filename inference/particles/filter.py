"""The particle filter, along the steps of a model's own `scan`.

At each step, every particle draws that step's latents and is weighted by its observations (Gordon,
Salmond and Smith 1993). When too few are effective, they are resampled in proportion to their
weights. The product of the steps' weighted mean likelihoods is an unbiased estimate of the
evidence. Each step records only its draws and each particle's parent, and a pass backwards joins
those into trajectories. Resampling has no derivative, so each child's log weight takes the
derivative of its parent's, with a value of zero (Ścibior and Wood 2021).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import probprim as pp
from probprim._util import compat
from probprim._util.errors import usage_error
from probprim._util.keys import as_key

from ..results import weights
from ..results.fitted import Draws
from ..results.particles import DeferredWarning, Particles, warnings_of, with_labels
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import barrier, take
from ..runtime.derivatives import may_vary
from . import prior
from .proposals import is_discrete_latent, propose, require_fitting, slope_of

# The filter warns that the evidence is unreliable if some step has fewer effective particles than
# the first, and that the trajectories have collapsed if they have fewer ancestors than the second.
# Both are judgements: higher values warn of sound runs, and lower ones miss bad runs.
_FEWEST_EFFECTIVE = 5
_FEWEST_ANCESTORS = 30


def particle_filter(
    model: Callable, *, num_particles: int, check: bool = True, proposal: Callable | None = None
) -> Callable[..., Particles]:
    """Returns a particle filter (Gordon, Salmond and Smith 1993), as a function `(key, *args)`.

    The steps are those of the model's `lax.scan`. Latents, discrete ones too, are drawn from their
    own distributions, and observations and factors weigh them. The particles are resampled when
    their effective number is under half. The result holds whole trajectories, and the exponential
    of its `log_evidence` is unbiased. So is that exponential's gradient by whatever the model
    reads (Ścibior and Wood 2021).

    Args:
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        proposal: A model of the same arguments, with a scan of the same length, that draws some or
            all of the latents in the model's stead (Doucet, Godsill and Andrieu 2000).

    >>> def model(ys):
    ...     def step(x, y):
    ...         x = pp.sample("x", dist.Normal(x))
    ...         return x, pp.sample("y", dist.Normal(x), obs=y)
    ...     jax.lax.scan(step, 0.0, ys)
    >>> run = inference.particle_filter(model, num_particles=1000)
    >>> particles = run(jax.random.key(0), [0.5, 1.0, 2.0])
    >>> particles.samples["x"].shape, round(float(particles.log_evidence))
    ((1000, 3), -5)
    """
    cut = pp.steps(prior.drawable(model, "particle_filter"))
    cut_proposal = proposal and pp.steps(prior.drawable(proposal, "particle_filter"))
    count = arguments.count("num_particles", num_particles)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Particles:
        key, executor = as_key(key), executors.current(vectorised=True)
        with machine.settings():
            steps, frozen = cut(*args, **kwargs), pp.freeze(model)(*args, **kwargs)
            if check:
                pp.check(frozen)()
            guide = cut_proposal and cut_proposal(*args, **kwargs)
            if guide and (guide.length, guide.reverse) != (steps.length, steps.reverse):
                raise usage_error(
                    f"the model has {steps!r}, and the proposal {guide!r}.",
                    "Scan the proposal over the same data, in the same direction.",
                )
            if proposal:
                require_fitting(frozen, functools.partial(proposal, *args, **kwargs), check)
            static = (count, bool(may_vary((steps, guide))))
            particles = with_labels(
                executor.call(_filter, static, steps, guide, key), frozen.labels
            )
        executor.warn(lambda: warnings_of(particles, in_summary=False))
        return particles

    return run


class _Tally(NamedTuple):
    """The normalised log weights, the log evidence so far, and a count of invalid likelihoods."""

    log_weights: jax.Array
    log_evidence: jax.Array
    num_invalid: jax.Array

    def weighed(self, log_likelihoods: jax.Array) -> tuple["_Tally", jax.Array]:
        """Returns the tally with these likelihoods, and the effective number of particles.

        That number is 0 if all the particles are impossible.
        """
        log_weights, gain = weights.reweigh(self.log_weights, weights.usable(log_likelihoods))
        is_invalid = ~(log_likelihoods < jnp.inf) & (self.log_weights > -jnp.inf)
        tally = _Tally(log_weights, self.log_evidence + gain, self.num_invalid + is_invalid.sum())
        # These weights sum to one, which spares two of the passes of `weights.effective_size`.
        return tally, jnp.where(gain > -jnp.inf, 1 / jnp.exp(2 * log_weights).sum(), 0.0)


def _filter(
    count: int, has_gradient: bool, steps: pp.Steps, guide: pp.Steps | None, key: jax.Array
) -> Particles:
    """Runs the filter with `count` particles. `guide` has the proposal's steps, if there is one.

    The model runs in three parts: before the scan, each step, and after the scan. `has_gradient`
    says whether the result might be differentiated, in which case the weights carry the draws'
    scores.

    A particle's carry, inputs and outputs are pairs: the model's, and the proposal's or None. So is
    `later`, which holds what the first part leaves for the last. `origins` gives each particle's
    ancestor among the first particles, by which its inputs and its `later` are looked up.
    """
    first_seed, step_seed, last_seed, offset_seed = (
        noise.derive(noise.seed_of(key), i) for i in range(4)
    )
    everyone = jnp.arange(count, dtype=jnp.int32)
    # Tracing fills these in: the sites in program order, and for each part of the model, which
    # of its outputs differ between particles.
    order, varies = {}, {}

    def simulate(part: Callable, seed: jax.Array, *pairs: tuple) -> tuple[Any, Draws, jax.Array]:
        """Runs one part of the model for each particle, and returns outputs, draws and log weights.

        `part(steps, *args)` is a model, and each of `pairs` has one of its arguments.
        """

        def one(seed: jax.Array, *pairs: tuple) -> Any:
            model = functools.partial(part, steps, *(pair[0] for pair in pairs))
            proposal = None
            if guide is not None:
                proposal = functools.partial(part, guide, *(pair[1] for pair in pairs))
            sites = pp.graph(model)().sites
            order.update(sites)
            # JAX draws a Poisson count only from its default generator, which is far slower.
            has_counts = any(map(is_discrete_latent, sites.values()))
            key = (noise.key_of if has_counts else noise.cheap_key)(seed)
            run, output, log_weight = propose(model, proposal, key, has_gradient)
            varies[part] = jax.tree.map(compat.is_batched, (run.output, output))
            return (run.output, output), Draws.of(run), log_weight

        # Fused with the draws, the seeds would stop XLA from vectorising them.
        return jax.vmap(one)(barrier(jax.vmap(noise.nth, (None, 0))(seed, everyone)), *pairs)

    starts, first, log_likelihoods = simulate(pp.Steps.before, first_seed)
    carry, inputs, later = zip(*(one or (None,) * 3 for one in starts))
    # The inputs are mostly data, of which all the particles can share one copy.
    is_own = tuple(one and one[1] for one in varies[pp.Steps.before])
    inputs = jax.tree.map(lambda x, is_own: x if is_own else x[:1], inputs, is_own)
    tally = _Tally(weights.equal(count), jnp.zeros(()), jnp.zeros((), int))
    tally, first_size = tally.weighed(log_likelihoods)

    def advance(state: Any, t: jax.Array) -> Any:
        carry, origins, tally, size = state
        old, offset = tally.log_weights, noise.uniform(offset_seed, t)

        def resampled() -> tuple:
            parents = weights.systematic(offset, lax.stop_gradient(old), count)
            log_weights = weights.equal(count) + slope_of(old[parents])
            return parents, log_weights, *take((carry, origins), parents)

        parents, log_weights, carry, origins = lax.cond(
            size < count / 2, resampled, lambda: (everyone, old, carry, origins)
        )
        # The inputs are as long as the scan, so they stay where they are.
        row = jax.tree.map(lambda x: _of_particles(x[:, t], origins), inputs)
        ends, draws, log_likelihoods = simulate(
            lambda steps, *args: steps.step(*args, t), noise.derive(step_seed, t), carry, row
        )
        carry, output = zip(*(one or (None,) * 2 for one in ends))
        tally, size = tally._replace(log_weights=log_weights).weighed(log_likelihoods)
        return (carry, origins, tally, size), (parents, size, (output, draws))

    times = jnp.arange(steps.length, dtype=jnp.int32)
    (carry, origins, tally, _), (parents, sizes, history) = lax.scan(
        advance, (carry, everyone, tally, first_size), times, reverse=steps.reverse
    )
    # `lineages[t, i]` is the ancestor at step t of the last particle i.
    _, lineages = lax.scan(
        lambda at, up: (up[at], at), everyone, parents, reverse=not steps.reverse
    )
    outputs, middle = take(history, (times, lineages.T))
    later, first = take((later, first), origins)

    def finish(steps: pp.Steps, *args: Any) -> None:
        steps.after(*args)

    _, last, log_likelihoods = simulate(finish, last_seed, carry, later, outputs)
    tally, last_size = tally.weighed(log_likelihoods)
    # Resampling keeps the particles in order, so equal ancestors are neighbours.
    num_ancestors = 1 + (lineages[:, 1:] != lineages[:, :-1]).sum(1)
    return Particles(
        first.samples | middle.samples | last.samples,
        tally.log_weights,
        tally.log_evidence,
        first.active | middle.active | last.active,
        {"ess": sizes, "num_ancestors": num_ancestors},
        jnp.zeros((), int),
        _warnings(
            tally, jnp.minimum(first_size, last_size), sizes, num_ancestors.min(), bool(carry[0][1])
        ),
        tuple(order),
    )


def _of_particles(rows: jax.Array, origins: jax.Array) -> jax.Array:
    """Returns the row of each particle's first ancestor. A single row is shared by them all."""
    return rows[origins] if len(rows) > 1 else jnp.repeat(rows, len(origins), 0)


def _warnings(
    tally: _Tally, outer_size: jax.Array, sizes: jax.Array, fewest: jax.Array, has_static: bool
) -> tuple[DeferredWarning, ...]:
    """Returns the filter's warnings, each with the condition under which it is shown.

    Args:
        outer_size: The lesser effective number of particles, before the scan or after it.
        sizes: The effective number at each step.
        fewest: The least number of distinct ancestors at any step.
        has_static: Whether the steps read a latent that was drawn before the scan.
    """
    remedy = (
        "The latents drawn before the scan are never drawn again. Use more particles, or fix those "
        "latents and infer them by Metropolis-Hastings on the evidence."
        if has_static
        else "The early part of the trajectories is poorly known. Use more particles."
    )
    return (
        DeferredWarning(
            tally.num_invalid > 0,
            tally.num_invalid,
            "A particle's likelihood was NaN or infinite {} times, and was taken as zero. Look "
            "for a root, log or division that a latent can spoil.",
        ),
        DeferredWarning(
            sizes.min() == 0,
            sizes.argmin(),
            "No particle can explain the data at step {}, so the evidence is estimated as zero "
            "and the draws mean nothing. Check that step's data, or use more particles.",
        ),
        DeferredWarning(
            (sizes.min() > 0) & (sizes.min() < _FEWEST_EFFECTIVE),
            sizes.argmin(),
            f"Fewer than {_FEWEST_EFFECTIVE} particles were effective at step {{}}, so the "
            "evidence is unreliable. Use more particles, or look for an outlier there.",
        ),
        DeferredWarning(
            (outer_size < _FEWEST_EFFECTIVE) & (outer_size < sizes.min()),
            outer_size,
            "Observations outside the scan leave {:.1f} effective particles, so the result is "
            "unreliable. Observe each step's data inside the step, or use more particles.",
        ),
        DeferredWarning(
            fewest < _FEWEST_ANCESTORS,
            fewest,
            "All the trajectories descend from {} of the first particles. " + remedy,
            waits_for_summary=not has_static,
        ),
    )
