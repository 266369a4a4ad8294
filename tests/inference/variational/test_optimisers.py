"""Optax's optimisers as it documents them, and derivatives through a fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, close, model_error, tolerated

import probprim as pp
from probprim import inference

START = {"loc": 0.0, "log_scale": -0.25}


def model():
    pp.sample("x", dist.Normal(2.0, 0.5))
    pp.factor("constant", -3.0)


def guide(params):
    pp.sample("x", dist.Normal(params["loc"], jnp.exp(params["log_scale"])))


def fitted(optimizer, **options):
    with tolerated("converged", "k-hat"):
        return inference.vi(
            model, inference.custom_guide(guide, START), optimizer=optimizer, **options
        )(KEY)


def by_path(params):
    return jax.tree.map_with_path(
        lambda path, _: "frozen" if "scale" in str(path) else "free", params
    )


@pytest.mark.slow
@pytest.mark.parametrize("labels", [by_path, {"loc": "free", "log_scale": "frozen"}])
def test_an_optimiser_sees_the_users_own_tree(labels):
    parts = {"free": optax.adam(0.02), "frozen": optax.set_to_zero()}
    params = fitted(optax.partition(parts, labels)).params
    assert params["log_scale"] == -0.25 and abs(params["loc"] - 2) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("guide", [inference.mean_field(), inference.full_rank()])
def test_an_automatic_guide_shows_the_fields_of_its_result(guide):
    seen = []
    optimizer = optax.chain(optax.stateless(lambda x, _: seen.append(x) or x), optax.adam(0.02))
    with tolerated("converged"):
        params = inference.vi(model, guide, optimizer=optimizer, num_steps=300)(KEY).params
    assert jax.tree.structure(seen[-1]) == jax.tree.structure(params)
    assert abs(params.loc[0] - 2) < 0.1


@pytest.mark.slow
def test_with_model_parameters_it_sees_a_pair():
    def learnt(params):
        pp.sample("y", dist.Normal(params["loc"], jnp.exp(params["log_scale"])), obs=[1.0, 3.0])
        model()

    optimizer = optax.partition({"free": optax.adam(0.02), "frozen": optax.set_to_zero()}, by_path)
    for own in (
        None,
        inference.custom_guide(lambda loc: pp.sample("x", dist.Normal(loc, 0.5)), 0.0),
    ):
        run = inference.vi(learnt, own, optimizer=optimizer, model_params=START, num_steps=1000)
        with tolerated("converged"):
            params = run(KEY).model_params
        assert params["log_scale"] == -0.25 and abs(params["loc"] - 2) < 0.05


OPTIMISERS = {
    "lbfgs": optax.lbfgs(),
    "polyak": optax.polyak_sgd(0.05, f_min=2.0),
    "plateau": optax.chain(
        optax.adam(0.05), optax.contrib.reduce_on_plateau(0.5, accumulation_size=20)
    ),
    "masked": optax.adamw(0.02, mask={"loc": False, "log_scale": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_gets_the_arguments_that_it_asks_for(name):
    close(fitted(OPTIMISERS[name]).params, {"loc": 2.0, "log_scale": np.log(0.5)}, 0.03)


@pytest.mark.slow
def test_an_automatic_guide_can_be_fitted_by_line_searches():
    def skewed():
        pp.sample("x", dist.Gamma(10.0))

    with tolerated("k-hat"):
        fit = inference.vi(skewed, optimizer=optax.lbfgs())(KEY)
    close(fit.params.loc, np.array([np.log(10) - 0.05]), 0.01)


def shrunk(scale):
    x = pp.sample("x", dist.Normal(0.0, scale), sample_shape=2)
    pp.sample("y", dist.Normal(jnp.array([x[0], x[0] + x[1]])), obs=[3.0, 1.0])


def exact(scale, is_diagonal):
    design = jnp.array([[1.0, 0.0], [1.0, 1.0]])
    precision = jnp.eye(2) / scale**2 + design.T @ design
    sds = jnp.diag(precision) ** -0.5 if is_diagonal else jnp.diag(jnp.linalg.inv(precision)) ** 0.5
    return jnp.linalg.solve(precision, design.T @ jnp.array([3.0, 1.0])), sds


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        inference.laplace,
        inference.vi,
        functools.partial(inference.vi, guide=inference.mean_field()),
    ],
)
def test_a_gaussian_fit_has_the_derivative_of_its_optimum(method):
    is_diagonal = isinstance(method, functools.partial)

    def moments(scale):
        q = method(shrunk)(KEY, scale).params
        return q.loc, q.scale if is_diagonal else jnp.linalg.norm(q.scale_tril, axis=1)

    expected = jax.jacfwd(exact)(0.7, is_diagonal)
    close(
        jax.jacrev(moments)(0.7) if is_diagonal else jax.jvp(moments, (0.7,), (1.0,))[1],
        expected,
        0.03,
    )


@pytest.mark.slow
def test_the_elbo_and_the_draws_follow_a_prior_that_is_closed_over():
    def results(scale):
        fit = inference.laplace(lambda: shrunk(scale))(KEY)
        return fit.elbo, fit.sample(KEY, 3)["x"]

    expected = jax.tree.map(lambda a, b: (a - b) / 0.02, results(0.71), results(0.69))
    close(jax.jacfwd(jax.jit(results))(0.7), expected, 0.01)
    with model_error("derivative of a fit"):
        jax.eval_shape(jax.hessian(lambda scale: results(scale)[0]), 0.7)


@pytest.mark.parametrize(
    "method",
    [
        inference.mcmc,
        inference.pathfinder,
        functools.partial(inference.smc, num_particles=10),
        functools.partial(inference.vi, guide=inference.low_rank(1)),
        functools.partial(
            inference.vi,
            guide=inference.custom_guide(
                lambda loc, _: pp.sample("x", dist.Normal(loc)), jnp.zeros(2)
            ),
        ),
    ],
)
def test_other_derivatives_are_refused(method):
    with model_error("cannot be differentiated", "stop_gradient"):
        jax.jvp(lambda scale: method(shrunk)(KEY, scale).num_gradients, (0.7,), (1.0,))
