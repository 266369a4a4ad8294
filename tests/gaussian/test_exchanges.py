"""Exchanges leave the posterior of a sparse regression as it is, and cross between its modes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, tolerated, z_chains, z_independent
from scipy import special

import probprim as pp
from probprim import inference
from probprim.gaussian import exchanges

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 6))
X[:, 1] = 0.2 * X[:, 1] - X[:, 0]  # So either column can explain the data, with opposite signs.
Y, NOISE, COUNT = 3 * X[:, 0], 0.7, 3000
UNEQUAL = np.linspace(0.5, 2, 6)


def sparse(is_centred=True, sizes=1.0):
    def model():
        local = sizes * pp.sample("local", dist.LogNormal(-1, 1.5), sample_shape=6)
        if is_centred:
            b = pp.sample("b", dist.Normal(0, local))
        else:
            b = local * pp.sample("b", dist.Normal(), sample_shape=6)
        pp.sample("y", dist.Normal(X @ b, NOISE), obs=Y)

    return model


def exact_draws(is_centred, sizes):
    """Resamples the scales by their marginal likelihood, and draws the coefficients given them."""
    rng = np.random.default_rng(1)

    def covariances(scales):
        return (X * scales[:, None] ** 2) @ X.T + NOISE**2 * np.eye(3)

    logs = rng.normal(-1, 1.5, (400_000, 6))
    each = covariances(sizes * np.exp(logs))
    heights = -(np.linalg.slogdet(each)[1] + np.linalg.solve(each, Y) @ Y) / 2
    logs = logs[rng.choice(len(logs), COUNT, p=special.softmax(heights))]
    scales = sizes * np.exp(logs)
    b = scales * rng.normal(size=logs.shape)
    gaps = Y - b @ X.T - NOISE * rng.normal(size=(COUNT, 3))
    b += scales**2 * (np.linalg.solve(covariances(scales), gaps[..., None])[..., 0] @ X)
    return np.c_[logs, b if is_centred else b / scales]


def change_by_exchanges(is_centred, sizes):
    target = pp.unconstrain(sparse(is_centred, sizes))().reparameterize(form="diagonal")

    def move(key, x):
        return target.transport(target.exchange(key, target.locate(x)))[0]

    before = exact_draws(is_centred, sizes)
    after = jax.jit(jax.vmap(move))(jax.random.split(KEY, COUNT), before)
    return jnp.tanh(after) - jnp.tanh(before)


@pytest.mark.slow
@pytest.mark.parametrize("is_centred, sizes", [(True, 1.0), (False, 1.0), (True, UNEQUAL)])
def test_exact_draws_stay_exact(is_centred, sizes):
    changes = change_by_exchanges(is_centred, sizes)
    assert (abs(changes) > 1e-3).any(1).mean() > 0.3 and z_independent(changes, 0) < MAX_Z


@pytest.mark.slow
def test_columns_that_are_not_alike_stay_where_they_are():
    assert (abs(change_by_exchanges(False, UNEQUAL)) > 1e-3).any(1).mean() < 0.01


@pytest.mark.slow
def test_a_wrong_proposal_is_seen(monkeypatch):
    right = exchanges._choices
    monkeypatch.setattr(
        exchanges, "_choices", lambda weights, x: right(weights * 4.0 ** np.arange(6), x)
    )
    assert z_independent(change_by_exchanges(True, 1.0), 0) > MAX_Z


@pytest.mark.slow
def test_mcmc_makes_them():
    with tolerated("diverged"):
        run = inference.mcmc(sparse(), reparameterize="diagonal")(KEY)
    is_first = abs(run.samples["b"][..., 0]) > abs(run.samples["b"][..., 1])
    exact = exact_draws(True, 1.0)
    assert (is_first[:, 1:] != is_first[:, :-1]).mean() > 0.4
    assert z_chains(is_first * 1.0, (abs(exact[:, 6]) > abs(exact[:, 7])).mean()) < MAX_Z
