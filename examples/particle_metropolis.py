"""The parameters of a state-space model, by Metropolis-Hastings on a particle filter's evidence.

The estimate is unbiased, so the chain has the exact posterior however few the particles are
(Andrieu, Doucet and Holenstein 2010).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import probprim as pp
from probprim import inference


def parameters():
    pp.sample("persistence", dist.Uniform(-1, 1))
    pp.sample("scale", dist.LogNormal(0, 0.5))


def series(ys, persistence, scale):
    def step(x, y):
        x = pp.sample("x", dist.Normal(persistence * x, scale))
        return x, pp.sample("y", dist.Normal(x, 1), obs=y)

    jax.lax.scan(step, 0.0, ys)


data_key, fit_key = jax.random.split(jax.random.key(0))
ys = pp.predict(series)(data_key, {}, jnp.zeros(25), persistence=0.8, scale=0.7)["y"]
run_filter = inference.particle_filter(series, num_particles=50)


class State(NamedTuple):
    position: jax.Array
    log_density: jax.Array  # An estimate, which is kept until a proposal is accepted.


def init(key, target, x):
    particles = run_filter(key, ys, **target.constrain(x))
    return State(x, target.log_density(x) + particles.log_evidence)


def step(key, target, state, tuning):
    move_key, filter_key, accept_key = jax.random.split(key, 3)
    move = jnp.array([1.2, 0.4]) * jax.random.normal(move_key, (2,))
    proposal = init(filter_key, target, state.position + move)
    accepts = jnp.log(jax.random.uniform(accept_key)) < proposal.log_density - state.log_density
    state = jax.tree.map(lambda new, old: jnp.where(accepts, new, old), proposal, state)
    return state, {"accepted": accepts}


# The target is only the prior, so the kernel ignores the tuning that warm-up fits to it.
kernel = inference.Kernel(init, step)
start = {"persistence": 0.5, "scale": 0.5}
posterior = inference.mcmc(parameters, kernel, init=start, num_warmup=200, num_samples=3000)(
    fit_key
)
print(posterior.summary())
