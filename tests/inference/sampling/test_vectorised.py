"""Vectorised chains: on an accelerator, in ensembles, and over devices and processes."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    close,
    inference_warnings,
    model_error,
    tolerated,
    z_chains,
    z_normal,
)
from jax.sharding import NamedSharding, PartitionSpec
from scipy import special

import probprim as pp
from probprim import inference
from probprim.inference.adaptation import metric
from probprim.inference.kernels.mams import kick
from probprim.inference.results import convergence
from probprim.inference.runtime import executors
from probprim.inference.runtime.point import evaluate
from probprim.inference.sampling import sampler, vectorised

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
X = np.c_[np.ones(64), 3 + RNG.normal(size=64)]
Y = X @ [1.0, -1.0] + RNG.normal(size=64)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(2))
MEAN, SD = COVARIANCE @ X.T @ Y, np.sqrt(np.diag(COVARIANCE))


def regression(x, y):
    pp.sample("y", dist.Normal(x @ pp.sample("b", dist.Normal(), sample_shape=2)), obs=y)


def skewed():
    """Correlated, badly scaled and not Gaussian."""
    rate = pp.sample("rate", dist.Gamma(3.0))
    pp.sample("x", dist.Normal(100 * jnp.log(rate), 50.0), sample_shape=3)


def test_nuts_four_gradients_at_a_time_makes_the_same_transitions(x64):
    target, step = pp.unconstrain(skewed)(), inference.nuts(max_tree_depth=5).step
    first = metric.diagonal(jnp.array([0.3, 50, 50, 50]))

    def both(key, step_size):
        point, tuning = (
            evaluate(target, jnp.ones(4)),
            inference.Tuning(step_size, first, jnp.int32(99)),
        )
        path = jax.lax.while_loop(
            lambda path: step.is_running(path, tuning),
            lambda path: step.extend(target, path, tuning),
            step.init_trajectory(key, point, tuning),
        )
        return step.finalize(path), step(key, target, point, tuning)

    flat, nested = jax.jit(jax.vmap(both))(jax.random.split(KEY, 400), np.geomspace(0.05, 3, 400))
    close(flat, nested, 1e-8)
    assert flat[1]["diverging"].any() and flat[1]["reached_max_treedepth"].any()
    assert len(set(flat[1]["n_steps"].tolist())) > 8


def test_on_an_accelerator_no_chain_waits_and_the_loop_stays_on_the_device(
    accelerator, monkeypatch
):
    passes, programs, run = [], [], vectorised.advance

    def counted(*args):
        jax.debug.callback(lambda: passes.append(1))
        return one_pass(*args)

    def noted(*args):
        programs.append(str(jax.make_jaxpr(lambda *xs: run(*args[:4], *xs))(*args[4:])))
        monkeypatch.setattr(vectorised, "_one_pass", counted)
        return run(*args)

    one_pass = vectorised._one_pass
    monkeypatch.setattr(vectorised, "advance", noted)
    monkeypatch.setattr(executors, "_MOST_ROWS", 100)
    monkeypatch.setattr("probprim.inference.runtime.progress._FIRST_STRIDE", 100)
    with tolerated("diverged"):
        first = inference.mcmc(skewed, num_chains=64, num_warmup=200, num_samples=100)(KEY)
        passes.clear()
        posterior = inference.resume(skewed, num_samples=100)(first.state)
    steps = np.asarray(posterior.stats["n_steps"]) // 4 + 1
    assert len(passes) == steps.sum(1).max() < 0.8 * steps.max(0).sum()
    assert z_chains(posterior.samples["rate"], 3.0) < MAX_Z
    (program,) = programs
    assert not any(word in program for word in ("callback", "device_put", "infeed", "outfeed"))
    assert program.count("dot_general[") == program.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.parametrize("kernel", [inference.chees, inference.mams])
def test_an_ensemble_samples_the_posterior_with_one_step_size_and_length(kernel):
    with inference_warnings() as texts:
        posterior = inference.mcmc(skewed, kernel(), num_chains=256, num_samples=100)(KEY)
    assert all("diverged" in text for text in texts)
    log_rate = np.log(posterior.samples["rate"])
    mean, variance = special.digamma(3), special.polygamma(1, 3)
    assert z_chains(log_rate, mean) < MAX_Z and z_chains((log_rate - mean) ** 2, variance) < MAX_Z
    assert z_normal(posterior.samples["x"], 100 * log_rate[..., None], 50) < MAX_Z
    assert z_chains(log_rate, mean + 0.04) > MAX_Z
    for name in ("step_size", "n_steps"):
        assert np.ptp(np.asarray(posterior.stats[name]), axis=0).max() == 0
    with tolerated("diverged"):
        summary = posterior.summary()
    assert summary.column("r_hat_nested").max() < 1.005
    assert summary.column("ess_bulk").min() > 0.03 * posterior.stats["n_steps"].sum()


def test_chees_finds_the_best_duration_for_a_standard_normal():
    def model():
        pp.sample("x", dist.Normal(), sample_shape=40)

    kernel = inference.chees(target_acceptance=0.97)
    posterior = inference.mcmc(model, kernel, num_chains=128, num_samples=64)(KEY)
    # The mean of sin(t) ** 2 over (0, T) is largest at T = 2.247.
    durations = posterior.stats["n_steps"] * posterior.stats["step_size"]
    assert abs(2 * durations.mean() - 2.247) < 0.3


def test_a_microcanonical_kick_has_its_closed_form():
    direction, force = jnp.array([1.0, 0, 0]), jnp.array([0, 4.0, 0])
    close(kick(direction, force, 0.5)[0], np.array([1 / np.cosh(1), np.tanh(1), 0]))
    close(kick(direction, force, 0.5)[1], 2 * np.log(np.cosh(1)))
    close(kick(direction, force, 1e4)[0], np.array([0.0, 1, 0]))
    with model_error("two coordinates", "chees"):
        inference.mcmc(lambda: pp.sample("x", dist.Normal()), inference.mams())(KEY)


def test_nested_r_hat():
    rng = np.random.default_rng(1)
    one_draw = rng.normal(size=(200, 16 * 50, 1))
    rough = convergence.nested_r_hat(one_draw, 16) ** 2 - 1
    assert 0.9 / 50 < rough.mean() < 1.4 / 50
    assert convergence.nested_r_hat(one_draw + np.arange(800)[:, None] % 16 / 4, 16).min() > 1.3

    def two_modes():
        modes = dist.Normal(jnp.array([-1.0, 1.0]), 0.05)
        pp.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), modes))

    with inference_warnings() as texts:
        inference.mcmc(two_modes, inference.chees(), num_chains=128, num_samples=1)(KEY)
    assert any(text.startswith("Nested R-hat") for text in texts)


@pytest.mark.parametrize(("num_chains", "num_devices"), [(8, 1), (5, 2)])
def test_any_number_of_chains_runs_on_any_number_of_devices(num_chains, num_devices, optimised):
    kernel = inference.hmc() if num_devices == 1 else inference.nuts()
    devices = jax.devices("cpu")[:num_devices]
    fit = inference.mcmc(regression, kernel, num_chains=num_chains, devices=devices)
    draws = np.asarray(fit(KEY, X, Y).samples["b"])
    assert z_normal(draws, MEAN, SD) < MAX_Z
    assert len(set(draws[:, -1, 0])) == num_chains
    assert np.array_equal(draws, fit(KEY, X, Y).samples["b"])


def test_an_ensemble_runs_under_jit_and_resumes(optimised):
    fit = inference.mcmc(regression, inference.chees(), num_chains=33, num_samples=200)
    posterior = jax.jit(fit)(KEY, X, Y)
    assert z_normal(posterior.samples["b"], MEAN, SD) < MAX_Z
    more = inference.resume(regression, num_samples=200)(posterior.state, X, Y)
    assert z_normal(more.samples["b"], MEAN, SD) < MAX_Z


def test_rows_can_be_sharded(monkeypatch, optimised):
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    x, y = jax.device_put((X.astype("f"), Y.astype("f")), rows)
    seen, run = [], sampler.Sampler.advance

    def noted(self, target, *args):
        seen.extend(x for x in jax.tree.leaves(target) if 64 in np.shape(x))
        return run(self, target, *args)

    monkeypatch.setattr(sampler.Sampler, "advance", noted)
    assert z_normal(inference.mcmc(regression)(KEY, x, y).samples["b"], MEAN, SD) < MAX_Z
    assert seen and all(len(x.addressable_shards[0].data) == 32 for x in seen)
    with model_error("sharded already"):
        inference.mcmc(regression, devices=jax.devices("cpu"))(KEY, x, y)
    with model_error("nan at index (40, 1)"):
        pp.check(regression)(jax.device_put(jnp.asarray(X).at[40, 1].set(np.nan), rows), y)
    with model_error("devices is"):
        inference.mcmc(regression, devices=2)


def in_two_processes(folder, task):
    """Returns their exit codes. If the second is killed, so is the first, as a scheduler would."""
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        address = f"localhost:{probe.getsockname()[1]}"
    script = Path(__file__).with_name("one_of_two_processes.py")
    first, second = (
        subprocess.Popen([sys.executable, script, address, i, folder, task]) for i in "01"
    )
    try:
        return [second.wait(300) or first.wait(300), second.returncode]
    finally:
        first.kill()
        second.kill()


def test_two_processes_share_chains_or_rows_and_resume_after_one_is_killed(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    assert in_two_processes(tmp_path, "start")[1] == -signal.SIGKILL
    assert 0 < inference.load(tmp_path / "run").state.num_owed < 250
    assert in_two_processes(tmp_path, "resume") == [0, 0]
    first, second = (np.load(tmp_path / f"{i}.npz") for i in "01")
    for layout in ("chains", "rows"):
        assert np.array_equal(first[layout], second[layout])
        assert z_normal(first[layout], MEAN, SD) < MAX_Z
    assert np.array_equal(first["chains"], np.load(tmp_path / "whole.npy"))
    assert np.array_equal(first["chains"], inference.load(tmp_path / "run").samples["b"])
