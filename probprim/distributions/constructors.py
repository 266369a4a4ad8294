"""Changes how NumPyro's distributions are made while a model is traced.

The truncated and censored classes take any scalar base, and a table is taken as a matrix.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from numpyro import distributions as dist
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs
from numpyro.distributions.distribution import COERCIONS

from .._util.errors import usage_error
from .._util.patches import Patch
from ..data.arrays import Proxy
from . import tails
from .truncated import Truncated

# The ends that each of NumPyro's truncated classes takes, in order, with its own defaults.
_DEFAULT_ENDS = {
    dist.LeftTruncatedDistribution: {"low": 0},
    dist.RightTruncatedDistribution: {"high": 0},
    dist.TwoSidedTruncatedDistribution: {"low": 0, "high": 1},
}
_ZERO_INFLATED = (ZeroInflatedProbs, ZeroInflatedLogits)
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_INTERCEPTED = {*_DEFAULT_ENDS, *_CENSORED, *_ZERO_INFLATED}


def with_any_base() -> contextlib.AbstractContextManager:
    """Returns a context in which NumPyro's constructors behave as this module describes."""
    return _interception.applied()


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    COERCIONS.append(_construct)
    try:
        yield
    finally:
        COERCIONS.remove(_construct)


_interception = Patch(_intercepting)


def _is_table(argument: Any) -> bool:
    return isinstance(argument, Proxy) and argument.held.has_rows


def _as_matrix(argument: Any) -> Any:
    """Returns a table as one array, and any other argument unchanged.

    A site would otherwise hold the table's columns one by one, with no axis for their names.
    """
    return argument.held.array if _is_table(argument) else argument


def _construct(cls: Any, args: tuple, kwargs: dict) -> dist.Distribution | None:
    """Returns what to use for `cls(*args, **kwargs)`, or None to let NumPyro make it."""
    if not _interception.setting:
        return None
    if any(map(_is_table, (*args, *kwargs.values()))):
        return cls(*map(_as_matrix, args), **{name: _as_matrix(x) for name, x in kwargs.items()})
    if cls not in _INTERCEPTED:
        return None
    rest = {name: x for name, x in kwargs.items() if name != "base_dist"}
    base = args[0] if args else kwargs.get("base_dist")
    if cls in _ZERO_INFLATED:
        if isinstance(base, dist.Distribution) and not base.support.is_discrete:
            raise usage_error(
                f"a {type(base).__name__} is continuous, so NumPyro cannot zero-inflate it.",
                "Use dist.MixtureGeneral of dist.Delta(0.0) and that distribution.",
            )
        return None
    if not isinstance(base, dist.Distribution) or type(base) is dist.Normal:
        return None
    if cls in _DEFAULT_ENDS:
        ends: dict = _DEFAULT_ENDS[cls] | dict(zip(_DEFAULT_ENDS[cls], args[1:])) | rest
        return None if isinstance(base, cls.supported_types) else Truncated(base, **ends)
    tails.require_tails(base, "censored")
    # NumPyro broadcasts each array of the base against the flags, which fails for a mixture's.
    censored = type.__call__(cls, dist.Normal().expand(base.batch_shape), *args[1:], **rest)
    censored.base_dist = base
    return censored
