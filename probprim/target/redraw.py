"""Moves the discrete coordinates of a `Target`, and leaves its density invariant.

Each entry gets a few candidates: all its values if it is finite, or else its current value and a
symmetric random jump from that. One joint choice is drawn in proportion to the density, by variable
elimination. That is a Gibbs step for a finite latent, and Barker's (1965) rule of acceptance for an
unbounded one. If the elimination is too large, the latents are drawn one at a time, and failing
that the entries are.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.stats import norm
from numpyro import distributions as dist

from ..core.coordinates import ClassNumbers, SiteMap
from ..core.inventory import Entry
from ..core.site import Key, Named, Site, scaled
from ..core.staging import Program
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from ..rewrites.sums import elimination
from ..rewrites.sums.tables import Variable
from ..rewrites.terms import site_terms, where_inactive, within_support

# For each discrete latent, the range of each leaf, or None if it has no known bounds.
Discrete = Mapping[str, tuple[range, ...] | None]
# The power to which the likelihood is raised. None stands for 1.
Power = jax.Array | None


def weighted(weight: jax.Array, log_density: jax.Array) -> jax.Array:
    """Returns `weight * log_density`, but 0 for a weight of 0 even at an infinity or NaN."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(log_density), 0.0, log_density)


def coordinates_of(site: Site, discrete: Discrete) -> ClassNumbers | SiteMap:
    """Returns the map between a latent's value and its coordinates."""
    return ClassNumbers(site) if site.name in discrete else SiteMap(site)


def pseudo_priors(name: str, coordinates: list, discrete: Discrete) -> list[jax.Array]:
    """Returns the log density of each array of an inactive latent's coordinates.

    The density is standard normal, or for a discrete latent a point mass at the resting point.
    """
    if name not in discrete:
        return list(map(norm.logpdf, coordinates))
    points = resting_points(name, coordinates, discrete)
    return [jnp.where(jnp.round(x) == at, 0.0, -jnp.inf) for x, at in zip(coordinates, points)]


def resting_points(name: str, coordinates: list, discrete: Discrete) -> list[int]:
    """Returns the value that each array of a discrete latent has while inactive.

    That value is the start of the array's range, or 0 if the latent is unbounded.
    """
    return [one.start for one in discrete[name] or [range(1)] * len(coordinates)]


def redraw(
    key: jax.Array,
    program: Program,
    discrete: Discrete,
    at: Named,
    names: Collection[str],
    steps: Named,
    power: Power,
) -> Named:
    """Returns the coordinates `at`, after an invariant move of the named latents.

    `steps` has the structure of `at`, and gives the typical jump of each unbounded entry.
    """
    entries = [program.sites[name] for name in names]
    has_count_in_branch = any(discrete[x.spec.name] is None and x.in_branch for x in entries)
    if has_count_in_branch and all(map(_is_drawn_as_scored, entries)):
        key, prior_key = jax.random.split(key)
        at = _from_prior(prior_key, program, discrete, at, names, power)
    return _among_neighbours(key, program, discrete, at, names, steps, power)


def _is_drawn_as_scored(entry: Entry) -> bool:
    """Returns whether simulating a site draws from exactly the density that scores it."""
    improper = {dist.MaskedDistribution, dist.ImproperUniform} & set(entry.spec.fields.classes())
    return not (improper or entry.is_scaled or entry.spec.is_partial)


def _from_prior(
    key: jax.Array,
    program: Program,
    discrete: Discrete,
    at: Named,
    names: Collection[str],
    power: Power,
) -> Named:
    """Takes a Metropolis-Hastings step that proposes all the named latents from their prior.

    An inactive count rests at 0, from where no short jump reaches the values that it usually has.
    """

    def draw(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, PyTree]:
        if coordinates is None:
            return site.obs, None
        if site.name not in names:
            return coordinates_of(site, discrete).constrain(coordinates)[0], None
        # Branches that are not taken give zeros, and so leave each latent at its resting point.
        value = dataclasses.replace(site, substitute=None).sample(key)
        starts = resting_points(site.name, coordinates, discrete)
        return value, [x - start for x, start in zip(ClassNumbers(site).unconstrain(value), starts)]

    def log_weight(at: Named) -> jax.Array:
        return sum((x.sum() for x in _terms(program, discrete, at, power, names)), jnp.zeros(()))

    draw_key, accept_key = jax.random.split(key)
    drawn = run_program(program, draw, draw_key, at)[1]
    proposed = at | {
        name: list(map(jnp.add, drawn[name], resting_points(name, at[name], discrete)))
        for name in names
    }
    log_ratio = log_weight(proposed) - log_weight(at)
    is_accepted = -jax.random.exponential(accept_key) < log_ratio
    return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposed, at)


