import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_normal

import probprim as pp
from probprim import inference
from probprim.inference.adaptation import metric
from probprim.inference.adaptation.step_size import DualAveraging


def random_covariance(size, condition, seed=0):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return rotation * np.geomspace(1, condition, size) @ rotation.T


def fitted(covariance, points, gradient_noise=0.0):
    rows = np.zeros((2, 256, len(covariance)))
    gradients = -np.linalg.solve(covariance, points.T).T
    gradients += gradient_noise * np.random.default_rng(2).normal(size=points.shape)
    rows[:, : len(points)] = points, gradients
    return jax.jit(metric.fit)(rows, len(points), metric.diagonal(jnp.ones(len(covariance))))


def exact_draws(covariance, count):
    return (
        np.random.default_rng(1).normal(size=(count, len(covariance)))
        @ np.linalg.cholesky(covariance).T
    )


def whitened_condition(covariance, fit):
    factor = np.asarray(jax.vmap(fit.scale)(jnp.eye(len(covariance))), float).T
    close(jax.vmap(fit.scale_gradient)(jnp.eye(len(covariance))), factor, 1e-4)
    return np.linalg.cond(factor.T @ np.linalg.solve(covariance, factor))


@pytest.mark.slow
def test_any_d_plus_one_points_give_a_gaussians_covariance(x64):
    covariance = random_covariance(5, 100)
    points = 1e3 * np.random.default_rng(0).uniform(size=(6, 5))
    points -= points.mean(0)
    directions, stretches = metric.solve_fisher(
        metric.compress(jnp.stack([points, -points @ np.linalg.inv(covariance)]))
    )
    close(directions.T * stretches**2 @ directions, covariance, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 40])
def test_the_metric_by_sums_is_the_metric_by_products(x64, size):
    covariance = random_covariance(size, 1e4)
    fit = fitted(covariance, exact_draws(covariance, 200))
    assert fit.rank > 2 * size // 3
    z = np.random.default_rng(3).normal(size=size)
    close(metric.OnOneCore(*fit).scale(z), fit.scale(z), 1e-10)
    close(metric.OnOneCore(*fit).scale_gradient(z), fit.scale_gradient(z), 1e-10)


def test_two_points_give_a_diagonal_gaussians_scales(x64):
    fit = fitted(np.diag([0.01, 4.0, 9.0]), np.array([[5.0, 1, 2], [4, 3, -1]]))
    close(fit.scales, [0.1, 2, 3])


@jax.default_matmul_precision("highest")  # `mcmc` sets this too.
def test_the_dense_fit_works_in_float32_on_a_badly_conditioned_gaussian():
    scales = np.geomspace(1e-4, 1e4, 20)
    covariance = random_covariance(20, 1e6) * scales * scales[:, None]
    fit = fitted(covariance, exact_draws(covariance, 200))
    assert fit.scales.dtype == np.float32
    assert fit.rank > 15
    assert whitened_condition(covariance, fit) < 4


@pytest.mark.slow
@pytest.mark.parametrize("size", [40, 300])
def test_the_rank_follows_the_posterior(size):
    independent = np.diag(np.geomspace(0.5, 2, size))
    assert fitted(independent, exact_draws(independent, 250)).rank == 0
    # Gradients of a posterior that is not Gaussian must not pass for correlations.
    assert fitted(independent, exact_draws(independent, 250), gradient_noise=0.4).rank == 0
    long = np.random.default_rng(3).choice([-1, 1], size=(size, 2)) / size**0.5
    spiked = np.eye(size) + 200 * long @ long.T
    fit = fitted(spiked, exact_draws(spiked, 250))
    assert 2 <= fit.rank <= (size if size <= metric.LARGEST_DENSE_METRIC else 4)
    assert whitened_condition(spiked, fit) < 9  # Variances within a factor of 3 are left alone.


def test_dual_averaging_follows_its_recurrence(x64):
    state, error, average = DualAveraging.around(jnp.log(0.5)), 0.0, 0.0
    for t, shortfall in enumerate([0.3, -0.2, 0.1, -0.05], start=1):
        state = state.update(shortfall)
        error += (shortfall - error) / (t + 10)
        log_step = np.log(0.5) - error * t**0.5 / 0.05
        average += t**-0.75 * (log_step - average)
        close((state.log_step, state.log_average), (log_step, average), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "most_steps"), [(30, 12), (200, 20)])
def test_warmup_makes_a_correlated_posterior_cheap_in_float32(size, most_steps):
    """With a diagonal metric, both would take hundreds of steps for each draw."""
    correlation = 0.999

    def model():
        shared = jnp.full((size, 1), correlation**0.5)
        pp.sample(
            "x", dist.LowRankMultivariateNormal(jnp.zeros(size), shared, jnp.full(size, 0.001))
        )

    posterior = inference.mcmc(model, num_samples=2000)(KEY)
    assert posterior.stats["n_steps"].mean() < most_steps
    assert abs(posterior.stats["acceptance_rate"].mean() - 0.8) < 0.1
    assert z_normal(posterior.samples["x"][..., :3], 0, 1) < MAX_Z
    assert np.ptp(posterior.stats["step_size"], axis=1).max() == 0
