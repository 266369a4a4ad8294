"""`complete_conditional`: one latent's distribution, given all else."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._util import compat
from ..analysis.audit import audit
from ..core.staging import Model, compiled, require_model, stage
from ..jaxpr.layout import PyTree
from ..rewrites.conditionals import conditional, family_of
from .condition import condition
from .given_values import stage_matched

_conditional = compiled(conditional)


def complete_conditional(model: Model, name: str) -> Callable[..., Any]:
    """Returns a function `(values, *args)` that gives a latent's distribution given all else.

    The result is a NumPyro distribution: Normal, Gamma, InverseGamma, Beta or Dirichlet if the
    latent is conjugate to the sites that depend on it, or a finite one. It costs only those sites.
    `values` has every other latent by name. It may have this one too, which is ignored.

    >>> def model(y):
    ...     pp.sample("y", dist.Poisson(pp.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)
    >>> gamma = pp.complete_conditional(model, "rate")({}, [3, 5])
    >>> float(gamma.concentration), float(gamma.rate)
    (10.0, 3.0)
    """
    require_model(model)

    def given(values: Mapping[str, PyTree], /, *args: Any, **kwargs: Any) -> Any:
        program, values = stage_matched(model, args, kwargs, values)
        sites = program.sites
        sites.require_fixed_size()
        sites.check_names({name: None}, "complete_conditional", ("latent",))
        sites.check_names(values, "complete_conditional", ("latent", "deterministic"))
        own = sites[name].stacked(np.zeros)
        others = sites.latent_values({**values, name: own}, "complete_conditional")
        del others[name]
        family = family_of(program, name)
        audit(program)
        if others and all(map(compat.is_readable, jax.tree.leaves((others, program.data)))):
            audit(stage(condition(model, others), args, kwargs))
        return _conditional(program, family, others)

    return given
