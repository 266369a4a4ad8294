"""Batch and match: a Gaussian fitted to the density's gradients (Cai et al. 2024).

Each step draws a batch from the present Gaussian. It then moves to the Gaussian whose gradients
best match the density's at those draws, with a penalty for moving far. That Gaussian has a closed
form, so there is no learning rate. The penalty grows from step to step, which averages out the
batches' noise. A Gaussian posterior matches at every point, and so is a fixed point.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from probprim import Target
from probprim._util.memory import map_in_batches

from ..initialization import modes
from ..initialization.approximations import FullRank
from ..results.fit import Fit
from ..runtime import arguments, noise
from ..runtime.arrays import select
from . import approximating
from .fitted import call

# A run has converged if its second half moved no mean by this many standard deviations, and changed
# no log scale by this much. It is a judgement: a lower one would take the batches' noise for drift,
# and a higher one would pass a fit that is still moving.
_TOLERANCE = 0.15


def batch_and_match(
    model: Callable, *, num_steps: int = 200, num_draws: int = 32, check: bool = True
) -> Callable[..., Fit]:
    """Returns a function `(key, *args)` that runs batch and match (Cai et al. 2024).

    It starts from Laplace's fit, and minimises a divergence between gradients, not the ELBO. A step
    costs the dimension cubed.

    >>> model = lambda: pp.sample("x", dist.LogNormal(3, 2))
    >>> round(float(inference.batch_and_match(model)(jax.random.key(0)).params.loc[0]), 2)
    3.0
    """
    sizes = (
        arguments.count("num_steps", num_steps, least=2),
        arguments.count("num_draws", num_draws, least=2),
    )

    def fit(target: Target, seed: jax.Array) -> approximating.Outcome:
        run = functools.partial(call, _run, sizes, target, seed)
        return approximating.from_either_start(
            run, target, approximating.find_mode(target, seed, True), seed
        )

    return approximating.method(
        model, check, fit, "Raise num_steps or num_draws, or use inference.vi."
    )


def match(z: jax.Array, gradients: jax.Array, strength: Any) -> FullRank:
    """Returns the Gaussian that follows N(0, I), from its draws `z` and the gradients there.

    Both are shaped (draw, coordinate). The higher the `strength`, the further the Gaussian moves.
    """
    share = strength / (1 + strength)
    z_mean, g_mean = z.mean(0), gradients.mean(0)

    def root(rows: jax.Array, mean: jax.Array) -> jax.Array:
        return jnp.vstack([jnp.sqrt(strength / len(rows)) * (rows - mean), jnp.sqrt(share) * mean])

    # The new covariance S solves S U S + S = V. Both U and V are kept as their square roots.
    v_root = modes.triangular(jnp.vstack([jnp.eye(z.shape[1]), root(z, z_mean)]).T)
    _, sizes, directions = jnp.linalg.svd(root(gradients, g_mean) @ v_root)
    sizes = jnp.zeros(z.shape[1]).at[: len(sizes)].set(sizes)
    tril = modes.triangular(v_root @ directions.T * jnp.sqrt(2 / (1 + jnp.hypot(1, 2 * sizes))))
    return FullRank(share * (tril @ (g_mean @ tril) + z_mean), tril)


def _run(
    num_steps: int, num_draws: int, target: Target, seed: jax.Array, mode: modes.Mode
) -> approximating.Outcome:
    """Makes all the steps, from the mode's dense Gaussian."""

    def step(carry: tuple[FullRank, FullRank], number: jax.Array) -> Any:
        q, halfway = carry
        z = noise.normal_rows(noise.nth(noise.derive(seed, 1), number), num_draws, target.size)
        x, log_q = q.draw(z)
        log_p, gradients = map_in_batches(jax.value_and_grad(target.log_density), x)
        # The update is affine invariant, so it is made where q is standard, and well conditioned.
        new = q.after(match(z, gradients @ q.scale_tril, num_draws * target.size / (number + 1.0)))
        q = select(jnp.isfinite(new.loc).all() & jnp.isfinite(new.scale_tril).all(), new, q)
        return (q, select(number < num_steps // 2, q, halfway)), (log_q - log_p).mean()

    (q, halfway), losses = jax.lax.scan(step, (mode.dense, mode.dense), jnp.arange(num_steps))
    sds, earlier_sds = (jnp.linalg.norm(one.scale_tril, axis=1) for one in (q, halfway))
    change = jnp.maximum(jnp.abs(q.loc - halfway.loc) / sds, jnp.abs(jnp.log(sds / earlier_sds)))
    converged = (change.max() < _TOLERANCE) & jnp.isfinite(losses[-1])
    return approximating.Outcome(q, losses, converged, jnp.int32(num_steps * num_draws))
