"""Every way to store whole numbers, decimals and categories gives the same model."""

from decimal import Decimal

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import close, model_error
from scipy import stats

import probprim as pp

EFFECTS, Y = np.array([1.0, -2.0, 0.5]), np.array([0.3, 1.1, -0.4, 2.0])
CODES = np.array([0, 2, 1, 2])


def grouped(g):
    pp.sample("y", dist.Normal(pp.sample("a", dist.Normal(), sample_shape=3)[g]), obs=Y)


def density(model, *data):
    return pp.log_density(model)({"a": EFFECTS}, *data) - stats.norm.logpdf(EFFECTS).sum()


def arrow_backed(values, kind):
    return pd.Series(values, dtype=pd.ArrowDtype(kind))


INTEGERS = {
    "NumPy": lambda x, name: np.array(x, name.lower()),
    "masked": lambda x, name: np.ma.array(x, name.lower()),
    "pandas": lambda x, name: pd.Series(x, dtype=name.lower()),
    "nullable": lambda x, name: pd.Series(x, dtype=name),
    "Arrow in pandas": lambda x, name: pd.Series(x, dtype=f"{name.lower()}[pyarrow]"),
    "polars": lambda x, name: pl.Series(x, dtype=getattr(pl, name)),
    "xarray": lambda x, name: xr.DataArray(np.array(x, name.lower())),
}


@pytest.mark.parametrize("library", INTEGERS)
def test_any_type_of_integer_is_an_index_and_does_not_wrap_round(library):
    for name in ("UInt8", "UInt16", "UInt32", "UInt64", "Int8", "Int64"):
        codes = INTEGERS[library](CODES, name)
        close(density(grouped, codes), stats.norm.logpdf(Y, EFFECTS[CODES]).sum())
        signed = pp.log_density(lambda x: pp.factor("f", (x - 2) * 100))({}, codes)
        close(signed, -300.0)


@pytest.mark.parametrize(
    "codes",
    [
        pa.array(CODES, pa.uint64()),
        pl.Series(CODES, dtype=pl.Int128),
        pl.Series([Decimal(int(x)) for x in CODES]),
    ],
    ids=["Arrow", "128 bits", "decimals"],
)
def test_other_whole_numbers_are_an_index(codes):
    close(density(grouped, codes), stats.norm.logpdf(Y, EFFECTS[CODES]).sum())


def test_a_table_of_unsigned_integers_is_an_index():
    table = pd.DataFrame({"home": CODES, "away": CODES[::-1], "other": 0}, dtype="uint64")
    model = pp.log_density(
        lambda d: pp.factor("f", jax.numpy.asarray(EFFECTS)[d[["home", "away"]]])
    )
    close(model({}, table), 2 * EFFECTS[CODES].sum())


def test_an_unsigned_integer_beyond_the_signed_ones_keeps_its_size():
    for huge in (np.array([2**63, 0], np.uint64), pl.Series([2**63, 0], dtype=pl.UInt64)):
        close(pp.log_density(lambda x: pp.factor("f", x / 2.0**63))({}, huge), 1.0)


DECIMALS = [Decimal(f"{y:.2f}") for y in Y]
TABLES = {
    "polars": pl.DataFrame({"x": DECIMALS}),
    "pandas": pd.DataFrame({"x": DECIMALS}),
    "Arrow": pa.table({"x": DECIMALS}),
    "Arrow in pandas": pd.DataFrame({"x": arrow_backed(DECIMALS, pa.decimal128(5, 2))}),
}


@pytest.mark.parametrize("library", TABLES)
def test_decimals_are_numbers(library):
    def by_column(d):
        a = pp.sample("a", dist.Normal(), sample_shape=3)
        pp.sample("y", dist.Normal(d["x"] * a[1]), obs=d["x"])

    def by_row(d):
        a = pp.sample("a", dist.Normal(), sample_shape=3)
        jax.vmap(lambda row: pp.sample("y", dist.Normal(a[1] * row.x), obs=row.x))(d)

    for model in (by_column, by_row):
        close(density(model, TABLES[library]), stats.norm.logpdf(Y, -2 * Y).sum())


LEVELS = ("low", "mid", "high")
CATEGORIES = pd.Categorical.from_codes(CODES, LEVELS)
DICTIONARY = pa.DictionaryArray.from_arrays(pa.array(CODES, pa.uint8()), LEVELS)
ORDERED = {
    "xarray": xr.DataArray(CATEGORIES, dims="row"),
    "an xarray coordinate": xr.Dataset(coords={"g": pd.CategoricalIndex(CATEGORIES)}).g,
    "Arrow": DICTIONARY,
    "chunks": pa.chunked_array(
        [
            pa.DictionaryArray.from_arrays([0], ["low", "mid"]),
            pa.DictionaryArray.from_arrays([0, 1, 0], ["high", "mid"]),
        ]
    ),
    "Arrow in pandas": arrow_backed(DICTIONARY, DICTIONARY.type),
    "an enumeration": pl.Series(list(CATEGORIES), dtype=pl.Enum(LEVELS)),
}


@pytest.mark.parametrize("kind", ORDERED)
def test_categories_keep_their_own_order(kind):
    column, probs = ORDERED[kind], np.array([0.5, 0.3, 0.2])
    assert pp.freeze(grouped)(column).labels["a"][-1] == LEVELS
    close(density(grouped, column), stats.norm.logpdf(Y, EFFECTS[CODES]).sum())
    observed = pp.log_density(lambda g: pp.sample("g", dist.Categorical(probs), obs=g))
    close(observed({}, column), np.log(probs[CODES]).sum())


@pytest.mark.parametrize("nulls", ["mask", "encode"])
def test_a_null_in_an_arrow_dictionary_is_a_missing_category(nulls):
    with model_error("missing category at index 1"):
        density(grouped, pa.array(["u", None, "v", "u"]).dictionary_encode(nulls))
