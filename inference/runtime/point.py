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


def first_order_density(target: Target, x: jax.Array) -> jax.Array:
    """Returns the log density, in a form that is right in its value and first derivative only.

    It shares the trace of `evaluate`, so the model is not traced again.
    """
    fixed, value, gradient = evaluate(target, jax.lax.stop_gradient(x))
    return value + (gradient * (x - fixed)).sum()


@cached
def _evaluator(structure: Hashable) -> Callable[[Target, jax.Array], Point]:
    """Returns the jitted `evaluate` for targets of one structure.

    All of a run's programs share its one trace, which JAX forgets when the cache does.
    """

    def evaluate(target: Target, x: jax.Array) -> Point:
        return Point(x, *jax.value_and_grad(target.log_density)(x))

    return jax.jit(evaluate, inline=True)
