import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from helpers import model_error
from jax import lax
from numpyro.distributions import constraints

import probprim as pp


def model():
    a, b = (pp.sample(name, dist.Exponential()) for name in "ab")
    pick = pp.sample("pick", dist.Bernoulli(0.5))

    def step(carry, _):
        x, late, later = carry
        x = pp.sample("x", dist.Normal(x))
        pp.sample("y", dist.Normal(late), obs=0.0)
        return (x, later, b), None

    lax.scan(step, (a, 0.0, 0.0), length=4)
    first, second = jax.vmap(lambda i: (a * i, pp.sample("u", dist.Uniform(0, b))))(jnp.ones(3))
    total = pp.deterministic("total", first.sum())
    lax.cond(pick, lambda: pp.factor("f", total), lambda: pp.factor("g", second))


def test_parents_are_followed_through_loops_maps_and_branches():
    graph = pp.graph(model)()
    assert graph.parents == {
        **{name: set() for name in ("a", "b", "pick")},
        "x": {"a", "x"},
        "y": {"b"},
        "u": {"b"},
        "total": {"a"},
        "f": {"pick", "total"},
        "g": {"pick", "u"},
    }
    a, u, y = (graph.sites[name] for name in "auy")
    assert (a.support, a.shape, a.observed) == (constraints.positive, (), False)
    assert constraints.is_dependent(u.support) and y.shape == (4,) and y.observed
    assert "test_graph.py" in a.source
    assert "y observed (4,) Real b test_graph.py:" in " ".join(repr(graph).split())


def scored(fun):
    def model():
        x = pp.deterministic("d", pp.sample("x", dist.Normal(), sample_shape=2))
        pp.sample("y", dist.Normal(fun(x, pp.sample("other", dist.Normal())).sum()), obs=0.0)

    return model


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, _: jnp.where(x > 0, 1.0, 0.0),
        lambda x, _: jnp.floor(x),
        lambda x, _: jnp.round(x),
        lambda x, _: x % 1,
        lambda x, _: jnp.arange(2.0)[x.argmax()],
        lambda x, _: x.astype(int),
        lambda x, _: lax.cond(x[0] < 0, lambda: x, lambda: x + 1),
        lambda x, _: lax.scan(lambda c, _: (x[0], jnp.sign(c)), 0.0, length=2)[1],
    ],
)
def test_a_jump_is_found(fun):
    with model_error("'y' may jump as 'x'", "test_graph.py"):
        pp.check(scored(fun), smooth_in=["x"])()


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, _: jax.nn.relu(x) + jax.nn.leaky_relu(x) + jax.nn.softplus(x) + jax.nn.elu(x),
        lambda x, _: jnp.abs(x) + jnp.clip(x, 0, 1) + jnp.sort(x) + jax.nn.logsumexp(x),
        lambda x, _: dist.TruncatedNormal(x, low=0.0).log_prob(1.0),
        lambda x, other: jnp.where(other > 0, x, 0.0),
        lambda x, _: x + 0 * pp.deterministic("flag", jnp.ones(2) > 0),
    ],
)
def test_a_kink_or_another_latents_jump_is_allowed(fun):
    assert pp.check(scored(fun), smooth_in=["x"])() is None


def test_the_drawing_has_plates_and_keeps_names_as_text():
    names = ["<b>x</b>", 'a" -> "b', "\\N:port &amp; {c|d}"]

    def odd(y):
        shared = pp.sample(names[0], dist.Normal())

        def step(x, y):
            x = pp.sample(names[1], dist.Normal(x))
            return x, pp.sample(names[2], dist.Normal(x), obs=y)

        pp.plate("<rows>", lambda row: lax.scan(step, shared, row))(y)

    graph = pp.graph(odd)(jnp.zeros((2, 5)))
    source = graph.draw().source
    assert source.count("subgraph") == 2 and source.count("\tsite0 -> site1") == 1
    if not shutil.which("dot"):
        assert graph._repr_svg_() is None
        pytest.skip("Graphviz is not installed")
    texts = ElementTree.fromstring(graph._repr_svg_()).findall(".//{*}text")
    assert {text.text for text in texts} == {*names, "<rows> (2)", "scan (5)"}
