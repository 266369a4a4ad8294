"""Derivatives of log densities: by discrete values, at weights of zero, and through a scan."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains
from scipy import special, stats

import probprim as pp
from probprim import inference


def log_prob(d, y):
    return pp.log_density(lambda: pp.sample("y", d, obs=y))({})


def differences(fun, x, step=1e-4):
    """Returns the gradient and the Hessian of a NumPy function by central differences."""

    def slope(fun):
        steps = step * np.eye(len(x))
        return lambda x: np.array([fun(x + one) - fun(x - one) for one in steps]) / (2 * step)

    x = np.asarray(x, float)
    return slope(fun)(x), slope(slope(fun))(x)


def gradient_and_hessian(fun):
    return jax.jit(lambda x: (jax.grad(fun)(x), jax.hessian(fun)(x)))


def binomial(k, p, n=1.0):
    ways = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
    return ways + k * np.log(p) + (n - k) * np.log1p(-p)


def poisson(k, rate):
    return k * np.log(rate) - rate - special.gammaln(k + 1)


def bernoulli(k, p):
    return k * np.log(p) + (1 - k) * np.log1p(-p)


def logit(p):
    return jnp.log(p / (1 - p))


COUNTS = {
    "Bernoulli": (dist.Bernoulli, bernoulli, [0, 1]),
    "Bernoulli of logits": (lambda p: dist.Bernoulli(logits=logit(p)), bernoulli, [0, 1]),
    "Poisson": (dist.Poisson, poisson, [0, 3]),
    "Binomial": (lambda p: dist.Binomial(5, p), lambda k, p: binomial(k, p, 5), [0, 2, 5]),
    "Binomial of logits": (
        lambda p: dist.Binomial(5, logits=logit(p)),
        lambda k, p: binomial(k, p, 5),
        [0, 2, 5],
    ),
    "negative binomial": (
        lambda p: dist.NegativeBinomialProbs(3.0, p),
        lambda k, p: binomial(k, p, k + 2) + np.log1p(-p),
        [0, 4],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTS)
def test_derivatives_by_a_count_are_those_of_the_gamma_function(name):
    make, exact, counts = COUNTS[name]
    found = gradient_and_hessian(lambda x: log_prob(make(x[1]), x[0]))
    for k in counts:
        close(found(jnp.array([k, 0.3])), differences(lambda x: exact(*x), [k, 0.3]), 2e-4)


@pytest.mark.parametrize(("logits", "y", "expected"), [(np.inf, 1.0, 0), (np.inf, 0.0, -np.inf)])
def test_a_certain_flag_that_is_given_as_a_float(logits, y, expected):
    assert jax.jit(lambda x: log_prob(dist.Bernoulli(logits=x), y))(logits) == expected


def switch(z=None):
    z = pp.sample("z", dist.Bernoulli(0.3), obs=z)
    pp.sample("y", dist.Normal(2 * z), obs=1.0)


def switches():
    z = jax.vmap(lambda _: pp.sample("z", dist.Bernoulli(0.3)))(jnp.zeros(1))
    pp.sample("y", dist.Normal(2.0 * z.sum()), obs=1.0)


@pytest.mark.parametrize(
    "density",
    [
        lambda z: pp.log_density(switch)({"z": z}),
        lambda z: pp.log_density(switch)({}, z),
        lambda z: pp.log_density(switches)({"z": z[None]}),
        lambda z: pp.log_density(pp.condition(switch, {"z": z}))({}),
        lambda z: pp.log_density(pp.intervene(switch, {"z": z}))({}),
        lambda z: pp.trace(pp.substitute(switch, {"z": z}))(KEY).log_density,
    ],
)
def test_a_derivative_that_an_integer_would_lose_is_refused(density):
    assert jax.eval_shape(density, 1.0).shape == ()
    with model_error("'z'", "discrete", "test_of_densities.py", "straight-through"):
        jax.eval_shape(jax.grad(density), 1.0)


def test_a_straight_through_estimator_as_the_error_advises():
    def model(z):
        pp.sample("z", dist.Bernoulli(0.3), obs=z)
        pp.sample("y", dist.Normal(2 * z), obs=1.0)

    close(float(jax.grad(lambda z: pp.log_density(model)({}, z))(1.0)), np.log(3 / 7) - 2)


def test_a_derivative_by_a_class_is_refused():
    with model_error("'y'", "a class"):
        jax.grad(lambda y: log_prob(dist.Categorical(jnp.ones(2) / 2), y))(1.0)


@pytest.mark.slow
def test_a_fit_has_a_derivative_beside_discrete_data_that_are_floats():
    def model(y, treated):
        effect = pp.sample("effect", dist.Normal())
        treated = pp.sample("treated", dist.Bernoulli(0.5), obs=treated)
        pp.sample("y", dist.Normal(effect * treated), obs=y)

    def peak(y):
        return inference.laplace(model)(KEY, y, np.array([0.0, 1.0])).params.loc[0]

    close(jax.jit(jax.grad(peak))(jnp.ones(2)), [0.0, 0.5], 1e-4)


def same_family(weights, loc):
    return dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(jnp.array([0.0, loc])))


def censored(weights, loc):
    return dist.RightCensoredDistribution(same_family(weights, loc), True)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "term"), [(same_family, "pdf"), (censored, "sf")])
def test_derivatives_by_a_mixture_weight_of_zero(make, term):
    def exact(x):
        return np.log(np.dot([1 - x[0], x[0]], getattr(stats.norm, term)(1.0, [0, x[1]])))

    found = gradient_and_hessian(lambda x: log_prob(make(jnp.array([1 - x[0], x[0]]), x[1]), 1.0))
    for point in ([0.0, 1.5], [0.4, 1.5], [1.0, 1.5]):
        close(found(jnp.array(point)), differences(exact, point), 1e-4)


@pytest.mark.slow
def test_a_component_with_no_weight_may_fit_far_better():
    def density(w):
        return log_prob(same_family(jnp.array([1 - 0 * w, 0 * w]), 30.0), 30.0)

    close(float(density(0.5)), stats.norm.logpdf(30.0))
    close(gradient_and_hessian(density)(0.5), (0.0, 0.0))


@pytest.mark.slow
def test_derivatives_by_a_gate_that_is_open_or_shut():
    def exact(x):
        return np.log(x[0] + (1 - x[0]) * np.exp(-x[1]))

    found = gradient_and_hessian(lambda x: log_prob(dist.ZeroInflatedPoisson(*x), 0))
    for point in ([0.0, 1.5], [1.0, 1.5]):
        close(found(jnp.array(point)), differences(exact, point), 1e-4)
    close(float(log_prob(dist.ZeroInflatedPoisson(0.0, 200.0), 0)), -200.0)


@pytest.mark.slow
def test_a_mixture_with_no_second_component_in_half_the_rows_is_fitted():
    rng = np.random.default_rng(0)
    is_exposed = np.arange(60) % 2
    y = rng.normal(3.0 * is_exposed * (rng.random(60) < 0.4))

    def model():
        w = is_exposed * pp.sample("share", dist.Uniform())
        pp.sample("y", same_family(jnp.stack([1 - w, w], -1), 3.0), obs=y)

    grid = np.linspace(0, 1, 1001)
    w = is_exposed * grid[:, None]
    heights = ((1 - w) * stats.norm.pdf(y) + w * stats.norm.pdf(y, 3)).prod(1)
    shares = inference.mcmc(model)(KEY).samples["share"]
    assert z_chains(shares, np.average(grid, weights=heights)) < MAX_Z < z_chains(shares, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "exact"),
    [(dist.Poisson, stats.poisson.pmf), (dist.Gamma, stats.gamma.pdf)],
)
def test_the_hessian_of_a_mixture_inside_a_scan(make, exact):
    """The mixture reads the value of a stable density, and not only its slope."""
    y, weights, factors = np.array([2.0, 3, 5, 1]), np.array([0.4, 0.6]), np.array([1.0, 2.0])

    def model(a):
        def step(a, y):
            parts = make(jnp.exp(a * factors))
            pp.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=y)
            return 0.9 * a, None

        jax.lax.scan(step, a[0], y)

    def truth(a):
        parameters = np.exp(np.outer(a * 0.9 ** np.arange(4), factors))
        return np.log(exact(y[:, None], parameters) @ weights)

    found = gradient_and_hessian(lambda a: pp.log_density(model)({}, a))(jnp.array([0.5]))
    close(found, differences(lambda a: truth(a).sum(), [0.5]), 1e-4)


def chain(a):
    moves = jnp.array([[1 - a, a, 0], [0, 1 - a, a], [0, 0, 1]])

    def step(z, y):
        z = pp.sample("z", dist.Categorical(moves[z]))
        return z, pp.sample("y", dist.Normal(z), obs=y)

    jax.lax.scan(step, 0, jnp.arange(3.0))


def chain_evidence(a):
    moves, message = np.array([[1 - a, a, 0], [0, 1 - a, a], [0, 0, 1]]), np.eye(3)[0]
    for y in range(3):
        message = message @ moves * stats.norm.pdf(y, np.arange(3))
    return message.sum()


def occupancy(a):
    pp.sample("y", dist.Binomial(3, a * pp.sample("z", dist.Bernoulli(a))), obs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "evidence"),
    [(chain, chain_evidence), (occupancy, lambda a: a * stats.binom.pmf(2, 3, a))],
)
def test_the_hessian_of_a_sum_with_impossible_terms(model, evidence):
    found = gradient_and_hessian(lambda a: pp.log_density(pp.marginalize(model))({}, a[0]))
    close(found(jnp.array([0.3])), differences(lambda a: np.log(evidence(*a)), [0.3]), 1e-4)
