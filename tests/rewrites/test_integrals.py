"""Conjugate latents, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import special, stats

import probprim as pp

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
GROUP, OTHER = np.array([0, 2, 1, 1, 0, 2, 2, 0]), np.array([0, 0, 0, 1, 1, 1, 0, 1])
X = np.linspace(-1, 2, 8)


def schools():
    mu, tau = pp.sample("mu", dist.Normal(0, 5)), pp.sample("tau", dist.HalfCauchy(5))
    theta = pp.sample("theta", dist.Normal(mu, tau), sample_shape=8)
    pp.sample("y", dist.Normal(theta, SIGMA), obs=Y)


@pytest.mark.slow
@pytest.mark.parametrize("tau", [1e-3, 3.0])
def test_eight_schools_in_float32_down_the_funnel(tau):
    prior = stats.halfcauchy(scale=5).logpdf(tau)
    rows = stats.norm.logpdf(Y, 2, np.hypot(tau, SIGMA)).sum() + stats.norm.logpdf(2, 0, 5)
    close(pp.log_density(pp.marginalize(schools, "theta"))({"mu": 2.0, "tau": tau}), prior + rows)
    both = stats.multivariate_normal(cov=25 + np.diag(tau**2 + SIGMA**2)).logpdf(Y)
    close(pp.log_density(pp.marginalize(schools, ["theta", "mu"]))({"tau": tau}), prior + both)


@pytest.mark.slow
def test_crossed_effects_with_correlated_slopes_and_their_joint_draws(x64):
    tril = np.array([[2.0, 0.0], [1.0, 1.5]])

    def model():
        s = pp.sample("s", dist.Exponential())
        ab = pp.sample("ab", dist.MultivariateNormal(jnp.ones(2), scale_tril=tril), sample_shape=3)
        c = jax.vmap(lambda _: pp.sample("c", dist.Normal(0, s)))(jnp.arange(3))
        d = pp.sample("d", dist.Normal(0, 3), sample_shape=2)
        mean = ab[GROUP, 0] + ab[GROUP, 1] * X + c[GROUP] * X**2 + d[OTHER] + s
        pp.sample("y", dist.Normal(mean, SIGMA / 5), obs=Y / 5, mask=X < 2)

    ones = np.eye(3)[GROUP]
    pairs = np.stack([ones, ones * X[:, None]], -1).reshape(8, 6)
    design = np.hstack([pairs, ones * X[:, None] ** 2, np.eye(2)[OTHER]])[:7]
    mean = np.r_[np.ones(6), np.zeros(5)]

    def exact(s):
        prior = np.diag(np.r_[np.zeros(6), np.full(3, s**2), 9, 9])
        prior[:6, :6] = np.kron(np.eye(3), tril @ tril.T)
        total = design @ prior @ design.T + np.diag(SIGMA[:7] ** 2 / 25)
        residual, gain = Y[:7] / 5 - s - design @ mean, prior @ design.T @ np.linalg.inv(total)
        density = stats.multivariate_normal(cov=total).logpdf(residual) - s
        return density, mean + gain @ residual, prior - gain @ design @ prior

    marginal = pp.marginalize(model, ["ab", "c", "d"])
    found, slope = jax.jit(jax.value_and_grad(pp.log_density(marginal)))({"s": 0.7})
    close((found, slope["s"]), (exact(0.7)[0], (exact(0.7001)[0] - exact(0.6999)[0]) / 2e-4), 1e-6)
    draws = pp.predict(marginal, num_samples=4000)(KEY, {"s": 0.7})
    offsets = (
        np.hstack([draws[name].reshape(4000, -1) for name in ("ab", "c", "d")]) - exact(0.7)[1]
    )
    assert z_independent(offsets, 0) < MAX_Z
    products = offsets[:, None] * offsets[..., None]
    assert z_independent(products, exact(0.7)[2]) < MAX_Z
    assert z_independent(products, np.diag(np.diag(exact(0.7)[2]))) > MAX_Z


@pytest.mark.slow
def test_group_effects_need_no_dense_matrix_and_nor_does_a_chain():
    def grouped(group):
        a, b = (pp.sample(name, dist.Normal(), sample_shape=5000) for name in "ab")
        mean = a[group] + 2 * b[group] + pp.sample("c", dist.Normal())
        pp.sample("y", dist.Normal(mean), obs=jnp.zeros(group.shape))

    assert (
        "y" not in pp.graph(pp.marginalize(grouped, ["a", "b", "c"]))(np.arange(20_000) // 4).sites
    )

    def walk(y):
        def step(x, y):
            x = pp.sample("x", dist.Normal(x))
            pp.sample("y", dist.Normal(x), obs=y)
            return x, None

        lax.scan(step, 0.0, y)

    steps = np.arange(1, 9)
    expected = stats.multivariate_normal(cov=np.minimum.outer(steps, steps) + np.eye(8)).logpdf(X)
    close(pp.log_density(pp.marginalize(walk, "x"))({}, X), expected)
    assert "y" not in pp.graph(pp.marginalize(walk, "x"))(np.zeros(30_000)).sites

    def crossed(first, second):
        a, b = (pp.sample(name, dist.Normal(), sample_shape=3000) for name in "ab")
        pp.sample("y", dist.Normal(a[first] + b[second]), obs=jnp.zeros(first.shape))

    with model_error("'a'", "3,000 rows"):
        pp.graph(pp.marginalize(crossed, ["a", "b"]))(np.arange(3000), np.arange(3000)[::-1])


AFFINE = [
    lambda x, s: s * x + 1,
    lambda x, s: x / (1 + s) - x[::-1],
    lambda x, s: jnp.cumsum(x) / 2,
    lambda x, s: jnp.where(X[:3] > -0.8, x, jnp.sin(s)),
    lambda x, s: lax.scan(lambda c, x: (s * c + x,) * 2, 0.0, x)[1],
    lambda x, s: lax.cond(s > 0.1, lambda: -x, lambda: x),
]
LOOK_AFFINE = [
    lambda x, s: jnp.clip(x, -1e3, 1e3),
    lambda x, s: jnp.where(x > -1e6, x, 0.0),
    lambda x, s: x + 1e-12 * x * x,
    lambda x, s: lax.stop_gradient(x),
    lambda x, s: lax.scan(lambda c, x: (c * x, c), 1.0, x)[1],
    lambda x, s: lax.cond(x[0] > -1e6, lambda: x, lambda: -x),
]


def through(steps):
    def model():
        s = pp.sample("s", dist.Exponential())
        x = pp.sample("x", dist.Normal(s, 1 + s)) * jnp.arange(1.0, 4.0)
        for step in steps:
            x = step(x, s)
        pp.sample("y", dist.Normal(x, 1 + s**2), obs=X[:3])

    return model


def by_quadrature(model, grid):
    def total(point):
        each = jax.vmap(lambda x: pp.log_density(model)(point | {"x": x}))(grid)
        return jax.nn.logsumexp(each) + jnp.log(grid[1] - grid[0])

    return jax.jit(jax.value_and_grad(total))({"s": 0.6})


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.sampled_from(AFFINE), min_size=2, max_size=3))
def test_random_affine_models(steps):
    found = jax.jit(jax.value_and_grad(pp.log_density(pp.marginalize(through(steps), "x"))))
    close(found({"s": 0.6}), by_quadrature(through(steps), np.linspace(-12, 12, 1537)), 1e-4)


@pytest.mark.slow
@given(
    st.lists(st.sampled_from(AFFINE), max_size=2), st.sampled_from(LOOK_AFFINE), st.integers(0, 2)
)
@settings(max_examples=25)
def test_models_that_only_look_affine_are_refused(steps, nonlinear, place):
    with model_error("'x'", "not provably affine", "test_integrals.py"):
        pp.graph(pp.marginalize(through([*steps[:place], nonlinear, *steps[place:]]), "x"))()


@pytest.mark.slow
def test_beta_binomial_and_gamma_poisson():
    counts, trials = np.array([0, 3, 5, 2, 9, 1, 4, 0]), np.full(8, 10)

    def model():
        s = pp.sample("s", dist.Exponential())
        p = pp.sample("p", dist.Beta(s, 2.0), sample_shape=3)
        pp.sample("k", dist.Binomial(trials, p[GROUP]), obs=counts, mask=X < 2)
        pp.sample("first", dist.Bernoulli(p[0]), obs=1)
        rate = pp.sample("rate", dist.Gamma(3.0, s))
        lax.map(
            lambda row: pp.sample("n", dist.Poisson(rate * s * row[0]), obs=row[1]), (SIGMA, counts)
        )

    wins, losses = (np.bincount(GROUP[:7], x[:7]) for x in (counts, trials - counts))
    wins[0] += 1

    def exact(s):
        a, b, shape, rate = s + wins, 2 + losses, 3 + counts.sum(), s + s * SIGMA.sum()
        of_p = (special.betaln(a, b) - special.betaln(s, 2)).sum()
        of_p += np.log(special.comb(10, counts[:7])).sum()
        of_rate = special.gammaln(shape) - shape * np.log(rate) + 3 * np.log(s) - np.log(2)
        of_rate += (counts * np.log(s * SIGMA) - special.gammaln(counts + 1)).sum()
        return of_p + of_rate - s, a / (a + b), shape / rate

    marginal = pp.marginalize(model, ["p", "rate"])
    found, slope = jax.jit(jax.value_and_grad(pp.log_density(marginal)))({"s": 0.7})
    close((found, slope["s"]), (exact(0.7)[0], (exact(0.7001)[0] - exact(0.6999)[0]) / 2e-4), 1e-4)
    draws = pp.predict(marginal, num_samples=4000)(KEY, {"s": 0.7})
    assert z_independent(draws["p"], exact(0.7)[1]) < MAX_Z
    assert z_independent(draws["rate"], exact(0.7)[2]) < MAX_Z


@pytest.mark.parametrize(
    ("prior", "child", "fragment"),
    [
        (dist.Normal(), lambda x: dist.Normal(x, jnp.exp(x)), "not only through"),
        (dist.Normal(), lambda x: dist.StudentT(100, x), "not only through"),
        (dist.Beta(1, 1), lambda x: dist.Binomial(3, 1 - x), "an entry of"),
        (dist.Beta(1, 1), lambda x: dist.Binomial(3, x / 2), "an entry of"),
        (dist.Beta(1, 1), lambda x: dist.Bernoulli(jnp.stack([x, 0.5])), "an entry of"),
        (dist.Gamma(2.0), lambda x: dist.Poisson(x + 1), "a multiple"),
        (dist.Gamma(2.0), lambda x: dist.Poisson(1 / x), "a multiple"),
        (dist.Gamma(jnp.ones(2)), lambda x: dist.Poisson(x.sum()), "a multiple"),
        (dist.Beta(2, 2).mask(False), dist.Bernoulli, "masked"),
        (dist.Binomial(10**9, 0.5), dist.Normal, "too many values"),
        (dist.Laplace(), dist.Normal, "no rewrite knows an integral"),
    ],
)
def test_children_that_are_not_conjugate_are_refused(prior, child, fragment):
    with model_error("'x'", fragment, "test_integrals.py"):
        pp.graph(
            pp.marginalize(lambda: pp.sample("y", child(pp.sample("x", prior)), obs=[1, 1]), "x")
        )()


@pytest.mark.slow
def test_latents_of_two_kinds_that_share_a_child_are_refused():
    def model():
        x, z = pp.sample("x", dist.Normal()), pp.sample("z", dist.Bernoulli(0.5))
        pp.sample("y", dist.Normal(x + 2 * z), obs=2.0)

    with model_error("site 'y'", "'x'", "'z'"):
        pp.graph(pp.marginalize(model, ["x", "z"]))()
    one_by_one = pp.marginalize(pp.marginalize(model, "x"))
    close(pp.log_density(one_by_one)({}), np.log(stats.norm.pdf(2, [0, 2], 2**0.5).mean()))
    draws = pp.predict(one_by_one, num_samples=4000)(KEY, {})
    assert z_independent(draws["z"], special.expit(1)) < MAX_Z
    assert z_independent(draws["x"], special.expit(-1)) < MAX_Z


@pytest.mark.slow
def test_a_site_of_many_leaves_is_still_read_leaf_by_leaf():
    def model(is_scale):
        w = pp.sample("w", [dist.Normal()] * 20)
        w = pp.deterministic("same", w)
        pp.sample("y", [dist.Normal(x, x if is_scale else 1.0) for x in w], obs=[1.0] * 20)

    marginal = pp.log_density(pp.marginalize(model, "w"))
    close(marginal({}, False), 20 * stats.norm.logpdf(1, 0, 2**0.5))
    with model_error("not only through"):
        marginal({}, True)


def test_a_latent_that_moves_along_its_own_axis_in_a_scan():
    def model():
        x = pp.sample("x", dist.Normal(), sample_shape=8)
        x = lax.scan(lambda x, _: (jnp.concatenate([x[1:], x[:1]]), None), x, length=3)[0]
        pp.sample("y", dist.Normal(x), obs=X)

    close(pp.log_density(pp.marginalize(model, "x"))({}), stats.norm.logpdf(X, 0, 2**0.5).sum())


def exact_regression(design, prior_sd, noise_sd, y):
    """The log evidence, and the posterior's mean and covariance, in float64."""
    root = np.linalg.qr(np.vstack([design / noise_sd, np.diag(1 / prior_sd)]), mode="r")
    covariance = np.linalg.inv(root) @ np.linalg.inv(root).T
    mean = covariance @ design.T @ y / noise_sd**2
    peak = stats.norm.logpdf(y, design @ mean, noise_sd).sum()
    peak += stats.norm.logpdf(mean, 0, prior_sd).sum()
    volume = len(mean) / 2 * np.log(2 * np.pi) - np.log(np.abs(np.diag(root))).sum()
    return peak + volume, mean, covariance


