"""Defines a rewrite: a way to take some latents out of a model, and to draw them again.

A rewrite first proves, from the program's structure alone, that it can sum or integrate over the
latents. The sites that depend on those latents then become one factor, and the latents are drawn
afterwards from their conditional. The joint distribution is therefore unchanged, except under
Laplace's approximation.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed
from ..analysis.dependence import read_constants, site_supports
from ..analysis.influence import causes
from ..core.inventory import SCORED
from ..core.site import Named, Site
from ..core.staging import Program, compiled
from ..distributions import parts, supports
from ..jaxpr import costs
from ..jaxpr.layout import PyTree

# The latents that are to be taken out. A finite latent maps to the range of each leaf of its value,
# and any other maps to None.
Latents = Mapping[str, tuple[range, ...] | None]


class Reason(NamedTuple):
    """Why a rewrite does not apply, as the arguments of the `ModelError` that would say so."""

    problem: str
    source: str | None = None
    remedy: str | None = None


# A rewrite's answer for a latent that it was not written for. No user is shown this reason.
OTHER_KIND = Reason("the latent is of another kind.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Match:
    """The part of a model that a rewrite can replace.

    Attributes:
        names: The latents that the rewrite takes out.
        sites: The sites whose densities become one factor, those latents included.
        details: Whatever else the rewrite's `apply` needs to know. It must be hashable.
        opened: Latents among `sites` that stay, but whose branch is no longer known.
        cost: The number of array elements that one evaluation of the factor computes.
    """

    rewrite: "Rewrite"
    names: tuple[str, ...]
    sites: tuple[str, ...]
    details: Any = None
    opened: tuple[str, ...] = ()
    cost: int = dataclasses.field(default=0, compare=False)


class Marginal(NamedTuple):
    """The log density of a match's sites without its latents, and a draw of those latents."""

    log_density: Callable[[], jax.Array]
    draw: Callable[[jax.Array], Named]


class Rewrite(abc.ABC):
    """A way to sum or integrate over one kind of latent.

    To add a rewrite, put a subclass in its own file and list it in `selection.REWRITES`.
    """

    @abc.abstractmethod
    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        """Returns a match that takes out `name`, or the reason why there is none.

        The match may take out others of the `latents` too. This method never raises.

        The program's data are abstract, so the answer holds for all data of these shapes. A
        rewrite tests its own conditions, and then returns `verified(program, Match(self, ...))`.
        """

    @abc.abstractmethod
    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        """Returns the marginal log density of the match's sites, and a sampler of its latents.

        `values` holds all the other latents, and `pseudo` the log pseudo-priors of `match.opened`.
        """


def dependents(program: Program, names: Collection[str]) -> tuple[str, ...]:
    """Returns the named latents and the sites whose densities depend on them, in program order."""
    causes_of, scored = causes(program.code.jaxpr), program.sites.names(*SCORED)
    return tuple(x for x in scored if x in names or not causes_of[x].isdisjoint(names))


@compiled
def log_marginal(program: Program, match: Match, values: Named, pseudo: Named) -> jax.Array:
    """Returns the log density of the match's sites, summed or integrated over its latents."""
    return match.rewrite.apply(program, match, values, pseudo).log_density()


def verified(program: Program, match: Match) -> Match | Reason:
    """Returns the match with its cost, after the tests that every rewrite must pass.

    The factor is traced without data, so that a limit which `apply` meets becomes a reason here.
    JAX keeps that trace for when the rewrite is applied.
    """
    sites = program.sites
    others = [name for name in sites.names("latent") if name not in match.names]
    values = {name: sites[name].stacked(jax.ShapeDtypeStruct) for name in others}
    real = jnp.result_type(float)
    pseudo = {name: jax.ShapeDtypeStruct(sites[name].axes, real) for name in match.opened}
    try:
        if unfixed := _with_unfixed_support(program, match):
            return Reason(
                f"the support of site {unfixed[0]!r} depends on {listed(match.names)}, or on its "
                "branch.",
                sites[unfixed[0]].spec.source,
                "Draw a latent with a fixed support, and compute this value from it. Or use "
                "inference.mcmc(model, inference.gibbs()).",
            )
        jaxpr = jax.make_jaxpr(log_marginal)(program, match, values, pseudo)
    except ModelError as error:
        return Reason(str(error))
    return dataclasses.replace(match, cost=costs.total(jaxpr, costs.elements))


def _with_unfixed_support(program: Program, match: Match) -> list[str]:
    """Returns the latents that stay in the model, but whose support is unknown without the sum.

    Each latent of `match.sites` that stays gets a flat prior on its support. That support must not
    depend on the latents that are taken out, nor on a branch that they choose.
    """
    sites = program.sites
    staying = [x for x in match.sites if sites[x].role == "latent" and x not in match.names]

    def depends_on_branch(name: str) -> bool:
        if len(sites.specs[name]) == 1:
            return sites[name].spec.is_partial
        by_branch = site_supports(program, [name])[name]
        first, *others = by_branch
        is_same = supports.is_static(by_branch) and all(one == first for one in others)
        return sites[name].spec.is_partial or not is_same

    moving = with_moving_support(program, staying, match.names, match.opened)
    return [x for x in staying if x in moving or (x in match.opened and depends_on_branch(x))]


def with_moving_support(
    program: Program, sites: Collection[str], latents: Collection[str], opened: Collection[str] = ()
) -> list[str]:
    """Returns the `sites` whose support depends on any of the `latents`."""

    def bounds(site: Site, _: PyTree) -> list | None:
        leaves = jax.tree.leaves(parts.all_supports(site.dist)) if site.name in sites else None
        return leaves and [x for x in leaves if isinstance(x, jax.Array)]

    if not sites:
        return []
    fixed = jax.eval_shape(lambda p: read_constants(p, bounds, latents, opened), program)
    return [x for x in sites if x not in fixed]
