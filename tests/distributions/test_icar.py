import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains, z_independent
from scipy import stats

import probprim as pp
from probprim import inference

EDGES = np.array([(0, 1), (1, 2), (2, 3), (3, 0), (1, 3), (3, 4)])
CONTRASTS = np.eye(5)[EDGES[:, 0]] - np.eye(5)[EDGES[:, 1]]
COVARIANCE = 4 * np.linalg.pinv(CONTRASTS.T @ CONTRASTS)


def field(edges):
    pp.sample("x", pp.ICAR(edges, 2.0))


@pytest.mark.parametrize("edges", [EDGES, EDGES.tolist(), np.r_[EDGES, EDGES[:, ::-1]] * 1.0])
def test_the_density_is_a_singular_normals(edges):
    x = np.array([1.0, -2.0, 0.5, 0.0, 0.5])
    expected = stats.multivariate_normal(cov=COVARIANCE, allow_singular=True).logpdf(x)
    close(pp.log_density(field)({"x": x}, edges), expected)
    target = pp.unconstrain(field)(edges)
    assert target.size == 4
    close(target.log_density(target.unconstrain({"x": x})), expected)


def test_draws_have_its_covariance():
    x = jax.vmap(pp.trace(lambda: field(EDGES)))(jax.random.split(KEY, 4000)).values["x"]
    products = x[:, None] * x[..., None]
    assert z_independent(products, COVARIANCE) < MAX_Z < z_independent(products, 1.3 * COVARIANCE)


def lattice(side):
    nodes = np.arange(side**2).reshape(side, side)
    pairs = [(nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1])]
    return np.concatenate([np.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ICAR", "CAR", "ZeroSumNormal"])
def test_a_large_field_has_no_funnel(kind):
    edges, y = lattice(10), np.random.default_rng(0).normal(size=100)
    adjacency = np.zeros((100, 100))
    adjacency[tuple(edges.T)] = adjacency[tuple(edges.T[::-1])] = 1
    degrees = np.diag(adjacency.sum(1))
    prior, covariance = {
        "ICAR": (lambda s: pp.ICAR(edges, s), np.linalg.pinv(degrees - adjacency)),
        "CAR": (
            lambda s: dist.CAR(0.0, 0.9, s**-2, adjacency),
            np.linalg.inv(degrees - 0.9 * adjacency),
        ),
        "ZeroSumNormal": (lambda s: dist.ZeroSumNormal(s, (100,)), np.eye(100) - 0.01),
    }[kind]

    def model():
        x = pp.sample("x", prior(pp.sample("scale", dist.LogNormal(-2, 1))))
        pp.sample("y", dist.Normal(x), obs=y)

    logs, (values, vectors) = np.linspace(-8, 2, 1000), np.linalg.eigh(covariance)
    sds = np.sqrt(1 + np.exp(2 * logs)[:, None] * values)
    heights = stats.norm.logpdf(y @ vectors, 0, sds).sum(1) + stats.norm.logpdf(logs, -2)
    expected = np.average(logs, weights=np.exp(heights - heights.max()))
    posterior = inference.mcmc(model)(KEY)
    draws = np.log(posterior.samples["scale"])
    assert posterior.reparameterization.startswith("transported x")
    assert z_chains(draws, expected) < MAX_Z < z_chains(draws, expected + 0.2)


def test_bad_edges_are_named():
    with model_error("do not join", "0", "Count nodes from 0", "test_icar.py"):
        pp.check(field)(EDGES + 1)
    with model_error("a row for each edge"):
        pp.check(field)(EDGES.T)
    with model_error("traced"):
        jax.jit(pp.trace(field))(KEY, EDGES)
