"""Refuses the derivative of an algorithm's steps, which is not the derivative of its answer."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from probprim._util.errors import usage_error


def may_vary(tree: Any) -> list[jax.Array]:
    """The leaves by which a derivative might be taken, now or after `jit`."""
    traced = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return [x for x in traced if jnp.issubdtype(x.dtype, jnp.floating)]


def held(tree: Any) -> Any:
    """`stop_gradient`, which leaves what is not traced as it is."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if may_vary(x) else x, tree)


def refuse_derivative(tree: Any, who: str) -> None:
    """Makes it an error to differentiate by anything that these arrays depend on."""
    for x in may_vary(tree):
        _constant_p.bind(x, who=who)


def _refuse(*_: Any, who: str) -> NoReturn:
    raise usage_error(
        f"{who} cannot be differentiated: the derivative of its steps is not that of its answer.",
        "laplace, and vi with a full_rank or mean_field guide, have a first derivative. For draws, "
        "the derivative of a mean is its covariance with the slope of the log density. To hold "
        "the result fixed, apply jax.lax.stop_gradient to the model's inputs.",
    )


_constant_p = core.Primitive("not_differentiated")
_constant_p.def_impl(lambda x, who: x)
_constant_p.def_abstract_eval(lambda x, who: x)
mlir.register_lowering(_constant_p, lambda context, x, who: [x])
batching.defvectorized(_constant_p)
ad.primitive_jvps[_constant_p] = _refuse
