"""Models that the tests of inference share. The saved files depend on their every line."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import probprim as pp
from probprim import inference

X = np.array([-1.0, -0.6, -0.2, 0.2, 0.6, 1.0])
Y = np.array([-0.9, 0.4, -0.3, 1.1, 0.7, 2.0])
DESIGN = np.c_[X, np.ones(6)]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2))
MEAN, SD = COVARIANCE @ DESIGN.T @ Y, np.diag(COVARIANCE) ** 0.5


class Line(NamedTuple):
    slope: jax.Array
    offset: jax.Array


def regression(x, y, prior_sd=1.0):
    line = pp.sample("line", Line(dist.Normal(0, prior_sd), dist.Normal(0, prior_sd)))
    pp.sample("part/spare", dist.Normal())
    mean = pp.deterministic("mean", line.slope * x + line.offset)
    pp.sample("y", dist.Normal(mean), obs=y)


def guide(params, *_):
    pp.sample("line", Line(*(dist.Normal(x[0], jnp.exp(x[1])) for x in params)))
    pp.sample("part/spare", dist.Normal())


def levels(y):
    mean = pp.sample("shift", dist.Normal())

    def row(one):
        pp.sample("y", dist.Normal(mean + pp.sample("is_on", dist.Bernoulli(0.5))), obs=one)

    pp.plate("rows", row)(y)


def by_region(region, y=None):
    effect = pp.sample("effect", dist.Normal(), sample_shape=2)
    pp.sample("y", dist.Normal(effect[region], 0.1), obs=y)


def centred(x, y=None):
    pp.sample("y", dist.Normal(pp.sample("slope", dist.Normal()) * (x - x.mean())), obs=y)


COUNTS = np.array([2, 7, 4])


def groups(counts):
    effect = pp.sample(
        "effect", dist.Normal(1, pp.sample("scale", dist.LogNormal(-1, 0.5))), sample_shape=3
    )
    pp.sample("y", dist.Poisson(jnp.exp(effect)), obs=counts)


# Kernels whose states have fields of their own.
OTHER_KERNELS = {"gibbs": inference.gibbs(), "sghmc": inference.sghmc({"rows": 3})}
START = Line(np.zeros(2), np.zeros(2))
bound = functools.partial(regression, X, Y)


@functools.cache
def posterior():
    return inference.mcmc(regression)(jax.random.key(0), X, Y)


@functools.cache
def fit():
    return inference.vi(regression)(jax.random.key(0), X, Y)


def products():
    """Its latents multiply each other, so format 2 gave it the diagonal form."""
    rows, columns = (
        pp.sample(
            name, dist.Normal(1.0, pp.sample(f"sd_{name}", dist.LogNormal(-1, 0.3))).expand(shape)
        )
        for name, shape in (("rows", (3, 1)), ("columns", (4,)))
    )
    pp.sample("y", dist.Normal(rows * columns, 0.3), obs=np.arange(12.0).reshape(3, 4) / 4)
