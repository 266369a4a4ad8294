"""Rewrites a sum over rows so that it costs nothing for each row, where that can be proved.

A sum is linear, so it can be pushed down through additions and through any factor that the rows
share, such as a Normal's scale. What remains must be known, or a square. The square of an affine
function of a few values is then replaced by the sufficient statistics of `factoring.py`.
"""

import functools
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._util import compat
from .._util.compat import Equation
from ..flat.affinity import RESHAPES, is_affine
from ..flat.expressions import Expressions, Step, Value, evaluate, upstream
from ..jaxpr import axes
from ..jaxpr.doubles import in_double
from . import factoring
from .blocks import sum_in_blocks
from .like_rows import LikeRows, sum_of_like_rows
from .scatters import sum_with_gradient

# Fewer rows than this are too cheap to be worth factoring. This is a round choice.
_FEWEST_ROWS = 32
# The design matrix is made whole, once. It may have over twice the entries that the plain sum
# handles only if it has no more than this. The limit is a round choice, 64 MiB in float32. A higher
# one risks memory, and a lower one leaves more sums unfactored.
_SMALL_MATRIX = 2**24

# A sum that is built only when called, so that nothing is computed for a rewrite that then fails.
LazySum = Callable[[], Value]


class Shortcuts(NamedTuple):
    """Whether sums over rows may be rearranged, and which rows of the model's `data` are alike."""

    may_factor: bool = False
    data: Sequence = ()
    like_rows: LikeRows | None = None

    def sum(self, into: Expressions, rows: Value) -> Value | None:
        """Returns a quicker sum for rows that have no sufficient statistics, or None."""
        if not self.may_factor:
            return None
        merged = self.like_rows and sum_of_like_rows(into, rows, self.data, self.like_rows)
        return merged or sum_in_blocks(into, rows) or sum_with_gradient(into, rows)


def rewrite_sum(
    into: Expressions, eqn: Equation, operands: list[Value], shortcuts: Shortcuts
) -> list[Value] | None:
    """Returns a cheaper result for an equation that sums a whole array of floats, or else None."""
    if eqn.primitive.name != "reduce_sum" or eqn.outvars[0].aval.shape:
        return None
    (rows,) = operands
    if rows.size < 2 or not jnp.issubdtype(rows.aval.dtype, jnp.floating):
        return None
    build = _Sums(into, rows.aval.dtype, shortcuts).total(rows)
    total = build() if build else shortcuts.sum(into, rows)
    return None if total is None else [total]


