import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, compilations, model_error, z_normal
from jax import lax

import probprim as pp
from probprim import inference

HERE = "test_check.py"
NAN = np.nan


def latent(shape=()):
    return pp.sample("m", dist.Normal(), sample_shape=shape)


def positive(y=None):
    pp.sample("y", dist.Exponential(jnp.exp(latent())), obs=y)


def test_a_value_outside_the_support():
    with model_error("'y'", "-0.5 at index 1", "2 of 3", HERE, "Correct the data"):
        pp.check(positive)([2, -0.5, -1])


@pytest.mark.parametrize("bad", [NAN, np.inf])
def test_a_bare_nan_gives_the_same_error_through_obs_and_condition(bad):
    texts = []
    for check in (
        lambda y: pp.check(positive)(y),
        lambda y: pp.check(pp.condition(positive, {"y": y}))(),
    ):
        with pytest.raises(
            pp.ModelError, match=rf"(?s)'y'.*{bad} at index 1.*masked_invalid"
        ) as caught:
            check([1, bad, 3])
        texts.append(str(caught.value))
    assert texts[0] == texts[1]


def test_a_position_inside_vmap_and_scan_has_their_axes():
    def model(y):
        m = latent()

        def series(row):
            step = lambda x, k: (x + m, pp.sample("y", dist.Poisson(jnp.exp(x)), obs=k))  # noqa: E731
            return lax.scan(step, 0.0, row)

        jax.vmap(series)(y)

    with model_error("2.5 at index (1, 2)", "1 of 6"):
        pp.check(model)([[1, 2, 3], [0, 1, 2.5]])


def regression(x, sigma=1.0):
    pp.sample("y", dist.Normal(x @ latent(2), sigma), obs=jnp.zeros(3))


@pytest.mark.parametrize("bad", [NAN, np.inf])
def test_a_predictor_that_is_not_finite(bad):
    with model_error("shape (3, 2)", f"{bad} at index (2, 0)", "site 'y'", HERE, "masked_invalid"):
        pp.check(regression)([[1, 2], [3, 4], [bad, 5]])


@pytest.mark.parametrize(
    ("make", "data", "fragments"),
    [
        (lambda a: dist.Normal(latent(), a), [1.0, -1.0], ["scale", "-1.0 at index 1"]),
        (lambda a: dist.Normal(latent(), a), [0.0, 1.0], ["scale", "0.0 at index 0"]),
        (dist.Gamma, [-0.5], ["concentration", "-0.5"]),
        (dist.Categorical, [1.0, 2.0, 3.0], ["probs", "[1. 2. 3.]"]),
        (lambda a: dist.Uniform(1.0, a), [2.0, 0.5], ["high", "index 1"]),
        (lambda a: dist.TruncatedNormal(0.0, a, low=0.0), [1.0, -2.0], ["scale", "-2.0"]),
        (
            lambda a: dist.MultivariateNormal(0.0, a),
            [[1.0, 2.0], [2.0, 1.0]],
            ["scale_tril", "nan"],
        ),
    ],
)
def test_an_invalid_parameter_that_comes_from_the_data(make, data, fragments):
    with model_error("site 'x'", HERE, *fragments):
        pp.check(lambda a: pp.sample("x", make(1 * a)))(data)


def test_an_invalid_parameter_that_numpyro_may_refuse_first():
    with model_error("scale", HERE):
        pp.check(regression)(np.ones((3, 2)), -1.0)


def observe(mean):
    pp.sample("y", dist.Normal(mean), obs=jnp.zeros(jnp.shape(mean)))


LOOKUPS = {
    "array": lambda i: observe(latent(3)[i]),
    "rows": lambda i: observe(latent((3, 2))[i]),
    "columns": lambda i: observe(latent((5, 3))[:, i]),
    "vmap": lambda i: (m := latent(3), observe(jax.vmap(lambda k: m[k])(i))),
    "scan": lambda i: (m := latent(3), lax.map(lambda k: observe(m[k]), i)),
    "jit": lambda i: observe(jax.jit(lambda m, i: m[i])(latent(3), i)),
    "primitive": lambda i: observe(pp.primitive(lambda m, i: m[i])(latent(3), i)),
    "integers": lambda i: observe(latent(2)[jnp.array([0, 1, 1])[i]]),
}


