"""Writes the exact curvature of the terms that are not Gaussian as sparse rows.

Those terms read the variables through affine predictors. Where the terms keep an axis of the
predictors separate, as they do the rows of a regression, the Hessian has a small block for each
member along that axis. A few Hessian-vector products then give all the blocks at once. A block need
not be positive, so it is written as one set of squares less another.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ..flat.affinity import is_affine
from ..flat.expressions import Step, Value, upstream
from ..jaxpr.axes import follow
from .blocks import SparseRows
from .ordering import Pattern
from .system import System

# A diagonal entry is raised by this share of the mean one, so that no block is singular. The
# negative rows take the ridge away again, so a larger one costs only digits, and a smaller one is
# lost to rounding in float32. The value is a round choice.
_RIDGE = 1e-6


class Coupled(NamedTuple):
    """Predictors that some terms read together, and for each the axes along which members lie.

    A member has a slot for each entry along the predictors' other axes.
    """

    predictors: tuple[Value, ...]
    axes: tuple[tuple[int, ...], ...]

    @property
    def num_members(self) -> int:
        return math.prod(self.predictors[0].shape[axis] for axis in self.axes[0])

    @property
    def num_slots(self) -> int:
        return sum(x.size for x in self.predictors) // self.num_members

    def by_slot(self, number: int, array: Any) -> Any:
        """Reshapes an array that ends in the shape of predictor `number` to (..., slot, member)."""
        rank, axes = len(self.predictors[number].shape), self.axes[number]
        lead = array.ndim - rank
        order = [*(x for x in range(rank) if x not in axes), *axes]
        moved = array.transpose([*range(lead), *(lead + x for x in order)])
        return moved.reshape(*array.shape[:lead], -1, self.num_members)

    def pattern(self, each: Sequence[Pattern]) -> Pattern:
        """Returns the pattern of `rows`, from the pattern of each predictor."""
        places = [
            self.by_slot(i, one.places.swapaxes(1, 2).reshape(len(one.places), -1, *x.shape))
            for i, (x, one) in enumerate(zip(self.predictors, each))
        ]
        whole = np.concatenate([x.reshape(len(x), -1, self.num_members) for x in places], 1)
        arrays = frozenset().union(*(one.arrays for one in each))
        is_static = all(one.is_static for one in each)
        return Pattern(whole.swapaxes(1, 2), arrays, is_static, False, self.num_slots)

    def rows(
        self, terms: Sequence, values: Sequence[jax.Array], total: Callable
    ) -> list[SparseRows]:
        """Returns two sets of rows whose squares make minus the Hessian of `total(values)`.

        The squares of the second set count against the first. `terms` has each predictor's `Terms`.
        """

        def stacked(arrays: Sequence[jax.Array]) -> jax.Array:
            return jnp.concatenate([self.by_slot(i, x) for i, x in enumerate(arrays)])

        unstacked = jax.linear_transpose(stacked, list(values))
        product = jax.linearize(jax.grad(total), list(values))[1]
        units = jnp.eye(self.num_slots)[..., None] * jnp.ones(self.num_members)
        blocks = -jax.vmap(lambda unit: stacked(product(*unstacked(unit))))(units)
        places, weights = ([self.by_slot(i, x) for i, x in enumerate(some)] for some in zip(*terms))
        ends = np.cumsum([x.shape[1] for x in places])[:-1]
        flat = jnp.concatenate([x.reshape(-1, self.num_members) for x in places])

        def of(root: jax.Array, sign: int) -> SparseRows:
            parts = (x[:, :, None] * y for x, y in zip(weights, jnp.split(root, ends)))
            whole = jnp.concatenate([x.reshape(-1, *root.shape[1:]) for x in parts])
            return SparseRows(flat, whole, jnp.zeros_like(root[0]), sign=sign)

        return list(map(of, _roots(blocks), (1, -1)))


def _roots(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns L and N, for which each block is LL' - NN'. All are shaped (row, column, member).

    N is diagonal, and just large enough to make the diagonal of LL' dominant.
    """
    identity = np.eye(len(blocks), dtype=bool)[..., None]
    held = jax.lax.stop_gradient(blocks)
    diagonal = jnp.where(identity, held, 0).sum(1)
    ridge = _RIDGE * jnp.abs(diagonal).mean(1, keepdims=True) + jnp.finfo(held.dtype).tiny ** 0.5
    sizes = jnp.sqrt(jnp.abs(diagonal) + ridge)
    others = sizes * (jnp.where(identity, 0, jnp.abs(held)) / sizes).sum(1)
    raised = identity * (2 * others + 2 * jnp.maximum(-diagonal, 0) + ridge)
    if len(blocks) == 1:
        return jnp.sqrt(blocks + raised), jnp.sqrt(raised)
    lower = jnp.linalg.cholesky(jnp.moveaxis(blocks + raised, -1, 0))
    return jnp.moveaxis(lower, 0, -1), jnp.sqrt(raised)


