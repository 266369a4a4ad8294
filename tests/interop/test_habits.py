"""Habits of NumPyro's users, under the algorithms, against closed forms."""

import functools
from pathlib import Path

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import numpyro_models
import pytest
from helpers import KEY, MAX_Z, close, model_error, tolerated, z_independent, z_normal
from numpyro import deterministic, handlers, optim, param, plate, sample, subsample
from numpyro.contrib import module
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import autoguide
from scipy import special, stats

import probprim as pp
from probprim import inference

RNG = np.random.default_rng(0)
Y = 2 + 3 * RNG.normal(size=400)


@pytest.mark.slow
def test_a_size_is_read_from_the_data_and_plates_name_the_dimensions(tmp_path):
    def model(codes, y):
        with plate("groups", int(np.max(codes)) + 1):
            effect = sample("effect", dist.Normal().expand([2]).to_event(1))
        with plate("rows", len(y), subsample_size=2):
            mean = deterministic("mean", effect[subsample(codes, 0), 0])
            sample("y", dist.Normal(mean, param("scale", 2.0)), obs=subsample(y, 0))

    posterior = inference.mcmc(pp.from_numpyro(model))(KEY, np.arange(12) % 3, Y[:12])
    # MCMC takes all the rows, and holds a parameter at its first value.
    mean = Y[:12].reshape(4, 3).sum(0) / 8
    assert z_normal(posterior.samples["effect"][..., 0], mean, 0.5**0.5) < MAX_Z
    posterior.save(tmp_path / "run")
    loaded = inference.load(tmp_path / "run").samples
    assert pp.predict(pp.from_numpyro(model))(KEY, loaded, np.arange(12) % 3, Y[:12])["y"].std() > 2
    data = posterior.to_arviz(coords={"groups": list("abc")})
    assert data.posterior["effect"].dims[2:] == ("groups", "effect_dim_1")
    assert data.posterior["mean"].dims[2:] == data.log_likelihood["y"].dims[2:] == ("rows",)
    assert data.posterior["groups"].values.tolist() == list("abc")


def noisy(y):
    """The evidence is highest at the data's own mean and variance."""
    loc, scale = param("loc", 0.0), param("scale", 1.0, constraint=constraints.positive)
    with plate("rows", len(y)):
        sample("y", dist.Normal(sample("z", dist.Normal(loc, scale))), obs=subsample(y, 0))


def amortised(y):
    loc, share = param("loc", 0.0), param("share", 0.5, constraint=constraints.unit_interval)
    with plate("rows", len(y), subsample_size=50):
        sample("z", dist.Normal(loc + share * (subsample(y, 0) - loc), share**0.5))


@pytest.mark.slow
def test_a_guide_and_a_model_learn_their_parameters_from_minibatches(tmp_path):
    sizes = set()

    def model(y):
        with handlers.trace() as sites:
            noisy(y)
        sizes.add(len(sites["z"]["value"]))

    model, guide = pp.from_numpyro(model), pp.from_numpyro(amortised)
    fit = inference.vi(model, guide)(KEY, Y)
    expected = {"loc": Y.mean(), "scale": (Y.var() - 1) ** 0.5, "share": 1 - 1 / Y.var()}
    close(fit.params, expected, 0.03)
    assert sizes == {50, 400}
    assert abs(fit.elbo - stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()) < 0.5
    draws = fit.sample(KEY, 4)
    assert draws["z"].shape == (4, 400)
    # Predictions use what was learnt, so new rows are as spread as the old.
    fewer = jax.tree.map(lambda x: x[:2], draws)
    del fewer["z"]
    assert abs(pp.predict(model, num_samples=10)(KEY, fewer, Y)["y"].std() / Y.std() - 1) < 0.06
    with model_error("do not say what value numpyro.param('loc')"):
        pp.predict(model)(KEY, {str(name): x for name, x in draws.items()}, Y)
    close(*(pp.predict(model)(KEY, x, Y)["y"] for x in (dict(draws), draws)))
    fit.save(tmp_path / "fit")
    for like in (fit, (functools.partial(model, Y), functools.partial(guide, Y))):
        loaded = inference.load(tmp_path / "fit", like=like)
        close((loaded.params, dict(loaded.sample(KEY, 4))), (fit.params, dict(draws)))


