"""`Fit`: the result of every method that approximates the posterior."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import distributions as dist

import probprim as pp
from probprim._util import tables
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key
from probprim._util.labels import Labels, Learnt, labelled
from probprim._util.packaged import packaged
from probprim._util.quantities import Interval, as_dataframe, chosen, draw_axes
from probprim._util.summary import Summary
from probprim._util.tables import is_concrete

from ..initialization.coordinates import Coordinates
from ..initialization.other_modes import OtherMode
from ..runtime import arguments, executors
from ..runtime.arrays import read, take
from ..storage import archive, records
from ..storage.coordinates import PRESENT
from . import psis
from .exported import Exported, exported
from .fitted import Draws, Fitted, detached
from .inference_data import to_arviz
from .summary import summarize

# The draws behind a summary: as many as `mcmc` makes by default. The docstring of `Fit.summary`
# states the number.
_SUMMARY_DRAWS = 4000
# The fewest draws that `resample` chooses from. It is a round choice: with far fewer, the tail of
# the weights would be fitted poorly.
_FEWEST_PROPOSALS = 4000


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """An approximation to the posterior. It is a pytree, and can be the `init` of `mcmc`.

    Attributes:
        losses: Minus the objective at each step. Under `jit`, steps that were not needed are NaN.
        converged: Whether the method's own test of convergence passed.
        num_gradients: The gradients of the model that the fit took. It is NaN for an objective
            of your own that has no `num_draws`.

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
    _model: Any = None  # The user's, frozen. A fit from a file or a pickle may have none.
    _coordinates: Coordinates = field(default_factory=Coordinates)
    _angles: tuple[str, ...] = field(default=(), metadata={"static": True})
    _other_mode: OtherMode | None = None
    # Whether `model_params` are those that NumPyro's `param` declared.
    _are_declared: bool = field(default=False, metadata={"static": True})

    @property
    def reparameterization(self) -> str | None:
        """A line that says in which coordinates the approximation lies, or None for the model's."""
        return self._coordinates.line

    def __copy__(self) -> "Fit":
        return replace(self)

    def __deepcopy__(self, memo: dict) -> "Fit":
        """Copies the arrays, and shares the model's code, which never changes."""
        return jax.tree.map(lambda x: copy.deepcopy(x, memo), self)

    def __getstate__(self) -> dict[str, Any]:
        """Returns what is pickled, in which exported programs take the place of the model."""
        state = vars(replace(self))  # The copy has no cached values.
        if self._model is None:
            return state
        archive.require_untraced(self, "pickle")
        fitted = exported(self._fitted, self._model, np.ndim(self.elbo))
        return state | {"_fitted": fitted, "_model": None}

    def __repr__(self) -> str:
        if not is_concrete(self.elbo) or self.elbo.ndim:
            return f"Fit(of shape {getattr(self.elbo, 'shape', '?')})"
        facts = f"elbo={self.elbo:.2f}, khat={self.khat:.2f}, converged={self.converged}"
        return f"Fit({'; '.join(filter(None, [facts, self.reparameterization, *self._notes()]))})"

    def _repr_html_(self) -> str | None:
        if not is_concrete(self.elbo) or self.elbo.ndim:
            return None
        rows = [
            ["ELBO", f"{self.elbo:.2f}"],
            ["Pareto k-hat", f"{self.khat:.2f}"],
            ["converged", "yes" if self.converged else "no"],
            [
                "gradients",
                "unknown" if np.isnan(float(self.num_gradients)) else f"{self.num_gradients:,.0f}",
            ],
            ["coordinates", self.reparameterization or "the model's own"],
        ]
        caption = f"Fit of a model with the sites {tables.abridged(self._fitted.names)}"
        caption = "; ".join([caption, *self._notes()])
        return tables.as_html([["", "value"], *rows], caption, list(warnings_of(self)))

    @property
    def _labels(self) -> Labels:
        return self._fitted.labels if isinstance(self._fitted, Exported) else self._model.labels

    def _notes(self) -> Iterable[str]:
        """Returns the remarks about another mode, for a caption."""
        return self._other_mode.notes(self._fitted.names) if self._other_mode else ()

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
        """A custom guide's parameters, or else the approximation's own, over a `Target`'s `x`."""
        return self._fitted.params

    @property
    def model_params(self) -> Any:
        """What the `model_params` of `vi` became, or each `numpyro.param` by name, or None."""
        return self._fitted.model_params

    def sample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Returns independent draws of the latents and deterministic values, shaped (n, ...).

        They are in a dict, by name.
        """
        draws = self._fitted.sample(as_key(key), arguments.count("n", n))
        return labelled(draws.samples, self._labels, self._learnt)

    @functools.cached_property
    def _learnt(self) -> Learnt | None:
        """The declared parameters as one object, so that all a fit's draws have one structure."""
        return Learnt(self.model_params) if self._are_declared else None

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        """Returns the approximation's log density at one value of each latent."""
        return self._fitted.log_prob(values)

    def as_distribution(self) -> Any:
        """Returns the fit as a distribution of a dict of its latents, to be the next prior.

        It has `sample`, `log_prob` and `support`. It leaves out the latents that were summed out.
        """
        if self._model is None:
            raise usage_error(
                "a fit needs its model to become a distribution.", "Load it with like=."
            )
        target = getattr(self._fitted, "target", None)
        supports = _supports(self._model, take(self.sample(jax.random.key(0), 1), 0))
        if target is not None:
            supports = {x: y for x, y in supports.items() if x in target.untransported.slices}

        def draw(key: jax.Array) -> dict[str, Any]:
            samples = self._fitted.sample(key, 1).samples
            return take({name: samples[name] for name in supports}, 0)

        def score(values: dict[str, Any]) -> jax.Array:
            log_prob = self.log_prob(values)  # Outside the support, it is NaN.
            has_nan = jax.numpy.isnan(ravel_pytree(values)[0]).any()
            return jax.numpy.where(jax.numpy.isnan(log_prob) & ~has_nan, -np.inf, log_prob)

        return packaged(draw, score, supports, has_rsample=target is not None)

    def transport(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps standard normal noise to the fit, and returns `(x, log_det)`, for `Target.warp`.

        The map is a bijection, and `x` is that of `pp.unconstrain(model, discrete="sum")`. For a
        mixture or a custom guide, it is that of the Gaussian with the moments of the fit's draws.
        """
        if self._coordinates.version != PRESENT and self._model is not None:
            raise usage_error(
                "the fit was saved in coordinates that its model no longer has, so it is no "
                "bijection to the `x` of a target.",
                "Use its draws, or fit the model again.",
            )
        return self._fitted.transport(jax.numpy.asarray(z, float))

    def resample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Returns draws as `sample` does, corrected by Pareto-smoothed importance resampling.

        The draws are chosen, with repeats, from ten times as many. It helps if `khat` is under 0.7.
        """
        count = max(_FEWEST_PROPOSALS, 10 * arguments.count("n", n))
        draw_key, key = jax.random.split(as_key(key))
        places = executors.current(vectorised=True).call(
            _choose, (n,), key, self._fitted.log_weights(draw_key, count)
        )
        return take(self.sample(draw_key, count), places)

    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        interval: str = "central",
    ) -> Summary:
        """Returns means, standard deviations and quantiles of 4,000 draws, of `sites` or of all.

        It has the options of `Posterior.summary`, and raises an `InferenceWarning` for each reason
        not to trust the fit.
        """
        archive.require_untraced(self.elbo, "summary")
        shown = Interval(prob, interval)
        warn(*warnings_of(self))
        draws = jax.tree.map(lambda x: np.expand_dims(x, self.elbo.ndim), self._summary_draws())
        return summarize(
            chosen(draws.samples, self._fitted.names, sites),
            draws.active,
            self.elbo.ndim,
            labels=self._labels,
            interval=shown,
            independent=True,
        )

    def to_dataframe(self, sites: str | Sequence[str] | None = None) -> Any:
        """Returns a pandas DataFrame with a row for each of the draws of `summary`."""
        archive.require_untraced(self.elbo, "to_dataframe")
        samples, active = self._summary_draws()
        axes = dict(zip(draw_axes(self.elbo.ndim, "draw"), (*self.elbo.shape, _SUMMARY_DRAWS)))
        return as_dataframe(chosen(samples, self._fitted.names, sites), active, axes, self._labels)

    def _summary_draws(self) -> Draws:
        """Returns draws that are the same in every call, shaped (runs..., draw, ...)."""

        def draw(fitted: Fitted) -> Draws:
            return fitted.sample(jax.random.key(0), _SUMMARY_DRAWS)

        for _ in range(self.elbo.ndim):
            draw = jax.vmap(draw)
        return read(draw(self._fitted))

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
        groups: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns `sample(key, n)` as one chain, in the form of `Posterior.to_arviz`.

        It has that method's groups and options. By default the draws are those of `summary`. Their
        one statistic is `log_weight`: the model's log density less the approximation's.
        """
        if not is_concrete(self.elbo) or self.elbo.ndim:
            raise usage_error(
                "to_arviz() takes one fit, outside jit and vmap.",
                "Return it first. Of several, take one with jax.tree.map(lambda x: x[i], fits).",
            )
        key = jax.random.key(0) if key is None else as_key(key)
        n, fitted = arguments.count("n", n), self._fitted
        draws = (*fitted.sample(key, n), {"log_weight": fitted.log_weights(key, n)})
        samples, active, stats = take(read(draws), None)
        ordered = labelled(chosen(samples, fitted.names, None), self._labels)
        options = (dims, coords, log_likelihood, predictive, prior, groups)
        return to_arviz(self._model, ordered, active, stats, *options)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the parameters and diagnostics to one file, for `load`. The write is atomic."""
        archive.require_untraced(self, "save")
        fitted: Any = self._fitted.saved if isinstance(self._fitted, Exported) else self._fitted
        held = detached(fitted, self._model, not np.ndim(self.elbo))
        fields = {
            "approximation": None if held.is_custom else records.described(held.params),
            "guide_params": held.params if held.is_custom else None,
            "model_params": held.model_params,
            "losses": self.losses,
            "converged": self.converged,
            "if_unconverged": self._if_unconverged,
            "num_gradients": self.num_gradients,
            "quality": records.described(self._quality),
            "sites": list(held.names),
            "data": [list(pair) for pair in held.digests],
            "probe": held.probe,
            **self._coordinates.fields(),
            "angles": list(self._angles),
            "other_mode": records.described(self._other_mode),
        }
        archive.write(path, "fit", fields | ({"are_declared": True} if self._are_declared else {}))


