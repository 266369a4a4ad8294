"""Every distribution class of NumPyro works everywhere, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_independent, z_of_ranks
from numpyro.distributions import constraints, transforms
from scipy import integrate, sparse, special, stats

import probprim as pp

V, P = np.array([1.5, 2.0, 3.0]), np.array([0.2, 0.3, 0.5])
S = np.eye(3) * 0.7 + 0.3
L, RING = np.linalg.cholesky(S), 1 - np.eye(3)


def drift(x, t):
    return -x, 1.0


# By class, its arguments for a positive number `a`.
ARGUMENTS = {
    "AsymmetricLaplace": lambda a: (0.5, a, 2.0),
    "AsymmetricLaplaceQuantile": lambda a: (0.5, a, 0.3),
    "BernoulliLogits GeometricLogits": lambda a: (a,),
    "BernoulliProbs GeometricProbs": lambda a: (a / 5,),
    "Beta Gamma GammaPoisson Gompertz InverseGamma Kumaraswamy NegativeBinomial2": lambda a: (
        a,
        2.0,
    ),
    "Cauchy Gumbel Laplace Levy LogNormal Logistic Normal SoftLaplace VonMises": lambda a: (0.5, a),
    "Pareto Weibull RelaxedBernoulliLogits NegativeBinomialLogits": lambda a: (2.0, a),
    "Chi2 Delta Exponential HalfCauchy HalfNormal Poisson": lambda a: (a,),
    "BetaBinomial BetaNegativeBinomial": lambda a: (a, 4.0, 7),
    "BetaProportion HurdlePoisson ZeroInflatedPoisson": lambda a: (0.3, a),
    "BinomialLogits": lambda a: (a, 7),
    "BinomialProbs": lambda a: (a / 5, 7),
    "CAR": lambda a: (V, 0.5, a, RING),
    "CategoricalLogits Dirichlet ProjectedNormal": lambda a: (a * V,),
    "CategoricalProbs": lambda a: (jax.nn.softmax(a * P),),
    "CirculantNormal": lambda a: (V, a * S[0]),
    "Dagum StudentT": lambda a: (3.0, 1.5, a),
    "DirichletMultinomial MultinomialLogits": lambda a: (a * V, 7),
    "MultinomialProbs": lambda a: (jax.nn.softmax(a * P), 7),
    "DiscreteUniform": lambda a: (2, 7),
    "DoublyTruncatedPowerLaw": lambda a: (-a, 1.0, 5.0),
    "EulerMaruyama": lambda a: (V, drift, dist.Normal(0.0, a)),
    "ExpandedDistribution": lambda a: (dist.Gamma(a), (2,)),
    "FoldedDistribution": lambda a: (dist.Normal(0.5, a),),
    "GaussianCopula": lambda a: (dist.Normal(V, a), S),
    "GaussianCopulaBeta": lambda a: (V, V, np.eye(3) + a / 10 * RING),
    "GaussianRandomWalk": lambda a: (a, 3),
    "GaussianStateSpace": lambda a: (2, S / 2, a * S),
    "HurdleGamma HurdleLogNormal": lambda a: (0.3, a, 2.0),
    "HurdleLogits HurdleProbs ZeroInflatedLogits ZeroInflatedProbs": lambda a: (
        dist.Poisson(a),
        0.3,
    ),
    "ImproperUniform": lambda a: (constraints.greater_than(a), (), ()),
    "Independent": lambda a: (dist.Gamma(a * V), 1),
    "IntervalCensoredDistribution": lambda a: (dist.Normal(0.0, a), False, False),
    "InverseWishart InverseWishartCholesky Wishart WishartCholesky": lambda a: (8.0, a * S),
    "LKJ LKJCholesky": lambda a: (3, a),
    "LeftCensoredDistribution RightCensoredDistribution": lambda a: (dist.Normal(0.0, a), False),
    "LeftTruncatedDistribution RightTruncatedDistribution": lambda a: (dist.Normal(0.0, a), 0.5),
    "LeftTruncatedGamma RightTruncatedGamma": lambda a: (dist.Gamma(2.0, a), 0.5),
    "TwoSidedTruncatedDistribution": lambda a: (dist.Laplace(0.0, a), 0.5, 2.0),
    "TwoSidedTruncatedGamma": lambda a: (dist.Gamma(2.0, a), 0.5, 2.0),
    "LogUniform Uniform": lambda a: (0.5, a),
    "LowRankMultivariateNormal": lambda a: (V, L[:, :1], a * V),
    "LowerTruncatedPowerLaw": lambda a: (-1 - a, 1.0),
    "MaskedDistribution": lambda a: (dist.Gamma(a * V), np.array([True, False, True])),
    "MatrixNormal": lambda a: (S, a * L, L),
    "MixtureGeneral": lambda a: (
        dist.Categorical(P),
        [dist.Normal(0.0, a), dist.Cauchy(), dist.Laplace()],
    ),
    "MixtureSameFamily": lambda a: (dist.Categorical(P), dist.Gamma(a * V)),
    "MultivariateNormal": lambda a: (V, a * S),
    "MultivariateStudentT": lambda a: (4.0, V, a * L),
    "NegativeBinomialProbs": lambda a: (a, 0.6),
    "OrderedLogistic": lambda a: (a, V),
    "SineBivariateVonMises": lambda a: (0.0, 0.5, a, 2.0, 0.5),
    "SineSkewed": lambda a: (dist.VonMises(np.zeros(1), a).to_event(), np.array([0.3])),
    "TransformedDistribution": lambda a: (dist.Gamma(a), transforms.AffineTransform(1.0, 2.0)),
    "TruncatedPolyaGamma": lambda a: (),
    "Unit": lambda a: (a,),
    "ZeroSumNormal": lambda a: (a, (3,)),
}


def all_classes(cls=dist.Distribution):
    for child in cls.__subclasses__():
        if child.__module__.startswith("numpyro.distributions") and child.__name__[0] != "_":
            yield child
        yield from all_classes(child)


BY_NAME = {name: arguments for names, arguments in ARGUMENTS.items() for name in names.split()}
MAKERS = {cls.__name__: lambda a, c=cls: c(*BY_NAME[c.__name__](a)) for cls in all_classes()}
MAKERS["sparse CAR"] = lambda a: dist.CAR(V, 0.5, a, sparse.csr_matrix(RING), is_sparse=True)
if hasattr(dist, "HurdleNegativeBinomial2"):
    MAKERS["HurdleNegativeBinomial2"] = lambda a: dist.HurdleNegativeBinomial2(0.3, a, 2.0)

# Those that cannot be simulated, and a value to score instead.
NO_DRAWS = {
    "GaussianCopulaBeta": [0.2, 0.5, 0.6],
    "ImproperUniform": 4.0,
}
NO_COORDINATES = {"ProjectedNormal", "Delta", "HurdleGamma", "HurdleLogNormal"}


@pytest.mark.parametrize("name", sorted(MAKERS))
def test_a_distribution_works_or_is_refused_by_name(name):
    def model(a):
        return jax.vmap(lambda one: pp.sample("x", MAKERS[name](one)))(a)

    def numpyros(a, x):
        return jax.vmap(lambda one, value: MAKERS[name](one).log_prob(value))(a, x).sum()

    def uses(a):
        if name in NO_DRAWS:
            with pytest.raises(pp.ModelError, match="'x'"):
                pp.trace(model)(KEY, a)
            x = jnp.array([NO_DRAWS[name]] * 2)
        else:
            x = pp.trace(model)(KEY, a).output
            if name == "IntervalCensoredDistribution":  # A drawn interval has no width.
                x += jnp.array([0.0, 1.0])
        ours = jax.value_and_grad(lambda a: pp.log_density(model)({"x": x}, a))(a)
        pairs = [(ours, jax.value_and_grad(numpyros)(a, x))]
        if x.dtype.kind == "i" or name in NO_COORDINATES:
            with pytest.raises(pp.ModelError, match="'x'"):
                pp.unconstrain(model)(a)
            return pairs, 0.0
        target = pp.unconstrain(model)(a)
        point = jnp.linspace(-0.5, 0.7, target.size)
        radii = point if target.angles else None  # An angle does not say how far out its point is.
        pairs.append((target.unconstrain(target.constrain(point), fill=radii), point))
        return pairs, jax.grad(target.log_density)(point)

    pairs, gradient = jax.jit(uses)(np.array([1.5, 2.5]))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((pairs, gradient)))
    for found, expected in pairs:
        close(found, expected, 1e-3)


SCIPY = {
    "AsymmetricLaplace": lambda a: stats.laplace_asymmetric(2.0, 0.5, a),
    "BernoulliLogits": lambda a: stats.bernoulli(1 / (1 + np.exp(-a))),
    "BernoulliProbs": lambda a: stats.bernoulli(a / 5),
    "Beta": lambda a: stats.beta(a, 2),
    "BetaBinomial": lambda a: stats.betabinom(7, a, 4),
    "BetaProportion": lambda a: stats.beta(0.3 * a, 0.7 * a),
    "BinomialLogits": lambda a: stats.binom(7, 1 / (1 + np.exp(-a))),
    "BinomialProbs": lambda a: stats.binom(7, a / 5),
    "Cauchy": lambda a: stats.cauchy(0.5, a),
    "Chi2": stats.chi2,
    "Dagum": lambda a: stats.burr(1.5, 3.0, scale=a),
    "DoublyTruncatedPowerLaw": lambda a: stats.truncpareto(a - 1, 5),
    "Exponential": lambda a: stats.expon(scale=1 / a),
    "FoldedDistribution": lambda a: stats.foldnorm(0.5 / a, scale=a),
    "Gamma": lambda a: stats.gamma(a, scale=0.5),
    "GammaPoisson": lambda a: stats.nbinom(a, 2 / 3),
    "GeometricLogits": lambda a: stats.geom(1 / (1 + np.exp(-a)), loc=-1),
    "GeometricProbs": lambda a: stats.geom(a / 5, loc=-1),
    "Gompertz": lambda a: stats.gompertz(a, scale=0.5),
    "Gumbel": lambda a: stats.gumbel_r(0.5, a),
    "HalfCauchy": lambda a: stats.halfcauchy(scale=a),
    "HalfNormal": lambda a: stats.halfnorm(scale=a),
    "InverseGamma": lambda a: stats.invgamma(a, scale=2),
    "Laplace": lambda a: stats.laplace(0.5, a),
    "LeftTruncatedDistribution": lambda a: stats.truncnorm(0.5 / a, np.inf, scale=a),
    "Levy": lambda a: stats.levy(0.5, a),
    "LogNormal": lambda a: stats.lognorm(a, scale=np.exp(0.5)),
    "LogUniform": lambda a: stats.loguniform(0.5, a),
    "Logistic": lambda a: stats.logistic(0.5, a),
    "LowerTruncatedPowerLaw": stats.pareto,
    "NegativeBinomial2": lambda a: stats.nbinom(2, 2 / (2 + a)),
    "NegativeBinomialLogits": lambda a: stats.nbinom(2, 1 / (1 + np.exp(a))),
    "NegativeBinomialProbs": lambda a: stats.nbinom(a, 0.4),
    "Normal": lambda a: stats.norm(0.5, a),
    "Pareto": lambda a: stats.pareto(a, scale=2),
    "Poisson": stats.poisson,
    "RightTruncatedDistribution": lambda a: stats.truncnorm(-np.inf, 0.5 / a, scale=a),
    "SoftLaplace": lambda a: stats.hypsecant(0.5, a),
    "StudentT": lambda a: stats.t(3, 1.5, a),
    "TransformedDistribution": lambda a: stats.gamma(a, 1, 2),
    "Uniform": lambda a: stats.uniform(0.5, a - 0.5),
    "Weibull": lambda a: stats.weibull_min(a, scale=2),
}


@pytest.mark.parametrize("name", SCIPY)
def test_values_and_gradients_match_scipy_in_the_bulk_the_tails_and_outside(name):
    a, reference = 2.5, SCIPY[name](2.5)
    low, high = reference.support()
    x = [*reference.ppf([1e-9, 1e-4, 0.3, 0.6, 1 - 1e-4, 1 - 1e-9]), low - 1, high + 1]
    x = np.array([one for one in x if np.isfinite(one)], np.float32).astype(float)
    x = x[(x != low) & (x != high)] if hasattr(reference, "pdf") else x

    def exact(a):
        frozen = SCIPY[name](a)
        return frozen.logpdf(x) if hasattr(frozen, "pdf") else frozen.logpmf(x)

    def scores(a):
        return pp.trace(lambda: pp.sample("x", MAKERS[name](a), obs=x))(KEY).log_probs["x"]

    inside = np.isfinite(exact(a)) & np.isfinite(exact(a - 1e-5))
    slope = (exact(a + 1e-5)[inside] - exact(a - 1e-5)[inside]) / 2e-5
    for x64, tolerance in ((False, 2e-4), (True, 1e-6)):
        with jax.enable_x64(x64):
            found, gradient = jax.jit(lambda a: jax.jvp(scores, (a,), (1.0,)))(a)
        close(found, exact(a), tolerance)
        close(np.asarray(gradient)[inside], slope, tolerance)


def random_walk_covariance(a):
    return a**2 * np.minimum.outer(np.arange(1, 4), np.arange(1, 4))


JOINT = {
    "CAR": lambda a: stats.multivariate_normal(V, np.linalg.inv(a * (2 * np.eye(3) - 0.5 * RING))),
    "CirculantNormal": lambda a: stats.multivariate_normal(V, a * S),
    "Dirichlet": lambda a: stats.dirichlet(a * V),
    "GaussianCopula": lambda a: stats.multivariate_normal(V, a**2 * S),
    "GaussianRandomWalk": lambda a: stats.multivariate_normal(cov=random_walk_covariance(a)),
    "InverseWishart": lambda a: stats.invwishart(8, a * S),
    "LowRankMultivariateNormal": lambda a: stats.multivariate_normal(
        V, L[:, :1] * L[:, 0] + np.diag(a * V)
    ),
    "MatrixNormal": lambda a: stats.matrix_normal(S, a**2 * S, S),
    "MultinomialLogits": lambda a: stats.multinomial(7, special.softmax(a * V)),
    "MultinomialProbs": lambda a: stats.multinomial(7, special.softmax(a * P)),
    "MultivariateNormal": lambda a: stats.multivariate_normal(V, a * S),
    "MultivariateStudentT": lambda a: stats.multivariate_t(V, a**2 * S, 4),
    "VonMises": lambda a: stats.vonmises(a, 0.5),
    "Wishart": lambda a: stats.wishart(8, a * S),
}


@pytest.mark.parametrize("name", JOINT)
def test_multivariate_values_and_gradients_match_scipy(name):
    # Draws made with another parameter lie in the tails.
    draws = [np.squeeze(JOINT[name](a).rvs(random_state=0)) for a in (2.5, 0.3, 20.0)]

    def exact(a):
        frozen = JOINT[name](a)
        return np.array(
            [(frozen.logpdf if hasattr(frozen, "pdf") else frozen.logpmf)(x) for x in draws]
        )

    def scores(a):
        model = lambda: pp.sample("x", MAKERS[name](a), obs=np.array(draws))  # noqa: E731
        return pp.trace(model)(KEY).log_probs["x"]

    expected = exact(2.5), (exact(2.5 + 1e-5) - exact(2.5 - 1e-5)) / 2e-5
    for x64, tolerance in ((False, 2e-4), (True, 1e-6)):
        with jax.enable_x64(x64):
            close(jax.jit(lambda a: jax.jvp(scores, (a,), (1.0,)))(2.5), expected, tolerance)


def cut(frozen, low, high):
    return lambda x: frozen.logpdf(x) - np.log(frozen.sf(low) - frozen.sf(high))


def gated(gate, frozen, is_hurdle):
    """Zero with probability `gate`. A hurdle's base gives no further zeros."""

    def log_prob(x):
        if hasattr(frozen, "pdf"):
            return np.where(x == 0, np.log(gate), np.log1p(-gate) + frozen.logpdf(x))
        if is_hurdle:
            return np.log(np.where(x == 0, gate, (1 - gate) * frozen.pmf(x) / frozen.sf(0)))
        return np.log(gate * (x == 0) + (1 - gate) * frozen.pmf(x))

    return log_prob


