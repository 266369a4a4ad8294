"""What a model learnt from its data travels with the draws, however the model spells it."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from sklearn.preprocessing import StandardScaler

import probprim as pp
from probprim import inference
from probprim._util.labels import labelled

KEY = jax.random.key(0)
OLD = pd.DataFrame(
    {"x": [1.0, 2, 4, 7, 11, 17], "w": [3.0, 1, 4, 1, 5, 9], "g": list("abcabc"), "i": range(6)}
)
NEW = pd.DataFrame({"x": [30.0, 10, 20], "w": [2.0, 7, 1], "g": list("cbc"), "i": [5, 3, 4]})
X, NEW_X = OLD.x.to_numpy(), NEW.x.to_numpy()


def with_feature(feature):
    def model(d):
        pp.deterministic("f", pp.sample("b", dist.Normal()) * feature(d))

    return model


def draws_of(model, *args, **values):
    """Stands for a fit, whose draws carry the record of the frozen model."""
    return labelled(values or {"b": jnp.ones(1)}, pp.freeze(model)(*args).labels)


def predicted(feature, old=OLD, new=NEW):
    model = with_feature(feature)
    return pp.predict(model)(KEY, draws_of(model, old), new)["f"][0]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def standardised(x):
    return (x - x.mean()) / x.std()


def in_a_scan(d):
    x = jnp.asarray(d.x)
    return jax.lax.scan(lambda _, one: (None, (one - x.mean()) / x.std()), None, x)[1]


def in_a_branch(d):
    return jax.lax.cond(pp.sample("u", dist.Uniform()) < 2, standardised, jnp.sin, jnp.asarray(d.x))


def in_a_plate(d):
    x = jnp.asarray(d.x)
    return pp.plate("rows", lambda one: pp.deterministic("z", (one - x.mean()) / x.std()))(x)


COLUMNS = ["x", "w"]
BY_POPULATION_SD = {
    "ddof": lambda d: (d.x - d.x.mean()) / d.x.std(ddof=0),
    "numpy": lambda d: (d.x - np.mean(d.x)) / np.std(d.x),
    "nan": lambda d: (d.x - np.nanmean(d.x)) / np.sqrt(np.nanvar(d.x)),
    "to_numpy": lambda d: standardised(d.x.to_numpy()),
    "values": lambda d: standardised(d["x"].values),
    "asarray": lambda d: standardised(np.asarray(d.x)),
    "array": lambda d: standardised(np.array(d["x"], dtype=float)),
    "to_numeric": lambda d: standardised(pd.to_numeric(d.x).values),
    "matrix": lambda d: ((m := d[COLUMNS].to_numpy()) - m.mean(0))[:, 0] / m.std(axis=0)[0],
    "transposed": lambda d: (
        ((m := np.array([d.x, d.w])) - m.mean(1, keepdims=True))[0] / np.std(m, -1)[0]
    ),
    "jax methods": lambda d: standardised(jnp.asarray(d.x)),
    "jax functions": lambda d: (d.x - jnp.mean(d.x)) / jnp.std(d.x),
    "jax variance": lambda d: (d.x - jnp.average(d.x)) * jnp.var(d.x) ** -0.5,
    "jax matrix": lambda d: ((m := jnp.asarray(d[COLUMNS])) - m.mean(0))[:, 0] / m.std(0)[0],
    "jit": lambda d: jax.jit(standardised)(jnp.asarray(d.w)) * 0 + jax.jit(standardised)(d.x),
    "recorded": lambda d: standardised(pp.deterministic("x", d.x)),
    "scan": in_a_scan,
    "cond": in_a_branch,
    "plate": in_a_plate,
}
BY_SAMPLE_SD = {
    "methods": lambda d: standardised(d.x),
    "table": lambda d: standardised(d[COLUMNS]).x,
    "each column": lambda d: [standardised(d[name]) for name in ("w", "x")][1],
    "agg": lambda d: (d.x - d.x.agg("mean")) / d.x.describe()["std"],
    "assign": lambda d: d.assign(z=lambda t: standardised(t.x)).z,
    "apply": lambda d: d[COLUMNS].apply(standardised).x,
    "pipe": lambda d: d.x.pipe(standardised),
}
IN_POLARS = {
    "methods": lambda d: standardised(d["x"]),
    "numpy": lambda d: (d["x"] - d["x"].to_numpy().mean()) / np.std(d["x"].to_numpy(), ddof=1),
    "expression": lambda d: d.select(standardised(pl.col("x")))["x"],
    "named": lambda d: d.with_columns(z=(pl.col("x") - pl.mean("x")) / pl.std("x"))["z"],
    "several": lambda d: d.with_columns(standardised(pl.col("w", "x")).name.suffix("z"))["xz"],
    "lazy": lambda d: d.lazy().select(standardised(pl.col("x"))).collect()["x"],
}


@pytest.mark.parametrize("rows", [3, 2])  # With two, a matrix of the two columns is square.
@pytest.mark.parametrize("name", BY_POPULATION_SD)
def test_a_centre_and_a_scale_are_the_fits_in_numpy_and_jax(name, rows):
    close(predicted(BY_POPULATION_SD[name], new=NEW[:rows]), (NEW_X[:rows] - X.mean()) / X.std())


@pytest.mark.parametrize("name", BY_SAMPLE_SD)
def test_a_centre_and_a_scale_are_the_fits_in_pandas(name):
    close(predicted(BY_SAMPLE_SD[name]), (NEW_X - X.mean()) / X.std(ddof=1))


@pytest.mark.parametrize("name", IN_POLARS)
def test_a_centre_and_a_scale_are_the_fits_in_polars(name):
    found = predicted(IN_POLARS[name], pl.from_pandas(OLD), pl.from_pandas(NEW))
    close(found, (NEW_X - X.mean()) / X.std(ddof=1))


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize(
    ("feature", "centre", "scale"),
    [
        (lambda d: (d.x - d.x.min()) / (d.x.max() - d.x.min()), 1, 16),
        (lambda d: (d.x - min(d.x)) / max(d.x), 1, 17),
        (lambda d: (d.x - jnp.min(d.x)) / jnp.ptp(d.x), 1, 16),
        (lambda d: (d.x - d.x.median()) / d.x.quantile(0.8), 5.5, 11),
        (lambda d: (d.x - jnp.median(d.x)) / np.percentile(d.x, 80), 5.5, 11),
        (lambda d: d.x - d.x[d.g == "b"].mean(), 6.5, 1),
        (lambda d: d.x - np.average(d.x, weights=d.w), np.average(X, weights=OLD.w), 1),
    ],
)
def test_other_centres_and_scales_are_the_fits(feature, centre, scale, rows):
    close(predicted(feature, new=NEW[:rows]), (NEW_X[:rows] - centre) / scale)


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_count_from_the_fits_first(as_text):
    def days(d):
        t = pd.to_datetime(d.t) if as_text else d.t
        return (t - t.min()).dt.days

    old, new = (
        pd.DataFrame({"t": x if as_text else pd.to_datetime(x)})
        for x in (["2020-01-01", "2020-01-05"], ["2020-02-01", "2020-01-11"])
    )
    close(predicted(days, old, new), [31, 10])


@pytest.mark.parametrize(
    ("feature", "library"),
    [
        (lambda d: d.x - d.groupby("g").x.transform("mean"), pd),
        (lambda d: d.groupby("g")["x"].transform(lambda x: x - x.mean()), pd),
        (lambda d: d.x - d.g.map(d.groupby("g").x.mean()), pd),
        (lambda d: d.x - d.groupby("g")[COLUMNS].transform("mean").x, pd),
        (lambda d: pd.concat([r.x - r.x.mean() for _, r in d.groupby("g")]).sort_index(), pd),
        (lambda d: d.select(pl.col("x") - pl.col("x").mean().over("g"))["x"], pl),
        (lambda d: d.select((pl.col("x") - pl.col("x").mean()).over("g"))["x"], pl),
        (
            lambda d: (
                d["x"]
                - d.join(d.group_by("g").agg(m=pl.mean("x")), "g", maintain_order="left")["m"]
            ),
            pl,
        ),
    ],
)
def test_a_statistic_by_group_goes_by_label_and_a_new_group_gets_its_own(feature, library):
    new = pd.DataFrame({"x": [30.0, 10, 20, 40], "w": 0.0, "g": list("cbzz")})
    tables = (OLD, new) if library is pd else map(pl.from_pandas, (OLD, new))
    close(predicted(feature, *tables), [30 - 10.5, 10 - 6.5, -10, 10])


@pytest.mark.parametrize(
    "feature",
    [
        lambda d: d[COLUMNS].mean(axis=1),
        lambda d: np.mean(d[COLUMNS].values, -1),
        lambda d: jnp.asarray(d[COLUMNS]).sum(1) / 2,
        lambda d: np.array([row.mean() for row in d[COLUMNS].to_numpy()]),
        lambda d: jnp.stack([row.mean() for row in jnp.asarray(d[COLUMNS])]),
        lambda d: jax.vmap(jnp.mean)(jnp.asarray(d[COLUMNS])),
        lambda d: d[COLUMNS].values @ np.array([0.5, 0.5]),
        lambda d: ((d.x + d.w) / 2).values[np.argsort(d.i.values * 0, stable=True)],
    ],
)
def test_what_is_computed_within_a_row_follows_the_new_data(feature):
    close(predicted(feature), (NEW.x + NEW.w) / 2)


AMBIGUOUS = {
    "sum": lambda d: d.x - d.x.sum() / len(d),
    "builtin sum": lambda d: d.x - sum(d.x) / len(d),
    "jax sum": lambda d: d.x - jnp.sum(d.x) / len(d),
    "dot": lambda d: d.x - d.w @ d.x,
    "rank": lambda d: d.x.rank(),
    "argsorts": lambda d: d.x.values.argsort().argsort(),
    "jax argsorts": lambda d: jnp.argsort(jnp.argsort(d.x)),
    "rankdata": lambda d: scipy.stats.rankdata(d.x),
    "zscore": lambda d: scipy.stats.zscore(d.x),
    "scaler": lambda d: StandardScaler().fit_transform(d[["x"]])[:, 0],
    "jax dot": lambda d: d.x - jnp.dot(d.w, d.x),
    "origin": lambda d: d.x - d.x.iloc[0],
    "reference": lambda d: d.g == d.g.unique()[0],
    "first of group": lambda d: d.x - d.groupby("g").x.transform("first"),
    "ngroup": lambda d: d.groupby("g").ngroup(),
    "fmean": lambda d: d.x - statistics.fmean(d.x),
    "qr": lambda d: np.linalg.qr(d[COLUMNS].values)[0][:, 0],
    "cumsum": lambda d: d.x.cumsum(),
    "jax cumsum": lambda d: jnp.cumsum(d.x),
    "lag": lambda d: d.x.shift(1).fillna(0),
    "rolling": lambda d: d.x.rolling(2, min_periods=1).mean(),
    "group size": lambda d: d.groupby("g").x.transform("size"),
    "segment_sum": lambda d: jax.ops.segment_sum(d.x, d.i % 2, 2)[d.i % 2],
    "factorize": lambda d: pd.factorize(d.g)[0],
    "factorize method": lambda d: d.g.factorize()[0],
    "dummies": lambda d: pd.get_dummies(d.g).to_numpy()[:, 0],
    "Categorical": lambda d: pd.Categorical(d.g).codes,
    "unique": lambda d: np.unique(d.g, return_inverse=True)[1],
    "enumerate": lambda d: d.g.map({x: i for i, x in enumerate(d.g.unique())}),
    "qcut": lambda d: pd.qcut(d.x, 2, labels=False).to_numpy(),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_any_other_reduction_is_refused_if_it_has_changed(name):
    feature = AMBIGUOUS[name]
    close(predicted(feature, new=OLD.copy()), pp.trace(lambda d: 1.0 * feature(d))(KEY, OLD).output)
    with pytest.raises(pp.ModelError, match=r"(?s)over the rows.*test_statistics.py.*outside"):
        predicted(feature)


@pytest.mark.parametrize(
    "feature",
    [
        lambda d: d.x.cumsum(),
        lambda d: jnp.cumsum(jnp.asarray(d.x.values)),
        lambda d: d.x.diff().fillna(0),
        lambda d: d.groupby("g").x.shift().fillna(0),
    ],
)
def test_a_running_sum_or_a_lag_may_go_on(feature):
    longer = pd.concat([OLD, NEW], ignore_index=True)
    close(predicted(feature, new=longer), feature(longer))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_predictor_that_the_model_masks_keeps_its_centre(library):
    def model(d):
        x = np.ma.masked_invalid(d["x"])
        centred = pp.deterministic("f", pp.sample("x", dist.Normal(), obs=x) - x.mean())
        pp.sample("y", dist.Normal(centred), obs=np.zeros(len(d)))

    old, new = (library.DataFrame({"x": x}) for x in ([1.0, None, 5.0], [10.0, 20.0]))
    draws = draws_of(model, old, **{"x/missing": jnp.zeros(3)})
    close(pp.predict(model)(KEY, draws, new)["f"], [7, 17])


def test_a_centre_of_imputed_values_is_refused_on_other_data():
    def model(x):
        x = pp.sample("x", dist.Normal(), obs=np.ma.masked_invalid(x))
        pp.sample("y", dist.Normal(x - x.mean()), obs=np.zeros(3))

    old = np.array([1.0, np.nan, 5.0])
    draws = draws_of(model, old, **{"x/missing": 3 * jnp.ones(3)})
    close(pp.predict(model, expected=True)(KEY, draws, old)["y"], [-2, 0, 2])
    for changed, x in ((model, NEW_X), (pp.intervene(model, {"x": NEW_X}), old)):
        with pytest.raises(pp.ModelError, match=r"(?s)'mean' of .*site 'x'.*from the data"):
            pp.predict(changed)(KEY, draws, x)


def test_a_polars_rank_is_refused():
    with pytest.raises(pp.ModelError, match="'rank' of column 'x'"):
        predicted(lambda d: d.select(pl.col("x").rank())["x"], *map(pl.from_pandas, (OLD, NEW)))


@pytest.mark.parametrize(
    "codes",
    [lambda d: d.g.astype("category").cat.codes, lambda d: d.g.astype("category").values.codes],
)
def test_the_codes_of_categories_are_the_fits(codes):
    close(predicted(codes, new=NEW.assign(g=["c", "A", "b"])), [2, 3, 1])


@pytest.mark.parametrize("library", [pd, pl])
def test_a_table_has_its_columns_in_the_fits_order(library):
    old, new = (library.DataFrame(x.to_dict("list")) for x in (OLD[COLUMNS], NEW[["w", "x"]]))
    close(predicted(lambda d: d.to_numpy()[:, 0], old, new), NEW_X)


def by_year(d):
    first = d.i.min()
    level = pp.sample("level", dist.Normal(), sample_shape=d.i.max() - first + 1)
    pp.deterministic("f", level[d.i - first] + d.x / d.x.max())
    pp.deterministic("flagged", jnp.zeros((d.x > 15).sum()))


def test_a_size_follows_the_new_data_while_a_centre_stays():
    draws = draws_of(by_year, OLD, level=10.0 * jnp.arange(6))
    found = pp.predict(by_year, extend=["level"])(KEY, draws, NEW.assign(i=[7, 3, 4]))
    close(found["f"][1:], [30 + 10 / 17, 40 + 20 / 17])
    assert found["level"].shape == (8,) and found["flagged"].shape == (2,)


def test_a_latent_keeps_its_size_when_the_last_groups_have_no_rows():
    draws = draws_of(by_year, OLD, level=10.0 * jnp.arange(6))
    close(pp.predict(by_year)(KEY, draws, NEW[1:2])["f"], [30 + 10 / 17])


def test_a_total_that_is_only_tested_may_change():
    def feature(d):
        assert d.w.sum() > 0
        return d.x

    close(predicted(feature), NEW_X)


def line(d):
    mean = pp.sample("b", dist.Normal()) * (d.x - d.x.mean())
    pp.sample("y", dist.Normal(pp.deterministic("f", mean)), obs=d.w)


def test_every_function_that_is_given_the_draws_uses_the_fits():
    draw, expected = draws_of(line, OLD, b=1.0), NEW_X - X.mean()
    density = scipy.stats.norm.logpdf([1, *(NEW.w - expected)]).sum()
    close(pp.log_density(line)(draw, NEW), density)
    close(pp.trace(pp.substitute(line, draw))(KEY, NEW).deterministic["f"], expected)
    close(pp.trace(pp.condition(line, draw))(KEY, NEW).deterministic["f"], expected)
    close(pp.trace(pp.intervene(line, draw))(KEY, NEW).deterministic["f"], expected)
    close(pp.predict(pp.noncenter(line))(KEY, {**draw}, NEW)["f"], expected)
    close(jax.jit(lambda x: pp.predict(functools.partial(line, NEW))(KEY, x))(draw)["f"], expected)


def test_draws_with_no_record_use_the_data_that_they_are_given():
    close(pp.predict(line)(KEY, {"b": 1.0}, NEW)["f"], NEW_X - NEW_X.mean())


def test_a_numpyro_model_keeps_its_centre():
    def written(x):
        numpyro.deterministic("f", numpyro.sample("b", dist.Normal()) * standardised(x))

    model, expected = pp.from_numpyro(written), (NEW_X - X.mean()) / X.std()
    for old in (X, jnp.asarray(X)):
        draw = draws_of(model, old, b=1.0)
        close(pp.predict(model)(KEY, draw, NEW_X)["f"], expected)
        close(jax.jit(pp.predict(model, check=False))(KEY, draw, NEW_X)["f"], expected)


def test_a_centre_of_traced_data_is_not_taken_for_the_new_datas():
    model = with_feature(standardised)
    draws = jax.jit(lambda x: draws_of(model, x))(X)
    with pytest.raises(pp.ModelError, match="JAX was tracing"):
        pp.predict(model)(KEY, draws, NEW_X)


def test_a_model_frozen_on_other_data_is_refused():
    draws = draws_of(line, OLD)
    close(pp.predict(pp.freeze(line)(OLD))(KEY, draws)["f"][0], X - X.mean())
    with pytest.raises(pp.ModelError, match="frozen with its own 'mean' of column 'x'"):
        pp.predict(pp.freeze(line)(NEW))(KEY, draws)


def test_a_centre_is_found_in_an_edited_line_unless_that_is_unclear():
    def edited(table):
        return table["x"] - table["x"].mean()

    def with_another(d):
        square = (d.x**2).mean()
        return square + edited(d)

    draws = draws_of(line, OLD)
    close(pp.predict(with_feature(edited))(KEY, draws, NEW)["f"][0], NEW_X - X.mean())
    with pytest.raises(pp.ModelError, match="not clear which"):
        pp.predict(with_feature(with_another))(KEY, draws_of(with_feature(edited), OLD), NEW)


def test_statistics_by_position_in_a_loop_are_refused_if_the_loop_has_changed():
    def feature(d):
        return np.array([d.x.values[i : i + 2].mean() for i in range(len(d))])

    with pytest.raises(pp.ModelError, match="number of times"):
        predicted(feature)


def test_one_statistic_may_be_mentioned_any_number_of_times():
    close(predicted(lambda d: np.array([x - d.x.mean() for x in d.x])), NEW_X - X.mean())


def test_numpy_and_pandas_are_left_as_they_were():
    asarray = np.asarray
    predicted(BY_POPULATION_SD["asarray"])
    assert type(np) is type(pd) is type(functools) and np.asarray is asarray


@pytest.mark.slow
def test_a_fit_keeps_its_centre_and_a_new_fit_learns_its_own(tmp_path):
    def model(d):
        a, b = pp.sample("ab", dist.Normal(0, 50), sample_shape=2)
        pp.sample("y", dist.Normal(a + b * standardised(d.x), 0.01), obs=d.get("y"))

    def mean_at(samples, x):
        y = pp.predict(model, expected=True)(KEY, samples, pd.DataFrame({"x": x}))["y"]
        return y.reshape(-1, len(x)).mean(0)

    old, later = (pd.DataFrame({"x": x, "y": 2 * x}) for x in (X, X + 0.5))
    first = inference.mcmc(model)(KEY, old)
    first.save(tmp_path / "run")
    start = jax.tree.map(lambda x: x[0, 0], first.samples)
    second = inference.mcmc(model, init=start)(KEY, later)
    approximate = inference.laplace(model)(KEY, old).sample(KEY, 1000)
    for samples in (first.samples, inference.load(tmp_path / "run").samples, approximate):
        np.testing.assert_allclose(mean_at(samples, [10.0, 11, 12]), [20, 22, 24], atol=0.01)
        np.testing.assert_allclose(mean_at(samples, X + 1) - mean_at(samples, X), 2, atol=0.01)
    assert abs(second.samples["ab"][..., 0].mean() - 2 * later.x.mean()) < 0.01


def shifted(shift):
    def model(d):
        a = pp.sample("a", dist.Normal(), sample_shape=3)
        pp.sample("y", dist.Normal(shift(a, pp.sample("b", dist.Normal()), d)))

    return model


def centred(z):
    return z - z.mean()


@pytest.mark.parametrize(
    "shift",
    [
        lambda a, b, d: centred(b * d.x),
        lambda a, b, d: centred(pp.deterministic("u", a[d.g])),
        lambda a, b, d: b * d.x / jnp.std(b * d.x),
        lambda a, b, d: jax.jit(centred)(b * jnp.asarray(d.x)),
    ],
)
def test_a_centre_of_a_random_value_is_refused_on_other_rows(shift):
    model = shifted(shift)
    draws = draws_of(model, OLD, a=jnp.ones((1, 3)), b=jnp.ones(1))
    assert pp.predict(model)(KEY, draws, OLD)["y"].shape == (1, 6)
    for other in (NEW, pd.concat([OLD, NEW], ignore_index=True)):
        with pytest.raises(pp.ModelError, match=r"(?s)random value over the rows.*test_statistics"):
            pp.predict(model)(KEY, draws, other)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        (lambda a, b, d: centred(a)[d.g], [1, 0, 1]),
        (lambda a, b, d: b * centred(d.x), 2 * (NEW_X - X.mean())),
        (lambda a, b, d: (b * d.x).mean(), 40),
        (lambda a, b, d: (a[:2] * d[["x", "w"]].to_numpy()).mean(1), [17, 12, 11]),
    ],
)
def test_a_centre_that_shifts_no_new_rows_is_allowed(shift, expected):
    model = shifted(shift)
    draws = draws_of(model, OLD, a=jnp.array([[1.0, 2, 3]]), b=jnp.array([2.0]))
    y = pp.predict(model, num_samples=400)(KEY, draws, NEW)["y"]
    np.testing.assert_allclose(y.mean((0, 1)), expected, atol=0.2)  # Four standard errors.
