"""A program's density as separate terms, with nothing added up that could be kept apart."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..core.control_flow import Key, Named
from ..core.interpret import interpret
from ..core.inventory import Entry
from ..core.site import Site, activity, scaled
from ..core.staging import Program
from ..distributions import parts, scoring, supports
from ..jaxpr.layout import PyTree


class Scored(NamedTuple):
    """A site's terms, and which of its draws count."""

    terms: list[jax.Array]
    active: jax.Array


def site_terms(entry: Entry, site: Site, value: PyTree, *, trusted: bool = False) -> Scored:
    if site.kind == "factor":
        terms = [scaled(site, jnp.asarray(x, float)) for x in jax.tree.leaves(site.obs)]
    elif entry.spec.is_partial:
        terms = [site.log_prob(value)]
    else:
        found, tree = parts.split(site.dist)
        pairs = zip(found, tree.flatten_up_to(value))
        keeps_events = entry.in_branch or (site.scale is not None and jnp.ndim(site.scale) > 0)
        terms = [scaled(site, _of_part(*pair, keeps_events, trusted)) for pair in pairs]
    if entry.in_branch and site.kind == "factor":  # Branches that share it may differ in shape.
        terms = [sum((x.sum() for x in terms), jnp.zeros(()))]
    return Scored(terms, activity(site))


def _of_part(part: parts.Part, value: PyTree, keeps_events: bool, trusted: bool) -> jax.Array:
    if not isinstance(part, dist.Distribution):
        return scoring.score(part, value, trusted=trusted)
    base, value = scoring.without_masks(part, value)
    terms = scoring.score(_still_at_edges(base), value, trusted=trusted)
    return terms.sum(range(base.event_dim - part.event_dim, 0)) if keeps_events else terms


def _still_at_edges(d: dist.Distribution) -> dist.Distribution:
    """An impossible label, as in Bernoulli(z * p), has no weight but an infinite gradient."""
    if not parts.support(d).is_discrete:
        return d
    d = copy.copy(d)
    for name, (x, limits) in parts.parameters(d).items():
        limits = supports.elementwise(limits)
        is_chance = limits is constraints.simplex or isinstance(limits, constraints.interval)
        if is_chance and jnp.issubdtype(jnp.result_type(x), jnp.floating):
            vars(d)[name] = jnp.where((x == 0) | (x == 1), jax.lax.stop_gradient(x), x)
    return d


def score_sites(program: Program, values: Named, names: Collection[str]) -> dict[str, Scored]:
    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, Any]:
        value = site.obs if value is None else value
        entry = program.sites[site.name]
        return value, site_terms(entry, site, value) if site.name in names else None

    found = interpret(program, score)(None, values)[1]
    return {name: found[name] for name in names}


def total(program: Program, values: Named, names: Collection[str]) -> jax.Array:
    found = score_sites(program, values, names).values()
    return sum((term.sum() for one in found for term in one.terms), jnp.zeros(()))


def where_idle(active: jax.Array, term: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(active, range(active.ndim, term.ndim)), 0.0, term)
