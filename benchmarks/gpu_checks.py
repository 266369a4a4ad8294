"""What must be right on a new device before its speed matters. `gpu.py` runs these first."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import agreement
import hierarchies
import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist

import probprim as pp
from probprim import inference
from probprim.inference.initialization.coordinates import Coordinates, proposed
from probprim.inference.runtime.precompute import precomputed
from probprim.optimize import gathers, prefixes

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


def unequal_groups(group: Any, y: Any) -> None:
    mean, scale = pp.sample("mean", dist.Normal()), pp.sample("scale", dist.HalfNormal())
    effects = pp.sample("effects", dist.Normal(mean, scale), sample_shape=1000)
    slope = pp.sample("slope", dist.Normal())
    pp.sample(
        "y", dist.Bernoulli(logits=effects[group] + slope * np.linspace(-1, 1, len(y))), obs=y
    )


def nested(parent: Any, group: Any, y: Any) -> None:
    scales = pp.sample("scales", dist.HalfNormal(), sample_shape=2)
    outer = pp.sample("outer", dist.Normal(0, scales[0]), sample_shape=50)
    effects = pp.sample("effects", dist.Normal(outer[parent], scales[1]))
    pp.sample("y", dist.Bernoulli(logits=effects[group]), obs=y)


def intercepts(group: Any, y: Any) -> None:
    effects = pp.sample("effects", dist.Normal(), sample_shape=1000)
    pp.sample("y", dist.Bernoulli(logits=effects[group]), obs=y)


def varying_slopes(count: int, group: Any, y: Any) -> None:
    """Each group has a polynomial with `count` coefficients."""
    effects = pp.sample("effects", dist.Normal(), sample_shape=(1000, count))
    x = np.linspace(-1, 1, len(y))
    logits = sum(column * x**power for power, column in enumerate(effects[group].T))
    pp.sample("y", dist.Bernoulli(logits=logits), obs=y)


def unequal_rows() -> tuple[np.ndarray, np.ndarray]:
    """Returns 50,000 rows in 1,000 groups, of which the largest has about 6,700 rows."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 1001)
    group = rng.choice(1000, 50_000, p=shares / shares.sum())
    return group, (rng.logistic(size=50_000) < rng.normal(size=1000)[group]) * 1


def thirteen_states(y: Any) -> None:
    """Smooths a level, a trend and eleven seasons, so its carry is affine in the last one."""
    gains = pp.sample("gains", dist.Beta(1, 20), sample_shape=3)

    def step(state: jax.Array, one: jax.Array) -> tuple:
        forecast = state[0] + state[1] - state[2:].sum()
        change = gains * (one - forecast)
        first = jnp.array([state[0] + state[1], state[1], -state[2:].sum()]) + change
        return jnp.concatenate([first, state[2:-1]]), forecast

    pp.sample("y", dist.Normal(jax.lax.scan(step, jnp.zeros(13), y)[1]), obs=y)


def _as_written(model: Callable) -> Callable:
    return functools.partial(model, hierarchies.Centred(pp))


# Models of ordinary sizes, each with its data.
ORDINARY: dict[str, Callable[[], tuple]] = {
    "unequal groups": lambda: (unequal_groups, *unequal_rows()),
    "nested": lambda: (nested, np.arange(1000) ** 2 // 20_000, *unequal_rows()),
    "crossed": lambda: (_as_written(hierarchies.crossed), hierarchies.crossed_data()),
    "seasons": lambda: (
        _as_written(hierarchies.seasons),
        {"y": 7.5 + 0.1 * SERIES, "w": SERIES[::-1]},
    ),
    "13 states": lambda: (thirteen_states, SERIES),
}
# Models of the unequal groups that are not transported, so the gradient is mostly of `a[group]`.
AS_WRITTEN: dict[str, Callable] = {
    "unequal groups, as written": unequal_groups,
    "intercepts alone": intercepts,
    "2 coefficients a group": functools.partial(varying_slopes, 2),
    "4 coefficients a group": functools.partial(varying_slopes, 4),
}
GRADIENTS = [*AS_WRITTEN, *ORDINARY, *CHAINS]


def as_sampled(name: str) -> pp.Target:
    """Returns the precomputed target of one of the `GRADIENTS`, in its first form in `mcmc`."""
    if name in CHAINS:
        return jax.jit(lambda x: x.precompute())(CHAINS[name]())
    model, *data = ORDINARY[name]() if name in ORDINARY else (AS_WRITTEN[name], *unequal_rows())
    target = proposed(pp.unconstrain(model)(*data), name in ORDINARY, True)
    anchors = Coordinates.of(target).anchors
    return precomputed(target, vectorised=True, anchors=anchors)[1]()


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Leaves scatters and loops as they are."""
    with (
        mock.patch.object(gathers, "_MOST_ENTRIES", 0),
        mock.patch.object(prefixes, "_WORK_OF_A_STEP", -1),
    ):
        jax.clear_caches()
        yield
    jax.clear_caches()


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
