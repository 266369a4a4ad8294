"""Decides which of a fit's draws, and which of the new data, a prediction keeps.

A latent's draws still hold unless it lies below a site that `intervene` sets otherwise than in the
fit. An observed site is drawn afresh unless it is kept as a predictor, and a kept site's
imputations hold only if its data are the fit's, or extend them. Where the record of the fit cannot
settle one of these questions, the prediction is refused.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from ..._util.digests import UNKNOWN
from ..._util.labels import Labels, Name, labels_of
from ...analysis.missing import known_gaps
from ...analysis.roles import descendants, latent_of_gaps, missing_name, predictors_among
from ...analysis.row_data import RAW, has_other_rows
from ...core.staging import Program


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
    # The names whose draws no longer hold.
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
    for name in sorted(kept - imputed):
        if gaps[name] in samples and name not in below:
            _require_other_gaps(program, record, name)
    _require_no_unused_value(program, valid, record, extend)
    _require_rows_of_draws(program, valid)
    outcomes = _outcomes(program, record) if expected else ()
    return valid, Roles(kept, imputed, frozenset(outcomes) - kept - set(map(str, valid)))


def _require_rows_of_draws(program: Program, samples: Mapping) -> None:
    """Refuses to match by position the draws of a latent that were made for other rows.

    Each key has the record of its own draws, so one that the user has written has none.
    """
    sites = program.sites
    for key in samples:
        if not isinstance(key, Name):
            continue
        name = key.removesuffix(RAW)
        if name not in sites or key not in _latents_among(program, {name}):
            continue
        if has_other_rows(program, key.labels, name):
            held = [x for x in (str(name), name + RAW) if x in samples]
            again = ", ".join(f"{x!r}: samples[{x!r}]" for x in held)
            raise sites[name].spec.error(
                "has an entry for each row of some data, and no labels. Those data do not begin "
                "with the rows for which its draws were made, so each row would get the draws of "
                "whichever row had its position.",
                "To draw it afresh, leave it out of the samples: rest = {k: v for k, v in "
                f"samples.items() if k not in {held}}}. To keep its draws by position, put them "
                f"back: {{**rest, {again}}}. To add rows, put them after the fit's and use "
                f"extend=[{str(name)!r}].",
            )


def _require_no_unused_value(
    program: Program, samples: Mapping, record: Labels, extend: Sequence[str]
) -> None:
    """Refuses draws that would hide a value from `condition` or `substitute`."""
    outcomes = {*dict(record.observed or ()), *extend}
    for name, caller in sorted(program.facts.valued):
        if name not in samples or name not in program.sites:
            continue
        is_outcome = caller == "condition" and name in outcomes
        if not is_outcome and program.sites[name].role != "deterministic":
            raise program.sites[name].spec.error(
                f"has a value from {caller} and draws in the samples, so that value would not be "
                "used.",
                f"To predict with it set, use pp.intervene(model, {{{name!r}: value}}). To use its "
                f"draws, give predict the model without pp.{caller}.",
            )


def _require_other_gaps(program: Program, record: Labels, name: str) -> None:
    """Refuses a site that has the fit's gaps but other values, since its rows may be old or new."""
    old, new = (dict(x.gaps).get(name) for x in (record, program.facts.labels))
    gap = latent_of_gaps(program.sites, name)
    if old and old == new and np.any(known_gaps(program).get(gap, True)):
        # NumPyro's `obs_mask` reads the hidden entries from a site of their own.
        twin = "" if gap == missing_name(name) else f", {gap!r}: samples[{gap!r}] + 1"
        raise program.sites[name].spec.error(
            "has its gaps where the fit had them, but other values, so it is not known whether "
            "the fit's imputations still hold.",
            "To change the fit's rows, as for a marginal effect, fill the gaps first: take x = "
            f"predict(model)(key, samples, old_data)[{name!r}], and predict from {{**samples, "
            f"{name!r}: x + 1{twin}}}. If these are new rows, leave {gap!r} out of the samples, "
            "and their gaps are drawn afresh.",
        )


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
    """Refuses draws of latents below a site whose intervention may or may not have changed."""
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
    latents = {x for x in names if sites[x].role == "latent" or x + RAW in sites}
    return latents | {name + RAW for name in latents}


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
    """Returns whether a site has the data whose gaps the fit imputed.

    Without digests of the data, only the shape is compared.
    """
    old, new = (_first_digest(x, name) for x in (record, program.facts.labels))
    entry = program.sites[latent_of_gaps(program.sites, name)]
    draws, shape = entry.arrays(samples[entry.spec.name])[0], entry.shapes[0]
    has_shape = draws.shape[max(0, draws.ndim - len(shape)) :] == shape
    return has_shape and (old == new or UNKNOWN in (old, new))
