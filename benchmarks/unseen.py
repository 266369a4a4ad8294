"""Models with simulated data, on which the choice of a form was measured but never tuned."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from scipy import signal, special

import probprim as pp

RNG = np.random.default_rng(7)
SCHOOL, PUPIL_X = RNG.integers(120, size=1500), RNG.normal(size=1500)
DISTRICT, SCHOOL_EFFECTS = np.arange(120) // 8, RNG.normal(size=(120, 2)) * [0.7, 0.3]
SCORES = SCHOOL_EFFECTS[SCHOOL, 0] + SCHOOL_EFFECTS[SCHOOL, 1] * PUPIL_X + RNG.normal(size=1500)
RATER = RNG.integers(40, size=1500)
RATINGS = SCORES + RNG.normal(0, 0.5, 40)[RATER]
SALES = RNG.poisson(np.exp(RNG.normal(5, 1, 200)))
VISITS = RNG.poisson(np.exp(1 + signal.lfilter([0.2], [1, -0.9], RNG.normal(size=250))))
TREND = np.cumsum(np.cumsum(RNG.normal(0, 0.05, 120))) + RNG.normal(0, 0.5, 120)
DESIGN = RNG.normal(size=(200, 50)) + RNG.normal(size=(200, 1))
CLASSES = RNG.binomial(1, special.expit(DESIGN @ RNG.normal(0, 0.3, 50)))
PRICES = np.cumsum(np.exp(np.sin(np.arange(80) / 12) - 1) * RNG.normal(size=80))
NODES = np.arange(144).reshape(12, 12)
EDGES = np.r_[
    np.c_[NODES[1:].ravel(), NODES[:-1].ravel()], np.c_[NODES[:, 1:].ravel(), NODES[:, :-1].ravel()]
]
CASES = RNG.poisson(10 * np.exp(np.sin(NODES // 12 / 3) * np.cos(NODES % 12 / 4))).ravel()
STOCK = np.tanh(np.sin(np.arange(60) / 5)) + RNG.normal(0, 0.3, 60)


def scale(name: str, size: float = 1.0) -> float:
    return pp.sample(name, dist.HalfNormal(size))


def normals(name: str, loc: object, spread: object, *shape: int) -> jnp.ndarray:
    return pp.sample(name, dist.Normal(loc, spread).expand(shape))


def precise_counts() -> None:
    rates = normals("log_rate", normals("mean", 0, 10), scale("spread"), 200)
    pp.sample("y", dist.Poisson(jnp.exp(rates)), obs=SALES)


def nested_passes() -> None:
    districts = normals("district", normals("mean", 0, 2), scale("of_districts"), 15)
    schools = normals("school", districts[DISTRICT], scale("of_schools"), 120)
    pp.sample("y", dist.Bernoulli(logits=schools[SCHOOL]), obs=(SCORES > 0) * 1)


def correlated_slopes() -> None:
    spreads = pp.sample("spreads", dist.HalfNormal(1).expand((2,)))
    tril = spreads[:, None] * pp.sample("correlation", dist.LKJCholesky(2, 2))
    prior = dist.MultivariateNormal(normals("mean", 0, 5, 2), scale_tril=tril)
    effects = pp.sample("effects", prior, sample_shape=120)[SCHOOL]
    pp.sample("y", dist.Normal(effects[:, 0] + effects[:, 1] * PUPIL_X, scale("sd")), obs=SCORES)


def crossed_ratings() -> None:
    mean = normals("mean", 0, 5) + normals("school", 0, scale("of_schools"), 120)[SCHOOL]
    mean += normals("rater", 0, scale("of_raters"), 40)[RATER]
    pp.sample("y", dist.Normal(mean, scale("sd", 2)), obs=RATINGS)


def autoregressive_counts() -> None:
    decay, drift = pp.sample("decay", dist.Uniform(-1, 1)), scale("drift")
    walk = lax.scan(lambda x, _: (normals("x", decay * x, drift),) * 2, 0.0, length=250)[1]
    pp.sample("y", dist.Poisson(jnp.exp(normals("mean", 0, 3) + walk)), obs=VISITS)


def smooth_trend() -> None:
    bend = scale("bend", 0.2)

    def step(state: tuple, _: None) -> tuple:
        slope = normals("slope", state[1], bend)
        return (state[0] + slope, slope), state[0]

    level = lax.scan(step, (normals("start", 0, 3), 0.0), length=120)[1]
    pp.sample("y", dist.Normal(level, scale("sd")), obs=TREND)


def ridge_classifier() -> None:
    logits = DESIGN @ normals("b", 0, scale("spread"), 50)
    pp.sample("y", dist.Bernoulli(logits=logits), obs=CLASSES)


def changing_volatility() -> None:
    drift = scale("drift", 0.3)

    def step(state: tuple, y: float) -> tuple:
        h = normals("h", state[0], drift)
        level = normals("level", state[1], jnp.exp(h - 1))
        return (h, level), pp.sample("y", dist.Normal(level, 0.2), obs=y)

    lax.scan(step, (0.0, 0.0), PRICES)


def disease_map() -> None:
    field = normals("mean", 0, 3) + pp.sample("field", pp.ICAR(EDGES, scale("spread")))
    pp.sample("y", dist.Poisson(jnp.exp(field)), obs=CASES)


def nonlinear_stock() -> None:
    drift, sd = scale("drift", 0.5), pp.sample("sd", dist.LogNormal(-1.2, 0.3))
    stock = lax.scan(lambda x, _: (normals("x", jnp.tanh(1.3 * x), drift),) * 2, 0.0, length=60)[1]
    pp.sample("y", dist.Normal(stock, sd), obs=STOCK)


MODELS = {
    model.__name__.replace("_", " "): model
    for model in (
        *(precise_counts, nested_passes, correlated_slopes, crossed_ratings, autoregressive_counts),
        *(smooth_trend, ridge_classifier, changing_volatility, disease_map, nonlinear_stock),
    )
}
