"""Involutive MCMC, and reversible jump against exact enumeration."""

import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, inference_warnings, model_error, tolerated, z_chains
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.methods import involutive

pytestmark = pytest.mark.slow

YS = np.array([0.1, -0.3, 1.9, 2.4, 1.1, 1.0])


def changes(ys):
    """The level may jump before each observation."""

    def step(level, y):
        jumps = pp.sample("jumps", dist.Bernoulli(0.3))
        level += jax.lax.cond(jumps, lambda: pp.sample("size", dist.Normal(0, 2)), lambda: 0.0)
        return level, pp.sample("y", dist.Normal(level, 0.7), obs=y)

    jax.lax.scan(step, 0.0, ys)


def birth_or_death(values):
    place = pp.sample("place", dist.Categorical(logits=jnp.zeros(len(YS))))
    jax.lax.cond(values["jumps"][place], lambda: 0.0, lambda: pp.sample("u", dist.Normal()))


def flip(values, drawn):
    place, size = drawn["place"], values["size"]
    changed = {
        "jumps": values["jumps"].at[place].set(1 - values["jumps"][place]),
        "size": size.at[place].set(1.5 * drawn["u"]),
    }
    return changed, {"place": place, "u": size[place] / 1.5}


JUMP = inference.involutive(birth_or_death, flip)


def test_the_number_of_change_points_has_its_exact_posterior():
    sets, after = np.array(list(itertools.product([0, 1], repeat=len(YS)))), np.tri(len(YS))
    masses = [
        stats.bernoulli.pmf(one, 0.3).prod()
        * stats.multivariate_normal.pdf(
            YS, cov=4 * (after * one) @ after.T + 0.49 * np.eye(len(YS))
        )
        for one in sets
    ]
    expected = np.bincount(sets.sum(1), masses)[1:4] / sum(masses)
    kernel = inference.gibbs({("jumps", "size"): JUMP, "size": inference.mala()})
    with tolerated(*TOO_SHORT):
        posterior = inference.mcmc(changes, kernel, thin=30, devices=jax.devices()[:1])(KEY, YS)
    found = posterior.samples["jumps"].sum(-1)[..., None] == np.arange(1, 4)
    assert z_chains(found, expected) < MAX_Z < z_chains(found, expected + 0.08)


def test_it_is_invariant_only_with_the_jacobian():
    assert inference.geweke(changes, JUMP, num_steps=30)(KEY, YS).passed
    careless = dataclasses.replace(JUMP, step=lambda *args: JUMP.step(*args))
    with mock.patch.object(involutive, "_log_jacobian", lambda *_: 0.0):
        assert not inference.geweke(changes, careless, num_steps=30)(KEY, YS).passed


def test_a_map_that_is_no_involution_is_named():
    def model():
        pp.sample("x", dist.Gamma(3.0))

    def proposal(values):
        pp.sample("u", dist.Normal())

    onwards = inference.involutive(
        proposal, lambda values, drawn: ({"x": values["x"] + drawn["u"]}, drawn)
    )
    with inference_warnings() as texts:
        inference.mcmc(model, onwards, num_samples=50)(KEY)
    assert any("does not lead back" in text for text in texts)
    with model_error("Return two dicts", "['x']", "['u']"):
        inference.mcmc(model, inference.involutive(proposal, lambda values, drawn: values))(KEY)


def test_a_move_on_a_simplex_has_the_jacobian_of_its_free_numbers():
    def model(counts):
        p = pp.sample("p", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        pp.sample("counts", dist.Multinomial(2, p), obs=counts)

    def tilt(values, drawn):
        weights = values["p"] * jnp.exp(drawn["u"])
        return {"p": weights / weights.sum()}, {"u": -drawn["u"]}

    kernel = inference.involutive(lambda _: pp.sample("u", dist.Normal(), sample_shape=3), tilt)
    assert inference.geweke(model, kernel, num_steps=20)(KEY, [1, 0, 1]).passed
