"""The two rules for new data, on random tables and models in pandas and polars.

A row's prediction and log density are those of an oracle that sees only that row, the fit's table
and the coefficients by name. So they cannot depend on other rows, on any order, or on the names.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import probprim as pp
from probprim._util.labels import labelled

KEY = jax.random.key(0)
NUM_GROUPS, NUM_ROWS = 4, 12
NAMES = ["ash", "elm", "oak", "yew", "Fir", "10", "9", "é"]


def within_groups(d):
    if isinstance(d, pl.DataFrame):
        return d.select(pl.col("x") - pl.col("x").mean().over("g"))["x"]
    return d.x - d.groupby("g", observed=True).x.transform("mean")


# Each feature as a model spells it, and its value for one row given the fit's table.
FEATURES = {
    "plain": (lambda d: d["x"], lambda row, old: row.x),
    "standardised": (
        lambda d: (d["x"] - d["x"].mean()) / d["x"].std(),
        lambda row, old: (row.x - old.x.mean()) / old.x.std(),
    ),
    "numpy": (
        lambda d: (x := np.asarray(d["x"])) / np.quantile(x, 0.9) - np.median(x),
        lambda row, old: row.x / old.x.quantile(0.9) - old.x.median(),
    ),
    "jax": (
        lambda d: ((x := jnp.asarray(d["x"])) - x.mean()) / jnp.std(x),
        lambda row, old: (row.x - old.x.mean()) / old.x.std(ddof=0),
    ),
    "range": (
        lambda d: (d["x"] - d["x"].min()) / (d["x"].max() - d["x"].min()),
        lambda row, old: (row.x - old.x.min()) / np.ptp(old.x),
    ),
    "within groups": (within_groups, lambda row, old: row.x - old.x[old.g == row.g].mean()),
    "share": (lambda d: d["x"] / d["x"].sum(), lambda row, old: row.x / old.x.sum()),
    "rank": (lambda d: d["x"].rank(), lambda row, old: (old.x <= row.x).sum()),
}
TIE_ROWS = ("share", "rank")
MATRICES = {
    "listed": lambda d, b: d[["u", "v"]] @ b,
    "as given": lambda d, b: d[[name for name in d.columns if name in "uv"]] @ b,
}


@dataclass(frozen=True)
class Layout:
    """How one table is held. None of this may change an answer."""

    library: str
    categories: list | None
    columns: list
    side_order: list

    def table(self, rows, names):
        rows = rows.assign(g=[names[i] for i in rows.g])[self.columns]
        categories = self.categories and [names[i] for i in self.categories]
        if self.library == "pandas":
            return rows.astype({"g": pd.CategoricalDtype(categories)}) if categories else rows
        table = pl.DataFrame(rows.to_dict("list"))
        return table.cast({"g": pl.Enum(categories)}) if categories else table

    def side(self, values, names):
        return pd.Series({names[i]: values[i] for i in self.side_order})


groups = st.permutations(range(NUM_GROUPS))
layouts = st.builds(
    Layout,
    st.sampled_from(["pandas", "polars"]),
    st.none() | groups,
    st.permutations(["x", "u", "v", "g", "y"]),
    groups,
)
cases = {
    "seed": st.integers(0, 1000),
    "feature": st.sampled_from(sorted(FEATURES)),
    "matrix": st.sampled_from(sorted(MATRICES)),
    "names": st.permutations(NAMES),
    "fitted": layouts,
    "later": layouts,
    "chosen": st.lists(st.integers(0, 2 * NUM_ROWS - 1), min_size=1, max_size=6),
}


def check(seed, feature, matrix, names, fitted, later, chosen, record=lambda labels: labels):
    """Returns whether the answers were given, and not refused."""
    rng, (spelt, truth) = np.random.default_rng(seed), FEATURES[feature]
    rows = pd.DataFrame({name: rng.normal(3, 2, 2 * NUM_ROWS) for name in "xuvy"})
    rows["g"] = np.arange(2 * NUM_ROWS) % NUM_GROUPS
    old, new = rows[:NUM_ROWS], rows.iloc[chosen].reset_index(drop=True)
    effects, offsets = rng.normal(size=(2, NUM_GROUPS))
    slopes = {"u": 0.7, "v": -1.3}

    def model(d, offset):
        a = pp.sample("a", dist.Normal(), sample_shape=NUM_GROUPS)
        b = pp.sample("b", dist.Normal(), sample_shape=2)
        mean = (a + offset)[d["g"]] + pp.sample("c", dist.Normal()) * spelt(d)
        pp.sample(
            "y", dist.Normal(pp.deterministic("f", mean + MATRICES[matrix](d, b))), obs=d["y"]
        )

    def arguments(layout, table):
        return layout.table(table, names), layout.side(offsets, names)

    labels = pp.freeze(model)(*arguments(fitted, old)).labels
    values = {
        "a": np.array([effects[names.index(name)] for name in labels["a"][-1]]),
        "b": np.array([slopes[name] for name in labels["b"][-1]]),
        "c": 0.5,
    }
    draw = labelled(values, record(labels))
    try:
        found = pp.predict(model)(KEY, draw, *arguments(later, new))["f"]
        terms = pp.log_density(model, pointwise=True)(draw, *arguments(later, new))["y"]
    except pp.ModelError as error:
        assert "column 'x'" in str(error)
        return False
    expected = [
        effects[row.g] + offsets[row.g] + 0.5 * truth(row, old) + 0.7 * row.u - 1.3 * row.v
        for row in new.itertuples()
    ]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_allclose(terms, stats.norm.logpdf(new.y, expected), rtol=1e-4, atol=1e-4)
    return True


@pytest.mark.slow
@settings(max_examples=60)
@given(**cases)
def test_a_rows_answers_depend_on_no_other_row_and_on_no_order_or_name(**case):
    assert check(**case) or case["feature"] in TIE_ROWS


@pytest.mark.parametrize("lost", ["statistics", "axes"])
def test_the_property_fails_if_the_draws_lose_part_of_their_record(lost):
    def record(labels):
        return type(labels)(**vars(labels) | {lost: (), "columns": ()})

    fitted = Layout("pandas", None, list("xuvgy"), [0, 1, 2, 3])
    later = Layout("polars", [3, 2, 1, 0], list("yguvx"), [2, 0, 1, 3])
    case = (0, "standardised", "listed", NAMES, fitted, later, [14, 15, 21])
    assert check(*case)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(*case, record=record)
