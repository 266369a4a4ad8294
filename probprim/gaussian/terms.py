"""Reads an affine value as a sparse matrix: for each entry, some variables and their weights.

Each variable begins as one term of weight 1, and the terms pass forwards through the graph. A step
that only moves entries moves their terms in the same way. For any other affine step, the derivative
gives the weight of each entry of an operand, exactly. No dense Jacobian of the whole value is
formed.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.compat import Equation
from ..flat.affinity import MOVES
from ..flat.expressions import Step, Value, upstream
from ..jaxpr.axes import follow
from .dependence import Dependence, is_real


class Terms(NamedTuple):
    """The variables that each entry of a value reads, and their weights.

    Both are shaped (term, *value's shape). Variables count from 1, and place 0 is no term.
    """

    places: jax.Array
    weights: jax.Array


def count_terms(steps: Iterable[Step], marks: Dependence, size: int) -> dict[Value, int]:
    """Returns the number of terms in each entry of every affine result.

    A result's count is taken before its terms are merged. An operand counts for at most `size`.
    """
    counts: dict[Value, int] = {}
    for step in steps:
        each = {
            i: min(counts.get(x, 1), size)
            for i, x in enumerate(step.operands)
            if marks.is_affine(x)
        }
        if results := list(filter(marks.is_affine, step.results)):
            is_move = step.eqn.primitive.name in MOVES
            mixed = (count * num_mixed(step.eqn, i) for i, count in each.items())
            counts.update(dict.fromkeys(results, max(each.values()) if is_move else sum(mixed)))
    return counts


def num_mixed(eqn: Equation, position: int) -> int:
    """Returns how many entries of the operand at `position` can reach one entry of the result."""
    shape = eqn.invars[position].aval.shape
    return math.prod(n for axis, n in enumerate(shape) if follow(eqn, position, axis) is None)


def linearize(
    marks: Dependence,
    given: Mapping[Value, Any],
    variables: Sequence[Value],
    results: Sequence[Value],
    wraps_indices: bool = False,
) -> tuple[list[jax.Array], list[Terms | None]]:
    """Returns each result where the variables are zero, and its terms if it is affine.

    With `wraps_indices`, an index may be any whole number, and is wrapped into its range.
    """
    values, terms, size = dict(given), {}, 0
    for one in variables:
        values[one] = jnp.zeros(one.shape, one.aval.dtype)
        places = size + 1 + jnp.arange(one.size, dtype=jnp.int32).reshape(1, *one.shape)
        terms[one], size = Terms(places, jnp.ones(places.shape, one.aval.dtype)), size + one.size
    for step in upstream(results, values.__contains__)[0]:
        operands = [values.get(x, x.known) for x in step.operands]
        operands = _wrapped(step.eqn, operands) if wraps_indices else operands
        values.update(zip(step.results, compat.rebind(step.eqn, operands)))
        if any(map(marks.is_affine, step.results)):
            rule = _moved if step.eqn.primitive.name in MOVES else _combined
            outs = rule(step, operands, [terms.get(x) for x in step.operands], marks)
            terms.update((x, _merged(one, size)) for x, one in outs.items())
    return [values.get(x, x.known) for x in results], [terms.get(x) for x in results]


def _moved(
    step: Step, operands: list, ins: list[Terms | None], marks: Dependence
) -> dict[Value, Terms]:
    """Returns the terms of a step that only moves entries, by moving places and weights alike."""
    eqn, count = step.eqn, max(len(one.places) for one in ins if one)
    params = eqn.params | {"fill_value": 0} if "fill_value" in eqn.params else eqn.params

    def move(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        dtype = next(iter(arrays.values())).dtype
        args = [
            arrays[i] if i in arrays else jnp.zeros(x.shape, dtype) if is_real(x) else operands[i]
            for i, x in enumerate(step.operands)
        ]
        out = eqn.primitive.bind(*args, **params)
        return out if eqn.primitive.multiple_results else [out]

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)) if len(x) < count else x

    places, weights = (
        jax.vmap(move)({i: padded(one[part]) for i, one in enumerate(ins) if one})
        for part in range(2)
    )
    return dict(zip(step.results, map(Terms, places, weights)))


def _combined(
    step: Step, operands: list, ins: list[Terms | None], marks: Dependence
) -> dict[Value, Terms]:
    """Returns the terms of any other affine step, whose derivative gives the weights."""
    wanted = [i for i, x in enumerate(step.results) if marks.is_affine(x)]

    def derivative(position: int, tangent: jax.Array) -> list[jax.Array]:
        def apply(x: jax.Array) -> list[jax.Array]:
            outs = compat.rebind(step.eqn, [*operands[:position], x, *operands[position + 1 :]])
            return [outs[i] for i in wanted]

        return jax.jvp(apply, (operands[position],), (tangent,))[1]

    each = [
        _through(step.eqn, i, one, jax.vmap(functools.partial(derivative, i)))
        for i, one in enumerate(ins)
        if one
    ]
    return {
        step.results[i]: Terms(*map(jnp.concatenate, zip(*column)))
        for i, column in zip(wanted, zip(*each))
    }


def _through(eqn: Equation, position: int, terms: Terms, derivative: Any) -> list[Terms]:
    """Returns the terms that one operand gives to each affine result of an equation.

    `derivative` maps a stack of the operand's tangents to stacks of the results' tangents.
    """
    shape = terms.places.shape[1:]
    onto = [follow(eqn, position, axis) for axis in range(len(shape))]
    mixed = [axis for axis, to in enumerate(onto) if to is None]
    kept = sorted((to, axis) for axis, to in enumerate(onto) if to is not None)
    count = math.prod(shape[axis] for axis in mixed)

    def aligned(x: jax.Array, rank: int) -> jax.Array:
        """Reshapes terms to (mixed entry, term, ...), to broadcast with a result of this rank."""
        x = x.transpose([*(axis + 1 for axis in mixed), 0, *(axis + 1 for _, axis in kept)])
        sizes = {to: shape[axis] for to, axis in kept}
        return x.reshape(count, len(terms.places), *(sizes.get(i, 1) for i in range(rank)))

    if count == 1:
        weights = [x[None] for x in derivative(terms.weights)]
    else:
        units = jnp.eye(count, dtype=terms.weights.dtype)
        units = units.reshape(count, *(n if i in mixed else 1 for i, n in enumerate(shape)))
        slopes = derivative(jnp.broadcast_to(units, (count, *shape)))
        weights = [x[:, None] * aligned(terms.weights, x.ndim - 1) for x in slopes]
    places = [jnp.broadcast_to(aligned(terms.places, x.ndim - 2), x.shape) for x in weights]
    return [Terms(*map(jax.lax.collapse, pair, (0, 0), (2, 2))) for pair in zip(places, weights)]


def _merged(terms: Terms, size: int) -> Terms:
    """Returns the terms merged into one for each of `size` variables, if that makes fewer."""
    count, *shape = terms.places.shape
    if count <= size:
        return terms
    places, weights = (x.reshape(count, -1) for x in terms)
    at = (places, jnp.arange(places.shape[1]))
    sums = jnp.zeros((size + 1, places.shape[1]), weights.dtype).at[at].add(weights)
    read = jnp.zeros(sums.shape, places.dtype).at[at].max(places)
    return Terms(read[1:].reshape(size, *shape), sums[1:].reshape(size, *shape))


def _wrapped(eqn: Equation, operands: list) -> list:
    """Returns an equation's operands, with any indices wrapped into their range."""
    name, shape = eqn.primitive.name, np.array(eqn.invars[0].aval.shape if eqn.invars else ())
    if name == "dynamic_slice":
        ranges = shape - eqn.params["slice_sizes"] + 1
        return [operands[0], *(x % int(n) for x, n in zip(operands[1:], ranges))]
    if name == "gather":
        axes = list(eqn.params["dimension_numbers"].start_index_map)
        ranges = (shape - eqn.params["slice_sizes"] + 1)[axes]
    elif name == "scatter":
        ranges = shape[list(eqn.params["dimension_numbers"].scatter_dims_to_operand_dims)]
    else:
        return operands
    return [operands[0], operands[1] % ranges.astype(operands[1].dtype), *operands[2:]]
