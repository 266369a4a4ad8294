"""The models of hierarchies.py, as nutpie takes them. Each is called inside a `pm.Model`."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hierarchies import ELECTION_FACTORS, HOURS
from pymc_models import Data, scan


class Vectorised:
    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.Normal(name, loc, scale, shape=size)

    def positive_effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.LogNormal(name, loc, scale, shape=size)

    def process(self, name: str, covariance: Any, size: int) -> Any:
        return pm.MvNormal(name, np.zeros(size), covariance)

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        x = pm.Flat(name, shape=size)
        before = pt.concatenate([[first], x[:-1]])
        steps = pm.Normal.dist(mean + decay * (before - mean), scale)
        pm.Potential(f"{name}_steps", pm.logp(steps, x).sum())
        return x

    def seasons(self, name: str, first: Any, scale: Any, size: int) -> Any:
        x = pm.Flat(name, shape=size)
        totals = pt.cumsum(pt.concatenate([[0.0], first, x]))
        years = totals[-size:] - totals[:size]
        pm.Potential(f"{name}_steps", pm.logp(pm.Normal.dist(0, scale), years).sum())
        return x


class NonCentred(Vectorised):
    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.Deterministic(name, loc + scale * pm.Normal(f"{name}_noise", shape=size))

    def positive_effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return pm.Deterministic(name, pt.exp(loc + scale * pm.Normal(f"{name}_noise", shape=size)))

    def process(self, name: str, covariance: Any, size: int) -> Any:
        noise = pm.Normal(f"{name}_noise", shape=size)
        return pm.Deterministic(name, pt.linalg.cholesky(covariance) @ noise)

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        steps = scale * pm.Normal(f"{name}_noise", shape=size)
        if isinstance(decay, int):
            return pm.Deterministic(name, first + pt.cumsum(steps))
        offsets = scan(lambda step, x, decay: decay * x + step, steps, first - mean, decay)
        return pm.Deterministic(name, mean + offsets)

    def seasons(self, name: str, first: Any, scale: Any, size: int) -> Any:
        """A season differs from that of a year before by the difference of two successive steps."""
        steps = scale * pm.Normal(f"{name}_noise", shape=size)
        changes = pt.diff(pt.concatenate([[0.0], steps])).reshape((-1, 12))
        years = pt.concatenate([[-first.sum()], first]) + pt.cumsum(changes, axis=0)
        return pm.Deterministic(name, years.ravel())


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


def bym2(form: Vectorised, d: Data) -> None:
    beta0, sigma, rho = pm.Normal("beta0"), pm.HalfNormal("sigma"), pm.Beta("rho", 0.5, 0.5)
    theta, phi = pm.Normal("theta", shape=d["N"]), pm.Flat("phi", shape=d["N"])
    # `pm.ICAR` has this density, but takes the edges as a dense matrix.
    pm.Potential("edges", -0.5 * pt.sum((phi[d["node1"] - 1] - phi[d["node2"] - 1]) ** 2))
    pm.Potential("sum", pm.logp(pm.Normal.dist(0, 0.001 * d["N"]), phi.sum()))
    field = pt.sqrt(1 - rho) * theta + pt.sqrt(rho / d["scaling_factor"]) * phi
    pm.Poisson("y", pt.exp(np.log(d["E"]) + beta0 + sigma * field), observed=d["y"])


def ovarian(form: Vectorised, d: Data) -> None:
    local = pm.HalfCauchy("tau", 2 * d["scale_global"]) * pm.HalfCauchy("lambda", 1, shape=d["d"])
    square = d["slab_scale"] ** 2 * pm.InverseGamma("slab", d["slab_df"] / 2, d["slab_df"] / 2)
    b = form.effects("b", 0, pt.sqrt(square) * local / pt.sqrt(square + local**2), d["d"])
    logits = pm.Normal("beta0", 0, d["scale_icept"]) + pt.dot(d["x"], b)
    pm.Bernoulli("y", logit_p=logits, observed=d["y"])


def crossed(form: Vectorised, d: Data) -> None:
    logits = pm.Normal("a", 0, 2) + pt.dot(d["x"], pm.Normal("b", shape=3))
    for name, size in (("user", 2000), ("item", 300)):
        logits += form.effects(name, 0, pm.HalfNormal(f"sigma_{name}"), size)[d[name]]
    pm.Bernoulli("y", logit_p=logits, observed=d["y"])


def seasons(form: Vectorised, d: Data) -> None:
    names = ("sigma_season", "sigma_level", "sigma_y")
    sigma_season, sigma_level, sigma_y = (pm.HalfNormal(name, 0.1) for name in names)
    level = form.chain("level", pm.Normal("start", 7.5, 1), 0, 1, sigma_level, 180)
    season = form.seasons("season", pm.Normal("first", 0, 0.5, shape=11), sigma_season, 180)
    pm.Normal("y", level + season + pm.Normal("b") * d["w"][:180], sigma_y, observed=d["y"][:180])


def drug(form: Vectorised, d: Data) -> None:
    rates = []
    for name, guess in (("ka", 1), ("clearance", 3), ("volume", 30)):
        mean, spread = pm.Normal(f"mu_{name}", np.log(guess)), pm.HalfNormal(f"omega_{name}", 0.5)
        rates.append(form.positive_effects(name, mean, spread, 12)[:, None])
    ka, clearance, volume = rates
    ke = clearance / volume
    curves = 320 * ka / (volume * (ka - ke)) * (pt.exp(-ke * HOURS) - pt.exp(-ka * HOURS))
    pm.LogNormal("y", pt.log(curves), pm.HalfNormal("sigma", 0.5), observed=d["y"])
