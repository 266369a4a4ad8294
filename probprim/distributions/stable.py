"""Stable log densities, which are used in place of NumPyro's.

A textbook log density is often a small difference of huge terms, such as log-gammas of large
counts, and loses its digits in float32. The densities of counts, Gammas, Betas and Dirichlets here
use the saddle-point form (Loader 2000), in which those terms have been cancelled by hand. What
remains is `stirling_rest`, which grows only as a logarithm, and `deviance`, which is near 0
wherever the density is high. Truncated and censored densities are built on the log tails of
`tails`.

Each has a test that shows NumPyro's wrong answer, so that it can go when NumPyro is mended.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jax.scipy.special import gammaln, i0e, xlogy
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import discrete  # After ArviZ 1.x is imported, `dist` lacks it.

from .._util.surrogates import with_value
from . import parts, supports
from .special import (
    binomial_rest,
    deviance,
    largest_exponent,
    log1mexp,
    log_mixture,
    log_partial_moment,
    log_sigmoid,
    log_with_finite_slope,
    real,
    refined,
    stirling_rest,
)
from .tails import TRUNCATED, inner_point, log_kept, log_mass, log_tail, normal_score

# Scores an inner distribution, with its own support and stable log density.
Score = Callable[[dist.Distribution, jax.Array], jax.Array]
LogDensity = Callable[[dist.Distribution, jax.Array, Score], jax.Array]

LOG_DENSITIES: dict[type, LogDensity] = {}
# The nodes of the midpoint rule that normalises a SineBivariateVonMises. It is a round choice:
# fewer would resolve a narrow peak less well, and each node costs a Bessel function.
_NUM_NODES = 256
# Beyond these, a density is continued as a straight line in the logit or the log probability. They
# are round choices. Further out, float32 would overflow or underflow, and much nearer, the line
# would differ from the density.
_LARGEST_LOGIT, _LEAST_LOG_PROB = 35.0, -70.0


def log_prob(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    """Returns the stable log density of `x` if `d`'s class has one, and otherwise NumPyro's."""
    stable = parts.replacement(LOG_DENSITIES, d, "log_prob")
    return stable(d, x, score) if stable else d.log_prob(x)


def _replaces(*classes: type) -> Callable[[LogDensity], LogDensity]:
    """Returns a decorator that registers a function as the log density of these classes."""

    def register(log_density: LogDensity) -> LogDensity:
        LOG_DENSITIES.update(dict.fromkeys(classes, log_density))
        return log_density

    return register


def _pick(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the entry at `index` along the last axis of `rows`, broadcasting the other axes."""
    shape = jnp.broadcast_shapes(rows.shape[:-1], index.shape)
    rows, index = jnp.broadcast_to(rows, shape + rows.shape[-1:]), jnp.broadcast_to(index, shape)
    return jnp.take_along_axis(rows, index[..., None], -1, mode="promise_in_bounds")[..., 0]


@_replaces(dist.BernoulliLogits)
def _bernoulli_logits(d: dist.BernoulliLogits, x: jax.Array, _: Score) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return log_sigmoid((2 * real(x) - 1) * d.logits)
    # A float may be differentiated by, so this form is linear in x, as NumPyro's is.
    logits = real(d.logits)
    misfit = jnp.where(logits < 0, x, x - 1)
    linear = misfit * jnp.where(jnp.isinf(logits) & (misfit == 0), 0.0, logits)
    return linear - jnp.log1p(jnp.exp(jnp.where(logits < 0, logits, -logits)))


@_replaces(dist.BernoulliProbs)
def _bernoulli_probs(d: dist.BernoulliProbs, x: jax.Array, _: Score) -> jax.Array:
    probs = real(d.probs)
    chosen = log_with_finite_slope(jnp.where(x == 1, probs, 1 - probs))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return chosen
    # The linear form has a derivative by x. Its two logarithms are computed only for that.
    linear = x * log_with_finite_slope(probs) + (1 - x) * log_with_finite_slope(1 - probs)
    return with_value(linear.astype(chosen.dtype), chosen)


