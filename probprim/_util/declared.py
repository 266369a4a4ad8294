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
    """The parameters, plates and enumerated sites that a model has declared in one run."""

    # For each parameter, the number of axes of each array in its record.
    ranks: dict[str, list[int]] = field(default_factory=dict)
    # For each plate, its number of rows and the size of a batch.
    plates: dict[str, tuple[int, int]] = field(default_factory=dict)
    with_latents: set[str] = field(default_factory=set)  # The plates that hold a latent.
    enumerated: set[str] = field(default_factory=set)  # The sites marked for enumeration.


@dataclass(frozen=True)
class Supply:
    """The values of parameters and the rows of plates that an algorithm gives to a model.

    A parameter with no value takes its first one, and a plate with no rows takes them all.
    """

    params: Mapping[str, Any] = field(default_factory=dict)
    rows: Mapping[str, Any] = field(default_factory=dict)
    is_guide: bool = False
    key: Any = None  # For first values that are random.
    noted: Declarations | None = None  # Where the model records what it declares.


_supply: contextvars.ContextVar[Supply | None] = contextvars.ContextVar("supply", default=None)


def supply() -> Supply:
    """Returns the `Supply` that is now in force, which by default is empty."""
    return _supply.get() or Supply()


@contextlib.contextmanager
def supplying(**changes: Any) -> Iterator[None]:
    """Changes these fields of the `Supply` until the block ends."""
    token = _supply.set(dataclasses.replace(supply(), **changes))
    try:
        yield
    finally:
        _supply.reset(token)


def supplied(model: Callable, **changes: Any) -> Callable:
    """Returns a model that runs `model` with these fields of the `Supply` changed."""
    if type(model) is functools.partial:  # Staging reads what it has bound as arguments.
        return functools.partial(supplied(model.func, **changes), *model.args, **model.keywords)

    def run(*args: Any, **kwargs: Any) -> Any:
        with supplying(**changes):
            return model(*args, **kwargs)

    return run
