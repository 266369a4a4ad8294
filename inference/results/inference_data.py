"""Named draws as ArviZ's groups, for its versions 0.23 and 1.x."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key
from probprim._util.labels import labelled, labels_of

from ..runtime import arguments, machine
from ..runtime.arrays import read, take
from .datasets import DRAW_AXES, Datasets
from .pointwise import pointwise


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
) -> Any:
    """The draws are shaped (chain, draw, ...). `model` is frozen, or None if it is not at hand."""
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
    groups = {
        "posterior": datasets.dataset(samples, DRAW_AXES, active),
        "sample_stats": Datasets(None, None).dataset(stats, DRAW_AXES),
    }
    if sites is not None:
        groups |= _about_data(sites, datasets, samples, log_likelihood, predictive)
        if prior is not None:
            groups |= _from_prior(sites, datasets, prior, math.prod(shape))
        datasets.require_all_used(list(sites.nodes))
    elif predictive is not None or prior is not None or not isinstance(log_likelihood, bool):
        raise usage_error(
            "this run was loaded without its model and data.",
            "Load it with like=functools.partial(model, *args).",
        )
    groups = {name: group for name, group in groups.items() if group.data_vars}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


class _Sites:
    """A model's names by role, in program order."""

    def __init__(self, model: Any):
        self.model, self.nodes = model, pp.graph(model)().sites
        random = [name for name, x in self.nodes.items() if x.kind == "sample"]
        self.observed = [name for name in random if self.nodes[name].observed]
        self.latents = [name for name in random if not self.nodes[name].observed]
        self.factors = [name for name, x in self.nodes.items() if x.kind == "factor"]

    def scored(self, choice: bool | Sequence[str]) -> tuple[str, ...]:
        """A factor is taken for data only if it is named, or if nothing is observed."""
        if isinstance(choice, bool):
            return tuple(self.observed or self.factors) if choice else ()
        names = arguments.names(choice)
        if unknown := [name for name in names if name not in self.observed + self.factors]:
            raise usage_error(
                f"log_likelihood has {unknown[0]!r}, which is not an observed site or a factor.",
                f"Choose from: {', '.join(self.observed + self.factors):.300}.",
            )
        return names


def _about_data(
    sites: _Sites, datasets: Datasets, samples: dict, log_likelihood: Any, predictive: Any
) -> dict[str, Any]:
    scored = sites.scored(log_likelihood)
    if not sites.latents:  # As in a fit of parameters alone.
        return {}
    if lacking := [name for name in sites.latents if name not in samples]:
        problem = f"the draws of {lacking[0]!r} were not kept, so the data cannot be"
        if predictive is not None:
            raise usage_error(f"{problem} predicted.", "Name every latent in keep=.")
        if scored:
            warn(f"ArviZ gets no data: {problem} scored. Name every latent in keep=.")
        return {}
    latents = labelled({name: samples[name] for name in sites.latents}, sites.model.labels)
    points = pointwise(sites.model, dict(latents), (*scored, *latents))
    observed, counts = {name: points.data(name) for name in sites.observed}, points.counts

    def group(values: Mapping, names: Sequence[str], leading: tuple, active: Any = None) -> Any:
        present = {name: values[name] for name in names if counts[name].any()}
        return datasets.dataset(present, leading, active, counts, values is points.log_likelihood)

    groups = {
        "observed_data": group(observed, sites.observed, ()),
        "log_likelihood": group(points.log_likelihood, scored, DRAW_AXES),
        # A latent in a branch that is not taken adds nothing to the prior.
        "log_prior": datasets.dataset(
            {x: np.nan_to_num(points.log_likelihood[x], neginf=-np.inf) for x in latents},
            DRAW_AXES,
            is_terms=True,
        ),
    }
    if predictive is not None:
        with machine.settings():
            drawn = pp.predict(sites.model, check=False)(predictive, latents)
        active = getattr(drawn, "active", None)
        groups["posterior_predictive"] = group(drawn, sites.observed, DRAW_AXES, active)
    return groups


def _from_prior(sites: _Sites, datasets: Datasets, key: Any, count: int) -> dict[str, Any]:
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
