"""Counts the arithmetic operations of a jaxpr, roughly."""

import math
from collections.abc import Callable

from .._util import compat
from .._util.compat import Equation, Jaxpr


def elements(eqn: Equation) -> int:
    """Returns the number of array elements that an equation computes."""
    return sum(var.aval.size for var in eqn.outvars)


def operations(eqn: Equation) -> int:
    """Returns an equation's `elements`, times the terms in each if it is linear algebra."""
    name = eqn.primitive.name
    if name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return elements(eqn) * math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
    is_cubic = name in ("cholesky", "lu", "triangular_solve")
    return elements(eqn) * (eqn.invars[0].aval.shape[-1] if is_cubic else 1)


def total(closed: Jaxpr, count: Callable[[Equation], int]) -> int:
    """Adds up `count(eqn)` over a jaxpr and those inside it, with a scan's body once a step."""
    return sum(
        eqn.params.get("length", 1) * sum(total(x, count) for x in compat.inner_jaxprs(eqn))
        or count(eqn)
        for eqn in compat.open_jaxpr(closed)[0].eqns
    )
