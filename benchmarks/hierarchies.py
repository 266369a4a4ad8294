"""Hard posteriors, centred and with chains as scans of sites, as a textbook writes them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from scipy import signal

import probprim as pp

Data = dict[str, Any]
FLAT_SCALE = dist.ImproperUniform(dist.constraints.positive, (), ())
ELECTION_FACTORS = ("age", "edu", "age_edu", "state", "region_full")
HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])


class Centred:
    """How a model draws its effects and chains. The peers' forms change these alone."""

    def __init__(self, ppl: Any):
        self.sample, self.factor, self.deterministic = ppl.sample, ppl.factor, ppl.deterministic

    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return self.sample(name, dist.Normal(loc, scale).expand((size,)))

    def positive_effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return self.sample(name, dist.LogNormal(loc, scale).expand((size,)))

    def process(self, name: str, covariance: Any) -> Any:
        return self.sample(name, dist.MultivariateNormal(0, covariance))

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        def step(x: Any, _: None) -> Any:
            x = pp.sample(name, dist.Normal(mean + decay * (x - mean), scale))
            return x, x

        return lax.scan(step, first, length=size)[1]

    def seasons(self, name: str, first: Any, scale: Any, size: int) -> Any:
        """Each season is about minus the sum of those before it in the year."""

        def step(last: Any, _: None) -> Any:
            x = pp.sample(name, dist.Normal(-last.sum(), scale))
            return jnp.append(last[1:], x), x

        return lax.scan(step, first, length=size)[1]


class Vectorised(Centred):
    """Centred, with a chain's density as one expression."""

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        x = self.sample(name, dist.ImproperUniform(dist.constraints.real, (), (size,)))
        before = jnp.append(first, x[:-1])
        self.factor(f"{name}_steps", dist.Normal(mean + decay * (before - mean), scale).log_prob(x))
        return x

    def seasons(self, name: str, first: Any, scale: Any, size: int) -> Any:
        x = self.sample(name, dist.ImproperUniform(dist.constraints.real, (), (size,)))
        totals = jnp.cumsum(jnp.concatenate([jnp.zeros(1), first, x]))
        years = totals[len(first) + 1 :] - totals[:size]
        self.factor(f"{name}_steps", dist.Normal(0, scale).log_prob(years))
        return x


class NonCentred(Centred):
    def effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return self.deterministic(name, loc + scale * self._noise(name, size))

    def process(self, name: str, covariance: Any) -> Any:
        noise = self._noise(name, len(covariance))
        return self.deterministic(name, jnp.linalg.cholesky(covariance) @ noise)

    def chain(self, name: str, first: Any, mean: Any, decay: Any, scale: Any, size: int) -> Any:
        steps = scale * self._noise(name, size)
        if isinstance(decay, int):
            return self.deterministic(name, first + jnp.cumsum(steps))
        offsets = lax.scan(lambda x, step: (decay * x + step,) * 2, first - mean, steps)[1]
        return self.deterministic(name, mean + offsets)

    def positive_effects(self, name: str, loc: Any, scale: Any, size: int) -> Any:
        return self.deterministic(name, jnp.exp(loc + scale * self._noise(name, size)))

    def seasons(self, name: str, first: Any, scale: Any, size: int) -> Any:
        def step(last: Any, change: Any) -> Any:
            return jnp.append(last[1:], x := change - last.sum()), x

        return self.deterministic(name, lax.scan(step, first, scale * self._noise(name, size))[1])

    def _noise(self, name: str, size: int) -> Any:
        return self.sample(f"{name}_noise", dist.Normal().expand((size,)))


def eight_schools(form: Centred, d: Data) -> None:
    mu, tau = form.sample("mu", dist.Normal(0, 5)), form.sample("tau", dist.HalfCauchy(5))
    form.sample("y", dist.Normal(form.effects("theta", mu, tau, d["J"]), d["sigma"]), obs=d["y"])


def _two_effects(form: Centred, spread: float, scale: Any, sizes: tuple[int, int]) -> tuple:
    effects = []
    for name, size in zip("ab", sizes):
        mean = form.sample(f"mu_{name}", dist.Normal(0, spread))
        effects.append(form.effects(name, mean, form.sample(f"sigma_{name}", scale), size))
    return *effects, form.sample("sigma_y", scale)


