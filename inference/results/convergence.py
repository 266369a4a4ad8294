"""R-hat, effective sample sizes and Monte Carlo errors (Vehtari et al. 2021).

Chains that have mixed have one distribution, and so do their halves. R-hat therefore compares the
variance between half-chains with that within them. The effective sample size (ESS) divides the
number of draws by their autocorrelation time. Both are computed from the normal scores of the
draws' ranks, which have a variance even if the posterior has none.

Each public function takes draws shaped (quantity, chain, draw) and returns one number for each
quantity. Each diagnostic is written once, for NumPy's arrays, since a small summary should not wait
for a compiler, and for JAX's. Only the ranking, and the choice of lags in `_ess`, differ between
the two. `is_plainly_mixed` is no diagnostic, but a cheaper test of which quantities need one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft, special

from ..runtime.arrays import namespace

# The shortest chain that has diagnostics: each half needs two draws for a variance.
MIN_DRAWS = 4
# The lags that `_ess` tries first, since correlations that end within them need a shorter
# transform. It is a judgement that changes only the speed: with too few, `_ess` often starts again
# with every lag.
_USUAL_LAGS = 76
# For `is_plainly_mixed`: the fewest batches, the least ESS, and the largest share of the variance
# that may lie between half-chains. The ESS is twice that which earns a warning, and the share under
# half of that which does. The margins are judgements, which allow for the noise of so few batches.
# Narrower ones could hide a warning, and wider ones would spare fewer quantities the exact
# diagnostics.
_SCREEN_BATCHES, _SCREEN_ESS, _SCREEN_BETWEEN = 80, 800, 0.008


def r_hat_and_bulk_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns rank-normalised split R-hat, the worse of bulk and tails, and the bulk ESS."""
    bulk, tails = _normal_scores(_split(draws))
    return namespace(draws).fmax(_r_hat(bulk), _r_hat(tails)), _ess(bulk)


def nested_r_hat(draws: np.ndarray, num_superchains: int) -> np.ndarray:
    """Returns nested R-hat, which suits many short chains (Margossian et al. 2024).

    It compares groups of chains, called superchains, on ranks, and is the worse of bulk and tails.
    """

    def of(values: np.ndarray) -> np.ndarray:
        scores = _by_superchain(values, num_superchains)
        means = scores.mean(3)
        within = means.var(2, ddof=1) + (scores.var(3, ddof=1).mean(2) if draws.shape[2] > 1 else 0)
        return (1 + means.mean(2).var(1, ddof=1) / within.mean(1)) ** 0.5

    return namespace(draws).fmax(*map(of, _normal_scores(draws)))


def _by_superchain(draws: np.ndarray, count: int) -> np.ndarray:
    """Returns the draws shaped (quantity, superchain, chain, draw).

    Chain i belongs to superchain i % count. The chains that are left over are dropped.
    """
    size = draws.shape[1] // count
    return draws[:, : size * count].reshape(len(draws), size, count, -1).swapaxes(1, 2)


