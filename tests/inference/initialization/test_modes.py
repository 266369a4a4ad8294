"""A mode that is found is kept or named, and a mere relabelling of a mixture does no harm."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, inference_warnings, tolerated, z_chains, z_normal
from scipy import stats

import probprim as pp
from probprim import inference

KEYS = jax.random.split(KEY, 12)


def square():
    x = pp.sample("x", dist.Normal(0, 2))
    pp.plate("rows", lambda y: pp.sample("y", dist.Normal(x**2, 0.1), obs=y))(jnp.full(2, 4.0))


def far_apart():
    x = pp.sample("x", dist.Normal(5, 10))
    pp.factor("peaks", jnp.logaddexp(-50 * x**2, -50 * (x - 10) ** 2))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "middle"), [(square, 0), (far_apart, 5)])
def test_chains_are_kept_in_both_modes(model, middle):
    for key in KEYS:
        with inference_warnings() as texts:
            x = inference.mcmc(model, num_samples=100)(key).samples["x"]
        assert x.min() < middle < x.max() and any("several modes" in text for text in texts)


def test_one_chain_names_the_mode_that_it_leaves_out(tmp_path):
    with inference_warnings() as texts:
        inference.mcmc(square, num_chains=1)(KEY).save(tmp_path / "run")
        inference.load(tmp_path / "run").summary()
    assert sum("another mode of comparable mass, which differs in 'x'" in x for x in texts) == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", [square, far_apart])
@pytest.mark.parametrize("method", [inference.vi, inference.laplace, inference.dadvi])
def test_an_approximation_names_the_mode_that_it_leaves_out(method, model):
    for key in KEYS[:3]:
        with inference_warnings() as texts:
            method(model)(key)
        assert any("another mode of comparable mass, which differs in 'x'" in x for x in texts)


@pytest.mark.slow
def test_a_mode_of_no_mass_is_only_noted():
    def model():
        x = pp.sample("x", dist.Normal(0, 3))
        pp.factor("peaks", jnp.logaddexp(-50 * (x + 2) ** 2, -50 * (x - 2) ** 2 - 30))

    assert "without a mode of negligible mass in x" in repr(inference.laplace(model)(KEY))
    assert inference.mcmc(model)(KEY).samples["x"].max() < 0


@pytest.mark.slow
def test_minibatch_chains_start_in_both_modes():
    for key in KEYS[:6]:
        with inference_warnings() as texts:
            inference.mcmc(square, inference.sgld({"rows": 1}), num_samples=100)(key)
        assert any("several modes" in text for text in texts)


CLUSTERS = np.random.default_rng(0).normal(np.repeat([-3.0, 3.0], [40, 80]), 0.5)


def mixture():
    weight = pp.sample("weight", dist.Beta(2.0, 2.0))
    means = pp.sample("means", dist.Normal(0, 5), sample_shape=2)
    mixing = dist.Categorical(jnp.array([weight, 1 - weight]))
    pp.sample("y", dist.MixtureSameFamily(mixing, dist.Normal(means, 0.5)), obs=CLUSTERS)


def labelled_mixture():
    weights = pp.sample("weights", dist.Dirichlet(jnp.ones(2)))
    means = pp.sample("means", dist.Normal(0, 5), sample_shape=2)
    labels = pp.sample("labels", dist.Categorical(weights), sample_shape=len(CLUSTERS))
    pp.sample("y", dist.Normal(means[labels], 0.5), obs=CLUSTERS)


@pytest.mark.slow
@pytest.mark.parametrize("model", [mixture, labelled_mixture])
def test_a_mixture_is_fitted_in_one_labelling(model):
    centres, sds = [CLUSTERS[:40].mean(), CLUSTERS[40:].mean()], 0.5 / np.sqrt([40, 80])
    for key in KEYS[:4]:
        posterior = inference.mcmc(model, keep=["means"])(key)
        assert z_normal(np.sort(posterior.samples["means"]), centres, sds) < MAX_Z
        assert "one of several labellings" in repr(posterior)
    assert "one of several labellings" in repr(inference.vi(model)(KEY))


@pytest.mark.slow
def test_swapped_modes_of_another_model_are_no_relabelling():
    def model():
        a, b = pp.sample("x", dist.Normal(0, 3), sample_shape=2)
        pp.sample("y", dist.Normal(jnp.array([a * b, a + b]), 0.1), obs=[-4.0, 0.0])

    with inference_warnings() as texts:
        inference.mcmc(model, num_samples=100)(KEY)
    assert any("several modes" in text for text in texts)


@pytest.mark.slow
def test_a_count_in_a_branch_is_reached_from_far_away():
    def model():
        def count():
            return pp.sample("n", dist.Poisson(200.0)).astype(float)

        mean = jax.lax.cond(pp.sample("has_count", dist.Bernoulli(0.5)), count, lambda: 190.0)
        pp.sample("y", dist.Normal(mean, 10), obs=205.0)

    n = np.arange(400)
    with_count = stats.poisson.pmf(n, 200) @ stats.norm.pdf(205, n, 10)
    expected = with_count / (with_count + stats.norm.pdf(205, 190, 10))
    draws = inference.mcmc(model, inference.gibbs(), thin=2)(KEY).samples["has_count"]
    assert z_chains(draws, expected) < MAX_Z < z_chains(draws, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("num_extra", "step_size"), [(320, None), (0, 1e-12)])
def test_the_peak_of_a_narrow_ridge_is_found_without_a_hessian(num_extra, step_size):
    rng = np.random.default_rng(0)
    x = rng.normal(100, 1, 200_000)
    y = rng.normal(10 + 0.5 * x, 3)

    def model(x, y):
        a, b = pp.sample("line", dist.Normal(0, 100), sample_shape=2)
        pp.sample("extra", dist.Normal(), sample_shape=num_extra + 1)
        pp.plate("rows", lambda x, y: pp.sample("y", dist.Normal(a + b * x, 3), obs=y))(x, y)

    kernel = inference.sgld({"rows": 100}, step_size)
    with tolerated(*TOO_SHORT):
        run = inference.mcmc(
            model, kernel, num_chains=2, num_warmup=0, num_samples=4, keep=["line"]
        )
        posterior = run(KEY, x, y)
    assert np.abs(posterior.samples["line"][..., 0] - np.polyfit(x, y, 1)[1]).max() < 2 * 0.67
    assert posterior.num_gradients > 200


@pytest.mark.slow
def test_r_hat_allows_for_the_number_of_quantities():
    def step(key, target, state, tuning):
        fresh = jax.random.normal(key, state.position.shape)
        return state._replace(position=0.4 * state.position + 0.84**0.5 * fresh), {}

    def model():
        pp.sample("x", dist.Normal(), sample_shape=3000)

    kernel = inference.Kernel(inference.random_walk().init, step)
    with tolerated("effective sample size"):
        summary = inference.mcmc(model, kernel, num_warmup=20, num_samples=500)(KEY).summary()
    assert summary.column("r_hat").max() > 1.01
