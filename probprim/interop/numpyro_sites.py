"""Makes NumPyro's `sample` statement one of our sites."""

import copy
import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .._util.errors import usage_error
from .._util.stack import user_source
from ..core.language import deterministic
from ..core.site import Site
from ..data.arrays import as_array
from ..distributions import parts, shapes, supports
from ..jaxpr.layout import PyTree
from .numpyro_control_flow import Message, value_at_this_step

# The supports that are bounded, though they are no intervals.
_BOUNDED = (constraints.simplex, constraints.corr_cholesky, constraints.corr_matrix)


def refuse(what: str, remedy: str) -> NoReturn:
    raise usage_error(f"from_numpyro cannot carry over {what}.", remedy)


def sample(msg: Message, name: str, is_unused: jax.Array | None) -> PyTree:
    """Makes the factor, observation or latent that a `sample` message means, and returns its value.

    `is_unused` flags the draws of a latent that `obs_mask` is going to replace by data.
    """
    d, source = msg["fn"], user_source()
    shapes.check_distribution(d, name, source)
    value, is_known = value_at_this_step(msg)
    if isinstance(parts.unwrapped(d), dist.Unit):  # How NumPyro writes a factor.
        weight = d.log_prob(value)
        Site(name, "factor", source, obs=weight, scale=_scale(msg, weight.shape)).emit()
        return value
    if value is not None:
        value = as_array(value, f"the value of site {name!r}", source)
    if is_known is not None:
        return _forecast(msg, name, value, is_known, source)
    if msg["is_observed"]:
        return _observed(msg, name, value, source)
    return _latent(msg, name, value, source, is_unused)


def _forecast(msg: Message, name: str, data: jax.Array, is_known: jax.Array, source: str) -> PyTree:
    """Returns the `data` at a step of a scan where `is_known`, and past their end a new draw.

    It makes the same sites as `obs_mask` does.
    """
    _observed(msg | {"fn": msg["fn"].mask(is_known)}, f"{name}_observed", data, source)
    drawn = _latent(msg, f"{name}_unobserved", None, source, is_known)
    return deterministic(name, jnp.where(is_known, data, drawn))


def _observed(msg: Message, name: str, value: PyTree, source: str) -> PyTree:
    """Makes an observed site, and returns its value in the shape that the model gave."""
    d = _with_padding(msg["fn"])
    obs = value if value.ndim else jnp.broadcast_to(value, d.shape())
    num_added = len(d.shape()) - obs.ndim
    if num_added > 0 and math.prod(d.batch_shape[:num_added]) == 1:
        obs = obs.reshape((1,) * num_added + obs.shape)
    d = shapes.fit_to_observation(d, obs, name, source)
    emitted = Site(name, "sample", source, d, obs, scale=_scale(msg, d.batch_shape)).emit()
    if emitted.size != value.size:
        return value
    emitted = emitted.reshape(value.shape)
    # Flags must stay flags, for `~` to mean the same.
    return emitted if jnp.issubdtype(emitted.dtype, jnp.inexact) else emitted.astype(value.dtype)


def _latent(
    msg: Message, name: str, value: PyTree, source: str, is_unused: jax.Array | None
) -> PyTree:
    """Makes a latent site, and returns its value.

    `value` is what one of NumPyro's handlers has substituted for the draw, or None. `is_unused`
    flags the draws that data will replace, or is None if there are no such data.
    """
    # pp.condition may yet observe it, so its masks are padding too.
    d = _with_padding(msg["fn"]).expand_by(msg["kwargs"]["sample_shape"])
    if msg["kwargs"]["rng_key"] is not None:
        refuse(
            f"the key of site {name!r}, from rng_key= or numpyro.handlers.seed",
            "Remove it. The key goes to the transformation, as in pp.trace(model)(key).",
        )
    if np.ndim(msg["scale"]):
        refuse(
            f"an array as the scale of the latent {name!r}",
            "If it is data, pass it as obs=, even to predict. Otherwise, use numpyro.factor.",
        )
    if is_unused is None and np.ndim(numpyro.get_mask()) and _runs_away_if_masked(d.support):
        refuse(
            f"the mask of the constrained latent {name!r}, whose masked draws would grow for ever",
            "If it is data, pass it as obs=, even to predict, with obs_mask= for its gaps. For "
            "padding, leave the latent outside the mask.",
        )
    if value is not None and value.shape != d.shape():
        raise shapes.shape_error(name, source, value.shape, d.shape())
    needed = None if is_unused is None else jnp.broadcast_to(~is_unused, d.batch_shape)
    return Site(
        name, "sample", source, d, substitute=value, _needed=needed, scale=msg["scale"]
    ).emit()


def _runs_away_if_masked(support: constraints.Constraint) -> bool:
    """Returns whether a latent with this support, and no density, would drift away for ever.

    On a half-line, a flat density grows exponentially in the unconstrained coordinate.
    """
    entry = supports.elementwise(support)
    is_interval = hasattr(entry, "lower_bound") and hasattr(entry, "upper_bound")
    is_bounded = is_interval or any(entry is one for one in _BOUNDED)
    return not (is_bounded or support.is_discrete or supports.is_whole_line(support))


def _scale(msg: Message, shape: tuple[int, ...]) -> jax.Array | None:
    """Returns the message's scale, if any, as an array that must broadcast to `shape`."""
    if msg["scale"] is None:
        return None
    scale = as_array(msg["scale"], f"the scale of site {msg['name']!r}")
    if not shapes.broadcasts_to(scale.shape, shape):
        refuse(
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
    """Returns the distribution with each of its masks as a `_Padded`."""
    if isinstance(d, dist.MaskedDistribution):
        return _Padded(_with_padding(d.base_dist), d._mask)
    if isinstance(d, parts.WRAPPERS):
        d = copy.copy(d)
        d.base_dist = _with_padding(d.base_dist)
    return d
