"""Moves the discrete coordinates of a `Target`, and leaves its density invariant."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.stats import norm

from ..core.coordinates import Coordinates, Labels
from ..core.site import Key, Named, Site, scaled
from ..core.staging import Program
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from ..rewrites.sums import elimination
from ..rewrites.sums.tables import Variable
from ..rewrites.terms import site_terms, where_inactive, within_support

# For each discrete latent, the range of each leaf, or None if it has no known bounds.
Discrete = Mapping[str, tuple[range, ...] | None]


def coordinates_of(site: Site, discrete: Discrete) -> Any:
    return Labels(site) if site.name in discrete else Coordinates(site)


def pseudo_priors(name: str, coordinates: list, discrete: Discrete) -> list[jax.Array]:
    """For a latent that is idle: a standard normal, or a point mass if it is discrete."""
    if name not in discrete:
        return list(map(norm.logpdf, coordinates))
    points = [one.start for one in discrete[name] or [range(1)] * len(coordinates)]
    return [jnp.where(jnp.round(x) == at, 0.0, -jnp.inf) for x, at in zip(coordinates, points)]


def redraw(
    key: jax.Array,
    program: Program,
    discrete: Discrete,
    at: Named,
    names: Collection[str],
    steps: Named,
) -> Named:
    """A finite latent's options are all its values. Another's are its own and one at random.

    Since that pair is as likely from either end, a draw in proportion to the density is Barker's
    form of the Metropolis step.
    """
    jump_key, draw_key = jax.random.split(key)
    variables: list[Variable] = []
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
        moved = iter(first + stride * x for first, stride, x in zip(firsts, strides, labels))
        return at | {name: [next(moved) for _ in at[name]] for name in names}

    def terms(labels: list[jax.Array]) -> list[jax.Array]:
        return _terms(program, discrete, placed(labels))

    try:
        return placed(elimination.draw(draw_key, terms, variables))
    except elimination.TooLarge:
        if len(names) == 1:
            return placed(_sweep(draw_key, terms, variables, now))
    for name, own_key in zip(names, jax.random.split(draw_key, len(names))):
        at = redraw(own_key, program, discrete, at, [name], steps)
    return at


def _terms(program: Program, discrete: Discrete, at: Named) -> list[jax.Array]:
    def score(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, Any]:
        entry = program.sites[site.name]
        if coordinates is None:
            is_scored = site.kind != "deterministic"
            return site.obs, (site_terms(entry, site, site.obs), 0.0) if is_scored else None
        value, log_jacobian = coordinates_of(site, discrete).constrain(coordinates)
        found = site_terms(entry, site, value, trusted=site.name not in discrete)
        value = within_support(site, value) if site.name in discrete else value
        return value, (found, scaled(site, jnp.asarray(log_jacobian)))

    terms = []
    for name, pair in run_program(program, score, None, at)[1].items():
        if pair is not None:
            terms += [*pair[0].terms, jnp.asarray(pair[1])]
        if name in at and program.sites[name].may_be_inactive:
            terms += [
                where_inactive(pair[0].active, x) for x in pseudo_priors(name, at[name], discrete)
            ]
    return terms


def _sweep(key: jax.Array, terms: Callable, variables: list[Variable], labels: list) -> list:
    """One entry at a time, each given all the others."""
    for i, variable in enumerate(variables):

        def update(
            place: jax.Array, own: jax.Array, i: int = i, count: int = variable.count
        ) -> Any:
            def put(label: jax.Array) -> jax.Array:
                return own.ravel().at[place].set(label).reshape(own.shape)

            def density(label: jax.Array) -> Any:
                return sum(x.sum() for x in terms([*labels[:i], put(label), *labels[i + 1 :]]))

            logits = jax.vmap(density)(jnp.arange(count))
            own_key = jax.random.fold_in(jax.random.fold_in(key, i), place)
            return put(
                jax.random.categorical(own_key, jnp.where(jnp.isnan(logits), -jnp.inf, logits))
            )

        labels[i] = lax.fori_loop(0, math.prod(variable.shape), update, labels[i])
    return labels
