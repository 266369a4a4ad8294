import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from numpyro.distributions import constraints
from scipy import stats

import probprim as pp

HERE = "test_sites.py"


def one_site(d, **options):
    return lambda: pp.sample("x", d, **options)


def layer():
    return {"w": dist.Normal(jnp.zeros((2, 3)), 1), "b": dist.Normal(jnp.zeros(3), 2)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class NormalGamma:
    shape: float

    support = {"mean": constraints.real, "precision": constraints.positive}  # noqa: RUF012

    def sample(self, key):
        first, second = jax.random.split(key)
        precision = dist.Gamma(self.shape).sample(first)
        return {"mean": dist.Normal(0, precision**-0.5).sample(second), "precision": precision}

    def log_prob(self, value):
        mean = dist.Normal(0, value["precision"] ** -0.5).log_prob(value["mean"])
        return mean + dist.Gamma(self.shape).log_prob(value["precision"])


def test_a_trace_holds_every_kind_of_site():
    def model(y, *, scale):
        m = pp.sample("m", dist.Normal(0, scale))
        pp.factor("tilt", -m)
        both = pp.deterministic("both", {"m": m, "twice": (2 * m,)})
        pp.sample("y", dist.Normal(both["twice"][0], 1), obs=y)
        return "label", m

    run = pp.trace(model)(KEY, [1.0, 2.0], scale=3.0)
    m = float(run.values["m"])
    expected = {"m": stats.norm.logpdf(m, 0, 3), "tilt": -m, "y": stats.norm.logpdf([1, 2], 2 * m)}
    close(run.log_probs, expected)
    close(run.log_density, sum(map(np.sum, expected.values())))
    close(run.observed, {"y": np.array([1.0, 2.0])})
    close(run.deterministic, {"both": {"m": m, "twice": (2 * m,)}})
    assert run.output == ("label", m)


def test_a_pytree_of_distributions_is_one_site():
    zeros = {"w": np.zeros((2, 3)), "b": [0, 0, 0]}
    expected = 6 * stats.norm.logpdf(0) + 3 * stats.norm.logpdf(0, scale=2)
    close(pp.log_density(one_site(layer()))({"x": zeros}), expected)
    run = pp.trace(one_site(layer(), sample_shape=(4,)))(KEY)
    assert jax.tree.map(jnp.shape, run.output) == {"w": (4, 2, 3), "b": (4, 3)}
    assert run.log_probs["x"].shape == (4,)


def test_leaves_of_a_pytree_site_are_independent():
    a, b = pp.trace(one_site([dist.Normal(), dist.Normal()], sample_shape=4000))(KEY).output
    assert z_independent(a * b, 0) < MAX_Z


def test_the_distribution_decides_whether_a_list_is_a_tree():
    as_tree = one_site([dist.Normal(), dist.Exponential()], obs=[1.0, 2.0])
    close(pp.log_density(as_tree)({}), stats.norm.logpdf(1) - 2)
    assert pp.trace(one_site(dist.Normal(), obs=[1.0, 2.0]))(KEY).output.shape == (2,)


@pytest.mark.slow
def test_a_users_distribution_over_pytrees():
    model = one_site(NormalGamma(3.0))
    value = {"mean": 0.5, "precision": 4.0}
    expected = stats.gamma.logpdf(4, 3) + stats.norm.logpdf(0.5, 0, 0.5)
    close(pp.log_density(model)({"x": value}), expected)
    assert pp.log_density(model)({"x": value | {"precision": -1.0}}) == -np.inf
    target = pp.unconstrain(model)()
    close(target.log_density(target.unconstrain({"x": value})), expected + np.log(4))
    run = pp.trace(one_site(NormalGamma(3.0), sample_shape=(2000, 2)))(KEY)
    assert run.log_probs["x"].shape == (2000, 2)
    assert z_independent(run.output["precision"], 3) < MAX_Z
    twice = jax.tree.map(lambda x: [x, x], value)
    close(pp.log_density(pp.condition(model, {"x": twice}))({}), 2 * expected)
    close(pp.log_density(one_site(NormalGamma(3.0), obs=twice, mask=[True, False]))({}), expected)


@pytest.mark.slow
def test_adding_a_site_changes_no_other_sites_noise():
    def model(extra):
        def step(_):
            if extra:
                pp.sample("extra", dist.Normal())
            return pp.sample("x", dist.Normal())

        if extra:
            jax.vmap(lambda _: pp.sample("before", dist.Normal()))(jnp.arange(2))
        return jax.lax.map(step, jnp.arange(3))

    close(pp.trace(model)(KEY, True).output, pp.trace(model)(KEY, False).output, 1e-6)


@pytest.mark.slow
def test_another_process_makes_the_same_draws_and_the_same_program():
    script = """
import hashlib, jax, numpyro.distributions as dist, probprim as pp
run = pp.trace(lambda a, b, c: pp.sample("x", dist.StudentT(a, b, c)))
args = jax.random.key(1), 3.0, 1.0, 2.0
print(run(*args).output, hashlib.md5(jax.jit(run).lower(*args).as_text().encode()).hexdigest())
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("d", "value"),
    [
        (dist.Exponential(1.0), -1.0),
        (dist.Uniform(0, 1), 2.0),
        (dist.Poisson(3.0), 2.5),
        (dist.Bernoulli(0.7), 2),
        (dist.Categorical(jnp.ones(3) / 3), -1),
        (dist.Categorical(jnp.ones(3) / 3), 3),
        (dist.Dirichlet(jnp.ones(2)), [0.5, 0.7]),
        (dist.LogNormal().expand((2,)).to_event(), [1.0, -1.0]),
    ],
)
def test_outside_the_support_the_density_is_minus_infinity(d, value):
    assert jax.jit(pp.log_density(one_site(d)))({"x": jnp.asarray(value)}) == -np.inf


def test_minus_infinity_survives_the_nans_that_follow_it():
    def model():
        variance = pp.sample("variance", dist.Exponential())
        pp.sample("y", dist.Normal(jnp.sqrt(variance)), obs=1.0)

    assert pp.log_density(model)({"variance": -1.0}) == -np.inf


@pytest.mark.slow
def test_a_large_float32_simplex_is_inside_its_support():
    run = pp.trace(one_site(dist.Dirichlet(jnp.full(500, 5.0)), sample_shape=100))(KEY)
    assert np.isfinite(run.log_density)


@pytest.mark.parametrize("hidden", [0.0, -1e6, np.nan])
@pytest.mark.parametrize("by_method", [False, True])
def test_what_a_mask_hides_is_not_looked_at(hidden, by_method):
    def model(y, mask):
        d = dist.Exponential(pp.sample("rate", dist.Exponential()))
        pp.sample("y", d.mask(mask) if by_method else d, obs=y, mask=None if by_method else mask)

    args = np.array([1.0, hidden, 3.0]), np.array([True, False, True])
    value, gradient = jax.value_and_grad(pp.log_density(model))({"rate": 2.0}, *args)
    close((value, gradient["rate"]), (-2 + 2 * np.log(2) - 8, -1 + 2 / 2 - 4.0))


def test_a_mask_waits_for_condition():
    model = one_site(dist.Normal(jnp.zeros(2)), mask=[True, False])
    close(pp.log_density(model)({"x": [0, 0]}), 2 * stats.norm.logpdf(0))
    close(pp.log_density(pp.condition(model, {"x": [0, 9]}))({}), stats.norm.logpdf(0))


def test_an_improper_prior_scores_but_cannot_be_simulated():
    model = one_site(dist.ImproperUniform(constraints.positive, (), (2,)))
    assert pp.log_density(model)({"x": [1.0, 2.0]}) == 0
    assert pp.log_density(model)({"x": [1.0, -2.0]}) == -np.inf
    assert pp.trace(pp.substitute(model, {"x": [1.0, 2.0]}))(KEY).log_density == 0
    with model_error("'x'", "improper", HERE):
        pp.trace(model)(KEY)


def test_an_error_gives_the_site_the_line_and_the_remedy():
    def regression(y):
        pp.sample("y", dist.Normal(jnp.zeros(100), 1), obs=y)

    line = regression.__code__.co_firstlineno + 1
    with model_error(
        "site 'y' has shape (100, 1)",
        "10,000 points instead of 100",
        f'at {HERE}:{line} in regression: pp.sample("y"',
        "Reshape the value to (100,)",
    ):
        pp.trace(regression)(KEY, np.zeros((100, 1)))


class NotAPytree:
    support = constraints.real
    sample = log_prob = None


def twice():
    for _ in range(2):
        pp.sample("x", dist.Normal())


def sliced_distribution():
    return jax.vmap(lambda d: pp.sample("x", d))(dist.Normal(jnp.zeros(3), jnp.ones(3)))


def built_by_vmap(cls, *args):
    return lambda: pp.sample("x", jax.vmap(cls)(*args))


MISTAKES = {
    "used twice": twice,
    "not a distribution": one_site(dist.Normal),
    "must be a pytree": one_site(NotAPytree()),
    "sample_shape": one_site(dist.Normal(), sample_shape=(-1,)),
    "has shape (1,)": one_site(dist.Dirichlet(jnp.ones(3)), obs=[1.0]),
    "has shape ()": one_site(dist.Normal(jnp.zeros(3)), obs=1.0),
    "structure": one_site(layer(), obs={"w": 0.0}),
    "not an array of numbers": one_site(dist.Normal(), obs=["a"]),
    "one flag for each draw": one_site(dist.Normal(), obs=[1.0, 2.0], mask=[True] * 3),
    "booleans": one_site(dist.Normal(), obs=[1.0, 2.0], mask=[0.5, 1.0]),
    "batch_shape ()": built_by_vmap(dist.Normal, jnp.zeros(3), jnp.ones(3)),
    "does not match": built_by_vmap(dist.Dirichlet, jnp.ones((3, 3))),
    "vmap or scan": built_by_vmap(lambda m: dist.LogNormal(m).expand((2,)), jnp.zeros(3)),
    "batch_shape (3,)": sliced_distribution,
}


@pytest.mark.parametrize("fragment", MISTAKES)
def test_mistakes_name_the_site(fragment):
    with model_error("'x'", HERE, fragment):
        pp.trace(MISTAKES[fragment])(KEY)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.vmap(f, axis_size=2)])
def test_a_bare_call_points_to_trace(wrap):
    with model_error("'x'", "pp.trace"):
        wrap(one_site(dist.Normal()))()


def test_a_site_is_an_equation_in_the_jaxpr():
    (eqn,) = jax.make_jaxpr(one_site({"a": dist.Normal(), "b": dist.Normal()}))().eqns
    assert (eqn.primitive.name, len(eqn.outvars)) == ("sample", 2)