@_replaces(dist.CategoricalProbs)
def _categorical_probs(d: dist.CategoricalProbs, x: jax.Array, _: Score) -> jax.Array:
    return log_with_finite_slope(_pick(real(d.probs), x))


@_replaces(dist.Poisson)
def _poisson(d: dist.Poisson, x: jax.Array, _: Score) -> jax.Array:
    k, rate = real(x), real(d.rate)
    log_rate = log_with_finite_slope(rate)
    plain = k * jnp.where((k == 0) & jnp.isinf(log_rate), 0.0, log_rate) - rate - gammaln(k + 1)
    if plain.dtype == jnp.float64:  # In float64 the plain form has digits to spare.
        return plain
    k, rate = jax.lax.stop_gradient((k, rate))
    return with_value(plain, -stirling_rest(k) - deviance(k, rate))


@_replaces(dist.BinomialProbs)
def _binomial_probs(d: dist.BinomialProbs, x: jax.Array, _: Score) -> jax.Array:
    k, n = real(x), real(d.total_count)
    return binomial_rest(k, n - k) - deviance(k, n * d.probs) - deviance(n - k, n * (1 - d.probs))


@_replaces(dist.BinomialLogits)
def _binomial_logits(d: dist.BinomialLogits, x: jax.Array, _: Score) -> jax.Array:
    k, n, logits = real(x), real(d.total_count), real(d.logits)

    def exact(k: jax.Array, n: jax.Array, logits: jax.Array, rest: jax.Array) -> jax.Array:
        # Far out, where a probability would underflow, the density is linear in the logit.
        near = jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT)
        odds = jnp.exp(near)
        failures = n / (1 + odds)
        beyond = (logits - near) * jnp.where(logits < 0, k, k - n)
        return rest - deviance(k, failures * odds) - deviance(n - k, failures) + beyond

    minus_size = jnp.where(logits < 0, logits, -logits)
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    plain = ways + logits * jnp.where(logits < 0, k, k - n) - n * jnp.log1p(jnp.exp(minus_size))
    return refined(plain, n, exact, k, n, logits, binomial_rest(k, n - k))


@_replaces(dist.MultinomialProbs)
def _multinomial(d: dist.MultinomialProbs, x: jax.Array, _: Score) -> jax.Array:
    k, n = real(x), real(d.total_count)
    return stirling_rest(n) - (stirling_rest(k) + deviance(k, n[..., None] * d.probs)).sum(-1)


@_replaces(dist.MultinomialLogits)
def _multinomial_logits(d: dist.MultinomialLogits, x: jax.Array, _: Score) -> jax.Array:
    k, n, log_probs = real(x), real(d.total_count), jax.nn.log_softmax(real(d.logits))
    # Where a probability would underflow, the density is linear in its log.
    near = jnp.maximum(log_probs, _LEAST_LOG_PROB)
    beyond = k * jnp.where(k > 0, log_probs - near, 0.0)
    terms = beyond - stirling_rest(k) - deviance(k, n[..., None] * jnp.exp(near))
    return stirling_rest(n) + terms.sum(-1)


def _polya_urn(counts: jax.Array, shapes: jax.Array) -> jax.Array:
    """Returns the log probability of `counts` whose chances are Dirichlet(`shapes`).

    The classes lie along the last axis. The result is computed as a sum of small terms.
    """
    n, total = counts.sum(-1), shapes.sum(-1)
    chances = (shapes + counts) / (total + n)[..., None]

    def rest(x: jax.Array) -> jax.Array:
        return stirling_rest(x.sum(-1)) - stirling_rest(x).sum(-1)

    misfits = deviance(counts, n[..., None] * chances) + deviance(
        shapes, total[..., None] * chances
    )
    rests = rest(counts) + rest(shapes) - rest(shapes + counts) + jnp.log1p(n / total)
    return rests - (misfits + jnp.log1p(counts / shapes)).sum(-1)


def _pair(first: ArrayLike, second: ArrayLike) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(real(first), real(second)), -1)


