import functools

import jax
import jax.numpy as jnp
import line
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, inference_warnings, model_error, z_independent
from jax import lax
from line import DESIGN, X, Y, regression
from scipy import special, stats
from sklearn.datasets import load_iris

import probprim as pp
from probprim import inference
from probprim._util import memory
from probprim.inference.results import inference_data
from probprim.inference.results.inference_data import to_arviz

az = pytest.importorskip("arviz")
IS_OLD = az.__version__.startswith("0.")
DAYS = ["mon", "tue", "wed", "thu", "fri", "sat"]
NAMED = {"dims": {"y": ["day"], "mean": ["day"]}, "coords": {"day": DAYS}}
GROUPS = {"posterior", "sample_stats", "log_likelihood", "log_prior", "observed_data"}


def groups(data):
    return set(data.groups() if IS_OLD else data.children)


def exact_loo():
    precision = np.linalg.inv(DESIGN @ DESIGN.T + np.eye(6))
    sds = np.diag(precision) ** -0.5
    return stats.norm.logpdf(precision @ Y * sds**2, 0, sds).sum()


def elpd(data):
    found = az.loo(data)
    return found.elpd_loo if IS_OLD else found.elpd


@functools.cache
def converted():
    return line.posterior().to_arviz(predictive=KEY, prior=KEY, **NAMED)


@pytest.mark.slow
def test_the_groups_have_names_labels_and_the_right_numbers():
    data, samples = converted(), line.posterior().samples
    assert groups(data) == GROUPS | {"posterior_predictive", "prior", "prior_predictive"}
    assert list(data.posterior.data_vars) == ["line.slope", "line.offset", "part.spare", "mean"]
    assert set(data.sample_stats.data_vars) == set(line.posterior().stats)
    close(data.posterior["line.slope"].values, samples["line"].slope, 0)
    close(data.observed_data["y"].sel(day="tue").values, Y[1])
    close(data.log_likelihood["y"].values, stats.norm.logpdf(Y, samples["mean"]))
    assert data.log_likelihood["y"].dims == ("chain", "draw", "day")
    noise = (data.posterior_predictive["y"] - data.posterior["mean"]).values.reshape(-1, 6)
    assert max(z_independent(noise, 0), z_independent(noise**2, 1)) < MAX_Z
    assert z_independent(data.prior_predictive["y"].values[0] ** 2, 2 + X**2) < MAX_Z


def test_loo_is_exact_and_compare_prefers_the_right_model():
    assert abs(elpd(converted()) - exact_loo()) < 0.15
    worse = inference.mcmc(regression)(KEY, X[[3, 0, 5, 1, 4, 2]], Y).to_arviz(**NAMED)
    assert abs(elpd(worse) - exact_loo()) > 0.5
    assert list(az.compare({"worse": worse, "right": converted()}).index) == ["right", "worse"]


@pytest.mark.slow
def test_arvizs_plots_work():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    pyplot.close("all")
    names = ["line.slope", "line.offset"]
    az.plot_trace(converted(), var_names=names)
    az.plot_pair(converted(), var_names=names)
    az.plot_ppc(converted(), num_pp_samples=5) if IS_OLD else az.plot_ppc_dist(
        converted(), num_samples=5
    )
    assert len(pyplot.get_fignums()) == 3
    pyplot.close("all")


@pytest.mark.slow
def test_the_data_are_those_of_the_fit_and_cross_jit():
    data = {"y": Y.astype("f")}
    posterior = inference.mcmc(lambda: regression(jnp.asarray(X), data["y"]))(KEY)
    data["y"][:] = 0
    data["y"] = Y + 5
    found = jax.jit(lambda x: x)(posterior).to_arviz()
    assert groups(found) == GROUPS
    close(found.observed_data["y"].values, Y)
    close(found.log_likelihood["y"].values, stats.norm.logpdf(Y, posterior.samples["mean"]))


@pytest.mark.slow
def test_a_loaded_run_has_data_only_with_its_model(tmp_path):
    line.posterior().save(path := tmp_path / "run")
    assert groups(inference.load(path).to_arviz()) == {"posterior", "sample_stats"}
    with model_error("like="):
        inference.load(path).to_arviz(predictive=KEY)
    for like in (line.bound, line.posterior()):
        found = inference.load(path, like).to_arviz(**NAMED)
        assert found.log_likelihood["y"].equals(converted().log_likelihood["y"])
    template = inference.mcmc(regression)(KEY, X, -Y)
    assert "log_likelihood" not in groups(inference.load(path, template).to_arviz())


@pytest.mark.slow
def test_a_fit_is_one_chain():
    data = line.fit().to_arviz()
    assert groups(data) == GROUPS and data.posterior["mean"].shape == (1, 4000, 6)
    assert abs(elpd(data) - exact_loo()) < 0.15
    evidence = stats.multivariate_normal.logpdf(Y, cov=DESIGN @ DESIGN.T + np.eye(6))
    close(data.sample_stats["log_weight"].values.mean(), evidence, 1e-3)


