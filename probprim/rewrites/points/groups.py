"""Finds the latents that are a group's own, and integrates the continuous ones out of its density.

For any value u of a group's own latents, Bayes' rule gives the density of its points y as

    p(y | rest) = p(y | u) p(u | rest) / p(u | y, rest)

(Chib 1995). The rewrites prove that both conditionals of u are conjugate. The formula is evaluated
at the mean of the second, where no factor is small for the others to cancel.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

from ..._util import compat
from ..._util.errors import ModelError, listed
from ...analysis.influence import causes
from ...analysis.missing import may_mask_nan
from ...core.site import Named
from ...core.staging import Program
from ...distributions import scoring
from ...jaxpr.unused_nan import ignoring_unused_nan
from .. import counts
from ..protocol import Match
from ..selection import choose
from ..terms import all_terms, score_sites
from .reads import Reads, flat, flat_terms, places, with_entries

# The most entries that one group may own, since each draw factors a dense matrix with a row for
# each. It is a round choice: a lower limit refuses more models, and the cost grows as its cube.
_MOST_OWN_ENTRIES = 256


class Integral(NamedTuple):
    """The latents of a match, by group.

    Attributes:
        members: By group, the places of its own entries among all those of the match's latents.
            Rows are filled up with the number of those entries.
    """

    match: Match
    members: np.ndarray


def refusal(program: Program, site: str, latent: str, reason: str) -> ModelError:
    """Returns the error for a latent that belongs to the groups, but cannot be taken out."""
    return ModelError(
        f"the groups of site {site!r} have their own entries of {latent!r}, which cannot be summed "
        f"or integrated out: {reason}",
        program.sites[latent].spec.source,
        f"Refit without each group: inference.cross_validate(model, {site!r}, groups=...).",
    )


def own_latents(program: Program, site: str, groups: np.ndarray) -> tuple[dict, str | None]:
    """Returns the groups' own latents, and the name of one that ties groups together, or None.

    A latent is the groups' own if no entry of it is read by the terms of two groups. The first
    result maps each such latent to the group of each of its entries, or -1. A term that reads a
    group's entry joins that group, so that the effect of a school is found through the priors of
    its classes. An imputed value belongs to the data, and so to no group.
    """
    sites = program.sites
    candidates = [name for name in sites.names("latent") if not sites[name].spec.is_partial]
    if not candidates:
        return {}, None
    reads, own, tied = Reads(program, candidates), {}, None
    of_terms, of_entries = np.full(reads.num_terms, -1), np.full(reads.num_entries, -1)
    of_terms[places(reads.terms, [site])] = groups.ravel()
    while True:
        for name in list(candidates):
            span = places(reads.entries, [name])
            if (owners := _owners(reads, span, of_terms)) is None:
                candidates.remove(name)
                tied = tied or (name if name in own else None)
            elif (owners >= 0).any():
                own[name] = of_entries[span] = owners
        highest = reads.extremes(of_entries)[1]
        is_joining = (of_terms < 0) & (highest >= 0)
        if not is_joining.any():
            return own, tied
        of_terms[is_joining] = highest[is_joining]


def _owners(reads: Reads, span: np.ndarray, of_terms: np.ndarray) -> np.ndarray | None:
    """Returns the group whose terms read each entry in `span`, or -1 where no group's do.

    Returns None if two groups read one entry. `of_terms` has the group of each term, or -1.
    """
    owners, unseen = np.full((2, reads.num_entries), -1)
    unseen[span] = span
    is_grouped = of_terms >= 0
    groups = of_terms[is_grouped]
    while (found := np.stack(reads.extremes(unseen))[:, is_grouped]).max(initial=-1) >= 0:
        entries = found[found >= 0]
        owners[entries] = np.broadcast_to(groups, found.shape)[found >= 0]
        unseen[entries] = -1
        read = np.stack(reads.extremes(owners))[:, is_grouped]
        if ((read >= 0) & (read != groups)).any():
            return None
    return owners[span]


def mixed_effect(program: Program, site: str, groups: np.ndarray) -> str | None:
    """Returns a latent with an entry for each group, where data index the site's rows by group.

    If the groups have no latents of their own, then the model has mixed its entries on the way, as
    `(a - a.mean())[group]` and `cumsum(steps)[group]` do. An effect that sums to zero, or a walk
    from zero, may have one entry fewer.
    """
    by_row, lengths = groups.reshape(len(groups), -1).max(1), set()
    for index in filter(compat.is_readable, program.data):
        if index.shape == by_row.shape and index.dtype.kind in "iu":
            pairs = np.unique(np.stack([by_row, index], 1)[by_row >= 0], axis=0)
            if len(pairs) == by_row.max() + 1 == len(set(pairs[:, 1])):
                lengths |= {pairs[:, 1].max() + 1, pairs[:, 1].max()}
    parents = causes(program.code.jaxpr)[site]
    for name in program.sites.names("latent"):
        if name in parents and any(map(lengths.intersection, program.sites[name].shapes)):
            return name
    return None


def integrals_over(program: Program, site: str, own: dict, num_groups: int) -> list[Integral]:
    """Returns the integrals over the groups' own latents, which must all be continuous."""
    try:
        matches = choose(program, list(own))
    except ModelError as error:
        reason = str(error).splitlines()[0]
        culprit = next((name for name in own if repr(name) in reason), next(iter(own)))
        raise refusal(program, site, culprit, reason.split(" out: ")[-1]) from None
    integrals = []
    for match in matches:
        owners = np.concatenate([own[name] for name in match.names])
        entries = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        ranks = np.arange(len(entries)) - np.searchsorted(owners[entries], owners[entries])
        if ranks.max() >= _MOST_OWN_ENTRIES:
            reason = f"one has {ranks.max() + 1:,} entries of {listed(match.names)}."
            raise refusal(
                program, site, match.names[0], f"{reason} The limit is {_MOST_OWN_ENTRIES}."
            )
        members = np.full((num_groups, ranks.max() + 1), len(owners), np.int32)
        members[owners[entries], ranks] = entries
        integrals.append(Integral(match, members))
    return integrals


