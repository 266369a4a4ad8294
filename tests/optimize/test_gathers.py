"""Sums by group on an accelerator, against NumPy's and against the CPU's scatters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import as_on_an_accelerator, close

import probprim as pp
from probprim.optimize import gathers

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
    found = jax.jit(lambda x: gathers.totals(rows, gathers.tables(x, num_groups)))(owners)
    close(found, np.bincount(owners, rows, num_groups + 1)[:-1], 0)


USES = {
    "rows of a matrix": lambda effects: effects[GROUP - 2].prod(1),
    "out of range": lambda effects: effects[:, 0].at[GROUP + 3].get(mode="fill", fill_value=1.0),
    "segment sum": lambda effects: jax.ops.segment_sum(jnp.sin(effects[0, 0] * Y), GROUP, 5)[
        GROUP[::-1]
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_a_gradient_by_group_has_no_scatter_and_no_sort(name, x64):
    def model():
        effects = pp.sample("effects", dist.Logistic(), sample_shape=(5, 2))
        pp.sample("y", dist.Cauchy(USES[name](effects)), obs=Y)

    def derivatives():
        density = pp.unconstrain(model)().precompute().log_density
        text = str(jax.make_jaxpr(jax.grad(density))(Y[:10]))
        both = jax.jit(lambda x: (jax.grad(density)(x), jax.hessian(density)(x)))(Y[:10])
        return bool(re.search(r"= (scatter-add|sort)\[", text)), jax.device_get(both)

    with jax.default_device("cpu"):
        has_scatter, expected = derivatives()
    with as_on_an_accelerator():
        still_has, found = derivatives()
    assert has_scatter and not still_has
    close(found, expected, 1e-10)
