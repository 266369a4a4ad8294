"""`OnTarget`: an approximation over a `Target`'s flat vector, as a `Fit` holds it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

import probprim as pp
from probprim._util.memory import map_in_batches

from ..initialization.approximations import Approximation, LowRank, Mixture
from ..results.fitted import Draws
from ..runtime import executors, machine, noise
from . import fit_bijection


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnTarget:
    """A target, and the approximation over its flat vector, which is `params`."""

    target: pp.Target
    params: Any
    model_params: Any = None
    task: Any = None  # If there are model parameters, what makes the model for others.

    is_custom = False

    @property
    def names(self) -> list[str]:
        return list(self.target.sources)

    def sample(self, key: jax.Array, count: int) -> Draws:
        return call(_sample, (count,), self.target, self.params, key)

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return call(log_weights, (count,), self.target, self.params, key)

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        if angles := self.target.angles:
            raise pp.ModelError(
                f"the fit has no density for {angles[0]!r}: it is of a point in the plane, and the "
                "angle is that point's direction.",
                self.target.sources[angles[0]],
                "Use its draws, or fit a custom_guide with a circular distribution.",
            )
        x = self.target.unconstrain(values)
        return call(_log_prob, (), self.target, self.params, x)

    @functools.cached_property
    def transport(self) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        q = self.params
        if isinstance(q, Mixture):
            return fit_bijection.matched_gaussian(self, self.target)
        own = (
            fit_bijection.of_low_rank(q)
            if isinstance(q, LowRank)
            else functools.partial(fit_bijection.bijection, q)
        )

        def whole(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            y, first = own(fit_bijection.as_noise(z, self.target.size))
            x, second = self.target.transport(y)
            return x, first + second

        return whole


def call(fun: Callable, static: tuple, *args: Any) -> Any:
    """Returns `fun(*static, *args)`, from an optimised program under an algorithm's settings."""
    with machine.settings():
        return executors.current().call(fun, static, *args, hot=True)


def _draw(count: int, q: Approximation, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return q.draw(noise.normal_rows(noise.derive(noise.seed_of(key), 0), count, q.noise_size))


def _sample(count: int, target: pp.Target, q: Approximation, key: jax.Array) -> Draws:
    return map_in_batches(lambda x: Draws.of(target.trace(x)), _draw(count, q, key)[0])


def log_weights(count: int, target: pp.Target, q: Approximation, key: jax.Array) -> jax.Array:
    """Returns log p - log q at the `count` draws that `_sample` makes from the same key."""
    x, log_q = _draw(count, q, key)
    return map_in_batches(target.log_density, x) - log_q


def _log_prob(target: pp.Target, q: Approximation, x: jax.Array) -> jax.Array:
    """Returns the approximation's log density of the constrained values that `x` stands for."""
    log_jacobian = target.log_density(x) - target.trace(x).log_density
    return q.log_prob(x[None])[0] - log_jacobian
