"""A function as a flat list of steps, with the work that does not need its argument done at once.

`Expressions` interprets a jaxpr on `Value`s in place of arrays. Calls are inlined, an equation
whose operands are all known is evaluated, and any other is recorded as a `Step`. Each value points
to the step that made it, so a rewrite can look back through its operands.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..jaxpr.calls import body_of, can_inline
from ..jaxpr.doubles import rebind_in_double
from ..jaxpr.evaluation import Atom, equation_key, evaluate_jaxpr
from ..jaxpr.layout import PyTree


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a function. `known` holds the array if it does not depend on the argument."""

    aval: Any
    step: "Step | None" = None
    known: Any = None
    is_literal: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def is_known(self) -> bool:
        return self.known is not None

    @property
    def operation(self) -> str | None:
        """Returns the name of the primitive that made this value, or None for an input."""
        return self.step.eqn.primitive.name if self.step else None

    @property
    def operands(self) -> list["Value"]:
        return self.step.operands if self.step else []


@dataclasses.dataclass(eq=False)
class Step:
    """One equation with its operands and results. Steps can run in the order of `number`."""

    number: int
    eqn: Equation
    operands: list[Value]
    results: list[Value]


# Given an equation that depends on the argument, returns cheaper values for its results, or None.
Simplifier = Callable[["Expressions", Equation, list[Value]], list[Value] | None]


class Expressions:
    """The steps of a function, as they are recorded.

    Calls are inlined, and a known or elementwise result that is made twice gets one `Value`.
    """

    def __init__(self, rewrite: Simplifier | None = None):
        self.steps: list[Step] = []
        self.has_merged = False  # Whether any result that depends on the argument was shared.
        self._rewrite = rewrite
        self._made: dict[Hashable, list[Value]] = {}

    def constant(self, array: Any) -> Value:
        """Returns the one known value that stands for this array."""
        return self._made.setdefault(id(array), [Value(jax.typeof(array), known=array)])[0]

    def call(self, fun: Callable, *args: Value, rewrite: bool = False) -> list[Value]:
        """Traces `fun` on `args`, records its steps, and returns its flat results.

        With `rewrite`, each new equation that depends on the argument is offered to the simplifier.
        """
        return self.inline(jax.make_jaxpr(fun)(*(x.aval for x in args)), args, rewrite)

    def call_with_trees(self, fun: Callable, *args: PyTree) -> PyTree:
        """Does what `call` does, for a function that takes and returns pytrees."""
        types = jax.tree.map(lambda x: x.aval, args)
        closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*types)
        results = self.inline(closed, jax.tree.leaves(args), rewrite=False)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def inline(self, closed: Jaxpr, args: Sequence[Value], rewrite: bool) -> list[Value]:
        """Does what `call` does, for a closed jaxpr."""
        return evaluate_jaxpr(closed, args, functools.partial(self._apply, rewrite), self._read)

    def _read(self, atom: Atom, array: Any) -> Value:
        if not isinstance(atom, core.Literal):
            return self.constant(array)
        literal = Value(atom.aval, known=array, is_literal=True)
        return self._made.setdefault((atom.aval, np.asarray(array).tobytes()), [literal])[0]

    def _apply(self, rewrite: bool, eqn: Equation, operands: list[Value]) -> list[Value]:
        # A checkpoint stays whole, since the user asked for it in order to save memory.
        if can_inline(eqn) and eqn.primitive is not primitives.remat_p:
            return self.inline(body_of(eqn), operands, rewrite)
        is_known = not eqn.effects and all(x.is_known for x in operands)
        name = equation_key(eqn, operands) if is_known or compat.is_elementwise(eqn) else object()
        if name in self._made:
            self.has_merged |= not is_known
        elif is_known:
            arrays = rebind_in_double(eqn, [x.known for x in operands])
            self._made[name] = self._record(eqn, operands, arrays)
        else:
            other = self._rewrite(self, eqn, operands) if rewrite and self._rewrite else None
            unknown = [None] * len(eqn.outvars)
            self._made[name] = self._record(eqn, operands, unknown) if other is None else other
        return self._made[name]

    def _record(self, eqn: Equation, operands: list[Value], known: list[Any]) -> list[Value]:
        step = Step(len(self.steps), eqn, operands, [])
        step.results += [Value(var.aval, step, x) for var, x in zip(eqn.outvars, known)]
        self.steps.append(step)
        return step.results


def is_stored(value: Value) -> bool:
    """Returns whether a value is known, and worth keeping in memory between calls."""
    # A stored broadcast would be read from memory; a repeated one is fused away.
    return value.is_known and value.operation != "broadcast_in_dim"


def upstream(
    results: Iterable[Value], is_leaf: Callable[[Value], bool], more: Iterable[Step] = ()
) -> tuple[list[Step], list[Value]]:
    """Returns the steps that `results` and `more` need, in order, and the leaves that they read.

    The search goes back no further than an input, or a value that `is_leaf` picks.
    """
    steps = set(more)
    leaves: dict[Value, None] = {}
    pending = [*results, *(x for step in more for x in step.operands)]
    while pending:
        value = pending.pop()
        if value.step is None or is_leaf(value):
            leaves[value] = None
        elif value.step not in steps:
            steps.add(value.step)
            pending += value.operands
    return sorted(steps, key=lambda step: step.number), list(leaves)


def evaluate(steps: Iterable[Step], given: Mapping[Value, Any], results: list[Value]) -> list:
    """Runs the steps and returns the arrays of `results`. No step overwrites a `given` value."""
    env = dict(given)
    for step in steps:
        arrays = compat.rebind(step.eqn, [env.get(x, x.known) for x in step.operands])
        env.update(pair for pair in zip(step.results, arrays) if pair[0] not in given)
    return [env.get(x, x.known) for x in results]
