"""Finds the sites that depend on some latents, and the degree to which each parameter does."""

from collections.abc import Collection
from typing import NamedTuple

from .._util import stack
from .._util.compat import Equation, Jaxpr
from ..core.primitives import SiteSpec
from ..flat.affinity import Affinity, Degree
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow


class SourcedDegree(NamedTuple):
    """How a value depends on some latents, and the user's line that raised it to that degree."""

    degree: Degree
    source: str = ""


class Use(NamedTuple):
    """A site that depends on the latents.

    `forms` has the degree of each of the site's arrays, or None for one that does not depend on
    them.
    """

    spec: SiteSpec
    forms: list[SourcedDegree | None]
    is_decided: bool  # Whether the latents choose the branch that holds the site.


def uses(jaxpr: Jaxpr, latents: Collection[str]) -> list[Use]:
    """Returns the sites that depend on these latents, and the latents' own sites."""
    flow = _Forms(latents)
    flow.run(jaxpr, [])
    return list(flow.uses.values())


class _Forms(SiteFlow, Affinity):
    """A flow of `SourcedDegree`s in some latents, which gathers the `Use` at each site."""

    def __init__(self, latents: Collection[str]):
        self._latents = latents
        self.uses: dict[int, Use] = {}

    def either(self, *options: Marks) -> Marks:
        has_constant = any(options) and not all(options)
        return NO_MARKS.union(*options, [SourcedDegree(Degree.AFFINE)] * has_constant)

    def raised(self, eqn: Equation, degree: Degree, ins: list[Marks]) -> set:
        is_higher = max(NO_MARKS.union(*ins)).degree < degree
        return {SourcedDegree(degree, stack.equation_source(eqn) or "")} if is_higher else set()

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        if spec.kind == "deterministic":
            return ins
        if control or any(ins) or spec.name in self._latents:
            forms = [max(marks, default=None) for marks in ins]
            self.uses[id(eqn)] = Use(spec, forms, bool(control))
        own = Marks({SourcedDegree(Degree.COPY)}) if spec.name in self._latents else NO_MARKS
        return [own] * len(eqn.outvars)
