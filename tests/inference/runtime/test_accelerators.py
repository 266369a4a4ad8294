"""The path that a GPU takes, run on a CPU's devices: transfers, donation, memory and precision."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    TOO_SHORT,
    as_on_an_accelerator,
    close,
    model_error,
    tolerated,
    z_normal,
)
from line import MEAN, SD, X, Y, regression
from scipy import special, stats

import probprim as pp
from probprim import inference
from probprim._util import memory
from probprim.inference.results import summary
from probprim.inference.runtime import executors, progress
from probprim.inference.sampling import sampler, vectorised
from probprim.inference.variational import descent


@pytest.fixture
def in_short_calls(accelerator, monkeypatch):
    monkeypatch.setattr(progress, "_stride", lambda rate: 50)
    monkeypatch.setattr(executors.Executor, "_quick_seconds", np.inf)


@pytest.fixture
def transfers(monkeypatch):
    """For each call of a loop: the bytes of state that it was not given from the device, the bytes
    that it left undonated, and the bytes that NumPy or Python read before the next call."""
    calls, interruptibly = [], executors.Executor.interruptibly

    def counted(self, program, state):
        leaves = jax.tree.leaves(state)
        on_host = sum(x.nbytes for x in leaves if not isinstance(x, jax.Array))
        result = interruptibly(self, program, state)
        kept = sum(x.nbytes for x in leaves if isinstance(x, jax.Array) and not x.is_deleted())
        calls.append([on_host, kept, 0])
        return result

    def counting(convert):
        def read(x, *args, **kwargs):
            if calls and isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
                calls[-1][2] += x.nbytes
                x = x.copy()  # A CPU's array cannot be donated once NumPy has a view of it.
            return convert(x, *args, **kwargs)

        return read

    monkeypatch.setattr(executors.Executor, "interruptibly", counted)
    monkeypatch.setattr(np, "asarray", counting(np.asarray))
    monkeypatch.setattr(np, "array", counting(np.array))
    return calls


@pytest.mark.slow
def test_chains_are_donated_and_the_host_reads_only_scalars_between_blocks(
    in_short_calls, transfers
):
    posterior = inference.mcmc(regression)(KEY, X, Y)
    sent, kept, read = np.transpose(transfers)
    state = memory.size_of(posterior.state.chains)
    assert len(transfers) == 28 and not sent.any() and state > 20_000
    assert kept[1:].max() < 100  # The newest JAX does not take over a few counters.
    # The pilots are compared after the second call, and the block of draws is full after the last.
    assert np.delete(read, [1, -1]).max() < 0.01 * state
    assert z_normal(np.stack(posterior.samples["line"], -1), MEAN, SD) < MAX_Z
    assert posterior.samples["mean"].devices() == {jax.devices()[-1]}
    again = [inference.resume(regression, num_samples=1000)(posterior.state, X, Y) for _ in "ab"]
    close(again[0].samples, again[1].samples, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        functools.partial(inference.vi, num_steps=1000),
        functools.partial(inference.smc, num_particles=1000),
    ],
)
def test_other_loops_are_donated_too(method, in_short_calls, transfers):
    row = method(regression)(KEY, X, Y).summary()["line.slope"]
    assert abs(row["mean"] - MEAN[0]) < 0.2 * SD[0]
    sent, kept, read = np.transpose(transfers)
    assert len(transfers) > 1 and not sent.any() and kept[1:].max() < 100
    # Beside a few scalars, vi reads the loss of each step of a block.
    assert np.median(read[:-1]) < 200 + 4 * descent.BLOCK * (method.func is inference.vi)


@pytest.mark.slow
def test_an_interrupt_waits_for_the_call_that_holds_the_only_state(in_short_calls, monkeypatch):
    whole, advance = inference.mcmc(regression)(KEY, X, Y), sampler.Sampler.advance

    def interrupted(self, target, chains, first_kept, stop):
        moved = advance(self, target, chains, first_kept, stop)
        if stop == 450:
            signal.raise_signal(signal.SIGINT)
        return moved

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, tolerated("interrupted after 50 of"):
            patch.setattr(sampler.Sampler, "advance", interrupted)
            part = inference.mcmc(regression)(KEY, X, Y)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert part.state.num_owed == 950
    close(inference.resume(regression, num_samples=None)(part, X, Y).samples, whole.samples, 0)


@pytest.mark.slow
def test_large_chains_are_refitted_in_turn_to_the_same_effect(accelerator, monkeypatch):
    monkeypatch.setattr(vectorised, "_LARGE_RING", 0)
    posterior = inference.mcmc(regression, num_chains=3)(KEY, X, Y)
    assert z_normal(np.stack(posterior.samples["line"], -1), MEAN, SD) < MAX_Z
    assert posterior.stats["step_size"].min() > 0.5


def wide():
    pp.sample("x", dist.Logistic(), sample_shape=10_000)


def long():
    """No compiler can sort the rows without storing them."""
    rows = (pp.sample("x", dist.Normal()) * np.arange(1e5)).sort()
    pp.sample("y", dist.Cauchy(rows), obs=np.ones(10**5))


@pytest.mark.parametrize(("model", "what"), [(wide, "the chains"), (long, "a step of all")])
def test_a_run_that_cannot_fit_is_refused_before_it_starts(model, what, accelerator, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 1e7)
    monkeypatch.setattr(sampler.Sampler, "advance", None)
    with model_error(what, "GB", "fewer chains", "test_accelerators.py"):
        inference.mcmc(model, inference.mala(), num_chains=60, num_samples=10)(KEY)


@pytest.mark.parametrize(
    "method",
    [
        functools.partial(inference.mcmc, num_chains=10**7),
        functools.partial(inference.smc, num_particles=10**9),
        functools.partial(inference.vi, guide=inference.full_rank()),
    ],
)
def test_a_run_beyond_any_machine_allocates_nothing(method, accelerator, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 1e9)
    with model_error("GB of memory"):
        method(wide, check=False)(KEY)


@pytest.mark.slow
def test_a_summary_made_on_the_device_is_the_hosts(monkeypatch):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(32, 200, 5)).astype("f")
    draws = {
        "slow": noise.cumsum(1),
        "far": 1000 + noise[..., :2],
        "flags": noise[..., 0] > 1,
        "counts": rng.poisson(3, (32, 200)).astype("int32"),
        "sometimes": noise[..., 1],
    }
    active = {name: np.ones((32, 200), bool) for name in draws} | {"sometimes": noise[..., 0] > 0}
    expected = summary.summarize(draws, active, 0, num_superchains=8)
    monkeypatch.setattr(summary, "_ELEMENTS_ON_A_DEVICE", 4 * 32 * 200)
    with as_on_an_accelerator():
        found = summary.summarize(draws, active, 0, num_superchains=8)
    for name in (*summary.COLUMNS, "r_hat_nested"):
        np.testing.assert_allclose(found.column(name), expected.column(name), 2e-3, 1e-5)
    assert not np.array_equal(found.column("ess_bulk"), expected.column("ess_bulk"))


def test_a_model_is_staged_with_exact_products(accelerator):
    frozen = pp.freeze(lambda x: pp.factor("f", x @ pp.sample("b", dist.Normal(x))))(X)
    text = str(jax.make_jaxpr(pp.log_density(frozen))({"b": X}))
    assert text.count("dot_general[") == text.count("precision=(Precision.HIGHEST") == 1


def test_the_gamma_density_is_right_at_extremes_with_no_branch(accelerator):
    shapes, rates, values = np.meshgrid([1e-6, 0.5, 3, 500, 1e6], [1e-8, 1, 1e8], [1e-30, 1, 1e10])

    def density(value):
        model = lambda: pp.sample("x", dist.Gamma(shapes, rates), obs=value)  # noqa: E731
        return pp.trace(model)(KEY).log_probs["x"]

    expected = stats.gamma.logpdf(values, shapes, scale=1 / rates)
    assert " cond[" not in str(jax.make_jaxpr(density)(values))
    np.testing.assert_allclose(density(values), expected, rtol=1e-4)


@jax.custom_jvp
def scipy_erf(x):
    return jax.pure_callback(lambda x: np.float32(special.erf(x.item())), x, x)


@scipy_erf.defjvp
def _slope(primals, tangents):
    return scipy_erf(*primals), 2 / np.pi**0.5 * jnp.exp(-(primals[0] ** 2)) * tangents[0]


@pytest.mark.slow
def test_a_callback_needs_no_vmap_method():
    def model():
        pp.sample("y", dist.Normal(scipy_erf(pp.sample("x", dist.Normal())), 0.1), obs=0.5)

    pp.check(model)()
    options = {"num_chains": 2, "num_warmup": 90, "num_samples": 50, "devices": jax.devices()[:1]}
    with tolerated(*TOO_SHORT):
        draws = inference.mcmc(model, inference.mala(), **options)(KEY).samples["x"]
    assert abs(draws.mean() - special.erfinv(0.5)) < 0.1
    with pytest.raises(NotImplementedError, match="vmap_method"):
        jax.vmap(scipy_erf)(jnp.ones(2))
