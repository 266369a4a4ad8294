"""A fit as a bijection from standard normal noise to a `Target`'s `x`, for `Fit.transport`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.tables import is_concrete

from ..initialization.approximations import FullRank, LowRank, MeanField, log_standard_normal
from ..initialization.modes import DENSE_LIMIT, triangular
from ..results.fitted import Fitted

# The draws whose moments `matched_gaussian` takes. It is a round choice, and must be well above
# `DENSE_LIMIT`, or the dense covariance would be nearly singular.
_NUM_DRAWS = 4000


def as_noise(z: jax.Array, size: int) -> jax.Array:
    """Returns `z`, or raises unless it is one vector of this size."""
    if z.shape != (size,):
        remedy = f"Give one vector of shape ({size},). For several, use jax.vmap."
        raise usage_error(f"Fit.transport was given the shape {z.shape}.", remedy)
    return z


def bijection(q: Any, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `(x, log_det)`, for an approximation with one number of noise for each coordinate."""
    x, log_q = q.draw(as_noise(z, q.noise_size)[None])
    return x[0], log_standard_normal(z) - log_q[0]


def of_low_rank(q: LowRank) -> Callable:
    """Returns the bijection that applies the symmetric root of the covariance, in `q`'s scales."""
    with at_once(q):
        basis, values, _ = jnp.linalg.svd(q.factor / q.scale[:, None], full_matrices=False)
        stretches = jnp.sqrt(1 + values**2)
        log_det = jnp.log(stretches).sum() + jnp.log(q.scale).sum()
    return lambda z: (q.loc + q.scale * (z + basis @ ((stretches - 1) * (z @ basis))), log_det)


def matched_gaussian(fitted: Fitted, target: pp.Target) -> Callable:
    """Returns the bijection of the Gaussian with a fit's moments, for a fit that has none."""
    with at_once(fitted):
        samples = fitted.sample(jax.random.key(0), _NUM_DRAWS).samples
        fills = jax.random.normal(jax.random.key(1), (_NUM_DRAWS, target.size))
        if target.angles:
            keys = jax.random.split(jax.random.key(2), _NUM_DRAWS)
            fills = jax.vmap(target.sample_prior)(keys, fills)
        latents = {name: samples[name] for name in target.slices}
        x = jax.vmap(lambda values, fill: target.unconstrain(values, fill=fill))(latents, fills)
        loc = x.mean(0)
        if target.size > DENSE_LIMIT:
            return functools.partial(bijection, MeanField(loc, x.std(0)))
        return functools.partial(
            bijection, FullRank(loc, triangular((x - loc).T / _NUM_DRAWS**0.5))
        )


def at_once(tree: Any) -> contextlib.AbstractContextManager:
    """Returns a context that keeps one-time work on `tree` out of a trace, which repeats it."""
    is_known = all(map(is_concrete, jax.tree.leaves(tree)))
    return jax.core.eval_context() if is_known else contextlib.nullcontext()
