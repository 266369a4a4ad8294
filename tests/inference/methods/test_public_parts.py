"""The methods import only what a user could, and each problem has the truth that it claims."""

import ast
from pathlib import Path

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
from scipy import special

import probprim as pp
from probprim import inference
from probprim.inference import methods, problems


def test_the_methods_use_only_public_names():
    public = {"pp": pp.__all__, "inference": inference.__all__}
    for path in Path(methods.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level and not node.module.startswith("probprim.")
            if isinstance(node, ast.Attribute):
                owner = getattr(node.value, "id", None)
                assert node.attr in public.get(owner, [node.attr])
                assert owner == "self" or node.attr == "_replace" or node.attr[0] != "_"


@pytest.mark.slow
@pytest.mark.parametrize("name", problems.names())
def test_a_problems_draws_and_evidence_are_those_of_its_model(name):
    model, reference, log_evidence = problems.get(name)
    target = pp.unconstrain(model, discrete="sum")()
    latents = {x: reference[x] for x in target.slices}
    x = np.asarray(jax.vmap(target.unconstrain)(latents), float)
    slopes = np.asarray(jax.vmap(jax.grad(target.log_density))(x), float)
    if name == "ill_conditioned":  # Its steepest direction would drown the others.
        factor = np.linalg.cholesky(np.cov(x.T))
        x, slopes = np.linalg.solve(factor, x.T).T, slopes @ factor
    # Stein's identity: for any bounded f, the mean of f' + f times the slope is 0.
    f = np.tanh((x - np.median(x, 0)) / x.std(0))
    terms = ((1 - f**2) / x.std(0) + f * slopes)[:, :10]
    if "funnel" in name:  # The other slopes have no variance.
        terms = terms[:, :1]
    doubled = ((1 - f**2) / x.std(0) + 2 * f * slopes)[:, : terms.shape[1]]
    assert z_independent(terms, 0) < MAX_Z < z_independent(doubled, 0)
    if name not in ("funnel", "opaque_funnel", "heavy_tails"):  # Those are normalised as written.
        found = inference.smc(model, num_particles=1000)(KEY).log_evidence
        assert abs(found - log_evidence) < 0.5


def test_the_two_funnels_are_one_density_and_only_one_is_rewritten():
    plain, opaque = (pp.unconstrain(problems.get(x).model)() for x in ("funnel", "opaque_funnel"))
    close(plain.log_density(jnp.arange(10.0)), opaque.log_density(jnp.arange(10.0)))
    assert (
        plain.reparameterize().reparameterization and not opaque.reparameterize().reparameterization
    )
    with model_error("Did you mean 'funnel'"):
        problems.get("funel")


@pytest.mark.slow
def test_compare_takes_problems_and_anyones_draws():
    def exact(model):
        x = problems.get("banana").reference["x"][::-1][:4000]
        return lambda key: inference.draws({"x": x.reshape(4, -1, 2)}, chains=True)

    report = inference.compare(
        ["banana"], {"exact": exact, "laplace": inference.laplace}, num_seeds=2
    )(KEY)
    right, _, wrong, _ = report.runs
    assert right.model == "banana" and 3000 < right.ess < 5000 and np.isnan(wrong.ess)
    assert right.joint_error < 0.04 < wrong.joint_error
    assert report.plot().axes[1].collections


def test_anyones_draws_get_a_summary_warnings_and_arviz():
    x = np.random.default_rng(0).normal(size=(4, 1000))
    assert abs(inference.draws({"x": x}, chains=True).summary()["x"]["ess_bulk"] - 4000) < 600
    with inference_warnings() as texts:
        inference.draws({"x": x + np.arange(4)[:, None]}, chains=True).summary()
        inference.draws({"x": x[0]}, log_weights=20 * x[0]).summary()
    assert "R-hat" in texts[0] and "effective draws" in texts[-1]
    weighted = inference.draws(
        {"x": x.ravel(), "tree": {"a": x.reshape(-1, 1)}}, log_weights=x.ravel()
    )
    close(weighted.summary()["x"]["mean"], special.softmax(x.ravel()) @ x.ravel(), 0.005)
    assert weighted.to_arviz().posterior["x"].shape == (1, 4000)
    for samples, options in [({"x": x, "y": x[0]}, {}), (x, {}), ({"x": x[0]}, {"chains": True})]:
        with model_error("Give a dict of arrays"):
            inference.draws(samples, **options)
    with model_error("log_weights"):
        inference.draws({"x": x[0]}, log_weights=np.full(1000, np.nan))


def skewed():
    a = pp.sample("a", dist.Gamma(3.0))
    pp.deterministic("sum", a + pp.sample("b", dist.Normal(a, 0.5)))


def own_guide(loc):
    pp.sample("b", dist.Normal(pp.sample("a", dist.LogNormal(loc, 0.6)), 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        lambda model: inference.vi(
            model, inference.flow(num_layers=2, width=8), num_steps=500, reparameterize=False
        ),
        lambda model: inference.vi(model, inference.low_rank(1)),
        lambda model: inference.vi(model, inference.custom_guide(own_guide, 0.0)),
    ],
)
def test_mcmc_runs_in_the_coordinates_of_a_fit(method):
    with tolerated("k-hat", "converged"):
        fit = method(skewed)(KEY)
    with model_error("shape (2,)"):
        fit.transport(jnp.zeros(3))
    z = jnp.array([0.3, -0.8])
    close(fit.transport(z)[1], jnp.linalg.slogdet(jax.jacfwd(fit.transport)(z)[0])[1], 1e-3)
    with tolerated("diverged", *TOO_SHORT):
        warped = pp.unconstrain(skewed)().warp(fit.transport)
        samples = inference.mcmc(warped, num_samples=5000)(KEY).samples
    assert z_chains(samples["sum"], 6) < MAX_Z < z_chains(samples["sum"], 7.5)
    x = jax.vmap(fit.transport)(jax.random.normal(KEY, (20_000, 2)))[0]
    close(x[:, 1].std(), fit.sample(KEY, 20_000)["b"].std(), 0.05)
