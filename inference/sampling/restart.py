"""Finds where a saved run goes on from, if its target's coordinates have changed since.

The chains' positions and tuning mean nothing in other coordinates, but the latents' values do. So
the run starts a new warm-up from those values, and keeps its draws unless they were wrong.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from probprim import ModelError, Target
from probprim._util.errors import warn

from ..initialization.other_modes import OtherMode
from ..results.fitted import of_model_at
from ..results.posterior import Posterior
from ..runtime import executors
from ..runtime.arrays import read, take
from ..storage import coordinates, templates
from ..storage.identity import has_data, has_same_probe
from .state import State


class Review(NamedTuple):
    """What a model makes of a run that was made with it.

    Attributes:
        is_exact: Whether the chains' positions are in the present coordinates.
        values: The latents where each chain stopped. They may be left out if `is_exact`.
        wrong: The sites that the run's release scored wrongly.
    """

    is_exact: bool
    values: dict[str, Any]
    wrong: list[str]


def review(state: State, posterior: Posterior | None, model: Callable) -> Review | None:
    """Returns what a model makes of a saved run, or None if the run had another model or data."""
    target = state.target_of(model)
    is_exact = _ran_in(state, model, target)
    if state.coordinates.version != coordinates.EARLIER:
        if is_exact:
            return Review(True, {}, [])
        values = _saved_values(state, model) if _may_have_moved(state, target) else None
        return None if values is None else Review(False, values, [])
    if not is_exact:
        target = state.target_of(model, state.coordinates.version)
        if state.reparameterization and state.terms is not None:
            # Far from zero, such a transport's total density is too noisy to identify a model.
            is_same = state.has_same_data(model, target) and state.has_same_terms(target)
        else:
            is_same = _ran_in(state, model, target)
        if not is_same:
            return None
    values = state.values_in(target, model)
    return Review(is_exact, values, _wrong_sites(model, values, posterior, is_exact))


class Restart(NamedTuple):
    """What a new warm-up takes over from a run.

    Attributes:
        values: The latents at which the chains start. Any that it lacks are drawn.
        num_owed: The draws that the run lacks, which are all of them if its own were wrong.
        earlier: The result to which the new draws are added.
        other_mode: A mode that the run's pilot chains found, and left out.
    """

    values: dict[str, Any]
    num_owed: int
    earlier: Posterior | None = None
    other_mode: OtherMode | None = None


def restart_of(
    state: State, earlier: Posterior | None, model: Callable, target: Target
) -> Restart | None:
    """Returns what a new warm-up takes over from a run whose coordinates have changed.

    The result is None if the run needs no new warm-up, or is of another model than `target`.
    """
    if not _may_have_moved(state, target):
        return None
    if not executors.current().is_host:  # Only the layout shows in a trace.
        has_new_bounds = bool(target.bounded) and state.coordinates.version == coordinates.EARLIER
        has_moved = has_new_bounds or not state.has_same_layout(target)
        if has_moved and state.coordinates.version != coordinates.PRESENT:
            problem = "the run was saved in other coordinates, so it needs a new warm-up."
            executors.require_host(problem, "Resume it once outside jit and vmap.")
        return None
    found = review(state, earlier, model)
    if found is None or (found.is_exact and not found.wrong):
        return None
    if state.pilots:  # No chain had been chosen, so the run begins as it did before.
        given = templates.by_name(templates.of_model(model), state.pilots.given)
        return Restart(given, state.num_owed, earlier)
    if found.wrong:
        warn(f"{coordinates.about_wrong_sites(found.wrong)} The run starts afresh, without them.")
        return Restart({}, state.options.num_samples)
    return Restart(found.values, state.num_owed, earlier, state.other_mode)


def usable_starts(target: Target, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of the target's latents, but for any that some chain has on an edge."""
    latents = {name: values[name] for name in target.slices if name in values}
    if not latents:
        return {}
    fill = np.zeros(target.size)
    rows = read(jax.vmap(lambda values: target.unconstrain(values, fill=fill))(latents))
    return {
        name: x for name, x in latents.items() if np.isfinite(rows[:, target.slices[name]]).all()
    }


def _may_have_moved(state: State, target: Target) -> bool:
    """Returns whether the run's coordinates may differ from those of `target`.

    If they cannot, another density shows that the model is another.
    """
    return state.coordinates.version != coordinates.PRESENT or not state.has_same_layout(target)


def _ran_in(state: State, model: Callable, target: Target) -> bool:
    """Returns whether `target` has the run's data, and its densities where the chains stopped."""
    return state.has_same_data(model, target) and bool(
        state.has_same_densities(target, state.options.ready_at(target, state.coordinates.anchors))
    )


def _saved_values(state: State, model: Callable) -> dict[str, Any] | None:
    """Returns the values that the file holds, if the model gives them the densities that it did."""
    if state.values is None or state.probe is None:
        return None
    try:
        values = templates.by_name(templates.of_model(model), state.values)
        is_same = has_same_probe(state.probe, lambda x: of_model_at(model, x), take(values, 0))
    except ModelError:  # The values have other names or shapes than the model's latents.
        return None
    return values if is_same and has_data(model, state.digests) else None


def _wrong_sites(
    model: Callable, ends: dict[str, Any], posterior: Posterior | None, is_exact: bool
) -> list[str]:
    """Returns the sites that format 2 scored wrongly, at the chains' ends or at any draw."""
    earlier = coordinates.meaning_in(coordinates.EARLIER, model)
    if posterior is None or not earlier.changed:
        return coordinates.wrong_sites(model, earlier, ends)
    if not ends.keys() <= posterior.samples.keys():  # With `keep`, the draws cannot be scored.
        return coordinates.wrong_sites(model, earlier, ends) if is_exact else list(earlier.changed)

    draws = templates.by_name(ends, {name: posterior.samples[name] for name in ends})
    rows = jax.tree.map(lambda last, x: np.concatenate([last, *x]), ends, read(draws))
    return coordinates.wrong_sites(model, earlier, rows)