def coupled_in(system: System, totals: Sequence[Value]) -> list[Coupled]:
    """Returns the predictors on which `totals` depend other than linearly, in independent sets."""
    marks = system.marks

    def is_linear(x: Value) -> bool:
        varies = [bool(marks.variables(one)) for one in x.operands]
        return x.step is not None and any(varies) and is_affine(x.step.eqn, varies)

    terms = upstream(totals, lambda x: not is_linear(x))[1]
    steps, leaves = upstream(terms, lambda x: marks.is_affine(x) or not marks.variables(x))
    read = {x for step in steps for x in step.operands}
    predictors = [x for x in leaves if marks.variables(x) and x in read]
    flow = _Axes(predictors)
    for step in steps:
        flow.through(step)
    sets = [sorted(some, key=predictors.index) for some in flow.predictors.subsets()]
    return [Coupled(tuple(some), flow.separate_axes(some)) for some in sets]


class _Axes:
    """Follows each axis of each predictor, to see which meet, and which are mixed.

    A value has, for each of its axes, the predictors' axes that lie along it. Each comes with the
    indices by which it has been gathered, since only those gathered alike stay in step.
    """

    def __init__(self, predictors: Sequence[Value]):
        own = {x: [(x, axis) for axis, size in enumerate(x.shape) if size > 1] for x in predictors}
        self.predictors = DisjointSet(predictors)
        self._axes = DisjointSet([one for some in own.values() for one in some])
        self._mixed: set[tuple] = set()
        self._source = {x: x for x in predictors}
        self._along: dict[Value, set] = {x: {(one[1], one, ()) for one in own[x]} for x in own}

    def through(self, step: Step) -> None:
        """Follows the predictors' axes from the operands of one step to its results."""
        sources = [self._source[x] for x in step.operands if x in self._source]
        for source in sources:
            self.predictors.merge(sources[0], source)
        along: set[tuple[int, tuple, Hashable]] = set()
        for position, operand in enumerate(step.operands):
            for axis, origin, indices in self._along.get(operand, ()):
                if (kept := follow(step.eqn, position, axis)) is not None:
                    along.add((kept, origin, indices))
                elif (kept := _gathered_along(step, position, axis)) is not None:
                    along.add((kept, origin, (indices, step.operands[1])))
                else:
                    self._mixed.add(origin)
        for axis, origin, indices in along:
            for other_axis, other, other_indices in along:
                if axis == other_axis:
                    self._axes.merge(origin, other)
                if (axis == other_axis and indices != other_indices) or (
                    axis != other_axis and self._axes.connected(origin, other)
                ):
                    self._mixed.add(origin)
        for result in step.results:
            self._source[result], self._along[result] = sources[0], along

    def separate_axes(self, predictors: Sequence[Value]) -> tuple[tuple[int, ...], ...]:
        """Returns, for each predictor, the axes that all of them have and that nothing mixes."""
        found = []
        for some in map(list, self._axes.subsets()):
            axes = dict(some)
            is_whole = len(some) == len(axes) and axes.keys() == set(predictors)
            is_even = len({x.shape[axis] for x, axis in some}) == 1
            if is_whole and is_even and self._mixed.isdisjoint(some):
                found.append([axes[x] for x in predictors])
        return tuple(tuple(one[i] for one in sorted(found)) for i in range(len(predictors)))


def _gathered_along(step: Step, position: int, axis: int) -> int | None:
    """Returns the axis of the result, if the step takes `operand[indices]` along this axis."""
    if step.eqn.primitive.name != "gather" or position:
        return None
    dims = step.eqn.params["dimension_numbers"]
    batch = [i for i in range(len(step.results[0].shape)) if i not in dims.offset_dims]
    is_plain = tuple(dims.start_index_map) == tuple(dims.collapsed_slice_dims) == (axis,)
    return batch[0] if is_plain and len(batch) == 1 else None
