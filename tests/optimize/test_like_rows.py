"""Like rows are summed once, and only where a row's term depends on its own data alone."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close

import probprim as pp

ROWS = 1500
RNG = np.random.default_rng(0)
GROUP, X, Y = (RNG.integers(n, size=ROWS) for n in (5, 3, 2))
ALIKE = {
    "indexed": lambda b, group, x: b[group] * x,
    "a design": lambda b, group, x: jnp.stack([x, x**2, jnp.ones(ROWS)], 1) @ b[:3] + b[group - 1],
    "centred": lambda b, group, x: b[group] * (x - x.mean()),
}
UNALIKE = {
    "a time": lambda b, group, x: b[group] * x + b[0] * jnp.arange(ROWS) / ROWS,
    "a running sum": lambda b, group, x: b[group] * jnp.cumsum(x) / ROWS,
    "one row set": lambda b, group, x: b[group] * jnp.asarray(x).at[700].set(9.0),
    "reversed": lambda b, group, x: b[group] * jnp.asarray(x)[::-1],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALIKE, *UNALIKE])
def test_the_density_and_its_derivatives_are_unchanged(x64, name):
    def model(group, x, y):
        logits = (ALIKE | UNALIKE)[name](pp.sample("b", dist.Normal(), sample_shape=5), group, x)
        pp.sample("y", dist.Bernoulli(logits=logits), obs=y)

    def facts(density):
        return jax.value_and_grad(density)(point), jax.hessian(density)(point)

    plain, point = pp.unconstrain(model)(GROUP, 1.0 * X, Y), np.linspace(-1, 1, 5)
    ready = jax.jit(lambda target: target.precompute())(plain)
    close(*jax.jit(lambda *each: [facts(x.log_density) for x in each])(ready, plain), 1e-9)
    # There are 30 kinds of row, which are rounded up to 32.
    assert any(np.shape(x) == (32,) and x.dtype.kind == "f" for x in jax.tree.leaves(ready)) == (
        name in ALIKE
    )
