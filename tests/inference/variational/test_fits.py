import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    KEY,
    MAX_Z,
    close,
    compilations,
    inference_warnings,
    model_error,
    tolerated,
    z_independent,
    z_normal,
)
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.initialization import approximations
from probprim.inference.results import psis
from probprim.inference.variational.batch_and_match import match

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
X = np.c_[np.ones(400), 5 + RNG.normal(size=400), 100 * RNG.normal(size=400)]
Y = X @ [20.0, -1.0, 0.01] + RNG.normal(size=400)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(3) / 100**2)
MEAN, SD = COVARIANCE @ X.T @ Y, np.sqrt(np.diag(COVARIANCE))


def regression(x, y):
    b = pp.sample("b", dist.Normal(0, 100), sample_shape=3)
    pp.plate("rows", lambda x, y: pp.sample("y", dist.Normal(x @ b), obs=y))(x, y)


def log_evidence():
    joint = stats.norm.logpdf(MEAN, 0, 100).sum() + stats.norm.logpdf(Y, X @ MEAN).sum()
    return joint + 0.5 * np.linalg.slogdet(2 * np.pi * COVARIANCE)[1]


def assert_exact(fit, tolerance):
    whiten = np.linalg.inv(np.linalg.cholesky(COVARIANCE))
    root = whiten @ fit.params.scale_tril
    assert np.abs(whiten @ (fit.params.loc - MEAN)).max() < tolerance
    assert np.abs(root @ root.T - np.eye(3)).max() < tolerance
    assert abs(fit.elbo - log_evidence()) < tolerance


@pytest.mark.parametrize("name", ["vi", "laplace", "batch_and_match", "dadvi"])
def test_a_gaussian_is_recovered(name):
    fit = getattr(inference, name)(regression)(KEY, X, Y)
    assert_exact(fit, 0.03)
    assert np.isfinite(fit.losses).all() and fit.khat < 0.7 and fit.num_gradients > 0


def test_a_fit_samples_scores_starts_mcmc_and_takes_new_data_without_compiling():
    fit = inference.vi(regression)(KEY, X, Y)
    assert z_normal(fit.sample(KEY, 2000)["b"][None], MEAN, SD) < MAX_Z
    close(fit.log_prob({"b": MEAN}), stats.multivariate_normal(MEAN, COVARIANCE).logpdf(MEAN), 0.01)
    assert abs(fit.summary()["b[2]"]["sd"] / SD[2] - 1) < 0.05
    with compilations() as names:
        shifted = inference.vi(regression)(KEY, X, Y + 7)
    assert not names and abs(shifted.params.loc[0] - MEAN[0] - 7) < 0.02
    with tolerated("cannot be judged", "diverged", "never moved"):
        short = inference.mcmc(regression, init=fit, num_warmup=0, num_samples=1)(KEY, X, Y)
    assert np.abs((short.samples["b"] - MEAN) / SD).max() < 5
    assert len(set(short.samples["b"][:, 0, 0].tolist())) == 4


def test_a_whole_fit_works_under_jit_and_vmap():
    args = (KEY, X, np.stack([Y, Y + 7]))
    program = jax.jit(jax.vmap(inference.vi(regression), (None, None, 0))).trace(*args)
    assert not any(word in str(program.jaxpr) for word in ("callback", "device_put"))
    fits = program.lower().compile()(*args)
    assert_exact(jax.tree.map(lambda x: x[0], fits), 0.03)
    assert abs(fits.summary()["run 1: b[0]"]["mean"] - MEAN[0] - 7) < 0.03


def test_mean_field_finds_the_conditional_scales_and_says_that_it_is_poor():
    with inference_warnings() as texts:
        fit = inference.vi(regression, inference.mean_field())(KEY, X, Y)
    assert np.abs((fit.params.loc - MEAN) / SD).max() < 0.05
    assert np.abs(fit.params.scale * np.sqrt(np.diag(np.linalg.inv(COVARIANCE))) - 1).max() < 0.08
    assert len(texts) == 1 and "k-hat" in texts[0]


def test_above_a_few_hundred_dimensions_the_guide_is_low_rank():
    scales = np.geomspace(0.01, 100, 400)

    def model():
        shared = pp.sample("shared", dist.Normal())
        pp.sample("x", dist.Normal(scales * (5 + 0.2 * shared), scales))

    fit = inference.vi(model)(KEY)
    sds = np.sqrt(fit.params.scale**2 + (fit.params.factor**2).sum(1))
    assert np.abs(sds / np.append(1, scales * 1.04**0.5) - 1).max() < 0.1
    assert abs(fit.elbo) < 0.3


