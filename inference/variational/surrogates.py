"""The parts from which an objective is made whose derivatives of every order are unbiased.

A gradient estimator is the gradient of a surrogate, in which draws and weights are held constant.
Its mean is right at every value of the parameters, so its own derivative is an unbiased second
derivative. In that derivative the draws and weights must move again, which `stop_gradient` would
prevent. A draw that cannot move, such as a discrete one, is weighed by a likelihood ratio instead,
as in DiCE (Foerster et al. 2018).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from probprim._util.refusals import refuse_derivative_by


@jax.custom_jvp
def held_once(tree: Any, objective: jax.Array) -> Any:
    """Returns the tree, as a constant to the first derivative and as it is to any later one.

    The first derivative is the first that reaches the tree or `objective`. That argument lets all
    the holds in one estimator agree on which derivative it is.
    """
    return tree


def _hold(primals: tuple, _: tuple) -> tuple[Any, Any]:
    return primals[0], jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), primals[0])


held_once.defjvp(_hold, symbolic_zeros=True)


def likelihood_ratio(log_prob: jax.Array) -> jax.Array:
    """Returns 1, with the derivatives of a draw's probability relative to its present value."""
    return jnp.exp(finite_or_zero(log_prob - jax.lax.stop_gradient(log_prob)))


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0.0)


def with_gradient_of(surrogate: jax.Array, value: jax.Array, kink: str | None) -> jax.Array:
    """Returns `value`, whose first derivative is the surrogate's, or 0 if it is not finite.

    The value that `jax.value_and_grad` returns can be differentiated too, so its own derivatives
    must be unbiased. With a `kink`, which is an error's message, a second derivative is refused.
    """

    @jax.custom_jvp
    def estimate(surrogate: jax.Array, value: jax.Array) -> jax.Array:
        return value

    @estimate.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        if kink:
            refuse_derivative_by(primals[0], "the objective has no second derivative.", None, kink)
        return primals[1], jnp.where(jnp.isfinite(primals[1]), tangents[0], 0.0)

    return estimate(surrogate, value)