def located(y):
    rate = sample("rate", dist.LogNormal())
    with plate("rows", len(y), subsample_size=40):
        sample("y", dist.Normal(jnp.log(rate), 3.0), obs=subsample(y, 0))


VARIANCE = 1 / (1 + len(Y) / 9)
MEAN = VARIANCE * Y.sum() / 9


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_automatic_guides_subsample(kind, tmp_path):
    guide = kind and pp.from_numpyro(kind(located))
    with tolerated("k-hat"):
        fit = inference.vi(pp.from_numpyro(located), guide)(KEY, Y)
    draws = fit.sample(KEY, 4000)
    logs = np.log(draws["rate"])
    assert list(draws) == ["rate"]
    assert abs(logs.mean() - MEAN) < 0.3 * VARIANCE**0.5 and abs(logs.var() / VARIANCE - 1) < 0.25
    fit.save(tmp_path / "fit")
    close(inference.load(tmp_path / "fit", like=fit).sample(KEY, 4000)["rate"], draws["rate"])


@pytest.mark.slow
def test_a_point_mass_finds_the_mode():
    guide = pp.from_numpyro(autoguide.AutoDelta(located))
    with tolerated("k-hat"):
        fit = inference.vi(pp.from_numpyro(located), guide)(KEY, Y)
    assert abs(np.log(fit.params["rate_auto_loc"]) - (MEAN - VARIANCE)) < 0.05
    with model_error("point masses"):
        fit.log_prob({"rate": 1.0})


def linear_of_nnx():
    # A release of Flax can lag behind JAX, whose private names its nnx imports.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return module.nnx_module("net", nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


NETWORKS = {
    "linen": lambda: module.flax_module("net", flax.linen.Dense(1), input_shape=(1,)),
    "nnx": linear_of_nnx,
}


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_is_learnt(network):
    x = np.linspace(-1, 1, 50)[:, None]

    def model(x, y):
        sample("spare", dist.Normal())
        sample("y", dist.Normal(NETWORKS[network]()(x), 0.3), obs=y)

    learnt = inference.vi(pp.from_numpyro(model))(KEY, x, 2 * x - 1).model_params["net$params"]
    close(learnt, {"kernel": np.array([[2.0]]), "bias": np.array([-1.0])}, 0.02)


@pytest.mark.slow
def test_a_network_with_a_prior_has_latents_and_no_parameters():
    def model(x):
        net = module.random_flax_module("net", flax.linen.Dense(1), dist.Normal(), input_shape=(1,))
        sample("y", dist.Normal(net(x)), obs=x)

    fit = inference.vi(pp.from_numpyro(model))(KEY, np.array([[-1.0], [1.0]]))
    assert fit.model_params is None
    assert abs(fit.summary()["net/kernel[0, 0]"]["mean"] - 2 / 3) < 0.05


@pytest.mark.slow
def test_latents_that_are_marked_to_enumerate_are_summed_out_for_a_guide():
    rng = np.random.default_rng(1)
    y = np.r_[rng.normal(-4, 1, 150), rng.normal(4, 1, 50)]

    def model(y):
        share = sample("share", dist.Beta(1.0, 1.0))
        with plate("rows", len(y), subsample_size=50):
            z = sample("z", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(8.0 * z - 4), obs=subsample(y, 0))

    def guide(y):
        mean = param("mean", 0.5, constraint=constraints.unit_interval)
        total = param("total", 50.0, constraint=constraints.positive)
        sample("share", dist.BetaProportion(mean, total))

    fit = inference.vi(pp.from_numpyro(model), pp.from_numpyro(guide))(KEY, y)
    assert abs(fit.params["mean"] - 51 / 202) < 0.01 and abs(fit.params["total"] / 202 - 1) < 0.15
    assert np.mean(fit.sample(KEY, 10)["z"] == (y > 0)) > 0.99


def test_parameters_that_cannot_be_learnt_are_refused():
    def model():
        sample("x", dist.Normal(0, 1 + param("scale", 0.0, constraint=constraints.positive)))

    with model_error("'scale' is not inside its constraint"):
        inference.vi(pp.from_numpyro(model))(KEY)
    with model_error("model_params", "'scale'"):
        inference.vi(pp.from_numpyro(lambda _: model()), model_params=1.0)(KEY)


def one_batch(y):
    with plate("rows", 10 * len(y), subsample_size=len(y)):
        sample("y", dist.Normal(sample("x", dist.Normal())), obs=y)


