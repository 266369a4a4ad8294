"""Rolls a recurrence that a Python loop has written out, such as `level += shock`, into a scan.

A link is the elementwise work between one value with several uses and the next. A long chain of
links with the same wiring is a scan over their other inputs, provided that none of those inputs
depends on the chain.

The chain's values then come from one array, so the terms that read them can run in lanes. Written
out, XLA copies the early links into every later term, and takes far longer than linear time.
"""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._util import compat
from .._util.fingerprint import signature
from ..core import stacking
from ..flat.expressions import Expressions, Step, Value, evaluate, upstream


class _Link(NamedTuple):
    """The elementwise steps that make a value with several uses, from `leaves`."""

    result: Value
    steps: list[Step]
    leaves: list[Value]

    def pattern(self) -> Hashable:
        """Returns a key that is equal for links that do the same work on like leaves."""
        order = [*self.leaves, *(x for step in self.steps for x in step.results)]
        wiring = [(signature(s.eqn), *map(order.index, s.operands)) for s in self.steps]
        return *wiring, *((x.shape, x.aval.dtype) for x in self.leaves)


def rolled(expressions: Expressions, argument: Value, totals: list[Value]) -> list[Value]:
    """Returns values equal to `totals`, with each long recurrence computed by a scan."""
    if any(step.eqn.effects for step in expressions.steps):
        return totals
    steps, leaves = upstream(totals, lambda x: x.is_known)
    for chain, place in _chains(steps):
        later = _downstream(steps, chain[0].result)
        others = [x for link in chain for i, x in enumerate(link.leaves) if i != place]
        if later.isdisjoint(others):
            inputs = [argument, *(x for x in leaves if x.is_known and not x.is_literal)]
            again = functools.partial(_with_scan, steps, totals, inputs, chain, place, later)
            return rolled(expressions, argument, expressions.call(again, *inputs))
    return totals


def _chains(steps: list[Step]) -> list[tuple[list[_Link], int]]:
    """Returns the long chains of like links, each with a place among its links' leaves.

    The leaf at that place in each link is the result of the link before.
    """
    uses = collections.Counter(x for step in steps for x in set(step.operands))

    def is_small_step(x: Value) -> bool:
        is_made = x.step is not None and not x.is_known
        return is_made and x.size <= stacking.LARGEST_ROW and compat.is_elementwise(x.step.eqn)  # type: ignore[union-attr]

    nodes = [x for step in steps for x in step.results if uses[x] > 1 and is_small_step(x)]
    if len(nodes) < stacking.SMALLEST_GROUP:
        return []
    chains, by_end = [], {}  # type: ignore[var-annotated]
    for node in nodes:

        def is_leaf(x: Value, node: Value = node) -> bool:
            return x is not node and (uses[x] > 1 or not is_small_step(x))

        link = _Link(node, *upstream([node], is_leaf))
        for place, leaf in enumerate(link.leaves):
            if (leaf.shape, leaf.aval.dtype) == (node.shape, node.aval.dtype):
                pattern = link.pattern()
                chain = by_end.pop((leaf, place, pattern), None)
                if chain is None:
                    chain = []
                    chains.append((chain, place))
                chain.append(link)
                by_end[node, place, pattern] = chain
    return [(chain, place) for chain, place in chains if len(chain) >= stacking.SMALLEST_GROUP]


def _downstream(steps: list[Step], source: Value) -> set[Value]:
    """Returns `source` and every value that depends on it."""
    reached = {source}
    for step in steps:
        if not reached.isdisjoint(step.operands):
            reached.update(step.results)
    return reached


def _with_scan(
    steps: list[Step],
    totals: list[Value],
    inputs: list[Value],
    chain: list[_Link],
    place: int,
    later: set[Value],
    *arrays: jax.Array,
) -> list[jax.Array]:
    """Computes `totals` from the `arrays` of `inputs`, with one chain as a scan.

    `later` holds the values that depend on the chain's first result.
    """
    first = chain[0]
    earlier = [step for step in steps if later.isdisjoint(step.results)]
    known = [*inputs, *(x for step in earlier for x in step.results)]
    given = dict(zip(known, evaluate(earlier, dict(zip(inputs, arrays)), known)))

    def array(x: Value) -> jax.Array:
        return jnp.asarray(given.get(x, x.known), x.aval.dtype)

    columns = dict(zip(first.leaves, zip(*(link.leaves for link in chain))))
    carried = first.leaves[place]
    del columns[carried]
    varying = [x for x, column in columns.items() if len(set(column)) > 1]

    def advance(carry: jax.Array, row: list) -> tuple[jax.Array, jax.Array]:
        leaves = {x: array(x) for x in columns} | {carried: carry} | dict(zip(varying, row))
        (new,) = evaluate(first.steps, leaves, [first.result])
        return new, new

    stacks = [stacking.stack(list(map(array, columns[x]))) for x in varying]
    values = jax.lax.scan(advance, array(carried), stacks, len(chain))[1]
    given |= {link.result: values[i] for i, link in enumerate(chain)}
    return evaluate(upstream(totals, lambda x: x in given or x.is_known)[0], given, totals)
