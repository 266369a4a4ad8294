"""The one analysis of what depends on what. It carries sets of marks forward through a jaxpr.

A result gets the marks of the operands that reach it, and those of any value that decides its
branch or its number of steps. A loop's body is run until the marks of its carry stop changing. That
ends, since the sets only grow and the marks are finitely many.
"""

import functools
from collections.abc import Sequence

from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Atom, Equation, Jaxpr
from . import calls
from .evaluation import evaluate_jaxpr

Marks = frozenset
NO_MARKS: Marks = frozenset()


class Flow:
    """The analysis that gives each result the marks of all its operands. Subclasses refine it."""

    def enters(self, eqn: Equation) -> bool:
        """Returns whether to follow the marks through the equation's inner jaxprs."""
        return calls.can_inline(eqn) or calls.is_control_flow(eqn)

    def constant(self, atom: Atom, array: object) -> Marks:
        """Returns the marks of a literal or a constant of the jaxpr, whose value is `array`."""
        return NO_MARKS

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        """Returns the marks of the results of an equation that is not entered."""
        return [NO_MARKS.union(*ins)] * len(eqn.outvars)

    def either(self, *options: Marks) -> Marks:
        """Returns the marks of a value that is one of several, depending on the branch or step."""
        return NO_MARKS.union(*options)

    def run(self, closed: Jaxpr, args: Sequence[Marks], control: Marks = NO_MARKS) -> list[Marks]:
        """Returns the marks of a jaxpr's outputs, given those of its arguments.

        `control` has the marks of the values that decide whether this jaxpr runs at all.
        """
        apply = functools.partial(self.through, control)
        return evaluate_jaxpr(closed, args, apply, self.constant)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        """Returns the marks of one equation's results, given those of its operands, `ins`.

        `control` has the marks of the values that decide whether this equation runs at all. This
        class only passes them inwards, for subclasses to read. A `cond` or a `while_loop` adds the
        marks of its own index or test to its results.
        """
        if not self.enters(eqn):
            return self.apply(eqn, ins)
        if eqn.primitive is primitives.cond_p:
            each = [self.run(one, ins[1:], control | ins[0]) for one in eqn.params["branches"]]
            return [ins[0] | self.either(*column) for column in zip(*each)]
        if eqn.primitive is primitives.scan_p:
            consts, carry, xs = compat.split_scan_operands(eqn, ins)
            while True:
                outs = self.run(eqn.params["jaxpr"], [*consts, *carry, *xs], control)
                grown = list(map(self.either, carry, outs))
                if grown == carry:
                    return [*carry, *outs[len(carry) :]]
                carry = grown
        if eqn.primitive is primitives.while_p:
            test_consts, body_consts, carry = calls.split_while_operands(eqn, ins)
            while True:
                (test,) = self.run(eqn.params["cond_jaxpr"], test_consts + carry, control)
                outs = self.run(eqn.params["body_jaxpr"], body_consts + carry, control | test)
                grown = [self.either(*pair) | test for pair in zip(carry, outs)]
                if grown == carry:
                    return carry
                carry = grown
        return self.run(calls.body_of(eqn), ins, control)
