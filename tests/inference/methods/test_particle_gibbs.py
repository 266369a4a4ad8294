"""Particle Gibbs, and the guided filter and its gradient, against a Kalman filter."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, model_error, tolerated, z_independent

import probprim as pp
from probprim import inference
from probprim.inference.methods import particle_gibbs

YS = np.array([0.5, 1.5, 1.0, -0.5, 0.3])


def linear(ys, rho=0.8, sd=0.5):
    def step(x, y):
        x = pp.sample("x", dist.Normal(rho * x))
        return x, pp.sample("y", dist.Normal(x, sd), obs=y)

    jax.lax.scan(step, pp.sample("start", dist.Normal()), ys)


def best_proposal(ys, rho=0.8, sd=0.5):
    def step(x, y):
        gain = 1 / (1 + sd**2)
        return pp.sample("x", dist.Normal(rho * x + gain * (y - rho * x), sd * gain**0.5)), None

    jax.lax.scan(step, pp.sample("start", dist.Normal()), ys)


def kalman(rho, sd):
    mean, variance, total = 0.0, 1.0, 0.0
    for y in YS:
        mean, variance = rho * mean, rho**2 * variance + 1
        total += jax.scipy.stats.norm.logpdf(y, mean, (variance + sd**2) ** 0.5)
        gain = variance / (variance + sd**2)
        mean, variance = mean + gain * (y - mean), (1 - gain) * variance
    return total


@pytest.mark.slow
def test_the_evidence_and_its_gradient_are_unbiased_and_a_proposal_steadies_them():
    exact, spreads = jax.value_and_grad(kalman, (0, 1))(0.8, 0.5), []
    for proposal in (None, best_proposal):
        run = inference.particle_filter(linear, num_particles=8, proposal=proposal)

        def ratio(rho, sd, key, run=run):
            return jnp.exp(run(key, YS, rho, sd).log_evidence - exact[0])

        both = jax.vmap(jax.value_and_grad(ratio, (0, 1)), (None, None, 0))
        ratios, slopes = jax.jit(both)(0.8, 0.5, jax.random.split(KEY, 40_000))
        assert z_independent(ratios, 1) < MAX_Z < z_independent(ratios, 1.1)
        slopes = np.stack(slopes, 1)
        assert (
            z_independent(slopes, np.array(exact[1]))
            < MAX_Z
            < z_independent(slopes, 1.2 * np.array(exact[1]))
        )
        spreads.append(ratios.std())
    assert spreads[1] < spreads[0] / 3


@pytest.mark.slow
def test_the_gradient_sees_a_support_that_moves_and_a_discrete_state():
    def model(width, chance):
        def step(_, y):
            x = pp.sample("x", dist.Uniform(0, width)) * pp.sample("on", dist.Bernoulli(chance))
            return None, pp.factor("f", jnp.log(1 + x))

        jax.lax.scan(step, None, length=2)

    def evidence(width, chance, key):
        return jnp.exp(
            inference.particle_filter(model, num_particles=4)(key, width, chance).log_evidence
        )

    slopes = jax.jit(jax.vmap(jax.grad(evidence, (0, 1)), (None, None, 0)))(
        3.0, 0.4, jax.random.split(KEY, 20_000)
    )
    assert z_independent(np.stack(slopes, 1), 1.6 * np.array([0.4, 3.0])) < MAX_Z


def test_a_proposal_that_does_not_fit_is_named():
    with model_error("the proposal Steps(length=4"):
        inference.particle_filter(
            linear, num_particles=8, proposal=lambda ys: best_proposal(ys[1:])
        )(KEY, YS)
    with model_error("no latent of the model"):
        inference.particle_filter(linear, num_particles=8, proposal=pp.scope(best_proposal, "q"))(
            KEY, YS
        )
    for short in (dist.LogNormal(), dist.Uniform(-1, 1), dist.Poisson(1.0)):

        def proposal(ys, short=short):
            jax.lax.scan(lambda *_: (None, pp.sample("x", short)), None, ys)

        with model_error("the proposal for 'x' has the support"):
            inference.particle_filter(linear, num_particles=8, proposal=proposal)(KEY, YS)


def second_order(ys):
    def step(carry, y):
        x = pp.sample("x", dist.Normal(0.3 * carry[0] - 0.9 * carry[1], 0.5))
        return (x, carry[0]), pp.sample("y", dist.Normal(x), obs=y)

    jax.lax.scan(step, (0.0, 0.0), ys)


def switching(ys):
    scale = pp.sample("scale", dist.LogNormal(0, 0.3))

    def step(state, y):
        state = pp.sample("state", dist.Bernoulli(jnp.where(state, 0.8, 0.3)))
        mean = jax.lax.cond(state, lambda: pp.sample("jump", dist.Normal(1, scale)), lambda: 0.0)
        return state, pp.sample("y", dist.Normal(mean), obs=y)

    jax.lax.scan(step, 0, ys)


TWO = inference.particle_gibbs(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (linear, TWO),
        (second_order, TWO),
        (switching, inference.gibbs({("state", "jump"): TWO, "scale": inference.mala()})),
    ],
)
def test_two_particles_leave_the_posterior_invariant(model, kernel):
    assert inference.geweke(model, kernel, num_steps=20)(KEY, YS).passed


@pytest.mark.slow
def test_ancestors_may_not_be_drawn_as_if_every_chain_were_of_the_first_order(optimised):
    five = inference.particle_gibbs(5)
    careless = dataclasses.replace(five, step=lambda *args: five.step(*args))
    with mock.patch.object(
        particle_gibbs, "_like_the_first", lambda _, count: jnp.ones(count, bool)
    ):
        assert not inference.geweke(second_order, careless, num_chains=10_000)(KEY, YS).passed


@pytest.mark.slow
def test_a_nonlinear_model_with_unknown_parameters_agrees_with_nuts(tmp_path):
    def model(ys):
        pull = pp.sample("pull", dist.Normal(0, 1))
        noise = pp.sample("noise", dist.LogNormal(-0.5, 0.3))

        def step(x, y):
            x = pp.sample("x", dist.Normal(pull * jnp.tanh(x), noise))
            return x, pp.sample("y", dist.Poisson(jnp.exp(x)), obs=y)

        jax.lax.scan(step, 1.0, ys)

    ys = np.array([3, 5, 2, 4, 7, 1, 0, 0, 1, 0, 2, 4, 6, 3, 2])
    careful = inference.nuts(target_acceptance=0.95)
    kernel = inference.gibbs({"x": inference.particle_gibbs(10), ("pull", "noise"): careful})
    found = inference.mcmc(model, kernel, thin=2)(KEY, ys).summary()
    expected = inference.mcmc(model)(KEY, ys).summary()
    errors = found.column("mean") - expected.column("mean")
    assert (
        np.abs(errors / np.hypot(found.column("mcse_mean"), expected.column("mcse_mean"))).max()
        < MAX_Z
    )
    with tolerated(*TOO_SHORT):
        inference.mcmc(linear, TWO, num_samples=10, devices=jax.devices()[:1])(KEY, YS).save(
            tmp_path / "run"
        )
        assert inference.resume(linear, num_samples=5)(
            inference.load(tmp_path / "run"), YS
        ).samples["x"].shape == (4, 15, 5)


@pytest.mark.slow
def test_what_it_cannot_serve_is_named():
    def observed_afterwards():
        _, xs = jax.lax.scan(lambda x, _: (pp.sample("x", dist.Normal(x)),) * 2, 0.0, length=5)
        pp.sample("y", dist.Normal(xs), obs=YS)

    with model_error("'y'", "follows the scan"):
        inference.mcmc(observed_afterwards, TWO)(KEY)
    with model_error("no lax.scan"):
        inference.mcmc(lambda: pp.sample("x", dist.Normal()), TWO)(KEY)
    for count in (1, 2.5):
        with model_error(f"num_particles is {count}"):
            inference.particle_gibbs(count)
