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
    inference_warnings,
    model_error,
    tolerated,
    z_chains,
    z_normal,
)
from numpyro.distributions import constraints

import probprim as pp
from probprim import inference


def flat(name, support=constraints.real):
    return pp.sample(name, dist.ImproperUniform(support, (), ()))


def location_and_scale(y):
    pp.sample("y", dist.Normal(flat("m"), flat("s", constraints.positive)), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(("centre", "spread"), [(1e6, 1e6), (1e6, 1.0), (0.0, 1e-6), (-3e4, 1e2)])
def test_flat_priors_at_any_scale(centre, spread, x64):
    y = np.random.default_rng(0).normal(centre, spread, 30)
    for seed in range(3):
        posterior = inference.mcmc(location_and_scale)(jax.random.key(seed), y)
        variance = ((y - y.mean()) ** 2).sum() / (len(y) - 4)
        assert z_normal(posterior.samples["m"], y.mean(), (variance / len(y)) ** 0.5) < MAX_Z
        assert z_chains(posterior.samples["s"] ** 2, variance) < MAX_Z


@pytest.mark.slow
def test_scales_of_a_million_in_float32():
    scales = np.array([1e6, 1.0, 1e-6])
    posterior = inference.mcmc(lambda: pp.sample("x", dist.Normal(3 * scales, scales)))(KEY)
    assert z_normal(posterior.samples["x"], 3 * scales, scales) < MAX_Z


@pytest.mark.slow
def test_a_vague_prior():
    def model(y):
        precision = pp.sample("precision", dist.Gamma(0.001, 0.001))
        pp.sample("y", dist.Normal(0, precision**-0.5), obs=y)

    y = np.random.default_rng(0).normal(0, 50, 20)
    posterior = inference.mcmc(model)(KEY, y)
    assert z_chains(posterior.samples["precision"], 10.001 / (0.001 + y @ y / 2)) < MAX_Z


@pytest.mark.slow
def test_a_hard_bound_far_outside_the_starting_box():
    def model(y):
        pp.sample("y", dist.Uniform(0, flat("top", constraints.positive)), obs=y)

    with tolerated("diverged"):  # Trajectories that hit the wall count as divergent.
        top = inference.mcmc(model, num_samples=4000)(KEY, np.linspace(1, 1e5, 10)).samples["top"]
    assert top.min() >= 1e5 * (1 - 1e-6)
    assert z_chains(top, 1e5 * 9 / 8) < MAX_Z


@pytest.mark.slow
def test_the_prior_is_tried_when_no_box_has_a_finite_density():
    def model():
        m = pp.sample("m", dist.Normal(5000.0, 1.0), sample_shape=3)
        pp.sample("y", dist.Uniform(m - 8, m + 8), obs=jnp.full(3, 5000.0))

    assert z_normal(inference.mcmc(model)(KEY).samples["m"], 5000, 1) < MAX_Z
    assert z_normal(jax.jit(inference.mcmc(model))(KEY).samples["m"], 5000, 1) < MAX_Z


def two_modes(log_weight):
    x = flat("x")
    left, right = dist.Normal(-3, 0.1).log_prob(x), dist.Normal(3, 0.1).log_prob(x)
    pp.factor("modes", jnp.logaddexp(left + log_weight, right))


def chains_on_the_left(log_weight, seeds, **options):
    run = inference.mcmc(two_modes, **options)
    with inference_warnings() as seen:
        means = [
            run(jax.random.key(seed), log_weight).samples["x"].mean(1) for seed in range(seeds)
        ]
    return np.array(means) < 0, seen


@pytest.mark.slow
def test_no_chain_is_left_in_a_mode_of_negligible_mass():
    assert not chains_on_the_left(-30.0, 30)[0].any()
    assert not chains_on_the_left(-30.0, 10, num_chains=1)[0].any()
    # A warm-up too short for pilot chains shows that the trap is real.
    assert chains_on_the_left(-30.0, 5, num_warmup=90)[0].any()


@pytest.mark.slow
def test_modes_of_equal_mass_show_in_r_hat():
    is_left, seen = chains_on_the_left(0.0, 20)
    num_split = (is_left.any(1) & ~is_left.all(1)).sum()
    assert num_split >= 12  # 17.5 are expected, with a standard deviation of 1.5.
    assert sum("R-hat" in text for text in seen) >= num_split


@pytest.mark.slow
def test_no_chain_is_left_on_a_plateau():
    def model():
        x = pp.sample("x", dist.Normal(0, 1000))
        pp.sample("y", dist.Normal(jnp.maximum(x, 0), 0.1), obs=2.0)

    for seed in range(15):
        with tolerated(*TOO_SHORT):
            assert inference.mcmc(model)(jax.random.key(seed)).samples["x"].min() > 1


class Still(NamedTuple):
    position: jax.Array


STAY = inference.Kernel(lambda key, target, x: Still(x), lambda key, target, s, tuning: (s, {}))


def two_latents():
    pp.sample("scale", dist.HalfNormal(1.0))
    pp.sample("other", dist.Normal())


def starts(init):
    with tolerated(*TOO_SHORT):
        return inference.mcmc(two_latents, STAY, num_chains=2, init=init)(KEY).samples


@pytest.mark.slow
def test_init_is_where_chains_start():
    samples = starts({"scale": 7})
    close(samples["scale"], np.full((2, 1000), 7.0), 1e-6)
    assert samples["other"][0, 0] != samples["other"][1, 0]
    samples = starts([{"scale": 1, "other": 2}, {"scale": 30, "other": 4}])
    close(
        jax.tree.map(lambda x: x[:, 0], samples),
        {"scale": np.array([1, 30]), "other": np.array([2, 4])},
    )


@pytest.mark.parametrize(
    ("init", "fragments"),
    [
        ({"scale": -1}, ["'scale'", "support"]),
        ({"scael": 1}, ["Did you mean 'scale'?"]),
        ({"scale": [1, 2, 3]}, ["'scale'", "(3,)"]),
        ([{"scale": 1}], ["2 chains"]),
    ],
)
def test_a_bad_init_is_an_error(init, fragments):
    with model_error(*fragments):
        starts(init)


def impossible():
    m = pp.sample("m", dist.Normal())
    pp.sample("fine", dist.Normal(m), obs=1.0)
    pp.factor("culprit", jnp.log(-(m**2) - 1))


def kinked():
    m = pp.sample("m", dist.Normal())
    pp.sample("fine", dist.Normal(m), obs=1.0)
    pp.sample("culprit", dist.Normal(jnp.sqrt(m * jnp.zeros(2))), obs=jnp.ones(2))
    pp.sample("later", dist.Normal(m), obs=1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "what"), [(impossible, "log density"), (kinked, "gradient")])
def test_a_failed_start_names_the_site(model, what):
    with model_error(f"the {what} of site 'culprit'", "test_start.py", "init="):
        inference.mcmc(model)(KEY)


@pytest.mark.slow
def test_a_failed_start_under_jit_gives_nans_and_a_warning():
    posterior = jax.jit(inference.mcmc(impossible))(KEY)
    assert np.isnan(posterior.samples["m"]).all()
    with pytest.warns(inference.InferenceWarning, match="did not run"):
        posterior.summary()
