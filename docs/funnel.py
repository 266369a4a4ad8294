"""Draws the README's picture: one model, with the defaults of NumPyro and of probprim.

python docs/funnel.py
"""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import probprim as pp
from probprim import inference

KEY = jax.random.key(0)
SIGMA, Y = np.array([15, 10, 16, 11, 9, 11, 10, 18]), np.array([28, 8, -3, 7, -1, 1, 18, 12])


def schools():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau), sample_shape=(8,))
    numpyro.sample("y", dist.Normal(theta, SIGMA), obs=Y)


peer = MCMC(
    NUTS(schools), num_warmup=1000, num_samples=1000, num_chains=4, chain_method="sequential"
)
peer.run(KEY)
ours = inference.mcmc(pp.from_numpyro(schools))(KEY)
runs = {
    "NumPyro": (peer.get_samples(True), peer.get_extra_fields(True)["diverging"]),
    "probprim": (ours.samples, ours.stats["diverging"]),
}
figure, panels = plt.subplots(
    1, 2, figsize=(8, 2.4), sharex=True, sharey=True, layout="constrained"
)
for axes, (name, (draws, diverged)) in zip(panels, runs.items()):
    gap, scale = draws["theta"][..., 0] - draws["mu"], draws["tau"]
    axes.scatter(gap, scale, s=3, alpha=0.4, linewidths=0)
    axes.scatter(gap[diverged], scale[diverged], s=6, color="tab:red", linewidths=0)
    axes.set(title=f"{name}: {diverged.sum()} divergences", xlabel="theta[0] - mu", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set(ylabel="tau", xlim=(-25, 35), ylim=(0.005, 40))
figure.savefig(Path(__file__).with_suffix(".png"), dpi=150)