def from_prior(model, **options):
    """Any draws will do to test what is computed from them."""
    frozen = pp.freeze(model)()
    run = jax.vmap(jax.vmap(pp.trace(frozen)))(jax.random.split(KEY, (2, 20)))
    return run.values, to_arviz(
        frozen, run.values, run.active, {"lp": np.zeros((2, 20))}, **options
    )


@pytest.mark.slow
def test_masked_points_are_left_out_and_factors_are_scored_on_request():
    seen = np.array([True, False, True, True, False, True])

    def model():
        m = pp.sample("m", dist.Normal())
        pp.sample("y", dist.Normal(m), obs=np.ma.array(Y, mask=~seen))
        pp.sample(
            "grid", dist.Normal(m).expand((2, 3)).mask(seen.reshape(2, 3)), obs=Y.reshape(2, 3)
        )
        pp.sample("flat", dist.Uniform(0, 1), obs=np.array([0.5, 0.25]))
        pair = {"u": np.ma.array(Y, mask=~seen), "v": Y}
        pp.sample("pair", {"u": dist.Normal(m), "v": dist.Normal(m)}, obs=pair)
        pp.factor("penalty", -(m**2))

    values, data = from_prior(model, dims={"y": ["day"]}, coords={"day": DAYS}, predictive=KEY)
    assert list(data.log_likelihood.data_vars) == ["y", "grid", "flat", "pair"]
    assert np.array_equal(np.isnan(data.observed_data["pair.u"]), ~seen)
    terms = stats.norm.logpdf(Y, values["m"][..., None])
    close(data.log_likelihood["pair"].values, terms * (1 + seen))
    assert data.log_likelihood["flat"].shape == (2, 20, 2)
    assert list(data.observed_data["y_point"]) == ["mon", "wed", "thu", "sat"]
    for name in ("y", "grid"):
        close(data.observed_data[name].values, Y[seen])
        close(data.log_likelihood[name].values, terms[..., seen])
        assert data.posterior_predictive[name].shape == (2, 20, 4)
    _, data = from_prior(model, log_likelihood=["penalty"])
    close(data.log_likelihood["penalty"].values, -(values["m"] ** 2))


@pytest.mark.slow
def test_branches_discrete_latents_and_inferred_gaps():
    def model():
        z = pp.sample("z", dist.Bernoulli(0.5))
        x = pp.sample("x", dist.Normal(), obs=np.ma.array([1.0, 0.0], mask=[False, True]))

        def extra():
            pp.sample("only", dist.Normal(pp.sample("b", dist.Normal())), obs=2.0)

        lax.cond(z, extra, lambda: None)
        pp.sample("y", dist.Normal(x + z), obs=np.zeros(2))

    values, data = from_prior(model, predictive=KEY)
    z, x = np.asarray(values["z"]), np.where([True, False], 1.0, values["x/missing"])
    close(data.log_likelihood["y"].values, stats.norm.logpdf(x + z[..., None]))
    assert data.observed_data["only"] == 2 and data.log_likelihood["x"].shape == (2, 20, 1)
    for found in (
        data.posterior["b"],
        data.log_likelihood["only"],
        data.posterior_predictive["only"],
    ):
        assert np.array_equal(np.isnan(found), z == 0)
    assert np.isnan(data.posterior["x.missing"]).mean() == 0.5


def test_latents_that_were_not_kept_are_never_drawn_from_the_prior():
    posterior = inference.mcmc(regression, keep=["mean"])(KEY, X, Y)
    with inference_warnings() as seen:
        assert groups(posterior.to_arviz()) == {"posterior", "sample_stats"}
    assert "'line' were not kept" in seen[0]
    with model_error("keep="):
        posterior.to_arviz(predictive=KEY)


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"dims": {"meen": ["day"]}}, "Did you mean 'mean'?"),
        ({"dims": {"y": ["day", "hour"]}}, "but it has 1"),
        ({"dims": {"y": ["draw"]}}, "without chain and draw"),
        ({"dims": {"mean": ["mean"]}}, "both a site"),
        ({"dims": {"y": ["day"]}, "coords": {"day": DAYS[1:]}}, "6 entries"),
        ({"dims": {"y": ["day"]}, "coords": {"days": DAYS}}, "Did you mean 'day'?"),
        ({"log_likelihood": ["mean"]}, "Choose from: y"),
        ({"predictive": True}, "predictive"),
    ],
)
def test_bad_options_get_a_plain_message(options, fragment):
    with model_error(fragment):
        line.posterior().to_arviz(**options)


def test_the_log_prior_serves_an_analysis_of_sensitivity():
    data, slope = converted(), line.posterior().samples["line"]
    close(data.log_prior["line"].values, stats.norm.logpdf(slope).sum(0), 1e-4)
    if not IS_OLD:
        assert az.psense_summary(data, var_names=["line.slope"])["prior"].iloc[0] > 0


