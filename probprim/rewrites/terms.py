"""Writes a program's log density as unsummed terms, each of which reads few latents.

A total would read every entry of every latent, and so hide the structure that makes a sum over
those latents cheap.
"""

import copy
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..core.inventory import Entry
from ..core.site import Key, Named, Site, activity, scaled
from ..core.staging import Program
from ..core.walker import run_program
from ..distributions import parts, scoring, supports
from ..jaxpr.layout import PyTree


class Scored(NamedTuple):
    """The terms of a site's log density, and flags for which of its draws are active."""

    terms: list[jax.Array]
    active: jax.Array


def site_terms(entry: Entry, site: Site, value: PyTree, *, trusted: bool = False) -> Scored:
    """Returns the site's log density at `value`, split as finely as its distribution allows.

    `trusted` is passed on to `scoring.score`.
    """
    if site.kind == "factor":
        terms = [scaled(site, jnp.asarray(x, float)) for x in jax.tree.leaves(site.obs)]
    elif entry.spec.is_partial:
        terms = [site.log_prob(value)]
    else:
        pairs = parts.paired(site.dist, value)
        keeps_events = entry.in_branch or (site.scale is not None and jnp.ndim(site.scale) > 0)
        terms = [scaled(site, _of_part(*pair, keeps_events, trusted)) for pair in pairs]
    if entry.in_branch and site.kind == "factor":  # Branches that share it may differ in shape.
        terms = [sum((x.sum() for x in terms), jnp.zeros(()))]
    return Scored(terms, activity(site))


def _of_part(part: parts.Part, value: PyTree, keeps_events: bool, trusted: bool) -> jax.Array:
    """Returns the terms of one part of a distribution, one for each event if `keeps_events`."""
    if not isinstance(part, dist.Distribution):
        return scoring.score(part, value, trusted=trusted)
    base, value = scoring.without_masks(part, value)
    terms = scoring.score(_without_gradient_at_edges(base), value, trusted=trusted)
    return terms.sum(range(base.event_dim - part.event_dim, 0)) if keeps_events else terms


def _without_gradient_at_edges(d: dist.Distribution) -> dist.Distribution:
    """Stops the gradient by each probability of a discrete distribution that is exactly 0 or 1.

    An impossible value, as in `Bernoulli(z * p)`, has no weight but an infinite gradient.
    """
    if not supports.support_of(d).is_discrete:
        return d
    d = copy.copy(d)
    for name, (x, limits) in parts.parameters(d).items():
        limits = supports.elementwise(limits)
        is_probability = limits is constraints.simplex or isinstance(limits, constraints.interval)
        if is_probability and jnp.issubdtype(jnp.result_type(x), jnp.floating):
            vars(d)[name] = jnp.where((x == 0) | (x == 1), jax.lax.stop_gradient(x), x)
    return d


def score_sites(
    program: Program, values: Named, names: Collection[str], clipped: Collection[str] = ()
) -> dict[str, Scored]:
    """Returns the terms of the named sites, given the `values` of all the latents.

    A `clipped` latent is scored at its given value, but later sites see that value clipped to its
    support.
    """

    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, Scored | None]:
        value = site.obs if value is None else value
        scored = site_terms(program.sites[site.name], site, value) if site.name in names else None
        return within_support(site, value) if site.name in clipped else value, scored

    _, by_site = run_program(program, score, None, values)
    return {name: by_site[name] for name in names}


def all_terms(by_site: Mapping[str, Scored]) -> list[jax.Array]:
    return [term for scored in by_site.values() for term in scored.terms]


def within_support(site: Site, value: PyTree) -> PyTree:
    """Clips a discrete value to its support, so that an impossible one makes no NaN later."""
    leaves, tree = jax.tree.flatten(value)
    for i, support in enumerate(parts.all_supports(site.dist)):
        ends = supports.integer_bounds(support) or (getattr(support, "lower_bound", None), None)
        if not supports.is_static(ends):
            leaves[i] = jnp.clip(leaves[i], *ends).astype(leaves[i].dtype)
    return jax.tree.unflatten(tree, leaves)


def where_inactive(active: jax.Array, term: jax.Array) -> jax.Array:
    """Returns the term where its site is inactive, and 0 elsewhere."""
    return jnp.where(jnp.expand_dims(active, range(active.ndim, term.ndim)), 0.0, term)
