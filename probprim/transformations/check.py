"""`check`: find bad data before any sampling."""

from collections.abc import Callable, Collection
from typing import Any

from .._util.errors import ModelError
from ..analysis.audit import audit
from ..analysis.influence import Cause, influences
from ..analysis.missing import stage_whole
from ..core.staging import Model, Program, require_model


def check(model: Model, *, smooth_in: Collection[str] = ()) -> Callable[..., None]:
    """A function of the model's arguments that raises a `ModelError` if the data are bad.

    It finds observations outside their support, NaN and infinities, invalid parameters, indices
    out of range and values too large for 32 bits. Whatever depends on a latent is left alone.
    Traced data have no values yet, so then only names and shapes are checked.

    Args:
        smooth_in: Latents in which the density must not jump, as a gradient through a draw needs.
            It is an error if the model compares or rounds one of them on the way to a site.

    >>> try:
    ...     pp.check(lambda y: pp.sample("y", dist.Exponential(), obs=y))([2.0, -0.5])
    ... except pp.ModelError as error:
    ...     print(str(error).splitlines()[0])
    site 'y' is observed at -0.5 at index 1 (1 of 2 values), outside its support, Positive.
    """
    require_model(model)

    def checked(*args: Any, **kwargs: Any) -> None:
        program = stage_whole(model, args, kwargs)
        audit(program)
        if smooth_in:
            _require_smooth(program, smooth_in)

    return checked


def _require_smooth(program: Program, names: Collection[str]) -> None:
    program.sites.check_names(dict.fromkeys(names), "smooth_in", ("latent",))
    for site, marks in influences(program.code.jaxpr).items():
        jumps = sorted(x for x in marks if isinstance(x, Cause) and x.step and x.name in names)
        if jumps and program.sites[site].role not in ("deterministic", "hidden"):
            raise ModelError(
                f"the density of site {site!r} may jump as {jumps[0].name!r} changes, so a "
                "gradient through a draw of that would be biased.",
                jumps[0].step,
                "Write it with smooth functions, or with jnp.maximum, jnp.abs and those of jax.nn. "
                "If it is continuous as it stands, pass check=False. With a guide of your own, "
                f"you can instead use elbo(score=[{jumps[0].name!r}]).",
            )
