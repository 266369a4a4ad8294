"""Does many like steps on small arrays as one step on their stack, each in its own lane.

A Python loop over sites leaves a few operations for each site. Past some hundreds, XLA takes far
longer to compile and to start each operation than to do its arithmetic. So steps are grouped if
they apply the same equation to operands from the same earlier groups. No step then depends on
another of its group, and a group can run as one step under `vmap`.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.compat import Equation
from .._util.fingerprint import signature
from ..core import stacking
from ..flat.expressions import Expressions, Step, Value, upstream

# Elementwise primitives are stackable too. A loop is not: all its lanes would wait for the longest.
_STACKABLE = {"reduce_sum", "reduce_max", "reduce_and", "reduce_or", "dot_general", "dynamic_slice"}
_STACKABLE |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack"}
_STACKABLE |= {"slice", "split", "cumsum", "iota", "jit", "cond", "custom_jvp_call"}


class _Lane(NamedTuple):
    """A step, or one slice that the step cuts from its operand. `piece` has its starts and ends."""

    step: Step
    results: list[Value]
    piece: tuple[list[int], list[int]] | None = None


def in_lanes(expressions: Expressions, argument: Value, totals: list[Value]) -> list[Value]:
    """Returns values equal to `totals`, computed by fewer steps if many steps are alike."""
    if any(step.eqn.effects for step in expressions.steps):
        return totals
    steps, _ = upstream(totals, lambda x: x.is_known)
    uses = collections.Counter(x for step in steps for x in step.operands)
    sums = [_terms(total, uses) for total in totals]
    steps, leaves = upstream(itertools.chain(*sums), lambda x: x.is_known)
    # Lanes of the first total are kept from the others', whose NaNs would enter its gradient.
    first = set(upstream(sums[0], lambda x: x.is_known)[0])
    # Grouping by primitive alone is quick, and shows that most models have no wide group.
    for describe in (lambda eqn: eqn.primitive, signature):
        groups = _grouped(steps, describe, first)
        if not any(map(_is_wide, groups)):
            return totals
    inputs = [argument, *(x for x in leaves if x.is_known and not x.is_literal)]

    def summed(*arrays: jax.Array) -> list[jax.Array]:
        stacks = _Stacks(dict(zip(inputs, arrays)), groups)
        return [stacks.one(x) if x.shape else stacks.sum(terms) for x, terms in zip(totals, sums)]

    with stacking.remembered():
        return expressions.call(summed, *inputs)


def _terms(total: Value, uses: Mapping[Value, int]) -> list[Value]:
    """Returns the values that add up to a scalar. A partial sum with other uses stays whole."""
    terms, pending = [], [total]
    while pending:
        value = pending.pop()
        if value.operation == "add" and not (value.is_known or total.shape) and uses[value] <= 1:
            pending += value.operands[::-1]
        else:
            terms.append(value)
    return terms


def _is_wide(group: list[_Lane]) -> bool:
    return len(group) >= stacking.SMALLEST_GROUP


def _grouped(
    steps: list[Step], describe: Callable[[Equation], Hashable], separate: set[Step]
) -> list[list[_Lane]]:
    """Groups the steps that can run as one. Those in `separate` are grouped only with each other.

    Each operand of a group's lanes comes from one earlier group, or is known in all of them.
    """
    groups: dict[Hashable, list[_Lane]] = {}
    kinds: dict[Value, Hashable] = {}

    def kind(x: Value) -> Hashable:
        # A large array may be shared by the lanes, but is not worth stacking.
        is_small = x.size <= stacking.LARGEST_ROW and isinstance(x.aval.dtype, np.dtype)
        return (kinds.get(x), x.shape, x.aval.dtype) if is_small else x

    for lane in (lane for step in steps for lane in _lanes_of(step)):
        eqn, operands = lane.step.eqn, lane.step.operands
        key: Hashable = object()
        if all(x.size <= stacking.LARGEST_ROW for x in lane.results):
            if lane.piece:
                key = (operands[0], lane.results[0].shape)
            elif _is_stackable(eqn):
                key = (describe(eqn), *(x.shape for x in lane.results), *map(kind, operands))
        group = groups.setdefault((key, not lane.piece and lane.step in separate), [])
        group.append(lane)
        kinds.update((x, (id(group), i)) for i, x in enumerate(lane.results))
    return list(groups.values())


def _lanes_of(step: Step) -> Iterator[_Lane]:
    """Yields a step as one lane, or a lane for each result if the step is a long `split`."""
    operation, params = step.eqn.primitive.name, step.eqn.params
    if operation == "slice" and set(params["strides"] or ()) <= {1}:
        yield _Lane(step, step.results, (params["start_indices"], params["limit_indices"]))
    elif operation == "split" and len(step.results) >= stacking.SMALLEST_GROUP:
        starts = np.zeros(len(step.operands[0].shape), int)
        for x in step.results:
            yield _Lane(step, [x], (starts.tolist(), (starts + x.shape).tolist()))
            starts[params["axis"]] += x.shape[params["axis"]]
    else:
        yield _Lane(step, step.results)


def _is_stackable(eqn: Equation) -> bool:
    """Returns whether an equation, with all that it calls, can run cheaply under `vmap`."""
    inner = [x for one in compat.inner_jaxprs(eqn) for x in compat.open_jaxpr(one)[0].eqns]
    is_plain = eqn.primitive.name in _STACKABLE or compat.is_elementwise(eqn)
    # Each lane would have its own copy of a large array inside.
    sizes = (var.aval.size for x in inner for var in (*x.invars, *x.outvars))
    return (
        is_plain
        and max(sizes, default=0) <= stacking.LARGEST_ROW
        and all(map(_is_stackable, inner))
    )


class _Stacks:
    """Runs the groups, and holds the array of each result.

    The results of a wide group are rows that `stacking` remembers. So a later group gets their
    stack back, and a row is cut out only if a lone step reads it.
    """

    def __init__(self, given: dict[Value, jax.Array], groups: list[list[_Lane]]):
        self._arrays = given
        self._columns: dict[Value, Hashable] = {}
        for number, group in enumerate(groups):
            if _is_wide(group):
                for i, stack in enumerate(self._run_stacked(group)):
                    values = [lane.results[i] for lane in group]
                    self._arrays.update(zip(values, stacking.unstack(stack)))
                    self._columns |= dict.fromkeys(values, (number, i))
            else:
                for lane in group:
                    self._arrays.update(zip(lane.results, self._run_alone(lane)))

    def sum(self, terms: list[Value]) -> jax.Array:
        """Returns the sum of scalar terms, with one reduction for each stack that holds some."""
        parts = collections.defaultdict(list)
        for x in terms:
            # Known terms are summed on their own, so that their sum is known too.
            parts[self._columns.get(x, x.is_known)].append(x)
        return functools.reduce(jnp.add, (self._stack(part).sum() for part in parts.values()))

    def _run_alone(self, lane: _Lane) -> list:
        operands = list(map(self.one, lane.step.operands))
        if lane.piece:
            return [jax.lax.slice(operands[0], *lane.piece)]
        return compat.rebind(lane.step.eqn, operands)

    def _run_stacked(self, group: list[_Lane]) -> list:
        first = group[0]
        if first.piece:
            whole, shape = self.one(first.step.operands[0]), first.results[0].shape
            starts = np.array([lane.piece[0] for lane in group if lane.piece])
            offsets = np.indices(shape).reshape(len(shape), 1, -1)
            places = np.ravel_multi_index(tuple(starts.T[..., None] + offsets), whole.shape)
            return [stacking.take(whole.ravel(), places.ravel()).reshape(len(group), *shape)]
        columns = list(zip(*(lane.step.operands for lane in group)))
        axes = [0 if len(set(column)) > 1 else None for column in columns]
        operands = [self.one(c[0]) if a is None else self._stack(c) for a, c in zip(axes, columns)]
        apply = functools.partial(compat.rebind, first.step.eqn)
        return jax.vmap(apply, (axes,), axis_size=len(group))(operands)

    def one(self, value: Value) -> Any:
        """Returns the array of one value."""
        if value.is_literal:
            return np.asarray(value.known, value.aval.dtype)
        return self._arrays[value]

    def _stack(self, values: Sequence[Value]) -> jax.Array:
        return stacking.stack(list(map(self.one, values)))
