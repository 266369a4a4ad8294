import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from jax import lax
from jax.scipy.stats import norm

import probprim as pp

KEYS = jax.random.split(KEY, 20_000)
GROUP = np.array([0, 2, 2, 1, 0, 2])


def derivatives(fun, order):
    funs = [fun]
    for _ in range(order):
        funs.append(jax.grad(funs[-1]))
    return lambda x: jnp.stack([f(x) for f in funs])


def estimates(program, order, at=0.3, keys=KEYS, **options):
    mean = pp.expectation(program, **options)
    return jax.jit(jax.vmap(lambda key: derivatives(lambda x: mean(key, x), order)(at)))(keys)


def flags(p):
    z = pp.sample("z", dist.Bernoulli(p), sample_shape=3)
    return p * z.sum() + jnp.exp(p * z[0] * z[1]) - jnp.mean((z - p) ** 2)


def flags_mean(p):
    return 3 * p**2 + 1 + p**2 * jnp.expm1(p) - p * (1 - p)


def chain(p):
    def step(carry, _):
        z = pp.sample("z", dist.Bernoulli(jnp.where(carry[0], 0.8, p)))
        return (z, 0.9 * carry[1] + p * z), None

    return lax.scan(step, (0, 0.0), length=4)[0][1]


def chain_mean(p):
    chance = total = 0.0
    for _ in range(4):
        chance = 0.8 * chance + p * (1 - chance)
        total = 0.9 * total + p * chance
    return total


def branch(p):
    def counted():
        return p * pp.sample("count", dist.Poisson(2 * p))

    def spread():
        return pp.sample("x", dist.Normal(p, 1 + p)) ** 2

    return lax.cond(pp.sample("z", dist.Bernoulli(p)), counted, spread)


def branch_mean(p):
    return 2 * p**3 + (1 - p) * (p**2 + (1 + p) ** 2)


def mixture(p):
    def row(shift):
        z = pp.sample("z", dist.Categorical(jnp.stack([p, 0.5, 0.5 - p])))
        return pp.sample("x", dist.Normal(p * z + shift)) ** 2

    return pp.plate("rows", row)(jnp.arange(2.0)).sum()


def mixture_mean(p):
    means = p * np.arange(3) + np.arange(2)[:, None]
    return ((means**2 + 1) @ jnp.stack([p, 0.5, 0.5 - p])).sum()


def grouped(p):
    z = pp.sample("z", dist.Bernoulli(logits=p * jnp.arange(3.0)))
    return ((z[GROUP] - p) ** 2).sum()


def grouped_mean(p):
    chance = jax.nn.sigmoid(p * GROUP)
    return (chance * (1 - p) ** 2 + (1 - chance) * p**2).sum()


def nested(p):
    first = pp.sample("first", dist.Bernoulli(p), sample_shape=2)
    z = pp.sample("z", dist.Bernoulli(p * (1 + first)))
    return (p * z * pp.sample("last", dist.Poisson(p + z))).sum()


def nested_mean(p):
    return 2 * p * p * (1 + p) * (p + 1)


DISCRETE = {
    "flags": (flags, flags_mean),
    "scan": (chain, chain_mean),
    "cond": (branch, branch_mean),
    "plate": (mixture, mixture_mean),
    "groups": (grouped, grouped_mean),
    "nested": (nested, nested_mean),
}
QUICK = {("scan", "score"), ("cond", "enumerate"), ("flags", "measure_valued")}
CASES = [
    pytest.param(name, one, marks=[] if (name, one) in QUICK else pytest.mark.slow)
    for name in DISCRETE
    for one in ("score", "enumerate", "measure_valued")
]


def assert_unbiased(found, truth):
    found = np.asarray(found, float)
    errors = MAX_Z * found.std(0) / len(found) ** 0.5 + 1e-4 * (1 + np.abs(truth))
    assert (np.abs(found.mean(0) - truth) < errors).all(), (found.mean(0), truth, errors)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "estimator"), CASES)
def test_each_estimator_is_unbiased_at_the_orders_that_it_claims(name, estimator):
    (program, mean), order = DISCRETE[name], 1 if estimator == "measure_valued" else 2
    found = estimates(program, order, estimators={"z": estimator}, num_samples=2)
    assert_unbiased(found, derivatives(mean, order)(0.3))


def test_that_test_fails_for_a_draw_with_no_weight():
    found = estimates(flags, 1, estimators={"z": lambda site, key: site.sample(key)})
    assert z_independent(found[:, 1], jax.grad(flags_mean)(0.3)) > 10 * MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["pathwise", "score", "measure_valued"])
