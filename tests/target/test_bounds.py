"""Where observations bound a latent, its coordinates end at that bound."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, tolerated, z_chains, z_independent
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import probprim as pp
from probprim import inference

Y = np.random.default_rng(0).uniform(10, 50, 40).astype(np.float32)
GROUP = np.arange(40) % 2
LOW, HIGH = Y.min(), Y.max()
HIGHS = np.array([Y[GROUP == 0].max(), Y[GROUP == 1].max()])


def latent(shape=()):
    return pp.sample("t", dist.Uniform(0.0, 100.0), sample_shape=shape)


def upper_end(y=Y):
    pp.sample("y", dist.Uniform(0.0, latent()), obs=y)


def in_a_plate():
    t = latent()
    pp.plate("rows", lambda y: pp.sample("y", dist.Uniform(0.0, t), obs=y))(Y)


def each_in_a_lane():
    jax.vmap(upper_end)(Y.reshape(20, 2).T)


def on_the_log_scale():
    t = jnp.exp(pp.sample("t", dist.Normal(3.0)))
    pp.sample("y", dist.Pareto(t, 2.0), obs=Y)


def shifted():
    d = dist.TransformedDistribution(dist.LogNormal(3.0), AffineTransform(latent(), 1.0))
    pp.sample("y", d, obs=Y)


def centred():
    t = latent()
    pp.sample("y", dist.Uniform(t - 30, 2 * t + 10), obs=Y)


def censored():
    d = dist.RightCensoredDistribution(dist.Pareto(latent(), 2.0), Y < 20)
    pp.sample("y", d, obs=Y)


def observe(d, **options):
    pp.sample("y", d, obs=Y, **options)


# Each has a model, and the ends of the latent "t".
CASES = {
    "uniform": (upper_end, HIGH, 100),
    "pareto": (lambda: observe(dist.Pareto(latent(), 2.0)), 0, LOW),
    "plate": (in_a_plate, HIGH, 100),
    "vmap": (each_in_a_lane, HIGHS, [100, 100]),
    "index": (lambda: observe(dist.Uniform(0.0, latent(2)[GROUP])), HIGHS, [100, 100]),
    "mask": (lambda: observe(dist.Uniform(0.0, latent()), mask=Y < 30), Y[Y < 30].max(), 100),
    "exp": (on_the_log_scale, -np.inf, np.log(LOW)),
    "shifted": (shifted, 0, LOW),
    "subtracted": (lambda: pp.sample("y", dist.Exponential(), obs=Y - latent()), 0, LOW),
    "both ends": (centred, (HIGH - 10) / 2, LOW + 30),
    "truncated": (lambda: observe(dist.TruncatedNormal(30.0, 9.0, low=latent())), 0, LOW),
    "censored": (censored, 0, Y[Y >= 20].min()),
}


@pytest.mark.parametrize("case", CASES)
def test_the_coordinates_end_at_the_bound(case):
    model, low, high = CASES[case]
    target = pp.unconstrain(model)()
    ends = [target.constrain(np.full(target.size, x))["t"] for x in (-100.0, 100.0)]
    close(np.sort(ends, 0), np.array([low, high], float))
    assert np.isfinite(jax.grad(target.log_density)(np.full(target.size, 0.3))).all()


def test_no_bound_is_taken_from_a_function_that_turns():
    def model():
        observe(dist.Uniform(0.0, pp.sample("t", dist.Normal(0.0, 10.0)) ** 2))

    assert pp.unconstrain(model)().bounded == ()


@pytest.mark.slow
def test_a_width_is_bounded_given_the_start_before_it():
    def model():
        start = pp.sample("start", dist.Normal(0.0, 30.0))
        observe(dist.Uniform(start, start + pp.sample("width", dist.Exponential(0.02))))

    target = pp.unconstrain(model)()
    values = target.constrain(np.array([1.0, -100.0]))
    close([values["start"], values["start"] + values["width"]], [LOW - np.e, HIGH])
    point, step = np.array([1.0, 0.5]), np.array([0.01, 0.0])
    slope = (target.log_density(point + step) - target.log_density(point - step)) / 0.02
    close(jax.grad(target.log_density)(point)[0], slope, 1e-2)


@pytest.mark.slow
def test_the_prior_stays_normalised_and_the_evidence_right():
    target = pp.unconstrain(upper_end)(Y[:3])
    grid = np.linspace(-15, 15, 2001)
    prior = np.exp(jax.vmap(target.log_prior)(grid[:, None]))
    close(np.trapezoid(prior, grid), 1.0, 1e-4)
    draws = jax.vmap(target.sample_prior, (0, None))(jax.random.split(KEY, 2000), np.zeros(1))
    weights = np.exp(np.float64(jax.vmap(target.log_likelihood)(draws)))
    evidence = (Y[:3].max() ** -2.0 - 100.0**-2) / 2 / 100
    assert z_independent(weights, evidence) < MAX_Z < z_independent(weights, 1.2 * evidence)


def test_the_model_of_a_target_keeps_its_prior_and_is_bounded_by_its_own_data():
    model = pp.unconstrain(upper_end)().model
    draws = pp.predict(model, num_samples=1000)(KEY, {})["t"]
    assert z_independent(draws, 50.0) < MAX_Z

    def fewer(site, key, value):
        return site.emit(obs=site.obs / 2) if site.name == "y" else site.emit(), None

    halved = pp.unconstrain(lambda: pp.interpret(model, fewer)(None, {})[0])()
    close(halved.constrain([-100.0])["t"], HIGH / 2)


def test_a_minibatch_has_the_coordinates_of_all_the_rows():
    batch = pp.unconstrain(pp.minibatch(in_a_plate, {"rows": [0, 1]}))()
    close(batch.constrain([-100.0])["t"], HIGH)


@pytest.mark.slow
def test_an_upper_end_is_fitted_without_divergences():
    truth = stats.truncpareto(39, 100 / HIGH, scale=HIGH)
    posterior = inference.mcmc(upper_end)(KEY)
    assert z_chains(posterior.samples["t"], truth.mean()) < MAX_Z
    assert z_chains(posterior.samples["t"], truth.mean() + 0.3) > MAX_Z
    with tolerated("k-hat"):  # In its coordinate, the posterior has an exponential tail.
        draws = inference.vi(upper_end)(KEY).sample(KEY, 4000)["t"]
    assert abs(draws.mean() - truth.mean()) < 0.25 * truth.std() and draws.min() >= HIGH
