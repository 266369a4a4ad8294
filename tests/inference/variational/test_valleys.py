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
from probprim.inference.variational import axes

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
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


def test_a_beta_guide_finds_the_posterior_from_minibatches_beside_a_large_array(monkeypatch):
    fit, error = fit_of_coin(np.zeros(300), batch_size={"rows": 50})
    assert fit.converged and error < 0.15 and fit.params["held"] == 0
    monkeypatch.setattr(axes, "MOST_PARAMS", 0)
    with tolerated("k-hat"):
        assert fit_of_coin(np.zeros(300), batch_size={"rows": 50})[1] > 1


def test_an_optimiser_that_is_still_crawling_has_not_converged():
    with tolerated("k-hat"), pytest.warns(pp.InferenceWarning, match="converged"):
        fit, error = fit_of_coin(None, optimizer=optax.adam(0.01), num_steps=1500)
    assert error > 1 and not fit.converged


def test_an_intercept_and_the_slope_of_an_uncentred_column_are_least_squares():
    x = 50 + RNG.normal(size=500)
    y = 3 + 0.5 * x + RNG.normal(size=500)

    def model(line):
        noise = pp.sample("noise", dist.HalfNormal(3))
        pp.sample("y", dist.Normal(line[0] * jnp.asarray(x) + line[1], noise), obs=y)

    fit = inference.vi(model, model_params=jnp.zeros(2))(KEY)
    best, covariance = np.polyfit(x, y, 1, cov=True)
    error = np.asarray(fit.model_params) - best
    assert fit.converged and error @ np.linalg.solve(covariance, error) < 0.1**2


def test_a_short_run_leaves_its_start_out_of_the_answer():
    guide = inference.custom_guide(lambda loc: pp.sample("x", dist.Normal(loc)), 0.0)
    fit = functools.partial(inference.vi, lambda: pp.sample("x", dist.Normal(1.0)), guide)
    with tolerated("converged", "k-hat"):
        assert abs(fit(num_steps=500)(KEY).params - 1) < 0.02
        assert not fit(num_steps=1)(KEY).converged
