"""`intervene`: the do-operator."""

from collections.abc import Mapping
from typing import Any

from ..core.staging import Model, require_model, stage
from ..core.walker import remake
from ..data import notes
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

    def intervened(*args: Any, **kwargs: Any) -> PyTree:
        program = stage(model, args, kwargs)
        program.sites.check_names(values, "intervene", ("latent", "observed", "deterministic"))
        constants = {name: program.sites[name].conform(value) for name, value in values.items()}
        if not notes.current().kept.isdisjoint(constants):
            notes.tag("intervened")
        return remake(program, constants, lambda site, x: site.emit(kind="deterministic", obs=x))

    return intervened
