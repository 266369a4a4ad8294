"""Marginal densities, gradients and conditional draws, against sums over every joint value."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import special, stats

import probprim as pp
from probprim.rewrites.sums import tables

Y = np.array([0.3, -1.2, 2.0, 0.8, -0.4], "f")
A = np.array([[0.8, 0.2], [0.35, 0.65]], "f")
POINT = {"m": np.array([-0.5, 1.1], "f")}


def with_means(body):
    return lambda: body(pp.sample("m", dist.Normal(), sample_shape=2))


def flip(name, p=0.4, shape=()):
    return pp.sample(name, dist.Bernoulli(p), sample_shape=shape)


def see(mean, y=Y, name="y", kind=dist.Normal):
    pp.sample(name, kind(mean), obs=y)


def move(z):
    return pp.sample("z", dist.Categorical(jnp.asarray(A)[z]))


def rows_by_vmap(m):
    jax.vmap(lambda y: see(m[flip("z", jax.nn.sigmoid(m[0]))], y))(Y)


def several_in_a_row(m):
    shared, a, b = flip("shared"), flip("a", shape=4), flip("b", shape=4)
    mean = jax.nn.one_hot(a, 2) @ m + jnp.where(b, m[shared], 0)
    pp.sample("y", dist.Normal(mean).to_event(1), obs=Y[:4])


def by_group(m):
    z, group = flip("z", shape=3), jnp.array([2, 0, 0, 2, 1])
    see(m[z[group]] * flip("own", 0.2 + 0.5 * z[group]))


def chain_from_a_drawn_start(m):
    def step(z, y):
        z = move(z)
        see(m[z], y)
        return z, None

    see(m[lax.scan(step, flip("start"), Y)[0]], 1.0, "after")


def chain_read_afterwards(m):
    start = flip("start")
    z = lax.scan(lambda z, _: (move(z),) * 2, start, length=4, reverse=True)[1]
    see(m[jnp.concatenate([z, start[None]])])


def second_order_chain_with_a_running_sum(m):
    def step(carry, y):
        older, old, level = carry
        z = move(older ^ old)
        see(m[z] + level, y)
        return (old, z, level / 2 + m[0] * y), None

    lax.scan(step, (0, 1, 0.0), Y)


def two_chains_for_each_series(m):
    def step(carry, y):
        z, w = move(carry[0]), flip("w", 0.2 + 0.5 * carry[1])
        see(m[z] + w, y)
        return (z, w), None

    jax.vmap(lambda y: lax.scan(step, (0, 0), y))(jnp.stack([Y[:3], Y[2:]]))


def a_regime_for_each_series(m):
    def series(y):
        z = flip("z")

        def step(level, y):
            see(level, y)
            return level * m[z] + y, None

        lax.scan(step, 0.5, y)

    jax.vmap(series)(jnp.stack([Y, -Y, 2 * Y]))


def neighbours_without_a_scan(m):
    z = flip("z", shape=6)
    see(m[z[1:]] * z[:-1])


def impossible_values(m):
    z, p = flip("z", shape=4), jax.nn.sigmoid(m[0])
    n = pp.sample("n", dist.Binomial(jnp.array([1, 2, 2, 1]), 0.5))
    pp.sample("y", dist.Binomial(n + 1, z * p), obs=jnp.array([0, 3, 0, 1]))
    pp.sample("seen", dist.Bernoulli(z * p), obs=jnp.array([0, 1, 0, 0]))
    pp.sample("size", dist.Gamma(200.0 + z, 100 * jnp.exp(m[1])), obs=jnp.full(4, 0.7))


def branches_that_share_a_site(m):
    def row(y):
        lax.cond(flip("z"), lambda: see(m[0], y), lambda: see(m[1], y, kind=dist.Laplace))

    jax.vmap(row)(Y)


TRACTABLE = [
    rows_by_vmap,
    several_in_a_row,
    by_group,
    chain_from_a_drawn_start,
    chain_read_afterwards,
    second_order_chain_with_a_running_sum,
    two_chains_for_each_series,
    a_regime_for_each_series,
    neighbours_without_a_scan,
    impossible_values,
    branches_that_share_a_site,
]


def every_value(model):
    sites = pp.graph(model)().sites
    shapes = {k: x.shape for k, x in sites.items() if x.kind == "sample" and not x.observed}
    del shapes["m"]
    counts = [3 if k == "n" else 2 for k, x in shapes.items() for _ in range(math.prod(x))]
    rows = np.array(list(itertools.product(*map(range, counts))))
    pieces = np.split(rows, np.cumsum([math.prod(x) for x in shapes.values()])[:-1], axis=1)
    return {k: x.reshape(-1, *shapes[k]) for k, x in zip(shapes, pieces)}


def brute_force(model):
    """Every joint value and its probability, the log of their sum, and its gradient."""
    values = every_value(model)
    score = jax.value_and_grad(lambda point, z: pp.log_density(model)(point | z))
    terms, slopes = jax.device_get(jax.jit(jax.vmap(score, (None, 0)))(POINT, values))
    chances = special.softmax(terms.astype(float))
    slope = chances[chances > 0] @ slopes["m"][chances > 0]
    return values, chances, special.logsumexp(terms), slope


def check_sum(model, num_draws=0):
    values, chances, total, slope = brute_force(model)
    marginal = pp.marginalize(model)
    found, gradient = jax.jit(jax.value_and_grad(pp.log_density(marginal)))(POINT)
    close((found, gradient["m"]), (total, slope), 1e-4)
    if num_draws:
        draws = pp.predict(marginal, num_samples=num_draws)(KEY, POINT)
        assert z_of_pairs(draws, values, chances) < MAX_Z
        return draws, values, chances


def z_of_pairs(draws, values, chances):
    """Compares the mean product of each two entries, which shows whether draws are joint."""
    found, truth = (
        np.hstack([x[k].reshape(len(x[k]), -1) for k in values]) for x in (draws, values)
    )
    found, truth = (x[:, :, None] * x[:, None] for x in (found, truth))
    mean, square = (np.tensordot(chances, x, 1) for x in (truth, truth**2))
    error = np.sqrt(np.maximum(square - mean**2, 1e-3) / len(found))
    return np.max(np.abs(found.mean(0) - mean) / error)


@pytest.mark.slow
@pytest.mark.parametrize("body", TRACTABLE)
def test_the_sum_and_its_gradient_are_exact_with_small_tables(body, monkeypatch):
    monkeypatch.setattr(tables, "MOST_VALUES", 16)
    is_drawn = body in (several_in_a_row, by_group, two_chains_for_each_series)
    check_sum(with_means(body), 4000 * is_drawn)


@pytest.mark.slow
def test_draws_are_joint_and_the_test_would_see_if_they_were_not():
    draws, values, chances = check_sum(with_means(chain_from_a_drawn_start), 4000)
    shuffled = draws | {"z": np.random.default_rng(0).permuted(draws["z"], axis=0)}
    assert z_of_pairs(shuffled, values, chances) > MAX_Z


LOOK_INDEPENDENT = {
    "centred": lambda z: z - z.mean(),
    "reversed": lambda z: z * z[::-1],
    "rolled": lambda z: z * jnp.roll(z, 1),
    "running": lambda z: jnp.cumsum(z) / 2,
    "first": lambda z: z * z[0],
    "pairs": lambda z: (z[:, None] * z).sum(1) / 3,
    "sorted": jnp.sort,
    "looked up": lambda z: z + z[jnp.arange(len(z)) // 2],
    "carried": lambda z: lax.scan(lambda c, x: (c / 2 + x,) * 2, 0.0, z)[1],
    "branched": lambda z: lax.cond(z.sum() > 2, lambda: z, lambda: -z),
}
INDEPENDENT = {
    "nonlinear": jnp.tanh,
    "custom": jax.nn.softplus,
    "stacked": lambda z: jnp.stack([z, z**2], 1) @ jnp.array([0.5, -1.0]),
    "mapped": lambda z: lax.map(lambda x: x * x - 1, z),
    "shifted": lambda z: jnp.concatenate([jnp.ones(1), z[:-1]]) + z,
    "reshaped": lambda z: jnp.tile(z[:, None], 3).reshape(-1, 1, 3).max((1, 2)),
}


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.lists(
        st.sampled_from([*{**LOOK_INDEPENDENT, **INDEPENDENT}.values()]), min_size=2, max_size=3
    )
)
def test_random_small_models(steps):
    def body(m):
        x = m[flip("z", shape=5)]
        for step in steps:
            x = step(x)
        see(x)

    check_sum(with_means(body))


def of_many_rows(step):
    return pp.marginalize(with_means(lambda m: see(step(m[flip("z", shape=100)]), jnp.zeros(100))))


@pytest.mark.parametrize("name", LOOK_INDEPENDENT)
def test_an_exponential_sum_is_refused_with_its_size(name):
    with model_error("'z'", "about 10^30 terms", "gibbs", "test_sums.py"):
        pp.graph(of_many_rows(LOOK_INDEPENDENT[name]))()


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved_so(name):
    assert "z/marginal" in pp.graph(of_many_rows(INDEPENDENT[name]))().sites


@pytest.mark.slow
def test_no_density_hides_that_its_rows_are_independent():
    def body(m):
        b = jnp.exp(m)[flip("z", shape=100)]
        pairs, halves = jnp.stack([b, 2 * b], 1), jnp.full((100, 2), 0.5)
        densities = [
            dist.StudentT(b, b, b),
            dist.NegativeBinomial2(b, b),
            dist.TruncatedNormal(b, b, low=0.0),
            dist.ZeroInflatedPoisson(b / 9, b),
            dist.BetaBinomial(b, b, 5),
            dist.OrderedLogistic(b, jnp.arange(2.0)),
            dist.Binomial(5, logits=b),
            dist.VonMises(b, b),
            pp.Truncated(dist.Poisson(b), low=1),
            dist.MixtureSameFamily(dist.Categorical(halves), dist.Normal(pairs)),
        ]
        pp.sample("scalars", densities, obs=[jnp.ones(100)] * len(densities))
        normal = dist.MultivariateNormal(pairs, b[:, None, None] * jnp.eye(2))
        torus = dist.SineBivariateVonMises(b, b, b, b, b / 9)
        pp.sample("vectors", (dist.Dirichlet(pairs), normal, torus), obs=(halves,) * 3)

    assert "z/marginal" in pp.graph(pp.marginalize(with_means(body)))().sites


@pytest.mark.slow
def test_crossed_plates_are_summed_if_small_and_many_scalars_if_they_form_a_chain():
    def crossed(size):
        return with_means(
            lambda m: see(
                m[flip("a", shape=(size, 1))] * flip("b", shape=size), jnp.ones((size, size))
            )
        )

    check_sum(crossed(3), 2000)
    with model_error("1,073,741,824 terms"):
        pp.graph(pp.marginalize(crossed(30)))()

    def unrolled(is_summed):
        z = [0]
        for i in range(20):
            z.append(flip(f"z{i}", jnp.asarray(A)[z[-1], 1]))
        pp.factor("f", jnp.log(1.0 * (sum(z) if is_summed else z[-1])))

    expected = np.log(np.linalg.matrix_power(A, 20)[0, 1])
    close(pp.log_density(pp.marginalize(unrolled))({}, False), expected)
    with model_error("1,048,576 terms"):
        pp.log_density(pp.marginalize(unrolled))({}, True)


@pytest.mark.slow
def test_the_size_of_the_program_does_not_grow_with_rows_or_steps():
    def model(y):
        def step(z, y):
            z = move(z)
            see(jnp.array([0.0, 1.0])[z], y)
            return z, None

        jax.vmap(lambda row: lax.scan(step, flip("start"), row))(y)

    def cost(shape):
        return jax.jit(pp.log_density(pp.marginalize(model))).lower({}, jnp.zeros(shape)).as_text()

    assert cost((10, 30)).count("\n") == cost((100, 300)).count("\n")


@pytest.mark.slow
def test_latents_in_branches_get_a_pseudo_prior_and_say_when_they_were_inactive():
    def model():
        def first():
            see(pp.sample("u", dist.Normal()) + flip("extra"), 1.0)

        lax.cond(flip("k", 0.3), first, lambda: see(pp.sample("v", dist.Exponential()), 1.0))

    marginal, point, normal = pp.marginalize(model), {"u": 0.5, "v": 2.0}, stats.norm.pdf
    first = 0.3 * normal(0.5) * (0.6 * normal(0.5) + 0.4 * normal(-0.5)) * normal(np.log(2)) / 2
    second = 0.7 * np.exp(-2) * normal(-1) * normal(0.5)
    close(pp.log_density(marginal)(point), np.log(first + second))
    runs = jax.vmap(pp.trace(pp.substitute(marginal, point)))(jax.random.split(KEY, 50))
    k = np.asarray(runs.deterministic["k"], bool)
    assert 0 < k.sum() < 50 and set(runs.deterministic) == {"k", "extra"}
    assert (runs.active["u"] == k).all() and (runs.active["v"] == ~k).all()
    assert (runs.active["extra"] == k).all()


def test_missing_discrete_values_are_summed_out():
    def model(x):
        see(2.0 * pp.sample("x", dist.Bernoulli(0.3), obs=x), Y[:3])

    x = np.ma.masked_array([1, 0, 0], [False, True, False])
    terms = np.array([0.7, 0.3]) * stats.norm.pdf(Y[:3, None], [0, 2])
    expected = np.log(terms[0, 1] * terms[1].sum() * terms[2, 0])
    close(pp.log_density(pp.marginalize(model))({}, x), expected)


def test_a_minibatch_weighs_each_rows_sum_and_refuses_a_shared_latent():
    def model(y, is_shared):
        shared = flip("shared") if is_shared else 0
        pp.plate("rows", lambda one: see(2.0 * flip("z") + shared, one))(y)

    summed = pp.log_density(pp.marginalize(pp.minibatch(model, {"rows": [1, 4]})))
    rows = stats.norm.pdf(Y[[1, 4], None], [0, 2]) @ [0.6, 0.4]
    close(summed({}, Y, False), 2.5 * np.log(rows).sum())
    with model_error("'shared'", "biased"):
        summed({}, Y, True)


@pytest.mark.slow
def test_the_data_of_absorbed_sites_are_still_checked():
    def model(group, y):
        z = flip("z", shape=3)
        pp.sample("y", dist.Exponential(jnp.array([1.0, 2.0, 3.0])[group] + z), obs=y)

    check = pp.check(pp.marginalize(model))
    check([0, 1, 2], [1.0, 2.0, 3.0])
    with model_error("site 'y'", "-2.0 at index 1"):
        check([0, 1, 2], [1.0, -2.0, 3.0])
    with model_error("3 at index 2"):
        check([1, 2, 3], [1.0, 2.0, 3.0])


def test_what_cannot_be_summed_is_refused():
    def build(model, names=None):
        pp.graph(pp.marginalize(model, names))()

    with model_error("support of site 'u'", "'z'"):
        build(lambda: pp.sample("u", dist.Uniform(0, 1.0 + flip("z"))))
    with model_error("'n'", "no bound", "gibbs"):
        build(lambda: pp.sample("n", dist.Poisson(3.0)), "n")
    with model_error("'n'", "no bound"):
        build(lambda: pp.sample("n", dist.Binomial(3 + flip("z"), 0.5)), ["n", "z"])
    with model_error("Did you mean 'state'"):
        build(lambda: flip("state"), "states")
    with model_error("site 'y'", "summed out"):
        pp.log_density(lambda: see(1.0 * pp.marginalize(lambda: flip("z"))()))({})


@pytest.mark.slow
def test_a_mapped_row_of_gamma_observations_whose_shape_a_latent_chooses():
    y, shapes = np.array([[0.5, 2.0], [3.0, 4.5], [1.0, 1.5]]), np.array([2.0, 5.0])

    def row(y):
        z = pp.sample("z", dist.Bernoulli(0.3))
        pp.sample("y", dist.Gamma(jnp.asarray(shapes)[z] + jnp.zeros(2)), obs=y)

    each = [stats.gamma(shape).pdf(y).prod(1) for shape in shapes]
    exact = np.log(0.7 * each[0] + 0.3 * each[1]).sum()
    close(pp.log_density(pp.marginalize(lambda: jax.vmap(row)(y)))({}), exact)
