"""From the fields of a file to a `Fit`, and from that to one with its model again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn

from ..initialization.coordinates import Coordinates
from ..initialization.other_modes import other_mode_from
from ..results.fit import Fit
from ..results.fitted import Detached, densities_at, latents_of
from ..storage import archive, coordinates, records, templates
from ..storage.archive import require, require_arrays, texts
from ..storage.identity import (
    digests_from,
    has_data,
    has_same_probe,
    terms_from,
)
from ..storage.trees import restore
from . import task as tasks
from .custom import CustomGuide, Guided, as_custom
from .fitted import OnTarget
from .weighted import Weighted, WeightedGuide

_FAMILIES = ("mean_field", "full_rank", "low_rank", "mixture", "within")
# This many draws of a fit show whether its release gave it the right supports. It is a round
# choice: a fault in far fewer than one draw in a thousand is likely to be missed.
_CHECKED_DRAWS = 1000


def from_fields(fields: dict[str, Any]) -> Fit:
    """Returns the fit that a file's fields describe, without its model, after checking them."""
    quality = records.built(fields["quality"], "quality")
    described = fields["approximation"]
    is_custom = described is None
    runs = quality.elbo.shape
    probe = fields["probe"]
    params = fields["guide_params"] if is_custom else records.built(described, *_FAMILIES)
    losses, converged, num_gradients = (fields[x] for x in ("losses", "converged", "num_gradients"))
    scalars = (*quality, converged, num_gradients)
    require(all(x.shape == runs for x in scalars), "the diagnostics' shapes disagree")
    require(losses.shape[:-1] == runs and (probe is not None or runs), "it is of several fits")
    if probe is not None:
        require_arrays((dict(probe["values"]), probe["log_density"]), (), "the probe")
        names = ("log_density", "log_prob")[: 1 + is_custom]
        require(all(probe[name].dtype.kind == "f" for name in names), "the probe is not of floats")
        terms_from(probe["terms"])
    params, model_params = archive.on_device((params, fields["model_params"]))
    sites, digests = texts(fields["sites"]), digests_from(fields["data"])
    held = Detached(params, model_params, probe, sites, digests, is_custom)
    numbers = archive.on_device((losses, converged, num_gradients, quality))
    return Fit(  # type: ignore[misc]
        *numbers,
        _fitted=held,
        _if_unconverged=texts([fields["if_unconverged"]])[0],
        _angles=texts(fields["angles"]),
        _other_mode=other_mode_from(fields),
        _are_declared=fields.get("are_declared") is True,
        _coordinates=Coordinates.from_fields(fields, runs, None),
    )


def attached(fit: Fit, like: Any) -> Fit:
    """Returns a loaded fit with the pytree classes and the model that `like` has.

    It raises unless the model has the sites, the data and the densities that were saved. A dict
    gives only the classes.
    """
    held: Any = fit._fitted
    if isinstance(like, Mapping):
        templates.require_names(like, ["params"] * held.is_custom + ["model_params"])
        examples = templates.by_name(
            like, {"params": held.params, "model_params": held.model_params}
        )
        return replace(fit, _fitted=replace(held, **examples))
    if held.probe is None or (isinstance(like, Fit) and np.ndim(like.elbo)):
        raise usage_error(
            "fits made under vmap cannot be joined to a model together.",
            "Save and load them one at a time, each taken with jax.tree.map(lambda x: x[i], fits).",
        )
    task, guide, model_params = _parts(like, held, fit._are_declared)
    if fit._are_declared and not isinstance(like, Fit):
        task, model_params = _as_declared(task, guide, model_params)
    learnt = tasks.learnable(model_params)
    model = task.frozen(task.model_with(learnt))
    sites = templates.of_model(model)
    if tuple(sites) != held.names or not has_data(model, held.digests):
        raise templates.another_model()
    fitted: Any
    version, saved = coordinates.PRESENT, fit._coordinates.version
    if isinstance(guide, WeightedGuide) and held.is_custom:
        target, version = _target_of(fit, model)
        example = guide.params
        if guide.makes_params:
            example = jax.eval_shape(lambda: guide.first_params(jax.random.key(0), target))
        params = tasks.learnable(restore(example, held.params, "the guide's parameters"))
        fitted = Weighted(target, params, guide.fun)
    elif held.is_custom:
        own = None if guide.params is None else held.params
        params = tasks.learnable(restore(guide.params, own, "the guide's parameters"))
        fitted = Guided(task, (params, learnt), guide.fun, held.names).finished()
    else:
        target, version = _target_of(fit, model)
        fitted = OnTarget(target, held.params, model_params, task if task.has_params else None)
    earlier = coordinates.meaning_in(saved, model)
    values = templates.by_name(sites, held.probe["values"])
    # A fit that was loaded with its model, and then saved again, has today's densities.
    if not _has_densities(fitted, model, held.probe, values):
        as_saved = _with_guide_of(saved, fitted)
        if not _has_densities(as_saved, earlier.model, held.probe, values):
            raise templates.another_model()
    if earlier.changed:
        draws = latents_of(model, fitted.sample(jax.random.key(0), _CHECKED_DRAWS).samples)
        wrong = coordinates.wrong_sites(model, earlier, draws)
        if wrong:
            warn(f"{coordinates.about_wrong_sites(wrong)} Fit the model again.")
            version = saved  # If the fit is saved again, it is then checked again.
    present = replace(fit._coordinates, version=version)
    return replace(fit, _fitted=fitted, _model=model, _coordinates=present)