@_replaces(dist.DirichletMultinomial)
def _dirichlet_multinomial(d: dist.DirichletMultinomial, x: jax.Array, _: Score) -> jax.Array:
    return _polya_urn(real(x), real(d.concentration))


@_replaces(dist.BetaBinomial)
def _beta_binomial(d: dist.BetaBinomial, x: jax.Array, _: Score) -> jax.Array:
    return _polya_urn(_pair(x, d.total_count - x), _pair(d.concentration1, d.concentration0))


@_replaces(dist.BetaNegativeBinomial)
def _beta_negative_binomial(d: dist.BetaNegativeBinomial, x: jax.Array, _: Score) -> jax.Array:
    shapes = _pair(d.concentration1, d.concentration0)
    return _polya_urn(_pair(x, d.n), shapes) - jnp.log1p(real(x) / d.n)


@_replaces(dist.NegativeBinomialLogits)
def _negative_binomial_logits(d: dist.Distribution, x: jax.Array, _: Score) -> jax.Array:
    k, r, logits = real(x), real(d.concentration), real(d.logits)
    near = jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT)
    return _successes_before(k, r, jnp.exp(-near)) + (logits - near) * jnp.where(logits < 0, k, -r)


@_replaces(dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialProbs)
def _negative_binomial(d: dist.Distribution, x: jax.Array, _: Score) -> jax.Array:
    return _successes_before(real(x), real(d.concentration), real(d.rate))


def _successes_before(k: jax.Array, r: jax.Array, odds: jax.Array) -> jax.Array:
    """Returns the log probability of k successes before the rth failure.

    `odds` are the odds that one trial fails.
    """
    p, q = 1 / (1 + 1 / odds), 1 / (1 + odds)
    constant = binomial_rest(r, k) - jnp.log1p(k / r)
    return constant - deviance(r, (r + k) * p) - deviance(k, (r + k) * q)


@_replaces(dist.Gamma)
def _gamma(d: dist.Gamma, x: jax.Array, _: Score) -> jax.Array:
    shape, rate = real(d.concentration), real(d.rate)

    def exact(shape: jax.Array, rate: jax.Array, x: jax.Array) -> jax.Array:
        # A GPU keeps subnormal ratios, which have few digits. A NaN selects the plain form.
        ratio = x * (rate / shape)
        ratio = jnp.where(ratio < jnp.finfo(ratio.dtype).tiny, jnp.nan, ratio)
        return _gamma_kernel(shape, ratio) + jnp.log(rate)

    plain = shape * jnp.log(rate) - gammaln(shape) + xlogy(shape - 1, x) - rate * x
    return refined(plain, shape, exact, shape, rate, x)


def _gamma_kernel(shape: jax.Array, ratio: jax.Array) -> jax.Array:
    """Returns the log density of Gamma(shape, 1), at `ratio` times its mean."""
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
    return _dirichlet_density(real(d.concentration), x)


@_replaces(dist.Beta)
def _beta(d: dist.Beta, x: jax.Array, _: Score) -> jax.Array:
    a, b = real(d.concentration1), real(d.concentration0)
    kernels = _gamma_kernel(a, x * (1 + b / a)) + _gamma_kernel(b, (1 - x) * (1 + a / b))
    return kernels + stirling_rest(a + b) + jnp.log(a + b)


@_replaces(dist.StudentT)
def _student_t(d: dist.StudentT, x: jax.Array, _: Score) -> jax.Array:
    half = real(d.df) / 2
    gammas = stirling_rest(half + 0.5) - stirling_rest(half) + (half - 0.5) * jnp.log1p(0.5 / half)
    constant = gammas - 0.5 - 0.5 * jnp.log(2 * jnp.pi) - jnp.log(real(d.scale))
    return constant - (half + 0.5) * jnp.log1p(((x - d.loc) / d.scale) ** 2 / d.df)