class _Sums:
    """A search in which `total(x)` returns a cheaper sum of all the entries of x, or None."""

    def __init__(self, into: Expressions, dtype: np.dtype, shortcuts: Shortcuts):
        self._into, self._dtype, self._shortcuts = into, dtype, shortcuts
        self.total = functools.cache(self._total)

    def _then(self, fun: Callable, *parts: LazySum | Value | None) -> LazySum | None:
        """Returns the lazy result of `fun` on the parts, or None if any part is None."""

        def build() -> Value:
            values = [x if isinstance(x, Value) else x() for x in parts]  # type: ignore[misc]
            return self._into.call(fun, *values)[0]

        return None if None in parts else functools.cache(build)

    def _total(self, x: Value) -> LazySum | None:
        name, operands = x.operation, x.operands
        if x.aval.dtype != self._dtype or not x.size:
            return None
        if x.is_known or x.size == 1:
            return self._then(jnp.sum, x)
        if name in RESHAPES or name == "reduce_sum":
            return self.total(operands[0])

        def repeated(operand: Value) -> LazySum | None:
            """Returns the sum of an operand once it is broadcast to the shape of x."""
            return self._then(lambda total: total * (x.size // operand.size), self.total(operand))

        if name == "broadcast_in_dim":
            return repeated(operands[0])
        if name in ("add", "sub", "neg"):
            return self._then(getattr(lax, name), *map(repeated, operands))
        if name == "select_n" and (choice := _shared(operands[0])):
            cases = map(repeated, operands[1:])
            return self._then(lambda i, *xs: lax.select_n(i.reshape(()), *xs), choice, *cases)
        if name == "select_n" and operands[0].is_known and _is_impossible(operands[1]):
            valid, total = operands[0], repeated(operands[-1])
            if valid.aval.dtype == bool:
                return self._then(lambda ok, t: jnp.where(ok.all(), t, -jnp.inf), valid, total)
        if _is_square(x):
            return self._squares(operands[0], lambda: self._into.constant(np.ones((), self._dtype)))
        if scaling := _scaling(x):
            return self._then(scaling.apply, self.total(scaling.rows), scaling.factor)
        return None

    def _squares(self, x: Value, scale: LazySum) -> LazySum:
        """Returns the sum of `(scale * x)**2`. The square of x alone could overflow or vanish."""
        if scaling := _scaling(x):
            return self._squares(scaling.rows, self._then(scaling.apply, scale, scaling.factor))  # type: ignore[arg-type]
        is_worth_trying = self._shortcuts.may_factor and not x.is_known and x.size >= _FEWEST_ROWS
        factored = _factored(self._into, x) if is_worth_trying else None

        def build() -> Value:
            call, whole = self._into.call, scale()
            if x.is_known:
                length = self._into.constant(in_double(jnp.linalg.norm, jnp.ravel(x.known)))
                return call(lambda scale, length: (scale * length) ** 2, whole, length)[0]
            # The scale's derivative needs no pass over the rows, since they see only a constant.
            (unit,) = call(lambda scale: lax.stop_gradient(jnp.where(scale == 0, 1, scale)), whole)
            total = factored(unit) if factored else self._sum(*call(_squared, unit, x))
            return call(_rescaled, total, whole, unit)[0]

        return functools.cache(build)

    def _sum(self, rows: Value) -> Value:
        return self._shortcuts.sum(self._into, rows) or self._into.call(jnp.sum, rows)[0]


def _squared(unit: jax.Array, x: jax.Array) -> jax.Array:
    return (unit * x) ** 2


def _rescaled(total: jax.Array, scale: jax.Array, unit: jax.Array) -> jax.Array:
    return total * (scale / unit) ** 2


class _Scaling(NamedTuple):
    """Rows that are multiplied or divided by one number."""

    operation: str
    rows: Value
    factor: Value

    def apply(self, x: jax.Array, factor: jax.Array) -> jax.Array:
        return getattr(lax, self.operation)(x, factor.sum())


def _scaling(x: Value) -> _Scaling | None:
    """Returns x as rows that one number multiplies or divides, or None if it is not that."""
    orders = {"mul": [x.operands, x.operands[::-1]], "div": [x.operands]}
    for rows, factor in orders.get(x.operation or "", ()):
        if rows.size == x.size and (shared := _shared(factor)):
            return _Scaling(str(x.operation), rows, shared)
    return None


def _shared(x: Value) -> Value | None:
    """Returns the one number that every element of x repeats, or None."""
    while x.size > 1 and x.operation == "broadcast_in_dim":
        (x,) = x.operands
    return x if x.size == 1 else None


def _is_impossible(x: Value) -> bool:
    """Returns whether x is the literal -inf, perhaps broadcast or converted."""
    while x.operation in ("broadcast_in_dim", "convert_element_type"):
        (x,) = x.operands
    return x.is_literal and bool(np.all(np.asarray(x.known) == -np.inf))


def _is_square(x: Value) -> bool:
    if x.step and x.operation == "integer_pow":
        return x.step.eqn.params["y"] == 2
    return x.operation == "square" or (x.operation == "mul" and len(set(x.operands)) == 1)


class _Affine(NamedTuple):
    """The `steps` that compute `result` as an affine function of `inputs`."""

    result: Value
    inputs: list[Value]
    steps: list[Step]


def _affine_part(result: Value, is_input: Callable[[Value], bool]) -> _Affine:
    """Returns `result` as an affine function of values as far back as `is_input` allows.

    The inputs are the values that `is_input` picks, or that no affine step makes.
    """

    def is_leaf(value: Value) -> bool:
        if value.is_known or is_input(value) or not value.step:
            return True
        return not is_affine(value.step.eqn, [not x.is_known for x in value.operands])

    steps, leaves = upstream([result], is_leaf)
    return _Affine(result, [x for x in leaves if not x.is_known], steps)


def _keeps_rows(affine: _Affine, source: Value) -> bool:
    """Returns whether row i of `source` affects only row i of the result."""
    rows: dict[Value, Set] = {source: {0}}
    for step in affine.steps:
        kept = axes.follow_all(step.eqn, [rows.get(x, set()) for x in step.operands])
        rows.update(pair for pair in zip(step.results, kept) if pair[0] is not source)
    return rows.get(affine.result) == {0}


def _factored(into: Expressions, rows: Value) -> Callable[[Value], Value] | None:
    """Returns a function from `unit` to the sum of `(unit * rows)**2`, by sufficient statistics.

    `unit` is a scalar that keeps the squares from overflowing or vanishing. The statistics are
    computed only when the function is called. The result is None unless `rows` is affine in a few
    small arrays, the work is at least halved, and the design matrix is small enough to make.
    """

    def is_small(x: Value) -> bool:
        return 2 * x.size <= max(rows.shape)

    def is_input(x: Value) -> bool:
        return is_small(x) and all(one.is_known or is_small(one) for one in x.operands)

    whole = _affine_part(rows, is_input)
    if not all(map(is_small, whole.inputs)):
        return None
    lookups = _lookups_by_group(whole, is_small)
    inputs = _affine_part(rows, lambda x: is_input(x) or x in lookups).inputs
    shared = [x for x in inputs if x not in lookups]
    count = lookups[0].operands[0].shape[0] if lookups else 0  # The number of groups.
    width = sum(x.size // rows.size for x in lookups)  # The columns of each group's own.
    depth = sum(x.size for x in shared) + 1  # The shared columns, and the constant.
    before = sum(max(x.size for x in (*step.operands, *step.results)) for step in whole.steps)
    after = count * width * (width + depth) + depth**2
    if 2 * after > before or rows.size * (width + depth) > max(_SMALL_MATRIX, 2 * before):
        return None

    def total(factors: factoring.Factors, unit: jax.Array, *arrays: jax.Array) -> jax.Array:
        tables, values = arrays[: len(lookups)], arrays[len(lookups) :]
        u = jnp.concatenate([*map(jnp.ravel, values), jnp.ones(1, rows.aval.dtype)])
        v = jnp.concatenate([x.reshape(count, -1).T for x in tables]) if tables else None
        return factoring.sum_of_squares(factors, v, u, unit)

    def build(unit: Value) -> Value:
        factors = _factors(whole, lookups, shared)
        tables = [x.operands[0] for x in lookups]
        return into.call(functools.partial(total, factors), unit, *tables, *shared)[0]

    return build


def _lookups_by_group(affine: _Affine, is_small: Callable[[Value], bool]) -> list[Value]:
    """Returns the values `table[group]` for the one index `group` whose tables are largest."""
    by_index: dict[tuple, list[Value]] = {}
    for step in affine.steps:
        if step.eqn.primitive.name != "gather" or len(affine.result.shape) != 1:
            continue
        (table, index), (picked,) = step.operands, step.results
        numbers = step.eqn.params["dimension_numbers"]
        takes_whole_rows = (
            index.shape == (affine.result.size, 1)
            and tuple(numbers.start_index_map) == (0,)
            and tuple(step.eqn.params["slice_sizes"]) == (1, *table.shape[1:])
            and 0 not in numbers.offset_dims
            and not numbers.operand_batching_dims
        )
        if takes_whole_rows and is_small(table) and _keeps_rows(affine, picked):
            by_index.setdefault((index, table.shape[0]), []).append(picked)
    return max(by_index.values(), key=lambda xs: sum(x.operands[0].size for x in xs), default=[])


def _factors(affine: _Affine, lookups: list[Value], shared: list[Value]) -> factoring.Factors:
    """Returns the triangular factors of an affine function's design matrix.

    The matrix is read off the function's derivative, which is exact since the function is affine.
    """
    size, dtype = affine.result.size, affine.result.aval.dtype
    zeros = {x: jnp.zeros(x.shape, dtype) for x in affine.inputs}

    def looked_up(picked: Value, table: jax.Array) -> jax.Array:
        return compat.rebind(picked.step.eqn, [table, picked.operands[1].known])[0]  # type: ignore[union-attr]

    def rows(entries: list[jax.Array], values: list[jax.Array]) -> jax.Array:
        # Every group is given the same entry, so each row sees that of its own group.
        tables = (jnp.broadcast_to(e, x.operands[0].shape) for x, e in zip(lookups, entries))
        given = (
            zeros | dict(zip(shared, values)) | dict(zip(lookups, map(looked_up, lookups, tables)))
        )
        return evaluate(affine.steps, given, [affine.result])[0].ravel()

    origin = (
        [jnp.zeros(x.operands[0].shape[1:], dtype) for x in lookups],
        [zeros[x] for x in shared],
    )
    local, dense = ([x.reshape(size, -1) for x in xs] for xs in jax.jacfwd(rows, (0, 1))(*origin))
    columns = jnp.concatenate([*dense, rows(*origin)[:, None]], axis=1)
    if not lookups:  # A column of ones, whose coefficient is zero, centres the others.
        whole = functools.partial(factoring.factor, count=1)
        return in_double(whole, jnp.ones((size, 1), dtype), columns, None)
    table, index = lookups[0].operands
    group = jnp.clip(index.known[:, 0], 0, table.shape[0] - 1)
    by_group = functools.partial(factoring.factor, count=table.shape[0])
    return in_double(by_group, jnp.concatenate(local, axis=1), columns, group)
