"""Separates a jaxpr's data from its structure, so that new data can reuse a compiled program."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives as jax_primitives

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..jaxpr.calls import CallPrimitive
from . import site
from .plates import plate_name
from .primitives import SITE_PRIMITIVES, site_effect

_CONTROL_FLOW = (
    jax_primitives.scan_p,
    jax_primitives.cond_p,
    jax_primitives.while_p,
    jax_primitives.remat_p,
)


def may_hold_data(eqn: Equation) -> bool:
    """Whether the jaxprs inside an equation may have closed over the user's data."""
    if eqn.primitive is jax_primitives.jit_p and compat.is_users_function(eqn.params["jaxpr"]):
        return True
    is_control_flow = eqn.primitive in _CONTROL_FLOW and not eqn.params.get("branches_platforms")
    return is_control_flow or isinstance(eqn.primitive, CallPrimitive) or site_effect in eqn.effects


def user_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The jaxpr, and those inside it that may hold data."""
    yield jaxpr
    for eqn in jaxpr.eqns:
        if may_hold_data(eqn):
            for inner in compat.inner_jaxprs(eqn):
                yield from user_jaxprs(inner)


def inner_functions(jaxpr: Jaxpr, in_plate: bool = False) -> Iterator[Jaxpr]:
    """Those inside it, but for the two in which `plate` wraps a function that it has just run."""
    for eqn in filter(may_hold_data, jaxpr.eqns):
        is_plate = plate_name(eqn) is not None
        for inner in compat.inner_jaxprs(eqn):
            if not (is_plate or in_plate):
                yield inner
            yield from inner_functions(inner, is_plate)


def find_data(closed: Jaxpr) -> dict[int, Any]:
    """Constants, float literals and the literal operands of sites, by the `id` of their atom."""
    data: dict[int, Any] = {}
    for inner in user_jaxprs(closed):
        jaxpr, consts = compat.open_jaxpr(inner)
        data.update(zip(map(id, jaxpr.constvars), consts))
        atoms = [atom for atom in jaxpr.outvars if _is_float(atom)]
        for eqn in jaxpr.eqns:
            if eqn.primitive is jax_primitives.pow_p:
                atoms.append(eqn.invars[0])  # A known exponent compiles to far faster code.
            elif site_effect in eqn.effects or eqn.primitive.name == "convert_element_type":
                atoms += eqn.invars
            else:
                atoms += filter(_is_float, eqn.invars)
        literals: Any = (atom for atom in atoms if isinstance(atom, core.Literal))
        data.update((id(atom), np.asarray(atom.val, atom.aval.dtype)) for atom in literals)
    return data


def _is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def fingerprint(closed: Jaxpr, slots: dict[int, int], *, probe: bool = True) -> Hashable:
    """Equal for two jaxprs only if they compute the same from the same data.

    `slots` numbers the atoms that hold data. Python code that an equation only refers to (a
    user's distribution or derivative rule) is traced too, if `probe`, since it may read globals.
    """
    jaxpr, consts = compat.open_jaxpr(closed)
    numbers: dict[Any, int] = {}

    def define(var: Any) -> Hashable:
        numbers[var] = len(numbers)
        return var.aval

    def datum(atom: Any, value: Any) -> Hashable:
        return (atom.aval, slots[id(atom)] if id(atom) in slots else _digest(value))

    def use(atom: Any) -> Hashable:
        return datum(atom, atom.val) if isinstance(atom, core.Literal) else numbers[atom]

    parts: list[Hashable] = [tuple(map(define, [*jaxpr.constvars, *jaxpr.invars]))]
    parts += map(datum, jaxpr.constvars, consts)
    for eqn in jaxpr.eqns:
        params = _params(eqn, slots if may_hold_data(eqn) else {}, probe)
        operands = tuple(map(use, eqn.invars))
        parts.append((eqn.primitive, params, eqn.ctx, operands, tuple(map(define, eqn.outvars))))
    return (*parts, tuple(map(use, jaxpr.outvars)))


def signature(eqn: Equation) -> Hashable:
    """Equal for two equations only if they make the same values and derivatives of operands."""
    if not compat.derivative_rules(eqn):
        return eqn.primitive, _params(eqn, {}, True)
    # A library's rule may wrap the user's, so each is traced. One that refuses is like no other.
    derivative = _probe(_derivative, eqn)
    is_refused = isinstance(derivative, str)
    return object() if is_refused else (eqn.primitive, _params(eqn, {}, False), derivative)


def _params(eqn: Equation, slots: dict[int, int], probe: bool) -> Hashable:
    def describe(value: Any) -> Hashable:
        if compat.is_jaxpr(value):
            return fingerprint(value, slots, probe=probe)
        if isinstance(value, tuple | list):
            return tuple(map(describe, value))
        if isinstance(value, np.ndarray | jax.Array):
            return _digest(value)
        return value if isinstance(value, Hashable) else object()

    rules = compat.derivative_rules(eqn)
    described = [(k, describe(v)) for k, v in sorted(eqn.params.items()) if k not in rules]
    traced_rules = [rule for rule in rules.values() if hasattr(rule, "debug_info")]
    described += [("rule", rule.debug_info.func_src_info) for rule in traced_rules]
    if probe and any(map(compat.is_users_function, traced_rules)):
        described.append(("derivative", _probe(_derivative, eqn)))
    if probe and eqn.primitive is SITE_PRIMITIVES["sample"] and _has_users_code(eqn):
        described.append(("methods", (_probe(_density, eqn), _probe(_draw, eqn))))
    return tuple(described)


def _has_users_code(eqn: Equation) -> bool:
    return any(
        callable(getattr(cls, "log_prob", None) or getattr(cls, "log_abs_det_jacobian", None))
        and not cls.__module__.startswith(("numpyro.", "probprim."))
        for cls in eqn.params["site"].fields.classes()
    )


def _probe(use: Callable, eqn: Equation) -> Hashable:
    try:
        jaxpr = jax.make_jaxpr(lambda *xs: use(eqn, xs))(*(atom.aval for atom in eqn.invars))
    except Exception as error:  # It will be raised again, in its place, if this use is ever made.
        return repr(type(error))
    return fingerprint(jaxpr, {}, probe=False)


def _derivative(eqn: Equation, operands: Any) -> Any:
    varying = [i for i, atom in enumerate(eqn.invars) if _is_float(atom)]
    varying = [i for i in varying if i >= eqn.params["num_consts"]]

    def apply(changed: dict[int, Any]) -> list[Any]:
        outs = compat.rebind(eqn, [changed.get(i, x) for i, x in enumerate(operands)])
        return [out for out, var in zip(outs, eqn.outvars) if _is_float(var)]

    outs, pull_back = jax.vjp(apply, {i: operands[i] for i in varying})
    return pull_back(outs)


def _density(eqn: Equation, operands: Any) -> Any:
    spec = eqn.params["site"]
    value = spec.tree.unflatten([jnp.zeros(leaf.shape, leaf.dtype) for leaf in spec.leaves])
    return site.rebuild(spec, operands).log_prob(value)


def _draw(eqn: Equation, operands: Any) -> Any:
    return site.rebuild(eqn.params["site"], operands).sample(jax.random.key(0))


def _digest(value: Any) -> Hashable:
    try:
        array = np.asarray(value)
    except TypeError:  # A tracer or a key: equal to nothing else.
        return object()
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()
