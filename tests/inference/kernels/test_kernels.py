import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, z_independent
from scipy import stats

import probprim as pp
from probprim import inference
from probprim.inference.adaptation import metric
from probprim.inference.kernels import spans
from probprim.inference.kernels.integrators import Phase, draw_momentum, integrate
from probprim.inference.kernels.kernel import init_point, metropolis
from probprim.inference.runtime import noise
from probprim.inference.runtime.point import evaluate


def tuning(step_size, size):
    return inference.Tuning(
        jnp.asarray(step_size), metric.diagonal(jnp.ones(size)), jnp.int32(2**20)
    )


def standard_normal(size):
    return pp.unconstrain(lambda: pp.sample("x", dist.Normal(), sample_shape=size))()


@pytest.mark.slow
def test_leapfrog_conserves_its_shadow_energy(x64):
    target, step_size = standard_normal(1), 0.7
    point = evaluate(target, jnp.array([1.3]))
    phase = Phase(point, jnp.array([0.4]), point.gradient)
    for _ in range(5):
        phase = integrate(target, tuning(step_size, 1).metric, phase, step_size)
        shadow = phase.momentum**2 + (1 - step_size**2 / 4) * phase.point.position**2
        close(shadow[0], 0.4**2 + (1 - step_size**2 / 4) * 1.3**2, 1e-12)


def has_turned(momenta, extra_checks=True):
    """Stan's criterion for joining the two halves of a run, written directly."""
    half = len(momenta) // 2
    runs = [momenta, momenta[: half + 1], momenta[half - 1 :]] if extra_checks else [momenta]
    return any(end @ run.sum(0) <= 0 for run in runs for end in (run[0], run[-1]))


def first_turn(momenta, extra_checks=True):
    """The index at which a recursive builder would stop, or None."""
    if len(momenta) == 1:
        return None
    half = len(momenta) // 2
    if (left := first_turn(momenta[:half], extra_checks)) is not None:
        return left
    if (right := first_turn(momenta[half:], extra_checks)) is not None:
        return half + right
    return len(momenta) - 1 if has_turned(momenta, extra_checks) else None


@pytest.mark.parametrize("count", [1, 4])
def test_the_stack_finds_the_same_turn_as_recursion(count, x64):
    @jax.jit
    def turns(momenta):
        def add(stack, item):
            first = jax.tree.map(lambda x: x[0], item)
            if count == 1:
                stack, _, turned = spans.push(stack, *first)
            else:
                stack, _, turned = spans.push_four(stack, first[0], item[1], momenta[0])
            return stack, jnp.array(turned)

        points = spans.Start(momenta, jnp.roll(momenta, 1, 0), momenta.cumsum(0) - momenta)
        items = (jnp.arange(32, dtype=jnp.uint32), points)
        items = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]), items)
        return jax.lax.scan(add, spans.empty(5, momenta[0]), items)[1].ravel()

    rng = np.random.default_rng(0)
    found, expected, without_extra = [], [], []
    for _ in range(400):
        angles = np.cumsum(rng.normal(0, rng.uniform(0.1, 0.8), 32))
        momenta = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.lognormal(size=(32, 1))
        flags = np.asarray(turns(momenta))
        found.append(int(flags.argmax()) if flags.any() else None)
        expected.append(first_turn(momenta))
        without_extra.append(first_turn(momenta, extra_checks=False))
    assert found == expected
    assert found != without_extra
    assert {None, 7, 15, 31} <= set(found)


