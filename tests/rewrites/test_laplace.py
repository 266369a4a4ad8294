"""Laplace's approximation, against dense algebra, a root finder and a published fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, tolerated, z_independent
from jax import lax
from scipy import optimize, stats

import probprim as pp
from probprim import inference

rng = np.random.default_rng(0)
GROUP, X = np.arange(40) % 10, rng.normal(size=40)
COUNTS, Y = rng.poisson(3, 40), rng.standard_t(2, 40)
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())

# Contagious bovine pleuropneumonia in 15 herds (Lesnoff et al. 2004), as lme4's `cbpp` has it. Each
# herd has its new cases and its size, in up to four periods.
HERDS = [
    [(2, 14), (3, 12), (4, 9), (0, 5)],
    [(3, 22), (1, 18), (1, 21)],
    [(8, 22), (2, 16), (0, 16), (2, 20)],
    [(2, 10), (0, 10), (2, 9), (0, 6)],
    [(5, 18), (0, 25), (0, 24), (1, 4)],
    [(3, 17), (0, 17), (0, 18), (1, 20)],
    [(8, 16), (1, 10), (3, 9), (0, 5)],
    [(12, 34)],
    [(2, 9), (0, 6), (0, 8), (0, 6)],
    [(1, 22), (1, 22), (0, 18), (2, 22)],
    [(0, 25), (5, 27), (3, 22), (1, 22)],
    [(2, 10), (1, 8), (0, 6), (0, 5)],
    [(1, 21), (2, 24), (0, 19), (0, 23)],
    [(11, 19), (0, 2), (0, 3), (0, 2)],
    [(1, 19), (1, 15), (1, 15), (0, 15)],
]


def normals(name, *shape, loc=0.0, scale=1.0):
    return pp.sample(name, dist.Normal(loc, scale).expand(shape))


def herds(herd, period, cases, size):
    b, spread = pp.sample("b", FLAT.expand((4,))), jnp.exp(pp.sample("log_sd", FLAT))
    logits = b[0] + b.at[0].set(0)[period] + normals("herd", 15, scale=spread)[herd]
    pp.sample("cases", dist.Binomial(size, logits=logits), obs=cases)


@pytest.mark.slow
def test_laplace_of_it_is_the_published_fit():
    """The figures are those of lme4's `glmer`, whose own search for the mode is looser."""
    data = np.array([(i, j, *x) for i, herd in enumerate(HERDS) for j, x in enumerate(herd)]).T
    marginal = pp.marginalize(herds, method="laplace")
    with tolerated("k-hat"):
        loc, tril = inference.laplace(marginal)(KEY, *data).params
    np.testing.assert_allclose(loc[:4], [-1.3983, -0.9919, -1.1282, -1.5797], atol=0.002)
    np.testing.assert_allclose(np.exp(loc[4]), 0.6421, atol=0.001)
    errors = np.linalg.norm(tril, axis=1)[:4]
    np.testing.assert_allclose(errors, [0.2312, 0.3032, 0.3228, 0.4220], rtol=0.015)
    assert abs(pp.log_density(marginal)({"b": loc[:4], "log_sd": loc[4]}, *data) + 92.0) < 0.05


def counts(rate):
    pp.sample("y", dist.Poisson(rate), obs=COUNTS)


def walk(s, mean=lambda x: 0.8 * x):
    return lax.scan(lambda x, _: (normals("u", loc=mean(x), scale=s),) * 2, 0.5, length=40)[1]


def second_order(s, order):
    def step(last, _):
        x = normals("u", loc=-0.5 * last.sum(), scale=s)
        return jnp.append(last[1:], x), x

    return lax.scan(step, jnp.zeros(order), length=40)[1]


def heavy(mean):
    pp.sample("y", dist.StudentT(3, mean, 1.5), obs=Y)


def curves(s):
    height, rate = (normals(name, 10, scale=s)[:, None] for name in ("u", "v"))
    mean = jnp.exp(height - jnp.exp(rate) * np.arange(4))
    pp.sample("y", dist.Normal(mean, 0.5), obs=np.tanh(Y).reshape(10, 4))