@pytest.mark.parametrize("model", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_out_of_range(model):
    pp.check(model)([0, 1, 2])
    with model_error("length 3", "3 at index 2", HERE, "start at 1"):
        pp.check(model)([1, 2, 3])
    with model_error("-1 at index 1", HERE, "missing category"):
        pp.check(model)([0, -1, 2])


def classes(read, prior=None, shape=()):
    """Returns a model with two means, which `read` picks from by a latent of three classes."""

    def model(y):
        z = pp.sample("z", prior or dist.Categorical(np.ones(3) / 3), sample_shape=shape)
        pp.sample("y", dist.Normal(read(latent(2), z)), obs=y)

    return model


def states(y):
    means = latent(2)

    def step(state, one):
        state = pp.sample("z", dist.Categorical(jnp.full((3, 3), 1 / 3)[state]))
        pp.sample("y", dist.Normal(means[state]), obs=one)
        return state, None

    lax.scan(step, 0, y)


@pytest.mark.parametrize(
    ("model", "end", "index"),
    [
        (classes(lambda m, z: m[z], shape=3), "upper", 2),
        (classes(lambda m, z: m[z], dist.DiscreteUniform(1, 2)), "upper", 2),
        (classes(lambda m, z: m[3 - z], dist.DiscreteUniform(1, 3)), "lower", 2),
        (classes(lambda m, z: m[z.astype(int)], dist.Uniform(0, 4)), "upper", 3),
        (states, "upper", 2),
    ],
)
def test_an_index_that_a_latent_takes_out_of_range(model, end, index):
    with model_error(f"{end} end", "'z'", f"length 2 is indexed by {index}.", HERE):
        pp.check(model)(np.zeros(3))


def test_summing_a_latent_out_does_not_hide_its_index():
    for call in (
        lambda y: inference.mcmc(states)(KEY, y),
        lambda y: pp.trace(pp.marginalize(states))(KEY, y),
    ):
        with model_error("'z'", "length 2 is indexed by 2.", HERE):
            call(np.zeros(3))


@pytest.mark.parametrize(
    "model",
    [
        classes(lambda m, z: m[z], dist.Bernoulli(0.5)),
        classes(lambda m, z: m[z], dist.Categorical(np.array([0.5, 0.5, 0]))),
        classes(lambda m, z: jnp.where(z < 2, m[z], 0), shape=3),
        classes(lambda m, z: lax.cond(z < 2, lambda: m[z], lambda: 0.0)),
        classes(lambda m, z: m.at[z].get(mode="clip")),
        classes(lambda m, z: m[z - 2]),
        classes(lambda m, z: m[z.astype(int)], dist.Uniform(0, 2)),
    ],
)
def test_an_index_from_a_latent_passes_if_no_bad_one_is_used(model):
    assert pp.check(model)(np.zeros(3)) is None


def test_a_bad_code_beside_a_latent_index_is_blamed_on_the_data():
    model = classes(lambda m, z: m[z % 2] + m[np.array([1, 2, 1])])
    with model_error("indexed by 2 at index 1", "subtract 1"):
        inference.mcmc(model)(KEY, np.zeros(3))


def of_a_draw(function):
    def model(c):
        pp.factor("f", function(latent(), jnp.asarray(c)))

    return pp.check(model, smooth_in=["m"])


@pytest.mark.parametrize(
    "sign",
    [
        lambda x, c: x / abs(x),
        lambda x, c: c * jnp.abs(x - c) / (2 * (x - c)),
        lambda x, c: x / jnp.sqrt(x * x),
        lambda x, c: x * (x**2) ** -0.5,
        lambda x, c: x**3 / abs(x) ** 3,
        lambda x, c: jax.nn.relu(x) / x,
        lambda x, c: jax.jit(lambda x: jnp.maximum(x, 0) / x)(x),
    ],
)
def test_a_sign_made_by_arithmetic_is_a_jump(sign):
    with model_error("'f' may jump", HERE):
        of_a_draw(sign)(0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: x / (1 + abs(x)),
        lambda x, c: x**2 / abs(x),
        lambda x, c: x * c / abs(c),
        lambda x, c: jnp.exp(x) / jnp.sqrt(jnp.exp(x)) ** 2,
        lambda x, c: x / jnp.maximum(x, 1),
        lambda x, c: jnp.sin(x) / x,
    ],
)
def test_a_continuous_quotient_is_no_jump(function):
    assert of_a_draw(function)(0.5) is None


