"""Refuses a model in which a latent chooses between a point mass and a density for some data."""

from .._util.cache import cached
from .._util.compat import Equation
from ..core.staging import Code
from ..distributions import parts
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow


@cached
def require_one_measure(code: Code) -> None:
    """Refuses an observed site at which a latent chooses between a point mass and a density.

    The weight of one branch against the other would depend on the units of the data.
    """

    def point_mass_flags(name: str) -> set[bool]:
        """Returns the set of answers, over a site's branches, to whether it has a point mass."""
        outlines = (parts.split(spec.outline)[0] for spec in code.sites.specs[name])
        return {any(map(parts.has_point_mass, each)) for each in outlines}

    in_branches = (name for name in code.sites.names("observed") if code.sites[name].in_branch)
    mixed = {name for name in in_branches if len(point_mass_flags(name)) > 1}
    if mixed:
        _LatentChoice(mixed).run(code.jaxpr, [])


class _LatentChoice(SiteFlow):
    """A flow of the latents' names, which raises if one chooses the branch of a `mixed` site."""

    def __init__(self, mixed: set[str]):
        self._mixed = mixed

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        if spec.name in self._mixed and control:
            raise spec.error(
                f"has a point mass in one branch and a density in another, and {min(control)!r} "
                "chooses between them. A mass cannot be weighed against a density.",
                "Write one site with dist.MixtureGeneral over the dist.Delta and the density.",
            )
        if spec.kind == "deterministic":
            return ins
        return [NO_MARKS if spec.observed else Marks({spec.name})] * len(eqn.outvars)
