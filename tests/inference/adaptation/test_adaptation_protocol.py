"""A new adaptation is one class, which the chains of every layout use."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, z_normal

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