def test_an_index_far_below_zero():
    with model_error("-4 at index 0"):
        pp.check(LOOKUPS["array"])([-4, 0, 0])


def skipping_gaps(y):
    m = latent()
    lax.map(
        lambda k: lax.cond(
            jnp.isnan(k), lambda: 0.0, lambda: pp.sample("y", dist.Normal(m), obs=k)
        ),
        y,
    )


def padded(i):
    pp.sample("y", dist.Normal(latent(3)[i], 1.0 * (i < 3)), obs=jnp.zeros(2), mask=i < 3)


def geometric():
    return lax.while_loop(lambda k: k == 0, lambda _: pp.sample("k", dist.Bernoulli(0.5)), 0)


VALID = {
    "a support that depends on a latent": (
        lambda y: pp.sample("y", dist.Uniform(0, jnp.exp(latent())), obs=y),
        [1e3],
    ),
    "a parameter that depends on a latent": (
        lambda y: pp.sample("y", dist.Normal(0, latent() - 9), obs=y),
        [1.0],
    ),
    "an index that depends on a latent": (
        lambda x: observe(x[pp.sample("k", dist.Poisson(1.0)) + 5]),
        [1.0],
    ),
    "the edge of a support": (positive, [0.0]),
    "clip": (lambda i: observe(latent(3).at[i].get(mode="clip")), [7]),
    "fill": (lambda i: observe(latent(3).at[i].get(mode="fill", fill_value=0)), [7]),
    "drop": (lambda i: observe(latent(3).at[i].add(1.0, mode="drop")), [7]),
    "a stray read that is not used": (lambda i: observe(jnp.where(i < 3, latent(3)[i], 0)), [0, 3]),
    "a computed -1": (lambda i: observe(latent(3)[i - 1]), [0, 1]),
    "padding under a mask": (padded, [0, 99]),
    "a NaN that is replaced": (lambda x: observe(jnp.where(jnp.isnan(x), latent(), x)), [1.0, NAN]),
    "a NaN in a branch not taken": (skipping_gaps, [1.0, NAN]),
    "a NaN under a mask": (positive, np.ma.masked_invalid([1.0, NAN])),
    "an impossible class": (
        lambda x: pp.sample("y", dist.Categorical(logits=x + latent()), obs=1),
        [-np.inf, 0.0],
    ),
    "an infinite bound": (
        lambda x: pp.sample("x", dist.TruncatedNormal(low=0.0, high=x)),
        [1.0, np.inf],
    ),
    "a while loop": (lambda x: observe(geometric() + jnp.nan_to_num(x)), [NAN]),
    "no data": (positive, []),
}


@pytest.mark.parametrize("case", VALID)
def test_a_valid_model_is_never_rejected(case):
    model, data = VALID[case]
    assert pp.check(model)(data) is None


def test_checking_new_data_compiles_nothing_and_traced_data_pass():
    pp.check(positive)([1.0, 2.0])
    with compilations() as later:
        pp.check(positive)([3.0, 4.0])
    assert later == []
    assert jax.jit(pp.check(positive))(jnp.array([-1.0])) is None


@pytest.mark.slow
def test_mcmc_checks_unless_told_not_to():
    with model_error("length 3"):
        inference.mcmc(LOOKUPS["array"])(KEY, [1, 2, 3])
    with model_error("length 3"):
        jax.jit(lambda key: inference.mcmc(LOOKUPS["array"])(key, [1, 2, 3]))(KEY)
    assert inference.mcmc(LOOKUPS["array"], check=False)(KEY, [1, 2, 3]).samples["m"].shape == (
        4,
        1000,
        3,
    )


@pytest.mark.slow
def test_empty_data_give_the_prior():
    assert z_normal(inference.mcmc(positive)(KEY, []).samples["m"], 0, 1) < MAX_Z
