"""Estimates the mean of a program's output, term by term.

Each term is replaced by a number that has the term's mean, and the derivatives of that mean, in
expectation. A pathwise draw needs nothing for that. A scored draw weighs the terms that depend on
it by its likelihood ratio (Schulman et al. 2015; Foerster et al. 2018). A measure-valued one adds
the change in those terms if it had been different. Over the enumerated latents, a term's mean is
the derivative of their log normaliser when the term is added to their log density, so variable
elimination finds all the means at once (Darwiche 2003).
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import distributions as dist

from .._util.gradients import finite_or_zero
from .._util.surrogates import with_value
from ..analysis.influence import causes
from ..core.site import Key, Named, Site
from ..core.staging import Program
from ..core.walker import run_program
from ..distributions import parts
from ..jaxpr.layout import PyTree
from ..rewrites.discrete import Finite, too_large
from ..rewrites.sums.elimination import TooLarge
from ..rewrites.terms import Scored, all_terms, site_terms, within_support
from . import rules
from .rules import Draw, Estimator
from .spans import Spans, spans_of, total_over
from .terms import is_term, with_terms

# A sum of up to this many runs is written out, so that XLA fuses it with what reads it. The number
# is a judgement: a higher one makes the program larger.
_MOST_UNROLLED = 8
# The chance that an impossible class is given. A sum in logarithms loses the derivative by a chance
# of 0, and keeps it for this one. A larger chance would bias the mean. The square of a much smaller
# one, which a second derivative needs, would underflow in float32.
_LEAST_CHANCE = 1e-18


class Simulation(NamedTuple):
    """One run of the program. `scored` has the log densities of the enumerated latents."""

    terms: Named
    draws: dict[str, Draw]
    scored: dict[str, Scored]


class _Swap(NamedTuple):
    """Values that take the place of a site's draws wherever `flags` is true."""

    flags: jax.Array
    values: jax.Array


def estimate(
    key: jax.Array,
    program: Program,
    estimators: Mapping[str, Estimator],
    ranges: Mapping[str, tuple[range, ...]],
    num_samples: int,
) -> list[jax.Array]:
    """Returns an estimate of the mean of each output of a `guarded` program.

    `ranges` holds the latents that are to be enumerated, with the range of each leaf.
    """
    keys = jax.random.split(key, num_samples)
    varying = {name for name, one in estimators.items() if one != "pathwise"}
    if not varying:
        outs = jax.vmap(lambda key: run_program(program, _simulated, key)[0])(keys)
        return [x.mean(0) for x in outs]
    varying = _with_descendants(program, varying)
    work = _Work(with_terms(program, varying), estimators, ranges)
    runs = jax.vmap(work.run)(keys)
    baselines = jax.tree.map(_mean_of_the_others, runs.terms)
    return [x.mean(0) for x in jax.vmap(work.outputs)(keys, runs, baselines)]


def _mean_of_the_others(terms: jax.Array) -> jax.Array:
    """Returns a baseline for each run along the first axis, which its own draws do not affect."""
    fixed = finite_or_zero(lax.stop_gradient(terms))
    total = functools.reduce(jnp.add, fixed) if len(fixed) <= _MOST_UNROLLED else fixed.sum(0)
    return (total - fixed) / max(len(fixed) - 1, 1)


def _simulated(site: Site, key: Key, _: PyTree) -> tuple[PyTree, None]:
    return site.sample(key), None


def _with_descendants(program: Program, names: set[str]) -> set[str]:
    """Returns the named latents, and all the latents that depend on them however indirectly."""
    parents = causes(program.code.jaxpr)
    latents = program.sites.names("latent")
    while more := {x for x in latents if not names.isdisjoint(parents[x])} - names:
        names = names | more
    return names


