import gc
from typing import NamedTuple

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
    z_normal,
)
from jax import lax
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.runtime import machine, progress

Y = np.array([1.0, 3.0])
SD = 3**-0.5


def conjugate(y=None):
    m = pp.sample("m", dist.Normal())
    pp.deterministic("twice", 2 * m)
    pp.sample("y", dist.Normal(m), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [None, inference.hmc(), inference.mala(), inference.random_walk()]
)
def test_every_kernel_finds_a_known_posterior(kernel):
    posterior = inference.mcmc(conjugate, kernel, num_samples=4000)(KEY, Y)
    assert z_normal(posterior.samples["m"], 4 / 3, SD) < MAX_Z
    assert z_normal(posterior.samples["m"], 4 / 3, 1.15 * SD) > MAX_Z
    close(posterior.samples["twice"], 2 * posterior.samples["m"])
    m = np.asarray(posterior.samples["m"])
    close(posterior.stats["lp"], stats.norm.logpdf(m) + stats.norm.logpdf(Y, m[..., None]).sum(-1))


def test_nuts_reports_under_arvizs_names():
    posterior = inference.mcmc(conjugate)(KEY, Y)
    names = "lp energy diverging acceptance_rate step_size n_steps tree_depth reached_max_treedepth"
    assert jax.tree.map(jnp.shape, posterior.stats) == dict.fromkeys(names.split(), (4, 1000))
    assert posterior.num_gradients > posterior.stats["n_steps"].sum() + 4 * 400
    assert len(np.unique(posterior.samples["m"][:, -1])) == 4


@pytest.mark.slow
def test_a_support_that_depends_on_a_latent():
    def model():
        pp.sample("b", dist.Uniform(0, pp.sample("a", dist.Uniform(1, 3))))

    samples = inference.mcmc(model, num_samples=4000)(KEY).samples
    assert (samples["b"] < samples["a"]).all()
    assert z_chains(samples["b"], 1) < MAX_Z
    assert z_chains(samples["b"] > 2, 0.5 - np.log(1.5)) < MAX_Z


@pytest.mark.slow
def test_a_pytree_site_comes_back_as_the_same_tree():
    prior = {"w": dist.Normal(jnp.zeros((2, 3)), 1), "b": dist.Normal(jnp.zeros(3), 2)}
    posterior = inference.mcmc(lambda: pp.sample("layer", prior))(KEY)
    layer = posterior.samples["layer"]
    assert jax.tree.map(jnp.shape, layer) == {"w": (4, 1000, 2, 3), "b": (4, 1000, 3)}
    assert max(z_normal(layer["w"], 0, 1), z_normal(layer["b"], 0, 2)) < MAX_Z
    assert "layer.w[1, 2]" in posterior.summary()


@pytest.mark.slow
def test_sites_inside_vmap_and_scan_match_the_exact_smoother():
    def series(y):
        def step(x, obs):
            x = pp.sample("x", dist.Normal(x))
            pp.sample("y", dist.Normal(x), obs=obs)
            return x, None

        lax.scan(step, 0.0, y)

    y = np.array([[1.0, 2.0, 0.0], [-3.0, -1.0, 4.0]])
    steps = np.arange(1, 4)
    covariance = np.linalg.inv(np.linalg.inv(np.minimum.outer(steps, steps)) + np.eye(3))
    x = inference.mcmc(jax.vmap(series))(KEY, y).samples["x"]
    assert z_normal(x, y @ covariance, np.diag(covariance) ** 0.5) < MAX_Z


@pytest.mark.slow
def test_a_summary_uses_only_the_active_draws():
    def model():
        a = pp.sample("a", dist.Normal(0.5, 1))
        lax.cond(a > 0, lambda: pp.sample("b", dist.Normal(0.5, 0.8)), lambda: 0.0)

    posterior = inference.mcmc(model, num_samples=8000)(KEY)
    assert (posterior.active["b"] == (posterior.samples["a"] > 0)).all()
    assert z_chains(posterior.active["b"], stats.norm.cdf(0.5)) < MAX_Z
    row = posterior.summary()["b"]
    assert abs(row["mean"] - 0.5) < MAX_Z * row["mcse_mean"]
    assert abs(row["sd"] - 0.8) < MAX_Z * row["mcse_sd"]


