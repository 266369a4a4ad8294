"""What a prediction keeps of its data and its draws, what it draws afresh, and expected values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, model_error, tolerated, z_independent
from scipy import stats

import probprim as pp
from probprim import inference
from probprim._util.labels import labelled

N = 2000


def as_fitted(model, args, **values):
    """Returns N copies of these values, with the record that a fit of the model would give them."""
    draws = {name: np.broadcast_to(x, (N, *np.shape(x))) for name, x in values.items()}
    return labelled(draws, pp.freeze(model)(*args).labels)


def line(observe):
    def model(x, y=None):
        b = pp.sample("b", dist.Normal(0, 5))
        pp.sample("y", dist.Normal(b * observe(dist.Normal(0, 2), x), 0.1), obs=y)

    return model


def with_masked_array(d, x):
    return pp.sample("x", d, obs=None if x is None else np.ma.masked_invalid(x))


def with_obs_mask(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 5))
    with numpyro.plate("rows", len(x)):
        x = numpyro.sample("x", dist.Normal(0, 2), obs=x, obs_mask=~np.isnan(x))
        numpyro.sample("y", dist.Normal(b * x, 0.1), obs=y)


IMPUTING = {
    "a masked array": line(with_masked_array),
    "mask=": line(lambda d, x: pp.sample("x", d, obs=x, mask=~np.isnan(x))),
    ".mask()": line(lambda d, x: pp.sample("x", d.expand(x.shape).mask(~np.isnan(x)), obs=x)),
    "vmap": line(lambda d, x: jax.vmap(lambda x, m: pp.sample("x", d, obs=x, mask=m))(x, x == x)),
    "NumPyro": pp.from_numpyro(with_obs_mask),
}
imputing = IMPUTING["a masked array"]
TRUE_X = np.linspace(-2, 3, 12)
X, Y = np.where(np.arange(12) == 10, np.nan, TRUE_X), 2 * TRUE_X


@pytest.fixture(scope="module")
def posterior():
    with tolerated(*TOO_SHORT):
        return inference.mcmc(imputing, num_warmup=200, num_samples=200)(KEY, X, Y)


@pytest.mark.slow
def test_an_imputed_predictor_stays_what_it_was(posterior, tmp_path):
    posterior.save(tmp_path / "run")
    for samples in (posterior.samples, inference.load(tmp_path / "run").samples):
        close(pp.predict(imputing)(KEY, samples, np.array([3.0]))["y"].mean(), 6.0, 0.005)
    drawn = posterior.to_arviz(predictive=KEY).posterior_predictive
    assert np.corrcoef(drawn["y"].mean(("chain", "draw")), Y)[0, 1] > 0.999
    assert drawn["y"].std(("chain", "draw")).max() < 0.2
    redrawn = pp.predict(imputing, given=[])(KEY, posterior.samples, X)
    assert redrawn["y"].std((0, 1)).min() > 3


@pytest.mark.slow
@pytest.mark.parametrize("way", IMPUTING)
def test_a_gap_has_the_fits_draws_only_in_the_fits_data(way):
    model, is_gap = IMPUTING[way], np.isnan(X)
    gaps = "x_unobserved" if way == "NumPyro" else "x/missing"
    samples = as_fitted(model, (X, Y), b=2.0, **{gaps: np.where(is_gap, TRUE_X, 0)})
    predict = pp.predict(model, expected=True)
    close(predict(KEY, samples, X)["y"][0], Y)
    with model_error("gaps where the fit had them", "fill the gaps", repr(gaps)):
        predict(KEY, samples, X + 1)
    site = "x_observed" if way == "NumPyro" else "x"
    shifted = {site: predict(KEY, samples, X)[site] + 1}
    shifted |= {gaps: samples[gaps] + 1} if way == "NumPyro" else {}
    close(predict(KEY, {**samples, **shifted}, X)["y"][0], Y + 2)
    rest = {name: draws for name, draws in samples.items() if name != gaps}
    for other, draws in [(X + 1, rest), *((x, samples) for x in (X[::-1], X[8:], np.append(X, 1)))]:
        drawn, is_gap = predict(KEY, draws, other), np.isnan(other)
        close(drawn["y"][0, ~is_gap], 2 * other[~is_gap])
        close(drawn["y"], 2 * drawn["x"])
        assert z_independent(drawn["x"][:, is_gap] ** 2, 4) < MAX_Z
        assert z_independent(drawn["x"][:, is_gap], TRUE_X[10]) > MAX_Z


@pytest.mark.slow
def test_traced_data_get_the_fits_draws_only_where_it_imputed():
    def model(x, is_seen):
        x = pp.sample("x", dist.LogNormal(), obs=x, mask=is_seen)
        pp.sample("y", dist.Normal(x), obs=np.zeros(3))

    x = np.array([2.0, 3.0, 4.0])
    values = pp.unconstrain(model)(x, x != 3).constrain(jnp.log(jnp.array([7.0])))
    samples = as_fitted(model, (x, x != 3), **values)
    drawn = jax.jit(lambda *data: pp.predict(model)(KEY, samples, *data))(x, x == 2)["x"]
    close(drawn[0, :2], [2.0, 7.0])
    assert z_independent(np.log(drawn[:, 2]) ** 2, 1) < MAX_Z


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: pp.scope(m, "s")], ids=["bare", "scope"])
def test_a_masked_array_with_no_gap_is_a_predictor_too(wrap):
    prefix = "s/" * (wrap(imputing) is not imputing)
    samples = as_fitted(wrap(imputing), (TRUE_X, Y), **{prefix + "b": 2.0})
    predict = pp.predict(wrap(imputing), expected=True)
    close(predict(KEY, samples, np.array([3.0]))[prefix + "y"][0], [6.0])
    with model_error(f"'{prefix}x'", "new data have none", "given=[]"):
        predict(KEY, samples, None)


@pytest.mark.slow
def test_draws_with_no_record_take_their_predictors_from_the_model():
    predict = pp.predict(imputing, expected=True)
    close(predict(KEY, {"b": 2.0}, np.array([3.0]), np.zeros(1))["y"], [6.0])
    close(predict(KEY, {"b": 2.0, "x/missing": np.zeros(12)}, np.array([3.0]))["y"], [6.0])
    # Draws of the site itself take the place of its data, and the prior draws everything.
    close(predict(KEY, {"b": 2.0, "x": np.array([1.0])}, np.array([3.0]))["y"], [2.0])
    prior = pp.predict(imputing, num_samples=N)(KEY, {}, X, Y)
    assert z_independent(prior["x"] ** 2, 4) < MAX_Z


def test_a_site_with_no_mask_is_kept_only_if_it_is_given():
    model = line(lambda d, x: pp.sample("x", d, obs=x))
    samples = as_fitted(model, (TRUE_X, Y), b=2.0)
    assert z_independent(pp.predict(model)(KEY, samples, TRUE_X)["x"] ** 2, 4) < MAX_Z
    close(pp.predict(model, expected=True, given="x")(KEY, samples, TRUE_X)["y"][0], Y)
    with model_error("'x'", "nan"):
        pp.predict(model, given="x")(KEY, samples, X)
    with model_error("given", "'xx'", "Did you mean 'x'"):
        pp.predict(model, given="xx")(KEY, samples, TRUE_X)
    with model_error("given=", "names"):
        pp.predict(model, given={"x": X})


@pytest.mark.slow
def test_an_autoregression_is_an_outcome_and_can_be_given():
    def model(y):
        step = lambda x, one: (pp.sample("y", dist.Normal(x + drift), obs=one),) * 2  # noqa: E731
        drift = pp.sample("drift", dist.Normal())
        pp.sample("z", dist.Normal(jax.lax.scan(step, 0.0, y)[1]), obs=np.zeros(3))

    y = np.ma.masked_invalid([5.0, 9.0, np.nan])
    samples = as_fitted(model, (y,), drift=1.0)
    assert z_independent(pp.predict(model)(KEY, samples, y)["y"], [1, 2, 3]) < MAX_Z
    forecast = pp.predict(model, given="y")(KEY, samples, y)["y"]
    close(forecast[0, :2], [5.0, 9.0])
    assert z_independent(forecast[:, 2], 10) < MAX_Z


def mediated(x, y=None, by_row=False):
    x = pp.sample("x", dist.Normal(), obs=x)
    a, b = pp.sample("a", dist.Normal(0, 5)), pp.sample("b", dist.Normal(0, 5))
    if by_row:
        m = jax.vmap(lambda x: pp.sample("m", dist.Normal(a * x, 0.5)))(x)
    else:
        m = pp.sample("m", dist.Normal(pp.deterministic("centre", a * x), 0.5))
    pp.sample("y", dist.Normal(b * m, 0.1), obs=y)


def effect_of_x(model, samples, *args, name="x", outcome="y"):
    def at(value):
        return pp.predict(pp.intervene(model, {name: value}), expected=True)(KEY, samples, *args)

    return jax.tree.map(jnp.subtract, at(1.0), at(0.0))[outcome]


MEDIATED = {
    "plain": mediated,
    "vmap": functools.partial(mediated, by_row=True),
    "non-centred": pp.noncenter(mediated, "m"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", MEDIATED)
def test_an_intervention_passes_through_latents(way):
    model, raw = MEDIATED[way], {"m/raw": np.ones(12)} if way == "non-centred" else {}
    samples = as_fitted(model, (TRUE_X, Y), a=1.8, b=1.6, m=TRUE_X, **raw)
    for x in (TRUE_X, TRUE_X[:5]):
        close(effect_of_x(model, samples, x), np.full((N, len(x)), 2.88), 1e-4)
    m = pp.predict(pp.intervene(model, {"x": 1.0}))(KEY, samples, TRUE_X)["m"]
    assert z_independent((m - 1.8) ** 2, 0.25) < MAX_Z
    unrecorded = {str(name): draws for name, draws in samples.items()}
    close(effect_of_x(model, unrecorded, TRUE_X), np.zeros((N, 12)))


@pytest.mark.slow
def test_a_real_fit_records_its_interventions_through_saving(tmp_path):
    fixed = pp.intervene(mediated, {"a": 2})
    with tolerated("Pareto"):
        fit = inference.laplace(fixed)(KEY, TRUE_X, Y)
    fit.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", like=functools.partial(fixed, TRUE_X, Y))
    for samples in (fit.sample(KEY, 10), loaded.sample(KEY, 10)):
        # The second has the same value in another type, and the third finds it in the samples.
        for same in (fixed, pp.intervene(mediated, {"a": np.float64(2)}), mediated):
            assert "m" not in pp.predict(same, given="x")(KEY, samples, TRUE_X)
        assert "m" in pp.predict(pp.intervene(mediated, {"a": 3}))(KEY, samples, TRUE_X)

    def traced(a):
        return pp.predict(pp.intervene(mediated, {"a": a}))(KEY, samples, TRUE_X)

    with model_error("'a'", "traced", "'m'"):
        jax.jit(traced)(2.0)


@pytest.mark.slow
def test_an_intervention_can_be_traced_and_scoped():
    samples = as_fitted(mediated, (TRUE_X, Y), a=1.8, b=1.6, m=TRUE_X)

    def at(x):
        model = pp.intervene(mediated, {"x": x})
        return pp.predict(model, expected=True)(KEY, samples, TRUE_X)["y"].mean()

    close(jax.jit(jax.vmap(jax.grad(at)))(jnp.arange(2.0)), [2.88, 2.88], 1e-3)
    scoped = {f"s/{name}": draws[0] for name, draws in samples.items()}
    scoped = as_fitted(pp.scope(mediated, "s"), (TRUE_X, Y), **scoped)
    assert "s/m" in pp.predict(pp.scope(pp.intervene(mediated, {"x": 1}), "s"))(KEY, scoped, TRUE_X)


def test_an_intervention_passes_through_a_predictor_and_keeps_the_draws_axes():
    def model(w, y):
        t = pp.sample("t", dist.Normal(), obs=np.zeros(12))
        pp.sample("y", dist.Normal(2 * with_masked_array(dist.Normal(3 * t), w)), obs=y)

    samples = as_fitted(model, (X, Y), **{"x/missing": np.ones(12)})
    close(effect_of_x(model, samples, X, Y, name="t"), np.full((N, 12), 6.0), 1e-4)


def grouped(d):
    mu, tau = pp.sample("mu", dist.Normal()), pp.sample("tau", dist.HalfNormal())
    a = pp.sample("a", dist.Normal(0, tau), sample_shape=d.g.nunique())
    pp.sample("y", dist.Poisson(jnp.exp(mu + a[d.g])), obs=d.get("y"))


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["abc", "cb", "z", "zyxwa"])
def test_zero_turns_an_effect_off_for_any_groups(labels):
    old = pd.DataFrame({"g": list("abc"), "y": [1, 2, 3]})
    samples = as_fitted(grouped, (old,), mu=1.0, tau=1.0, a=np.array([1.0, 2.0, 3.0]))
    population = pp.predict(pp.intervene(grouped, {"a": 0}), expected=True)
    drawn = population(KEY, samples, pd.DataFrame({"g": list(labels)}))
    close(drawn["y"], np.full((N, len(labels)), np.e))


def test_a_value_broadcasts_to_its_site_but_never_enlarges_it():
    def model():
        pp.sample("w", {"a": dist.Normal(), "b": dist.Normal(jnp.zeros(2))}, sample_shape=3)
        pp.sample("v", dist.Normal(), sample_shape=(3, 2))

    run = pp.trace(pp.intervene(model, {"w": 0, "v": [1.0, 2.0]}))(KEY).deterministic
    close(dict(run), {"w": {"a": np.zeros(3), "b": np.zeros((3, 2))}, "v": np.tile([1, 2], (3, 1))})
    with model_error("'v'", "(3,)", "(3, 2)"):
        pp.trace(pp.intervene(model, {"v": np.ones(3)}))(KEY)


def truncated_mean(base, low, high):
    counts = np.arange(low, high + 1)
    return np.average(counts, weights=base.pmf(counts))


MEANS = {
    "log-normal": (lambda: dist.LogNormal(1, 0.5), stats.lognorm(0.5, scale=np.e).mean()),
    "Bernoulli": (lambda: dist.Bernoulli(logits=1.0), 1 / (1 + np.exp(-1))),
    "zero-inflated": (lambda: dist.ZeroInflatedPoisson(0.25, 4.0), 3),
    "categorical": (lambda: dist.Categorical(jnp.array([0.2, 0.3, 0.5])), 1.3),
    "ordered": (
        lambda: dist.OrderedLogistic(0.5, jnp.array([-1.0, 1.0])),
        stats.logistic.sf([-1.5, 0.5]).sum(),
    ),
    "truncated normal": (
        lambda: dist.TruncatedNormal(1, 2, low=9),
        stats.truncnorm(4, np.inf, 1, 2).mean(),
    ),
    "truncated count": (
        lambda: pp.Truncated(dist.Poisson(2.0), low=1),
        truncated_mean(stats.poisson(2), 1, 99),
    ),
    "bounded count": (
        lambda: pp.Truncated(dist.Poisson(2.0), low=8, high=10),
        truncated_mean(stats.poisson(2), 8, 10),
    ),
    "censored": (lambda: dist.RightCensoredDistribution(dist.Exponential(0.5), True), 2),
    "affine": (
        lambda: dist.TransformedDistribution(
            dist.Beta(1, 3), dist.transforms.AffineTransform(1, 8)
        ),
        3,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEANS)
def test_an_expected_value_is_the_distributions_mean(name):
    family, mean = MEANS[name]
    model = lambda: pp.sample("y", family(), obs=jnp.ones(2, int))  # noqa: E731
    close(pp.predict(model, expected=True)(KEY, {})["y"], [mean, mean], 1e-4)


@pytest.mark.slow
def test_an_outcome_below_another_is_averaged_over_its_draws():
    def model(u=None, v=None):
        s = pp.sample("s", dist.LogNormal())
        z = pp.sample("z", dist.Normal(0, s))
        u = pp.sample("u", dist.Normal(z), obs=u)
        pp.sample("v", dist.Normal(u**2), obs=v)

    drawn = pp.predict(model, expected=True)(KEY, as_fitted(model, (0.0, 0.0), s=1.0))
    close(drawn["u"], drawn["z"])
    assert z_independent(drawn["z"] ** 2, 1) < MAX_Z
    assert z_independent(drawn["v"], 2) < MAX_Z < z_independent(drawn["v"], 1)


def test_a_mean_that_does_not_exist_or_is_not_known_is_refused():
    def model(d):
        pp.sample("y", d(), obs=1.0)

    for family in (dist.Cauchy, lambda: dist.StudentT(0.5)):
        with model_error("'y'", "no finite mean", "expected=True"):
            pp.predict(model, expected=True)(KEY, {}, family)
    with model_error("'y'", "FoldedDistribution", "closed form"):
        pp.predict(model, expected=True)(KEY, {}, lambda: dist.FoldedDistribution(dist.Normal()))


def normals(n):
    return pp.sample("a", dist.Normal(), sample_shape=n)


def in_a_plate(n):
    return jax.vmap(lambda _: pp.sample("a", dist.Normal()))(jnp.zeros(n))


def walk(n):
    return jax.lax.scan(lambda x, _: (pp.sample("a", dist.Normal(x)),) * 2, 0.0, length=n)[1]


def with_shares(a):
    pp.deterministic("share", jax.nn.softmax(a))
    return a


SHIFTING = {
    "a mean": lambda n, g: ((a := normals(n)) - a.mean())[g],
    "a mean after indexing": lambda n, g: (a := normals(n))[g] - jnp.sum(a) / n,
    "in a vmap": lambda n, g: ((a := in_a_plate(n)) - a.mean())[g],
    "a centred walk": lambda n, g: ((a := walk(n)) - a.mean())[g],
    "a centred running sum": lambda n, g: ((a := normals(n).cumsum()) - a.mean())[g],
    "a scale": lambda n, g: ((a := normals(n)) / a.std())[g],
    "a median": lambda n, g: ((a := normals(n)) - jnp.median(a))[g],
    "a softmax": lambda n, g: jax.nn.softmax(normals(n))[g],
    "a weighted mean": lambda n, g: ((a := normals(n)) - np.ones(n) @ a)[g],
    "a centring matrix": lambda n, g: ((np.eye(n) - 1 / n) @ normals(n))[g],
    "a sum to zero": lambda n, g: jnp.append(a := normals(n - 1), -a.sum())[g],
    "the last as reference": lambda n, g: ((a := normals(n)) - a[-1])[g],
    "a zero at the end": lambda n, g: jnp.append(normals(n - 1), 0.0)[g],
    "a sum from the end": lambda n, g: jax.lax.cumsum(normals(n), reverse=True)[g],
}
STAYING = {
    "the fitted groups' mean": lambda n, g: ((a := normals(n)) - a[:3].mean())[g],
    "a recorded share": lambda n, g: with_shares(normals(n))[g],
    "dummies": lambda n, g: jax.nn.one_hot(g, n) @ normals(n),
    "dummies by hand": lambda n, g: (jax.nn.one_hot(g, n) * normals(n)).sum(-1),
    "a Cholesky factor": lambda n, g: (jnp.linalg.cholesky(jnp.eye(n) + 0.5) @ normals(n))[g],
    "a triangle": lambda n, g: (np.tri(n) @ normals(n))[g],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind", [("a mean", "codes"), *((name, "labels") for name in SHIFTING | STAYING)]
)
def test_a_new_group_leaves_the_old_ones_as_they_were_or_is_refused(name, kind):
    def model(d):
        pp.sample("y", dist.Normal((SHIFTING | STAYING)[name](d.g.nunique(), d.g)), obs=d.y)

    old, new = (pd.DataFrame({"g": range(n), "y": 0.0}) for n in (3, 4))
    if kind == "labels":
        old, new = (d.assign(g=pd.Categorical(d.g.astype(str), ordered=True)) for d in (old, new))
    size = pp.graph(model)(old).sites["a"].shape
    samples = as_fitted(model, (old,), a=np.arange(1.0, 1 + size[0]))
    predict = pp.predict(model, extend="a", expected=True, check=False)
    if name in SHIFTING:
        with model_error("'a'", "would shift", "test_predict_roles.py"):
            predict(KEY, samples, new)
    else:
        close(predict(KEY, samples, new)["y"][:, :3], predict(KEY, samples, old)["y"])


def test_a_total_can_be_forecast():
    def model(n):
        pp.sample("total", dist.Normal(walk(n).sum(), 0.1))

    total = pp.predict(model, extend="a", num_samples=N)(KEY, {"a": [1.0, 2.0]}, 4)["total"]
    assert z_independent(total, 7) < MAX_Z
