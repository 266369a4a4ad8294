"""An error about a table names the column, the first bad cell and a remedy that works."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import KEY, close, model_error
from scipy import stats

import probprim as pp
from probprim import inference

FRAME = pd.DataFrame({"w": [1.0, 3, 2, 5], "x": [1.0, 2.5, 3.25, 4], "y": [2.0, 5.5, 6, 8]})
READERS = {
    "pandas": lambda text: pd.read_csv(io.StringIO(text), sep=";"),
    "polars": lambda text: pl.read_csv(io.StringIO(text), separator=";"),
}


def regression(predictor):
    def model(d):
        b = pp.sample("b", dist.Normal())
        pp.sample("y", dist.Normal(b * predictor(d)), obs=d["y"])

    return model


def by_row(d):
    b = pp.sample("b", dist.Normal())
    jax.vmap(lambda row: pp.sample("y", dist.Normal(b * row.x), obs=row.y))(d)


def by_matrix(d):
    b = pp.sample("b", dist.Normal(), sample_shape=2)
    pp.sample("y", dist.Normal(d[["w", "x"]] @ b), obs=d["y"])


LINE = regression(lambda d: d["x"])
USES = {
    "a predictor": LINE,
    "centred": regression(lambda d: d["x"] - d["x"].mean()),
    "a second operand": regression(lambda d: d["w"] / d["x"]),
    "a function of JAX's": regression(lambda d: jnp.log(d["x"])),
    "an observation": lambda d: pp.sample("z", dist.Normal(), obs=d["x"]),
    "a row": by_row,
    "a matrix": by_matrix,
}


def with_cells(library, cells):
    return READERS[library]("w;x;y\n" + "".join(f"{i + 1};{x};2\n" for i, x in enumerate(cells)))


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize("use", USES)
def test_an_error_cell_is_named_however_the_column_is_used(use, library):
    with model_error("column 'x'", "'#DIV/0!' at index 2", "na_values", "test_messages.py"):
        pp.check(USES[use])(with_cells(library, ["1.5", "2", "#DIV/0!", "4"]))


@pytest.mark.parametrize(
    "cells, parts, wrong",
    [
        (["1", "2,5", "3,250"], ["'2,5' at index 1 (2 of 3", 'decimal=","'], "thousands"),
        (["1", "2,500.5", "3"], ["'2,500.5' at index 1", 'thousands=","'], "decimal"),
        (["1", "2,500", "3"], ['decimal=","', 'thousands=","'], "category"),
        (["1,5", "-", "3"], ["'-' at index 1", "na_values", 'decimal=","'], "category"),
        (["1,5", "", "3"], ["'1,5' at index 0", 'decimal=","'], "category"),
        (["$1.50", "$2", "$3"], ["'$1.50' at index 0", "units"], "category"),
        (["red", "blue", "7"], ["'red'", "category"], "na_values"),
    ],
)
def test_each_spelling_of_a_number_gets_its_own_remedy(cells, parts, wrong):
    for library in READERS:
        with pytest.raises(pp.ModelError) as caught:
            pp.check(LINE)(with_cells(library, cells))
        assert all(part in str(caught.value) for part in ["column 'x'", *parts]), caught.value
        assert wrong not in str(caught.value)


def test_the_remedy_for_decimal_commas_works():
    text = FRAME.to_csv(sep=";", decimal=",", index=False)
    for table in (
        pd.read_csv(io.StringIO(text), sep=";", decimal=","),
        pl.read_csv(io.StringIO(text), separator=";", decimal_comma=True),
    ):
        expected = stats.norm.logpdf([2, *(FRAME.y - 2 * FRAME.x)]).sum()
        close(pp.log_density(LINE)({"b": 2.0}, table), expected)


def test_numbers_that_are_stored_as_text_or_mixed_with_it():
    with model_error("column 'x'", "stored as text"):
        pp.check(LINE)(FRAME.astype({"x": str}))
    with model_error("column 'x'", "'n.d.' at index 1"):
        pp.check(LINE)(FRAME.assign(x=[1.0, "n.d.", 2, 3]))


GAP_USES = USES | {
    "an array": regression(lambda d: d["x"].to_numpy() - d["x"].to_numpy().mean()),
    "a table's array": regression(lambda d: jnp.sum(d[["w", "x"]].to_numpy(), 1)),
}


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize("use", GAP_USES)
def test_a_gap_is_traced_to_its_column(use, library):
    with model_error("column 'x'", "has nan at index 2 (1 of 4"):
        pp.check(GAP_USES[use])(with_cells(library, ["1.5", "2", "", "4"]))


def test_an_algorithm_names_the_gap_in_its_own_data():
    for name in ("x", "w"):
        gappy = FRAME.assign(**{name: [1, np.nan, 2, 3]})
        with model_error(f"column {name!r} has nan at index 1"):
            inference.mcmc(by_matrix)(KEY, gappy)


def test_a_gap_that_the_model_makes_is_not_blamed_on_a_cell():
    with model_error("computed from column 'x' has inf at index 0"):
        pp.check(regression(lambda d: 1 / (d["x"] - 1)))(FRAME)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_a_table_whose_columns_are_not_attributes(convert):
    with model_error("column 'x' as an attribute", 'd["x"]'):
        pp.check(regression(lambda d: d.x))(convert(FRAME))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_column_that_is_not_there(convert):
    with model_error("no column 'x'", "Did you mean ' X'?"):
        pp.check(LINE)(convert(FRAME.rename(columns={"x": " X"})))
    with model_error("no column 'x'", "sep=';'"):
        pp.check(LINE)(convert(pd.DataFrame({"w;x;y": ["1;2;3"]})))


@pytest.mark.parametrize("library", READERS)
def test_a_title_above_the_header(library):
    with model_error("no column 'x'", "skiprows="):
        pp.check(LINE)(READERS[library]("Harvest;;\nw;x;y\n1;2;3\n"))


def test_an_unrelated_error_is_not_blamed_on_text_that_looks_like_numbers():
    with model_error("unexpected keyword"):
        pp.check(regression(lambda d: d.sort_values("x", up=True).x))(FRAME.astype({"w": str}))


def in_a_plate(d):
    with numpyro.plate("rows", len(d)):
        numpyro.sample("y", dist.Normal(), obs=d["y"])


@pytest.mark.parametrize("library", READERS)
@pytest.mark.parametrize("use", USES)
def test_a_file_with_only_a_header(use, library):
    with model_error("has no rows"):
        pp.check(USES[use])(with_cells(library, []))


def test_a_table_that_a_filter_has_emptied():
    empty = FRAME[FRAME.x > 100]
    for model in (pp.from_numpyro(in_a_plate), regression(lambda d: np.ones(int(d.w.max())))):
        with model_error("argument 1 of the model has no rows", "test_messages.py"):
            pp.check(model)(empty)
    close(pp.log_density(LINE)({"b": 2.0}, empty), stats.norm.logpdf(2))
