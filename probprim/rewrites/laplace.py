"""Laplace's approximation to an integral over Normal latents, under any smooth likelihood.

The integral is taken to be the density's peak times the volume that its curvature there gives
(Tierney and Kadane 1986; Kristensen et al. 2016). Both come from the factorisation that the exact
integral uses, so the cost is linear in nested groups and in the steps of a chain.
"""

import math

import jax
import jax.numpy as jnp

from .._util.cache import cached
from .._util.errors import listed
from ..analysis.smoothness import first_kink
from ..analysis.uses import uses
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..distributions import parts
from ..gaussian import choice, families
from ..gaussian.centring import Carries
from ..gaussian.curvature import coupled_in
from ..gaussian.dependence import NONLINEAR
from ..gaussian.ordering import order
from ..gaussian.peak import PeakSearch, peak
from ..gaussian.sites import classes_of
from ..gaussian.system import System, system_of
from ..jaxpr.layout import PyTree
from . import normal
from .protocol import (
    OTHER_KIND,
    Latents,
    Marginal,
    Match,
    Reason,
    Rewrite,
    dependents,
    verified,
    with_moving_support,
)
from .terms import all_terms, score_sites

# The most numbers that may meet in one term of the likelihood. Each takes a Hessian-vector product,
# and the term's block of the Hessian has their square. It is a round choice: a lower limit refuses
# more models, and a higher one admits very slow gradients.
_MOST_SLOTS = 256


def random_effects(program: Program) -> list[str]:
    """Returns the Normal latents whose spread is set by other latents."""
    return _random_effects(program.code, program.data_types)


@cached
def _random_effects(code: Code, data_types: tuple) -> list[str]:
    program = Program(list(data_types), code)
    sites = normal.graph_of_values(program, is_scored=True)
    normals = normal.normal_latents(program, code.sites.names("latent"))
    names = choice.jointly_gaussian(sites, [x for x in normals if x in sites.residuals])
    if not names:
        return []
    system = system_of(sites, names, centres=True, carries=Carries.WINDOWS)
    return [x for x in names if any(map(system.is_scaled, system.equations[x]))]


class Laplace(Rewrite):
    """The approximate integral over all the Normal latents, where there is no exact one."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        names = normal.normal_latents(program, latents)
        if name not in names or normal.why_not_integrable(program.code, names) is None:
            return OTHER_KIND
        if reason := _why_not_smooth(program, names):
            return reason
        sites = dependents(program, names)
        graph = normal.graph_of_values(program, is_scored=True)

        def attempt(centres: bool, carries: Carries) -> PeakSearch | None:
            system = system_of(graph, names, centres=centres, carries=carries)
            return None if system.constraints else _problem(program, system, sites)

        problem = normal.cheapest(attempt)
        if problem is None or problem.ordering.width > normal.LARGEST_MATRIX:
            return Reason(
                f"the likelihood ties too many entries of {listed(names)} together for Laplace's "
                "approximation, as far as can be proved.",
                program.sites[name].spec.source,
                "Integrate out fewer latents, and none that every row reads. Index a group's "
                "effect before you apply a function to it, as in jnp.exp(a[group]).",
            )
        return verified(program, Match(self, names, sites, problem))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        problem: PeakSearch = match.details
        system = problem.system
        arrays = {name: jax.tree.leaves(x) for name, x in values.items()}
        given = system.given(program.data, arrays)
        inputs = list(map(jnp.asarray, given.values()))
        start = system.to_variables(program.data, arrays | _prior_modes(program, match, values))
        v = peak(problem, inputs, jax.lax.stop_gradient(start))
        triangle = problem.factor(inputs, v)

        def log_density() -> jax.Array:
            latents, log_det = normal.latents_at(program, system, given, triangle, v)
            terms = all_terms(score_sites(program, values | latents, match.sites))
            return sum(x.sum() for x in terms) + log_det + system.size / 2 * math.log(2 * math.pi)

        def draw(key: jax.Array) -> Named:
            distance = triangle.solve(jax.random.normal(key, v.shape), has_constant=False)
            return normal.latents_at(program, system, given, triangle, v + distance)[0]

        return Marginal(log_density, draw)


def _why_not_smooth(program: Program, names: tuple[str, ...]) -> Reason | None:
    """Returns the reason why the density is no smooth function of the named latents, or None.

    A site that is in a minibatch is refused too.
    """
    remedy = "Leave it out of pp.marginalize, and use a sampler on it."
    start = f"Laplace's approximation cannot integrate out {listed(names)}"
    for spec, _, is_decided in uses(program.code.jaxpr, names):
        if is_decided or (spec.name in names and program.sites[spec.name].may_be_inactive):
            problem = f"{start}: site {spec.name!r} is in a branch that may not be taken."
            return Reason(problem, spec.source, remedy)
        if program.sites[spec.name].is_scaled:
            problem = f"{start}: site {spec.name!r} is scaled, as in a minibatch."
            return Reason(problem, spec.source, remedy)
    sampled = [x for x in dependents(program, names) if program.sites[x].spec.kind == "sample"]
    if moving := with_moving_support(program, sampled, names):
        problem = f"{start}: it moves the support of site {moving[0]!r}."
        return Reason(problem, program.sites[moving[0]].spec.source, remedy)
    if kink := first_kink(program, names):
        return Reason(
            f"{start}: the density of site {kink[0]!r} is not smooth in it.", kink[1], remedy
        )
    return None


def _problem(program: Program, system: System, scored: tuple[str, ...]) -> PeakSearch | None:
    """Plans the search for the density's peak, or returns None if too many entries are tied.

    The `scored` sites that are Gaussian, with affine residuals, give rows directly. The others give
    rows through their Hessian.
    """

    def is_quadratic(name: str) -> bool:
        own = system.equations.get(name, ())
        is_affine = all(NONLINEAR not in system.marks[one.difference] for one in own)
        return bool(own) and is_affine and classes_of(program.sites[name]) <= {*families.GAUSSIAN}

    every = (one for name in filter(is_quadratic, scored) for one in system.equations[name])
    equations = [one for one in every if system.marks.variables(one.difference)]
    totals = [system.log_probs[name] for name in scored if not is_quadratic(name)]
    coupled = coupled_in(system, totals)
    if any(one.num_slots > _MOST_SLOTS for one in coupled):
        return None
    predictors = [x for one in coupled for x in one.predictors]
    each = normal.patterns_of(system, [x.difference for x in equations] + predictors)
    if each is None:
        return None
    patterns = each[: len(equations)]
    of_predictor = dict(zip(predictors, each[len(equations) :]))
    for one in coupled:
        patterns += [one.pattern([of_predictor[x] for x in one.predictors])] * 2
    ordering = order([one.shape for one in system.variables], patterns, False)
    return PeakSearch(system, equations, totals, coupled, ordering)


def _prior_modes(program: Program, match: Match, values: Named) -> dict[str, list]:
    """Returns the leaves of the match's latents, each at its prior's mode given earlier ones."""

    def choose(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        if site.name not in match.names:
            return site.obs if value is None else value, None
        mode = parts.map_parts(families.mode, site.dist)
        return mode, mode

    modes = run_program(program, choose, None, values)[1]
    return {name: jax.tree.leaves(modes[name]) for name in match.names}
