import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, model_error
from jax import lax
from scipy import stats

import probprim as pp

Y = np.arange(6.0).reshape(2, 3)
link = pp.primitive(lambda p, gain=1.0: {"mean": gain * p["x"]}, name="link")


def model(y):
    def series(row):
        def step(x, obs):
            x = pp.sample("x", dist.Normal(x))
            mean = pp.deterministic("mean", link({"x": x}, gain=2.0)["mean"])
            lax.cond(obs > 1, lambda: pp.sample("y", dist.Normal(mean), obs=obs), lambda: 0.0)
            pp.factor("f", -1.0)
            return x, mean

        return lax.scan(step, 0.0, row)[1]

    return jax.vmap(series)(y)


def scoring(site, key, value):
    value = site.obs if site.obs is not None else site.sample(key) if value is None else value
    return value, {"log_prob": site.log_prob(value), "seen": True}


@pytest.mark.slow
def test_a_handler_sees_each_site_once_and_unbatched():
    seen = []

    def handler(site, key, value):
        seen.append((site.name, site.kind, site.dist and site.dist.batch_shape, np.shape(value)))
        assert site.source.startswith("test_interpret.py:")
        return scoring(site, key, value)

    pp.interpret(model, handler, summed=True)(KEY, {"x": Y}, Y)
    assert seen == [
        ("x", "sample", (), ()),
        ("mean", "deterministic", None, ()),
        ("y", "sample", (), ()),
        ("f", "factor", None, ()),
    ]


def test_results_are_stacked_or_summed():
    _, stacked = pp.interpret(model, scoring)(None, {"x": Y}, Y)
    assert list(stacked) == ["x", "mean", "y", "f"]
    close(stacked["y"]["log_prob"], np.where(Y > 1, stats.norm.logpdf(Y), 0))
    _, summed = pp.interpret(model, scoring, summed=True)(None, {"x": Y}, Y)
    close(summed, jax.tree.map(np.sum, stacked))
    assert summed["y"]["seen"] == 4


def test_summed_results_can_leave_a_while_loop():
    def loop():
        return lax.while_loop(
            lambda x: x < 5, lambda x: x + 1 + 0 * pp.sample("x", dist.Normal()), 0.0
        )

    assert pp.interpret(loop, scoring, summed=True)(KEY, {})[1]["x"]["seen"] == 5
    with model_error("'x'", "while_loop"):
        pp.interpret(loop, scoring)(KEY, {})


def test_a_handler_that_calls_sample_makes_a_model_and_keeps_masks():
    def shifted(site, key, value):
        return pp.sample(site.name, site.dist, obs=site.obs) + 1, None

    def original():
        x = jax.vmap(lambda _: pp.sample("x", dist.Normal(), sample_shape=2))(jnp.arange(1))
        pp.sample("y", dist.Normal(x[0]), obs=[0.0, np.nan], mask=[True, False])

    new = lambda: pp.interpret(original, shifted)(None, {})[0]  # noqa: E731
    close(pp.log_density(new)({"x": [[0.0, 0.0]]}), stats.norm.logpdf([0, 0, 1]).sum())


@pytest.mark.parametrize("between", [lambda m: m, lambda m: pp.substitute(m, {})])
def test_a_rule_replaces_a_primitive_inside_vmap_and_scan(between):
    def rule(p, gain):
        assert p["x"].shape == ()
        return {"mean": gain * p["x"] ** 2}

    run = pp.interpret(between(model), scoring, rules={link: rule})
    close(run(None, {"x": Y}, Y)[0], 2 * Y**2)
    plain = pp.interpret(
        between(
            lambda: jax.vmap(link, None, 0, axis_size=2)(
                {"x": 3.0},
            )
        ),
        None,
        rules={link: lambda p: {"mean": -p["x"]}},
    )
    close(plain(None, {})[0]["mean"], [-3.0, -3.0])
    nested = pp.interpret(
        between(lambda: jax.vmap(jax.vmap(lambda x: link({"x": x}, 3.0)), 1)(Y)),
        None,
        rules={link: rule},
    )
    close(nested(None, {})[0]["mean"], 3 * Y.T**2)


def with_custom_derivative(fun):
    custom = jax.custom_jvp(fun)
    custom.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return custom


@pytest.mark.parametrize(
    ("body", "rule", "fragment"),
    [
        (lambda f: f(1.0), lambda p: p, "structure"),
        (lambda f: f(1.0), lambda p: {"mean": jnp.ones(2)}, "shapes"),
        (lambda f: f(1.0), lambda p: {"mean": pp.sample("z", dist.Normal())}, "'z'"),
        (lambda f: jax.grad(f)(1.0), lambda p: {"mean": 0.0}, "differentiates"),
        (lambda f: with_custom_derivative(f)(1.0), lambda p: {"mean": 0.0}, "cannot be applied"),
    ],
)
def test_a_rule_is_applied_rightly_or_refused(body, rule, fragment):
    run = pp.interpret(lambda: body(lambda x: link({"x": x})["mean"]), None, rules={link: rule})
    with model_error("link", fragment):
        pp.trace(lambda: run(None, {}))(KEY)


def test_mistakes_in_a_handler_are_named():
    with model_error("'x'", "pair"):
        pp.interpret(model, lambda site, key, value: 1.0)(KEY, {}, Y)
    with model_error("'x'", "without a key"):
        pp.interpret(model, scoring)(None, {}, Y)
    with model_error("'x'", "(2, 3)"):
        pp.interpret(model, scoring)(None, {"x": Y.T}, Y)
    with model_error("pp.primitive"):
        pp.interpret(model, scoring, rules={"link": None})
