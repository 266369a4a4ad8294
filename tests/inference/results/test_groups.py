"""The log likelihood of groups, and how their labels are matched to a site's rows."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, close, inference_warnings, model_error
from scipy import special, stats

import probprim as pp
from probprim import inference
from probprim.inference.results.inference_data import to_arviz

az = pytest.importorskip("arviz")
pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
CODES = rng.permutation(np.repeat(np.arange(4), [1, 3, 4, 6]))
D = pd.DataFrame({"g": np.array(list("abcd"))[CODES], "x": rng.normal(size=14)})
D["y"], D["count"], D["item"] = CODES + rng.normal(size=14), rng.poisson(2, 14), np.arange(14) % 2
D["room"] = 2 * CODES + D.item


def converted(model, *args, **options):
    """Returns draws from the prior, since any will do, and what ArviZ gets for them."""
    frozen = pp.freeze(model)(*args)
    run = jax.vmap(jax.vmap(pp.trace(frozen)))(jax.random.split(KEY, (1, 3)))
    data = to_arviz(frozen, run.values, run.active, {"lp": np.zeros((1, 3))}, **options)
    draws = [{name: np.asarray(x[0, i], float) for name, x in run.values.items()} for i in range(3)]
    return draws, data.log_likelihood


def jointly_normal(mean, covariance, y=D.y, is_seen=True):
    mean, y = np.broadcast_to(mean, 14), np.asarray(y)
    each = ((g == CODES) & is_seen for g in range(4))
    return [
        stats.multivariate_normal.logpdf(y[x], mean[x], covariance[x][:, x]) for x in each if any(x)
    ]


def hyperparameters():
    return pp.sample("m", dist.Normal()), pp.sample("tau", dist.LogNormal(0, 0.5))


def centred(d):
    a = pp.sample("a", dist.Normal(*hyperparameters()), sample_shape=4)
    pp.sample("y", dist.Normal(a[d["g"]], 0.7), obs=d["y"])


def non_centred(d):
    (m, tau), z = hyperparameters(), pp.sample("z", dist.Normal(), sample_shape=4)
    pp.sample("y", dist.Normal(pp.deterministic("a", m + tau * z)[d.g], 0.7), obs=d.y)


def with_dummies(d):
    a = pp.sample("a", dist.Normal(*hyperparameters()).expand([4]).to_event(1))
    pp.sample("y", dist.Normal(np.eye(4)[CODES] @ a, 0.7), obs=d.y)


def in_plate(d):
    m, tau = hyperparameters()
    a = jax.vmap(lambda _: pp.sample("a", dist.Normal(m, tau)))(jnp.arange(4))
    pp.plate("rows", lambda row: pp.sample("y", dist.Normal(a[row.g], 0.7), obs=row.y))(d)


def random_intercepts(draws):
    return [jointly_normal(x["m"], x["tau"] ** 2 + 0.49 * np.eye(14)) for x in draws]


@pytest.mark.parametrize(
    "model", [centred, non_centred, with_dummies, in_plate, pp.noncenter(centred, "a")]
)
def test_a_random_intercept_is_integrated_out(model):
    draws, found = converted(model, D, groups={"y": D.g})
    assert found["y"].dims == ("chain", "draw", "g") and list(found["g"]) == list("abcd")
    close(found["y"].values[0], np.array(random_intercepts(draws)), 1e-4)


def test_slopes_and_nested_effects_are_integrated_out_and_a_crossed_one_is_kept():
    scale = np.array([[1.0, 0.0], [0.5, 0.8]])
    is_seen = (np.arange(14) != 3) & (CODES != 0)

    def model(d):
        pair = pp.sample("pair", dist.MultivariateNormal(0.0, scale_tril=scale), sample_shape=4)
        school = pp.sample("school", dist.Normal(1.0, 2.0), sample_shape=4)
        room = pp.sample("room", dist.Normal(jnp.repeat(school, 2), 0.5))
        item = pp.sample("item", dist.StudentT(4), sample_shape=2)
        mean = pair[d.g, 0] + pair[d.g, 1] * d.x + room[d.room] + item[d.item]
        pp.sample("y", dist.Normal(mean, 0.7), obs=d.y, mask=is_seen)

    draws, found = converted(model, D.assign(x=D.x.where(is_seen)), groups={"y": D.g})
    design, room = np.c_[np.ones(14), D.x] @ scale, D.room.to_numpy()
    covariance = design @ design.T + 4 + 0.25 * (room[:, None] == room) + 0.49 * np.eye(14)
    exact = [jointly_normal(1 + x["item"][D.item], covariance, is_seen=is_seen) for x in draws]
    assert list(found["g"]) == list("bcd")
    close(found["y"].values[0], np.array(exact), 1e-4)


def test_a_group_is_scored_given_its_other_outcome():
    def model(d):
        a = pp.sample("a", dist.Normal(), sample_shape=4)
        pp.sample("pilot", dist.Normal(a), obs=np.arange(4.0))
        pp.sample("y", dist.Normal(a[d.g], 0.7), obs=d.y)

    _, found = converted(model, D, groups={"y": D.g})
    close(found["y"].values[0, 0], jointly_normal(CODES / 2, 0.5 + 0.49 * np.eye(14)), 1e-4)
    assert found["pilot"].shape == (1, 3, 4)


def test_a_gamma_rate_is_integrated_out():
    def model(d):
        rate = pp.sample("rate", dist.Gamma(3.0, 2.0), sample_shape=4)
        pp.sample("y", dist.Poisson(rate[d.g]), obs=d["count"])

    def exact(y):
        total = special.gammaln(3 + y.sum()) - (3 + y.sum()) * np.log(2 + len(y))
        return total + 3 * np.log(2) - special.gammaln(3) - special.gammaln(y + 1).sum()

    _, found = converted(model, D, groups={"y": D.g})
    close(found["y"].values[0, 0], [exact(D["count"][g == CODES]) for g in range(4)], 1e-4)


def test_a_state_is_summed_out_and_a_model_with_no_own_latents_adds_its_rows_up():
    seen = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0]])

    def model():
        p, z = pp.sample("p", dist.Beta(2, 2)), pp.sample("z", dist.Bernoulli(0.6), sample_shape=3)
        pp.sample("y", dist.Bernoulli(z[:, None] * p), obs=seen)
        pp.sample("test", dist.Bernoulli(p), obs=np.array([1, 0, 1]))

    draws, found = converted(model, groups={"y": ["u", "v", "w"], "test": [1, 0, 1]})
    p = draws[0]["p"]
    exact = 0.6 * stats.bernoulli.pmf(seen, p).prod(1) + 0.4 * (seen.sum(1) == 0)
    close(found["y"].values[0, 0], np.log(exact))
    close(found["test"].values[0, 0], [np.log(1 - p), 2 * np.log(p)])
    assert found["y"].dims[-1] == "y_group"


def logistic(d):
    a = pp.sample("a", dist.Normal(), sample_shape=4)
    pp.sample("y", dist.Bernoulli(logits=a[d.g]), obs=d.item)


def random_walk(d):
    a = pp.sample("a", dist.GaussianRandomWalk(1.0, 4))
    pp.sample("y", dist.Normal(a[d.g]), obs=d.y)


def non_centred_walk(d):
    a = pp.sample("a", dist.Normal(), sample_shape=4)
    pp.sample("y", dist.Normal(jnp.cumsum(a)[d.g]), obs=d.y)


def unbounded(d):
    a = pp.sample("a", dist.Poisson(20.0), sample_shape=4)
    pp.sample("y", dist.Binomial(a[d.g], 0.1), obs=d["count"])


@pytest.mark.parametrize("model", [logistic, random_walk, non_centred_walk, unbounded])
def test_own_latents_that_cannot_be_taken_out_point_to_cross_validation(model):
    with model_error("'a'", "'y'", "cross_validate", 'pp.sample("a"'):
        converted(model, D, groups={"y": D.g})


def test_a_count_that_keeps_its_draws_is_a_warning():
    with inference_warnings() as seen:
        converted(unbounded, D)
    assert len(seen) == 1 and "'a'" in seen[0] and "cross_validate" in seen[0]


def by_position(d):
    a = pp.sample("a", dist.Normal(*hyperparameters()), sample_shape=4)
    pp.sample("y", dist.Normal(a[d.g], 0.7), obs=jnp.asarray(d.y.values * 2) / 2)


POLARS = pl.DataFrame({"g": D.g.tolist(), "x": D.x.tolist(), "y": D.y.tolist()})
LONGER = pd.concat([D.assign(y=np.nan).iloc[:2], D], ignore_index=True)
REORDERED = {
    "shuffled labels": (centred, D, D.g.sample(frac=1, random_state=0)),
    "sorted": (lambda d: centred(d.sort_values("x")), D, D.g),
    "sorted, with other labels": (lambda d: centred(d.sort_values("x")), D, D.g.str.upper()),
    "sorted, with an array": (lambda d: centred(d.sort_values("x")), D, D.g.to_numpy()),
    "renumbered": (lambda d: centred(d.sort_values("x", ignore_index=True)), D, D.g),
    "sorted by index": (lambda d: centred(d.sort_index()), D[::-1], D.g[::-1].str.upper()),
    "computed": (lambda d: by_position(d.sort_values("x")), D, D.g),
    "filtered": (lambda d: centred(d.dropna()), LONGER, LONGER.g.str.upper()),
    "in a plate": (lambda d: in_plate(d.sort_values("x")), D, D.g),
    "polars": (lambda d: centred(d.sort("x")), POLARS, POLARS["g"]),
}


@pytest.mark.parametrize("case", REORDERED)
def test_groups_follow_the_sites_rows(case):
    model, d, groups = REORDERED[case]
    draws, found = converted(model, d, groups={"y": groups})
    close(found["y"].values[0], np.array(random_intercepts(draws)), 1e-4)


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"groups": D.g}, "groups={'y': d.g}"),
        ({"groups": {"a": D.g}}, "Choose from: y"),
        ({"groups": {"y": D.g}, "log_likelihood": False}, "leaves out"),
        ({"groups": {"y": [1, 2]}}, "(14,)"),
        ({"groups": {"y": D.g.where(D.index != 5)}}, "index 5"),
        ({"groups": {"y": D.g.set_axis(D.index + 1)}}, "the row 0"),
        ({"groups": {"y": ["all"] * 14}}, "only one"),
    ],
)
def test_bad_groups_get_a_plain_message(options, fragment):
    with model_error(fragment):
        converted(centred, D, **options)


@pytest.mark.parametrize("groups", [D.g.str.upper(), CODES])
def test_groups_that_cannot_follow_the_rows_are_refused(groups):
    with model_error("reorders", "'y'"):
        converted(lambda d: centred(d.sort_values("x", ignore_index=True)), D, groups={"y": groups})


def test_rows_that_jax_has_reordered_are_refused():
    def model(d):
        order = np.argsort(D.x.to_numpy())
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=jnp.asarray(d.y)[order])

    with model_error("reorders", "'y'"):
        converted(model, D, groups={"y": D.g})


def test_loo_by_group_is_that_of_refitting():
    def model(d):
        a = pp.sample("a", dist.Normal(pp.sample("m", dist.Normal())), sample_shape=4)
        pp.sample("y", dist.Normal(a[d.g]), obs=d.y)

    covariance, y = 1 + (CODES[:, None] == CODES) + np.eye(14), D.y.to_numpy()

    def log_density(x):
        return stats.multivariate_normal.logpdf(y[x], cov=covariance[x][:, x])

    exact = sum(log_density(CODES >= 0) - log_density(g != CODES) for g in range(4))
    found = az.loo(inference.laplace(model)(KEY, D).to_arviz(groups={"y": D.g}))
    assert (found.elpd_loo if az.__version__ < "1" else found.elpd) == pytest.approx(
        exact, abs=0.15
    )
