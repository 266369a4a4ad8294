"""Runs all the iterations of a scan side by side, if its carry is an affine function of the last.

That covers a carry that forgets, a running sum, an autoregression and a GARCH variance. Once the
carry before each iteration is known, the body can run under `vmap`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from .._util import compat
from .._util.compat import Equation
from ..analysis.affinity import is_affine
from ..jaxpr.dataflow import NO_MARKS, Flow, Marks
from ..jaxpr.evaluation import evaluate_jaxpr
from . import prefixes
from .expressions import Expressions, Value

_NONLINEAR = "nonlinear"


def side_by_side(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    """The results of a scan, or None if it has to stay a loop."""
    consts, init, _ = compat.split_scan_operands(eqn, operands)
    if not prefixes.pays(eqn.params["length"], 0):
        return None
    needs = Flow().through(NO_MARKS, eqn, [Marks({i}) for i in range(len(operands))])
    places = range(len(consts), len(consts) + len(init))
    # Carries that read each other have the same needs, and more than the others that they read.
    groups: dict[Marks, list[int]] = {}
    for place, needed in sorted(zip(places, needs), key=lambda pair: len(pair[1])):
        groups.setdefault(needed, []).append(place)
    ways = [_way(eqn, operands, needed, group) for needed, group in groups.items()]
    if None in ways:
        return None
    rows = list(operands)  # Each carry gives way to its history: its value before every iteration.
    for (needed, group), way in zip(groups.items(), filter(None, ways)):
        read = sorted(needed)
        history = functools.partial(way, eqn, group, read)
        for place, x in zip(group, into.call(history, *(rows[i] for i in read))):
            rows[place] = x
    return into.call(functools.partial(_all_iterations, eqn), *rows, rewrite=True)


def _way(eqn: Equation, operands: list[Value], needed: Marks, group: list[int]) -> Callable | None:
    """How to find the history of these carries."""
    if all(operands[i].is_known for i in needed):  # It is computed only once.
        return _in_turn
    ins = [Marks({"carry"} if i in group else ()) for i in range(len(operands))]
    outs = _Affinity().run(eqn.params["jaxpr"], ins)
    first = len(compat.split_scan_operands(eqn, operands)[0])
    marks = NO_MARKS.union(*(outs[i - first] for i in group))
    if not marks:
        return _forgetting
    is_small = prefixes.pays(eqn.params["length"], sum(operands[i].size for i in group))
    is_real = all(jnp.issubdtype(operands[i].aval.dtype, jnp.floating) for i in group)
    return _affine if is_small and is_real and _NONLINEAR not in marks else None


class _Affinity(Flow):
    def enters(self, eqn: Equation) -> bool:
        return super().enters(eqn) and eqn.primitive.name not in ("while", "cond")

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        marks = NO_MARKS.union(*ins)
        is_sound = not marks or is_affine(eqn, list(map(bool, ins)))
        return [marks if is_sound else marks | {_NONLINEAR}] * len(eqn.outvars)


def _recurrence(eqn: Equation, group: list[int], read: list[int], arrays: tuple) -> tuple:
    """Returns the group's step `(carry, row) -> carry`, its first carry, and its rows in order."""
    consts = compat.split_scan_operands(eqn, range(len(eqn.invars)))[0]
    given, types = dict(zip(read, arrays)), eqn.params["jaxpr"].in_avals
    rows = {i: _in_order(eqn, x) for i, x in given.items() if i not in [*consts, *group]}

    def step(carry: list, row: dict) -> list:
        known = given | row | dict(zip(group, carry))
        args = [known[i] if i in known else jnp.zeros_like(x) for i, x in enumerate(types)]
        outs = _body(eqn, *args)
        return [outs[i - len(consts)] for i in group]

    return step, [given[i] for i in group], rows


def _in_turn(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
    step, first, rows = _recurrence(eqn, group, read, arrays)
    before = lax.scan(lambda x, row: (step(x, row), x), first, rows, eqn.params["length"])[1]
    return [_in_order(eqn, x) for x in before]


def _forgetting(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
    step, first, rows = _recurrence(eqn, group, read, arrays)
    return _before(
        eqn, first, jax.vmap(step, (None, 0), axis_size=eqn.params["length"])(first, rows)
    )


def _affine(eqn: Equation, group: list[int], read: list[int], *arrays: jax.Array) -> list:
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
    return [_in_order(eqn, jnp.concatenate([x[None], xs[:-1]])) for x, xs in zip(first, after)]


def _all_iterations(eqn: Equation, *operands: jax.Array) -> list:
    consts, histories, xs = compat.split_scan_operands(eqn, operands)
    body = functools.partial(_body, eqn, *consts)
    outs = jax.vmap(body, axis_size=eqn.params["length"])(*histories, *xs)
    return [*(_in_order(eqn, x)[-1] for x in outs[: len(histories)]), *outs[len(histories) :]]


def _in_order(eqn: Equation, rows: jax.Array) -> jax.Array:
    return rows[::-1] if eqn.params["reverse"] else rows


def _body(eqn: Equation, *args: jax.Array) -> list:
    return evaluate_jaxpr(eqn.params["jaxpr"], args, compat.rebind)
