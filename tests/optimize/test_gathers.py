"""Sums by group on an accelerator, against NumPy's and against the CPU's scatters."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import as_on_an_accelerator, close
from jax.interpreters import partial_eval

import probprim as pp
from probprim.optimize import chunks, gram_schmidt

RNG = np.random.default_rng(0)
GROUP, Y = RNG.choice(5, 200, p=[0.9, 0.05, 0.05, 0, 0]), RNG.normal(size=200)


@pytest.mark.parametrize(
    ("owners", "num_groups"),
    [
        (np.zeros(1, int), 1),
        (np.full(20_000, 3), 1000),
        (np.minimum(RNG.zipf(1.5, 20_000), 1000), 1000),
        (RNG.integers(0, 5001, 300), 5000),
    ],
)
def test_the_tables_add_up_groups_of_any_sizes(owners, num_groups):
    rows = np.arange(len(owners)) % 7 + 1.0
    sums_of = functools.partial(chunks.sums, rows)
    found = jax.jit(lambda x: chunks.totals(sums_of, chunks.tables(x, num_groups)))(owners)
    close(found, np.bincount(owners, rows, num_groups + 1)[:-1], 0)


# With these uses of the effects, no sum by group reads stored rows.
CHEAP = {
    "one column": lambda effects: effects[:, 0][GROUP] + effects[0, 1] * Y[::-1],
    "two columns": lambda effects: effects[GROUP, 0] + effects[GROUP, 1] * Y[::-1],
    "picked columns": lambda effects: effects[GROUP][:, 0] + effects.T[:, GROUP][1] * Y[::-1],
    "unpacked columns": lambda effects: jnp.multiply(
        *effects.at[GROUP + 3].get(mode="fill", fill_value=2.0).T
    ),
    "crossed": lambda effects: jax.nn.softplus(effects[:, 0][GROUP] * effects[0][GROUP[::-1] % 2]),
    "out of range": lambda effects: effects[:, 0].at[GROUP + 3].get(mode="fill", fill_value=1.0),
    "segment sum": lambda effects: jax.ops.segment_sum(jnp.sin(effects[0, 0] * Y), GROUP, 5)[
        GROUP[::-1]
    ],
}
USES = CHEAP | {
    "rows of a matrix": lambda effects: effects[GROUP - 2].prod(1),
    "columns of a matrix": lambda effects: effects.T[:, GROUP].prod(0),
    "part of each row": lambda effects: jnp.tile(effects, 2)[GROUP, 1:].prod(1),
    "along an axis": lambda effects: jnp.take_along_axis(effects, GROUP.reshape(100, 2), 0).ravel(),
    "segments of a matrix": lambda effects: jax.ops.segment_sum(
        jnp.sin(Y[:, None] * effects[0]), GROUP, 5
    )[GROUP[::-1]].prod(1),
    "picked rows": lambda effects: jnp.tile(effects[GROUP][100:, 0], 2),
    "fixed in a scan": lambda effects: jax.lax.scan(
        lambda rows, column: (jnp.sin(rows) + column[GROUP], None), jnp.zeros(200), effects.T
    )[0],
    "changing in a scan": lambda effects: jax.lax.scan(
        lambda rows, group: (jnp.sin(rows) + effects[group, 0], None),
        jnp.zeros(200),
        np.stack([GROUP, GROUP[::-1]]),
    )[0],
    "rows that mix": lambda effects: jnp.cumsum(effects[:, 0][GROUP]) / 200,
}


def cauchy(use, y):
    effects = pp.sample("effects", dist.Logistic(), sample_shape=(5, 2))
    pp.sample("y", dist.Cauchy(USES[use](effects)), obs=y)


def live_steps(closed):
    return str(partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[0])


def compared_with_a_cpu(target):
    """Checks an accelerator's gradients and Hessian, and returns the live steps of its gradient."""

    def derivatives(density):
        points = jnp.array(Y[:30]).reshape(3, 10)
        return jax.vmap(jax.value_and_grad(density))(points), jax.hessian(density)(points[0])

    expected = jax.device_get(jax.jit(lambda: derivatives(target.log_density))())
    with as_on_an_accelerator():
        ready = jax.jit(lambda x: x.precompute())(target)
        close(jax.jit(lambda x: derivatives(x.log_density))(ready), expected, 1e-10)
        return live_steps(jax.make_jaxpr(jax.grad(pp.Target.log_density, 1))(ready, Y[:10]))


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_a_gradient_by_group_has_no_scatter_and_stores_only_dear_rows(use, x64):
    steps = compared_with_a_cpu(pp.unconstrain(functools.partial(cauchy, use))(Y))
    assert not re.search(r"= (scatter-add|sort)\[", steps)
    # Rows that are stored get one more for the padding.
    assert bool(re.search(r"f64\[[2346]01[],]", steps)) == (use not in CHEAP)


@pytest.mark.slow
def test_like_rows_are_added_up_by_group_with_no_scatter(x64):
    def model(group, y):
        effects = pp.sample("effects", dist.Logistic(), sample_shape=10)
        pp.sample("y", dist.Bernoulli(logits=effects[group]), obs=y)

    steps = compared_with_a_cpu(pp.unconstrain(model)(GROUP.repeat(10), (Y > 0).repeat(10)))
    assert "f64[6]" in steps  # Three groups have rows, and each has both answers.
    assert not re.search(r"= (scatter-add|sort)\[", steps)


@pytest.mark.slow
def test_the_transport_of_nested_effects_has_no_scatter(x64):
    def model(parent, y):
        scales = pp.sample("scales", dist.HalfNormal(), sample_shape=2)
        outer = pp.sample("outer", dist.Normal(0, scales[0]), sample_shape=2)
        inner = pp.sample("inner", dist.Normal(outer[parent], scales[1]))
        pp.sample("y", dist.Normal(inner[GROUP]), obs=y)

    target = pp.unconstrain(model)(np.array([0, 1, 1, 1, 0, 1]), Y).reparameterize()
    assert not re.search(r"= (scatter-add|sort)\[", compared_with_a_cpu(target))


@pytest.mark.slow
def test_many_rows_are_projected_by_group_in_float32_with_no_scatter(accelerator):
    rng = np.random.default_rng(0)
    group, (x, y) = rng.integers(3, size=200_000), rng.normal(3, 1, (2, 200_000))
    project = jax.jit(gram_schmidt.project_out_by_group, static_argnums=(1, 3))
    arguments, lengths = (np.stack([x, y])[:, None], 1, group, 3), np.bincount(group, x * x) ** 0.5
    expected = np.stack([lengths, np.bincount(group, x * y) / lengths])
    close(project(*arguments)[0][:, 0], expected, 1e-6)
    assert not re.search(r"f\d+\[\S+ = scatter-add", live_steps(project.trace(*arguments).jaxpr))


@pytest.mark.slow
@pytest.mark.parametrize("use", ["one column", "segment sum"])
def test_a_gradient_by_group_has_its_derivative_in_the_data(use, x64):
    def slopes(prepare, y):
        target = prepare(pp.unconstrain(functools.partial(cauchy, use))(y))
        return jax.value_and_grad(target.log_density)(Y[:10])

    def change(prepare):
        return jax.jit(lambda: jax.jvp(functools.partial(slopes, prepare), (Y,), (Y[::-1],)))()

    expected = jax.device_get(change(lambda target: target))
    with as_on_an_accelerator():
        close(change(pp.Target.precompute), expected, 1e-10)
