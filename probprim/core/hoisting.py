"""Splits off the part of a function that does not depend on its argument."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from . import compat


def hoist(fun: Callable[[Any], Any], example: Any) -> jax.tree_util.Partial:
    """`fun`, a function from an array to an array, with all that its closure decides done now.

    XLA leaves such work inside a loop, where `lgamma(y + 1)` can cost more than all the rest.
    """
    jaxpr, consts = compat.open_jaxpr(jax.make_jaxpr(fun)(example))
    known = dict(zip(jaxpr.constvars, consts))
    remaining = []
    for eqn in jaxpr.eqns:
        if not eqn.effects and all(type(x) is core.Literal or x in known for x in eqn.invars):
            known.update(zip(eqn.outvars, compat.rebind(eqn, _read(known, eqn.invars))))
            # A stored broadcast would be read from memory; a repeated one is fused away.
            if eqn.primitive is not core.primitives.broadcast_in_dim_p:
                continue
        remaining.append(eqn)
    atoms = [*(atom for eqn in remaining for atom in eqn.invars), *jaxpr.outvars]
    made = {var for eqn in remaining for var in eqn.outvars}
    variables = dict.fromkeys(atom for atom in atoms if type(atom) is not core.Literal)
    needed = [var for var in variables if var in known and var not in made]
    (argument,), (result,) = jaxpr.invars, jaxpr.outvars

    def rest(stored: list[Any], x: Any) -> Any:
        env = dict(zip(needed, stored)) | {argument: x}
        for eqn in remaining:
            env.update(zip(eqn.outvars, compat.rebind(eqn, _read(env, eqn.invars))))
        return _read(env, [result])[0]

    return jax.tree_util.Partial(rest, [known[var] for var in needed])


def _read(env: dict, atoms: list[Any]) -> list[Any]:
    return [atom.val if type(atom) is core.Literal else env[atom] for atom in atoms]