@_replaces(dist.OrderedLogistic)
def _ordered_logistic(d: dist.OrderedLogistic, x: jax.Array, _: Score) -> jax.Array:
    cuts = real(d.cutpoints)
    is_first, is_last = x == 0, x == cuts.shape[-1]
    low, high = _pick(cuts, jnp.maximum(x - 1, 0)), _pick(cuts, jnp.minimum(x, cuts.shape[-1] - 1))
    below = jnp.where(is_last, 0.0, log_sigmoid(high - d.predictor))
    above = jnp.where(is_first, 0.0, log_sigmoid(d.predictor - low))
    is_end = is_first | is_last
    return below + above + jnp.where(is_end, 0.0, log1mexp(jnp.where(is_end, -1.0, low - high)))


@_replaces(*TRUNCATED)
def _truncated(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) - log_kept(d)


@_replaces(dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
def _censored(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    sign = 1 if isinstance(d, dist.LeftCensoredDistribution) else -1
    # Each side sees a harmless point where it is not used, so that its gradient stays finite.
    harmless = inner_point(d.base_dist, x)
    tail = log_tail(d.base_dist, real(jnp.where(d.censored, x, harmless)), sign)
    return jnp.where(d.censored, tail, score(d.base_dist, jnp.where(d.censored, harmless, x)))


@_replaces(dist.IntervalCensoredDistribution)
def _interval_censored(
    d: dist.IntervalCensoredDistribution, x: jax.Array, score: Score
) -> jax.Array:
    base, low, high = d.base_dist, x[..., 0], x[..., 1]
    left, right = real(d.left_censored) > 0, real(d.right_censored) > 0
    is_point, is_outside = (low == high) & ~left & ~right, left & right
    has_no_low, has_no_high = (left & ~right) | is_point, (right & ~left) | is_point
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
    mean, power = real(d.concentration), x.shape[-1] - 1
    along = (mean * x).sum(-1)
    across = ((mean - along[..., None] * x) ** 2).sum(-1)
    return log_partial_moment(along, power) - 0.5 * (across + power * jnp.log(2 * jnp.pi))


def _versine(angle: jax.Array) -> jax.Array:
    """Returns 1 - cos(angle), in a form that keeps its digits at small angles."""
    return 2 * jnp.sin(angle / 2) ** 2


@_replaces(dist.VonMises)
def _von_mises(d: dist.VonMises, x: jax.Array, _: Score) -> jax.Array:
    kappa = real(d.concentration)
    return -kappa * _versine(x - d.loc) - jnp.log(2 * jnp.pi * i0e(kappa))


@_replaces(dist.SineBivariateVonMises)
def _sine_bivariate(d: dist.SineBivariateVonMises, x: jax.Array, _: Score) -> jax.Array:
    """Normalises the density by integrating over psi exactly, and over phi by the midpoint rule."""
    first, second, rho = map(real, (d.phi_concentration, d.psi_concentration, d.correlation))
    phi, psi = x[..., 0] - d.phi_loc, x[..., 1] - d.psi_loc
    kernel = rho * jnp.sin(phi) * jnp.sin(psi) - first * _versine(phi) - second * _versine(psi)
    first, second, rho = (one[..., None] for one in (first, second, rho))
    # The peak is about 1 / sqrt(first) wide. Half of the nodes lie within 120 such widths of it.
    crowding = jax.lax.stop_gradient(jnp.minimum(1, 60 * jax.lax.rsqrt(first)))
    tangents = jnp.tan((jnp.arange(_NUM_NODES) + 0.5) * (jnp.pi / 2 / _NUM_NODES))
    nodes = 2 * jnp.arctan(crowding * tangents)
    widths = crowding * (1 + tangents**2) / (1 + (crowding * tangents) ** 2) / _NUM_NODES
    pull = (rho * jnp.sin(nodes)) ** 2
    kappa = jnp.sqrt(second**2 + pull)
    heights = jnp.log(widths * i0e(kappa)) + pull / (kappa + second) - first * _versine(nodes)
    return kernel - logsumexp(heights, -1) - 2 * jnp.log(2 * jnp.pi)


@_replaces(dist.SineSkewed)
def _sine_skewed(d: dist.SineSkewed, x: jax.Array, score: Score) -> jax.Array:
    return score(d.base_dist, x) + jnp.log1p((d.skewness * jnp.sin(x - d.base_dist.mean)).sum(-1))


@_replaces(*([discrete.HurdleProbs] if hasattr(discrete, "HurdleProbs") else []))
def _hurdle(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    if hasattr(d, "gate_logits"):
        at_zero, passes = log_sigmoid(real(d.gate_logits)), log_sigmoid(-real(d.gate_logits))
    else:
        at_zero = jnp.log(jnp.where(x == 0, d.gate, 1.0))
        passes = jnp.log1p(-jnp.where(x == 0, 0.0, real(d.gate)))
    if d.base_dist.support.is_discrete:
        passes -= log1mexp(score(d.base_dist, jnp.zeros((), int)))
    return jnp.where(x == 0, at_zero, passes + score(d.base_dist, jnp.where(x == 0, 1, x)))


@_replaces(dist.MixtureSameFamily, dist.MixtureGeneral)
def _mixture(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    if isinstance(d, dist.MixtureGeneral):
        terms = jnp.stack(jnp.broadcast_arrays(*_component_terms(d, x, score)), -1)
    else:
        each = jnp.expand_dims(x, d.mixture_dim)
        shape = jnp.broadcast_shapes(each.shape, d.component_distribution.shape())
        terms = score(d.component_distribution, jnp.broadcast_to(each, shape))
    mixing = d.mixing_distribution
    if not isinstance(mixing, dist.CategoricalProbs):
        return log_mixture(mixing, terms)
    is_valid = supports.contains(dist.constraints.simplex, mixing.probs)
    return jnp.where(is_valid, log_mixture(mixing, terms), -jnp.inf)


def _component_terms(d: dist.MixtureGeneral, x: jax.Array, score: Score) -> list[jax.Array]:
    """Returns each component's log density at `x`.

    At a point where some component has a mass, a component that has only a density gets -inf.
    """
    components, is_atom = d.component_distributions, _is_atom(d, x)
    if is_atom is False or supports.support_of(d).is_discrete:
        return [score(one, x) for one in components]

    def term(one: dist.Distribution) -> jax.Array:
        contributes = ~is_atom | _is_atom(one, x)
        harmless = supports.replace_events(contributes, x, supports.support_of(one))
        return jnp.where(contributes, score(one, harmless), -jnp.inf)

    return list(map(term, components))


def _is_atom(d: dist.Distribution, x: jax.Array) -> Any:
    """Returns whether `d` has a point mass at each event of `x`, or plain False if it has none."""
    inner, support = parts.unwrapped(d), supports.support_of(d)
    if isinstance(inner, dist.Delta):
        return (x == inner.v).all(supports.event_axes(d))
    if support.is_discrete:
        return supports.contains(support, x)
    if isinstance(inner, dist.MixtureGeneral):
        each = (_is_atom(one, x) for one in inner.component_distributions)
        return functools.reduce(operator.or_, each)
    if isinstance(inner, dist.MixtureSameFamily):
        flags = _is_atom(inner.component_distribution, jnp.expand_dims(x, inner.mixture_dim))
        return flags if flags is False else flags.any(-1)
    return type(inner).__name__.startswith("Hurdle") and x == 0


@_replaces(discrete.ZeroInflatedProbs)
def _zero_inflated(d: dist.Distribution, x: jax.Array, score: Score) -> jax.Array:
    gate, counted = real(d.gate), score(d.base_dist, x)
    # A zero has two sources, unless the gate is shut and the base's chance would underflow.
    is_sum = (x == 0) & ((gate > 0) | (counted > -largest_exponent(counted)))
    chance = gate + (1 - gate) * jnp.exp(jnp.where(is_sum, counted, 0.0))
    return jnp.where(is_sum, jnp.log(chance), jnp.log1p(-jnp.where(is_sum, 0.0, gate)) + counted)
