"""Each estimator's mean against an exact gradient."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from jax.scipy.stats import norm
from numpyro.distributions import transforms

import probprim as pp
from probprim import inference

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def estimates(objective, model, guide, params, count=40_000):
    """Rows of the bound and its gradient."""

    def one(key):
        bound = lambda p: objective(key, lambda: model(p), lambda: guide(p))  # noqa: E731
        value, gradient = jax.value_and_grad(bound)(jnp.array(params))
        return jnp.append(value, gradient)

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(KEY, count)))


def exactly(bound, params):
    with jax.enable_x64(True):
        return np.append(*jax.jit(jax.value_and_grad(bound))(np.array(params)))


def mixed(p):
    z, b = pp.sample("z", dist.Normal(p[3])), pp.sample("b", dist.Bernoulli(0.5))
    pp.sample("y", dist.Normal(z + 2 * b), obs=2.0)


def mixed_guide(p):
    z = pp.sample("z", dist.Normal(p[0], p[1]))
    pp.sample("b", dist.Bernoulli(logits=p[2] * z))


def mixed_terms(p):
    """The probability and the log weight of each draw, by quadrature."""
    z, b = (p[0] + p[1] * NODES)[:, None], np.arange(2)
    log_b = jax.nn.log_sigmoid((2 * b - 1) * p[2] * z)
    log_p = norm.logpdf(z, p[3]) + np.log(0.5) + norm.logpdf(2.0, z + 2 * b)
    return (WEIGHTS[:, None] * jnp.exp(log_b)).ravel(), (
        log_p - norm.logpdf(z, *p[:2]) - log_b
    ).ravel()


def bound_of(terms, num_draws):
    def bound(p):
        chance, log_weight = terms(p)
        if num_draws == 1:
            return chance @ log_weight
        return chance @ (jnp.logaddexp(log_weight[:, None], log_weight) - np.log(2)) @ chance

    return bound


PARAMS = [0.3, 0.8, -0.7, 0.2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "num_draws"),
    [
        (inference.elbo(), 1),
        (inference.elbo(enumerate=["b"]), 1),
        (inference.elbo(3, score=["z"]), 1),
        (inference.elbo(score=["z"], enumerate=["b"]), 1),
        (inference.iw_elbo(2), 2),
    ],
)
def test_gradients_with_a_discrete_site_are_unbiased(objective, num_draws):
    found = estimates(objective, mixed, mixed_guide, PARAMS)
    assert z_independent(found, exactly(bound_of(mixed_terms, num_draws), PARAMS)) < MAX_Z


@pytest.mark.slow
def test_that_check_rejects_a_gradient_without_the_score():
    def naive(key, model, guide):
        run = pp.trace(guide)(key)
        return pp.log_density(model)(run.values) - run.log_density

    found = estimates(naive, mixed, mixed_guide, PARAMS)
    assert z_independent(found, exactly(bound_of(mixed_terms, 1), PARAMS)) > 3 * MAX_Z


def positive(p):
    pp.sample("y", dist.Normal(jnp.log(pp.sample("z", dist.LogNormal(p[3])))), obs=2.0)


def positive_guide(p):
    pp.sample(
        "z",
        dist.TransformedDistribution(
            dist.LogNormal(p[0], p[1]), transforms.AffineTransform(0, -p[2])
        ),
    )


def positive_terms(p):
    loc = p[0] + jnp.log(-p[2])
    z = loc + p[1] * NODES
    return WEIGHTS, norm.logpdf(z, p[3]) + norm.logpdf(2.0, z) - norm.logpdf(z, loc, p[1])


def log_normal_guide(p):
    pp.sample("z", dist.LogNormal(p[0] + jnp.log(-p[2]), p[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "num_draws"), [*itertools.product([positive_guide, log_normal_guide], [1, 2])]
)
def test_gradients_through_draws_are_unbiased(guide, num_draws):
    objective = inference.elbo() if num_draws == 1 else inference.iw_elbo(num_draws)
    found = estimates(objective, positive, guide, PARAMS)
    assert z_independent(found, exactly(bound_of(positive_terms, num_draws), PARAMS)) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("objective", [inference.elbo(), inference.iw_elbo(4)])
def test_at_the_posterior_every_gradient_is_zero(objective):
    found = estimates(objective, positive, log_normal_guide, [1.0, 0.5**0.5, -1.0, 0.0], 20)
    close(found[:, :4], np.tile([norm.logpdf(2.0, 0, 2**0.5), 0, 0, 0], (20, 1)))


@pytest.mark.slow
def test_a_support_that_moves_is_not_biased():
    def guide(p):
        pp.sample("z", dist.Uniform(0, p[0]))

    found = estimates(inference.elbo(), lambda p: pp.sample("z", dist.Normal()), guide, [2.0])
    assert z_independent(found[:, 1], -2 / 3 + 1 / 2) < MAX_Z
    with model_error("'z'", "support has parameters"):
        estimates(inference.elbo(score="z"), guide, guide, [2.0])


@pytest.mark.slow
def test_a_bernoulli_guide():
    def model(p):
        pp.sample("y", dist.Normal(2.0 * pp.sample("b", dist.Bernoulli(0.5))), obs=2.0)

    def guide(p):
        pp.sample("b", dist.Bernoulli(p[0]))

    assert z_independent(estimates(inference.elbo(), model, guide, [0.5])[:, 1], 2.0) < MAX_Z
    summed = inference.elbo(enumerate="b")
    close(estimates(summed, model, guide, [0.880797], 2)[:, 1], np.zeros(2))


@pytest.mark.slow
def test_minibatches_with_local_discrete_latents_are_unbiased():
    y = jnp.array([0.0, 1.0, 3.0])

    def model(p):
        def row(y):
            pp.sample("y", dist.Normal(2.0 * pp.sample("b", dist.Bernoulli(0.5))), obs=y)

        pp.plate("rows", row)(y)

    def guide(p):
        pp.plate("rows", lambda y: pp.sample("b", dist.Bernoulli(logits=p[0] * y)))(y)

    def batched(objective):
        def estimate(key, *pair):
            rows = {"rows": jax.random.randint(jax.random.fold_in(key, 1), (2,), 0, 3)}
            return objective(key, *(pp.minibatch(fun, rows) for fun in pair))

        return estimate

    exact = estimates(inference.elbo(enumerate="b"), model, guide, [0.4], 1)[0]
    for objective in (inference.elbo(), inference.elbo(enumerate="b")):
        assert z_independent(estimates(batched(objective), model, guide, [0.4]), exact) < MAX_Z
    with model_error("minibatch", "biased"):
        estimates(batched(inference.iw_elbo(2)), model, guide, [0.4])


@pytest.mark.slow
def test_a_draw_is_scored_as_it_is_made():
    class AtTwelve(dist.Normal):
        def sample(self, key, sample_shape=()):
            return jnp.full(sample_shape, 12.0)

    class Tanh(transforms.ParameterFreeTransform):
        def __call__(self, x):
            return jnp.tanh(x)

        def _inverse(self, y):
            return jnp.arctanh(y)

        def log_abs_det_jacobian(self, x, y, intermediates=None):
            return 2 * (np.log(2) - x - jax.nn.softplus(-2 * x))

    def bound(key):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        squashed = dist.TransformedDistribution(AtTwelve(), Tanh())
        return inference.elbo()(key, lambda: pp.sample("y", flat), lambda: pp.sample("y", squashed))

    close([bound(KEY), jax.jit(bound)(KEY)], [np.float32(50.305233)] * 2)


@pytest.mark.slow
def test_a_jump_is_refused_unless_the_site_is_scored():
    def model(p):
        pp.factor("f", jnp.where(pp.sample("z", dist.Normal()) > 0, 1.0, 0.0))

    def guide(p):
        pp.sample("z", dist.Normal(p[0]))

    with model_error("'f' may jump as 'z'", "score=['z']"):
        estimates(inference.elbo(), model, guide, [0.0])
    found = estimates(inference.elbo(score="z"), model, guide, [0.0])
    assert z_independent(found[:, 1], norm.pdf(0)) < MAX_Z


def test_a_guide_that_does_not_match_is_an_error_that_lists_the_difference():
    def guide():
        pp.sample("bb", dist.Bernoulli(0.5))
        pp.sample("z", dist.Normal(), sample_shape=2)
        pp.factor("f", 0.0)

    wanted = ("lacks 'b'", "did you mean 'b'", "shape (2,), not ()", "'f' is not a latent")
    with model_error(*wanted, "test_objectives.py"):
        inference.elbo()(KEY, lambda: mixed(PARAMS), guide)


def rows_model(p, y):
    shift = pp.sample("shift", dist.Normal())

    def row(y):
        pp.sample("y", dist.Normal(pp.sample("z", dist.Normal(p[3] + shift))), obs=y)

    pp.plate("rows", row)(y)


def rows_guide(p, y):
    pp.sample("shift", dist.Delta(p[2]))
    pp.plate("rows", lambda y: pp.sample("z", dist.Normal(p[0] * y, p[1])))(y)


def flags_model(p, y):
    def row(y):
        pp.sample("y", dist.Normal(p[3] + pp.sample("z", dist.Bernoulli(0.5))), obs=y)

    pp.plate("rows", row)(y)


def flags_guide(p, y):
    pp.plate("rows", lambda y: pp.sample("z", dist.Bernoulli(logits=p[0] * y + p[1])))(y)


def rows_terms(y, p):
    z = p[0] * y + p[1] * NODES
    return WEIGHTS, norm.logpdf(z, p[3] + p[2]) + norm.logpdf(y, z) - norm.logpdf(z, p[0] * y, p[1])


def flags_terms(y, p):
    log_q = jax.nn.log_sigmoid(np.array([-1, 1]) * (p[0] * y + p[1]))
    return jnp.exp(log_q), np.log(0.5) + norm.logpdf(y, p[3] + np.arange(2)) - log_q


@pytest.mark.slow
@pytest.mark.parametrize("is_discrete", [False, True])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_bound_for_each_row_is_unbiased(is_discrete, is_batched):
    y = np.array([0.5, -1.0, 2.0])
    pair = (flags_model, flags_guide) if is_discrete else (rows_model, rows_guide)

    def objective(key, *funs):
        rows = {"rows": jax.random.randint(jax.random.fold_in(key, 1), (2,), 0, 3)}
        funs = [pp.minibatch(fun, rows) if is_batched else fun for fun in funs]
        return inference.iw_elbo(2, per="rows")(key, *funs)

    def truth(p):
        terms = flags_terms if is_discrete else rows_terms
        total = sum(bound_of(functools.partial(terms, one), 2)(p) for one in y)
        return total + (0 if is_discrete else norm.logpdf(p[2]))

    found = estimates(objective, *(functools.partial(fun, y=y) for fun in pair), PARAMS)
    moves = found.std(0) > 0
    assert z_independent(found[:, moves], exactly(truth, PARAMS)[moves]) < MAX_Z


def test_per_must_name_a_plate():
    with model_error("'row'", "'rows'"):
        inference.iw_elbo(2, per="row")(KEY, flags_model, flags_guide, PARAMS, np.zeros(3))


@pytest.mark.slow
def test_a_rows_gradient_does_not_hear_the_other_rows_and_is_exact_if_enumerated():
    def slopes(objective, num_rows, count):
        y = np.full(num_rows, 0.9)
        guide = lambda x: pp.sample("z", dist.Bernoulli(logits=x))  # noqa: E731
        bound = lambda x, key: objective(key, lambda: flags_model(PARAMS, y), lambda: guide(x))  # noqa: E731
        keys = jax.random.split(KEY, count)
        return jax.jit(jax.vmap(jax.grad(bound), (None, 0)))(jnp.ones(num_rows), keys)[:, 0]

    one, many = (slopes(inference.elbo(), n, 4000) for n in (1, 1000))
    exact = slopes(inference.elbo(enumerate="z"), 10_000, 2)
    assert many.var() < 1.2 * one.var() and exact[0] == exact[1]
    assert z_independent(many, exact[0]) < MAX_Z
