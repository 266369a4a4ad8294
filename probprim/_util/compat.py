"""All that differs between JAX versions, or leans on how JAX is put together."""

import contextlib
import functools
import inspect
import itertools
import math
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import hijax
from jax.extend import core, source_info_util
from jax.interpreters import batching, mlir, partial_eval
from numpyro.distributions import Distribution

from . import stack
from .patches import Patch
from .stack import OWN_FOLDER, is_library

# `Jaxpr` and `ClosedJaxpr` are two classes on 0.10 and one from 0.11.
Jaxpr = Any
Equation = Any
Atom = Any  # A variable or a literal.

# JAX's caches keep traces apart by this value, so a new one makes JAX trace everything again.
_trace_epoch = jax.make_user_context(default_value=0)  # type: ignore[attr-defined]
_epochs = itertools.count(1)
# Elementwise primitives that `is_elementwise` cannot tell by their batching rules.
_ELEMENTWISE_BY_HAND = {"select_n", "add_any", "clamp", "stop_gradient", "convert_element_type"}
_LAPACK = {"cholesky", "triangular_solve", "lu", "qr", "geqrf", "geqp3", "eigh", "eig", "svd"}
_holds_users_code: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def allow_effect(effect: type) -> None:
    """Lets equations with this type of effect appear inside control flow, and be lowered."""
    hijax.control_flow_allowed_effects.add_type(effect)
    mlir.lowerable_effects.add_type(effect)


def is_eager() -> bool:
    """Returns whether no transformation of JAX's, such as `jit` or `grad`, is tracing this call."""
    with jax.core.eval_context():
        untraced = core.find_top_trace(())
    return core.find_top_trace(()) is untraced


def checks_varying_axes() -> bool:
    """Returns whether the `jax.shard_map` around this call has `check_vma` on."""
    return jax.config.check_vma  # type: ignore[attr-defined]


def without_varying_axes() -> contextlib.AbstractContextManager:
    """Turns `check_vma` off in this thread, for which JAX exports no context."""
    return jax.config._value_holders["check_vma"](False)  # type: ignore[operator]


def varying_axes(array: Any) -> frozenset:
    """Returns the axes of the mesh along which an array varies, inside `jax.shard_map`."""
    return jax.typeof(array).mat.varying


def is_readable(array: Any) -> bool:
    """Returns whether this process can read the array's numbers now."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def reads_first_argument(fun: Callable, first: Any, *others: Any) -> bool:
    """Returns whether any result of `fun(first, *others)` depends on the array `first`."""
    jaxpr, _ = detach_constants(jax.make_jaxpr(fun)(first, *others))
    is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return is_read[-1 - len(jax.tree.leaves(others))]


def generator_of(key_dtype: Any) -> Any:
    """Returns the functions that seed, split and draw from keys of this type.

    JAX has no accessor for them, so they are read from the equation that wraps such a key.
    """
    words = jax.ShapeDtypeStruct((2,), "uint32")
    jaxpr = jax.make_jaxpr(lambda x: jax.random.wrap_key_data(x, dtype=key_dtype))(words)
    return jaxpr.eqns[-1].params["impl"]


def random_streams(generator: Any, key: jax.Array, width: int, shape: tuple, count: int) -> list:
    """Returns the `count` arrays of bits that `random_bits` draws from one raw key.

    From JAX 0.12 it may draw several arrays. Those are made of the generator's own 32-bit words,
    from as many split keys as it takes. `width` is the number of bits in an entry.
    """
    if count == 1:
        return [generator.random_bits(key, width, shape)]
    num_keys = count * max(width // 32, 1) // generator.num_streams
    keys = [key] if num_keys == 1 else generator.split(key, (num_keys,))
    draw = generator.raw_bits or (lambda key, shape: [generator.random_bits(key, 32, shape)])
    words = [x.astype(f"uint{width}") for one in keys for x in draw(one, shape)]
    return [high << 32 | low for high, low in zip(words[::2], words[1::2])] if width > 32 else words


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns the open jaxpr and the constants of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_constants(closed: Jaxpr) -> Jaxpr:
    """Returns the fields of a jaxpr that the walker reads, with None for each constant.

    A cache that holds the result keeps no data or tracer alive.
    """
    jaxpr, consts = open_jaxpr(closed)
    fields = {name: getattr(jaxpr, name) for name in ("constvars", "invars", "eqns", "outvars")}
    return types.SimpleNamespace(**fields, consts=[None] * len(consts))


def detach_constants(closed: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Returns a jaxpr that holds no constants, and the constants that `eval_jaxpr` needs for it."""
    jaxpr, consts = open_jaxpr(closed)
    return jaxpr.replace(constvars=jaxpr.constvars), list(consts)


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """Returns the jaxprs among an equation's parameters.

    Unlike with `jaxprs_in_params`, closed jaxprs keep their constants.
    """
    groups = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [value for group in groups for value in group if is_jaxpr(value)]


