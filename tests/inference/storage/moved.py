"""Models whose coordinates have changed since version 2. Saved files depend on their every line."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import transforms

import probprim as pp

SIZES = np.array([2.3, 3.1, 2.6, 4.0, 2.2])
COUNTS = np.array([4, 1, 7])


def bounded(shape=2.0):
    """The least size bounds `least`, which format 2 transported together with `effect`."""
    scale = pp.sample("scale", dist.LogNormal(-1, 0.5))
    least = pp.sample("least", dist.LogNormal(0.0, scale))
    pp.sample("sizes", dist.Pareto(least, shape), obs=SIZES)
    pp.sample("effect", dist.Normal(0.0, scale), sample_shape=2)


def ordered():
    """Format 2 gave `cuts` the whole plane as its support, and rejected unordered draws."""
    steps = [transforms.OrderedTransform(), transforms.AffineTransform(1.0, 2.0)]
    pp.sample("cuts", dist.TransformedDistribution(dist.Normal(0.0, 0.5).expand([2]), steps))


def budget():
    """Format 2 let `shares` leave the plane in which they add up to 10, so its draws are wrong."""
    scaled = transforms.AffineTransform(0.0, 10.0)
    shares = pp.sample("shares", dist.TransformedDistribution(dist.Dirichlet(jnp.ones(3)), scaled))
    pp.sample("counts", dist.Poisson(shares), obs=COUNTS)


MODELS = {"bounded": bounded, "ordered": ordered, "budget": budget}
