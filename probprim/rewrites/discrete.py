"""Sums over finite discrete latents.

The sites that depend on those latents become a function from their values to unsummed terms, and
`sums/` eliminates the latents from that function. All the branches that such a latent chooses among
are scored. A latent in a branch that is not taken must add a factor of 1 to the sum, so a finite
one is held at its first value, and one that stays in the model gets a pseudo-prior (Carlin and Chib
1995).
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed
from ..analysis.influence import causes
from ..core.inventory import SCORED
from ..core.site import Key, Named, Site
from ..core.staging import Program
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from .protocol import OTHER_KIND, Latents, Marginal, Match, Reason, Rewrite, dependents, verified
from .sums import elimination
from .sums.tables import MOST_VALUES, Variable
from .terms import Scored, all_terms, score_sites, where_inactive


class Discrete(Rewrite):
    """The sum over all the finite latents together. A match's `details` holds their ranges."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        if latents[name] is None:
            return OTHER_KIND
        finite = {x: ranges for x, ranges in latents.items() if ranges is not None}
        if reason := _why_biased(program, finite):
            return reason
        sites = program.sites
        staying = set(sites.names("latent")) - set(finite)
        reached = dependents(program, finite)
        # A latent that stays is made whichever branch is taken, so its whole `cond` is summed.
        conds = {sites[x].cond for x in reached if x in staying} - {None}
        summed = tuple(x for x in sites.names(*SCORED) if x in reached or sites[x].cond in conds)
        opened = tuple(x for x in summed if x in staying and sites[x].in_branch)
        return verified(program, Match(self, tuple(finite), summed, tuple(finite.values()), opened))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        scales = _scales(program, match, values)
        finite = Finite(program, dict(zip(match.names, match.details)), scales)

        def terms(latents: Named) -> list[jax.Array]:
            scored = score_sites(program, values | latents, match.sites, match.names)
            priors = [where_inactive(scored[name].active, x) for name, x in pseudo.items()]
            return all_terms(scored) + priors + finite.resting_terms(latents, scored)

        def log_density() -> jax.Array:
            try:
                return finite.log_sum(terms)
            except elimination.TooLarge as error:
                remedy = "draw them with inference.mcmc(model, inference.gibbs())"
                raise too_large(program, error, remedy) from None

        return Marginal(log_density, lambda key: finite.draw(key, terms))


class Finite:
    """Some finite latents, with the `ranges` of their leaves, as the variables of an elimination.

    An argument called `terms` is a function from the latents' values to the terms of a log density.
    `scales` holds the weight of each latent that is in a minibatch.
    """

    def __init__(
        self, program: Program, ranges: Mapping[str, tuple[range, ...]], scales: Named | None = None
    ):
        self._sites, self._ranges = program.sites, ranges
        self.variables = [
            Variable(name, shape, len(one), scale=(scales or {}).get(name))
            for name, each in ranges.items()
            for shape, one in zip(self._sites[name].shapes, each)
        ]

    def values(self, labels: list[jax.Array]) -> Named:
        """Returns the latents' values, given each variable's labels, which count from 0."""
        starts = (one.start for each in self._ranges.values() for one in each)
        return self._sites.unflatten(self._ranges, map(jnp.add, labels, starts))

    def resting_terms(self, latents: Named, scored: Mapping[str, Scored]) -> list[jax.Array]:
        """Returns terms that hold an inactive latent at its first value, to count it once."""
        return [
            where_inactive(scored[name].active, jnp.where(x == one.start, 0.0, -jnp.inf))
            for name, each in self._ranges.items()
            if self._sites[name].may_be_inactive
            for x, one in zip(jax.tree.leaves(latents[name]), each)
        ]

    def log_sum(self, terms: Callable[[Named], list]) -> jax.Array:
        return elimination.log_sum(lambda labels: terms(self.values(labels)), self.variables)

    def independent_logits(self, terms: Callable[[Named], list]) -> jax.Array | None:
        return elimination.independent_logits(lambda x: terms(self.values(x)), *self.variables)

    def draw(self, key: jax.Array, terms: Callable[[Named], list]) -> Named:
        labels = elimination.draw(key, lambda labels: terms(self.values(labels)), self.variables)
        return self.values(labels)


def too_large(program: Program, error: elimination.TooLarge, otherwise: str) -> ModelError:
    """Returns the error for a sum of too many terms. `otherwise` is a second remedy."""
    names, size = error.names, error.size
    count = f"{size:,}" if size < 10**12 else f"about 10^{math.log10(size):.0f}"
    return ModelError(
        f"summing out {listed(names)} would take {count} terms, since the model "
        f"uses that many of their values together. The limit is {MOST_VALUES:,}.",
        program.sites[names[0]].spec.source,
        "Let each row depend only on its own values, and each step of a scan on the last "
        f"few. Or {otherwise}.",
    )


def _why_biased(program: Program, finite: Collection[str]) -> Reason | None:
    """Returns a reason if a site is in a minibatch, and reads a finite latent from outside it.

    A minibatch only estimates a density, and the log of a sum of estimates is biased.
    """
    batched = {name: entry for name, entry in program.sites.items() if entry.in_minibatch}
    causes_of = causes(program.code.jaxpr) if batched else {}
    for (name, entry), latent in itertools.product(batched.items(), finite):
        has_same_rows = latent in batched and batched[latent].plates == entry.plates
        if latent in causes_of[name] and not has_same_rows:
            return Reason(
                f"site {name!r} is in a minibatch that {latent!r} is not in, so the sum over that "
                "would be biased.",
                entry.spec.source,
                "Use all the rows.",
            )
    return None


def _scales(program: Program, match: Match, values: Named) -> Named:
    """Returns the weights of the latents that are in a minibatch."""
    names = [name for name in match.names if program.sites[name].in_minibatch]
    if not names:
        return {}

    def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        value = program.sites[site.name].zeros() if site.name in match.names else value
        return site.obs if value is None else value, site.scale

    _, scales = run_program(program, note, None, values)
    return {name: scales[name].max() for name in names}
