"""`Fit`: the result of every method that approximates the posterior."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from probprim import InferenceWarning, Trace
from probprim._util.errors import usage_error

from .. import tables
from ..runtime import arguments
from . import psis
from .inference_data import to_arviz
from .summary import Summary, summarize

_SUMMARY_DRAWS = 4000
_FEWEST_PROPOSALS = 4000


class Draws(NamedTuple):
    samples: dict[str, Any]
    active: dict[str, Any]

    @staticmethod
    def of(run: Trace) -> "Draws":
        samples = run.values | run.deterministic
        return Draws(samples, {name: run.active[name] for name in samples})


class Fitted(Protocol):
    """An approximation together with its model: a pytree."""

    @property
    def params(self) -> Any: ...

    @property
    def model_params(self) -> Any: ...

    @property
    def names(self) -> Sequence[str]: ...

    def sample(self, key: jax.Array, count: int) -> Draws: ...

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        """log p - log q, for the draws that `sample` makes from the same key."""

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """An approximation to the posterior. It is a pytree, and can be the `init` of `mcmc`.

    Attributes:
        losses: Minus the objective at each step. Under `jit`, steps that were not needed are NaN.
        converged: Whether the method's own test of convergence passed.
        num_gradients: The gradients of the model that the fit took.

    >>> fit = inference.laplace(lambda: pp.sample("x", dist.Normal(3, 2)))(jax.random.key(0))
    >>> round(float(fit.log_prob({"x": 3.0})), 2)
    -1.61
    """

    losses: jax.Array
    converged: jax.Array
    num_gradients: jax.Array
    _quality: psis.Quality
    _fitted: Fitted
    _if_unconverged: str = field(metadata={"static": True})
    _model: Any = None  # The user's, frozen. A fit from a file may have none.

    def __repr__(self) -> str:
        if not tables.is_concrete(self.elbo) or self.elbo.ndim:
            return f"Fit(of shape {getattr(self.elbo, 'shape', '?')})"
        return f"Fit(elbo={self.elbo:.2f}, khat={self.khat:.2f}, converged={self.converged})"

    def _repr_html_(self) -> str | None:
        if not tables.is_concrete(self.elbo) or self.elbo.ndim:
            return None
        rows = [
            ["ELBO", f"{self.elbo:.2f}"],
            ["Pareto k-hat", f"{self.khat:.2f}"],
            ["converged", "yes" if self.converged else "no"],
            ["gradients", f"{int(self.num_gradients):,}"],
        ]
        caption = f"Fit of a model with the sites {tables.listed(self._fitted.names)}"
        return tables.as_html([["", "value"], *rows], caption, list(_doubts(self)))

    @property
    def elbo(self) -> jax.Array:
        """An estimate of the evidence lower bound of the final fit."""
        return self._quality.elbo

    @property
    def khat(self) -> jax.Array:
        """The Pareto shape of the fit's importance weights. Above 0.7 their tail is too heavy."""
        return self._quality.khat

    @property
    def params(self) -> Any:
        """Those of a custom guide. Otherwise the approximation's own, over the `Target`'s `x`."""
        return self._fitted.params

    @property
    def model_params(self) -> Any:
        """What the `model_params` of `vi` became, or None."""
        return self._fitted.model_params

    def sample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Independent draws of the latents and deterministic values, by name, shaped (n, ...)."""
        return self._fitted.sample(arguments.random_key(key), arguments.count("n", n)).samples

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        """The approximation's log density at one value of each latent."""
        return self._fitted.log_prob(values)

    def resample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Like `sample`, but corrected by Pareto-smoothed importance resampling.

        The draws are chosen, with repeats, from ten times as many. It helps if `khat` is under 0.7.
        """
        count = max(_FEWEST_PROPOSALS, 10 * arguments.count("n", n))
        draw_key, key = jax.random.split(arguments.random_key(key))
        places = _choose(key, self._fitted.log_weights(draw_key, count), n)
        return jax.tree.map(lambda x: x[places], self._fitted.sample(draw_key, count).samples)

    def summary(self) -> Summary:
        """The means, standard deviations and quantiles of 4,000 draws.

        It raises an `InferenceWarning` for each reason to doubt the fit.
        """
        review(self, stacklevel=3)

        def draw(fitted: Fitted) -> Draws:
            found = fitted.sample(jax.random.key(0), _SUMMARY_DRAWS)
            return jax.tree.map(lambda x: x[None], found)

        for _ in range(self.elbo.ndim):
            draw = jax.vmap(draw)
        samples, active = draw(self._fitted)
        ordered = {name: samples[name] for name in self._fitted.names if name in samples}
        return summarize(ordered, active, self.elbo.ndim, independent=True)

    def to_arviz(
        self,
        key: jax.Array | None = None,
        n: int = _SUMMARY_DRAWS,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool | Sequence[str] = True,
        predictive: jax.Array | None = None,
        prior: jax.Array | None = None,
    ) -> Any:
        """`sample(key, n)` as one chain, with the groups and options of `Posterior.to_arviz`.

        By default the draws are those of `summary`. Their one statistic is `log_weight`: the
        model's log density less the approximation's.
        """
        if not tables.is_concrete(self.elbo) or self.elbo.ndim:
            raise usage_error(
                "to_arviz() takes one fit, outside jit and vmap.",
                "Return it first. Of several, take one with jax.tree.map(lambda x: x[i], fits).",
            )
        key = jax.random.key(0) if key is None else arguments.random_key(key)
        n, fitted = arguments.count("n", n), self._fitted
        found = (*fitted.sample(key, n), {"log_weight": fitted.log_weights(key, n)})
        samples, active, stats = jax.tree.map(lambda x: np.asarray(x)[None], found)
        ordered = {name: samples[name] for name in fitted.names if name in samples}
        options = (dims, coords, log_likelihood, predictive, prior)
        return to_arviz(self._model, ordered, active, stats, *options)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the parameters and diagnostics to one file, for `load`. The write is atomic."""
        from ..variational import saving

        saving.save(self, path)


@functools.partial(jax.jit, static_argnums=2)
def _choose(key: jax.Array, log_weights: jax.Array, count: int) -> jax.Array:
    weights = jax.nn.softmax(psis.smooth(log_weights)[0])
    return jax.random.choice(key, len(weights), (count,), p=weights)


def review(fit: Fit, stacklevel: int) -> None:
    if isinstance(fit.elbo, jax.core.Tracer):
        raise usage_error(
            "summary() was called inside jit or vmap.", "Return the fit, then call it."
        )
    for doubt in _doubts(fit):
        warnings.warn(doubt, InferenceWarning, stacklevel=stacklevel)


def _doubts(fit: Fit) -> Iterator[str]:
    if not np.all(fit.converged):
        yield f"The fit has not converged. {fit._if_unconverged}"
    if not np.isfinite(fit.elbo).all():
        yield (
            "The ELBO is not finite: some draws fall where the model has no density. Give the "
            "guide the model's supports, or use inference.mcmc."
        )
    quality = jax.tree.map(np.ravel, jax.device_get(fit._quality))
    for i in np.flatnonzero(quality.is_poor)[:1]:
        yield (
            f"Pareto k-hat is {quality.khat[i]:.2f}, and importance weights leave "
            f"{quality.efficiency[i]:.0%} of the draws effective: the fit misses part of the "
            "posterior. Try a richer guide, such as flow(), a non-centred model, or inference.mcmc."
        )
