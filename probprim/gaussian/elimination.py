"""Factors a Gaussian that is given as rows of a sparse least-squares problem.

The density of the variables v is exp(-|Av + b|² / 2). Stage by stage, the rows become a triangular
Rv + c, which is standard normal, so that R'R is the precision. A stage lays its rows out by block,
takes out the blocks' variables, and passes what is left of the rows to the later stages.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..jaxpr.doubles import in_double
from . import blocks
from .blocks import SparseRows, look_up, take
from .chains import Triangle, factor_blocks, factor_chains
from .stages import Stage
from .triangular import Slab, cut, joined, pivots, times


class Factor(NamedTuple):
    """The triangular rows Rv + c, stage by stage.

    Attributes:
        neighbours: For each stage, the other variables that its groups read.
        fits: False if some row reads variables that the stages took to be apart.
        least_square: The least value of |Av + b|², less what compressing given rows left out.
        squares: For each given set of rows, its part of |b|², less what compression left out.
            These are zero unless the factor was made around a centre.
    """

    stages: Sequence[Stage]
    triangles: list[Triangle]
    neighbours: list[Any]
    fits: Any
    least_square: jax.Array
    squares: list[jax.Array]

    def log_det(self) -> jax.Array:
        """Returns the log determinant of R. The covariance has minus twice that."""
        diagonals = (pivots(row[0]) for one in self.triangles for row in one.rows)
        return sum((jnp.log(x).sum() for x in diagonals), jnp.zeros(()))

    def solve(self, white: jax.Array, has_constant: bool = True) -> jax.Array:
        """Returns the v at which Rv + c is `white`, or without the constant c, at which Rv is."""
        solved = jnp.zeros(1, white.dtype)
        places = np.zeros(len(white) + 1, np.int32)  # Where each variable is in `solved`.
        white = _after_zero(white)
        for stage, triangle, others in reversed(list(zip(*self[:3]))):
            known = _trailing_product(triangle, take(solved, look_up(places, others)), has_constant)
            values = triangle.solve(take(white, stage.by_column) - known)
            places[stage.by_column.ravel()] = len(solved) + np.arange(values.size)
            places[0] = 0  # Place 0 only fills a block, and must keep the value 0.
            solved = jnp.concatenate([solved, values.ravel()])
        return take(solved, places[1:])

    def solve_transposed(self, right: jax.Array) -> jax.Array:
        """Returns the x for which R'x is `right`."""
        linear = functools.partial(self.solve, has_constant=False)
        return jax.vjp(linear, jnp.zeros_like(right))[1](right)[0]

    def divide(self, right: jax.Array) -> jax.Array:
        """Returns the product of the covariance with a vector."""
        return self.solve(self.solve_transposed(right), has_constant=False)

    def diagonal(self, size: int) -> jax.Array:
        """Returns the diagonal of R. `size` is the number of variables."""
        parts = [jnp.concatenate([pivots(row[0]) for row in one.rows]) for one in self.triangles]
        return self._by_variable(parts, size)

    def whiten(self, v: jax.Array) -> jax.Array:
        """Returns Rv + c."""
        values = _after_zero(v)
        parts = [
            triangle.times(take(values, stage.by_column))
            + _trailing_product(triangle, take(values, others), True)
            for stage, triangle, others in zip(*self[:3])
        ]
        return self._by_variable(parts, len(v))

    def _by_variable(self, parts: list[jax.Array], size: int) -> jax.Array:
        """Puts an array for each stage, shaped (column, group, step), in the variables' order."""
        order = np.concatenate([stage.by_column.ravel() for stage in self.stages])
        places = np.zeros(size + 1, np.int32)
        places[order] = np.arange(len(order))
        return take(jnp.concatenate([x.ravel() for x in parts]), places[1:])


def rounded_away(white: jax.Array, v: jax.Array, diagonal: Any) -> jax.Array:
    """Returns the part of -|white|² / 2 that is lost when the variables `v` are rounded.

    A variable's standard deviation is 1 over its entry of the `diagonal`. If that is under its last
    digit, it rounds to its mean, and a density that is computed from `v` lacks its term.
    """
    is_lost = jax.lax.stop_gradient(diagonal * jnp.abs(v)) * jnp.finfo(v.dtype).eps > 1
    return -0.5 * jnp.where(is_lost, white**2, 0).sum()


def factor(
    stages: Sequence[Stage], given: Sequence[SparseRows], centre: jax.Array | None = None
) -> Factor:
    """Returns the factor of the variables, or of their distances from `centre` if that is given.

    Rows are moved to the centre after they are compressed, so that compressing the data stays work
    that `precompute` can do once.
    """
    pending = [[rows._replace(source=i)] for i, rows in enumerate(given)]
    triangles, neighbours, fits = [], [], []
    # These are the squares that `Factor` reports. The key None has its `least_square`.
    squares = dict.fromkeys([None, *range(len(given))], jnp.zeros(()))
    for stage in stages:
        laid = _lay_out(stage, pending, centre)
        slabs = laid.slabs + blocks.fillers(stage, given[0].weights.dtype)
        if stage.is_chain:
            triangle, rest = factor_chains(slabs, laid.constraints, stage.widths, stage.num_others)
        else:
            triangle, rest = factor_blocks(slabs, len(stage.widths))
        triangles.append(triangle)
        neighbours.append(laid.neighbours)
        fits += laid.fits
        for source, square in laid.squares:
            squares[source] += square
        if stage.num_others:
            pending += [*laid.passed, _all_passed_on(rest, laid.neighbours)]
        else:
            squares[None] += sum((x**2).sum() for x in jax.tree.leaves(rest))
    is_fit = functools.reduce(operator.and_, fits)
    least_square = squares.pop(None)
    return Factor(stages, triangles, neighbours, is_fit, least_square, list(squares.values()))


