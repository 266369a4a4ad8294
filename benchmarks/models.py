"""The benchmark's models: posteriors from posteriordb, and three large synthetic ones.

Each takes the library, `ppl`, so that probprim and NumPyro run the very same code: the two agree
on `sample`, `factor` and `deterministic`. The second argument is the posterior's data.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

Data = dict[str, Any]


def flat(support: Any = constraints.real, shape: tuple[int, ...] = ()) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def eight_schools(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", dist.Normal(0, 5))
    tau = ppl.sample("tau", dist.HalfCauchy(5))
    z = ppl.sample("z", dist.Normal(0, 1), sample_shape=(data["J"],))
    theta = ppl.deterministic("theta", mu + tau * z)
    ppl.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kidiq(ppl: Any, data: Data) -> None:
    beta = ppl.sample("beta", flat(shape=(2,)))
    sigma = ppl.sample("sigma", dist.HalfCauchy(2.5))
    ppl.sample("y", dist.Normal(beta[0] + beta[1] * data["mom_iq"], sigma), obs=data["kid_score"])


def earnings(ppl: Any, data: Data) -> None:
    beta = ppl.sample("beta", flat(shape=(2,)))
    sigma = ppl.sample("sigma", flat(constraints.positive))
    ppl.sample("y", dist.Normal(beta[0] + beta[1] * data["height"], sigma), obs=data["earn"])


def mesquite(ppl: Any, data: Data) -> None:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    columns = [jnp.ones(data["N"]), *(jnp.log(data[name]) for name in sizes), data["group"]]
    beta = ppl.sample("beta", flat(shape=(7,)))
    sigma = ppl.sample("sigma", flat(constraints.positive))
    mean = jnp.stack(columns, axis=1) @ beta
    ppl.sample("y", dist.Normal(mean, sigma), obs=jnp.log(data["weight"]))


def sblrc(ppl: Any, data: Data) -> None:
    beta = ppl.sample("beta", dist.Normal(0, 10), sample_shape=(data["D"],))
    sigma = ppl.sample("sigma", dist.HalfNormal(10))
    ppl.sample("y", dist.Normal(data["X"] @ beta, sigma), obs=data["y"])


def diamonds(ppl: Any, data: Data) -> None:
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(0)
    b = ppl.sample("b", dist.Normal(0, 1), sample_shape=(x.shape[1],))
    intercept = ppl.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = ppl.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    ppl.sample("y", dist.Normal(intercept + x @ b, sigma), obs=data["Y"])


def ark(ppl: Any, data: Data) -> None:
    order, y = data["K"], data["y"]
    lags = jnp.stack([y[order - k : -k] for k in range(1, order + 1)], axis=1)
    alpha = ppl.sample("alpha", dist.Normal(0, 10))
    beta = ppl.sample("beta", dist.Normal(0, 10), sample_shape=(order,))
    sigma = ppl.sample("sigma", dist.HalfCauchy(2.5))
    ppl.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])


def garch(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", flat())
    alpha0 = ppl.sample("alpha0", flat(constraints.positive))
    alpha1 = ppl.sample("alpha1", flat(constraints.unit_interval))
    beta1 = ppl.sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))

    def step(variance: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variances = lax.scan(step, data["sigma1"] ** 2, data["y"])
    ppl.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=data["y"])


def gp_pois_regr(ppl: Any, data: Data) -> None:
    x = data["x"]
    rho = ppl.sample("rho", dist.Gamma(25, 4))
    alpha = ppl.sample("alpha", dist.HalfNormal(2))
    u = ppl.sample("u", dist.Normal(0, 1), sample_shape=x.shape)
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * jnp.eye(len(x))
    f = ppl.deterministic("f", jnp.linalg.cholesky(covariance) @ u)
    ppl.sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"])


def hmm_example(ppl: Any, data: Data) -> None:
    rows = [ppl.sample(name, dist.Dirichlet(jnp.ones(2))) for name in ("theta1", "theta2")]
    mu = ppl.sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    log_transition = jnp.log(jnp.stack(rows))
    emissions = dist.Normal(mu, 1).log_prob(data["y"][:, None])

    def forward(log_alpha: jax.Array, emission: jax.Array) -> tuple[jax.Array, None]:
        return jax.nn.logsumexp(log_alpha[:, None] + log_transition, axis=0) + emission, None

    ppl.factor("y", jax.nn.logsumexp(lax.scan(forward, emissions[0], emissions[1:])[0]))


def gauss_mix(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", flat(constraints.ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = ppl.sample("sigma", dist.HalfNormal(2), sample_shape=(2,))
    theta = ppl.sample("theta", dist.Beta(5, 5))
    first = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(data["y"])
    second = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(data["y"])
    ppl.factor("y", jnp.logaddexp(first, second).sum())


def lotka_volterra(ppl: Any, data: Data) -> None:
    loc, scale = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    theta = ppl.sample("theta", dist.TruncatedNormal(loc, scale, low=0.0))
    sigma = ppl.sample("sigma", dist.LogNormal(-1, 1), sample_shape=(2,))
    z_init = ppl.sample("z_init", dist.LogNormal(jnp.log(10), 1), sample_shape=(2,))

    def slope(log_z: jax.Array) -> jax.Array:
        hares, lynxes = jnp.exp(log_z)
        return jnp.stack([theta[0] - theta[1] * lynxes, theta[3] * hares - theta[2]])

    def runge_kutta(log_z: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        k1 = slope(log_z)
        k2 = slope(log_z + h / 2 * k1)
        k3 = slope(log_z + h / 2 * k2)
        k4 = slope(log_z + h * k3)
        log_z += h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return log_z, log_z

    substeps = 4
    steps = jnp.repeat(jnp.diff(data["ts"], prepend=0) / substeps, substeps)
    path = lax.scan(runge_kutta, jnp.log(z_init), steps)[1][substeps - 1 :: substeps]
    ppl.sample("y_init", dist.LogNormal(jnp.log(z_init), sigma), obs=data["y_init"])
    ppl.sample("y", dist.LogNormal(path, sigma), obs=data["y"])


def radon(ppl: Any, data: Data) -> None:
    mu_alpha = ppl.sample("mu_alpha", dist.Normal(0, 10))
    beta = ppl.sample("beta", dist.Normal(0, 10), sample_shape=(2,))
    sigma_alpha = ppl.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_y = ppl.sample("sigma_y", dist.HalfNormal(1))
    alpha = ppl.sample("alpha", dist.Normal(mu_alpha, sigma_alpha), sample_shape=(data["J"],))
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    mean = alpha[data["county_idx"] - 1] + slopes
    ppl.sample("y", dist.Normal(mean, sigma_y), obs=data["log_radon"])


def irt_2pl(ppl: Any, data: Data) -> None:
    sigma_theta = ppl.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = ppl.sample("sigma_a", dist.HalfCauchy(2))
    sigma_b = ppl.sample("sigma_b", dist.HalfCauchy(2))
    mu_b = ppl.sample("mu_b", dist.Normal(0, 5))
    theta = ppl.sample("theta", dist.Normal(0, sigma_theta), sample_shape=(data["J"],))
    a = ppl.sample("a", dist.LogNormal(0, sigma_a), sample_shape=(data["I"],))
    b = ppl.sample("b", dist.Normal(mu_b, sigma_b), sample_shape=(data["I"],))
    ppl.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=data["y"])


def logistic(ppl: Any, data: Data) -> None:
    beta = ppl.sample("beta", dist.Normal(0, 1), sample_shape=data["X"].shape[1:])
    ppl.sample("y", dist.Bernoulli(logits=data["X"] @ beta), obs=data["y"])


def volatility(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", dist.Normal(0, 5))
    phi = ppl.sample("phi", dist.Uniform(-1, 1))
    sigma = ppl.sample("sigma", dist.HalfNormal(1))
    z = ppl.sample("z", dist.Normal(0, 1), sample_shape=data["y"].shape)

    def step(h: jax.Array, shock: jax.Array) -> tuple[jax.Array, jax.Array]:
        return phi * h + shock, phi * h + shock

    _, h = lax.scan(step, jnp.zeros(()), sigma * z)
    ppl.sample("y", dist.Normal(0, jnp.exp((mu + h) / 2)), obs=data["y"])


def gaussian(ppl: Any, data: Data) -> None:
    """A stationary autoregression of unit variance, each step then stretched by its own scale."""
    z, rho = ppl.sample("x", flat(shape=data["scales"].shape)) / data["scales"], data["rho"]
    ppl.factor("f", -0.5 * (z[0] ** 2 + ((z[1:] - rho * z[:-1]) ** 2).sum() / (1 - rho**2)))


def funnel(ppl: Any) -> None:
    v = ppl.sample("v", dist.Normal(0, 3))
    ppl.sample("x", dist.Normal(0, jnp.exp(v / 2)), sample_shape=(9,))


# These are for probprim alone: earlier models as one would first write them.
def centred_schools(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", dist.Normal(0, 5))
    tau = ppl.sample("tau", dist.HalfCauchy(5))
    theta = ppl.sample("theta", dist.Normal(mu, tau), sample_shape=(data["J"],))
    ppl.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def hmm_with_states(ppl: Any, data: Data) -> None:
    rows = [ppl.sample(name, dist.Dirichlet(jnp.ones(2))) for name in ("theta1", "theta2")]
    mu = ppl.sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    transition = jnp.stack(rows)
    first = ppl.sample("first", dist.Categorical(jnp.full(2, 0.5)))
    ppl.sample("y_first", dist.Normal(mu[first], 1), obs=data["y"][0])

    def step(z: jax.Array, y: jax.Array) -> tuple[jax.Array, None]:
        z = ppl.sample("z", dist.Categorical(transition[z]))
        ppl.sample("y", dist.Normal(mu[z], 1), obs=y)
        return z, None

    lax.scan(step, first, data["y"][1:])


def mixture_with_labels(ppl: Any, data: Data) -> None:
    mu = ppl.sample("mu", flat(constraints.ordered_vector, (2,)))
    ppl.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = ppl.sample("sigma", dist.HalfNormal(2), sample_shape=(2,))
    theta = ppl.sample("theta", dist.Beta(5, 5))
    z = ppl.sample("z", dist.Bernoulli(1 - theta), sample_shape=data["y"].shape)
    ppl.sample("y", dist.Normal(mu[z], sigma[z]), obs=data["y"])
