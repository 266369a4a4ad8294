"""Named draws as ArviZ's groups, for its versions 0.23 and 1.x."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key
from probprim._util.labels import labelled, labels_of
from probprim._util.points import Points

from ..runtime import arguments, machine
from ..runtime.arrays import read, take
from .datasets import DRAW_AXES, Datasets, blanked
from .grouping import groups_of
from .pointwise import Pointwise, batches, pointwise, thin

# The most numbers that one call of `predict` makes for ArviZ, which keeps only some of them. It is
# a round choice, 16 MiB in float32: more would need more memory, and fewer more calls.
_PREDICTED_AT_ONCE = 2**22


def to_arviz(
    model: Any,
    samples: dict[str, Any],
    active: dict[str, Any],
    stats: dict[str, Any],
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    log_likelihood: bool | Sequence[str] = True,
    predictive: jax.Array | None = None,
    prior: jax.Array | None = None,
    groups: Mapping[str, Any] | None = None,
) -> Any:
    """Returns ArviZ's groups for draws shaped (chain, draw, ...), as `Posterior.to_arviz`
    describes.

    `model` is frozen, or None if it is not at hand.
    """
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error
    shape = min((x.shape for x in jax.tree.leaves(stats or active)), key=len)
    if len(shape) != 2:
        raise usage_error(
            "to_arviz() takes one run, and vmap made several.",
            "Take one with jax.tree.map(lambda x: x[i], posterior).",
        )
    predictive = None if predictive is None else as_key(predictive, "predictive")
    prior = None if prior is None else as_key(prior, "prior")
    sites = None if model is None else _Sites(model.as_written)
    labels = labels_of(samples) if model is None else model.labels
    plates = None if model is None else model.dims
    datasets = Datasets(dims, coords, labels, sites.nodes if sites else samples, plates)
    parts = {
        "posterior": datasets.dataset(samples, DRAW_AXES, active),
        "sample_stats": Datasets(None, None).dataset(stats, DRAW_AXES),
    }
    if sites is not None:
        scored = sites.scored(log_likelihood, groups)
        parts |= _about_data(sites, datasets, samples, scored, groups or {}, predictive, prior)
        if prior is not None:
            parts |= _from_prior(sites, datasets, prior, math.prod(shape))
        datasets.require_all_used(list(sites.nodes))
    elif any(x is not None for x in (predictive, prior, groups)) or not isinstance(
        log_likelihood, bool
    ):
        raise usage_error(
            "this run was loaded without its model and data.",
            "Load it with like=functools.partial(model, *args).",
        )
    parts = {name: part for name, part in parts.items() if part.data_vars}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**parts)
    return xarray.DataTree.from_dict(parts)


class _Sites:
    """A model's names by role, in program order."""

    def __init__(self, model: Any):
        self.model, self.nodes = model, pp.graph(model)().sites
        random = [name for name, x in self.nodes.items() if x.kind == "sample"]
        self.observed = [name for name in random if self.nodes[name].observed]
        self.latents = [name for name in random if not self.nodes[name].observed]
        self.factors = [name for name, x in self.nodes.items() if x.kind == "factor"]

    def scored(self, choice: bool | Sequence[str], groups: Any) -> tuple[str, ...]:
        """Returns the sites to score, from the user's `log_likelihood` (the `choice`) and `groups`.

        A factor is taken for data only if it is named, or if nothing is observed.
        """
        if not isinstance(groups, Mapping | None):
            raise usage_error(
                f"groups is a {type(groups).__name__}, which does not say whose groups it has.",
                f"Give a dict by site, as in groups={{{[*self.observed, 'y'][0]!r}: d.g}}.",
            )
        names = () if isinstance(choice, bool) else arguments.names(choice)
        for option, some in (("log_likelihood", names), ("groups", groups or ())):
            if unknown := [name for name in some if name not in self.observed + self.factors]:
                raise usage_error(
                    f"{option} has {unknown[0]!r}, which is not an observed site or a factor.",
                    f"Choose from: {', '.join(self.observed + self.factors):.300}.",
                )
        if choice is True:
            return tuple(dict.fromkeys([*(self.observed or self.factors), *(groups or ())]))
        if unscored := [name for name in groups or () if name not in names]:
            raise usage_error(
                f"groups has {unscored[0]!r}, which log_likelihood leaves out.",
                "Name it there too.",
            )
        return names


