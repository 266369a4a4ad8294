import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, inference_warnings
from scipy import signal

import probprim as pp
from probprim import inference
from probprim.inference.results import convergence
from probprim.inference.results.summary import summarize


def autoregression(phi, shape, seed=0):
    return signal.lfilter([1], [1, -phi], np.random.default_rng(seed).normal(size=shape))


def row_of(draws):
    return summarize({"x": draws}, {"x": np.ones(draws.shape, bool)}, 0)["x"]


DRAWS = {
    "independent": autoregression(0, (4, 1000)),
    "sticky": autoregression(0.95, (4, 1000)),
    "antithetic": autoregression(-0.7, (4, 1000)),
    "odd length": autoregression(0.5, (3, 301)),
    "heavy tails": np.sinh(3 * autoregression(0.3, (4, 500))),
    "shifted chain": autoregression(0.5, (4, 500)) + np.array([[0], [0], [0], [2]]),
    "wider chain": autoregression(0.5, (4, 500)) * np.array([[1], [1], [1], [4]]),
    "ties": np.round(2 * autoregression(0.6, (4, 500))),
}


@pytest.mark.parametrize("draws", DRAWS.values(), ids=DRAWS)
def test_the_summary_agrees_with_arviz(draws):
    arviz = pytest.importorskip("arviz")
    expected = {
        "mean": draws.mean(),
        "sd": draws.std(ddof=1),
        **dict(zip(("q5", "q50", "q95"), np.quantile(draws, [0.05, 0.5, 0.95]))),
        "mcse_mean": arviz.mcse(draws, method="mean"),
        "mcse_sd": arviz.mcse(draws, method="sd"),
        "ess_bulk": arviz.ess(draws, method="bulk"),
        "ess_tail": arviz.ess(draws, method="tail", prob=(0.05, 0.95)),
        "r_hat": arviz.rhat(draws),
    }
    close(row_of(draws), {name: np.asarray(x).item() for name, x in expected.items()}, 1e-6)


def test_the_tail_effective_size_is_that_of_the_5_and_95_percent_quantiles():
    """ArviZ 0.23 and ArviZ 1 have different defaults, so the quantiles are named to both."""
    arviz, draws = pytest.importorskip("arviz"), DRAWS["sticky"]
    data, ours = inference.draws({"x": draws}, chains=True).to_arviz(), row_of(draws)["ess_tail"]
    close(ours, float(arviz.ess(data, method="tail", prob=(0.05, 0.95))["x"]), 1e-6)
    assert abs(ours / float(arviz.ess(data, method="tail", prob=(0.11, 0.89))["x"]) - 1) > 0.01


def test_the_effective_size_of_an_autoregression():
    close(row_of(autoregression(0.6, (4, 50_000)))["ess_bulk"] / 200_000, 0.4 / 1.6, 0.015)


def test_the_table_is_readable():
    samples = {"big": 1e6 + 3e3 * DRAWS["independent"], "fixed": np.ones((4, 1000, 2))}
    header, big, fixed, _ = str(summarize(samples, dict.fromkeys(samples, True), 0)).splitlines()
    assert header.split()[:2] == ["mean", "sd"]
    assert big.split()[:2] == ["big", f"{samples['big'].mean():.0f}"]
    assert fixed.split()[:2] == ["fixed[0]", "1.000"]


def funnel():
    pp.sample("x", dist.Normal(0, jnp.exp(pp.sample("v", dist.Normal(0, 3)))), sample_shape=5)


def normal(loc=0.0, offset=0.0):
    pp.sample("x", dist.Normal(loc), sample_shape=10)
    pp.factor("offset", offset)


TROUBLES = {
    "diverged": (lambda: inference.mcmc(funnel, reparameterize=False)(KEY), "target_acceptance"),
    "R-hat": (lambda: inference.mcmc(funnel, reparameterize=False)(KEY), "Run longer"),
    "effective sample size": (lambda: inference.mcmc(normal, num_samples=30)(KEY), "num_samples"),
    "tree depth": (
        lambda: inference.mcmc(normal, inference.nuts(max_tree_depth=1))(KEY),
        "max_tree_depth",
    ),
    "float32 rounds the log density": (lambda: inference.mcmc(normal)(KEY, offset=-1e7), "x64"),
    "float32 rounds a latent": (lambda: inference.mcmc(normal)(KEY, loc=4e6), "x64"),
}


@pytest.mark.slow
@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_trouble_warns_with_a_remedy(trouble):
    run, remedy = TROUBLES[trouble]
    with inference_warnings() as seen:
        run()
    assert any(trouble in text and remedy in text for text in seen), seen


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(inference.InferenceWarning) as caught:
        inference.mcmc(normal, num_samples=30)(KEY).summary()
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.slow
def test_a_sound_run_with_a_constant_does_not_warn():
    with inference_warnings() as seen:
        inference.mcmc(lambda: (normal(), pp.deterministic("one", 1.0)))(KEY).summary()
    assert seen == []


@pytest.mark.slow
def test_a_run_made_under_jit_warns_in_its_summary():
    posterior = jax.jit(inference.mcmc(funnel, reparameterize=False))(KEY)
    with inference_warnings() as seen:
        posterior.summary()
    assert any("diverged" in text for text in seen)


@pytest.mark.slow
def test_the_quick_test_passes_nothing_that_would_earn_a_warning():
    rng = np.random.default_rng(0)
    memory = 1 - np.geomspace(1, 0.03, 1200)
    draws = np.array(
        [signal.lfilter([(1 - a * a) ** 0.5], [1, -a], rng.normal(size=(4, 1000))) for a in memory]
    )
    draws[0::3, 0] += rng.uniform(0, 0.6, (400, 1))
    draws[1::3, 0] *= rng.uniform(1, 1.8, (400, 1))
    r_hat, bulk = convergence.r_hat_and_bulk_ess(draws)
    is_doubtful = (r_hat >= 1.01) | (np.minimum(bulk, convergence.tail_ess(draws)) < 400)
    is_passed = convergence.is_plainly_mixed(draws, 0)
    assert is_passed.sum() > 100 and is_doubtful.sum() > 100
    assert not (is_passed & is_doubtful).any()
