"""Hierarchies and chains as they are first written, against quadrature and calibration."""

import collections
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    TOO_SHORT,
    close,
    compilations,
    inference_warnings,
    model_error,
    tolerated,
    z_chains,
)
from scipy import special, stats

import probprim as pp
from probprim import inference
from probprim._util import cache, forms
from probprim.inference.initialization import coordinates
from probprim.target import transport

pytestmark = pytest.mark.slow

SUCCESSES = np.array([3, 5, 4, 9, 2, 6])


def coins(successes):
    scale = pp.sample("scale", dist.HalfNormal(1))
    logit = pp.sample("logit", dist.Normal(0, scale), sample_shape=6)
    pp.sample("k", dist.Binomial(10, logits=logit), obs=successes)


def exact_moments():
    """The means of the scale, its log, and the first logit."""
    scale = np.linspace(0.001, 5, 2500)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    logits = scale[:, None] * nodes
    terms = weights * stats.binom.pmf(SUCCESSES[:, None, None], 10, special.expit(logits))
    posterior = stats.halfnorm.pdf(scale) * terms.sum(-1).prod(0)
    first = (terms[0] * logits).sum(-1) / terms[0].sum(-1)
    return np.average([scale, np.log(scale), first], 1, posterior)


def z_worst(samples, shift=0.0):
    draws = np.stack([samples["scale"], np.log(samples["scale"]), samples["logit"][..., 0]], -1)
    return z_chains(draws, exact_moments() + shift)


@pytest.fixture(scope="module")
def posterior():
    with tolerated("diverged"):
        return inference.mcmc(coins)(KEY, SUCCESSES)


def test_a_centred_hierarchy_needs_no_options(posterior):
    assert z_worst(posterior.samples) < MAX_Z < z_worst(posterior.samples, 0.1)
    assert posterior.stats["diverging"].sum() <= 4
    assert set(posterior.samples) == {"scale", "logit"}
    assert posterior.reparameterization == "transported logit (6 groups of 1)"
    assert posterior.reparameterization in repr(posterior)
    assert posterior.reparameterization in posterior._repr_html_()
    with compilations() as names, tolerated("diverged"):
        inference.mcmc(coins)(KEY, SUCCESSES[::-1])
    assert names == []


def test_as_written_it_diverges_and_the_warning_says_where_and_what_is_left():
    def warning(rate):
        kernel = inference.nuts(target_acceptance=rate)
        with inference_warnings() as texts:
            run = inference.mcmc(funnel, kernel, reparameterize=False)(KEY)
        assert run.reparameterization is None
        return next(text for text in texts if "diverged" in text)

    def funnel():
        pp.sample("other", dist.Normal())
        pp.sample("x", dist.Normal(0, jnp.exp(pp.sample("v", dist.Normal(0, 3)))), sample_shape=2)

    first, last = warning(0.8), warning(0.99)
    assert "v is low" in first and "other" not in first
    assert 'reparameterize="always"' in first and "target_acceptance=0.95" in first
    assert "target_acceptance" not in last and "jax_enable_x64" in last


def test_a_saved_run_resumes_in_its_own_coordinates(posterior, tmp_path):
    posterior.save(tmp_path / "run")
    loaded = inference.load(tmp_path / "run", functools.partial(coins, SUCCESSES))
    assert loaded.reparameterization == posterior.reparameterization
    more = inference.resume(coins, num_samples=1000)
    with tolerated("diverged"):
        close(more(loaded.state, SUCCESSES).samples, more(posterior.state, SUCCESSES).samples, 0)
    with model_error("another model"):
        more(loaded, SUCCESSES + 1)


def many_groups(y, sd):
    scale = pp.sample("scale", dist.HalfNormal(1))
    effect = pp.sample(
        "effect", dist.Normal(pp.sample("mean", dist.Normal()), scale).expand((1000,))
    )
    pp.sample("y", dist.Normal(effect, sd), obs=y)


NOISE = np.random.default_rng(0).normal(size=1000)


