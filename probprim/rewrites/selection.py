"""Chooses the cheapest rewrite for each latent that is to be summed or integrated out."""

import itertools
from collections.abc import Sequence

import jax

from .._util.cache import cached
from .._util.errors import ModelError, listed
from ..core.staging import Code, Program
from .counts import Counts
from .discrete import Discrete
from .laplace import Laplace
from .normal import Gaussian
from .protocol import OTHER_KIND, Match, Reason, Rewrite
from .ranges import discrete_names, finite_ranges

# Matches are applied in this order, and the earlier rewrite wins a tie.
REWRITES: tuple[Rewrite, ...] = (Counts(), Gaussian(), Discrete())
_LAPLACE = Laplace()


def choose(
    program: Program, names: Sequence[str] | None, may_approximate: bool = False
) -> tuple[Match, ...]:
    """Returns matches that share no site, and that together take out the named latents.

    If `names` is None, all the finite latents are taken out. `may_approximate` allows Laplace's
    approximation.
    """
    ranges = finite_ranges(program)
    wanted = ranges if names is None else names
    latents = tuple((name, ranges.get(name)) for name in program.sites if name in wanted)
    rewrites = (_LAPLACE, *REWRITES) if may_approximate else REWRITES
    return _choose(rewrites, program.code, tuple(map(jax.typeof, program.data)), latents)


@cached
def _choose(
    rewrites: tuple[Rewrite, ...], code: Code, data_types: tuple, latents: tuple
) -> tuple[Match, ...]:
    # Reasons are raised, and so never cached: they name lines, which equal `Code`s do not share.
    program = Program(list(data_types), code)
    remaining, matches = dict(latents), []
    while remaining:
        # Finite latents go last, since an error about another latent may explain theirs.
        name = min(remaining, key=lambda name: remaining[name] is not None)
        answers = [rewrite.match(program, name, remaining) for rewrite in rewrites]
        offers = [x for x in answers if isinstance(x, Match)]
        if not offers:
            reasons = (x for x in answers if isinstance(x, Reason) and x is not OTHER_KIND)
            raise ModelError(*next(reasons, _no_rewrite(program, name)))
        matches.append(min(offers, key=lambda match: match.cost))
        remaining = {x: one for x, one in remaining.items() if x not in matches[-1].names}
    matches.sort(key=lambda match: rewrites.index(match.rewrite))
    for first, second in itertools.combinations(matches, 2):
        if shared := [name for name in first.sites if name in second.sites]:
            raise ModelError(
                f"site {shared[0]!r} involves both {listed(first.names)} and "
                f"{listed(second.names)}, which cannot be taken out together.",
                code.sites[shared[0]].spec.source,
                "Leave one of them out of pp.marginalize.",
            )
    return tuple(matches)


def _no_rewrite(program: Program, name: str) -> Reason:
    """Returns the reason to give for a latent that no rewrite was written for."""
    if name in discrete_names(program):
        problem = "it has too many values, or no bound that is known before the model runs"
        remedy = "Bound it by a Python integer, or use inference.mcmc(model, inference.gibbs())."
    else:
        problem = "no rewrite knows an integral over its distribution"
        remedy = "Leave it out of pp.marginalize."
    source = program.sites[name].spec.source
    return Reason(f"site {name!r} cannot be marginalised: {problem}.", source, remedy)
