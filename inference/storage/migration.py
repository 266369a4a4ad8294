"""Translates the fields of a file in an earlier version of the format to the present one."""

from typing import Any

import numpy as np

# Marks a hash from version 1, which is of an argument and not of what the model made of it.
RAW = "raw "
# The version of the coordinates in files of formats 1 and 2, which `coordinates.py` reads.
COORDINATES_OF_FORMAT_2 = 2
# The kinds of the model's own coordinates, and of a transport whose form the file does not name.
NO_FORM, UNNAMED_FORM = "unconstrained", "transported"
# The fields by which the state of `sgld` or `sghmc` is recognised in version 1.
_OF_LANGEVIN = {"position", "momentum", "num_steps", "step_size", "anchor", "root"}
# The fields by which the state of `gibbs` is recognised in version 1.
_OF_GIBBS = {"position", "log_steps", "averages", "shortfalls"}


def migrated(kind: str, version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Brings the `fields` of a file of this `kind` and `version` up to date, in place."""
    if version == 1:
        fields["data"] = [[RAW + name, digest] for name, digest in fields["data"]]
        fields |= {"reparameterization": None, "anchors": None, "angles": [], "other_mode": None}
    if version == 1 and kind == "posterior":
        _posterior_from_version_1(fields)
    if version == 1 and kind == "fit" and fields["probe"] is not None:
        fields["probe"]["terms"] = None
    if version <= 2 and kind in ("posterior", "fit"):
        form = UNNAMED_FORM if fields["reparameterization"] else NO_FORM
        fields["coordinates"] = {"kind": form, "version": COORDINATES_OF_FORMAT_2}
    if version <= 2 and kind == "posterior":
        fields |= {"values": None, "probe": None}
    return fields


def _posterior_from_version_1(fields: dict[str, Any]) -> None:
    """Brings the fields of a posterior from version 1 to version 2, in place.

    Version 1 kept the state of two adaptations outside the warm-up. What an ensemble shares was in
    `chains["pool"]`, and moves to `warmup["shared"]`. The step sizes of `gibbs` were in the
    kernel's state, and move to `warmup["own"]`. Version 1 also named no rewrites, so the sum over
    discrete latents is assumed, unless a run of `gibbs` shows that it kept them.
    """
    warmup, state = fields["chains"]["warmup"], fields["kernel_state"]
    warmup |= {"own": None, "shared": None, "num_diverged": np.zeros_like(warmup["num_stored"])}
    fields |= {"pilots": fields.pop("scouting"), "rewrites": ["sum"], "terms": None}
    fields["reparameterize"] = False
    fields["labels"] = {"axes": [], "columns": []}
    if pool := fields["chains"].pop("pool"):
        shared = {name: pool.pop(name) for name in ("metric", "is_fitted")}
        has_duration = fields["kernel"] and fields["kernel"]["name"] in ("chees", "mams")
        duration = pool | {"record": "duration"} if has_duration else None
        warmup["shared"] = {"record": "ensemble", "own": duration} | shared
        # An ensemble's agreement on one step size is now its last fit.
        is_pending = fields["chains"]["iteration"] < warmup["length"]
        soonest = np.minimum(warmup["next_fit"], warmup["length"])
        warmup["next_fit"] = np.where(is_pending, soonest, warmup["next_fit"])
    if isinstance(state, dict) and set(state) == _OF_LANGEVIN:
        state["num_spent"] = np.zeros_like(state["num_steps"])
    if isinstance(state, dict) and set(state) == _OF_GIBBS:
        warmup["own"] = {"record": "dual_averaging"} | state["averages"]
        fields["kernel_state"] = {"position": state["position"]}
        # Only a run that kept discrete latents in `x` had no room for a correction to its metric.
        if warmup["metric"]["matrix"] is None and warmup["metric"]["directions"] is None:
            fields["rewrites"] = []