def test_a_normal_has_three_estimators(estimator):
    def program(p):
        x = pp.sample("x", dist.Normal(p, jnp.exp(p)), sample_shape=2)
        return (x**2).sum() + p * x[0] * x[1]

    order = 1 if estimator == "measure_valued" else 2
    truth = derivatives(lambda p: 2 * (p**2 + jnp.exp(2 * p)) + p**3, order)(0.3)
    assert_unbiased(estimates(program, order, estimators={"x": estimator}), truth)


@pytest.mark.slow
def test_a_measure_valued_count_is_unbiased():
    found = estimates(nested, 1, estimators={"last": "measure_valued", "first": "enumerate"})
    assert_unbiased(found, derivatives(nested_mean, 1)(0.3))


def test_a_draw_that_is_compared_gets_the_score_function():
    found = estimates(lambda p: pp.sample("x", dist.Normal(p)) > 1, 2)
    assert_unbiased(found, derivatives(lambda p: norm.cdf(p - 1), 2)(0.3))


def as_array(logits, y):
    return ((pp.sample("z", dist.Bernoulli(logits=logits)) - y) ** 2).sum()


def in_a_plate(logits, y):
    return pp.plate("rows", as_array)(logits, y).sum()


def in_a_scan(logits, y):
    return lax.scan(lambda total, row: (total + as_array(*row), None), 0.0, (logits, y))[0]


def as_a_density(logits, y):
    def model(y):
        pp.sample("y", dist.Normal(pp.sample("z", dist.Bernoulli(0.5), sample_shape=len(y))), obs=y)

    return -2 * pp.log_density(model)({"z": pp.sample("z", dist.Bernoulli(logits=logits))}, y)


def mixed(logits, y):
    return jnp.abs(as_array(logits, y))


def variance_of_one_row(program, num_rows):
    mean, data = pp.expectation(program), (jnp.zeros(num_rows), jnp.full(num_rows, 0.2))
    return jax.vmap(lambda key: jax.grad(mean, 1)(key, *data)[0])(KEYS[:2000]).var()


@pytest.mark.slow
@pytest.mark.parametrize("program", [as_array, in_a_plate, in_a_scan, as_a_density])
def test_the_variance_for_one_row_does_not_grow_with_the_rows(program):
    assert variance_of_one_row(program, 300) < 1.2 * variance_of_one_row(program, 1)


@pytest.mark.slow
def test_it_does_grow_if_the_output_is_no_sum():
    assert variance_of_one_row(mixed, 300) > 1000 * variance_of_one_row(mixed, 1)


@pytest.mark.slow
def test_rows_are_followed_through_indices_even_if_those_are_traced():
    def program(logits, order):
        return ((pp.sample("z", dist.Bernoulli(logits=logits))[order] - 0.2) ** 2).sum()

    slope = jax.jit(jax.vmap(jax.grad(pp.expectation(program), 1), (0, None, None)))
    found = slope(KEYS[:2000], jnp.zeros(300), np.random.default_rng(0).permutation(300))
    assert found.var(0).max() < 0.04
    assert z_independent(found, 0.15) < MAX_Z


@pytest.mark.parametrize("program", [as_array, pytest.param(in_a_scan, marks=pytest.mark.slow)])
def test_enumeration_is_exact_at_ten_thousand_rows(program):
    logits, y = np.random.default_rng(0).normal(size=(2, 10_000)).astype("f")

    def truth(logits):
        return (jax.nn.sigmoid(logits) * (1 - 2 * y) + y**2).sum()

    mean = pp.expectation(program, estimators={"z": "enumerate"})
    close(jax.value_and_grad(mean, 1)(KEY, logits, y), jax.value_and_grad(truth)(logits), 1e-4)


@pytest.mark.slow
def test_an_enumerated_tree_of_outputs_ignores_impossible_values():
    def program(probs):
        z = pp.sample("z", dist.Categorical(probs))
        return {"surprise": -jnp.log(probs[z]), "logs": jnp.log(z + jnp.arange(2.0))}

    found = pp.expectation(program, estimators={"z": "enumerate"})(KEY, jnp.array([0.5, 0.5, 0]))
    close(found, {"surprise": np.log(2), "logs": np.array([-np.inf, np.log(2) / 2])})


def straight_through(site, key):
    return site.sample(key) + site.dist.probs - lax.stop_gradient(site.dist.probs)


