import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from jax import lax
from numpyro.distributions import constraints
from scipy import integrate, stats

import probprim as pp

logpdf = stats.norm.logpdf


def chain():
    a = pp.sample("alpha", dist.Normal())
    b = lax.map(lambda shift: pp.sample("beta", dist.Normal(a + shift)), jnp.arange(2.0))
    c = jax.vmap(lambda one: pp.sample("gamma", dist.Normal(one)))(b)
    return pp.deterministic("total", c.sum())


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3])
def test_transformations_nest_in_any_order(order):
    steps = [
        lambda m, prefix: pp.substitute(m, {prefix + "alpha": 0.5}),
        lambda m, prefix: pp.intervene(m, {prefix + "beta": [1.0, 2.0]}),
        lambda m, prefix: pp.condition(m, {prefix + "gamma": [0.0, 4.0]}),
        lambda m, prefix: pp.scope(m, "s"),
    ]
    model = chain
    for place, step in enumerate(order):
        model = steps[step](model, "s/" * (3 in order[:place]))
    run = pp.trace(model)(KEY)
    close(run.values, {"s/alpha": 0.5})
    close(run.deterministic, {"s/beta": np.array([1.0, 2.0]), "s/total": 4.0})
    close(run.log_density, logpdf([0.5, 1, 2]).sum())
    close(pp.log_density(model)({"s/alpha": 3.0, "s/total": 99.0}), logpdf([3, 1, 2]).sum())


def test_transformations_work_under_jit_vmap_and_grad():
    def score(y, forced):
        model = pp.intervene(pp.condition(chain, {"gamma": y}), {"beta": forced})
        return pp.unconstrain(pp.scope(model, "s"))().log_density(jnp.zeros(1))

    y, forced = jnp.arange(6.0).reshape(3, 2), jnp.ones(2)
    gradients = jax.jit(jax.vmap(jax.grad(score, (0, 1)), (0, None)))(y, forced)
    close(gradients, (1 - y, y - 1))


def test_a_trace_is_a_pure_differentiable_function():
    run = pp.trace(lambda m: pp.sample("x", dist.Normal(3 * m)))
    keys = jax.random.split(KEY, 2)
    close(jax.jit(jax.vmap(run, (0, None)))(keys, 1.0).output[1], run(keys[1], 1.0).output)
    close(jax.grad(lambda m: run(KEY, m).values["x"])(1.0), 3.0)
    close(run(jax.random.PRNGKey(0), 1.0).output, run(KEY, 1.0).output)


def test_a_transformed_submodel_may_close_over_latents():
    def model(y):
        m = pp.sample("m", dist.Normal())

        def row(one):
            inner = pp.condition(lambda: pp.sample("y", dist.Normal(m)), {"y": one})
            return pp.scope(inner, "row")()

        jax.vmap(row)(y)
        prior = pp.log_density(lambda: pp.sample("z", dist.Normal()))
        pp.factor("slope", jax.grad(prior)({"z": m})["z"])

    close(pp.log_density(model)({"m": 1.0}, [2.0, 4.0]), logpdf([1, 1, 3]).sum() - 1)


def noisy(x):
    mean = pp.deterministic("mean", pp.sample("slope", dist.Normal()) * x)
    return pp.sample("outcome", dist.Normal(mean))


def test_condition_enlarges_a_site_as_obs_does():
    observed = pp.condition(noisy, {"outcome": [1.0, 2.0, 3.0]})
    close(pp.log_density(observed)({"slope": 1.0}, 1.0), logpdf([1, 0, 1, 2]).sum())
    assert pp.trace(observed)(KEY, 1.0).output.shape == (3,)
    draws = pp.predict(observed)(KEY, {"slope": np.zeros(4000)}, 1.0)["outcome"]
    assert z_independent(draws[:, :, None] * draws[:, None, :], np.eye(3)) < MAX_Z


