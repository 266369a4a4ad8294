"""Any `Loop` gets a bar, interrupts and checkpoints from the runner, and can be traced."""

import functools

import jax
import jax.numpy as jnp
import line
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY, close, compilations, inference_warnings, model_error, tolerated
from line import X, Y, regression

import probprim as pp
from probprim import inference
from probprim.inference.runtime import checkpoints, progress
from probprim.inference.runtime.runner import Runner
from probprim.inference.sampling import sampler

RATE = 0.0


class Counting:
    def __init__(self, interrupt_at=None):
        self.interrupt_at = interrupt_at

    def init(self, start):
        return start

    def advance(self, count, num_steps):
        if self.interrupt_at is not None and count >= self.interrupt_at:
            raise KeyboardInterrupt
        return count + 1

    def is_done(self, count):
        return count >= 10

    def result(self, count):
        return 100 * count

    def status(self, count):
        return int(count), "counting"


def test_a_loop_runs_on_the_host_and_inside_a_trace():
    def run(start):
        return Runner(False).run([Counting()], start, (start, 10))

    assert run(3) == jax.jit(run)(3) == 1000
    assert jax.vmap(run)(jnp.array([0, 12])).tolist() == [1000, 1200]


def test_an_interrupted_loop_has_its_result_and_its_checkpoints(tmp_path):
    class Saved(int):
        def save(self, path):
            written.append(self)

    runner, written = Runner(False, tmp_path / "count", 3), []
    assert runner.run([Counting(interrupt_at=7)], 0, (0, 10), as_saved=Saved) == 700
    assert runner.was_interrupted and written == [300, 600]


def loaded_after_each_save(patch, cls):
    loaded, save = [], cls.save

    def save_and_load(self, path):
        save(self, path)
        loaded.append(inference.load(path, like=line.bound))

    patch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)
    patch.setattr(checkpoints, "_LARGEST_SHARE_OF_TIME", np.inf)
    patch.setattr(cls, "save", save_and_load)
    return loaded


@pytest.mark.slow
def test_vi_writes_checkpoints(tmp_path, monkeypatch):
    loaded = loaded_after_each_save(monkeypatch, inference.Fit)
    fit = inference.vi(regression, checkpoint=tmp_path / "fit")(KEY, X, Y)
    assert len(loaded[0].losses) == 200 and not loaded[0].converged
    close(loaded[-1].sample(KEY, 5), fit.sample(KEY, 5), 0)
    close(fit.params, line.fit().params, 0)


@pytest.mark.slow
def test_smc_writes_checkpoints(tmp_path, monkeypatch):
    loaded = loaded_after_each_save(monkeypatch, inference.Particles)
    run = inference.smc(regression, num_particles=500, checkpoint=tmp_path / "particles")
    particles = run(KEY, X, Y)
    for name in ("samples", "log_weights", "log_evidence", "active", "stats", "num_gradients"):
        close(getattr(loaded[-1], name), getattr(particles, name), 0)
    assert dict(loaded[-1].summary()) == dict(particles.summary())
    with inference_warnings() as texts:
        loaded[0].summary()
    assert len(texts) == 1 and "interrupted" in texts[0]
    with model_error("under jit"):
        jax.jit(run)(KEY, X, Y)


@pytest.mark.slow
def test_vectorised_chains_stay_on_their_device_and_draws_cross_once(monkeypatch):
    chains, blocks = [], []
    advance, draws = sampler.Sampler.advance, sampler.Sampler.draws
    monkeypatch.setattr(progress, "_stride", lambda rate: 70)
    monkeypatch.setattr(sampler.Sampler, "advance", lambda *x: chains.append(x[2]) or advance(*x))
    monkeypatch.setattr(sampler.Sampler, "draws", lambda *x: blocks.append(x[2]) or draws(*x))
    inference.mcmc(regression, devices=jax.devices()[:1])(KEY, X, Y)
    assert len(chains) > 20 and len(blocks) == 1
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves((chains, blocks)))


@pytest.mark.slow
def test_vi_sees_the_data_inside_a_custom_derivative():
    def fitted(centre):
        data = np.linspace(-1, 1, 1000, dtype=np.float32) + centre

        @jax.custom_vjp
        def log_likelihood(m):
            return -0.5 * ((data - m) ** 2).mean()

        log_likelihood.defvjp(
            lambda m: (log_likelihood(m), m), lambda m, g: (g * (data - m).mean(),)
        )

        def model():
            pp.factor("data", log_likelihood(pp.sample("m", dist.Normal(0, 100))))

        guide = inference.custom_guide(lambda loc: pp.sample("m", dist.Normal(loc)), 1.0)
        return inference.vi(model, guide)(KEY).params

    assert abs(fitted(0.0)) < 0.1 and abs(fitted(3.0) - 3) < 0.1


@pytest.mark.slow
def test_vi_sees_an_optimisers_rebound_global(monkeypatch):
    run = inference.vi(regression, optimizer=optax.sgd(lambda step: RATE), num_steps=100)
    run = functools.partial(run, KEY, X, Y**3)
    with tolerated("not converged"):
        still = run()
        with compilations() as compiled:
            run()
        monkeypatch.setitem(globals(), "RATE", 1e3)
    with tolerated("not converged", "not finite", "k-hat"):
        assert not compiled and not np.array_equal(run().losses, still.losses)
