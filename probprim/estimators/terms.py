"""Finds the terms of which a program's output is a sum, so that each can be estimated apart.

A draw *varies* here if its estimator is not pathwise, or if it depends on such a draw. The output
is an affine function of its *terms*, with coefficients that no varying draw affects. The mean of
the output is then that function of the terms' means. A term is one array, such as the costs of all
the rows, and it is marked in the program as a deterministic site. A handler can therefore read the
terms of one run, and put their estimates in their place in another.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Equation
from .._util.errors import usage_error
from .._util.refusals import Refusal
from ..analysis.dependence import SiteFlow
from ..core.control_flow import Walked
from ..core.primitives import sites_in, vmapped_p
from ..core.site import Key, Named, Site
from ..core.staging import Program, restage
from ..core.trace import unless_impossible
from ..core.walker import Walker, unchanged
from ..flat.affinity import is_affine
from ..jaxpr import calls
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.layout import TreeDef
from ..rewrites.sums.tabulate import is_choice_of_form

# The name of the deterministic site that marks a term, which takes the term's number.
_TERM = "<term {}>"
# The operations on integers that are done again on real numbers, where a real result is needed.
_INTEGER_SUMS = {"add", "sub", "neg", "mul", "reduce_sum", "cumsum"}


def is_term(name: str) -> bool:
    """Returns whether a site of this name marks a term."""
    return name.startswith(_TERM[:5])


def guarded(program: Program, refusals: Mapping[int, Refusal]) -> tuple[Program, TreeDef]:
    """Returns the program with its calls written out, and the structure of its output.

    The new output is a list of real arrays. `refusals` guard the operands of some equations,
    by the `id` of each.
    """
    trees = []

    def run() -> list[jax.Array]:
        walker = _Unfolding(program, refusals)
        leaves, tree = jax.tree.flatten(walker.run()[0])
        if not leaves or any(isinstance(x, str) for x in leaves):
            raise usage_error("the program returns no numbers.", "Return what is to be averaged.")
        trees.append(tree)
        return [jnp.asarray(walker.as_real(x)) for x in leaves]

    return restage(run), trees[0]


def with_terms(program: Program, varying: Collection[str]) -> Program:
    """Returns a `guarded` program with a site for each term, given the sites whose draws vary."""
    terms = NO_MARKS.union(*_Terms(varying).run(program.code.jaxpr, []))
    return restage(lambda: _Marking(program, terms).run()[0])


class _Unfolding(Walker):
    """Gives each use of a function equations of its own, and makes sums of integers real.

    A count such as `z.sum()` thus becomes an affine function of the rows of `z`, like any real sum.
    """

    def __init__(self, program: Program, refusals: Mapping[int, Refusal]):
        super().__init__(program, unchanged)
        self._refusals = refusals
        # By the `id` of an integer sum, that sum and a function that makes it from real numbers.
        self._sums: dict[int, tuple[Any, Callable[[], jax.Array]]] = {}

    def as_real(self, x: Any) -> jax.Array:
        """Returns `x` in floating point. A sum of integers is computed again from real operands."""
        if id(x) in self._sums:
            return self._sums[id(x)][1]()
        return x if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else jnp.asarray(x, float)

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        if refusal := self._refusals.get(id(eqn)):
            operands = list(map(refusal.guard, operands))
        is_kept = is_choice_of_form(eqn) or _is_test_of_support(eqn)
        if calls.can_inline(eqn) and not is_kept:
            return self.walk(calls.body_of(eqn), operands, None, {})[0]
        outs, dtype = compat.rebind(eqn, operands), _dtype_of_result(eqn)
        is_whole = jnp.issubdtype(dtype, jnp.signedinteger)
        if eqn.primitive is lax.convert_element_type_p and id(operands[0]) in self._sums:
            if jnp.issubdtype(dtype, jnp.floating):
                return [self.as_real(operands[0]).astype(dtype)]
            if is_whole:
                self._sums[id(outs[0])] = outs[0], functools.partial(self.as_real, operands[0])
        elif is_whole and eqn.primitive.name in _INTEGER_SUMS:
            self._sums[id(outs[0])] = outs[0], functools.partial(self._real_sum, eqn, operands)
        return outs

    def _real_sum(self, eqn: Equation, operands: list) -> jax.Array:
        return compat.rebind(eqn, list(map(self.as_real, operands)))[0]


def _dtype_of_result(eqn: Equation) -> Any:
    return getattr(eqn.outvars[0].aval, "dtype", bool) if eqn.outvars else bool


def _is_test_of_support(eqn: Equation) -> bool:
    """Returns whether the equation makes a log density -inf if one of its terms is."""
    name = unless_impossible.__name__  # type: ignore[attr-defined]
    return eqn.primitive is primitives.jit_p and eqn.params["name"] == name


class _Terms(SiteFlow):
    """Marks each value that varies with the `id` of every term of which that value is a sum."""

    def __init__(self, varying: Collection[str]):
        self._varying = varying

    def enters(self, eqn: Equation) -> bool:
        # Whether a term in a branch exists at all may be random, so a `cond` is one term.
        return eqn.primitive in (primitives.scan_p, primitives.remat_p, vmapped_p)

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        return ins if eqn.params["site"].kind == "deterministic" else self._as_terms(eqn, [])

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        outs = super().through(control, eqn, ins)
        # A site differs between lanes, so none may be put on the way to a result that they share.
        axes = eqn.params["out_axes"] if eqn.primitive is vmapped_p else ()
        is_shared = any(marks and axis is None for marks, axis in zip(outs, axes))
        return self._as_terms(eqn, ins) if is_shared else outs

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if _is_test_of_support(eqn):
            return [ins[-1]]
        if any(ins) and is_affine(eqn, list(map(bool, ins))):
            return [NO_MARKS.union(*ins)] * len(eqn.outvars)
        return self._as_terms(eqn, ins)

    def _as_terms(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        """Makes each result of the equation a term of its own, if the equation varies."""
        varies = any(ins) or any(spec.name in self._varying for spec in sites_in(eqn.params))
        return [Marks({id(var)} if varies else ()) for var in eqn.outvars]


class _Marking(Walker):
    """Makes the program's sites again, and a deterministic site for each of the `terms`."""

    def __init__(self, program: Program, terms: Marks):
        super().__init__(program, unchanged)
        self._terms, self._numbers = terms, dict[int, int]()

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        return self._marked(eqn, super().apply(eqn, operands, results))

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
        outs, results = super().enter(eqn, operands, key, values)
        return self._marked(eqn, outs), results

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        return self._marked(eqn, super().visit(eqn, operands, key, values, results))

    def _marked(self, eqn: Equation, outs: list) -> list:
        def mark(var: Any, x: jax.Array) -> jax.Array:
            name = _TERM.format(self._numbers.setdefault(id(var), len(self._numbers)))
            return Site(name, "deterministic", "", obs=x).emit()

        return [mark(var, x) if id(var) in self._terms else x for var, x in zip(eqn.outvars, outs)]