def test_supports_that_depend_on_latents_in_a_pytree_model():
    def model():
        a = pp.sample("tree", {"a": dist.Uniform(1, 3), "w": dist.Normal(jnp.zeros(2))})["a"]
        pp.sample("b", dist.Uniform(0, a))

    with tolerated("k-hat"):
        fit = inference.vi(model)(KEY)
    draws = fit.resample(KEY, 4000)
    assert np.isfinite(fit.losses).all() and draws["tree"]["w"].shape == (4000, 2)
    assert (draws["b"] < draws["tree"]["a"]).all()
    assert (
        z_independent(draws["b"], 1.0) < MAX_Z and z_independent(draws["b"] > 2, 0.094535) < MAX_Z
    )


def test_log_prob_has_the_jacobian_and_resampling_corrects_a_fit():
    with tolerated("k-hat"):
        fit = inference.laplace(lambda: pp.sample("x", dist.Gamma(8.0)))(KEY)
    close(fit.log_prob({"x": 5.0}), stats.lognorm(8**-0.5, scale=8).logpdf(5), 1e-3)
    assert z_independent(fit.resample(KEY, 5000)["x"], 8.0) < MAX_Z
    assert z_independent(fit.sample(KEY, 5000)["x"], 8.0) > MAX_Z


def funnel():
    v = pp.sample("v", dist.Normal(0, 3))
    pp.sample("x", dist.Normal(0, jnp.exp(v / 2)), sample_shape=9)


def test_a_flow_recovers_the_neck_of_a_funnel():
    with tolerated("k-hat"):
        fit = inference.vi(funnel, inference.flow(num_layers=4, width=16), reparameterize=False)(
            KEY
        )
    assert abs(fit.sample(KEY, 20_000)["v"].var() / 9 - 1) < 0.15
    noise = np.random.default_rng(0).normal(size=10).astype("f")
    x, log_q = fit.params.draw(noise[None])
    jacobian = jax.jit(jax.jacfwd(lambda z: fit.params.draw(z[None])[0][0]))(noise)
    close(log_q[0], stats.norm.logpdf(noise).sum() - np.linalg.slogdet(jacobian)[1], 1e-3)
    close(fit.params.log_prob(x), log_q, 1e-3)


def test_a_bad_fit_warns():
    with inference_warnings() as texts:
        fit = inference.vi(funnel, reparameterize=False)(KEY)
    assert -3 < fit.elbo < 0 and any("k-hat" in text for text in texts)
    with inference_warnings() as texts:
        inference.vi(funnel, optimizer=optax.sgd(1e-5), num_steps=100, reparameterize=False)(KEY)
    assert any("not converged" in text for text in texts)


def test_pathfinder_is_exact_when_isotropic_and_weighs_modes():
    def model(weight):
        modes = dist.Normal(jnp.array([[-1.0], [1.0]]) * jnp.ones(3), 0.1).to_event(1)
        pp.sample(
            "x", dist.MixtureSameFamily(dist.Categorical(jnp.array([weight, 1 - weight])), modes)
        )

    fit = inference.pathfinder(model, num_paths=8)(KEY, 0.25)
    assert abs(fit.elbo) < 0.01
    assert z_independent(fit.sample(KEY, 4000)["x"][:, 0] < 0, 0.25) < MAX_Z


def test_one_strong_update_of_batch_and_match_is_exact(x64):
    rng = np.random.default_rng(0)
    z, truth = rng.normal(size=(5, 3)), np.cov(rng.normal(size=(3, 9)))
    found = match(z, (1 - z) @ np.linalg.inv(truth), 1e10)
    close((found.loc, found.scale_tril @ found.scale_tril.T), (np.ones(3), truth), 1e-6)


def test_a_low_rank_density():
    rng = np.random.default_rng(0)
    q = approximations.LowRank(np.ones(4), np.arange(1.0, 5), rng.normal(size=(4, 2)))
    x, log_q = q.draw(rng.normal(size=(3, 6)))
    covariance = np.diag(q.scale**2) + q.factor @ q.factor.T
    close(log_q, stats.multivariate_normal(q.loc, covariance).logpdf(x))


