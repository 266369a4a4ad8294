"""Decides which of a fit's draws, and which of the new data, a prediction keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from .._util.digests import UNKNOWN
from .._util.labels import Labels, labels_of
from ..analysis.roles import descendants, latent_of_gaps, missing_name, predictors_among
from ..core.staging import Program

_RAW = "/raw"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Roles:
    """What a prediction does with some sites, in place of returning a fresh draw.

    Attributes:
        kept: The observed sites that keep their data.
        imputed: Those of the kept sites whose hidden entries have draws in the samples.
        averaged: The sites that give their distribution's mean.
    """

    kept: frozenset[str]
    imputed: frozenset[str]
    averaged: frozenset[str]


def reused(
    program: Program,
    samples: Mapping,
    given: Sequence[str] | None,
    extend: Sequence[str],
    expected: bool,
) -> tuple[dict, Roles]:
    """Returns the samples that still hold for this program, and the roles of its other sites."""
    sites, record = program.sites, labels_of(samples)
    changed = _changed_interventions(program, samples, record)
    below = descendants(program.code, changed)
    if given is None:
        predictors = _predictors(program, samples, record)
        given = [x for x in predictors if x not in below and sites[x].role != "deterministic"]
    else:
        sites.check_names(dict.fromkeys(given), "given", ("latent", "observed"))
    kept = frozenset(name for name in given if name not in samples)
    for name in sites.names("latent"):
        if name in kept:
            raise sites[name].spec.error(
                "is given, so a prediction keeps its data, but the new data have none for it.",
                "Add them to the new data. To draw it too, list only the sites to keep, as in "
                "predict(model, given=[]).",
            )
    stale = _latents_among(program, below)
    gaps = {name: latent_of_gaps(sites, name) for name in kept}
    imputed = frozenset(
        name
        for name, gap in gaps.items()
        if gap in samples
        and gap in sites.keys() - stale
        and (gap in extend or _has_data_of_fit(program, samples, record, name))
    )
    stale |= {gaps.get(name, missing_name(name)) for name in sites if name not in imputed}
    valid = {name: draws for name, draws in samples.items() if name not in stale}
    outcomes = _outcomes(program, record) if expected else ()
    return valid, Roles(kept, imputed, frozenset(outcomes) - kept - set(map(str, valid)))


def leading_axes(program: Program, samples: Mapping) -> tuple[int, ...]:
    """Returns the axes that the draws add to their sites, from any one of them."""
    for name, draws in samples.items():
        entry = program.sites.get(name) or program.sites[name.rpartition("/")[0]]
        shape = entry.arrays(draws)[0].shape
        return shape[: max(len(shape) - len(entry.shapes[0]), 0)]
    return ()


def _changed_interventions(program: Program, samples: Mapping, record: Labels) -> list[str]:
    """Returns the sites that are not set as they were in the fit, if the draws record that."""
    if record.interventions is None:
        return []
    sites, changed = program.sites, []
    old, new = dict(record.interventions), dict(program.facts.labels.interventions or ())
    for name in sites.keys() & (old.keys() | new.keys()):
        if name not in new and name in samples and sites[name].role != "deterministic":
            continue  # The samples hold it at the value that the fit gave it.
        if name in old and name in new and UNKNOWN in (old[name], new[name]):
            _require_no_draws_below(program, samples, name)
        if old.get(name) != new.get(name):
            changed.append(name)
    return changed


def _require_no_draws_below(program: Program, samples: Mapping, name: str) -> None:
    below = _latents_among(program, descendants(program.code, [name]))
    if not below.isdisjoint(samples):
        raise program.sites[name].spec.error(
            "is set by intervene both in the fit and now, and one of the values is traced, so it "
            f"is not known whether the draws of {min(below & samples.keys())!r} still hold.",
            "Give both values outside jit, vmap and grad. Or, to draw the latents below it afresh, "
            "leave them out of the samples.",
        )


def _latents_among(program: Program, names: set[str]) -> set[str]:
    """Returns the names under which the samples may hold these sites' latents, centred or not."""
    sites = program.sites
    latents = {x for x in names if sites[x].role == "latent" or x + _RAW in sites}
    return latents | {name + _RAW for name in latents}


def _predictors(program: Program, samples: Mapping, record: Labels) -> list[str]:
    """Returns the sites that the fit took for predictors. The prior has none."""
    sites, names = program.sites, record.predictors
    if not samples:
        return []
    if names is None:  # The draws still show which sites had gaps, and the program what they reach.
        masked = [name for name in sites if missing_name(name) in samples]
        names = predictors_among(program.code, masked, _outcomes(program, record)) if masked else ()
        names += program.facts.labels.predictors or ()
    return [name for name in names if name in sites]


def _outcomes(program: Program, record: Labels) -> list[str]:
    """Returns the observed sites, with the latents that stand for data that were left out.

    Without a record of the fit's, those are the latents on which no other random site depends.
    """
    sites = program.sites
    random = sites.names("latent", "observed")
    if record.observed is not None:
        left_out = set(dict(record.observed))
    else:
        left_out = {x for x in random if (descendants(program.code, [x]) - {x}).isdisjoint(random)}
    return [name for name in random if sites[name].spec.observed or name in left_out]


def _first_digest(record: Labels, name: str) -> str:
    """Returns the digest of a site's data as the model first had them, before any rewrite."""
    digests = (digest for site, digest in record.observed or () if site == name)
    return next(filter(None, digests), UNKNOWN)


def _has_data_of_fit(program: Program, samples: Mapping, record: Labels, name: str) -> bool:
    """Whether a site has the data in which the fit imputed. Without digests, its shape tells."""
    old, new = (_first_digest(x, name) for x in (record, program.facts.labels))
    entry = program.sites[latent_of_gaps(program.sites, name)]
    draws, shape = entry.arrays(samples[entry.spec.name])[0], entry.shapes[0]
    has_shape = draws.shape[max(0, draws.ndim - len(shape)) :] == shape
    return has_shape and (old == new or UNKNOWN in (old, new))
