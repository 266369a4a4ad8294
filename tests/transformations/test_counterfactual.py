import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent, z_of_ranks
from jax import lax
from scipy import stats

import probprim as pp
from probprim._util.labels import labelled

MANY = {"unused": np.zeros(4000)}


def linear(x, y):
    slope = pp.sample("slope", dist.Normal())
    middle = pp.sample("middle", dist.Normal(2 * pp.sample("x", dist.Normal(), obs=x), 0.5))
    pp.sample("y", dist.Normal(slope * middle, 0.1), obs=y)


def test_a_linear_model_has_its_exact_answer_even_far_in_a_tail():
    x, y = np.array([0.0, 1.0]), np.array([1.0, 9.0])
    draws = {"slope": np.array([[1.0, 3.0]]), "middle": np.array([[[0.2, 2.0], [-1.0, 2.5]]])}
    imagine = pp.counterfactual(linear, pp.intervene(linear, {"x": 4.0}))
    would = imagine(KEY, draws, x, y)
    close(would["middle"], draws["middle"] + 2 * (4 - x), 1e-4)
    close(would["y"], y + draws["slope"][..., None] * 2 * (4 - x), 1e-4)
    assert would.summary()["slope"]["mean"] == 2


def one_site(d, y):
    pp.sample("unused", dist.Normal())
    pp.sample("y", d, obs=y)


def would_be(before, after, y, draws=MANY):
    models = (functools.partial(one_site, d) for d in (before, after))
    return pp.counterfactual(*models)(KEY, draws, y)["y"]


SPELLINGS = {
    "gamma": (dist.Gamma(0.5, 0.5), dist.Chi2(1.0), [1e-6, 0.7, 40.0]),
    "flags": (dist.Bernoulli(0.25), dist.Bernoulli(logits=-np.log(3)), [0, 1, 0]),
    "counts": (dist.Poisson(4.0), dist.Poisson(4 + 1e-6), [0, 4, 30]),
    "classes": (dist.Categorical(jnp.ones(4) / 4), dist.Categorical(logits=jnp.zeros(4)), [3, 0]),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.slow) for x in SPELLINGS])
def test_with_no_change_the_data_come_back_however_the_model_is_spelt(name):
    before, after, y = SPELLINGS[name]
    few, y = {"unused": np.zeros(50)}, np.array(y)
    np.testing.assert_array_equal(would_be(before, before, y, few)[7], y.astype("f"))
    np.testing.assert_allclose(would_be(before, after, y, few), np.tile(y, (50, 1)), 1e-3)


@pytest.mark.slow
def test_a_continuous_site_keeps_its_quantile_and_has_its_derivative():
    def moved(rate):
        return would_be(dist.Gamma(2.0), dist.Gamma(5.0, rate), 0.7, {"unused": 0.0})

    truth = stats.gamma(5).ppf(stats.gamma(2).cdf(0.7))
    close(jax.jit(jax.value_and_grad(moved))(2.0), (truth / 2, -truth / 4), 1e-3)


def test_a_flag_is_drawn_within_its_step():
    found = would_be(dist.Bernoulli(0.2), dist.Bernoulli(0.6), np.array([0, 1]))
    assert found[:, 1].all()
    assert z_independent(found[:, 0], 0.5) < MAX_Z < z_independent(found[:, 0], 0.6)


@pytest.mark.slow
def test_data_from_the_model_become_data_from_the_changed_one():
    y, one = stats.poisson(3).rvs(4000, random_state=0), {"unused": 0.0}
    assert (
        z_of_ranks(would_be(dist.Poisson(3.0), dist.Poisson(7.0), y, one), stats.poisson(7)) < MAX_Z
    )
    before, after = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])
    y = np.random.default_rng(0).choice(3, 4000, p=before)
    found = would_be(dist.Categorical(before), dist.Categorical(after), y, one)
    assert z_independent(np.eye(3)[found], after) < MAX_Z
    # With Gumbel noise, no draw moves to a class that has gained less than its own.
    assert (found[y == 2] == 2).all() and (found[y == 1] != 0).all()


@pytest.mark.slow
def test_a_gaussian_vector_keeps_its_standardised_noise():
    lower, y = np.array([[1.0, 0.0], [0.5, 2.0]]), np.array([1.0, -2.0])
    before, after = (
        dist.MultivariateNormal(x, scale_tril=y) for x, y in ((0, lower), (1, 3 * lower))
    )
    close(would_be(before, after, y, {"unused": 0.0}), 1 + 3 * y, 1e-4)