YEARS = 2015.0 + np.arange(500) % 10
DESIGNS = {
    "uncentred": np.c_[np.ones(500), YEARS],
    "collinear": np.c_[np.ones(500), np.eye(2)[np.arange(500) % 2]],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_badly_conditioned_regressions_are_exact_in_float32(name):
    def model(x, y):
        a = pp.sample("a", dist.Normal(0, 1000))
        b = pp.sample("b", dist.Normal(0, 1000), sample_shape=x.shape[1] - 1)
        pp.sample("y", dist.Normal(a + x[:, 1:] @ b, pp.sample("s", dist.Exponential())), obs=y)

    x = DESIGNS[name]
    y = 0.3 * (x[:, 1] - x[:, 1].mean()) + np.random.default_rng(0).normal(size=500)
    evidence, mean, covariance = exact_regression(x, np.full(x.shape[1], 1000.0), 1.0, y)
    marginal = pp.marginalize(model, ["a", "b"])
    assert pp.log_density(marginal)({"s": 1.0}, x, y) == pytest.approx(evidence - 1, abs=0.01)
    draws = pp.predict(marginal, num_samples=4000)(KEY, {"s": 1.0}, x, y)
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), (np.c_[draws["a"], draws["b"]] - mean).T
    )
    assert max(z_independent(white.T, 0), z_independent(white.T**2, 1)) < MAX_Z