def test_effects_that_round_to_their_mean_make_no_false_peak():
    target = pp.unconstrain(many_groups)(NOISE + 1, 1.0).reparameterize()
    log_scales = np.arange(-30.0, -7.0)
    points = np.c_[log_scales, np.tile(np.r_[0.0, NOISE[::-1]], (len(log_scales), 1))]
    # Down here the density of the log scale is proportional to the scale.
    heights = np.asarray(jax.lax.map(target.log_density, points)) - log_scales
    assert abs(heights[:10].max() - heights[-1]) < 1 and heights.max() < heights[-1] + 20


@pytest.mark.parametrize(
    "model, args",
    [(coins, (SUCCESSES,)), pytest.param(many_groups, (NOISE, 1.0), marks=pytest.mark.slow)],
)
def test_a_run_that_stopped_among_its_pilots_makes_the_same_draws(model, args, tmp_path, optimised):
    run = inference.mcmc(model, num_samples=20, checkpoint=tmp_path / "run", checkpoint_every=50)
    save, left = inference.Posterior.save, [True]
    with (
        mock.patch.object(inference.Posterior, "save", lambda *x: left and left.pop() and save(*x)),
        tolerated("diverged", *TOO_SHORT),
    ):
        whole = run(KEY, *args)
    with tolerated("diverged", *TOO_SHORT):
        resumed = inference.resume(model, num_samples=None)(inference.load(tmp_path / "run"), *args)
    assert whole.reparameterization is not None
    close(resumed.samples, whole.samples, 0)


def schools(y):
    scale = pp.sample("scale", dist.HalfNormal(1))
    effect = pp.sample(
        "effect", dist.Normal(pp.sample("mean", dist.Normal()), scale).expand(y.shape)
    )
    pp.sample("y", dist.Normal(effect), obs=y)


@pytest.mark.parametrize("options", [{"thin": 4}, {"kernel": inference.chees(), "num_chains": 32}])
def test_many_normal_groups_are_integrated_out_and_drawn_again(options, tmp_path):
    y, scales = 1.2 * NOISE[:150] + 0.5, np.linspace(0.001, 3, 1500)
    covariances = 1 + (1 + scales[:, None, None] ** 2) * np.eye(150)
    weights = np.linalg.solve(covariances, y)
    heights = stats.halfnorm.logpdf(scales) - (np.linalg.slogdet(covariances)[1] + weights @ y) / 2
    exact = np.average([scales, y[0] - weights[:, 0]], 1, special.softmax(heights))
    with tolerated("diverged"):
        run = inference.mcmc(schools, reparameterize="collapsed", **options)(KEY, y)
    assert run.reparameterization.startswith("integrated out mean, effect")
    draws = np.stack([run.samples["scale"], run.samples["effect"][..., 0]], -1)
    assert z_chains(draws, exact) < MAX_Z < z_chains(draws, exact + 0.1)
    plain, first = pp.unconstrain(schools)(y), {k: x[0, 0] for k, x in run.samples.items()}
    close(run.stats["lp"][0, 0], plain.log_density(plain.unconstrain(first)), 1e-4)
    run.save(tmp_path / "run")
    more = inference.resume(schools, num_samples=10)
    with tolerated("diverged", *TOO_SHORT):
        close(
            more(inference.load(tmp_path / "run").state, y).samples, more(run.state, y).samples, 0
        )


@pytest.mark.parametrize("num_scales, form", [(1, "full"), (3, "collapsed")])
def test_the_default_collapses_only_if_enough_is_left_to_sample(num_scales, form):
    def model():
        scales = pp.sample("scales", dist.HalfNormal(1), sample_shape=num_scales)
        effect = pp.sample("effect", dist.Normal(0, scales), sample_shape=300)
        pp.sample("y", dist.Normal(effect), obs=NOISE[: effect.size].reshape(effect.shape))

    assert coordinates.proposed(pp.unconstrain(model)(), True, True).reparameterization.form == form


