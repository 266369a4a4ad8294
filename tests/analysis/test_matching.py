"""Every transformation matches the values that it is given with the data, by label."""

import functools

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
from probprim import inference
from probprim._util.labels import labels_of
from probprim.inference.sampling.starts import given_values

LEVELS = {"ash": 0.0, "elm": 10.0, "oak": 20.0}
tables = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])


def count(column):
    return len(set(column.to_list()))


def farms(d, size=None):
    level = pp.sample("level", dist.Normal(0, 30), sample_shape=size or count(d["farm"]))
    mean = pp.deterministic("mean", level[d["farm"]] + pp.sample("b", dist.Normal()))
    pp.sample("y", dist.Normal(mean), obs=d["y"])
    return mean


def rows(table, *names):
    return table({"farm": list(names), "y": [LEVELS.get(x, 0.0) for x in names]})


def draws_of(model, values, *args):
    """Returns these values with the record that a fit to these arguments would give them."""
    prior = pp.predict(model)(KEY, {}, *args)
    return {name: jnp.asarray(values[name]) for name in prior if name in values}


@functools.cache
def fitted():
    values = {"level": list(LEVELS.values()), "b": 0.0}
    return draws_of(farms, values, rows(pd.DataFrame, *LEVELS))


def from_density(values, d, size):
    terms = pp.log_density(farms, pointwise=True)(values, d, size)["y"]
    return np.asarray(d["y"]) + (terms - stats.norm.logpdf(0))


def from_target(values, d, size):
    target = pp.unconstrain(farms)(d, size)
    return target.trace(target.unconstrain(values)).output


def from_init(values, d, size):
    target = pp.unconstrain(farms)(d, size)
    start = jax.tree.map(lambda x: x[0], given_values(target, values, 2, KEY))
    return target.trace(target.unconstrain(start)).output


def from_handler(site, key, value):
    return site.obs if value is None else value, None


def around(transformation):
    return lambda values, *args: pp.trace(transformation(farms, values))(KEY, *args).output


MEANS = {
    "predict": lambda values, *args: pp.predict(farms)(KEY, values, *args)["mean"],
    "log_density": from_density,
    "substitute": around(pp.substitute),
    "condition": around(pp.condition),
    "intervene": around(pp.intervene),
    "interpret": lambda values, *args: pp.interpret(farms, from_handler)(None, values, *args)[0],
    "update": lambda v, *args: (
        pp.update(farms)(KEY, pp.trace(farms)(KEY, *args), v, *args)[0].output
    ),
    "unconstrain": from_target,
    "init": from_init,
}


@tables
@pytest.mark.parametrize("name", MEANS)
def test_draws_are_matched_with_some_of_their_groups(name, table):
    for size in (None, 3):
        close(MEANS[name](fitted(), rows(table, "oak", "elm", "oak"), size), [20, 10, 20])
    with model_error("'level'", "'yew'", "test_matching.py"):
        MEANS[name](fitted(), rows(table, "elm", "oak", "yew"), None)


@pytest.mark.parametrize("name", MEANS)
def test_a_value_goes_by_its_own_index(name):
    series = pd.Series(LEVELS)[::-1]
    d = rows(pd.DataFrame, "oak", "elm", "oak")
    for level in (series, xr.DataArray(series, dims="farm")):
        close(MEANS[name]({"level": level, "b": 0.0}, d, None), [20, 10, 20])
    close(MEANS[name]({**fitted(), "level": series}, d, 3), [20, 10, 20])


@pytest.mark.parametrize("name", MEANS)
def test_the_order_of_the_categories_does_not_matter(name):
    d = rows(pd.DataFrame, "oak", "elm", "ash")
    d = d.astype({"farm": pd.CategoricalDtype(["oak", "ash", "elm"])})
    close(MEANS[name](fitted(), d, None), [20, 10, 0])


def test_values_with_no_labels_go_by_position():
    d = rows(pd.DataFrame, "oak", "elm")
    close(MEANS["substitute"]({"level": [1.0, 2.0], "b": 0.0}, d, None), [2, 1])


@pytest.mark.slow
@tables
def test_a_dict_made_from_the_samples_keeps_their_labels(table):
    values = {"level": np.tile([0.0, 1, 2, 3], (2, 20, 1)), "b": np.ones((2, 20))}
    samples = pp.predict(farms)(KEY, {}, rows(table, *"abcd"))
    samples = samples | values
    samples = {k: v for k, v in samples.items() if k in values}
    edits = [{**samples, "b": np.zeros((2, 20))}, {k: v[:, ::10] for k, v in samples.items()}]
    for edited, b in zip(edits, (0, 1)):
        close(pp.predict(farms)(KEY, edited, rows(table, *"db"))["mean"][0, 0], [3 + b, 1 + b])
        with model_error("'e'", "extend"):
            pp.predict(farms)(KEY, edited, rows(table, *"bcde"))


