"""Decides what each statistic means, when new data give it another value than it had in the fit.

A centre or a scale keeps the fit's value, a size follows the new data, and the rest are refused.
Whether a number is a size is found by trial: the model is staged with each of its two values.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from .._util import compat
from .._util.errors import ModelError
from .._util.labels import Statistic
from .._util.stack import user_source
from ..core.staging import Program
from ..core.structure import user_jaxprs
from ..data import notes, results
from ..data.notes import StatisticComparison
from ..data.statistics import RANDOM, are_columns, is_repeated

Key = tuple  # The first four fields of a statistic.
_EITHER_MEANING = (
    "Compute it outside the model, and pass it in: from the fit's data to keep its meaning, or "
    "from the new data to follow them. Inside a model, a mean, sd, quantile, minimum or maximum "
    "keeps the fit's value, and so do the codes of a column that is itself the index."
)
_FROM_THE_DATA = (
    "Take it from the data, as in d.x.mean(), and not from what pp.sample returns. Then fit again, "
    "and the fit's value is kept."
)


class _Trial(NamedTuple):
    """The outcome of one staging: a program or the model's error, and its comparisons."""

    program: Program | None
    error: Exception | None
    comparisons: dict[Key, StatisticComparison]


def settled(staged: Callable[[], Program], latents: Collection[str]) -> Program:
    """Returns the program that `staged` makes, with the right value for each statistic.

    Args:
        latents: The names of the sites for which there are draws.
    """

    def trial(is_size: Callable[[Key], bool]) -> _Trial:
        with notes.taking(earlier=(), comparisons={}, is_size=is_size) as noted:
            try:
                return _Trial(staged(), None, noted.comparisons)
            except Exception as error:
                return _Trial(None, error, noted.comparisons)

    chosen = trial(lambda _: False)
    sizes: set[Key] = set()
    if _candidates(chosen):
        with np.errstate(all="ignore"):  # One row has no range, for instance.
            sizes = _sizes(trial, chosen, latents)
        chosen = trial(sizes.__contains__) if sizes else chosen
    for key, one in chosen.comparisons.items():
        if one.has_changed and not (one.is_replayed or key in sizes):
            raise _ambiguous(key, one)
    if chosen.program is None:
        raise chosen.error  # type: ignore[misc]
    computed = chosen.program.facts.labels.statistics
    _require_unfrozen(computed, chosen.comparisons)
    for key in _doubtful_pairs([x for x in computed if x[:4] in chosen.comparisons], chosen):
        raise ModelError(
            f"the model takes {_described(key)} over the rows, and it is not clear which of the "
            "fit's results stands for it: the code, or the number of times it runs, has changed.",
            chosen.comparisons[key].source,
            "Compute it outside the model, from the data that you mean, and pass it in.",
        )
    return chosen.program


def _candidates(trial: _Trial) -> dict[Key, StatisticComparison]:
    """Returns the statistics of a trial that have changed and may be sizes."""
    return {key: x for key, x in trial.comparisons.items() if x.has_changed and x.may_be_size}


def _sizes(trial: Callable, as_fitted: _Trial, latents: Collection[str]) -> set[Key]:
    """Returns the statistics that follow the new data: the sizes, and those that do not matter."""
    as_new = trial(lambda _: True)
    candidates = _candidates(as_fitted) | _candidates(as_new)
    if as_new.program is None and as_fitted.program is None:
        return set(candidates)
    are_centres = all(x.is_replayed for x in candidates.values())
    if are_centres and _shapes(as_fitted.program) == _shapes(as_new.program):
        return set()

    def with_both_values(keys: set[Key]) -> tuple[Program | None, Program | None]:
        """Returns the programs with the fit's and with the new values of these statistics.

        A program is None if its staging failed.
        """
        if as_new.program is None:
            return as_fitted.program, trial(keys.__contains__).program
        if keys == set(candidates):
            return as_fitted.program, as_new.program
        return trial(lambda key: key not in keys).program, as_new.program

    def follows(key: Key) -> bool:
        """Returns whether this statistic is to take its value from the new data."""
        old, new = with_both_values({key})
        alike = {other for other in candidates if other[:2] == key[:2]}
        if (old is None or new is None) and len(alike) > 1:  # Two mentions may have to agree.
            old, new = with_both_values(alike)
        if old is None or new is None:
            return old is None
        if _shapes(old) == _shapes(new):
            is_idle = old.code == new.code and _has_same_data(old, new, least_rank=0)
            return is_idle and not candidates[key].is_replayed
        is_only_size = _has_same_data(old, new, least_rank=1)
        return is_only_size and not (candidates[key].is_replayed and _shrinks(old, new, latents))

    return set(filter(follows, candidates))


