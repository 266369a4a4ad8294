"""Differentiable annealed importance sampling, as a weighted guide.

A draw starts from a Gaussian, with a standard normal momentum. It takes one leapfrog step on each
of a sequence of densities that lead from the Gaussian to the posterior, and part of its momentum is
refreshed after each. No step is accepted or rejected, so the draw is differentiable in the step
sizes and the schedule. Each step keeps volume, and the refreshment keeps the momentum's
distribution. So the log weight is the posterior's log density at the end, less the Gaussian's at
the start, plus the kinetic energy that the steps lost (Geffner and Domke 2021; Zhang et al. 2021).
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.stats import norm

import probprim as pp
from probprim import inference

# The most coordinates for which the first Gaussian has a full covariance, a round choice. Its cost
# grows with the square of the size. A diagonal one leaves the correlations to the annealing.
_LARGEST_DENSE = 300
# The most that a step may change an entry of the momentum, whose standard deviation is 1. The value
# is a judgement, and any bound keeps the weights unbiased. A looser one lets a rare draw in a steep
# tail run away, which would swamp the mean of the log weights. A tighter one clips useful steps.
_HARDEST_KICK = 3.0


def dais(num_steps: int) -> Any:
    """Returns a guide of unadjusted Hamiltonian steps (Geffner and Domke 2021; Zhang et al. 2021).

    The steps anneal from a Gaussian, which `vi` fits first, to the posterior. The exponential of a
    draw's weight is an unbiased estimate of the evidence, whatever has been learnt.

    >>> model = lambda: pp.sample("y", dist.Normal(pp.sample("x", dist.Normal())), obs=2.0)
    >>> fit = inference.vi(model, inference.dais(4), num_steps=1000)(jax.random.key(0))
    >>> round(float(fit.elbo), 1)
    -2.3
    """
    if isinstance(num_steps, bool) or num_steps not in range(1, 10_000):
        raise pp.ModelError(f"num_steps is {num_steps!r}.", remedy="Give an integer, at least 1.")
    return inference.weighted_guide(_anneal, functools.partial(_first_params, int(num_steps)))


def _first_params(num_steps: int, key: jax.Array, target: pp.Target) -> dict[str, Any]:
    """Fits the first Gaussian, and returns the parameters with which learning starts.

    `frame` holds that Gaussian's mean and its scale, a matrix or a vector, and is not learnt
    further.
    """
    is_dense = target.size <= _LARGEST_DENSE
    zeros = jnp.zeros(target.size)
    guide = inference.full_rank() if is_dense else inference.mean_field()
    # The annealing is there to mend what the Gaussian would be warned about.
    with warnings.catch_warnings(action="ignore", category=pp.InferenceWarning):
        base = inference.vi(target.model, guide, reparameterize=False, progress=False)(key).params
    return {
        "frame": (base.loc, base.scale_tril if is_dense else base.scale),
        "loc": zeros,
        "log_scale": zeros,
        "log_speeds": zeros,  # The inverse of the mass matrix, as a factor on each step.
        "step_logits": jnp.full(num_steps, -2.0),
        "persistence_logit": jnp.full((), 2.0),
        "schedule_logits": jnp.zeros(num_steps + 1),
    }


def _anneal(params: dict, key: jax.Array, target: pp.Target) -> tuple[jax.Array, jax.Array]:
    """Returns one annealed draw of the target's coordinates, and its log weight.

    The steps move z, the coordinates in which the first Gaussian is standard.
    """
    origin, root = lax.stop_gradient(params["frame"])
    loc, scale = params["loc"], jnp.exp(params["log_scale"])
    steps = jax.nn.sigmoid(params["step_logits"])[:, None] * jnp.exp(params["log_speeds"])
    powers = jnp.cumsum(jax.nn.softmax(params["schedule_logits"]))[:-1]
    gamma = jax.nn.sigmoid(params["persistence_logit"])

    def to_x(z: jax.Array) -> jax.Array:
        return origin + (root @ z if root.ndim == 2 else root * z)

    def bridge(z: jax.Array, power: jax.Array) -> jax.Array:
        log_base = norm.logpdf(z, loc, scale).sum()
        return power * target.log_density(to_x(z)) + (1 - power) * log_base

    def transition(state: tuple, setting: tuple) -> tuple[tuple, jax.Array]:
        z, v = state
        step, power, fresh = setting
        z += step / 2 * v
        kicked = v + jnp.clip(step * jax.grad(bridge)(z, power), -_HARDEST_KICK, _HARDEST_KICK)
        z += step / 2 * kicked
        return (z, gamma * kicked + jnp.sqrt(1 - gamma**2) * fresh), (v @ v - kicked @ kicked) / 2

    noise = jax.random.normal(key, (len(powers) + 2, target.size))
    (z, _), gains = lax.scan(
        transition, (loc + scale * noise[0], noise[1]), (steps, powers, noise[2:])
    )
    volume = jnp.log(jnp.abs(jnp.diagonal(root) if root.ndim == 2 else root) * scale).sum()
    log_base = norm.logpdf(noise[0]).sum() - volume
    log_weight = target.log_density(to_x(z)) + gains.sum() - log_base
    return to_x(z), jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight)  # The steps diverged.
