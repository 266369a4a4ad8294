"""What a run reports and advises, in terms that do not depend on how it sampled."""

import re

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, inference_warnings, model_error
from scipy import stats

import probprim as pp
from probprim import inference


def funnel():
    pp.sample("k", dist.Bernoulli(0.5))
    pp.sample("x", dist.Normal(0, jnp.exp(pp.sample("v", dist.Normal(0, 3)))), sample_shape=5)


@pytest.mark.slow
def test_lp_of_a_transported_run_is_that_of_the_models_own_target():
    def model(y):
        tau = pp.sample("tau", dist.LogNormal())
        pp.sample("y", dist.Normal(pp.sample("a", dist.Normal(0, tau), sample_shape=3)), obs=y)

    y = np.array([1.0, -2.0, 0.5])
    posterior = inference.mcmc(model, reparameterize="always")(KEY, y)
    tau, a = (np.asarray(posterior.samples[name], float) for name in ("tau", "a"))
    effects = stats.norm.logpdf(a, 0, tau[..., None]) + stats.norm.logpdf(y, a)
    assert posterior.reparameterization
    close(posterior.stats["lp"], stats.norm.logpdf(np.log(tau)) + effects.sum(-1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "advised"),
    [
        (inference.nuts(), "inference.nuts(target_acceptance=0.95)"),
        (
            inference.gibbs(),
            "inference.gibbs({('v', 'x'): inference.nuts(target_acceptance=0.95)})",
        ),
    ],
)
def test_a_warning_of_divergences_shows_a_call_that_works(kernel, advised):
    with inference_warnings() as seen:
        inference.mcmc(funnel, kernel, reparameterize=False)(KEY)
    (text,) = [x for x in seen if "diverged" in x]
    assert f"inference.mcmc(model, {advised})" in text and "step_size" not in text
    assert callable(eval(re.search(r"inference\.mcmc.*\)", text)[0], globals(), {"model": funnel}))


@pytest.mark.parametrize(
    ("kernel", "options", "fragment"),
    [
        (None, {"target_acceptance": 0.95}, "mcmc(model, inference.nuts(target_acceptance=0.95))"),
        (inference.hmc(), {"target_accept": 0.9}, "inference.hmc(target_acceptance=0.9)"),
        (None, {"max_treedepth": 12}, "inference.nuts(max_tree_depth=12)"),
        (None, {"num_sample": 10}, "Did you mean 'num_samples'?"),
    ],
)
def test_a_misplaced_option_shows_the_call(kernel, options, fragment):
    with model_error(repr(*options), fragment):
        inference.mcmc(funnel, kernel, **options)
