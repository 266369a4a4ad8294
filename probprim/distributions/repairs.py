"""The table of NumPyro densities that are computed here instead.

Each has a test that shows NumPyro's wrong answer, so that it can go when NumPyro is mended.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jax.scipy.special import gammaln, xlogy
from numpyro import distributions as dist

from .special import deviance, log1mexp, log_mass, log_sigmoid, log_tail, stirling_rest

# Scores an inner distribution, with its own support and repairs.
Score = Callable[[Any, jax.Array], jax.Array]
Repair = Callable[[Any, jax.Array, Score], jax.Array]

REPAIRS: dict[type, Repair] = {}


def log_prob(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    for cls in type(d).__mro__:
        if cls in REPAIRS:
            return REPAIRS[cls](d, x, score)
        if "log_prob" in vars(cls):  # A subclass with a density of its own keeps it.
            break
    return d.log_prob(x)


def sample(d: Any, key: jax.Array, shape: tuple[int, ...] = ()) -> Any:
    """NumPyro's multinomials need a count that is known while tracing."""
    if isinstance(d, dist.ExpandedDistribution) and _is_multinomial(d.base_dist):
        return sample(d.base_dist, key, d.batch_shape)
    if not _is_multinomial(d):
        return d.sample(key)
    shape = (shape or d.batch_shape) + d.event_shape
    if isinstance(d, dist.DirichletMultinomial):
        key, weights_key = jax.random.split(key)
        probs = jax.random.dirichlet(weights_key, jnp.broadcast_to(_real(d.concentration), shape))
    else:
        probs = jnp.broadcast_to(d.probs, shape)
    return jax.random.multinomial(key, jnp.broadcast_to(_real(d.total_count), shape[:-1]), probs)


def _is_multinomial(d: Any) -> bool:
    return type(d) in (dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial)


def _repairs(*classes: type) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        REPAIRS.update(dict.fromkeys(classes, repair))
        return repair

    return register


def _real(x: Any) -> jax.Array:
    return jnp.asarray(x, float)


