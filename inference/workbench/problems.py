"""Models on which to prove an algorithm. Each makes its own data, and has exact draws.

>>> problem = inference.problems.get("funnel")
>>> problem.reference["x"].shape, problem.log_evidence
((20000, 9), 0.0)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from scipy import special, stats

import probprim as pp

from ..runtime import arguments

__all__ = ["Problem", "get", "names"]

# The number of exact draws in a reference. It is a round choice, which gives a mean to 0.007
# standard deviations: fewer would blur small errors, and more cost time and memory.
_COUNT = 20_000


class Problem(NamedTuple):
    """A model of no arguments, independent draws of its latents, and its log evidence or None."""

    model: Callable[[], Any]
    reference: dict[str, np.ndarray]
    log_evidence: float | None


_MAKERS: dict[str, Callable[[np.random.Generator], Problem]] = {}


def names() -> list[str]:
    """Returns the names that `get` takes."""
    return list(_MAKERS)


def get(name: str) -> Problem:
    """Returns the named problem, which has the same data and draws each time."""
    arguments.require_among("problems.get", name, _MAKERS, "problem")
    return _MAKERS[name](np.random.default_rng(0))


def _problem(make: Callable[[np.random.Generator], Problem]) -> Callable:
    """Registers a function that makes a problem, under its name without the underscore."""
    _MAKERS[make.__name__.lstrip("_")] = make
    return make


def _from_grid(rng: np.random.Generator, grid: np.ndarray, log_density: np.ndarray) -> tuple:
    """Returns draws from a density on a fine, even grid, and the log of its integral."""
    step = grid[1] - grid[0]
    cells = rng.choice(grid, _COUNT, p=special.softmax(log_density))
    draws = cells + step * rng.uniform(-0.5, 0.5, _COUNT)
    return draws, float(special.logsumexp(log_density, b=step))


def _linear_gaussian(
    rng: np.random.Generator, covariance: np.ndarray, y: np.ndarray, sd: float, log_scales: Any
) -> np.ndarray:
    """Draws x ~ N(0, scale² covariance), given y ~ N(x, sd²), once for each log scale."""
    values, vectors = np.linalg.eigh(covariance)
    variances = 1 / (np.exp(-2 * log_scales)[:, None] / values + sd**-2)
    return rng.normal(variances * (y @ vectors) / sd**2, np.sqrt(variances)) @ vectors.T


def _with_unknown_scale(
    rng: np.random.Generator, covariance: np.ndarray, y: np.ndarray, prior: Any
) -> tuple:
    """Returns draws of `scale` and `x`, and the log evidence, for the model of `_linear_gaussian`.

    The noise has sd 1, and `prior` is the normal prior of the log scale.
    """
    grid = np.linspace(-12, 6, 9001)
    values, vectors = np.linalg.eigh(covariance)
    sds = np.sqrt(1 + np.exp(2 * grid)[:, None] * values)
    logs, log_evidence = _from_grid(
        rng, grid, stats.norm.logpdf(y @ vectors, 0, sds).sum(1) + prior.logpdf(grid)
    )
    draws = {"scale": np.exp(logs), "x": _linear_gaussian(rng, covariance, y, 1.0, logs)}
    return draws, log_evidence


@_problem
def _normal(rng: np.random.Generator) -> Problem:
    """100 independent coordinates: the easiest case."""
    y = rng.normal(0, 2**0.5, 100)

    def model() -> None:
        pp.sample("y", dist.Normal(pp.sample("x", dist.Normal(), sample_shape=100)), obs=y)

    x = rng.normal(y / 2, 0.5**0.5, (_COUNT, 100))
    return Problem(model, {"x": x}, float(stats.norm.logpdf(y, 0, 2**0.5).sum()))


@_problem
def _ill_conditioned(rng: np.random.Generator) -> Problem:
    """A regression on 20 predictors, whose posterior's axes differ in length by 1,000 times."""
    design = np.geomspace(0.3, 1000, 20)[:, None] * stats.ortho_group.rvs(20, random_state=rng)
    y = rng.normal(design @ rng.normal(size=20))

    def model() -> None:
        pp.sample("y", dist.Normal(design @ pp.sample("b", dist.Normal(), sample_shape=20)), obs=y)

    covariance = np.linalg.inv(np.eye(20) + design.T @ design)
    b = rng.multivariate_normal(covariance @ design.T @ y, covariance, _COUNT)
    return Problem(
        model,
        {"b": b},
        float(stats.norm.logpdf(y, 0, np.hypot(1, np.linalg.norm(design, axis=1))).sum()),
    )


