import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_chains
from jax import lax

import probprim as pp
from probprim import inference
from probprim.jaxpr import costs

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(12, 3)), RNG.normal(size=12), np.arange(12) % 3
COUNTS = np.ma.array(RNG.poisson(3, 12), mask=np.arange(12) == 4)


def mixture():
    weights = pp.sample("weights", dist.Dirichlet(jnp.ones(3)))
    means = pp.sample("means", dist.Normal(0, 3), sample_shape=3)
    precisions = pp.sample("precisions", dist.Gamma(2.0, 2.0), sample_shape=3)

    def row(y):
        z = pp.sample("z", dist.Categorical(weights))
        pp.sample("y", dist.Normal(means[z], 1 / jnp.sqrt(precisions[z])), obs=y)

    pp.plate("rows", row)(Y)


def regression():
    variance = pp.sample("variance", dist.InverseGamma(3.0, 2.0))
    spread = pp.sample("spread", dist.Gamma(2.0))
    b = pp.sample("b", dist.Normal(0, spread**-0.5), sample_shape=3)
    a = pp.sample("a", dist.Normal(1.0, 2.0))
    keep = pp.sample("keep", dist.Bernoulli(0.5), sample_shape=3)
    pp.sample("y", dist.Normal(a + X @ (b * keep), 2 * variance**0.5), obs=Y)


def counts():
    rate = pp.sample("rate", dist.Exponential(0.5))
    rates = pp.sample("rates", dist.Gamma(2.0, rate), sample_shape=3)
    chance = pp.sample("chance", dist.Beta(2.0, 3.0), sample_shape=2)
    is_on = pp.sample("is_on", dist.Bernoulli(chance[0]), sample_shape=12)
    pp.sample("k", dist.Binomial(9, chance[GROUP % 2]), obs=COUNTS)
    pp.sample("n", dist.Poisson(jnp.where(is_on, 1.5 * rates[GROUP], 0.7)), obs=COUNTS)


def chain():
    moves = pp.sample("moves", dist.Dirichlet(jnp.ones((2, 2))))

    def step(carry, y):
        state = pp.sample("state", dist.Categorical(moves[carry[0]]))
        level = pp.sample("level", dist.Normal(0.8 * carry[1] + state))
        pp.sample("y", dist.Normal(level), obs=y)
        return (state, level), None

    pp.sample("start", dist.DiscreteUniform(2, 5))
    lax.scan(step, (0, 0.0), Y)


FAMILIES = {
    mixture: {
        "weights": dist.Dirichlet,
        "means": dist.Normal,
        "precisions": dist.Gamma,
        "z": dist.CategoricalLogits,
    },
    regression: {
        "variance": dist.InverseGamma,
        "spread": dist.Gamma,
        "b": dist.MultivariateNormal,
        "a": dist.Normal,
        "keep": dist.Distribution,
    },
    counts: {
        "rate": dist.Gamma,
        "rates": dist.Gamma,
        "chance": dist.Beta,
        "is_on": dist.BernoulliLogits,
    },
    chain: {
        "moves": dist.Dirichlet,
        "state": dist.Distribution,
        "level": dist.MultivariateNormal,
        "start": dist.Distribution,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [(model, name) for model, names in FAMILIES.items() for name in names],
)
def test_a_conditional_is_the_joint_density_but_for_a_constant(model, name):
    values = dict(pp.trace(model)(KEY).values)
    conditional = pp.complete_conditional(model, name)(values)
    assert isinstance(conditional, FAMILIES[model][name])
    draws = conditional.sample(KEY, (6,))
    joint = jax.vmap(lambda x: pp.log_density(model)(values | {name: x}))(draws)
    own = conditional.log_prob(draws).reshape(6, -1).sum(1)
    assert np.ptp(own) > 0.1 or name == "start"
    assert np.ptp(joint - own) < 2e-5 * np.abs(joint).max() + 1e-4


@pytest.mark.slow
def test_a_precise_gamma_keeps_its_digits():
    def model(y):
        pp.sample("y", dist.Normal(0, pp.sample("t", dist.Gamma(1e-3, 1e-9)) ** -0.5), obs=y)

    found = pp.complete_conditional(model, "t")({}, np.full(10_000, 1e-4))
    np.testing.assert_allclose([found.concentration, found.rate], [5000.001, 5.0001e-5], 1e-4)


def two_parts(near, far):
    pp.sample("near", dist.Normal(pp.sample("a", dist.Normal())), obs=near)
    pp.sample("far", dist.Cauchy(pp.sample("b", dist.Normal())), obs=far)


def work(fun, *args):
    jaxpr = jax.make_jaxpr(fun)(*args)
    used = jax.interpreters.partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))[0]
    return costs.total(used, costs.elements)


