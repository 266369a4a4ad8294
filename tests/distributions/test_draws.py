"""Draws at extreme parameters, against SciPy's distribution functions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent, z_of_ranks
from scipy import special, stats

import probprim as pp

pytestmark = pytest.mark.slow

COUNT = 20_000


def draws_of(d):
    return np.asarray(pp.predict(lambda: pp.sample("x", d, sample_shape=COUNT))(KEY, {})["x"])


class Cut:
    """SciPy's distribution, between two ends."""

    def __init__(self, frozen, low, high=np.inf):
        self.frozen, self.ends = frozen, (low - hasattr(frozen, "pmf"), high)
        if hasattr(frozen, "pmf"):
            self.pmf = None

    def cdf(self, x):
        first, here, last = map(
            self.frozen.logsf, (self.ends[0], np.clip(x, *self.ends), self.ends[1])
        )
        return np.expm1(here - first) / np.expm1(last - first)


# A class of NumPyro's, SciPy's for the same parameters, and some rows of those.
CASES = {
    "Poisson": (
        dist.Poisson,
        stats.poisson,
        [[1e-4], [30.0], [499.0], [501.0], [1e5], [1e7], [1e8], [2e9]],
    ),
    "Binomial": (
        dist.Binomial,
        stats.binom,
        [
            (10, 0.99),
            (3000, 0.1),
            (4001, 0.1),
            (2001, 0.5),
            (10**9, 1e-7),
            (10**9, 1e-9),
            (2 * 10**9, 0.75),
        ],
    ),
    "BinomialLogits": (
        lambda n, logit: dist.Binomial(n, logits=logit),
        lambda n, logit: stats.binom(n, special.expit(logit)),
        [(10**9, 20.0), (10**9, -20.0)],
    ),
    "NegativeBinomial": (
        dist.NegativeBinomial2,
        lambda mean, r: stats.nbinom(r, r / (r + mean)),
        [(1e8, 1e9), (1e6, 0.5), (3.0, 1e8), (1.0, 0.01)],
    ),
    "BetaBinomial": (
        dist.BetaBinomial,
        lambda a, b, n: stats.betabinom(n, a, b),
        [(0.01, 0.01, 50), (2e6, 3e6, 50)],
    ),
    "Geometric": (dist.Geometric, lambda p: stats.geom(p, loc=-1), [[1e-7], [0.999]]),
    "Gamma": (dist.Gamma, stats.gamma, [[0.1], [1e7]]),
    "Beta": (dist.Beta, stats.beta, [(0.1, 2.0), (1e6, 2e6), (1.0, 1e7)]),
    "Kumaraswamy": (lambda b: dist.Kumaraswamy(1.0, b), lambda b: stats.beta(1, b), [[1e7], [0.5]]),
    "StudentT": (dist.StudentT, stats.t, [[0.2], [1e8]]),
    "Weibull": (lambda k: dist.Weibull(1.0, k), stats.weibull_min, [[0.1], [1e3]]),
    "Gompertz": (dist.Gompertz, stats.gompertz, [[1e-7], [1e7]]),
    "Levy": (lambda s: dist.Levy(0.0, s), lambda s: stats.levy(0, s), [[1e-20], [1e20]]),
    "Pareto": (lambda a: dist.Pareto(1.0, a), stats.pareto, [[0.2], [1e3]]),
    "VonMises": (
        lambda k: dist.VonMises(0.0, k),
        stats.vonmises,
        [[1e-6], [0.03], [999.0], [1001.0], [1e9]],
    ),
    "TruncatedNormal": (
        lambda low, high: dist.TruncatedNormal(low=low, high=high),
        stats.truncnorm,
        [(30.0, np.inf), (-41.0, -40.0), (-np.inf, 9.0), (0.0, 0.01)],
    ),
    "truncated StudentT": (
        lambda df, low: dist.TruncatedDistribution(dist.StudentT(df), low=low),
        lambda df, low: Cut(stats.t(df), low),
        [(3.0, 0.0), (3.0, 1e6), (50.0, -2.0)],
    ),
    "truncated Gamma": (
        lambda a, low: pp.Truncated(dist.Gamma(a), low),
        lambda a, low: Cut(stats.gamma(a), low),
        [(2.0, 200.0), (0.2, 0.0)],
    ),
    "truncated Poisson": (
        lambda rate, low, high: pp.Truncated(dist.Poisson(rate), low, high),
        lambda rate, low, high: Cut(stats.poisson(rate), low, high),
        [(1e-6, 1, 9), (3.0, 0, 2), (3.0, 50, 90), (1000.0, 990, 1010)],
    ),
    "truncated Binomial": (
        lambda p, low: pp.Truncated(dist.Binomial(10, p), low),
        lambda p, low: Cut(stats.binom(10, p), low),
        [(0.5, 9), (0.9, 1)],
    ),
    "truncated NegativeBinomial": (
        lambda r, high: pp.Truncated(dist.NegativeBinomial2(r, r), high=high),
        lambda r, high: Cut(stats.nbinom(r, 0.5), 0, high),
        [(0.5, 3), (10.0, 6)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_draws_have_the_exact_quantiles(name):
    make, frozen, rows = CASES[name]
    parameters = [np.array(column, np.result_type(column[0]).kind + "4") for column in zip(*rows)]
    draws = draws_of(make(*parameters))
    exact = [frozen(*(x[i].item() for x in parameters)) for i in range(len(rows))]
    assert max(map(z_of_ranks, draws.T, exact)) < MAX_Z < z_of_ranks(draws[:, 0], exact[-1])


def test_numpyros_own_poisson_fails_that_test():
    assert z_of_ranks(dist.Poisson(1e8).sample(KEY, (COUNT,)), stats.poisson(1e8)) > MAX_Z


@pytest.mark.parametrize(
    ("d", "first"),
    [
        (dist.Multinomial(10**9, jnp.array([1e-7, 0.25, 0.75, 0.0])), stats.binom(10**9, 1e-7)),
        (dist.Multinomial(10**9, logits=jnp.zeros(4)), stats.binom(10**9, 0.25)),
        (dist.DirichletMultinomial(jnp.full(3, 0.02), 50), stats.betabinom(50, 0.02, 0.04)),
    ],
)
def test_a_multinomials_classes_have_their_marginals_and_add_up(d, first):
    draws = draws_of(d)
    assert z_of_ranks(draws[:, 0], first) < MAX_Z and (draws.sum(1) == d.total_count).all()


def test_a_sampler_is_replaced_inside_other_distributions():
    halves, large = dist.Categorical(jnp.ones(2) / 2), dist.Poisson(1e8)
    for d in (
        dist.ZeroInflatedPoisson(0.5, 1e8),
        dist.MixtureGeneral(halves, [dist.Poisson(1e-9), large]),
        dist.MixtureSameFamily(halves, dist.Poisson(jnp.array([1e-9, 1e8]))),
        large.expand((2,)).to_event(),
    ):
        draws = draws_of(d)
        assert z_of_ranks(draws[draws > 0], stats.poisson(1e8)) < MAX_Z


@pytest.mark.skipif(not hasattr(dist, "HurdlePoisson"), reason="It is new in NumPyro 0.22.")
def test_a_hurdle_with_a_tiny_rate_is_drawn():
    assert z_independent(draws_of(dist.HurdlePoisson(0.25, 1e-9)), 0.75) < MAX_Z


def test_a_count_that_overflows_is_refused_or_right():
    with model_error("'x'", "int32", "jax_enable_x64"):
        draws_of(dist.Poisson(1e10))
    with model_error("'x'", "int32"):
        pp.trace(lambda: pp.sample("x", dist.Geometric(1e-15)))(KEY)
    with jax.enable_x64(True):
        assert z_of_ranks(draws_of(dist.Poisson(1e10)), stats.poisson(1e10)) < MAX_Z


@pytest.mark.parametrize("base", [dist.Normal, dist.Gamma, lambda a: dist.StudentT(4.0, a)])
def test_a_truncated_draw_has_the_derivative_of_its_quantile(base, x64):
    def draws(a):
        return pp.Truncated(base(a), 1.0, 4.0).sample(KEY, (5,))

    found, above, below = jax.jit(
        lambda a: (jax.jacrev(draws)(a), draws(a + 1e-5), draws(a - 1e-5))
    )(2.0)
    close(found, (above - below) / 2e-5, 1e-6)
