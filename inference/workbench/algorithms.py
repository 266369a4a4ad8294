"""What counts as an algorithm, and how draws are read from whatever it returns."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from scipy import special

from probprim._util.errors import usage_error

from ..kernels.kernel import Kernel
from ..results import convergence
from ..results.posterior import Posterior
from ..sampling.mcmc import mcmc

Algorithm = Callable[[Callable], Callable] | Kernel


def as_algorithm(algorithm: Any, **for_kernel: Any) -> Callable[[Callable], Callable]:
    """Returns a function of a model. A `Kernel` becomes `mcmc` with the options `for_kernel`."""
    if isinstance(algorithm, Kernel):
        return functools.partial(mcmc, kernel=algorithm, progress=False, **for_kernel)
    if not callable(algorithm):
        raise usage_error(
            f"the algorithm is {algorithm!r:.80}.",
            "Pass a Kernel, or a function of the model, such as inference.vi or "
            "lambda model: inference.smc(model, num_particles=1000).",
        )
    return algorithm


def has_chains(result: Any) -> bool:
    """Returns whether a result's draws have the two leading axes (chain, draw)."""
    return isinstance(result, Posterior) or getattr(result, "chains", None) is True


def effective_size(result: Any, names: Collection[str], log_weights: Any) -> float:
    """Returns the ESS of the weights, or else the least bulk ESS of the chains, or else NaN."""
    if log_weights is not None:
        return float(1 / (special.softmax(np.asarray(log_weights, float)) ** 2).sum())
    if not has_chains(result):
        return np.nan
    leaves = map(np.asarray, jax.tree.leaves([result.samples[name] for name in names]))
    rows = np.concatenate([x.reshape(*x.shape[:2], -1) for x in leaves], -1, dtype=float)
    if rows.shape[1] < convergence.MIN_DRAWS:
        return np.nan
    with np.errstate(all="ignore"):
        return float(convergence.r_hat_and_bulk_ess(np.moveaxis(rows, -1, 0))[1].min())


def samples_of(result: Any, key: jax.Array, count: int) -> Any:
    """Returns a result's own dict of draws. An approximation is asked for `count` of them."""
    samples = getattr(result, "samples", result)
    return samples.sample(key, count) if callable(getattr(samples, "sample", None)) else samples


def draws_of(
    result: Any, names: Collection[str] | None, key: jax.Array, count: int
) -> tuple[dict[str, Any], Any]:
    """Returns the named sites' draws along one axis, and their log weights or None.

    An approximation is asked for `count` draws. Any other result gives all that it has.
    """
    samples = samples_of(result, key, count)
    if not isinstance(samples, Mapping):
        raise usage_error(
            f"the algorithm returned {result!r:.80}.",
            "Return a dict of draws by site name, or an object with one as .samples.",
        )
    if lacking := [name for name in names or () if name not in samples]:
        raise usage_error(
            f"the algorithm returned no draws of {lacking[0]!r}.",
            f"It returned: {', '.join(samples) or 'nothing'}.",
        )
    chosen = {name: samples[name] for name in (samples if names is None else names)}
    if has_chains(result):
        chosen = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), chosen)
    return chosen, getattr(result, "log_weights", None)
