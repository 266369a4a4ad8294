"""Integrals over Normal latents whose children are Normal, with means affine in them.

The log density is then quadratic, so the integral is its peak times a volume. Both come from one
factorisation, whose cost is linear in the groups and in the steps of a chain.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._util.errors import listed
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..distributions import parts
from ..flat.affinity import Degree
from ..flat.expressions import Value
from ..gaussian import families
from ..gaussian.centring import Carries
from ..gaussian.elimination import Factor, factor
from ..gaussian.ordering import IMPOSSIBLE, Ordering, Pattern, order
from ..gaussian.sites import SiteGraph, classes_of, site_graph
from ..gaussian.system import LinearResidual, System, system_of
from ..jaxpr.layout import PyTree
from .conjugacy import why_not_conjugate
from .protocol import OTHER_KIND, Latents, Marginal, Match, Reason, Rewrite, dependents, verified
from .terms import site_terms

# For each class of child, the one parameter through which it may depend on a Normal latent.
MEANS = dict.fromkeys(
    (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.LogNormal), "loc"
)
# The most rows of a dense block, which each gradient factors at a cubic cost, and the most numbers
# in the written-out patterns of the rows. Both are round choices: lower limits refuse more models,
# and higher ones admit integrals that are very slow or exhaust the memory.
LARGEST_MATRIX = 1000
_MOST_NUMBERS = 2**27
# Once the widest block has at most this many rows, no other way to write the same integral is
# tried. It is a round choice: a lower one analyses the model more often, and a higher one may miss
# a cheaper way.
_NARROW = 32
# The ways to write an integral, in the order in which they are tried: whether to centre, and how to
# write a scan's carries. Centring divides by coefficients that may be zero, so it is tried last.
_WAYS = (
    *((False, x) for x in (Carries.WINDOWS, Carries.SUMS, Carries.STATES)),
    (True, Carries.WINDOWS),
)


class _Integral(NamedTuple):
    """One way to write the integral: its variables, its residuals and an order of elimination."""

    system: System
    equations: tuple[LinearResidual, ...]
    ordering: Ordering


def why_not_integrable(code: Code, names: tuple[str, ...]) -> Reason | None:
    """Returns None if these Normal latents reach only the means of Normal sites, and affinely."""
    return why_not_conjugate(code, names, MEANS, Degree.AFFINE)


class Gaussian(Rewrite):
    """The exact integral over all the Normal latents together."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        names = normal_latents(program, latents)
        if name not in names:
            return OTHER_KIND
        if reason := why_not_integrable(program.code, names):
            return reason
        sites = dependents(program, names)
        graph = graph_of_values(program)
        integral = cheapest(functools.partial(_integral, graph, names, sites))
        if integral is None or integral.ordering.width > LARGEST_MATRIX:
            size = sum(math.prod(x) for one in names for x in program.sites[one].shapes)
            return Reason(
                f"integrating out {listed(names)} would factor a dense matrix of "
                f"{integral.ordering.width if integral else size:,} rows for each gradient. The "
                f"limit is {LARGEST_MATRIX:,}.",
                program.sites[names[0]].spec.source,
                "Integrate out fewer latents: effects of which each row reads one group's, or a "
                "chain.",
            )
        return verified(program, Match(self, names, sites, integral))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        system, equations, ordering = match.details
        arrays = {name: jax.tree.leaves(x) for name, x in values.items()}
        given = system.given(program.data, arrays)
        rows = system.rows(given, equations)
        centre = jax.lax.stop_gradient(factor(ordering.stages, rows).solve(jnp.zeros(system.size)))
        if system.constraints:  # The states must move with the other latents, as the model's do.
            centre = system.to_variables(program.data, arrays | system.to_latents(given, centre)[0])
        triangle = factor(ordering.stages, rows, centre)  # See `refinement.py`.
        size = system.size - system.num_states
        at = functools.partial(latents_at, program, system, given, triangle)

        def log_density() -> jax.Array:
            near_peak, log_det = at(centre)
            terms = _terms_at(program, match, values | near_peak)
            # The factorisation has the exponent at the true peak, which rounding may hide from the
            # model. It takes the place of the exponents in the terms of the children.
            squares = (x for one, x in zip(equations, triangle.squares) if one not in system.priors)
            exponent = 0.5 * (sum(squares) - triangle.least_square)
            log_volume = log_det + size / 2 * math.log(2 * math.pi)
            return sum(x.sum() for x in terms) + exponent + log_volume

        def draw(key: jax.Array) -> Named:
            white = system.with_states([jax.random.normal(key, (size,))])
            return at(centre + triangle.solve(white))[0]

        return Marginal(log_density, draw)