def _among_neighbours(
    key: jax.Array,
    program: Program,
    discrete: Discrete,
    at: Named,
    names: Collection[str],
    steps: Named,
    power: Power,
) -> Named:
    """Draws the named latents in proportion to the density.

    A finite latent is drawn among all its values. An unbounded one is drawn between its current
    value and a symmetric random jump from it, which is Barker's form of the Metropolis step.
    """
    jump_key, draw_key = jax.random.split(key)
    variables: list[Variable] = []
    # An entry's candidate number k is `first + stride * k`, and `now` has the current numbers.
    firsts, strides, now = [], [], []
    for name in names:
        for i, x in enumerate(map(jnp.round, at[name])):
            if (ranges := discrete[name]) is None:
                jump = jax.random.normal(jax.random.fold_in(jump_key, len(variables)), x.shape)
                first, stride, count = x, jnp.sign(jump) * jnp.ceil(steps[name][i] * abs(jump)), 2
            else:
                first, stride, count = jnp.asarray(ranges[i].start), jnp.ones(()), len(ranges[i])
            variables.append(Variable(name, x.shape, count))
            firsts.append(first)
            strides.append(stride)
            now.append(jnp.clip(x - first, 0, count - 1).astype(int))

    def placed(labels: list[jax.Array]) -> Named:
        """Returns the coordinates in which each entry is the candidate that its label numbers."""
        moved = iter(first + stride * x for first, stride, x in zip(firsts, strides, labels))
        return at | {name: [next(moved) for _ in at[name]] for name in names}

    def terms(labels: list[jax.Array]) -> list[jax.Array]:
        return _terms(program, discrete, placed(labels), power)

    try:
        return placed(elimination.draw(draw_key, terms, variables))
    except elimination.TooLarge:
        if len(names) == 1:
            return placed(_sweep(draw_key, terms, variables, now))
    for name, own_key in zip(names, jax.random.split(draw_key, len(names))):
        at = _among_neighbours(own_key, program, discrete, at, [name], steps, power)
    return at


def _terms(
    program: Program, discrete: Discrete, at: Named, power: Power, but: Collection[str] = ()
) -> list[jax.Array]:
    """Returns the terms of the log density, with those of the likelihood multiplied by `power`.

    The terms of the sites in `but` are left out.
    """

    def score(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, tuple | None]:
        entry = program.sites[site.name]
        if coordinates is None:
            is_scored = site.kind != "deterministic"
            return site.obs, (site_terms(entry, site, site.obs), 0.0) if is_scored else None
        value, log_jacobian = coordinates_of(site, discrete).constrain(coordinates)
        scored = site_terms(entry, site, value, trusted=site.name not in discrete)
        value = within_support(site, value) if site.name in discrete else value
        return value, (scored, scaled(site, jnp.asarray(log_jacobian)))

    terms = []
    for name, result in run_program(program, score, None, at)[1].items():
        if result is None or name in but:
            continue
        scored, log_jacobian = result
        terms += [x if power is None or name in at else weighted(power, x) for x in scored.terms]
        terms.append(jnp.asarray(log_jacobian))
        if name in at and program.sites[name].may_be_inactive:
            terms += [
                where_inactive(scored.active, x) for x in pseudo_priors(name, at[name], discrete)
            ]
    return terms


def _sweep(key: jax.Array, terms: Callable, variables: list[Variable], labels: list) -> list:
    """Draws the labels one entry at a time, each given all the others."""
    for i, variable in enumerate(variables):

        def update(
            place: jax.Array, own: jax.Array, i: int = i, count: int = variable.count
        ) -> jax.Array:
            def put(label: jax.Array) -> jax.Array:
                return own.ravel().at[place].set(label).reshape(own.shape)

            def density(label: jax.Array) -> jax.Array:
                changed = [*labels[:i], put(label), *labels[i + 1 :]]
                return sum((x.sum() for x in terms(changed)), jnp.zeros(()))

            logits = jax.vmap(density)(jnp.arange(count))
            own_key = jax.random.fold_in(jax.random.fold_in(key, i), place)
            return put(
                jax.random.categorical(own_key, jnp.where(jnp.isnan(logits), -jnp.inf, logits))
            )

        labels[i] = lax.fori_loop(0, math.prod(variable.shape), update, labels[i])
    return labels
