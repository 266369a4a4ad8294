"""All that differs between JAX versions, or leans on how JAX is put together."""

import contextlib
import inspect
import itertools
import pathlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import hijax
from jax.extend import core, source_info_util
from jax.interpreters import batching, mlir

from .errors import calling_frames, format_source, is_library

# `Jaxpr` and `ClosedJaxpr` are two classes on 0.10 and one from 0.11.
Jaxpr = Any
Equation = Any

_trace_epoch = jax.make_user_context(default_value=0)  # type: ignore[attr-defined]
_epochs = itertools.count(1)
_ELEMENTWISE_BY_HAND = {"select_n", "add_any", "clamp", "stop_gradient", "convert_element_type"}
_LAX_MAP = inspect.unwrap(jax.lax.map).__code__


def allow_effect(effect: type) -> None:
    hijax.control_flow_allowed_effects.add_type(effect)
    mlir.lowerable_effects.add_type(effect)


def is_eager() -> bool:
    with jax.core.eval_context():
        untraced = core.find_top_trace(())
    return core.find_top_trace(()) is untraced


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_constants(closed: Jaxpr) -> Jaxpr:
    """What the walker reads of a jaxpr. A cache that holds it keeps no data or tracer alive."""
    jaxpr, consts = open_jaxpr(closed)
    fields = {name: getattr(jaxpr, name) for name in ("constvars", "invars", "eqns", "outvars")}
    return types.SimpleNamespace(**fields, consts=[None] * len(consts))


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """Like `jaxprs_in_params`, but closed jaxprs keep their constants."""
    groups = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [value for group in groups for value in group if is_jaxpr(value)]


def split_scan_operands(eqn: Equation, operands: Sequence[Any]) -> tuple[list, list, list]:
    """A scan's constants, carry and scanned inputs.

    From 0.11 the equation no longer counts them, but what is scanned has another rank inside.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])
    num_scanned = sum(a.aval.ndim != b.aval.ndim for a, b in zip(eqn.invars, body.invars))
    num_carry = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars))
    end = len(operands) - num_scanned
    start = end - num_carry
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def rebind(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation as it stands, keeping its source line and custom derivatives."""
    with at_source(eqn), eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def jit_params(fun: Callable, avals: Sequence[Any]) -> dict[str, Any]:
    """The parameters of the equation that `jax.jit(fun)` makes."""
    (eqn,) = jax.make_jaxpr(jax.jit(fun))(*avals).eqns
    return eqn.params


def at_source(eqn: Equation) -> contextlib.AbstractContextManager:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def equation_source(eqn: Equation) -> str | None:
    """The line of the user's code that made an equation."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not is_library(frame.file_name):
            return format_source(frame.file_name, frame.line_num, frame.function_name)
    return None


def trace_identity(closed: Jaxpr) -> object:
    """An object made when the jaxpr was traced, which survives being bound again."""
    jaxpr, _ = open_jaxpr(closed)
    return jaxpr.eqns[0].source_info.traceback or jaxpr if jaxpr.eqns else jaxpr


def is_part_of_indexing(eqn: Equation) -> bool:
    """Whether plain `x[i]` made the equation, or one that `vmap` turned into it."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.function_name == "_getitem":
            return True
        if not is_library(frame.file_name):
            break
    return False


def is_users_own_operation(eqn: Equation) -> bool:
    """Whether the user wrote it, and did not call a density or an activation that did."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not is_library(frame.file_name):
            return True
        if not {"numpyro", "scipy", "nn", "ops"}.isdisjoint(
            pathlib.Path(frame.file_name).parts[-3:]
        ):
            break
    return False


def is_elementwise(eqn: Equation) -> bool:
    """JAX says so by the batching rule that it chose. Each version adds such primitives."""
    if eqn.primitive.name not in _ELEMENTWISE_BY_HAND:
        rule = getattr(batching.fancy_primitive_batchers.get(eqn.primitive), "func", None)
        if getattr(rule, "__name__", None) not in ("vectorized_batcher", "broadcast_batcher"):
            return False
    rank = max((x.aval.ndim for x in eqn.invars), default=0)
    return all(x.aval.ndim == rank for x in eqn.outvars)


def is_batched(value: Any) -> bool:
    """Whether a value varies along the `vmap` that is now being traced."""
    return getattr(value, "batch_dim", None) is not None


def is_differentiated(eqn: Equation) -> bool:
    entries = eqn.source_info.name_stack.stack
    return any(type(entry).__name__ == "Transform" and entry.name == "jvp" for entry in entries)


def is_users_function(traced: Any) -> bool:
    """Whether a jaxpr, or a derivative rule in an equation, came from the user's code."""
    description = open_jaxpr(traced)[0].debug_info.func_src_info or ""
    return not is_library(description.partition(" at ")[2])


def derivative_rules(eqn: Equation) -> dict[str, Any]:
    """The parameters of a `custom_jvp` or `custom_vjp` call that are Python functions."""
    if eqn.primitive not in (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p):
        return {}
    names = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
    return {name: eqn.params[name] for name in names if name in eqn.params}


def is_under_batched_map(boundary: str) -> bool:
    """Whether `lax.map(..., batch_size=n)` is running, inside the nearest frame so named."""
    for frame in calling_frames():
        if frame.f_code.co_name == boundary:
            break
        if frame.f_code is _LAX_MAP and frame.f_locals.get("batch_size") is not None:
            return True
    return False


@contextlib.contextmanager
def bypass_trace_caches() -> Iterator[None]:
    """Makes `jit`, `scan` and the like trace their functions again, even ones seen before."""
    with _trace_epoch(next(_epochs)):
        yield
