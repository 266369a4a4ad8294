"""`intervene`: the do-operator."""

from collections.abc import Mapping
from typing import Any

from ..core.control_flow import Key
from ..core.interpret import interpret
from ..core.site import Site
from ..core.staging import Model, require_model, stage
from ..jaxpr.layout import PyTree


def intervene(model: Model, values: Mapping[str, PyTree]) -> Model:
    """The model in which the named sites are constants, and no part of the density.

    They are recorded as deterministic values, so a posterior that holds them can be passed to
    `predict` as it is.

    >>> forced = pp.intervene(lambda: pp.sample("x", dist.Normal()), {"x": 2.0})
    >>> float(pp.log_density(forced)({}))
    0.0
    """
    require_model(model)

    def force(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        return site.emit() if value is None else site.emit(kind="deterministic", obs=value), None

    def intervened(*args: Any, **kwargs: Any) -> PyTree:
        program = stage(model, args, kwargs)
        program.sites.check_names(values, "intervene", ("latent", "observed", "deterministic"))
        constants = {name: program.sites[name].conform(value) for name, value in values.items()}
        return interpret(program, force)(None, constants)[0]

    return intervened