def test_the_pilots_take_up_a_form_that_halves_the_work(monkeypatch):
    """The first form is made a poor one: all the coefficients meet in a few precise rows."""
    x = np.random.default_rng(1).normal(size=(4, 12))

    def regression():
        b = pp.sample("b", dist.Normal(0, pp.sample("s", dist.LogNormal())).expand((12,)))
        pp.sample("y", dist.Normal(x @ b, 0.003), obs=NOISE[:4])

    monkeypatch.setitem(forms.ROUGHNESS, "diagonal", 1.01)
    plain = pp.unconstrain(regression)()
    assert coordinates.proposed(plain, True, True).reparameterization.form == "diagonal"
    run = inference.mcmc(regression)(KEY)
    assert run.state.coordinates.form in ("collapsed", "full")
    logs = np.linspace(-4, 2, 500)
    heights = [
        stats.multivariate_normal(cov=np.exp(2 * s) * x @ x.T + 9e-6 * np.eye(4)).logpdf(NOISE[:4])
        for s in logs
    ]
    exact = np.average(logs, weights=special.softmax(heights + stats.norm.logpdf(logs)))
    assert z_chains(np.log(run.samples["s"]), exact) < MAX_Z


def two_modes(log_share):
    """The modes have like widths, so that a pilot chain is as likely to reach either."""
    x = pp.sample("x", dist.Normal(0, 3).expand((30,)))
    second = dist.MultivariateNormal(-np.ones(30), 0.04 * np.eye(30) + 0.001).log_prob(x)
    first = dist.Normal(1, 0.2).log_prob(x).sum()
    pp.factor("modes", jnp.logaddexp(first, second + log_share))


@pytest.mark.parametrize("seed", range(3))
def test_a_mode_of_negligible_mass_gets_no_chain_and_a_heavy_one_does(seed):
    key = jax.random.key(seed)
    run = inference.mcmc(two_modes)(key, -12.0)
    assert (run.samples["x"].mean(-1) > 0).all()
    assert "without a mode of negligible mass" in repr(run)
    with inference_warnings() as texts:
        run = inference.mcmc(two_modes)(key, -1.0)
    assert (run.samples["x"].mean(-1) < 0).any() and any("R-hat" in text for text in texts)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": inference.hmc(num_steps=3)},
        {"kernel": inference.mala(), "thin": 10},
        {"kernel": inference.chees(), "num_chains": 32, "num_samples": 200},
        {"kernel": inference.mams(), "num_chains": 32, "num_samples": 200},
        {"num_chains": 64, "num_samples": 100, "devices": jax.devices()[:2]},
        {"init": {"scale": 0.5, "logit": np.zeros(6)}},
        {"init": {"scale": 0.5}},
    ],
)
def test_every_gradient_kernel_and_layout(options):
    with tolerated("R-hat", "diverged"):
        run = inference.mcmc(coins, **options)(KEY, SUCCESSES)
    assert run.reparameterization and z_worst(run.samples) < MAX_Z


def test_a_kernel_of_the_users_gets_the_models_own_coordinates():
    own = dataclasses.replace(inference.mala(), any_coordinates=False)
    with tolerated(*TOO_SHORT):
        assert not inference.mcmc(coins, own, num_samples=10)(KEY, SUCCESSES).reparameterization
    with model_error("no form 'collapsed'", "'full'"):
        inference.mcmc(coins, reparameterize="collapsed")(KEY, SUCCESSES)
    with model_error("reparameterize", "always"):
        inference.mcmc(coins, reparameterize="yes")


def observe(mean):
    pp.sample("y", dist.Poisson(jnp.exp(mean)))


def scale():
    return pp.sample("scale", dist.HalfNormal(0.7))


