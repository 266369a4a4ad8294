"""An expression on data means inside a model what it means outside, or is an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import KEY, MAX_Z, close, compilations, model_error, z_normal
from scipy import sparse, stats

import probprim as pp
from probprim import inference

NOISE = np.random.default_rng(0).normal(size=60)


def inside(expression, *data):
    """The value of the expression where it meets a latent, which is 1."""

    def model(*data):
        return pp.sample("one", dist.Normal()) * expression(*data)

    return pp.trace(pp.substitute(model, {"one": 1.0}))(KEY, *data).output


ARMS = pd.DataFrame({"arm": pd.Categorical(["control", "treated"] * 30)})
INCOMES = pd.DataFrame({"income": np.linspace(20_000, 90_000, 60).astype(int)})
PREDICTORS = {
    "a comparison with a category": (lambda d: d.arm == "treated", ARMS, 5),
    "a comparison with text": (lambda d: d.arm == "treated", ARMS.astype(str), 5),
    "the square of whole numbers": (lambda d: d.income**2 / 1e9, INCOMES, 1),
    "Julian dates": (lambda t: t - t[0], 2459000.5 + np.linspace(0, 0.3, 60), 10),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PREDICTORS)
def test_a_slope_has_its_exact_posterior(name):
    predictor, data, slope = PREDICTORS[name]
    x = np.asarray(predictor(data), float)
    y = slope * x + 0.1 * NOISE

    def model(data, y):
        pp.sample(
            "y", dist.Normal(pp.sample("b", dist.Normal(0, 10)) * predictor(data), 0.1), obs=y
        )

    draws, precision = inference.mcmc(model)(KEY, data, y).samples["b"], 100 * x @ x + 0.01
    assert z_normal(draws, 100 * x @ y / precision, precision**-0.5) < MAX_Z
    assert z_normal(draws, 0, 10) > MAX_Z


FRAME = pd.DataFrame(
    {
        "a": [1.0, 2.0, 6.0],
        "b": [100, 300, 200],
        "g": pd.Categorical(["u", "w", "u"], ["w", "u"]),
        "town": ["Ely", "Rye", "Ayr"],
        "day": pd.to_datetime(["2024-02-28", "2024-03-01", "2024-01-01"]),
        "age": pd.array([70, None, 30], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
    },
    index=[9, 4, 7],
)
GRID = xr.Dataset({"a": (("i", "j"), [[1, 2], [3, 4]]), "b": ("i", [10, 20])})
POLARS = pl.from_pandas(FRAME)
EXPRESSIONS = {
    "centred Unix times": (lambda t: t - t.mean(), 1_700_000_000 + np.arange(51)),
    "a masked array": (lambda x: (x == 0).filled(False), np.ma.array([0, 1, 0], mask=[0, 0, 1])),
    "by column": (lambda d: (d[["a", "b"]] - d[["a", "b"]].mean()) / d[["a", "b"]].std(), FRAME),
    "by row label": (lambda d: d.a + d.b.sort_index(), FRAME),
    "by dimension": (lambda d: d.a + d.b, GRID),
    "nunique": (lambda d: np.ones(d.g.nunique()), FRAME),
    "categories": (lambda d: np.ones(len(d.g.cat.categories)), FRAME),
    "codes": (lambda d: d.g.cat.codes, FRAME),
    "values": (lambda d: d.a.values, FRAME),
    "a maximum": (lambda codes: np.ones(int(np.max(codes))), np.array([0, 3, 1])),
    "groups": (lambda d: d.a - d.groupby("g", observed=True).a.transform("mean"), FRAME),
    "rounded": (lambda d: round(d.a / 4, 1), FRAME),
    "rows": (lambda d: d[d.a > 1].b, FRAME),
    "text": (lambda d: d.town.str.contains("E") + d.town.str.len(), FRAME),
    "dates": (lambda d: (d.day - d.day.min()).dt.days + d.day.dt.month, FRAME),
    "filled gaps": (lambda d: d.age.fillna(0) + d.flag.fillna(False).astype(int), FRAME),
    "dummies": (lambda d: jnp.asarray(pd.get_dummies(d.town).to_numpy()), FRAME),
    "a new column": (lambda d: d.assign(c=d.b**5 / 1e10).c, FRAME),
    "narrow integers": (lambda d: d.b.astype(int) * 100, FRAME),
    "polars": (lambda d: (d["town"] == "Rye") * (d["a"] - d["a"].mean()), POLARS),
    "a polars query": (lambda d: d.filter(pl.col("a") > 1).select("a", "b").to_numpy(), POLARS),
    "Arrow": (lambda d: d["a"].to_numpy(), pa.Table.from_pandas(FRAME)),
    "sparse": (lambda x: x @ np.arange(3.0), sparse.csr_array(np.triu(np.ones((3, 3))))),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_means_what_it_means_outside(name):
    expression, data = EXPRESSIONS[name]
    close(inside(expression, data), np.asarray(expression(data), float))


def test_a_comparison_with_a_masked_array_is_masked():
    with model_error("masked array"):
        inside(lambda x: x == 0, np.ma.array([0, 1, 0], mask=[0, 0, 1]))


@pytest.mark.parametrize(
    "column, expression",
    [
        ("flag", lambda d: jnp.where(d.flag, 1, 0)),
        ("flag", lambda d: np.where(d.flag, 1, 0)),
        ("age", lambda d: d.age > 65),
        ("age", lambda d: d.age.astype(int)),
        ("flag", lambda d: d.flag.astype(int)),
    ],
)
def test_a_missing_flag_or_whole_number_is_named(column, expression):
    with model_error(repr(column), "test_tables.py"):
        inside(expression, FRAME)


def test_series_in_another_order_are_not_paired_by_position():
    def model(x, y):
        pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x), obs=y)

    x, y = FRAME.a, (2 * FRAME.a).rename("y").sort_index()
    with model_error("'a'", "'y'", "different orders", ".loc"):
        pp.check(model)(x, y)
    close(
        pp.log_density(model)({"b": 2.0}, x, y.loc[x.index]), stats.norm.logpdf([0, 0, 0, 2]).sum()
    )
    pp.check(model)(x, y.to_numpy())


@pytest.mark.slow
def test_a_numpy_integer_is_a_size():
    def model(n):
        return pp.sample("a", dist.Normal().expand((n,))), pp.sample("L", dist.LKJCholesky(n))

    codes = np.array([0, 2, 1])
    for output in (
        pp.trace(model)(KEY, codes.max() + 1).output,
        pp.trace(lambda codes: model(codes.max() + 1))(KEY, codes).output,
    ):
        assert [x.shape for x in output] == [(3,), (3, 3)]


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_a_sparse_matrix_times_a_latent(kind):
    dense, b = np.array([[0, 2.0, 0], [1, 0, 3]]), np.array([1.0, 2.0, 3.0])

    def model(x):
        b = pp.sample("b", dist.Normal(), sample_shape=3)
        pp.sample("y", dist.Normal(x @ b), obs=(b @ x.T) * 0)

    density = jax.value_and_grad(lambda b, x: pp.log_density(model)({"b": b}, x))
    close(density(b, kind(dense)), density(b, dense))


def test_two_columns_of_one_name():
    twice = pd.concat([FRAME, FRAME.b], axis=1)
    close(inside(lambda d: d.a, twice), [1, 2, 6])
    close(inside(jax.vmap(lambda row: row.a), twice), [1, 2, 6])
    with model_error("2 columns named 'b'"):
        inside(lambda d: d.b, twice)


def line(d):
    pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * (d.a - d.a.mean())), obs=d.b / 100)


@pytest.mark.slow
def test_frozen_data_do_not_change_with_the_users_array():
    room = np.zeros(64, np.float32)
    y = room[(-room.ctypes.data % 64) // 4 :][:16]  # JAX shares the memory of an aligned array.

    def model(y):
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)

    frozen, target = pp.freeze(model)(y), pp.unconstrain(model)(y)
    fit = inference.laplace(model)(KEY, y)
    y += 5
    close(pp.log_density(frozen)({"m": 0.0}), 17 * stats.norm.logpdf(0))
    close(target.log_density(jnp.zeros(1)), 17 * stats.norm.logpdf(0))
    assert not fit.to_arviz(n=10).observed_data["y"].any()


def test_a_model_cannot_change_the_users_data():
    def model(d, x):
        d["a"] = d.a * 2
        x -= 1
        return d.a + x

    frame, x = FRAME.copy(), np.ones(3)
    close(inside(model, frame, x), [2, 4, 12])
    assert frame.equals(FRAME) and x.tolist() == [1, 1, 1]
    with model_error("assigns to entries", ".at["):
        inside(lambda x: x.__setitem__(0, 2), x)
    close(inside(lambda x: x.at[0].set(2), x), [2, 1, 1])


@pytest.mark.slow
def test_a_run_loads_like_a_model_that_is_bound_to_a_frame(tmp_path):
    inference.mcmc(line)(KEY, FRAME).save(tmp_path / "run")
    loaded = inference.load(tmp_path / "run", like=functools.partial(line, FRAME))
    close(loaded.to_arviz().observed_data["y"].values, [1, 3, 2])
    with model_error("data"):
        inference.load(tmp_path / "run", like=functools.partial(line, FRAME.assign(b=[1, 2, 3])))


@pytest.mark.slow
@pytest.mark.parametrize("method", [inference.mcmc, inference.laplace, inference.vi])
def test_a_refit_on_a_new_frame_compiles_nothing(method):
    def model(d):
        effect = pp.sample("effect", dist.Normal(0, d.a.std()), sample_shape=d.town.nunique())
        pp.sample("y", dist.Normal(effect[d.town] + d.b.mean() / 100, d.a.max()), obs=d.a)

    method(model)(KEY, FRAME)
    other = FRAME.assign(a=[0.5, 3.0, 2.0], b=[1, 5, 2], town=["Wick", "Bath", "Hull"])
    with compilations() as names:
        result = method(model)(KEY, other)
    assert names == []
    assert list(result.summary()) == ["effect[Bath]", "effect[Hull]", "effect[Wick]"]


def test_a_column_that_is_not_used_is_not_read():
    wide = FRAME.assign(huge=1e300, lists=[[1], [], [2, 3]])
    frozen = pp.freeze(line)(wide)
    assert [x.shape for x in jax.tree.leaves(frozen) if x.size > 1] == [(3,), (3,)]


@pytest.mark.slow
def test_a_missing_predictor_in_a_masked_row_has_no_effect():
    def model(x, y):
        b = pp.sample("b", dist.Normal(), sample_shape=2)
        pp.sample("y", dist.Normal(b[0] * x, jnp.exp(b[1] * x)), obs=y)

    x, y = np.array([1.0, np.nan, 2.0]), np.ma.masked_invalid([0.5, np.nan, 1.0])
    whole, kept = pp.unconstrain(model)(x, y), pp.unconstrain(model)(x[::2], y.data[::2])
    at = jnp.array([0.3, -0.2])
    for derivative in (jax.value_and_grad, jax.hessian):
        for target in (whole, whole.precompute()):
            close(derivative(target.log_density)(at), derivative(kept.log_density)(at))
    close(jax.grad(pp.log_density(model))({"b": at}, x, y)["b"], jax.grad(kept.log_density)(at))
    with model_error("'y'", "nan at index 1"):
        pp.check(model)(x, y.filled(0))


def test_a_bad_parameter_from_the_data_is_refused_unless_its_row_is_masked():
    def model(se, y):
        pp.sample("y", dist.Normal(0, 2 * se), obs=y)

    se, y = np.array([0.5, np.nan]), np.ma.masked_invalid([1.0, np.nan])
    close(pp.log_density(model)({}, se, y), stats.norm.logpdf(1))
    with model_error("'y'", "scale"):
        pp.log_density(model)({}, -se, y)


def test_columns_or_dimensions_in_another_order_are_not_paired_by_position():
    def model(x, y):
        pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x), obs=y)

    for x, y in [(FRAME[["a", "b"]], FRAME[["b", "a"]]), (GRID.a, GRID.a.T)]:
        with model_error("columns or dimensions", "by position"):
            pp.check(lambda x, y: model(1 * x, y))(x, y)
        pp.check(model)(x.to_numpy(), y)


@pytest.mark.parametrize(
    "index", [lambda d: pd.cut(d.a, 2), lambda d: np.asarray(d.town), lambda d: FRAME.town]
)
def test_an_index_that_is_a_plain_object_is_named(index):
    with model_error("plain objects", "test_tables.py"):
        inside(lambda d: jnp.ones(3)[index(d)], FRAME)


def test_each_mention_of_an_index_is_the_same_array():
    def model(d):
        pp.factor("f", sum(jnp.ones(3)[d.town] + jnp.ones(3)[d.b // 200] for _ in range(2)))

    arrays = jax.tree.leaves(pp.freeze(model)(FRAME))
    assert sum(x.shape == (3,) and x.dtype.kind == "i" for x in arrays) == 2
