"""Refuses a derivative by a discrete site's value wherever that derivative would be lost.

The value may be given as floats. The density of a count or a flag extends to the real numbers, so
it has a derivative by the value. But the rest of the model receives the value as integers, and a
class is used as an index. JAX takes the derivative through an integer to be zero.
"""

import jax.numpy as jnp

from .._util.cache import cached
from .._util.compat import Equation
from .._util.refusals import may_vary, refuse_derivative_by
from ..distributions import parts, scoring
from ..jaxpr.dataflow import NO_MARKS, Flow, Marks
from ..jaxpr.layout import PyTree
from .primitives import SITE_PRIMITIVES, site_effect
from .site import Site
from .staging import Code


def refuse_lost_derivative(code: Code, site: Site, value: PyTree) -> None:
    """Guards an array that was given for the site, and that is about to be cast to integers."""
    if not may_vary(value):
        return
    if site.name in _sites_in_use(code):
        refuse_derivative_by(
            value,
            f"there is no derivative by the value of site {site.name!r}: it is discrete, and the "
            "model goes on to compute with it as an integer.",
            site.source,
            "To hold it fixed, pass it as integers or apply jax.lax.stop_gradient. For a "
            "straight-through estimator, make the value an argument of the model, observe it with "
            "obs=, and compute with that argument.",
        )
    elif any(map(scoring.has_classes, parts.split(site.dist)[0])):
        refuse_derivative_by(
            value,
            f"there is no derivative by the value of site {site.name!r}, which is a class.",
            site.source,
            "Pass it as integers, or apply jax.lax.stop_gradient to it.",
        )


@cached
def _sites_in_use(code: Code) -> Marks:
    """Returns the names of the sites whose values reach another site, or a float in the output."""
    flow = _Uses()
    outputs = zip(flow.run(code.jaxpr, []), code.jaxpr.outvars)
    return flow.used.union(
        *(x for x, var in outputs if jnp.issubdtype(var.aval.dtype, jnp.inexact))
    )


class _Uses(Flow):
    """A flow that marks each value with the names of the sites that it was computed from.

    `used` gathers the marks that reach any site.
    """

    def __init__(self) -> None:
        self.used = NO_MARKS

    def enters(self, eqn: Equation) -> bool:
        return site_effect in eqn.effects or super().enters(eqn)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive not in SITE_PRIMITIVES.values():
            return super().through(control, eqn, ins)
        self.used = self.used.union(*ins, control)
        return [Marks({eqn.params["site"].name})] * len(eqn.outvars)
