"""K-fold cross-validation, by refits in which each fold of one site's observations is masked."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from scipy import special

import probprim as pp
from probprim._util.declared import supplied
from probprim._util.errors import warn
from probprim._util.keys import as_key
from probprim._util.labels import learnt_of, unlabelled
from probprim._util.points import Points

from ..kernels.nuts import nuts
from ..results.grouping import Groups, groups_of
from ..results.pointwise import Pointwise, pointwise
from ..runtime import arguments
from ..runtime.arrays import along, read, take
from ..runtime.progress import Progress
from .algorithms import Algorithm, as_algorithm, draws_of, samples_of
from .joint import require_host

# An observation whose predictive density rests on fewer effective draws gets a warning. It is a
# judgement: a higher value warns of mild outliers, and a lower one misses a biased estimate.
_FEWEST_EFFECTIVE = 10
# The draws that are taken from an approximation. It is a round choice: fewer make the densities
# noisy, and more cost memory for every observation.
_DRAWS_OF_A_FIT = 4000


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The report of `cross_validate`.

    Attributes:
        pointwise: Each observation's log predictive density when its fold was held out. It is NaN
            where the site was masked already, or inactive.
        folds: The fold of each observation, or -1 where it has none.
    """

    pointwise: np.ndarray
    folds: np.ndarray
    _site: str
    _in_sample: float  # The log predictive density of a fit to all the data.
    _num_draws: int
    _has_warnings: bool

    @property
    def elpd(self) -> float:
        """The expected log predictive density: the sum over the observations."""
        return float(self._points.sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd`, as if the observations were independent."""
        return float(self._points.std() * self._points.size**0.5)

    def __repr__(self) -> str:
        facts = f"elpd={self.elpd:.2f}, se={self.se:.2f}, folds={self.folds.max() + 1}"
        return f"CrossValidation({self._site!r}, {facts})"

    def to_arviz(self) -> Any:
        """Returns an `ELPDData`, for `arviz.compare`."""
        import arviz
        import xarray

        points = xarray.DataArray(self._points, dims=f"{self._site.replace('/', '.')}_dim_0")
        complexity = self._in_sample - self.elpd
        sizes = {"n_samples": self._num_draws, "n_data_points": points.size}
        if arviz.__version__.startswith("0."):
            first = {"elpd_loo": self.elpd, "se": self.se, "p_loo": complexity}
            rest = {"warning": self._has_warnings, "loo_i": points, "scale": "log"}
            return arviz.ELPDData(first | sizes | rest)
        from arviz_stats.utils import ELPDDataLOOKFold

        return ELPDDataLOOKFold(
            elpd=self.elpd,
            se=self.se,
            p=complexity,
            scale="log",
            warning=self._has_warnings,
            good_k=None,
            elpd_i=points,
            n_folds=int(self.folds.max()) + 1,
            **sizes,
        )

    @property
    def _points(self) -> np.ndarray:
        return self.pointwise[self.folds >= 0]


def cross_validate(
    model: Callable,
    site: str,
    *,
    folds: int = 10,
    groups: Any = None,
    algorithm: Algorithm | None = None,
    progress: bool | None = None,
) -> Callable[..., CrossValidation]:
    """Returns cross-validation (Vehtari, Gelman and Gabry 2017), as a function `(key, *args)`.

    The observations of `site` are dealt at random into folds, and the model is fitted with each
    fold masked in turn. The same key deals the same folds, so use one key for the models that you
    compare. The report has `.elpd`, `.se`, `.pointwise`, `.folds` and `.to_arviz()`.

    Args:
        folds: The number of folds. If there are fewer observations or groups, each is a fold.
        groups: A label for each observation, or for each along the first axis. Those with the same
            label are held out together, which tests predictions for a new group. A column of the
            table, or a Series with its row labels, follows the rows if the model sorts them.
        algorithm: A `Kernel`, by default `nuts()`; or a function such as `inference.vi`.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> round(inference.cross_validate(model, "y")(jax.random.key(0), [0.0, 1.0]).elpd)
    -3
    """
    num_folds, freeze = arguments.count("folds", folds, least=2), pp.freeze(model)
    method = as_algorithm(nuts() if algorithm is None else algorithm)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> CrossValidation:
        require_host("cross_validate")
        fold_key, fit_key = jax.random.split(as_key(key))
        whole = freeze(*args, **kwargs).as_written
        nodes = pp.graph(whole)().sites
        _require_site(nodes, site, pp.graph(model)(*args, **kwargs).sites)
        latents = [name for name, x in nodes.items() if x.kind == "sample" and not x.observed]
        messages: list[str] = []

        def scores(one: Callable, number: int, held_out: dict) -> tuple[Pointwise, Any]:
            """Fits the model `one`. Returns the site's pointwise terms, and the log weights."""
            key = jax.random.fold_in(fit_key, number)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", pp.InferenceWarning)
                result = method(one)(key, *args, **kwargs)
            messages.extend(
                [str(x.message) for x in caught if x.category is pp.InferenceWarning][:1]
            )
            draws, log_weights = draws_of(result, latents, key, _DRAWS_OF_A_FIT)
            scored, learnt = whole, learnt_of(samples_of(result, key, _DRAWS_OF_A_FIT))
            if learnt:  # Each fit has its own values of NumPyro's parameters.
                trained = supplied(model, params=learnt.params)
                scored = pp.freeze(trained)(*args, **kwargs).as_written
            draws = take(read(unlabelled(draws)), None)
            return pointwise(scored, draws, (site,), Points(held_out=held_out)), log_weights

        with Progress(0, num_folds + 1, progress, None) as bar:
            points, log_weights = scores(model, 0, {})
            in_sample = _log_mean(points.log_likelihood[site][0], log_weights)[0]
            members = groups_of(groups, site, points, whole)
            dealt = _dealt(fold_key, members, num_folds)
            held_out, effective = np.full((2, *dealt.shape), np.nan)
            for fold in range(dealt.max() + 1):
                bar.report(fold + 1, "folds")
                is_out, data = dealt == fold, points.observed[site]
                is_hidden = along(is_out | (dealt < 0), data) | ~points.present[site]
                masked = pp.condition(model, {site: np.ma.array(data, mask=is_hidden)})
                refit, log_weights = scores(masked, fold + 1, {site: is_out})
                terms = refit.log_likelihood[site][0][:, is_out]
                held_out[is_out], effective[is_out] = _log_mean(terms, log_weights)
        cautions = [f"{len(messages)} of the fits warned. The first: {x}" for x in messages[:1]]
        if num_poor := int((effective < _FEWEST_EFFECTIVE).sum()):
            cautions.append(
                f"For {num_poor} of the observations, fewer than {_FEWEST_EFFECTIVE} draws carry "
                "the predictive density, so it is likely too low. Give the algorithm more draws."
            )
        warn(*cautions)
        size = len(points.log_likelihood[site][0])
        return CrossValidation(
            held_out, dealt, site, in_sample[dealt >= 0].sum(), size, bool(cautions)
        )

    return run


def _require_site(written: dict[str, Any], site: str, fitted: dict[str, Any]) -> None:
    """Refuses a site that is not one observed array in the model as written and as fitted."""
    observed = [name for name, node in written.items() if node.observed]
    arguments.require_among("cross_validate", site, observed, "observed site")
    if site not in fitted or not arguments.is_shape(written[site].shape):
        raise pp.ModelError(
            f"site {site!r} cannot be masked: it is a pytree, or marginalize has made it a factor.",
            written[site].source,
            "Name a site that observes one array, in the model as you wrote it.",
        )


def _dealt(key: jax.Array, groups: Groups, num_folds: int) -> np.ndarray:
    """Returns the fold of each observation that counts, and -1 for the others."""
    ranks = np.unique(groups.labels.astype(str), return_inverse=True)[1]
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(ranks))
    return np.where(groups.codes < 0, -1, order[ranks[groups.codes]] % num_folds)


def _log_mean(terms: np.ndarray, log_weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log of each observation's mean density, and the effective number of its draws.

    `terms` has the log densities, with the draws on its first axis. NaN marks an inactive draw,
    which is left out.
    """
    log_weights = np.zeros(len(terms)) if log_weights is None else np.asarray(log_weights, float)
    log_weights = np.where(np.isnan(terms), -np.inf, along(log_weights, terms))
    products = log_weights + np.where(np.isnan(terms), 0, terms)
    with np.errstate(invalid="ignore"):
        total = special.logsumexp(products, 0)
        effective = np.exp(2 * total - special.logsumexp(2 * products, 0))
        return total - special.logsumexp(log_weights, 0), effective
