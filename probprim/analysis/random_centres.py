"""Finds a centre or a scale that is taken over the rows of a value that depends on a site.

In `z - z.mean()` with `z = slope * x`, the mean has another value in each draw, so the fit has no
result to keep. Taken afresh over new rows, it would shift every prediction. So a digest of the data
behind it is recorded, and `changes.py` refuses a use of the draws with other data.
"""

from typing import NamedTuple

from .._util import compat, stack
from .._util.compat import Atom, Equation
from .._util.digests import UNKNOWN, digest
from ..core.staging import Program
from ..core.structure import may_hold_data, user_jaxprs
from ..data import statistics
from ..jaxpr.axes import pooled_axes
from ..jaxpr.dataflow import NO_MARKS, Marks
from .dependence import SiteFlow

# The mark of a value that depends on a random site.
_RANDOM = "random"


class _Column(NamedTuple):
    """A mark that a value reads the program's data in this slot, row by row."""

    slot: int
    num_rows: int


class _Centre(NamedTuple):
    """A mark that a value depends on a function such as `mean`, over the rows of some columns."""

    name: str
    source: str | None
    columns: frozenset[_Column]


def record_random_centres(program: Program) -> None:
    """Records the data behind each centre of a random value that enters a site with its rows."""
    eqns = (x for one in user_jaxprs(program.code.jaxpr) for x in compat.open_jaxpr(one)[0].eqns)
    if not any(map(_centre_name, eqns)):
        return
    flow = _Centres(program)
    flow.run(program.code.jaxpr, [])
    for name, source, columns in sorted(flow.found, key=lambda x: (x.name, str(x.source))):
        seen = digest([program.data[slot] for slot, _ in sorted(columns)])
        if seen != UNKNOWN:
            statistics.heeded(f"{name}()", statistics.RANDOM, [seen], source=source)


def _centre_name(eqn: Equation) -> str | None:
    """Returns the name of the centre or the scale that an equation computes, if it computes one."""
    call = stack.library_call(eqn) if pooled_axes(eqn) and not may_hold_data(eqn) else None
    return call.name if call and statistics.is_centre(call.name) else None


class _Centres(SiteFlow):
    """Follows `_Column` and `_Centre` marks, and puts each centre that shifts rows in `found`."""

    def __init__(self, program: Program) -> None:
        self._slots = program.code.slots
        self.found: set[_Centre] = set()

    def constant(self, atom: Atom, array: object) -> Marks:
        if id(atom) not in self._slots or not atom.aval.ndim:
            return NO_MARKS
        return Marks({_Column(self._slots[id(atom)], atom.aval.shape[0])})

    def enters(self, eqn: Equation) -> bool:
        return may_hold_data(eqn)

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        marks = NO_MARKS.union(*ins)
        name = _centre_name(eqn) if _RANDOM in marks else None
        if name:
            shape = eqn.invars[0].aval.shape
            lengths = {shape[axis] for axis in pooled_axes(eqn) if axis < len(shape)}
            columns = frozenset(x for x in marks if type(x) is _Column and x.num_rows in lengths)
            marks = marks - columns | {_Centre(name, stack.equation_source(eqn), columns)}
        return [marks] * len(eqn.outvars)

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec, marks = eqn.params["site"], NO_MARKS.union(*ins)
        if spec.kind == "deterministic":
            return [marks] * len(eqn.outvars)
        if spec.kind == "sample":
            lengths = {x.num_rows for x in marks if type(x) is _Column}
            centres = (x for x in marks if type(x) is _Centre)
            self.found |= {x for x in centres if any(c.num_rows in lengths for c in x.columns)}
        return [Marks({_RANDOM})] * len(eqn.outvars)
