"""The samplers with XLA's optimiser on, as users run them. The other tests turn it off."""

import jax
import line
import numpy as np
import pytest
from helpers import KEY, MAX_Z, close, z_independent, z_normal
from line import DESIGN, MEAN, SD, X, Y, regression
from scipy import stats

from probprim import inference

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def optimiser():
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def assert_right(posterior):
    draws = np.stack(posterior.samples["line"], -1)
    assert z_normal(draws, MEAN, SD) < MAX_Z < z_normal(draws, MEAN, 1.2 * SD)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("nuts", {}),
        ("nuts", {"num_chains": 64, "num_samples": 100, "devices": jax.devices()[:1]}),
        ("hmc", {}),
        ("mala", {"thin": 4}),
        ("random_walk", {"thin": 16}),
        ("gibbs", {}),
        ("chees", {"num_chains": 64, "num_samples": 100}),
        ("mams", {"num_chains": 64, "num_samples": 100}),
    ],
)
def test_mcmc(kernel, options):
    assert_right(inference.mcmc(regression, getattr(inference, kernel)(), **options)(KEY, X, Y))


def test_mcmc_in_float64(x64):
    assert_right(inference.mcmc(regression)(KEY, X, Y))


def test_smc():
    run = inference.smc(regression, num_particles=500)
    estimates = [np.exp(run(key, X, Y).log_evidence) for key in jax.random.split(KEY, 20)]
    exact = stats.multivariate_normal.pdf(Y, cov=DESIGN @ DESIGN.T + np.eye(len(Y)))
    assert z_independent(estimates, exact) < MAX_Z < z_independent(estimates, 1.2 * exact)


def test_vi():
    close(inference.vi(line.bound)(KEY).params.loc[:2], MEAN, 0.02)
