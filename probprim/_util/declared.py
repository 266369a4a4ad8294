"""What a NumPyro model declares as it runs, and what an algorithm gives it in return.

Such a model names its parameters and minibatches in its own body. They pass through a context, so
that they reach it under any transformation.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# The start of the name of a site that records a parameter's first value and its constraint.
FIRST_VALUE = "<param>"
# The start of the name of a guide's latent that the model need not have.
AUXILIARY = "auxiliary/"


@dataclass
class Declarations:
    # For each parameter, the number of axes of each array in its record.
    ranks: dict[str, list[int]] = field(default_factory=dict)
    # For each plate, its number of rows and the size of a batch.
    plates: dict[str, tuple[int, int]] = field(default_factory=dict)
    with_latents: set[str] = field(default_factory=set)  # Plates.
    enumerated: set[str] = field(default_factory=set)  # Sites.


@dataclass(frozen=True)
class Supply:
    """A parameter with no value takes its first one, and a plate with no rows takes them all."""

    params: Mapping[str, Any] = field(default_factory=dict)
    rows: Mapping[str, Any] = field(default_factory=dict)
    is_guide: bool = False
    key: Any = None  # For first values that are random.
    noted: Declarations | None = None


_supply: contextvars.ContextVar[Supply | None] = contextvars.ContextVar("supply", default=None)


def supply() -> Supply:
    return _supply.get() or Supply()


@contextlib.contextmanager
def supplying(**changes: Any) -> Iterator[None]:
    token = _supply.set(dataclasses.replace(supply(), **changes))
    try:
        yield
    finally:
        _supply.reset(token)


def supplied(model: Callable, **changes: Any) -> Callable:
    """The model, run with these fields of its `Supply`."""
    if type(model) is functools.partial:  # Staging reads what it has bound as arguments.
        return functools.partial(supplied(model.func, **changes), *model.args, **model.keywords)

    def run(*args: Any, **kwargs: Any) -> Any:
        with supplying(**changes):
            return model(*args, **kwargs)

    return run