@dataclasses.dataclass(frozen=True)
class _Work:
    """The steps of an estimate from one key, for a program whose terms are marked."""

    program: Program
    estimators: Mapping[str, Estimator]
    ranges: Mapping[str, tuple[range, ...]]

    def run(self, key: jax.Array, given: Named | None = None) -> Simulation:
        """Runs the program once.

        `given` maps an enumerated latent to the value at which to score it, or a measure-valued one
        to a `_Swap`. Any other latent is drawn by its estimator.
        """

        def visit(site: Site, key: Any, given: Any) -> tuple[PyTree, PyTree]:
            if site.kind != "sample":
                return site.obs, site.obs if is_term(site.name) else None
            if given is None or isinstance(given, _Swap):
                made = rules.draw(self.estimators[site.name], site, key)
                if given is not None:
                    value = jnp.where(given.flags, given.values, made.value)
                    made = dataclasses.replace(made, value=value)
                return made.value, made
            whole = dataclasses.replace(site, scale=None, dist=_as_enumerated(site.dist))
            scored = site_terms(self.program.sites[site.name], whole, given)
            value = within_support(site, given) if site.substitute is None else site.substitute
            return value, scored

        results = run_program(self.program, visit, key, given)[1]
        terms = {name: x for name, x in results.items() if is_term(name)}
        draws = {name: x for name, x in results.items() if isinstance(x, Draw)}
        scored = {name: x for name, x in results.items() if isinstance(x, Scored)}
        return Simulation(terms, draws, scored)

    def outputs(self, key: jax.Array, run: Simulation, baselines: Named) -> list[jax.Array]:
        """Returns the program's outputs in one run, with each term replaced by its estimate."""
        shapes = {x: y.log_weight.shape for x, y in run.draws.items() if y.log_weight is not None}
        spans = spans_of(self.program, shapes) if shapes else {}
        if self.ranges:
            terms = self._enumerated(key, run, spans, baselines)
        else:
            terms = _weighted(run, spans, baselines)
        for name, made in run.draws.items():
            if made.changes is not None:
                terms = jax.tree.map(jnp.add, terms, self._by_swaps(key, run, spans, name))
        values = terms | {name: made.value for name, made in run.draws.items()}
        return run_program(self.program, _replayed, None, values)[0]

    def _enumerated(self, key: jax.Array, run: Simulation, spans: Spans, baselines: Named) -> Named:
        """Returns the mean of each weighted term over the enumerated latents."""
        finite = Finite(self.program, self.ranges)

        def log_normaliser(tilts: Named, signs: Named) -> jax.Array:
            def terms(latents: Named) -> list[jax.Array]:
                run = self.run(key, latents)
                # A value of no probability may be infinite, so infinities are counted apart.
                tilted = [
                    jnp.where(jnp.isfinite(x), tilts[name], signs[name])
                    * jnp.where(jnp.isfinite(x), x, jnp.sign(lax.stop_gradient(x)))
                    for name, x in _weighted(run, spans, baselines).items()
                ]
                return all_terms(run.scored) + finite.resting_terms(latents, run.scored) + tilted

            return finite.log_sum(terms)

        zeros = jax.tree.map(jnp.zeros_like, run.terms)
        try:
            means, signs = jax.grad(log_normaliser, (0, 1))(zeros, zeros)
        except TooLarge as error:
            raise too_large(self.program, error, 'give them the estimator "score"') from None
        signs = lax.stop_gradient(signs)
        # An infinite value counts only if its chance is well above that of an impossible class.
        least = 1000 * _LEAST_CHANCE
        return jax.tree.map(lambda x, y: jnp.where(abs(y) < least, x, y * jnp.inf), means, signs)

    def _by_swaps(self, key: jax.Array, run: Simulation, spans: Spans, name: str) -> Named:
        """Returns zeros that have the measure-valued derivative of each term through one site.

        Entries that no term reads together have one colour, and are all swapped in the same run.
        """
        alternatives, changes = run.draws[name].alternatives, run.draws[name].changes
        assert alternatives is not None and changes is not None
        *shape, count = changes.shape
        own = spans_of(self.program, {name: tuple(shape)}, with_data=False)
        own = {term: each for term, each in own.items() if each}
        by_axis = zip(*(each[name] for each in own.values()))
        widths = [max(span.width for span in some) for some in by_axis][: len(shape)]
        places = [x % width for x, width in zip(np.indices(shape), widths)]
        colours = np.ravel_multi_index(places, widths) if places else np.zeros(shape, int)
        no_baselines = dict.fromkeys(run.terms, 0.0)
        plain = _weighted(run, spans, no_baselines)

        def add(totals: Named, number: jax.Array) -> tuple[Named, None]:
            flags, which = colours == number // count, number % count
            swapped = self.run(key, {name: _Swap(flags, alternatives[..., which])})
            gains = lax.stop_gradient(
                jax.tree.map(jnp.subtract, _weighted(swapped, spans, no_baselines), plain)
            )
            masses = jnp.where(flags, changes[..., which], 0)
            more = {x: total_over(own[x][name], masses) * finite_or_zero(gains[x]) for x in own}
            return totals | {term: totals[term] + x for term, x in more.items()}, None

        zeros = jax.tree.map(jnp.zeros_like, run.terms)
        return lax.scan(add, zeros, jnp.arange(math.prod(widths) * count))[0]


def _replayed(site: Site, key: Key, given: PyTree) -> tuple[PyTree, None]:
    return site.obs if given is None else given, None


def _as_enumerated(distribution: PyTree) -> PyTree:
    """Returns the distribution unmasked, and with `_LEAST_CHANCE` for each impossible class."""

    def log_of(chance: jax.Array) -> jax.Array:
        chance = jnp.asarray(chance, float)
        return jnp.log(with_value(chance, jnp.where(chance == 0, _LEAST_CHANCE, chance)))

    def plain(part: Any) -> parts.Part:
        base: Any = parts.unwrapped(part)
        if type(base) is dist.BernoulliProbs:
            base = dist.BernoulliLogits(log_of(base.probs) - log_of(1 - base.probs))
        elif type(base) is dist.CategoricalProbs:
            base = dist.CategoricalLogits(log_of(base.probs))
        if base is part:
            return part
        return base.expand(part.shape()[: len(part.shape()) - base.event_dim])

    return parts.map_parts(plain, distribution)


def _weighted(run: Simulation, spans: Spans, baselines: Named) -> Named:
    """Returns each term times the weights of the draws that the term depends on.

    A weight has a mean of 1, so a baseline changes only the variance. It lowers that where the
    weight is always 1, as a score's is. It would raise it for a weight of the user's.
    """

    def weighted(name: str, term: jax.Array) -> jax.Array:
        own = spans.get(name, {})
        if not own:
            return term
        each = (total_over(x, run.draws[site].log_weight) for site, x in own.items())
        log_weight = functools.reduce(jnp.add, each)
        if not all(run.draws[site].is_score for site in own):
            return (term * jnp.exp(log_weight)).astype(term.dtype)
        excess = jnp.expm1(log_weight)
        return (term + excess * finite_or_zero(term - baselines[name])).astype(term.dtype)

    return {name: weighted(name, term) for name, term in run.terms.items()}
