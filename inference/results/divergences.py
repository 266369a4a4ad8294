"""Finds the latents at whose extremes a run's divergences gather.

If divergences have nothing to do with a latent, the divergent draws have random ranks among its
draws. The sum of their normal scores is then about normal, which gives a test for each entry.
Bonferroni's correction allows for the number of entries.
"""

from typing import Any

import jax
import numpy as np
from scipy import special

from probprim._util.labels import path_text

# The most arrays that a warning names, and the entries of each that are tested. They are round
# choices, which keep the warning short and the search quick. Later entries are never named.
_MOST_PLACES, _MOST_ENTRIES = 2, 1000
# The chance of naming a latent, if the divergences are independent of all of them. It is a round
# choice: a lower one would need more divergences before it named the true cause.
_FALSE_ALARMS = 0.01


def places(latents: dict[str, Any], is_divergent: np.ndarray) -> list[str]:
    """Returns phrases like "tau is low, near 0.02", for the arrays with the clearest evidence."""
    flags = is_divergent.ravel()
    scored, num_tests = [], 0
    for name, tree in latents.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            draws = np.asarray(leaf).reshape(flags.size, -1)[:, :_MOST_ENTRIES]
            if not draws.size:
                continue
            scores = _scores(draws, flags)
            worst, shape = np.abs(scores).argmax(), np.shape(leaf)[is_divergent.ndim :]
            index = str(list(map(int, np.unravel_index(worst, shape)))) if shape else ""
            side = "low" if scores[worst] < 0 else "high"
            centre = np.median(draws[flags, worst])
            text = f"{name}{path_text(path)}{index} is {side}, near {centre:.2g}"
            scored.append((abs(scores[worst]), text))
            num_tests += len(scores)
    least = -special.ndtri(_FALSE_ALARMS / 2 / max(num_tests, 1))
    return [text for score, text in sorted(scored, reverse=True)[:_MOST_PLACES] if score > least]


def _scores(draws: np.ndarray, is_divergent: np.ndarray) -> np.ndarray:
    """Returns a z-score for each column, of how high the divergent draws rank in it.

    A chain that is stuck diverges from one place many times, so a repeated draw counts once.
    """
    has_moved = np.append(True, (draws[1:] != draws[:-1]).any(1))
    visits = np.unique((np.cumsum(has_moved) - 1)[is_divergent])
    ranks = draws[has_moved].argsort(0).argsort(0)[visits]
    normal_scores = special.ndtri((ranks + 0.5) / has_moved.sum())
    return normal_scores.sum(0) / np.sqrt(len(visits)) * (np.ptp(draws, 0) > 0)