@_problem
def _funnel(rng: np.random.Generator) -> Problem:
    """Neal's funnel in 10 dimensions, as a hierarchy, which `mcmc` and `vi` reparameterize."""

    def model() -> None:
        pp.sample(
            "x", dist.Normal(0, jnp.exp(pp.sample("v", dist.Normal(0, 3)) / 2)), sample_shape=9
        )

    v = rng.normal(0, 3, _COUNT)
    return Problem(model, {"v": v, "x": np.exp(v / 2)[:, None] * rng.normal(size=(_COUNT, 9))}, 0.0)


@_problem
def _opaque_funnel(rng: np.random.Generator) -> Problem:
    """Neal's funnel as a bare log density, to which no rewrite applies."""

    def model() -> None:
        v = pp.sample("v", dist.Normal(0, 3))
        x = pp.sample("x", dist.ImproperUniform(dist.constraints.real, (), (9,)))
        pp.factor("density", -0.5 * (jnp.exp(-v) * (x @ x) + 9 * (v + np.log(2 * np.pi))))

    return _funnel(rng)._replace(model=model)


@_problem
def _banana(rng: np.random.Generator) -> Problem:
    """A curved ridge in two dimensions."""

    def model() -> None:
        a, b = pp.sample("x", dist.Normal(), sample_shape=2)
        pp.sample("y", dist.Normal(b - a**2, 0.3), obs=-0.5)

    grid = np.linspace(-5, 5, 10_001)
    a, log_evidence = _from_grid(
        rng, grid, stats.norm.logpdf(grid) + stats.norm.logpdf(grid**2 - 0.5, 0, 1.09**0.5)
    )
    return Problem(
        model, {"x": np.c_[a, rng.normal((a**2 - 0.5) / 1.09, 0.3 / 1.09**0.5)]}, log_evidence
    )


@_problem
def _hyperbola(rng: np.random.Generator) -> Problem:
    """Two curved modes, since only a product is observed."""

    def model() -> None:
        a, b = pp.sample("x", dist.Normal(), sample_shape=2)
        pp.sample("y", dist.Normal(a * b, 0.2), obs=2.0)

    grid = np.linspace(-6, 6, 12_001)
    a, log_evidence = _from_grid(
        rng, grid, stats.norm.logpdf(grid) + stats.norm.logpdf(2, 0, np.hypot(grid, 0.2))
    )
    return Problem(
        model,
        {"x": np.c_[a, rng.normal(2 * a / (a**2 + 0.04), 0.2 / np.hypot(a, 0.2))]},
        log_evidence,
    )


@_problem
def _far_modes(rng: np.random.Generator) -> Problem:
    """Two modes in five dimensions, of unequal mass and width, and over 40 widths apart."""
    centres, sds, shares = np.array([[-3.0], [4.0]]), np.array([[0.2], [0.4]]), np.array([0.2, 0.8])

    def model() -> None:
        x = pp.sample("x", dist.Normal(0, 5), sample_shape=5)
        pp.factor("modes", jax.nn.logsumexp(dist.Normal(centres, sds).log_prob(x).sum(1), b=shares))

    log_masses = np.log(shares) + 5 * stats.norm.logpdf(centres, 0, np.hypot(5, sds))[:, 0]
    mode, shrinkage = rng.choice(2, _COUNT, p=special.softmax(log_masses)), 25 / (25 + sds**2)
    x = rng.normal((shrinkage * centres)[mode], (shrinkage**0.5 * sds)[mode], (_COUNT, 5))
    return Problem(model, {"x": x}, float(special.logsumexp(log_masses)))