def test_jit_and_grad_match_each_fit_by_its_own_labels():
    d = rows(pd.DataFrame, "oak", "elm")
    other = draws_of(farms, fitted(), rows(pd.DataFrame, "elm", "oak", "yew"))
    means = jax.jit(lambda values: MEANS["substitute"](values, d, None))
    close(means(fitted()), [20, 10])
    close(means(other), [10, 0])
    gradient = jax.grad(pp.log_density(farms))(fitted(), d)
    close(gradient["level"], [0, -10 / 900, -20 / 900])


def test_a_column_outside_a_transformed_model_indexes_its_value_by_label():
    def part():
        return pp.sample("level", dist.Normal(), sample_shape=3)

    def whole(d):
        return pp.substitute(part, {k: v for k, v in fitted().items() if k == "level"})()[d.farm]

    close(pp.trace(whole)(KEY, rows(pd.DataFrame, "oak", "elm")).output, [20, 10])
    with model_error("'level'", "one set of labels"):
        pp.trace(whole)(KEY, rows(pd.DataFrame, "oak", "yew"))


def test_an_intervention_and_the_samples_each_go_by_their_own_labels():
    forced = pp.intervene(farms, {"level": pd.Series({"oak": 1.0, "ash": 2.0, "elm": 3.0})})
    close(pp.predict(forced)(KEY, fitted(), rows(pd.DataFrame, "oak", "elm"))["mean"], [1, 3])


def test_a_trace_has_the_labels_of_its_data():
    old = pp.trace(pp.substitute(farms, fitted()))(KEY, rows(pd.DataFrame, *LEVELS))
    d = rows(pd.DataFrame, "oak", "elm")
    new, weight, _ = pp.update(farms)(KEY, old, {"b": 1.0}, d)
    close(new.output, [21, 11])
    close(weight, new.log_density - old.log_density)
    close(pp.log_density(farms)(new.values, d), new.log_density)


@tables
def test_entries_that_depend_on_each_other_are_not_matched_in_part(table):
    def centred(d):
        level = pp.sample("level", dist.Normal(), sample_shape=count(d["farm"]))
        return (level - level.mean())[d["farm"]]

    values = {k: v for k, v in fitted().items() if k == "level"}
    with model_error("'farm'", "lacks 'ash'"):
        pp.trace(pp.substitute(centred, values))(KEY, rows(table, "oak", "elm"))


PARENTS = {
    "a batch": lambda farm, years: pp.sample("cell", dist.Normal(farm, 1e-3), sample_shape=years),
    "expand": lambda farm, years: pp.sample(
        "cell", dist.Normal(farm, 1e-3).expand((years, len(farm))).to_event()
    ),
    "a vector": lambda farm, years: pp.sample(
        "cell", dist.MultivariateNormal(farm, 1e-6 * jnp.eye(len(farm))), sample_shape=years
    ),
    "vmap": lambda farm, years: jax.vmap(lambda _: pp.sample("cell", dist.Normal(farm, 1e-3)))(
        jnp.arange(years)
    ),
}


@pytest.mark.slow
@tables
@pytest.mark.parametrize("name", PARENTS)
def test_a_parent_that_is_broadcast_has_its_childs_labels(name, table):
    def model(d):
        farm = pp.sample("farm", dist.Normal(100, 1e-3), sample_shape=count(d["farm"]))
        pp.deterministic("mean", PARENTS[name](farm, count(d["year"]))[d["year"], d["farm"]])

    old = table({"farm": list(LEVELS), "year": ["y1", "y2", "y2"]})
    samples = draws_of(model, {"farm": list(LEVELS.values())}, old)
    new = table({"farm": ["elm", "oak", "yew"], "year": ["y3"] * 3})
    close(
        pp.predict(model, extend=["farm", "cell"])(KEY, samples, new)["mean"], [10, 20, 100], 1e-3
    )


def test_many_unseen_labels_are_compared_a_few_times_each(monkeypatch):
    comparisons = []

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    def codes(d):
        return pp.sample("b", dist.Normal()) * d.farm

    monkeypatch.setattr("probprim.data.columns.as_label", Counted)
    size = 500
    old, new = (rows(pd.DataFrame, *(f"{x}{i}" for i in range(size))) for x in "ab")
    for model, kind in [(farms, str), (codes, "category")]:
        samples = pp.trace(model)(KEY, old.astype({"farm": kind})).values
        with model_error("lack", f"{size - 10} more"):
            pp.predict(model)(KEY, samples, new.astype({"farm": kind}))
    assert len(comparisons) < 50 * size


@pytest.mark.slow
def test_a_fit_as_init_is_matched_by_label(tmp_path):
    d = rows(pd.DataFrame, *list(LEVELS) * 50)
    fit = inference.laplace(farms)(KEY, d)
    target = pp.unconstrain(farms)(rows(pd.DataFrame, "oak", "elm"))
    start = given_values(target, fit, 4, KEY)
    close(start["level"], fit.sample(KEY, 4)["level"][:, 1:])
    assert not labels_of(start)
    fit.save(tmp_path / "fit")
    with model_error("functools.partial(model, d)"):
        inference.load(tmp_path / "fit", like=lambda: farms(d))
