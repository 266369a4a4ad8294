import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, model_error
from jax.tree_util import Partial

import probprim as pp


def trees(count):
    return [{"a": jnp.full(2, float(i)), "b": (i, None)} for i in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 1000])
def test_unstack_undoes_stack(count):
    stacked = pp.stack(trees(count))
    assert stacked["a"].shape == (count, 2)
    assert stacked["b"][0].tolist() == list(range(count))
    close(pp.unstack(stacked)[-3:], trees(count)[-3:])


def test_keys_text_flags_and_tracers_can_be_stacked():
    keys = jax.random.split(KEY)
    stacked = pp.stack([(keys[0], "relu", True), (keys[1], "relu", False)])
    assert (stacked[0] == keys).all()
    assert (stacked[1], stacked[2].tolist()) == ("relu", [True, False])
    assert pp.unstack(stacked)[1][1] == "relu"
    close(jax.grad(lambda x: pp.stack([x, 2 * x, 1.0]).sum())(1.0), 3.0)


@pytest.mark.parametrize("count", [0, 1, 4, 7])
@pytest.mark.parametrize("num_devices", [None, 3, 4])
def test_list_map_is_one_call_for_any_length(count, num_devices):
    calls = []

    def fun(tree):
        calls.append(tree)
        return tree["a"] * tree["b"][0], {"sum": tree["a"].sum()}

    devices = num_devices and jax.devices("cpu")[:num_devices]
    found = pp.list_map(fun, devices=devices)(*trees(count))
    assert len(calls) == min(count, 1)
    assert len(found) == count
    close(found, [fun(tree) for tree in trees(count)])


def test_list_map_shares_the_work_out():
    mapped = pp.list_map(jnp.sin, devices=jax.devices("cpu"))
    text = jax.jit(mapped).lower(*np.ones((8, 5))).compile().as_text()
    assert "f32[2,5]" in text


def test_list_map_over_distributions_holds_sites():
    def model():
        return pp.list_map(lambda d: pp.sample("x", d))(
            dist.Normal(0.0, 1.0), dist.Normal(90.0, 1.0)
        )

    assert np.abs(pp.trace(model)(KEY).values["x"] - np.array([0, 90])).max() < 5


@pytest.mark.parametrize(
    ("odd", "fragments"),
    [
        ({"a": jnp.zeros(3), "b": (1, None)}, ["['a']", "array[3]", "array[2]"]),
        ({"a": jnp.zeros(2), "b": (1, 2)}, ["['b'][1]"]),
        ({"a": jnp.zeros(2), "c": (1, None)}, ["the root", "'c'"]),
    ],
)
@pytest.mark.parametrize("ignore_static", [False, True])
def test_trees_that_differ_are_located(odd, fragments, ignore_static):
    with model_error("tree 2", *fragments):
        pp.stack([*trees(2), odd], ignore_static=ignore_static)


def test_equivalent_static_parts_can_take_the_first_ones():
    functions = [{"f": Partial(lambda a, x: a * x, float(a))} for a in range(3)]
    with model_error("tree 1", "['f']", "ignore_static"):
        pp.stack(functions)
    close(pp.list_map(lambda tree: tree["f"](2.0), ignore_static=True)(*functions), [0.0, 2.0, 4.0])


def test_bad_input_is_named():
    with model_error("no trees"):
        pp.stack([])
    with model_error("['b']"):
        pp.unstack({"a": jnp.zeros(2), "b": jnp.zeros(3)})
