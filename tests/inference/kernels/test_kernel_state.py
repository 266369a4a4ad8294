"""Kernels whose state holds more than a position, in `geweke`, `gibbs` and `smc`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, model_error, tolerated, z_normal
from scipy import stats

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow


def model(y):
    pp.sample("y", dist.Normal(pp.sample("x", dist.Normal())), obs=y)


class State(NamedTuple):
    position: jax.Array
    estimate: jax.Array
    noise: jax.Array


def metropolis(noise_sd=0.0, fault=None):
    """With noise it is pseudo-marginal. The noise grows with x, so it matters how it is kept."""

    def at(target, x, noise):
        sd = noise_sd * jax.nn.sigmoid(2 * x[0])
        return State(x, target.log_density(x) + sd * noise - sd**2 / 2, noise)

    def init(key, target, x):
        return at(target, x, jax.random.normal(key) if noise_sd else jnp.zeros(()))

    def refresh(key, target, state):
        return state if fault == "refresh" else at(target, state.position, state.noise)

    def step(key, target, old, tuning):
        keys = jax.random.split(key, 4)
        old = init(keys[3], target, old.position) if fault == "redraws" else old
        new = init(
            keys[0], target, old.position + 1.5 * jax.random.normal(keys[1], old.position.shape)
        )
        accepts = -jax.random.exponential(keys[2]) < new.estimate - old.estimate
        state = jax.tree.map(lambda a, b: jnp.where(accepts, a, b), new, old)
        return state._replace(estimate=new.estimate) if fault == "cache" else state, {}

    return inference.Kernel(init, step, refresh=refresh)


def without_refresh(kernel):
    return dataclasses.replace(kernel, refresh=None)


@pytest.mark.parametrize(
    ("kernel", "is_right"),
    [
        (metropolis(), True),
        (metropolis(fault="refresh"), False),
        (without_refresh(metropolis(fault="cache")), False),
        (metropolis(2.0), True),
        (without_refresh(metropolis(2.0)), True),
        (inference.gibbs({"x": metropolis(2.0)}), True),
        (metropolis(2.0, "redraws"), False),
        (metropolis(2.0, "refresh"), False),
    ],
)
def test_geweke_carries_the_state(kernel, is_right):
    assert inference.geweke(model, kernel)(KEY, 0.0).passed == is_right


def test_a_pseudo_marginal_block_is_right_or_refused(tmp_path):
    def fitted(block):
        with tolerated(*TOO_SHORT):
            return inference.mcmc(model, inference.gibbs({"x": block}), thin=20)(KEY, 1.0)

    right, wrong = (fitted(metropolis(2.0, fault)) for fault in (None, "redraws"))
    assert z_normal(right.samples["x"], 0.5, 0.5**0.5) < MAX_Z
    assert z_normal(wrong.samples["x"], 0.5, 0.5**0.5) > MAX_Z
    right.save(tmp_path / "run")
    more = inference.resume(model, num_samples=5, kernel=right.state.options.kernel)
    with tolerated(*TOO_SHORT):
        first, second = (more(x.state, 1.0) for x in (right, inference.load(tmp_path / "run")))
    assert (first.samples["x"] == second.samples["x"]).all()
    with model_error("refresh", "pseudo-marginal"):
        fitted(without_refresh(metropolis(2.0)))


def test_smc_carries_the_state_or_refuses():
    particles = inference.smc(model, kernel=metropolis(1.0), num_particles=4000, num_moves=30)(
        KEY, 3.0
    )
    assert abs(particles.log_evidence - stats.norm.logpdf(3, 0, 2**0.5)) < 0.1
    assert abs(particles.samples["x"].std() - 0.5**0.5) < 0.04 and np.isnan(particles.num_gradients)
    with model_error("refresh"):
        inference.smc(model, kernel=without_refresh(metropolis(1.0)), num_particles=100)(KEY, 3.0)


def test_gradients_are_counted_or_unknown():
    def count(kernel):
        with tolerated(*TOO_SHORT):
            return inference.mcmc(model, kernel, num_warmup=0, num_samples=10)(
                KEY, 1.0
            ).num_gradients

    assert count(inference.mala()) == 4 * 11
    assert np.isnan(count(metropolis())) and np.isnan(count(inference.gibbs({"x": metropolis()})))
    fit = inference.vi(model, objective=lambda *xs: inference.elbo(8)(*xs), num_steps=200)
    with tolerated("converged"):
        assert np.isnan(fit(KEY, 1.0).num_gradients)


def test_a_refresh_must_return_a_state():
    def model():
        pp.sample("y", dist.Normal(pp.sample("x", dist.Normal())), obs=0.0)

    kernel = dataclasses.replace(
        inference.mala(), refresh=lambda key, target, state: state.position
    )
    with model_error("refresh returned"):
        inference.geweke(model, kernel)(KEY)
