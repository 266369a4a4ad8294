import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent, z_normal
from jax import lax
from scipy import stats

import probprim as pp
from probprim import inference

SEEN = np.array([True, False, True])


def hidden(values):
    return np.ma.array(values, mask=~SEEN)


def mean_of(observe):
    return lambda y: observe(dist.Normal(pp.sample("m", dist.Normal())), y)


def plain(d, y):
    return pp.sample("y", d, obs=y)


WAYS = {
    "mask=": lambda y: (mean_of(lambda d, y: pp.sample("y", d, obs=y, mask=SEEN)), y),
    ".mask()": lambda y: (mean_of(lambda d, y: plain(d.mask(SEEN), y)), y),
    "masked array": lambda y: (mean_of(plain), hidden(y)),
    "condition": lambda y: (pp.condition(mean_of(plain), {"y": hidden(y)}), None),
    "vmap": lambda y: (mean_of(lambda d, y: jax.vmap(lambda one: plain(d, one))(y)), hidden(y)),
    "scan": lambda y: (mean_of(lambda d, y: lax.map(lambda one: plain(d, one), y)), hidden(y)),
    "sliced": lambda y: (mean_of(lambda d, y: plain(d, y[::-1])), hidden(y)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_hidden_entry_adds_nothing_and_poisons_no_gradient(way):
    for filler in (0.0, 1e6, np.nan):
        model, y = WAYS[way](np.array([1.0, filler, 3.0]))
        pp.check(model)(y)
        found = jax.value_and_grad(pp.log_density(model))({"m": 0.5}, y)
        close(found, (stats.norm.logpdf([0.5, 0.5, 2.5]).sum(), {"m": 2.5}))


@pytest.mark.slow
def test_the_posterior_ignores_a_hidden_entry_and_predict_fills_it():
    for filler in (0.0, 1e6, np.nan):
        model, y = WAYS["mask="](np.array([1.0, filler, 3.0]))
        samples = inference.mcmc(model)(KEY, y).samples
        assert set(samples) == {"m"}
        assert z_normal(samples["m"], 4 / 3, 3**-0.5) < MAX_Z
    assert z_normal(pp.predict(model)(KEY, samples, y)["y"][..., 1], 4 / 3, (4 / 3) ** 0.5) < MAX_Z


def test_a_bad_parameter_under_a_mask_poisons_no_gradient():
    def model(sigma):
        pp.sample(
            "y", dist.Normal(pp.sample("m", dist.Normal()), 1 * sigma), obs=jnp.ones(3), mask=SEEN
        )

    close(jax.grad(pp.log_density(model))({"m": 0.0}, [1.0, 0.0, 1.0]), {"m": 2.0})


def walk(y=None):
    def step(x, obs):
        x = pp.sample("y", dist.Normal(x), obs=obs)
        return x, x

    return lax.scan(step, 0.0, y, length=3)[1]


GAP = hidden([1.0, np.nan, 4.0])


@pytest.mark.slow
def test_a_gap_in_a_time_series_is_inferred():
    model = pp.condition(walk, {"y": GAP})
    assert pp.unconstrain(model)().size == 1
    posterior = inference.mcmc(model)(KEY)
    assert z_normal(posterior.samples["y/missing"][..., 1], 2.5, 0.5**0.5) < MAX_Z
    assert list(posterior.summary()) == ["y/missing[1]"]
    fresh = pp.predict(model)(KEY, posterior.samples)
    assert set(fresh) == {"y"}
    assert z_independent(fresh["y"].reshape(-1, 3) ** 2, [1, 2, 3]) < MAX_Z


@pytest.mark.slow
def test_a_gap_is_a_latent_for_every_transformation():
    values = {"y/missing": [np.nan, 2.0, np.nan]}
    expected = stats.norm.logpdf([1, 1, 2]).sum()
    close(pp.log_density(walk)(values, GAP), expected)
    close(pp.log_density(pp.scope(walk, "s"))({"s/y/missing": values["y/missing"]}, GAP), expected)
    target = pp.unconstrain(walk)(GAP)
    close(target.unconstrain(values), [2.0])
    close(target.log_density([2.0]), expected)
    run = pp.trace(walk)(KEY, GAP)
    close(run.output, [1.0, run.values["y/missing"][1], 4.0])
    close(run.observed["y"], run.output)
    close(pp.log_density(walk)(run.values, GAP), run.log_density)
    with model_error("no value for 'y/missing'"):
        pp.log_density(walk)({}, GAP)


@pytest.mark.slow
def test_a_missing_predictor_is_inferred_with_a_traced_mask_too(optimised):
    def model(x, seen):
        x = pp.sample("x", dist.Normal(), obs=x, mask=seen)
        pp.sample("y", dist.Normal(2 * x), obs=jnp.full(3, 5.0))

    posterior = jax.jit(inference.mcmc(model))(KEY, jnp.array([1.0, jnp.nan, 3.0]), SEEN)
    assert (posterior.active["x/missing"] == ~SEEN).all()
    assert z_normal(posterior.samples["x/missing"][..., 1], 2, 0.2**0.5) < MAX_Z


@pytest.mark.slow
def test_a_missing_value_on_a_constrained_support():
    def model(p):
        p = pp.sample("p", dist.Dirichlet(jnp.ones(3)), obs=p, mask=SEEN)
        pp.factor("f", p[:, 0])

    target = pp.unconstrain(model)(np.full((3, 3), 1 / 3))
    assert target.size == 2
    assert np.isfinite(jax.grad(target.log_density)(jnp.ones(2))).all()


@pytest.mark.slow
def test_one_coordinate_of_a_multivariate_observation():
    correlated = dist.MultivariateNormal(jnp.zeros(3), jnp.eye(3) + 0.5)
    with model_error("'y'", "partly missing"):
        pp.log_density(lambda: plain(correlated, GAP))({})
    with model_error("'y'", "partly missing"):
        pp.check(lambda y: plain(correlated, y))(GAP)
    with model_error("partly missing"):
        pp.log_density(lambda y: plain(correlated, y))({}, GAP)
    with model_error("'y'", "cannot be masked"):
        pp.log_density(lambda: pp.sample("y", correlated, obs=jnp.ones(3), mask=SEEN))({})
    independent = dist.Normal(jnp.zeros(3)).to_event()
    close(pp.log_density(lambda: plain(independent, GAP))({}), stats.norm.logpdf([1, 4]).sum())


def test_what_cannot_be_inferred_is_refused():
    with model_error("masked array", "test_missing.py", "obs=x"):
        pp.trace(lambda x: pp.sample("b", dist.Normal()) * x)(KEY, GAP)
    with model_error("'y/missing'", "discrete"):
        pp.unconstrain(lambda k: pp.factor("f", plain(dist.Poisson(1.0), k)))(hidden([1, 2, 3]))


def test_a_predictor_may_be_nan_in_a_hidden_row_of_a_python_loop():
    def model(x):
        b = pp.sample("b", dist.Normal())
        for i, is_seen in enumerate([False, True]):
            pp.sample(f"y{i}", dist.Normal(b * x[i]), obs=2.0, mask=is_seen)

    slope = jax.grad(pp.log_density(model))({"b": 0.3}, np.array([np.nan, 2.0]))
    close(slope["b"], -0.3 + 2 * (2 - 0.6))
    target = pp.unconstrain(model)(np.array([np.nan, 2.0]))
    close(jax.jit(jax.hessian(target.log_density))(np.array([0.3])), [[-5.0]])


def test_a_predictor_may_be_nan_where_a_numpyro_model_hides_its_row():
    def model(x):
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(b * x).mask(np.array([False, True])), obs=np.full(2, 2.0))

    slope = jax.grad(pp.log_density(pp.from_numpyro(model)))({"b": 0.3}, np.array([np.nan, 2.0]))
    close(slope["b"], -0.3 + 2 * (2 - 0.6))
