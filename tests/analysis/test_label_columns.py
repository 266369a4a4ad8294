"""A table that has the labels of an axis in a column meets that axis by label, or is refused."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import KEY, close, model_error
from scipy import stats

import probprim as pp

tables = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
GROUPS = {"g": list("cadb"), "u": [3.0, 1.0, 4.0, 2.0], "v": [0.0, 1.0, 1.0, 0.0]}
ROWS = {"g": list("dbdaccb"), "u": [4.0, 2, 4, 1, 3, 3, 2]}


def around(mean):
    return pp.sample("a", dist.Normal(mean, 1e-5))


def output(model, *args):
    return pp.trace(model)(KEY, *args).output


def reading(predictor):
    return lambda d, s: around(predictor(d, s))[d["g"]]


FIRST = jnp.array([1.0, 0.0])
EITHER = {
    "a column": lambda d, s: s["u"],
    "arithmetic": lambda d, s: (s["u"] + s["v"]) * 2 / 2 - s["v"],
    "NumPy": lambda d, s: np.exp(np.log(s["u"])),
    "an array": lambda d, s: s["u"].to_numpy(),
    "asarray": lambda d, s: np.asarray(s["u"]).reshape(-1, 1)[:, 0] + 0,
    "a matrix": lambda d, s: s[["u", "v"]] @ FIRST,
    "a matrix as an array": lambda d, s: s[["u", "v"]].to_numpy() @ FIRST,
    "a transpose": lambda d, s: FIRST @ s[["u", "v"]].to_numpy().T,
    "a square": lambda d, s: np.column_stack([s["u"], s["v"]] * 2) @ jnp.eye(4)[0],
    "sorted by hand": lambda d, s: s["u"].to_numpy()[np.argsort(s["g"].to_numpy())],
    "sorted numbers": lambda d, s: np.sort(s["u"].to_numpy()),
    "a plate": lambda d, s: pp.plate("groups", lambda row: pp.deterministic("m", row.u))(s),
}
PANDAS = {
    "an attribute": lambda d, s: s.u,
    "loc": lambda d, s: s.loc[:, "u"].values,
    "a selection": lambda d, s: s.u[::-1].reset_index(drop=True),
    "drop_duplicates": lambda d, s: d.drop_duplicates("g").u,
    "distinct numbers": lambda d, s: d.u.drop_duplicates(),
    "groupby": lambda d, s: d.groupby("g", sort=False, as_index=False).u.first().u,
    "a sorted table": lambda d, s: s.sort_values("g", ignore_index=True).u,
}
POLARS = {
    "group_by": lambda d, s: d.group_by("g").agg(pl.col("u").first())["u"],
    "unique": lambda d, s: d.unique("g")["u"],
    "select": lambda d, s: s.select(pl.col("u").log()).to_series().exp(),
    "sort_by": lambda d, s: s.select(pl.col("u").sort_by("g"))["u"],
    "a sorted table": lambda d, s: s.sort("g")["u"],
}
CASES = [
    pytest.param(table, predictor, id=f"{library}, {name}")
    for library, table, spellings in [
        ("pandas", pd.DataFrame, EITHER | PANDAS),
        ("polars", pl.DataFrame, EITHER | POLARS),
        ("Arrow", pa.table, {"a column": EITHER["a column"]}),
    ]
    for name, predictor in spellings.items()
]


@pytest.mark.parametrize(("table", "predictor"), CASES)
def test_each_group_gets_its_own_predictor(table, predictor):
    close(output(reading(predictor), table(ROWS), table(GROUPS)), ROWS["u"], 1e-3)


@tables
def test_the_density_and_new_data_go_by_label(table):
    def model(d, s):
        a = pp.sample("a", dist.Normal(pp.sample("b", dist.Normal()) * s["u"], 0.01))
        pp.deterministic("mean", a[d["g"]])

    args, a = (table(ROWS), table(GROUPS)), np.array([2.01, 4, 6, 8])
    truth = stats.norm.logpdf(2) + stats.norm.logpdf(a, [2, 4, 6, 8], 0.01).sum()
    close(pp.log_density(model)({"a": a, "b": 2.0}, *args), truth, 1e-3)
    values = pp.trace(pp.substitute(model, {"a": a, "b": 2.0}))(KEY, *args).values
    new = table({"g": list("zcea")}), table({"g": list("ezac"), "u": [5.0, 9, 1, 3]})
    close(pp.predict(model, extend="a")(KEY, values, *new)["mean"], [18, 6, 10, 2], 0.05)


@tables
def test_a_column_of_a_side_table_may_index_a_higher_level(table):
    def model(d, s):
        top = pp.sample("top", dist.Normal(jnp.array([10.0, 20.0]), 1e-5))
        return around(top[s["region"]] + s["u"])[d["g"]]

    side = table(GROUPS | {"region": list("nssn")})
    close(output(model, table({"g": list("dbb")}), side), [24, 12, 12], 1e-3)


@tables
def test_rows_keep_their_order_if_each_group_has_one(table):
    def model(d):
        return around(d["u"])[d["g"]] + 10 * jnp.asarray(d["u"])

    close(output(model, table(GROUPS)), [33, 11, 44, 22], 1e-3)


@tables
def test_a_table_of_priors_meets_coefficients_by_name(table):
    def model(d, s):
        return d[["u", "v"]] @ around(s["mean"])

    priors = table({"term": ["v", "u"], "mean": [10.0, 1.0]})
    close(output(model, table(GROUPS), priors), [3, 11, 14, 2], 1e-3)


SELECTIONS = [
    (pd.DataFrame, lambda d, s: s.u[s.u < 9]),
    (pd.DataFrame, lambda d, s: s[["u", "v"]].query("u < 9").u),
    (pd.DataFrame, lambda d, s: s.u.values[s.u.values < 9]),
    (pl.DataFrame, lambda d, s: s["u"].filter(s["u"] < 9)),
    (pl.DataFrame, lambda d, s: s["v"].drop_nulls()),
    (pl.DataFrame, lambda d, s: s.select("u", "v").filter(pl.col("u") < 9)["u"]),
    (pl.DataFrame, lambda d, s: s[["u", "u2"]].to_numpy()[s["u"].to_numpy() < 9, :] @ FIRST),
]


@pytest.mark.parametrize(("table", "predictor"), SELECTIONS)
def test_selected_rows_keep_their_labels(table, predictor):
    u = [3.0, 9, 1, 4, 2]
    side = table({"g": list("cxadb"), "u": u, "u2": u, "v": [3.0, None, 1, 4, 2]})
    close(output(reading(predictor), table(ROWS), side), ROWS["u"], 1e-3)


def test_a_lag_in_a_sorted_table_is_paired_by_position():
    side = pd.DataFrame({"g": list("Aabcd"), "u": [1.0, 2, 3, 4, 5]})
    close(output(reading(lambda d, s: s.u[:-1].values), pd.DataFrame(ROWS), side), ROWS["u"], 1e-3)


def test_a_table_that_has_the_labels_as_its_index_ignores_other_columns():
    side = pd.DataFrame({"partner": list("badc"), "u": [1.0, 2, 3, 4]}, list("abcd"))
    close(output(reading(lambda d, s: s.u.values), pd.DataFrame(ROWS), side), ROWS["u"], 1e-3)


def test_numbers_are_labels_only_under_the_name_of_the_index():
    d = pd.DataFrame({"g": pd.Categorical([7, 5, 6])})
    side, model = pd.DataFrame({"g": [6, 7, 5], "u": [2.0, 3, 1]}), reading(EITHER["a column"])
    close(output(model, d, side), [3, 1, 2], 1e-3)
    with model_error("'u'", "'id'", "named 'g'"):
        output(model, d, side.rename(columns={"g": "id"}))


@tables
def test_what_cannot_be_matched_is_refused(table):
    d, model = table(ROWS), reading(EITHER["a column"])
    with model_error("'u'", "no entry for 'b'"):
        output(model, d, table(GROUPS | {"g": list("cadx")}))
    with model_error("'u'", "'c' more than once"):
        output(model, d, table({"g": list("cadbc"), "u": [3.0, 1, 4, 2, 5]}))
    with model_error("'u'", "'from'", "'to'", "named 'g'"):
        output(model, d, table({"from": list("cadb"), "to": list("abdc"), "u": GROUPS["u"]}))
    with model_error("'u'", "sorting its table by 'g'"):
        output(lambda d, s: around(s["u"]).cumsum()[d["g"]], d, table(GROUPS))