MISTAKES = {
    "Pass pp.from_numpyro(model)": lambda: inference.mcmc(located),
    "pp.from_numpyro(guide)": lambda: inference.vi(pp.from_numpyro(noisy), amortised),
    "optax.adam": lambda: inference.vi(pp.from_numpyro(noisy), optimizer=optim.Adam(0.1)),
    "one batch of plate 'rows'": lambda: inference.vi(pp.from_numpyro(one_batch)),
    "inference.laplace": lambda: inference.vi(
        pp.from_numpyro(located), pp.from_numpyro(autoguide.AutoLaplaceApproximation(located))
    ),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_newcomers_mistake_gets_its_remedy(remedy):
    with model_error(remedy):
        MISTAKES[remedy]()(KEY, Y)


def autoregression(y, future=0):
    slope = sample("slope", dist.Normal())

    def step(last, _):
        return (sample("y", dist.Normal(slope * last)),) * 2

    with handlers.condition(data={"y": y[1:]}):
        ys = scan(step, y[0], None, length=len(y) - 1 + future)[1]
    if future:
        deterministic("forecast", ys[-future:])


def test_a_scan_that_runs_past_its_data_forecasts():
    model, y = pp.from_numpyro(autoregression), np.array([1.0, 3.0, 2.0, 8.0])
    draws = pp.predict(model)(KEY, {"slope": np.full(4000, 0.5)}, y, future=2)
    errors = draws["forecast"] - np.array([4.0, 2.0])
    assert z_independent(np.c_[errors, errors**2], [0, 0, 1, 1.25]) < MAX_Z
    assert np.all(draws["y"][:, :3] == y[1:])
    target = pp.unconstrain(model)(y, future=2)
    expected = stats.norm.logpdf([0.5, *(y[1:] - y[:-1] / 2), 3 - 4, 1 - 1.5]).sum()
    close(target.log_density(np.array([0.5, 3.0, 1.0])), expected)


@pytest.mark.slow
def test_obs_mask_leaves_coordinates_only_for_the_gaps():
    model = pp.from_numpyro(numpyro_models.imputation)
    assert pp.unconstrain(model)().size == 1 + (~numpyro_models.SEEN).sum()
    assert inference.mcmc(model)(KEY).summary().column("r_hat").size  # A drift would warn.
    gaps = pp.predict(model, num_samples=1000)(KEY, {"mean": 5.0})["x"][:, ~numpyro_models.SEEN]
    assert z_independent(gaps, 5.0) < MAX_Z


@pytest.mark.slow
def test_files_with_a_coordinate_for_every_entry_of_obs_mask_open_with_their_model():
    folder = Path(__file__).parents[1] / "inference/storage/files/v2"
    model = pp.from_numpyro(numpyro_models.imputation)
    posterior = inference.load(folder / "obs_mask.npz", like=model)
    assert posterior.state.chains.state.position.shape == (2, 6)
    assert "y" in posterior.to_arviz().log_likelihood
    draws = inference.load(folder / "fit_obs_mask.npz", like=model).sample(KEY, 3)
    assert draws["x_unobserved"].shape == (3, 5)


@pytest.mark.slow
def test_a_mixture_on_a_torus_is_summed_out():
    rng = np.random.default_rng(1)
    angles = rng.uniform(-3, 3, (4, 2))

    def component(means, k):
        plain = dist.SineBivariateVonMises(
            means[k], -means[k], 2.0 + k, 3.0, weighted_correlation=jnp.array([0.3, 0.6])[k]
        )
        return dist.SineSkewed(plain, jnp.array([[0.2, -0.3], [0.0, 0.5]])[k])

    def model():
        means = sample("means", dist.Normal().expand([2]))
        with plate("rows", 4):
            k = sample(
                "k", dist.Categorical(jnp.array([0.3, 0.7])), infer={"enumerate": "parallel"}
            )
            sample("y", component(means, k), obs=angles)

    means = jnp.array([0.5, -1.0])
    terms = jax.jit(lambda: [component(means, k).log_prob(angles) for k in (0, 1)])()
    expected = special.logsumexp(terms, 0, [[0.3], [0.7]]).sum() + stats.norm.logpdf(means).sum()
    target = pp.unconstrain(pp.from_numpyro(model), discrete="sum")()
    close(jax.jit(lambda t: t.precompute().log_density(means))(target), expected, 1e-4)
    target.check()
