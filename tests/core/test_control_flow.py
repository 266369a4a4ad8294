import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from jax import lax
from scipy import stats

import probprim as pp


def normal(name="x", loc=0.0):
    return pp.sample(name, dist.Normal(loc, 1.0))


def walk(length=3, reverse=False):
    def step(x, _):
        x = normal("x", x)
        return x, x

    return lax.scan(step, 0.0, length=length, reverse=reverse)[1]


def branching():
    k = pp.sample("k", dist.Bernoulli(0.3))
    return lax.cond(
        k,
        lambda: jax.vmap(lambda _: normal("u"))(jnp.arange(2)).sum(),
        lambda: jnp.log(pp.sample("v", dist.Exponential(1.0))),
    )


def lanes(model, size):
    return lambda: jax.vmap(lambda _: model())(jnp.arange(size))


def prior(model, size=4000):
    return pp.predict(model, num_samples=size)(KEY, {})


def test_scan_scores_and_draws_a_random_walk():
    close(pp.log_density(walk)({"x": [1, 2, 3]}), 3 * stats.norm.logpdf(1))
    x = prior(walk)["x"]
    assert x.shape == (4000, 3)
    assert z_independent(x**2, [1, 2, 3]) < MAX_Z
    # One shared draw would give these variances, and the test must see that.
    assert z_independent(x**2, [1, 4, 9]) > MAX_Z


def test_reverse_scan_keeps_values_in_array_order():
    close(pp.log_density(walk)({"x": [3, 2, 1]}, reverse=True), 3 * stats.norm.logpdf(1))


def test_vmap_scores_each_lane():
    def model(p):
        return jax.vmap(lambda one: pp.sample("b", dist.Bernoulli(one)))(p)

    close(pp.log_density(model)({"b": [1, 1, 0]}, [0.1, 0.5, 0.9]), np.log(0.1 * 0.5 * 0.1))


