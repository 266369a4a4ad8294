"""Primitives that hold a jaxpr, and take every rule from it. `pp.primitive` is built on them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching, mlir

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.errors import usage_error
from ..core.primitives import batched_outputs
from .layout import Layout


class CallPrimitive(core.Primitive):
    multiple_results = True


@dataclasses.dataclass(frozen=True)
class Lanes:
    """One `vmap` that was applied to a call."""

    size: int
    name: Any
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]

    def apply(self, fun: Callable) -> Callable:
        return jax.vmap(fun, self.in_axes, list(self.out_axes), self.name, self.size)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """How an equation's arrays make up the pytrees. Operands before these are closed over."""

    name: str
    arguments: Layout
    num_arguments: int
    result: Layout
    has_custom_derivative: bool
    origin: Any = dataclasses.field(compare=False)
    vmaps: tuple[Lanes, ...] = ()

    def __repr__(self) -> str:
        return f"{self.num_arguments} arrays"

    def own(self, operands: Sequence[Any]) -> list[Any]:
        return list(operands[len(operands) - self.num_arguments :])


def bind_call(call: Call, closed: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """One equation for a jaxpr, with its constants as further operands."""
    jaxpr, consts = compat.open_jaxpr(closed)
    if consts:
        closed = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))(consts, *operands)
    return _primitive_named(call.name).bind(*consts, *operands, jaxpr=closed, call=call)


def trace_call(call: Call, fun: Callable, operands: Sequence[Any]) -> list[Any]:
    return bind_call(call, jax.make_jaxpr(fun)(*operands), operands)


def hides_call(eqn: Equation, origin: Any) -> bool:
    """Whether the equation holds a call of this primitive, or what `grad` made of one."""
    if isinstance(eqn.primitive, CallPrimitive) and eqn.params["call"].origin is origin:
        return True
    if eqn.primitive is jit_p and _mark(origin) in eqn.params["name"]:
        return True
    return any(hides_call(one, origin) for j in compat.inner_jaxprs(eqn) for one in j.eqns)


def _mark(origin: Any) -> str:
    return f"<primitive {origin.__name__}>"


def _as_jit(jaxpr: Jaxpr, call: Call) -> dict[str, Any]:
    """The parameters of the same call under `jit`, whose rules keep track of zeros and axes."""

    def evaluate(*operands: Any) -> list[Any]:
        return core.jaxpr_as_fun(jaxpr)(*operands)

    evaluate.__name__ = _mark(call.origin)
    return compat.jit_params(evaluate, jaxpr.in_avals)


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, call: Call) -> Any:
    closed_over = tangents[: len(tangents) - call.num_arguments]
    if call.has_custom_derivative and any(type(t) is not ad.Zero for t in closed_over):
        raise usage_error(
            f"primitive {call.name!r} is differentiated with respect to a value that it closes "
            "over, which its derivative rule cannot see.",
            "Pass that value as an argument.",
        )
    return ad.primitive_jvps[jit_p](primals, tangents, **_as_jit(jaxpr, call))


def _transpose(cotangents: Any, *operands: Any, jaxpr: Jaxpr, call: Call) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def evaluate(given: dict[int, Any]) -> list[Any]:
        return core.jaxpr_as_fun(jaxpr)(*(given.get(i, x) for i, x in enumerate(operands)))

    (found,) = jax.linear_transpose(evaluate, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Any, dims: Any, *, jaxpr: Jaxpr, call: Call) -> Any:
    rule, avals = batching.fancy_primitive_batchers[jit_p], map(jax.typeof, operands)
    batched = batched_outputs(rule, axis, avals, dims, _as_jit(jaxpr, call))
    lanes = Lanes(axis.size, axis.name, tuple(dims), tuple(0 if b else None for b in batched))
    own_lanes = dataclasses.replace(lanes, in_axes=tuple(call.own(dims)))
    call = dataclasses.replace(call, vmaps=(*call.vmaps, own_lanes))
    return trace_call(call, lanes.apply(core.jaxpr_as_fun(jaxpr)), operands), lanes.out_axes


def _evaluate(*operands: Any, jaxpr: Jaxpr, call: Call) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


@functools.cache  # JAX's tables hold a primitive for ever, so functions of one name share it.
def _primitive_named(name: str) -> CallPrimitive:
    primitive = CallPrimitive(name)
    primitive.def_impl(_evaluate)
    primitive.def_effectful_abstract_eval(lambda *_, jaxpr, call: (jaxpr.out_avals, jaxpr.effects))
    mlir.register_lowering(primitive, mlir.lower_fun(_evaluate, multiple_results=True))
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive
