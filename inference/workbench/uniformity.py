"""A test that ranks are uniform, by simultaneous bands on their empirical distribution.

The statistic is that of Säilynoja, Bürkner and Vehtari (2022): the smallest binomial tail
probability of any point of the ECDF. Its distribution is computed exactly.
"""

import functools

import numpy as np
from scipy import special


class Uniformity:
    """The test for `count` independent ranks, each one of `num_ranks` values from 0 up.

    `shares` has the points at which the ECDF is tested, as fractions of the possible ranks.
    """

    def __init__(self, count: int, num_ranks: int):
        self._count, self._num_ranks = count, num_ranks
        self.shares = np.arange(1, num_ranks) / num_ranks
        counts, shares = np.arange(count + 1), self.shares[:, None]
        at_most = special.bdtr(counts, count, shares)
        self._tails = np.minimum(at_most, special.bdtr(count - counts, count, 1 - shares))
        rate = count / num_ranks
        self._poisson = np.exp(counts * np.log(rate) - rate - special.gammaln(counts + 1))
        self._chance_of_leaving = functools.cache(self._compute_chance)

    def ecdf(self, ranks: np.ndarray) -> np.ndarray:
        """Returns, for each of `shares`, how many ranks lie in that lowest share of the values."""
        return np.cumsum(np.bincount(ranks, minlength=self._num_ranks))[:-1]

    def p_value(self, ranks: np.ndarray) -> float:
        tails = self._tails[np.arange(len(self.shares)), self.ecdf(ranks)]
        return self._chance_of_leaving(float(tails.min()))

    def band(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the least and the greatest `ecdf` with a p-value of at least `level`."""
        # Bisects the log of the tail probability at which the p-value is `level`.
        low, high = np.log(level / (4 * self._num_ranks)), 0.0
        for _ in range(40):
            middle = (low + high) / 2
            is_rare = self._chance_of_leaving(np.exp(middle)) < level
            low, high = (middle, high) if is_rare else (low, middle)
        inside = self._tails > np.exp(low)
        return inside.argmax(1), self._count - inside[:, ::-1].argmax(1)

    def _compute_chance(self, tail: float) -> float:
        """Returns the chance that some point of a uniform ECDF has a tail of `tail` or less."""
        if (bound := 2 * len(self.shares) * tail) < 1e-9:  # The sum below has too few digits.
            return bound
        # Independent Poisson counts, given their total, are multinomial. So `mass` follows the
        # distribution of their running sum, and drops the paths that leave the band.
        step = self._poisson[: np.flatnonzero(self._poisson > 1e-20)[-1] + 1]
        count, mass = self._count, np.eye(1, self._count + 1)[0]
        for inside in self._tails > tail * (1 + 1e-9):
            mass = np.convolve(mass, step)[: count + 1] * inside
        total = np.exp(count * np.log(count) - count - special.gammaln(count + 1))
        return float(np.clip(1 - mass @ self._poisson[::-1] / total, tail, 1))
