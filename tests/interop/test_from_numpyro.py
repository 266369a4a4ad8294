import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import numpyro_models as models
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import util
from numpyro.infer.reparam import LocScaleReparam
from numpyro_models import SEEN, Y

import probprim as pp


def by_numpyro(model, values):
    """The latents, recorded values, output and log density."""
    outputs = []
    density, sites = util.log_density(lambda: outputs.append(model()), (), {}, values)
    found = {name: site for name, site in sites.items() if site["type"] != "plate"}
    latents = {n: s["value"] for n, s in found.items() if not s.get("is_observed", True)}
    recorded = {n: s["value"] for n, s in found.items() if s["type"] == "deterministic"}
    return latents, recorded, outputs[0], density


@pytest.mark.slow
@pytest.mark.parametrize("model", models.MODELS.values(), ids=models.MODELS)
def test_sites_outputs_and_densities_are_numpyros(model):
    converted = pp.from_numpyro(model)
    target = pp.unconstrain(converted)()

    @jax.jit
    def both(x):
        run = target.trace(x)
        density = pp.log_density(converted)(run.values)
        return (run.values, run.deterministic, run.output, density), by_numpyro(model, run.values)

    for x in np.random.default_rng(0).normal(size=(4, target.size)):
        close(*both(x), 1e-4)
    if model not in (models.dependent_support, models.other_reparameterisations):  # Improper.
        seeded = handlers.trace(handlers.seed(model, 0))
        shapes = jax.eval_shape(lambda: {n: s["value"] for n, s in seeded.get_trace().items()})
        drawn = jax.eval_shape(pp.trace(converted), KEY).values
        assert all(x.shape == shapes[name].shape for name, x in drawn.items())


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.scales, models.state_space, models.masks])
def test_the_target_is_numpyros_potential(model):
    target = pp.unconstrain(pp.from_numpyro(model))()
    x = np.linspace(0.5, -1, target.size, dtype=np.float32)
    shapes = jax.eval_shape(target.constrain, x)
    parts = {name: x[part].reshape(shapes[name].shape) for name, part in target.slices.items()}
    close(target.log_density(x), -jax.jit(lambda z: util.potential_energy(model, (), {}, z))(parts))


def test_discrete_latents_in_a_scan():
    values = {"state": jnp.array([2, 0, 1, 1, 2])}
    expected = jax.jit(lambda: by_numpyro(models.hidden_markov, values)[-1])()
    close(pp.log_density(pp.from_numpyro(models.hidden_markov))(values), expected)


def test_loops_and_branches_are_not_unrolled():
    text = str(jax.make_jaxpr(pp.from_numpyro(models.branches_in_a_scan))())
    assert (text.count(" scan["), text.count(" cond["), text.count(" sample[")) == (1, 1, 2)


@pytest.mark.slow
def test_each_lane_row_and_step_has_its_own_noise():
    def step(carry, _):
        with plate("rows", 2):
            sample("x", dist.Normal())
        return carry, None

    def model():
        sample("z", dist.Normal(), sample_shape=(2,))
        jax.vmap(lambda _: scan(step, 0.0, None, length=3))(jnp.arange(2))

    draws = pp.predict(pp.from_numpyro(model), num_samples=2000)(KEY, {})
    assert draws["x"].shape == (2000, 2, 3, 2)
    noise = np.concatenate([draws["z"], np.reshape(draws["x"], (2000, -1))], axis=1)
    assert z_independent(noise[:, :, None] * noise[:, None], np.eye(14)) < MAX_Z
    noise[:, 5] = noise[:, 3]
    assert z_independent(noise[:, :, None] * noise[:, None], np.eye(14)) > MAX_Z


