"""The log likelihood of each observation under each draw, from a frozen model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp
from probprim._util import memory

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
    shape, executor = jax.tree.leaves(latents)[0].shape[:2], executors.current()
    count = math.prod(shape)
    rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), read(latents))
    with machine.settings():
        # The inner jit lets the shapes and the loop share one trace.
        at = jax.jit(lambda values: _at(names, model, values), inline=True)
        types = at.eval_shape(take(rows, 0))
        size = sum(x.size for x in types.log_likelihood.values())
        remedy = "Pass log_likelihood=False, or use fewer draws."
        memory.require(
            count * size * jnp.result_type(float).itemsize, "the pointwise log likelihood", remedy
        )
        batch = memory.batch_size(at, rows)
        seen = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types[1:])
        terms = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), types.log_likelihood)
        program = executor.compile_closure(
            lambda *xs: _over_draws(at, *xs), seen, take(rows, slice(batch))
        )
        # The last batch overlaps the one before, so that all have one shape.
        for start in np.minimum(np.arange(0, count, batch), count - batch):
            seen, part = program(seen, take(rows, slice(start, start + batch)))
            for name in terms:
                terms[name][start : start + batch] = part[name]
    return Pointwise(jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), terms), *read(seen))


def _over_draws(at: Callable, seen: tuple, rows: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """`seen` has the last three fields of a `Pointwise`, from all the draws so far."""
    each = jax.vmap(at)(rows)

    def merged(name: str) -> Any:
        def pick(new: jax.Array, old: jax.Array) -> jax.Array:
            counts = jnp.broadcast_to(along(each.counts[name], new), new.shape)
            first = jnp.take_along_axis(new, counts.argmax(0, keepdims=True), 0)[0]
            return jnp.where(counts.any(0), first, old)

        return jax.tree.map(pick, each.observed[name], seen[0][name])

    flags = jax.tree.map(lambda new, old: new.any(0) | old, (each.counts, each.present), seen[1:])
    return ({name: merged(name) for name in each.observed}, *flags), each.log_likelihood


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
    scores = pp.log_density(model, pointwise=True)(values)
    terms = {x: jnp.where(along(run.active[x], scores[x]), scores[x], jnp.nan) for x in names}
    counts = {name: flags[name][0] for name in {*names, *run.observed} - values.keys()}
    return Pointwise(terms, run.observed, counts, {name: flags[name][1] for name in run.observed})


def _presence(leaf: Any) -> jax.Array:
    return jnp.broadcast_to(getattr(leaf, "present", True), leaf.shape)
