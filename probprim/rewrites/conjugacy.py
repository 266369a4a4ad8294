"""Proves that every site which depends on some latents does so through a conjugate parameter."""

from collections.abc import Collection, Mapping

from .._util.errors import listed
from ..analysis.uses import uses
from ..core.staging import Code
from ..flat.affinity import Degree
from ..gaussian.sites import innermost
from .protocol import Reason

# How an error describes each form that a parameter may be required to have.
_WANTED = {
    Degree.COPY: "an entry of",
    Degree.MULTIPLE: "a multiple of an entry of",
    Degree.AFFINE: "affine in",
}


def why_not_conjugate(
    code: Code, names: Collection[str], parameters: Mapping[type, str], degree: Degree
) -> Reason | None:
    """Returns the reason why some site is not conjugate to the named latents, or None.

    `parameters` names, for each class of child, the one parameter that may depend on the latents.
    `degree` is the most general form that this dependence may have.
    """
    if (misfit := first_misfit(code, names, parameters, degree)) is None:
        return None
    remedy = "Leave it out of pp.marginalize, and try pp.noncenter or a sampler on it."
    return Reason(f"{listed(names)} cannot be integrated out: {misfit[0]}.", misfit[1], remedy)


def first_misfit(
    code: Code, names: Collection[str], parameters: Mapping[type, str], degree: Degree
) -> tuple[str, str] | None:
    """Returns what is wrong with the first site that is not conjugate, and the user's line.

    Returns None if all are conjugate. The arguments are those of `why_not_conjugate`.
    """
    kinds = dict.fromkeys(f"a {cls.__name__}'s {name}" for cls, name in parameters.items())
    through = " or ".join(kinds)
    for spec, forms, is_decided in uses(code.jaxpr, names):
        if is_decided or (spec.name in names and code.sites[spec.name].may_be_inactive):
            return (f"site {spec.name!r} is in a branch that may not be taken", spec.source)
        if code.sites[spec.name].is_scaled:
            return (f"site {spec.name!r} is scaled, as in a minibatch", spec.source)
        allowed = {
            getattr(one, parameters[type(d)])
            for d in innermost(spec)
            if type(d) in parameters
            for one in (d, getattr(d, "base_dist", d))
        }
        for number, form in enumerate(forms):
            if form is not None and number not in allowed:
                problem = f"site {spec.name!r} depends on it, and not only through {through}"
                return (problem, spec.source)
            if form is not None and form.degree > degree:
                problem = (
                    f"the parameter of site {spec.name!r} is not provably {_WANTED[degree]} it"
                )
                return (problem, (form.degree == Degree.NONLINEAR and form.source) or spec.source)
    return None