LOOPS = {
    "vmap": lambda f: jax.vmap(lambda _: f())(jnp.arange(3)),
    "vmap without inputs": lambda f: jax.vmap(f, axis_size=3)(),
    "map": lambda f: lax.map(lambda _: f(), jnp.arange(3)),
    "fori_loop": lambda f: lax.fori_loop(0, 3, lambda _, total: total + f(), 0.0),
    "vmap of jit": lambda f: jax.vmap(jax.jit(f), axis_size=3)(),
    "vmap of checkpoint": lambda f: jax.vmap(jax.checkpoint(f), axis_size=3)(),
    "vmap of cond": lambda f: jax.vmap(lambda i: lax.cond(i > 0, f, f))(jnp.arange(3)),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_draws_along_an_axis_are_independent(loop):
    x = prior(lambda: loop(lambda: normal()))["x"]
    assert z_independent(x[:, :, None] * x[:, None, :], np.eye(3)) < MAX_Z


@pytest.mark.slow
def test_axes_are_outermost_first_and_all_independent():
    def model():
        return lax.map(lambda _: lanes(lambda: walk(4), 3)(), jnp.arange(2))

    run = pp.trace(model)(KEY)
    assert run.values["x"].shape == run.log_probs["x"].shape == (2, 3, 4)
    close(run.output, run.values["x"])
    noise = np.diff(prior(model)["x"], prepend=0).reshape(4000, -1)
    assert z_independent(noise[:, :, None] * noise[:, None, :], np.eye(24)) < 5


def test_in_axes_and_out_axes_do_not_move_a_sites_axis():
    def model(locs):
        return jax.vmap(lambda loc: normal("x", loc), in_axes=1, out_axes=1)(locs)

    locs = 100.0 * np.arange(6).reshape(2, 3)
    run = pp.trace(model)(KEY, locs)
    assert np.abs(run.values["x"] - locs.T).max() < 6
    close(run.output, run.values["x"].T)


def test_outputs_that_do_not_vary_may_have_out_axes_none():
    def one():
        return lax.scan(lambda count, _: (count + 1, normal()), 0, length=2)

    def model():
        inner = jax.vmap(one, axis_size=3, out_axes=(None, 0))
        return jax.vmap(inner, axis_size=4, out_axes=(None, 0))()

    count, x = pp.trace(model)(KEY).output
    assert count == 2
    assert x.shape == (4, 3, 2)


def test_collectives_work_beside_sites():
    def one():
        def step(_, __):
            return None, lax.psum(normal("x", 10.0 * lax.axis_index("i")), "i")

        return lax.scan(step, None, length=2)[1]

    run = pp.trace(jax.vmap(one, axis_size=3, axis_name="i"))(KEY)
    close(run.output[0], run.values["x"].sum(0))
    assert np.abs(run.values["x"] - np.array([[0], [10], [20]])).max() < 5


def test_only_the_branch_taken_counts():
    score = pp.log_density(branching)
    close(score({"k": 1, "u": [0, 0], "v": 5.0}), np.log(0.3) + 2 * stats.norm.logpdf(0))
    close(score({"k": 0, "u": [9, 9], "v": 1.0}), np.log(0.7) - 1)


def test_each_lane_takes_its_own_branch_and_inactive_values_poison_nothing():
    def score(u, v):
        return pp.log_density(lanes(branching, 2))({"k": [1, 0], "u": u, "v": v})

    u, v = jnp.array([[0.5, 0.0], [jnp.nan, jnp.inf]]), jnp.array([-1.0, 1.0])
    value, gradients = jax.value_and_grad(score, (0, 1))(u, v)
    close(value, np.log(0.3 * 0.7) + stats.norm.logpdf([0.5, 0]).sum() - 1)
    close(gradients, (np.array([[-0.5, 0], [0, 0]]), np.array([0, -1.0])))


@pytest.mark.slow
def test_results_say_which_draws_were_active():
    run = pp.trace(lanes(branching, 50))(KEY)
    taken = np.asarray(run.values["k"], bool)
    assert 0 < taken.sum() < 50
    assert (run.active["u"] == taken[:, None]).all()
    assert (run.active["v"] == ~taken).all()
    assert (run.log_probs["v"][taken] == 0).all()
    draws = prior(branching, 50)
    assert (draws.active["v"] == (draws["k"] == 0)).all()


def test_switch_branches_may_share_a_name():
    def model(i):
        options = [dist.Normal(0, 1), dist.Exponential(2.0), dist.Uniform(0, 4)]
        return lax.switch(i, [lambda d=d: pp.sample("x", d) for d in options])

    scores = jax.vmap(lambda i: pp.log_density(model)({"x": 1.0}, i))(jnp.arange(3))
    close(scores, [stats.norm.logpdf(1), np.log(2) - 2, -np.log(4)])


def test_branches_that_share_a_name_must_agree_in_shape():
    def model():
        return lax.cond(True, normal, lambda: normal("x", jnp.zeros(2)).sum())

    with model_error("'x'", "(2,)", "its own name"):
        pp.trace(model)(KEY)


def geometric():
    def flip(state):
        return state[0] + 1, pp.sample("stop", dist.Bernoulli(0.25))

    return lax.while_loop(lambda state: state[1] == 0, flip, (0, 0))[0]


@pytest.mark.slow
def test_while_loop_can_be_simulated():
    counts = pp.trace(lanes(geometric, 4000))(KEY).output
    assert z_independent(counts, 4) < MAX_Z
    assert z_independent(counts == 1, 0.25) < MAX_Z
    draws = prior(lambda: pp.deterministic("count", geometric()))
    assert z_independent(draws["count"], 4) < MAX_Z


@pytest.mark.parametrize(
    "score",
    [
        lambda: pp.log_density(geometric)({"stop": 1}),
        lambda: pp.trace(geometric)(KEY).log_density,
        lambda: pp.unconstrain(geometric)(),
        lambda: pp.trace(pp.condition(geometric, {"stop": 1}))(KEY),
    ],
)
def test_while_loop_cannot_be_scored(score):
    with model_error("'stop'", "while_loop", "lax.scan", "test_control_flow.py"):
        score()


@jax.custom_jvp
def custom(loc):
    return normal("x", loc)


custom.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def loop_with_site(a):
    return lax.scan(lambda c, _: (c + a * normal(), None), 0.0, length=3)[0]


REFUSED = {
    "batched map": lambda: lax.map(lambda m: normal("x", m), jnp.zeros(4), batch_size=2),
    "ragged map": lambda: lax.map(lambda m: normal("x", m), jnp.zeros(5), batch_size=2),
    "associative_scan": lambda: lax.associative_scan(lambda a, b: normal("x", a + b), jnp.zeros(4)),
    "custom_jvp": lambda: custom(0.0),
    "grad of custom_jvp": lambda: jax.grad(jax.jit(lambda m: custom(m)))(0.0),
    "grad": lambda: jax.grad(lambda m: normal("x", m))(0.0),
    "grad beside a site": lambda: jax.grad(lambda m: m * normal())(0.0),
    "grad of scan": lambda: jax.grad(loop_with_site)(1.0),
    "grad of vmap": lambda: jax.grad(lambda m: jax.vmap(lambda a: normal("x", a))(m).sum())(
        jnp.ones(2)
    ),
    "eval_shape": lambda: jax.eval_shape(lambda: normal()).shape,
    "while condition": lambda: lax.while_loop(lambda c: normal() > c, lambda c: c + 1, 0.0),
}


@pytest.mark.parametrize("model", REFUSED.values(), ids=REFUSED)
def test_a_site_is_never_skipped(model):
    with model_error("'x'", "test_control_flow.py"):
        pp.trace(model)(KEY)


def test_custom_gradients_without_sites_are_kept():
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def model():
        pp.factor("f", lax.map(doubled_gradient, normal("x", jnp.zeros(2))))

    close(jax.grad(pp.log_density(model))({"x": jnp.zeros(2)})["x"], [2.0, 2.0])


@pytest.mark.slow
def test_importing_changes_no_option_and_no_jaxpr_without_sites():
    script = """
import os, jax, jax.numpy as jnp, numpyro
from jax import lax
def jaxpr():
    def f(x):
        x = lax.scan(lambda c, a: (c * a, c), x, jnp.ones(3))[0]
        x = lax.cond(x > 0, jnp.sin, jnp.cos, x)
        return lax.while_loop(lambda c: c < 3, lambda c: c + 1, x)
    return str(jax.make_jaxpr(jax.vmap(f))(jnp.ones(2)))
before = jaxpr(), dict(jax.config.values), dict(os.environ)
import probprim, probprim.inference
assert before == (jaxpr(), dict(jax.config.values), dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_jaxs_next_scan_is_right_or_refused():
    script = """
import jax, numpyro.distributions as dist, probprim as pp
model = lambda: jax.lax.scan(lambda c, _: (pp.sample("x", dist.Normal(c)), None), 0.0, length=3)
try:
    assert pp.trace(model)(jax.random.key(0)).values["x"].shape == (3,)
except pp.ModelError as error:
    assert "'x'" in str(error)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"JAX_SCAN3": "1"})
