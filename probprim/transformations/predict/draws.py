"""The compiled part of `predict`: runs a program once for each draw, in batches."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from ..._util import compat, memory
from ..._util.errors import ModelError, describe_first
from ...analysis.roles import missing_name
from ...core.inventory import Entry
from ...core.site import Key, Named, Site
from ...core.staging import Program, compiled
from ...core.walker import run_program
from ...data.masked import is_masked
from ...distributions import means, parts, scoring, supports
from ...jaxpr.layout import PyTree
from ..given_values import Given
from .extension import completed
from .reuse import Roles

# Up to this many draws go side by side, and only their repeats are batched, since one draw with all
# its repeats would be too large a part of the result to hold twice. The value is a judgement: more
# draws side by side make each batch of repeats larger.
_FEW_DRAWS = 8
# The remedy in the errors of `expected=True`.
_AVERAGE_DRAWS = "Leave out expected=True, and summarise its draws."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Axes:
    """The leading axes of the samples, and the axis that `num_samples` adds, if any."""

    leading: tuple[int, ...]
    repeats: tuple[int, ...]


def is_missing_latent(entry: Entry) -> bool:
    """Returns whether the site stands for the hidden entries of an observed one."""
    return entry.spec.is_partial and entry.spec.name.endswith(missing_name(""))


def is_returned(entry: Entry, one: Given | None) -> bool:
    """Returns whether a prediction holds a site, whose draws in the samples are `one` or None."""
    if entry.role in ("factor", "hidden") or entry.in_while or is_missing_latent(entry):
        return False
    return one is None or one.known is not None


@compiled
def simulated(
    key: jax.Array, program: Program, values: dict[str, Given], roles: Roles, axes: Axes
) -> tuple[Named, Named | None]:
    """Runs the program for each draw, and returns the predicted values and their flags, by site.

    `values` has the samples' draws, each with the axes `axes.leading`. A site that those draws give
    in full is not returned. `roles` names the sites that keep their data or give their mean. The
    flags say where each site's branch was taken, and are None if no returned site is in a branch.
    Both results begin with the axes `axes.leading + axes.repeats`.

    Each draw has a key of its own, so the result does not depend on the size of the batches.
    """
    sites, leading, repeats = program.sites, axes.leading, axes.repeats
    returned = [name for name, entry in sites.items() if is_returned(entry, values.get(name))]
    has_branches = any(sites[name].in_branch for name in returned)

    def visit(site: Site, key: Key, one: Given | None) -> tuple[PyTree, PyTree]:
        entry = sites[site.name]
        value = _value_of(site, entry, key, one, roles)
        if not is_returned(entry, one):
            return value, None
        if site.name in roles.averaged:  # The sites below it still get a draw.
            result = _mean_of(site)
        else:
            result = entry.cast(value) if one else _outcome(site, entry.cast(value))
        return value, (result, jnp.array(True) if has_branches else None)

    def simulate(row: tuple[jax.Array, Named]) -> Named:
        keys, drawn = row
        own = {
            name: dataclasses.replace(values[name], value=value, was_inactive=was_inactive)
            for name, (value, was_inactive) in drawn.items()
        }

        def once(key: jax.Array) -> Named:
            return run_program(program, visit, key, own)[1]

        return over_rows(once, keys) if repeats else once(keys)

    # A model with too many sites to compile runs one operation at a time, and needs no batches.
    is_compiled = not compat.is_eager()

    def over_rows(fun: Callable, rows: Any) -> Named:
        return memory.map_in_batches(fun, rows) if is_compiled else jax.vmap(fun)(rows)

    count = math.prod(leading)
    keys = jax.random.split(key, count * math.prod(repeats)).reshape(leading + repeats)
    rows = (keys, {name: (one.value, one.was_inactive) for name, one in values.items()})
    if leading:
        rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(leading) :]), rows)
        is_few = repeats and isinstance(count, int) and count <= _FEW_DRAWS
        made = jax.vmap(simulate)(rows) if is_few else over_rows(simulate, rows)
        made = jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), made)
    else:
        made = simulate(rows)
    flags = {name: made[name][1] for name in returned} if has_branches else None
    return {name: made[name][0] for name in returned}, flags


def _value_of(site: Site, entry: Entry, key: Key, one: Given | None, roles: Roles) -> PyTree:
    """Returns the value with which the model goes on from a site."""
    if site.kind == "factor" or entry.role == "hidden":
        return site.obs
    if one is not None:
        return completed(site, key, one)
    if is_missing_latent(entry):  # Its observed site draws the hidden entries.
        return entry.zeros()
    if site.name in roles.kept:
        return _with_gaps_filled(site, key, site.name in roles.imputed)
    return site.sample(key)


def _with_gaps_filled(site: Site, key: Key, is_imputed: bool) -> PyTree:
    """Returns a site's data, with the fit's draws or else fresh ones for the hidden entries."""
    obs = site.obs
    if isinstance(site.dist, dist.Distribution):
        obs = scoring.without_masks(site.dist, obs)[1]
    if not any(map(is_masked, jax.tree.leaves(obs, is_leaf=is_masked))):
        return obs

    def filled(x: Any, fresh: jax.Array) -> jax.Array:
        if not is_masked(x):
            return x
        if is_imputed and x.fill is not None:
            fresh = jnp.where(_is_placeholder(site.dist, x.fill), fresh, x.fill)
        return jnp.where(x.present, x.data, fresh)

    return jax.tree.map(filled, obs, site.sample(key), is_leaf=is_masked)


def _is_placeholder(d: dist.Distribution, draw: jax.Array) -> jax.Array:
    """Flags the real numbers that a fit records for the entries which it did not impute."""
    support = supports.support_of(d)
    if support.is_discrete:
        return jnp.array(False)
    return (draw == 0) | (draw == support.feasible_like(draw))


def _mean_of(site: Site) -> PyTree:
    def of_part(part: parts.Part) -> PyTree:
        try:
            return means.mean_of(part)
        except NotImplementedError:
            raise ModelError(
                f"the mean of site {site.name!r}, a {type(parts.unwrapped(part)).__name__}, is not "
                "known in closed form.",
                site.source,
                _AVERAGE_DRAWS,
            ) from None

    return parts.map_parts(of_part, site.dist)


def require_finite_means(program: Program, draws: Named, roles: Roles) -> None:
    """Refuses a mean from `expected=True` that is NaN or infinite."""
    for name in program.sites:
        if name not in roles.averaged or name not in draws:
            continue
        for x in map(np.asarray, filter(compat.is_readable, jax.tree.leaves(draws[name]))):
            if not np.isfinite([x.min(initial=0), x.max(initial=0)]).all():
                raise program.sites[name].spec.error(
                    f"has for its mean {describe_first(~np.isfinite(x), x)}. Either its "
                    "distribution has no finite mean there, or a parameter is not valid.",
                    _AVERAGE_DRAWS,
                )


def _outcome(site: Site, value: PyTree) -> PyTree:
    """Returns a site's value, with a drawn censoring interval reduced to the time that it holds."""

    def of_part(part: parts.Part, x: PyTree) -> PyTree:
        is_interval = isinstance(parts.unwrapped(part), dist.IntervalCensoredDistribution)
        return x[..., 0] if is_interval else x

    return parts.map_parts(of_part, site.dist, value) if site.kind == "sample" else value
