"""The effect of coaching on test scores in eight schools (data from Rubin 1981)."""

import jax
import numpyro.distributions as dist

import probprim as pp
from probprim import inference

effects = [28, 8, -3, 7, -1, 1, 18, 12]
standard_errors = [15, 10, 16, 11, 9, 11, 10, 18]


def schools(sigma):
    mu = pp.sample("mu", dist.Normal(0, 5))
    tau = pp.sample("tau", dist.HalfCauchy(5))
    theta = pp.sample("theta", dist.Normal(mu, tau), sample_shape=(8,))
    return pp.sample("y", dist.Normal(theta, sigma))


observed = pp.condition(schools, {"y": effects})
posterior = inference.mcmc(observed)(jax.random.key(0), standard_errors)
print(posterior.summary())