MODELS = {
    "groups": lambda s: counts(jnp.exp(normals("u", 10, loc=1.0, scale=s)[GROUP])),
    "indexed late": lambda s: counts(jnp.exp(s * normals("u", 10))[GROUP]),
    "indexed two ways": lambda s: counts(
        (x := jnp.exp(s * normals("u", 10)))[GROUP] + x[GROUP[::-1]]
    ),
    "nested": lambda s: counts(
        jnp.exp(normals("u", 10, loc=normals("v", 5)[np.arange(10) // 2], scale=s)[GROUP] * X)
    ),
    "crossed": lambda s: heavy(
        normals("u", 10, scale=s)[GROUP] + normals("v", 8)[np.arange(40) // 5]
    ),
    "a chain": lambda s: counts(jnp.exp(walk(s) + normals("v"))),
    "a chain with heavy tails": lambda s: heavy(walk(s)),
    "a wide chain": lambda s: heavy(second_order(s, 5)),
    "a nonlinear chain": lambda s: counts(jnp.exp(walk(s, jnp.sin))),
    "curves": curves,
    "two likelihoods": lambda s: (
        counts(jnp.exp((u := normals("u", 10, scale=s))[GROUP])),
        pp.sample("z", dist.Bernoulli(logits=u), obs=COUNTS[:10] % 2),
    ),
    "classes": lambda s: pp.sample(
        "y", dist.Categorical(logits=normals("u", 10, 3, scale=s)[GROUP]), obs=COUNTS % 3
    ),
    "a factor": lambda s: pp.factor(
        "y", -(jnp.cosh(normals("u", 10, scale=s) - X[:10]).sum() ** 1.5)
    ),
    "a mask": lambda s: pp.sample(
        "y", dist.Poisson(jnp.exp(jnp.cumsum(s * normals("u", 40)))), obs=COUNTS, mask=X < 1
    ),
}


def dense_laplace(target, log_s):
    """Uses plain Newton steps from the peak, so that it too can be differentiated."""

    def density(u, log_s):
        return target.log_density(jnp.append(log_s, u))

    loss = jax.jit(jax.value_and_grad(lambda u: -density(u, log_s)))
    start = optimize.minimize(loss, np.zeros(target.size - 1), jac=True, tol=1e-9).x

    @jax.jit
    def at(log_s):
        def step(u, _):
            hessian = jax.hessian(density)(u, log_s)
            volume = -0.5 * jnp.linalg.slogdet(-hessian / (2 * np.pi))[1]
            return u - jnp.linalg.solve(hessian, jax.grad(density)(u, log_s)), density(
                u, log_s
            ) + volume

        return lax.scan(step, start, length=6)[1][-1]

    below, middle, above = (at(log_s + x) for x in (-1e-3, 0.0, 1e-3))
    return middle, (above - below) / 2e-3, (above - 2 * middle + below) / 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_dense_formula_with_its_derivatives(x64, name):
    def model():
        MODELS[name](jnp.exp(pp.sample("log_s", FLAT)))

    target = pp.unconstrain(model)()
    marginal = pp.log_density(pp.marginalize(model, list(target.slices)[1:], method="laplace"))
    both = jax.value_and_grad(lambda x: marginal({"log_s": x}))
    expected = dense_laplace(target, -0.7)
    if name in ("groups", "a chain with heavy tails", "curves"):
        (value, slope), (_, bend) = jax.jit(lambda x: jax.jvp(both, (x,), (1.0,)))(-0.7)
        np.testing.assert_allclose((value, slope, bend), expected, 1e-4, 1e-5)
    else:
        np.testing.assert_allclose(jax.jit(both)(-0.7), expected[:2], 1e-5, 1e-5)


@pytest.mark.slow
def test_one_group_at_a_time_in_float32_from_a_far_start():
    totals = np.array([0, 3, 40, 20_000])

    def model():
        pp.sample("y", dist.Poisson(jnp.exp(normals("u", 4, scale=2.0))), obs=totals)

    modes = np.array(
        [optimize.brentq(lambda u, y=y: y - np.exp(u) - u / 4, -9, 20) for y in totals]
    )
    variances = 1 / (np.exp(modes) + 0.25)
    peak = stats.poisson.logpmf(totals, np.exp(modes)) + stats.norm.logpdf(modes, 0, 2)
    run = jax.jit(jax.vmap(pp.trace(pp.marginalize(model, "u", method="laplace"))))
    runs = run(jax.random.split(KEY, 2000))
    close(runs.log_density[0], (peak + 0.5 * np.log(2 * np.pi * variances)).sum(), 1e-3)
    squares = (runs.deterministic["u"] - modes) ** 2
    assert z_independent(squares, variances) < MAX_Z < z_independent(squares, 1.3 * variances)


@pytest.mark.slow
@pytest.mark.parametrize(
    "effect", [lambda s: s * normals("u", 10)[GROUP], lambda s: normals("u", 10, scale=s)[GROUP]]
)
def test_the_default_latents_are_the_random_effects(effect):
    def model():
        counts(jnp.exp(normals("a") + effect(pp.sample("s", dist.HalfNormal()))))

    assert list(pp.unconstrain(pp.marginalize(model, method="laplace"))().slices) == ["a", "s"]


@pytest.mark.slow
def test_many_rows_in_float32_under_vmap():
    group, y = np.arange(12_000) % 300, np.random.default_rng(1).poisson(2, 12_000)

    def model():
        u = normals("u", 300, loc=normals("mean"), scale=jnp.exp(pp.sample("log_s", FLAT)))
        pp.sample("y", dist.Poisson(jnp.exp(u[group])), obs=y)

    def run():
        target = pp.unconstrain(pp.marginalize(model, "u", method="laplace"))()
        points = np.array([[0.7, -1.0], [0.5, -4.0]])
        return jax.jit(jax.vmap(jax.value_and_grad(target.log_density)))(points)

    narrow = run()
    with jax.enable_x64(True):
        for actual, expected in zip(narrow, run()):
            np.testing.assert_allclose(actual, expected, 1e-5, 0.05)


def test_what_it_cannot_do_is_refused_with_the_site():
    def approximated(model, names="u"):
        return pp.log_density(pp.marginalize(model, names, method="laplace"))({})

    with model_error("'y'", "not smooth", "test_laplace.py"):
        approximated(lambda: pp.sample("y", dist.Laplace(normals("u")), obs=1.0))
    with model_error("moves the support of site 'y'"):
        approximated(lambda: pp.sample("y", dist.Uniform((u := normals("u")) - 3, u + 3), obs=1.0))
    with model_error("ties too many", "jnp.exp(a[group])"):
        approximated(lambda: pp.factor("y", -jnp.log(jnp.exp(normals("u", 300)).sum())))
    with model_error("Name the latents"):
        approximated(lambda: counts(jnp.exp(normals("u"))), None)
    with model_error("no method 'newton'"):
        pp.marginalize(herds, method="newton")