def _shapes(program: Program | None) -> list | None:
    """Returns the shape of each result of each equation in the user's code, or None for None."""
    if program is None:
        return None
    inner = (compat.open_jaxpr(x)[0] for x in user_jaxprs(program.code.jaxpr))
    return [var.aval.shape for jaxpr in inner for eqn in jaxpr.eqns for var in eqn.outvars]


def _has_same_data(first: Program, second: Program, least_rank: int) -> bool:
    """Returns whether two programs have the same arrays of data, of `least_rank` axes or more.

    The arrays of a type and shape are compared only if both programs have as many of those.
    """
    by_type: list[dict] = [collections.defaultdict(list), collections.defaultdict(list)]
    for arrays, program in zip(by_type, (first, second)):
        for x in filter(compat.is_readable, program.data):
            with contextlib.suppress(TypeError):  # A random key has no NumPy array.
                arrays[x.shape, x.dtype].append(np.asarray(x).tobytes())
    for (shape, dtype), own in by_type[0].items():
        other = by_type[1][shape, dtype]
        if len(shape) >= least_rank and len(own) == len(other) and own != other:
            return False
    return True


def _shrinks(old: Program, new: Program, latents: Collection[str]) -> bool:
    """Returns whether a latent would lose entries, as when the last group has no new rows."""
    names = [name for name in latents if name in old.sites and name in new.sites]
    return any(
        old.sites[name].role == "latent" and new.sites[name].shapes < old.sites[name].shapes
        for name in names
    )


def _described(key: Key) -> str:
    return f"{key[0]!r} of {key[1]}"


def _ambiguous(key: Key, comparison: StatisticComparison) -> ModelError:
    """Returns the error for a statistic that has changed, and is no centre, scale or size."""
    if comparison.is_traced:
        return ModelError(
            f"the model takes {_described(key)} over the rows. JAX was tracing those data, now or "
            "in the fit, so it is not known whether the result has changed.",
            comparison.source,
            "Let the function under jit, grad or vmap close over the data. Or compute that result "
            "outside the model, and pass it in.",
        )
    if key[1] == RANDOM:
        return ModelError(
            f"the model takes {_described(key)} over the rows, and the data are not the fit's. "
            "Over these rows the result would be another, and would shift every row.",
            comparison.source,
            "Centre and scale the data before they meet a latent, as in b * (d.x - d.x.mean()), or "
            "the latent before it is indexed, as in (a - a.mean())[d.g]. Then fit again.",
        )
    is_of_site = any(x and x[1].startswith("the value of") for x in (key, comparison.counterpart))
    return ModelError(
        f"the model takes {_described(key)} over the rows, and its result is not what it was in "
        "the fit. It is not clear which of the two is meant.",
        comparison.source,
        _FROM_THE_DATA if is_of_site else _EITHER_MEANING,
    )


def _require_unfrozen(
    computed: tuple[Statistic, ...], comparisons: dict[Key, StatisticComparison]
) -> None:
    """Refuses a statistic that was computed before the model met the draws, unless it agrees."""
    fitted = {one[:4]: one for one in notes.current().known.statistics}
    for one in computed:
        old = fitted.get(one[:4], one)
        if one[:4] not in comparisons and not results.agree(old.result, one.result):
            raise ModelError(
                f"the model was frozen with its own {_described(one)}, which is not the fit's.",
                f"{user_source()}, and {one.code}",
                "Pass the model itself, and then its data, so that the fit's can be used.",
            )


def _doubtful_pairs(computed: list[Statistic], trial: _Trial) -> Iterator[Key]:
    """Yields each statistic that may be paired with the wrong one of the fit's, or with none."""
    fitted = notes.current().known.statistics
    # For each of the fit's statistics, the lines that were paired with it.
    lines: dict[Key | None, set[str]] = collections.defaultdict(set)
    for one in computed:
        lines[trial.comparisons[one[:4]].counterpart].add(one.code)
    left_over = [one for one in fitted if one[:4] not in lines]
    counts = collections.Counter(one[:3] for one in computed)
    for one in computed:
        _, counterpart, has_changed, *_ = trial.comparisons[one[:4]]
        if counterpart is None:
            others = (x for x in left_over if x.code == one.code or not are_columns(x, one))
            if any(x.function == one.function and x.result != one.result for x in others):
                yield one[:4]
        elif has_changed:
            mentions = [x for x in fitted if x[:3] == counterpart[:3]]
            is_miscounted = len(mentions) != counts[one[:3]] and one.code == counterpart[2]
            if len(lines[counterpart]) > 1 or (is_miscounted and not is_repeated(mentions)):
                yield one[:4]
