"""Classifies the carries of a scan by how each depends on its own earlier values."""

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
        """`marks` are what `Affinity` gives the new value, where only the earlier one varies."""
        if not marks:
            return CarryKind.FORGETS
        if Degree.NONLINEAR in marks:
            return CarryKind.GENERAL
        return CarryKind.AFFINE if CHANGED in marks else CarryKind.WINDOW


class Carry(NamedTuple):
    """Carries that read each other make one group, and share a kind.

    Attributes:
        needs: The positions of the scan's operands on which its values depend.
        group: The numbers of the carries in its group, itself included.
        parents: The numbers of the carries that a step reads to make it.
    """

    kind: CarryKind
    needs: frozenset[int]
    group: tuple[int, ...]
    parents: frozenset[int]


def needs_of(eqn: Equation) -> list[Marks]:
    """Returns the `needs` of each carry of a scan."""
    positions = [Marks({i}) for i in range(len(eqn.invars))]
    count = len(compat.split_scan_operands(eqn, positions)[1])
    return Flow().through(NO_MARKS, eqn, positions)[:count]


def classify(eqn: Equation) -> list[Carry]:
    """Returns what each carry of a scan is."""
    body, needs = eqn.params["jaxpr"], needs_of(eqn)
    first = len(compat.split_scan_operands(eqn, eqn.invars)[0])

    def stepped(flow: Flow, numbers: tuple[int, ...]) -> list[Marks]:
        return flow.run(body, [Marks({i - first} & {*numbers}) for i in range(len(eqn.invars))])

    groups = [tuple(i for i, x in enumerate(needs) if x == own) for own in needs]
    kinds = {}
    for group in dict.fromkeys(groups):
        outs = stepped(_WithoutBranches(), group)
        kinds[group] = CarryKind.of(NO_MARKS.union(*(outs[i] for i in group)))
    parents = stepped(Flow(), tuple(range(len(needs))))
    return list(map(Carry, map(kinds.__getitem__, groups), needs, groups, parents))


class _WithoutBranches(Affinity):
    """A branch or a loop is never taken to be affine, since it cannot run for all steps at once."""

    def enters(self, eqn: Equation) -> bool:
        return super().enters(eqn) and eqn.primitive.name not in ("while", "cond")
