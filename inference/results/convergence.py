"""R-hat, effective sample sizes and Monte Carlo errors (Vehtari et al. 2021).

Each function takes draws shaped (quantity, chain, draw) and returns one number for each quantity.
They take NumPy's arrays, since a small summary should not wait for a compiler, or JAX's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft, special

from ..runtime.arrays import namespace

MIN_DRAWS = 4
# Correlations that end within this many lags need a shorter transform.
_USUAL_LAGS = 76
# Twice the ESS that earns a warning, and under half of the variance between chains that does.
_SCREEN_BATCHES, _SCREEN_ESS, _SCREEN_BETWEEN = 80, 800, 0.008


def r_hat_and_bulk_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, the worse of bulk and tails, and the ESS of the same ranks."""
    bulk, tails = _normal_scores(_split(draws))
    return namespace(draws).fmax(_r_hat(bulk), _r_hat(tails)), _ess(bulk)


def nested_r_hat(draws: np.ndarray, num_superchains: int) -> np.ndarray:
    """For many short chains (Margossian et al. 2024), on ranks, the worse of bulk and tails."""

    def of(values: np.ndarray) -> np.ndarray:
        scores = _by_superchain(values, num_superchains)
        means = scores.mean(3)
        within = means.var(2, ddof=1) + (scores.var(3, ddof=1).mean(2) if draws.shape[2] > 1 else 0)
        return (1 + means.mean(2).var(1, ddof=1) / within.mean(1)) ** 0.5

    return namespace(draws).fmax(*map(of, _normal_scores(draws)))


def _by_superchain(draws: np.ndarray, count: int) -> np.ndarray:
    """Chain i belongs to superchain i % count. Those left over are dropped."""
    size = draws.shape[1] // count
    return draws[:, : size * count].reshape(len(draws), size, count, -1).swapaxes(1, 2)


def is_plainly_mixed(draws: np.ndarray, num_superchains: int) -> np.ndarray:
    """A quick test, from the means of batches, that passes only well clear of any warning."""
    if num_superchains:
        draws = _by_superchain(draws, num_superchains).reshape(len(draws), num_superchains, -1)
    count, num_chains, length = draws.shape
    per_half = -(-_SCREEN_BATCHES // (2 * num_chains))
    batch = length // (2 * per_half)
    if batch < 20 or length % (2 * per_half) > length // 50:
        return np.zeros(count, bool)
    is_mixed = np.isfinite(draws.sum((1, 2)))
    used = draws[..., : 2 * per_half * batch]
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
    return is_mixed & (ess > _SCREEN_ESS).all(1) & (between < _SCREEN_BETWEEN).all(1)


def tail_ess(draws: np.ndarray) -> np.ndarray:
    """The smaller effective sample size, of the 5% and the 95% quantile."""
    # NumPy sorts far sooner than it finds a quantile.
    xp = namespace(draws)
    ordered = xp.sort(draws.reshape(len(draws), -1)).T[..., None, None]
    low, high = (ordered[int(share * (len(ordered) - 1))] for share in (0.05, 0.95))
    return xp.minimum(_ess(_split(draws <= low)), _ess(_split(draws <= high)))


def mcse_mean(draws: np.ndarray) -> np.ndarray:
    return draws.std((1, 2), ddof=1) / _ess(_split(draws)) ** 0.5


def mcse_sd(draws: np.ndarray) -> np.ndarray:
    """By the delta method, from the error of the mean squared deviation."""
    squares = (draws - draws.mean((1, 2), keepdims=True)) ** 2
    variance = squares.mean((1, 2))
    return (squares.var((1, 2)) / _ess(_split(squares)) / (4 * variance)) ** 0.5


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return namespace(draws).concatenate(
        [draws[..., :half], draws[..., -half:]], axis=1, dtype=float
    )


def _normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the ranks of the draws, and from those of their distances to the median."""
    flat = draws.reshape(len(draws), -1)
    if isinstance(flat, jax.Array):
        folded = jnp.abs(flat - jnp.median(flat, 1, keepdims=True))
        return _scores(flat).reshape(draws.shape), _scores(folded).reshape(draws.shape)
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


def _scores(rows: jax.Array) -> Any:
    """By symmetry, from the nearer end, since float32 has few numbers just below 1."""
    ranks, size = jax.vmap(jax.scipy.stats.rankdata)(rows), rows.shape[1]
    nearer = jnp.minimum(ranks, size + 1 - ranks)
    return jnp.sign(size + 1 - 2 * ranks) * jax.scipy.special.ndtri(
        (nearer - 3 / 8) / (size + 1 / 4)
    )


def _scores_in_order(ordered: np.ndarray) -> np.ndarray:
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
    ranks = 1 + np.arange(2 * size - 1) / 2
    return special.ndtri((ranks - 3 / 8) / (size + 1 / 4))


def _r_hat(draws: np.ndarray) -> np.ndarray:
    length = draws.shape[2]
    within = draws.var(2, ddof=1).mean(1)
    return ((length - 1) / length + draws.mean(2).var(1, ddof=1) / within) ** 0.5


def _ess(draws: np.ndarray, num_lags: int = _USUAL_LAGS) -> np.ndarray:
    xp, (_, num_chains, length) = namespace(draws), draws.shape
    size, num_lags = num_chains * length, min(num_lags, length) if xp is np else length
    means, transforms = draws.mean(2, keepdims=True), fft if xp is np else jnp.fft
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
