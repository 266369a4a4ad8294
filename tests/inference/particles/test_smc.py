"""`smc`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    close,
    compilations,
    inference_warnings,
    model_error,
    z_independent,
)
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.results import weights
from probprim.inference.runtime import progress

KEYS = jax.random.split(KEY, 16)


def two_modes(centres, sds, floor=-jnp.inf):
    """One structure for most tests. The likelihood is zero below `floor`."""
    x = pp.sample("x", dist.Normal(0, 3), sample_shape=2)
    each = dist.Normal(centres, sds[:, None]).log_prob(x).sum(1) + jnp.log(jnp.array([0.2, 0.8]))
    pp.factor("modes", jax.nn.logsumexp(each) + jnp.where(x[0] < floor, -jnp.inf, 0.0))
    pp.deterministic("is_first", each[0] > each[1])


CENTRES, SDS = np.array([[-4.0, -3.0], [3.0, 4.0]]), np.array([0.1, 0.3])
MASSES = [0.2, 0.8] * stats.norm.pdf(CENTRES, 0, np.hypot(3, SDS)[:, None]).prod(1)
RUN = inference.smc(two_modes, num_particles=2000)


@pytest.mark.slow
def test_separated_modes_get_their_weights_and_the_evidence_is_right():
    runs = [RUN(key, CENTRES, SDS) for key in KEYS]
    shares = [np.mean(run.samples["is_first"]) for run in runs]
    assert z_independent(shares, MASSES[0] / MASSES.sum()) < MAX_Z < z_independent(shares, 0.25)
    evidences = np.exp([run.log_evidence for run in runs])
    assert z_independent(evidences, MASSES.sum()) < MAX_Z < z_independent(evidences, MASSES[1])
    means = MASSES @ (CENTRES * 9 / (9 + SDS[:, None] ** 2)) / MASSES.sum()
    assert z_independent([np.mean(run.samples["x"], 0) for run in runs], means) < MAX_Z

    run = runs[0]
    assert (np.diff(run.stats["temperature"]) > 0).all() and run.stats["temperature"][-1] == 1
    close(np.asarray(run.stats["ess"][:-1]), np.full(len(run.stats["ess"]) - 1, 1000.0), 1e-3)
    assert run.num_gradients > 2000 * np.sum(run.stats["num_moves"])
    close(run.summary()["x[1]"]["mean"], np.asarray(run.samples["x"], float)[:, 1].mean())


def test_the_temperature_step():
    step = weights.temperature_step(jnp.array([0.0, 0.0, 0.0, -10.0]), jnp.array(1.0), 3.6)
    assert abs(step - 0.103722) < 1e-5


@pytest.mark.slow
def test_the_bridge_counts_the_draws_that_a_factor_rules_out():
    """The factor is exp(x) where x > 0, on a standard normal."""
    rng = np.random.default_rng(0)
    before = rng.normal(size=(200, 1000))
    after = stats.truncnorm(-1, np.inf, 1).rvs(before.shape, rng)
    found = np.exp(jax.vmap(weights.bridge)(np.where(before > 0, before, -np.inf), after))
    truth = np.exp(0.5) * stats.norm.cdf(1)
    assert z_independent(found, truth) < MAX_Z < z_independent(found, 2 * truth)


@pytest.mark.slow
def test_new_data_compile_nothing_and_a_bar_changes_no_draw(capsys, monkeypatch):
    first = RUN(KEY, CENTRES, SDS)
    monkeypatch.setattr(progress, "_DELAY", 0)
    with compilations() as compiled:
        moved = RUN(KEY, CENTRES + 1, SDS / 100)
        shown = inference.smc(two_modes, num_particles=2000, progress=True)(KEY, CENTRES, SDS)
    assert not compiled
    assert abs(np.median(moved.samples["x"][:, 1]) - np.array([-2, 5])).min() < 0.02
    assert "0/100" in capsys.readouterr().err
    np.testing.assert_array_equal(shown.samples["x"], first.samples["x"])


@pytest.mark.slow
def test_an_interrupt_returns_the_particles_with_weights(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    sds = np.full(2, 0.5)
    monkeypatch.setattr(progress.Progress, "report", interrupt)
    with inference_warnings() as texts:
        runs = [RUN(key, CENTRES, sds) for key in KEYS]
    assert "interrupted" in texts[0] and runs[0].stats["temperature"].tolist() < [1]
    centres = stats.multivariate_normal.pdf(CENTRES, cov=9.25 * np.eye(2))
    assert z_independent([np.exp(one.log_evidence) for one in runs], centres @ [0.2, 0.8]) < MAX_Z


@pytest.mark.slow
def test_a_likelihood_that_is_zero_for_most_or_all_of_the_prior():
    centres, sds = np.zeros((2, 2)), np.full(2, 100.0)
    found = [np.exp(RUN(key, centres, sds, 4.0).log_evidence) for key in KEYS]
    total = np.hypot(3, 100)
    exact = stats.norm.pdf(0, 0, total) ** 2 * stats.norm.sf(4, 0, 300 / total)
    assert z_independent(found, exact) < MAX_Z
    with inference_warnings() as texts:
        RUN(KEY, centres, sds, 8.0)
    assert any("particles were effective" in text for text in texts)
    with model_error("smc cannot start", "'modes'"):
        RUN(KEY, centres, sds, 100.0)


def branching(y):
    rate = pp.sample("rate", dist.Gamma(2.0, 1.0))
    is_high = rate > 1.5
    jax.lax.cond(is_high, lambda: pp.sample("extra", dist.Normal(5, 0.1)), lambda: 0.0)
    pp.sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.slow
def test_under_jit_and_vmap_with_a_branch_a_substitute_and_no_gradients():
    model = pp.substitute(branching, {"rate": 7.0})
    run = inference.smc(model, num_particles=400, kernel=inference.random_walk())
    counts = jnp.tile(jnp.array([0, 1, 3]), (17, 1)).at[-1].set(-1)
    found = jax.jit(jax.vmap(run))(jax.random.split(KEY, 17), counts)
    # The posterior is Gamma(6, 4), and the evidence 5! / (4^6 0! 1! 3!).
    assert z_independent(np.exp(found.log_evidence[:-1]), 120 / 4**6 / 6) < MAX_Z
    assert z_independent(found.samples["rate"][:-1].mean(1), 6 / 4) < MAX_Z
    assert (
        z_independent(found.active["extra"][:-1].mean(1), stats.gamma.sf(1.5, 6, scale=0.25))
        < MAX_Z
    )
    assert np.isnan(found.log_evidence[-1]) and np.isnan(found.samples["rate"][-1]).all()
    with inference_warnings() as texts:
        assert abs(found.summary()["run 3: extra"]["mean"] - 5) < 0.03
    assert "no further than 0" in texts[0]


def regression(x, y):
    pp.sample("y", dist.Normal(x @ pp.sample("b", dist.Normal(0, 1e3), sample_shape=3), 1), obs=y)


@pytest.mark.slow
def test_on_several_devices_by_nuts_from_a_vague_prior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 1)) + 0.1 * rng.normal(size=(50, 3))
    y = rng.normal(x.sum(1))
    run = inference.smc(
        regression, num_particles=300, kernel=inference.nuts(), devices=jax.devices("cpu")[:2]
    )
    runs = [run(key, x, y) for key in KEYS[:10]]
    assert len(runs[0].samples["b"].sharding.device_set) == 2
    assert len(np.unique(runs[0].samples["b"], axis=0)) > 290
    exact = stats.multivariate_normal.logpdf(y, cov=1e6 * x @ x.T + np.eye(50))
    assert z_independent([one.log_evidence for one in runs], exact) < MAX_Z
    mean = np.linalg.solve(x.T @ x + 1e-6 * np.eye(3), x.T @ y)
    assert z_independent([np.mean(one.samples["b"], 0) for one in runs], mean) < MAX_Z


@pytest.mark.slow
def test_a_kernel_that_does_not_mix_and_a_likelihood_of_nan_are_warned_of():
    def model():
        pp.sample("y", dist.Normal(jnp.sqrt(pp.sample("x", dist.Normal(1))), 0.1), obs=1.0)

    walk = inference.random_walk()
    stuck = inference.Kernel(walk.init, lambda key, target, state, tuning: (state, {}))
    with inference_warnings() as texts:
        found = inference.smc(model, num_particles=500, kernel=stuck, num_moves=3)(KEY)
    assert (found.stats["num_moves"] == 3).all()
    assert len(texts) == 2 and "NaN" in texts[0] and "did not mix" in texts[1]


@pytest.mark.slow
def test_discrete_latents_are_summed_out():
    def model():
        z, b = pp.sample("z", dist.Normal()), pp.sample("b", dist.Bernoulli(0.5))
        pp.sample("y", dist.Normal(z + 2 * b), obs=2.0)

    runs = [inference.smc(model, num_particles=500)(key) for key in KEYS]
    assert z_independent([one.samples["b"].mean() for one in runs], 0.731059) < MAX_Z
    evidence = np.log(stats.norm.pdf(2, [0, 2], 2**0.5).mean())
    assert z_independent([one.log_evidence for one in runs], evidence) < MAX_Z
    with model_error("not exact"):
        inference.smc(model, num_particles=10, kernel=inference.sgld({}))


def test_bad_priors_and_options_are_refused():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    for prior in (flat, dist.Normal().mask(False), {"a": dist.Normal(), "b": flat.expand((2,))}):
        with model_error("smc needs a proper prior", "'s'", "test_smc.py"):
            inference.smc(lambda prior=prior: pp.sample("s", prior), num_particles=10)(KEY)
    with model_error("divide equally", "num_particles=12"):
        inference.smc(two_modes, num_particles=10, devices=jax.devices("cpu")[:3])
    with model_error("no latent"):
        inference.smc(lambda: pp.factor("f", 1.0), num_particles=10)(KEY)
    for name, value in {"kernel": "nuts", "num_moves": 0, "target_ess": 1, "devices": 2}.items():
        with model_error(name):
            inference.smc(two_modes, num_particles=10, **{name: value})


@pytest.mark.slow
def test_the_evidence_of_a_hierarchy_is_right():
    y = np.array([0.02, -0.01, 0.0, 0.03, -0.02, 0.01, 0.0, -0.03])

    def model():
        x = pp.sample("x", dist.Normal(0, pp.sample("scale", dist.LogNormal(0, 3))), sample_shape=8)
        pp.sample("y", dist.Normal(x, 0.02), obs=y)

    logs = np.linspace(-20, 15, 5000)
    heights = stats.norm.logpdf(y[:, None], 0, np.hypot(np.exp(logs), 0.02)).sum(0)
    exact = np.log(np.trapezoid(np.exp(heights) * stats.norm.pdf(logs, 0, 3), logs))
    run = inference.smc(model, num_particles=2000)
    found = [run(key).log_evidence for key in jax.random.split(KEY, 8)]
    assert z_independent(found, exact) < MAX_Z < z_independent(found, exact - 0.5)
