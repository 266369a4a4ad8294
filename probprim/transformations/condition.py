"""`condition`: observe sites from outside the model."""

from collections.abc import Mapping
from typing import Any

import jax

from .._util.errors import ModelError, listed
from ..analysis.missing import missing_name
from ..core.site import Named, Site
from ..core.staging import Model, Program, require_model, restage
from ..core.walker import remake
from ..data import notes
from ..data.arrays import as_table, is_table
from ..inversion.programs import Inverse, Solution, log_prob_of
from ..jaxpr.layout import PyTree
from .given_values import stage_matched


def condition(model: Model, values: Mapping[str, PyTree]) -> Model:
    """Returns the model with the named sites observed, exactly as with `obs=`.

    A site that was observed already takes the new value. A deterministic site is solved for a
    latent, as by `as_distribution`, and that latent becomes a deterministic value.

    >>> observed = pp.condition(lambda: pp.sample("y", dist.Normal()), {"y": [0.0, 0.0]})
    >>> round(float(pp.log_density(observed)({})), 3)
    -1.838
    """
    require_model(model)

    def conditioned(*args: Any, **kwargs: Any) -> PyTree:
        named = as_table(values, "the values") if is_table(values) else values
        program, named = stage_matched(model, args, kwargs, named, whole=False)
        sites = program.sites
        sites.check_names(named, "condition", ("latent", "observed", "deterministic"))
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
        recorded = {x: data.pop(x) for x in sites.names("deterministic") if x in data}

        def observed() -> PyTree:
            return remake(program, data, lambda site, value: site.emit(obs=value))

        return _solved(restage(observed), recorded) if recorded else observed()

    return conditioned


def _solved(program: Program, recorded: Named) -> PyTree:
    """Makes the program's sites again, given the values of some deterministic ones."""
    sites = program.sites
    if in_branch := [name for name in recorded if sites[name].in_branch]:
        raise sites[in_branch[0]].spec.error(
            "is deterministic and in a branch, so it cannot be observed.",
            "Record the result of the whole `cond` instead.",
        )
    inverse = Inverse(
        program,
        lambda _, by_site: jax.tree.leaves([by_site[name] for name in recorded]),
        f"site {listed(recorded)}",
    )

    def record(site: Site, solution: Solution) -> None:
        if solution.is_fixed is not None and not sites[site.name].in_branch:
            raise sites[site.name].spec.error(
                f"is fixed by {listed(recorded)} only where it is chosen.",
                "Draw it inside a branch of lax.cond, or observe a mixture distribution.",
            )
        site.emit(name=f"{site.name}/density", kind="factor", obs=log_prob_of(site, solution))
        site.emit(kind="deterministic", obs=solution.value)

    arrays = jax.tree.leaves([sites[name].conform(value) for name, value in recorded.items()])
    output, log_dets = inverse.remake(arrays, record, sites)
    if log_dets:
        first = sites[next(iter(recorded))].spec
        Site(f"{first.name}/jacobian", "factor", first.source, obs=log_dets).emit()
    return output