@pytest.mark.slow
@pytest.mark.usual_compiler
def test_nuts_follows_an_exact_trajectory_and_reports_it(x64):
    """Each transition must match one interval of the leapfrog orbit that Stan's rule allows."""
    scales, step_size, reach = np.array([1.0, 3.0]), 0.6, 63
    target = pp.unconstrain(lambda: pp.sample("x", dist.Normal(0, scales)))()
    start, tune = evaluate(target, jnp.array([0.5, -2.0])), tuning(step_size, 2)
    step = jax.jit(lambda key: inference.nuts(max_tree_depth=6).step(key, target, start, tune))
    for key in jax.random.split(KEY, 20):
        point, info = step(key)
        orbit = {0: (np.asarray(start.position), np.asarray(noise.normal(noise.seed_of(key), 2)))}
        for sign, i in itertools.product((1, -1), range(reach)):
            x, p = orbit[sign * i]
            p = p - sign * step_size / 2 * x / scales**2
            x = x + sign * step_size * p
            orbit[sign * (i + 1)] = x, p - sign * step_size / 2 * x / scales**2
        energy = {
            i: p @ p / 2 - stats.norm.logpdf(x, 0, scales).sum() for i, (x, p) in orbit.items()
        }
        (chosen,) = [i for i, (x, _) in orbit.items() if np.allclose(x, point.position, atol=1e-9)]
        close(info["energy"], energy[chosen], 1e-9)

        def outcome(directions):
            low = high = 0
            visited = []
            for depth, sign in enumerate(directions):
                new = [(high if sign > 0 else low) + sign * (k + 1) for k in range(2**depth)]
                turn = first_turn(np.array([orbit[i][1] for i in new]))  # noqa: B023
                visited += new if turn is None else new[: turn + 1]
                if turn is not None:
                    break
                low, high = min(low, *new), max(high, *new)
                if has_turned(np.array([orbit[i][1] for i in range(low, high + 1)])):  # noqa: B023
                    break
            rate = np.mean([min(1, np.exp(energy[0] - energy[i])) for i in visited])  # noqa: B023
            return len(visited), depth + 1, round(rate, 9), low <= chosen <= high  # noqa: B023

        seen = (
            int(info["n_steps"]),
            int(info["tree_depth"]),
            round(float(info["acceptance_rate"]), 9),
        )
        assert (*seen, True) in set(map(outcome, itertools.product((1, -1), repeat=6)))


def mala_without_its_correction(key, target, point, tune):
    seed = noise.seed_of(key)
    end = integrate(
        target, tune.metric, draw_momentum(seed, point, tune.metric), tune.step_size
    ).point
    return metropolis(seed, end.log_density - point.log_density, end, point)[0], {}


def drift_kick_drift(kick, drift, phase, step_size):
    return drift(kick(drift(phase, step_size / 2), step_size), step_size / 2)


def drift_from_stationarity(kernel, step_size):
    """Starts from exact draws of a skewed target, and takes a few steps with a dense metric."""
    shapes, size = np.array([1.5, 6.0]), 100_000
    target = pp.unconstrain(lambda: pp.sample("x", dist.Gamma(shapes)))()
    tune = tuning(step_size, 2)
    tune = tune._replace(metric=tune.metric._replace(
        scales=jnp.array([1.0, 0.4]), matrix=jnp.array([[0.0, 0.3], [0.3, -0.1]])
    ))  # fmt: skip

    def run(key, x):
        step = lambda state, key: (kernel.step(key, target, state, tune)[0], None)  # noqa: E731
        return jax.lax.scan(step, kernel.init(key, target, x), jax.random.split(key, 4))[0].position

    start = np.log(np.random.default_rng(0).gamma(shapes, size=(size, 2)))
    end = np.asarray(jax.jit(jax.vmap(run))(jax.random.split(KEY, size), start))
    assert (np.abs(end - start).max(1) > 1e-3).mean() > 0.6
    centred = stats.gamma.cdf(np.exp(end), shapes) - 0.5
    products = centred[:, 0] * centred[:, 1]
    return max(
        z_independent(centred, 0), z_independent(centred**2, 1 / 12), z_independent(products, 0)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "step_size"),
    [
        (inference.nuts(), 0.9),
        (inference.nuts(max_tree_depth=2), 0.4),
        (inference.nuts(integrator=drift_kick_drift), 0.7),
        (inference.hmc(num_steps=3), 0.8),
        (inference.chees(), 0.8),
        (inference.mams(), 1.5),
        (inference.mala(), 1.0),
        (inference.random_walk(), 1.0),
    ],
)
def test_a_kernel_leaves_its_target_unchanged(kernel, step_size):
    assert drift_from_stationarity(kernel, step_size) < MAX_Z


def test_that_check_rejects_a_wrong_kernel():
    assert (
        drift_from_stationarity(inference.Kernel(init_point, mala_without_its_correction), 1.0)
        > MAX_Z
    )


@pytest.mark.slow
def test_noise_is_normal_and_uncorrelated_across_counters_steps_and_seeds():
    def draws(number, iteration):
        seed = noise.nth(noise.derive(jnp.array([0, number], jnp.uint32), 0), iteration)
        return jnp.append(
            noise.normal(seed, 4), jax.scipy.special.ndtri(noise.uniform(seed, jnp.arange(4)))
        )

    grid = jnp.arange(400, dtype=jnp.uint32)
    z = np.asarray(jax.vmap(jax.vmap(draws, (None, 0)), (0, None))(grid, grid), float)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    for power, centred in ((1, z), (2, (z**2 - 1) / 2**0.5)):
        for axis, lag in itertools.product(range(3), (1, 2, 3)):
            assert z_independent((centred * np.roll(centred, lag, axis)).ravel(), 0) < MAX_Z, power
