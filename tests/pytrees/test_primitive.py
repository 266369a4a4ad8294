import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, compilations, model_error
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import stats

import probprim as pp


def total(tree):
    return sum(jnp.sum((i + 1) * jnp.sin(x)) for i, x in enumerate(jax.tree.leaves(tree)))


def names(fun, *args):
    return [eqn.primitive.name for eqn in jax.make_jaxpr(fun)(*args).eqns]


EXAMPLES = [
    (lambda a, b: (a + b, (a * b, a / b)), (2.0, 3.0)),
    (lambda a, b: (a[0] + a[1][0] * a[1][1], b, (b + 1, (b * 2, b * 3))), ((1.0, (2.0, 3.0)), 4.0)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fun", "args"), EXAMPLES)
def test_every_rule_is_derived(fun, args):
    p = pp.primitive(fun, name="mine")
    batch = jax.tree.map(lambda x: x + jnp.arange(3.0), args)
    assert names(p, *args) == names(jax.vmap(p), *batch) == ["mine"]
    assert jax.eval_shape(p, *args) == jax.eval_shape(fun, *args)
    for use in (
        lambda f: f(*args),
        lambda f: jax.jit(f)(*args),
        lambda f: jax.vmap(f)(*batch),
        lambda f: jax.jvp(f, args, args),
        lambda f: jax.grad(lambda a, b: total(f(a, b)), (0, 1))(*args),
        lambda f: jax.hessian(lambda b: total(f(args[0], b)))(args[1]),
        lambda f: jax.grad(jax.grad(jax.grad(lambda b: total(f(args[0], b)))))(args[1]),
        lambda f: jax.grad(lambda b: f(args[0], b)[0])(args[1]),
    ):
        close(use(p), use(fun))


@pytest.mark.slow
def test_awkward_arguments():
    def fun(a, b, key, index, nothing, *, size, how="sum"):
        assert nothing is None
        noise = jax.random.normal(key, (size,))
        return {
            "x": getattr(jnp, how)(a * b * noise),
            "next": jax.random.split(key),
            "i": index + 1,
        }

    def loss(f, a):
        out = f(a, a, KEY, jnp.int32(2), None, size=3, how="max")
        return out["x"] * out["i"] + jax.random.uniform(out["next"][0])

    for transform in (lambda f: f, jax.grad, lambda f: jax.jit(jax.grad(f))):
        close(*(transform(lambda a, f=f: loss(f, a))(1.5) for f in (pp.primitive(fun), fun)))


def test_closures_over_traced_values():
    def outer(wrap, c):
        return jax.vmap(wrap(lambda x: jnp.sin(c * x)))(jnp.arange(3.0)).sum()

    use = lambda wrap: jax.jit(jax.vmap(jax.grad(lambda c: outer(wrap, c))))(jnp.array([0.5, 2.0]))  # noqa: E731
    close(use(pp.primitive), use(lambda f: f))


def test_outputs_that_do_not_vary_stay_unbatched_and_constant():
    p = pp.primitive(lambda x, y: (x * y, y - 2))
    assert jax.vmap(p, (0, None), (0, None))(jnp.ones(3), 2.0)[1].shape == ()
    # An instantiated zero tangent would meet the infinite slope of sqrt, and give NaN.
    close(jax.jvp(lambda x: jnp.sqrt(p(x, 2.0)[1]) + x, (1.0,), (1.0,))[1], 1.0)


def test_a_linear_primitive_transposes():
    p = pp.primitive(lambda a, x: (a * x[::-1], x.sum()))
    x = jnp.arange(3.0)
    close(jax.linear_transpose(lambda x: p(2.0, x), x)((x, 1.0))[0], 2 * x[::-1] + 1)


trees = st.recursive(
    st.sampled_from([(), (2,), (2, 3)]).map(np.zeros),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.tuples(inner, st.none())
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1, max_size=2)
    ),
    max_leaves=4,
)


def doubled(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x / 2], -1), tree)


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f, -1)(doubled(x)),
    "map": lambda f: lambda x: lax.map(f, jax.tree.map(lambda a: jnp.stack([a, -a]), x)),
    "cond": lambda f: lambda x: lax.cond(total(x) > 0, f, lambda x: f(jax.tree.map(jnp.cos, x)), x),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jax.tree.map(jnp.cos, x),)),
    "grad": lambda f: jax.grad(lambda x: total(f(x))),
}


