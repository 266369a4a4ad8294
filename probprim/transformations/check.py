"""`check`: find bad data before any sampling."""

from collections.abc import Callable
from typing import Any

from ..checks.audit import audit
from ..core.missing import stage_whole
from ..core.staging import Model, require_model


def check(model: Model) -> Callable[..., None]:
    """A function of the model's arguments that raises a `ModelError` if the data are bad.

    It finds observations outside their support, NaN and infinities, invalid parameters, indices
    out of range and values too large for 32 bits. Whatever depends on a latent is left alone.
    Traced data have no values yet, so then only names and shapes are checked.

    >>> try:
    ...     pp.check(lambda y: pp.sample("y", dist.Exponential(), obs=y))([2.0, -0.5])
    ... except pp.ModelError as error:
    ...     print(str(error).splitlines()[0])
    site 'y' is observed at -0.5 at index 1 (1 of 2 values), outside its support, Positive.
    """
    require_model(model)

    def checked(*args: Any, **kwargs: Any) -> None:
        audit(stage_whole(model, args, kwargs))

    return checked
