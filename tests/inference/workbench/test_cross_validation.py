import dataclasses

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, close, compilations, model_error
from scipy import stats

import probprim as pp
from probprim import inference

rng = np.random.default_rng(0)
CODES = np.arange(12) % 4
FRAME = pd.DataFrame({"g": np.array(list("abcd"))[CODES], "y": CODES - 1.5 + rng.normal(size=12)})
COVARIANCE = 1 + (CODES[:, None] == CODES) + np.eye(12)


def by_group(d):
    a = pp.sample("a", dist.Normal(pp.sample("m", dist.Normal())), sample_shape=d.g.nunique())
    pp.sample("y", dist.Normal(a[d.g]), obs=d.y)


def pooled(d):
    pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=d.y)


def z_worst(report, folds):
    """Against the exact density of each row given the other folds, with 1,000 effective draws."""
    y, worst = FRAME.y.to_numpy(), 0
    for i, fold in enumerate(folds):
        seen = folds != fold
        gain = np.linalg.solve(COVARIANCE[seen][:, seen], COVARIANCE[seen, i])
        mean, variance = gain @ y[seen], COVARIANCE[i, i] - gain @ COVARIANCE[seen, i]
        exact = stats.norm.pdf(y[i], mean, variance**0.5)
        square = stats.norm.pdf(y[i], mean, (variance - 0.5) ** 0.5) / (2 * np.pi**0.5)
        error = ((square - exact**2) / 1000) ** 0.5
        worst = max(worst, abs(np.exp(report.pointwise[i]) - exact) / error)
    return worst


@pytest.fixture(scope="module")
def report():
    return inference.cross_validate(by_group, "y", folds=3)(KEY, FRAME)


@pytest.mark.slow
def test_held_out_densities_are_exact(report):
    assert np.bincount(report.folds).tolist() == [4, 4, 4]
    assert z_worst(report, report.folds) < 4.5 < z_worst(report, CODES)
    assert report.elpd == pytest.approx(report.pointwise.sum())


@pytest.mark.slow
def test_whole_groups_are_held_out_and_more_folds_compile_nothing(report):
    with compilations() as names:
        by_groups = inference.cross_validate(by_group, "y", groups=FRAME.g)(KEY, FRAME)
    assert names == []
    assert len(set(zip(by_groups.folds, CODES))) == len(set(by_groups.folds)) == 4
    assert z_worst(by_groups, CODES) < 4.5 < z_worst(by_groups, report.folds)


@pytest.mark.slow
def test_arviz_compares_the_reports(report):
    other = inference.cross_validate(pooled, "y", folds=3, algorithm=inference.laplace)(KEY, FRAME)
    assert (other.folds == report.folds).all()
    table = az.compare({"groups": report.to_arviz(), "pooled": other.to_arviz()})
    assert list(table.index) == ["groups", "pooled"]
    assert abs(table.elpd_diff["pooled"]) == pytest.approx(report.elpd - other.elpd, rel=0.1)


@pytest.mark.slow
def test_a_row_that_is_missing_is_in_no_fold():
    def model(y):
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)

    y = np.ma.masked_invalid([0.0, np.nan, 1.0])
    result = inference.cross_validate(model, "y", algorithm=inference.laplace)(KEY, y)
    assert result.folds[1] == -1 and np.isnan(result.pointwise[1])
    assert result.elpd == pytest.approx(stats.norm.logpdf([-0.5, 1], 0, 1.5**0.5).sum(), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [FRAME.g, FRAME.g.str.upper()[::-1]])
def test_groups_follow_the_rows_of_a_model_that_sorts_its_table(groups):
    run = inference.cross_validate(lambda d: by_group(d.sort_values("y")), "y", groups=groups)
    found, places = run(KEY, FRAME), FRAME.y.rank().astype(int) - 1
    assert len(set(zip(found.folds[places], CODES))) == len(set(found.folds)) == 4
    assert z_worst(dataclasses.replace(found, pointwise=found.pointwise[places]), CODES) < 4.5


@pytest.mark.slow
def test_no_row_is_scored_given_siblings_that_were_held_out_with_it():
    seen = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0]])

    def occupancy():
        z = pp.sample("z", dist.Bernoulli(0.6), sample_shape=3)
        pp.sample("y", dist.Bernoulli(z[:, None] * 0.4), obs=seen)

    def ones(model):
        return lambda key: {"z": np.ones((100, 3), int)}

    found = inference.cross_validate(occupancy, "y", groups=[0, 1, 2], algorithm=ones)(KEY)
    close(found.pointwise, stats.bernoulli.logpmf(seen, 0.24))


@pytest.mark.slow
def test_each_fit_is_scored_with_the_parameters_that_it_learnt():
    y = np.random.default_rng(1).normal(1, 4, 60)

    @pp.from_numpyro
    def model(y):
        noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 100)), noise), obs=y)

    found = inference.cross_validate(model, "y", folds=2, algorithm=inference.vi)(KEY, y)
    for fold in (0, 1):
        seen, hidden = y[found.folds != fold], y[found.folds == fold]
        exact = stats.norm.logpdf(hidden, seen.mean(), seen.std(ddof=1) * (1 + 1 / 30) ** 0.5)
        assert found.pointwise[found.folds == fold].sum() == pytest.approx(exact.sum(), abs=0.5)
    fit = inference.vi(model)(KEY, y)
    draw = jax.tree.map(lambda x: x[0], fit.sample(KEY, 1))
    exact = stats.norm.logpdf(y, draw["m"], fit.model_params["noise"]).sum()
    close(pp.log_density(model)(draw, y), exact + stats.norm.logpdf(draw["m"], 0, 100))


def test_bad_options_are_named():
    with model_error("'a'", "observed site"):
        inference.cross_validate(by_group, "a")(KEY, FRAME)
    with model_error("groups", "no label for the row 0"):
        inference.cross_validate(by_group, "y", groups=FRAME.g[1:])(KEY, FRAME)
    with model_error("folds"):
        inference.cross_validate(by_group, "y", folds=1)
    with model_error("groups", "(3,)", "(12,)"):
        inference.cross_validate(by_group, "y", groups=[1, 2, 3])(KEY, FRAME)
