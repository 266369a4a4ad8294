"""Summaries and DataFrames of draws, and the batches in which predictions are made."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, close, model_error, tolerated
from scipy import optimize, stats

import probprim as pp
from probprim import inference
from probprim._util import cache, memory


def farms(d):
    level = pp.sample("level", dist.Normal(0, 5), sample_shape=d.farm.nunique())
    pp.sample("crop", dist.Normal(level[d.farm]), obs=d.crop)


FARMS = pd.DataFrame({"farm": ["oak", "elm"], "crop": [1.0, 2.0]})


def test_an_interval_has_its_probability():
    gamma = stats.gamma(3)
    draws = inference.draws({"x": gamma.ppf((np.arange(20_000) + 0.5) / 20_000)})
    row = draws.summary(prob=0.95)["x"]
    assert list(row) == ["mean", "sd", "q2.5", "q50", "q97.5"]
    close([row["q2.5"], row["q97.5"]], list(gamma.interval(0.95)), 1e-3)
    below = optimize.brentq(lambda p: np.diff(gamma.pdf(gamma.ppf([p, p + 0.8])))[0], 1e-9, 0.1)
    row = draws.summary(prob=0.8, interval="hdi")["x"]
    close([row["hdi_low"], row["hdi_high"]], list(gamma.ppf([below, below + 0.8])), 1e-3)
    with model_error("prob is 95", "0.95"):
        draws.summary(prob=95)
    with model_error("interval is 'eti'", "central"):
        draws.summary(interval="eti")


RESULTS = {
    "mcmc": (inference.mcmc(farms, num_warmup=200, num_samples=500), ["chain", "draw"]),
    "laplace": (inference.laplace(farms), ["draw"]),
    "predict": (lambda key, d: pp.predict(farms, num_samples=50)(key, {}, d), ["draw"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_a_dataframe_has_the_draws_of_the_summary(name):
    run, index = RESULTS[name]
    with tolerated(*TOO_SHORT):
        result = run(KEY, FARMS)
        table = result.summary("level", prob=0.5).to_dataframe()
        shortest = result.summary(prob=0.5, interval="hdi").to_dataframe()[:2]
    frame = result.to_dataframe()
    assert list(frame)[:2] == list(table.index) == ["level[elm]", "level[oak]"]
    assert frame.index.names == index and list(result.to_dataframe("level")) == list(table.index)
    close(table["mean"].values, frame.mean().values[:2])
    close(table["q25"].values, frame.quantile(0.25).values[:2])
    assert (shortest.hdi_high - shortest.hdi_low <= table.q75 - table.q25 + 0.02).all()


def test_a_dataframe_heeds_the_weights():
    weighted = inference.draws({"x": np.arange(200.0)}, log_weights=np.log(np.arange(200) + 1e-9))
    close(weighted.to_dataframe().x.mean(), np.average(range(200), weights=range(200)), 0.01)
    with model_error("sites has 'z'"):
        weighted.to_dataframe("z")


@pytest.mark.slow
def test_the_dataframe_of_particles_heeds_their_weights():
    def model():
        step = lambda _, y: (pp.sample("y", dist.Normal(pp.sample("x", dist.Normal())), obs=y),) * 2  # noqa: E731
        jax.lax.scan(step, 0.0, jnp.array([1.0]))

    particles = inference.particle_filter(model, num_particles=4000)(KEY)
    # The posterior is N(0.5, 0.5), and the weights leave over half of the particles effective.
    draws = particles.to_dataframe()["x[0]"]
    assert abs(draws.mean() - 0.5) < MAX_Z * (0.5 / 2000) ** 0.5
    close(particles.summary(prob=0.5)["x[0]"]["q25"], draws.quantile(0.25))


def line(x):
    pp.deterministic("mean", pp.sample("b", dist.Normal()) * x)


B, X = np.arange(12.0).reshape(3, 4), np.array([1.0, 10.0])


def test_predictions_are_a_dict_and_a_pytree_that_know_their_draws():
    drawn = pp.predict(line)(KEY, {"b": B}, X)
    assert isinstance(drawn, dict) and list(drawn) == ["mean"] and not hasattr(drawn, "active")
    copies = [drawn, jax.jit(lambda x: x)(drawn), pickle.loads(pickle.dumps(drawn)), drawn.copy()]
    for one in (*copies, jax.tree.map(lambda x: x.reshape(12, 2), drawn)):
        close(one.summary().column("mean"), [5.5, 55.0])
    assert drawn.to_dataframe().loc[(2, 1), "mean[1]"] == 90
    close(jax.tree.map(lambda x: x[:, 0], drawn).summary().column("mean"), [4.0, 40.0])
    close(jax.tree.map(lambda x: x.mean(-1), drawn).summary()["mean"]["mean"], 30.25)
    gap = drawn | {"gap": drawn["mean"][..., 1] - drawn["mean"][..., 0]}
    close(gap.summary("gap")["gap"]["mean"], 49.5)
    with model_error("which axes"):
        (drawn | {"other": np.zeros(7)}).summary()
    with model_error("outside jit"):
        jax.jit(lambda x: x.summary())(drawn)


def test_the_axes_of_num_samples_are_draws_and_those_of_vmap_are_runs():
    repeated = pp.predict(line, num_samples=5)(KEY, {"b": B}, X)
    assert repeated.to_dataframe().index.names == ["chain", "draw", "repeat"]
    assert list(repeated.summary()) == ["mean[0]", "mean[1]"]
    runs = jax.vmap(lambda x: pp.predict(line)(KEY, {"b": B}, x))(X)
    close(runs.summary()["run 1: mean"]["mean"], 55.0)
    assert runs.to_dataframe().index.names == ["run", "chain", "draw"]
    singles = jax.vmap(lambda b: pp.predict(line)(KEY, {"b": b}, X))(B[0])
    close(singles.summary().column("mean"), [1.5, 15.0])
    assert pp.predict(line)(KEY, {"b": 2.0}, X).to_dataframe().values.tolist() == [[2, 20]]


def branching(x):
    k = pp.sample("k", dist.Bernoulli(0.5))
    e = jax.lax.cond(k, lambda: pp.sample("e", dist.Uniform(4, 6)), lambda: 0.0)
    pp.sample("y", dist.Poisson(jnp.exp(pp.sample("b", dist.Normal()) * x) + e))


@pytest.mark.slow
def test_a_draw_that_was_not_made_is_left_out():
    drawn = pp.predict(branching, num_samples=100)(KEY, {}, X / 10)
    frame = drawn.to_dataframe()
    assert frame.e.isna().equals(frame.k == 0) and frame.k.dtype.kind == "i"
    close(drawn.summary()["e"]["mean"], frame.e.mean())
    assert drawn.summary()["e"]["q5"] > 4


@pytest.fixture
def with_batches(monkeypatch):
    def of(num_elements):
        monkeypatch.setattr(memory, "_AT_ONCE_ON_A_CPU", num_elements)
        monkeypatch.setattr(cache, "_entries", type(cache._entries)())

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    "samples, num_samples", [({"b": B[:, :3] / 9}, None), ({"b": B[0] / 3}, 7)]
)
def test_draws_do_not_depend_on_the_size_of_a_batch(samples, num_samples, with_batches):
    def run():
        predict = pp.predict(branching, num_samples=num_samples, check=False)
        return predict(KEY, samples, np.linspace(0, 1, 50))

    whole = run()
    with_batches(200)
    assert "scan" in str(jax.make_jaxpr(run)())
    close(run(), whole, 0)


@pytest.mark.slow
def test_batches_work_under_jit_vmap_and_grad(with_batches):
    with_batches(10)

    def total(b, x):
        return (pp.predict(line)(KEY, {"b": b}, x)["mean"] ** 2).sum()

    b, xs = np.arange(11.0), np.stack([X, 2 * X])
    assert "scan" in str(jax.make_jaxpr(total)(b, X))
    by_b, by_x = jax.jit(jax.vmap(jax.grad(total, (0, 1)), (None, 0)))(b, xs)
    close(by_b, 2 * b * (xs**2).sum(1, keepdims=True))
    close(by_x, 2 * xs * (b**2).sum())


@pytest.mark.parametrize("count", [7, 8])
def test_batches_work_under_shard_map(count, with_batches):
    with_batches(4)
    mesh, by_device = jax.make_mesh((1,), ("i",)), jax.sharding.PartitionSpec("i")

    def products(x):
        return memory.map_in_batches(lambda b: b * x, jnp.arange(count))

    with jax.set_mesh(mesh):
        found = jax.shard_map(products, out_specs=by_device)(jax.device_put(X, by_device))
    close(found, np.outer(range(count), X))


def noisy(x):
    pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "num_draws, num_samples", [((4, 1000), None), ((), 4001), ((4001,), None), ((2,), 2000)]
)
def test_the_work_takes_little_memory_beside_the_result(num_draws, num_samples):
    predict = jax.jit(pp.predict(noisy, num_samples=num_samples))
    compiled = predict.lower(KEY, {"b": np.ones(num_draws)}, np.ones(50_000)).compile()
    used = compiled.memory_analysis()
    assert used.temp_size_in_bytes < 0.1 * used.output_size_in_bytes


@pytest.mark.parametrize(
    "group, file",
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/b/memory.limit_in_bytes")],
)
def test_a_containers_limit_is_heeded(group, file, tmp_path, monkeypatch):
    for path, text in (("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "500000000")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text + "\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    expected = model_error("4,000 predictive draws", "'y'", "0.8 GB", "0.4 GB", "fewer rows")
    with jax.default_device("cpu"), expected:
        pp.predict(noisy)(KEY, {"b": np.ones(4000)}, np.ones(50_000))


UNDER_A_LIMIT = """
import resource, jax, numpy as np, numpyro.distributions as dist, probprim as pp
predict = pp.predict(lambda x: pp.sample("y", dist.Normal(pp.sample("b", dist.Normal()) * x)))
run = lambda rows: predict(jax.random.key(0), {"b": np.ones(4000)}, np.ones(rows))["y"].shape
run(10)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 10**9,) * 2)
print(run(1000))
run(100_000)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_limit_on_the_address_space_is_heeded():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True)
    assert done.stdout == "(4000, 1000)\n"
    assert "ModelError" in done.stderr and "would take 1.6 GB" in done.stderr