@_problem
def _heavy_tails(rng: np.random.Generator) -> Problem:
    """A Student t in 10 dimensions, with 5 degrees of freedom."""

    def model() -> None:
        pp.sample("x", dist.MultivariateStudentT(5.0, jnp.zeros(10), jnp.eye(10)))

    return Problem(model, {"x": stats.multivariate_t(np.zeros(10), df=5).rvs(_COUNT, rng)}, 0.0)


@_problem
def _hierarchy(rng: np.random.Generator) -> Problem:
    """Twelve effects of unknown scale, each seen once with noise."""
    y = rng.normal(0, 1.3, 12)

    def model() -> None:
        x = pp.sample("x", dist.Normal(0, pp.sample("scale", dist.LogNormal())), sample_shape=12)
        pp.sample("y", dist.Normal(x), obs=y)

    return Problem(model, *_with_unknown_scale(rng, np.eye(12), y, stats.norm()))


@_problem
def _chain(rng: np.random.Generator) -> Problem:
    """A random walk of 50 steps in a scan, of unknown scale, seen with noise."""
    ys, times = rng.normal(rng.normal(0, 0.4, 50).cumsum()), np.arange(1, 51)

    def model() -> None:
        scale = pp.sample("scale", dist.LogNormal(-1.0))

        def step(x: jax.Array, y: jax.Array) -> tuple:
            x = pp.sample("x", dist.Normal(x, scale))
            return x, pp.sample("y", dist.Normal(x), obs=y)

        jax.lax.scan(step, jnp.zeros(()), jnp.asarray(ys))

    return Problem(
        model, *_with_unknown_scale(rng, np.minimum.outer(times, times), ys, stats.norm(-1))
    )


@_problem
def _change_point(rng: np.random.Generator) -> Problem:
    """A discrete latent: the time at which the rate of some counts changes."""
    times = np.arange(30)
    counts = rng.poisson(np.where(times < 12, 2.0, 4.5))

    def model() -> None:
        rates = pp.sample("rates", dist.Gamma(2.0, 0.5), sample_shape=2)
        is_later = times >= pp.sample("time", dist.DiscreteUniform(1, 29))
        pp.sample("counts", dist.Poisson(rates[is_later.astype(int)]), obs=counts)

    early = counts.cumsum()[:-1]
    shapes = 2 + np.c_[early, counts.sum() - early]
    exposures = 0.5 + np.c_[times[1:], 30 - times[1:]]
    log_masses = (special.gammaln(shapes) - shapes * np.log(exposures) + 2 * np.log(0.5)).sum(1)
    log_masses -= special.gammaln(counts + 1).sum() + np.log(29)
    row = rng.choice(29, _COUNT, p=special.softmax(log_masses))
    reference = {"rates": rng.gamma(shapes[row]) / exposures[row], "time": row + 1}
    return Problem(model, reference, float(special.logsumexp(log_masses)))


@_problem
def _sparse_simplex(rng: np.random.Generator) -> Problem:
    """A constrained and skewed posterior: the chances of eight classes, five of them never seen."""
    counts = np.array([9, 0, 4, 0, 0, 1, 0, 0])

    def model() -> None:
        pp.sample(
            "counts",
            dist.Multinomial(14, pp.sample("p", dist.Dirichlet(jnp.full(8, 0.5)))),
            obs=counts,
        )

    log_evidence = stats.dirichlet_multinomial.logpmf(counts, np.full(8, 0.5), 14)
    return Problem(model, {"p": rng.dirichlet(counts + 0.5, _COUNT)}, float(log_evidence))
