"""Parameters whose loss is a narrow valley, against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, tolerated

import probprim as pp
from probprim import inference
from probprim.inference.variational import newton

pytestmark = pytest.mark.slow

FLIPS = np.arange(1000) % 10 < 3


def coin():
    p = pp.sample("p", dist.Beta(1, 1))
    pp.plate("rows", lambda y: pp.sample("y", dist.Bernoulli(p), obs=y))(FLIPS)


def beta(params):
    pp.sample("p", dist.Beta(*jnp.exp(params["logs"] + jax.lax.stop_gradient(params["held"]))))


def fit_of_coin(others, **options):
    first = {"logs": np.log([15.0, 15.0]), "held": 0.0, "others": others}
    fit = inference.vi(coin, inference.custom_guide(beta, first), **options)(KEY)
    return fit, np.abs(fit.params["logs"] - np.log([301, 701])).max()


def test_a_beta_guide_finds_the_posterior_from_minibatches_beside_a_large_array():
    fit, error = fit_of_coin(np.zeros(300), batch_size={"rows": 50})
    # An error of 0.14 in both logs changes the posterior by 0.1 in the metric of its curvature.
    assert fit.converged and error < 0.3 and fit.params["held"] == 0
    assert abs(jax.nn.sigmoid(-np.diff(fit.params["logs"])) - 301 / 1002) < 0.1 * 0.0145


def test_an_optimiser_that_is_still_crawling_has_not_converged():
    with tolerated("k-hat"), pytest.warns(pp.InferenceWarning, match="converged"):
        fit, error = fit_of_coin(None, optimizer=optax.adam(0.01), num_steps=1500)
    assert error > 1 and not fit.converged


def test_an_intercept_and_the_slope_of_an_uncentred_column_are_least_squares():
    rng = np.random.default_rng(1)
    x = 50 + rng.normal(size=500)
    y = 3 + 0.5 * x + rng.normal(size=500)

    def model(line):
        noise = pp.sample("noise", dist.HalfNormal(3))
        pp.sample("y", dist.Normal(line[0] * jnp.asarray(x) + line[1], noise), obs=y)

    fit = inference.vi(model, model_params=jnp.zeros(2))(KEY)
    best, covariance = np.polyfit(x, y, 1, cov=True)
    error = np.asarray(fit.model_params) - best
    assert fit.converged and error @ np.linalg.solve(covariance, error) < 0.1**2


def fit_of_columns(centre, **options):
    """A guide over 80 columns, and the root mean square of its means' errors, in posterior sds."""
    rng = np.random.default_rng(0)
    x = centre + rng.normal(size=(500, 80))
    y = x @ rng.normal(size=80) + rng.normal(size=500)

    def model():
        weights = pp.sample("weights", dist.Normal(0, 10), sample_shape=80)
        pp.sample("y", dist.Normal(jnp.asarray(x) @ weights), obs=y)

    def guide(params):
        pp.sample("weights", dist.Normal(params[0], jnp.exp(params[1])))

    first = (np.zeros(80), np.full(80, -2.0))
    with tolerated("k-hat", "converged"):
        fit = inference.vi(model, inference.custom_guide(guide, first), **options)(KEY)
    covariance = np.linalg.inv(x.T @ x + np.eye(80) / 100)
    errors = (fit.params[0] - covariance @ x.T @ y) / np.sqrt(np.diag(covariance))
    return fit, np.sqrt(np.mean(errors**2))


def test_newtons_steps_reach_the_end_of_a_valley_in_which_adam_crawls(monkeypatch):
    fit, error = fit_of_columns(3)
    assert fit.converged and error < 0.1
    monkeypatch.setattr(newton, "TOLERANCE", np.inf)
    fit, error = fit_of_columns(3)
    assert fit.converged and error > 1


@pytest.mark.parametrize("options", [{"num_steps": 8000}, {"optimizer": optax.adam(0.01)}])
def test_a_large_array_that_is_still_crawling_has_not_converged(options):
    fit, error = fit_of_columns(50, **options)
    assert error > 1 and not fit.converged


def test_sixty_gamma_factors_are_solved():
    counts = np.random.default_rng(0).poisson(np.geomspace(1, 30, 60), (50, 60))

    def model():
        rates = pp.sample("rates", dist.Gamma(2.0), sample_shape=60)
        pp.sample("counts", dist.Poisson(rates), obs=counts)

    guide = lambda logs: pp.sample("rates", dist.Gamma(*jnp.exp(logs)))  # noqa: E731
    fit = inference.vi(model, inference.custom_guide(guide, np.zeros((2, 60))))(KEY)
    shapes = 2 + counts.sum(0)
    errors = (51 * np.exp(fit.params[0] - fit.params[1]) - shapes) / shapes**0.5
    assert fit.converged and np.abs(errors).max() < 0.1


def test_skewed_noise_does_not_move_the_optimum_and_is_not_called_converged():
    y = 2 * np.random.default_rng(0).standard_t(10, 20_000)

    def model(log_noise):
        mean = pp.sample("mean", dist.Normal(0, 10))
        pp.plate("rows", lambda y: pp.sample("y", dist.Normal(mean, jnp.exp(log_noise)), obs=y))(y)

    with tolerated("k-hat", "larger batch_size"):
        fit = inference.vi(model, model_params=0.0, batch_size={"rows": 20})(KEY)
    # The 20 rows of 4,000 averaged steps leave an error of 0.007.
    assert abs(np.exp(fit.model_params) - y.std()) < 0.02 and not fit.converged


def test_a_large_array_that_has_arrived_is_not_held_back():
    for options in ({}, {"num_steps": 3000}):
        fit, error = fit_of_columns(0, **options)
        assert fit.converged and error < 0.05 and len(fit.losses) <= 3000


def test_a_short_run_leaves_its_start_out_of_the_answer():
    guide = inference.custom_guide(lambda loc: pp.sample("x", dist.Normal(loc)), 0.0)
    fit = functools.partial(inference.vi, lambda: pp.sample("x", dist.Normal(1.0)), guide)
    with tolerated("converged", "k-hat"):
        assert abs(fit(num_steps=500)(KEY).params - 1) < 0.02
        assert not fit(num_steps=1)(KEY).converged