def test_handlers_around_nested_scans_reach_each_step():
    def inner(x, _):
        return sample("y", dist.Normal(x + sample("x", dist.Normal(1, 2)))), None

    def model():
        with (
            handlers.scope(prefix="a"),
            handlers.condition(data={"y": y}),
            handlers.reparam(config={"x": LocScaleReparam(0)}),
        ):
            scan(lambda x, _: scan(inner, x, None, length=3), 0.0, None, length=2)

    y, z = np.arange(6.0).reshape(2, 3) ** 2 / 9, np.linspace(-1, 1, 6).reshape(2, 3)
    errors = np.diff(y.ravel(), prepend=0) - (1 + 2 * z.ravel())
    expected = -0.5 * ((errors**2).sum() + (z**2).sum()) - 6 * np.log(2 * np.pi)
    close(pp.log_density(pp.from_numpyro(model))({"a/x_decentered": z}), expected)


def test_our_transformations_apply_and_a_substituted_latent_stays_one():
    def model(x, *, spread):
        sample("y", dist.Normal(sample("b", dist.Normal()) * x, spread))

    converted = pp.from_numpyro(handlers.substitute(model, {"b": 2.0}))
    run = pp.trace(pp.condition(converted, {"y": [2.0, 4.0]}))(KEY, [1.0, 2.0], spread=1.0)
    assert run.values == {"b": 2.0}
    close(run.log_density, -2 - 1.5 * np.log(2 * np.pi))


def test_entries_that_a_mask_hides_stay_data_under_our_condition():
    def model():
        sample("sum", dist.Normal(sample("y", dist.Normal(Y).mask(SEEN)).sum()), obs=Y.sum())

    observed = pp.condition(pp.from_numpyro(model), {"y": Y})
    close(pp.log_density(observed)({}), -2 * np.log(2 * np.pi))


def test_handlers_outside_do_not_reach_in():
    with handlers.seed(rng_seed=0), handlers.scope(prefix="a"), handlers.trace() as seen:
        sites = pp.graph(pp.from_numpyro(models.regression))().sites
    assert list(sites) == ["w", "mean", "sigma", "y"] and not seen
    assert "numpyro_models.py" in sites["w"].source


def latent():
    return sample("x", dist.HalfNormal())


def loop():
    scan(lambda carry, _: (carry, latent()), 0.0, None, length=5)


REFUSED = {
    "mutable('state')": lambda: numpyro.primitives.mutable("state", {"count": 0}),
    "numpyro.prng_key()": lambda: numpyro.prng_key(),
    "block": handlers.block(latent),
    "type 'novel'": lambda: numpyro.primitives.apply_stack({"type": "novel", "value": 1}),
    "key of site 'z'": lambda: sample("z", dist.Normal(), rng_key=KEY),
    "key of site 'x'": handlers.seed(latent, 0),
    "scale of the latent 'x'": handlers.scale(latent, np.ones(5)),
    "constrained latent 'x'": handlers.mask(latent, SEEN),
    "'x' has shape (5,), but the site has shape ()": handlers.substitute(latent, {"x": Y**2}),
    "would score 25 points": lambda: sample("y", dist.Normal(Y), obs=Y[:, None]),
    "mask around a scan enlarges site 'x'": handlers.mask(loop, SEEN),
    "scale of shape (5,) on site 'x'": handlers.scale(handlers.condition(loop, {"x": 1.0}), Y**2),
    "'x' a value of shape (7,), but all": handlers.condition(loop, {"x": np.ones(7)}),
    "replaces the value of site 'x'": handlers.do(loop, {"x": 1.0}),
    "replaces the value of site 'z'": handlers.do(lambda: models.branches(1.0), {"z": 1.0}),
    "replaces the value of site 'mean'": handlers.substitute(models.state_space, {"mean": 1.0}),
    "'x' is used twice": lambda: (latent(), latent()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_carried_over_is_refused_by_name(reason):
    with model_error(reason, ".py:"):
        pp.trace(pp.from_numpyro(REFUSED[reason]))(KEY)
    assert numpyro.param("no handler is left", 1.0) == 1.0
