"""`Point`: a position with the log density and its gradient there."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

from probprim import Target
from probprim._util.cache import cached

from .arrays import namespace


class Point(NamedTuple):
    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array

    @property
    def is_finite(self) -> jax.Array:
        is_finite = namespace(self.gradient).isfinite
        return is_finite(self.log_density) & is_finite(self.gradient).all()


def evaluate(target: Target, x: jax.Array) -> Point:
    return _evaluator(jax.tree.structure(target))(target, x)


@cached
def _evaluator(structure: Hashable) -> Callable[[Target, jax.Array], Point]:
    """A chain's start and its steps share one trace, which JAX forgets when the cache does."""

    def evaluate(target: Target, x: jax.Array) -> Point:
        return Point(x, *jax.value_and_grad(target.log_density)(x))

    return jax.jit(evaluate, inline=True)
