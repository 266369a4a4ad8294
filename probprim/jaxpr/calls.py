"""Says which equations are calls, and defines the calls that `pp.primitive` makes.

A `CallPrimitive` holds a jaxpr, and takes its derivative and batching rules from those of `jit`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import cond_p, jit_p, scan_p, while_p
from jax.interpreters import ad, batching, mlir

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.errors import usage_error
from .layout import Layout

_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "closed_call"}


class CallPrimitive(core.Primitive):
    """A primitive that `pp.primitive` binds. There is one for each name."""

    multiple_results = True


def is_call(eqn: Equation) -> bool:
    """Returns whether the equation runs one inner jaxpr, once, on all of its operands."""
    return eqn.primitive.name in _CALLS or isinstance(eqn.primitive, CallPrimitive)


def can_inline(eqn: Equation) -> bool:
    """Returns whether the equation is a call whose body has the same derivatives as the call."""
    return is_call(eqn) and not compat.derivative_rules(eqn)


def body_of(eqn: Equation) -> Jaxpr:
    return compat.inner_jaxprs(eqn)[0]


def function_name(eqn: Equation) -> str:
    """Returns the name of the function that an equation calls, or else that of its primitive."""
    name = compat.open_jaxpr(body_of(eqn))[0].debug_info.func_name if is_call(eqn) else None
    return name or eqn.primitive.name


def is_control_flow(eqn: Equation) -> bool:
    """Returns whether the equation is a loop or a branch, other than JAX's choice of platform."""
    return eqn.primitive in (scan_p, cond_p, while_p) and not eqn.params.get("branches_platforms")


def split_while_operands(eqn: Equation, operands: list) -> tuple[list, list, list]:
    """Returns the constants of a `while_loop`'s condition, those of its body, and its carry."""
    start = eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    return operands[:start], operands[start:end], operands[end:]


@dataclasses.dataclass(frozen=True)
class Vmap:
    """One `vmap` that was applied to a call."""

    size: int
    name: Hashable
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]

    def apply(self, fun: Callable) -> Callable:
        return jax.vmap(fun, self.in_axes, list(self.out_axes), self.name, self.size)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """How an equation's arrays make up the arguments and result of `origin`, a `pp.primitive`."""

    name: str
    arguments: Layout
    num_arguments: int
    result: Layout
    has_custom_derivative: bool
    origin: Callable = dataclasses.field(compare=False)
    vmaps: tuple[Vmap, ...] = ()

    def __repr__(self) -> str:
        return f"{self.num_arguments} arrays"

    def own(self, operands: Sequence) -> list:
        """Returns the operands that are the call's arguments. Any earlier ones were closed over."""
        return list(operands[len(operands) - self.num_arguments :])


def bind_call(call: Call, closed: Jaxpr, operands: Sequence) -> list:
    """Binds a jaxpr as one equation, which takes the jaxpr's constants as further operands."""
    jaxpr, consts = compat.open_jaxpr(closed)
    if consts:
        closed = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))(consts, *operands)
    return _primitive_named(call.name).bind(*consts, *operands, jaxpr=closed, call=call)


def trace_call(call: Call, fun: Callable, operands: Sequence) -> list:
    """Traces `fun` on the operands, and binds its jaxpr as one equation."""
    return bind_call(call, jax.make_jaxpr(fun)(*operands), operands)


def hides_call(eqn: Equation, origin: Callable) -> bool:
    """Returns whether the equation holds a call of `origin`, or what `grad` made of one."""
    if isinstance(eqn.primitive, CallPrimitive) and eqn.params["call"].origin is origin:
        return True
    if eqn.primitive is jit_p and _jit_name(origin) in eqn.params["name"]:
        return True
    return any(hides_call(one, origin) for j in compat.inner_jaxprs(eqn) for one in j.eqns)


def _jit_name(origin: Callable) -> str:
    return f"<primitive {origin.__name__}>"


def _as_jit(jaxpr: Jaxpr, call: Call) -> dict[str, Any]:
    """Returns the parameters of the same call as a `jit`, whose rules track zeros and axes."""

    def evaluate(*operands: jax.Array) -> list:
        return core.jaxpr_as_fun(jaxpr)(*operands)

    evaluate.__name__ = _jit_name(call.origin)
    return compat.jit_params(evaluate, jaxpr.in_avals)


def batched_outputs(
    rule: Callable, axis: Any, avals: Iterable, dims: Sequence[int | None], params: dict
) -> list[bool]:
    """Returns, for each output, whether a batching rule makes it vary between lanes.

    An output that does not vary must stay unbatched, so that `out_axes=None` works.
    """
    batched: list[bool] = []

    def ask(*xs: jax.Array) -> None:
        batched.extend(dim is not None for dim in rule(axis, xs, dims, **params)[1])

    jax.make_jaxpr(ask, axis_env=[(axis.name, axis.size)])(*avals)
    return batched


def _jvp(primals: Sequence, tangents: Sequence, *, jaxpr: Jaxpr, call: Call) -> tuple:
    closed_over = tangents[: len(tangents) - call.num_arguments]
    if call.has_custom_derivative and any(type(t) is not ad.Zero for t in closed_over):
        raise usage_error(
            f"primitive {call.name!r} is differentiated with respect to a value that it closes "
            "over, which its derivative rule cannot see.",
            "Pass that value as an argument.",
        )
    return ad.primitive_jvps[jit_p](primals, tangents, **_as_jit(jaxpr, call))


def _transpose(cotangents: Sequence, *operands: jax.Array, jaxpr: Jaxpr, call: Call) -> list:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def evaluate(given: dict[int, jax.Array]) -> list:
        return core.jaxpr_as_fun(jaxpr)(*(given.get(i, x) for i, x in enumerate(operands)))

    (transposed,) = jax.linear_transpose(evaluate, linear)(
        list(map(ad.instantiate_zeros, cotangents))
    )
    return [transposed.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Sequence, dims: Sequence, *, jaxpr: Jaxpr, call: Call) -> tuple:
    """Batches a call as another call, which records the `vmap` so that a rule can repeat it."""
    rule, avals = batching.fancy_primitive_batchers[jit_p], map(jax.typeof, operands)
    batched = batched_outputs(rule, axis, avals, dims, _as_jit(jaxpr, call))
    vmap = Vmap(axis.size, axis.name, tuple(dims), tuple(0 if b else None for b in batched))
    own_vmap = dataclasses.replace(vmap, in_axes=tuple(call.own(dims)))
    call = dataclasses.replace(call, vmaps=(*call.vmaps, own_vmap))
    return trace_call(call, vmap.apply(core.jaxpr_as_fun(jaxpr)), operands), vmap.out_axes


def _evaluate(*operands: jax.Array, jaxpr: Jaxpr, call: Call) -> list:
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
