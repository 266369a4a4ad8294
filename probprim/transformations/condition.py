"""`condition`: observe sites from outside the model."""

from collections.abc import Mapping
from typing import Any

from .._util.errors import ModelError
from ..analysis.missing import missing_name
from ..core.staging import Model, require_model
from ..core.walker import remake
from ..data import notes
from ..data.arrays import as_table, is_table
from ..jaxpr.layout import PyTree
from .matching import stage_matched


def condition(model: Model, values: Mapping[str, PyTree]) -> Model:
    """The model with the named sites observed, exactly as with `obs=`.

    A site that was observed already takes the new value.

    >>> observed = pp.condition(lambda: pp.sample("y", dist.Normal()), {"y": [0.0, 0.0]})
    >>> round(float(pp.log_density(observed)({})), 3)
    -1.838
    """
    require_model(model)

    def conditioned(*args: Any, **kwargs: Any) -> PyTree:
        named = as_table(values, "the values") if is_table(values) else values
        program, named = stage_matched(model, args, kwargs, named, whole=False)
        sites = program.sites
        sites.check_names(named, "condition", ("latent", "observed"))
        for name in named:
            if missing_name(name) in sites:
                raise ModelError(
                    f"the missing values of site {name!r} have been made latents already.",
                    sites[name].spec.source,
                    "Apply pp.condition first, and pp.interpret to its result.",
                )
        data = {n: sites[n].spec.tree.unflatten(sites[n].arrays(named[n])) for n in named}
        latents = (str(name) for name in named if sites[name].role == "latent")
        notes.report(notes.Facts(valued=frozenset((name, "condition") for name in latents)))
        return remake(program, data, lambda site, value: site.emit(obs=value))

    return conditioned
