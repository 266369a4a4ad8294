"""Finds the latents that observations bound, as the least observation bounds a Pareto's minimum.

An observation must lie in its site's support. Its distance from each end of the support is its
slack, and the condition that no slack is negative is solved for each latent in turn.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.constraints import Constraint, is_dependent

from .._util.cache import cached
from .._util.compat import Jaxpr
from ..analysis.influence import causes
from ..analysis.preimage import Interval, Unknown, require_nonnegative
from ..analysis.uses import Use, uses
from ..core.primitives import SITE_PRIMITIVES
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program, restage
from ..core.walker import remake, run_program
from ..data.masked import is_masked
from ..distributions import parts, scoring, supports
from ..distributions.bounded import Bounded, can_be_bounded
from ..jaxpr.layout import PyTree
from .ranges import discrete_names


def with_bounds(program: Program) -> Program:
    """Returns the program with a `Bounded` prior for each latent that its observations bound.

    A minibatch is left as it is, with any bounds that were found from all the rows.
    """
    observed = _sites_with_slack(program.code)
    if any(program.sites[name].is_scaled for name in observed):
        return program
    earlier = bounded_names(program.code)
    if earlier:  # Those bounds were found for other observations.
        program = _unbounded(program, earlier)
    is_bounded = bool(observed) and _has_bounds(program.code, program.data_types)
    return _bounded(program) if is_bounded else program


def bounded_names(code: Code) -> tuple[str, ...]:
    """Returns the latents that `with_bounds` has rewritten."""
    sites = code.sites
    return tuple(x for x in sites.names("latent") if Bounded in sites[x].spec.fields.classes())


def _unbounded(program: Program, names: Collection[str]) -> Program:
    """Returns the program in which each named latent has its original prior again."""

    def make(site: Site, _: None) -> PyTree:
        return site.emit(dist=site.dist.base_dist if isinstance(site.dist, Bounded) else site.dist)

    return restage(lambda: remake(program, dict.fromkeys(names), make))


@cached
def _sites_with_slack(code: Code) -> tuple[str, ...]:
    """Returns the observed sites in which a latent may reach the value or the support."""

    def has_slack(use: Use) -> bool:
        if not use.spec.observed or code.sites[use.spec.name].in_branch:
            return False
        is_value_moved = any(use.forms[i] is not None for i in use.spec.observation)
        return is_value_moved or any(map(_has_own_support, use.spec.fields.classes()))

    return tuple(x.spec.name for x in uses(code.jaxpr, code.sites.names("latent")) if has_slack(x))


def _has_own_support(cls: type) -> bool:
    """Returns whether each distribution of a class has a support that its parameters decide."""
    if not issubclass(cls, dist.Distribution) or issubclass(cls, parts.WRAPPERS):
        return False
    support = cls.support  # type: ignore[attr-defined]
    return not isinstance(support, Constraint) or is_dependent(support)


def _slacks(site: Site) -> list[jax.Array]:
    """Returns the distances of continuous observations from the ends of their support.

    A missing observation has infinite slack.
    """
    slacks = []
    for part, value in parts.paired(site.dist, site.obs):
        if not isinstance(part, dist.Distribution) or supports.is_discrete(part):
            continue
        base, value = scoring.without_masks(part, value)
        x, present = (value.data, value.present) if is_masked(value) else (value, True)
        low, high = supports.bounds(base)
        slacks += [jnp.where(present, slack, jnp.inf) for slack in (x - low, high - x)]
    return slacks


class _Solver:
    """Holds the slacks of a program as a function of its latents, and solves for one latent."""

    def __init__(self, program: Program):
        sites, observed = program.sites, _sites_with_slack(program.code)
        self._types = {x: sites[x].stacked(jax.ShapeDtypeStruct) for x in sites.names("latent")}

        def measure(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            slacks = _slacks(site) if site.name in observed else None
            return site.obs if value is None else value, slacks

        def slacks(latents: Named) -> Named:
            return run_program(program, measure, None, latents)[1]

        self._jaxpr: Jaxpr = jax.make_jaxpr(slacks)(self._types)

    def interval(self, name: str, known: Named) -> Interval | None:
        """Returns bounds on a latent that hold whatever the latents that are not `known` are."""
        latents = jax.tree.map(Unknown, self._types) | known
        require_nonnegative(self._jaxpr, jax.tree.leaves(latents))
        return latents[name].interval


def _candidates(program: Program) -> list[str]:
    """Returns the continuous latents that reach a slack, and that no discrete latent decides."""
    sites, causes_of = program.sites, causes(program.code.jaxpr)
    discrete = set(discrete_names(program))
    reaching = set().union(*(causes_of[name] for name in _sites_with_slack(program.code)))
    return [
        name
        for name in sites.names("latent")
        if name in reaching - discrete
        and discrete.isdisjoint(causes_of[name])
        and jax.tree_util.treedef_is_leaf(sites[name].spec.tree)
        and not (sites[name].may_be_inactive or sites[name].is_scaled)
    ]


def _bounded(program: Program) -> Program:
    """Returns the program with a `Bounded` prior for each candidate that has a bound.

    A latent outside all control flow is bounded given the continuous latents of that level that
    come before it. Any other is bounded by the data alone.
    """
    names, equations = _candidates(program), program.code.jaxpr.eqns
    top = {x.params["site"].name for x in equations if x.primitive is SITE_PRIMITIVES["sample"]}
    top = top.intersection(program.sites.names("latent")) - set(discrete_names(program))

    def walk() -> PyTree:
        solver = _Solver(program)
        known: Named = {}

        def make(site: Site, interval: Interval | None) -> PyTree:
            is_candidate = site.name in names and can_be_bounded(site.dist)
            if is_candidate and site.name in top:
                interval = solver.interval(site.name, known)
            prior = Bounded(site.dist, *interval) if is_candidate and interval else site.dist
            value = site.emit(dist=prior)
            if site.name in top:
                known[site.name] = value
            return value

        inner = {name: solver.interval(name, {}) for name in names if name not in top}
        return remake(program, dict.fromkeys(top) | inner, make)

    return restage(walk)


@cached
def _has_bounds(code: Code, data_types: tuple) -> bool:
    """Returns whether any latent gets a bound, which the numbers in the data do not affect."""
    names: list[str] = []
    program = Program(list(data_types), code)
    jax.eval_shape(lambda program: names.extend(bounded_names(_bounded(program).code)), program)
    return bool(names)
