"""Draws are not matched by position to other rows, and do not hide a value that the user gave."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, MAX_Z, close, model_error, tolerated, z_independent

import probprim as pp
from probprim import inference
from probprim._util.labels import labelled

N = 1000
OLD = pd.DataFrame({"year": np.arange(2000.0, 2006), "g": list("bccbbb"), "y": 2.0 * np.arange(6)})
LATER = OLD.assign(year=OLD.year + 6)
FITTED = OLD.y.to_numpy() + 0.5


def as_fitted(model, data, **values):
    draws = {name: np.broadcast_to(x, (N, *np.shape(x))) for name, x in values.items()}
    return labelled(draws, pp.freeze(model)(data).labels)


def trend(draw):
    def model(d):
        lam = draw(pp.sample("b", dist.Normal(0, 5)), d.year - 2000)
        pp.sample("y", dist.Normal(lam, 0.1), obs=d.get("y"))

    return model


def row(b, t):
    return pp.sample("lam", dist.Normal(b * t, 1))


plain = trend(row)
TRENDS = {
    "plain": plain,
    "vmap": trend(lambda b, t: jax.vmap(row, (None, 0))(b, t.to_numpy())),
    "scan": trend(lambda b, t: jax.lax.map(lambda x: row(b, x), t.to_numpy())),
    "deterministic": trend(lambda b, t: row(b, pp.deterministic("t", t))),
    "multivariate": trend(
        lambda b, t: pp.sample("lam", dist.MultivariateNormal(b * t, jnp.eye(len(t))))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", TRENDS)
def test_a_latent_for_each_row_keeps_its_draws_only_for_the_fits_rows(way):
    model = TRENDS[way]
    samples, predict = as_fitted(model, OLD, b=2.0, lam=FITTED), pp.predict(model, expected=True)
    close(predict(KEY, samples, OLD[["year"]].astype(int))["y"][0], FITTED)
    for other in (OLD[::-1], LATER, LATER[:2], LATER[:1], pd.concat([LATER, OLD])):
        with model_error("'lam'", "leave it out of the samples", "by position"):
            predict(KEY, samples, other)
    rest = {name: draws for name, draws in samples.items() if name != "lam"}
    assert z_independent(predict(KEY, rest, LATER)["y"], 2 * np.arange(6, 12)) < MAX_Z
    held = predict(KEY, {**rest, "lam": samples["lam"]}, LATER)["y"]
    close(held[0], FITTED)
    extend = pp.predict(model, expected=True, extend="lam")
    longer = extend(KEY, samples, pd.concat([OLD, LATER], ignore_index=True))["y"]
    close(longer[0, :6], FITTED)
    assert z_independent(longer[:, 6:], 2 * np.arange(6, 12)) < MAX_Z
    with model_error("'lam'", "after the fit's"):
        extend(KEY, samples, pd.concat([LATER, OLD], ignore_index=True))


@pytest.mark.slow
def test_a_non_centred_latent_belongs_to_its_rows_too():
    model = pp.noncenter(plain, "lam")
    samples = as_fitted(model, OLD, b=2.0, lam=FITTED, **{"lam/raw": np.full(6, 0.5)})
    for now in (model, plain):
        close(pp.predict(now, expected=True)(KEY, samples, OLD)["y"][0], FITTED)
        with model_error("'lam'", "'lam/raw'"):
            pp.predict(now)(KEY, samples, LATER)


@pytest.mark.slow
def test_rows_are_known_by_their_groups_labels_and_not_by_their_codes():
    def model(d):
        a = pp.sample("a", dist.Normal(), sample_shape=d.g.nunique())
        pp.sample("y", dist.Normal(pp.sample("lam", dist.Normal(a[d.g])), 0.1), obs=d.get("y"))

    samples = as_fitted(model, OLD, a=np.zeros(2), lam=FITTED)
    more = pd.concat([OLD, OLD[:1].assign(g="a")], ignore_index=True)
    drawn = pp.predict(model, expected=True, extend=["a", "lam"])(KEY, samples, more)
    close(drawn["y"][0, :6], FITTED)
    with model_error("'lam'", "position"):
        pp.predict(model)(KEY, samples, OLD[::-1])


@pytest.mark.slow
def test_each_fit_has_its_own_rows_and_saves_them(tmp_path):
    for old, other in ((OLD, LATER), (LATER, OLD)):
        with tolerated("Pareto"):
            fit = inference.laplace(plain)(KEY, old)
        fit.save(path := tmp_path / str(old.year[0]))
        loaded = inference.load(path, like=pp.freeze(plain)(old))
        for samples in (fit.sample(KEY, 10), loaded.sample(KEY, 10)):
            close(pp.predict(plain, expected=True)(KEY, samples, old)["y"], samples["lam"])
            with model_error("'lam'", "position"):
                pp.predict(plain)(KEY, samples, other)


def test_too_many_draws_with_no_record_can_be_left_out():
    with model_error("'lam'", "leave 'lam' out of the samples"):
        pp.predict(plain)(KEY, {"b": 2.0, "lam": FITTED}, OLD[:2])


@pytest.mark.slow
@pytest.mark.parametrize("give", [pp.substitute, pp.condition])
def test_draws_do_not_hide_a_given_value(give):
    samples = as_fitted(plain, OLD, b=2.0)
    for draws in (samples, {"b": 2.0}):
        with model_error("'b'", give.__name__, "pp.intervene"):
            pp.predict(give(plain, {"b": 0.0}))(KEY, draws, OLD)
    with model_error("'s/b'", "pp.intervene"):
        pp.predict(pp.scope(give(plain, {"b": 0.0}), "s"))(KEY, {"s/b": 2.0}, OLD)
    drawn = pp.predict(pp.intervene(plain, {"b": 0.0}), expected=True)(KEY, samples, OLD)
    assert z_independent(drawn["y"], 0) < MAX_Z
