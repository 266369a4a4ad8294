"""The evidence from a posterior's draws, by bridge sampling.

For an unnormalised density p, a normalised q and any function h, the integral of p is E_q[p h] /
E_p[q h]. The best h depends on that integral, so the estimate is iterated to a fixed point (Meng
and Wong 1996). Here q is a Gaussian. It is fitted to other draws than those in the estimate, since
using the same ones would bias it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from scipy import special, stats
from scipy.linalg import solve_triangular

import probprim as pp
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key

from ..particles import prior
from ..results import convergence
from ..results.posterior import Posterior, brief_summary, warnings_of
from ..runtime import executors, machine
from ..runtime.precompute import precomputed
from .joint import require_host

# The fewest draws to which the Gaussian is fitted, however few the dimensions. It is a round
# choice: fewer give a poor Gaussian and an unreliable error, and more would refuse usable runs.
_FEWEST_DRAWS = 100
# The iteration ends after so many rounds, or when the log evidence changes by less than the
# tolerance. Both are round choices, meant to leave far less error than the draws do.
_MOST_ITERATIONS, _TOLERANCE = 1000, 1e-10
# An error in the log evidence of this much, about a fifth of the evidence, gets a warning. It is a
# judgement: a lower value warns of usable estimates, and a higher one trusts a poor overlap.
_LARGEST_ERROR = 0.2


class Evidence(NamedTuple):
    """The log of the marginal likelihood, and the standard deviation of that estimate."""

    log_evidence: float
    error: float


def evidence(posterior: Posterior) -> Callable[[jax.Array], Evidence]:
    """Returns bridge sampling (Meng and Wong 1996), as a function `(key)` that gives the evidence.

    A Gaussian is fitted to the first half of each chain, and bridged to the second half. Both are
    reflected through its mean, which removes the posterior's skew (Meng and Schilling 2002). The
    priors must be proper, and a mode that the chains missed is missed here too.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> posterior = inference.mcmc(model)(jax.random.key(0), 2.0)
    >>> round(inference.evidence(posterior)(jax.random.key(1)).log_evidence, 2)
    -2.27
    """
    require_host("evidence")
    model = _model_of(posterior)
    pp.graph(prior.drawable(model.as_written, "evidence"))()
    target = pp.unconstrain(model, discrete="sum", angles=())()  # Draws fix no other coordinates.
    if lacking := [name for name in target.slices if name not in posterior.samples]:
        raise usage_error(
            f"the draws of {lacking[0]!r} were not kept.", "Name every latent in keep=."
        )
    latents = {name: posterior.samples[name] for name in target.slices}
    shape = posterior.stats["step_size"].shape
    if shape[0] * (shape[1] // 2) < max(_FEWEST_DRAWS, 4 * target.size) or shape[1] < 2:
        raise usage_error(
            f"{math.prod(shape):,} draws are too few for {target.size:,} dimensions.",
            "Raise num_samples, or go on with inference.resume.",
        )

    def run(key: jax.Array, /) -> Evidence:
        executor = executors.current(vectorised=True)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
        with machine.settings():
            ready = precomputed(target, vectorised=True)[1]()
            fill = rng.standard_normal((*shape, target.size))
            positions = np.asarray(executor.call(_positions, (), target, latents, fill), float)
            first, second = np.split(positions, [shape[1] // 2], axis=1)
            mean, tril = _gaussian(first.reshape(-1, target.size))
            offsets = (second - mean).reshape(-1, target.size)
            white = np.stack(
                [
                    solve_triangular(tril, offsets.T, lower=True).T,
                    rng.standard_normal(offsets.shape),
                ]
            )
            points = mean + np.stack([white, -white]) @ tril.T
            log_p = np.asarray(executor.call(_log_densities, (), ready, points), float)
        log_q = stats.norm.logpdf(white).sum(-1) - np.log(np.diag(tril)).sum()
        log_p = special.logsumexp(np.where(np.isnan(log_p), -np.inf, log_p), 0) - np.log(2)
        of_posterior, of_gaussian = log_p - log_q
        result = _bridge(of_posterior.reshape(shape[0], -1), of_gaussian)
        warn(*_warnings(result, posterior))
        return result

    return run


def _model_of(posterior: Posterior) -> Any:
    if not isinstance(posterior, Posterior) or np.ndim(posterior.num_gradients):
        raise usage_error(
            f"evidence was given {posterior!r:.80}.",
            "Pass the Posterior of one run of inference.mcmc. Particles have .log_evidence.",
        )
    if posterior.state.model is None:
        raise usage_error(
            "this run was loaded without its model and data.",
            "Load it with like=functools.partial(model, *args).",
        )
    return posterior.state.model


def _positions(target: pp.Target, latents: dict[str, Any], fill: jax.Array) -> jax.Array:
    """Returns the `x` of each draw, shaped (chain, draw, coordinate).

    Coordinates that the draws do not decide are standard normal, as `fill` is.
    """

    def one(values: dict[str, Any], normal: jax.Array) -> jax.Array:
        return target.unconstrain(values, fill=normal)

    return lax.map(lambda chain: jax.vmap(one)(*chain), (latents, fill))


def _log_densities(target: pp.Target, points: jax.Array) -> jax.Array:
    return lax.map(target.log_density, points.reshape(-1, target.size)).reshape(points.shape[:-1])


def _gaussian(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean of the rows of `draws`, and the Cholesky factor of their covariance."""
    if not np.isfinite(draws).all() or not draws.std(0).all():
        raise usage_error(
            "some draws lie on the edge of their support, or never moved.",
            'Look at the summary, or call jax.config.update("jax_enable_x64", True) and fit again.',
        )
    return draws.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(draws.T)))


