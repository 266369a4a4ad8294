"""A Gamma or Beta latent that many observations share, against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_independent
from scipy import special, stats

import probprim as pp

COUNTS = np.array([3, 5, 4, 6])
SHAPE, RATE = 2.0, 0.2


def poisson_integral(counts, exposure=1.0):
    """Returns the log marginal density of counts that share one rate, and that rate's mean."""
    exposure = np.broadcast_to(exposure, counts.shape)
    shape, rate = SHAPE + counts.sum(), RATE + exposure.sum()
    data = (special.xlogy(counts, exposure) - special.gammaln(counts + 1)).sum()
    prior = SHAPE * np.log(RATE) - special.gammaln(SHAPE)
    return data + prior + special.gammaln(shape) - shape * np.log(rate), shape / rate


def draw_rate(shape=()):
    return pp.sample("rate", dist.Gamma(SHAPE, RATE), sample_shape=shape)


def in_a_numpyro_plate(y):
    rate = numpyro.sample("rate", dist.Gamma(SHAPE, RATE))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Poisson(rate), obs=y)


SPELLINGS = {
    "broadcast": lambda y: pp.sample("y", dist.Poisson(draw_rate()), obs=y),
    "expand": lambda y: pp.sample("y", dist.Poisson(draw_rate()).expand([4]), obs=y),
    "sample_shape": lambda y: pp.sample("y", dist.Poisson(draw_rate()), obs=y, sample_shape=4),
    "event": lambda y: pp.sample("y", dist.Poisson(draw_rate()).expand([4]).to_event(1), obs=y),
    "plate": pp.from_numpyro(in_a_numpyro_plate),
}


def check_integral(model, y, log_density, mean):
    marginal = pp.marginalize(model, "rate")
    close(pp.log_density(marginal)({}, y), log_density)
    draws = pp.predict(marginal, num_samples=2000)(KEY, {}, y)["rate"]
    assert z_independent(draws, mean) < MAX_Z < z_independent(draws, 1.1 * mean)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_rate_for_four_counts(spelling):
    close(np.round(poisson_integral(COUNTS), 2), [-8.92, 4.76])
    check_integral(SPELLINGS[spelling], COUNTS, *poisson_integral(COUNTS))


@pytest.mark.slow
def test_one_rate_for_each_column_of_a_panel():
    panel, exposure = np.stack([COUNTS, 3 * COUNTS], 1), np.array([0.5, 2.0])

    def model(y):
        pp.sample("y", dist.Poisson(draw_rate(2) * exposure), obs=y)

    log_densities, means = np.transpose(list(map(poisson_integral, panel.T, exposure)))
    check_integral(model, panel, log_densities.sum(), means)


@pytest.mark.slow
def test_one_rate_for_four_waiting_times():
    times = np.array([0.3, 1.2, 0.1, 0.7])
    after = stats.gamma(SHAPE + 4, scale=1 / (RATE + times.sum()))
    joint = stats.gamma(SHAPE, scale=1 / RATE).logpdf(1.0) + stats.expon.logpdf(times).sum()

    def model(y):
        pp.sample("y", dist.Exponential(draw_rate()), obs=y)

    check_integral(model, times, joint - after.logpdf(1.0), after.mean())


@pytest.mark.slow
def test_an_exposure_may_be_missing_where_its_count_is_hidden():
    exposure = np.array([1.0, np.nan, 2.0, 0.5])
    is_seen = ~np.isnan(exposure)

    def model(exposure):
        pp.sample("y", dist.Poisson(draw_rate() * exposure), obs=COUNTS, mask=is_seen)

    check_integral(model, exposure, *poisson_integral(COUNTS[is_seen], exposure[is_seen]))

    def scaled(exposure):
        model(exposure * jnp.exp(pp.sample("b", dist.Normal())))

    def exact(b):
        return poisson_integral(COUNTS[is_seen], exposure[is_seen] * np.exp(b))[0] - b**2 / 2

    slope = jax.grad(pp.log_density(pp.marginalize(scaled, "rate")))({"b": 0.3}, exposure)["b"]
    close(slope, (exact(0.3001) - exact(0.2999)) / 2e-4, 1e-4)
