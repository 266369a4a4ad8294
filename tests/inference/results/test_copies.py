"""A result that is pickled or copied works as the original does."""

import copy
import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import line
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, close, model_error
from scipy import stats

import probprim as pp
from probprim import inference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::probprim.InferenceWarning")]
FRAME = pd.DataFrame({"g": list("uvwuvw"), "y": [1.0, 3.0, -2.0, 2.0, 2.5, -1.0]})
Y = FRAME.y.to_numpy()


def round_trip(result):
    return pickle.loads(pickle.dumps(result))


def hierarchy(d):
    scale = pp.sample("scale", dist.LogNormal())
    a = pp.sample("a", dist.Normal(0, scale), sample_shape=3)
    pp.deterministic("total", a.sum())
    pp.sample("y", dist.Normal(a[d.g]), obs=d.y)


def located(y):
    pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)


def noisy(y):
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal()), scale), obs=y)


def short_vi(model, guide, data, **options):
    return inference.vi(model, guide, num_steps=20, **options)(KEY, data)


OWN = inference.custom_guide(lambda loc, y: pp.sample("m", dist.Normal(loc, 0.4)), 0.0)
FITS = {
    "transported": lambda: short_vi(
        hierarchy, inference.low_rank(1), FRAME, reparameterize="always"
    ),
    "pathfinder": lambda: inference.pathfinder(located)(KEY, Y),
    "own guide": lambda: short_vi(located, OWN, Y),
    "NumPyro's parameters": lambda: short_vi(pp.from_numpyro(noisy), inference.mean_field(), Y),
}


@pytest.mark.parametrize("kind", FITS)
def test_a_pickled_fit_has_the_same_draws_and_density(kind):
    fit = FITS[kind]()
    assert bool(fit.reparameterization) == (kind == "transported")
    restored, draws = round_trip(fit), fit.sample(KEY, 5)
    again = restored.sample(KEY, 5)
    close(dict(again), dict(draws), 1e-4)
    assert getattr(again, "labels", None) == getattr(draws, "labels", None)
    close(jax.vmap(restored.log_prob)(again), jax.vmap(fit.log_prob)(draws), 1e-3)
    close((restored.params, restored.model_params), (fit.params, fit.model_params), 0)
    close(dict(round_trip(draws)), dict(draws), 0)


@functools.cache
def exact_fit():
    """Its model is a lambda, and its data are changed afterwards."""
    y = Y.copy()
    fit = inference.laplace(lambda: located(y))(KEY)
    y += 100
    return fit


@functools.cache
def exact_pickle():
    return pickle.dumps(exact_fit())


MEAN, SD = Y.sum() / 7, 7**-0.5


def test_each_method_of_a_pickled_fit(tmp_path):
    fit = exact_fit()
    restored = round_trip(pickle.loads(exact_pickle()))
    close(restored.log_prob({"m": 1}), stats.norm.logpdf(1, MEAN, SD), 1e-3)
    close(restored.summary()["m"], fit.summary()["m"], 1e-4)
    close(restored.resample(KEY, 10), fit.resample(KEY, 10), 1e-4)
    assert restored.to_arviz().posterior["m"].shape == (1, 4000)
    with model_error("no value for 'm'"):
        restored.log_prob({})
    with model_error("'m' has shape (2,)"):
        restored.log_prob({"m": [0, 1]})
    with model_error("transport", "like="):
        restored.transport(jnp.zeros(1))
    restored.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", like=functools.partial(located, Y))
    close(loaded.transport(jnp.ones(1))[0], [MEAN + SD], 1e-3)
    close(round_trip(inference.load(tmp_path / "fit")).params, fit.params, 0)


def test_a_pickled_fit_works_in_a_process_that_lacks_the_model():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).log_prob({'m': 1.0}))"
    output = subprocess.check_output([sys.executable, "-c", program], input=exact_pickle())
    close(float(output), stats.norm.logpdf(1, MEAN, SD), 1e-3)


def test_fits_from_vmap_are_pickled_together():
    fits = round_trip(jax.vmap(lambda y: inference.laplace(located)(KEY, y))(np.stack([Y, -Y])))
    densities = jax.vmap(lambda fit: fit.log_prob({"m": 1.0}))(fits)
    close(densities, stats.norm.logpdf(1, [MEAN, -MEAN], SD), 1e-3)
    close(fits.summary().column("mean"), [MEAN, -MEAN], 0.03)


def test_a_method_that_calls_python_is_refused_and_the_others_work():
    def model():
        m = pp.sample("m", dist.Normal())
        pp.deterministic("twice", jax.pure_callback(lambda x: 2 * x, m, jax.lax.stop_gradient(m)))

    restored = round_trip(inference.laplace(model)(KEY))
    close(restored.log_prob({"m": 1.0}), stats.norm.logpdf(1), 1e-3)
    with model_error("cannot export", "like="):
        restored.sample(KEY, 1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_fit_keeps_its_model(duplicate):
    fit = duplicate(exact_fit())
    close(fit.transport(jnp.ones(1))[0], [MEAN + SD], 1e-3)
    close(fit.to_arviz(n=5).observed_data["y"].values, Y)


def test_other_results_are_pickled_and_copied():
    posterior = line.posterior()
    particles = inference.smc(located, num_particles=50)(KEY, Y)
    predictions = pp.predict(line.by_region)(KEY, {"effect": Y[:2]}, np.array(["n", "s"]))
    trace = pp.trace(located)(KEY, Y)
    for duplicate in (round_trip, copy.deepcopy):
        for result in (posterior, particles, inference.draws(posterior.samples, chains=True)):
            assert str(duplicate(result).summary()) == str(result.summary())
        assert str(duplicate(posterior.summary())) == str(posterior.summary())
        close(duplicate(predictions), predictions, 0)
        close(duplicate(trace), trace, 0)
    close(copy.deepcopy(posterior).to_arviz().observed_data["y"].values, line.Y)
