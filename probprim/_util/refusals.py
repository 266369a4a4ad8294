"""Makes it an error to take a derivative that JAX would compute wrongly."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .errors import ModelError, user_source


def may_vary(tree: Any) -> list[jax.Array]:
    """Returns the leaves by which a derivative might be taken, now or after `jit`."""
    traced = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return [x for x in traced if jnp.issubdtype(x.dtype, jnp.floating)]


def refuse_derivative_by(tree: Any, problem: str, source: str | None, remedy: str) -> None:
    """Makes it a `ModelError` to differentiate by anything that the tree's arrays depend on.

    With no `source`, the error names the user's line that takes the derivative.
    """
    for x in may_vary(tree):
        _constant_p.bind(x, problem=problem, source=source, remedy=remedy)


def _refuse(*_: Any, problem: str, source: str | None, remedy: str) -> NoReturn:
    raise ModelError(problem, source or user_source(), remedy)


_constant_p = core.Primitive("not_differentiated")
_constant_p.def_impl(lambda x, **_: x)
_constant_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_constant_p, lambda context, x, **_: [x])
batching.defvectorized(_constant_p)
ad.primitive_jvps[_constant_p] = _refuse