def _as_declared(task: tasks.Task, guide: Any, saved: dict[str, Any]) -> tuple[tasks.Task, Any]:
    """Returns the task with its enumerated latents summed, and the parameters in their classes."""
    own = guide and guide.at_start
    bare = replace(task, has_params=False, are_declared=False)
    task, first = tasks.with_declarations(bare, tasks.learnable(None), own, jax.random.key(0))
    return task, restore(first.whole(), saved, "the parameters")


def _target_of(fit: Fit, model: Callable) -> tuple[pp.Target, int]:
    """Returns the target that the fit approximates, and the latest version of its coordinates."""
    q, size = fit.params, 0
    if not fit._fitted.is_custom:
        size = jax.eval_shape(q.draw, np.zeros((1, q.noise_size)))[0].size

    def target_in(version: int) -> pp.Target:
        return coordinates.target_in(version, model, size, discrete="sum", angles=fit._angles)

    target, version = target_in(fit._coordinates.version), fit._coordinates.version
    if version != coordinates.PRESENT:
        present = target_in(coordinates.PRESENT)
        if coordinates.are_alike(target, present):
            target, version = present, coordinates.PRESENT
    target = fit._coordinates.unanchored(target)
    if coordinates.description(target) != fit.reparameterization:
        raise templates.another_model()
    return fit._coordinates.anchored(target), version


def _parts(like: Any, held: Detached, are_declared: bool) -> tuple[tasks.Task, Any, Any]:
    """Returns the task of `like`, any guide of the user's, and the model's parameters."""
    guide: Any = None
    model_params = held.model_params

    def task_of(model: Callable) -> tasks.Task:
        return replace(tasks.make(model, model_params is not None), are_declared=are_declared)

    match like:
        case Fit(_fitted=Guided() | OnTarget() as fitted):
            if (fitted.model_params is None) != (model_params is None):
                raise templates.another_model()
            task = fitted.task or task_of(like._model)
            model_params = restore(fitted.model_params, model_params, "model_params")
            if isinstance(fitted, Guided):
                guide = CustomGuide(fitted.fun, fitted.learnt[0].whole())
        case Fit(_fitted=Weighted() as fitted):
            task, guide = task_of(like._model), WeightedGuide(fitted.fun, fitted.params, 1)
        case (model, CustomGuide() | WeightedGuide()) if callable(model):
            task, guide = task_of(model), like[1]
        case (model, fun) if callable(model) and callable(fun):
            task, guide = task_of(model), as_custom(fun)
        case _ if callable(like):
            task = task_of(like)
        case _:
            raise templates.unusable(like, "a pair of that and a custom_guide; or a Fit")
    if held.is_custom and guide is None:
        raise usage_error(
            "the fit has a guide of your own, which a file does not hold.",
            "Give like=(model, inference.custom_guide(guide, params)), with the data bound in "
            "both; the model with its dais or weighted_guide; or a Fit with the same guide.",
        )
    return task, guide, model_params


def _with_guide_of(version: int, fitted: Any) -> Any:
    """Returns the fit with a custom guide's densities as they were in a version."""
    if not isinstance(fitted, Guided):
        return fitted
    frozen = tuple(coordinates.meaning_in(version, x).model for x in fitted.frozen)
    return replace(fitted, frozen=frozen)


def _has_densities(fitted: Any, model: Callable, probe: dict, values: dict[str, Any]) -> bool:
    """Returns whether the model and the guide have the probe's densities at its `values`."""
    try:
        return has_same_probe(probe, lambda x: densities_at(fitted, model, x), values)
    except pp.ModelError:  # The draw has other names or shapes than the model's latents.
        return False
