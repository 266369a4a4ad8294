import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import KEY, close, model_error

import probprim as pp
from probprim import inference

FRAME = pd.DataFrame(
    {"region": ["south", "east", "north", "south"], "sex": list("mffm"), "y": [20.0, 0, 10, 20]}
)
REGIONS = ("east", "north", "south")


def regions(d):
    effect = pp.sample("effect", dist.Normal(0, 30), sample_shape=3)
    pp.deterministic("double", 2 * effect)
    pp.sample("y", dist.Normal(effect[d["region"]], 0.1), obs=d["y"])


def labels_of(model, *args):
    return dict(pp.predict(model)(KEY, {}, *args).labels)


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.astype({"region": "category"}),
        FRAME.astype({"region": "string"}),
        FRAME.astype({"region": object}),
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).cast({"region": pl.Categorical}),
        pa.Table.from_pandas(FRAME),
        FRAME.to_xarray(),
        {"region": FRAME.region.to_numpy(str), "y": FRAME.y.to_numpy()},
    ],
)
def test_text_indexes_a_latent_and_labels_it(table):
    assert labels_of(regions, table) == {"effect": {-1: REGIONS}, "double": {-1: REGIONS}}
    at = {"effect": jnp.array([0.0, 10, 20])}
    clean = {"region": np.array([2, 0, 1, 2]), "y": FRAME.y.to_numpy()}
    close(pp.log_density(regions)(at, table), pp.log_density(regions)(at, clean))


@pytest.mark.parametrize("kind", ["category", str])
def test_columns_that_index_one_axis_share_its_labels(kind):
    def model(d):
        skill = pp.sample("skill", dist.Normal(), sample_shape=3)
        return skill[d.home] - skill[d.away]

    games = pd.DataFrame({"home": list("ABC"), "away": list("BCB")}).astype(kind)
    run = pp.trace(pp.substitute(model, {"skill": [0.0, 1, 2]}))(KEY, games)
    close(run.output, [-1, -1, 1])


def test_categories_keep_their_order_and_numbers_are_labels_too():
    ordered = FRAME.assign(region=pd.Categorical(FRAME.region, REGIONS[::-1]))
    assert labels_of(regions, ordered)["effect"] == {-1: REGIONS[::-1]}
    years = FRAME.assign(region=pd.Categorical([2021, 1999, 2005, 2021]))
    assert labels_of(regions, years)["effect"] == {-1: (1999, 2005, 2021)}
    days = FRAME.assign(region=pd.to_datetime(years.region.astype(str)))
    assert labels_of(regions, days)["effect"][-1][0].startswith("1999")


@pytest.mark.slow
def test_labels_reach_each_axis_through_arithmetic_plates_and_products():
    def model(d):
        cell = pp.sample("cell", dist.Normal(), sample_shape=(3, 2))
        raw = pp.plate("regions", lambda _: pp.sample("raw", dist.Normal()))(jnp.arange(3))
        pairs = pp.sample("pairs", dist.Normal(), sample_shape=(3, 5)) @ jnp.ones((5, 5))
        unrelated = pp.sample("unrelated", dist.Normal(), sample_shape=3)
        mean = cell[d.region, d.sex] + (1 + 2 * raw)[d.region] + pairs[d.region, 0]
        pp.sample("y", dist.Normal(mean + unrelated.sum()), obs=d.y)

    assert labels_of(model, FRAME) == {
        "cell": {-2: REGIONS, -1: ("f", "m")},
        "raw": {-1: REGIONS},
        "pairs": {-2: REGIONS},
    }


def test_a_row_of_a_plate_indexes_by_label():
    def model(d):
        effect = pp.sample("effect", dist.Normal(), sample_shape=3)
        return pp.plate("rows", lambda row: effect[row.region])(d)

    close(pp.trace(pp.substitute(model, {"effect": [0.0, 1, 2]}))(KEY, FRAME).output, [2, 0, 1, 2])
    assert labels_of(model, FRAME) == {"effect": {-1: REGIONS}}
    with model_error("'sex'", "always be false"):
        pp.trace(pp.plate("rows", lambda row: row.sex is None))(KEY, FRAME)


def test_what_cannot_be_labelled_is_refused():
    with model_error("a list is used as an index", "np.array"):
        pp.check(regions)(FRAME.to_dict("list"))
    with model_error("length 3", "'region'", "4 labels"):
        pp.check(regions)(FRAME.assign(region=list("abcd")))
    with model_error("'region'", "missing label at index 1"):
        pp.check(regions)(FRAME.assign(region=["a", None, "b", "c"]))
    with model_error("'region'", "not an array of numbers"):
        pp.check(lambda d: pp.sample("b", dist.Normal()) * d.region)(FRAME)


def test_a_summary_of_groups_in_another_order_is_not_paired_by_position():
    def model(d, sort):
        means = d.groupby("region", sort=sort).y.mean()
        effect = pp.sample("effect", dist.Normal(means, 1))
        pp.sample("y", dist.Normal(effect[d.region]), obs=d.y)

    for sort in (True, False):
        density = pp.log_density(model)({"effect": [0.0, 10, 20]}, FRAME, sort)
        close(density, -3.5 * np.log(2 * np.pi))


METHODS = {
    "mcmc": inference.mcmc(regions),
    "laplace": inference.laplace(regions),
    "smc": inference.smc(regions, num_particles=500),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_results_keep_the_labels(name, tmp_path):
    result = METHODS[name](KEY, FRAME)
    result.save(tmp_path / "run")
    like = functools.partial(regions, FRAME)
    loaded = [inference.load(tmp_path / "run", x) for x in [like, None][: 1 + (name != "laplace")]]
    for one in (result, *loaded):
        summary = one.summary("effect")
        assert list(summary) == [f"effect[{region}]" for region in REGIONS]
        assert summary["effect[south]"] == summary["effect[2]"]
        assert summary["effect[south]"]["mean"] == pytest.approx(20, abs=0.1)
        samples = one.sample(KEY, 5) if name == "laplace" else one.samples
        assert jax.tree.map(lambda x: x[:1], samples).labels["effect"] == {-1: REGIONS}
        if name != "smc":
            effect = one.to_arviz().posterior["effect"].sel(region="north")
            assert float(effect.mean()) == pytest.approx(10, abs=0.1)


def test_a_label_stays_text_in_html():
    hostile = FRAME.assign(region=["<b>", "a&b", "x", "<b>"])
    page = METHODS["laplace"](KEY, hostile).summary()._repr_html_()
    assert "effect[&lt;b&gt;]" in page and "<b>" not in page


@pytest.mark.slow
def test_parents_in_another_order_are_not_paired_by_position():
    def nested(d, order):
        parents = order(d.drop_duplicates("form").set_index("form").school)
        a = pp.sample("a", dist.Normal(jnp.array([100.0, 200, 300]), 1e-3))
        return pp.sample("b", dist.Normal(a[parents], 1e-3))[d.form]

    forms = pd.DataFrame({"school": list("abc"), "form": list("zyx")})
    for order in (lambda x: x.sort_index(), lambda x: x):
        close(pp.trace(nested)(KEY, forms, order).output, [100, 200, 300], 1e-3)


def test_other_labels_are_not_put_on_the_draws(tmp_path):
    (posterior := METHODS["mcmc"](KEY, FRAME)).save(tmp_path / "run")
    with model_error("'region'", "another order"):
        posterior.to_arviz(coords={"region": FRAME.region.unique()})
    renamed = FRAME.assign(region=FRAME.region + "ern")
    with model_error("data"):
        inference.load(tmp_path / "run", like=functools.partial(regions, renamed))
