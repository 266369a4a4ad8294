"""`check`: find bad data before any sampling."""

from collections.abc import Callable, Collection
from typing import Any

from .._util.errors import usage_error
from ..analysis.audit import audit
from ..analysis.missing import stage_whole
from ..analysis.smoothness import require_smooth
from ..core.staging import Model, require_model


def check(model: Model, *, smooth_in: Collection[str] = (), order: int = 1) -> Callable[..., None]:
    """Returns a function of the model's arguments that raises a `ModelError` for bad data.

    It finds observations outside their support, NaN and infinities, invalid parameters, indices
    out of range and values too large for 32 bits. Whatever depends on a latent is left alone,
    except an index that a bounded latent can take out of range.
    Traced data have no values yet, so then only names and shapes are checked.

    Args:
        smooth_in: Latents in which the density must not jump, as a gradient through a draw needs.
            It is an error if the model compares or rounds one of them on the way to a site.
        order: With 2, the density's slope must not jump either, as a second derivative needs. It
            jumps at the kinks of `jnp.abs`, `jnp.maximum`, `jax.nn.relu` and a Laplace density.

    >>> try:
    ...     pp.check(lambda y: pp.sample("y", dist.Exponential(), obs=y))([2.0, -0.5])
    ... except pp.ModelError as error:
    ...     print(str(error).splitlines()[0])
    site 'y' is observed at -0.5 at index 1 (1 of 2 values), outside its support, Positive.
    """
    require_model(model)
    if order not in (1, 2):
        raise usage_error(f"order is {order!r:.80}.", "Give 1 or 2.")

    def checked(*args: Any, **kwargs: Any) -> None:
        program = stage_whole(model, args, kwargs)
        audit(program)
        if smooth_in:
            require_smooth(program, smooth_in, order)

    return checked
