"""Finds how each value of a graph depends on the variables, the other latents and the data.

A value's marks are the number of each array of variables that reaches it, the marks that `Affinity`
adds, and the strings below. `DATA` and `OTHER` name the other inputs that reach the value. `SCALED`
and `INDEXED` describe its coefficients.
"""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp

from .._util.compat import Equation
from ..flat.affinity import MOVES, PRODUCTS, Affinity, Degree
from ..flat.expressions import Step, Value
from ..jaxpr.dataflow import NO_MARKS, Marks

DATA, OTHER = "data", "another latent"
NONLINEAR = Degree.NONLINEAR
SCALED = "its coefficients depend on another latent"
INDEXED = "which variables it reads depends on the data"


def variables_in(marks: Marks) -> frozenset[int]:
    return frozenset(x for x in marks if isinstance(x, int))


def is_real(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)


class Dependence(dict[Value, Marks]):
    """The marks of a graph's inputs and of its steps' results. A constant has none."""

    def __init__(self, inputs: Mapping[Value, Marks], steps: Iterable[Step]):
        super().__init__(inputs)
        flow = _Flow()
        for step in steps:
            outs = flow.through(NO_MARKS, step.eqn, [self[x] for x in step.operands])
            self.update(pair for pair in zip(step.results, outs) if pair[0] not in inputs)

    def __missing__(self, constant: Value) -> Marks:
        return NO_MARKS

    def variables(self, value: Value) -> frozenset[int]:
        """Returns the numbers of the arrays of variables on which a value depends."""
        return variables_in(self[value])

    def is_affine(self, value: Value) -> bool:
        """Returns whether a value depends on the variables, and only affinely."""
        return bool(self.variables(value)) and NONLINEAR not in self[value]


class _Flow(Affinity):
    """An `Affinity` in which only the variables vary, and which adds `SCALED` and `INDEXED`."""

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        outs = super().through(control, eqn, ins)
        return [x | {NONLINEAR} for x in outs] if variables_in(control) else outs

    def varies(self, marks: Marks) -> bool:
        return bool(variables_in(marks))

    def raised(self, eqn: Equation, degree: Degree, ins: list[Marks]) -> set:
        marks, name = super().raised(eqn, degree, ins), eqn.primitive.name
        for var, one in zip(eqn.invars, ins):
            is_index = not jnp.issubdtype(var.aval.dtype, jnp.floating)
            if not self.varies(one) and OTHER in one and (is_index or name in PRODUCTS):
                marks |= {SCALED}
            if is_index and one and name in MOVES:
                marks |= {INDEXED}
        return marks