def integrated(
    program: Program, latents: Named, site: str, integrals: list[Integral]
) -> tuple[jax.Array, jax.Array]:
    """Returns the site's terms at some value u, and each group's log ratio of u's conditionals."""
    ratios = jnp.zeros(())
    for match, members in integrals:
        without = dataclasses.replace(match, sites=tuple(x for x in match.sites if x != site))
        rule = _count_ratios if isinstance(match.rewrite, counts.Counts) else _normal_ratios
        means, own_ratios = rule(program, latents, match, without, members)
        latents, ratios = latents | means, ratios + own_ratios
    return flat_terms(program, latents)[site][0], ratios


def _by_group(x: jax.Array, members: np.ndarray) -> jax.Array:
    """Returns the entries of `x` with a row for each group, padded with zeros."""
    return x.take(members, 0, mode="fill", fill_value=0)


def _count_ratios(
    program: Program, latents: Named, whole: Match, without: Match, members: np.ndarray
) -> tuple[Named, jax.Array]:
    """Returns a value u of a Beta or Gamma latent, and each group's log ratio of conditionals.

    The ratio is p(u | rest) / p(u | y, rest). The match `whole` has the site of y, and `without`
    lacks it.
    """
    after, before = (counts.conditional(program, one, latents) for one in (whole, without))
    point = counts.central_point(after)
    ratios = scoring.score(before, point) - scoring.score(after, point)
    return {whole.names[0]: point}, _by_group(ratios.ravel(), members).sum(1)


def _normal_ratios(
    program: Program, latents: Named, whole: Match, without: Match, members: np.ndarray
) -> tuple[Named, jax.Array]:
    """Returns the mean u of Normal latents given y, and each group's log ratio of conditionals.

    The ratio is p(u | rest) / p(u | y, rest). The match `whole` has the site of y, and `without`
    lacks that site. Both log densities are quadratic in u, so one Newton step reaches the mean.
    """
    start = flat([latents[name] for name in whole.names]).astype(float)

    def conditional(match: Match) -> Callable:
        """Returns a function from u to each group's step to the mean, and its log density at u.

        The log density omits a constant, which cancels in the ratio.
        """

        def log_joint(program: Program, latents: Named, u: jax.Array) -> jax.Array:
            values = latents | with_entries(program, match.names, u)
            return flat(all_terms(score_sites(program, values, match.sites))).sum()

        def guarded(u: jax.Array) -> jax.Array:
            if may_mask_nan(program):
                return ignoring_unused_nan(log_joint, program, latents, u)
            return log_joint(program, latents, u)

        # No term reads two groups, so one product gives a column of every group's precision.
        def column(entries: jax.Array | np.ndarray) -> jax.Array:
            direction = jnp.zeros_like(start).at[entries].set(-1.0, mode="drop")
            return _by_group(jax.jvp(jax.grad(guarded), [start], [direction])[1], members)

        padding = jnp.eye(members.shape[1]) * (members == len(start))[:, None]
        factor = jnp.linalg.cholesky(jax.vmap(column, 1, 2)(members) + padding)

        def at(u: jax.Array) -> tuple[jax.Array, jax.Array]:
            slope = _by_group(jax.grad(guarded)(u), members)
            step = linalg.cho_solve((factor, True), slope[..., None])[..., 0]
            return step, (jnp.log(jnp.diagonal(factor, 0, 1, 2)) - slope * step / 2).sum(1)

        return at

    after, before = conditional(whole), conditional(without)
    mean = start.at[members].add(after(start)[0], mode="drop")
    return with_entries(program, whole.names, mean), before(mean)[1] - after(mean)[1]