def _pick(rows: jax.Array, index: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(rows.shape[:-1], index.shape)
    rows, index = jnp.broadcast_to(rows, shape + rows.shape[-1:]), jnp.broadcast_to(index, shape)
    return jnp.take_along_axis(rows, index[..., None], -1, mode="promise_in_bounds")[..., 0]


@_repairs(dist.BernoulliLogits)
def _bernoulli_logits(d: Any, x: jax.Array, _: Score) -> jax.Array:
    return log_sigmoid((2 * _real(x) - 1) * d.logits)


@_repairs(dist.BernoulliProbs)
def _bernoulli_probs(d: Any, x: jax.Array, _: Score) -> jax.Array:
    return jnp.log(jnp.where(x == 1, _real(d.probs), 1 - d.probs))


@_repairs(dist.CategoricalProbs)
def _categorical_probs(d: Any, x: jax.Array, _: Score) -> jax.Array:
    return jnp.log(_pick(_real(d.probs), x))


@_repairs(dist.Poisson)
def _poisson(d: Any, x: jax.Array, _: Score) -> jax.Array:
    return -stirling_rest(_real(x)) - deviance(_real(x), _real(d.rate))


def _binomial_rest(successes: jax.Array, failures: jax.Array) -> jax.Array:
    return stirling_rest(successes + failures) - stirling_rest(successes) - stirling_rest(failures)


@_repairs(dist.BinomialProbs)
def _binomial_probs(d: Any, x: jax.Array, _: Score) -> jax.Array:
    k, n = _real(x), _real(d.total_count)
    return _binomial_rest(k, n - k) - deviance(k, n * d.probs) - deviance(n - k, n * (1 - d.probs))


@_repairs(dist.BinomialLogits)
def _binomial_logits(d: Any, x: jax.Array, _: Score) -> jax.Array:
    k, n, logits = _real(x), _real(d.total_count), _real(d.logits)
    # Far out, where a probability would underflow, the density is linear in the logit.
    near = jnp.where(logits < -35, -35.0, jnp.where(logits > 35, 35.0, logits))
    odds = jnp.exp(near)
    failures = n / (1 + odds)
    deviances = deviance(k, failures * odds) + deviance(n - k, failures)
    beyond = (logits - near) * jnp.where(logits < 0, k, k - n)
    return _binomial_rest(k, n - k) - deviances + beyond


@_repairs(dist.MultinomialProbs)
def _multinomial(d: Any, x: jax.Array, _: Score) -> jax.Array:
    k, n = _real(x), _real(d.total_count)
    return stirling_rest(n) - (stirling_rest(k) + deviance(k, n[..., None] * d.probs)).sum(-1)


@_repairs(dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialProbs)
def _negative_binomial(d: Any, x: jax.Array, _: Score) -> jax.Array:
    k, r = _real(x), _real(d.concentration)
    q = 1 / (1 + _real(d.rate))
    p = 1 / (1 + 1 / _real(d.rate))
    return (
        _binomial_rest(r, k)
        - jnp.log1p(k / r)
        - deviance(r, (r + k) * p)
        - deviance(k, (r + k) * q)
    )


@_repairs(dist.Gamma)
def _gamma(d: Any, x: jax.Array, _: Score) -> jax.Array:
    shape, rate = _real(d.concentration), _real(d.rate)
    return shape * jnp.log(rate) - gammaln(shape) + xlogy(shape - 1, x) - rate * x


@_repairs(dist.StudentT)
def _student_t(d: Any, x: jax.Array, _: Score) -> jax.Array:
    half = _real(d.df) / 2
    gammas = stirling_rest(half + 0.5) - stirling_rest(half) + (half - 0.5) * jnp.log1p(0.5 / half)
    constant = gammas - 0.5 - 0.5 * jnp.log(2 * jnp.pi) - jnp.log(_real(d.scale))
    return constant - (half + 0.5) * jnp.log1p(((x - d.loc) / d.scale) ** 2 / d.df)


@_repairs(dist.OrderedLogistic)
def _ordered_logistic(d: Any, x: jax.Array, _: Score) -> jax.Array:
    cuts = _real(d.cutpoints)
    is_first, is_last = x == 0, x == cuts.shape[-1]
    low, high = _pick(cuts, jnp.maximum(x - 1, 0)), _pick(cuts, jnp.minimum(x, cuts.shape[-1] - 1))
    below = jnp.where(is_last, 0.0, log_sigmoid(high - d.predictor))
    above = jnp.where(is_first, 0.0, log_sigmoid(d.predictor - low))
    is_end = is_first | is_last
    return below + above + jnp.where(is_end, 0.0, log1mexp(jnp.where(is_end, -1.0, low - high)))


@_repairs(dist.TwoSidedTruncatedDistribution)
def _truncated(d: Any, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_mass(d.base_dist, _real(d.low), _real(d.high))


@_repairs(dist.LeftTruncatedDistribution)
def _left_truncated(d: Any, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_tail(d.base_dist, _real(d.low), -1)


@_repairs(dist.RightTruncatedDistribution)
def _right_truncated(d: Any, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_tail(d.base_dist, _real(d.high), 1)


@_repairs(dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
def _censored(d: Any, x: jax.Array, score: Score) -> jax.Array:
    sign = 1 if isinstance(d, dist.LeftCensoredDistribution) else -1
    # Each side sees a harmless point where it is not used, so that its gradient stays finite.
    harmless = jax.lax.stop_gradient(d.base_dist.support.feasible_like(x))
    tail = log_tail(d.base_dist, _real(jnp.where(d.censored, x, harmless)), sign)
    return jnp.where(d.censored, tail, score(d.base_dist, jnp.where(d.censored, harmless, x)))


@_repairs(dist.MixtureSameFamily, dist.MixtureGeneral)
def _mixture(d: Any, x: jax.Array, score: Score) -> jax.Array:
    if isinstance(d, dist.MixtureGeneral):
        terms = jnp.stack(
            jnp.broadcast_arrays(*(score(one, x) for one in d.component_distributions)), -1
        )
    else:
        each = jnp.expand_dims(x, d.mixture_dim)
        shape = jnp.broadcast_shapes(each.shape, d.component_distribution.shape())
        terms = score(d.component_distribution, jnp.broadcast_to(each, shape))
    log_weights = score(
        d.mixing_distribution,
        jnp.arange(d.mixture_size).reshape((-1,) + (1,) * len(d.mixing_distribution.batch_shape)),
    )
    return logsumexp(terms + jnp.moveaxis(log_weights, 0, -1), axis=-1)


@_repairs(dist.discrete.ZeroInflatedProbs)
def _zero_inflated(d: Any, x: jax.Array, score: Score) -> jax.Array:
    counted = jnp.log1p(-_real(d.gate)) + score(d.base_dist, x)
    return jnp.where(x == 0, jnp.log(d.gate + jnp.exp(jnp.where(x == 0, counted, 0.0))), counted)