def _terms_at(program: Program, match: Match, values: Named) -> list[jax.Array]:
    """Returns the children's log densities, and the latents' normalising constants."""

    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, list | None]:
        value = site.obs if value is None else value
        if site.name not in match.sites:
            return value, None
        scored = parts.map_parts(families.mode, site.dist) if site.name in match.names else value
        return value, site_terms(program.sites[site.name], site, scored).terms

    by_site = run_program(program, score, None, values)[1]
    return [term for name in match.sites for term in by_site[name]]


def normal_latents(program: Program, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the named latents whose distributions are all of a Gaussian family."""
    return tuple(x for x in names if classes_of(program.sites[x]) <= {*families.GAUSSIAN})


def graph_of_values(program: Program, is_scored: bool = False) -> SiteGraph:
    """Returns the graph of the sites, whose inputs are the latents' own values."""
    entries = program.sites
    types = {
        name: jax.tree.leaves(entries[name].stacked(jax.ShapeDtypeStruct))
        for name in entries.names("latent")
    }
    return site_graph(program.code, program.data_types, types, False, is_scored)


def cheapest(attempt: Callable[[bool, Carries], Any]) -> Any:
    """Calls `attempt(centres, carries)` for the `_WAYS` in turn, and returns the cheapest result.

    A result has an `.ordering`, or is None if that way fails. Returns None if all of them fail.
    """
    best = None
    for way in _WAYS:
        one = attempt(*way)
        if one and one.ordering.cost < (best.ordering.cost if best else IMPOSSIBLE):
            best = one
        if best and best.ordering.width <= _NARROW:
            break
    return best


def patterns_of(system: System, values: list[Value]) -> list[Pattern] | None:
    """Returns the patterns of affine values for any data, or None if they cannot be written out."""
    is_too_wide = system.too_wide(values, _MOST_NUMBERS, LARGEST_MATRIX + 1)
    return None if is_too_wide else system.patterns(values)


def latents_at(
    program: Program, system: System, given: dict[Value, Any], triangle: Factor, v: jax.Array
) -> tuple[Named, jax.Array]:
    """Returns the latents at the variables `v`, and the log determinant of their Jacobian.

    The Jacobian is by the whitened variables. The log determinant is NaN if the map is singular or
    the factorisation's `fits` is false.
    """
    latents, log_det, is_regular = system.to_latents(given, v)
    leaves = (x for name in system.names for x in latents[name])
    log_det = jnp.where(is_regular & triangle.fits, log_det - triangle.log_det(), jnp.nan)
    return program.sites.unflatten(system.names, leaves), log_det


def _integral(
    sites: SiteGraph, names: tuple, scored: tuple[str, ...], centres: bool, carries: Carries
) -> _Integral | None:
    """Writes the integral in one way, or returns None if its rows cannot be written out."""
    system = system_of(sites, names, centres=centres, carries=carries)
    every = (one for name in scored for one in system.equations[name])
    equations = (*(x for x in every if system.marks.variables(x.difference)), *system.constraints)
    patterns = patterns_of(system, [one.difference for one in equations])
    shapes = [one.shape for one in system.variables]
    return _Integral(system, equations, order(shapes, patterns, False)) if patterns else None
