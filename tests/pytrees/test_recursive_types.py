import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_normal
from jax import lax
from scipy import stats

import probprim as pp
from probprim import inference


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    value: object
    children: dict[int, "Node"]


def small(make):
    return Node(make(0.0), {1: Node(make(1.0), {5: Node(make(5.0), {})}), 2: Node(make(2.0), {})})


def deep(make, depth=100):
    tree = Node(make(0.0), {})
    for i in range(1, depth):
        tree = Node(make(float(i)), {0: tree})
    return tree


def deep_dict(make, depth=100):
    return {"leaf": make(float(depth))} | ({"more": deep_dict(make, depth - 1)} if depth else {})


double = pp.primitive(lambda tree: jax.tree.map(lambda x: 2 * x, tree))


def around(tree):
    return jax.tree.map(dist.Normal, tree)


@pytest.mark.slow
def test_a_recursive_dataclass_goes_through_everything():
    def model(start):
        def step(tree, _):
            return jax.jit(lambda tree: pp.sample("t", around(double(tree))))(tree), None

        return jax.vmap(lambda _: lax.scan(step, start, length=2)[0])(jnp.arange(3))

    run = pp.trace(model)(KEY, small(float))
    assert run.values["t"].children[1].children[5].value.shape == (3, 2)
    close(run.output, jax.tree.map(lambda x: x[:, 1], run.values["t"]))
    expected = sum(
        stats.norm.logpdf(x, 2 * np.stack([np.full(3, first), x[:, 0]], 1)).sum()
        for x, first in zip(jax.tree.leaves(run.values), jax.tree.leaves(small(float)))
    )
    close(pp.log_density(model)(run.values, small(float)), expected)


@pytest.mark.slow
def test_mcmc_names_the_rows_of_a_tree_by_path():
    posterior = inference.mcmc(lambda: pp.sample("t", small(dist.Normal)))(KEY)
    assert z_normal(posterior.samples["t"].children[1].children[5].value, 5, 1) < MAX_Z
    assert list(posterior.summary())[::2] == ["t.value", "t.children.1.children.5.value"]


@pytest.mark.parametrize("shape", [deep, deep_dict])
def test_depth_100(shape):
    def model(tree):
        return double(pp.sample("t", around(tree)))

    size = len(jax.tree.leaves(shape(float)))
    close(pp.log_density(model)({"t": shape(float)}, shape(float)), size * stats.norm.logpdf(0))


@pytest.mark.slow
def test_ten_thousand_leaves():
    prior = {i: {j: dist.Normal(float(i), 2.0) for j in range(100)} for i in range(100)}
    run = pp.trace(lambda: pp.sample("t", prior))(KEY)
    noise = np.array(jax.tree.leaves(run.output)).reshape(100, 100) - np.arange(100)[:, None]
    assert stats.kstest(noise.ravel() / 2, "norm").pvalue > 1e-3
    close(run.log_density, stats.norm.logpdf(noise, 0, 2).sum(), 1e-4)


@pytest.mark.slow
def test_a_model_calls_itself_under_scope_to_depth_100():
    def model(depth, parent=0.0):
        x = pp.sample("x", dist.Normal(parent))
        return pp.scope(model, "c")(depth - 1, x) if depth > 1 else x

    values = {"c/" * i + "x": float(i) for i in range(100)}
    close(pp.log_density(model)(values, 100), stats.norm.logpdf([0] + [1] * 99).sum())


@pytest.mark.slow
def test_a_model_that_never_stops_calling_itself_is_an_error():
    def model():
        return pp.scope(model, "c")()

    with model_error("calls itself"):
        pp.trace(model)(KEY)


def cyclic():
    node = Node(1.0, {})
    node.children[0] = node
    return node


@pytest.mark.parametrize(
    "use",
    [
        lambda: pp.trace(lambda tree: None)(KEY, cyclic()),
        lambda: pp.trace(cyclic)(KEY),
        lambda: pp.trace(lambda: pp.sample("t", cyclic()))(KEY),
        lambda: pp.trace(lambda: pp.deterministic("t", cyclic()))(KEY),
        lambda: pp.log_density(lambda: pp.sample("t", small(dist.Normal)))({"t": cyclic()}),
        lambda: double(cyclic()),
        lambda: pp.stack([cyclic()]),
    ],
)
def test_a_value_that_contains_itself_is_an_error(use):
    with model_error("contains itself"):
        use()


def equinox_network():
    network = eqx.nn.MLP(2, 1, 3, 1, key=KEY)
    return network, lambda network, x: jax.vmap(network)(x)


def flax_network():
    network = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(1)])
    return network.init(KEY, jnp.ones(2)), network.apply


