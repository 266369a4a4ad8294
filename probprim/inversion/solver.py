"""Solves a flat graph for some of its inputs, given its outputs, with the log determinant.

Knowledge spreads both ways. A step whose operands are known is computed. A step whose result is
known, and that is one to one in its unknown operand, is inverted. Each inversion maps some entries
to as many others, so the whole is a bijection if it ends with as many entries as it began with. Its
log determinant is the sum of those of the inversions, whatever their order, since each holds all
else fixed (as in Oryx's inverse interpreter).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from .._util import compat
from ..flat.affinity import MOVES, is_affine
from ..flat.expressions import Step, Value, upstream
from ..flat.graph import compute
from .functions import inverse_of
from .graphs import WholeFunctions, moved_operands

# An affine map that no rule knows is inverted as a dense matrix, of at most this many rows. It is a
# round choice: a lower limit leaves more programs unsolved, and the cost grows as its cube.
_LARGEST_MATRIX = 2000


class _Unsolved(Exception):
    """The body of a scan does not fix its unknown inputs."""


class Solver:
    """What is known of a graph's values, given the arrays in `known` and in `goals`.

    `goals` pairs each output with its array. `is_positive` says whether a value is never negative.
    Each rule for a kind of step returns whether it inverted that step.

    Attributes:
        known: The values whose entries are all known.
        pending: The known values whose own steps have not been inverted.
        log_dets: Arrays that add up to the log determinant of the inverse so far.
        optional: Inputs that only some branches fix, each as its array and flags for where the
            branch that is taken fixes it.
        solved: The inputs that the goals have fixed in every branch.
        has_matrix: Whether a matrix was inverted outside any scan or branch.
    """

    def __init__(
        self,
        known: Mapping[Value, Any],
        goals: Sequence[tuple[Value, Any]],
        is_positive: Callable[[Value], bool] = lambda _: False,
    ):
        self.known, self._is_positive = dict(known), is_positive
        self.pending: list[Value] = []
        self.log_dets: list[jax.Array] = []
        self.optional: dict[Value, tuple[jax.Array, jax.Array]] = {}
        self.solved: list[Value] = []
        self._steps = upstream([x for x, _ in goals], self._is_known)[0]
        # The values that are known in part, each as its entries in a row and flags for the known.
        self._partial: dict[Value, tuple[jax.Array, np.ndarray]] = {}
        self._sources: dict[Step, list[np.ndarray] | None] = {}
        # The number of the goals' entries, less the number of entries that they have fixed.
        self._num_left = sum(x.size for x, _ in goals)
        self._is_elementwise = True
        self.has_matrix = False
        for value, array in goals:
            self._learn(value, array)

    @property
    def is_complete(self) -> bool:
        """Returns whether the goals have fixed whole inputs, with as many entries as the goals."""
        return self._num_left == 0 and all(x.step for x in self._partial)

    def unknown_inputs(self) -> list[Value]:
        """Returns the unknown inputs on which the pending values depend."""
        leaves = upstream([x for one in self.pending for x in one.operands], self._is_known)[1]
        return [x for x in leaves if not self._is_known(x) and x not in self.optional]

    def run(self) -> "Solver":
        """Spreads knowledge for as long as any rule applies."""
        while self._num_left:
            for step in self._steps:
                self._compute(step)
            inverted = [self._invert(step) for step in reversed(self._steps)]
            if not (any(inverted) or self._invert_affine()):
                break
        return self

    def _is_known(self, value: Value) -> bool:
        return value.is_known or value in self.known

    def _array(self, value: Value) -> Any:
        return self.known.get(value, value.known)

    def _learn(self, value: Value, array: Any) -> None:
        """Records the array of a value that follows from the goals."""
        if self._is_known(value) or value in self.optional:
            return
        self.known[value] = jnp.asarray(array).astype(value.aval.dtype)
        self._partial.pop(value, None)
        if value.step:
            self.pending.append(value)
        else:
            self.solved.append(value)
            self._num_left -= value.size

    def _compute(self, step: Step) -> None:
        """Computes the step's unknown results, if all its operands are known."""
        if all(map(self._is_known, step.operands)) and not all(map(self._is_known, step.results)):
            outs = compat.rebind(step.eqn, list(map(self._array, step.operands)))
            self.known = dict(zip(step.results, outs)) | self.known

    def _invert(self, step: Step) -> bool:
        """Inverts the step by its primitive's rule, and returns whether anything was learnt."""
        name = step.eqn.primitive.name
        unknown = [x for x in step.operands if not self._is_known(x)]
        if name in MOVES and unknown:
            return self._through_move(step)
        if not (unknown and any(x in self.pending for x in step.results)):
            return False
        rules = {"scan": self._scan, "select_n": self._branches}
        rules |= {"cumsum": self._cumsum, "dot_general": self._product}
        is_inverted = rules.get(name, self._elementwise)(step, unknown)
        if is_inverted:
            self.pending = [x for x in self.pending if x not in step.results]
            self._is_elementwise &= name not in ("scan", "cumsum", "dot_general")
        return is_inverted

    def _elementwise(self, step: Step, unknown: list[Value]) -> bool:
        """Inverts a step that is one to one, entry by entry, in its one unknown operand."""
        x, *others = unknown
        y = step.results[0]
        if others or x.shape != y.shape or x in self._partial:
            return False
        operands = list(map(self._array, step.operands))
        if (inverse := inverse_of(step.eqn, operands, self._is_positive(x))) is None:
            return False
        array, is_possible = inverse(self.known[y])
        if y.aval.dtype.kind == "f" and step.eqn.primitive.name not in ("add", "sub", "neg"):
            slope = jax.jvp(
                lambda y: inverse(y)[0], (self.known[y],), (jnp.ones(y.shape, y.aval.dtype),)
            )
            self.log_dets.append(jnp.where(is_possible, jnp.log(jnp.abs(slope[1])), -jnp.inf))
        self._learn(x, array)
        return True

    def _cumsum(self, step: Step, unknown: list[Value]) -> bool:
        """Inverts a cumulative sum by differences, whose log determinant is 0."""
        totals, axis = self.known[step.results[0]], step.eqn.params["axis"]
        if unknown[0] in self._partial:
            return False
        if step.eqn.params["reverse"]:
            self._learn(unknown[0], -jnp.diff(totals, axis=axis, append=0))
        else:
            self._learn(unknown[0], jnp.diff(totals, axis=axis, prepend=0))
        return True

    def _product(self, step: Step, unknown: list[Value]) -> bool:
        """Inverts the product of a square matrix with any number of vectors."""
        summed, batch = step.eqn.params["dimension_numbers"]
        side = step.operands.index(unknown[0])
        x, matrix = step.operands[side], step.operands[1 - side]
        is_square = len(matrix.shape) == 2 and len(set(matrix.shape)) == 1 and len(summed[0]) == 1
        if len(unknown) > 1 or batch[0] or not is_square or x in self._partial:
            return False
        columns = jnp.moveaxis(self.known[step.results[0]], 0 if side else -1, 0)
        square = jnp.moveaxis(self._array(matrix), summed[1 - side][0], 1)
        solved = self._divided(square, columns.reshape(len(columns), -1))
        self._learn(x, jnp.moveaxis(solved.reshape(columns.shape), 0, summed[side][0]))
        return True

    def _divided(self, matrix: jax.Array, columns: jax.Array) -> jax.Array:
        """Solves `matrix @ x = columns` for x, and records the log determinant of that solution.

        If the matrix is singular but for rounding, the log determinant is NaN.
        """
        sizes = lax.stop_gradient(jnp.abs(matrix).max(1, keepdims=True))
        factors = lu_factor(matrix / sizes)
        pivots = jnp.abs(jnp.diagonal(factors[0]))
        rounding = 4 * len(matrix) * jnp.finfo(pivots.dtype).eps * jnp.abs(matrix / sizes).max(0)
        log_det = jnp.where(pivots > rounding, jnp.log(pivots * sizes[:, 0]), jnp.nan).sum()
        self.has_matrix = True
        self.log_dets.append(-columns.shape[1] * log_det)
        return lu_solve(factors, columns / sizes)

    def _invert_affine(self) -> bool:
        """Inverts all the pending affine values together, as one dense matrix.

        That needs them to read exactly as many unknown entries as they have.
        """

        def is_leaf(value: Value) -> bool:
            if value.step is None or (self._is_known(value) and value not in ends):
                return True
            varies = [not self._is_known(x) for x in value.operands]
            return not (any(varies) and is_affine(value.step.eqn, varies))

        ends = list(self.pending)  # `is_leaf` reads this list while the next line filters it.
        ends = [x for x in ends if not is_leaf(x)]
        unknown = [x for x in upstream(ends, is_leaf)[1] if not self._is_known(x)]
        size = sum(x.size for x in ends)
        is_square = 0 < size == sum(x.size for x in unknown) <= _LARGEST_MATRIX
        if not is_square or any(x in self._partial for x in unknown):
            return False
        fixed = {x: array for x, array in self.known.items() if x not in ends}

        def apply(entries: jax.Array) -> jax.Array:
            return _joined(compute(fixed | dict(zip(unknown, _split(entries, unknown))), ends))

        zeros = jnp.zeros(size, ends[0].aval.dtype)
        offsets = _joined([self.known[x] for x in ends]) - apply(zeros)
        entries = self._divided(jax.jacfwd(apply)(zeros), offsets[:, None])[:, 0]
        self.pending = [x for x in self.pending if x not in ends]
        self._is_elementwise = False
        for value, array in zip(unknown, _split(entries, unknown)):
            self._learn(value, array)
        return True

    def _entries(self, value: Value) -> tuple[jax.Array, np.ndarray]:
        """Returns a value's entries in a row, and flags for those that are known."""
        if self._is_known(value):
            return jnp.ravel(self._array(value)), np.ones(value.size, bool)
        blank = jnp.zeros(value.size, value.aval.dtype), np.zeros(value.size, bool)
        return self._partial.get(value, blank)

    def _flags(self, value: Value) -> np.ndarray:
        """Returns flags, in a row, for the entries of a value that are known."""
        whole = np.full(value.size, self._is_known(value))
        return self._partial[value][1] if value in self._partial else whole

    def _through_move(self, step: Step) -> bool:
        """Copies known entries both ways through a step that only moves entries about."""
        operands = [step.operands[i] for i in moved_operands(step)]
        if not any(self._flags(x).any() for x in (*operands, *step.results)):
            return False
        if step not in self._sources:
            self._sources[step] = self._sources_of(step)
        starts = np.cumsum([0, *(x.size for x in operands)])
        has_learnt = False
        for result, sources in zip(step.results, self._sources[step] or ()):
            for operand, start in zip(operands, starts):
                (here,) = np.nonzero((start <= sources) & (sources < start + operand.size))
                there = sources[here] - start
                has_learnt |= self._copy(result, here, operand, there, self._learn)
                has_learnt |= self._copy(operand, there, result, here, self.known.__setitem__)
            if self._sources[step] and result in self.pending:
                self.pending.remove(result)
        self._is_elementwise &= not has_learnt
        return has_learnt

    def _copy(
        self, source: Value, places: np.ndarray, target: Value, slots: np.ndarray, keep: Callable
    ) -> bool:
        """Copies the known entries of `source` at `places` to the unknown `slots` of `target`.

        Once the target is whole, it calls `keep(target, array)`. Returns whether it copied
        anything.
        """
        is_new = self._flags(source)[places] & ~self._flags(target)[slots]
        if not is_new.any():
            return False
        slots, firsts = np.unique(slots[is_new], return_index=True)
        array, flags = self._entries(target)
        array = array.at[slots].set(self._entries(source)[0][places[is_new][firsts]])
        flags = flags.copy()
        flags[slots] = True
        self._partial[target] = array, flags
        if flags.all():
            del self._partial[target]
            keep(target, array.reshape(target.shape))
        return True

    def _sources_of(self, step: Step) -> list[np.ndarray] | None:
        """Returns the place of each result's entries among the moved operands, laid end to end.

        Returns None if the step has indices whose values cannot be read.
        """
        moved = moved_operands(step)
        operands, start = [], 0
        with jax.core.eval_context():
            for i, x in enumerate(step.operands):
                if i in moved:
                    operands.append(
                        np.arange(start, start + x.size, dtype=np.int32).reshape(x.shape)
                    )
                    start += x.size
                    continue
                leaves = upstream([x], lambda _: False)[1]
                given = {leaf: self._array(leaf) for leaf in leaves}
                if any(one is None or not compat.is_readable(one) for one in given.values()):
                    return None
                operands += compute(given, [x])
            changes = {"fill_value": -1} if step.eqn.primitive is lax.gather_p else {}
            eqn = step.eqn.replace(params=step.eqn.params | changes)
            return [np.ravel(x) for x in compat.rebind(eqn, operands)]

    def _scan(self, step: Step, unknown: list[Value]) -> bool:
        """Solves each step of a scan for its row of the unknowns, given its row of results."""
        eqn, graph = step.eqn, WholeFunctions()
        consts, init, xs = compat.split_scan_operands(eqn, step.operands)
        inputs = [Value(x) for x in eqn.params["jaxpr"].in_avals]
        outs = graph.inline(eqn.params["jaxpr"], inputs, rewrite=True)
        ends = {i: self.known[x] for i, x in enumerate(step.results) if x in self.pending}
        if min(ends) < len(init) or not all(x in xs and x not in self._partial for x in unknown):
            return False

        def solve(carry: list, rows: tuple) -> tuple[list, tuple]:
            arrays = [*map(self._array, consts), *carry, *rows[0]]
            known = {x: array for x, array in zip(inputs, arrays) if array is not None}
            inner = Solver(known, [(outs[i], row) for i, row in rows[1].items()]).run()
            if not (inner.is_complete and all(map(inner._is_known, inputs))):
                raise _Unsolved
            self.has_matrix |= inner.has_matrix
            found = [inner.known[x] for x in inputs if x not in known]
            return compute(inner.known, outs[: len(init)]), (found, inner.log_dets)

        options = {name: eqn.params[name] for name in ("length", "reverse")}
        first, rows = list(map(self._array, init)), (list(map(self._array, xs)), ends)
        try:
            _, (arrays, log_dets) = lax.scan(solve, first, rows, **options)
        except _Unsolved:
            return False
        self.log_dets += log_dets
        for value, array in zip(unknown, arrays):
            self._learn(value, array)
        return len(set(unknown)) == len(unknown)

    def _branches(self, step: Step, unknown: list[Value]) -> bool:
        """Solves each branch of a choice apart, and keeps the solution of the one that is taken."""
        test = step.operands[0]
        results = [x for x in self.pending if x.operation == "select_n" and x.operands[0] is test]
        if not self._is_known(test):
            return False
        known = {x: array for x, array in self.known.items() if x not in results}
        goals = [
            [(x.operands[i], self.known[x]) for x in results] for i in range(1, len(step.operands))
        ]
        each = [Solver(known, one, self._is_positive).run() for one in goals]
        while test.operation in ("broadcast_in_dim", "convert_element_type") and test.shape:
            test = test.operands[0]
        is_aligned = test.size == 1 or (
            test.shape == step.results[0].shape and all(x._is_elementwise for x in each)
        )
        fixed = [x for one in each for x in (*one.solved, *one.optional)]
        is_new = not any(x in self.optional or x in self._partial for x in fixed)
        if not (is_aligned and is_new and all(one.is_complete for one in each)):
            return False
        self.has_matrix |= any(one.has_matrix for one in each)
        index = jnp.asarray(self._array(step.operands[0]), int)
        index = index.ravel()[0] if test.size == 1 else index
        for number, one in enumerate(each):
            self.log_dets += [jnp.where(index == number, x, 0) for x in one.log_dets]
            self._is_elementwise &= one._is_elementwise
        for value in dict.fromkeys(fixed):
            blank = jnp.zeros(value.shape, value.aval.dtype), False
            pairs = [
                (x.known[value], True) if value in x.solved else x.optional.get(value, blank)
                for x in each
            ]
            array, is_fixed = (_chosen(index, column, value.shape) for column in zip(*pairs))
            if all(value in one.solved for one in each):
                self.known[value] = array
                self.solved.append(value)
            else:
                self.optional[value] = array, is_fixed
        self._num_left -= sum(x.size for x in results)
        self.pending = [x for x in self.pending if x not in results]
        return True


def _chosen(index: jax.Array, arrays: Sequence[Any], shape: tuple[int, ...]) -> jax.Array:
    """Selects among the arrays by `index`, after broadcasting each to `shape`."""
    return lax.select_n(index, *(jnp.broadcast_to(x, shape) for x in arrays))


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x) for x in arrays])


def _split(entries: jax.Array, values: Sequence[Value]) -> list[jax.Array]:
    pieces = lax.split(entries, [x.size for x in values])
    return [piece.reshape(x.shape) for piece, x in zip(pieces, values)]
