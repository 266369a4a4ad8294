"""`temper`, `given` and `warp`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, compilations, model_error, z_independent
from scipy import special, stats

import probprim as pp

Y = np.array([0.5, 1.5, 4.0])
X = np.array([0.3, -0.2, 0.4, 1.0], np.float32)  # a, log s and b.
SCALES = np.array([2.0, 0.5, 1.0, 3.0], np.float32)


def model(y):
    a = pp.sample("a", dist.Normal())
    s = pp.sample("s", dist.LogNormal())
    b = pp.sample("b", dist.Normal(a, 1.0).expand((2,)))
    pp.factor("f", -(a**2))
    pp.sample("y", dist.Normal(b.sum(), s), obs=y)


def prior(x):
    return stats.norm.logpdf(x, [0, 0, x[0], x[0]]).sum()


def likelihood(x):
    return stats.norm.logpdf(Y, x[2:].sum(), np.exp(x[1])).sum() - x[0] ** 2


def reference(x):
    return -jnp.sum(x**2)


def stretch(z):
    return SCALES * z + 1, np.log(SCALES).sum()


def switch():
    mean = pp.sample("mean", dist.Normal())
    k = pp.sample("k", dist.Bernoulli(0.3))
    pp.sample("y", dist.Normal(mean + 2 * k), obs=2.0)


@pytest.fixture(scope="module")
def target():
    return pp.unconstrain(model)(Y)


# Each has a view, a point of it, and its log prior and log likelihood there.
FREE, Z, LOG_DET = X[[0, 2, 3]], (X - 1) / SCALES, np.log(3.0)
HELD = np.array([9.0, X[1], 9.0, 9.0])
VIEWS = {
    "none": (lambda t: t, X, prior(X), likelihood(X)),
    "temper": (lambda t: t.temper(0.3), X, prior(X), 0.3 * likelihood(X)),
    "temper twice": (lambda t: t.temper(0.3).temper(2), X, prior(X), 0.6 * likelihood(X)),
    "path": (
        lambda t: t.temper(0.3, reference),
        X,
        -X @ X,
        0.3 * (prior(X) + likelihood(X) + X @ X),
    ),
    "given": (lambda t: t.given(HELD, ["b", "a"]), FREE, prior(X), likelihood(X)),
    "given twice": (
        lambda t: t.given(HELD, ["b", "a"]).given([X[0], 9, 9], ["b"]),
        X[2:],
        prior(X),
        likelihood(X),
    ),
    "warp": (lambda t: t.warp(stretch), Z, prior(X) + LOG_DET, likelihood(X)),
    "all three": (
        lambda t: t.temper(0.5).given(X, ["s"]).warp(lambda z: (3 * z, LOG_DET)).temper(0.5),
        X[1:2] / 3,
        prior(X) + LOG_DET,
        likelihood(X) / 4,
    ),
}


@pytest.mark.parametrize("precompute", ["never", "before", "after"])
@pytest.mark.parametrize("name", VIEWS)
def test_densities_and_latents(target, name, precompute):
    make, x, log_prior, log_likelihood = VIEWS[name]

    @jax.jit
    def members(view):
        view = make(view.precompute()) if precompute == "before" else view
        view = view.precompute() if precompute == "after" else view
        return view.log_prior(x), view.log_likelihood(x), view.log_density(x), view.constrain(x)

    view = make(target)
    assert isinstance(view, pp.Target)
    assert (view.size, view.sources, view.rewrites) == (len(x), target.sources, ())
    latents = {"a": X[0], "s": np.exp(X[1]), "b": X[2:]}
    expected = (log_prior, log_likelihood, log_prior + log_likelihood, latents)
    close(members(target if precompute == "before" else view), expected)
    view.check()


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "path"])
def test_a_trace_has_the_views_density_without_the_jacobians(target, name):
    make, x, _, log_likelihood = VIEWS[name]
    run = make(target).trace(x)
    close(run.log_probs["y"].sum() + run.log_probs["f"], log_likelihood)
    close(run.log_density, prior(X) - X[1] + log_likelihood)


def test_a_new_power_point_or_map_compiles_nothing(target):
    @jax.jit
    def density(view):
        return view.log_density(jnp.zeros(1))

    def view(power, x, shift):
        return target.temper(power).given(x, ["a"]).warp(lambda z: (z + shift, 0.0))

    density(view(1, HELD, X[1:2]))
    with compilations() as later:
        close(density(view(0.25, X, X[:1])), prior(X) + likelihood(X) / 4)
    assert later == []
    close(jax.jit(lambda *xs: density(view(*xs)))(0.5, X, X[:1]), prior(X) + likelihood(X) / 2)
    close(jax.grad(lambda power: density(view(power, X, X[:1])))(0.0), likelihood(X))
    close(density(jax.jit(view)(0.0, X, X[:1])), prior(X))


@pytest.mark.slow
@pytest.mark.parametrize("member", ["log_prior", "log_likelihood", "log_density"])
@pytest.mark.parametrize("name", VIEWS)
def test_precompute_leaves_no_work_on_the_rows(name, member):
    make, x, *_ = VIEWS[name]
    plain = pp.unconstrain(model)(np.linspace(0, 1, 5003))
    assert "[5003]" in str(jax.make_jaxpr(make(plain).log_density)(x))
    for view in (make(plain).precompute(), make(plain.precompute())):
        assert "[5003]" not in str(jax.make_jaxpr(getattr(view, member))(x))


@pytest.mark.parametrize("precompute", [False, True])
def test_the_ends_of_a_path_ignore_what_has_no_weight(precompute):
    target = pp.unconstrain(lambda: pp.factor("f", jnp.sqrt(pp.sample("x", dist.Normal()))))()
    target, x = target.precompute() if precompute else target, np.array([-1.0])
    close(jax.value_and_grad(target.temper(0).log_density)(x), (stats.norm.logpdf(1), -x))
    close(jax.value_and_grad(target.temper(0, reference).log_density)(x), (-1.0, -2 * x))
    end = target.temper(1, lambda x: jnp.log(-x[0]))
    close(jax.value_and_grad(end.log_density)(-x), (stats.norm.logpdf(1) + 1, x / 2))


@pytest.mark.slow
@pytest.mark.parametrize("power", [0.0, 0.25, 1.0])
def test_redraw_draws_from_the_views_conditional(power):
    target, x = pp.unconstrain(switch, discrete="keep")(), jnp.array([0.5, 0.0])
    expected = special.expit(special.logit(0.3) + power * (1.5**2 - 0.5**2) / 2)
    views = [
        (target.temper(power), x),
        (target.temper(power).given(x, ["k"]), x[1:]),
        (target.temper(2.0).given(x, ["k"]).temper(power / 2), x[1:]),
    ]
    keys = jax.random.split(KEY, 20_000)
    for view, point in views:
        draws = jax.vmap(lambda key, view=view, point=point: view.redraw(key, point, ["k"]))(keys)
        assert z_independent(draws[:, -1], expected) < MAX_Z
        assert z_independent(draws[:, -1], expected + 0.05) > MAX_Z
        assert (draws[:, :-1] == point[:-1]).all()


def test_given_keeps_program_order(target):
    view = target.given(X, ["b", "a"])
    assert view.slices == {"a": slice(0, 1), "b": slice(1, 3)}
    close(view.unconstrain(view.constrain(FREE)), FREE)
    close(view.unconstrain({"a": 7.0}, fill=FREE), np.array([7.0, *X[2:]]))
    assert pp.unconstrain(switch, discrete="keep")().given([0, 0], ["mean"]).discrete == []


def test_temper_keeps_the_prior_and_the_coordinates(target):
    view = target.temper(0.5)
    close(view.sample_prior(KEY, X), target.sample_prior(KEY, X))
    close(view.unconstrain(view.constrain(X)), X)


def test_the_empty_name_is_the_spare_coordinates():
    def coin():
        pp.sample("y", dist.Normal(1.0 * pp.sample("k", dist.Bernoulli(0.5))), obs=0.5)

    target = pp.unconstrain(coin, discrete="sum")()
    view = target.given([0.0], [""])
    assert (view.size, view.slices, view.rewrites, target.rewrites) == (1, {}, ("sum",), ("sum",))
    close(view.log_density([2.0]), stats.norm.logpdf([2.0, 0.5]).sum())
    assert pp.unconstrain(model, discrete="sum")(Y).rewrites == ()
    assert pp.unconstrain(model)(Y).given(X, ["a", ""]).size == 1


REFUSALS = [
    ("is a view", lambda t: t.temper(1).model),
    ("is a view", lambda t: t.temper(1).given(X, ["a"]).model),
    ("is a view", lambda t: t.warp(stretch).model),
    ("no trace", lambda t: t.temper(1, reference).trace(X)),
    ("no sample_prior", lambda t: t.temper(1, reference).sample_prior(KEY, X)),
    ("no sample_prior", lambda t: t.given(X, ["a"]).temper(1).sample_prior(KEY, X[:1])),
    ("no inverse", lambda t: t.warp(stretch).slices),
    ("no inverse", lambda t: t.warp(stretch).unconstrain(t.constrain(X))),
    ("no inverse", lambda t: t.warp(stretch).sample_prior(KEY, X)),
    ("no inverse", lambda t: t.warp(stretch).given(X, ["a"])),
    ("latents: none", lambda t: t.warp(stretch).redraw(KEY, X, ["a"])),
    ("power is -1", lambda t: t.temper(-1)),
    ("power is nan", lambda t: t.temper(np.nan)),
    ("jax.vmap", lambda t: t.temper([0.1, 0.2])),
    ("one number", lambda t: t.temper(1, jnp.square)),
    ("one number", lambda t: t.temper(1, 3.0)),
    ("names is 'a'", lambda t: t.given(X, "a")),
    ("names is []", lambda t: t.given(X, [])),
    ("names is ['y']", lambda t: t.given(X, ["y"])),
    ("shape (4,), not (3,)", lambda t: t.given(FREE, ["a"])),
    ("a value for each", lambda t: t.given(X, ["a", "b"]).unconstrain({"a": 0.0})),
    ("(x, log_det)", lambda t: t.warp(jnp.exp)),
    ("(x, log_det)", lambda t: t.warp(lambda z: (jnp.exp(z), z))),
    ("'k' is discrete", lambda t: pp.unconstrain(switch, discrete="keep")().warp(stretch)),
    (
        "no redraw",
        lambda t: (
            pp.unconstrain(switch, discrete="keep")().temper(1, reference).redraw(KEY, X[:2], ["k"])
        ),
    ),
]


@pytest.mark.parametrize(("fragment", "use"), REFUSALS)
def test_what_would_not_be_true_of_a_view_is_refused(target, fragment, use):
    with model_error(fragment):
        use(target)
