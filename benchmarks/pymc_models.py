"""The models of models.py, as nutpie takes them. Each is called inside a `pm.Model`."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

Data = dict[str, Any]
ORDERED = pm.distributions.transforms.ordered


def eight_schools(data: Data) -> None:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=data["J"]))
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def kidiq(data: Data) -> None:
    beta, sigma = pm.Flat("beta", shape=2), pm.HalfCauchy("sigma", 2.5)
    pm.Normal("y", beta[0] + beta[1] * data["mom_iq"], sigma, observed=data["kid_score"])


def earnings(data: Data) -> None:
    beta, sigma = pm.Flat("beta", shape=2), pm.HalfFlat("sigma")
    pm.Normal("y", beta[0] + beta[1] * data["height"], sigma, observed=data["earn"])


def mesquite(data: Data) -> None:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    x = np.stack([np.ones(data["N"]), *(np.log(data[name]) for name in sizes), data["group"]], 1)
    beta, sigma = pm.Flat("beta", shape=7), pm.HalfFlat("sigma")
    pm.Normal("y", pt.dot(x, beta), sigma, observed=np.log(data["weight"]))


def sblrc(data: Data) -> None:
    beta, sigma = pm.Normal("beta", 0, 10, shape=data["D"]), pm.HalfNormal("sigma", 10)
    pm.Normal("y", pt.dot(data["X"], beta), sigma, observed=data["y"])


def diamonds(data: Data) -> None:
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(0)
    b, intercept = pm.Normal("b", shape=x.shape[1]), pm.StudentT("Intercept", 3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", 3, sigma=10)
    pm.Normal("y", intercept + pt.dot(x, b), sigma, observed=data["Y"])


def ark(data: Data) -> None:
    order, y = data["K"], data["y"]
    lags = np.stack([y[order - k : -k] for k in range(1, order + 1)], axis=1)
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=order)
    pm.Normal("y", alpha + pt.dot(lags, beta), pm.HalfCauchy("sigma", 2.5), observed=y[order:])


def scan(step: Any, sequence: Any, start: Any, *shared: Any) -> Any:
    sequence, start = pt.as_tensor(sequence), pt.as_tensor(start).astype("float64")
    return pytensor.scan(step, [sequence], [start], list(shared), return_updates=False)


def garch(data: Data) -> None:
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Deterministic("beta1", pm.Uniform("share") * (1 - alpha1))
    pm.Potential("jacobian", pt.log1p(-alpha1))
    first, shocks = data["sigma1"] ** 2, alpha0 + alpha1 * (data["y"][:-1] - mu) ** 2
    later = scan(lambda shock, variance, beta1: shock + beta1 * variance, shocks, first, beta1)
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([[first], later])), observed=data["y"])


def gp_pois_regr(data: Data) -> None:
    x = data["x"]
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ pm.Normal("u", shape=len(x)))
    pm.Poisson("k", pt.exp(f), observed=data["k"])


def hmm_example(data: Data) -> None:
    rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
    mu = pm.Deterministic("mu", pt.cumsum(pm.HalfFlat("gaps", shape=2)))
    pm.Potential("mu_prior", pm.logp(pm.Normal.dist([3.0, 10.0]), mu).sum())
    emissions = pm.logp(pm.Normal.dist(mu), data["y"][:, None])

    def forward(emission: Any, log_alpha: Any, log_transition: Any) -> Any:
        return pt.logsumexp(log_alpha[:, None] + log_transition, axis=0) + emission

    log_alphas = scan(forward, emissions[1:], emissions[0], pt.log(pt.stack(rows)))
    pm.Potential("y", pt.logsumexp(log_alphas[-1]))


def gauss_mix(data: Data) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ORDERED, initval=[-1.0, 1.0])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first = pt.log(theta) + pm.logp(pm.Normal.dist(mu[0], sigma[0]), data["y"])
    second = pt.log1p(-theta) + pm.logp(pm.Normal.dist(mu[1], sigma[1]), data["y"])
    pm.Potential("y", pt.logaddexp(first, second).sum())


def lotka_volterra(data: Data) -> None:
    theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
    sigma = pm.LogNormal("sigma", -1, 1, shape=2)
    z_init = pm.LogNormal("z_init", np.log(10), 1, shape=2)

    def runge_kutta(h: Any, log_z: Any, theta: Any) -> Any:
        def slope(log_z: Any) -> Any:
            z = pt.exp(log_z)
            return pt.stack([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]])

        k1 = slope(log_z)
        k2 = slope(log_z + h / 2 * k1)
        k3 = slope(log_z + h / 2 * k2)
        k4 = slope(log_z + h * k3)
        return log_z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    substeps = 4
    steps = np.repeat(np.diff(data["ts"], prepend=0) / substeps, substeps)
    path = scan(runge_kutta, steps, pt.log(z_init), theta)[substeps - 1 :: substeps]
    pm.LogNormal("y_init", pt.log(z_init), sigma, observed=data["y_init"])
    pm.LogNormal("y", path, sigma, observed=data["y"])


def radon(data: Data) -> None:
    mu_alpha, beta = pm.Normal("mu_alpha", 0, 10), pm.Normal("beta", 0, 10, shape=2)
    alpha = pm.Normal("alpha", mu_alpha, pm.HalfNormal("sigma_alpha"), shape=data["J"])
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    mean = alpha[data["county_idx"] - 1] + slopes
    pm.Normal("y", mean, pm.HalfNormal("sigma_y"), observed=data["log_radon"])


def irt_2pl(data: Data) -> None:
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=data["J"])
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=data["I"])
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=data["I"])
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=data["y"])


def logistic(data: Data) -> None:
    beta = pm.Normal("beta", shape=data["X"].shape[1])
    pm.Bernoulli("y", logit_p=pt.dot(data["X"], beta), observed=data["y"])


def volatility(data: Data) -> None:
    mu, phi, sigma = pm.Normal("mu", 0, 5), pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma")
    shocks = sigma * pm.Normal("z", shape=len(data["y"]))
    h = scan(lambda shock, h, phi: phi * h + shock, shocks, 0.0, phi)
    pm.Normal("y", 0, pt.exp((mu + h) / 2), observed=data["y"])


def gaussian(data: Data) -> None:
    z, rho = pm.Flat("x", shape=len(data["scales"])) / data["scales"], data["rho"]
    pm.Potential("f", -0.5 * (z[0] ** 2 + ((z[1:] - rho * z[:-1]) ** 2).sum() / (1 - rho**2)))