def _about_data(
    sites: _Sites,
    datasets: Datasets,
    samples: dict,
    scored: tuple[str, ...],
    labels: Mapping[str, Any],
    predictive: Any,
    prior: Any,
) -> dict[str, Any]:
    """Returns the ArviZ groups that need the model and the draws of all its latents.

    `labels` is the user's `groups`: by site, the label of each observation's group.
    """
    if not sites.latents:  # As in a fit of parameters alone.
        return {}
    if lacking := [name for name in sites.latents if name not in samples]:
        problem = f"the draws of {lacking[0]!r} were not kept, so the data cannot be"
        if predictive is not None or labels:
            action = "scored" if labels else "predicted"
            raise usage_error(f"{problem} {action}.", "Name every latent in keep=.")
        if scored:
            warn(f"ArviZ gets no data: {problem} scored. Name every latent in keep=.")
        return {}
    latents = {name: read(samples[name]) for name in sites.latents}
    groups = {}
    if labels:
        unscored = pointwise(sites.model, latents, (), Points())
        groups = {name: groups_of(x, name, unscored, sites.model) for name, x in labels.items()}
    by_point = [name for name in scored if name not in groups]
    points = pointwise(
        sites.model,
        latents,
        (*scored, *latents),
        Points({name: x.codes for name, x in groups.items()}, is_for_loo=bool(scored)),
        thinned=by_point,
        num_simulations=sum(key is not None for key in (predictive, prior)),
    )
    counts, terms = points.counts, points.log_likelihood
    seen = [name for name in sites.observed if counts[name].any()]
    observed = {name: thin(points.data(name), counts[name], 0) for name in seen}
    parts = {"observed_data": datasets.dataset(observed, (), counts=counts)}
    likelihood = {name: terms[name] for name in by_point if counts[name].any()}
    parts["log_likelihood"] = datasets.dataset(likelihood, DRAW_AXES, counts=counts, is_terms=True)
    for name, one in groups.items():
        parts["log_likelihood"] = datasets.with_groups(
            parts["log_likelihood"], name, terms[name], one
        )
    parts["log_prior"] = datasets.dataset({x: terms[x] for x in latents}, DRAW_AXES, is_terms=True)
    if predictive is not None:
        drawn = _predicted(sites.model, predictive, latents, points, seen)
        parts["posterior_predictive"] = datasets.dataset(drawn, DRAW_AXES, counts=counts)
    return parts


def _predicted(
    model: Any, key: jax.Array, latents: dict, points: Pointwise, names: list[str]
) -> dict[str, Any]:
    """Returns draws of the points that count, which are NaN where their branch was not taken."""
    num_chains, length = jax.tree.leaves(latents)[0].shape[:2]
    size = num_chains * sum(x.size for x in jax.tree.leaves(points.observed))
    spans = batches(length, min(length, max(1, _PREDICTED_AT_ONCE // max(size, 1))))
    predict, drawn = pp.predict(model, check=False), dict[str, Any]()
    for number, span in enumerate(spans):
        some = labelled(take(latents, np.s_[:, span]), model.labels)
        with machine.settings():
            made = predict(jax.random.fold_in(key, number) if number else key, some)
        for name in names:
            part, active = read((made[name], getattr(made, "active", {}).get(name, True)))
            if not active.all():
                part = jax.tree.map(functools.partial(blanked, active), part)
            part = thin(part, points.counts[name], 2)
            drawn[name] = jax.tree.map(
                functools.partial(_written, length, span), part, drawn.get(name, part)
            )
    return drawn


def _written(length: int, span: slice, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Writes some draws into `whole`, which is made with the first, and widened if NaN needs it."""
    if not span.start:
        whole = np.empty((len(part), length, *part.shape[2:]), part.dtype)
    whole = whole.astype(np.promote_types(whole.dtype, part.dtype), copy=False)
    whole[:, span] = part
    return whole


def _from_prior(sites: _Sites, datasets: Datasets, key: Any, count: int) -> dict[str, Any]:
    """Returns the groups `prior` and `prior_predictive`, each as one chain of `count` draws."""
    with machine.settings():
        drawn = pp.predict(sites.model, num_samples=count, check=False)(key, {})
    as_chain = take(read(drawn), None)
    unobserved = [name for name in sites.nodes if name in drawn and name not in sites.observed]
    return {
        group: datasets.dataset(
            {name: as_chain[name] for name in names}, DRAW_AXES, getattr(as_chain, "active", None)
        )
        for group, names in (("prior", unobserved), ("prior_predictive", sites.observed))
    }