@pytest.mark.slow
def test_a_run_works_under_jit_and_vmap():
    data = np.stack([Y, -2 * Y])
    batch = jax.jit(jax.vmap(inference.mcmc(conjugate)))(jax.random.split(KEY), data)
    assert batch.samples["m"].shape == (2, 4, 1000)
    for draws, y in zip(batch.samples["m"], data):
        assert z_normal(draws, y.sum() / 3, SD) < MAX_Z
    close(batch.summary()["run 1: m"]["mean"], batch.samples["m"][1].mean())


def test_a_run_repeats_exactly_however_it_is_cut_up(monkeypatch):
    whole = inference.mcmc(conjugate)(KEY, Y)
    monkeypatch.setattr(progress, "_stride", lambda rate: 13)
    close(inference.mcmc(conjugate)(KEY, Y).samples, whole.samples, 0)


@pytest.mark.slow
def test_resume_gives_the_draws_of_the_unbroken_run():
    whole = inference.mcmc(conjugate, num_samples=2500)(KEY, Y)
    first = inference.mcmc(conjugate)(KEY, Y)
    rest = inference.resume(conjugate, num_samples=1500)(first.state, Y)
    close(jnp.hstack([first.samples["m"], rest.samples["m"]]), whole.samples["m"], 0)
    assert first.num_gradients + rest.num_gradients == whole.num_gradients
    traced = jax.jit(inference.resume(conjugate, num_samples=1500))(first.state, Y)
    assert z_normal(traced.samples["m"], 4 / 3, SD) < MAX_Z


def test_resume_refuses_other_data_and_other_models():
    state = inference.mcmc(conjugate)(KEY, Y).state
    with model_error("other data"):
        inference.resume(conjugate, num_samples=1000)(state, Y + 0.1)
    with model_error("another model"):
        inference.resume(pp.scope(conjugate, "s"), num_samples=1000)(state, Y)


@pytest.mark.slow
def test_many_rows_do_not_hide_a_changed_prior_from_resume(tmp_path):
    def model(y, sd):
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, sd))), obs=y)

    y = np.random.default_rng(0).normal(size=100_000)
    posterior = inference.mcmc(model)(KEY, y, 1.0)
    posterior.save(tmp_path / "run")
    more = inference.resume(model, num_samples=1000)
    for earlier in (posterior, inference.load(tmp_path / "run")):
        assert more(earlier, y, 1.0).samples["m"].shape == (4, 2000)
        with model_error("another model"):
            more(earlier, y, 1.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [
        lambda: inference.mcmc(conjugate, inference.nuts())(KEY, Y),
        lambda: inference.mcmc(pp.condition(conjugate, {"y": Y}))(KEY),
        lambda: inference.mcmc(lambda: conjugate(Y))(KEY),
    ],
    ids=["argument", "condition", "global"],
)
def test_fifty_fits_of_new_data_compile_nothing_and_keep_nothing(fit, monkeypatch):
    fit()
    gc.collect()
    num_arrays = len(jax.live_arrays())
    with compilations() as compiled, tolerated(*TOO_SHORT):
        for shift in range(50):
            monkeypatch.setitem(globals(), "Y", np.array([1.0, 3.0]) + shift)
            assert z_chains(fit().samples["m"], Y.sum() / 3) < MAX_Z
    assert compiled == []
    gc.collect()
    assert len(jax.live_arrays()) <= num_arrays


class Walker(NamedTuple):
    position: jax.Array
    key: jax.Array


@pytest.mark.slow
def test_a_users_kernel_gets_warmup_and_stats():
    def step(key, target, state, tuning):
        first, second = jax.random.split(key)
        move = tuning.step_size * tuning.metric.scale(jax.random.normal(first, (target.size,)))
        gain = target.log_density(state.position + move) - target.log_density(state.position)
        accepted = jnp.log(jax.random.uniform(second)) < gain
        info = {"acceptance_rate": jnp.exp(jnp.minimum(gain, 0)), "move": move}
        return state._replace(position=state.position + accepted * move), info

    kernel = inference.Kernel(lambda key, target, x: Walker(x, key), step, target_acceptance=0.4)
    scales = np.array([100.0, 0.01])
    model = lambda: pp.sample("x", dist.Normal(0, scales))  # noqa: E731
    posterior = inference.mcmc(model, kernel, num_samples=4000)(KEY)
    assert z_normal(posterior.samples["x"], 0, scales) < MAX_Z
    assert abs(posterior.stats["acceptance_rate"].mean() - 0.4) < 0.1
    assert posterior.stats["move"].shape == (4, 4000, 2)


