"""RealNVP: layers that each rescale and shift half of the coordinates, given the other half.

Such a step has a triangular Jacobian, so its inverse and its determinant are as cheap as the step
itself (Dinh et al. 2017). The halves are the even and the odd coordinates. Each network's last
matrix starts near zero, so the flow starts near the Gaussian in whose coordinates it works.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim._util.errors import usage_error

from ..initialization.approximations import log_standard_normal
from ..initialization.modes import Mode
from ..runtime import arguments, noise
from ..storage.records import record
from .guides import AutomaticGuide, Within


def flow(*, num_layers: int = 10, width: int = 32) -> AutomaticGuide:
    """Returns a RealNVP guide (Dinh et al. 2017), set up as by Agrawal, Sheldon and Domke (2020).

    It starts from the Gaussian that `vi` fits by default, and takes 3,000 steps of 100 draws.

    >>> model = lambda: pp.sample("x", dist.Gamma(20.0), sample_shape=2)
    >>> guide = inference.flow(num_layers=1, width=4)
    >>> abs(float(inference.vi(model, guide, num_steps=500)(jax.random.key(0)).elbo)) < 0.05
    True
    """
    return FlowGuide(arguments.count("num_layers", num_layers), arguments.count("width", width))


@record("couplings")
class Couplings(NamedTuple):
    """The weights of one network for each half of each layer, stacked by layer."""

    first: list[jax.Array]
    second: list[jax.Array]

    @property
    def noise_size(self) -> int:
        return (self.first[-1].shape[-1] + self.second[-1].shape[-1]) // 2

    def _halves(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x[:, 0::2], x[:, 1::2]

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        def forward(state: Any, layer: Couplings) -> Any:
            a, b, log_prob = state
            log_b, shift = _network(layer.first, a)
            b = b * jnp.exp(log_b) + shift
            log_a, shift = _network(layer.second, b)
            return (a * jnp.exp(log_a) + shift, b, log_prob - log_a.sum(1) - log_b.sum(1)), None

        start = (*self._halves(noise), log_standard_normal(noise))
        (a, b, log_prob), _ = jax.lax.scan(forward, start, self)
        return jnp.zeros_like(noise).at[:, 0::2].set(a).at[:, 1::2].set(b), log_prob

    def log_prob(self, x: jax.Array) -> jax.Array:
        def backward(state: Any, layer: Couplings) -> Any:
            a, b, log_prob = state
            log_a, shift = _network(layer.second, b)
            a = (a - shift) * jnp.exp(-log_a)
            log_b, shift = _network(layer.first, a)
            return (a, (b - shift) * jnp.exp(-log_b), log_prob - log_a.sum(1) - log_b.sum(1)), None

        start = (*self._halves(x), jnp.zeros(len(x)))
        (a, b, log_prob), _ = jax.lax.scan(backward, start, self, reverse=True)
        return log_prob + log_standard_normal(a) + log_standard_normal(b)


def _network(weights: list[jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a log scale within (-1, 1), and a shift. Each matrix's last row has its biases."""
    for matrix in weights[:-1]:
        x = jax.nn.leaky_relu(x @ matrix[:-1] + matrix[-1])
    log_scale, shift = jnp.split(x @ weights[-1][:-1] + weights[-1][-1], 2, axis=1)
    return jnp.tanh(log_scale), shift


@dataclass(frozen=True)
class FlowGuide(AutomaticGuide):
    """The guide that `flow` returns. It takes a fixed number of steps."""

    num_layers: int
    width: int

    learning_rate = 0.0025
    num_draws = 100
    num_steps = 3000

    def init(self, seed: jax.Array, size: int) -> Couplings:
        if size < 2:
            raise usage_error(
                "flow() needs at least two coordinates, and this model has one.",
                "Use the default guide, and then Fit.resample.",
            )

        def network(number: int, num_inputs: int, num_outputs: int) -> list[jax.Array]:
            sizes = [
                (num_inputs, self.width),
                (self.width, self.width),
                (self.width, 2 * num_outputs),
            ]
            return [
                (0.01 if i == 2 else (rows + 1) ** -0.5)
                * noise.normal_rows(
                    noise.derive(seed, 3 * number + i), self.num_layers, (rows + 1) * columns
                ).reshape(self.num_layers, rows + 1, columns)
                for i, (rows, columns) in enumerate(sizes)
            ]

        even, odd = size - size // 2, size // 2
        return Couplings(network(0, even, odd), network(1, odd, even))

    def means(self, params: Couplings) -> Any:
        """Returns flags that are all true, since any weight may set the mean."""
        return jax.tree.map(lambda x: np.ones(x.shape, bool), params)

    def build(self, params: Couplings, start: Mode) -> Within:
        return Within(start.diagonal if start.dense is None else start.dense, params)
