"""Random nestings of control flow, against the same model unrolled in Python."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import probprim as pp

pytestmark = pytest.mark.slow

LOOPS = ("vmap", "scan", "reverse_scan", "map", "fori_loop")


def nodes(depth):
    leaves = st.tuples(st.sampled_from(["normal", "positive", "observed", "factor"]))
    if depth == 0:
        return leaves
    inner = nodes(depth - 1)
    return st.one_of(
        st.tuples(st.sampled_from(LOOPS), st.integers(1, 3), inner),
        st.tuples(st.just("vmap"), st.just(2), inner),
        st.tuples(st.sampled_from(["cond", "switch", "then"]), inner, nodes(depth // 2)),
        st.tuples(st.sampled_from(["jit", "checkpoint"]), inner),
    )


def branch_index(kind, x):
    return (jnp.sin(7 * x) > 0).astype(int) + (kind == "switch") * (jnp.cos(5 * x) > 0)


def run(node, x, name="s"):
    """The model: a function from a scalar to a scalar."""
    kind, *parts = node
    match kind:
        case "normal":
            return jnp.tanh(pp.sample(name, dist.Normal(x, 1.5)))
        case "positive":
            return jnp.log(pp.sample(name, dist.Exponential(jnp.exp(jnp.tanh(x))))) / 3
        case "observed":
            return x * pp.sample(name, dist.Normal(x, 2.0), obs=0.7)
        case "factor":
            pp.factor(name, -(x**2))
            return x

    def first(x):
        return run(parts[-1] if kind in LOOPS else parts[0], x, name + "a")

    def second(x):
        return run(parts[1], x, name + "b")

    offsets = jnp.arange(parts[0]) / 2 if kind in LOOPS else None
    match kind:
        case "vmap":
            return jax.vmap(first)(x + offsets).mean()
        case "map":
            return lax.map(first, x + offsets).mean()
        case "scan" | "reverse_scan":
            return lax.scan(lambda c, a: (first(c + a), None), x, offsets, reverse=kind != "scan")[
                0
            ]
        case "fori_loop":
            return lax.fori_loop(0, parts[0], lambda i, c: first(c + i / 2), x)
        case "cond":
            return lax.cond(branch_index(kind, x), second, first, x)
        case "switch":
            return lax.switch(branch_index(kind, x), [first, second, jnp.cos], x)
        case "then":
            return second(first(x))
        case "jit":
            return jax.jit(first)(x)
        case "checkpoint":
            return jax.checkpoint(first)(x)


def unrolled(node, x, values, terms, name="s", index=()):
    """The same in NumPy and Python loops. Complex values carry an exact derivative."""
    kind, *parts = node

    def normal(value, scale):
        terms.append(-0.5 * ((value - x) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi)))
        return value

    def first(x, *step):
        child = parts[-1] if kind in LOOPS else parts[0]
        return unrolled(child, x, values, terms, name + "a", index + step)

    def second(x):
        return unrolled(parts[1], x, values, terms, name + "b", index)

    match kind:
        case "normal":
            return np.tanh(normal(values[name][index], 1.5))
        case "positive":
            terms.append(np.tanh(x) - np.exp(np.tanh(x)) * values[name][index])
            return np.log(values[name][index]) / 3
        case "observed":
            return x * normal(0.7, 2.0)
        case "factor":
            terms.append(-(x**2))
            return x
        case "vmap" | "map":
            return np.mean([first(x + i / 2, i) for i in range(parts[0])])
        case "scan" | "reverse_scan" | "fori_loop":
            for i in range(parts[0])[:: -1 if kind == "reverse_scan" else 1]:
                x = first(x + i / 2, i)
            return x
        case "cond" | "switch":
            choice = int(np.sin(7 * x.real) > 0) + (kind == "switch") * int(np.cos(5 * x.real) > 0)
            return [first, second, np.cos][choice](x)
        case "then":
            return second(first(x))
        case "jit" | "checkpoint":
            return first(x)


def reference(node, x, values):
    terms = [0.0]
    output = unrolled(node, x, values, terms)
    return sum(terms), output


def reference_gradient(node, x, values, tiny=1e-30):
    gradients = {name: np.zeros(value.shape) for name, value in values.items()}
    places = (itertools.product([name], np.ndindex(v.shape)) for name, v in values.items())
    for name, index in itertools.chain(*places):
        nudged = values[name].astype(complex)
        nudged[index] += tiny * 1j
        gradients[name][index] = np.imag(reference(node, x, values | {name: nudged})[0]) / tiny
    return gradients, np.imag(reference(node, x + tiny * 1j, values)[0]) / tiny


@settings(max_examples=30)
@given(nodes(4))
@example(("vmap", 3, ("scan", 2, ("cond", ("vmap", 2, ("positive",)), ("normal",)))))
@example(
    ("vmap", 2, ("vmap", 3, ("switch", ("checkpoint", ("positive",)), ("map", 2, ("normal",)))))
)
def test_density_and_gradient_match_the_unrolled_model(node):
    def model(x):
        return run(node, jnp.asarray(x, float))

    with jax.enable_x64(True):
        # A transformation in between makes every rule build its construct again, sites and all.
        trace = pp.trace(pp.substitute(model, {}))(KEY, 0.3)
        density, gradient = jax.value_and_grad(pp.log_density(model), (0, 1))(trace.values, 0.3)
    values = jax.tree.map(np.asarray, trace.values)
    expected, output = reference(node, 0.3, values)
    close((trace.log_density, density, trace.output), (expected, expected, output), 1e-9)
    close(gradient, reference_gradient(node, 0.3, values), 1e-8)
