"""Finds the latents that may be angles, and gives them coordinates in the plane.

An interval's coordinate has two ends, so a sampler cannot cross from one end of a turn to the
other. The direction of a point in the plane has no such cut.
"""

from collections.abc import Collection

from numpyro import distributions as dist

from .._util.cache import cached
from .._util.compat import Equation
from ..analysis.dependence import SiteFlow
from ..core.primitives import SiteSpec
from ..core.site import Site
from ..core.staging import Code, Program, restage
from ..core.walker import remake
from ..distributions import angles, parts
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.layout import PyTree

# The primitives whose result repeats as their operand grows.
_PERIODIC = {"sin", "cos", "tan", "rem"}


def in_plane(program: Program, names: Collection[str]) -> Program:
    """Returns the program in which each named latent is the angle of a point in the plane."""

    def make(site: Site, _: None) -> PyTree:
        return site.emit(dist=parts.map_parts(angles.joined, site.dist))

    return restage(lambda: remake(program, dict.fromkeys(names), make)) if names else program


def angle_names(code: Code) -> tuple[str, ...]:
    """Returns the latents that `in_plane` has rewritten."""
    sites = code.sites
    return tuple(x for x in sites.names("latent") if angles.Angle in sites[x].spec.fields.classes())


@cached
def candidates(code: Code) -> tuple[list[str], list[str]]:
    """Returns the latents with a circular prior, and the uniform ones that are used as angles."""
    specs = {name: code.sites[name].spec for name in code.sites.names("latent")}
    specs = {name: spec for name, spec in specs.items() if name not in angle_names(code)}
    flow = _Periodic({name for name, x in specs.items() if dist.Uniform in x.fields.classes()})
    if flow.uniform:
        flow.run(code.jaxpr, [])
    return [x for x in specs if _is_circular(specs[x])], [x for x in specs if x in flow.reached]


def _is_circular(spec: SiteSpec) -> bool:
    return any(angles.is_circular(getattr(cls, "support", None)) for cls in spec.fields.classes())


class _Periodic(SiteFlow):
    """Finds which `uniform` latents have `reached` a periodic function or a circular site."""

    def __init__(self, uniform: set[str]):
        self.uniform, self.reached = uniform, NO_MARKS

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive.name in _PERIODIC:
            self.reached = self.reached.union(*ins)
        return super().apply(eqn, ins)

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        if _is_circular(spec):
            self.reached = self.reached.union(*ins)
        if spec.kind == "deterministic":
            return ins
        return [Marks({spec.name} & self.uniform)] * len(eqn.outvars)
