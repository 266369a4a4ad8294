"""Gives each large Cholesky factor in a program the means to compute its matrix in 64 bits.

`jaxpr/cholesky.py` says why that is needed. A walk over the program records each equation that
makes float32 arrays. At a factor, it follows those records back from the matrix to the sites and
the data. The equations on that path become a function that `careful_factor` calls only if the
float32 factor has lost its digits.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .._util import compat
from .._util.compat import Equation
from ..data import notes
from ..jaxpr import calls
from ..jaxpr.cholesky import careful_factor, is_fragile_factor
from ..jaxpr.doubles import rebind_widened
from ..jaxpr.evaluation import evaluate_jaxpr
from .site import Named
from .staging import Program, restage
from .structure import user_jaxprs
from .walker import Walker, unchanged


def with_careful_factors(program: Program) -> Program:
    """Returns the same program, with `careful_factor` in place of each fragile factor."""
    equations = (eqn for jaxpr in user_jaxprs(program.code.jaxpr) for eqn in jaxpr.eqns)
    if not any(map(is_fragile_factor, equations)):
        return program
    return restage(lambda: _Factoring(program).run()[0])


class _Step(NamedTuple):
    """An equation that was applied, with the values that it was given and that it made."""

    eqn: Equation
    operands: list
    results: list


class _Factoring(Walker):
    """A walker that remembers how each float array was made, back to the sites and the data."""

    def __init__(self, program: Program):
        super().__init__(program, unchanged)
        self._steps: list[_Step] = []

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        if is_fragile_factor(eqn) and calls.can_inline(eqn):
            body = calls.body_of(eqn)
            return evaluate_jaxpr(body, operands, lambda one, xs: self.apply(one, xs, results))
        if is_fragile_factor(eqn):
            return [careful_factor(operands[0], self._widened(operands[0]))]
        outs = super().apply(eqn, operands, results)
        is_new = not any(out is x for out in outs for x in operands)
        if is_new and not eqn.effects and all(x.aval.dtype == jnp.float32 for x in eqn.outvars):
            self._steps.append(_Step(eqn, operands, outs))
        return outs

    def _widened(self, matrix: jax.Array) -> Partial:
        """Returns a function that makes the matrix again in 64 bits.

        The function is a pytree, whose leaves are the arrays from which the matrix was computed.
        """
        sources = {id(matrix): matrix}
        steps = list(self._steps_behind(sources))[::-1]
        names = list(sources)

        def compute(arrays: list, remainders: list) -> jax.Array:
            values = {
                name: x if rest is None else x.astype(jnp.float64) + rest
                for name, x, rest in zip(names, arrays, remainders)
            }
            for eqn, operands, results in steps:
                made = rebind_widened(eqn, [values[id(x)] for x in operands])
                values.update(zip(map(id, results), made))
            return values[id(matrix)].astype(jnp.float64)

        arrays = jax.lax.stop_gradient(list(map(jnp.asarray, sources.values())))
        return Partial(compute, arrays, list(map(_remainder, sources.values())))

    def _steps_behind(self, wanted: dict[int, Any]) -> Iterator[_Step]:
        """Yields the steps that made the arrays in `wanted`, last first.

        `wanted` holds arrays by their `id`, and is changed in place. At the end it holds the
        sources: the arrays that those steps read and that no step made.
        """
        for step in reversed(self._steps):
            made = wanted.keys() & map(id, step.results)
            for name in made:
                del wanted[name]
            if made:
                wanted.update((id(x), x) for x in step.operands)
                yield step


def _remainder(array: Any) -> np.ndarray | None:
    """Returns what rounding to float32 took from a matrix of data, or None if that is not known.

    Such a matrix may hold distances that NumPy computed in 64 bits.
    """
    if not compat.is_readable(array):
        return None
    for exact in notes.current().squares.values():
        if exact.shape == np.shape(array) and np.array_equal(exact.astype(np.float32), array):
            return (exact - np.asarray(array)).astype(np.float32)
    return None
