"""Samplers that are used in place of NumPyro's, which lose their digits at extreme parameters.

A rejection sampler for counts compares log-gammas, which cancel in float32 once the counts are
large. So a Poisson or binomial of large variance is drawn from an asymptotic expansion of its
quantile, and a binomial of many trials but small variance is reduced to one of few trials. The
compound counts are built on those two.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from numpyro import distributions as dist
from numpyro.distributions import discrete, util

from ..jaxpr.layout import PyTree
from . import parts, tails
from .parts import Shape
from .quantiles import sample_truncated
from .special import real
from .truncated import Truncated

# A sampler takes a distribution, a key and the whole shape of the draws.
Sampler = Callable[[Any, jax.Array, Shape], jax.Array]

SAMPLERS: dict[type, Sampler] = dict.fromkeys(tails.TRUNCATED, sample_truncated)
# From this variance up, `_near_normal` has a CDF that is right to a millionth. Lower, its error
# grows. Higher, the rejection samplers would be used where they lose digits.
_LARGE_VARIANCE = 500
# Rejection samplers are exact in float32 for about this many trials. With far fewer, `_binomial`
# could not reduce many trials to these: they must exceed any count of less than large variance.
_FEW_TRIALS = 2000
# Above this concentration a von Mises is drawn by a normal approximation. It is a round choice
# between the approximation's error, below, and the digits that the rejection sampler loses, above.
_NARROW_CONCENTRATION = 1000


def sample(part: parts.Part, key: jax.Array) -> PyTree:
    """Returns one draw of `part`, using this module's samplers wherever they apply."""
    return _mended(part).sample(key)


def _mended(d: Any) -> Any:
    """Returns a copy of `d` that uses this module's samplers, as do any distributions inside it."""
    if type(d) is list:
        return list(map(_mended, d))
    if not isinstance(d, dist.Distribution):
        return d
    d = copy.copy(d)
    vars(d).update({name: _mended(x) for name, x in vars(d).items()})
    if sampler := parts.replacement(SAMPLERS, d, "sample"):
        vars(d)["sample"] = lambda key, sample_shape=(): sampler(d, key, d.shape(sample_shape))
    return d


def _replaces(*classes: type) -> Callable[[Sampler], Sampler]:
    """Returns a decorator that registers a function as the sampler of these classes."""

    def register(sampler: Sampler) -> Sampler:
        SAMPLERS.update(dict.fromkeys(classes, sampler))
        return sampler

    return register


def _near_normal(z: jax.Array, mean: jax.Array, p: Any) -> jax.Array:
    """Returns the quantile of a binomial at the normal score z (Giles and Beentjes 2024).

    With a chance p of 0 it is that of a Poisson. A count that overflows is the largest integer.
    """
    q, mean = 1 - p, jnp.maximum(mean, 1)
    sd, whole = jnp.sqrt(mean * q), jnp.floor(mean)
    skew = (2 + 2 * p + (q - p) * z**2) / 6
    kurtosis = ((14 * p * q - 2) * z - (1 + 2 * p * q) * z**3) / (72 * sd)
    # The two parts are added as integers, since a float may have too few digits for their sum.
    rest = jnp.floor(mean - whole + sd * z + skew + kurtosis)
    largest = jnp.iinfo(jnp.result_type(int)).max
    fits = jnp.maximum(whole, whole + rest) < float(largest)
    return jnp.where(fits, whole.astype(int) + rest.astype(int), largest)


def _poisson(key: jax.Array, rate: jax.Array, shape: Shape) -> jax.Array:
    is_large, z = rate > _LARGE_VARIANCE, random.normal(random.fold_in(key, 1), shape)
    small = random.poisson(key, jnp.where(is_large, 1.0, rate), shape)
    return jnp.where(is_large, _near_normal(z, rate, 0.0), small)


def _binomial(key: jax.Array, n: Any, p: jax.Array, q: jax.Array, shape: Shape) -> jax.Array:
    """Draws the successes in `n` trials, which succeed with chance `p` and fail with chance `q`.

    It counts whichever outcome is rarer, since that chance has more digits.
    """
    n, rare = jnp.asarray(n).astype(int), jnp.minimum(p, q)
    z = random.normal(random.fold_in(key, 1), (3, *shape))
    is_large, is_many = n * p * q > _LARGE_VARIANCE, n > 2 * _FEW_TRIALS
    # A binomial counts how many of n uniforms are under the chance. If n is huge and the chance is
    # small, only the least `_FEW_TRIALS` can be. Those are uniform below the next in order, which
    # is below / (below + above), for two Gammas so large that they are cubes of normals.
    below = _large_gamma(z[0], _FEW_TRIALS + 1.0)
    above = _large_gamma(z[1], real(jnp.maximum(n, 2 * _FEW_TRIALS) - _FEW_TRIALS))
    chance = jnp.where(is_many, jnp.minimum(rare * (1 + above / below), 1), rare)
    small = util.binomial(key, chance, jnp.where(is_many, _FEW_TRIALS, n), shape).astype(int)
    count = jnp.where(is_large, _near_normal(z[2], n * rare, rare), small)
    return jnp.where(p > q, n - count, count)


