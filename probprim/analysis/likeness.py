"""Tells which equations do the same thing to their operands, although they were traced apart."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..core import compat
from ..core.compat import Equation, Jaxpr


def signature(eqn: Equation) -> Hashable:
    """Equal only for equations with the same values and derivatives."""
    if eqn.primitive is not primitives.custom_jvp_call_p:
        return _of_equation(eqn)
    # A rule is a Python function, which can be compared only by what it does.
    types = [x.aval for x in eqn.invars]
    varying = [i for i, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def rule(operands: list, tangents: list) -> Any:
        def call(*some: Any) -> list:
            changed = dict(zip(varying, some))
            return compat.rebind(eqn, [changed.get(i, x) for i, x in enumerate(operands)])

        return jax.jvp(call, [operands[i] for i in varying], tangents)

    try:
        return _of_equation(eqn), _of_jaxpr(
            jax.make_jaxpr(rule)(types, [types[i] for i in varying])
        )
    except Exception:  # The user's rule may refuse an operand that is never differentiated.
        return object()


def _of_equation(eqn: Equation) -> Hashable:
    rules = compat.derivative_rules(eqn)
    params = ((name, _of_param(x)) for name, x in eqn.params.items() if name not in rules)
    return eqn.primitive, *params


def _of_param(param: Any) -> Hashable:
    if compat.is_jaxpr(param):
        return _of_jaxpr(param)
    if isinstance(param, tuple):
        return tuple(map(_of_param, param))
    return param if isinstance(param, Hashable) else object()


def _of_jaxpr(closed: Jaxpr) -> Hashable:
    jaxpr, consts = compat.open_jaxpr(closed)
    if len(consts):
        return object()
    made = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(made)}

    def name(atom: Any) -> Hashable:
        is_literal = isinstance(atom, core.Literal)
        return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal else numbers[atom]

    steps = ((_of_equation(eqn), *map(name, eqn.invars)) for eqn in jaxpr.eqns)
    return *steps, *map(name, jaxpr.outvars)
