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
COVARIANCE = 4 * np.linalg.pinv(CONTRASTS.T @ CONTRASTS, 1e-9)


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


# A triangle with a tail, a pair, and the islands 2 and 7.
MAP = np.array([(0, 1), (1, 3), (3, 0), (3, 5), (4, 6)])


def covariance_of_map(scaled):
    contrasts = np.eye(8)[MAP[:, 0]] - np.eye(8)[MAP[:, 1]]
    covariance = np.linalg.pinv(contrasts.T @ contrasts, 1e-9) + np.diag(np.isin(range(8), (2, 7)))
    for part in ([0, 1, 3, 5], [4, 6]) if scaled else ():
        covariance[np.ix_(part, part)] /= stats.gmean(covariance[part, part])
    return 4 * covariance


@pytest.mark.parametrize("scaled", [False, True])
def test_each_part_of_a_map_sums_to_zero_and_an_island_is_normal(scaled):
    def model():
        pp.sample("x", pp.ICAR(MAP, 2.0, size=8, scaled=scaled))

    covariance, target = covariance_of_map(scaled), pp.unconstrain(model)()
    x = jax.vmap(pp.trace(model))(jax.random.split(KEY, 4000)).values["x"]
    products = x[:, None] * x[..., None]
    assert z_independent(products, covariance) < MAX_Z < z_independent(products, 1.3 * covariance)
    point = np.array([1.0, -2.0, 0.7, 0.5, 3.0, 0.5, -3.0, -0.2])
    expected = stats.multivariate_normal(cov=covariance, allow_singular=True).logpdf(point)
    close(pp.log_density(model)({"x": point}), expected)
    assert pp.log_density(model)({"x": point + np.eye(8)[0] - np.eye(8)[4]}) == -np.inf
    coordinates = target.unconstrain({"x": point})
    assert target.size == 6
    close((target.log_density(coordinates), target.constrain(coordinates)["x"]), (expected, point))


def lattice(side):
    nodes = np.arange(side**2).reshape(side, side)
    pairs = [(nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1])]
    return np.concatenate([np.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ICAR", "islands", "CAR", "ZeroSumNormal"])
def test_a_large_field_has_no_funnel(kind):
    edges, y = lattice(10), np.random.default_rng(0).normal(size=100)
    adjacency = np.zeros((100, 100))
    adjacency[tuple(edges.T)] = adjacency[tuple(edges.T[::-1])] = 1
    degrees = np.diag(adjacency.sum(1))
    apart = edges[((edges < 50).sum(1) != 1) & (edges != 99).all(1)]
    contrasts = np.eye(100)[apart[:, 0]] - np.eye(100)[apart[:, 1]]
    covariance_apart = np.linalg.pinv(contrasts.T @ contrasts, 1e-9) + np.diag(np.eye(100)[99])
    prior, covariance = {
        "ICAR": (lambda s: pp.ICAR(edges, s), np.linalg.pinv(degrees - adjacency, 1e-9)),
        "islands": (lambda s: pp.ICAR(apart, s, size=100), covariance_apart),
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
    with model_error("size=4", "node 4"):
        pp.ICAR(EDGES, size=4)
    with model_error("a row for each edge"):
        pp.check(field)(EDGES.T)
    with model_error("traced"):
        jax.jit(pp.trace(field))(KEY, EDGES)