@pytest.mark.slow
def test_noise_is_kept_through_a_scan_and_drawn_afresh_where_there_was_none():
    def model(push, y):
        step = lambda x, y: (pp.sample("y", dist.Normal(x + push), obs=y), None)  # noqa: E731
        lax.scan(step, 0.0, y)
        lax.cond(push > 0, lambda: pp.sample("new", dist.Normal(5.0), obs=0.0), lambda: 0.0)
        pp.sample("hidden", dist.Normal(push), obs=np.ma.array([0.5, 0.0], mask=[0, 1]))
        pp.sample("unused", dist.Normal())

    y = np.array([0.3, -0.2, 0.4])
    would = pp.counterfactual(functools.partial(model, 0.0), functools.partial(model, 1.0))(
        KEY, MANY, y
    )
    close(would["y"][0], y + np.arange(1, 4), 1e-4)
    close(would["hidden"][:, 0], np.full(4000, 1.5), 1e-4)
    assert z_of_ranks(would["new"], stats.norm(5)) < MAX_Z
    assert z_of_ranks(would["hidden"][:, 1], stats.norm(1)) < MAX_Z


def test_what_has_no_noise_is_refused_with_its_line():
    simplex = dist.Dirichlet(jnp.ones(2))
    with model_error("'y'", "Dirichlet", "test_counterfactual.py"):
        would_be(simplex, simplex, np.array([0.4, 0.6]))
    with model_error("'slope'", "no draws"):
        pp.counterfactual(linear, linear)(KEY, {"middle": 0.0}, 0.0, 0.0)
    with model_error("'extra'", "no random site"):
        pp.counterfactual(lambda: None, lambda: pp.sample("extra", dist.Normal()))(KEY, {})


def test_a_change_of_zero_has_its_derivative():
    def model(dose, y):
        pp.sample("y", dist.Normal(3 * dose), obs=y)

    def would(change):
        return pp.counterfactual(model, lambda d, y: model(d + change, y))(KEY, {}, 1.0, 2.0)["y"]

    close(jax.value_and_grad(would)(0.0), (2.0, 3.0))


def test_ordered_classes_keep_their_place_on_the_latent_scale():
    def model(shift, y):
        pp.sample("y", dist.OrderedLogistic(shift, jnp.array([-1.0, 0.0, 1.0])), obs=y)

    y = np.tile([1, 2, 3], 100)
    would = pp.counterfactual(model, lambda x, y: model(x + 1, y))(KEY, {}, 0.0, y)["y"]
    assert (would == np.minimum(y + 1, 3)).all()


@pytest.mark.slow
def test_a_zero_inflated_count_becomes_a_draw_of_the_changed_one():
    def model(rate, y):
        pp.sample("y", dist.ZeroInflatedPoisson(0.3, rate), obs=y)

    y = dist.ZeroInflatedPoisson(0.3, 2.0).sample(jax.random.key(5), (4000,))
    would = pp.counterfactual(model, lambda x, y: model(2 * x, y))(KEY, {}, 2.0, y)["y"]
    assert (would >= y).all() and z_independent(would, 0.7 * 4) < MAX_Z


def arms(d):
    effect = pp.sample("effect", dist.Normal(), sample_shape=3)
    pp.sample("y", dist.Normal(effect[d.arm]), obs=d.y)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_changed_column_keeps_the_labels_of_the_actual_one(has_record):
    d = pd.DataFrame({"arm": list("abc"), "y": [0.5, 4.0, 9.0]})
    draws = {"effect": jnp.array([0.0, 4.0, 9.0])}
    draws = labelled(draws, pp.freeze(arms)(d).labels) if has_record else draws

    def imagined(arm):
        return pp.counterfactual(arms, lambda d: arms(d.assign(arm=list(arm))))(KEY, draws, d)["y"]

    np.testing.assert_allclose(imagined("ccc"), [9.5, 9, 9], atol=1e-4)
    np.testing.assert_allclose(imagined("cbb"), [9.5, 4, 4], atol=1e-4)
    for arm in ("zbc", "zzz"):
        with pytest.raises(pp.ModelError, match="'z'"):
            imagined(arm)