def mixed(*components):
    return lambda x: special.logsumexp([one.logpdf(x) for one in components], 0, P[:, None])


def classes(probs):
    return lambda x: np.log(probs[x.astype(int)])


def of_factor(frozen, powers, constant):
    """The density of a Cholesky factor. Its diagonal, to these powers, is the Jacobian."""
    return lambda x: np.array(
        [frozen(one @ one.T) + np.log(np.diag(one)) @ powers + constant for one in x]
    )


def lkj(a):
    # In three dimensions the partial correlations are independent, and Beta on (-1, 1).
    constant = 2 * special.betaln(a + 0.5, a + 0.5) + special.betaln(a, a) + (6 * a - 1) * np.log(2)
    return lambda x: (a - 1) * np.linalg.slogdet(x)[1] - constant


def chain_of_normals(first, following):
    return lambda x: first(x[:, 0]) + following(x[:, :-1], x[:, 1:]).reshape(len(x), -1).sum(1)


def on_torus(a):
    def kernel(phi, psi):
        return a * np.cos(phi) + 2 * np.cos(psi - 0.5) + 0.5 * np.sin(phi) * np.sin(psi - 0.5)

    grid = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    total = np.exp(kernel(grid[:, None], grid)).mean() * 4 * np.pi**2
    return lambda x: kernel(*x.T) - np.log(total)


