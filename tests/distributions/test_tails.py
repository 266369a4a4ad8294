"""Censoring, truncation and point masses, against high-precision arithmetic and SciPy."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains
from numpyro.distributions import constraints
from scipy import special, stats

import probprim as pp
from probprim import inference
from probprim.distributions.tails import TAILS, TRUNCATED, log_tail


def beta_above(a, b, x):
    return mp.betainc(b, a, 0, 1 - x, regularized=True)


def gamma_above(a, x):
    return mp.gammainc(a, x, regularized=True)


def student_above(df, x):
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + x**2), regularized=True) / 2
    return tail if x > 0 else 1 - tail


def halves(*components):
    return dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), list(components))


WIDE, POSITIVE, UNIT = (
    [-120.0, -0.25, 0.0, 3.0, 120.0],
    [2.0**-30, 0.5, 3.0, 400.0],
    [2.0**-30, 0.25, 0.5, 1 - 2.0**-20],
)
# A distribution of one parameter, some points, and the probability above a point.
CASES = {
    "Normal": (lambda a: dist.Normal(0.0, 4 * a), WIDE, lambda a, x: mp.ncdf(-x / (4 * a))),
    "OrderedLogistic": (
        lambda a: dist.OrderedLogistic(a, jnp.array([-60.0, 0.0, 60.0])),
        [0.0, 1.0, 2.0],
        lambda a, k: 1 / (1 + mp.exp(60 * (k - 1) - a)),
    ),
    "ZeroInflatedPoisson": (
        lambda a: dist.ZeroInflatedPoisson(0.25, a),
        [0.0, 3.0, 60.0],
        lambda a, k: 0.75 * mp.gammainc(k + 1, 0, a, regularized=True),
    ),
    "Logistic": (dist.Logistic, WIDE, lambda a, x: 1 / (1 + mp.exp(x - a))),
    "Cauchy": (dist.Cauchy, [-1e9, 1.0, 1e9], lambda a, x: mp.atan2(1, x - a) / mp.pi),
    "Laplace": (
        dist.Laplace,
        WIDE,
        lambda a, x: mp.exp(a - x) / 2 if x > a else 1 - mp.exp(x - a) / 2,
    ),
    "SoftLaplace": (
        lambda a: dist.SoftLaplace(a, 1.0),
        WIDE,
        lambda a, x: 2 / mp.pi * mp.atan(mp.exp(a - x)),
    ),
    "StudentT": (dist.StudentT, [-1e9, *WIDE], student_above),
    "StudentT, even": (lambda a: dist.StudentT(2 * a), WIDE, lambda a, x: student_above(2 * a, x)),
    "StudentT, centred": (
        lambda a: dist.StudentT(3.0, a),
        [2.0],
        lambda a, x: student_above(3, x - a),
    ),
    "StudentT, large": (
        lambda a: dist.StudentT(5e3 * a),
        [-20.0, 1.0, 2.0],
        lambda a, x: student_above(5000 * a, x),
    ),
    "HalfNormal": (
        lambda a: dist.HalfNormal(8 * a),
        POSITIVE,
        lambda a, x: 2 * mp.ncdf(-x / (8 * a)),
    ),
    "HalfCauchy": (dist.HalfCauchy, [1e-9, 1.0, 1e9], lambda a, x: 2 / mp.pi * mp.atan(a / x)),
    "Levy": (
        lambda a: dist.Levy(0.0, a),
        [2.0**-7, 1.0, 1e20],
        lambda a, x: mp.erf(mp.sqrt(a / 2 / x)),
    ),
    "AsymmetricLaplace": (
        lambda a: dist.AsymmetricLaplace(0.5, 1.0, a),
        WIDE,
        lambda a, x: (
            mp.exp(a * (0.5 - x)) / (1 + a**2)
            if x > 0.5
            else 1 - mp.exp((x - 0.5) / a) / (1 + a**-2)
        ),
    ),
    "AsymmetricLaplaceQuantile": (
        lambda a: dist.AsymmetricLaplaceQuantile(0.5, a, 0.25),
        WIDE,
        lambda a, x: (
            0.75 * mp.exp((0.5 - x) / 4 / a) if x > 0.5 else 1 - mp.exp(0.75 * (x - 0.5) / a) / 4
        ),
    ),
    "Exponential": (dist.Exponential, POSITIVE, lambda a, x: mp.exp(-a * x)),
    "Weibull": (lambda a: dist.Weibull(30.0, a), POSITIVE, lambda a, x: mp.exp(-((x / 30) ** a))),
    "Gumbel": (dist.Gumbel, [-3.0, 1.0, 200.0], lambda a, x: -mp.expm1(-mp.exp(a - x))),
    "Gompertz": (dist.Gompertz, [1e-9, 0.5, 5.0], lambda a, x: mp.exp(-a * mp.expm1(x))),
    "Dagum": (
        lambda a: dist.Dagum(a, 3.0, 1.0),
        [1e-9, 1.0, 1e20],
        lambda a, x: 1 - (1 + x**-3) ** -a,
    ),
    "Kumaraswamy": (lambda a: dist.Kumaraswamy(a, 9.0), UNIT, lambda a, x: (1 - x**a) ** 9),
    "LowerTruncatedPowerLaw": (
        lambda a: dist.LowerTruncatedPowerLaw(-1 - a, 1.0),
        [1.5, 1e30],
        lambda a, x: x**-a,
    ),
    "Uniform": (lambda a: dist.Uniform(0.0, a), [1e-9, 1.5], lambda a, x: 1 - x / a),
    "DiscreteUniform": (lambda a: dist.DiscreteUniform(1, 4), [1, 3], lambda a, x: 1 - x / 4),
    "Gamma": (dist.Gamma, POSITIVE, gamma_above),
    "Gamma, small": (lambda a: dist.Gamma(a / 64), POSITIVE, lambda a, x: gamma_above(a / 64, x)),
    "Gamma, large": (
        lambda a: dist.Gamma(2048 * a),
        [3000.0, 4090.0, 4100.0, 5500.0],
        lambda a, x: gamma_above(2048 * a, x),
    ),
    "InverseGamma": (
        dist.InverseGamma,
        [2.0**-7, 1.0, 1e20],
        lambda a, x: 1 - gamma_above(a, 1 / x),
    ),
    "LogNormal": (dist.LogNormal, [1e-9, 5.0, 1e12], lambda a, x: mp.ncdf(a - mp.log(x))),
    "Pareto": (lambda a: dist.Pareto(1.0, a), [1.5, 1e30], lambda a, x: x**-a),
    "Beta": (lambda a: dist.Beta(a, 4 * a), UNIT, lambda a, x: beta_above(a, 4 * a, x)),
    "Poisson": (dist.Poisson, [0, 2, 60], lambda a, k: 1 - gamma_above(k + 1, a)),
    "Binomial": (
        lambda a: dist.Binomial(200, logits=-a),
        [0, 24, 199],
        lambda a, k: beta_above(200 - k, k + 1, 1 / (1 + mp.exp(-a))),
    ),
    "Binomial, probs": (
        lambda a: dist.Binomial(9, a / 8),
        [0, 8],
        lambda a, k: beta_above(9 - k, k + 1, 1 - a / 8),
    ),
    "NegativeBinomial": (
        lambda a: dist.NegativeBinomial2(3.0, a),
        [0, 3, 400],
        lambda a, k: beta_above(a, k + 1, a / (a + 3)),
    ),
    "Geometric": (lambda a: dist.Geometric(a / 8), [0, 500], lambda a, k: (1 - a / 8) ** (k + 1)),
    "Geometric, logits": (
        lambda a: dist.Geometric(logits=a),
        [0, 90],
        lambda a, k: (1 + mp.exp(a)) ** -(k + 1),
    ),
    "Folded": (
        lambda a: dist.FoldedDistribution(dist.Normal(a)),
        [0.5, 30.0],
        lambda a, x: mp.ncdf(a - x) + mp.ncdf(-a - x),
    ),
    "Mixture": (
        lambda a: dist.MixtureSameFamily(
            dist.Categorical(jnp.ones(2) / 2), dist.Exponential(jnp.array([1, a]))
        ),
        POSITIVE,
        lambda a, x: (mp.exp(-x) + mp.exp(-a * x)) / 2,
    ),
    "MixtureGeneral": (
        lambda a: halves(dist.Exponential(), dist.Gamma(a)),
        POSITIVE,
        lambda a, x: (mp.exp(-x) + gamma_above(a, x)) / 2,
    ),
    "Truncated": (
        lambda a: pp.Truncated(dist.Gamma(a), 1.0),
        [1.5, 400.0],
        lambda a, x: gamma_above(a, x) / gamma_above(a, 1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_both_tails_and_their_slopes_are_exact(name):
    make, points, above = CASES[name]
    points = np.array(points, np.float32).astype(float)

    def tails(a):
        x = jnp.asarray(points)
        kinds = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)

        def model():
            for kind in kinds:
                d = kind(make(a), np.ones(len(x), bool), validate_args=False)
                pp.sample(kind.__name__, d, obs=x)

        scores = pp.trace(model)
        return jnp.stack(list(scores(KEY).log_probs.values()))

    with mp.workdps(200):
        exact = [
            [lambda a, x=x, side=side: mp.log(side(above(a, mp.mpf(x)))) for x in points]
            for side in (lambda p: 1 - p, lambda p: p)
        ]
        values = np.array([[float(f(mp.mpf(2))) for f in row] for row in exact])
        step = mp.mpf(10) ** -20
        slopes = np.array(
            [[float((f(2 + step) - f(2 - step)) / step / 2) for f in row] for row in exact]
        )
    for x64, tolerance in ((False, 2e-4), (True, 1e-9)):
        with jax.enable_x64(x64):
            found = jax.jit(lambda a: (tails(a), jax.jacrev(tails)(a)))(2.0)
        close(found, (values, slopes), tolerance)


def test_every_rule_for_a_tail_has_a_case():
    tested = {cls for make, *_ in CASES.values() for cls in type(make(2.0)).__mro__}
    assert set(TAILS) - set(TRUNCATED) <= tested


@pytest.mark.slow
def test_a_tail_has_second_derivatives(x64):
    found = jax.grad(jax.grad(lambda df: log_tail(dist.StudentT(df), jnp.asarray(1.5), -1)))(3.0)
    with mp.workdps(50):
        close(found, float(mp.diff(lambda df: mp.log(student_above(df, mp.mpf(1.5))), 3, 2)), 1e-9)


COUNTS = {
    "Poisson": (dist.Poisson, stats.poisson),
    "Binomial": (lambda a: dist.Binomial(20, a / 10), lambda a: stats.binom(20, a / 10)),
    "NegativeBinomial": (
        lambda a: dist.NegativeBinomial2(4.0, a),
        lambda a: stats.nbinom(a, a / (a + 4)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("ends", [(1, None), (None, 4), (2, 6)])
@pytest.mark.parametrize("name", COUNTS)
def test_truncated_counts_include_their_ends(name, ends):
    (make, frozen), (low, high), k = COUNTS[name], ends, np.arange(9)

    def model(a, k):
        pp.sample("k", dist.TruncatedDistribution(make(a), low=low, high=high), obs=k)

    def scores(a):
        return pp.log_density(model, pointwise=True)({}, a, k)["k"]

    def exact(a):
        kept = frozen(a).cdf(high or np.inf) - frozen(a).cdf((low or 0) - 1)
        return frozen(a).logpmf(k) - np.log(kept)

    inside = (k >= (low or 0)) & (k <= (high or 9))
    found, slopes = jax.jit(lambda a: jax.jvp(scores, (a,), (1.0,)))(3.0)
    close(found, np.where(inside, exact(3.0), -np.inf), 1e-4)
    close(slopes[inside], (exact(3 + 1e-5) - exact(3 - 1e-5))[inside] / 2e-5, 1e-4)


def test_a_count_outside_its_truncation_and_a_base_with_no_cdf_are_named():
    with model_error("'k'", "outside its support"):
        pp.check(lambda: pp.sample("k", pp.Truncated(dist.Poisson(2.0), 1), obs=[0, 1]))()
    with model_error("VonMises cannot be truncated", "test_tails.py"):
        pp.check(lambda: pp.sample("x", dist.TruncatedDistribution(dist.VonMises(0, 1), 0.0)))()


@pytest.mark.slow
def test_a_truncated_count_is_summed_out():
    def model():
        k = pp.sample("k", pp.Truncated(dist.Poisson(3.0), 1, 5))
        pp.sample("y", dist.Normal(k), obs=2.5)

    k = np.arange(1, 6)
    expected = np.average(stats.norm.pdf(2.5, k), weights=stats.poisson.pmf(k, 3))
    close(pp.log_density(pp.marginalize(model))({}), np.log(expected))


@pytest.mark.slow
def test_the_degrees_of_freedom_of_a_truncated_student_are_fitted():
    y = stats.t.rvs(3, size=300, random_state=0)
    y = y[y > 0.5]

    def model():
        df = pp.sample("df", dist.LogNormal(1.0, 0.5))
        pp.sample("y", dist.TruncatedDistribution(dist.StudentT(df), low=0.5), obs=y)

    df = np.exp(np.linspace(-2, 4, 2000))
    heights = stats.t.logpdf(y[:, None], df).sum(0) + stats.norm.logpdf(np.log(df), 1, 0.5)
    right, untruncated = (
        df @ special.softmax(heights - count * stats.t.logsf(0.5, df)) for count in (len(y), 0)
    )
    draws = inference.mcmc(model)(KEY).samples["df"]
    assert z_chains(draws, right) < MAX_Z < z_chains(draws, untruncated)


def inflated(weights, *components):
    mixing = dist.Categorical(jnp.asarray(weights))
    return dist.MixtureGeneral(mixing, list(components), support=constraints.real)


@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [
        (
            lambda a: inflated([0.3, 0.7], dist.Delta(0.0), dist.Exponential(a)),
            [0.0, 1.0],
            [0.3, 0.7 * stats.expon.pdf(1, scale=0.5)],
        ),
        (
            lambda a: inflated(
                [0.1, 0.2, 0.7], dist.Delta(0.0), dist.Delta(1.0), dist.Beta(1 / a, a)
            ),
            [0.0, 1.0, 0.5],
            [0.1, 0.2, 0.7 * stats.beta.pdf(0.5, 0.5, 2)],
        ),
        (
            lambda a: inflated([0.3, 0.7], dist.Delta(0), dist.Poisson(a)),
            [0, 1],
            [0.3 + 0.7 * np.exp(-2), 1.4 * np.exp(-2)],
        ),
        (
            lambda a: inflated(
                [0.5, 0.5], inflated([0.4, 0.6], dist.Delta(0.0), dist.Normal(a)), dist.Normal()
            ),
            [0.0, 1.0],
            [0.2, 0.8 * stats.norm.pdf(1)],
        ),
        (
            lambda a: inflated([0.5, 0.5], dist.Poisson(a), dist.Normal()),
            [1.0, 0.5],
            [np.exp(-2), 0.5 * stats.norm.pdf(0.5)],
        ),
    ],
)
def test_a_point_mass_is_not_added_to_a_density(make, x, expected):
    def scores(a):
        return pp.trace(lambda: pp.sample("x", make(a), obs=x))(KEY).log_probs["x"]

    close(scores(2.0), np.log(expected))
    assert np.isfinite(jax.jit(jax.jacrev(scores))(2.0)).all()


def test_a_latent_may_not_choose_between_a_mass_and_a_density():
    def model(is_zero):
        rate = pp.sample("rate", dist.Exponential())
        jax.lax.cond(
            pp.sample("is_zero", dist.Bernoulli(0.3), obs=is_zero),
            lambda: pp.sample("y", dist.Delta(0.0), obs=0.0),
            lambda: pp.sample("y", dist.Exponential(rate), obs=0.0),
        )

    assert pp.unconstrain(model)(1).size == 1
    with model_error("'y'", "'is_zero'", "MixtureGeneral"):
        inference.mcmc(model)(KEY, None)


def test_a_truncated_count_can_be_zero_inflated_and_a_density_cannot():
    def model(base):
        pp.sample("y", dist.ZeroInflatedDistribution(base(), gate=0.3), obs=np.array([0, 2]))

    found = pp.log_density(model, pointwise=True)({}, lambda: pp.Truncated(dist.Poisson(2.0), 1))
    close(found["y"], np.log([0.3, 0.7 * 2 / np.expm1(2)]))
    with model_error("MixtureGeneral"):
        pp.check(model)(lambda: dist.Gamma(2.0))


@pytest.mark.parametrize("ends", [(5, 2), (2.2, 2.8)])
def test_a_truncation_that_leaves_no_value_is_refused(ends):
    with model_error("leaves no value"):
        pp.Truncated(dist.Poisson(2.0), *ends)
