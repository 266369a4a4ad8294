"""The rule by which draws agree with a reference."""

from typing import Any, NamedTuple

import numpy as np

from probprim.inference.results import convergence
from probprim.inference.runtime import machine

MAX_Z = 4.5
MAX_R_HAT = 1.01
MIN_ESS = 400
_DRAWS_AT_ONCE = 200_000


class Moments(NamedTuple):
    """Of each scalar quantity, with squared Monte Carlo errors. ESS and R-hat are the worst."""

    means: list[float]
    mean_errors: list[float]
    variances: list[float]
    variance_errors: list[float]
    ess: float
    r_hat: float

    @property
    def has_converged(self) -> bool:
        return self.r_hat < MAX_R_HAT and self.ess >= MIN_ESS


def moments(samples: dict[str, Any]) -> Moments:
    """The draws are shaped (chain, draw, ...). Quantities come in the order of their names."""
    arrays = [np.asarray(samples[name]) for name in sorted(samples)]
    quantities = [one for x in arrays for one in np.moveaxis(x.reshape(*x.shape[:2], -1), -1, 0)]
    step = 1 + _DRAWS_AT_ONCE // quantities[0].size

    def columns_from(start: int) -> list:
        block = np.array(quantities[start : start + step], float)
        squares = (block - block.mean((1, 2), keepdims=True)) ** 2
        pairs = [(x.mean((1, 2)), convergence.mcse_mean(x) ** 2) for x in (block, squares)]
        return [*pairs[0], *pairs[1], *convergence.r_hat_and_bulk_ess(block)]

    columns = machine.on_all_cores(columns_from, list(range(0, len(quantities), step)))
    *rest, r_hat, ess = np.concatenate(columns, axis=1)
    return Moments(*(x.tolist() for x in rest), float(ess.min()), float(r_hat.max()))


def exact(means: Any, variances: Any) -> Moments:
    means, variances, zeros = (x.tolist() for x in np.broadcast_arrays(means, variances, 0.0))
    return Moments(means, zeros, variances, zeros, np.inf, 1.0)


def pooled(runs: list[Moments]) -> Moments:
    """Independent runs as one long one."""
    means, mean_errors, variances, variance_errors = np.mean([run[:4] for run in runs], axis=0)
    errors = mean_errors / len(runs), variance_errors / len(runs)
    return Moments(means, errors[0], variances, errors[1], sum(run.ess for run in runs), 1.0)


def worst_z(found: Moments, reference: Moments) -> float:
    """Means, and mean squared deviations from the reference mean, in combined errors."""
    (m, m_error, v, v_error), (n, n_error, w, w_error) = np.array([found[:4], reference[:4]])
    of_means = abs(m - n) / np.sqrt(m_error + n_error)
    of_squares = abs(v + (m - n) ** 2 - w) / np.sqrt(v_error + w_error)
    return float(np.max([of_means, of_squares]))


def agrees(found: Moments, reference: Moments) -> bool:
    return found.has_converged and worst_z(found, reference) <= MAX_Z