def test_an_enlarged_site_may_be_returned_through_control_flow():
    def model():
        return jax.jit(lambda: lax.map(noisy, jnp.ones(2)))()

    assert pp.trace(pp.condition(model, {"outcome": np.ones((2, 5))}))(KEY).output.shape == (2, 5)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: noisy(1.0) + 1, (3,)),
        (lambda: jax.vmap(noisy)(jnp.ones(2)).sum(), (2, 3)),
        (lambda: lax.scan(lambda x, _: (noisy(x), None), 1.0, length=2), (2, 3)),
        (lambda: lax.cond(True, noisy, lambda x: x, 1.0), (3,)),
    ],
)
def test_an_enlarged_site_may_not_be_computed_with(model, shape):
    with model_error("'outcome'", "sample_shape"):
        pp.trace(pp.condition(model, {"outcome": np.ones(shape)}))(KEY)


def test_a_second_condition_replaces_the_data():
    model = pp.condition(pp.condition(noisy, {"outcome": 5.0}), {"outcome": 1.0})
    close(pp.log_density(model)({"slope": 0.0}, 1.0), logpdf([0, 1]).sum())


USES = {
    "condition": lambda v: pp.trace(pp.condition(noisy, v))(KEY, 1.0),
    "substitute": lambda v: pp.trace(pp.substitute(noisy, v))(KEY, 1.0),
    "intervene": lambda v: pp.trace(pp.intervene(noisy, v))(KEY, 1.0),
    "predict": lambda v: pp.predict(noisy)(KEY, v, 1.0),
    "log_density": lambda v: pp.log_density(noisy)({"slope": 0.0} | v, 1.0),
    "unconstrain": lambda v: pp.unconstrain(noisy)(1.0).unconstrain({"slope": 0.0} | v),
    "interpret": lambda v: pp.interpret(noisy, None)(KEY, v, 1.0),
}


@pytest.mark.parametrize("use", USES)
def test_a_misspelt_name_suggests_the_right_one(use):
    with model_error(use, "'outcoem'", "Did you mean 'outcome'?", "test_transformations.py"):
        USES[use]({"outcoem": 1.0})


@pytest.mark.parametrize("use", ["substitute", "intervene", "log_density", "unconstrain"])
def test_other_values_have_exactly_their_sites_shape(use):
    with model_error("'outcome'", "(1,)", "()"):
        USES[use]({"outcome": [1.0]})


def test_names_must_suit_their_use():
    with model_error("no value for 'outcome'"):
        pp.log_density(noisy)({"slope": 0.0}, 1.0)
    with model_error("'outcome'", "observed"):
        pp.log_density(pp.condition(noisy, {"outcome": 1.0}))({"slope": 0.0, "outcome": 2.0}, 1.0)
    assert USES["condition"]({"mean": 2.0}).deterministic["slope"] == 2.0
    with model_error("'gamma'", "(3,)", "(2,)"):
        pp.trace(pp.condition(chain, {"gamma": np.zeros(3)}))(KEY)
    with model_error("jax.random.key"):
        pp.trace(chain)(0)


def test_predict_computes_deterministic_values_anew():
    samples = {"slope": [2.0, 3.0], "mean": np.zeros((2, 7))}
    close(pp.predict(noisy)(KEY, samples, [10, 20])["mean"], [[20, 40], [30, 60]])
    close(pp.predict(noisy)(KEY, samples, [1, 2, 3])["mean"], [[2, 4, 6], [3, 6, 9]])


def test_predict_keeps_leading_axes_and_draws_each_afresh():
    draws = pp.predict(noisy, num_samples=5)(KEY, {"slope": np.zeros((4, 3))}, [1.0, 2.0])
    assert set(draws) == {"mean", "outcome"}
    assert draws["outcome"].shape == (4, 3, 5, 2)
    assert len(np.unique(draws["outcome"])) == 120
    with model_error("'outcome'", "(3,)", "(2,)"):
        pp.predict(noisy)(KEY, {"slope": np.zeros(2), "outcome": np.zeros(3)}, 1.0)