def test_pareto_shape():
    x = np.random.default_rng(0).exponential(size=(200, 4000))
    for rate in (0.2, 0.7):
        shapes = jax.jit(jax.vmap(psis.smooth))((1 - rate) * x)[1]
        # The prior pulls the estimate a twentieth of the way to a half.
        assert z_independent(shapes, 0.95 * (1 - rate) + 0.025) < MAX_Z
    assert psis.smooth(jnp.zeros(100))[1] == 0


def test_minibatches_with_an_automatic_guide():
    assert_exact(inference.vi(regression, batch_size={"rows": 20})(KEY, X, Y), 0.1)
    with model_error("batch_size", "'rows'"):
        inference.vi(regression, batch_size={"row": 20})(KEY, X, Y)


def noisy(params, y):
    def row(y):
        pp.sample("y", dist.Normal(pp.sample("z", dist.Normal(params["mean"]))), obs=y)

    pp.plate("rows", row)(y)


def test_an_amortised_guide_and_the_models_parameters_are_learnt_from_minibatches():
    def guide(params, y):
        encode = lambda y: pp.sample("z", dist.Normal(params[0](y), jnp.exp(params[1])))  # noqa: E731
        pp.plate("rows", encode)(y)

    network = eqx.nn.MLP("scalar", "scalar", 1, 0, key=KEY)
    options = {"batch_size": {"rows": 50}, "model_params": {"mean": 0.0}}
    run = inference.vi(noisy, inference.custom_guide(guide, (network, 0.0)), **options)
    y = 1 + 2**0.5 * np.random.default_rng(0).normal(size=500)
    fit = run(KEY, y)
    close(fit.model_params["mean"], y.mean(), 0.02)
    close(fit.params[0](jnp.array(3.0)), (3 + y.mean()) / 2, 0.02)
    close(np.exp(2 * fit.params[1]), 0.5, 0.02)
    close(fit.elbo, stats.norm.logpdf(y, y.mean(), 2**0.5).sum(), 1e-3)
    draws = fit.sample(KEY, 3)
    assert draws["z"].shape == (3, 500) and np.isfinite(fit.log_prob({"z": draws["z"][0]}))
    with compilations() as names:
        close(run(KEY, y + 1).model_params["mean"], y.mean() + 1, 0.02)
    assert not names
    with model_error("'z'", "custom_guide"):
        inference.vi(noisy, **options)(KEY, y)


def test_a_flax_network_can_amortise_a_guide():
    network = nn.Dense(1)

    def guide(params, y):
        pp.sample("z", dist.Normal(network.apply(params, y[:, None])[:, 0], 0.5**0.5))

    def model(y):
        pp.sample("y", dist.Normal(pp.sample("z", dist.Normal(), sample_shape=3)), obs=y)

    start = network.init(KEY, jnp.ones(1))
    fit = inference.vi(model, inference.custom_guide(guide, start))(KEY, [-1.0, 0.5, 2.0])
    close(network.apply(fit.params, jnp.array([3.0]))[0], 1.5, 0.02)


def test_an_automatic_guide_learns_the_models_parameters_with_any_objective():
    options = {"model_params": {"mean": 0.0}, "objective": inference.iw_elbo(8)}
    with tolerated("k-hat"):
        fit = inference.vi(noisy, **options)(KEY, [1.0, 2.0])
    close(fit.model_params["mean"], 1.5, 0.05)
    close(fit.elbo, stats.norm.logpdf([1, 2], 1.5, 2**0.5).sum(), 0.05)


def test_mistakes():
    def stepped():
        pp.factor("f", jnp.floor(pp.sample("x", dist.Normal())))

    with model_error("may jump"):
        inference.vi(stepped)(KEY)
    with model_error("may jump"):
        inference.vi(lambda: pp.factor("f", jnp.copysign(1.0, pp.sample("x", dist.Normal()))))(KEY)
    with model_error("cannot start", "'f'"):
        inference.vi(lambda: pp.factor("f", jnp.log(-1 - pp.sample("x", dist.Normal()) ** 2)))(KEY)
    with model_error("nan"):
        inference.laplace(regression)(KEY, X, Y * np.nan)
    for options in ({"guide": regression}, {"optimizer": 0.1}, {"num_steps": 0}):
        with model_error(next(iter(options))):
            inference.vi(regression, **options)


def test_slips_in_a_custom_guide_are_named():
    with pytest.warns(inference.InferenceWarning, match=r"params\['loc'\] is the integer 0"):
        guide = inference.custom_guide(lambda params: None, {"loc": 0, "log_scale": 0.0})
    with model_error("every argument of the model"):
        inference.vi(regression, guide)(KEY, X, Y)
