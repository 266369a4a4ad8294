"""`substitute`: choose what latents take in a simulation."""

from collections.abc import Mapping
from typing import Any

from ..core.control_flow import Key
from ..core.interpret import interpret
from ..core.site import Site
from ..core.staging import Model, require_model, stage
from ..jaxpr.layout import PyTree


def substitute(model: Model, values: Mapping[str, PyTree]) -> Model:
    """The model in which the named latents take these values wherever they would be drawn.

    They stay latents: they are scored, and `log_density` and inference treat them as before.

    >>> fixed = pp.substitute(lambda: pp.sample("x", dist.Normal()), {"x": 2.0})
    >>> float(pp.trace(fixed)(jax.random.key(0)).values["x"])
    2.0
    """
    require_model(model)

    def fix(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        return site.emit() if value is None else site.emit(substitute=value), None

    def substituted(*args: Any, **kwargs: Any) -> PyTree:
        program = stage(model, args, kwargs)
        latents = program.sites.latent_values(values, "substitute", complete=False)
        return interpret(program, fix)(None, latents)[0]

    return substituted