def radon_slopes(form: Centred, d: Data) -> None:
    a, b, sigma = _two_effects(form, 10, dist.HalfNormal(1), (d["J"], d["J"]))
    county = d["county_idx"] - 1
    mean = a[county] + b[county] * d["floor_measure"]
    form.sample("y", dist.Normal(mean, sigma), obs=d["log_radon"])


def rats(form: Centred, d: Data) -> None:
    a, b, sigma = _two_effects(form, 100, FLAT_SCALE, (d["N"], d["N"]))
    mean = a[d["rat"] - 1] + b[d["rat"] - 1] * (d["x"] - d["xbar"])
    form.sample("y", dist.Normal(mean, sigma), obs=d["y"])


def seeds(form: Centred, d: Data) -> None:
    alpha = form.sample("alpha", dist.Normal().expand((4,)))
    b = form.effects("b", 0, form.sample("sigma", dist.HalfCauchy(1)), d["I"])
    design = jnp.stack([jnp.ones(d["I"]), d["x1"], d["x2"], d["x1"] * d["x2"]], 1)
    form.sample("n", dist.Binomial(d["N"], logits=design @ alpha + b), obs=d["n"])


def pilots(form: Centred, d: Data) -> None:
    a, b, sigma = _two_effects(form, 10, dist.Uniform(0, 100), (d["n_groups"], d["n_scenarios"]))
    mean = a[d["group_id"] - 1] + b[d["scenario_id"] - 1]
    form.sample("y", dist.Normal(mean, sigma), obs=d["y"])


def gp_pois(form: Centred, d: Data) -> None:
    rho, alpha = form.sample("rho", dist.Gamma(25, 4)), form.sample("alpha", dist.HalfNormal(2))
    squares = (d["x"][:, None] - d["x"]) ** 2
    f = form.process("f", alpha**2 * jnp.exp(-squares / (2 * rho**2)) + 1e-10 * jnp.eye(d["N"]))
    form.sample("k", dist.Poisson(jnp.exp(f)), obs=d["k"])


def drivers(form: Centred, d: Data) -> None:
    names = ("sigma_month", "sigma_level", "sigma_y")
    sigma_month, sigma_level, sigma_y = (form.sample(name, dist.HalfNormal(1)) for name in names)
    beta = form.sample("beta", dist.Normal().expand((2,)))
    month = form.effects("month", 0, sigma_month, 12)
    level = form.chain("level", form.sample("start", dist.Normal(7, 2)), 0, 1, sigma_level, d["n"])
    mean = level + month[np.arange(d["n"]) % 12] + beta[0] * d["x"] + beta[1] * d["w"]
    form.sample("y", dist.Normal(mean, sigma_y), obs=d["y"])


def volatility_data() -> Data:
    shocks, noise = np.random.default_rng(0).normal(size=(2, 500))
    return {"y": np.exp((signal.lfilter([0.15], [1, -0.97], shocks) - 1) / 2) * noise}


def volatility(form: Centred, d: Data) -> None:
    mu, phi = form.sample("mu", dist.Normal(0, 5)), form.sample("phi", dist.Beta(20, 1.5))
    sigma, first = form.sample("sigma", dist.HalfNormal(1)), form.sample("h0", dist.Normal(mu, 1))
    h = form.chain("h", first, mu, phi, sigma, len(d["y"]))
    form.sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=d["y"])


def horseshoe_data() -> Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 40))
    return {"x": x, "y": x[:, :3] @ [2, -1.5, 1] + rng.normal(size=60)}


def horseshoe(form: Centred, d: Data) -> None:
    tau, sigma = form.sample("tau", dist.HalfCauchy(0.1)), form.sample("sigma", dist.HalfNormal(2))
    local = form.sample("lambda", dist.HalfCauchy(1).expand((40,)))
    form.sample("y", dist.Normal(d["x"] @ form.effects("b", 0, tau * local, 40), sigma), obs=d["y"])


def election88(form: Centred, d: Data) -> None:
    black, female = d["black"], d["female"]
    design = jnp.stack([jnp.ones(d["N"]), black, female, d["v_prev_full"], black * female], 1)
    logits = design @ form.sample("beta", dist.Normal(0, 100).expand((5,)))
    for name in ELECTION_FACTORS:
        scale = form.sample(f"sigma_{name}", dist.Uniform(0, 100))
        logits += form.effects(name, 0, scale, d[f"n_{name}"])[d[name] - 1]
    form.sample("y", dist.Bernoulli(logits=logits), obs=d["y"])