def is_plainly_mixed(draws: np.ndarray, num_superchains: int) -> np.ndarray:
    """Returns whether each quantity is so well mixed that no diagnostic would warn about it.

    The chains are cut into batches, and each batch gives its share of draws below five quantiles.
    The variance of those shares estimates an ESS, and the disagreement between half-chains, with no
    ranks and no Fourier transform. False says only that the exact diagnostics are needed. The draws
    must be NumPy's.
    """
    if num_superchains:
        draws = _by_superchain(draws, num_superchains).reshape(len(draws), num_superchains, -1)
    count, num_chains, length = draws.shape
    per_half = -(-_SCREEN_BATCHES // (2 * num_chains))
    batch = length // (2 * per_half)
    # The test declines if its batches would be short, or would leave out over 2% of the draws.
    if batch < 20 or length % (2 * per_half) > length // 50:
        return np.zeros(count, bool)
    is_finite = np.isfinite(draws.sum((1, 2)))
    used = draws[..., : 2 * per_half * batch]
    # float32 is quicker to sort, and keeps enough digits once the first draw is taken out.
    flat = np.subtract(used, draws[:, :1, :1], out=np.empty(used.shape, "f")).reshape(count, -1)
    places = (np.array([0.05, 0.2, 0.5, 0.8, 0.95]) * flat.shape[1]).astype(int)
    cuts = np.sort(flat)[:, places]
    ones = np.ones(batch, "f")
    below = [(flat <= cut[:, None]).astype("f").reshape(-1, batch) @ ones for cut in cuts.T]
    shares = np.stack([x.reshape(count, -1) for x in below], axis=1) / batch
    # Between the second and fourth cuts lies the centre, whose share shows a difference of scale.
    shares = np.concatenate([shares, shares[:, 3:4] - shares[:, 1:2]], axis=1)
    variance = shares.mean(2) * (1 - shares.mean(2))
    ess = shares.shape[2] * variance / shares.var(2, ddof=1)
    between = shares.reshape(*variance.shape, -1, per_half).mean(3).var(2, ddof=1) / variance
    return is_finite & (ess > _SCREEN_ESS).all(1) & (between < _SCREEN_BETWEEN).all(1)


def tail_ess(draws: np.ndarray) -> np.ndarray:
    """Returns the smaller of the effective sample sizes of the 5% and the 95% quantile."""
    # NumPy sorts far sooner than it finds a quantile.
    xp = namespace(draws)
    ordered = xp.sort(draws.reshape(len(draws), -1)).T[..., None, None]
    low, high = (ordered[int(share * (len(ordered) - 1))] for share in (0.05, 0.95))
    return xp.minimum(_ess(_split(draws <= low)), _ess(_split(draws <= high)))


def mcse_mean(draws: np.ndarray) -> np.ndarray:
    """Returns the Monte Carlo standard error of the mean."""
    return draws.std((1, 2), ddof=1) / _ess(_split(draws)) ** 0.5


def mcse_sd(draws: np.ndarray) -> np.ndarray:
    """Returns the Monte Carlo standard error of the standard deviation.

    It follows from the error of the mean squared deviation, by the delta method.
    """
    squares = (draws - draws.mean((1, 2), keepdims=True)) ** 2
    variance = squares.mean((1, 2))
    return (squares.var((1, 2)) / _ess(_split(squares)) / (4 * variance)) ** 0.5


def _split(draws: np.ndarray) -> np.ndarray:
    """Returns the halves of each chain as chains. An odd length loses its middle draw."""
    half = draws.shape[2] // 2
    return namespace(draws).concatenate(
        [draws[..., :half], draws[..., -half:]], axis=1, dtype=float
    )


def _normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the normal scores of the draws' ranks, and those of their distances to the median.

    The first show a difference of location, and the second one of scale. NumPy's path sorts in full
    only once, and reads its scores from a table. Its ties have shapes that depend on the values, so
    a trace cannot take that path.
    """
    flat = draws.reshape(len(draws), -1)
    if isinstance(flat, jax.Array):
        folded = jnp.abs(flat - jnp.median(flat, 1, keepdims=True))
        return _scores_in_jax(flat).reshape(draws.shape), _scores_in_jax(folded).reshape(
            draws.shape
        )
    size = flat.shape[1]
    offsets = size * np.arange(len(flat))[:, None]
    order = np.argsort(flat) + offsets
    ordered = flat.take(order)
    folded = np.abs(ordered - (ordered[:, [(size - 1) // 2]] + ordered[:, [size // 2]]) / 2)
    again = np.argsort(folded, kind="stable") + offsets  # This merges two sorted runs.
    bulk, tails = np.empty((2, flat.size))
    bulk[order] = _scores_in_order(ordered)
    tails[order.take(again)] = _scores_in_order(folded.take(again))
    return bulk.reshape(draws.shape), tails.reshape(draws.shape)


def _scores_in_jax(rows: jax.Array) -> Any:
    """Returns the normal scores of the ranks within each row.

    By symmetry each is computed from the nearer end, since float32 has few numbers just below 1.
    """
    ranks, size = jax.vmap(jax.scipy.stats.rankdata)(rows), rows.shape[1]
    nearer = jnp.minimum(ranks, size + 1 - ranks)
    return jnp.sign(size + 1 - 2 * ranks) * jax.scipy.special.ndtri(_level(nearer, size))


def _scores_in_order(ordered: np.ndarray) -> np.ndarray:
    """Returns the normal scores of rows that are already sorted."""
    size = ordered.shape[1]
    table = _score_table(size)
    scores = np.tile(table[::2], len(ordered))
    is_repeat = np.zeros(ordered.shape, bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=is_repeat[:, 1:])
    # Ties share their mean rank: half the sum of the first and last places of their run.
    first, last = np.flatnonzero(np.diff(is_repeat.ravel(), append=False)).reshape(-1, 2).T
    scores[first] = shared = table[first % size + last % size]
    scores[is_repeat.ravel()] = np.repeat(shared, last - first)
    return scores.reshape(ordered.shape)


@functools.lru_cache(maxsize=4)
def _score_table(size: int) -> np.ndarray:
    """Returns the normal scores of the ranks 1, 1.5, 2, ..., `size`. Ties need the halves."""
    ranks = 1 + np.arange(2 * size - 1) / 2
    return special.ndtri(_level(ranks, size))


def _level(ranks: Any, size: int) -> Any:
    """Returns the probability whose normal quantile is the score of a rank (Blom 1958)."""
    return (ranks - 3 / 8) / (size + 1 / 4)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    """Returns the classic R-hat of the chains as given, without splitting or ranking them."""
    length = draws.shape[2]
    within = draws.var(2, ddof=1).mean(1)
    return ((length - 1) / length + draws.mean(2).var(1, ddof=1) / within) ** 0.5


def _ess(draws: np.ndarray, num_lags: int = _USUAL_LAGS) -> np.ndarray:
    """Returns the effective sample size of the chains as given (Geyer 1992).

    NumPy tries `num_lags` lags, and starts again with all if some correlation outlasts them. A
    trace cannot start again, so JAX always takes all. The result is at most n log10(n) for n draws.
    """
    xp = namespace(draws)
    _, num_chains, length = draws.shape
    size = num_chains * length
    num_lags = min(num_lags, length) if xp is np else length
    transforms = fft if xp is np else jnp.fft
    means = draws.mean(2, keepdims=True)
    padded = fft.next_fast_len(length + num_lags, real=True)
    spectrum = transforms.rfft(draws - means, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    covariance = transforms.irfft(power, padded)[:, :num_lags] / length
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + means.var(1, ddof=1)
    correlation = xp.where(xp.arange(num_lags) == 0, 1, 1 - (within - covariance) / total)

    # Geyer's initial sequence: sums of pairs, while they are positive, made non-increasing.
    num_pairs = max((num_lags - 1) // 2, 1)
    even = correlation[:, 0 : 2 * num_pairs : 2]
    pairs = even + correlation[:, 1 : 2 * num_pairs : 2]
    least = np.minimum.accumulate(pairs, axis=1) if xp is np else jax.lax.cummin(pairs, 1)
    if num_lags < length and (least[:, -1] > 0).any():
        return _ess(draws, length)
    kept = (least > 0) & (xp.arange(num_pairs) < num_pairs - 1)
    following = xp.take_along_axis(even, kept.sum(1, keepdims=True), axis=1)[:, 0]
    time = 2 * (least * kept).sum(1) - 1 + xp.maximum(following, 0)
    is_constant = xp.ptp(draws, axis=(1, 2)) == 0
    return xp.where(is_constant, size, size / xp.maximum(time, 1 / np.log10(size)))
