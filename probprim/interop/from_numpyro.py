"""`from_numpyro`: a NumPyro handler that makes each site again as one of ours."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.primitives import Messenger

from .._util.errors import usage_error, user_source
from ..core.language import deterministic
from ..core.site import Site
from ..core.staging import Model, require_model
from ..data.arrays import as_array
from ..distributions import parts, shapes, supports
from ..jaxpr.layout import PyTree
from .numpyro_control_flow import CONTROL_FLOW, Message, value_at_this_step


def from_numpyro(model: Callable) -> Model:
    """A NumPyro model as a probprim model, with the same sites, shapes and log density.

    Plates, the model's own handlers (such as `mask`, `scale` and `reparam`) and NumPyro's `scan`
    and `cond` are carried over. What cannot be, such as `param` or subsampling, is a `ModelError`.

    >>> import numpyro
    >>> def model():
    ...     with numpyro.plate("rows", 3):
    ...         numpyro.sample("x", dist.Normal())
    >>> pp.trace(pp.from_numpyro(model))(jax.random.key(0)).values["x"].shape
    (3,)
    """
    require_model(model)

    def converted(*args: Any, **kwargs: Any) -> PyTree:
        with _Bridge():
            return model(*args, **kwargs)

    return converted


class _Bridge(Messenger):
    """The outermost handler. It sees each message after the model's own handlers have."""

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True
        kind = msg["type"]
        if kind == "sample":
            msg["value"], msg["is_carried_over"] = _sample(msg), True
        elif kind == "deterministic":
            deterministic(msg["name"], msg["value"])
        elif kind == "control_flow" and msg["fn"] in CONTROL_FLOW:
            msg["value"] = CONTROL_FLOW[msg["fn"]](*msg["args"])
        elif not _is_settled(msg):
            _refuse_statement(msg)


def _is_settled(msg: Message) -> bool:
    """Whether a statement that makes no site already has its value, or needs none."""
    if msg["type"] == "prng_key":
        return msg["kwargs"]["rng_key"] is not None
    if msg["type"] in ("param", "plate"):
        return msg["value"] is not None
    return msg["type"] in ("inspect", "subsample")


_REFUSALS = {
    "param": (
        "numpyro.param({name!r}), since there is no store of parameters",
        "Give it a prior with numpyro.handlers.lift, or a value with numpyro.handlers.substitute. "
        "LocScaleReparam makes one unless it is given `centered`. For a network, use one "
        "pp.sample over its parameters.",
    ),
    "mutable": (
        "numpyro.primitives.mutable({name!r}), since a model keeps no state",
        "Pass the state as an argument, and return the new one.",
    ),
    "plate": (
        "the subsample_size of plate {name!r}",
        "Leave it out. For minibatches, write pp.plate and give the algorithm a batch_size.",
    ),
    "prng_key": (
        "numpyro.prng_key(), which the handlers block and uncondition call too",
        "Draw the noise with numpyro.sample, where no handler hides it, or pass a key as an "
        "argument.",
    ),
}


def _refuse_statement(msg: Message) -> NoReturn:
    unknown = ("a statement of type {type!r}", "Write the model without it.")
    what, remedy = _REFUSALS.get(msg["type"], unknown)
    _refuse(what.format(name=msg.get("name"), type=msg["type"]), remedy)


def _refuse(what: str, remedy: str) -> NoReturn:
    raise usage_error(f"from_numpyro cannot carry over {what}.", remedy)


def _sample(msg: Message) -> PyTree:
    name, d, source = msg["name"], msg["fn"], user_source()
    shapes.check_distribution(d, name, source)
    value = value_at_this_step(msg)
    if isinstance(parts.unwrapped(d), dist.Unit):  # How NumPyro writes a factor.
        weight = d.log_prob(value)
        Site(name, "factor", source, obs=weight, scale=_scale(msg, weight.shape)).emit()
        return value
    if value is not None:
        value = as_array(value, f"the value of site {name!r}", source)
    return (_observed if msg["is_observed"] else _latent)(msg, value, source)


def _observed(msg: Message, value: PyTree, source: str) -> PyTree:
    name, d = msg["name"], _with_padding(msg["fn"])
    obs = value if value.ndim else jnp.broadcast_to(value, d.shape())
    d = shapes.fit_to_observation(d, obs, name, source)
    emitted = Site(name, "sample", source, d, obs, scale=_scale(msg, d.batch_shape)).emit()
    if emitted.shape != value.shape:
        return value
    # Flags must stay flags, for `~` to mean the same.
    return emitted if jnp.issubdtype(emitted.dtype, jnp.inexact) else emitted.astype(value.dtype)


def _latent(msg: Message, value: PyTree, source: str) -> PyTree:
    # pp.condition may yet observe it, so its masks are padding too.
    name, d = msg["name"], _with_padding(msg["fn"]).expand_by(msg["kwargs"]["sample_shape"])
    if msg["kwargs"]["rng_key"] is not None:
        _refuse(
            f"the key of site {name!r}, from rng_key= or numpyro.handlers.seed",
            "Remove it. The key goes to the transformation, as in pp.trace(model)(key).",
        )
    if np.ndim(msg["scale"]):
        _refuse(
            f"an array as the scale of the latent {name!r}",
            "If it is data, pass it as obs=, even to predict. Otherwise, use numpyro.factor.",
        )
    has_jacobian = not (d.support.is_discrete or supports.is_whole_line(d.support))
    if has_jacobian and (mask := numpyro.get_mask()) is not None and mask is not True:
        _refuse(
            f"the mask of the constrained latent {name!r}: NumPyro's MCMC masks its Jacobian too",
            "If it is data, pass it as obs=, even to predict. To infer missing data, use pp.sample "
            "with mask=. For padding, leave the latent outside the mask. For a flat prior, use "
            "dist.ImproperUniform.",
        )
    if value is not None and value.shape != d.shape():
        raise shapes.shape_error(name, source, value.shape, d.shape())
    return Site(name, "sample", source, d, substitute=value, scale=msg["scale"]).emit()


def _scale(msg: Message, shape: tuple[int, ...]) -> jax.Array | None:
    if msg["scale"] is None:
        return None
    scale = as_array(msg["scale"], f"the scale of site {msg['name']!r}")
    if not shapes.broadcasts_to(scale.shape, shape):
        _refuse(
            f"a scale of shape {scale.shape} on site {msg['name']!r}, whose draws have shape "
            f"{shape}",
            "Give one weight for each draw. In a scan, apply each step's weights in the body.",
        )
    return scale


class _Padded(dist.MaskedDistribution):
    """A mask whose hidden entries keep their given values in the rest of the model, as in NumPyro.

    Under a `MaskedDistribution` itself, entries that later sites use would become latents.
    """


def _with_padding(d: dist.Distribution) -> dist.Distribution:
    if isinstance(d, dist.MaskedDistribution):
        return _Padded(_with_padding(d.base_dist), d._mask)
    if isinstance(d, parts.WRAPPERS):
        d = copy.copy(d)
        d.base_dist = _with_padding(d.base_dist)
    return d