def projected(a):
    def along(x):
        ray = lambda r: r**2 * stats.norm.pdf(r * x - a * V).prod()  # noqa: E731
        return np.log(integrate.quad(ray, 0, 30, epsabs=0, epsrel=1e-12)[0])

    return lambda x: np.array([along(one) for one in x])


def polya_gamma(x):
    odd = 2 * np.arange(50)[:, None] + 1
    terms = (-1) ** (odd // 2) * odd * np.exp(-(odd**2) / (8 * x))
    return np.log(terms.sum(0) / np.sqrt(2 * np.pi * x**3))


def beta_copula(a):
    joint, beta = stats.multivariate_normal(cov=np.eye(3) + a / 10 * RING), stats.beta(V, V)

    def log_prob(x):
        z = stats.norm.ppf(beta.cdf(x))
        return joint.logpdf(z) + (beta.logpdf(x) - stats.norm.logpdf(z)).sum(1)

    return log_prob


LINE, HALF_LINE, COUNTS = [-30.0, -0.3, 1.0, 40.0], [1e-6, 0.4, 2.0, 40.0], [0, 1, 3, 40]
UNIT, ROWS = [1e-6, 0.3, 0.6, 1 - 2**-10], [[1e-4, 1.0, 30.0], [2.0, 3.0, 4.0]]
FACTORS = [L, np.linalg.cholesky(0.99 + 0.01 * np.eye(3))]
GATE, norm = special.expit(0.3), stats.norm
# The classes that SciPy lacks: values to try, and the log density, composed from SciPy's.
COMPOSED = {
    "AsymmetricLaplaceQuantile": (
        LINE,
        lambda a: lambda x: np.log(0.21 / a) - (x - 0.5) / a * (0.3 - (x < 0.5)),
    ),
    "BetaNegativeBinomial": (COUNTS, lambda a: stats.betanbinom(7, 4, a).logpmf),
    "CategoricalLogits": ([0, 1, 2], lambda a: classes(special.softmax(a * V))),
    "CategoricalProbs": ([0, 1, 2], lambda a: classes(special.softmax(a * P))),
    "Delta": ([2.5], lambda a: np.zeros_like),
    "DirichletMultinomial": (
        [[7, 0, 0], [2, 2, 3]],
        lambda a: stats.dirichlet_multinomial(a * V, 7).logpmf,
    ),
    "DiscreteUniform": ([1, 2, 7, 8], lambda a: stats.randint(2, 8).logpmf),
    "EulerMaruyama": (
        ROWS,
        lambda a: chain_of_normals(
            norm(0, a).logpdf,
            lambda x, y: norm.logpdf(y, x * (1 - np.diff(V)), np.sqrt(np.diff(V))),
        ),
    ),
    "ExpandedDistribution": ([[1e-6, 40.0]], lambda a: stats.gamma(a).logpdf),
    "GaussianCopulaBeta": ([[1e-4, 0.5, 0.999], [0.2, 0.5, 0.6]], beta_copula),
    "GaussianStateSpace": (
        [ROWS],
        lambda a: chain_of_normals(
            stats.multivariate_normal(cov=a * S).logpdf,
            lambda x, y: np.ravel(stats.multivariate_normal(cov=a * S).logpdf(y - x @ S / 2)),
        ),
    ),
    "HurdleGamma": ([0, *HALF_LINE], lambda a: gated(0.3, stats.gamma(a, scale=0.5), True)),
    "HurdleLogNormal": ([0, *HALF_LINE], lambda a: gated(0.3, stats.lognorm(2, 0, np.e**a), True)),
    "HurdleLogits": (COUNTS, lambda a: gated(GATE, stats.poisson(a), True)),
    "HurdleNegativeBinomial2": (COUNTS, lambda a: gated(0.3, stats.nbinom(2, 2 / (2 + a)), True)),
    "HurdlePoisson HurdleProbs": (COUNTS, lambda a: gated(0.3, stats.poisson(a), True)),
    "ImproperUniform": ([2.0, 3.0, 1e9], lambda a: lambda x: np.where(x > a, 0.0, -np.inf)),
    "Independent": (ROWS, lambda a: lambda x: stats.gamma(a * V).logpdf(x).sum(1)),
    "IntervalCensoredDistribution": (
        [[0.0, 1.0], [20.0, 21.0], [50.0, np.inf]],
        lambda a: lambda x: np.log(norm.sf(x[:, 0] / a) - norm.sf(x[:, 1] / a)),
    ),
    "InverseWishartCholesky": (
        FACTORS,
        lambda a: of_factor(stats.invwishart(8, a * S).logpdf, [3, 2, 1], np.log(8)),
    ),
    "Kumaraswamy": (UNIT, lambda a: lambda x: np.log(2 * a * x ** (a - 1) * (1 - x**a))),
    "LKJ": ([one @ one.T for one in FACTORS], lkj),
    "LKJCholesky": (FACTORS, lambda a: of_factor(lkj(a), [0, 1, 0], 0)),
    "LeftCensoredDistribution RightCensoredDistribution": (LINE, lambda a: norm(0, a).logpdf),
    "LeftTruncatedGamma": ([0.6, 40.0], lambda a: cut(stats.gamma(2, 0, 1 / a), 0.5, np.inf)),
    "MaskedDistribution": (ROWS, lambda a: lambda x: stats.gamma(a * V).logpdf(x) * [1, 0, 1]),
    "MixtureGeneral": (LINE, lambda a: mixed(norm(0, a), stats.cauchy, stats.laplace)),
    "MixtureSameFamily": (HALF_LINE, lambda a: mixed(*map(stats.gamma, a * V))),
    "OrderedLogistic": (
        [0, 1, 2, 3],
        lambda a: classes(np.diff(special.expit(V - a), prepend=0, append=1)),
    ),
    "ProjectedNormal": ([[0.0, 0.6, 0.8], [1.0, 0.0, 0.0], [0.0, -0.6, -0.8]], projected),
    "RelaxedBernoulliLogits": (
        UNIT,
        lambda a: lambda x: stats.logistic(a / 2, 0.5).logpdf(special.logit(x)) - np.log(x - x * x),
    ),
    "RightTruncatedGamma": ([1e-6, 0.4], lambda a: cut(stats.gamma(2, 0, 1 / a), 0, 0.5)),
    "SineBivariateVonMises": ([[0.0, 0.5], [3.0, -2.5]], on_torus),
    "SineSkewed": (
        [[0.3], [-3.0]],
        lambda a: lambda x: np.log(stats.vonmises(a).pdf(x) * (1 + 0.3 * np.sin(x)))[:, 0],
    ),
    "TruncatedPolyaGamma": ([0.01, 0.25, 1.0], lambda a: polya_gamma),
    "TwoSidedTruncatedDistribution": ([0.5, 1.0, 2.0], lambda a: cut(stats.laplace(0, a), 0.5, 2)),
    "TwoSidedTruncatedGamma": ([0.5, 1.0, 2.0], lambda a: cut(stats.gamma(2, 0, 1 / a), 0.5, 2)),
    "Unit": ([[]], lambda a: lambda x: np.full(1, a)),
    "WishartCholesky": (
        FACTORS,
        lambda a: of_factor(stats.wishart(8, a * S).logpdf, [3, 2, 1], np.log(8)),
    ),
    "ZeroInflatedLogits": (COUNTS, lambda a: gated(GATE, stats.poisson(a), False)),
    "ZeroInflatedPoisson ZeroInflatedProbs": (
        COUNTS,
        lambda a: gated(0.3, stats.poisson(a), False),
    ),
    "ZeroSumNormal": (
        [[1.0, -3.0, 2.0], [30.0, 0.0, -30.0]],
        lambda a: lambda x: norm(0, a).logpdf(x).sum(1) - norm(0, a).logpdf(0),
    ),
    "sparse CAR": (ROWS, lambda a: JOINT["CAR"](a).logpdf),
}
COMPOSED = {
    name: case
    for names, case in COMPOSED.items()
    for name in ([names] if names in MAKERS else names.split())
    if name in MAKERS
}


@pytest.mark.parametrize("name", COMPOSED)
def test_values_and_gradients_match_a_density_composed_from_scipys(name):
    x, exact = np.array(COMPOSED[name][0], float), COMPOSED[name][1]

    def scores(a):
        return pp.trace(lambda: pp.sample("x", MAKERS[name](a), obs=x))(KEY).log_probs["x"]

    inside = np.isfinite(exact(2.5)(x))
    slope = (exact(2.5 + 1e-5)(x)[inside] - exact(2.5 - 1e-5)(x)[inside]) / 2e-5
    for x64, tolerance in ((False, 2e-4), (True, 1e-6)):
        with jax.enable_x64(x64):
            found, gradient = jax.jit(lambda a: jax.jvp(scores, (a,), (1.0,)))(2.5)
        close(found, exact(2.5)(x), tolerance)
        close(np.asarray(gradient)[inside], slope, tolerance)


@pytest.mark.parametrize("name", sorted(MAKERS.keys() - NO_DRAWS.keys() - {"Unit", "Delta"}))
def test_draws_follow_the_density(name):
    """Of two densities p and q, the mean of q / (p + q) under p is that of p / (p + q) under q."""

    def model(a):
        return pp.sample("x", MAKERS[name](a), sample_shape=4000)

    def chances_of(a, other):
        x = pp.trace(model)(jax.random.fold_in(KEY, (10 * a).astype(int)), a).output
        own, others = (pp.log_density(model, pointwise=True)({"x": x}, b)["x"] for b in (a, other))
        return jax.nn.sigmoid((others - own).reshape(len(x), -1).sum(1)), x

    (first, x), (second, _) = (jax.jit(chances_of)(*pair) for pair in ((2.0, 3.0), (3.0, 2.0)))
    if name in SCIPY:
        assert z_of_ranks(x, SCIPY[name](2.0)) < MAX_Z
    if name in FIXED_MEANS:
        assert z_independent(x, FIXED_MEANS[name]) < MAX_Z
    else:
        assert z_independent(first - second, 0.0) < MAX_Z < z_independent(first - 0.8 * second, 0.0)


# The classes whose arguments here do not depend on `a`.
FIXED_MEANS = {"DiscreteUniform": 4.5, "TruncatedPolyaGamma": 0.25}


def test_every_class_has_a_reference():
    assert set(MAKERS) == {*SCIPY, *JOINT, *COMPOSED}
