"""Proves that a value is an affine function of others, with the one table of linear primitives.

A composition of affine maps is affine, so the proof looks at one equation at a time. A primitive
that is not in the table counts as nonlinear. The analysis can therefore miss an affine function,
but does not accept a nonlinear one.
"""

import enum
from collections.abc import Sequence

import jax.numpy as jnp

from .._util.compat import Equation
from ..jaxpr.dataflow import NO_MARKS, Flow, Marks

# These primitives keep each entry exactly once, and so keep sums and norms.
RESHAPES = {"reshape", "squeeze", "transpose", "rev", "copy", "convert_element_type"}
# Each entry of the result of these primitives is an entry of an operand.
COPIES = RESHAPES | {"broadcast_in_dim", "slice", "tile", "split", "stack", "unstack"}
COPIES |= {"concatenate", "gather", "dynamic_slice"}
# These primitives rearrange entries, perhaps among constant ones, and change no entry.
MOVES = COPIES - {"convert_element_type"} | {"pad", "dynamic_update_slice", "scatter"}
# These primitives are linear in one operand at a time.
PRODUCTS = {"mul", "div", "dot_general", "triangular_solve", "conv_general_dilated"}
_SUMS = {"add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "scatter-add"}
_LINEAR = COPIES | MOVES | PRODUCTS | _SUMS


class Degree(enum.Enum):
    """How each entry of a value depends on what varies. A degree includes the ones before it."""

    COPY = 0  # The entry equals one of the varying entries.
    MULTIPLE = 1  # The entry is one of the varying entries times a factor that does not vary.
    AFFINE = 2  # The entry is a weighted sum of varying entries, plus a term that does not vary.
    NONLINEAR = 3

    def __lt__(self, other: "Degree") -> bool:
        return self.value < other.value


# The mark of a value in which varying entries have been changed, and not only moved about.
CHANGED = "changed"


def is_affine(eqn: Equation, varies: Sequence[bool]) -> bool:
    """Returns whether the equation is jointly affine in the operands that vary."""
    name = eqn.primitive.name
    atoms = [*(x for x, flag in zip(eqn.invars, varies) if flag), *eqn.outvars]
    types = {x.aval.dtype for x in atoms} if name in _LINEAR else set()
    if len(types) != 1 or not jnp.issubdtype(types.pop(), jnp.floating):
        return False
    if name in ("div", "gather", "dynamic_slice"):
        return not any(varies[1:])
    if name == "triangular_solve":
        return not varies[0]
    return name not in PRODUCTS or sum(varies) == 1


def degree_of(eqn: Equation, varies: Sequence[bool]) -> Degree:
    """Returns the degree of the equation's results in the operands that vary.

    `varies` has a flag for each operand. The degree is of this one equation, and takes no account
    of how its operands were made.
    """
    name = eqn.primitive.name
    if not is_affine(eqn, varies):
        return Degree.NONLINEAR
    if name in ("concatenate", "stack", "select_n"):
        return Degree.COPY if all(varies[name == "select_n" :]) else Degree.AFFINE
    if name in COPIES:
        return Degree.COPY
    return Degree.MULTIPLE if name in ("mul", "div") else Degree.AFFINE


class Affinity(Flow):
    """A dataflow analysis that marks each varying value with the `Degree` of every step to it."""

    def varies(self, marks: Marks) -> bool:
        """Returns whether a value with these marks depends on the varying inputs."""
        return bool(marks)

    def raised(self, eqn: Equation, degree: Degree, ins: list[Marks]) -> set:
        """Returns the marks that an equation of this degree adds to those of its operands."""
        return {degree} if eqn.primitive.name in MOVES else {degree, CHANGED}

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        marks, varies = NO_MARKS.union(*ins), list(map(self.varies, ins))
        if any(varies):
            marks |= self.raised(eqn, degree_of(eqn, varies), ins)
        return [marks] * len(eqn.outvars)
