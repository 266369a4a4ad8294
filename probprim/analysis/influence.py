"""Which sites' values reach which others, and whether they pass through a step on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from ..core import compat, structure
from ..core.compat import Equation, Jaxpr
from ..core.primitives import SITE_PRIMITIVES

_STEPS = {"floor", "ceil", "round", "rint", "trunc", "sign", "heaviside"}
_STEPS |= {"rem", "remainder", "fmod", "floor_divide", "divmod"}
# These differ from a constant only on a set of no volume.
_POINT_TESTS = {"eq", "ne", "is_finite", "isnan", "isinf", "_isposneginf"}


class Parent(NamedTuple):
    """The nearest site on some path to a value, deterministic ones included."""

    name: str


class Cause(NamedTuple):
    """The nearest random site on some path, and the line of a step on that path, if any."""

    name: str
    step: str | None


Marks = frozenset[Parent | Cause]
_NONE: Marks = frozenset()


def influences(jaxpr: Jaxpr) -> dict[str, Marks]:
    """What reaches each site, through its operands or by deciding whether it runs."""
    found: dict[str, Marks] = {}
    _follow(jaxpr, [], _NONE, found)
    return found


def _follow(closed: Jaxpr, args: Sequence[Marks], control: Marks, found: dict) -> list[Marks]:
    jaxpr, _ = compat.open_jaxpr(closed)
    env = dict(zip(jaxpr.invars, args))

    def read(atom: Any) -> Marks:
        return _NONE if isinstance(atom, core.Literal) else env.get(atom, _NONE)

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _through(eqn, list(map(read, eqn.invars)), control, found)))
    return list(map(read, jaxpr.outvars))


def _through(eqn: Equation, ins: list[Marks], control: Marks, found: dict) -> list[Marks]:
    every = _NONE.union(*ins)
    if eqn.primitive in SITE_PRIMITIVES.values():
        spec = eqn.params["site"]
        found[spec.name] = found.get(spec.name, _NONE) | every | control
        if spec.kind == "deterministic":
            causes = (frozenset(x for x in one if isinstance(x, Cause)) for one in ins)
            return [one | {Parent(spec.name)} for one in causes]
        return [frozenset({Parent(spec.name), Cause(spec.name, None)})] * len(eqn.outvars)
    if not structure.may_hold_data(eqn):
        return [_stepped(eqn, every) if _is_step(eqn, var) else every for var in eqn.outvars]
    if eqn.primitive is primitives.cond_p:
        each = [_follow(one, ins[1:], control | ins[0], found) for one in eqn.params["branches"]]
        return [ins[0].union(*column) for column in zip(*each)]
    if eqn.primitive is primitives.scan_p:
        consts, carry, xs = compat.split_scan_operands(eqn, ins)
        while True:
            outs = _follow(eqn.params["jaxpr"], [*consts, *carry, *xs], control, found)
            if (grown := list(map(frozenset.union, carry, outs))) == carry:
                return [*carry, *outs[len(carry) :]]
            carry = grown
    if eqn.primitive is primitives.while_p:
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carry = ins[second:]
        while True:
            (test,) = _follow(eqn.params["cond_jaxpr"], ins[:first] + carry, control, found)
            outs = _follow(
                eqn.params["body_jaxpr"], ins[first:second] + carry, control | test, found
            )
            if (grown := [old | new | test for old, new in zip(carry, outs)]) == carry:
                return carry
            carry = grown
    return _follow(compat.inner_jaxprs(eqn)[0], ins, control, found)


def _is_step(eqn: Equation, result: Any) -> bool:
    def is_real(atom: Any) -> bool:
        return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)

    name = eqn.params["name"] if eqn.primitive is primitives.jit_p else eqn.primitive.name
    is_flat = name in _STEPS or (not is_real(result) and name not in _POINT_TESTS)
    return is_flat and any(map(is_real, eqn.invars)) and compat.is_users_own_operation(eqn)


def _stepped(eqn: Equation, marks: Marks) -> Marks:
    source = compat.equation_source(eqn)
    return frozenset(Cause(x.name, x.step or source) if isinstance(x, Cause) else x for x in marks)
