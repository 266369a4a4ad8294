"""A Bayesian neural network whose weights are one site, fitted to data simulated from it.

It needs Equinox: pip install equinox
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import probprim as pp
from probprim import inference

template = eqx.nn.MLP("scalar", "scalar", 4, 1, activation=jnp.tanh, key=jax.random.key(0))
prior = jax.tree.map(lambda w: dist.Normal().expand(w.shape) if eqx.is_array(w) else w, template)
grid = jnp.linspace(-2, 2, 9)


def regression(x):
    network = pp.sample("network", prior)
    noise = pp.sample("noise", dist.LogNormal(-1, 0.3))
    pp.deterministic("curve", jax.vmap(network)(grid))
    pp.sample("y", dist.Normal(jax.vmap(network)(x), noise))


x = jnp.linspace(-2, 2, 40)
truth = pp.trace(regression)(jax.random.key(1), x)
observed = pp.condition(regression, {"y": truth.values["y"]})
# Swapping hidden units changes no prediction, so the chains need agree only on the curve.
fit = inference.mcmc(observed, inference.nuts(target_acceptance=0.98), keep=["noise", "curve"])
summary = fit(jax.random.key(2), x).summary()

true_values = [truth.values["noise"], *truth.deterministic["curve"]]
print(f"{'':10}{'true':>7}{'mean':>7}{'sd':>7}")
for (label, row), true in zip(summary.items(), true_values):
    print(f"{label:10}{true:7.2f}{row['mean']:7.2f}{row['sd']:7.2f}")