@pytest.mark.slow
def test_the_work_does_not_grow_with_data_outside_the_blanket():
    def works(size):
        data = np.ones(5), np.ones(size)
        target = pp.unconstrain(two_parts)(*data)
        block = target.given([0.0, 0.5], ["a"])
        close(block.log_density([0.3]), target.log_density([0.3, 0.5]))
        close(block.log_prior([0.3]), target.log_prior([0.3, 0.5]))
        mean = lambda b: pp.complete_conditional(two_parts, "a")({"b": b}, *data).mean  # noqa: E731
        funs = (jax.value_and_grad(x.log_density) for x in (block, target))
        return work(mean, 0.0), *map(work, funs, (np.zeros(1), np.zeros(2)))

    small, large = works(100), works(10_000)
    assert small[:2] == large[:2] and large[2] > 50 * small[2]


@pytest.mark.slow
def test_a_held_latent_whose_support_moves_brings_its_children_into_the_blanket():
    def model():
        inner = pp.sample("inner", dist.Uniform(0, pp.sample("top", dist.LogNormal())))
        pp.sample("y", dist.Normal(inner), obs=0.5)
        two_parts(np.ones(3), np.ones(50))

    target = pp.unconstrain(model)()
    close(target.given(jnp.ones(4), ["top"]).log_density([0.2]), target.log_density([0.2, 1, 1, 1]))


@pytest.mark.slow
def test_gibbs_draws_a_block_of_none_from_its_conditional():
    def model():
        precision = pp.sample("precision", dist.Gamma(3.0, 2.0))
        mean = pp.sample("mean", dist.Normal(0, precision**-0.5))
        pp.sample("y", dist.Normal(mean, precision**-0.5), obs=Y)
        pp.sample("other", dist.Logistic(2.0))

    run = inference.mcmc(model, inference.gibbs({"mean": None, "precision": None}))(KEY)
    rate = 2 + (Y @ Y - Y.sum() ** 2 / 13) / 2
    for name, truth in (("mean", Y.sum() / 13), ("precision", 9 / rate), ("other", 2)):
        assert z_chains(run.samples[name], truth) < MAX_Z
    assert z_chains(run.samples["precision"], 8 / rate) > MAX_Z


def child(prior, make):
    return lambda: pp.sample("y", make(pp.sample("x", prior)), obs=1)


REFUSALS = {
    "family": (child(dist.HalfNormal(), dist.Poisson), "is not Normal"),
    "nonlinear": (child(dist.Normal(), lambda x: dist.Normal(x**2)), "affine"),
    "child": (child(dist.Normal(), dist.Cauchy), "not only through"),
    "scale": (child(dist.Gamma(2.0), lambda x: dist.Normal(0, x)), "no conjugate function"),
    "shift": (child(dist.Gamma(2.0), lambda x: dist.Poisson(x + 1)), "no conjugate function"),
    "product": (child(dist.Beta(2, 2), lambda x: dist.Bernoulli(x / 2)), "no conjugate function"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_is_not_conjugate_is_refused_with_its_line(case):
    with model_error("'x'", REFUSALS[case][1], "test_conditionals.py"):
        pp.complete_conditional(REFUSALS[case][0], "x")({})


def test_data_and_values_that_their_sites_cannot_take_are_refused():
    def model(y):
        p = pp.sample("p", dist.Dirichlet(jnp.ones(3)))
        pp.sample("y", dist.Categorical(p), obs=y)
        pp.sample("z", dist.Categorical(p))

    conditional = pp.complete_conditional(model, "p")
    close(conditional({"z": 2}, [0, 1]).concentration, [2, 2, 2])
    for name, z, y in (("'y'", 2, [1, 3]), ("'z'", 3, [0, 1])):
        with model_error(name):
            conditional({"z": z}, y)


def test_a_change_point_has_a_categorical():
    def model(y):
        k = pp.sample("k", dist.DiscreteUniform(1, 2))
        pp.sample("y", dist.Normal(jnp.arange(3) >= k), obs=y)

    probs = pp.complete_conditional(model, "k")({}, np.ones(3)).probs
    close(probs, np.array([0, 1, np.exp(-0.5)]) / (1 + np.exp(-0.5)))