@pytest.mark.slow
def test_the_labels_of_a_mixture_are_summed_out_of_the_pointwise_likelihood():
    def model(y):
        share = pp.sample("share", dist.Beta(2, 2))
        means = pp.sample("means", dist.Normal(jnp.array([1.5, 5.0]), 0.5))
        sds = pp.sample("sds", dist.HalfNormal(1), sample_shape=2)
        k = pp.sample("k", dist.Bernoulli(share), sample_shape=len(y))
        pp.sample("y", dist.Normal(means[k], sds[k]), obs=y)

    y = load_iris().data[:, 2]
    posterior = inference.mcmc(model)(KEY, y)
    share, means, sds = (np.asarray(posterior.samples[x]) for x in ("share", "means", "sds"))
    terms = stats.norm.logpdf(y, means[..., None], sds[..., None])
    weights = np.stack([1 - share, share], -1)[..., None]
    data = posterior.to_arviz()
    close(data.log_likelihood["y"].values, special.logsumexp(terms, -2, b=weights), 1e-4)
    assert elpd(data) == pytest.approx(-205.6, abs=0.5)


@pytest.mark.slow
def test_a_marginalised_model_has_the_rows_that_were_written():
    def local_level(y):
        def step(x, reading):
            x = pp.sample("x", dist.Normal(x, scale))
            pp.sample("y", dist.Normal(x, 0.5), obs=reading)
            return x, None

        scale = pp.sample("scale", dist.LogNormal(0, 0.5))
        lax.scan(step, 0.0, y)

    posterior = inference.mcmc(pp.marginalize(local_level))(KEY, Y)
    data, x = posterior.to_arviz(predictive=KEY), np.asarray(posterior.samples["x"])
    close(data.observed_data["y"].values, Y)
    close(data.log_likelihood["y"].values, stats.norm.logpdf(Y, x, 0.5), 1e-4)
    errors = data.posterior_predictive["y"].values - x
    assert z_independent(errors.reshape(-1, 6) ** 2, 0.25) < MAX_Z


@pytest.mark.slow
def test_loo_of_an_occupancy_model_is_that_of_leaving_each_visit_out():
    def model(site, y):
        psi, p = (pp.sample(name, dist.Beta(1, 1)) for name in ("psi", "p"))
        z = pp.sample("z", dist.Bernoulli(psi), sample_shape=60)
        pp.sample("y", dist.Bernoulli(z[site] * p), obs=y)

    def log_sites(hits, visits):
        return np.log(psi * p**hits * (1 - p) ** (visits - hits) + (1 - psi) * (hits == 0))

    rng, site = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    y = rng.binomial(1, 0.3 * rng.binomial(1, 0.6, 60)[site])
    psi, p = np.reshape(np.meshgrid(*[np.linspace(0.005, 0.995, 100)] * 2), (2, -1, 1))
    hits = np.bincount(site, y)
    joint = log_sites(hits, 4).sum(1, keepdims=True)
    without = joint - log_sites(hits[site], 4) + log_sites(hits[site] - y, 3)
    exact = (special.logsumexp(joint) - special.logsumexp(without, 0)).sum()
    data = inference.mcmc(model)(KEY, site, y).to_arviz()
    assert elpd(data) == pytest.approx(exact, abs=0.3)
    rates = (data.posterior["z"].values * data.posterior["p"].values[..., None])[..., site]
    data.log_likelihood["y"].values[:] = stats.bernoulli.logpmf(y, rates)
    assert elpd(data) > exact + 5


@pytest.mark.slow
def test_batches_keep_a_point_whose_branch_only_a_late_draw_takes(monkeypatch):
    def model():
        def row(level):
            lax.cond(m > level, lambda: pp.sample("y", dist.Normal(m, 0.01), obs=0.0), lambda: 0.0)

        m = pp.sample("m", dist.Normal())
        jax.vmap(row)(jnp.array([-1.0, 50.0, 5.5]))

    monkeypatch.setattr(memory, "_AT_ONCE_ON_A_CPU", 9)
    monkeypatch.setattr(inference_data, "_PREDICTED_AT_ONCE", 9)
    m, flags = np.arange(8.0)[None], {"m": np.ones((1, 8), bool)}
    data = to_arviz(pp.freeze(model)(), {"m": m}, flags, {"lp": m}, predictive=KEY)
    means = np.where(m[..., None] > [-1, 5.5], m[..., None], np.nan)
    assert list(data.log_likelihood["y_point"]) == [0, 2]
    np.testing.assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(0, means, 0.01), 1e-5)
    np.testing.assert_allclose(data.posterior_predictive["y"], means, atol=0.05)
    assert len(np.unique((data.posterior_predictive["y"].values - means)[..., 0].round(5))) == 8


def test_what_cannot_fit_in_memory_is_refused_with_its_predictions(monkeypatch):
    def model():
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=np.zeros(10_000))

    monkeypatch.setattr(memory, "capacity", lambda: 2.4e6)
    assert from_prior(model)[1].log_likelihood["y"].nbytes == 1.6e6
    with model_error("simulated data", "GB", "predictive="):
        from_prior(model, predictive=KEY)


def test_the_pointwise_likelihood_is_the_same_in_batches(monkeypatch):
    monkeypatch.setattr(memory, "_AT_ONCE_ON_A_CPU", 9000)
    batched = line.posterior().to_arviz(**NAMED).log_likelihood["y"]
    close(batched.values, converted().log_likelihood["y"].values)
