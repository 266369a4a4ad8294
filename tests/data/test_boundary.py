import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from helpers import KEY, close, model_error
from scipy import stats

import probprim as pp

COUNTS = [1, 0, 1]
FORMS = {
    "list": COUNTS,
    "booleans": [True, False, True],
    "whole floats": [1.0, 0.0, 1.0],
    **{
        name: np.array(COUNTS, name)
        for name in ["bool", "int8", "uint8", "int64", "uint64", "float16", "float64"]
    },
    "objects": np.array(COUNTS, object),
    "masked, with nothing missing": np.ma.array(COUNTS),
    "series": pd.Series(COUNTS, index=[7, 3, 5]),
    "nullable": pd.Series(COUNTS, dtype="Int64"),
    "nullable floats": pd.Series(COUNTS, dtype="Float64"),
    "nullable flags": pd.Series([True, False, True], dtype="boolean"),
    "categories of numbers": pd.Series(COUNTS, dtype="category"),
    "categories of text": pd.Series(["yes", "no", "yes"], dtype="category"),
    "categorical": pd.Categorical(["yes", "no", "yes"]),
    "index": pd.Index(COUNTS),
    "xarray": xr.DataArray(COUNTS, dims="row", coords={"row": list("abc")}),
}
EXPECTED = (
    stats.poisson.logpmf(COUNTS, 2) + np.log([0.7, 0.3, 0.7]) * 2 + stats.norm.logpdf(COUNTS)
).sum()


def four_sites(y=None):
    pp.sample("count", dist.Poisson(2.0), obs=y)
    pp.sample("flag", dist.Bernoulli(0.7), obs=y)
    pp.sample("class", dist.Categorical(jnp.array([0.3, 0.7])), obs=y)
    pp.sample("real", dist.Normal(), obs=y)


@pytest.mark.parametrize("y", [*FORMS.values(), tuple(COUNTS)], ids=[*FORMS, "tuple"])
def test_ordinary_data_give_the_result_of_a_clean_array(y):
    close(pp.log_density(lambda: four_sites(y))({}), EXPECTED)
    close(pp.log_density(four_sites)({}, y), EXPECTED)
    conditioned = pp.condition(four_sites, dict.fromkeys(["count", "flag", "class", "real"], y))
    close(pp.log_density(conditioned)({}), EXPECTED)


@pytest.mark.parametrize(
    "form", ["list", "int8", "series", "nullable", "categories of text", "xarray"]
)
def test_arguments_can_index_and_be_indexed(form):
    def model(group):
        rate = pp.sample("rate", dist.Normal(), sample_shape=2)
        first = group[jnp.argmax(rate)]
        return rate[group], group * 100 * 3, first

    output = pp.trace(pp.substitute(model, {"rate": [5.0, 6.0]}))(KEY, FORMS[form]).output
    close(output, (np.array([6, 5, 6]), np.array([300, 0, 300]), 0))


FRAME = pd.DataFrame({"x": [1.0, 2.0], "z": [3, 4], "town": ["Ely", "Rye"]}, index=[9, 8])


@pytest.mark.parametrize("table", [FRAME, FRAME.to_xarray()], ids=["pandas", "xarray"])
def test_a_table_is_used_by_column(table):
    def model(data):
        rows = jax.vmap(lambda row: row["x"] * row.z)(data)
        return data["x"] + data.z, data[["z", "x"]] @ jnp.array([1.0, 10.0]), rows, len(data)

    expected = np.array([4, 6]), np.array([13, 24]), np.array([3, 8]), len(table)
    close(pp.trace(model)(KEY, table).output, expected)
    with model_error("column 'town'", "not an array of numbers", "category"):
        pp.trace(lambda data: data["town"])(KEY, table)
    with model_error("'twon'", "Did you mean 'town'?"):
        pp.trace(lambda data: data["twon"])(KEY, table)


def test_a_frame_is_a_matrix_a_dict_or_a_set_of_sites_as_the_model_needs():
    frame, normal = FRAME[["x", "z"]], dist.Normal()
    for model in (
        lambda: pp.sample("y", normal, obs=frame),
        lambda: pp.sample("y", {"x": normal, "z": normal}, obs=frame),
        pp.condition(lambda: [pp.sample(name, normal) for name in "xz"], frame),
    ):
        close(pp.log_density(model)({}), stats.norm.logpdf([1, 2, 3, 4]).sum())
    close(pp.trace(lambda x: x @ jnp.ones(2))(KEY, frame).output, [4, 6])


def test_text_and_missing_values_are_named():
    with model_error("'town'", "'count'"):
        pp.check(lambda: four_sites(FRAME["town"]))()
    with model_error("'count'", "nan at index 1", "mask"):
        pp.check(four_sites)(pd.Series([1, None, 0], dtype="Int64"))
    with model_error("column 'g'", "missing category at index 2"):
        pp.check(four_sites)(pd.Series(["a", "b", None], dtype="category", name="g"))
    with model_error("missing value", "index 1", "test_boundary.py"):
        pp.check(lambda group: jnp.ones(2)[group])(pd.Series([1, None, 0], dtype="Int64"))


def observe(y, loc=0.0, scale=1.0):
    pp.sample("y", dist.Normal(loc, scale), obs=y)


def test_values_that_32_bits_cannot_hold():
    for y in (np.array([1, 3_000_000_000]), 3_000_000_000, [1e300]):
        with model_error("cannot hold", "jax_enable_x64"):
            pp.log_density(observe)({}, y)
    for y in (1.7e9 + 50, 1.7e9 + np.arange(100.0)):
        with model_error("'y'", "rounds coarsely", "jax_enable_x64"):
            pp.log_density(observe)({}, y, 1.7e9, 10.0)
    with model_error("'y'", "float32", "jax_enable_x64"):
        pp.check(observe)(jnp.array([1.7e9]), 1.7e9, 10.0)
    pp.check(observe)([123456789.0, 987654321.0], 5e8, 1e8)
    with jax.enable_x64(True):
        close(pp.log_density(observe)({}, 1.7e9 + 50, 1.7e9, 10.0), stats.norm.logpdf(50, 0, 10))


@pytest.mark.slow
def test_pandas_and_xarray_are_not_imported():
    script = """
import sys, numpyro.distributions as dist, probprim as pp, probprim.inference
pp.check(lambda y: pp.sample("y", dist.Normal(), obs=y))([1.0])
assert not {"pandas", "xarray", "arviz"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_probprim_can_be_imported_after_arviz():
    # ArviZ loads NumPyro lazily, which leaves its submodules out of `numpyro.distributions`.
    pytest.importorskip("arviz")
    script = "import arviz, numpyro.distributions, probprim.inference"
    subprocess.run([sys.executable, "-c", script], check=True)
