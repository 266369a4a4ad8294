"""The one loop that evaluates a jaxpr. Each interpreter supplies its own kind of value."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from jax.extend import core

from .._util import compat
from .._util.compat import Atom, Equation, Jaxpr

T = TypeVar("T")


def evaluate_jaxpr(
    closed: Jaxpr,
    args: Sequence[T],
    apply: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Atom, Any], T] = lambda atom, array: array,
) -> list[T]:
    """Returns the jaxpr's outputs, where `apply(eqn, operands)` gives each equation's results.

    `constant(atom, array)` turns a literal or a closed-over array into the interpreter's value.
    """
    jaxpr, consts = compat.open_jaxpr(closed)
    env = {var: constant(var, x) for var, x in itertools.zip_longest(jaxpr.constvars, consts)}
    env.update(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Atom]) -> list[T]:
        return [constant(x, x.val) if isinstance(x, core.Literal) else env[x] for x in atoms]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def equation_key(eqn: Equation, operands: Sequence[Hashable]) -> Hashable:
    """Returns a key that two equations share only if one's results can stand for the other's."""
    try:
        key = (eqn.primitive, *sorted(eqn.params.items()), *operands)
        hash(key)
    except TypeError:
        return object()
    return object() if eqn.effects else key
