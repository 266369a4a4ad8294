"""Stages a model in full, and makes latents of the missing observations that sites depend on.

A missing value that nothing reads is simply left out of the density. One that reaches a later site
must be inferred, so its site gets a latent named `site/missing`, which fills the gaps.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.cache import cached
from .._util.errors import ModelError
from ..core.factors import with_careful_factors
from ..core.inventory import SCORED, Entry
from ..core.records import Absorbed, record_type
from ..core.site import Named, Site, activity
from ..core.staging import Code, Model, Program, compiled, restage, stage
from ..core.walker import Frozen, remake, thawed
from ..data import notes
from ..data.masked import Masked
from ..data.sharding import gathered
from ..distributions import scoring
from ..distributions.supports import event_axes
from ..jaxpr.dataflow import NO_MARKS
from ..jaxpr.layout import PyTree
from .audit import audit
from .dependence import read_constants
from .influence import Parent, causes, influences
from .labelling import with_labels
from .roles import missing_name, with_roles
from .row_data import with_row_data
from .statistics import with_statistics

_MASKS = {Masked, dist.MaskedDistribution}


def stage_whole(model: Model, args: tuple, kwargs: dict) -> Program:
    """Stages a model, settles its labels and statistics, and adds latents for missing values.

    The program's facts also get the records of its observed sites and of its latents' row data.
    """
    if isinstance(model, Frozen) and not args and not kwargs:
        return thawed(model)
    with notes.taking() as noted:
        written = stage(model, args, kwargs)
        program = with_labels(written)
        program = with_statistics(with_careful_factors(program))
    if "invalid" in program.facts.tags:
        audit(program)
    if program.sites.names("hidden"):
        _require_unused_redraws(program.code)
    program = with_roles(_with_missing_latents(program), noted.complete)
    return with_row_data(program, written, noted)


def _with_missing_latents(program: Program) -> Program:
    if not any(map(_has_mask, program.sites.values())):
        return program
    names = _masked_parents(program.code)
    if not names:
        return program
    return restage(lambda: remake(program, dict.fromkeys(names), _with_latent))


@cached
def _require_unused_redraws(code: Code) -> None:
    """Refuses a scored site that depends on a latent that `marginalize` has summed out."""
    hidden, causes_of = code.sites.names("hidden"), causes(code.jaxpr)
    for name in code.sites.names(*SCORED):
        if not causes_of[name].isdisjoint(hidden):
            raise code.sites[name].spec.error(
                "depends on a latent that pp.marginalize has summed out.",
                "Apply pp.marginalize to the whole model, with this site in it.",
            )


def known_gaps(program: Program) -> dict[str, np.ndarray]:
    """Returns which draws of each `site/missing` are needed, where the data alone decide that."""
    if not any(entry.spec.is_partial for entry in program.sites.values()):
        return {}
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return {}
    with jax.core.eval_context():
        return {name: np.asarray(flags) for name, flags in _needed(program).items()}


@compiled
def _needed(program: Program) -> Named:
    """Returns the flags of the active entries of each partial site, if no latent affects them."""

    def flags(site: Site, _: PyTree) -> jax.Array | None:
        return activity(site) if program.sites[site.name].spec.is_partial else None

    return read_constants(program, flags, program.sites.names("latent"))


def may_mask_nan(program: Program) -> bool:
    """Returns whether some site has a mask, and some array of data a NaN that it may hide."""
    if not any(map(_may_hide_entries, program.sites.values())):
        return False
    # A Python loop makes each row's predictor a scalar. A traced scalar is taken for a parameter.
    return any(
        x.ndim > 0 if isinstance(x, jax.core.Tracer) else np.isnan(gathered(x)).any()
        for x in program.data
        if jnp.issubdtype(x.dtype, jnp.floating)
    )


def _has_mask(entry: Entry) -> bool:
    return entry.spec.observed and not _MASKS.isdisjoint(entry.spec.fields.classes())


def _may_hide_entries(entry: Entry) -> bool:
    """Returns whether an observation has any mask, even one that `marginalize` has absorbed."""
    if record_type(entry.spec.tree) is Absorbed:
        classes = entry.spec.tree.unflatten(entry.spec.leaves).fields.layout.classes()
    else:
        classes = entry.spec.fields.classes() if entry.spec.observed else ()
    return any(issubclass(cls, tuple(_MASKS)) for cls in classes)


@cached
def _masked_parents(code: Code) -> tuple[str, ...]:
    """Returns the masked sites whose values reach some site, and that have no latent yet."""
    marks = NO_MARKS.union(*influences(code.jaxpr).values())
    masked = (name for name, entry in code.sites.items() if _has_mask(entry))
    return tuple(x for x in masked if Parent(x) in marks and missing_name(x) not in code.sites)


def _with_latent(site: Site, _: None) -> jax.Array:
    """Emits a latent for a site's missing entries, and then the site with its gaps filled."""
    if not isinstance(site.dist, dist.Distribution):
        raise ModelError(
            f"later sites depend on masked entries of site {site.name!r}. They can be inferred "
            "only if its distribution is a single one of NumPyro's.",
            site.source,
            "Split the site, or go on with the data and not with what pp.sample returns.",
        )
    base, obs = scoring.without_masks(site.dist, site.obs)
    needed = ~obs.present.all(event_axes(base))
    name, whole = missing_name(site.name), base.expand(needed.shape)
    latent = Site(name, "sample", site.source, whole, _needed=needed, scale=site.scale).emit()
    return site.emit(obs=Masked(obs.data, obs.present, latent))
