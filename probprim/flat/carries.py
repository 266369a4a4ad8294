"""Classifies the carries of a scan by how each depends on its own earlier values.

Carries that depend on the same operands of the scan read each other, and form a group. The analysis
of `affinity.py` runs once over the body for each group, with only that group's earlier values
varying. The marks on the group's new values then give its kind.
"""

import enum
from typing import NamedTuple

from .._util import compat
from .._util.compat import Equation
from ..jaxpr.dataflow import NO_MARKS, Flow, Marks
from .affinity import CHANGED, Affinity, Degree


class CarryKind(enum.Enum):
    """What a step does to a carry's earlier value."""

    FORGETS = "ignores it"
    WINDOW = "moves its entries about, as when it keeps the last few of a series"
    AFFINE = "is an affine function of it"
    GENERAL = "is any other function of it"

    @staticmethod
    def of(marks: Marks) -> "CarryKind":
        """Returns the kind of a carry, from the marks that `Affinity` gives its new value.

        In that analysis, only the carry's earlier value must vary.
        """
        if not marks:
            return CarryKind.FORGETS
        if Degree.NONLINEAR in marks:
            return CarryKind.GENERAL
        return CarryKind.AFFINE if CHANGED in marks else CarryKind.WINDOW


class Carry(NamedTuple):
    """One carry of a scan. Carries that read each other make one group, and share a kind.

    Attributes:
        kind: What a step does to the earlier value of the carry's group.
        needs: The positions of the scan's operands on which the carry depends.
        group: The numbers of the carries in the group, this one included.
        parents: The numbers of the carries that a step reads to make this one.
    """

    kind: CarryKind
    needs: frozenset[int]
    group: tuple[int, ...]
    parents: frozenset[int]


def needs_of(eqn: Equation) -> list[Marks]:
    """Returns, for each carry of a scan, the positions of the operands on which it depends."""
    positions = [Marks({i}) for i in range(len(eqn.invars))]
    count = len(compat.split_scan_operands(eqn, positions)[1])
    return Flow().through(NO_MARKS, eqn, positions)[:count]


def classify(eqn: Equation) -> list[Carry]:
    """Returns a `Carry` for each carry of a scan, in order."""
    body, needs = eqn.params["jaxpr"], needs_of(eqn)
    first = len(compat.split_scan_operands(eqn, eqn.invars)[0])

    def stepped(flow: Flow, numbers: tuple[int, ...]) -> list[Marks]:
        """Returns the marks of the body's results, where only the numbered carries are marked."""
        return flow.run(body, [Marks({i - first} & {*numbers}) for i in range(len(eqn.invars))])

    groups = [tuple(i for i, x in enumerate(needs) if x == own) for own in needs]
    kinds = {}
    for group in dict.fromkeys(groups):
        outs = stepped(_WithoutBranches(), group)
        kinds[group] = CarryKind.of(NO_MARKS.union(*(outs[i] for i in group)))
    parents = stepped(Flow(), tuple(range(len(needs))))
    return list(map(Carry, map(kinds.__getitem__, groups), needs, groups, parents))


class _WithoutBranches(Affinity):
    """An `Affinity` that takes a `cond` or a `while` to be nonlinear.

    Neither can run for all the steps of a scan at once.
    """

    def enters(self, eqn: Equation) -> bool:
        return super().enters(eqn) and eqn.primitive.name not in ("while", "cond")
