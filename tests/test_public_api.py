"""A program that follows the manual keeps working, so what the manual shows is listed here.

A name may gain optional arguments and attributes. To change or remove an entry is to break users'
programs, which needs a gain for them and an upgrade step in CHANGELOG.md. All else is free.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import jax
import numpyro.distributions as dist
import pytest

import probprim as pp
from probprim import inference

SIGNATURES = {
    "pp.sample": "(name, d, *, obs=None, mask=None, sample_shape=())",
    "pp.factor": "(name, log_weight)",
    "pp.deterministic": "(name, value)",
    "pp.condition": "(model, values)",
    "pp.substitute": "(model, values)",
    "pp.intervene": "(model, values)",
    "pp.scope": "(model, name)",
    "pp.trace": "(model)",
    "pp.log_density": "(model, *, pointwise=False)",
    "pp.unconstrain": "(model, *, discrete='refuse', angles=None)",
    "pp.noncenter": "(model, names=None, *, centring=0.0)",
    "pp.marginalize": "(model, names=None)",
    "pp.from_numpyro": "(model)",
    "pp.expectation": "(program, *, estimators=None, num_samples=1, check=True)",
    "pp.as_distribution": "(model)",
    "pp.complete_conditional": "(model, name)",
    "pp.counterfactual": "(model, changed)",
    "pp.freeze": "(model)",
    "pp.steps": "(model)",
    "pp.Steps.before": "(self)",
    "pp.Steps.step": "(self, carry, row, t)",
    "pp.Steps.after": "(self, carry, later, outputs)",
    "pp.Graph.draw": "(self)",
    "pp.Target.redraw": "(self, key, x, names, *, step=1.0)",
    "pp.predict": "(model, *, num_samples=None, extend=(), check=True, expected=False, given=None)",
    "pp.check": "(model, *, smooth_in=())",
    "pp.compiler": "(choice)",
    "pp.plate": "(name, fun)",
    "pp.minibatch": "(model, rows)",
    "pp.graph": "(model)",
    "pp.interpret": "(model, handler, *, summed=False, rules=None)",
    "pp.primitive": "(fun, *, name=None)",
    "pp.stack": "(trees, *, ignore_static=False)",
    "pp.unstack": "(tree)",
    "pp.list_map": "(fun, *, devices=None, ignore_static=False)",
    "pp.ModelError": "(problem, source=None, remedy=None)",
    "pp.Site.sample": "(self, key)",
    "pp.Site.log_prob": "(self, value)",
    "pp.Site.emit": "(self, **changes)",
    "pp.Target.log_density": "(self, x)",
    "pp.Target.log_prior": "(self, x)",
    "pp.Target.log_likelihood": "(self, x)",
    "pp.Target.constrain": "(self, x)",
    "pp.Target.unconstrain": "(self, values, *, fill=None)",
    "pp.Target.trace": "(self, x)",
    "pp.Target.sample_prior": "(self, key, fill)",
    "pp.Target.precompute": "(self, *, sufficient_statistics=True)",
    "pp.Target.temper": "(self, power, reference=None)",
    "pp.Target.given": "(self, x, names)",
    "pp.Target.warp": "(self, fun)",
    "pp.Target.reparameterize": "(self, anchors=None)",
    "pp.Target.transport": "(self, z)",
    "pp.Target.locate": "(self, x)",
    "pp.ICAR": "(edges, scale=1.0)",
    "pp.Truncated": "(base_dist, low=None, high=None)",
    "pp.update": "(model, *, redraw=())",
    "pp.Target.check": "(self)",
    "inference.mcmc": (
        "(model, kernel=None, *, num_chains=4, num_warmup=None, num_samples=1000, init=None, "
        "progress=None, thin=None, keep=None, check=True, sufficient_statistics=True, "
        "devices=None, checkpoint=None, checkpoint_every=None, reparameterize=True)"
    ),
    "inference.resume": (
        "(model, *, num_samples, progress=None, kernel=None, checkpoint=None, "
        "checkpoint_every=None)"
    ),
    "inference.gibbs": "(blocks=None)",
    "inference.sgld": "(batch_size, step_size=None, *, control_variates=True)",
    "inference.sghmc": "(batch_size, step_size=None, *, friction=1.0, control_variates=True)",
    "inference.learn_centring": "(model, names=None, *, num_steps=3000)",
    "inference.smc": (
        "(model, *, num_particles, kernel=None, num_moves=None, target_ess=0.5, progress=None, "
        "check=True, devices=None, checkpoint=None)"
    ),
    "inference.particle_filter": "(model, *, num_particles, check=True, proposal=None)",
    "inference.Particles.resample": "(self, key, n)",
    "inference.Particles.summary": "(self, sites=None, *, prob=0.9, interval='central')",
    "inference.Particles.to_dataframe": "(self, sites=None)",
    "inference.calibrate": (
        "(model, algorithm=None, *, num_fits=500, num_draws=31, level=0.01, batch_size=None, "
        "jit=True, progress=None)"
    ),
    "inference.geweke": "(model, kernel, *, num_chains=2000, num_steps=50, level=0.01)",
    "inference.compare": (
        "(model, algorithms, *, reference=None, num_seeds=5, measures=None, progress=None)"
    ),
    "inference.cross_validate": "(model, site, *, folds=10, groups=None, algorithm=None)",
    "inference.evidence": "(posterior)",
    "inference.load": "(path, like=None)",
    "inference.Posterior.save": "(self, path)",
    "inference.Fit.save": "(self, path)",
    "inference.Posterior.to_arviz": (
        "(self, *, dims=None, coords=None, log_likelihood=True, predictive=None, prior=None)"
    ),
    "inference.Fit.to_arviz": (
        "(self, key=None, n=4000, *, dims=None, coords=None, log_likelihood=True, "
        "predictive=None, prior=None)"
    ),
    "inference.nuts": "(*, target_acceptance=0.8, max_tree_depth=10, integrator=None)",
    "inference.walnuts": "(*, target_acceptance=0.8, max_error=1.0, max_halvings=10)",
    "inference.parallel_tempering": "(model, kernel=None, *, num_temperatures=24)",
    "inference.ladder": "(kernel=None, *, num_temperatures=24)",
    "inference.involutive": "(proposal, involution)",
    "inference.particle_gibbs": "(num_particles)",
    "inference.dais": "(num_steps)",
    "inference.weighted_guide": "(fun, params)",
    "inference.draws": "(samples, *, log_weights=None, chains=False)",
    "inference.problems.names": "()",
    "inference.problems.get": "(name)",
    "inference.Fit.as_distribution": "(self)",
    "inference.Fit.transport": "(self, z)",
    "inference.hmc": "(*, num_steps=8, target_acceptance=0.8)",
    "inference.mala": "(*, target_acceptance=0.574)",
    "inference.random_walk": "(*, target_acceptance=0.234)",
    "inference.chees": "(*, target_acceptance=0.651)",
    "inference.mams": "(*, target_acceptance=0.9)",
    "inference.vi": (
        "(model, guide=None, *, objective=None, optimizer=None, num_steps=None, progress=None, "
        "batch_size=None, model_params=None, check=True, checkpoint=None, reparameterize=True)"
    ),
    "inference.mean_field": "()",
    "inference.full_rank": "()",
    "inference.low_rank": "(rank)",
    "inference.flow": "(*, num_layers=10, width=32)",
    "inference.custom_guide": "(fun, params)",
    "inference.elbo": "(num_draws=1, *, enumerate=(), score=(), check=True)",
    "inference.iw_elbo": "(num_draws, *, check=True, per=None)",
    "inference.laplace": "(model, *, check=True)",
    "inference.pathfinder": "(model, *, num_paths=4, history=10, check=True)",
    "inference.batch_and_match": "(model, *, num_steps=200, num_draws=32, check=True)",
    "inference.dadvi": "(model, *, num_draws=30, check=True)",
    "inference.Fit.sample": "(self, key, n)",
    "inference.Fit.resample": "(self, key, n)",
    "inference.Fit.log_prob": "(self, values)",
    "inference.Fit.summary": "(self, sites=None, *, prob=0.9, interval='central')",
    "inference.Fit.to_dataframe": "(self, sites=None)",
    "inference.Kernel": (
        "(init, step, target_acceptance=None, *, num_warmup=1000, exact=True, discrete='sum', "
        "adaptation=None, refresh=None)"
    ),
    "inference.Tuning": "(step_size, metric)",
    "inference.Metric": "(scales)",
    "inference.Metric.scale": "(self, z)",
    "inference.Metric.scale_gradient": "(self, gradient)",
    "inference.Particles.save": "(self, path)",
    "inference.Posterior.summary": "(self, sites=None, *, prob=0.9, interval='central')",
    "inference.Posterior.to_dataframe": "(self, sites=None)",
}
ATTRIBUTES = {
    pp.Site: "name kind source dist obs mask substitute scale",
    pp.Graph: "sites parents plates",
    inference.Fit: (
        "params model_params elbo khat losses converged num_gradients reparameterization"
    ),
    pp.Trace: "values observed deterministic log_probs active output log_density",
    pp.Target: "size slices sources model discrete rewrites reparameterization angles",
    pp.Steps: "length reverse",
    inference.Particles: "samples log_weights log_evidence active stats num_gradients",
    inference.Posterior: "samples stats active num_gradients state reparameterization log_evidence",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_has_gained_only_optional_arguments(name):
    parameters = inspect.signature(eval(name)).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters]
    prefixes = [str(inspect.Signature(bare[:count])) for count in range(len(bare) + 1)]
    assert SIGNATURES[name] in prefixes
    added = bare[prefixes.index(SIGNATURES[name]) :]
    assert all(one.default is not one.empty or one.kind == one.VAR_KEYWORD for one in added)


@pytest.mark.parametrize("cls", ATTRIBUTES)
def test_attributes(cls):
    present = {field.name for field in dataclasses.fields(cls)} | set(dir(cls))
    assert present >= set(ATTRIBUTES[cls].split())


def test_the_manual_shows_all_that_is_listed():
    pages = (Path(__file__).parent.parent / "docs").glob("*.md")
    shown = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    listed = {name.split(".")[-1] for name in SIGNATURES} | {*" ".join(ATTRIBUTES.values()).split()}
    assert listed <= shown


def test_all_that_is_exported_is_listed():
    listed = {".".join(name.split(".")[:2]) for name in SIGNATURES}
    listed |= {"pp.Trace", "pp.Graph", "pp.InferenceWarning", "inference.InferenceWarning"}
    exported = [f"pp.{name}" for name in pp.__all__] + [
        f"inference.{name}" for name in inference.__all__
    ]
    assert set(exported) == listed
    assert pp.InferenceWarning is inference.InferenceWarning


def test_a_models_keywords_cannot_clash_with_ours():
    def model(key, values, samples):
        pp.sample("x", dist.Normal(key + values + samples))

    keywords = {"key": 1.0, "values": 2.0, "samples": 3.0}
    assert pp.log_density(model)({"x": 6.0}, **keywords) > -1
    assert pp.predict(model)(jax.random.key(0), {}, **keywords)["x"] > 1