def _large_gamma(z: jax.Array, shape: Any) -> jax.Array:
    """Returns a large-shape Gamma's quantile at the normal score z (Wilson and Hilferty 1931)."""
    return shape * (1 - 1 / (9 * shape) + z / (3 * jnp.sqrt(shape))) ** 3


@_replaces(dist.Poisson)
def _of_poisson(d: dist.Poisson, key: jax.Array, shape: Shape) -> jax.Array:
    return _poisson(key, real(d.rate), shape)


@_replaces(dist.GammaPoisson)
def _of_negative_binomial(d: dist.GammaPoisson, key: jax.Array, shape: Shape) -> jax.Array:
    rate_key, key = random.split(key)
    return _poisson(key, random.gamma(rate_key, d.concentration, shape) / d.rate, shape)


@_replaces(dist.BinomialProbs, dist.BinomialLogits)
def _of_binomial(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    return _binomial(key, d.total_count, *tails.both_chances(d), shape)


def _beta_logit(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    """Returns the logit of a Beta draw, which unlike the draw is not rounded near 1."""
    shapes = [jnp.broadcast_to(real(x), shape) for x in (d.concentration1, d.concentration0)]
    return jnp.subtract(*random.loggamma(key, jnp.stack(shapes)))


@_replaces(dist.BetaBinomial)
def _of_beta_binomial(d: dist.BetaBinomial, key: jax.Array, shape: Shape) -> jax.Array:
    chance_key, key = random.split(key)
    logit = _beta_logit(d, chance_key, shape)
    return _binomial(key, d.total_count, jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit), shape)


@_replaces(dist.BetaNegativeBinomial)
def _of_beta_negative_binomial(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    chance_key, rate_key, key = random.split(key, 3)
    log_rate = _beta_logit(d, chance_key, shape) + random.loggamma(rate_key, real(d.n), shape)
    return _poisson(key, jnp.exp(log_rate), shape)


@_replaces(dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial)
def _of_multinomial(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    """Draws the classes in turn, each as a binomial share of the trials that are left."""
    if isinstance(d, dist.DirichletMultinomial):
        key, weights_key = random.split(key)
        probs = random.dirichlet(weights_key, jnp.broadcast_to(real(d.concentration), shape))
    else:
        probs = jnp.broadcast_to(real(d.probs), shape)
    probs = jnp.moveaxis(probs, -1, 0)
    later = jnp.concatenate([lax.cumsum(probs, reverse=True)[1:], 0 * probs[:1]])
    total = jnp.where(probs + later > 0, probs + later, 1)

    def take(left: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        key, p, q = row
        return left - _binomial(key, left, p, q, shape[:-1]), left

    trials = jnp.broadcast_to(jnp.asarray(d.total_count).astype(int), shape[:-1])
    rows = (random.split(key, len(probs)), probs / total, later / total)
    # The scan returns the trials that are left, and not the counts. XLA could compute a count twice
    # if it were a result too, and round the two differently.
    lefts = lax.scan(take, trials, rows)[1]
    return jnp.moveaxis(-jnp.diff(lefts, axis=0, append=0), 0, -1)


@_replaces(*([discrete.HurdleProbs] if hasattr(discrete, "HurdleProbs") else []))
def _of_hurdle(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    """Draws the positive counts by inverting the tail of the base, where it has one.

    NumPyro rejects the base's zeros instead, which never ends at a small rate.
    """
    base, sample_shape = d.base_dist, shape[: len(shape) - len(d.batch_shape)]
    if not (base.support.is_discrete and tails.has_tails(base)):
        return type(d).sample(d, key, sample_shape)
    if isinstance(base, dist.NegativeBinomial2):  # A hurdle's own subclass is no sound pytree.
        base = dist.GammaPoisson(base.concentration, base.rate, validate_args=False)
    gate_key, key = random.split(key)
    counts = Truncated(base, low=1).sample(key, sample_shape)
    return jnp.where(random.bernoulli(gate_key, d.gate, shape), 0, counts)


@_replaces(dist.VonMises)
def _of_von_mises(d: dist.VonMises, key: jax.Array, shape: Shape) -> jax.Array:
    """Draws an angle, taking the sine of half of it as normal if the distribution is narrow."""
    kappa, z = real(d.concentration), random.normal(random.fold_in(key, 1), shape)
    is_narrow = kappa > _NARROW_CONCENTRATION
    wide = util.von_mises_centered(key, jnp.where(is_narrow, 1.0, kappa), shape)
    narrow = 2 * jnp.arcsin(z / jnp.sqrt(4 * jnp.maximum(kappa, _NARROW_CONCENTRATION) - 1))
    angle = d.loc + jnp.where(is_narrow, narrow, wide)
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))


@_replaces(dist.Kumaraswamy)
def _of_kumaraswamy(d: dist.Kumaraswamy, key: jax.Array, shape: Shape) -> jax.Array:
    power = -jnp.expm1(-random.exponential(key, shape) / d.concentration0)
    limits = jnp.finfo(power.dtype)
    return jnp.clip(power ** (1 / d.concentration1), limits.tiny, 1 - limits.eps)


@_replaces(dist.IntervalCensoredDistribution)
def _of_interval(d: dist.Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    """Returns an event's time as an interval of no width, where NumPyro returns just the time."""
    time = d.base_dist.expand(shape[:-1]).sample(key)
    return jnp.stack([time, time], -1)
