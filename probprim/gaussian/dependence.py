"""How each value of a graph depends on the variables, the other latents and the data.

A value's marks hold the number of each array of variables that reaches it, and these words.
"""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp

from .._util.compat import Equation
from ..analysis.affinity import is_affine
from ..jaxpr.dataflow import NO_MARKS, Flow, Marks
from ..optimize.expressions import Step, Value

DATA, OTHER = "data", "another latent"
NONLINEAR = "not affine in the variables"
SCALED = "its coefficients depend on another latent"
INDEXED = "which variables it reads depends on the data"
PRODUCTS = ("mul", "div", "dot_general", "triangular_solve", "conv_general_dilated")
# These move entries about, and change none.
MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile", "copy"}
MOVES |= {"split", "stack", "unstack", "concatenate", "pad"}
MOVES |= {"gather", "dynamic_slice", "dynamic_update_slice", "scatter"}


def variables_in(marks: Marks) -> frozenset[int]:
    return frozenset(x for x in marks if isinstance(x, int))


def is_real(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)


class Dependence(dict[Value, Marks]):
    """The marks of the inputs, and of the results of the steps."""

    def __init__(self, inputs: Mapping[Value, Marks], steps: Iterable[Step]):
        super().__init__(inputs)
        flow = _Flow()
        for step in steps:
            outs = flow.through(NO_MARKS, step.eqn, [self[x] for x in step.operands])
            self.update(pair for pair in zip(step.results, outs) if pair[0] not in inputs)

    def __missing__(self, constant: Value) -> Marks:
        return NO_MARKS

    def variables(self, value: Value) -> frozenset[int]:
        return variables_in(self[value])

    def is_affine(self, value: Value) -> bool:
        """It is not if it is a constant."""
        return bool(self.variables(value)) and NONLINEAR not in self[value]


class _Flow(Flow):
    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        outs = super().through(control, eqn, ins)
        return [x | {NONLINEAR} for x in outs] if variables_in(control) else outs

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        marks, varies = NO_MARKS.union(*ins), [bool(variables_in(x)) for x in ins]
        if any(varies) and not is_affine(eqn, varies):
            marks |= {NONLINEAR}
        name = eqn.primitive.name
        for var, one, is_varying in zip(eqn.invars, ins, varies) if any(varies) else ():
            is_index = not jnp.issubdtype(var.aval.dtype, jnp.floating)
            if not is_varying and OTHER in one and (is_index or name in PRODUCTS):
                marks |= {SCALED}
            if is_index and one and name in MOVES:
                marks |= {INDEXED}
        return [marks] * len(eqn.outvars)
