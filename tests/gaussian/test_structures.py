"""However a Gaussian model is spelt, its structure is found and its transport is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import close, compilations
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import probprim as pp

rng = np.random.default_rng(0)
GROUPS, ROWS = 60, 240
GROUP, OTHER = rng.permutation(ROWS) % GROUPS, rng.integers(5, size=ROWS)
PARENT, X, Y = np.arange(GROUPS) % 12, rng.normal(size=ROWS), rng.normal(size=ROWS)
TRIL, STEP = np.array([[1.0, 0.0], [0.5, 0.8]]), np.array([[0.9, 0.2], [0.0, 0.7]])
GRID = np.arange(GROUPS).reshape(10, 6)
EDGES = np.r_[
    np.c_[GRID[1:].ravel(), GRID[:-1].ravel()], np.c_[GRID[:, 1:].ravel(), GRID[:, :-1].ravel()]
]


def normals(name, *shape, loc=0.0, scale=1.0):
    return pp.sample(name, dist.Normal(loc, scale).expand(shape))


def chain(step, first, xs=None, **options):
    return lax.scan(step, first, xs, GROUPS, **options)[1]


def twice(x):
    return x, x


def slopes(pairs):
    return pairs[GROUP, 0] + pairs[GROUP, 1] * X


def second_order(s):
    def step(last, _):
        x = normals("u", loc=last @ jnp.array([0.5, 0.3]), scale=s)
        return jnp.concatenate([x[None], last[:1]]), x

    return chain(step, jnp.zeros(2))


def trend(s):
    def step(state, _):
        level = normals("level", loc=state[0] + state[1], scale=s)
        return (level, normals("slope", loc=state[1], scale=0.1 * s)), level

    return chain(step, (0.0, 0.0))


def panel(s):
    def one(mean):
        return lax.scan(
            lambda x, _: twice(normals("u", loc=mean + 0.5 * x, scale=s)), 0.0, length=12
        )[1]

    return jax.vmap(one)(normals("mean", 5)).ravel()


def covariance(s):
    places = np.arange(GROUPS)
    return jnp.exp(-jnp.abs(places[:, None] - places) / (3 * s))


def numpyro_groups(s):
    with numpyro.plate("groups", GROUPS):
        return numpyro.sample("u", dist.Normal(0, s))


def noise(*shape):
    return normals("u", GROUPS, *shape)


GROUPED, CHAIN, PAIRS = "60 groups of 1", "a chain of 60 steps", "60 groups of 2"
# Each gives, from a scale, an effect for each group or a mean for each row.
SPELLINGS = {
    "an index": (lambda s: normals("u", GROUPS, scale=s), GROUPED),
    "vmap": (lambda s: jax.vmap(lambda _: normals("u", scale=s))(PARENT), GROUPED),
    "a plate": (lambda s: pp.plate("groups", lambda _: normals("u", scale=s))(PARENT), GROUPED),
    "a map": (lambda s: lax.map(lambda _: normals("u", scale=s), PARENT), GROUPED),
    "NumPyro": (pp.from_numpyro(numpyro_groups), GROUPED),
    "non-centred": (lambda s: normals("mu") + s * noise(), f"{GROUPED}, then a block of 1"),
    "scaled after its index": (lambda s: s * noise()[GROUP], GROUPED),
    "pp.noncenter": (pp.noncenter(lambda s: normals("u", GROUPS, scale=s)), GROUPED),
    "a design matrix": (lambda s: np.eye(GROUPS)[GROUP] @ (s * noise()), "a block of 60"),
    "a reference level": (lambda s: normals("u", GROUPS, scale=s).at[0].set(0), GROUPED),
    "two slopes": (lambda s: slopes(jnp.c_[normals("a", GROUPS, scale=s), noise()]), PAIRS),
    "correlated slopes": (
        lambda s: slopes(
            pp.sample("u", dist.MultivariateNormal(0, scale_tril=s * TRIL), sample_shape=GROUPS)
        ),
        PAIRS,
    ),
    "correlated, non-centred": (lambda s: slopes(((s * TRIL) @ normals("u", 2, GROUPS)).T), PAIRS),
    "nested": (
        lambda s: normals("u", GROUPS, loc=normals("a", 12, loc=normals("mu"))[PARENT], scale=s),
        f"{GROUPED}, then 12 groups of 1, then a block of 1",
    ),
    "crossed": (
        lambda s: (s * noise())[GROUP] + normals("b", 5, scale=s)[OTHER],
        f"{GROUPED}, then a block of 5",
    ),
    "a scan": (lambda s: chain(lambda x, _: twice(normals("u", loc=0.9 * x, scale=s)), 0.0), CHAIN),
    "a reversed scan": (
        lambda s: chain(lambda x, _: twice(normals("u", loc=x, scale=s)), 0.0, reverse=True),
        CHAIN,
    ),
    "noise in a scan": (
        lambda s: chain(lambda x, _: twice(0.9 * x + s * normals("u")), 0.0),
        CHAIN,
    ),
    "a scan of noise": (lambda s: chain(lambda x, z: twice(x / 2 + z), 1.0, s * noise()), CHAIN),
    "a running sum": (lambda s: jnp.cumsum(s * noise()), CHAIN),
    "a random walk": (lambda s: pp.sample("u", dist.GaussianRandomWalk(s, GROUPS)), CHAIN),
    "a vector state": (
        lambda s: chain(lambda x, _: twice(normals("u", 2, loc=STEP @ x, scale=s)), np.zeros(2))[
            :, 0
        ],
        CHAIN,
    ),
    "a state space": (
        lambda s: pp.sample("u", dist.GaussianStateSpace(GROUPS, STEP, scale_tril=s * TRIL))[:, 1],
        CHAIN,
    ),
    "second order": (second_order, "a chain of 30 steps"),
    "a trend": (trend, CHAIN),
    "a panel": (panel, "5 chains of 12 steps, then 5 groups of 1"),
    "a process": (
        lambda s: pp.sample("u", dist.MultivariateNormal(0, covariance(s))),
        "a block of 60",
    ),
    "a whitened process": (lambda s: jnp.linalg.cholesky(covariance(s)) @ noise(), "a block of 60"),
    "a zero sum": (lambda s: pp.sample("u", dist.ZeroSumNormal(s, (GROUPS,))), "a block of 59"),
    "a field": (lambda s: pp.sample("u", pp.ICAR(EDGES, s)), "a block of 59"),
}


def model_of(*effects, mask=None):
    def model():
        s = jnp.exp(pp.sample("log_s", dist.Normal()))
        each = [pp.scope(one, f"part{i}")(s) for i, one in enumerate(effects)]
        mean = sum(x if len(x) == ROWS else x[GROUP] for x in each)
        pp.sample("y", dist.Normal(mean, pp.sample("sd", dist.HalfNormal())), obs=Y, mask=mask)

    return model


def assert_exact(plain, moved):
    """With a Normal likelihood, the transported latents are standard normal at any scale."""
    z = np.random.default_rng(1).normal(size=plain.size)
    own = np.r_[tuple(moved.slices[name] for name in moved.reparameterization.latents)]

    @jax.jit
    def facts(z):
        x, log_det = moved.transport(z)
        jacobian = jax.jacfwd(lambda z: moved.transport(z)[0])(z)
        score, slope = jax.value_and_grad(moved.precompute().log_density)(z)
        actual = (slope[own], log_det, score, moved.locate(x))
        return actual, (-z[own], jnp.linalg.slogdet(jacobian)[1], plain.log_density(x) + log_det, z)

    close(*facts(z), 1e-7)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_structure_is_found(x64, name):
    effect, structure = SPELLINGS[name]
    moved = pp.unconstrain(model_of(effect))().reparameterize()
    assert moved.reparameterization.structure == structure
    assert not moved.reparameterization.needs_anchors
    assert {"log_s", "sd"}.isdisjoint(moved.reparameterization.latents)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_transport_is_exact(x64, name):
    plain = pp.unconstrain(model_of(SPELLINGS[name][0]))()
    assert_exact(plain, plain.reparameterize())


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.sampled_from(list(SPELLINGS)), min_size=2, max_size=2), st.booleans())
def test_random_sums_of_structures_against_dense_algebra(names, is_masked):
    names = [name for name in names if name not in ("a zero sum", "a field")] or ["nested"]
    model = model_of(*(SPELLINGS[name][0] for name in names), mask=X < 1 if is_masked else None)
    with jax.enable_x64(True):
        plain = pp.unconstrain(model)()
        latents = [name for name in plain.slices if name not in ("log_s", "sd")]
        given_scales = plain.given(
            plain.unconstrain({"log_s": -0.5, "sd": 1.0}, fill=np.zeros(plain.size)), latents
        )

        @jax.jit
        def dense(density, u):
            hessian = jax.hessian(density.log_density)(u)
            peak = -jnp.linalg.solve(hessian, jax.grad(density.log_density)(u))
            return density.log_density(peak) - 0.5 * jnp.linalg.slogdet(-hessian / (2 * np.pi))[1]

        marginal = pp.log_density(pp.marginalize(model, latents))({"log_s": -0.5, "sd": 1.0})
        close(marginal, dense(given_scales, jnp.zeros(given_scales.size)), 1e-8)


@pytest.mark.slow
def test_float32_keeps_its_digits_deep_in_a_funnel():
    moved = pp.unconstrain(model_of(SPELLINGS["nested"][0]))().reparameterize()
    z = np.r_[-7.0, np.random.default_rng(0).normal(size=moved.size - 2), 0.0]
    close(jax.grad(moved.log_density)(z)[1:-1], -z[1:-1], 0.02)


@pytest.mark.slow
def test_nesting_and_a_band_are_read_from_the_data_where_that_pays():
    def nested(school, district):
        s = pp.sample("s", dist.Exponential())
        mean = normals("a", 2000, scale=s)[school] + normals("b", 200, scale=s)[district]
        pp.sample("y", dist.Normal(mean), obs=jnp.zeros(len(school)))

    school = np.arange(4000) % 2000
    moved = pp.unconstrain(nested)(school, school // 10).reparameterize()
    assert moved.reparameterization.structure == "2,000 groups of 1, then 200 groups of 1"
    z = np.random.default_rng(0).normal(size=moved.size)
    close(jax.grad(moved.log_density)(z)[1:], -z[1:], 1e-3)

    def field(first, second):
        u = normals("u", 600, scale=pp.sample("s", dist.Exponential()))
        pp.sample("ties", dist.Normal(u[first] - u[second]), obs=jnp.zeros(len(first)))

    nodes = np.random.default_rng(0).permutation(600)
    moved = pp.unconstrain(field)(nodes[1:], nodes[:-1]).reparameterize()
    assert moved.reparameterization.structure == "a chain of 600 steps"
    close(jax.grad(moved.log_density)(z[:601])[1:], -z[1:601], 1e-2)


def test_a_model_with_nothing_to_transport_is_left_as_it_is():
    def regression():
        b = normals("b", 2)
        pp.sample("y", dist.Normal(b[0] + b[1] * X, jnp.exp(normals("log_sd"))), obs=Y)

    def without_a_funnel():
        chain(lambda x, _: twice(normals("u", loc=jnp.sin(x))), 0.0)

    for model in (regression, without_a_funnel):
        target = pp.unconstrain(model)()
        assert target.reparameterize() is target and target.reparameterization is None


@pytest.mark.slow
def test_any_anchors_give_a_bijection_and_good_ones_a_round_density(x64):
    def counts(y):
        u = pp.sample(
            "u",
            dist.StudentT(4, normals("mu", scale=9.0), pp.sample("s", dist.Exponential())).expand(
                (3,)
            ),
        )
        pp.sample("y", dist.Poisson(jnp.exp(u)), obs=y)

    y = np.array([900, 1000, 1100])
    plain, z = pp.unconstrain(counts)(y), np.array([0.3, 0.0, -0.5, 1.0, 0.2])
    good, bad = np.r_[7, 0, np.log(y)][None], np.full((2, 5), np.nan)
    for anchors in (None, bad, good):
        moved = plain.reparameterize(anchors)
        x, log_det = moved.transport(z)
        close(moved.locate(x), z, 1e-8)
        close(log_det, np.linalg.slogdet(jax.jacfwd(lambda z, t=moved: t.transport(z)[0])(z))[1])
        close(moved.unconstrain(moved.constrain(z)), z, 1e-8)
    close(jax.grad(moved.log_density)(z)[2:], -z[2:], 0.05)


@pytest.mark.slow
def test_a_coefficient_of_zero_spoils_nothing(x64):
    def model():
        effect = pp.sample("s", dist.Exponential()) * (np.array([1.0, 0.0, 2.0]) * normals("u", 3))
        pp.sample("y", dist.Normal(effect), obs=Y[:3])

    plain = pp.unconstrain(model)()
    x, log_det = plain.reparameterize().transport(jnp.ones(4))
    assert np.isfinite(plain.log_density(x) + log_det)


@pytest.mark.slow
def test_new_groups_of_the_same_shapes_compile_nothing():
    def model(group, x):
        s = pp.sample("s", dist.Exponential())
        mean = normals("a", GROUPS, scale=s)[group] + normals("b", GROUPS, scale=s)[group] * x
        pp.sample("y", dist.Normal(mean), obs=Y)

    def slope(group, x):
        moved = pp.unconstrain(model)(group, x).reparameterize()
        return jax.jit(_slope)(moved, z)

    z = np.random.default_rng(0).normal(size=2 * GROUPS + 1)
    slope(GROUP, X)
    with compilations() as names:
        close(np.asarray(slope(OTHER, Y))[1:], -z[1:], 1e-3)
    assert names == []


def _slope(target, z):
    return jax.grad(target.log_density)(z)