@pytest.mark.slow
@pytest.mark.parametrize("make", [equinox_network, flax_network])
def test_a_prior_over_a_whole_network_is_one_site(make):
    network, apply = make()
    prior = jax.tree.map(
        lambda w: dist.Normal(0, 2).expand(w.shape) if eqx.is_array(w) else w, network
    )

    def model(x, y):
        pp.sample("y", dist.Normal(apply(pp.sample("net", prior), x)[:, 0]), obs=y)

    x, y = np.ones((4, 2)), np.arange(4.0)
    weights = np.concatenate([w.ravel() for w in jax.tree.leaves(network) if eqx.is_array(w)])
    expected = (
        stats.norm.logpdf(weights, 0, 2).sum() + stats.norm.logpdf(y, apply(network, x)[:, 0]).sum()
    )
    close(pp.log_density(model)({"net": network}, x, y), expected)
    target = pp.unconstrain(model)(x, y)
    close(target.log_density(weights), expected)
    drawn = pp.trace(model)(KEY, x, y).values["net"]
    assert type(drawn) is type(network)
    assert np.isfinite(apply(eqx.combine(drawn, network), x)).all()


@pytest.mark.slow
def test_like_leaves_are_computed_together():
    def model(size, y=None):
        prior = {i: dist.Exponential(1.0 + i) for i in range(size)} | {size: dist.Normal()}
        return pp.sample("x", prior, obs=y)

    run = pp.trace(model)(KEY, 40)
    x = np.array(list(run.output.values()))
    of_rates = stats.expon.logpdf(x[:-1], scale=1 / np.arange(1, 41))
    close(run.log_density, of_rates.sum() + stats.norm.logpdf(x[-1]))
    assert stats.kstest(x[:-1] * np.arange(1, 41), "expon").pvalue > 0.001
    target = pp.unconstrain(model)(40)
    point = target.unconstrain(run.values)
    close(point, np.append(np.log(x[:-1]), x[-1]))
    close(target.log_density(point), run.log_density + np.log(x[:-1]).sum())
    assert str(jax.make_jaxpr(target.log_density)(point)).count(" exp ") == 1
    with model_error("-1.0 at index 7", "40 like leaves"):
        pp.check(model)(40, run.output | {7: jnp.array(-1.0)})


def interleaved(size, shared=0.5):
    """Four kinds of leaf, at uneven intervals, and one of a kind."""
    kinds = [
        lambda i: dist.Normal(float(i), 2.0),
        lambda i: dist.Exponential(np.array([1.0, 2.0]) + i),
        lambda i: dist.Cauchy(shared, 1.0 + i),
        lambda i: dist.Normal(-i, 1),
    ]
    return [kinds[(i + i // 5) % 4](i) for i in range(size)] + [dist.LogNormal(np.zeros(3))]


@pytest.mark.slow
def test_like_leaves_keep_their_places_among_others():
    def model():
        return pp.sample("x", interleaved(80, pp.sample("shared", dist.Normal())))

    def by_scipy(shared, leaves):
        laws = {
            dist.Normal: lambda d: stats.norm(d.loc, d.scale),
            dist.Cauchy: lambda d: stats.cauchy(d.loc, d.scale),
            dist.Exponential: lambda d: stats.expon(scale=1 / d.rate),
            dist.LogNormal: lambda d: stats.lognorm(1),
        }
        pairs = zip([dist.Normal(), *interleaved(80, shared)], [shared, *leaves])
        return sum(laws[type(d)](d).logpdf(x).sum() for d, x in pairs)

    with jax.checking_leaks():
        run = jax.tree.map(np.asarray, pp.trace(pp.scope(model, "a"))(KEY))
        target = pp.unconstrain(model)()
        shared, leaves = float(run.values["a/shared"]), run.output
        logs = [np.log(x) for x in leaves if x.ndim]
        x = np.hstack([shared, *(np.log(x) if x.ndim else x for x in leaves)])
        density = target.log_density(x)
    close(run.log_density, by_scipy(shared, leaves))
    close(density, by_scipy(shared, leaves) + np.hstack(logs).sum())


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: pp.scope(model, "a")])
def test_what_is_compiled_does_not_grow_with_the_like_leaves(wrap):
    def lines(size):
        prior = {i: dist.LogNormal(float(i)) for i in range(size)}
        target = pp.unconstrain(wrap(lambda: pp.sample("x", prior)))()
        gradient = jax.jit(jax.grad(pp.Target.log_density, 1))
        return gradient.lower(target, np.zeros(size, np.float32)).as_text().count("\n")

    assert lines(20) == lines(60)


@pytest.mark.slow
def test_like_leaves_in_a_scan_under_vmap():
    def step(total, _):
        leaves = pp.sample("x", [dist.Normal(total + i, 1.0 + i) for i in range(20)])
        return leaves[3], None

    def model():
        jax.vmap(lambda start: lax.scan(step, start, length=2))(np.arange(3.0))

    with jax.checking_leaks():
        run = pp.trace(model)(KEY)
        density = pp.unconstrain(model)().log_density(np.ravel(run.values["x"]))
    x, i = np.array(run.values["x"]), np.arange(20)[:, None, None]
    expected = stats.norm.logpdf(x, np.stack([np.arange(3), x[3, :, 0]], 1) + i, 1 + i).sum()
    close(run.log_density, expected)
    close(density, expected)