def test_a_million_successes_of_a_million_in_float32():
    def model():
        pp.sample("k", dist.Binomial(10**6, pp.sample("p", dist.Beta(0.01, 0.01))), obs=10**6)

    expected = special.betaln(0.01 + 1e6, 0.01) - special.betaln(0.01, 0.01)
    close(pp.log_density(pp.marginalize(model, "p"))({}), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_kalman_filter_with_missing_observations_and_its_smoother(x64, is_centred):
    transition, tril = np.array([[1.0, 1.0], [0.0, 0.9]]), np.array([[0.5, 0.0], [0.1, 0.2]])
    length, rng = 40, np.random.default_rng(0)
    y = np.ma.array(rng.normal(size=(length, 2)), mask=rng.random((length, 2)) < 0.3)

    def model(y):
        s = pp.sample("s", dist.Exponential())

        def step(x, reading):
            if is_centred:
                x = pp.sample("x", dist.MultivariateNormal(transition @ x, scale_tril=s * tril))
            else:
                x = transition @ x + (s * tril) @ pp.sample("x", dist.Normal(), sample_shape=2)
            pp.sample("y", dist.Normal(pp.deterministic("state", x), 0.7), obs=reading)
            return x, None

        lax.scan(step, jnp.zeros(2), y)

    root = np.linalg.solve(
        np.eye(2 * length) - np.kron(np.eye(length, k=-1), transition),
        np.kron(np.eye(length), tril),
    )
    seen = ~y.mask.ravel()

    def exact(s):
        return exact_regression(root[seen], np.full(2 * length, s), 0.7, y.compressed())

    marginal = pp.marginalize(model, "x")
    value, slope = jax.value_and_grad(pp.log_density(marginal))({"s": 0.6}, y)
    expected_slope = (exact(0.6001)[0] - exact(0.5999)[0]) / 2e-4 - 1
    close((value, slope["s"]), (exact(0.6)[0] - 0.6, expected_slope), 1e-6)
    states = pp.predict(marginal, num_samples=4000)(KEY, {"s": 0.6}, y)["state"].reshape(4000, -1)
    offsets = states - root @ exact(0.6)[1]
    variances = np.diag(root @ exact(0.6)[2] @ root.T)
    assert max(z_independent(offsets, 0), z_independent(offsets**2, variances)) < MAX_Z
    assert z_independent(offsets**2, np.diag(root @ root.T) * 0.36) > MAX_Z


@pytest.mark.slow
def test_rows_that_one_stage_passes_to_the_next_keep_their_residuals():
    y = np.array([2.0, -1.0, 0.5, 3.0])
    first, second = np.array([1, 1, 0, 1]), np.array([0, 1, 0, 1])

    def model():
        a = pp.sample("a", dist.Normal(), sample_shape=(4, 2))
        b = pp.sample("b", dist.Normal(jnp.take_along_axis(a, first[:, None], 1)[:, 0]))
        mean = b + jnp.take_along_axis(a, second[:, None], 1)[:, 0]
        pp.sample("y", dist.Normal(mean), obs=y)

    variances = np.where(first == second, 4, 2) + 2
    exact = stats.norm.logpdf(y, 0, variances**0.5).sum()
    close(pp.log_density(pp.marginalize(model, ["a", "b"]))({}), exact)
