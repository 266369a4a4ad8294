"""Tells when two functions compute the same thing, so that they can share compiled code.

A Python function can read globals, so its identity says nothing of what it computes. It is traced
instead, and its jaxpr is described equation by equation, with the variables numbered in order. Code
that a jaxpr holds but does not show, such as a custom derivative or a method of the user's
distribution, is traced too.

Fingerprints are equal only if that is proved. What cannot be compared is described by a new
`object()`, which is equal to nothing, so doubt costs only a compilation.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from . import compat
from .cache import Fingerprint, lookup
from .compat import Atom, Equation, Jaxpr
from .garbage import uncollected

# For a primitive whose parameters can hold the user's Python code: given an equation, functions
# of its operands that run that code. They are traced to see what it does now.
PROBES: dict[core.Primitive, Callable[[Equation], Iterable[Callable]]] = {}


@dataclasses.dataclass(frozen=True)
class _Program:
    """The static part of a `Closure`. Its jaxpr has no constants attached."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    fingerprint: Fingerprint
    in_tree: jax.tree_util.PyTreeDef
    out_tree: jax.tree_util.PyTreeDef
    in_shapes: tuple[tuple[int, ...], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A traced function, as a pytree whose leaves are the arrays that it closed over."""

    _arrays: list[jax.Array]
    _program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        program = self._program
        leaves, tree = jax.tree.flatten(args)
        shapes = tuple(map(np.shape, leaves))
        if (tree, shapes) != (program.in_tree, program.in_shapes):
            raise TypeError(
                f"a function traced for {program.in_tree} with shapes {program.in_shapes} "
                f"was called on {tree} with shapes {shapes}."
            )
        return program.out_tree.unflatten(jax.core.eval_jaxpr(program.jaxpr, self._arrays, *leaves))


@uncollected()
def closure(fun: Callable, *examples: Any) -> Closure:
    """Traces `fun` now, past JAX's caches, and returns a `Closure` for arguments like the examples.

    Two closures have the same tree structure if they differ only in the arrays that they hold.
    A Python or NumPy scalar is not such an array: JAX writes it into the code.
    """
    with compat.bypass_trace_caches():
        closed, results = _trace(fun, examples)
    jaxpr, arrays = compat.detach_constants(closed)
    trees = jax.tree.structure(examples), jax.tree.structure(results)
    program = _Program(jaxpr, fingerprint(jaxpr), *trees, tuple(x.shape for x in closed.in_avals))
    with jax.core.eval_context():  # NumPy's arrays are copied, since they can be written to later.
        arrays = [x if isinstance(x, jax.Array) else jax.device_put(np.array(x)) for x in arrays]
    # Equal closures share one jaxpr, so that JAX's caches know the calls inside it.
    return Closure(arrays, lookup(program, lambda: program))


@uncollected()
def fingerprint_of(fun: Callable, *examples: Any) -> Hashable:
    """Returns a key for what `fun` now computes from arguments like the examples.

    Closed-over arrays count by their contents. If JAX would serve a later trace of `fun` an
    outdated part, its caches are cleared.
    """
    return _of_function(fun, examples, ())


def fingerprint(
    closed: Jaxpr,
    slots: Mapping[int, int] | None = None,
    holds_data: Callable[[Equation], bool] = lambda eqn: False,
    enclosing: tuple[Hashable, ...] = (),
) -> Fingerprint:
    """Returns a key that jaxprs share only if they make the same values and derivatives of data.

    Args:
        slots: By `id`, a number for each constant or literal that is data. Others count by value.
        holds_data: Whether `slots` also applies to the jaxprs inside an equation.
        enclosing: An entry for each rule or function whose trace this jaxpr is part of.
    """
    jaxpr, consts = compat.open_jaxpr(closed)
    numbers: dict[Atom, int] = {}

    def define(var: Atom) -> Hashable:
        numbers[var] = len(numbers)
        return var.aval

    def datum(atom: Atom, value: object) -> Hashable:
        return (atom.aval, slots[id(atom)] if slots and id(atom) in slots else _digest(value))

    def use(atom: Atom) -> Hashable:
        return datum(atom, atom.val) if isinstance(atom, core.Literal) else numbers[atom]

    def inner(eqn: Equation, jaxpr: Jaxpr) -> Hashable:
        return fingerprint(jaxpr, slots if holds_data(eqn) else None, holds_data, enclosing)

    parts: list[Hashable] = [tuple(map(define, [*jaxpr.constvars, *jaxpr.invars]))]
    parts += map(datum, jaxpr.constvars, consts)
    for eqn in jaxpr.eqns:
        operation = _operation(eqn, functools.partial(inner, eqn), enclosing)
        operands = tuple(map(use, eqn.invars))
        parts.append((operation, eqn.ctx, operands, tuple(map(define, eqn.outvars))))
    return Fingerprint(*parts, tuple(map(use, jaxpr.outvars)))


def signature(eqn: Equation) -> Hashable:
    """Returns a key that equations share only if they make the same values and derivatives."""
    return _operation(eqn, fingerprint, ())


def is_float(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _operation(eqn: Equation, inner: Callable[[Jaxpr], Hashable], enclosing: tuple) -> Hashable:
    """Describes a primitive and its parameters. `inner` describes a jaxpr among them."""

    def describe(value: object) -> Hashable:
        if compat.is_jaxpr(value):
            return inner(value)
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, np.ndarray | jax.Array | float):
            return _digest(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return value

    if expand := compat.expansion(eqn):
        value = _of_function(expand, [x.aval for x in eqn.invars], enclosing)
        return eqn.primitive, value, _of_rule(eqn, enclosing)
    rules = compat.derivative_rules(eqn)
    parts: list = [(k, describe(v)) for k, v in sorted(eqn.params.items()) if k not in rules]
    if rules:
        parts.append(compat.library_rule(eqn) or _of_rule(eqn, enclosing))
    for use in PROBES[eqn.primitive](eqn) if eqn.primitive in PROBES else ():
        try:
            parts.append(_of_function(use, [x.aval for x in eqn.invars], enclosing))
        except Exception as error:  # A method may be missing. It fails again where it is used.
            parts.append(type(error))
    return eqn.primitive, *parts


def _of_rule(eqn: Equation, enclosing: tuple) -> Hashable:
    """Describes a custom derivative by tracing it, since it may wrap or read anything."""
    if (origin := compat.rule_origin(eqn)) in enclosing:  # Most rules call their own function.
        return origin

    def derivative(operands: list, tangents: dict[int, jax.Array]) -> object:
        def apply(changed: dict[int, jax.Array]) -> list[jax.Array]:
            outs = compat.rebind(eqn, [changed.get(i, x) for i, x in enumerate(operands)])
            return [out for out, var in zip(outs, eqn.outvars) if is_float(var)]

        primals = {i: operands[i] for i in tangents}
        if eqn.primitive is core.primitives.custom_jvp_call_p:
            return jax.jvp(apply, (primals,), (tangents,))
        outs, pull_back = jax.vjp(apply, primals)
        return outs, pull_back(outs)

    # The first operands were closed over. An equation that was bound again undercounts them.
    types = [x.aval for x in eqn.invars]
    for num_consts in range(eqn.params.get("num_consts", 0), len(types) + 1):
        tangents = {i: x.aval for i, x in enumerate(eqn.invars) if i >= num_consts and is_float(x)}
        try:
            return _of_function(derivative, (types, tangents), enclosing, origin)
        except Exception as error:
            if not compat.is_about_closed_over_value(error):
                break
    return object()  # The rule may still work for fewer operands, in a way that is not known.


def _of_function(
    fun: Callable, examples: Iterable, enclosing: tuple, origin: Hashable = None
) -> Hashable:
    """Returns a key for what `fun` does now, and makes sure that JAX's next trace does the same.

    If JAX's caches hold an outdated trace of some part of `fun`, they are cleared. `enclosing` has
    the `origin` of each call of this function that is in progress, so it is empty for the
    outermost, which alone checks the caches. `origin` identifies the derivative rule that `fun`
    runs, if it runs one.
    """

    def describe() -> tuple[Hashable, bool]:
        jaxpr, results = _trace(fun, examples)
        key = fingerprint(jaxpr, enclosing=(*enclosing, origin)), jax.tree.structure(results)
        return key, any(map(compat.hides_users_code, jaxpr.eqns))

    def afresh() -> Hashable:
        with compat.bypass_trace_caches():
            return describe()[0]

    if enclosing:  # The outermost call looks for outdated traces on behalf of all.
        return describe()[0]
    # An equation keeps the first trace of its `custom_jvp` rule, so that one must be fresh.
    current = afresh() if origin else None
    with compat.use_trace_caches():
        usual, may_be_outdated = describe()
    if not (origin or may_be_outdated):
        return usual
    current = current or afresh()
    if current != usual and _is_outdated(usual, current, afresh()):
        jax.clear_caches()
    return current


def _is_outdated(usual: Hashable, fresh: Hashable, again: Hashable) -> bool:
    """Returns whether `usual` differs from two fresh descriptions in a part on which they agree."""
    if fresh == again:
        return usual != fresh
    parts: list = [x.parts if isinstance(x, Fingerprint) else x for x in (usual, fresh, again)]
    lengths = [len(x) if isinstance(x, tuple) else None for x in parts]
    if lengths[1] is None or lengths[1] != lengths[2]:
        return False
    return lengths[0] != lengths[1] or any(map(_is_outdated, *parts))


def _trace(fun: Callable, examples: Iterable) -> tuple[Jaxpr, Any]:
    """Returns the jaxpr of `fun` for arguments like the examples, and the types of its results."""
    # The lambda is new to JAX, which remembers the jaxpr of a function that it has seen.
    return jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*examples)


def _digest(value: Any) -> Hashable:
    """Returns a key for an array's type and numbers, or a unique one if they cannot be read."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        with jax.core.eval_context():
            return value.dtype, _digest(jax.random.key_data(value))
    try:
        array = np.asarray(value)
    except TypeError:
        return object()
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()