def _supports(model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a constraint for each array of each latent. One that other latents move is `real`."""
    graph = pp.graph(model)()

    def note(site: pp.Site, key: Any, value: Any) -> tuple[Any, Any]:
        def own(part: Any, x: Any) -> Any:
            if not isinstance(part, dist.Distribution):
                return part.support
            support = getattr(part.support, "base_constraint", part.support)
            if graph.parents[site.name] and jax.tree.leaves(support):
                return support if support.is_discrete else dist.constraints.real
            return jax.tree.map(lambda end: jax.numpy.broadcast_to(end, x.shape), support)

        if value is None:
            return site.obs, None
        return value, jax.tree.map(own, site.dist, value, is_leaf=lambda x: hasattr(x, "log_prob"))

    latents = [name for name, x in graph.sites.items() if x.kind == "sample" and not x.observed]
    supports = pp.interpret(model, note)(None, {name: values[name] for name in latents})[1]
    return {str(name): supports[name] for name in latents}


def _choose(count: int, key: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Returns the places of `count` draws, chosen with repeats by their smoothed weights."""
    weights = jax.nn.softmax(psis.smooth(log_weights)[0])
    return jax.random.choice(key, len(weights), (count,), p=weights)


def warnings_of(fit: Fit) -> Iterator[str]:
    """Yields each reason not to trust a fit, with its remedy."""
    if not np.asarray(fit.converged).all():
        yield f"The fit has not converged. {fit._if_unconverged}"
    if not np.isfinite(np.asarray(fit.elbo)).all():
        yield (
            "The ELBO is not finite: some draws fall where the model has no density. Give the "
            "guide the model's supports, or use inference.mcmc."
        )
    if fit._other_mode:
        remedy = "Use inference.smc, which weighs the modes, or priors that rule one out."
        yield from fit._other_mode.warnings(fit._fitted.names, remedy)
    quality = jax.tree.map(np.ravel, jax.device_get(fit._quality))
    if quality.is_poor.any():
        i = quality.is_poor.argmax()
        yield (
            f"Pareto k-hat is {quality.khat[i]:.2f}, and importance weights leave "
            f"{quality.efficiency[i]:.0%} of the draws effective: the fit misses part of the "
            "posterior. Try a richer guide, such as flow(), or inference.mcmc."
        )
