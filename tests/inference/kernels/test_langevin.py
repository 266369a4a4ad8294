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
    inference_warnings,
    model_error,
    z_chains,
    z_independent,
    z_normal,
)

import probprim as pp
from probprim import inference
from probprim.inference.initialization import modes
from probprim.inference.runtime import noise

Y = np.linspace(2, 4, 99, dtype="f")
MEAN, VARIANCE = Y.sum() / 100, 1 / 100
BATCH = {"rows": 10}


def model(y):
    mean = pp.sample("mean", dist.Normal())
    pp.plate("rows", lambda one: pp.sample("y", dist.Normal(mean), obs=one))(y)


def draws(kernel):
    return inference.mcmc(model, kernel, num_samples=4000)(KEY, Y).samples["mean"]


@pytest.mark.slow
def test_sgld_has_exactly_the_bias_of_its_step():
    found = draws(inference.sgld(BATCH, VARIANCE / 2))
    assert z_normal(found, MEAN, (VARIANCE / (1 - 1 / 4)) ** 0.5) < MAX_Z
    assert z_normal(found, MEAN, VARIANCE**0.5) > MAX_Z


@pytest.mark.slow
def test_without_control_variates_the_noise_of_a_batch_is_added():
    step, scatter = VARIANCE / 2, len(Y) ** 2 * Y.var() / 10
    found = draws(inference.sgld(BATCH, step, control_variates=False))
    assert z_normal(found, MEAN, ((2 * step + step**2 * scatter) / 0.75) ** 0.5) < MAX_Z


@pytest.mark.slow
def test_sghmc_has_exactly_the_bias_of_its_step():
    found = draws(inference.sghmc(BATCH, 0.1, friction=5))
    assert z_normal(found, MEAN, (VARIANCE / (1 - 1 / 3)) ** 0.5) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [inference.sgld, inference.sghmc])
def test_the_default_step_suits_a_badly_scaled_tree_of_latents(kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(300, 100, 20_000)
    y = 1 + 0.01 * x + rng.normal(size=len(x))

    def regression(x, y):
        w = pp.sample("w", {"a": dist.Normal(0, 100), "b": dist.Normal(0, 100)})
        pp.plate("rows", lambda x, y: pp.sample("y", dist.Normal(w["a"] + w["b"] * x), obs=y))(x, y)

    w = inference.mcmc(regression, kernel({"rows": 50}), thin=10)(KEY, x, y).samples["w"]
    design = np.stack([np.ones_like(x), x], 1)
    errors = np.stack([w["a"], w["b"]], -1) - np.linalg.lstsq(design, y)[0]
    white = errors @ np.linalg.cholesky(design.T @ design)
    assert z_chains(white, 0.0) < MAX_Z
    assert z_chains(white**2, 1.05) < MAX_Z


@pytest.mark.slow
def test_chains_share_a_climb_only_to_the_same_peak_and_long_default_steps_add_no_bias():
    def mirrored(y):
        x = pp.sample("x", dist.Normal(0, 100))
        pp.plate("rows", lambda one: pp.sample("y", dist.Normal(jnp.abs(x)), obs=one))(y)

    y, starts = np.linspace(2, 4, 20_000), np.array([1.0, 5.0, -1.0, -5.0])
    run = inference.mcmc(
        mirrored, inference.sgld(BATCH), num_samples=20_000, init=[{"x": x} for x in starts]
    )
    with inference_warnings() as texts:
        posterior = run(KEY, y)
    assert any("R-hat" in text for text in texts)
    found, step = posterior.samples["x"] * np.sign(starts)[:, None], posterior.stats["step_size"]
    assert np.all(step == 0.25) and abs(np.corrcoef(found[:2])[0, 1]) < 0.1
    sd = len(y) ** -0.5
    assert z_normal(found, 3, sd) < MAX_Z < z_normal(found, 3, sd / (1 - 0.25 / 2) ** 0.5)


@pytest.mark.slow
def test_a_climb_that_stalls_on_a_ridge_is_carried_on():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 6)) * np.geomspace(0.003, 300, 6)
    y = x @ (1 / x.std(0)) + rng.normal(size=len(x))

    def regression(x, y):
        w = pp.sample("w", dist.Normal(0, 1e4), sample_shape=6)
        pp.plate("rows", lambda x, y: pp.sample("y", dist.Normal(x @ w), obs=y))(x, y)

    def distance(w):
        return np.linalg.norm(x @ (w - np.linalg.lstsq(x, y)[0]))

    target, start = pp.unconstrain(regression)(x, y), jnp.zeros(6)
    assert distance(jax.jit(inference.sgld(BATCH).init)(KEY, target, start).position) < 1.5
    assert distance(modes.maximize(target.log_density, start).point.position) > 5


def test_rows_are_drawn_evenly_where_one_remainder_would_not_be():
    bound = 3 * 2**29
    rows = noise.below(noise.seed_of(KEY), 4000, bound)
    thirds = np.eye(3)[np.asarray(rows) // 2**29]
    assert z_independent(thirds, 1 / 3) < MAX_Z < z_independent(thirds, np.array([3, 3, 2]) / 8)


@pytest.mark.slow
def test_a_schedule_is_followed_and_a_step_that_is_too_long_is_reported():
    schedule = optax.linear_schedule(0.5, 0.1, 400)
    with inference_warnings() as texts:
        posterior = inference.mcmc(model, inference.sgld(BATCH, schedule), num_warmup=10)(KEY, Y)
    close(posterior.stats["step_size"][0], schedule(10 + jnp.arange(1000)))
    assert any("diverged" in text and "step_size" in text for text in texts)


def test_a_step_does_nothing_for_the_rows_that_it_does_not_draw():
    target, kernel = pp.unconstrain(model)(jnp.zeros(12_345)), inference.sgld(BATCH)
    state = jax.eval_shape(kernel.init, KEY, target, jnp.zeros(1))
    step = jax.jit(lambda target, state: kernel.step(KEY, target, state, None))
    lines = step.lower(target, state).as_text().splitlines()
    uses = [
        line for line in lines if "12345x" in line and "func." not in line and "call" not in line
    ]
    assert uses and all("gather" in line for line in uses)


def test_bad_options_are_refused():
    with model_error("batch_size is 10"):
        inference.sgld(10)
    with model_error("step_size is -1"):
        inference.sgld(BATCH, -1)
    with model_error("friction is 0"):
        inference.sghmc(BATCH, friction=0)
    with model_error("'row'", "['rows']"):
        inference.mcmc(model, inference.sgld({"row": 10}))(KEY, Y)

    def local(y):
        pp.plate("rows", lambda one: pp.sample("z", dist.Normal(one)))(y)

    with model_error("'z'", "inside a minibatched plate"):
        inference.mcmc(local, inference.sgld(BATCH))(KEY, Y)