def _bridge(of_posterior: np.ndarray, of_gaussian: np.ndarray) -> Evidence:
    """Iterates the bridge estimate to its fixed point, and returns it with its error.

    The arguments are the log of p / q at the posterior's draws, shaped (chain, draw), and at the
    Gaussian's draws.
    """
    size = _effective_size(of_posterior)
    log_shares = np.log([size, len(of_gaussian)]) - np.log(size + len(of_gaussian))
    log_z = np.median(of_posterior)
    for _ in range(_MOST_ITERATIONS):
        mixture = [
            np.logaddexp(log_shares[0] + x - log_z, log_shares[1])
            for x in (of_gaussian, of_posterior)
        ]
        above, below = np.exp(of_gaussian - log_z - mixture[0]), np.exp(-mixture[1])
        with np.errstate(divide="ignore"):
            log_z += (change := np.log(above.mean() / below.mean()))
        if not _TOLERANCE < abs(change) < np.inf:
            break
    variance = stats.variation(above) ** 2 / above.size
    variance += stats.variation(below, None) ** 2 / _effective_size(below)
    return Evidence(float(log_z), float(np.sqrt(np.log1p(variance))))


def _effective_size(draws: np.ndarray) -> float:
    """Returns the ESS of the mean of `draws`, which are shaped (chain, draw).

    Chains that are constant, or too short for an estimate, are worth one draw each.
    """
    if draws.shape[1] < convergence.MIN_DRAWS or not draws.std():
        return len(draws)
    return float(min(draws.var() / convergence.mcse_mean(draws[None])[0] ** 2, draws.size))


def _warnings(result: Evidence, posterior: Posterior) -> Iterator[str]:
    if not result.error < _LARGEST_ERROR:
        yield (
            f"The error of the log evidence is {result.error:.2g}, and may be larger: a Gaussian "
            "overlaps this posterior little. Use more draws, a non-centred model, or inference.smc."
        )
    if first := next(warnings_of(posterior, brief_summary(posterior)), None):
        yield f"The evidence is only as good as the draws. {first}"
