"""What must be right on a new device before its speed matters. `gpu.py` runs these first."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agreement
import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist

import probprim as pp
from probprim import inference

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, GROUP = 3 + RNG.normal(size=(2000, 4)), np.arange(2000) % 100
Y = X.sum(1) + RNG.normal(size=2000)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(4))
MEAN, VARIANCE = COVARIANCE @ X.T @ Y, np.diag(COVARIANCE)


def regression(x: Any, y: Any) -> None:
    """Its columns are correlated, so a rounded product would show."""
    pp.sample("y", dist.Normal(x @ pp.sample("b", dist.Normal(), sample_shape=4)), obs=y)


def groups(group: Any, y: Any) -> None:
    scale = pp.sample("scale", dist.HalfNormal())
    effects = pp.sample("effects", dist.Normal(0, scale), sample_shape=100)
    pp.sample("y", dist.StudentT(4.0, effects[group]), obs=y)


def states(y: Any) -> None:
    means = pp.sample("means", dist.Normal(jnp.array([-1.0, 1.0])))

    def step(state: jax.Array, one: jax.Array) -> tuple:
        state = pp.sample("state", dist.Bernoulli(0.1 + 0.8 * state))
        pp.sample("y", dist.Normal(means[state]), obs=one)
        return state, None

    jax.lax.scan(step, 0, y)


def level(y: Any) -> None:
    walk = dist.GaussianRandomWalk(pp.sample("scale", dist.HalfNormal()), len(y))
    pp.sample("y", dist.Normal(pp.sample("level", walk)), obs=y)


SERIES = RNG.normal(size=500)
CHAINS: dict[str, Callable[[], pp.Target]] = {
    "GARCH": lambda: pp.unconstrain(models.garch)(pp, {"y": SERIES, "sigma1": 0.5}),
    "hidden Markov": lambda: pp.unconstrain(states, discrete="sum")(SERIES),
    "local level": lambda: pp.unconstrain(level)(SERIES).reparameterize(),
}


def samples_the_posterior(kernel: Callable, num_chains: int) -> bool:
    options = {"num_chains": num_chains, "sufficient_statistics": False}
    samples = inference.mcmc(regression, kernel(), **options)(KEY, X, Y).samples
    return agreement.agrees(agreement.moments(samples), agreement.exact(MEAN, VARIANCE))


def approximates_the_posterior(method: Callable, **options: Any) -> bool:
    column = method(regression, **options)(KEY, X, Y).summary().column
    errors = np.abs([column("mean") - MEAN, column("sd") - VARIANCE**0.5]) / VARIANCE**0.5
    return bool(errors.max() < 0.2)


def repeats_and_resumes() -> bool:
    data = (GROUP, Y - Y.mean())
    whole = inference.mcmc(groups, num_samples=200)(KEY, *data)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run"
        inference.mcmc(groups, num_samples=200, checkpoint=path)(KEY, *data)
        again = inference.load(path, like=functools.partial(groups, *data))
    more = [inference.resume(groups, num_samples=200)(x, *data) for x in (whole, again)]
    return np.array_equal(*(x.samples["effects"] for x in more))


def matches_a_cpu(make: Callable[[], pp.Target]) -> bool:
    def slope(device: Any) -> np.ndarray:
        with jax.default_device(device):
            target = make()
            x = np.linspace(-0.5, 0.5, target.size)
            return np.asarray(jax.jit(lambda t: jax.grad(t.precompute().log_density)(x))(target))

    return np.allclose(slope(jax.devices()[0]), slope("cpu"), rtol=1e-3, atol=1e-2)


def checks(num_chains: int) -> dict[str, Callable[[], bool]]:
    bind, kernels = functools.partial, (inference.nuts, inference.chees, inference.mams)
    return {
        **{x.__name__: bind(samples_the_posterior, x, num_chains) for x in kernels},
        "vi": bind(approximates_the_posterior, inference.vi),
        "smc": bind(approximates_the_posterior, inference.smc, num_particles=4000),
        "one key, one run": repeats_and_resumes,
        **{f"{name} gradient": bind(matches_a_cpu, make) for name, make in CHAINS.items()},
    }
