"""A kernel's fields say what it is, so a wrapper keeps its nature and is never bypassed."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, compilations, model_error, z_chains, z_normal

import probprim as pp
from probprim import inference

SHIFT = 0.0


def normal():
    pp.sample("x", dist.Normal(1.0, jnp.array([0.1, 10.0])))


def wrapped(kernel):
    def step(key, target, state, tuning):
        state, info = kernel.step(key, target, state, tuning)
        return state, info | {"is_wrapped": True}

    return dataclasses.replace(kernel, step=step)


def test_a_wrapped_inexact_kernel_is_still_refused():
    kernel = wrapped(inference.sgld({"rows": 2}))
    with model_error("not exact"):
        inference.smc(normal, num_particles=10, kernel=kernel)
    with model_error("must be exact"):
        inference.gibbs({"x": kernel})


@pytest.mark.slow
def test_a_wrapped_chees_still_adapts():
    options = {"num_chains": 32, "num_samples": 200}
    plain = inference.mcmc(normal, inference.chees(), **options)(KEY)
    posterior = inference.mcmc(normal, wrapped(inference.chees()), **options)(KEY)
    assert posterior.stats["is_wrapped"].all()
    assert np.ptp(np.asarray(posterior.stats["n_steps"]), axis=0).max() == 0
    close(posterior.stats["n_steps"].mean(), plain.stats["n_steps"].mean(), 0.15)
    assert z_normal(posterior.samples["x"], 1.0, np.array([0.1, 10.0])) < MAX_Z


@pytest.mark.slow
def test_a_wrapped_gibbs_still_moves_counts_and_tunes_its_blocks():
    def model():
        n = pp.sample("n", dist.Poisson(20.0))
        pp.sample("seen", dist.Binomial(n, 0.5), obs=15)
        normal()

    posterior = inference.mcmc(model, wrapped(inference.gibbs()), thin=4)(KEY)
    assert z_chains(posterior.samples["n"], 25.0) < MAX_Z < z_chains(posterior.samples["n"], 24.0)
    assert 0.7 < posterior.stats["acceptance_rate"].mean() < 0.95


@pytest.mark.slow
def test_vectorised_nuts_runs_through_its_wrapper():
    run = inference.mcmc(normal, wrapped(inference.nuts()), devices=jax.devices()[:1])
    assert run(KEY).stats["is_wrapped"].all()


def two_stage(kick, drift, phase, step_size):
    outer = 0.1931833275 * step_size
    phase = kick(drift(kick(phase, outer), step_size / 2), step_size - 2 * outer)
    return kick(drift(phase, step_size / 2), outer)


@pytest.mark.slow
def test_nuts_takes_another_integrator():
    leapfrog = inference.mcmc(normal)(KEY)
    posterior = inference.mcmc(
        normal, inference.nuts(integrator=two_stage, target_acceptance=0.95)
    )(KEY)
    assert z_normal(posterior.samples["x"], 1.0, np.array([0.1, 10.0])) < MAX_Z
    assert not (posterior.stats["n_steps"] % 2).any()
    assert posterior.stats["step_size"].mean() > 1.5 * leapfrog.stats["step_size"].mean()
    with model_error("not reversible"):
        inference.nuts(integrator=lambda kick, drift, phase, step: drift(kick(phase, step), step))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nuts", "hmc", "mala", "random_walk", "chees", "mams", "gibbs"])
def test_a_step_can_be_called_alone(name):
    kernel, target = getattr(inference, name)(), pp.unconstrain(normal)()
    tuning = inference.Tuning(0.01, inference.Metric(jnp.array([0.1, 10.0])))
    state, info = kernel.step(KEY, target, kernel.init(KEY, target, jnp.ones(2)), tuning)
    assert (state.position != 1).all() and info["acceptance_rate"] > 0.99


@pytest.mark.slow
def test_a_kernel_that_reads_a_rebound_global_is_compiled_again(monkeypatch):
    walk = inference.random_walk()

    def step(key, target, state, tuning):
        return walk.init(key, target, jax.random.normal(key, (2,)) + SHIFT), {}

    run = inference.mcmc(normal, inference.Kernel(walk.init, step))
    assert z_chains(run(KEY).samples["x"], 0.0) < MAX_Z
    with compilations() as compiled:
        run(KEY)
    assert not compiled
    monkeypatch.setitem(globals(), "SHIFT", 3.0)
    assert z_chains(run(KEY).samples["x"], 3.0) < MAX_Z


def test_a_checkout_behaves_as_the_wheel_does():
    with model_error("test_kernel_protocol.py", "inference.hmc(num_steps=0)"):
        inference.hmc(num_steps=0)
    with model_error("test_kernel_protocol.py", "target_acceptance=80"):
        inference.nuts(target_acceptance=80)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("inference")


@pytest.mark.parametrize("in_gibbs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_kernel_brings_its_own_warnings(in_gibbs):
    def diagnose(stats):
        return [f"{stats['is_wrapped'].sum()} transitions were wrapped."]

    kernel = dataclasses.replace(wrapped(inference.nuts()), diagnose=diagnose)
    with pytest.warns(inference.InferenceWarning, match="4000 transitions were wrapped"):
        inference.mcmc(normal, inference.gibbs({"x": kernel}) if in_gibbs else kernel)(KEY)
