"""Runs every branch of a `cond`, for when it is not known which is taken."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import cond_p

from .._util.compat import Equation
from .control_flow import Key, Named
from .staging import Program
from .walker import Handler, Walker


def every_branch(index: Any, operands: list, run: Callable[[int, list], list], count: int) -> list:
    """The outputs of `run(index, operands)`. A NaN in another branch reaches no gradient."""

    def guarded(number: int, x: Any) -> Any:
        is_real = jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        return jnp.where(index == number, x, lax.stop_gradient(x)) if is_real else x

    each = [run(number, [guarded(number, x) for x in operands]) for number in range(count)]
    return [lax.select_n(index, *column) for column in zip(*each)]


class EveryBranch(Walker):
    """Opens each `cond` that holds one of these sites.

    A site that branches share is given, as its value, its result in the branch before.
    """

    def __init__(self, program: Program, handler: Handler, names: Collection[str]):
        super().__init__(program, handler, summed=False)
        self._names, self._jaxpr = set(names), program.code.jaxpr

    def run(self) -> Named:
        return self.walk(self._jaxpr, [], None, {})[1]

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        if eqn.primitive is not cond_p or self._names.isdisjoint(self.sites.inside(eqn)):
            return super().enter(eqn, operands, key, values)
        branches = eqn.params["branches"]
        results: Named = {}

        def run(number: int, args: list) -> list:
            outs, found = self.walk(branches[number], args, key, values | results)
            results.update(found)
            return outs

        return every_branch(operands[0], operands[1:], run, len(branches)), results