def test_predict_feeds_fresh_observations_forward():
    def model(y):
        return lax.scan(lambda x, obs: (pp.sample("y", dist.Normal(x), obs=obs), None), 0.0, y)

    y = pp.predict(model, num_samples=4000)(KEY, {}, [50.0, 50.0, 50.0])["y"]
    assert z_independent(y**2, [1, 2, 3]) < MAX_Z


def nested_supports(y):
    a = pp.sample("a", dist.Uniform(1, 3))
    b = pp.sample("b", dist.Uniform(0, a))
    pp.sample("y", dist.Normal(b), obs=y)
    pp.factor("f", -a)


def test_a_target_includes_the_jacobian_of_a_support_that_depends_on_a_latent(x64):
    target = pp.unconstrain(nested_supports)(0.5)
    grid = np.linspace(-20, 20, 201)
    points = np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2)
    close(np.exp(jax.vmap(target.log_prior)(points)).sum() * 0.2**2, 1.0, 1e-6)
    x = jnp.array([0.3, -0.4])
    values = target.constrain(x)
    close(target.log_likelihood(x), logpdf(0.5 - values["b"]) - values["a"])
    close(target.log_density(x), target.log_prior(x) + target.log_likelihood(x))
    close(target.unconstrain(values), x)
    close(jax.jit(lambda t: t.precompute().log_density(x))(target), target.log_density(x))


@pytest.mark.slow
def test_x_holds_the_sites_in_program_order_with_sizes_from_their_bijections():
    def model():
        pp.sample("z", dist.Dirichlet(jnp.ones(4)), sample_shape=2)
        lax.map(lambda _: pp.sample("m", dist.LKJCholesky(3)), jnp.arange(2))
        pp.sample("a", {"s": dist.ZeroSumNormal(1.0, (5,)), "t": dist.HalfNormal()})

    target = pp.unconstrain(model)()
    assert list(target.slices.items()) == [
        ("z", slice(0, 6)),
        ("m", slice(6, 12)),
        ("a", slice(12, 17)),
    ]
    x = jnp.linspace(-1, 1, target.size)
    close(target.unconstrain(target.constrain(x)), x, 1e-4)
    assert np.isfinite(pp.log_density(model)(target.constrain(x)))
    with model_error("(17,)", "(16,)"):
        target.log_density(x[1:])
    with model_error("'z'", "support"):
        target.unconstrain({"z": np.full((2, 4), 0.1)}, fill=x)


def test_an_inactive_latent_has_a_standard_normal_pseudo_prior(x64):
    def model():
        a = pp.sample("a", dist.Normal(1, 1))
        lax.cond(a > 0, lambda: pp.sample("b", dist.Exponential(2.0)), lambda: 0.0)

    target = pp.unconstrain(model)()
    close(target.log_prior(jnp.array([-1.0, 0.7])), logpdf(-2) + logpdf(0.7))
    density = lambda b: np.exp(target.log_prior(np.array([0.5, b])))  # noqa: E731
    close(integrate.quad(density, -30, 5)[0], stats.norm.pdf(0.5), 1e-6)


def test_a_latent_that_came_through_its_bijection_is_not_masked():
    def model():
        pp.sample("x", dist.ImproperUniform(constraints.greater_than(1.0), (), ()))
        pp.sample("r", dist.ImproperUniform(constraints.corr_matrix, (), (10, 10)))

    target = pp.unconstrain(model)()
    x = jax.random.uniform(KEY, (target.size,), minval=-2, maxval=2).at[0].set(-17)
    assert np.isfinite(target.log_density(x))


def test_latents_without_coordinates_are_refused():
    with model_error("'k'", "discrete", "pp.marginalize", "gibbs"):
        pp.unconstrain(lambda: pp.sample("k", dist.Poisson(1.0)))()
    with model_error("'u'", "no bijection"):
        pp.unconstrain(lambda: pp.sample("u", dist.ProjectedNormal(jnp.ones(3))))()
