"""Records what a model computes over the rows of its data, and gives a fit's results back to it.

A centre or a scale, such as a mean, takes the value that it had in the fit. Any other reduction
is only compared with the fit's. `analysis/changes.py` decides what becomes of each change.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from .._util.labels import Labels, Statistic
from .._util.stack import user_source
from . import notes, results
from .notes import Facts, StatisticComparison

# The functions that give a centre or a scale.
_CENTRES = re.compile(
    r"(nan_?)?(mean|median|quantile|percentile|std|var|min|max)|amin|amax|average|ptp|describe"
)
# The centres that may instead be sizes, as in `d.g.max() + 1`.
_EXTREMES = re.compile(r"(nan_?)?(min|max)")
# The results of these are small enough to be recorded whole.
_TOTALS = re.compile(
    r"(nan)?(sum|prod|argmin|argmax)|product|reduce|norm|sem|skew|kurt|kurtosis|value_counts"
    r"|group size|first of group"
)
# The other functions that tie rows together. Unless scalar, their results are kept as digests.
_OTHERS = re.compile(
    r"(nan)?(cumsum|cumprod)|cummin|cummax|cumcount|cumulative_\w+|cum_\w+|accumulate|reduceat"
    r"|rolling_\w+|ewm_\w+|shift|roll|diff|ediff1d|pct_change|gradient|convolve|rank|rankdata|mode"
    r"|bincount|histogram|segment_\w+|cov|corr|corrcoef|qr|svd|lstsq|pinv|polyfit"
    r"|idxmin|idxmax|ngroup|standardize|softmax|logsumexp|qcut"
)
_SYNONYMS = {"amin": "min", "amax": "max", "average": "mean"}
# What is recorded of a reduction whose data were traced, and so had no values.
UNKNOWN: results.Record = ("unknown",)
# What stands for the name of the data that `jax.numpy` reduces.
UNNAMED = "an array"
# What stands for the name of a value that depends both on the data and on a site.
RANDOM = "a random value"


def is_centre(name: str) -> bool:
    """Returns whether a function of this name gives a centre or a scale."""
    return bool(_CENTRES.fullmatch(name))


def is_summary(name: str) -> bool:
    """Returns whether a function of this name gives a centre, a scale or a total."""
    return is_centre(name) or bool(_TOTALS.fullmatch(name))


def ties_rows(name: str) -> bool:
    """Returns whether a function of this name computes its result from more than one row."""
    return is_summary(name) or bool(_OTHERS.fullmatch(name))


def is_over_rows(
    name: str, shape: Sequence[int], num_rows: int, axes: Sequence[int], source: str | None = None
) -> bool:
    """Returns whether a reduction along `axes` runs over the rows of the model's data.

    The axis of the rows is known by its length. If several axes have that length, the reduction
    is over the rows if it was so in the fit.
    """
    fitted = notes.current().known.statistics
    if fitted and list(shape).count(num_rows) > 1:
        own = _statistic(_SYNONYMS.get(name, name), "", source or user_source())
        return any(x.code == own.code and x.function.startswith(own.function) for x in fitted)
    return (list(shape).index(num_rows) if num_rows in shape else 0) in axes


def heeded(
    name: str,
    of: str,
    result: Any,
    *,
    subset: Sequence[str] = (),
    keys: Sequence[str] = (),
    source: str | None = None,
    is_traced: bool = False,
) -> Any:
    """Records the result of a reduction, and returns that result or the fit's to go on with.

    A centre or a scale takes the fit's value. So does a scalar that the model might use as a
    length, such as a maximum or a count, unless `analysis/changes.py` is trying that scalar as a
    size. Any other result is returned as it is, with a note of whether it differs from the fit's.

    Args:
        name: The name of the function.
        of: The name of the data in errors.
        result: What the function returned. If that is a list, it is only compared with the fit's.
        subset: The labels by which the rows were selected.
        keys: The columns of the result that label its rows.
        source: The user's line, if it is not the one that is running.
        is_traced: Whether the data have no values, so that `result` has only the right shape.
    """
    source = source or user_source()
    noted = notes.current()
    name = _SYNONYMS.get(name, name)
    own = _statistic(" where ".join([name, *subset]), of, source)
    old = _counterpart(own)
    is_scalar = results.is_scalar(result)
    is_whole = (is_scalar or is_summary(name)) and not isinstance(result, list)
    record = results.recorded(result, keys) if is_whole else results.digest_of(result)
    record = UNKNOWN if is_traced else record
    comparison = StatisticComparison(source)
    if old is not None:
        fitted = results.restored(old.result, result, keys) if is_whole else None
        fitted_record = old.result if fitted is None else results.recorded(fitted, keys)
        is_replayed = is_centre(name) and fitted is not None
        may_be_size = is_scalar and fitted is not None and of != UNNAMED
        may_be_size &= bool(_EXTREMES.fullmatch(name)) or not is_replayed
        is_running = old.result[0] == record[0] == "digest"  # It may go on beyond the fit's rows.
        compared = results.digest_of(result, old.result[1]) if is_running else record
        was_traced = UNKNOWN in (old.result, record)
        is_same = fitted_record == record if is_replayed else results.agree(fitted_record, compared)
        has_changed = was_traced or not is_same
        comparison = StatisticComparison(
            source, old[:4], has_changed, is_replayed, may_be_size, was_traced
        )
        # A possible size has the fit's value unless this staging is trying it as a size.
        if has_changed and (not noted.is_size(own[:4]) if may_be_size else is_replayed):
            result, record = fitted, fitted_record
    _note(own._replace(result=record), comparison)
    return result


def with_fitted_first(of: str, labels: Sequence[str]) -> tuple[str, ...]:
    """Records the labels of a column's codes, and returns the fit's and then any new ones."""
    source = user_source()
    own = _statistic("codes", of, source)
    old = _counterpart(own)
    every = tuple(dict.fromkeys([*(old.result[1] if old else ()), *labels]))
    _note(own._replace(result=("labels", every)), StatisticComparison(source, old and old[:4]))
    return every


def _note(statistic: Statistic, comparison: StatisticComparison) -> None:
    notes.current().comparisons[statistic[:4]] = comparison
    notes.report(Facts(Labels(statistics=(statistic,))))


def _statistic(function: str, of: str, source: str) -> Statistic:
    """Returns the next statistic of this staging, as yet without its result."""
    code = source.partition(": ")[2]
    occurrence = sum(one[:3] == (function, of, code) for one in notes.current().statistics)
    return Statistic(function, of, code, occurrence, ())


def _counterpart(own: Statistic) -> Statistic | None:
    """Returns the fit's statistic that corresponds to `own`, or None if there is none.

    Among statistics that are alike, the nth corresponds to the nth. They are alike if they have the
    same function, data and line. Failing that, the same line will do, since the data may be passed
    in another way, and then the same data, since the line may have been edited.
    """
    noted = notes.current()
    likenesses: list[Callable[[Statistic], bool]] = [
        lambda x: (x.of, x.code) == (own.of, own.code),
        lambda x: x.code == own.code and not are_columns(x, own),
        lambda x: x.of == own.of != UNNAMED,
    ]
    for is_like in likenesses:
        alike = [x for x in noted.known.statistics if x.function == own.function and is_like(x)]
        if alike:
            place = sum(x.function == own.function and is_like(x) for x in noted.statistics)
            if place < len(alike):
                return alike[place]
            return alike[0] if is_repeated(alike) else None
    return None


def of_site(name: str) -> str:
    """Returns the name under which a statistic of a site's value records its data."""
    return f"the value of site {name!r}"


def are_columns(*statistics: Statistic) -> bool:
    """Returns whether each statistic is of a named column, which tells it from the others."""
    return all(one.of.startswith("column ") for one in statistics)


def is_repeated(statistics: Sequence[Statistic]) -> bool:
    """Returns whether the statistics repeat one result, as in a loop over groups."""
    return len(statistics) > 1 and len({one.result for one in statistics}) == 1
