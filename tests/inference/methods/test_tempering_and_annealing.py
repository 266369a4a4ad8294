"""`parallel_tempering`, `dais` and weighted guides, against exact weights and evidences."""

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
    z_independent,
)

import probprim as pp
from probprim import inference
from probprim.inference import problems


@pytest.mark.slow
def test_far_unequal_modes_get_their_weights_and_the_evidence(tmp_path, optimised):
    model, reference, log_evidence = problems.get("far_modes")
    with tolerated(*TOO_SHORT):
        posterior = inference.parallel_tempering(model, num_samples=2000)(KEY)
    is_low, weight = posterior.samples["x"][..., 0] < 0, (reference["x"][:, 0] < 0).mean()
    assert z_chains(is_low, weight) < MAX_Z < z_chains(is_low, 0.9)
    assert abs(posterior.log_evidence - log_evidence) < 0.15
    assert np.ptp(posterior.stats["swap_rate"].mean((0, 1))) < 0.15
    posterior.save(tmp_path / "run")
    with tolerated(*TOO_SHORT):
        more = inference.resume(model, num_samples=10)(inference.load(tmp_path / "run"))
    close(more.log_evidence, posterior.log_evidence, 0.002)


@pytest.mark.slow
def test_discrete_latents_are_tempered_in_vectorised_chains():
    model, reference, log_evidence = problems.get("change_point")
    run = inference.parallel_tempering(
        model, inference.mala(), num_temperatures=8, devices=jax.devices()[:1]
    )
    with tolerated(*TOO_SHORT):
        posterior = run(KEY)
    assert z_chains(posterior.samples["time"], reference["time"].mean()) < MAX_Z
    assert abs(posterior.log_evidence - log_evidence) < 0.15


@pytest.mark.slow
def test_a_ladder_with_no_round_trip_warns_and_bad_input_is_named():
    model = problems.get("far_modes").model
    with inference_warnings() as texts:
        inference.parallel_tempering(model, inference.mala(), num_temperatures=2, num_samples=200)(
            KEY
        )
    assert any("round trip" in text for text in texts)
    with model_error("'x'", "proper"):
        inference.parallel_tempering(problems.get("opaque_funnel").model)(KEY)
    with model_error("num_temperatures=1"):
        inference.parallel_tempering(model, num_temperatures=1)
    with model_error("exact"):
        inference.parallel_tempering(model, inference.sgld({"rows": 1}))


@pytest.mark.slow
def test_a_ladder_that_diverges_names_an_option_that_it_uses():
    model, rash = problems.get("far_modes").model, inference.nuts(target_acceptance=0.2)
    with inference_warnings() as texts:
        inference.parallel_tempering(model, rash, num_temperatures=2, num_samples=200)(KEY)
    assert any("diverged" in text and "higher target_acceptance" in text for text in texts)


@pytest.fixture(scope="module")
def annealed():
    with tolerated("k-hat", "converged"):
        return inference.vi(problems.get("banana").model, inference.dais(8), num_steps=3000)(KEY)


@pytest.mark.slow
def test_dais_is_tighter_than_its_base_and_unbiased_for_any_parameters(annealed):
    model, _, log_evidence = problems.get("banana")
    with tolerated("k-hat"):
        assert inference.vi(model)(KEY).elbo + 0.1 < annealed.elbo < log_evidence
    # A wide base keeps the variance of the weights finite.
    params = annealed.params | {"log_scale": annealed.params["log_scale"] + 0.7}
    draw = jax.vmap(lambda key: inference.dais(8).fun(params, key, pp.unconstrain(model)()))
    ratios = np.exp(jax.jit(draw)(jax.random.split(KEY, 200_000))[1] - log_evidence)
    assert z_independent(ratios, 1) < MAX_Z < z_independent(ratios, 1.1)


@pytest.mark.slow
def test_resampling_follows_the_weights():
    def too_wide(loc, key, target):
        x = loc + 2 * jax.random.normal(key, (1,))
        return x, target.log_density(x) - dist.Normal(loc, 2).log_prob(x).sum()

    guide = inference.weighted_guide(too_wide, 0.0)
    with tolerated("converged"):
        fit = inference.vi(lambda: pp.sample("x", dist.Normal()), guide, num_steps=200)(KEY)
    before, after = (draw(KEY, 2000)["x"] ** 2 for draw in (fit.sample, fit.resample))
    assert z_independent(after, 1) < MAX_Z < z_independent(before, 1)


@pytest.mark.slow
def test_a_weighted_fit_is_saved_and_has_no_density(annealed, tmp_path):
    model = problems.get("banana").model
    annealed.save(tmp_path / "fit")
    for like in ((model, inference.dais(8)), annealed):
        close(inference.load(tmp_path / "fit", like).sample(KEY, 3), annealed.sample(KEY, 3))
    with model_error("no density"):
        annealed.log_prob({"x": jnp.zeros(2)})
    assert np.isnan(annealed.num_gradients) and annealed.transport(jnp.zeros(2))[0].shape == (2,)


def test_a_bad_weighted_guide_is_named():
    def model():
        pp.sample("x", dist.Normal())

    with model_error("(x, log_weight)"):
        inference.vi(model, inference.weighted_guide(lambda p, key, target: p, 0.0))(KEY)
    with model_error("own objective"):
        inference.vi(model, inference.dais(2), objective=inference.elbo())
    with model_error("num_steps is 0"):
        inference.dais(0)
