import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, model_error, tolerated, z_independent

import probprim as pp
from probprim import inference

N = 4000


def z_gaussian(draws, mean, covariance):
    """Tests the means and all the second moments of independent draws."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), (np.asarray(draws) - mean).T).T
    products = white[:, :, None] * white[:, None]
    return max(z_independent(white, 0), z_independent(products, np.eye(len(mean))))


def repeated(values):
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (N, *jnp.shape(x))), values)


def groups(d):
    mu, tau = pp.sample("mu", dist.Normal(10, 10)), pp.sample("tau", dist.LogNormal(2, 0.3))
    a = pp.sample("a", dist.Normal(mu, tau), sample_shape=d.g.nunique())
    pp.sample("y", dist.Normal(a[d.g], 0.1), obs=d.get("y"))


TRAINING = pd.DataFrame({"g": list("abc") * 4, "y": [0.0, 10, 20] * 4})


@pytest.fixture(scope="module")
def samples():
    return inference.mcmc(groups)(KEY, TRAINING).samples


@pytest.mark.slow
@pytest.mark.parametrize("kind", [str, "category"])
@pytest.mark.parametrize("labels", ["c", "ca", "bcab"])
def test_groups_are_matched_by_label(samples, labels, kind):
    new = pd.DataFrame({"g": list(labels)}).astype(kind)
    y = pp.predict(groups)(KEY, samples, new)["y"]
    close(y.mean((0, 1)), [10.0 * "abc".index(x) for x in labels], 0.02)


@pytest.mark.slow
def test_an_unseen_group_is_refused_or_drawn_from_its_population(samples):
    new = pd.DataFrame({"g": ["d", "c", "0"]})
    with model_error("'a'", "'d'", "extend"):
        pp.predict(groups)(KEY, samples, new)
    drawn = pp.predict(groups, extend="a")(KEY, samples, new)
    assert drawn.labels["a"] == {-1: ("0", "c", "d")}
    close(drawn["a"][..., 1], samples["a"][..., 2], 0)
    white = (drawn["a"][..., ::2] - samples["mu"][..., None]) / samples["tau"][..., None]
    assert z_gaussian(white.reshape(-1, 2), np.zeros(2), np.eye(2)) < MAX_Z
    assert z_gaussian(white.reshape(-1, 2) * 1.2, np.zeros(2), np.eye(2)) > MAX_Z
    close(drawn["y"][..., 0].mean(), drawn["a"][..., 2].mean(), 0.01)


def test_draws_that_have_lost_their_labels_are_not_matched_by_guess(samples):
    with model_error("'a'", "no labels", "the keys carry"):
        pp.predict(groups)(KEY, {str(x): y for x, y in samples.items()}, TRAINING[2:3])


@pytest.mark.slow
def test_the_data_are_checked():
    def coded(codes):
        pp.sample("y", dist.Normal(pp.sample("a", dist.Normal(), sample_shape=3)[codes]))

    for given, codes in [
        ({"a": np.ones((2, 3))}, [0, 3]),
        ({"a": np.ones(3)}, [99]),
        ({}, [1, 2, 3]),
    ]:
        with model_error("length 3 is indexed by"):
            pp.predict(coded)(KEY, given, codes)
    assert pp.predict(coded, check=False)(KEY, {}, [99])["y"].shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        lambda x: dist.Bernoulli(logits=x),
        lambda x: dist.Categorical(logits=jnp.stack([x, -x], -1)),
        lambda x: dist.Poisson(jnp.exp(x)),
        lambda x: dist.Bernoulli(jax.nn.sigmoid(x)),
    ],
)
def test_a_missing_predictor_is_refused(family):
    def model(x, y=None):
        pp.sample("y", family(pp.sample("b", dist.Normal()) * x), obs=y)

    with model_error("'y'", "nan at index 1"):
        pp.predict(model)(KEY, {"b": [1.0]}, [0.0, np.nan])
    # The observations are not used, so they may be unknown.
    assert pp.predict(model)(KEY, {"b": [1.0]}, [0.0, 1.0], [np.nan, np.nan])["y"].shape == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, ["mu", "tau", "a"]])
@pytest.mark.parametrize("model", [groups, pp.noncenter(groups)], ids=["centred", "non-centred"])
def test_the_users_names_are_honoured_after_a_non_centred_fit(model, keep):
    fit = inference.mcmc(pp.noncenter(groups), keep=keep, num_samples=200)
    with tolerated(*TOO_SHORT, "diverged", "tree depth"):
        samples = fit(KEY, TRAINING).samples
    y = pp.predict(model)(KEY, samples, TRAINING[:3])["y"]
    assert z_independent((y - samples["a"]).reshape(-1, 3) ** 2, 0.01) < MAX_Z
    drawn = pp.predict(model, extend=["a"])(KEY, samples, pd.DataFrame({"g": ["c", "d"]}))
    close(drawn["a"][..., 0], samples["a"][..., 2], 1e-4)


@pytest.mark.slow
def test_a_latent_whose_branch_was_not_taken_is_drawn_afresh():
    def model():
        k = pp.sample("k", dist.Bernoulli(0.5))
        e = jax.lax.cond(k, lambda: pp.sample("e", dist.LogNormal(np.log(10), 0.01)), lambda: 0.0)
        pp.sample("y", dist.Normal(e, 0.1))

    drawn = pp.predict(model, num_samples=N)(KEY, {})
    y = pp.predict(pp.intervene(model, {"k": 1}))(jax.random.key(1), {"e": drawn["e"]})["y"]
    assert z_independent(y, 10 * np.exp(0.01**2 / 2)) < MAX_Z


def autoregression(length):
    def step(x, _):
        return pp.sample("x", dist.Normal(0.8 * x, 0.5)), None

    jax.lax.scan(step, 0.0, length=length)


@pytest.mark.parametrize(
    "model, decay",
    [
        (autoregression, 0.8),
        (pp.noncenter(autoregression), 0.8),
        (lambda length: pp.sample("x", dist.GaussianRandomWalk(0.5, length)), 1.0),
    ],
    ids=["scan", "non-centred", "random walk"],
)
def test_a_forecast_goes_on_from_the_last_state(model, decay):
    past = jnp.array([1.0, -1.0, 3.0])
    with model_error("'x'", "extend=['x']"):
        pp.predict(model)(KEY, {"x": past}, 6)
    x = pp.predict(model, extend=["x"])(KEY, repeated({"x": past}), 6)["x"]
    close(x[:, :3], repeated(past))
    ahead = np.arange(1, 4)
    weights = 0.5 * np.tril(decay ** (ahead[:, None] - ahead))
    assert z_gaussian(x[:, 3:], 3 * decay**ahead, weights @ weights.T) < MAX_Z
    assert z_gaussian(x[:, 3:], np.zeros(3), weights @ weights.T) > MAX_Z


def covariance_at(x):
    return np.exp(-0.5 * (x[:, None] - x) ** 2) + 0.01 * np.eye(len(x))


def conditional(covariance, known, values):
    gain = np.linalg.solve(covariance[known][:, known], covariance[known][:, ~known]).T
    return gain @ values, covariance[~known][:, ~known] - gain @ covariance[known][:, ~known]


@pytest.mark.slow
def test_a_gaussian_process_at_new_points_has_its_conditional():
    def model(x):
        pp.sample("f", dist.MultivariateNormal(jnp.ones(len(x)), covariance_at(x)))

    x, f = np.array([0.0, 1.0, 2.5, 0.4, 3.0]), np.array([2.0, 0.5, -1.0])
    drawn = pp.predict(model, extend="f")(KEY, repeated({"f": f}), x)["f"]
    mean, covariance = conditional(covariance_at(x), np.arange(5) < 3, f - 1)
    close(drawn[0, :3], f)
    assert z_gaussian(drawn[:, 3:], 1 + mean, covariance) < MAX_Z
    assert z_gaussian(drawn[:, 3:], np.ones(2), covariance_at(x[3:])) > MAX_Z


@pytest.mark.slow
def test_a_new_label_among_correlated_ones_has_its_conditional():
    def model(d):
        places = d.groupby("site").x.first().to_numpy()
        f = pp.sample("f", dist.MultivariateNormal(0, covariance_at(places)))
        pp.deterministic("at_rows", f[d.site])

    new = pd.DataFrame({"site": list("cab"), "x": [1.0, 0.0, 0.3]})
    old = pp.predict(model)(KEY, {}, new[:2])
    given = jax.tree.map(lambda x: jnp.broadcast_to(x, (N, *x.shape)), old)
    drawn = pp.predict(model, extend="f")(KEY, given, new)["at_rows"]
    mean, covariance = conditional(covariance_at(new.x.values), np.arange(3) < 2, old["at_rows"])
    assert z_gaussian(drawn[:, 2:], mean, covariance) < MAX_Z
    with model_error("'f'", "lack some of their labels"):
        pp.predict(model, extend="f")(KEY, given, new[1:])


def test_what_cannot_be_extended_is_refused():
    def shares(n):
        pp.sample("p", dist.Dirichlet(jnp.ones(n)))

    with model_error("'p'", "Dirichlet", "conditional"):
        pp.predict(shares, extend="p")(KEY, {"p": [0.5, 0.5]}, 3)
    with model_error("'q'"):
        pp.predict(shares, extend="q")(KEY, {"p": [0.5, 0.5]}, 3)


def chained(steps):
    return jax.lax.scan(lambda x, step: (x + step,) * 2, 0.0, steps)[1]


def walk_of_sites(n):
    return jax.lax.scan(lambda x, _: (pp.sample("a", dist.Normal(x)),) * 2, 0.0, length=n)[1]


def normals(n):
    return pp.sample("a", dist.Normal(), sample_shape=n)


ENTANGLED = {
    "a scan of sites": walk_of_sites,
    "a scan of steps": lambda n: chained(normals(n)),
    "a running sum": lambda n: pp.sample("b", dist.Normal(), sample_shape=n) + normals(n).cumsum(),
    "a reference level": lambda n: jnp.append(0.0, normals(n - 1)),
    "a fixed entry": lambda n: normals(n).at[0].set(0),
    "a difference": lambda n: (a := normals(n)) - a[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTANGLED)
def test_entries_that_depend_on_each_other_must_keep_their_places(name):
    def model(d):
        pp.deterministic("mean", ENTANGLED[name](d.g.nunique())[d.g])

    def frame(labels):
        return pd.DataFrame({"g": pd.Categorical(list(labels), ordered=True)})

    fitted = pp.predict(model, num_samples=2)(KEY, {}, frame("bdf"))
    predict = pp.predict(model, extend=[x for x in "ab" if x in fitted])
    close(predict(KEY, fitted, frame("bdfg"))["mean"][:, :3], fitted["mean"])
    for labels in ("ghi", "df", "bcdf"):
        with model_error("column 'g'", "depend on each other", "pd.concat", "test_predict.py"):
            predict(KEY, fitted, frame(labels))


@pytest.mark.slow
def test_a_subset_of_centred_effects_is_refused_unless_their_number_is_fixed():
    def model(d, n=None):
        a = normals(n or d.g.nunique())
        pp.deterministic("mean", (a - a.mean())[d.g])

    fitted = pp.predict(model)(KEY, {}, TRAINING)
    with model_error("lacks 'a', 'b'"):
        pp.predict(model)(KEY, fitted, TRAINING[2:3])
    close(pp.predict(model)(KEY, fitted, TRAINING[2:3], 3)["mean"], fitted["mean"][2:3])


def test_numbers_that_were_labels_are_not_taken_as_positions():
    def model(g):
        pp.deterministic("mean", normals(3)[g])

    fitted = pp.predict(model)(KEY, {}, pd.Categorical([1, 2, 3]))
    with model_error("'a'", "labelled by the numbers", "category"):
        pp.predict(model)(KEY, fitted, [1, 2])


def test_a_nan_and_an_infinity_in_one_row_do_not_hide_each_other():
    def model(x, w, y):
        b = pp.sample("b", dist.Normal(), sample_shape=2)
        pp.sample("y", dist.Normal(b[0] * x + b[1] * w), obs=y)

    with model_error("'y'", "index 1"):
        pp.check(model)(np.array([0, np.nan]), np.array([0, np.inf]), np.zeros(2))
