"""`pp.steps` and `particle_filter`, against the Kalman filter and the forward algorithm."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    MAX_Z,
    close,
    compilations,
    inference_warnings,
    model_error,
    z_chains,
    z_independent,
)
from jax import lax
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.results import weights

YS = np.array([0.3, -0.8, 1.9, 2.4, 0.7, -1.5, -0.2, 1.1], np.float32)
KEYS = jax.random.split(KEY, 1000)


def linear(ys, slope=0.8):
    def step(x, y):
        x = pp.sample("x", dist.Normal(slope * x, 1))
        return x, pp.sample("y", dist.Normal(x, 1), obs=y)

    lax.scan(step, 0.0, ys)


def kalman(ys, slope=0.8, scale=1.0):
    mean = variance = total = 0.0
    for y in ys:
        mean, variance = slope * mean, slope**2 * variance + scale**2
        if y is not np.ma.masked:
            total += stats.norm.logpdf(y, mean, np.sqrt(variance + 1))
            mean, variance = (
                mean + variance / (variance + 1) * (y - mean),
                variance / (variance + 1),
            )
    return total


def many(model, *args, count=100):
    run = inference.particle_filter(model, num_particles=count, check=False)
    return jax.vmap(lambda key: run(key, *args))(KEYS)


def z_evidence(found, log_evidence):
    return z_independent(np.exp(found.log_evidence - log_evidence), 1.0)


def z_mean(found, log_evidence, values, expected):
    """Weighted by the evidence, the mean is unbiased too."""
    scaled = np.exp(found.log_weights + found.log_evidence[:, None] - log_evidence)
    return z_independent(np.einsum("rp,rp...->r...", scaled, np.asarray(values, float)), expected)


@pytest.mark.slow
def test_the_evidence_and_trajectories_are_those_of_the_kalman_filter_and_smoother():
    found = many(linear, YS)
    assert z_evidence(found, kalman(YS)) < MAX_Z < z_evidence(found, kalman(YS, slope=0.7))
    lags = np.subtract.outer(range(8), range(8))
    effects = np.tril(0.8**lags)
    covariance = effects @ effects.T
    smoothed = covariance @ np.linalg.solve(covariance + np.eye(8), YS)
    assert z_mean(found, kalman(YS), found.samples["x"], smoothed) < MAX_Z
    is_resampled = np.asarray(found.stats["ess"] < 50)
    assert 0.1 < is_resampled.mean() < 0.9  # Steps of both kinds were tested.
    first = found.samples["x"][0, :, 0]
    assert found.stats["num_ancestors"][0, 0] == len(np.unique(first))
    with model_error("several runs"):
        found.resample(KEY, 5)


def tangled(ys, last):
    """Linear and Gaussian, with sites on each side of a reverse scan that `jit` hides."""
    drift = pp.sample("drift", dist.Normal())
    pp.sample("hint", dist.Normal(drift, 2), obs=0.5)
    shocks = pp.sample("shocks", dist.Normal(0, 0.5), sample_shape=len(ys))

    def step(state, row):
        y, shock, is_seen = row
        pair = jax.vmap(lambda x: pp.sample("pair", dist.Normal(0.5 * x, 0.5)))(state["pair"])
        level = pp.deterministic("level", pair.sum() + shock + 0.3 * drift)
        lax.cond(is_seen, lambda: pp.sample("y", dist.Normal(level, 1), obs=y), lambda: y)
        return {"pair": pair, "count": state["count"] + 1}, level

    @jax.jit
    @jax.checkpoint
    def run(ys):
        rows = (ys, shocks, jnp.arange(len(ys)) != 2)
        return lax.scan(step, {"pair": jnp.zeros(2), "count": 0}, rows, reverse=True)

    state, levels = run(2 * ys - 1)
    mean = levels[1] + state["pair"][0] * state["count"] / len(ys) + drift
    pp.sample("last", dist.Normal(pp.sample("forecast", dist.Normal(mean)), 2), obs=last)
    return "text", levels


@pytest.mark.slow
def test_sites_around_a_reverse_scan_with_maps_and_branches_inside():
    args = (YS[:5] / 2, 1.0)
    target = pp.unconstrain(tangled)(*args)
    zero = jnp.zeros(target.size)
    covariance = np.linalg.inv(-np.asarray(jax.jit(jax.hessian(target.log_density))(zero), float))
    mode = covariance @ jax.grad(target.log_density)(zero)
    exact = target.log_density(mode) + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    found, means = many(tangled, *args), target.trace(mode)
    assert z_evidence(found, exact) < MAX_Z
    for name, mean in (means.values | means.deterministic).items():
        assert z_mean(found, exact, found.samples[name], mean) < MAX_Z, name


@pytest.mark.slow
def test_the_three_parts_add_up_to_the_model():
    args = (YS[:3], 1.0)
    whole, steps = pp.trace(tangled)(KEY, *args), pp.steps(tangled)(*args)
    assert (steps.length, steps.reverse) == (3, True)

    def replay(part, values, *args):
        return pp.trace(pp.substitute(part, values))(KEY, *args)

    run = replay(steps.before, {name: whole.values[name] for name in ("drift", "shocks")})
    (carry, inputs, later), total, outputs = run.output, run.log_density, []
    assert [x.shape for x in inputs] == [(3,)]  # The data are not among them.
    for t in (2, 1, 0):
        row = jax.tree.map(lambda x, t=t: x[t], inputs)
        run = replay(steps.step, {"pair": whole.values["pair"][t]}, carry, row, jnp.int32(t))
        carry, total, outputs = run.output[0], total + run.log_density, [run.output[1], *outputs]
    run = replay(
        steps.after, {"forecast": whole.values["forecast"]}, carry, later, pp.stack(outputs)
    )
    close(total + run.log_density, whole.log_density)
    assert run.output[0] == "text"
    close(run.output[1], whole.output[1])


@pytest.mark.slow
def test_discrete_states_and_a_while_loop_through_condition():
    transitions, rates = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([1.0, 4.0])
    counts = np.array([0, 1, 5, 3, 0, 4])

    def hidden_markov():
        def step(k, _):
            k = pp.sample("k", dist.Categorical(jnp.asarray(transitions)[k]))
            # Tosses until a head: 1 with probability 1/2.
            toss = lambda state: (pp.sample("toss", dist.Bernoulli(0.5)) == 0, state[1] + 1)  # noqa: E731
            pp.factor(
                "once", jnp.where(lax.while_loop(lambda s: s[0], toss, (True, 0))[1] == 1, 0, -1)
            )
            return k, pp.sample("y", dist.Poisson(jnp.asarray(rates)[k]))

        lax.scan(step, 0, length=6)

    forward = np.array([1.0, 0.0])
    for count in counts:
        forward = forward @ transitions * stats.poisson.pmf(count, rates)
    exact = np.log(forward.sum()) + 6 * np.log((1 + np.exp(-1)) / 2)
    found = many(pp.condition(hidden_markov, {"y": counts}))
    assert found.samples["k"].dtype == jnp.int32
    assert z_evidence(found, exact) < MAX_Z
    assert z_mean(found, exact, found.samples["k"][..., -1], forward[1] / forward.sum()) < MAX_Z


@pytest.mark.slow
def test_missing_observations_are_skipped_or_inferred():
    ys = np.ma.masked_array(YS, np.arange(8) == 3)
    assert z_evidence(many(linear, ys), kalman(ys)) < MAX_Z

    def autoregression(ys):
        lax.scan(lambda old, y: (pp.sample("y", dist.Normal(old), obs=y), None), 0.0, ys)

    known = np.delete(YS, 3)
    exact = stats.norm.logpdf(np.diff(known, prepend=0), 0, np.sqrt([1, 1, 1, 2, 1, 1, 1])).sum()
    found = many(autoregression, ys)
    assert z_evidence(found, exact) < MAX_Z
    assert z_mean(found, exact, found.samples["y/missing"][..., 3], (YS[2] + YS[4]) / 2) < MAX_Z


@pytest.mark.slow
def test_a_run_on_the_host_its_result_and_its_warnings():
    run = inference.particle_filter(linear, num_particles=2000)
    particles = run(KEY, YS)
    close(jax.nn.logsumexp(particles.log_weights), np.float32(0))
    mean = np.exp(particles.log_weights) @ np.asarray(particles.samples["x"])
    close(particles.summary().column("mean"), mean, 0.03)
    close(particles.resample(KEY, 2000)["x"].mean(0), mean, 0.03)
    assert repr(particles).startswith("Particles(2000 of x, ESS ")
    assert f"{particles.log_evidence:.2f}" in particles._repr_html_()

    outlier, impossible = (np.where(np.arange(8) == 5, np.float32(x), YS) for x in (30, 1e30))
    unchecked = inference.particle_filter(linear, num_particles=2000, check=False)
    with compilations() as compiled, inference_warnings() as texts:
        assert abs(run(KEY, -2 * YS).log_evidence - kalman(-2 * YS)) < 1
        poor = run(KEY, outlier)
        assert np.asarray(unchecked(KEY, impossible).log_evidence) == -np.inf
    assert [name for name in compiled if "filter" in name] == []
    assert len(texts) == 2 and "effective at step 5" in texts[0] and "data at step 5" in texts[1]
    with inference_warnings() as texts:
        poor.summary()
    assert "descend from" in texts[1]
    with model_error("'y'", "index 2"):
        run(KEY, np.where(np.arange(8) == 2, np.nan, YS))


@pytest.mark.slow
def test_warnings_about_static_latents_nan_and_observations_after_the_scan():
    def model(ys):
        mean = pp.sample("mean", dist.Normal(0, 30))

        def step(_, y):
            x = pp.sample("x", dist.Normal(3, 2))
            return None, pp.sample("y", dist.Normal(mean + jnp.sqrt(x), 1), obs=y) + x

        pp.sample("total", dist.Normal(lax.scan(step, None, ys)[1].sum(), 1e-3), obs=20.0)

    with inference_warnings() as texts:
        particles = inference.particle_filter(model, num_particles=400, check=False)(KEY, YS)
    assert np.isfinite(particles.log_evidence)
    for fragment in ("NaN", "outside the scan", "never drawn again"):
        assert any(fragment in text for text in texts)


def test_what_cannot_be_cut_into_steps_is_refused():
    def in_while():
        lax.while_loop(lambda x: x < 1, lambda x: x + pp.sample("w", dist.Normal(), obs=1.0), 0.0)
        linear(YS)

    def improper():
        pp.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))
        linear(YS)

    cases = [
        (lambda: pp.sample("x", dist.Normal()), ["no lax.scan"]),
        (lambda: jax.vmap(linear)(jnp.ones((2, 3))), ["'x'", "inside a vmap", "test_filter.py"]),
        (lambda: (linear(YS), pp.scope(linear, "b")(YS)), ["'x' and 'b/x'", "two scans"]),
        (lambda: linear(YS[:0]), ["scan"]),
        (in_while, ["'w'", "while_loop"]),
        (improper, ["'flat'", "improper"]),
    ]
    for model, fragments in cases:
        with model_error(*fragments):
            inference.particle_filter(model, num_particles=10)(KEY)
    with model_error("num_particles is 0"):
        inference.particle_filter(linear, num_particles=0)

    def with_forecast():
        linear(YS)
        lax.scan(lambda x, _: (pp.sample("ahead", dist.Normal(x)), None), 0.0, length=3)

    assert pp.steps(with_forecast)().length == 8


def test_systematic_resampling_is_unbiased_and_never_picks_the_impossible():
    shares = np.array([0, 0.05, 0, 0.4, 0.25, 0.3, 0])
    offsets = jnp.append((jnp.arange(1000) + 0.5) / 1000, jnp.array([0.0, 1 - 2.0**-24]))
    chosen = jax.jit(jax.vmap(lambda u: weights.systematic(u, jnp.log(shares), 7)))(offsets)
    counts = (np.asarray(chosen)[..., None] == np.arange(7)).sum(1)
    assert (counts.sum(1) == 7).all() and not counts[:, shares == 0].any()
    assert (abs(counts - 7 * shares) < 1).all()
    close(counts[:1000].mean(0), 7 * shares, 2e-3)


@pytest.mark.slow
def test_particle_metropolis_has_the_posterior_of_the_kalman_filter():
    made = runpy.run_path(str(Path(__file__).parents[3] / "examples/particle_metropolis.py"))
    grid = np.meshgrid(np.linspace(-0.995, 0.995, 200), np.linspace(0.005, 2.995, 300))
    density = np.exp(kalman(np.asarray(made["ys"]), *grid)) * stats.lognorm.pdf(grid[1], 0.5)
    for name, values in zip(("persistence", "scale"), grid):
        draws = made["posterior"].samples[name]
        assert z_chains(draws, np.average(values, weights=density)) < MAX_Z
        assert z_chains(draws**2, np.average(values**2, weights=density)) < MAX_Z