class _Laid(NamedTuple):
    """A stage's rows, laid out by block.

    Attributes:
        passed: For each set that was compressed, what is left of it for the later stages.
        squares: Parts of the squares that `Factor` reports, each with its `SparseRows.source`.
    """

    neighbours: Any
    fits: list
    slabs: list[Slab]
    constraints: list[list]
    passed: list[list[SparseRows]]
    squares: list[tuple[int | None, Any]]


def _lay_out(stage: Stage, pending: list[list[SparseRows]], centre: jax.Array | None) -> _Laid:
    """Lays out the sets of rows that a stage reads, from the given and passed-on ones `pending`."""
    inputs = [[blocks.located(stage, one, x) for x in pending[one.number]] for one in stage.inputs]
    every = [x for some in inputs for x in some]
    neighbours, is_nested = blocks.neighbours_of(stage, every)
    laid = _Laid(neighbours, [is_nested, *(x.fits for x in every)], [], [], [], [])
    for one, some in zip(stage.inputs, inputs):
        if one.is_compressed:
            laid.passed.append([])
        for located in some:
            rows = located.rows
            made, left = blocks.laid_out(stage, one, located)
            if left is not None and stage.num_others:
                laid.passed[-1].append(_passed_on(left, neighbours, located.groups, rows))
            elif left is not None and rows.source is None:
                # These came from rows whose squares are counted, so none may be left out.
                laid.squares.append((None, (left**2).sum()))
            if centre is not None and rows.source is not None:
                made = [_moved_to(centre, stage, neighbours, x) for x in made]
                total = sum((_scaled(x[-1], rows.scale) ** 2).sum() for x in made)
                laid.squares.append((rows.source, total))
            if one.is_constraint:
                laid.constraints.extend(pieces[i:] for i, pieces in enumerate(made))
            else:
                laid.slabs.extend(Slab(_scaled(x, rows.scale), rows.sign) for x in made)
    return laid


def _scaled(pieces: Any, scale: Any) -> Any:
    return pieces if scale is None else jax.tree.map(lambda x: scale * x, pieces)


def _moved_to(centre: jax.Array, stage: Stage, neighbours: Any, pieces: list) -> list:
    """Returns the pieces of a slab, with the rows' values at `centre` as their constants."""
    centre = _after_zero(centre)
    own = take(centre, stage.by_column)
    values = cut(jnp.roll(own, 1, -1), stage.widths) if stage.is_chain else []
    values += [*cut(own, stage.widths), take(centre, neighbours)[..., None]]

    def total(pieces: list, values: list) -> jax.Array:
        return sum((times(x, y) for x, y in zip(pieces, values) if x is not None), pieces[-1])

    return [*pieces[:-1], in_double(total, pieces, values)]  # The terms nearly cancel.


def _passed_on(left: jax.Array, neighbours: Any, groups: Any, like: SparseRows) -> SparseRows:
    """Returns rows for the later stages, from columns shaped (column, row, member)."""
    if neighbours.shape[1] == 1:
        left = left.reshape(len(left), -1, 1)
    elif groups is not None:
        neighbours = neighbours[:, groups]
    return like._replace(places=neighbours, weights=left[:-1], offsets=left[-1])


def _all_passed_on(slabs: list[Slab], neighbours: Any) -> list[SparseRows]:
    """Returns the slabs that a stage has left, as one set of rows for each sign."""
    passed, widths = [], [len(neighbours), 1]
    for sign in (1, -1):
        some = [joined(x.pieces, widths) for x in slabs if x.sign == sign and jax.tree.leaves(x)]
        if some:
            left = jnp.concatenate(some, 1).swapaxes(-1, -2)
            like = SparseRows(None, left, left, sign=sign)
            passed.append(_passed_on(jax.lax.collapse(left, 1, 3), neighbours, None, like))
    return passed


def _trailing_product(triangle: Triangle, others: jax.Array, has_constant: bool) -> Any:
    """Returns the part of a stage's rows that is fixed by the `others`, shaped (column, group)."""
    constant = triangle.trailing(1, 1)[0] if has_constant else 0
    if not len(others):
        return constant
    return constant + times(triangle.trailing(0, len(others)), others[..., None])


def _after_zero(x: jax.Array) -> jax.Array:
    """Puts a 0 before a vector of variables, since their places count from 1."""
    return jnp.pad(x, (1, 0))
