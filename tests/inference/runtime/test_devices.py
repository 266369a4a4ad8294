"""Data on any device, rows that are sharded, and an active mesh give the usual results."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, TOO_SHORT, inference_warnings, tolerated
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 400, dtype=np.float32)
Y = 2 * X


def model(x, y):
    pp.sample("y", dist.Normal(pp.sample("b", dist.Normal(0, 10)) * x), obs=y)


def mesh(kind):
    return jax.make_mesh((4,), ("rows",), axis_types=(kind,))


def by_rows(kind):
    return NamedSharding(mesh(kind), PartitionSpec("rows"))


PLACES = {
    "another device": (contextlib.nullcontext, lambda: jax.devices()[2]),
    "sharded": (contextlib.nullcontext, lambda: by_rows(AxisType.Auto)),
    "a mesh": (lambda: jax.set_mesh(mesh(AxisType.Auto)), lambda: None),
    "an explicit mesh": (
        lambda: jax.set_mesh(mesh(AxisType.Explicit)),
        lambda: by_rows(AxisType.Explicit),
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_every_kind_of_result_is_right(place, tmp_path):
    context, where = PLACES[place]
    with context(), tolerated(*TOO_SHORT):
        key, data = jax.random.key(1), jax.device_put((X, Y), where())
        posterior = inference.mcmc(model, num_samples=200)(key, *data)
        fit = inference.vi(model)(key, *data)
        particles = inference.smc(model, num_particles=400)(key, *data)
        for result in (posterior, fit, particles):
            row = result.summary()["b"]
            assert abs(row["mean"] - 2) < 0.03 and abs(row["sd"] * (X @ X) ** 0.5 - 1) < 0.2
            result.save(tmp_path / "result")
        for samples in (posterior.samples, fit.sample(key, 100), particles.resample(key, 100)):
            assert (
                abs(np.asarray(pp.predict(model)(key, samples, *data)["y"])[..., -1].mean() - 2)
                < 0.5
            )
        assert np.isfinite(pp.log_density(model)(pp.trace(model)(KEY, *data).values, *data))


def test_chains_that_factor_batches_of_matrices_do_not_wait_for_each_other_for_ever():
    def model(x, y):
        lengths = pp.sample("lengths", dist.LogNormal(0, 0.3), sample_shape=8)
        shocks = pp.sample("shocks", dist.Normal(), sample_shape=len(x))
        means = jax.lax.scan(lambda z, shock: (jnp.tanh(z) / 2 + shock,) * 2, 0.0, shocks)[1]
        covariances = jnp.exp(-((x[:, None] - x) ** 2) / lengths[:, None, None]) + jnp.eye(len(x))
        pp.sample("y", dist.MultivariateNormal(means, covariances), obs=y)

    run = inference.mcmc(model, num_warmup=100, num_samples=20, reparameterize=False)
    with inference_warnings():
        posterior = run(KEY, np.arange(30.0), np.random.default_rng(0).normal(size=(8, 30)))
    assert np.isfinite(posterior.samples["lengths"]).all()
