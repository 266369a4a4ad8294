"""The warm-up of many short chains, which ends when the ensemble shows that it is done."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, inference_warnings

import probprim as pp
from probprim import inference
from probprim.inference.adaptation import outliers, quick
from probprim.inference.initialization.other_modes import Cloud
from probprim.inference.runtime import progress
from probprim.inference.sampling import selection

pytestmark = pytest.mark.usefixtures("optimised")
CHAINS = 256


def run(model, kernel=inference.mams, **options):
    devices = jax.devices()[:1] if kernel is inference.nuts else None
    return inference.mcmc(
        model, kernel(), num_chains=CHAINS, num_samples=10, devices=devices, **options
    )


def worst_z(draws, reference):
    """Compares two moments with those of exact draws. The chains' means are nearly independent."""
    draws, centre = np.asarray(draws, float), reference.mean(0)

    def z(power):
        means, exact = ((draws - centre) ** power).mean(1), (reference - centre) ** power
        error = np.sqrt(means.var(0) / len(means) + exact.var(0) / len(exact))
        return np.abs((means.mean(0) - exact.mean(0)) / error).max()

    return max(z(1), z(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "name", "most"),
    [
        (inference.mams, "ill_conditioned", 400),
        (inference.mams, "banana", 1500),
        (inference.mams, "hierarchy", 400),
        (inference.chees, "normal", 400),
        (inference.nuts, "sparse_simplex", 800),
    ],
)
def test_ten_draws_are_right_after_few_gradients(kernel, name, most):
    problem = inference.problems.get(name)
    posterior = run(problem.model, kernel)(KEY)
    assert posterior.num_gradients / CHAINS < most
    for site, reference in problem.reference.items():
        assert worst_z(posterior.samples[site], reference) < MAX_Z
        assert worst_z(posterior.samples[site], reference + reference.std(0) / 2) > MAX_Z


@pytest.mark.slow
def test_far_and_uneven_units_are_found():
    centres, scales = np.array([1e4, -50.0, 3e-6]), np.array([10.0, 1e-2, 1e-6])
    draws = run(lambda: pp.sample("x", dist.Logistic(centres, scales)))(KEY).samples["x"]
    reference = np.random.default_rng(0).logistic(centres, scales, (20_000, 3))
    assert worst_z(draws, reference) < MAX_Z


@pytest.mark.slow
def test_chains_that_cannot_forget_their_start_get_the_usual_warm_up_and_a_warning():
    model = inference.problems.get("far_modes").model
    with inference_warnings() as texts:
        posterior, usual = run(model)(KEY), run(model, num_warmup=400)(KEY)
    close(posterior.samples, usual.samples, 0)
    assert 1 < posterior.num_gradients / usual.num_gradients < 2.5 and "Nested R-hat" in texts[0]


@pytest.mark.slow
def test_no_seed_leaves_chains_stranded_under_vague_priors():
    rng = np.random.default_rng(0)
    x = rng.normal(2000, 500, 100)
    y = rng.normal(5e4 + 150 * x, 3e4)

    def model():
        a, b = pp.sample("line", dist.Normal(0, 1e7), sample_shape=2)
        pp.sample("y", dist.Normal(a + b * x, pp.sample("sd", dist.HalfCauchy(1e7))), obs=y)

    for seed in range(6):
        posterior = run(model, inference.chees)(jax.random.key(seed))
        assert posterior.samples["sd"].max() < 5e4 and posterior.num_gradients / CHAINS < 4000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distance", "num_others", "seeds"),
    [(10.0, 0, range(12)), (7.0, 2, range(6, 10)), (10.0, 99, range(3, 6))],
)
def test_no_seed_loses_a_mode_in_silence(distance, num_others, seeds):
    def model():
        modes = dist.Normal(jnp.array([0.0, distance]))
        pp.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.7, 0.3])), modes))
        if num_others:
            pp.sample("others", dist.Logistic(), sample_shape=num_others)

    for seed in seeds:
        with inference_warnings() as texts:
            draws = run(model, inference.chees)(jax.random.key(seed)).samples["x"]
        assert texts or abs(draws.mean() / distance - 0.3) < 0.13


