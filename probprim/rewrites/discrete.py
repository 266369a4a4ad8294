"""Sums over finite discrete latents."""

import itertools
import math
from collections.abc import Collection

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
from .terms import all_terms, score_sites, where_inactive


class Discrete(Rewrite):
    """Sums over all the finite latents together. A match's `details` has the ranges of each."""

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
        sites, scales = program.sites, _scales(program, match, values)
        variables = [
            Variable(name, shape, len(one), scale=scales.get(name))
            for name, ranges in zip(match.names, match.details)
            for shape, one in zip(sites[name].shapes, ranges)
        ]
        starts = [one.start for ranges in match.details for one in ranges]

        def latents(labels: list[jax.Array]) -> Named:
            return sites.unflatten(match.names, map(jnp.add, labels, starts))

        def terms(labels: list[jax.Array]) -> list[jax.Array]:
            scored = score_sites(program, values | latents(labels), match.sites, match.names)
            # An inactive latent is held at its first value, so that the sum counts it once.
            inactive = [
                (one.name, jnp.where(x == 0, 0.0, -jnp.inf))
                for one, x in zip(variables, labels)
                if sites[one.name].may_be_inactive
            ]
            priors = [*pseudo.items(), *inactive]
            return all_terms(scored) + [where_inactive(scored[x].active, y) for x, y in priors]

        def log_density() -> jax.Array:
            try:
                return elimination.log_sum(terms, variables)
            except elimination.TooLarge as error:
                raise _too_large(program, error.names, error.size) from None

        return Marginal(log_density, lambda key: latents(elimination.draw(key, terms, variables)))


def _too_large(program: Program, names: list[str], size: int) -> ModelError:
    count = f"{size:,}" if size < 10**12 else f"about 10^{math.log10(size):.0f}"
    return ModelError(
        f"summing out {listed(names)} would take {count} terms, since the model "
        f"uses that many of their values together. The limit is {MOST_VALUES:,}.",
        program.sites[names[0]].spec.source,
        "Let each row depend only on its own values, and each step of a scan on the last "
        "few. Or draw them with inference.mcmc(model, inference.gibbs()).",
    )


def _why_biased(program: Program, finite: Collection[str]) -> Reason | None:
    """A minibatch only estimates a density, and the log of a sum of estimates is biased."""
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
    if not (names := [name for name in match.names if program.sites[name].in_minibatch]):
        return {}

    def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        value = program.sites[site.name].zeros() if site.name in match.names else value
        return site.obs if value is None else value, site.scale

    _, scales = run_program(program, note, None, values)
    return {name: scales[name].max() for name in names}
