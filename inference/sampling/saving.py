"""A `Posterior` to and from the fields of a file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import probprim as pp

from .. import tables
from ..results.posterior import Posterior
from ..results.saving import archive, templates
from ..results.saving.archive import require, require_arrays
from ..runtime import driver
from . import states
from .sampler import precomputed
from .state import State


def save(posterior: Posterior, path: Any) -> None:
    archive.require_untraced(posterior)
    fields = {
        "samples": posterior.samples,
        "active": posterior.active,
        "stats": posterior.stats,
        "num_gradients": posterior.num_gradients,
    }
    archive.write(path, "posterior", fields | states.fields_of(posterior.state))


def from_fields(fields: dict[str, Any]) -> Posterior:
    samples, stats, active = (dict(fields[name]) for name in ("samples", "stats", "active"))
    shape, num_gradients = stats["step_size"].shape, fields["num_gradients"]
    state = states.state_from(fields, shape[:-2])
    require_arrays((samples, stats, active), shape, "the draws")
    is_sound = shape[-2] == state.plan.num_chains and num_gradients.shape == shape[:-2]
    require(is_sound and set(state.site_order) >= samples.keys(), "the draws are of another run")
    for name, tree in samples.items():
        require(active[name].dtype == bool, "active is not of flags")
        require_arrays(tree, active[name].shape, name)
    return Posterior(*archive.on_device((samples, stats, active, num_gradients)), state)  # type: ignore[call-arg]


def attached(posterior: Posterior, like: Any) -> Posterior:
    """With the classes that `like` has, and with its model if it has that of the run."""
    state, stats = posterior.state, posterior.stats
    if isinstance(like, Mapping):
        templates.require_names(like, state.site_order)
        found = like
    elif isinstance(like, Posterior):
        found, stats = like.samples, templates.by_name(like.stats, stats)
        kernel, model = like.state.plan.kernel, like.state.model
        if states.lacks_kernel(state) and states.could_be(kernel, state.plan.kernel):
            state = replace(state, plan=state.plan._replace(kernel=kernel))
        # One that is only a template, such as a short run on other data, gives just its classes.
        is_one_run = tables.is_concrete(like.num_gradients) and not np.ndim(like.num_gradients)
        if model is not None and is_one_run and _ran_on(state, model):
            state = replace(state, model=model)
    elif callable(like):
        if not _ran_on(state, model := pp.freeze(like)()):
            raise templates.another_model()
        found, state = templates.of_model(model), replace(state, model=model)
    else:
        raise templates.unusable(like, "a Posterior; or a dict of example values by site")
    samples = templates.by_name(found, posterior.samples)
    return replace(posterior, samples=samples, stats=stats, state=state)


def _ran_on(state: State, model: Callable) -> bool:
    if np.ndim(state.chains.iteration) != 1:
        return False
    with driver.full_precision():
        target = state.target_of(model)
        if not state.is_of(model, target):
            return False
        # Sufficient statistics round differently, so the density is made as the run made it.
        return bool(state.has_same_densities(precomputed(state.plan, target)[1]()))
