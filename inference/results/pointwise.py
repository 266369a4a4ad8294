"""The log likelihood of each observation under each draw, from a frozen model."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

import probprim as pp
from probprim._util import memory
from probprim._util.labels import unlabelled
from probprim._util.points import Points

from ..runtime import executors, machine
from ..runtime.arrays import along, read, take


class Pointwise(NamedTuple):
    """The observations and their terms, by site. A point is one of a site's independent draws."""

    log_likelihood: dict[str, Any]  # NaN where an observed site's branch was not taken.
    observed: dict[str, Any]
    # The points that count in some draw: not masked, and not always in a branch that is not taken.
    counts: dict[str, Any]
    present: dict[str, Any]  # For each number that is observed. A point may be partly masked.

    def data(self, name: str) -> Any:
        """Returns a site's observations, with NaN for what is masked within points that count."""

        def marked(x: np.ndarray, present: np.ndarray) -> np.ndarray:
            is_gap = ~present & along(self.counts[name], x)
            return np.where(is_gap, np.float32("nan"), x) if is_gap.any() else x

        return jax.tree.map(marked, self.observed[name], self.present[name])


def pointwise(
    model: Callable,
    latents: dict[str, Any],
    names: tuple[str, ...],
    asked: Points,
    *,
    thinned: Collection[str] = (),
    num_simulations: int = 0,
) -> Pointwise:
    """Returns the terms of the sites in `names` under each draw, a batch of draws at a time.

    Args:
        latents: The draws of the model's latents, by site, shaped (chain, draw, ...).
        names: The sites to score, which may be latents too. With none, the result has only the
            observations and their flags.
        asked: Which points are grouped into one term, and which were held out of the fit.
        thinned: The sites of which only the points that count are kept, as `thin` keeps them.
        num_simulations: How many copies of the data the caller will simulate for each draw. The
            copies must fit in memory too.
    """
    shape, executor = jax.tree.leaves(latents)[0].shape[:2], executors.current()
    count = math.prod(shape)
    rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), read(unlabelled(latents)))
    with machine.settings():
        at, types = _traced_once(functools.partial(_at, names, model, asked), take(rows, 0))
        batch = memory.batch_size(at, rows)
        seen = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types[1:])
        program = executor.compile_closure(
            lambda *xs: _over_draws(at, *xs), seen, take(rows, slice(batch))
        )

        def kept(counts: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
            return {x: thin(y, counts[x], 1) if x in thinned else y for x, y in read(part).items()}

        seen, first = program(seen, take(rows, slice(batch)))
        while True:
            counts = read(seen[1])
            one = take(kept(counts, first), 0)
            memory.require(
                count * memory.size_of([one, *[types.observed] * num_simulations]),
                "the pointwise log likelihood" + " and the simulated data" * bool(num_simulations),
                "Use fewer draws, or pass log_likelihood=False"
                + " or leave out predictive= and prior=" * bool(num_simulations)
                + ".",
            )
            terms = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), one)
            for span in batches(count, batch):
                seen, part = program(seen, take(rows, span)) if span.start else (seen, first)
                for name, x in kept(counts, part).items():
                    terms[name][span] = x
            # A branch that the first batch never took may have added points.
            if all(np.array_equal(counts[name], seen[1][name]) for name in thinned):
                break
            del terms
    return Pointwise(jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), terms), *read(seen))


def _traced_once(fun: Callable, example: Any) -> tuple[Callable, Any]:
    """Returns a function that evaluates one trace of `fun`, and the types of its results.

    Each new trace of `fun` would plan its sums again.
    """
    jaxpr, types = jax.make_jaxpr(fun, return_shape=True)(example)
    evaluate, tree = core.jaxpr_as_fun(jaxpr), jax.tree.structure(types)
    return lambda x: jax.tree.unflatten(tree, evaluate(*jax.tree.leaves(x))), types


def batches(count: int, size: int) -> list[slice]:
    """Returns slices of one size that cover `count` rows. The last overlaps the one before."""
    return [slice(x, x + size) for x in np.minimum(np.arange(0, count, size), count - size)]


def thin(tree: Any, counts: np.ndarray, num_leading: int) -> Any:
    """Returns the points that count, along one axis after the leading ones, unless all do."""
    if counts.all():
        return tree
    return jax.tree.map(lambda x: x[(*[slice(None)] * num_leading, counts)], tree)


def _over_draws(at: Callable, seen: tuple, rows: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Scores a batch of draws with `at`. Returns `seen` brought up to date, and the batch's terms.

    `seen` has the last three fields of a `Pointwise`, from all the draws so far.
    """
    each = jax.vmap(at)(rows)

    def merged(name: str) -> Any:
        def pick(new: jax.Array, old: jax.Array) -> jax.Array:
            counts = jnp.broadcast_to(along(each.counts[name], new), new.shape)
            first = jnp.take_along_axis(new, counts.argmax(0, keepdims=True), 0)[0]
            return jnp.where(counts.any(0), first, old)

        return jax.tree.map(pick, each.observed[name], seen[0][name])

    flags = jax.tree.map(lambda new, old: new.any(0) | old, (each.counts, each.present), seen[1:])
    return ({name: merged(name) for name in each.observed}, *flags), each.log_likelihood


def _at(
    names: tuple[str, ...], model: Callable, asked: Points, values: dict[str, Any]
) -> Pointwise:
    """Returns the `Pointwise` of one draw of the latents, with terms for the sites in `names`."""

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
    by_point = pp.log_density(model, pointwise=asked)  # type: ignore[arg-type]
    scores = by_point(values) if names else {}
    terms = {name: scores[name] for name in names}
    # A latent or a group is the sum of its parts, to which a branch that is not taken adds nothing.
    for name in (x for x in names if x not in values and x not in asked.groups):
        terms[name] = jnp.where(along(run.active[name], terms[name]), terms[name], jnp.nan)
    counts = {name: flags[name][0] for name in run.log_probs if name not in values}
    return Pointwise(terms, run.observed, counts, {name: flags[name][1] for name in run.observed})


def _presence(leaf: Any) -> jax.Array:
    """Returns flags for the numbers of an observation that are not masked."""
    return jnp.broadcast_to(getattr(leaf, "present", True), leaf.shape)
