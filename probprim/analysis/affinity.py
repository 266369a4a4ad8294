"""Proves that a value is an affine function of others."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..core.primitives import SiteSpec
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow

_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "copy"}
_ELEMENTWISE |= {"convert_element_type"}
_REARRANGEMENTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile"}
_REARRANGEMENTS |= {"split", "stack", "unstack", "concatenate", "pad"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_LINEAR_IN_THE_FIRST = {"div", "gather", "dynamic_slice"}
_LINEAR = _ELEMENTWISE | _REARRANGEMENTS | _PRODUCTS | _LINEAR_IN_THE_FIRST
_LINEAR |= {"reduce_sum", "cumsum", "triangular_solve", "dynamic_update_slice"}
_LINEAR |= {"scatter", "scatter-add"}
COPIES = _REARRANGEMENTS - {"pad"} | {"copy", "convert_element_type", "gather", "dynamic_slice"}


def is_affine(eqn: Equation, varies: Sequence[bool]) -> bool:
    """Whether the equation is jointly affine in the operands that vary."""
    name = eqn.primitive.name
    atoms = [*(x for x, flag in zip(eqn.invars, varies) if flag), *eqn.outvars]
    types = {x.aval.dtype for x in atoms} if name in _LINEAR else set()
    if len(types) != 1 or not jnp.issubdtype(types.pop(), jnp.floating):
        return False
    if name in _PRODUCTS:
        return sum(varies) == 1
    if name == "triangular_solve":
        return not varies[0]
    return name not in _LINEAR_IN_THE_FIRST or not any(varies[1:])


# How each entry of a value depends on the latents: it equals one of their entries, is a multiple of
# one, is affine in them, or is none of these.
COPY, MULTIPLE, AFFINE, NONLINEAR = range(4)


class Form(NamedTuple):
    """How a value depends on some latents, and the user's line that raised it to that degree."""

    degree: int
    source: str = ""


class Use(NamedTuple):
    """A site that depends on the latents. `forms` has one for each of its arrays, or None."""

    spec: SiteSpec
    forms: list[Form | None]
    is_decided: bool  # Whether the latents choose the branch that holds the site.


def uses(jaxpr: Jaxpr, latents: Collection[str]) -> list[Use]:
    """Returns the sites that depend on these latents, and the latents' own sites."""
    flow = _Forms(latents)
    flow.run(jaxpr, [])
    return list(flow.uses.values())


class _Forms(SiteFlow):
    def __init__(self, latents: Collection[str]):
        self._latents = latents
        self.uses: dict[int, Use] = {}

    def either(self, *options: Marks) -> Marks:
        has_constant = any(options) and not all(options)
        return NO_MARKS.union(*options, [Form(AFFINE)] * has_constant)

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        marks, varies, name = NO_MARKS.union(*ins), list(map(bool, ins)), eqn.primitive.name
        if not marks:
            return [marks] * len(eqn.outvars)
        values = varies[1:] if name == "select_n" else varies
        if not is_affine(eqn, varies):
            degree = NONLINEAR
        elif name in ("concatenate", "stack", "select_n"):
            degree = COPY if all(values) else AFFINE
        else:
            degree = COPY if name in COPIES else MULTIPLE if name in ("mul", "div") else AFFINE
        if degree > max(marks).degree:
            marks = frozenset({Form(degree, compat.equation_source(eqn) or "")})
        return [marks] * len(eqn.outvars)

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        if spec.kind == "deterministic":
            return ins
        if control or any(ins) or spec.name in self._latents:
            forms = [max(marks, default=None) for marks in ins]
            self.uses[id(eqn)] = Use(spec, forms, bool(control))
        return [frozenset([Form(COPY)] * (spec.name in self._latents))] * len(eqn.outvars)
