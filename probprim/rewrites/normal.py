"""Integrals over Normal latents whose children are Normal, with means affine in them.

The log density is then quadratic, so the integral is its peak times a volume. Both come from one
factorisation, whose cost is linear in the groups and in the steps of a chain.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._util.errors import listed
from ..analysis.affinity import AFFINE
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..distributions import parts
from ..gaussian import families
from ..gaussian.centring import Carries
from ..gaussian.elimination import factor
from ..gaussian.ordering import IMPOSSIBLE, Ordering, order
from ..gaussian.refinement import refined
from ..gaussian.sites import SiteGraph, innermost, site_graph
from ..gaussian.system import Equation, System, system_of
from ..jaxpr.layout import PyTree
from .conjugacy import why_not_conjugate
from .protocol import OTHER_KIND, Latents, Marginal, Match, Reason, Rewrite, dependents, verified
from .terms import site_terms

_MEANS = dict.fromkeys(
    (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.LogNormal), "loc"
)
_LARGEST_MATRIX, _MOST_NUMBERS = 1000, 2**27
# With a block no wider than this, no other way to write the same integral is looked for.
_NARROW = 32
# Whether to centre, and how to write carries. Centring divides by coefficients that may be zero, so
# it is tried last.
_WAYS = (
    *((False, x) for x in (Carries.WINDOWS, Carries.SUMS, Carries.STATES)),
    (True, Carries.WINDOWS),
)


class _Integral(NamedTuple):
    system: System
    equations: tuple[Equation, ...]
    ordering: Ordering

    @property
    def width(self) -> int:
        return max(stage.variables.shape[-1] for stage in self.ordering.stages)


def why_not_integrable(code: Code, names: tuple[str, ...]) -> Reason | None:
    """Returns None if these Normal latents reach only the means of Normal sites, and affinely."""
    return why_not_conjugate(code, names, _MEANS, AFFINE)


class Gaussian(Rewrite):
    """Integrates all the Normal latents out together."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        def is_normal(name: str) -> bool:
            return all(type(d) in families.GAUSSIAN for d in innermost(program.sites[name].spec))

        if not is_normal(name):
            return OTHER_KIND
        names = tuple(filter(is_normal, latents))
        if reason := why_not_integrable(program.code, names):
            return reason
        sites = dependents(program, names)
        integral = _cheapest(program, names, sites)
        if integral is None or integral.width > _LARGEST_MATRIX:
            size = sum(math.prod(x) for one in names for x in program.sites[one].shapes)
            return Reason(
                f"integrating out {listed(names)} would factor a dense matrix of "
                f"{integral.width if integral else size:,} rows for each gradient. The limit is "
                f"{_LARGEST_MATRIX:,}.",
                program.sites[names[0]].spec.source,
                "Integrate out fewer latents: effects of which each row reads one group's, or a "
                "chain in which every part of the state has noise of its own.",
            )
        return verified(program, Match(self, names, sites, integral))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        system, equations, ordering = match.details
        arrays = {name: jax.tree.leaves(x) for name, x in values.items()}
        given = system.given(program.data, arrays)
        rows = system.rows(given, equations)
        mean = factor(ordering.stages, rows).solve(jnp.zeros(system.size))
        centre, triangle = refined(ordering.stages, rows, mean)
        size = system.size - system.num_states

        def at(v: jax.Array) -> tuple[Named, jax.Array]:
            """Returns the latents, and the log determinant of their Jacobian by whitened `v`."""
            latents, log_det, is_regular = system.to_latents(given, v)
            leaves = (x for name in match.names for x in latents[name])
            log_det = jnp.where(is_regular & triangle.fits, log_det - triangle.log_det(), jnp.nan)
            return program.sites.unflatten(match.names, leaves), log_det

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


def _cheapest(
    program: Program, names: tuple[str, ...], scored: tuple[str, ...]
) -> _Integral | None:
    entries = program.sites
    types = {
        name: jax.tree.leaves(entries[name].stacked(jax.ShapeDtypeStruct))
        for name in entries.names("latent")
    }
    sites, best = site_graph(program.code, program.data_types, types, in_coordinates=False), None
    for centres, carries in _WAYS:
        one = _integral(sites, names, scored, centres, carries)
        best = one if one and (not best or one.ordering.cost < best.ordering.cost) else best
        if best and best.width <= _NARROW:
            break
    return best


def _integral(
    sites: SiteGraph, names: tuple, scored: tuple[str, ...], centres: bool, carries: Carries
) -> _Integral | None:
    system = system_of(sites, names, centres=centres, carries=carries)
    every = (one for name in scored for one in system.equations[name])
    equations = tuple(one for one in every if system.marks.variables(one.difference))
    equations += tuple(system.constraints)
    values = [one.difference for one in equations]
    if system.too_wide(values, _MOST_NUMBERS, _LARGEST_MATRIX + 1):
        return None
    patterns = system.patterns(values)
    shapes = [one.shape for one in system.variables]
    ordering = order(shapes, patterns, False) if patterns else None
    return (
        _Integral(system, equations, ordering) if ordering and ordering.cost < IMPOSSIBLE else None
    )
