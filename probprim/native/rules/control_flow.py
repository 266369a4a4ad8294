"""Rules for loops and branches."""

import functools

from ..._util import compat
from ..._util.compat import Equation
from ...jaxpr import calls
from ..graph import control
from ..graph.arithmetic import select
from ..graph.indexing import OFFSET, reduce
from ..graph.stacks import full
from ..graph.views import StridedView
from .translation import element_type, rule, translate


@rule("while")
def _while(eqn: Equation, *operands: StridedView) -> list[StridedView]:
    """Makes a loop that runs for as long as the condition holds in any lane.

    Under `vmap` the condition is an array, and a lane that has ended keeps its values.
    """
    condition_constants, constants, start = calls.split_while_operands(eqn, list(operands))

    def flags(carries: list[StridedView]) -> StridedView:
        return translate(eqn.params["cond_jaxpr"], condition_constants + carries)[0]

    def step(state: list[StridedView]) -> list[StridedView]:
        running, *old = state
        new = translate(eqn.params["body_jaxpr"], constants + old)
        if running.ndim:
            lanes = range(running.ndim)
            new = [select(running.broadcast(x.shape, lanes), x, y) for x, y in zip(new, old)]
        return [flags(new), *new]

    def goes_on(state: list[StridedView]) -> StridedView:
        return reduce("or", state[0], range(state[0].ndim))

    return control.while_loop(goes_on, step, [flags(start), *start])[1:]


@rule("scan")
def _scan(eqn: Equation, *operands: StridedView) -> list[StridedView]:
    constants, start, inputs = compat.split_scan_operands(eqn, operands)

    def step(
        carries: list[StridedView], rows: list[StridedView]
    ) -> tuple[list[StridedView], list[StridedView]]:
        results = translate(eqn.params["jaxpr"], constants + carries + rows)
        return results[: len(start)], results[len(start) :]

    types = [(out.aval.shape, element_type(out.aval)) for out in eqn.outvars[len(start) :]]
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    carries, outputs = control.scan(step, start, inputs, types, length, reverse)
    return carries + outputs


@rule("cond")
def _cond(eqn: Equation, index: StridedView, *operands: StridedView) -> list[StridedView]:
    branches = [functools.partial(translate, jaxpr, operands) for jaxpr in eqn.params["branches"]]
    return control.switch(index, branches)


@rule("platform_index")
def _platform_index(eqn: Equation) -> StridedView:
    """Returns the number of the CPU's branch of `lax.platform_dependent`.

    The last branch is the default, which names no platform.
    """
    choices = enumerate(eqn.params["platforms"])
    return full((), next(i for i, names in choices if names is None or "cpu" in names), OFFSET)


@rule("custom_linear_solve")
def _custom_linear_solve(eqn: Equation, *operands: StridedView) -> list[StridedView]:
    """Translates only the `solve` jaxpr, on its own constants and the right-hand sides."""
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    own = operands[first : first + counts.solve] + operands[sum(counts) :]
    return translate(eqn.params["jaxprs"].solve, own)
