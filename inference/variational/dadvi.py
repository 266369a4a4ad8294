"""Deterministic ADVI, with covariances by linear response (Giordano, Ingram and Broderick 2024).

With its draws fixed, the ELBO of a mean-field guide is an ordinary function, which L-BFGS can
maximise. That guide understates the spread. But a posterior's covariance is also the derivative of
its mean under a linear tilt of the log density, and the ELBO's Hessian gives that derivative.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from probprim import Target
from probprim._util.memory import map_in_batches

from ..initialization import modes
from ..initialization.approximations import FullRank
from ..results.fit import Fit
from ..runtime import arguments, noise
from . import approximating
from .fitted import call


def dadvi(model: Callable, *, num_draws: int = 30, check: bool = True) -> Callable[..., Fit]:
    """Returns a function `(key, *args)` that runs DADVI (Giordano, Ingram and Broderick 2024).

    The `Fit` is the Gaussian with its means and linear-response covariance, which is exact for a
    Gaussian posterior. It warns if the fixed draws leave a mean uncertain by half its sd.

    >>> fit = inference.dadvi(lambda: pp.sample("x", dist.Normal(3, 2)))(jax.random.key(0))
    >>> round(float(fit.params.scale_tril[0, 0]), 2)
    2.0
    """
    num_draws = arguments.count("num_draws", num_draws, least=2)

    def fit(target: Target, seed: jax.Array) -> approximating.Outcome:
        run = functools.partial(call, _run, (num_draws,), target, seed)
        return approximating.from_either_start(
            run, target, approximating.find_mode(target, seed, True), seed
        )

    return approximating.method(model, check, fit, "Raise num_draws, or use inference.vi.")


def _run(
    num_draws: int, target: Target, seed: jax.Array, mode: modes.Mode
) -> approximating.Outcome:
    """Maximises the ELBO on fixed draws. The parameters are the means, then the log scales."""
    size = target.size
    fixed = noise.normal_rows(noise.derive(seed, 1), num_draws, size)

    def draw(params: jax.Array, z: jax.Array) -> jax.Array:
        # The mean moves in whitened coordinates, which changes the path but not the optimum.
        loc = mode.dense.loc + mode.dense.scale_tril @ params[:size]
        return loc + mode.diagonal.scale * jnp.exp(params[size:]) * z

    def term(params: jax.Array, z: jax.Array) -> jax.Array:
        return target.log_density(draw(params, z)) + params[size:].sum()

    def objective(params: jax.Array) -> jax.Array:
        return map_in_batches(functools.partial(term, params), fixed).mean()

    optimum = modes.maximize(objective, jnp.zeros(2 * size))
    params = optimum.point.position
    tril = jnp.linalg.cholesky(-modes.hessian(objective, params))
    # With H = LLᵀ and J the derivative of the mean over the same draws, the covariance is JH⁻¹Jᵀ.
    mean = functools.partial(draw, z=fixed.mean(0))
    root = solve_triangular(tril, jax.jacfwd(mean)(params).T, lower=True).T
    slopes = map_in_batches(functools.partial(jax.grad(term), params), fixed)
    shifts = root @ solve_triangular(tril, slopes.T, lower=True)  # Each draw's pull on each mean.
    sds = jnp.linalg.norm(root, axis=1)
    # The draws must fix each mean to half its sd, and the optimum lie within a tenth of one.
    is_sure = shifts.std(1) / num_draws**0.5 < 0.5 * sds
    converged = (is_sure & (jnp.abs(shifts.mean(1)) < 0.1 * sds)).all()
    plain = jnp.diag(mode.diagonal.scale * jnp.exp(params[size:]))
    scale_tril = jnp.where(jnp.isfinite(root).all(), modes.triangular(root), plain)
    count = num_draws * (optimum.num_gradients + 4 * size + 1)
    return approximating.Outcome(
        FullRank(mean(params), scale_tril), -optimum.point.log_density[None], converged, count
    )
