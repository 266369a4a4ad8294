"""Splits off the part of a function that does not depend on its argument."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from . import compat
from .compat import Equation, Jaxpr


class _Later:
    """A value that is left for the returned function. `now` is its value, if that is known."""

    def __init__(self, now: Any = None):
        self.now = now


def hoist(fun: Callable[[Any], Any], example: Any) -> jax.tree_util.Partial:
    """`fun`, from an array to an array, with all that its closure decides done now.

    XLA leaves such work inside a loop, where `lgamma(y + 1)` can cost more than all the rest.
    """
    steps: list[tuple[Equation, list, list[_Later]]] = []
    argument = _Later()
    (result,) = _split(jax.make_jaxpr(fun)(example), [argument], steps)
    stored: dict[int, tuple[_Later, Any]] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, _Later | core.Literal):
            return value
        return stored.setdefault(id(value), (_Later(), value))[0]

    steps = [(eqn, list(map(refer, operands)), outs) for eqn, operands, outs in steps]
    result = refer(result)
    names, values = [pair[0] for pair in stored.values()], [pair[1] for pair in stored.values()]

    def rest(values: list[Any], x: Any) -> Any:
        env = dict(zip(names, values)) | {argument: x}
        for eqn, operands, outs in steps:
            env.update(zip(outs, compat.rebind(eqn, [_read(env, x) for x in operands])))
        return _read(env, result)

    return jax.tree_util.Partial(rest, values)


def _read(env: dict, value: Any) -> Any:
    return value.val if isinstance(value, core.Literal) else env[value]


def _split(closed: Jaxpr, args: Sequence[Any], steps: list) -> list[Any]:
    jaxpr, consts = compat.open_jaxpr(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        known = [_now(x) for x in operands]
        if eqn.primitive is core.primitives.jit_p:
            outs = _split(eqn.params["jaxpr"], operands, steps)
        elif eqn.effects or any(x is None for x in known):
            outs = [_Later() for _ in eqn.outvars]
            steps.append((eqn, operands, outs))
        elif eqn.primitive is core.primitives.broadcast_in_dim_p:
            # A stored broadcast would be read from memory; a repeated one is fused away.
            outs = [_Later(*compat.rebind(eqn, known))]
            steps.append((eqn, operands, outs))
        else:
            outs = compat.rebind(eqn, known)
        env.update(zip(eqn.outvars, outs))
    return [read(atom) for atom in jaxpr.outvars]


def _now(value: Any) -> Any:
    if isinstance(value, core.Literal):
        return value.val
    return value.now if isinstance(value, _Later) else value
