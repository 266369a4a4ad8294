"""A new adaptation is one class, which the chains of every layout use."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, model_error, tolerated, z_normal

import probprim as pp
from probprim import inference
from probprim.inference.adaptation.windows import Adaptation


@dataclasses.dataclass(frozen=True)
class CountsItsCalls(Adaptation):
    def init(self, *args):
        return super().init(*args)._replace(own=jnp.zeros(2, int))

    def update(self, warmup, transition):
        warmup = super().update(warmup, transition)
        return warmup._replace(own=warmup.own.at[0].add(1))

    def refit(self, warmup):
        return super().refit(warmup)._replace(own=warmup.own.at[1].add(1))

    def tuning(self, warmup, iteration):
        return super().tuning(warmup, iteration)._replace(own=warmup.own)


@pytest.mark.slow
@pytest.mark.parametrize("is_vectorised", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_of_its_four_functions_is_used(is_vectorised):
    hmc = inference.hmc(num_steps=3)

    def step(key, target, state, tuning):
        state, info = hmc.step(key, target, state, tuning)
        return state, info | {"calls": tuning.own}

    kernel = dataclasses.replace(hmc, step=step, adaptation=CountsItsCalls())
    devices = jax.devices()[:1] if is_vectorised else None
    run = inference.mcmc(lambda: pp.sample("x", dist.Normal(0, 5)), kernel, devices=devices)
    posterior = run(KEY)
    updates, refits = np.moveaxis(posterior.stats["calls"], -1, 0)
    assert (updates == 600 + np.arange(1000)).all()
    assert refits.min() == refits.max() > 5
    assert z_normal(posterior.samples["x"], 0, 5) < MAX_Z


def standard():
    pp.sample("x", dist.Normal())


def short_run(kernel, **options):
    with tolerated(*TOO_SHORT):
        return inference.mcmc(standard, kernel, num_samples=20, **options)(KEY)


class Setting(NamedTuple):
    value: jax.Array


class Tells(Adaptation):
    def __init__(self, value):
        self.value = value

    def init(self, *args):
        return super().init(*args)._replace(own=Setting(jnp.full((), self.value)))

    def tuning(self, warmup, iteration):
        return super().tuning(warmup, iteration)._replace(own=warmup.own.value)


@pytest.mark.slow
def test_a_changed_adaptation_is_compiled_again_and_its_state_is_saved(tmp_path):
    def step(key, target, state, tuning):
        state, info = inference.mala().step(key, target, state, tuning)
        return state, info | {"told": 2 * tuning.own}

    for value in (0.25, 0.5):
        kernel = dataclasses.replace(inference.mala(), step=step, adaptation=Tells(value))
        close((posterior := short_run(kernel)).stats["told"], np.full((4, 20), 2 * value))
    posterior.save(tmp_path / "run")
    with tolerated(*TOO_SHORT):
        more = inference.resume(standard, num_samples=20, kernel=kernel)
        close(more(inference.load(tmp_path / "run")).stats["told"], np.ones((4, 40)))


@pytest.mark.slow
def test_what_a_step_does_with_an_ensembles_tuning_is_never_stale():
    chees, cap = inference.chees(), 1

    def step(key, target, state, tuning):
        capped = tuning._replace(num_steps=jnp.minimum(tuning.num_steps, cap))
        state, info = chees.step(key, target, state, capped)
        return state, info | {"cap": cap + 0 * tuning.num_steps}

    for cap in (1, 1000):
        posterior = short_run(dataclasses.replace(chees, step=step), num_chains=16)
        assert (posterior.stats["cap"] == cap).all()


def test_an_adaptation_with_an_array_is_refused():
    @dataclasses.dataclass(frozen=True)
    class WithArray(Adaptation):
        scales: jax.Array

    with model_error("cannot be hashed", "frozen dataclass"):
        dataclasses.replace(inference.nuts(), adaptation=WithArray(jnp.ones(2)))