def waits_for_threads(jaxpr: Jaxpr) -> bool:
    """Returns whether JAX 0.10 would share some batch of factorisations among a CPU's threads.

    One of those same threads waits for the others. With such a program on every core, all wait for
    ever.
    """

    def is_shared(eqn: Equation) -> bool:
        if eqn.primitive.name not in _LAPACK:
            return any(map(waits_for_threads, inner_jaxprs(eqn)))
        first, last = eqn.invars[0].aval, eqn.invars[-1].aval
        # jaxlib shares a batch from 200,000 operations, and its count is up to some ten times
        # `work`. A higher `least` risks the deadlock, and a lower one flags safe programs.
        work = last.size * min(first.shape[-2:])
        least = 100_000 if eqn.primitive.name in ("cholesky", "triangular_solve") else 10_000
        return math.prod(first.shape[:-2]) > 1 and work >= least

    return jax.__version_info__ < (0, 11) and any(map(is_shared, open_jaxpr(jaxpr)[0].eqns))


def split_scan_operands(eqn: Equation, operands: Sequence[Any]) -> tuple[list, list, list]:
    """Splits a scan's operands into its constants, its carry and its scanned inputs.

    From 0.11 the equation no longer counts them, but what is scanned has another rank inside.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])
    num_scanned = sum(a.aval.ndim != b.aval.ndim for a, b in zip(eqn.invars, body.invars))
    num_carry = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars))
    end = len(operands) - num_scanned
    start = end - num_carry
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def rebind(eqn: Equation, operands: Sequence[Any], in_context: bool = True) -> list[Any]:
    """Applies an equation to new operands, keeping its source line and custom derivatives.

    With `in_context`, the settings under which the equation was traced, such as the mesh, hold
    again.
    """
    with at_source(eqn), eqn.ctx.manager if in_context else contextlib.nullcontext():
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def jit_params(fun: Callable, avals: Sequence[Any]) -> dict[str, Any]:
    """Returns the parameters of the equation that `jax.jit(fun)` makes for these types."""
    (eqn,) = jax.make_jaxpr(jax.jit(fun))(*avals).eqns
    return eqn.params


def at_source(eqn: Equation) -> contextlib.AbstractContextManager:
    """Returns a context in which new equations get the traceback and name stack of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def trace_identity(closed: Jaxpr) -> object:
    """Returns an object that was made when the jaxpr was traced, and survives binding it again."""
    jaxpr, _ = open_jaxpr(closed)
    return jaxpr.eqns[0].source_info.traceback or jaxpr if jaxpr.eqns else jaxpr


def is_elementwise(eqn: Equation) -> bool:
    """Returns whether an equation works entry by entry.

    Each version of JAX adds such primitives, so they are known by the batching rule that JAX chose
    for them.
    """
    if eqn.primitive.name not in _ELEMENTWISE_BY_HAND:
        rule = getattr(batching.fancy_primitive_batchers.get(eqn.primitive), "func", None)
        if getattr(rule, "__name__", None) not in ("vectorized_batcher", "broadcast_batcher"):
            return False
    rank = max((x.aval.ndim for x in eqn.invars), default=0)
    return all(x.aval.ndim == rank for x in eqn.outvars)


def is_batched(value: object) -> bool:
    """Returns whether a value varies along the `vmap` that is now being traced."""
    return getattr(value, "batch_dim", None) is not None


def is_differentiated(eqn: Equation) -> bool:
    """Returns whether an equation was made under `jvp` or `grad`."""
    entries = eqn.source_info.name_stack.stack
    return any(type(entry).__name__ == "Transform" and entry.name == "jvp" for entry in entries)


def function_source(traced: Any) -> str:
    """Returns the file and line of the function behind a jaxpr or a derivative rule."""
    return (open_jaxpr(traced)[0].debug_info.func_src_info or "").partition(" at ")[2]


def is_users_function(traced: Any) -> bool:
    return not is_library(function_source(traced))


def derivative_rules(eqn: Equation) -> dict[str, Any]:
    """Returns the parameters of a `custom_jvp` or `custom_vjp` call that are Python functions."""
    if eqn.primitive not in (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p):
        return {}
    names = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
    return {name: eqn.params[name] for name in names if name in eqn.params}


def expansion(eqn: Equation) -> Callable | None:
    """Returns the function that an equation computes, if its primitive holds Python functions.

    From JAX 0.11 the primitive of `custom_root` does. Its functions are new at each trace, so they
    never compare equal. For any other equation the result is None.
    """
    holder = eqn.params.get("_prim")
    if holder is None or not any(map(inspect.isfunction, holder.params.values())):
        return None
    return lambda *operands: holder.expand(*holder.in_tree.unflatten(operands))


def rule_origin(eqn: Equation) -> tuple[str, ...]:
    """Returns the source lines of a function with a custom derivative, and of its rules."""
    holder = eqn.params.get("_prim", eqn)
    rules = [rule for rule in derivative_rules(eqn).values() if hasattr(rule, "debug_info")]
    return type(holder).__name__, *map(function_source, [*inner_jaxprs(holder), *rules])


