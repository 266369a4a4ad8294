import jax
import numpy as np
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from scipy import stats

import probprim as pp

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


def test_bad_edges_are_named():
    with model_error("do not join", "0", "Count nodes from 0", "test_icar.py"):
        pp.check(field)(EDGES + 1)
    with model_error("a row for each edge"):
        pp.check(field)(EDGES.T)
    with model_error("traced"):
        jax.jit(pp.trace(field))(KEY, EDGES)
