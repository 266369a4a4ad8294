"""Lets probprim vectorise a `pure_callback` that was given no `vmap_method`."""

from typing import Any

import jax
from jax.interpreters import batching

from . import stack


def call_once_for_each_lane() -> None:
    """Makes probprim's own `vmap`s call such a callback once for each lane, in turn.

    The user wrote no `vmap`, so had no reason to choose a method. Where no frame of probprim's is
    on the stack, JAX still refuses. This replaces JAX's batching rule. The calls cannot be
    rewritten as a model is staged, since a derivative rule is traced later.
    """
    (eqn,) = jax.make_jaxpr(lambda: jax.pure_callback(float, jax.ShapeDtypeStruct((), "f")))().eqns
    usual = batching.fancy_primitive_batchers[eqn.primitive]

    def rule(*args: Any, vmap_method: str | None, **params: Any) -> Any:
        if vmap_method is None and stack.is_under_probprim(besides=__name__):
            vmap_method = "sequential"
        return usual(*args, vmap_method=vmap_method, **params)

    batching.fancy_primitive_batchers[eqn.primitive] = rule