def bym2(form: Centred, d: Data) -> None:
    beta0, sigma = form.sample("beta0", dist.Normal()), form.sample("sigma", dist.HalfNormal(1))
    rho = form.sample("rho", dist.Beta(0.5, 0.5))
    theta = form.sample("theta", dist.Normal().expand((d["N"],)))
    phi = form.sample("phi", dist.ImproperUniform(dist.constraints.real, (), (d["N"],)))
    form.factor("edges", -0.5 * jnp.sum((phi[d["node1"] - 1] - phi[d["node2"] - 1]) ** 2))
    form.factor("sum", dist.Normal(0, 0.001 * d["N"]).log_prob(phi.sum()))
    field = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / d["scaling_factor"]) * phi
    form.sample("y", dist.Poisson(d["E"] * jnp.exp(beta0 + sigma * field)), obs=d["y"])


def ovarian(form: Centred, d: Data) -> None:
    tau = form.sample("tau", dist.HalfCauchy(2 * d["scale_global"]))
    local = tau * form.sample("lambda", dist.HalfCauchy(1).expand((d["d"],)))
    slab = form.sample("slab", dist.InverseGamma(d["slab_df"] / 2, d["slab_df"] / 2))
    square = d["slab_scale"] ** 2 * slab
    b = form.effects("b", 0, jnp.sqrt(square) * local / jnp.sqrt(square + local**2), d["d"])
    logits = form.sample("beta0", dist.Normal(0, d["scale_icept"])) + d["x"] @ b
    form.sample("y", dist.Bernoulli(logits=logits), obs=d["y"])


def crossed_data() -> Data:
    rng = np.random.default_rng(0)
    user, item = rng.integers(2000, size=50_000), rng.integers(300, size=50_000)
    x, effects = rng.normal(size=(50_000, 3)), rng.normal(0, 0.8, 2000)[user]
    logits = x @ [0.5, -0.3, 0] - 0.5 + effects + rng.normal(0, 0.4, 300)[item]
    return {"user": user, "item": item, "x": x, "y": (rng.logistic(size=50_000) < logits) * 1}


def crossed(form: Centred, d: Data) -> None:
    logits = form.sample("a", dist.Normal(0, 2)) + d["x"] @ form.sample(
        "b", dist.Normal().expand((3,))
    )
    for name, size in (("user", 2000), ("item", 300)):
        scale = form.sample(f"sigma_{name}", dist.HalfNormal(1))
        logits += form.effects(name, 0, scale, size)[d[name]]
    form.sample("y", dist.Bernoulli(logits=logits), obs=d["y"])


def seasons(form: Centred, d: Data) -> None:
    names = ("sigma_season", "sigma_level", "sigma_y")
    sigma_season, sigma_level, sigma_y = (form.sample(x, dist.HalfNormal(0.1)) for x in names)
    y, w = d["y"][:180], d["w"][:180]
    level = form.chain("level", form.sample("start", dist.Normal(7.5, 1)), 0, 1, sigma_level, 180)
    first = form.sample("first", dist.Normal(0, 0.5).expand((11,)))
    mean = (
        level
        + form.seasons("season", first, sigma_season, 180)
        + form.sample("b", dist.Normal()) * w
    )
    form.sample("y", dist.Normal(mean, sigma_y), obs=y)


def concentration(ka: Any, clearance: Any, volume: Any) -> Any:
    """Returns the log concentration of a drug in each patient, at each of the hours."""
    ka, ke, volume = ka[:, None], (clearance / volume)[:, None], volume[:, None]
    return jnp.log(320 * ka * (jnp.exp(-ke * HOURS) - jnp.exp(-ka * HOURS)) / (volume * (ka - ke)))


def drug_data() -> Data:
    rng = np.random.default_rng(0)
    truth = rng.lognormal(np.log([1.5, 2.8, 32]), [0.6, 0.25, 0.15], (12, 3))
    return {"y": rng.lognormal(concentration(*truth.T), 0.15)}


def drug(form: Centred, d: Data) -> None:
    rates = []
    for name, guess in (("ka", 1), ("clearance", 3), ("volume", 30)):
        mean = form.sample(f"mu_{name}", dist.Normal(np.log(guess), 1))
        spread = form.sample(f"omega_{name}", dist.HalfNormal(0.5))
        rates.append(form.positive_effects(name, mean, spread, 12))
    sigma = form.sample("sigma", dist.HalfNormal(0.5))
    form.sample("y", dist.LogNormal(concentration(*rates), sigma), obs=d["y"])
