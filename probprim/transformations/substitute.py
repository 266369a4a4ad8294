"""`substitute`: choose what latents take in a simulation."""

from collections.abc import Mapping
from typing import Any

from ..core.staging import Model, require_model
from ..core.walker import remake
from ..data import notes
from ..jaxpr.layout import PyTree
from .given_values import stage_matched


def substitute(model: Model, values: Mapping[str, PyTree]) -> Model:
    """Returns the model in which the named latents take these values in place of a draw.

    They stay latents: they are scored, and `log_density` and inference treat them as before.

    >>> fixed = pp.substitute(lambda: pp.sample("x", dist.Normal()), {"x": 2.0})
    >>> float(pp.trace(fixed)(jax.random.key(0)).values["x"])
    2.0
    """
    require_model(model)

    def substituted(*args: Any, **kwargs: Any) -> PyTree:
        program, given = stage_matched(model, args, kwargs, values, whole=False)
        latents = program.sites.latent_values(given, "substitute", complete=False)
        notes.report(notes.Facts(valued=frozenset((str(x), "substitute") for x in latents)))
        return remake(program, latents, lambda site, value: site.emit(substitute=value))

    return substituted
