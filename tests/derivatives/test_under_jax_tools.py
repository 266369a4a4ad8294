"""The library under `jax.shard_map` and `jax.debug_nans`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import probprim as pp
from probprim import inference


def model(y):
    mean = pp.sample("mean", dist.Normal())
    lax.scan(lambda x, y: (x + 0.0, pp.sample("y", dist.Normal(mean + x), obs=y)), 0.0, y)
    jax.vmap(lambda: pp.sample("count", dist.Gamma(2.0)), axis_size=2)()


def guide(y):
    pp.sample("mean", dist.Normal(y.mean(), 0.5))
    pp.sample("count", dist.LogNormal(), sample_shape=2)


def flags(y):
    return (pp.sample("z", dist.Bernoulli(logits=y)) * y).sum()


TARGET = pp.unconstrain(inference.problems.get("far_modes").model)()
CALLS = {
    "trace": lambda y: pp.trace(model)(KEY, y).log_density,
    "log_density": lambda y: pp.log_density(model)({"mean": 0.3, "count": np.ones(2)}, y),
    "target": lambda y: jax.grad(TARGET.log_density)(y[0] * jnp.ones(5)).sum(),
    "elbo": lambda y: jax.grad(inference.elbo(2), 3)(KEY, model, guide, y).sum(),
    "expectation": lambda y: jax.grad(pp.expectation(flags, num_samples=2), 1)(KEY, y).sum(),
    "mcmc": lambda y: inference.mcmc(model, num_samples=500)(KEY, y).samples["mean"].mean(),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "log_density" else pytest.mark.slow) for x in CALLS]
)
def test_each_device_can_have_data_of_its_own(name):
    y, mesh = jnp.array([0.0, 1.0, 2.0, 5.0]), Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    call = lambda y: CALLS[name](y)[None]  # noqa: E731
    found = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))(y)
    expected = [1 / 3, 7 / 3] if name == "mcmc" else list(map(CALLS[name], y.reshape(2, 2)))
    close(found, expected, 0.06 if name == "mcmc" else 1e-5)


def healthy(y):
    scale = pp.sample("scale", dist.LogNormal())
    pp.sample("y", dist.Normal(pp.sample("mean", dist.Normal()), scale), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("is_custom", [False, True])
def test_a_healthy_fit_makes_no_nan(is_custom):
    def own(params, y):
        pp.sample("scale", dist.LogNormal(params[0], jnp.exp(params[1])))
        pp.sample("mean", dist.Normal(params[2], jnp.exp(params[3])))

    guide = inference.custom_guide(own, jnp.zeros(4)) if is_custom else None
    with jax.debug_nans(True):
        fit = inference.vi(healthy, guide)(KEY, np.linspace(-2, 2, 200))
        assert fit.converged and abs(fit.summary()["mean"]["mean"]) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("call", [pp.trace, inference.vi, inference.mcmc])
def test_a_nan_in_the_model_is_traced_to_the_users_line(call):
    def broken():
        scale = jnp.sqrt(-1 - pp.sample("x", dist.HalfNormal()))
        pp.sample("y", dist.Normal(0, scale), obs=0.0)

    with jax.debug_nans(True), pytest.raises(pp.ModelError) as caught:
        call(broken)(KEY)
    assert "scale = jnp.sqrt(-1 -" in str(caught.value)
