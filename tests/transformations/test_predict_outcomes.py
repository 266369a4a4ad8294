"""What `predict` draws where a site's value is not simply a draw of its distribution."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, model_error, z_independent

import probprim as pp
from probprim import inference

INTERVALS = np.array([[1.0, 2.0], [0.5, 3.0], [2.0, 2.5]])


def ordered():
    a, b = pp.sample("a", dist.Normal()), pp.sample("b", dist.Normal())
    pp.factor("order", jnp.where(a < b, 0.0, -jnp.inf))
    pp.sample("y", dist.Normal(b - a))


def censored():
    base = dist.Exponential(pp.sample("rate", dist.Gamma(2.0)))
    flags = np.zeros(3, bool)
    pp.sample("y", dist.IntervalCensoredDistribution(base, flags, flags), obs=INTERVALS)


def test_a_latent_that_a_factor_weighs_is_not_drawn_without_it():
    with model_error("site 'order'", "'a'", "pp.factor(", "inference.mcmc"):
        pp.predict(ordered, num_samples=10)(KEY, {})
    draws = pp.predict(ordered, num_samples=1000)(KEY, {"a": 0.0, "b": 2.0})
    assert z_independent(draws["y"], 2.0) < MAX_Z


def test_nor_is_an_observation_that_a_factor_weighs():
    def model():
        y = pp.sample("y", dist.Normal(pp.sample("a", dist.Normal())), obs=1.0)
        pp.factor("positive", jnp.where(y > 0, 0.0, -jnp.inf))

    with model_error("site 'positive'", "'y'"):
        pp.predict(model)(KEY, {"a": 0.0})


def test_censored_intervals_are_predicted_as_times():
    times = pp.predict(censored, num_samples=2000)(KEY, {"rate": 0.5})["y"]
    assert times.shape == (2000, 3)
    assert z_independent(times, 2.0) < MAX_Z < z_independent(times, 2.5)


@pytest.mark.slow
def test_arviz_gets_the_times_and_no_prior_that_ignores_a_factor():
    def model():
        censored()
        pp.factor("penalty", -(pp.sample("a", dist.Normal()) ** 2))

    posterior = inference.mcmc(model)(KEY)
    data = posterior.to_arviz(predictive=KEY)
    assert data["posterior_predictive"]["y"].shape == (4, 1000, 3)
    with model_error("site 'penalty'"):
        posterior.to_arviz(prior=KEY)
