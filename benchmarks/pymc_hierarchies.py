"""The models of hierarchies.py, as nutpie takes them. Each is called inside a `pm.Model`."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hierarchies import ELECTION_FACTORS
from pymc_models import Data, scan


class Vectorised:
    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.Normal(name, loc, scale, shape=size)

    def process(self, name: str, covariance: Any, size: int) -> Any:
        return pm.MvNormal(name, np.zeros(size), covariance)

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        x = pm.Flat(name, shape=size)
        before = pt.concatenate([[first], x[:-1]])
        steps = pm.Normal.dist(mean + decay * (before - mean), scale)
        pm.Potential(f"{name}_steps", pm.logp(steps, x).sum())
        return x


class NonCentred(Vectorised):
    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.Deterministic(name, loc + scale * pm.Normal(f"{name}_noise", shape=size))

    def process(self, name: str, covariance: Any, size: int) -> Any:
        noise = pm.Normal(f"{name}_noise", shape=size)
        return pm.Deterministic(name, pt.linalg.cholesky(covariance) @ noise)

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        steps = scale * pm.Normal(f"{name}_noise", shape=size)
        if isinstance(decay, int):
            return pm.Deterministic(name, first + pt.cumsum(steps))
        offsets = scan(lambda step, x, decay: decay * x + step, steps, first - mean, decay)
        return pm.Deterministic(name, mean + offsets)


def eight_schools(form: Vectorised, d: Data) -> None:
    theta = form.effects("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), d["J"])
    pm.Normal("y", theta, d["sigma"], observed=d["y"])


def _two_effects(form: Vectorised, spread: float, scale: Any, sizes: tuple[int, int]) -> tuple:
    a, b = (
        form.effects(name, pm.Normal(f"mu_{name}", 0, spread), scale(f"sigma_{name}"), size)
        for name, size in zip("ab", sizes)
    )
    return a, b, scale("sigma_y")


def radon_slopes(form: Vectorised, d: Data) -> None:
    a, b, sigma = _two_effects(form, 10, pm.HalfNormal, (d["J"], d["J"]))
    county = d["county_idx"] - 1
    pm.Normal("y", a[county] + b[county] * d["floor_measure"], sigma, observed=d["log_radon"])


def rats(form: Vectorised, d: Data) -> None:
    a, b, sigma = _two_effects(form, 100, pm.HalfFlat, (d["N"], d["N"]))
    pm.Normal("y", a[d["rat"] - 1] + b[d["rat"] - 1] * (d["x"] - d["xbar"]), sigma, observed=d["y"])


def seeds(form: Vectorised, d: Data) -> None:
    design = np.stack([np.ones(d["I"]), d["x1"], d["x2"], d["x1"] * d["x2"]], 1)
    b = form.effects("b", 0, pm.HalfCauchy("sigma", 1), d["I"])
    pm.Binomial("n", d["N"], logit_p=design @ pm.Normal("alpha", shape=4) + b, observed=d["n"])


def pilots(form: Vectorised, d: Data) -> None:
    sizes = (d["n_groups"], d["n_scenarios"])
    a, b, sigma = _two_effects(form, 10, lambda name: pm.Uniform(name, 0, 100), sizes)
    pm.Normal("y", a[d["group_id"] - 1] + b[d["scenario_id"] - 1], sigma, observed=d["y"])


def gp_pois(form: Vectorised, d: Data) -> None:
    rho, alpha, x = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2), d["x"]
    covariance = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    pm.Poisson("k", pt.exp(form.process("f", covariance, len(x))), observed=d["k"])


def drivers(form: Vectorised, d: Data) -> None:
    beta, month = (
        pm.Normal("beta", shape=2),
        form.effects("month", 0, pm.HalfNormal("sigma_month"), 12),
    )
    level = form.chain(
        "level", pm.Normal("start", 7, 2), 0, 1, pm.HalfNormal("sigma_level"), d["n"]
    )
    mean = level + month[np.arange(d["n"]) % 12] + beta[0] * d["x"] + beta[1] * d["w"]
    pm.Normal("y", mean, pm.HalfNormal("sigma_y"), observed=d["y"])


def volatility(form: Vectorised, d: Data) -> None:
    mu, phi, sigma = pm.Normal("mu", 0, 5), pm.Beta("phi", 20, 1.5), pm.HalfNormal("sigma")
    h = form.chain("h", pm.Normal("h0", mu), mu, phi, sigma, len(d["y"]))
    pm.Normal("y", 0, pt.exp(h / 2), observed=d["y"])


def horseshoe(form: Vectorised, d: Data) -> None:
    scales = pm.HalfCauchy("tau", 0.1) * pm.HalfCauchy("lambda", 1, shape=40)
    mean = d["x"] @ form.effects("b", 0, scales, 40)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d["y"])


def election88(form: Vectorised, d: Data) -> None:
    black, female = d["black"], d["female"]
    design = np.stack([np.ones(d["N"]), black, female, d["v_prev_full"], black * female], 1)
    logits = design @ pm.Normal("beta", 0, 100, shape=5)
    for name in ELECTION_FACTORS:
        scale = pm.Uniform(f"sigma_{name}", 0, 100)
        logits += form.effects(name, 0, scale, d[f"n_{name}"])[d[name] - 1]
    pm.Bernoulli("y", logit_p=logits, observed=d["y"])
