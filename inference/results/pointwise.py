"""The log likelihood of each observation under each draw, from a frozen model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp

from ..runtime import executors, machine
from ..runtime.arrays import along, read, take


class Pointwise(NamedTuple):
    """Each dict is by site. A point is one of a site's independent draws."""

    log_likelihood: dict[str, Any]  # NaN where the site's branch was not taken.
    observed: dict[str, Any]
    # The points that count in some draw: not masked, and not always in a branch that is not taken.
    counts: dict[str, Any]
    present: dict[str, Any]  # For each number that is observed. A point may be partly masked.

    def data(self, name: str) -> Any:
        """A site's observations, with NaN for what is masked within the points that count."""

        def marked(x: np.ndarray, present: np.ndarray) -> np.ndarray:
            is_gap = ~present & along(self.counts[name], x)
            return np.where(is_gap, np.float32("nan"), x) if is_gap.any() else x

        return jax.tree.map(marked, self.observed[name], self.present[name])


def pointwise(model: Callable, latents: dict[str, Any], names: tuple[str, ...]) -> Pointwise:
    """`latents` are shaped (chain, draw, ...). Only the sites in `names` are scored."""
    with machine.full_precision():
        return read(executors.current(vectorised=True).call(_over_draws, (names,), model, latents))


def _over_draws(names: tuple[str, ...], model: Callable, latents: dict[str, Any]) -> Pointwise:
    shape = jax.tree.leaves(latents)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(shape[0] * shape[1], *x.shape[2:]), latents)
    # The inner jit lets the shapes and the loop share one trace.
    at = jax.jit(lambda values: _at(names, model, values), inline=True)

    def step(seen: tuple, values: dict[str, Any]) -> Any:
        one = at(values)

        def merged(name: str) -> Any:
            def pick(new: jax.Array, old: jax.Array) -> jax.Array:
                return jnp.where(along(one.counts[name], new), new, old)

            return jax.tree.map(pick, one.observed[name], seen[0][name])

        flags = jax.tree.map(jnp.logical_or, (one.counts, one.present), seen[1:])
        return ({name: merged(name) for name in one.observed}, *flags), one.log_likelihood

    types = at.eval_shape(take(rows, 0))
    size = math.prod(shape) * sum(x.size * x.dtype.itemsize for x in types.log_likelihood.values())
    remedy = "Pass log_likelihood=False, or use fewer draws."
    machine.require_memory(size, "the pointwise log likelihood", remedy)
    unseen = jax.tree.map(jnp.zeros_like, (types.observed, types.counts, types.present))
    seen, terms = jax.lax.scan(step, unseen, rows)
    return Pointwise(jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), terms), *seen)


def _at(names: tuple[str, ...], model: Callable, values: dict[str, Any]) -> Pointwise:
    def counted(site: pp.Site, key: Any, value: Any) -> tuple[Any, Any]:
        if value is not None or site.kind == "deterministic":
            return site.obs if value is None else value, None
        is_scored = site.log_prob(site.obs) != 0
        if site.kind == "factor":
            return site.obs, (jnp.ones_like(is_scored), None)
        # However it was masked, a point that is not looked at scores zero whatever its value.
        moved = jax.tree.map(lambda x: x if x.dtype == bool else x + 1, site.obs)
        present = jax.tree.map(_presence, site.obs, is_leaf=lambda x: hasattr(x, "present"))
        return site.obs, (is_scored | (site.log_prob(moved) != 0), present)

    run = pp.trace(pp.substitute(model, values))(jax.random.key(0))
    flags = pp.interpret(model, counted)(None, values)[1]
    terms = {
        name: jnp.where(along(run.active[name], run.log_probs[name]), run.log_probs[name], jnp.nan)
        for name in names
    }
    counts = {name: flags[name][0] for name in {*names, *run.observed}}
    return Pointwise(terms, run.observed, counts, {name: flags[name][1] for name in run.observed})


def _presence(leaf: Any) -> jax.Array:
    return jnp.broadcast_to(getattr(leaf, "present", True), leaf.shape)
