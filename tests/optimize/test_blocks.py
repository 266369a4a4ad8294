"""A sum by blocks is the plain sum, and is used only where rows are apart."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close

import probprim as pp
from probprim.optimize import blocks

pytestmark = pytest.mark.slow
ROWS = 1009  # A prime, so that the last block overlaps.
RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(ROWS, 3)), RNG.integers(2, size=ROWS), RNG.integers(3, size=ROWS)
APART = {
    "product": lambda x, b: x @ b,
    "by group": lambda x, b: jnp.tanh(b[GROUP] * x[:, 0]),
    "layers": lambda x, b: jax.nn.relu(x @ jnp.outer(b, b)) @ b,
}
JOINED = {
    "accumulated": lambda x, b: jnp.cumsum(x @ b) / ROWS,
    "reversed": lambda x, b: x @ b + (x @ b**2)[::-1],
    "shuffled": lambda x, b: (x @ b)[np.arange(ROWS) * 7 % ROWS],
    "centred": lambda x, b: x @ b - jnp.tanh(x @ b).mean(),
}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(blocks, "CACHE_BYTES", 2**12)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**11)


def target_of(logits, x=X):
    def model(x):
        b = pp.sample("b", dist.Normal(), sample_shape=3)
        pp.sample("y", dist.Bernoulli(logits=logits(x, b)), obs=Y)

    return pp.unconstrain(model)(x)


def has_blocks(target, **options):
    density = jax.make_jaxpr(lambda x: target.precompute(**options).log_density(x))
    return "scan" in str(density(np.zeros(3)))


def assert_same(measure, target, tolerance):
    def both(target, x):
        return [measure(one.log_density)(x) for one in (target.precompute(), target)]

    close(*jax.jit(both)(target, np.cos(np.arange(3))), tolerance)


@pytest.mark.parametrize("name", APART | JOINED)
def test_the_value_and_gradient_are_kept(name, x64):
    target = target_of((APART | JOINED)[name])
    assert name == "centred" or has_blocks(target) == (name in APART)
    assert_same(jax.value_and_grad, target, 1e-10)


def test_higher_and_batched_derivatives_in_float32_and_the_switch():
    def measure(density):
        gradients = jax.vmap(jax.grad(density))
        return lambda x: (density(x), jax.hessian(density)(x), gradients(jnp.stack([x, -x])))

    target = target_of(APART["product"])
    assert has_blocks(target) and not has_blocks(target, sufficient_statistics=False)
    assert_same(measure, target, 1e-4)


def test_the_gradient_in_the_data_is_kept(x64):
    def slope(prepare):
        return jax.jit(
            jax.grad(lambda x: prepare(target_of(APART["product"], x)).log_density(X[0]))
        )

    close(slope(pp.Target.precompute)(X), slope(lambda target: target)(X), 1e-10)
