"""Runs all the iterations of a scan side by side, if each carry is affine in its last value.

That covers a carry that forgets, a running sum, an autoregression and a GARCH variance. Affine maps
compose associatively, so a parallel prefix scan finds a carry's history: its value before each
iteration. Once every history is known, the body can run under `vmap`.

Here a `group` holds the positions, among the scan's operands, of carries that read each other.
`read` holds the positions of the operands on which they depend, and `arrays` those operands.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from .._util import compat
from .._util.compat import Equation
from ..flat.carries import Carry, CarryKind, classify
from ..flat.expressions import Expressions, Value
from ..flat.graph import scan_body
from . import prefixes


def side_by_side(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    """Returns the results of a scan without a loop, or None if it has to stay one."""
    consts = compat.split_scan_operands(eqn, operands)[0]
    if not prefixes.pays(eqn.params["length"], 0):
        return None
    # A group has more needs than the others that it reads, and so comes after them.
    carries = sorted({x.group: x for x in classify(eqn)}.values(), key=lambda x: len(x.needs))
    groups = {x.needs: [len(consts) + i for i in x.group] for x in carries}
    ways = [_way(eqn, operands, x, groups[x.needs]) for x in carries]
    if None in ways:
        return None
    rows = list(operands)  # Each carry gives way to its history: its value before every iteration.
    for (needed, group), way in zip(groups.items(), filter(None, ways)):
        read = sorted(needed)
        history = functools.partial(way, eqn, group, read)
        for place, x in zip(group, into.call(history, *(rows[i] for i in read))):
            rows[place] = x
    return into.call(functools.partial(_all_iterations, eqn), *rows, rewrite=True)


def _way(eqn: Equation, operands: list[Value], carry: Carry, group: list[int]) -> Callable | None:
    """Returns the function that finds the history of a group of carries, or None if none pays."""
    if all(operands[i].is_known for i in carry.needs):  # The history is computed only once.
        return _in_turn
    if carry.kind is CarryKind.FORGETS:
        return _forgetting
    is_small = prefixes.pays(eqn.params["length"], sum(operands[i].size for i in group))
    is_real = all(jnp.issubdtype(operands[i].aval.dtype, jnp.floating) for i in group)
    return _affine if is_small and is_real and carry.kind is not CarryKind.GENERAL else None


def _recurrence(eqn: Equation, group: list[int], read: list[int], arrays: tuple) -> tuple:
    """Returns the group's step `(carry, row) -> carry`, its first carry, and its rows in order."""
    consts = compat.split_scan_operands(eqn, range(len(eqn.invars)))[0]
    given, types = dict(zip(read, arrays)), eqn.params["jaxpr"].in_avals
    rows = {i: _in_order(eqn, x) for i, x in given.items() if i not in [*consts, *group]}

    def step(carry: list, row: dict) -> list:
        known = given | row | dict(zip(group, carry))
        args = [known[i] if i in known else jnp.zeros_like(x) for i, x in enumerate(types)]
        outs = scan_body(eqn, *args)
        return [outs[i - len(consts)] for i in group]

    return step, [given[i] for i in group], rows


def _in_turn(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
    """Returns the histories of a group by an ordinary scan."""
    step, first, rows = _recurrence(eqn, group, read, arrays)
    before = lax.scan(lambda x, row: (step(x, row), x), first, rows, eqn.params["length"])[1]
    return [_in_order(eqn, x) for x in before]


def _forgetting(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
    """Returns the histories of a group whose steps ignore its earlier value."""
    step, first, rows = _recurrence(eqn, group, read, arrays)
    return _before(
        eqn, first, jax.vmap(step, (None, 0), axis_size=eqn.params["length"])(first, rows)
    )


def _affine(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
    """Returns the histories of an affine group, by a prefix scan over each step's coefficients."""
    step, first, rows = _recurrence(eqn, group, read, arrays)
    start, unravel = ravel_pytree(first)

    def coefficients(row: dict) -> tuple[jax.Array, jax.Array]:
        def flat(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (ravel_pytree(step(unravel(x), row))[0],) * 2

        return jax.jacfwd(flat, has_aux=True)(jnp.zeros_like(start))

    slopes, offsets = jax.vmap(coefficients, axis_size=eqn.params["length"])(rows)
    after = prefixes.linear_recurrence(start, slopes, offsets)
    return _before(eqn, first, jax.vmap(unravel)(after))


def _before(eqn: Equation, first: list, after: list) -> list:
    """Returns the carries before each iteration, in the order of `xs`, from those `after` each."""
    return [_in_order(eqn, jnp.concatenate([x[None], xs[:-1]])) for x, xs in zip(first, after)]


def _all_iterations(eqn: Equation, *operands: jax.Array) -> list:
    """Returns a scan's results, from operands that have a history in place of each carry."""
    consts, histories, xs = compat.split_scan_operands(eqn, operands)
    body = functools.partial(scan_body, eqn, *consts)
    outs = jax.vmap(body, axis_size=eqn.params["length"])(*histories, *xs)
    return [*(_in_order(eqn, x)[-1] for x in outs[: len(histories)]), *outs[len(histories) :]]


def _in_order(eqn: Equation, rows: jax.Array) -> jax.Array:
    """Reverses the rows if the scan runs backwards."""
    return rows[::-1] if eqn.params["reverse"] else rows
