"""Keeps a NaN that does not reach a function's value out of its derivatives.

In a masked row the backward pass multiplies a cotangent of 0 by what the forward pass saved. If a
predictor was NaN, so is the product. Any finite number in its place gives the right 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .layout import PyTree


def ignoring_unused_nan(fun: Callable[..., jax.Array], *args: PyTree) -> jax.Array:
    """`fun(*args)`, a scalar, whose first and second derivatives ignore such a NaN."""
    leaves, tree = jax.tree.flatten(args)

    def flat(*leaves: Any) -> jax.Array:
        return fun(*jax.tree.unflatten(tree, leaves))

    def rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        moving = _moving(tangents)

        def value_and_gradient(*primals: Any) -> tuple[jax.Array, tuple]:
            value, pull_back = jax.vjp(_of(flat, primals, moving), *(primals[i] for i in moving))
            return value, _without_nan(pull_back)(jnp.ones_like(value))

        value, gradient = _with_clean_tangents(value_and_gradient)(*primals)
        slopes = ((slope * tangents[i]).sum() for slope, i in zip(gradient, moving))
        return value, sum(slopes, jnp.zeros_like(value))

    guarded = jax.custom_jvp(flat)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(*leaves)


def _with_clean_tangents(fun: Callable) -> Callable:
    def rule(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        moving = _moving(tangents)
        out, linear = jax.linearize(_of(fun, primals, moving), *(primals[i] for i in moving))
        return out, _without_nan(linear)(*(tangents[i] for i in moving))

    guarded = jax.custom_jvp(fun)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded


def _moving(tangents: tuple) -> list[int]:
    return [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero) and _is_real(x)]


def _of(fun: Callable, args: tuple, moving: list[int]) -> Callable:
    """`fun` as a function of the arguments at these positions."""
    return lambda *xs: fun(*(dict(enumerate(args)) | dict(zip(moving, xs))).values())


def _without_nan(linear: Callable) -> Callable:
    """JAX's linear functions are pytrees, whose leaves are what the forward pass saved."""
    return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 1, x) if _is_real(x) else x, linear)


def _is_real(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