@pytest.mark.slow
def test_random_walk_needs_no_gradient():
    def model():
        x = pp.sample("x", dist.Normal(0, 100.0))
        copy = lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] + x), (0, 0.0))[1]
        pp.sample("y", dist.Normal(copy, 100.0), obs=0.0)

    posterior = inference.mcmc(model, inference.random_walk(), num_samples=4000)(KEY)
    assert z_normal(posterior.samples["x"], 0, 100 / 2**0.5) < MAX_Z


def test_progress_is_shown_on_request_and_not_when_piped(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    inference.mcmc(conjugate)(KEY, Y)
    assert capsys.readouterr().err == ""
    inference.mcmc(conjugate, progress=True)(KEY, Y)
    assert "/1400" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        (lambda: inference.mcmc(conjugate, num_chains=0), "num_chains is 0"),
        (lambda: inference.mcmc(conjugate, num_samples=1e3), "num_samples"),
        (lambda: inference.mcmc(conjugate, num_warmup=-1), "num_warmup is -1"),
        (lambda: inference.mcmc(conjugate, inference.nuts), "Pass a Kernel"),
        (lambda: inference.mcmc(conjugate)(0, Y), "jax.random.key"),
        (lambda: inference.mcmc(None), "must be a function"),
        (lambda: inference.mcmc(lambda: None)(KEY), "no latent"),
        (lambda: inference.nuts(target_acceptance=80), "between 0 and 1"),
        (lambda: inference.resume(conjugate, num_samples=1)(KEY), "posterior.state"),
    ],
)
def test_bad_arguments_get_a_plain_message(call, fragment):
    with model_error(fragment):
        call()


def test_one_draw_without_warmup_works_and_is_warned_of():
    with inference_warnings() as seen:
        posterior = inference.mcmc(conjugate, num_chains=1, num_warmup=0, num_samples=1)(KEY, Y)
        assert "twice" in str(posterior.summary())
    assert posterior.samples["m"].shape == (1, 1)
    assert any("cannot be judged" in text for text in seen)


@pytest.mark.slow
def test_thin_keeps_every_nth_draw_of_the_named_sites():
    whole = inference.mcmc(conjugate, num_samples=4500)(KEY, Y)
    thinned = inference.mcmc(conjugate, thin=3, keep=["twice"])(KEY, Y)
    rest = inference.resume(conjugate, num_samples=500)(thinned.state, Y)
    assert set(thinned.samples) == set(rest.samples) == {"twice"}
    joined = jnp.hstack([thinned.samples["twice"], rest.samples["twice"]])
    close(joined, whole.samples["twice"][:, 2::3], 1e-4)
    with model_error("Did you mean 'twice'?"):
        inference.mcmc(conjugate, keep=["twise"])(KEY, Y)


@pytest.mark.slow
def test_thinning_hides_no_divergence():
    def step(key, target, state, tuning):
        return state._replace(position=state.position + 1), {"diverging": state.position[0] == 4}

    kernel = inference.Kernel(lambda key, target, x: Walker(x, key), step)
    run = inference.mcmc(conjugate, kernel, num_warmup=0, num_samples=3, thin=3, init={"m": 0.0})
    with tolerated("diverged", "cannot be judged"):
        assert run(KEY, Y).stats["diverging"][0].tolist() == [False, True, False]


def test_draws_that_cannot_fit_in_memory_are_refused_at_once():
    def model():
        pp.deterministic("large", pp.sample("x", dist.Normal()) * jnp.ones(10**6))

    with model_error("16,000", "GB", "thin=", "keep="):
        inference.mcmc(model, num_samples=10**6)(KEY)


@pytest.mark.slow
@pytest.mark.skipif(not machine.is_cpu(), reason="test_vectorised.py covers accelerators")
def test_a_cpu_is_asked_for_no_precision_unless_the_user_chose_one():
    def program():
        fit = inference.mcmc(lambda: pp.sample("x", dist.Normal(), sample_shape=2), num_warmup=10)
        return str(jax.make_jaxpr(fit)(KEY))

    assert "dot_general" in (plain := program()) and "HIGHEST" not in plain
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in program()
