"""Proves that each entry of a parameter is a power of one entry of a latent, or is constant."""

from typing import NamedTuple

import numpy as np
from jax.extend import core

from .._util.compat import Equation, Jaxpr
from ..core.primitives import SiteSpec
from ..flat.affinity import MOVES, is_affine
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


class Power(NamedTuple):
    """The form `a * x**exponent + b`, with flags for whether `a` may not be 1, and `b` not 0."""

    exponent: float
    is_scaled: bool = False
    is_shifted: bool = False


def powers(jaxpr: Jaxpr, latent: str) -> list[tuple[SiteSpec, set[Power | None]]]:
    """Returns each site with the forms that its arrays take in the latent.

    None stands for any form that is not a `Power`.
    """
    flow = _Powers(latent)
    flow.run(jaxpr, [])
    return list(flow.found.values())


class _Powers(SiteFlow):
    """A flow of each value's `Power` in one latent, which gathers the forms at each site."""

    def __init__(self, latent: str):
        self._latent = latent
        self.found: dict[int, tuple[SiteSpec, set]] = {}

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        if spec.kind == "deterministic":
            return ins
        self.found[id(eqn)] = spec, set().union(*ins)
        own = Marks({Power(1.0)}) if spec.name == self._latent else NO_MARKS
        return [own] * len(eqn.outvars)

    def either(self, *options: Marks) -> Marks:
        # A loop that raises its carry to a power would otherwise make new forms without end.
        marks = NO_MARKS.union(*options)
        return marks if len({x and x.exponent for x in marks}) < 2 else Marks({None})

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        return [Marks(_after(eqn, ins, x) for x in NO_MARKS.union(*ins))] * len(eqn.outvars)


def _after(eqn: Equation, ins: list[Marks], power: Power | None) -> Power | None:
    """Returns the form of an equation's result, given an operand's, or None if it is no power."""
    name, varies = eqn.primitive.name, list(map(bool, ins))
    if power is None:
        return None
    if name in (*MOVES, "select_n", "convert_element_type") and is_affine(eqn, varies):
        return power
    if sum(varies) > 1:
        return None
    if name in ("add", "sub"):
        return power._replace(is_shifted=True, is_scaled=True)
    if name in ("mul", "neg") or (name == "div" and varies[0]):
        return power._replace(is_scaled=True)
    exponent = -1.0 if name == "div" else _EXPONENTS.get(name)
    if name == "integer_pow":
        exponent = eqn.params["y"]
    elif name == "pow" and isinstance(eqn.invars[1], core.Literal):
        exponent = float(np.asarray(eqn.invars[1].val))
    return None if exponent is None or power.is_shifted else Power(power.exponent * exponent, True)
