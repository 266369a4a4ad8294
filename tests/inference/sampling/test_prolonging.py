import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, inference_warnings, tolerated, z_normal

import probprim as pp
from probprim import inference
from probprim.inference.sampling import prolonging, sampler

# Trajectories of one short step mix slowly even on a normal, and never diverge.
SLOW = inference.nuts(max_tree_depth=1, target_acceptance=0.97)
LIMITS = ("maximum tree depth",)


def model():
    pp.sample("x", dist.Normal(3, 2), sample_shape=3)


@pytest.fixture(scope="module")
def prolonged():
    with tolerated(*LIMITS):
        return inference.mcmc(model, SLOW)(KEY)


def test_a_run_that_has_nearly_mixed_goes_on_until_it_has(prolonged):
    with inference_warnings() as texts:
        inference.mcmc(model, SLOW, thin=1)(KEY)
    assert any(part in text for text in texts for part in TOO_SHORT)
    assert prolonged.samples["x"].shape == (4, 1000, 3)
    assert z_normal(prolonged.samples["x"], 3, 2) < MAX_Z
    assert z_normal(prolonged.samples["x"], 3.8, 2) > MAX_Z


@pytest.mark.slow
def test_it_is_the_run_that_thin_would_have_made_and_resumes_as_that(prolonged, tmp_path):
    thin = prolonged.state.options.thin
    assert thin > 1
    with tolerated(*LIMITS):
        asked = inference.mcmc(model, SLOW, thin=thin)(KEY)
        inference.mcmc(model, SLOW, checkpoint=tmp_path / "run")(KEY)
        saved = inference.load(tmp_path / "run")
        more = [inference.resume(model, num_samples=2000)(x.state) for x in (saved, asked)]
    for found in (prolonged, saved):
        close(*((x.samples, x.stats, x.num_gradients) for x in (found, asked)), 1e-4)
    close(more[0].samples, more[1].samples, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [inference.nuts(), SLOW], ids=["mixed", "far from mixed"])
def test_other_runs_keep_their_length(kernel):
    size = 3 if kernel is not SLOW else 3000
    with tolerated(*LIMITS, *TOO_SHORT):
        run = inference.mcmc(lambda: pp.sample("x", dist.Normal(), sample_shape=size), kernel)(KEY)
    assert run.state.options.thin == 1


@pytest.mark.parametrize("is_on_accelerator", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_interrupt_in_a_further_round_returns_the_first(is_on_accelerator, request, monkeypatch):
    if is_on_accelerator:
        request.getfixturevalue("accelerator")
    another, advance = prolonging._with_another_round, sampler.Sampler.advance

    def interrupted(*args):
        jax.block_until_ready(advance(*args))
        raise KeyboardInterrupt

    def doomed(*args):
        with monkeypatch.context() as patch:
            patch.setattr(sampler.Sampler, "advance", interrupted)
            return another(*args)

    monkeypatch.setattr(prolonging, "_with_another_round", doomed)
    with tolerated("interrupted after 1000 of 1000"):
        run = inference.mcmc(model, SLOW)(KEY)
    assert run.samples["x"].shape == (4, 1000, 3)
    assert np.isfinite(run.state.chains.state.position).all()
