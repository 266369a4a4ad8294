"""A model in other units, or at an offset, has the same posterior and costs about the same."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, tolerated, z_chains, z_normal

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow
Y = np.random.default_rng(0).normal(3, 2, 50)
# Pairs of an offset and a unit. The first is the one to which the others are compared.
FRAMES = [(0, 1), (0, 1e6), (0, 1e12), (0, 1e14), (0, 1e-12), (101_325, 1)]


def mean_and_sd(offset, unit, y):
    mean = pp.sample("mean", dist.Normal(offset, 10 * unit))
    pp.sample("y", dist.Normal(mean, pp.sample("sd", dist.HalfNormal(5 * unit))), obs=y)


def with_flat_priors(offset, unit, y):
    mean = pp.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
    sd = pp.sample("sd", dist.ImproperUniform(dist.constraints.positive, (), ()))
    pp.sample("y", dist.Normal(mean, sd), obs=y)


def by_quadrature(model):
    """Returns the posterior's mean and standard deviation of each latent, in units of 1."""
    mean, sd = np.meshgrid(np.linspace(0, 6, 400), np.linspace(0.8, 4, 400))
    squares = len(Y) * (Y.var() + (mean - Y.mean()) ** 2)
    log_prior = -0.5 * ((mean / 10) ** 2 + (sd / 5) ** 2) * (model is mean_and_sd)
    weights = np.exp(log_prior - len(Y) * np.log(sd) - 0.5 * squares / sd**2).ravel()
    return {
        name: (np.average(x, weights=weights), np.cov(x, aweights=weights, ddof=0) ** 0.5)
        for name, x in {"mean": mean.ravel(), "sd": sd.ravel()}.items()
    }


def arguments(offset, unit, y=Y):
    return [np.asarray(x, np.float32) for x in (offset, unit, offset + unit * y)]


def in_units_of_one(samples, offset, unit):
    mean, sd = (np.asarray(samples[name], float) for name in ("mean", "sd"))
    return {"mean": (mean - offset) / unit, "sd": sd / unit}


def test_mcmc_of_a_mean_and_sd():
    truth, counts = by_quadrature(mean_and_sd), []
    for frame in FRAMES:
        posterior = inference.mcmc(mean_and_sd)(KEY, *arguments(*frame))
        draws = in_units_of_one(posterior.samples, *frame)
        assert max(z_normal(draws[name], *truth[name]) for name in truth) < MAX_Z
        assert z_chains(draws["sd"], 1.03 * truth["sd"][0]) > MAX_Z
        counts.append(posterior.num_gradients)
    assert max(counts) < 1.5 * counts[0]


def test_mcmc_finds_units_that_no_prior_suggests():
    truth, frame = by_quadrature(with_flat_priors), (0, 1e12)
    samples = inference.mcmc(with_flat_priors)(KEY, *arguments(*frame)).samples
    draws = in_units_of_one(samples, *frame)
    assert max(z_normal(draws[name], *truth[name]) for name in truth) < MAX_Z


@pytest.mark.parametrize(
    ("method", "model", "frames"),
    [
        (inference.laplace, mean_and_sd, FRAMES),
        (inference.pathfinder, mean_and_sd, FRAMES),
        (inference.laplace, with_flat_priors, FRAMES),
        (inference.pathfinder, with_flat_priors, [(0, 1e6), (0, 1e12)]),
    ],
)
def test_a_fit_of_a_mean_and_sd(method, model, frames):
    truth = by_quadrature(model)
    for frame in frames:
        with tolerated("Pareto k-hat"):
            fit = method(model)(KEY, *arguments(*frame))
        assert fit.converged
        draws = in_units_of_one(fit.sample(KEY, 2000), *frame)
        for name, (mean, sd) in truth.items():
            # A Gaussian at the peak lies a quarter of a deviation from this posterior's mean.
            assert abs(draws[name].mean() - mean) < 0.35 * sd
            assert 0.8 < draws[name].std() / sd < 1.25


def test_laplace_is_exact_for_a_predictor_in_any_units():
    def regression(x, y):
        line = pp.sample("a", dist.Normal(0, 10)) + pp.sample("b", dist.Normal(0, 10)) * x
        pp.sample("y", dist.Normal(line, 2), obs=y)

    for unit in (1, 1e6, 1e12, 1e-12):
        x = unit * np.linspace(-1, 3, len(Y))
        design = np.c_[np.ones_like(x), x]
        covariance = np.linalg.inv(design.T @ design / 4 + np.eye(2) / 100)
        params, sds = inference.laplace(regression)(KEY, x, Y).params, np.diag(covariance) ** 0.5
        assert np.abs((params.loc - covariance @ design.T @ Y / 4) / sds).max() < 0.01
        widths = np.linalg.norm(np.asarray(params.scale_tril, float), axis=1)
        np.testing.assert_allclose(widths, sds, rtol=0.01)


@pytest.mark.usefixtures("optimised")
def test_mcmc_of_a_centred_local_level():
    def local_level(offset, unit, y):
        drift = pp.sample("drift", dist.HalfNormal(0.02 * unit))

        def step(level, one):
            level = pp.sample("level", dist.Normal(level, drift))
            pp.sample("y", dist.Normal(level, 10 * unit), obs=one)
            return level, None

        jax.lax.scan(step, pp.sample("start", dist.Normal(offset, 20 * unit)), y)

    y = 10 * np.random.default_rng(1).normal(size=40)
    drifts, steps = np.linspace(0, 0.1, 401)[1::2], np.arange(1, len(y) + 1)
    covariances = 400 + drifts[:, None, None] ** 2 * np.minimum.outer(steps, steps)
    covariances += 100 * np.eye(len(y))
    solved = np.linalg.solve(covariances, y[:, None])[..., 0]
    weights = np.exp(-0.5 * ((drifts / 0.02) ** 2 + solved @ y + np.linalg.slogdet(covariances)[1]))
    run = inference.mcmc(local_level, num_chains=2, num_samples=300)
    for offset, unit in [(101_325, 1), (1e15, 1e12)]:
        with tolerated(*TOO_SHORT, "diverged"):
            posterior = run(KEY, *arguments(offset, unit, y))
        # In any units, the steep upper tail of the drift makes a rare transition diverge.
        assert posterior.stats["diverging"].sum() <= 2
        drift, start = (np.asarray(posterior.samples[x], float) for x in ("drift", "start"))
        assert z_chains(drift / unit, np.average(drifts, weights=weights)) < MAX_Z
        expected = np.average(400 * solved.sum(1), weights=weights)
        assert z_chains((start - offset) / unit, expected) < MAX_Z
        # A standard normal of this size needs 7 or 15 steps.
        assert posterior.stats["n_steps"].mean() < 32
