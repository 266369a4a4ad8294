"""Every form is a bijection with the right determinant, and the richer ones make models round."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close, model_error
from jax import lax
from scipy import stats

import probprim as pp

rng = np.random.default_rng(0)
ROWS, STEPS = 120, 80
FIRST, SECOND = rng.integers(12, size=ROWS), rng.integers(7, size=ROWS)
X, Y = rng.normal(size=(2, ROWS))
FLAGS = rng.integers(2, size=ROWS)


def scale(name="s"):
    return pp.sample(name, dist.LogNormal(-1, 0.5))


def normals(name, *shape, loc=0.0, scale=1.0):
    return pp.sample(name, dist.Normal(loc, scale).expand(shape))


def crossed_mean():
    a, b = normals("a", 12, scale=scale("s")), scale("t") * normals("b", 7)
    return normals("intercept", scale=100.0) + normals("slope") * X + a[FIRST] + b[SECOND]


def crossed():
    pp.sample("y", dist.Bernoulli(logits=crossed_mean()), obs=FLAGS)


def nonlinear_chain():
    s = scale()

    def step(x, y):
        x = normals("x", loc=jnp.sin(x), scale=s)
        return x, pp.sample("y", dist.Normal(x, 0.3), obs=y)

    lax.scan(step, 0.0, Y[:10])


def changing_volatility():
    s = scale()

    def step(state, y):
        h = normals("h", loc=0.9 * state[0], scale=s)
        level = normals("level", loc=state[1], scale=jnp.exp(h))
        return (h, level), pp.sample("y", dist.Normal(level), obs=y)

    lax.scan(step, (0.0, 0.0), Y[:10])


def mixed_pytree():
    s = scale()
    tril = s * np.array([[1.0, 0.0], [0.5, 0.8]])
    prior = {
        "normal": dist.Normal(1.0, s).expand((3,)),
        "rate": dist.Gamma(2.0, 1.0),
        "positive": dist.LogNormal(0.0, s),
        "pairs": dist.MultivariateNormal(1.0, scale_tril=tril).expand((3,)),
        "sum": dist.ZeroSumNormal(s, (3,)),
        "walk": dist.GaussianRandomWalk(s, 3),
    }
    v = pp.sample("v", prior)
    mean = v["normal"] + v["pairs"].sum(1) + v["positive"] + v["sum"] + v["walk"]
    pp.sample("y", dist.Normal(mean, v["rate"]), obs=Y[:3])


def many_sites():
    s = scale()
    for i in range(66):
        pp.sample(f"y{i}", dist.Normal(normals(f"u{i}", scale=s)), obs=Y[i])


def assert_bijection(plain, moved):
    z = 0.5 * np.random.default_rng(1).normal(size=plain.size)

    @jax.jit
    def facts(z):
        x, log_det = moved.transport(z)
        jacobian = jax.jacfwd(lambda z: moved.transport(z)[0])(z)
        actual = (log_det, moved.precompute().log_density(z), moved.locate(x))
        return actual, (jnp.linalg.slogdet(jacobian)[1], plain.log_density(x) + log_det, z)

    close(*facts(z), 1e-7)


def anchors_of(plain):
    return 0.3 * np.random.default_rng(2).normal(size=(8, plain.size))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, form",
    [
        *((crossed, form) for form in ("full", "tied", "diagonal", "sitewise", "noncentred")),
        (nonlinear_chain, None),
        (changing_volatility, None),
        (mixed_pytree, None),
        (mixed_pytree, "noncentred"),
    ],
)
def test_each_form_is_a_bijection(x64, model, form):
    plain = pp.unconstrain(model)()
    moved = plain.reparameterize(anchors_of(plain), form=form)
    assert moved.reparameterization.form == form or (moved.reparameterization and form is None)
    assert_bijection(plain, moved)


@pytest.mark.parametrize(
    "model, latents, structure",
    [
        (nonlinear_chain, ("x",), "site by site"),
        (changing_volatility, ("h", "level"), "site by site, then a chain of 10 steps"),
        (mixed_pytree, ("v",), "site by site"),
        pytest.param(
            many_sites, tuple(f"u{i}" for i in range(66)), "site by site", marks=pytest.mark.slow
        ),
    ],
)
def test_no_gaussian_latent_is_left_in_a_funnel(model, latents, structure):
    done = pp.unconstrain(model)().reparameterize().reparameterization
    assert (done.latents, done.structure) == (latents, structure)


@pytest.mark.slow
def test_each_richer_form_is_rounder(x64):
    """The Hessian in the transported latents is nearer the identity, by its condition number."""
    plain = pp.unconstrain(crossed)()
    x = plain.unconstrain({"s": 2.0, "t": 2.0}, fill=np.zeros(plain.size))
    anchors = x + 0.01 * anchors_of(plain)
    own = np.r_[tuple(plain.slices[name] for name in ("a", "b", "intercept", "slope"))]

    def condition(form):
        moved = plain.reparameterize(anchors, form=form)
        return np.linalg.cond(jax.hessian(moved.log_density)(moved.locate(x))[np.ix_(own, own)])

    full, tied, diagonal = map(condition, ("full", "tied", "diagonal"))
    assert full < 1.01 and tied < 6 and diagonal > 10 * tied


def smooth_trend(s):
    """The level has no noise of its own."""

    def step(state, _):
        slope = normals("u", loc=state[1], scale=s)
        return (state[0] + slope, slope), state[0]

    return lax.scan(step, (normals("start"), 0.0), length=STEPS)[1]


def singular_vector(s, size=3, reverse=False):
    matrix = 0.9 * np.linalg.qr(np.random.default_rng(3).normal(size=(size, size)))[0]

    def step(x, noise):
        return matrix @ x + np.arange(1, size + 1) * noise, x[0] + x[-1]

    return lax.scan(step, jnp.ones(size), s * normals("u", STEPS), reverse=reverse)[1]


def trend_and_seasons(s):
    def step(last, _):
        x = normals("season", loc=-last.sum(), scale=s)
        return jnp.append(last[1:], x), x

    return smooth_trend(s) + lax.scan(step, normals("first", 2), length=STEPS)[1]


SINGULAR = {
    "a smooth trend": smooth_trend,
    "a vector with one noise": singular_vector,
    "a wide vector": lambda s: singular_vector(s, 6),
    "backwards": lambda s: singular_vector(s, 2, reverse=True),
    "a running sum from a start": lambda s: jnp.cumsum(
        jnp.append(normals("start"), s * normals("u", STEPS - 1))
    ),
    "a trend and seasons": trend_and_seasons,
}


def observed(mean):
    def model():
        s = scale()
        pp.sample("y", dist.Normal(mean(s), 0.5), obs=Y[:STEPS], mask=X[:STEPS] < 1)

    return model


def dense_marginal(plain, log_scale):
    """Integrates all but the first coordinate, in which the density is quadratic."""

    def density(u):
        return plain.log_density(jnp.append(log_scale, u))

    zeros = jnp.zeros(plain.size - 1)
    hessian = jax.hessian(density)(zeros)
    peak = -jnp.linalg.solve(hessian, jax.grad(density)(zeros))
    return density(peak) - 0.5 * jnp.linalg.slogdet(-hessian / (2 * np.pi))[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", SINGULAR)
def test_a_state_with_no_noise_is_a_chain_and_is_exact(x64, name):
    model = observed(SINGULAR[name])
    plain = pp.unconstrain(model)()
    moved, collapsed = (plain.reparameterize(form=form) for form in ("full", "collapsed"))
    assert moved.reparameterization.structure.startswith(f"a chain of {STEPS} steps")
    assert_bijection(plain, moved)
    z = np.r_[-1.0, np.random.default_rng(1).normal(size=plain.size - 1)]
    close(jax.jit(jax.grad(moved.log_density))(z)[1:], -z[1:], 1e-6)
    dense = functools.partial(jax.jit(dense_marginal), plain)
    expected = dense(-1.0), (dense(-0.999) - dense(-1.001))[None] / 0.002
    marginal = pp.unconstrain(pp.marginalize(model, list(moved.reparameterization.latents)))()
    for target in (collapsed, marginal):
        close(jax.jit(jax.value_and_grad(target.log_density))(z[:1]), expected, 1e-5)


def schools(y, weights):
    effect = pp.sample("s", dist.Exponential()) * (weights * normals("u", len(y)))
    pp.sample("y", dist.Normal(effect), obs=y)


def test_a_collapsed_target_is_the_marginal_and_draws_the_rest():
    target = pp.unconstrain(schools)(Y[:3], np.full(3, 2.0)).reparameterize(form="collapsed")
    expected = stats.expon.logpdf(1) + stats.norm.logpdf(Y[:3], 0, 5**0.5).sum()
    assert target.slices == {"s": slice(0, 1)}
    close(target.log_density([0.0]), expected, 1e-5)
    x, extra = target.transport([0.0])
    close(target.untransported.log_density(x) + extra, expected, 1e-5)
    with model_error("no prior or likelihood"):
        target.log_prior([0.0])
    with model_error("no form 'dense'", "tied"):
        target.reparameterize(form="dense")


def test_only_an_exact_conditional_is_collapsed():
    def through_a_kink():
        effect = jax.nn.relu(pp.sample("s", dist.Cauchy())) * normals("u", 3)
        pp.sample("y", dist.Normal(effect), obs=Y[:3])

    def heavy_tails():
        u = pp.sample("u", dist.StudentT(3, 0, scale()).expand((3,)))
        pp.sample("y", dist.Normal(u), obs=Y[:3])

    with_a_zero = pp.unconstrain(schools)(Y[:3], np.array([1.0, 0.0, 2.0]))
    for plain in (
        with_a_zero,
        *(pp.unconstrain(x)() for x in (crossed, through_a_kink, heavy_tails)),
    ):
        assert plain.reparameterize(form="collapsed") is plain
        assert plain.reparameterize(form="full") is not plain
