"""Draws keep their record through what people do to a dict."""

import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import close

from probprim._util.labels import (
    LabelledAxis,
    Labels,
    Learnt,
    Statistic,
    labelled,
    labels_of,
    learnt_of,
)

DRAWS = {"a": jnp.arange(6.0).reshape(3, 2), "b": jnp.ones(3)}


def record(row=None, mean=1.0):
    return Labels(
        axes=(LabelledAxis("a", -1, "g", row),) if row else (),
        statistics=(Statistic("mean", "column 'x'", "", 0, (mean,)),),
        orders=(("x", "g"),),
        interventions=(("z", "digest"),),
        predictors=("x",),
    )


HABITS = {
    "unpacking": lambda s: {**s, "b": 0},
    "a comprehension": lambda s: {k: v[::2] for k, v in s.items() if k != "b"},
    "dict": dict,
    "a union": lambda s: {"c": 1} | s | {"b": 0},
    "copy": lambda s: s.copy(),
    "deepcopy": lambda s: copy.deepcopy(dict(s)),
    "pickle": lambda s: pickle.loads(pickle.dumps(s)),
    "pickle of a plain dict": lambda s: pickle.loads(pickle.dumps({**s})),
    "tree.map": lambda s: jax.tree.map(lambda x: x[0], {**s}),
    "jit": jax.jit(lambda s: {**s}),
    "vmap": lambda s: jax.vmap(dict)(dict(s)),
    "scan": lambda s: jax.lax.map(dict, s),
}


@pytest.mark.parametrize("row", [None, ("u", "v")])
@pytest.mark.parametrize("name", HABITS)
def test_the_record_lasts(name, row):
    assert labels_of(HABITS[name](labelled(DRAWS, record(row)))) == record(row)


def test_parameters_last():
    learnt = Learnt({"w": 2.0})
    assert learnt_of({**labelled(DRAWS, Labels(), learnt), "b": 0}) is learnt
    value_of = jax.jit(lambda s: learnt_of(s).params["w"])
    for w in (2.0, 3.0, 2.0):
        assert value_of(dict(labelled(DRAWS, Labels(), Learnt({"w": np.float32(w)})))) == w


@pytest.mark.parametrize("form", [dict, lambda s: s])
def test_jit_does_not_serve_one_record_for_another(form):
    traced = []
    function = jax.jit(lambda s: traced.append(labels_of(s)))
    records = [record(), record(mean=2.0), record(("u", "v")), record(("v", "u"))]
    records.append(record(("v", "u"), 2.0))
    for one in records + copy.deepcopy(records):
        function(form(labelled(DRAWS, one)))
    assert traced == records


@pytest.mark.parametrize("row", [None, ("u", "v")])
def test_two_fits_can_be_mapped_over_together(row):
    first, second = labelled(DRAWS, record(row)), labelled(DRAWS, record(row, 2.0))
    for pair in [(first, second), (dict(first), dict(second)), (dict(first), DRAWS)]:
        close(jax.tree.map(jnp.add, *pair)["b"], [2, 2, 2])
        close(jax.tree.map_with_path(lambda _, x, y: x + y, *pair)["b"], [2, 2, 2])


def test_draws_without_labels_stay_a_plain_dict():
    assert jax.tree.structure(labelled(DRAWS, record())) == jax.tree.structure(DRAWS)


def test_each_site_keeps_the_labels_of_its_own_fit():
    first, second = labelled(DRAWS, record(("u", "v"))), labelled(DRAWS, record(("v", "w")))
    a, b = ({k: v for k, v in s.items() if k == name} for s, name in [(first, "a"), (second, "b")])
    for merged in ({**a, **b}, {**b, **a}, first | b, second | a):
        assert labels_of(merged)["a"] == {-1: ("u", "v")}


def test_other_libraries_take_the_keys_for_text(tmp_path):
    draws = {k: np.ravel(v)[:3] for k, v in labelled(DRAWS, record(("u", "v"))).items()}
    assert pd.DataFrame(draws).b.sum() == pl.DataFrame(draws)["b"].sum() == 3
    assert xr.Dataset({k: ("draw", v) for k, v in draws.items()})["b"].sum() == 3
    assert json.dumps(dict.fromkeys(draws)) == '{"a": null, "b": null}'
    np.savez(tmp_path / "draws", **draws)
    assert list(np.load(tmp_path / "draws.npz")) == ["a", "b"]
