"""Carries sets of marks forward through a jaxpr, into its calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..core import structure
from ..core.primitives import SITE_PRIMITIVES

Marks = frozenset
NO_MARKS: Marks = frozenset()


class Flow:
    """As it stands, a result has the marks of all its operands. Subclasses say more."""

    def enters(self, eqn: Equation) -> bool:
        return structure.may_hold_data(eqn)

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        return [NO_MARKS.union(*ins)] * len(eqn.outvars)

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        """`ins` are for the arrays of its fields, and `control` for what decides that it runs."""
        return self.apply(eqn, ins)

    def either(self, *options: Marks) -> Marks:
        """For a value that is one of several, by the branch or the step."""
        return NO_MARKS.union(*options)

    def run(self, closed: Jaxpr, args: Sequence[Marks], control: Marks = NO_MARKS) -> list[Marks]:
        jaxpr, _ = compat.open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args))

        def read(atom: Any) -> Marks:
            return NO_MARKS if isinstance(atom, core.Literal) else env.get(atom, NO_MARKS)

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._through(eqn, list(map(read, eqn.invars)), control)))
        return list(map(read, jaxpr.outvars))

    def _through(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        if eqn.primitive in SITE_PRIMITIVES.values():
            return self.visit(eqn, eqn.params["site"].fields.spread(ins), control)
        if not self.enters(eqn):
            return self.apply(eqn, ins)
        if eqn.primitive is primitives.cond_p:
            each = [self.run(one, ins[1:], control | ins[0]) for one in eqn.params["branches"]]
            return [ins[0] | self.either(*column) for column in zip(*each)]
        if eqn.primitive is primitives.scan_p:
            consts, carry, xs = compat.split_scan_operands(eqn, ins)
            while True:
                outs = self.run(eqn.params["jaxpr"], [*consts, *carry, *xs], control)
                if (grown := list(map(self.either, carry, outs))) == carry:
                    return [*carry, *outs[len(carry) :]]
                carry = grown
        if eqn.primitive is primitives.while_p:
            first = eqn.params["cond_nconsts"]
            second = first + eqn.params["body_nconsts"]
            carry = ins[second:]
            while True:
                (test,) = self.run(eqn.params["cond_jaxpr"], ins[:first] + carry, control)
                outs = self.run(eqn.params["body_jaxpr"], ins[first:second] + carry, control | test)
                if (grown := [self.either(*pair) | test for pair in zip(carry, outs)]) == carry:
                    return carry
                carry = grown
        return self.run(compat.inner_jaxprs(eqn)[0], ins, control)