@pytest.mark.slow
def test_pilots_that_stray_towards_a_scale_of_zero_do_not_spoil_a_hierarchy():
    rng = np.random.default_rng(0)
    group = rng.integers(30, size=300)
    y = rng.poisson(np.exp(rng.normal(0, 0.7, 30)[group]))

    def model():
        effects = dist.Normal(0, pp.sample("scale", dist.HalfNormal()))
        rates = jnp.exp(pp.sample("effects", effects, sample_shape=30))
        pp.sample("y", dist.Poisson(rates[group]), obs=y)

    for seed in range(4):
        assert run(model, inference.chees)(jax.random.key(seed)).num_gradients / CHAINS < 400


def test_a_lone_pilots_mode_is_not_judged_against_the_luckiest_of_an_ensemble():
    size, rng = 200, np.random.default_rng(0)
    log_masses = -rng.chisquare(size, (100, CHAINS)) / 2
    centres = np.zeros((CHAINS, size))
    centres[-1] = 10

    def share_kept(loss):
        clouds = Cloud(centres, np.ones_like(centres))
        lower = log_masses - loss * (np.arange(CHAINS) == CHAINS - 1)
        grades = [selection._ranked(clouds, None, x.max() - x).grades[-1] for x in lower]
        return np.mean(np.array(grades) == selection._FIRST_IN_MODE)

    assert share_kept(0) > 0.95 and share_kept(60) < 0.05


def test_an_outlying_place_counts_only_beyond_a_valley():
    def model():
        pp.sample("tail", dist.Cauchy())
        modes = dist.Normal(jnp.array([0.0, 8.0]))
        pp.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.9, 0.1])), modes))

    positions = np.random.default_rng(0).normal(size=(32, 2))
    places = np.full((32, 2), np.nan)
    places[[3, 5, 7]] = [[0, 8], [50, 0], [1, 1]]
    tried, is_beyond = jax.jit(outliers.beyond_valleys)(pp.unconstrain(model)(), places, positions)
    assert tried[:3].tolist() == [5, 3, 7] and is_beyond.tolist() == [False, True, False, False]


def normal():
    pp.sample("x", dist.Normal(1.0, jnp.array([0.1, 10.0])))


@functools.cache
def whole():
    return run(normal)(KEY)


@pytest.mark.slow
def test_a_length_that_is_asked_for_is_kept():
    assert run(normal, num_warmup=400)(KEY).num_gradients > 4 * whole().num_gradients


@pytest.mark.slow
def test_it_works_under_jit():
    traced = jax.jit(run(normal))(KEY)
    reference = np.random.default_rng(0).normal(1.0, [0.1, 10.0], (20_000, 2))
    assert worst_z(traced.samples["x"], reference) < MAX_Z


@pytest.mark.slow
@pytest.mark.parametrize("last", [5, 103])
def test_a_run_that_is_saved_in_either_phase_goes_on_to_the_same_draws(last, monkeypatch, tmp_path):
    expected = whole().samples

    def interrupt(self, iteration, *_):
        if iteration >= last:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, inference_warnings():
        patch.setattr(progress, "_stride", lambda rate: 5)
        patch.setattr(progress.Progress, "report", interrupt)
        stopped = run(normal, checkpoint=tmp_path / "run", checkpoint_every=5)(KEY)
    assert stopped.state.chains.iteration.max() < 400
    loaded = inference.load(tmp_path / "run", like=normal)
    close(inference.resume(normal, num_samples=None)(loaded).samples, expected, 0)


def test_the_tests_pass_in_equilibrium_and_fail_outside_it():
    before, after = np.random.default_rng(0).normal(size=(2, 1024, 20))
    assert quick._have_forgotten(after) and quick._have_no_drift(before, after)
    remembered = after + 0.4 * before[np.arange(1024) % quick.NUM_SUPERCHAINS]
    assert not quick._have_forgotten(remembered)
    assert not quick._have_no_drift(before, after + 0.3)
    assert not quick._have_no_drift(before, 1.3 * after)
