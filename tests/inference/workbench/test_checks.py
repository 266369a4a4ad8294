"""`geweke` and `calibrate` pass what is right, and catch planted bugs."""

import dataclasses
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    compilations,
    inference_warnings,
    model_error,
    tolerated,
    z_independent,
)
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.workbench.uniformity import Uniformity

Y = np.zeros(2, np.float32)
KERNELS = ["nuts", "hmc", "mala", "random_walk", "chees", "mams"]


def model(y):
    mean = pp.sample("mean", dist.Normal())
    pp.sample("y", dist.Normal(mean, pp.sample("scale", dist.LogNormal(0, 0.5))), obs=y)


class State(NamedTuple):
    position: jax.Array


def langevin(has_jacobian=True, has_correction=True):
    def step(key, target, state, tuning):
        def density(x):
            return target.log_density(x) if has_jacobian else target.trace(x).log_density

        def drift(x):
            value, gradient = jax.value_and_grad(density)(x)
            return value, tuning.step_size / 2 * tuning.metric.scale_gradient(gradient)

        noise = jax.random.normal(key, (target.size + 1,))
        old, push = drift(state.position)
        x = state.position + tuning.step_size * tuning.metric.scale(push + noise[1:])
        new, pull = drift(x)
        correction = ((noise[1:] ** 2).sum() - ((noise[1:] + push + pull) ** 2).sum()) / 2
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(new - old + has_correction * correction, 0)))
        accepts = jax.scipy.special.ndtr(noise[0]) < chance
        return State(jnp.where(accepts, x, state.position)), {"acceptance_rate": chance}

    return inference.Kernel(lambda key, target, x: State(x), step, 0.574)


