"""The bootstrap particle filter, along the steps of a model's own `scan`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.keys import as_key

from ..results import weights
from ..results.fitted import Draws
from ..results.particles import DeferredWarning, Particles, warnings_of, with_labels
from ..runtime import arguments, executors, machine, noise
from ..runtime.arrays import take
from . import prior

# With fewer effective particles than this at some step, the evidence is unreliable.
_FEWEST_EFFECTIVE = 5
_FEWEST_ANCESTORS = 30


def particle_filter(
    model: Callable, *, num_particles: int, check: bool = True
) -> Callable[..., Particles]:
    """The bootstrap filter (Gordon, Salmond and Smith 1993), as a function `(key, *args)`.

    The steps are those of the model's `lax.scan`. Latents, discrete ones too, are drawn from their
    own distributions, and observations and factors weigh them. The particles are resampled when
    their effective number is under half. The result holds whole trajectories, and the exponential
    of its `log_evidence` is unbiased.

    Args:
        check: Whether to run `pp.check` first. It does nothing when the data are traced.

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
    count = arguments.count("num_particles", num_particles)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Particles:
        key, executor = as_key(key), executors.current(vectorised=True)
        with machine.settings():
            steps, frozen = cut(*args, **kwargs), pp.freeze(model)(*args, **kwargs)
            if check:
                pp.check(frozen)()
            particles = with_labels(executor.call(_filter, (count,), steps, key), frozen.labels)
        executor.warn(lambda: warnings_of(particles, in_summary=False))
        return dataclasses.replace(
            particles, log_evidence=_without_gradient(particles.log_evidence)
        )

    return run


@jax.custom_jvp
def _without_gradient(log_evidence: jax.Array) -> jax.Array:
    return log_evidence


@_without_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise usage_error(
        "the evidence of particle_filter was differentiated, but resampling would bias that.",
        "Use it inside Metropolis-Hastings, or fit the whole model with inference.mcmc.",
    )


class _Tally(NamedTuple):
    log_weights: jax.Array
    log_evidence: jax.Array
    num_invalid: jax.Array

    def weighed(self, log_likelihoods: jax.Array) -> tuple["_Tally", jax.Array]:
        """Also returns the effective number of particles, which is 0 if all are impossible."""
        log_weights, gain = weights.reweigh(self.log_weights, weights.usable(log_likelihoods))
        is_invalid = ~(log_likelihoods < jnp.inf) & (self.log_weights > -jnp.inf)
        tally = _Tally(log_weights, self.log_evidence + gain, self.num_invalid + is_invalid.sum())
        return tally, jnp.where(gain > -jnp.inf, weights.effective_size(log_weights), 0.0)


def _filter(count: int, steps: pp.Steps, key: jax.Array) -> Particles:
    first_seed, step_seed, last_seed, offset_seed = (
        noise.derive(noise.seed_of(key), i) for i in range(4)
    )
    everyone, order = jnp.arange(count, dtype=jnp.int32), {}

    def simulate(part: Callable, seed: jax.Array, *args: Any) -> tuple[Any, Draws, jax.Array]:
        def one(index: jax.Array, *args: Any) -> Any:
            order.update(dict.fromkeys(pp.graph(part)(*args).sites))
            run = pp.trace(part)(noise.key_of(noise.derive(seed, index)), *args)
            return run.output, Draws.of(run), prior.log_likelihood(run)

        return jax.vmap(one)(everyone, *args)

    (carry, inputs, later), first, log_likelihoods = simulate(steps.before, first_seed)
    tally = _Tally(weights.equal(count), jnp.zeros(()), jnp.zeros((), int))
    tally, first_size = tally.weighed(log_likelihoods)

    def advance(state: Any, t: jax.Array) -> Any:
        carry, origins, tally = state
        old, offset = tally.log_weights, noise.uniform(offset_seed, t)
        parents, log_weights = lax.cond(
            weights.effective_size(old) < count / 2,
            lambda: (weights.systematic(offset, old, count), weights.equal(count)),
            lambda: (everyone, old),
        )
        carry, origins = take((carry, origins), parents)
        # The inputs are as long as the scan, so they stay where they are.
        row = take(inputs, (origins, t))
        (carry, output), draws, log_likelihoods = simulate(
            functools.partial(steps.step, t=t), noise.derive(step_seed, t), carry, row
        )
        tally, size = tally._replace(log_weights=log_weights).weighed(log_likelihoods)
        return (carry, origins, tally), (parents, size, (output, draws))

    times = jnp.arange(steps.length, dtype=jnp.int32)
    (carry, origins, tally), (parents, sizes, history) = lax.scan(
        advance, (carry, everyone, tally), times, reverse=steps.reverse
    )
    _, lineages = lax.scan(
        lambda at, up: (up[at], at), everyone, parents, reverse=not steps.reverse
    )
    outputs, middle = take(history, (times, lineages.T))
    later, first = take((later, first), origins)

    def finish(*args: Any) -> None:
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
            tally, jnp.minimum(first_size, last_size), sizes, num_ancestors.min(), bool(carry[1])
        ),
        tuple(order),
    )


def _warnings(
    tally: _Tally, outer_size: jax.Array, sizes: jax.Array, fewest: jax.Array, has_static: bool
) -> tuple[DeferredWarning, ...]:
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
