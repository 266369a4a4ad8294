"""Evaluates a scan on tables.

A carry that depends on only the last few steps needs no loop. If the body runs for that many steps
from an unknown carry, its results no longer depend on that carry. So all the later steps are
computed side by side, and each reads a short window of the variables. A *recurrent* carry, which
never forgets, is computed first by a real scan. If such a carry reads a variable at each step, then
that axis of the variable is mixed.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ..._util import compat
from ..._util.compat import Equation
from ...flat.carries import CarryKind, classify
from ...jaxpr.evaluation import Atom
from .tables import At, Tabulated, TabulatedScan, all_names, axes_read_along
from .tabulate import Tabulator, is_symbolic

# A recurrent carry that comes to have more reads than this is taken to read whole axes, which ends
# the search for its reads. Every read of two or more values at least doubles a table, so more would
# exceed `MOST_VALUES`. A lower limit would mix axes needlessly.
_MOST_READS = 16


class LoopTabulator(Tabulator):
    """A `Tabulator` that also follows variables through the steps of a scan."""

    def apply(self, eqn: Equation, operands: list[Tabulated]) -> list[Tabulated]:
        if eqn.primitive is lax.scan_p and eqn.params["length"] and is_symbolic(operands):
            return _scan(self, eqn, operands)
        return super().apply(eqn, operands)


def _scan(tabulator: Tabulator, eqn: Equation, operands: list[Tabulated]) -> list[Tabulated]:
    """Returns the tables of a scan's results.

    The steps that depend on the initial carry are computed one by one, and the others at once.
    """
    consts, init, xs = compat.split_scan_operands(eqn, operands)
    body, length, is_reversed = (eqn.params[name] for name in ("jaxpr", "length", "reverse"))
    recurrent, memory = _memory(eqn, len(consts))
    history, last = _recur(eqn, recurrent, consts, init, xs)

    def step(carry: list[Tabulated], number: int, loop: TabulatedScan | None) -> list[Tabulated]:
        start = length - number - (loop.size if loop else 1) if is_reversed else number
        carry = [
            _window(history[i], start, loop) if i in history else x for i, x in enumerate(carry)
        ]
        return tabulator.run(body, [*consts, *carry, *(_window(x, start, loop) for x in xs)])

    singly = memory if length - memory > 1 else length
    carry, pieces = init, []
    for number in range(singly):
        outs = step(carry, number, None)
        carry = outs[: len(init)]
        pieces.append([_stacked(y, None) for y in outs[len(init) :]])
    if singly < length:
        loop = TabulatedScan(length - memory)
        carry = [Tabulated(x.shape, None) for x in init]  # It is forgotten after `memory` steps.
        for number in range(memory + 1):
            outs = step(carry, number, loop)
            carry = outs[: len(init)]
        pieces.append([_stacked(y, loop) for y in outs[len(init) :]])
        carry = [
            _window(_stacked(x, loop), 0 if is_reversed else loop.size - 1, None) for x in carry
        ]

    def joined(column: tuple[Tabulated, ...], var: Atom) -> Tabulated:
        column = column[::-1] if is_reversed else column
        (whole,) = tabulator.call(
            lambda *ys: lax.concatenate(ys, 0), column, [var.aval.dtype] * len(column)
        )
        return dataclasses.replace(whole, parts=tuple(y for x in column for y in x.parts or (x,)))

    ys = map(joined, zip(*pieces), eqn.outvars[len(init) :])
    return [*(last.get(i, x) for i, x in enumerate(carry)), *ys]


def _memory(eqn: Equation, num_consts: int) -> tuple[list[int], int]:
    """Returns the positions of the recurrent carries, and how many steps the others look back.

    A carry is recurrent if it depends on its own earlier value, or if such a carry depends on it.
    """
    carries = classify(eqn)
    needs = frozenset().union(*(x.needs for x in carries if x.kind is not CarryKind.FORGETS))
    recurrent = {i for i in range(len(carries)) if num_consts + i in needs}
    known, memory = set(recurrent), 0
    while len(known) < len(carries):
        known |= {i for i, x in enumerate(carries) if x.parents <= known}
        memory += 1
    return sorted(recurrent), memory


def _recur(
    eqn: Equation, places: list[int], consts: list, init: list, xs: list
) -> tuple[dict[int, Tabulated], dict[int, Tabulated]]:
    """Returns the tables of the recurrent carries before each step, and after the last.

    `places` has the positions of those carries, which are also the keys of both results. `consts`,
    `init` and `xs` are the tables of the scan's operands. Each table in the first result has a row
    for each step.

    A real scan needs carries of fixed shape, so the body is first run without arrays, to find every
    variable that each carry comes to read. Those tables are the `types`. The scan then carries only
    their arrays, with None for a table that cannot be computed.
    """
    if not places:
        return {}, {}
    loop = TabulatedScan(eqn.params["length"])
    rows = [_window(x, 0, loop) for x in xs]

    def step(
        consts: list[Tabulated], own: list[Tabulated], rows: list[Tabulated]
    ) -> list[Tabulated]:
        carry = [
            dict(zip(places, own)).get(i, Tabulated(x.shape, None)) for i, x in enumerate(init)
        ]
        outs = LoopTabulator(allows_lookups=False).run(
            eqn.params["jaxpr"], [*consts, *carry, *rows]
        )
        return [outs[i] for i in places]

    def grown(old: Tabulated, new: Tabulated) -> Tabulated:
        names = tuple(name for name in all_names([old, new]) if name is not loop)
        mixed = old.mixed | new.mixed | axes_read_along(new, loop)
        if len(names) > _MOST_READS:  # Each step reads further, as a recursion along a row does.
            mixed |= {(read.variable, i) for read in new.reads for i in read.variable.plates}
        return Tabulated(old.shape, None, old.names if mixed else names, mixed)

    # Find all that the carries read, by stepping without arrays until nothing is added.
    bare_consts = [x.without_array() for x in consts]
    bare_rows = [x.without_array() for x in rows]
    types = [init[i].without_array() for i in places]
    while True:
        before = types
        types = list(map(grown, before, step(bare_consts, before, bare_rows)))
        if all((a.names, a.mixed) == (b.names, b.mixed) for a, b in zip(before, types)):
            break

    def typed(arrays: list) -> list[Tabulated]:
        return [dataclasses.replace(x, array=array) for x, array in zip(types, arrays)]

    def filled(tables: list[Tabulated]) -> list:
        pairs = zip(tables, types)
        return [None if a.array is None or b.mixed else a.filled(b.names) for a, b in pairs]

    def one_row(row: Tabulated, array: jax.Array | None) -> Tabulated:
        if array is None:
            return row
        return dataclasses.replace(row, array=array, names=row.names[1:])

    def advance(arrays: list, scanned: list) -> list:
        return filled(step(consts, typed(arrays), list(map(one_row, rows, scanned))))

    scanned = [x.array if loop in x.names else None for x in rows]
    first, count = filled([init[i] for i in places]), len(places)
    # If a carry cannot be computed, then neither can those that depend on it.
    for _ in range(count):
        one = [None if x is None else x[0] for x in scanned]
        first = [None if new is None else old for old, new in zip(first, advance(first, one))]
        if all(x is not None for x in first):
            break

    def one_step(arrays: list, row: list) -> tuple[list, list]:
        return [None if a is None else b for a, b in zip(arrays, advance(arrays, row))], arrays

    ends, stacks = lax.scan(one_step, first, scanned, loop.size, eqn.params["reverse"])
    history = (
        _stacked(dataclasses.replace(x, names=(loop, *x.names)), loop) for x in typed(stacks)
    )
    return dict(zip(places, history)), dict(zip(places, typed(ends)))


def _window(x: Tabulated, start: int, loop: TabulatedScan | None) -> Tabulated:
    """Takes rows of the first axis from `start`: one for each step of `loop`, or else just one."""

    def move(at: At) -> At:
        if at.axis == 0:
            return At(loop, at.shift + start, at.lookup)
        return at._replace(axis=at.axis - 1) if isinstance(at.axis, int) else at

    x = x.moved(move)
    array, names, axis = x.array, x.names, len(x.names)
    if array is not None and loop and not x.is_constant(0):
        array = jnp.moveaxis(lax.slice_in_dim(array, start, start + loop.size, axis=axis), axis, 0)
        names = (loop, *names)
    elif array is not None:
        array = lax.index_in_dim(array, 0 if x.is_constant(0) else start, axis, keepdims=False)
    return Tabulated(x.shape[1:], array, names, x.mixed)


def _stacked(x: Tabulated, loop: TabulatedScan | None) -> Tabulated:
    """Adds a first axis, which holds the steps of the loop, or has length 1 if there is none."""

    def move(at: At) -> At:
        if isinstance(at.axis, int):
            return at._replace(axis=at.axis + 1)
        return at._replace(axis=0) if loop and at.axis is loop else at

    parts = tuple(_stacked(part, loop) for part in x.parts)
    x = x.moved(move)
    names = tuple(name for name in x.names if name is not loop)
    array = None if x.array is None else x.over((*names, loop or TabulatedScan(1)))
    return Tabulated((loop.size if loop else 1, *x.shape), array, names, x.mixed, parts)