@pytest.mark.parametrize("prefix", ["", pytest.param("inner/", marks=pytest.mark.slow)])
def test_a_user_adds_a_relaxation(prefix):
    def program(p):
        return lax.scan(lambda x, _: (x + pp.sample("z", dist.Bernoulli(p)), None), 0.0, length=3)[
            0
        ]

    whole = pp.scope(program, "inner") if prefix else program
    mean = pp.expectation(whole, estimators={f"{prefix}z": straight_through})
    close(jax.grad(mean, 1)(KEY, 0.3), 3.0)


@pytest.mark.slow
def test_a_user_adds_importance_sampling():
    def from_the_tail(site, key):
        x = dist.Normal(4.0).sample(key)
        return x, site.log_prob(x) - dist.Normal(4.0).log_prob(x)

    def program(p):
        return 1e4 * (pp.sample("x", dist.Normal(p)) > 4)

    found = estimates(program, 2, estimators={"x": from_the_tail})
    assert_unbiased(found, derivatives(lambda p: 1e4 * norm.cdf(p - 4), 2)(0.3))
    assert found[:, 0].std() < 3


def test_tiny_importance_weights_keep_their_digits_and_get_no_baseline():
    def from_the_tail(site, key):
        x = dist.Normal(7.0).sample(key)
        return x, site.log_prob(x) - dist.Normal(7.0).log_prob(x)

    mean = pp.expectation(
        lambda: normal(0.0) > 7, estimators={"x": from_the_tail}, num_samples=4000
    )
    close(mean(KEY) / norm.sf(7.0), 1.0, 0.2)  # The standard error is 0.045.


def normal(p):
    return pp.sample("x", dist.Normal(p))


REFUSALS = {
    "jump": (lambda p: normal(0.0) > p, {}, 1, "miss that jump"),
    "pathwise jump": (lambda p: normal(p) > 0, {"x": "pathwise"}, 1, "'x'"),
    "kink": (lambda p: jnp.abs(normal(p)), {}, 2, "second derivative"),
    "support": (lambda p: pp.sample("u", dist.Uniform(0, p)) > 0.1, {}, 1, "support"),
    "second": (flags, {"z": "measure_valued"}, 2, "no second derivative"),
    "no path": (flags, {"z": "pathwise"}, 0, "no pathwise"),
    "infinite": (nested, {"last": "enumerate"}, 0, "cannot be enumerated"),
    "observed": (lambda p: pp.sample("y", dist.Normal(p), obs=1.0), {}, 0, "posterior mean"),
    "misspelt": (flags, {"zz": "score"}, 0, "Did you mean 'z'"),
    "shape": (flags, {"z": lambda site, key: 0.5}, 0, "returned the shapes"),
    "relaxed flag": (
        lambda p: jnp.where(pp.sample("z", dist.Bernoulli(p)), 1.0, 2.0),
        {"z": straight_through},
        1,
        "compares or rounds",
    ),
    "too many": (
        lambda p: pp.sample("z", dist.Bernoulli(p), sample_shape=40).sum() ** 2,
        {"z": "enumerate"},
        0,
        '"score"',
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_would_be_biased_is_refused_with_its_line(case):
    program, estimators, order, fragment = REFUSALS[case]
    mean = pp.expectation(program, estimators=estimators)
    with model_error(fragment, "test_expectation.py"):
        jax.eval_shape(derivatives(lambda p: mean(KEY, p), order), 0.3)


def test_enumeration_has_the_derivative_by_a_chance_of_zero():
    def program(p, probs):
        costs = jnp.array([1.0, 2.0, 5.0])
        return (
            2.0 * pp.sample("z", dist.Bernoulli(p)) + costs[pp.sample("k", dist.Categorical(probs))]
        )

    mean = pp.expectation(program, estimators=dict.fromkeys("zk", "enumerate"))
    for p in (0.0, 1.0):
        slopes = jax.grad(mean, (1, 2))(KEY, p, jnp.array([0.5, 0.5, 0.0]))
        close(slopes, (2.0, np.array([-0.5, 0.5, 3.5])), 1e-4)


@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (jax.scipy.stats.uniform.pdf, norm.pdf(0.0) - norm.pdf(1.0)),
        (lambda x: jnp.arctan2(x, -1e6), 2 * np.pi * norm.pdf(0.0)),
        (lambda x: x / abs(x), 2 * norm.pdf(0.0)),
    ],
)
def test_a_jump_inside_a_function_gets_the_score_function(function, truth):
    slope = jax.grad(pp.expectation(lambda p: function(normal(p))), 1)
    assert z_independent(jax.vmap(slope, (0, None))(KEYS, 0.0), truth) < MAX_Z
