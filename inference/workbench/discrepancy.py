"""How far an algorithm's draws are from reference draws: scalar by scalar, and jointly."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special
from scipy.spatial import distance

from probprim._util.errors import usage_error

# The most draws from each side in the joint discrepancy. It is a round choice: the cost grows with
# its square, and fewer draws hide small discrepancies in noise.
_MOST_DRAWS = 1000
# The widths of the kernels, in units of the root mean square distance of the reference from its
# mean. They are a judgement: narrow ones see fine structure, and wide ones see shifts.
_BANDWIDTHS = (0.125, 0.25, 0.5, 1.0)


class Errors(NamedTuple):
    """The worst error of a mean and of an sd, in reference sds, and the joint discrepancy."""

    mean: float
    sd: float
    joint: float


def errors(draws: dict, reference: dict, log_weights: Any = None) -> Errors:
    """Returns how far `draws`, which lie along one axis, are from `reference`.

    The reference may have the leading axes (draw,) or (chain, draw). An error of NaN is infinite.
    """
    ours, theirs = _standardised(draws, reference)
    weights = special.softmax(
        np.zeros(len(ours)) if log_weights is None else np.asarray(log_weights, float)
    )
    mean = weights @ ours
    sd = np.sqrt(weights @ (ours - mean) ** 2)
    gaps = abs(mean).max(), abs(sd - 1).max(), _mmd(_thinned(ours, weights), _thinned(theirs, None))
    return Errors(*np.where(np.isnan(gaps), np.inf, gaps).tolist())


def _standardised(draws: dict, reference: dict) -> tuple[np.ndarray, np.ndarray]:
    """Returns the draws and the reference as matrices, in the reference's standard units.

    Each has a column for each scalar that varies in the reference.
    """
    pairs = []
    for name in reference:
        ours, theirs = (
            [np.asarray(leaf, float) for leaf in jax.tree.leaves(x[name])]
            for x in (draws, reference)
        )
        if len(ours) != len(theirs) or not all(map(_are_alike, ours, theirs)):
            raise usage_error(
                f"the draws of {name!r} have shapes {[x.shape for x in ours]}, and those of the "
                f"reference {[x.shape for x in theirs]}.",
                "Give the draws along one leading axis, followed by the site's own shape.",
            )
        pairs += [(x.reshape(len(x), -1), y.reshape(-1, x[0].size)) for x, y in zip(ours, theirs)]
    if not any(np.ptp(y, axis=0).any() for _, y in pairs):
        raise usage_error("nothing varies in the reference.", "Give many draws of each site.")
    if len({(len(x), len(y)) for x, y in pairs}) > 1:
        remedy = "Give as many draws of each site as of the others, in the reference too."
        raise usage_error("the sites have different numbers of draws.", remedy)
    x, y = map(np.hstack, zip(*pairs))
    varies = np.ptp(y, axis=0) != 0
    centre, spread = y[:, varies].mean(0), y[:, varies].std(0)
    return (x[:, varies] - centre) / spread, (y[:, varies] - centre) / spread


def _are_alike(draws: np.ndarray, reference: np.ndarray) -> bool:
    """Returns whether two arrays hold draws of the same shape, after their leading axes."""
    rank = draws.ndim - 1
    if (
        rank < 0
        or reference.ndim <= rank
        or reference.shape[reference.ndim - rank :] != draws.shape[1:]
    ):
        return False
    # What is left is (draw,) or (chain, draw). A scalar may also be given as a vector of one.
    leading = reference.shape[: reference.ndim - rank]
    return len(leading) <= 2 or leading[2:] == (1,)


def _thinned(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Returns at most `_MOST_DRAWS` rows, at evenly spaced quantiles of the weights."""
    count = min(len(rows), _MOST_DRAWS)
    sums = np.cumsum(np.ones(len(rows)) if weights is None else weights)
    return rows[np.searchsorted(sums, (np.arange(count) + 0.5) / count * sums[-1]) % len(rows)]


def _mmd(x: np.ndarray, y: np.ndarray) -> float:
    """Returns the maximum mean discrepancy (Gretton et al. 2012), by a mean of Gaussian kernels."""

    def kernel(squares: np.ndarray) -> Any:
        widths = 2 * x.shape[1] * np.square(_BANDWIDTHS)
        return np.mean([np.exp(-squares / width).mean() if squares.size else 1 for width in widths])

    within = sum(kernel(distance.pdist(one, "sqeuclidean")) for one in (x, y))
    return np.sqrt(np.maximum(within - 2 * kernel(distance.cdist(x, y, "sqeuclidean")), 0))
