"""Bounds on the log evidence, as functions that can be differentiated.

Each returns its estimate, with the gradient of another expression, the surrogate. Higher
derivatives are those of that gradient.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

import probprim as pp
from probprim._util.keys import as_key

from ..runtime import arguments
from . import estimators
from .estimators import Choices
from .surrogates import finite_or_zero, held_once, likelihood_ratio, with_gradient_of


def elbo(
    num_draws: int = 1,
    *,
    enumerate: Sequence[str] = (),
    score: Sequence[str] = (),
    check: bool = True,
) -> Callable[..., jax.Array]:
    """The evidence lower bound, as a function `(key, model, guide, *args)`.

    The estimate is unbiased, and so are its derivatives by whatever the two functions close over.
    Gradients flow through continuous draws, "sticking the landing" (Roeder et al. 2017). Other
    sites get the score-function estimator with a leave-one-out baseline (Kool et al. 2019), and
    then at least two draws are made.

    Args:
        enumerate: Bernoulli or Categorical sites of the guide to sum over exactly instead.
        score: Continuous sites that are to get the score-function estimator too.
        check: Whether to refuse a model whose density may jump as a continuous draw moves, and a
            second derivative if the density's slope may.

    >>> model = lambda: pp.sample("x", dist.Normal(3.0))
    >>> def bound(loc):
    ...     guide = lambda: pp.sample("x", dist.Normal(loc))
    ...     return inference.elbo()(jax.random.key(0), model, guide)
    >>> round(float(jax.grad(bound)(1.0)), 3)
    2.0
    """
    choices = Choices(arguments.names(enumerate), arguments.names(score))
    return Elbo(arguments.count("num_draws", num_draws), choices, check)


def iw_elbo(num_draws: int, *, check: bool = True) -> Callable[..., jax.Array]:
    """The importance-weighted bound (Burda et al. 2016), as a function like `elbo`'s.

    Its gradient is the doubly reparameterised one (Tucker et al. 2019), or VIMCO (Mnih and Rezende
    2016) if the guide has discrete sites. A guide fitted to it is meant for `Fit.resample`.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> float(inference.iw_elbo(5)(jax.random.key(0), model, model))
    0.0
    """
    return _ImportanceWeighted(arguments.count("num_draws", num_draws), check)


@dataclass(frozen=True)
class Elbo:
    num_draws: int
    choices: Choices
    check: bool

    def num_gradients(self, model: Callable, guide: Callable, given: tuple) -> int:
        """At how many points one estimate scores the model."""
        return math.prod(self._counts(estimators.survey(model, guide, self.choices, given, False)))

    def _counts(self, survey: Any) -> tuple[int, int]:
        """Those of the draws, and of the enumerated values for each."""
        num_terms = max([1, *map(len, survey.assignments.values())])
        return max(self.num_draws, 2 * survey.has_scores), num_terms

    def __call__(
        self, key: jax.Array, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any
    ) -> jax.Array:
        key, given = as_key(key), (args, kwargs)
        survey = estimators.survey(model, guide, self.choices, given, self.check)
        count, num_terms = self._counts(survey)

        def term(key: jax.Array, assigned: dict) -> Any:
            run = estimators.draw(guide, self.choices, key, assigned, given)
            log_weight = pp.log_density(model)(run.latents, *args, **kwargs) - run.log_q
            held = estimators.replay(guide, self.choices, key, run, log_weight, given)
            return jnp.exp(run.enumerated), log_weight, held.sticky, run.scored

        terms = jax.vmap(jax.vmap(term, (None, 0), axis_size=num_terms), (0, None))
        chance, *rest = terms(jax.random.split(key, count), survey.assignments)
        log_weight, sticky, scored = (jnp.where(chance > 0, x, 0.0) for x in rest)
        parts, ratio = chance * log_weight, likelihood_ratio(scored)
        estimates = stop_gradient(parts.sum(1, keepdims=True))
        others = finite_or_zero((estimates.sum() - estimates) / max(count - 1, 1))
        value = ratio * parts - (ratio - 1) * chance * others
        ratio, chance, gain = held_once((ratio, chance, log_weight - others), log_weight)
        surrogate = ratio * (parts + chance * (sticky + gain * scored))
        return with_gradient_of(surrogate.sum(1).mean(), value.sum(1).mean(), survey.kink)


@dataclass(frozen=True)
class _ImportanceWeighted:
    num_draws: int
    check: bool

    def __call__(
        self, key: jax.Array, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any
    ) -> jax.Array:
        key, given, count = as_key(key), (args, kwargs), self.num_draws
        survey = estimators.survey(model, guide, Choices(), given, self.check)
        choices = Choices(sticks=not survey.has_scores)

        def log_weight(run: estimators.Run) -> jax.Array:
            return _unscaled_density(model, run.latents, given) - run.log_q

        def term(key: jax.Array) -> Any:
            run = estimators.draw(guide, choices, key, {}, given)
            moving = log_weight(run)
            held = estimators.replay(guide, choices, key, run, moving, given)
            return moving, log_weight(held), held.sticky, run.scored

        moving, still, sticky, scored = jax.vmap(term)(jax.random.split(key, count))
        bound = jax.nn.logsumexp(moving) - jnp.log(count)
        ratio = likelihood_ratio(scored.sum())
        value = ratio * bound
        shares, ratio, bound = held_once((jax.nn.softmax(moving), ratio, bound), moving)
        moving, still = (jnp.where(shares > 0, x, 0.0) for x in (moving, still))
        # What acts through the draws gets squared weights. What acts directly gets plain ones.
        surrogate = shares**2 @ (moving - still) + shares @ (still + sticky)
        if survey.has_scores:
            others = finite_or_zero(_without_each(stop_gradient(moving), shares > 0))
            surrogate += (bound - others) @ scored
            value -= others @ (likelihood_ratio(scored) - 1)
        return with_gradient_of(ratio * surrogate, value, survey.kink)


def _without_each(log_weights: jax.Array, counts: jax.Array) -> jax.Array:
    """For each draw, the bound from the others."""
    others = ~jnp.eye(len(log_weights), dtype=bool) & counts
    totals = jax.nn.logsumexp(jnp.where(others, log_weights, -jnp.inf), axis=1)
    return jnp.where(others.any(1), totals - jnp.log(max(len(log_weights) - 1, 1)), 0.0)


def _unscaled_density(model: Callable, values: dict, given: Any) -> jax.Array:
    def score(site: pp.Site, key: Any, value: Any) -> tuple[Any, jax.Array]:
        if site.scale is not None:
            raise pp.ModelError(
                f"site {site.name!r} is scaled, as in a minibatch, so iw_elbo would be biased.",
                site.source,
                "Use elbo(), or all the rows.",
            )
        value = site.obs if value is None else value
        return value, site.log_prob(value).sum()

    terms = pp.interpret(model, score, summed=True)(None, values, *given[0], **given[1])[1]
    return sum(terms.values(), jnp.zeros(()))
