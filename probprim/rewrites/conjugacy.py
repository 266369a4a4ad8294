"""Proves that every site which depends on some latents does so through a conjugate parameter."""

from collections.abc import Collection, Mapping
from typing import Any

from .._util.errors import ModelError, listed
from ..analysis.affinity import AFFINE, COPY, CURVED, MULTIPLE, uses
from ..core.primitives import SiteSpec
from ..core.staging import Program
from ..distributions import parts

_WANTED = {COPY: "an entry of", MULTIPLE: "a multiple of an entry of", AFFINE: "affine in"}


def innermost(spec: SiteSpec) -> list[Any]:
    return list(map(parts.unwrapped, parts.split(spec.outline)[0]))


def require_conjugate(
    program: Program, names: Collection[str], parameters: Mapping[type, str], degree: int
) -> None:
    """Each class of child in `parameters` may depend on the latents through that one alone."""
    kinds = dict.fromkeys(f"a {cls.__name__}'s {name}" for cls, name in parameters.items())
    remedy = "Leave it out of pp.marginalize, and try pp.noncenter or a sampler on it."

    def refuse(problem: str, source: str) -> ModelError:
        return ModelError(f"{listed(names)} cannot be integrated out: {problem}.", source, remedy)

    for spec, forms, is_decided in uses(program.code.jaxpr, names):
        if is_decided or (spec.name in names and program.sites[spec.name].may_be_idle):
            raise refuse(f"site {spec.name!r} is in a branch that may not be taken", spec.source)
        if program.sites[spec.name].is_scaled:
            raise refuse(f"site {spec.name!r} is scaled, as in a minibatch", spec.source)
        allowed = {
            getattr(one, parameters[type(d)])
            for d in innermost(spec)
            if type(d) in parameters
            for one in (d, getattr(d, "base_dist", d))
        }
        for number, form in enumerate(forms):
            if form is not None and number not in allowed:
                through = " or ".join(kinds)
                raise refuse(
                    f"site {spec.name!r} depends on it, and not only through {through}", spec.source
                )
            if form is not None and form.degree > degree:
                wanted = f"{_WANTED[degree]} it"
                source = form.source if form.degree == CURVED and form.source else spec.source
                raise refuse(
                    f"the parameter of site {spec.name!r} is not provably {wanted}", source
                )
