"""Makes it an error to take a derivative that JAX would compute wrongly.

The guard is a primitive that returns its operand, and whose derivative rule raises the error. To
refuse only a higher derivative, the rule passes the tangent on, and guards the value again for one
order less.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .errors import ModelError
from .stack import user_source


def may_vary(tree: Any) -> list[jax.Array]:
    """Returns the leaves by which a derivative might be taken, now or after `jit`."""
    traced = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return [x for x in traced if jnp.issubdtype(x.dtype, jnp.floating)]


class Refusal(NamedTuple):
    """The parts of a `ModelError` that is raised for a derivative of this `order`.

    With no `source`, the error names the user's line that takes the derivative.
    """

    problem: str
    source: str | None
    remedy: str
    order: int = 1

    def guard(self, x: Any) -> Any:
        """Returns `x`, made to raise the error if a derivative of that order passes through it."""
        return _guard_p.bind(x, refusal=self) if may_vary(x) else x


def refuse_derivative_by(tree: Any, problem: str, source: str | None, remedy: str) -> None:
    """Makes it a `ModelError` to differentiate by anything that the tree's arrays depend on."""
    for x in may_vary(tree):
        Refusal(problem, source, remedy).guard(x)


def _differentiate(primals: list, tangents: list, refusal: Refusal) -> tuple:
    """Raises the refusal's error, or passes the tangent on and refuses one order less."""
    if refusal.order == 1:
        raise ModelError(refusal.problem, refusal.source or user_source(), refusal.remedy)
    return refusal._replace(order=refusal.order - 1).guard(primals[0]), tangents[0]


_guard_p = core.Primitive("not_differentiated")
_guard_p.def_impl(lambda x, **_: x)
_guard_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_guard_p, lambda context, x, **_: [x])
batching.defvectorized(_guard_p)
ad.primitive_jvps[_guard_p] = _differentiate