def crossed():
    a, b = (pp.sample(x, dist.Normal(0, s), sample_shape=3) for x, s in zip("ab", (scale(), 1.0)))
    observe(a[np.arange(9) // 3] + b[np.arange(9) % 3])


def nested():
    parents = pp.sample("a", dist.Normal(), sample_shape=3)
    observe(pp.sample("b", dist.Normal(parents[np.arange(9) // 3], scale())))


def walk():
    s = scale()
    step = lambda x, _: (pp.sample("x", dist.Normal(0.8 * x, s)),) * 2  # noqa: E731
    observe(jax.lax.scan(step, 0.0, length=12)[1])


def process():
    gaps = np.abs(np.arange(4)[:, None] - np.arange(4))
    observe(pp.sample("f", dist.MultivariateNormal(0, scale() ** 2 * 0.7**gaps)))


def field():
    observe(pp.sample("f", pp.ICAR([(0, 1), (1, 2), (2, 3), (1, 3)], scale())))


@pytest.mark.parametrize("model", [crossed, nested, walk, process, field])
def test_each_structure_is_calibrated(model, optimised):
    """It runs under `jit`, with traced data."""

    def observed():
        return pp.condition(model, {"y": np.ones(pp.graph(model)().sites["y"].shape, int)})

    assert pp.unconstrain(observed())().reparameterize().reparameterization.needs_anchors
    short = functools.partial(inference.mcmc, num_chains=1, num_warmup=100, num_samples=200)
    with tolerated("diverged"):
        assert inference.calibrate(observed(), short, num_fits=100, num_draws=15)(KEY).passed


def calibration_in(form):
    def model():
        s = scale()
        a, b = (pp.sample(x, dist.Normal(0, s), sample_shape=3) for x in "ab")
        mean = a[np.arange(9) // 3] + b[np.arange(9) % 3]
        likelihood = dist.Normal(mean) if form == "collapsed" else dist.Poisson(jnp.exp(mean))
        pp.sample("y", likelihood, obs=np.ones(9, float if form == "collapsed" else int))

    assert pp.unconstrain(model)().reparameterize(form=form).reparameterization.form == form
    options = {"num_chains": 1, "num_warmup": 100, "num_samples": 200, "reparameterize": form}
    short = functools.partial(inference.mcmc, **options)
    with tolerated("diverged", "calibrat"):
        return inference.calibrate(model, short, num_fits=100, num_draws=15)(KEY)


@pytest.mark.parametrize("form", forms.ROUGHNESS)
def test_each_form_is_calibrated(form, optimised):
    assert calibration_in(form).passed


@pytest.mark.parametrize("form", ["collapsed", "tied", "sitewise"])
def test_a_wrong_determinant_is_not_calibrated(form, optimised, monkeypatch):
    def wrong(view, z):
        x, log_det = right(view, z)
        return x, log_det + 2 * z[0]  # It counts the scale twice too often.

    right = transport._transport
    monkeypatch.setattr(transport, "_transport", wrong)
    monkeypatch.setattr(cache, "_entries", collections.OrderedDict())
    assert not calibration_in(form).passed


def test_vi_fits_in_the_same_coordinates(tmp_path):
    with tolerated("k-hat"):
        fit = inference.vi(coins)(KEY, SUCCESSES)
    draws, exact = fit.sample(KEY, 4000), exact_moments()
    assert fit.reparameterization == "transported logit (6 groups of 1)"
    for values, mean in ((draws["scale"], exact[0]), (draws["logit"][:, 0], exact[2])):
        assert abs(values.mean() - mean) < 0.2 * values.std()
    one = jax.tree.map(lambda x: x[0], draws)
    log_weight = fit._fitted.log_weights(KEY, 4000)[0]
    close(pp.log_density(coins)(one, SUCCESSES) - fit.log_prob(one), log_weight, 1e-4)
    fit.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", functools.partial(coins, SUCCESSES))
    close(loaded.sample(KEY, 4000), draws, 1e-5)


def in_a_loop():
    s = pp.sample("scale", dist.HalfNormal(1))
    for i, y in enumerate(2 * NOISE[:20]):
        pp.sample(f"y{i}", dist.Normal(pp.sample(f"u{i}", dist.Normal(0, s)), 1), obs=y)


@pytest.mark.parametrize("method", ["mcmc", "vi", "smc"])
def test_a_python_loop_makes_a_wide_block_that_every_method_takes(method):
    options = {"num_particles": 1000} if method == "smc" else {}
    scales = np.linspace(0.001, 5, 1000)
    heights = stats.norm.logpdf(2 * NOISE[:20, None], 0, np.hypot(1, scales)).sum(0)
    weights = special.softmax(heights + stats.halfnorm.logpdf(scales))
    with tolerated("diverged", "k-hat"):
        result = getattr(inference, method)(in_a_loop, **options)(KEY)
    draws = (result.sample(KEY, 2000) if method == "vi" else result.samples)["scale"]
    assert abs(draws.mean() - weights @ scales) < 0.2 * draws.std()


def test_coarse_rounding_of_a_transported_latent_is_reported():
    def far():
        pp.sample("x", dist.Normal(1e6, pp.sample("s", dist.LogNormal(-1, 0.1))), sample_shape=2)

    with inference_warnings() as texts:
        inference.mcmc(far, inference.hmc(), num_samples=200)(KEY)
    assert any("float32 rounds a latent" in text for text in texts)
