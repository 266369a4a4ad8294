"""Lets probprim vectorise a `pure_callback` that was given no `vmap_method`."""

from typing import Any

import jax
from jax.interpreters import batching

from .stack import calling_frames


def call_once_for_each_lane() -> None:
    """The user wrote no `vmap`, so had no reason to choose. Outside probprim, JAX still refuses.

    The calls cannot be rewritten as a model is staged, since a derivative rule is traced later.
    """
    (eqn,) = jax.make_jaxpr(lambda: jax.pure_callback(float, jax.ShapeDtypeStruct((), "f")))().eqns
    usual = batching.fancy_primitive_batchers[eqn.primitive]

    def rule(*args: Any, vmap_method: str | None, **params: Any) -> Any:
        modules = (str(frame.f_globals.get("__name__")) for frame in calling_frames())
        if vmap_method is None and any(
            x.startswith("probprim.") and x != __name__ for x in modules
        ):
            vmap_method = "sequential"
        return usual(*args, vmap_method=vmap_method, **params)

    batching.fancy_primitive_batchers[eqn.primitive] = rule
