"""Finds which sites' values reach which others, and any step function, like `floor`, between."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import primitives

from .._util import stack
from .._util.compat import Equation, Jaxpr
from ..core.records import Noise, record_type
from ..core.structure import may_hold_data
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.evaluation import Atom
from .dependence import SiteFlow
from .quotients import sizes_that_make_signs

_STEPS = {"floor", "ceil", "round", "rint", "trunc", "sign", "copysign", "heaviside"}
_STEPS |= {"rem", "remainder", "fmod", "floor_divide", "divmod"}
# These are constant almost everywhere, so they do not count as steps.
_POINT_TESTS = {"eq", "ne", "is_finite", "isnan", "isinf", "_isposneginf"}
# Says whether this result of an equation counts as a step.
StepTest = Callable[[Equation, Atom], bool]


class Parent(NamedTuple):
    """A site, random or deterministic, that reaches a value without passing through another."""

    name: str


class Cause(NamedTuple):
    """A random site that reaches a value, and the line of a step function on the way, if any."""

    name: str
    step: str | None


def influences(jaxpr: Jaxpr, test: StepTest | None = None) -> dict[str, Marks]:
    """Returns each site's `Parent`s and `Cause`s: through its operands, or its branch's test.

    `test` takes the place of `is_step`, to look for another kind of function on the way.
    """
    flow = _Influence(test or is_step)
    flow.run(jaxpr, [])
    return flow.by_site


def steps_on_draws(jaxpr: Jaxpr, test: StepTest) -> list[tuple[Equation, set[str]]]:
    """Returns each equation that passes the test, with the random sites that its operands read."""
    flow = _Influence(test)
    flow.run(jaxpr, [])
    return list(flow.steps.values())


def causes(jaxpr: Jaxpr) -> dict[str, set[str]]:
    """Returns, for each site, the names of the random sites whose values reach it."""
    by_site = influences(jaxpr).items()
    return {name: {x.name for x in marks if isinstance(x, Cause)} for name, marks in by_site}


class _Influence(SiteFlow):
    """A flow whose marks are `Parent`s and `Cause`s, which it gathers `by_site`."""

    def __init__(self, test: StepTest) -> None:
        self._is_step = test
        self.by_site: dict[str, Marks] = {}
        self.steps: dict[int, tuple[Equation, set[str]]] = {}

    def enters(self, eqn: Equation) -> bool:
        return may_hold_data(eqn)  # A step such as `jnp.round` is known by the name of its `jit`.

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        every = NO_MARKS.union(*ins)
        flags = [bool(every) and self._is_step(eqn, var) for var in eqn.outvars]
        if any(flags):
            names = self.steps.setdefault(id(eqn), (eqn, set()))[1]
            names.update(x.name for x in every if isinstance(x, Cause))
        return [_stepped(eqn, every) if flag else every for flag in flags]

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        self.by_site[spec.name] = self.by_site.get(spec.name, NO_MARKS).union(*ins, control)
        if spec.kind == "deterministic" and record_type(spec.tree) is not Noise:
            random = (frozenset(x for x in one if isinstance(x, Cause)) for one in ins)
            return [one | {Parent(spec.name)} for one in random]
        # An observation passes on what it was given, such as the latent for its missing entries.
        given = [x for i in spec.observation for x in ins[i] if isinstance(x, Cause)]
        return [frozenset({Parent(spec.name), Cause(spec.name, None), *given})] * len(eqn.outvars)


def is_step(eqn: Equation, result: Atom) -> bool:
    """Returns whether the user's own code rounds or compares real numbers to make `result`."""

    def is_real(atom: Atom) -> bool:
        return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)

    name = eqn.params["name"] if eqn.primitive is primitives.jit_p else eqn.primitive.name
    is_flat = name in _STEPS or (not is_real(result) and name not in _POINT_TESTS)
    return is_flat and any(map(is_real, eqn.invars)) and stack.is_users_own_operation(eqn)


def jumps_in(jaxpr: Jaxpr) -> StepTest:
    """Returns the test for a jump in this jaxpr: a step, or an `abs` as in `x / abs(x)`."""
    sizes = sizes_that_make_signs(jaxpr)
    return lambda eqn, result: id(eqn) in sizes or is_step(eqn, result)


def _stepped(eqn: Equation, marks: Marks) -> Marks:
    """Returns the marks, with the equation's line as the step of each `Cause` that has none."""
    source = stack.equation_source(eqn)
    return frozenset(Cause(x.name, x.step or source) if isinstance(x, Cause) else x for x in marks)
