"""Stable log densities, which are used in place of NumPyro's.

Each has a test that shows NumPyro's wrong answer, so that it can go when NumPyro is mended.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jax.scipy.special import gammaln, xlogy
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import discrete  # After ArviZ 1.x is imported, `dist` lacks it.

from ..jaxpr.layout import PyTree
from .special import (
    deviance,
    inner_point,
    log1mexp,
    log_mass,
    log_partial_moment,
    log_sigmoid,
    log_tail,
    log_with_finite_slope,
    normal_score,
    refined,
    stirling_rest,
    with_value,
)

# Scores an inner distribution, with its own support and stable log density.
Score = Callable[[dist.Distribution, jax.Array], jax.Array]
LogDensity = Callable[[dist.Distribution, jax.Array, Score], jax.Array]

LOG_DENSITIES: dict[type, LogDensity] = {}


def log_prob(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    for cls in type(d).__mro__:
        if cls in LOG_DENSITIES:
            return LOG_DENSITIES[cls](d, x, score)
        if "log_prob" in vars(cls):  # A subclass with a density of its own keeps it.
            break
    return d.log_prob(x)


def sample(d: dist.Distribution, key: jax.Array, shape: tuple[int, ...] = ()) -> PyTree:
    """`d.sample(key)`, except for multinomials, where NumPyro refuses a traced count."""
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


def _is_multinomial(d: dist.Distribution) -> bool:
    return type(d) in (dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial)


def _replaces(*classes: type) -> Callable[[LogDensity], LogDensity]:
    def register(log_density: LogDensity) -> LogDensity:
        LOG_DENSITIES.update(dict.fromkeys(classes, log_density))
        return log_density

    return register


def _real(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, float)


def _pick(rows: jax.Array, index: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(rows.shape[:-1], index.shape)
    rows, index = jnp.broadcast_to(rows, shape + rows.shape[-1:]), jnp.broadcast_to(index, shape)
    return jnp.take_along_axis(rows, index[..., None], -1, mode="promise_in_bounds")[..., 0]


@_replaces(dist.BernoulliLogits)
def _bernoulli_logits(d: dist.BernoulliLogits, x: jax.Array, _: Score) -> jax.Array:
    return log_sigmoid((2 * _real(x) - 1) * d.logits)


@_replaces(dist.BernoulliProbs)
def _bernoulli_probs(d: dist.BernoulliProbs, x: jax.Array, _: Score) -> jax.Array:
    return jnp.log(jnp.where(x == 1, _real(d.probs), 1 - d.probs))


@_replaces(dist.CategoricalProbs)
def _categorical_probs(d: dist.CategoricalProbs, x: jax.Array, _: Score) -> jax.Array:
    return jnp.log(_pick(_real(d.probs), x))


@_replaces(dist.Poisson)
def _poisson(d: dist.Poisson, x: jax.Array, _: Score) -> jax.Array:
    k, rate = _real(x), _real(d.rate)
    plain = jnp.where(k == 0, 0.0, k * log_with_finite_slope(rate)) - rate - gammaln(k + 1)
    if plain.dtype == jnp.float64:  # It has digits to spare.
        return plain
    k, rate = jax.lax.stop_gradient((k, rate))
    return with_value(plain, -stirling_rest(k) - deviance(k, rate))


def _binomial_rest(successes: jax.Array, failures: jax.Array) -> jax.Array:
    return stirling_rest(successes + failures) - stirling_rest(successes) - stirling_rest(failures)


@_replaces(dist.BinomialProbs)
def _binomial_probs(d: dist.BinomialProbs, x: jax.Array, _: Score) -> jax.Array:
    k, n = _real(x), _real(d.total_count)
    return _binomial_rest(k, n - k) - deviance(k, n * d.probs) - deviance(n - k, n * (1 - d.probs))


@_replaces(dist.BinomialLogits)
def _binomial_logits(d: dist.BinomialLogits, x: jax.Array, _: Score) -> jax.Array:
    k, n, logits = _real(x), _real(d.total_count), _real(d.logits)

    def exact(k: jax.Array, n: jax.Array, logits: jax.Array, rest: jax.Array) -> jax.Array:
        # Far out, where a probability would underflow, the density is linear in the logit.
        near = jnp.clip(logits, -35.0, 35.0)
        odds = jnp.exp(near)
        failures = n / (1 + odds)
        beyond = (logits - near) * jnp.where(logits < 0, k, k - n)
        return rest - deviance(k, failures * odds) - deviance(n - k, failures) + beyond

    minus_size = jnp.where(logits < 0, logits, -logits)
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    plain = ways + logits * jnp.where(logits < 0, k, k - n) - n * jnp.log1p(jnp.exp(minus_size))
    return refined(plain, n, exact, k, n, logits, _binomial_rest(k, n - k))


@_replaces(dist.MultinomialProbs)
def _multinomial(d: dist.MultinomialProbs, x: jax.Array, _: Score) -> jax.Array:
    k, n = _real(x), _real(d.total_count)
    return stirling_rest(n) - (stirling_rest(k) + deviance(k, n[..., None] * d.probs)).sum(-1)


@_replaces(dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialProbs)
def _negative_binomial(d: dist.Distribution, x: jax.Array, _: Score) -> jax.Array:
    k, r = _real(x), _real(d.concentration)
    q = 1 / (1 + _real(d.rate))
    p = 1 / (1 + 1 / _real(d.rate))
    constant = _binomial_rest(r, k) - jnp.log1p(k / r)
    return constant - deviance(r, (r + k) * p) - deviance(k, (r + k) * q)


@_replaces(dist.Gamma)
def _gamma(d: dist.Gamma, x: jax.Array, _: Score) -> jax.Array:
    shape, rate = _real(d.concentration), _real(d.rate)

    def exact(shape: jax.Array, rate: jax.Array, x: jax.Array) -> jax.Array:
        return _gamma_kernel(shape, x * (rate / shape)) + jnp.log(rate)

    plain = shape * jnp.log(rate) - gammaln(shape) + xlogy(shape - 1, x) - rate * x
    return refined(plain, shape, exact, shape, rate, x)


def _gamma_kernel(shape: jax.Array, ratio: jax.Array) -> jax.Array:
    """The log density of Gamma(shape, 1), at `ratio` times its mean."""
    ratio = jnp.where(ratio < 0, jnp.nan, ratio)  # As in `deviance`.
    return xlogy(shape - 1, ratio) - shape * (ratio - 1) - stirling_rest(shape)


@_replaces(dist.InverseGamma)
def _inverse_gamma(d: dist.InverseGamma, x: jax.Array, score: Score) -> jax.Array:
    return _gamma(d, 1 / x, score) - 2 * jnp.log(x)


def _dirichlet_density(shapes: jax.Array, x: jax.Array) -> jax.Array:
    total = shapes.sum(-1)
    kernels = _gamma_kernel(shapes, x * (total[..., None] / shapes)).sum(-1)
    return kernels + stirling_rest(total) + (x.shape[-1] - 1) * jnp.log(total)


@_replaces(dist.Dirichlet)
def _dirichlet(d: dist.Dirichlet, x: jax.Array, _: Score) -> jax.Array:
    return _dirichlet_density(_real(d.concentration), x)


@_replaces(dist.Beta)
def _beta(d: dist.Beta, x: jax.Array, _: Score) -> jax.Array:
    a, b = _real(d.concentration1), _real(d.concentration0)
    kernels = _gamma_kernel(a, x * (1 + b / a)) + _gamma_kernel(b, (1 - x) * (1 + a / b))
    return kernels + stirling_rest(a + b) + jnp.log(a + b)


@_replaces(dist.StudentT)
def _student_t(d: dist.StudentT, x: jax.Array, _: Score) -> jax.Array:
    half = _real(d.df) / 2
    gammas = stirling_rest(half + 0.5) - stirling_rest(half) + (half - 0.5) * jnp.log1p(0.5 / half)
    constant = gammas - 0.5 - 0.5 * jnp.log(2 * jnp.pi) - jnp.log(_real(d.scale))
    return constant - (half + 0.5) * jnp.log1p(((x - d.loc) / d.scale) ** 2 / d.df)


@_replaces(dist.OrderedLogistic)
def _ordered_logistic(d: dist.OrderedLogistic, x: jax.Array, _: Score) -> jax.Array:
    cuts = _real(d.cutpoints)
    is_first, is_last = x == 0, x == cuts.shape[-1]
    low, high = _pick(cuts, jnp.maximum(x - 1, 0)), _pick(cuts, jnp.minimum(x, cuts.shape[-1] - 1))
    below = jnp.where(is_last, 0.0, log_sigmoid(high - d.predictor))
    above = jnp.where(is_first, 0.0, log_sigmoid(d.predictor - low))
    is_end = is_first | is_last
    return below + above + jnp.where(is_end, 0.0, log1mexp(jnp.where(is_end, -1.0, low - high)))


@_replaces(dist.TwoSidedTruncatedDistribution)
def _truncated(d: dist.TwoSidedTruncatedDistribution, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_mass(d.base_dist, _real(d.low), _real(d.high))


@_replaces(dist.LeftTruncatedDistribution)
def _left_truncated(d: dist.LeftTruncatedDistribution, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_tail(d.base_dist, _real(d.low), -1)


@_replaces(dist.RightTruncatedDistribution)
def _right_truncated(d: dist.RightTruncatedDistribution, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_tail(d.base_dist, _real(d.high), 1)


@_replaces(dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
def _censored(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    sign = 1 if isinstance(d, dist.LeftCensoredDistribution) else -1
    # Each side sees a harmless point where it is not used, so that its gradient stays finite.
    harmless = inner_point(d.base_dist, x)
    tail = log_tail(d.base_dist, _real(jnp.where(d.censored, x, harmless)), sign)
    return jnp.where(d.censored, tail, score(d.base_dist, jnp.where(d.censored, harmless, x)))


@_replaces(dist.IntervalCensoredDistribution)
def _interval_censored(
    d: dist.IntervalCensoredDistribution, x: jax.Array, score: Score
) -> jax.Array:
    base, low, high = d.base_dist, x[..., 0], x[..., 1]
    left, right = _real(d.left_censored) > 0, _real(d.right_censored) > 0
    is_point, is_outside = (low == high) & ~left & ~right, left & right
    support = base.support
    has_no_low = (left & ~right) | is_point | (low <= getattr(support, "lower_bound", -jnp.inf))
    has_no_high = (right & ~left) | is_point | (high >= getattr(support, "upper_bound", jnp.inf))
    ends = jnp.where(has_no_low, -jnp.inf, low), jnp.where(has_no_high, jnp.inf, high)
    inside = log_mass(base, *ends)
    mass = jnp.where(is_outside, log1mexp(jnp.where(is_outside, inside, -1.0)), inside)
    return jnp.where(is_point, score(base, jnp.where(is_point, low, inner_point(base, low))), mass)


@_replaces(dist.GaussianCopula)
def _gaussian_copula(d: dist.GaussianCopula, x: jax.Array, score: Score) -> jax.Array:
    z = normal_score(d.marginal_dist, x)
    return d.base_dist.log_prob(z) + (score(d.marginal_dist, x) - dist.Normal().log_prob(z)).sum(-1)


@_replaces(dist.ProjectedNormal)
def _projected_normal(d: dist.ProjectedNormal, x: jax.Array, _: Score) -> jax.Array:
    mean, power = _real(d.concentration), x.shape[-1] - 1
    along = (mean * x).sum(-1)
    across = ((mean - along[..., None] * x) ** 2).sum(-1)
    return log_partial_moment(along, power) - 0.5 * (across + power * jnp.log(2 * jnp.pi))


@_replaces(*([discrete.HurdleProbs] if hasattr(discrete, "HurdleProbs") else []))
def _hurdle(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    if hasattr(d, "gate_logits"):
        at_zero, passes = log_sigmoid(_real(d.gate_logits)), log_sigmoid(-_real(d.gate_logits))
    else:
        at_zero, passes = jnp.log(jnp.where(x == 0, d.gate, 1.0)), jnp.log1p(-_real(d.gate))
    if d.base_dist.support.is_discrete:
        passes -= log1mexp(score(d.base_dist, jnp.zeros((), int)))
    return jnp.where(x == 0, at_zero, passes + score(d.base_dist, jnp.where(x == 0, 1, x)))


@_replaces(dist.MixtureSameFamily, dist.MixtureGeneral)
def _mixture(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    if isinstance(d, dist.MixtureGeneral):
        each_term = (score(one, x) for one in d.component_distributions)
        terms = jnp.stack(jnp.broadcast_arrays(*each_term), -1)
    else:
        each = jnp.expand_dims(x, d.mixture_dim)
        shape = jnp.broadcast_shapes(each.shape, d.component_distribution.shape())
        terms = score(d.component_distribution, jnp.broadcast_to(each, shape))
    labels = jnp.arange(d.mixture_size).reshape(-1, *[1] * len(d.mixing_distribution.batch_shape))
    log_weights = score(d.mixing_distribution, labels)
    return logsumexp(terms + jnp.moveaxis(log_weights, 0, -1), axis=-1)


@_replaces(discrete.ZeroInflatedProbs)
def _zero_inflated(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    counted = jnp.log1p(-_real(d.gate)) + score(d.base_dist, x)
    return jnp.where(x == 0, jnp.log(d.gate + jnp.exp(jnp.where(x == 0, counted, 0.0))), counted)
