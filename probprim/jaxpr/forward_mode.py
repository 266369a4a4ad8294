"""Gradients for a function that JAX can differentiate only forwards, as one with a `while_loop`.

A custom rule computes the whole Jacobian by forward passes, and multiplies the tangents by it.
Reverse mode then has only that product to transpose. The Jacobian is wrapped in the same way, so
higher derivatives work too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .layout import PyTree
from .tangents import moving_positions, varying_only


def by_forward_mode(fun: Callable, *args: PyTree) -> PyTree:
    """Returns `fun(*args)`, whose derivatives take a forward pass for each number that moves.

    That holds for derivatives of any order.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(*leaves: Any) -> PyTree:
        return fun(*jax.tree.unflatten(tree, leaves))

    def rule(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        moving = moving_positions(tangents)

        def jacobians_and_value(*primals: Any) -> tuple[PyTree, PyTree]:
            part = varying_only(flat, primals, moving)
            both = jax.jacfwd(lambda xs: (part(*xs),) * 2, has_aux=True)
            return both([primals[i] for i in moving])

        def change(value: jax.Array, jacobians: list[jax.Array]) -> jax.Array:
            pairs = zip(jacobians, (tangents[i] for i in moving))
            return sum((jnp.tensordot(j, t, t.ndim) for j, t in pairs), jnp.zeros_like(value))

        jacobians, value = by_forward_mode(jacobians_and_value, *primals)
        return value, jax.tree.map(change, value, jacobians)

    guarded = jax.custom_jvp(flat)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(*leaves)
