"""A function as one flat list of steps, in which all the iterations of a scan run side by side.

Given the history of each carry, which is its value before every iteration, a scan's results are
those of its body under `vmap`. The graph holds that mapped body as ordinary steps, so an analysis
needs no rule for loops. Each history is still computed by a scan, until a caller replaces it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Equation
from ..jaxpr import calls
from ..jaxpr.evaluation import equation_key, evaluate_jaxpr
from .carries import needs_of
from .expressions import Expressions, Value, evaluate, upstream


class FlatGraph(Expressions):
    """Expressions that compute nothing as they are built, and record equal steps once.

    With `rewrite=True`, a `cond` becomes a choice among all its branches, and a scan becomes its
    body under `vmap`. That needs the history of each carry: its value before every iteration.

    Attributes:
        histories: Maps each history, as a scan computes it, to an equal value that is made from
            the body's results, shifted by one iteration. If that value does not depend on the
            history, it can replace the history.
    """

    def __init__(self, scales_tables: bool = False) -> None:
        """With `scales_tables`, a rewrite also turns `t * z[group]` into `(t * z)[group]`."""
        super().__init__()
        self._scales_tables = scales_tables
        self.histories: dict[Value, Value] = {}

    def _apply(self, rewrite: bool, eqn: Equation, operands: list[Value]) -> list[Value]:
        if calls.can_inline(eqn):
            return self.inline(calls.body_of(eqn), operands, rewrite)
        if rewrite and eqn.primitive is primitives.scan_p and eqn.params["length"]:
            return self._side_by_side(eqn, operands)
        if rewrite and eqn.primitive is primitives.cond_p and calls.is_control_flow(eqn):
            return self.call(functools.partial(_choice, eqn), *operands, rewrite=True)
        if rewrite and self._scales_tables and eqn.primitive is primitives.mul_p:
            for rows, number in (operands, operands[::-1]):
                if rows.step and _is_lookup(rows, number):
                    (table,) = self.call(lax.mul, rows.operands[0], number)
                    return self._apply(False, rows.step.eqn, [table, rows.operands[1]])
        if (key := equation_key(eqn, operands)) not in self._made:
            self._made[key] = self._record(eqn, operands, [None] * len(eqn.outvars))
        return self._made[key]

    def _side_by_side(self, eqn: Equation, operands: list[Value]) -> list[Value]:
        """Returns the results of a scan, as its body mapped over the histories of its carries."""
        consts, init, xs = compat.split_scan_operands(eqn, operands)
        histories = []
        for number, needed in enumerate(map(sorted, needs_of(eqn))):
            by_scan = functools.partial(_history, eqn, number, needed)
            histories += self.call(by_scan, *(operands[i] for i in needed))
        in_axes = [None] * len(consts) + [0] * (len(init) + len(xs))
        body = jax.vmap(functools.partial(scan_body, eqn), in_axes, axis_size=eqn.params["length"])
        outs = self.call(body, *consts, *histories, *xs, rewrite=True)
        for i, history in enumerate(histories):
            moved_on = functools.partial(_moved_on, eqn.params["reverse"])
            self.histories[history], outs[i] = self.call(moved_on, init[i], outs[i])
        return outs


def compute(given: Mapping[Value, Any], results: Sequence[Value]) -> list:
    """Returns the arrays of `results`, running only the steps that `given` leaves to be done."""
    return evaluate(upstream(results, given.__contains__)[0], given, list(results))


def _is_lookup(rows: Value, number: Value) -> bool:
    """Returns whether `rows` are floats gathered from a table no larger, and `number` a scalar."""
    is_real = jnp.issubdtype(rows.aval.dtype, jnp.floating) and not number.shape
    return is_real and rows.operation == "gather" and rows.operands[0].size <= rows.size


def scan_body(eqn: Equation, *args: jax.Array) -> list:
    """Runs one iteration of a scan, on its constants, its carry and one row of its `xs`."""
    return evaluate_jaxpr(eqn.params["jaxpr"], args, compat.rebind)


def _choice(eqn: Equation, index: jax.Array, *args: jax.Array) -> list:
    """Runs every branch of a `cond`, and returns the results of the one that `index` picks."""
    each = [evaluate_jaxpr(branch, args, compat.rebind) for branch in eqn.params["branches"]]
    return [lax.select_n(index, *column) for column in zip(*each)]


def _history(eqn: Equation, number: int, needed: list[int], *arrays: jax.Array) -> jax.Array:
    """Returns the value of a scan's carry `number` before each iteration.

    `arrays` are the scan's operands at the positions `needed`. Zeros stand in for the others, on
    which this carry does not depend.
    """
    given = dict(zip(needed, arrays))
    operands = [
        given[i] if i in given else jnp.zeros(var.aval.shape, var.aval.dtype)
        for i, var in enumerate(eqn.invars)
    ]
    consts, init, xs = compat.split_scan_operands(eqn, operands)

    def step(carry: list, row: list) -> tuple[list, jax.Array]:
        return scan_body(eqn, *consts, *carry, *row)[: len(init)], carry[number]

    return lax.scan(step, init, xs, eqn.params["length"], eqn.params["reverse"])[1]


def _moved_on(is_reversed: bool, first: jax.Array, after: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a carry's history and its last value, from its value `after` each iteration."""
    if is_reversed:
        return jnp.concatenate([after[1:], first[None]]), lax.index_in_dim(after, 0, keepdims=False)
    return jnp.concatenate([first[None], after[:-1]]), lax.index_in_dim(after, -1, keepdims=False)
