"""Defines `from_numpyro`, a NumPyro handler that makes each site again as one of ours."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpyro
from numpyro.primitives import Messenger

from .._util import declared
from .._util.errors import ModelError
from ..core.language import deterministic
from ..core.staging import Model, require_model, stage
from ..data import notes
from ..data.boundary import failing_line
from ..jaxpr.layout import PyTree
from . import numpyro_params, numpyro_sites
from .numpyro_control_flow import CONTROL_FLOW, Message


def from_numpyro(model: Callable) -> Model:
    """Converts a NumPyro model or guide to probprim, with the same sites, shapes and log density.

    Plates, the model's own handlers (such as `mask`, `scale` and `reparam`) and NumPyro's `scan`
    and `cond` are carried over. `inference.vi` learns each `param`, and subsamples its plates.
    Everywhere else a `param` has its first value, and a plate has all its rows.

    >>> import numpyro
    >>> def model():
    ...     with numpyro.plate("rows", 3):
    ...         numpyro.sample("x", dist.Normal())
    >>> pp.trace(pp.from_numpyro(model))(jax.random.key(0)).values["x"].shape
    (3,)
    """
    require_model(model)

    def converted(*args: Any, **kwargs: Any) -> PyTree:
        numpyro_params.prepare(model, args, kwargs)
        bridge = _Bridge()
        try:
            with bridge:
                output = model(*args, **kwargs)
        except Exception as error:
            _require_any_batch_size(functools.partial(model, *args, **kwargs), bridge, error)
            raise
        bridge.params.report()
        return output

    return converted


def _require_any_batch_size(call: Callable, bridge: "_Bridge", error: Exception) -> None:
    """Refuses a model that failed on all the rows of its plates, but runs on a batch of them."""
    if not bridge.widened:
        return
    rows = {name: jnp.arange(batch) for name, (_, batch) in bridge.widened.items()}
    try:
        with declared.supplying(rows={**declared.supply().rows, **rows}):
            stage(_Bridge(call))
    except Exception:  # The model has another fault, which the first error describes.
        return
    name, (size, batch) = bridge.widened.popitem()
    raise ModelError(
        f"from_numpyro cannot carry over a model whose arrays are sized for one batch of plate "
        f"{name!r}. It runs on {batch:,} rows, but fails on all {size:,}: "
        f"{str(error).strip().splitlines()[0]}",
        failing_line(error),
        "Pass all the rows to the model, and take the batch with numpyro.subsample or the plate's "
        "indices. Where you need the size of the batch, use len(indices).",
    ) from error


class _Bridge(Messenger):
    """The outermost handler. It sees each message after the model's own handlers have."""

    def __init__(self, model: Callable | None = None) -> None:
        super().__init__(model)
        # The plates that were given all their rows in place of a batch, with the sizes of both.
        self.widened: dict[str, tuple[int, int]] = {}
        self.params = numpyro_params.Params()
        self._noted = declared.supply().noted or declared.Declarations()
        # By the name of the latent that `obs_mask` would make next, where its data are present.
        self._present: dict[str, jax.Array] = {}

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True
        kind = msg["type"]
        if kind == "sample":
            msg["value"] = self._sample(msg)
            msg["is_carried_over"] = True
        elif kind == "deterministic":
            deterministic(msg["name"], msg["value"])
            _note_dims(msg, msg["name"], getattr(msg["value"], "shape", ()), 0)
        elif kind == "control_flow" and msg["fn"] in CONTROL_FLOW:
            msg["value"] = CONTROL_FLOW[msg["fn"]](*msg["args"])
        elif kind == "plate":
            self._plate(msg)
        elif kind == "param":
            msg["value"] = self.params.value(msg) if msg["value"] is None else msg["value"]
        elif kind == "prng_key" and msg["kwargs"]["rng_key"] is None:
            msg["value"] = self.params.key()
            if msg["value"] is None:
                _refuse(msg)
        elif kind not in ("inspect", "subsample", "prng_key"):
            _refuse(msg)

    def _sample(self, msg: Message) -> PyTree:
        """Makes the site of a `sample` message, notes what `vi` needs, and returns the value.

        For `obs_mask`, NumPyro sends `x_observed` and then `x_unobserved`. The mask of the first is
        kept for one message, to show which draws of the second the data will replace.
        """
        name, d = msg["name"], msg["fn"]
        if declared.supply().is_guide and msg["infer"].get("is_auxiliary"):
            name = declared.AUXILIARY + name
        if msg["infer"].get("enumerate"):
            self._noted.enumerated.add(name)
        elif not msg["is_observed"]:
            self._noted.with_latents.update(frame.name for frame in msg["cond_indep_stack"])
        present = self._present.get(name)
        self._present = {}
        mask = numpyro.get_mask() if msg["is_observed"] and name.endswith("_observed") else None
        if mask is not None:
            self._present[name.removesuffix("observed") + "unobserved"] = jnp.asarray(mask, bool)
        value = numpyro_sites.sample(msg, name, present)
        _note_dims(msg, name, d.batch_shape, d.event_dim)
        return value

    def _plate(self, msg: Message) -> None:
        """Gives a plate the rows that were supplied for it, or else all its rows."""
        name = msg["name"]
        size, batch = msg["args"]
        if msg["value"] is not None and len(msg["value"]) < size:  # A handler has chosen the rows.
            return
        _, batch = self._noted.plates.setdefault(name, (size, batch or size))
        rows = declared.supply().rows
        if name not in rows and batch < size:
            self.widened[name] = (size, batch)
        msg["value"] = rows[name] if name in rows else jnp.arange(size)
        msg["args"] = (size, len(msg["value"]))


def _note_dims(msg: Message, name: str, batch_shape: tuple[int, ...], event_dim: int) -> None:
    """Reports which axes of the site belong to which of the plates around it."""
    for frame in msg.get("cond_indep_stack", ()):
        if len(batch_shape) >= -frame.dim and batch_shape[frame.dim] == frame.size:
            notes.report(notes.Facts(dims=frozenset({(name, frame.dim - event_dim, frame.name)})))


# By the type of a message that cannot be carried over, what to call it, and the remedy.
_REFUSALS = {
    "mutable": (
        "numpyro.primitives.mutable({name!r}), since a model keeps no state",
        "Pass the state as an argument, and return the new one. In a network, use LayerNorm in "
        "place of BatchNorm.",
    ),
    "prng_key": (
        "numpyro.prng_key(), which the handlers block and uncondition call too",
        "Draw the noise with numpyro.sample, where no handler hides it, or pass a key as an "
        "argument.",
    ),
}


def _refuse(msg: Message) -> NoReturn:
    unknown = ("a statement of type {type!r}", "Write the model without it.")
    what, remedy = _REFUSALS.get(msg["type"], unknown)
    numpyro_sites.refuse(what.format(name=msg.get("name"), type=msg["type"]), remedy)