@pytest.mark.slow
@settings(max_examples=25)
@given(trees, trees, st.lists(st.sampled_from(list(TRANSFORMS)), min_size=1, max_size=3))
def test_a_primitive_equals_its_function_under_stacked_transformations(inputs, outputs, stack):
    def fun(tree):
        leaves = jax.tree.leaves(tree)
        shapes, structure = jax.tree.flatten(outputs)
        made = [
            x + leaves[i % len(leaves)].sum() * jnp.cos(leaves[0].sum())
            for i, x in enumerate(shapes)
        ]
        return structure.unflatten(made), leaves[-1]

    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        x = jax.tree.map(lambda like: jnp.asarray(rng.normal(size=like.shape)), inputs)
        pair = [pp.primitive(fun), fun]
        for name in stack:
            pair = list(map(TRANSFORMS[name], pair))
        close(*jax.jit(lambda x: [f(x) for f in pair])(x), 1e-9)


def mixed():
    return pp.primitive(lambda ab, cd: {"out": ab[0] * cd["foo"] + ab[1] * cd["bar"]}, name="mixed")


ARGS = (1.0, 2.0), {"foo": 3.0, "bar": 4.0}


def gradients(p):
    return jax.grad(lambda *args: p(*args)["out"], (0, 1))(*ARGS)


def test_defvjp_sees_whole_pytrees():
    p = mixed()
    p.defvjp(
        lambda ab, cd: (p(ab, cd), cd["foo"]),
        lambda foo, g: ((10 * foo * g["out"], 20 * g["out"]), {"foo": 40 * g["out"], "bar": None}),
    )
    expected = (30.0, 20.0), {"foo": 40.0, "bar": 0.0}
    close(gradients(p), expected)
    close(gradients(jax.jit(p)), expected)
    assert names(p, *ARGS) == ["mixed"]
    batched = jax.grad(lambda a: jax.vmap(lambda a: p((a, 2.0), cd=ARGS[1])["out"])(a).sum())
    close(batched(jnp.ones(2)), [30.0, 30.0])


def test_defjvp_sees_whole_pytrees_and_gives_higher_derivatives():
    p = mixed()

    @p.defjvp
    def rule(primals, tangents):
        out = p(*primals)
        return out, {"out": out["out"] * tangents[1]["foo"]}

    close(gradients(p), ((0.0, 0.0), {"foo": 11.0, "bar": 0.0}))
    close(jax.grad(jax.grad(lambda foo: p(ARGS[0], {"foo": foo, "bar": 4.0})["out"]))(3.0), 11.0)


@pytest.mark.parametrize(
    ("returned", "fragments"),
    [
        (((1.0, 1.0), {"foo": 1.0, "baz": 1.0}), ["differ at [1]", "'baz'", "'bar'"]),
        (((1.0, np.ones(2)), {"foo": 1.0, "bar": 1.0}), ["differ at [0][1]", "array[2]"]),
        (([1.0, 1.0], None), ["differ at [0]"]),
        (1.0, ["the root"]),
    ],
)
def test_a_backward_rule_of_the_wrong_form_is_shown(returned, fragments):
    p = mixed()
    p.defvjp(lambda *args: (p(*args), None), lambda _, g: returned)
    with model_error("'mixed'", "test_primitive.py", *fragments):
        gradients(p)


def test_other_rules_of_the_wrong_form_are_shown():
    p = mixed()
    p.defjvp(lambda primals, tangents: (p(*primals), {"out": jnp.ones(2)}))
    with model_error("differ at [1]['out']"):
        gradients(p)
    p.defvjp(lambda *args: p(*args), lambda _, g: ARGS)
    with model_error("(result, residuals)"):
        gradients(p)


def test_a_custom_rule_cannot_drop_the_gradient_of_a_closure():
    def outer(c):
        p = pp.primitive(lambda x: c * x)
        p.defjvp(lambda primals, tangents: (p(*primals), tangents[0]))
        return p(2.0)

    with model_error("closes over", "as an argument"):
        jax.grad(outer)(1.0)


@pytest.mark.slow
def test_a_site_inside_a_primitive_is_seen():
    noisy = pp.primitive(lambda m: {"x": pp.sample("x", dist.Normal(m))})

    def model():
        return jax.vmap(lambda m: lax.map(noisy, m + jnp.zeros(3)))(jnp.arange(2.0))

    run = pp.trace(pp.scope(model, "s"))(KEY)
    assert len(np.unique(run.values["s/x"])) == 6
    close(run.output["x"], run.values["s/x"])
    observed = pp.condition(model, {"x": np.zeros((2, 3))})
    close(pp.log_density(observed)({}), 3 * stats.norm.logpdf([0, 1]).sum())
    noisy.defjvp(lambda primals, tangents: ({"x": primals[0]}, {"x": tangents[0]}))
    with model_error("'x'"):
        pp.trace(model)(KEY)


def test_a_primitive_made_inside_a_model_compiles_once():
    def model(shift):
        pp.factor("f", pp.primitive(lambda x: x + shift)(1.0))

    pp.log_density(model)({}, 1.0)
    with compilations() as later:
        close(pp.log_density(model)({}, 2.5), 3.5)
    assert later == []
