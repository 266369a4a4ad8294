import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, model_error, tolerated, z_chains
from scipy import stats

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow


def funnel(y):
    x = pp.sample("x", dist.Normal(0, jnp.exp(pp.sample("v", dist.Normal(0, 3)) / 2)))
    pp.sample("y", dist.Normal(x, 10), obs=y)


def without_reverse_check(kernel):
    class Careless(type(kernel.step)):
        def _macro_step(self, *args):
            end, _, tally = super()._macro_step(*args)
            return end, tally.divergences == 0, tally

    return dataclasses.replace(kernel, step=Careless(**vars(kernel.step)))


def test_it_is_invariant_only_with_the_reverse_check(optimised):
    kernel = inference.walnuts(max_error=0.5, max_tree_depth=3, max_halvings=6)
    assert inference.geweke(funnel, kernel)(KEY, 0.0).passed
    assert not inference.geweke(funnel, without_reverse_check(kernel))(KEY, 0.0).passed


def test_it_gives_the_neck_of_a_funnel_its_mass(optimised):
    def in_neck(kernel):
        run = inference.mcmc(
            inference.problems.get("opaque_funnel").model, kernel, thin=20, keep=["v"]
        )
        with tolerated("diverged", "tree depth", *TOO_SHORT):
            return run(KEY).samples["v"] < -5

    mass, found = stats.norm.cdf(-5 / 3), in_neck(inference.walnuts())
    assert z_chains(found, mass) < MAX_Z < z_chains(found, 0.0)
    assert in_neck(inference.nuts()).mean() < mass / 4


def test_vectorised_chains_are_saved_and_resumed(tmp_path):
    def model():
        pp.sample("x", dist.Normal(1.0, jnp.array([0.1, 10.0])))

    run = inference.mcmc(model, inference.walnuts(), devices=jax.devices()[:1], num_samples=100)
    with tolerated(*TOO_SHORT):
        run(KEY).save(tmp_path / "run")
    x = inference.resume(model, num_samples=900)(inference.load(tmp_path / "run")).samples["x"]
    assert z_chains((x - 1) ** 2, np.array([0.01, 100])) < MAX_Z
    with model_error("max_halvings=-1"):
        inference.walnuts(max_halvings=-1)
