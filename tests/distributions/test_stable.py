"""Each stable log density against high-precision arithmetic, beside the fault in NumPyro's."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_independent
from numpyro.distributions import transforms
from scipy import stats

import probprim as pp
from probprim.distributions.stable import LOG_DENSITIES

mp.mp.dps = 250
HALF_CORRELATED = np.array([[1.0, 0.5], [0.5, 1.0]])


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def binomial(n, k, p):
    return mp.binomial(n, k) * p**k * (1 - p) ** (n - k)


def poisson(k, rate):
    return mp.exp(k * mp.log(rate) - rate - mp.loggamma(k + 1))


def negative_binomial(k, r, p):
    return mp.binomial(k + r - 1, k) * p**r * (1 - p) ** k


def student(x, df):
    return (
        mp.gamma((df + 1) / 2)
        / mp.gamma(df / 2)
        / mp.sqrt(df * mp.pi)
        * (1 + x**2 / df) ** (-(df + 1) / 2)
    )


def beta(x, a, b):
    return mp.mpf(x) ** (a - 1) * (1 - mp.mpf(x)) ** (b - 1) / mp.beta(a, b)


def halves():
    return dist.Categorical(jnp.ones(2) / 2)


# A distribution of one parameter, that parameter, a value, and the exact density.
CASES = [
    (lambda a: dist.Bernoulli(logits=a), 0.0, 1, sigmoid),
    (dist.Bernoulli, 0.0, 1, lambda a: a),
    (lambda a: dist.Categorical(jnp.array([1 - a, a])), 0.0, 0, lambda a: 1 - a),
    (lambda a: dist.Gamma(1.0, a), 2.0, 0.0, lambda a: a),
    (lambda a: dist.Binomial(10, logits=a), 0.0, 3, lambda a: binomial(10, 3, sigmoid(a))),
    (
        lambda a: dist.Binomial(4_000_000, logits=a),
        0.0,
        2_001_000,
        lambda a: binomial(4_000_000, 2_001_000, sigmoid(a)),
    ),
    (lambda a: dist.Binomial(4_000_000, a), 0.0005, 2000, lambda a: binomial(4_000_000, 2000, a)),
    (
        lambda a: dist.Multinomial(4_000_000, jnp.array([a, 1 - a])),
        0.25,
        [1_000_500, 2_999_500],
        lambda a: binomial(4_000_000, 1_000_500, a),
    ),
    (dist.Poisson, 1e7, 10_000_000, lambda a: poisson(10**7, a)),
    (lambda a: dist.ZeroInflatedPoisson(0.5, a), 1e7, 10_000_000, lambda a: poisson(10**7, a) / 2),
    (
        lambda a: dist.NegativeBinomial2(a, 1e8),
        5.0,
        3,
        lambda a: negative_binomial(3, 10**8, 1e8 / (1e8 + a)),
    ),
    (
        lambda a: dist.GammaPoisson(1e8, a),
        2e7,
        3,
        lambda a: negative_binomial(3, 10**8, a / (1 + a)),
    ),
    (
        lambda a: dist.NegativeBinomialProbs(1e7, a),
        0.5,
        10**7,
        lambda a: negative_binomial(10**7, 10**7, 1 - a),
    ),
    (lambda a: dist.StudentT(1e8, a), 0.0, 1.0, lambda a: student(1 - a, mp.mpf(10**8))),
    (
        lambda a: dist.OrderedLogistic(a, jnp.array([-1.0, 1.0])),
        -20.0,
        1,
        lambda a: sigmoid(1 - a) - sigmoid(-1 - a),
    ),
    (
        lambda a: dist.TruncatedNormal(a, low=12.0, high=13.0),
        0.0,
        12.1,
        lambda a: mp.npdf(12.1 - a) / (mp.ncdf(13 - a) - mp.ncdf(12 - a)),
    ),
    (
        lambda a: dist.TruncatedNormal(0.0, a, low=0.0, high=np.inf),
        2.0,
        1.0,
        lambda a: 2 * mp.npdf(1, 0, a),
    ),
    (
        lambda a: dist.TruncatedNormal(a, low=15.0),
        0.0,
        15.1,
        lambda a: mp.npdf(15.1 - a) / mp.ncdf(a - 15),
    ),
    (
        lambda a: dist.TruncatedNormal(a, high=-15.0),
        0.0,
        -15.1,
        lambda a: mp.npdf(15.1 + a) / mp.ncdf(-15 - a),
    ),
    (
        lambda a: dist.RightCensoredDistribution(dist.Normal(a), True),
        0.0,
        10.0,
        lambda a: mp.ncdf(a - 10),
    ),
    (
        lambda a: dist.RightCensoredDistribution(dist.Weibull(a, 2.0), True),
        1.0,
        10.0,
        lambda a: mp.exp(-100 / a**2),
    ),
    (
        lambda a: dist.LeftCensoredDistribution(dist.Normal(a), True),
        0.0,
        -20.0,
        lambda a: mp.ncdf(-20 - a),
    ),
    (
        lambda a: dist.MixtureGeneral(halves(), [dist.Uniform(0, 1), dist.Uniform(2, a)]),
        3.0,
        2.5,
        lambda a: 0.5 / (a - 2),
    ),
    (
        lambda a: dist.MixtureSameFamily(halves(), dist.Poisson(jnp.array([1.0, a]))),
        1e7,
        10**7,
        lambda a: poisson(10**7, a) / 2,
    ),
    (lambda a: dist.Gamma(1e6, a), 1e6, 1.0, lambda a: poisson(10**6, a) * 10**6),
    (lambda a: dist.InverseGamma(1e6, a), 1e6, 1.0, lambda a: poisson(10**6, a) * 10**6),
    (lambda a: dist.Beta(a, 3e6), 1e6, 0.25, lambda a: beta(0.25, a, 3 * 10**6)),
    (
        lambda a: dist.Dirichlet(jnp.array([a, 3e6])),
        1e6,
        [0.25, 0.75],
        lambda a: beta(0.25, a, 3 * 10**6),
    ),
    (
        lambda a: dist.IntervalCensoredDistribution(dist.Normal(a), False, False),
        0.0,
        [8.0, 9.0],
        lambda a: mp.ncdf(9 - a) - mp.ncdf(8 - a),
    ),
    (
        lambda a: dist.IntervalCensoredDistribution(dist.Weibull(a, 2.0), False, True),
        1.0,
        [10.0, np.inf],
        lambda a: mp.exp(-100 / a**2),
    ),
    (
        lambda a: dist.GaussianCopula(dist.LogNormal(jnp.array([a, 0.0])), HALF_CORRELATED),
        -15.0,
        [1.0, 1.0],
        lambda a: mp.npdf(0) * mp.npdf(-a, 0, mp.sqrt(0.75)),
    ),
    (
        lambda a: dist.ProjectedNormal(jnp.array([a, 0.0])),
        15.0,
        [-1.0, 0.0],
        lambda a: mp.npdf(0) * (mp.npdf(a) - a * mp.ncdf(-a)),
    ),
]


def urn(k, n, a, b):
    return mp.binomial(n, k) * mp.beta(a + k, b + n - k) / mp.beta(a, b)


def von_mises(x, kappa):
    return mp.exp(kappa * mp.cos(x)) / (2 * mp.pi * mp.besseli(0, kappa))


NEAR = float(np.float32(1e-4))
CASES += [
    (
        lambda a: dist.TransformedDistribution(
            dist.Poisson(a), dist.transforms.AffineTransform(0.0, 2.0)
        ),
        3.0,
        2.0,
        lambda a: a * mp.exp(-a),
    ),
    (lambda a: dist.BetaBinomial(a, 3.0, 10**6), 2.0, 400_000, lambda a: urn(400_000, 10**6, a, 3)),
    (lambda a: dist.BetaBinomial(a, 3e6, 10), 2e6, 4, lambda a: urn(4, 10, a, 3 * 10**6)),
    (
        lambda a: dist.DirichletMultinomial(jnp.array([a, 3.0]), 10**6),
        2.0,
        [400_000, 600_000],
        lambda a: urn(400_000, 10**6, a, 3),
    ),
    (
        lambda a: dist.BetaNegativeBinomial(a, 3.0, 600_000),
        2.0,
        400_000,
        lambda a: urn(400_000, 10**6, a, 3) * 3 / 5,
    ),
    (
        lambda a: dist.NegativeBinomialLogits(1e7, a),
        0.0,
        10**7,
        lambda a: negative_binomial(10**7, 10**7, sigmoid(-a)),
    ),
    (
        lambda a: dist.Multinomial(4_000_000, logits=jnp.array([a, 0.0])),
        0.0,
        [2_001_000, 1_999_000],
        lambda a: binomial(4_000_000, 2_001_000, sigmoid(a)),
    ),
    (lambda a: dist.VonMises(a, 1e8), 0.0, NEAR, lambda a: von_mises(NEAR - a, 10**8)),
    (
        lambda a: dist.SineBivariateVonMises(a, 0.0, 1e8, 2.0, 0.0),
        0.0,
        [NEAR, 0.5],
        lambda a: von_mises(NEAR - a, 10**8) * von_mises(0.5, 2),
    ),
    (
        lambda a: dist.SineSkewed(dist.VonMises(jnp.array([a]), 1e8).to_event(), jnp.array([0.5])),
        0.0,
        [NEAR],
        lambda a: von_mises(NEAR - a, 10**8) * (1 + mp.sin(NEAR - a) / 2),
    ),
]
if hasattr(dist, "TruncatedGamma"):
    CASES += [
        (
            lambda a, low=low, high=high: dist.TruncatedGamma(a, low=low, high=high),
            shape,
            x,
            lambda a, x=x, ends=(low or 0, high or mp.inf): (
                mp.mpf(x) ** (a - 1) * mp.exp(-x) / mp.gammainc(a, *ends)
            ),
        )
        for shape, low, high, x in [
            (2.5, 200, None, 201),
            (200.0, None, 2, 2),
            (2.5, 200, 202, 201),
        ]
    ]
if hasattr(dist, "HurdlePoisson"):
    CASES.append(
        (lambda a: dist.HurdlePoisson(0.5, a), 1e7, 10**7, lambda a: poisson(10**7, a) / 2)
    )


def density(d, value):
    return pp.log_density(lambda: pp.sample("x", d, obs=value))({})


def agrees(score, parameter, exact):
    with mp.workdps(250):
        at = mp.mpf(float(jnp.asarray(parameter)))
        expected = float(mp.log(exact(at)))
        slope = float(mp.diff(lambda a: mp.log(exact(a)), at)) if np.isfinite(expected) else None
    found, gradient = jax.jit(jax.value_and_grad(score))(parameter)
    tolerance = 1e-7 if found.dtype == np.float64 else 2e-3
    if slope is None:
        return found == expected
    # A gradient is as good as the parameter's own rounding allows.
    step = float(
        np.spacing(np.abs(np.asarray(jnp.asarray(parameter))))
        + jnp.finfo(found.dtype).eps * (parameter == 0) * 16
    )
    rounding = 4 * step * abs(float(mp.diff(lambda a: mp.log(exact(a)), at, 2)))
    return (
        abs(found - expected) < tolerance
        and abs(gradient - slope) <= tolerance * max(1, abs(slope)) + rounding
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case[0](case[1])).__name__)
def test_a_stable_density_is_right_and_needed(case):
    make, parameter, value, exact = case
    for x64 in (False, True):
        with jax.enable_x64(x64):
            assert agrees(lambda a: density(make(a), value), parameter, exact)

    def numpyros(a):
        with dist.distribution.validation_enabled(False):
            return make(a).log_prob(jnp.asarray(value)).sum()

    try:
        is_mended = agrees(numpyros, parameter, exact)
    except (ValueError, AssertionError):
        is_mended = False
    if is_mended:
        assert not numpyro.__version__.startswith("0.21."), (
            "No supported NumPyro needs this density."
        )
        pytest.skip("This NumPyro is right. Our density can go once the older ones are dropped.")


def test_every_stable_density_has_a_case():
    tested = [type(make(parameter)) for make, parameter, *_ in CASES]
    covered = {next(cls for cls in one.__mro__ if cls in LOG_DENSITIES) for one in tested}
    assert covered == set(LOG_DENSITIES)


@pytest.mark.parametrize(
    ("d", "value", "expected"),
    [
        (dist.Exponential(1.0), 0.0, 0.0),
        (dist.Beta(1.0, 4.0), 0.0, np.log(4)),
        (dist.Beta(2.0, 4.0), 1.0, -np.inf),
        (dist.Gamma(1.0, 2.0), 0.0, np.log(2)),
        (dist.Gamma(2.0), 0.0, -np.inf),
        (dist.LogNormal(), 0.0, -np.inf),
        (dist.InverseGamma(2.0), 0.0, -np.inf),
        (dist.HalfNormal(), 0.0, stats.halfnorm.logpdf(0)),
        (dist.Uniform(0, 2), 2.0, -np.log(2)),
        (dist.Poisson(0.0), 0, 0.0),
        (dist.Poisson(0.0), 1, -np.inf),
        (dist.Binomial(3, 1.0), 3, 0.0),
        (dist.Binomial(0, logits=0.3), 0, 0.0),
        (dist.Binomial(3, logits=-200.0), 1, np.log(3) - 200),
        (dist.Bernoulli(1.0), 1, 0.0),
    ],
)
def test_the_edge_of_a_support(d, value, expected):
    close(density(d, value), expected)


@pytest.mark.parametrize(
    ("make", "parameter", "value"),
    [
        (dist.Gamma, -0.5, 1.0),
        (lambda a: dist.Normal(0, a), -1.0, 1.0),
        (dist.Categorical, [1.0, 2.0, 3.0], 1),
    ],
)
def test_an_invalid_traced_parameter_never_gives_a_finite_density(make, parameter, value):
    assert jax.jit(lambda a: density(make(a), value))(jnp.array(parameter)) == -np.inf


def total_mass(d):
    target = pp.unconstrain(lambda: pp.sample("x", d))()
    grid = jnp.linspace(-25, 25, 20_001)
    return np.exp(jax.vmap(target.log_density)(grid[:, None])).sum() * 50 / 20_000, target


@pytest.mark.parametrize(
    ("d", "at_zero"),
    [
        (dist.TruncatedNormal(low=0.0, high=np.inf), 1.0),
        (dist.TruncatedNormal(low=-np.inf, high=2.0), 1.0),
        (dist.TruncatedNormal(low=-np.inf, high=np.inf), 0.0),
        (dist.TruncatedCauchy(low=1.0, high=2.0), 1.5),
        (
            dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(5.0, 1.0)),
            6.0,
        ),
        (
            dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(5.0, -2.0)),
            4.0,
        ),
        (
            dist.TransformedDistribution(
                dist.Normal(), [transforms.ExpTransform(), transforms.AffineTransform(2.0, 1.0)]
            ),
            3.0,
        ),
    ],
)
def test_a_bijection_covers_the_true_support(d, at_zero, x64):
    mass, target = total_mass(d)
    close(mass, 1.0, 1e-3)
    close(target.constrain([0.0])["x"], at_zero)
    close(target.unconstrain(target.constrain([0.7])), [0.7])


def test_a_shifted_exponential_has_no_mass_below_its_shift():
    shifted = dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(5.0, 1.0))
    assert density(shifted, 4.0) == -np.inf
    close(density(shifted, 6.0), -1.0)


@pytest.mark.slow
def test_a_multinomial_with_an_array_of_traced_counts():
    probs = np.array([0.2, 0.8])

    def model(n):
        return pp.sample("k", dist.Multinomial(n, probs), sample_shape=2000)

    run = jax.jit(pp.trace(model))(KEY, jnp.array([3, 50]))
    assert (run.output.sum(-1) == np.array([3, 50])).all()
    assert z_independent(run.output[..., 0], [0.6, 10]) < MAX_Z
    close(run.log_probs["k"], stats.binom.logpmf(run.output[..., 0], [3, 50], 0.2), 1e-4)
