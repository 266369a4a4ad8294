"""Chooses the pilot chains that go on, so that every mode of some mass keeps a chain.

Chains whose latest draws overlap are in one mode, and the first of them is its leader. Each chain
is graded by a rough estimate of the mass around it, and if there are several modes, `masses.py`
weighs them again. The leaders of the heavy modes are chosen first, so that R-hat can see those
modes disagree. A mode that is negligible, or only relabels a mixture, gets no chain.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ..initialization.other_modes import (
    LEAST_LOG_SHARE,
    Cloud,
    kind_of,
    rough_log_mass,
    unlabelled,
    worst_of,
)
from ..runtime.arrays import namespace, read, take
from .chain import Chain
from .masses import LARGEST_WEIGHED, gradients_of_a_mass, log_mass
from .runs import Run

# The draws that describe where a chain is, and the most modes that are told apart. Both are round
# choices. Fewer draws give a noisier cloud, and more reach back to before the chain settled. Chains
# beyond the last mode have no leader, and are not reported as a mode.
_LATEST_DRAWS, _MOST_MODES = 32, 8
# Laplace's formula can be about this far out in the log, for a mode that is not Gaussian. A smaller
# margin drops modes that matter, and a larger one keeps chains in modes that do not.
_ERROR_OF_A_MASS = 2
# A chain's grade, in the order in which chains are chosen. Those from `_RELABELLED` on never are.
_FIRST_IN_MODE, _HEAVY, _LIGHT, _RELABELLED, _NEGLIGIBLE, _LOST = range(6)


class Ranking(NamedTuple):
    """For each chain: its place in the order of choice, and the leader of its mode or else -1."""

    grades: Any
    leaders: Any


def mass_deficits(is_started: Any, log_density: Any, scales: Any) -> Any:
    """Returns how far the log mass around each chain lies below the best.

    A chain's mass is estimated as its density times the volume of its metric's scales.
    """
    xp = namespace(scales)
    log_mass = xp.where(is_started, rough_log_mass(log_density, scales), -xp.inf)
    return xp.where(is_started, xp.where(is_started.any(), log_mass.max(), 0) - log_mass, xp.inf)


def has_mass(deficits: Any, size: int) -> Any:
    """Returns which chains may be in a mode of some mass, leniently as deficits are rough."""
    return deficits < 10 + 2 * size


def select(run: Run, chains: Chain, deficits: Any, count: int) -> tuple[Any, Run]:
    """Returns the numbers of `count` chains, with repeats if too few are good.

    The second result is the run, with a note of any mode that is left out.
    """
    executor, target = run.sampler.executor, run.ready()
    draws, clouds = executor.apply(_latest, (), chains)
    clouds = read(clouds)
    ranking = _ranked(clouds, None, deficits)
    if target.has_mixture:
        xp = namespace(deficits)
        has_several = xp.sum(ranking.leaders == xp.arange(len(deficits))) > 1

        def without_relabellings() -> Ranking:
            return _ranked(clouds, read(executor.call(unlabelled, (), target, draws)), deficits)

        ranking = executor.cond(has_several, without_relabellings, lambda: ranking)
    if executor.is_host and target.size <= LARGEST_WEIGHED and len(firsts := _firsts(ranking)) > 1:
        ranking = _weighed(ranking, *np.transpose([log_mass(run, x) for x in read(draws)[firsts]]))
        spent = len(firsts) * gradients_of_a_mass(target.size, _LATEST_DRAWS)
        run = dataclasses.replace(run, num_spent=run.num_spent + spent)
    grades, leaders = ranking
    xp = namespace(deficits)
    num_good = xp.maximum((grades < _RELABELLED).sum(), 1)
    chosen = xp.argsort(grades, stable=True)[xp.arange(count) % num_good]
    is_kept = (leaders[:, None] == leaders[chosen]).any(1) | (leaders < 0)
    kinds = kind_of(grades == _RELABELLED, grades <= _HEAVY)
    lost = xp.where(is_kept | (grades == _LOST), 0, kinds)
    other_mode = worst_of(target, lost, clouds.separation(take(clouds, chosen[0])))
    return chosen, dataclasses.replace(run, other_mode=other_mode)


def _firsts(ranking: Ranking) -> np.ndarray:
    """Returns the first chain of each mode that may be chosen."""
    grades, leaders = ranking
    return np.flatnonzero((leaders == np.arange(len(leaders))) & (grades < _RELABELLED))


def _weighed(ranking: Ranking, masses: np.ndarray, noises: np.ndarray) -> Ranking:
    """Grades the modes again by their log masses, of which those that are NaN are unknown.

    A mode is negligible only if it remains so wherever the masses lie within their `noises`.
    """
    grades, leaders = ranking
    firsts = _firsts(ranking)
    if np.isnan(masses[grades[firsts] == _FIRST_IN_MODE]).all():
        return ranking
    grades = grades.copy()
    least_deficits = np.nanmax(masses - noises) - (masses + noises)
    for first, deficit, least in zip(firsts, np.nanmax(masses) - masses, least_deficits):
        if least > -LEAST_LOG_SHARE + _ERROR_OF_A_MASS:
            grades[leaders == first] = _NEGLIGIBLE
        elif deficit < -LEAST_LOG_SHARE:
            grades[leaders == first], grades[first] = _HEAVY, _FIRST_IN_MODE
    return Ranking(grades, leaders)


def _latest(chains: Chain) -> tuple[Any, Cloud]:
    """Returns each chain's latest draws, and their cloud.

    No cloud is narrower than its chain's metric, since the chain may hardly have moved.
    """
    warmup, xp = chains.warmup, namespace(chains.warmup.draws)
    stored = warmup.num_stored[:, None]
    ages = xp.arange(_LATEST_DRAWS) % xp.maximum(stored // 2, 1)
    draws = warmup.draws[xp.arange(len(stored))[:, None], (stored - 1 - ages) % warmup.memory]
    centres, spreads = Cloud.of(draws)
    return draws, Cloud(centres, xp.maximum(spreads, warmup.metric.scales))


def _ranked(clouds: Cloud, without_labels: Cloud | None, deficits: Any) -> Ranking:
    """Sorts the chains into modes by their `clouds`, and grades them by their `deficits`.

    If `without_labels` is given, a chain that matches an earlier mode only in those clouds is
    graded as a relabelling.
    """
    xp, size = namespace(deficits), clouds.centre.shape[-1]
    # Within one mode, the log density of a draw varies with the square root of the size. The best
    # of hundreds of chains is high by luck, so deficits count from the chain that is an eighth of
    # the way down. Among the usual eight pilots, that chain is the best.
    spread = 2 * size**0.5
    luck = xp.minimum(xp.sort(deficits)[(len(deficits) - 1) // 8], spread)
    is_heavy = deficits - luck < 7 + spread
    numbers = xp.arange(len(deficits))
    grades = xp.where(is_heavy, _HEAVY, xp.where(has_mass(deficits, size), _LIGHT, _LOST))
    leaders = xp.full(len(deficits), -1)
    for _ in range(_MOST_MODES):
        is_open = (leaders < 0) & (grades < _RELABELLED)
        if xp is np and not is_open.any():
            break
        first = xp.argmin(xp.where(is_open, grades, _LOST))
        is_member = is_open & ~clouds.is_apart(take(clouds, first))
        leaders = xp.where(is_member, first, leaders)
        grades = xp.where(is_member & (numbers == first) & is_heavy, _FIRST_IN_MODE, grades)
        # A low draw does not make a chain light, if its mode is heavy.
        grades = xp.where(is_member & is_heavy[first], xp.minimum(grades, _HEAVY), grades)
        if without_labels is not None:
            is_copy = is_open & ~is_member & ~without_labels.is_apart(take(without_labels, first))
            grades = xp.where(is_copy, _RELABELLED, grades)
            leaders = xp.where(is_copy, numbers, leaders)
    return Ranking(grades, leaders)
