"""Which compiler a program goes to, and what the user is told of it."""

import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, compilations, model_error, z_normal
from jax.extend import core
from jax.interpreters import mlir
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.native import dispatch
from probprim.native.rules import translation

X = np.linspace(-1, 1, 8, dtype=np.float32)


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.INFO, "probprim.compiler")
    return lambda: " ".join(caplog.messages)


def with_fft(y):
    mean = pp.sample("mean", dist.Normal())
    pp.sample("y", dist.Normal(jnp.fft.ifft(jnp.fft.fft(mean + 0 * y)).real, 1), obs=y)


def schools(sigma, y):
    mu, tau = pp.sample("mu", dist.Normal(0, 5)), pp.sample("tau", dist.Gamma(2, 0.5))
    effects = pp.sample("effects", dist.Normal(mu, tau), sample_shape=len(y))
    pp.sample("y", dist.Normal(effects, sigma), obs=y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probprim.InferenceWarning")
def test_the_usual_calls_give_xla_nothing_to_compile():
    args = (2 + X, 3 * X)
    with compilations() as names, pp.compiler("native"):
        pp.trace(schools)(KEY, *args)
        posterior = inference.mcmc(schools)(KEY, *args)
        str(posterior.summary())
        pp.predict(schools)(KEY, posterior.samples, *args)
        inference.vi(schools)(KEY, *args).sample(KEY, 10)
        inference.smc(schools, num_particles=200)(KEY, *args)
    assert set(names) == {"native"}


@pytest.mark.slow
def test_both_compilers_draw_the_same_values():
    with pp.compiler("xla"), compilations() as names:
        expected = pp.trace(schools)(KEY, 2 + X[:5], X[:5])
    assert names and "native" not in names
    with pp.compiler("native"):
        close(dict(pp.trace(schools)(KEY, 2 + X[:5], X[:5]).values), dict(expected.values))


@pytest.mark.slow
def test_an_unknown_operation_goes_to_xla_with_a_reason(reasons):
    draws = inference.mcmc(with_fft)(KEY, X + 1).samples["mean"]
    assert z_normal(draws, 8 / 9, 1 / 3) < MAX_Z < z_normal(draws, 1, 1 / 3)
    assert "XLA compiles 'advance', since it has" in reasons()


def test_native_refuses_what_auto_has_already_given_to_xla():
    score = pp.log_density(with_fft)
    close(score({"mean": 0.0}, X), stats.norm.logpdf([0, *X]).sum())
    with pp.compiler("native"), model_error("natively", "complex64", "test_dispatch.py", "'auto'"):
        score({"mean": 0.0}, X)


def test_a_large_array_goes_to_xla(reasons):
    assert dispatch.Jitted(jnp.sum, most_elements=7)(X + 1) == pytest.approx(8)
    assert "an array of 8 numbers" in reasons()


def test_an_accelerators_program_goes_to_xla(reasons, accelerator):
    close(dispatch.Jitted(jnp.exp)(X), np.exp(X))
    assert "ACCELERATOR" in reasons()


def test_a_callback_runs_once_under_xla(reasons):
    seen = []
    jax.block_until_ready(dispatch.Jitted(lambda x: jax.debug.callback(seen.append, x) or x)(X))
    jax.effects_barrier()
    assert len(seen) == 1
    assert "side effects" in reasons()


def test_a_users_primitive_does_not_get_the_rule_of_its_namesake(reasons):
    exp = core.Primitive("exp")
    exp.def_abstract_eval(lambda x: x)
    mlir.register_lowering(exp, mlir.lower_fun(lambda x: x + 1, multiple_results=False))
    close(dispatch.Jitted(exp.bind)(X), X + 1)
    assert "the operation exp" in reasons()


def test_a_primitive_that_has_changed_goes_to_xla(reasons, monkeypatch):
    monkeypatch.setattr(translation, "_rule_for", lambda _: lambda eqn, x: eqn.params["gone"])
    close(dispatch.Jitted(jnp.exp)(X), np.exp(X))
    assert "an unknown form of exp" in reasons()


def test_under_the_users_jit_a_call_is_part_of_that_program():
    with pp.compiler("native"):
        slope = jax.jit(jax.grad(lambda m: pp.log_density(with_fft)({"mean": m}, X)))(1.0)
    close(slope, -9.0)


def test_the_choice_holds_in_its_own_block_and_thread():
    seen = []
    with pp.compiler("native"):
        with pytest.raises(KeyError), pp.compiler("xla"):
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(dispatch.chosen()))
        thread.start()
        thread.join()
        assert (dispatch.chosen(), seen) == ("native", ["auto"])
    with model_error("no compiler 'llvm'", "'native'"), pp.compiler("llvm"):
        pass


@pytest.mark.slow
def test_the_draws_of_hundreds_of_sites_are_native():
    def walk():
        x = 0.0
        for i in range(400):
            x = pp.sample(f"x{i}", dist.Normal(0.5 * x))

    with pp.compiler("native"):  # XLA takes many minutes to compile these.
        x = np.array(list(pp.trace(walk)(jax.random.key(0)).values.values()))
    assert abs(x.var() - 4 / 3) < 0.5  # Four standard errors.