def briefly(kernel, num_chains=1, num_samples=620):
    """With a start given there are no pilots, which halves the time to compile."""
    start = {"mean": 0.0, "scale": 1.0}
    options = {"num_chains": num_chains, "num_samples": num_samples, "num_warmup": 200}
    return lambda model: inference.mcmc(model, kernel, init=start, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_geweke_passes_each_kernel(name):
    report = inference.geweke(model, getattr(inference, name)(), num_chains=1000)(KEY, Y)
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_calibrate_passes_each_kernel(name):
    sizes = (16, 20) if name in ("chees", "mams") else (1, 1000)
    algorithm = briefly(getattr(inference, name)(), *sizes)
    report = inference.calibrate(model, algorithm, num_fits=200)(KEY, Y)
    assert report.passed, report


@pytest.mark.slow
def test_both_pass_gibbs():
    def counted(y):
        k, m = pp.sample("k", dist.Bernoulli(0.3)), pp.sample("m", dist.Normal())
        pp.sample("y", dist.Normal(m + 2 * k + pp.sample("n", dist.Poisson(2.0)), 2), obs=y)

    kernel = inference.gibbs({"m": inference.mala()})
    assert inference.geweke(counted, kernel)(KEY, Y).passed
    assert inference.calibrate(counted, kernel, num_fits=200)(KEY, Y).passed
    with model_error("'k'", "gibbs"):
        inference.geweke(counted, inference.mala())(KEY, Y)


@pytest.mark.slow
def test_geweke_catches_a_dropped_jacobian():
    report = inference.geweke(model, langevin(has_jacobian=False))(KEY, Y)
    assert not report and report.p_values["scale"] < 1e-9
    assert "FAILED" in repr(report) and "too low" in report._repr_html_()


@pytest.mark.slow
def test_geweke_catches_a_missing_correction():
    assert (
        min(inference.geweke(model, langevin(has_correction=False))(KEY, Y).p_values.values())
        < 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["has_jacobian", "has_correction"])
def test_calibrate_catches_a_bug_in_a_kernel(bug):
    with tolerated("autocorrelation"):
        report = inference.calibrate(model, briefly(langevin(**{bug: False})))(KEY, Y)
    assert min(report.p_values.values()) < 1e-5 and not report.passed


@pytest.mark.slow
def test_geweke_with_latents_after_the_data_a_branch_and_missing_values():
    def awkward(y):
        a = pp.sample("a", dist.Normal())
        first = pp.sample("first", dist.Normal(a), obs=y, mask=np.array([True, False]))
        b = pp.sample("b", dist.Normal(first.sum(), 0.5))
        c = jax.lax.cond(a > 0, lambda: pp.sample("c", dist.Exponential()), lambda: 0.0)
        pp.sample("second", dist.Normal(b + c), obs=0.0)

    report = inference.geweke(awkward, langevin())(KEY, Y)
    assert report.passed, report
    assert "first/missing[1]" in report.p_values


@pytest.mark.slow
def test_geweke_fails_a_kernel_that_never_moves():
    still = inference.Kernel(lambda key, target, x: State(x), lambda *args: (args[2], {}))
    report = inference.geweke(model, still, num_chains=200)(KEY, Y)
    assert not report.passed and min(report.p_values.values()) > 1e-3
    assert "moved in 0.0%" in repr(report)


def coin(y):
    k = pp.sample("k", dist.Bernoulli(0.3))
    m = pp.sample("m", dist.Normal())
    pp.sample("y", dist.Normal(m + 2 * k), obs=y)


def conjugate(uses_data=1.0, shift=0.0, width=1.0, repeats=1):
    """Exact by default. The options are data, so that all variants share one program."""
    knobs = np.array([uses_data, shift, width, repeats], np.float32)

    def algorithm(model):
        def run(key, *args):
            uses_data, shift, width, repeats = jnp.asarray(knobs)
            y, (k_key, m_key) = pp.trace(model)(key, *args).observed["y"], jax.random.split(key)
            k = jax.random.bernoulli(
                k_key, jax.nn.sigmoid(np.log(3 / 7) + uses_data * (y - 1)), (31,)
            )
            noise = shift + width * jax.random.normal(m_key, (31,))
            m = uses_data * (y - 2 * k) / 2 + noise / jnp.sqrt(1 + uses_data)
            places = (jnp.arange(31) // repeats).astype(int)
            return {"k": k.astype(int)[places], "m": m[places]}

        return run

    return algorithm


def calibrated(algorithm, **options):
    return inference.calibrate(coin, algorithm, **{"batch_size": 128} | options)(KEY, 0.0)


@pytest.mark.slow
def test_calibrate_passes_exact_discrete_draws_and_names_each_fault_with_one_compilation():
    report = calibrated(conjugate())
    assert report.passed and list(report.ranks) == ["k", "m", "log likelihood"]
    assert report.ranks["k"].shape == (500,) and set(report.ranks["k"]) == set(range(32))
    with compilations() as compiled:
        prior = calibrated(conjugate(uses_data=0.0))
        faults = {
            "too high": calibrated(conjugate(shift=0.4)),
            "too low": calibrated(conjugate(shift=-0.4)),
            "too wide": calibrated(conjugate(width=1.6)),
            "too narrow": calibrated(conjugate(width=0.6)),
        }
        broken = calibrated(conjugate(width=np.nan))
        with inference_warnings() as texts:
            calibrated(conjugate(repeats=3))
    assert not compiled
    # Only the likelihood can tell the prior from the posterior.
    assert prior.p_values["log likelihood"] < 1e-9 < 0.003 < min(prior.p_values[x] for x in "km")
    for symptom, found in faults.items():
        (row,) = (line for line in repr(found).splitlines() if line.startswith("m "))
        assert not found.passed and row.endswith(symptom)
    assert not broken.passed and "500 of the fits gave NaN" in repr(broken)
    assert "autocorrelation" in texts[0]


def test_the_plot_shows_a_line_outside_its_band_for_what_fails(monkeypatch):
    report = calibrated(conjugate(uses_data=0.0))
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="`plot`"):
        patch.setitem(sys.modules, "matplotlib", None)
        report.plot()
    pytest.importorskip("matplotlib").use("agg")
    leaves = []
    for axis in report.plot().axes:
        band = axis.collections[0].get_paths()[0].vertices
        edges = [(band[band[:, 0] == x, 1], y) for x, y in axis.lines[0].get_xydata()]
        leaves.append(any(not ends.min() <= y <= ends.max() for ends, y in edges))
    assert leaves == [False, False, True]


@pytest.mark.slow
def test_calibrate_uses_weights_and_runs_plain_python():
    @dataclasses.dataclass
    class Weighted:
        samples: dict
        log_weights: np.ndarray

    def importance(model):
        def run(key, *args):
            y = float(pp.trace(model)(key, *args).observed["y"])
            rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
            k, m = rng.binomial(1, 0.3, 2000), rng.normal(size=2000)
            return Weighted({"k": k, "m": m}, stats.norm.logpdf(y, m + 2 * k))

        return run

    assert calibrated(importance, jit=False, batch_size=None, num_fits=20).passed


def test_p_values_and_bands_are_exact():
    test, rng = Uniformity(60, 8), np.random.default_rng(0)
    trials = rng.integers(0, 8, (4000, 60))
    p_values = np.array([test.p_value(ranks) for ranks in trials])
    for level in (0.02, 0.3):
        reached = p_values[p_values <= level].max()
        assert z_independent(p_values <= reached, reached) < MAX_Z
        low, high = test.band(level)
        leaves = [((x < low) | (x > high)).any() for x in map(test.ecdf, trials)]
        np.testing.assert_array_equal(leaves, p_values < level)


def test_what_cannot_be_simulated_or_read_is_refused():
    def with_factor(y):
        model(y)
        pp.factor("penalty", 0.0)

    def improper(y):
        pp.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))
        model(y)

    for check in (inference.geweke, inference.calibrate):
        for bad, fragment in [
            (with_factor, "'penalty'"),
            (improper, "'flat'"),
            (lambda y: pp.sample("x", dist.Normal()), "observes no site"),
            (lambda y: pp.sample("y", dist.Normal(), obs=y), "no latent"),
        ]:
            with model_error(fragment):
                check(bad, inference.mala())(KEY, Y)
        with model_error("inside jit"):
            jax.jit(check(model, inference.mala()))(KEY, Y)
        with model_error("Kernel"):
            check(model, "nuts")
    for result, fragment in [
        (3, "dict of draws"),
        ({"k": np.zeros(40)}, "no draws of 'm'"),
        ({"k": np.zeros(9), "m": np.zeros(9)}, "9 draws"),
        ({"k": np.zeros((4, 40)), "m": np.zeros((4, 40))}, "one leading axis"),
    ]:
        with model_error(fragment):
            calibrated(lambda model, result=result: lambda key, y: result)
