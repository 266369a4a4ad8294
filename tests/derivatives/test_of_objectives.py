"""Second and mixed derivatives of the bounds, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from jax.scipy.stats import norm

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow
ELBO = inference.elbo()
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def normal_bound(loc, y, key=KEY, objective=ELBO, noise=dist.Normal):
    def model():
        pp.sample("y", noise(pp.sample("x", dist.Normal())), obs=y)

    return objective(key, model, lambda: pp.sample("x", dist.Normal(loc)))


@pytest.mark.parametrize("objective", [inference.elbo(), inference.iw_elbo(1)])
def test_the_hessian_for_a_normal_guide_is_exact(objective):
    def bound(p):
        return normal_bound(*p, objective=objective)

    for hessian in (jax.hessian(bound), jax.jacrev(jax.grad(jax.jit(bound)))):
        close(jax.jit(hessian)(jnp.array([0.3, 1.0])), [[-2.0, 1.0], [1.0, -1.0]])


def test_the_gradient_through_an_optimiser_is_that_of_its_result():
    def fitted(y):
        def step(loc, key):
            return loc + 0.05 * jax.grad(normal_bound)(loc, y, key), None

        return jax.lax.scan(step, 0.0, jax.random.split(KEY, 200))[0]

    close(jax.jit(jax.grad(fitted))(1.0), np.float32(0.5))


def model(p):
    z, b = pp.sample("z", dist.Normal(p[3])), pp.sample("b", dist.Bernoulli(0.5))
    pp.sample("y", dist.Normal(z + 2 * b), obs=2.0)


def guide(p):
    pp.sample("b", dist.Bernoulli(logits=p[2] * pp.sample("z", dist.Normal(p[0], p[1]))))


def terms(p):
    """Returns the probability and the log weight of each draw of `guide`, by quadrature."""
    z, b = (p[0] + p[1] * NODES)[:, None], np.arange(2)
    log_b = jax.nn.log_sigmoid((2 * b - 1) * p[2] * z)
    log_p = norm.logpdf(z, p[3]) + np.log(0.5) + norm.logpdf(2.0, z + 2 * b)
    return WEIGHTS[:, None] * jnp.exp(log_b), log_p - norm.logpdf(z, *p[:2]) - log_b


def chained_model(p):
    z = pp.sample("z", dist.Normal(p[3]))
    pp.sample("y", dist.Normal(jnp.log(pp.sample("w", dist.LogNormal(z)))), obs=2.0)


def chained_guide(p):
    pp.sample("w", dist.LogNormal(p[2] + jnp.sin(pp.sample("z", dist.Normal(p[0], p[1]))), 0.9))


def chained_terms(p):
    z = (p[0] + p[1] * NODES)[:, None]
    log_w = p[2] + jnp.sin(z) + 0.9 * NODES
    log_p = norm.logpdf(z, p[3]) + norm.logpdf(log_w, z) + norm.logpdf(2.0, log_w)
    log_q = norm.logpdf(z, *p[:2]) + norm.logpdf(0.9 * NODES, 0, 0.9)
    return WEIGHTS[:, None] * WEIGHTS, log_p - log_q


PARAMS = np.array([0.3, 0.8, -0.7, 0.2])


def derivatives(bound):
    """Returns a function for the Hessian, and the gradient of the value that comes with `grad`."""

    def both(p):
        slope_of_value, hessian = jax.jacfwd(jax.value_and_grad(bound))(p)
        return jnp.append(slope_of_value, hessian)

    return both


def errors(objective, num_draws, model, guide, terms):
    """Returns how many standard errors the mean of the derivatives is from the truth."""

    def exact(p):
        chance, log_weight = (x.ravel() for x in terms(p))
        if num_draws == 1:
            return chance @ log_weight
        return chance @ (jnp.logaddexp(log_weight[:, None], log_weight) - np.log(2)) @ chance

    def estimate(key):
        return derivatives(lambda p: objective(key, lambda: model(p), lambda: guide(p)))(PARAMS)

    found = np.asarray(jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 20_000)))
    with jax.enable_x64(True):
        truth = np.asarray(jax.jit(derivatives(exact))(PARAMS))
    is_noisy = found.std(0) > 1e-3
    close(found[0, ~is_noisy], truth[~is_noisy], 1e-4)
    return z_independent(found[:, is_noisy], truth[is_noisy])


@pytest.mark.parametrize(
    ("objective", "num_draws", "case"),
    [
        (inference.elbo(), 1, (model, guide, terms)),
        (inference.elbo(score="z", enumerate="b"), 1, (model, guide, terms)),
        (inference.iw_elbo(2), 2, (model, guide, terms)),
        (inference.iw_elbo(2), 2, (chained_model, chained_guide, chained_terms)),
    ],
)
def test_second_derivatives_are_unbiased(objective, num_draws, case):
    assert errors(objective, num_draws, *case) < MAX_Z


def test_that_check_rejects_a_surrogate_that_is_right_only_at_first_order():
    def first_order(key, model, guide):
        run = pp.trace(guide)(key)
        log_weight = pp.log_density(model)(run.values) - run.log_density
        return log_weight + jax.lax.stop_gradient(log_weight) * run.log_probs["b"]

    assert errors(first_order, 1, model, guide, terms) > 3 * MAX_Z


def test_a_mixed_derivative_by_the_parameters_of_two_sites():
    """The inner derivative reaches only the later draw, and the outer one moves both."""

    def bound(first, second):
        def guide():
            pp.sample("b", dist.Normal(second + pp.sample("a", dist.Normal(first))))

        def model():
            pp.sample("a", dist.Normal())
            pp.sample("b", dist.Normal())

        return inference.elbo()(KEY, model, guide)

    close(jax.jit(jax.grad(jax.grad(bound, 1), 0))(0.3, 0.4), np.float32(-1.0))


@pytest.mark.parametrize("noise", [dist.Laplace, lambda x: dist.Normal(jax.nn.relu(x))])
def test_a_kink_refuses_only_the_second_derivative(noise):
    def bound(loc, **options):
        return normal_bound(loc, 1.0, objective=inference.elbo(**options), noise=noise)

    assert jax.eval_shape(jax.grad(bound), 0.3).shape == ()
    with model_error("'y' may jump as 'x'", "second derivative", "test_of_objectives.py"):
        jax.eval_shape(jax.hessian(bound), 0.3)
    assert jax.eval_shape(jax.hessian(lambda loc: bound(loc, check=False)), 0.3).shape == ()


def test_the_score_gives_the_hessian_at_a_kink():
    def hessian(key):
        return jax.hessian(normal_bound)(0.3, 1.0, key, inference.elbo(score="x"), dist.Laplace)

    found = jax.jit(jax.vmap(hessian))(jax.random.split(KEY, 40_000))
    assert z_independent(found, -1 - 2 * norm.pdf(0.7)) < MAX_Z < z_independent(found, -1)


def test_the_derivative_of_a_fit_is_refused_at_a_kink():
    def median(y):
        spread = pp.sample("spread", dist.HalfNormal())
        pp.sample("y", dist.Laplace(pp.sample("m", dist.Normal(0, spread))), obs=y)

    with model_error("'y' may jump as 'm'", "second derivative"):
        influence = jax.grad(lambda y: inference.vi(median)(KEY, y).params.loc[0])
        jax.eval_shape(influence, jnp.arange(5.0))