def is_about_closed_over_value(error: Exception) -> bool:
    """Returns whether the error is a `custom_vjp` function's refusal of a closed-over value."""
    return type(error).__name__ == "CustomVJPException"


def library_rule(eqn: Equation) -> Hashable | None:
    """Returns a key for a derivative rule that is a library's and can reach no more user's code.

    JAX keeps a `custom_jvp` rule in a chain of closures. A chain that is not recognised gives None.
    """
    if _is_odeint(eqn):
        return "odeint"  # Its rule reads only what the equation's jaxpr shows.
    link = eqn.params.get("jvp_jaxpr_fun")
    while _is_library_function(rule := getattr(link, "f", link)):
        cells = dict(zip(rule.__code__.co_freevars, rule.__closure__ or ()))
        if rule.__code__.co_argcount >= 2:
            parts = cells["jvps"].cell_contents if "jvps" in cells else [rule]  # From `defjvps`.
            wrappers = {wrap.__name__: args for wrap, args in getattr(link, "transforms", ())}
            static = [x.val for x in wrappers.get("_prepend_static_args", [()])[0]]
            is_plain = (
                len(static) == rule.__code__.co_argcount - 2
                and all(isinstance(x, int) for x in jax.tree.leaves(static))
                and all(not x or (_is_library_function(x) and not x.__closure__) for x in parts)
            )
            return (repr(static), *(x and x.__code__ for x in parts)) if is_plain else None
        names = cells.keys() & {"fn", "jvp", "jvp_jaxpr_fun"}
        link = cells[names.pop()].cell_contents if len(names) == 1 else None
    return None


def _is_odeint(eqn: Equation) -> bool:
    return "bwd" in eqn.params and stack.is_in_odeint(function_source(eqn.params["bwd"]))


def _is_library_function(fun: object) -> bool:
    return inspect.isfunction(fun) and is_library(fun.__code__.co_filename)


def hides_users_code(eqn: Equation) -> bool:
    """Returns whether the user's code ran inside an equation, where JAX may cache its trace."""
    if expansion(eqn) or _is_odeint(eqn) or (derivative_rules(eqn) and not library_rule(eqn)):
        return True
    if eqn.primitive is core.primitives.jit_p:
        if function_source(eqn.params["jaxpr"]).startswith(OWN_FOLDER):
            return False  # What probprim compiles is keyed by its fingerprint.
        if stack.is_piecewise(eqn):  # A constant piece leaves no equation to tell by.
            return True
    return any(map(_has_users_code, inner_jaxprs(eqn)))


def _has_users_code(closed: Jaxpr) -> bool:
    """Returns whether any of the user's code ran while the jaxpr was traced."""
    jaxpr, _ = open_jaxpr(closed)
    if jaxpr not in _holds_users_code:
        # An equation's traceback reaches back only to the start of its own trace. But one that was
        # traced for an interpreter has the user's line that was being interpreted, so tracebacks
        # are not read for those of JAX's functions that are known to call nothing of the user's.
        eqns = () if stack.is_first_order(function_source(jaxpr)) else jaxpr.eqns
        files = stack.files_behind(eqns)
        _holds_users_code[jaxpr] = (
            is_users_function(jaxpr)
            or not all(map(is_library, files - {contextlib.__file__, functools.__file__}))
            or any(map(hides_users_code, jaxpr.eqns))
        )
    return _holds_users_code[jaxpr]


@contextlib.contextmanager
def bypass_trace_caches() -> Iterator[None]:
    """Makes `jit`, `scan` and the like trace their functions again, even ones seen before."""
    with _trace_epoch(next(_epochs)), validating(_validation.setting or (lambda _: False)):
        yield


def use_trace_caches() -> contextlib.AbstractContextManager:
    """Suspends `bypass_trace_caches`, for code that looks for outdated traces by itself."""
    return _trace_epoch(0)


def validating(is_excused: Callable[[Distribution], bool]) -> contextlib.AbstractContextManager:
    """Returns a context in which `is_excused` may pardon a distribution that NumPyro would refuse.

    It is asked when a distribution fails NumPyro's check of its parameters. That check runs at
    once, as from NumPyro 0.22. It uses the trace caches, since otherwise it would compile again.
    """
    return _validation.applied(is_excused)


@contextlib.contextmanager
def _patched_validation() -> Iterator[None]:
    """Replaces NumPyro's `validate_args` by one that behaves as `validating` describes."""
    validate = Distribution.validate_args

    def validate_args(self: Distribution, strict: bool = True) -> None:
        is_excused = _validation.setting
        if is_excused is None:
            return validate(self, strict)
        try:
            with use_trace_caches(), jax.ensure_compile_time_eval():
                validate(self, strict)
        except ValueError:
            if strict or not is_excused(self):
                raise

    Distribution.validate_args = validate_args
    try:
        yield
    finally:
        Distribution.validate_args = validate


_validation = Patch(_patched_validation)
