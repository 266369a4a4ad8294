"""`ModelError`, and the pieces from which its messages are made."""

import difflib
import warnings
from collections.abc import Collection, Iterable

import numpy as np

from .stack import depth_of_users_frame, user_source


class ModelError(Exception):
    """A mistake in a model, its data or its arguments.

    The message says what happened, at which line of the user's code, and what to do.

    >>> print(pp.ModelError("the scale is -1.", "model.py:3", "Make it positive."))
    the scale is -1.
      at model.py:3
    Make it positive.
    """

    __module__ = "probprim"

    def __init__(self, problem: str, source: str | None = None, remedy: str | None = None):
        lines = [problem, source and f"  at {source}", remedy]
        super().__init__("\n".join(line for line in lines if line))


class InferenceWarning(UserWarning):
    """A reason not to trust a result. The message says what was seen, and what to try.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     run = inference.mcmc(lambda: pp.sample("x", dist.Normal()), num_samples=10)
    ...     _ = run(jax.random.key(0))
    >>> caught[0].category is pp.InferenceWarning
    True
    """

    __module__ = "probprim"


def usage_error(problem: str, remedy: str) -> ModelError:
    """Returns a `ModelError` that points at the line of the user's code that is now running."""
    return ModelError(problem, user_source(), remedy)


def warn(*messages: str) -> None:
    """Issues each message as an `InferenceWarning`, at the user's line that is now running."""
    level = depth_of_users_frame()
    for message in messages:
        warnings.warn(message, InferenceWarning, stacklevel=level)


def nearest(name: object, names: Iterable[str]) -> str | None:
    """Returns the one of `names` that is spelt most like `name`, or None if none is close."""
    matches = difflib.get_close_matches(str(name), list(names), n=1, cutoff=0.4)
    return matches[0] if matches else None


def require_among(option: str, name: object, known: Collection[str], what: str) -> None:
    """Raises an error, which suggests the nearest name, if an option names something unknown."""
    if name not in known:
        match = nearest(name, known)
        raise usage_error(
            f"{option} has {name!r}, but there is no such {what}.",
            f"Did you mean {match!r}?" if match else f"There are: {', '.join(known):.300}.",
        )


def listed(names: Iterable[object], most: int = 10) -> str:
    """Returns the first `most` names, quoted and joined by commas, with a count of the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def describe_first(is_bad: np.ndarray, values: np.ndarray) -> str:
    """Describes the first bad value, as in "-0.5 at index 1 (2 of 10 values)".

    `values` may have more axes than `is_bad`.
    """
    index = tuple(int(i) for i in np.unravel_index(np.argmax(is_bad), is_bad.shape))
    if not index:
        return f"the value {values!s:.80}"
    place = index[0] if len(index) == 1 else index
    return f"{values[index]!s:.80} at index {place} ({is_bad.sum():,} of {is_bad.size:,} values)"
