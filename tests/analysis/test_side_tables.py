"""Data that have labels of their own meet an axis by label, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import KEY, close, model_error
from scipy import stats

import probprim as pp
from probprim._util.labels import labels_of

tables = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
MEANS = pd.Series({"c": 30.0, "a": 10.0, "b": 20.0}, name="prior")
TIGHT = 1e-5


def output(model, *args):
    return pp.trace(model)(KEY, *args).output


def around(mean):
    return pp.sample("effect", dist.Normal(mean, TIGHT))


EFFECTS = {
    "a parameter": around,
    "a sum": lambda s: s + around(jnp.zeros(3)),
    "a reflected sum": lambda s: around(jnp.zeros(3)) + s,
    "jax.numpy": lambda s: around(jnp.exp(jnp.log(s))),
    "pandas": lambda s: around(2 * s - s),
    "a plate": pp.plate("groups", around),
    "a plate over a table": lambda s: pp.plate("groups", lambda x: around(x[0]))(s.to_frame()),
    "a vector": lambda s: pp.sample("effect", dist.MultivariateNormal(s, TIGHT**2 * jnp.eye(3))),
    "a dict": lambda s: pp.sample("effect", {"u": dist.Normal(s, TIGHT), "v": dist.Normal()})["u"],
    "no latent": jnp.asarray,
}


@tables
@pytest.mark.parametrize("name", EFFECTS)
def test_a_series_meets_groups_by_label(name, table):
    def model(d, prior):
        return EFFECTS[name](prior)[d["g"]]

    close(output(model, table({"g": list("cbc")}), MEANS), [30, 20, 30])
    with model_error("'prior'", "no entry for 'e'", "'g'"):
        output(model, table({"g": list("bce")}), MEANS)


def grouped(d, prior):
    return around(prior).reshape(-1)[d["g"]]


DAYS = pd.to_datetime(["2020-02-03", "2020-01-01", "2020-01-02"])
YEARS = [2021, 1999, 2005]
KINDS = {
    "categories": (pd.Categorical(list("cb"), list("cb")), MEANS),
    "dates": (DAYS[[0, 2]], MEANS.set_axis(DAYS)),
    "dates with no time": (DAYS[[0, 2]].date, MEANS.set_axis(DAYS)),
    "years": (pd.Categorical([2021, 2005]), MEANS.set_axis(YEARS)),
    "a table's columns": (list("cb"), MEANS.to_frame().T),
    "polars' columns": (list("cb"), pl.DataFrame([MEANS.to_dict()])),
    "an xarray": (list("cb"), xr.DataArray(MEANS, dims="g")),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_label_is_matched(name):
    column, prior = KINDS[name]
    close(output(grouped, pd.DataFrame({"g": column}), prior), [30, 20])


@tables
def test_a_chain_runs_forward_in_time_whatever_the_order_of_its_series(table):
    def model(d, drift):
        def step(x, by):
            return (x := around(x + by)), x

        return jax.lax.scan(step, 0.0, drift)[1][d["day"]]

    drift = MEANS.set_axis(DAYS).sort_index(ascending=False)
    close(output(model, table({"day": list(DAYS.to_pydatetime())}), drift), [60, 10, 30])


def test_a_covariance_is_matched_along_both_axes():
    def model(d, covariance):
        return pp.sample("u", dist.MultivariateNormal(jnp.zeros(3), covariance))[d.g]

    matrix = pd.DataFrame([[1, 0.5, 0], [0.5, 2, 0.3], [0, 0.3, 3]], list("abc"), list("abc"))
    at, d = [0.5, -1.0, 2.0], pd.DataFrame({"g": list("abc")})
    density = pp.log_density(model)({"u": at}, d, matrix.loc[list("cab"), list("cab")])
    close(density, stats.multivariate_normal(cov=matrix).logpdf(at))


def test_a_series_that_cannot_be_moved_is_refused():
    d = pd.DataFrame({"g": list("abc")})
    with model_error("'prior'", "also reads it by position"):
        output(lambda d, s: around(s)[d.g] + jnp.asarray(s)[0], d, MEANS)
    with model_error("'prior'", "another order"):
        output(lambda d, s: jnp.cumsum(around(s))[d.g], d, MEANS)
    with model_error("'prior'", "'a' more than once"):
        output(grouped, d[:2], MEANS.set_axis(list("aab")))
    close(output(lambda d, s: around(s.to_numpy())[d.g], d, MEANS), [30, 10, 20])


def test_a_series_labels_a_latent_that_no_column_indexes():
    def model(prior, y):
        pp.sample("y", dist.Normal(around(prior)), obs=y)

    run = pp.trace(model)(KEY, MEANS, (MEANS + 1).sort_index())
    assert labels_of(run.values)["effect"] == {-1: tuple("cab")}
    close(run.log_probs["y"], stats.norm.logpdf([1, 1, 1]), 1e-3)
    close(pp.predict(model)(KEY, run.values, MEANS[1:], None)["y"], [10, 20], 0.3)


DATA = {"u": [1.0, 0.0, 2.0], "v": [0.0, 1.0, 5.0], "w": [7.0, 8.0, 9.0]}
PRODUCTS = {
    "@": lambda x, b: x @ b,
    "jnp.dot": jnp.dot,
    "jnp.einsum": lambda x, b: jnp.einsum("ij,j->i", jnp.asarray(x), b),
    "a sum": lambda x, b: (b * jnp.asarray(x)).sum(-1),
    "vmap": lambda x, b: jax.vmap(lambda row: row @ b)(x),
    "a plate": lambda x, b: pp.plate("rows", lambda row: pp.deterministic("row", row @ b))(x),
}


@tables
@pytest.mark.parametrize("is_argument", [True, False])
@pytest.mark.parametrize("name", PRODUCTS)
def test_columns_name_their_coefficients(name, is_argument, table):
    def model(d, names, prior=np.zeros(2)):  # noqa: B008
        x = d if is_argument else d[names]
        return pp.deterministic("mean", PRODUCTS[name](x, around(prior)))

    def arguments(*names):
        return table(DATA)[list(names) if is_argument else list(DATA)], list(names)

    run = pp.trace(model)(KEY, *arguments("u", "v"), pd.Series({"v": 10.0, "u": 1.0}))
    assert labels_of(run.values)["effect"] == {-1: ("u", "v")}
    close(run.output, [1, 10, 52], 1e-3)
    close(pp.predict(model)(KEY, run.values, *arguments("v", "u"))["mean"], [1, 10, 52], 1e-3)
    close(output(pp.substitute(model, run.values), *arguments("v", "u")), [1, 10, 52], 1e-3)
    with model_error("lack", "'v'" if name == "a sum" else "'w'"):
        pp.predict(model)(KEY, run.values, *arguments("u", "w"))
    with model_error("no entry for 'u'"):
        output(model, *arguments("u", "v"), pd.Series({"v": 10.0, "w": 1.0}))


def test_matrices_with_other_names_may_share_coefficients():
    def model(d):
        b = around(jnp.array([1.0, 10.0]))
        return d[["u", "v"]] @ b - d[["x", "y"]] @ b

    close(output(model, pd.DataFrame(DATA).assign(x=1.0, y=0.0)), [0, 9, 51], 1e-3)


def test_matrices_with_equal_numbers_keep_their_own_names():
    def model(d):
        b, c = (pp.sample(name, dist.Normal(), sample_shape=2) for name in "bc")
        pp.deterministic("mean", d[["u", "v"]] @ b + d[["w", "x"]] @ c)

    values = pp.trace(model)(KEY, pd.DataFrame(DATA).assign(x=1.0)).values
    ones = pd.DataFrame(dict.fromkeys("uvwx", [1.0]))  # noqa: RUF024
    close(pp.predict(model)(KEY, values, ones)["mean"], [sum(map(sum, values.values()))])


def line(x, y):
    pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x), obs=y)


def test_xarrays_with_reversed_coordinates_are_refused():
    x = xr.DataArray([1.0, 2.0, 4.0], {"t": [1, 2, 3]}, name="x")
    with model_error("'x'", "'y'", "different orders"):
        pp.check(line)(x, (2 * x).rename("y")[::-1])
    pp.check(line)(x, 2 * x)


@pytest.mark.parametrize("index", [range(6), list("fedcba"), [0, 1, 2, 0, 1, 2]])
@pytest.mark.parametrize("gaps", [(1, 4), (2, 3), (1, 5)])
def test_columns_that_lost_different_rows_are_refused(gaps, index):
    d = pd.DataFrame({"x": np.arange(6.0), "y": np.arange(6.0) ** 2}, index)
    d.iloc[gaps[0], 0] = d.iloc[gaps[1], 1] = np.nan
    with model_error("'x'", "'y'", "by position"):
        pp.check(line)(d.x.dropna(), d.y.dropna())
    pp.check(lambda d: line(d.dropna().x, d.dropna().y))(d)


def test_a_loss_of_the_first_and_the_last_row_is_no_lag():
    d = pd.DataFrame({"x": [np.nan, 1, 2, 3], "y": [4, 5, 7, np.nan]})
    with model_error("'x'", "'y'", "different rows", "dropna"):
        pp.check(lambda d: line(d.x.dropna(), d.y.dropna()))(d)


def test_repeated_row_labels_in_another_order_are_refused():
    d = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [4.0, 5, 7, 9]}, list("abab"))
    with model_error("'x'", "'y'", "different orders"):
        pp.check(line)(d.x, d.y.sort_index())


PANEL = pd.DataFrame({"g": [0, 0, 0, 2, 2, 2], "t": [0, 1, 2] * 2, "y": [1.0, 3, 2, 5, 4, 9]})
PAIRS = {
    "a lag": lambda d: (d.y.iloc[:-1], d.y.iloc[1:]),
    "a shift": lambda d: (d.y.iloc[:-1], d.y.diff().dropna()),
    "a lag in a panel": lambda d: (d[d.t < 2].y, d[d.t > 0].y),
    "a lag with repeated labels": lambda d: (d.set_index("t").y[:-1], d.set_index("t").y[1:]),
    "two arms": lambda d: (d[d.g == 0].y, d[d.g == 2].y),
    "a look-up": lambda d: (d.y[d.g], d.y),
    "a look-up of single rows": lambda d: (d.y[d.g[:4:3]], d.y[:2]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_rows_that_are_meant_to_differ_are_paired_by_position(name):
    x, y = (one.to_numpy() for one in PAIRS[name](PANEL))
    density = pp.log_density(lambda d: line(*PAIRS[name](d)))({"b": 0.5}, PANEL)
    close(density, stats.norm.logpdf([0.5, *(y - x / 2)]).sum())


def in_rows(kind, function, *data):
    if kind == "scan":
        return jax.lax.map(lambda row: function(*row), data)
    return (pp.plate("rows", function) if kind == "plate" else jax.vmap(function))(*data)


@tables
@pytest.mark.parametrize("kind", ["plate", "vmap", "scan"])
def test_a_row_is_compared_with_a_label_as_outside(kind, table):
    def model(d):
        a = around(jnp.array([1.0, 2.0]))

        def mean(row, g):
            flags = (row.g == "n") + 2 * (g != "s") + 4 * (row.h == "s") + 8 * (row.g == "absent")
            return pp.deterministic("mean", a[row.g] + 10 * flags)

        return in_rows(kind, mean, d, d["g"])

    close(output(model, table({"g": list("snn"), "h": list("ssx")})), [42, 71, 31])


@pytest.mark.parametrize("is_index", [True, False])
@pytest.mark.parametrize("kind", ["plate", "vmap", "scan"])
def test_two_columns_are_compared_by_label(kind, is_index):
    def model(d):
        def row(home, away):
            return (home == away) + (0 * jnp.ones(3)[home] if is_index else 0.0)

        return in_rows(kind, row, d["home"], d["away"])

    games = {"home": list("abc"), "away": list("bbc")}
    for d in (pd.DataFrame(games, dtype="category"), pl.DataFrame(games).cast(pl.Categorical)):
        close(output(model, d), [0, 1, 1])
    numbers = pd.DataFrame({"home": [10, 20, 30], "away": [20, 20, 30]}, dtype="category")
    close(output(model, numbers), [0, 1, 1])


def test_columns_are_ranked_only_if_they_have_the_same_categories():
    model, d = (
        jax.vmap(lambda row: row.a < row.b),
        pd.DataFrame({"a": list("abc"), "b": list("cbc")}),
    )
    assert output(model, d.astype(pd.CategoricalDtype(list("abc")))).tolist() == [1, 0, 0]
    with model_error("'a'", "'b'", "different categories"):
        output(model, d.astype("category"))


def test_a_table_with_one_row_for_each_label_may_be_in_any_order():
    def model(d):
        pp.sample("y", dist.Normal(around(MEANS.sort_index().values).cumsum()[d.day]), obs=d.y)

    d = pd.DataFrame({"day": DAYS, "y": [60.0, 10, 30]}, DAYS)
    close(pp.trace(model)(KEY, d).log_probs["y"], stats.norm.logpdf([0, 0, 0]))


def test_tracers_compare_as_usual_outside_a_model():
    output(pp.plate("rows", lambda g: g == "a"), pd.Series(["a", "b"]))
    assert jax.core.Tracer.__eq__.__module__.startswith("jax")


def categories(table, cells):
    if table is pl.DataFrame:
        return pl.DataFrame({"y": pl.Series(cells, dtype=pl.Categorical)})
    return pd.DataFrame({"y": pd.Categorical(cells)})


OBSERVERS = {
    "obs": lambda d, y: pp.sample("y", d, obs=y),
    "a plate": lambda d, y: pp.plate("rows", lambda one: pp.sample("y", d, obs=one))(y),
    "condition": lambda d, y: pp.condition(lambda: pp.sample("y", d), {"y": y})(),
}


@tables
@pytest.mark.parametrize("name", OBSERVERS)
def test_an_observed_category_has_the_code_that_it_had_in_the_fit(name, table):
    def model(d):
        OBSERVERS[name](dist.Bernoulli(pp.sample("p", dist.Uniform())), d["y"])

    values = {**pp.trace(model)(KEY, categories(table, ["no", "yes"])).values, "p": 0.9}
    alike = categories(table, ["yes", "yes"])
    close(pp.log_density(model)(values, alike), 2 * np.log(0.9))
    with model_error("'y'", "only the categories 'yes'", "2 outcomes"):
        pp.log_density(model)({"p": 0.9}, alike)
    with model_error("'maybe'"):
        pp.log_density(model)(values, categories(table, ["maybe", "yes"]))
    assert pp.predict(model)(KEY, values, categories(table, ["?"]))["y"].shape == (1,)


def test_too_few_categories_for_the_outcomes_are_refused():
    def model(y):
        pp.sample("y", dist.Categorical(jnp.array([0.1, 0.2, 0.7])), obs=y)

    with model_error("'low', 'mid'", "3 outcomes"):
        pp.check(model)(pd.Series(["low", "mid"], dtype="category"))
    close(pp.log_density(model)({}, pd.Categorical(["c"], list("abc"))), np.log(0.7))


@tables
def test_labels_that_differ_by_spaces_are_shown(table):
    def model(d, size):
        return pp.sample("a", dist.Normal(), sample_shape=size)[d["g"]]

    for size in (2, 3):
        with model_error("'g'", "'oak' and 'oak '"):
            output(model, table({"g": ["oak", "elm", "oak "]}), size)
    values = pp.trace(model)(KEY, table({"g": ["oak", "elm"]}), 2).values
    with model_error("'oak' and ' oak'"):
        pp.predict(model, extend="a")(KEY, values, table({"g": [" oak"]}), 1)


def scanned():
    return jax.lax.scan(lambda x, _: (pp.sample("x", dist.Normal(x)),) * 2, 0.0, length=3)[1]


def penalised():
    x = pp.sample("x", dist.Normal(), sample_shape=3)
    pp.factor("smooth", -(jnp.diff(x) ** 2))
    return x


WALKS = {
    "a distribution": lambda: pp.sample("x", dist.GaussianRandomWalk(1.0, 3)),
    "cumsum": lambda: 2 * pp.sample("x", dist.Normal(), sample_shape=3).cumsum(),
    "from zero": lambda: jnp.append(0.0, pp.sample("x", dist.Normal(), sample_shape=2).cumsum()),
    "scan": scanned,
    "differences": penalised,
}


@tables
@pytest.mark.parametrize("name", WALKS)
def test_text_dates_do_not_index_a_random_walk(name, table):
    def model(d):
        return WALKS[name]()[d["y"]]

    for days in (["3 Feb 2020", "10 Jan 2020", "1 Mar 2020"], ["Jan", "Feb", "Mar"]):
        for d in (table({"y": days}), categories(table, days)):
            with model_error("'y'", "order matters", "text has no order"):
                pp.freeze(model)(d)
    for days in (["03/02/2020", "10/01/2020", "01/03/2020"], ["w1", "w2", "w10"]):
        with model_error("order matters"):
            pp.freeze(model)(table({"y": days}))
    for days in (["2020-01-10", "2020-02-03", "2021-01-01"], ["w01", "w02", "w10"]):
        assert dict(pp.freeze(model)(table({"y": days[::-1]})).labels.columns)["y"] == tuple(days)


def test_text_dates_may_index_independent_effects():
    d = pd.DataFrame({"g": ["3 Feb 2020", "10 Jan 2020"]})
    close(output(grouped, d, np.array([1.0, 2.0])), [2, 1])


def test_constant_numbers_are_paired_in_any_order():
    d = pd.DataFrame({"x": [3.0, 1, 2]}, [9, 4, 7])
    model = lambda d: line(d.x.sort_values() + (d.x - d.x), np.zeros(3))  # noqa: E731
    close(pp.log_density(model)({"b": 1.0}, d), stats.norm.logpdf([1, 1, 2, 3]).sum())
