"""Particle Gibbs: a particle filter that keeps the present path as one of its particles.

The other particles are resampled and drawn from the prior, step by step, and weighted by the
likelihood. At each step the present path draws a new ancestor, in proportion to that particle's
weight times the density of the path's next step from it. At the end, one particle's lineage is
drawn as the new path. This leaves the posterior invariant for any number of particles (Lindsten,
Jordan and Schön 2014). Only ancestors that lead to the same carry, and have the same inputs, are
allowed, so the terms of all later steps cancel.
"""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import probprim as pp
from probprim import inference


def particle_gibbs(num_particles: int) -> "inference.Kernel":
    """Returns conditional SMC with ancestor sampling (Lindsten, Jordan and Schön 2014).

    It is a kernel for a block of `gibbs` that holds the latents of a scan, discrete ones too, and
    any initial state that is drawn before it.

    >>> def model(ys):
    ...     def step(x, y):
    ...         x = pp.sample("x", dist.Normal(x))
    ...         return x, pp.sample("y", dist.Normal(x), obs=y)
    ...     jax.lax.scan(step, 0.0, ys)
    >>> run = inference.mcmc(model, inference.gibbs({"x": inference.particle_gibbs(50)}))
    >>> round(run(jax.random.key(0), [3.0, 4.0]).summary()["x[1]"]["mean"])
    3
    """
    if not isinstance(num_particles, numbers.Integral) or num_particles < 2:
        raise pp.ModelError(
            f"num_particles is {num_particles!r}.", remedy="Give an integer, at least 2."
        )
    return inference.Kernel(_init, _Sweep(int(num_particles)), num_warmup=400, discrete="keep")


class _State(NamedTuple):
    position: jax.Array


def _init(key: jax.Array, target: pp.Target, x: jax.Array) -> _State:
    return _State(inference.gibbs().init(key, target, x).position)  # Gibbs finds possible integers.


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _pinned(rows: Any, first: Any) -> Any:
    """Returns the particles in `rows`, with `first` in place of particle 0."""
    return jax.tree.map(lambda x, row: x.at[0].set(row), rows, first)


def _like_the_first(rows: Any, count: int) -> jax.Array:
    """Returns whether each of `count` particles equals particle 0. A NaN counts as equal."""
    each = [((x == x[0]) | (x != x)).reshape(count, -1).all(1) for x in jax.tree.leaves(rows)]
    return jnp.stack([jnp.ones(count, bool), *each]).all(0)


def _log_likelihood(run: pp.Trace) -> jax.Array:
    """Returns the sum of a trace's terms other than the latents', with -inf in place of NaN."""
    total = sum(
        (x.sum() for name, x in run.log_probs.items() if name not in run.values), jnp.zeros(())
    )
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


@dataclass(frozen=True)
class _Sweep:
    """One pass of a filter of `count` particles, in which particle 0 is the present path."""

    count: int

    def __call__(self, key: jax.Array, target: pp.Target, state: _State, tuning: Any) -> tuple:
        count, steps = self.count, pp.steps(target.model)()
        present = target.constrain(state.position)
        first_key, step_key, last_key, fill_key = jax.random.split(key, 4)
        first = jax.vmap(pp.trace(steps.before))(jax.random.split(first_key, count))
        start = {name: present[name] for name in first.values}
        first = _pinned(first, pp.trace(pp.substitute(steps.before, start))(key))
        carry, inputs, _ = first.output
        path = {name: present[name] for name in _latents_of_a_step(target, steps, first)}
        has_same_inputs = _like_the_first(inputs, count)

        def advance(particles: tuple, t: jax.Array) -> tuple[tuple, tuple]:
            """Takes step `t`. A particle's origin is the row of `first` that it descends from."""
            carry, origins, log_weights = particles
            parent_key, own_key, draw_key = jax.random.split(jax.random.fold_in(step_key, t), 3)
            keys = jax.random.split(draw_key, count)
            rows = _take(inputs, (origins, t))

            # The path may take any ancestor from which all its later terms would be the same.
            follow = pp.trace(pp.substitute(steps.step, _take(path, t)))
            joined = jax.vmap(follow, (0, 0, 0, None))(keys, carry, rows, t)
            fits = _like_the_first((joined.output[0], joined.active), count)
            fits &= has_same_inputs[origins] & ~jnp.isnan(joined.log_density)
            logits = jnp.where(fits, log_weights + joined.log_density, -jnp.inf)
            own = jax.random.categorical(own_key, logits)

            parents = jax.random.choice(parent_key, count, (count,), p=jax.nn.softmax(log_weights))
            parents = parents.at[0].set(own)
            draw = jax.vmap(pp.trace(steps.step), (0, 0, 0, None))
            runs = _pinned(draw(keys, *_take((carry, rows), parents), t), _take(joined, own))
            particles = (runs.output[0], origins[parents], jax.vmap(_log_likelihood)(runs))
            return particles, (parents, runs.values)

        times = jnp.arange(steps.length)
        particles = (carry, jnp.arange(count), jax.vmap(_log_likelihood)(first))
        (*_, log_weights), (parents, history) = lax.scan(
            advance, particles, times, reverse=steps.reverse
        )
        last = jax.random.categorical(last_key, log_weights)
        origin, lineage = lax.scan(
            lambda at, up: (up[at], at), last, parents, reverse=not steps.reverse
        )
        values = _take(first.values, origin) | _take(history, (times, lineage))

        # A latent that becomes inactive gets a draw from its pseudo-prior, a standard normal.
        fill = jax.random.normal(fill_key, state.position.shape)
        for name in values.keys() & set(target.angles):
            fill = fill.at[target.slices[name]].set(state.position[target.slices[name]])
        x = target.unconstrain(values, fill=fill)
        x = jnp.where(jnp.isfinite(x).all(), x, state.position)  # A draw may round to an edge.
        return _State(x), {"update_rate": (lineage > 0).mean(), "n_steps": 0}


def _latents_of_a_step(target: pp.Target, steps: pp.Steps, first: pp.Trace) -> list[str]:
    """Returns the names of the block's latents that the scan's step draws.

    It raises an error for a site after the scan whose density a new path would change.
    """
    carry, inputs, _ = _take(first.output, 0)
    earlier = {*first.log_probs, *pp.graph(steps.step)(carry, _take(inputs, 0), 0).sites}
    graph, reached = pp.graph(target.model)(), set(target.slices)
    for name, site in graph.sites.items():
        if site.kind == "deterministic":
            if graph.parents[name] & reached:
                reached.add(name)
        elif name not in earlier and (name in reached or graph.parents[name] & reached):
            raise pp.ModelError(
                f"site {name!r} follows the scan, and is in particle_gibbs's block or reads it.",
                site.source,
                "Make it inside the scan's step or, if it is not tied to the block, leave it out.",
            )
    return [name for name in target.slices if name not in first.values]
