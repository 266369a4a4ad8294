"""Factors a Gaussian that is given as rows of a sparse least-squares problem.

The density of the variables v is exp(-|Av + b|² / 2). Orthogonal steps turn the rows into a
triangular Rv + c, which is standard normal. Along a chain this is the square-root information form
of the Kalman filter, and solving for v is its smoother.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..jaxpr.doubles import in_double
from ..optimize import prefixes
from ..optimize.stretches import scan_in_stretches
from .ordering import Stage
from .triangular import eliminate, project_out, solve_upper

_MOST_RUNS = 8
# The numbers in a stretch of a scan, and its steps at least.
_STRETCH, _SHORTEST_STRETCH = 12_000, 50
# Up to this many terms times columns, comparing each with each is quicker than a scatter.
_MANY_ROWS = 10_000
_FEW_ENTRIES = 64


class Rows(NamedTuple):
    """Row i is `scale * (weights[i] @ v[places[i]] + offsets[i])`, where v[0] is 0.

    `places` is a NumPy vector if all the rows have the same. `factor` sets `source` to the
    number of the given set that these rows stand for, and to None if they mix several.
    """

    places: Any
    weights: jax.Array
    offsets: jax.Array
    scale: Any = 1.0
    source: int | None = None


class _Triangle(NamedTuple):
    """A stage's rows of R and c, shaped (group, step, row, column), by what they multiply.

    `rest` multiplies the `neighbours`, which are by group unless all have the same, and then 1.
    """

    own: jax.Array
    following: jax.Array | None
    rest: jax.Array
    neighbours: Any


class Factor(NamedTuple):
    """The triangular rows Rv + c, stage by stage.

    Attributes:
        fits: False if some row reads variables that the stages took to be apart.
        least_square: The least value of |Av + b|², less what compressing given rows left out.
        squares: For each given set of rows, its part of |b|², which leaves out the same.
    """

    stages: Sequence[Stage]
    triangles: list[_Triangle]
    fits: Any
    least_square: jax.Array
    squares: list[jax.Array]

    def log_det(self) -> jax.Array:
        """Of R. The conditional's covariance has minus twice this."""
        diagonals = (jnp.diagonal(one.own, 0, -2, -1) for one in self.triangles)
        return sum((jnp.log(x).sum() for x in diagonals), jnp.zeros(()))

    def solve(self, white: jax.Array) -> jax.Array:
        """The v at which Rv + c is `white`. For zeros, that is the mean."""
        solved, places = jnp.zeros(1, white.dtype), np.zeros(len(white) + 1, np.int32)
        for stage, triangle in zip(reversed(self.stages), reversed(self.triangles)):
            order = np.moveaxis(stage.variables, -1, 0)
            right = jnp.moveaxis(_take(_after_zero(white), order), 0, -1)
            right -= _times_rest(triangle, solved, places)
            places[order.ravel()] = len(solved) + np.arange(order.size)
            places[0] = 0
            values = _back_substitute(triangle, right)
            solved = jnp.concatenate([solved, jnp.moveaxis(values, -1, 0).ravel()])
        return _take(solved, places[1:])

    def rounded_away(self, white: jax.Array, v: jax.Array) -> jax.Array:
        """The part of -|white|² / 2 that is lost when `v = solve(white)` is rounded.

        A variable whose standard deviation is under its last digit rounds to its mean, so a
        density that is computed from `v` lacks that variable's term.
        """
        total, both = jnp.zeros(()), jnp.pad(jnp.stack([white, v], 1), [(1, 0), (0, 0)])
        for stage, triangle in zip(self.stages, self.triangles):
            order = np.moveaxis(stage.variables, -1, 0)
            z, value = jnp.moveaxis(_take(both, order), (0, -1), (-1, 0))
            in_deviations = jnp.diagonal(triangle.own, 0, -2, -1) * jnp.abs(value)
            total -= 0.5 * jnp.where(in_deviations * jnp.finfo(v.dtype).eps > 1, z**2, 0).sum()
        return total

    def whiten(self, v: jax.Array) -> jax.Array:
        """Rv + c."""
        v, white = _after_zero(v), jnp.zeros(len(v) + 1, v.dtype)
        for stage, triangle in zip(self.stages, self.triangles):
            own = v[stage.variables]
            rows = _times(triangle.own, own) + _times_rest(triangle, v, np.arange(len(v)))
            if triangle.following is not None:
                rows += _times(triangle.following, jnp.roll(own, -1, 1))
            white = white.at[stage.variables].set(rows)
        return white[1:]


def factor(
    stages: Sequence[Stage],
    given: Sequence[Rows],
    centre: jax.Array | None = None,
    is_careful: bool = False,
) -> Factor:
    """Returns the factor of the variables, or of their distances from `centre` if that is given.

    Rows are moved to the centre after they are compressed, so that compressing the data stays work
    that `precompute` can do once. `is_careful` is passed to `eliminate`.
    """
    pending = [rows._replace(source=i) for i, rows in enumerate(given)]
    triangles, fits = [], []
    least_square, squares = jnp.zeros(()), [jnp.zeros(())] * len(given)
    for stage in stages:
        num_groups, num_steps, width = stage.variables.shape
        inputs = [pending[one.number] for one in stage.inputs]
        blocks = [_block_of_each_row(stage, rows) for rows in inputs]
        neighbours, is_nested = _neighbours(stage, inputs, blocks)
        parts = []
        for (_, chosen), rows, block in zip(stage.inputs, inputs, blocks):
            matrix, is_near = _as_matrix(stage, rows, block)
            if chosen is None:
                part, left = _compressed(stage, matrix, block)
                groups = block // num_steps
                pending += _passed_on(stage, left, neighbours, groups, rows.scale, rows.source)
                if centre is not None and rows.source is None and not stage.num_others:
                    # These rows came from rows that `squares` counts, so none may be left out.
                    least_square += (rows.offsets**2).sum() - (part[..., -1] ** 2).sum()
            else:
                part = _take(matrix, chosen)
            part = part.reshape(num_groups, num_steps, *part.shape[1:])
            if centre is not None and rows.source is not None:
                part = _moved_to(centre, stage, neighbours, part)
                squares[rows.source] += ((rows.scale * part[..., -1]) ** 2).sum()
            parts.append(rows.scale * part)
            fits += [is_near, is_nested]
        if (is_filler := stage.variables == 0).any():
            units = np.eye(width, parts[0].shape[-1], stage.num_own - width)
            parts.append(jnp.asarray(is_filler[..., None] * units, parts[0].dtype))
        whole = jnp.concatenate(parts, 2)
        reduce = _along_chains if num_steps > 1 else eliminate
        top, left = reduce(whole, width, is_careful=is_careful)
        if centre is not None and not stage.num_others:
            least_square += (left**2).sum()
        following = top[..., width : 2 * width] if num_steps > 1 else None
        rest = top[..., stage.num_own :]
        triangles.append(_Triangle(top[..., :width], following, rest, neighbours))
        groups = np.repeat(np.arange(num_groups), left.shape[1] * left.shape[2])
        pending += _passed_on(stage, left.reshape(len(groups), -1), neighbours, groups, 1.0, None)
    return Factor(stages, triangles, functools.reduce(jnp.logical_and, fits), least_square, squares)


def _look_up(table: np.ndarray, places: Any) -> Any:
    table = table.astype(np.int32)
    return table[places] if isinstance(places, np.ndarray) else jnp.asarray(table)[places]


def _block_of_each_row(stage: Stage, rows: Rows) -> Any:
    """The last that it reads."""
    if stage.variables[..., 0].size == 1:
        return np.zeros(len(rows.offsets), np.int32)
    blocks = _look_up(stage.blocks, rows.places).max(-1)
    return jnp.broadcast_to(jnp.maximum(blocks, 0), rows.offsets.shape)


def _neighbours(stage: Stage, inputs: list[Rows], blocks: list) -> tuple[Any, Any]:
    """The other variables that each group reads, and whether it reads no more than those."""
    if not stage.nested:
        return stage.shared, True
    num_groups, num_steps, _ = stage.variables.shape
    parts = [jnp.broadcast_to(stage.shared, (num_groups, len(stage.shared)))]
    fits: Any = True
    for entries, members in stage.nested:
        pairs = [
            (jnp.broadcast_to(_look_up(entries, rows.places), rows.weights.shape), x // num_steps)
            for rows, x in zip(inputs, blocks)
        ]
        chosen = jnp.zeros(num_groups, jnp.int32)
        for read, groups in pairs:
            chosen = chosen.at[groups].max(read.max(-1))
        for read, groups in pairs:
            fits &= ((read < 0) | (read == chosen[groups, None])).all()
        parts.append(_look_up(members, chosen))
    return jnp.concatenate(parts, 1), fits


def _as_matrix(stage: Stage, rows: Rows, block: Any) -> tuple[jax.Array, Any]:
    """With the columns of each row's block and then its offset; and whether all its terms fit."""
    _, num_steps, width = stage.variables.shape
    count, weights, fits = stage.num_own + stage.num_others, rows.weights, True
    own = stage.columns + np.where(stage.blocks < 0, stage.num_own, stage.num_own - width)
    columns = _look_up(np.where(stage.columns < 0, count, own), rows.places)
    if stage.variables[..., 0].size > 1:
        blocks = _look_up(stage.blocks, rows.places)
        lags = jnp.where(blocks < 0, 0, block[:, None] - blocks)
        columns, fits = columns - width * lags, (lags <= (block[:, None] % num_steps > 0)).all()
    if isinstance(columns, np.ndarray):
        terms = np.full(count, len(columns))
        terms[columns] = np.arange(len(columns))
        matrix = _take(weights.T, terms).T
    elif weights.shape[1] * count <= _FEW_ENTRIES:
        matrix = sum(  # type: ignore[assignment]
            jnp.where(columns[..., i, None] == jnp.arange(count), weights[:, i, None], 0)
            for i in range(weights.shape[1])
        )
    else:
        at = (jnp.arange(len(weights))[:, None], columns)
        matrix = jnp.zeros((len(weights), count), weights.dtype).at[at].add(weights, mode="drop")
    return jnp.concatenate([matrix, rows.offsets[:, None]], 1), fits


def _compressed(stage: Stage, matrix: jax.Array, block: Any) -> tuple[jax.Array, jax.Array]:
    """For each block, a row for each of its own columns; and the rows without those columns."""
    count, num_blocks = stage.num_own, stage.variables[..., 0].size
    if num_blocks == 1 and not stage.num_others and len(matrix) >= count:
        return jnp.linalg.qr(matrix, mode="r")[None, :count], matrix[:, count:]
    add_up = functools.partial(jax.ops.segment_sum, num_segments=num_blocks)

    def by_block(x: jax.Array) -> jax.Array:
        return in_double(add_up, x, block) if len(x) > _MANY_ROWS else add_up(x, block)

    return project_out(matrix, count, by_block, lambda x: x[block])


def _moved_to(centre: jax.Array, stage: Stage, neighbours: Any, blocks: jax.Array) -> jax.Array:
    """Returns a stage's blocks of rows, with their values at `centre` as their offsets."""
    centre = _after_zero(centre)
    own = _take(centre, stage.variables)
    if own.shape[1] > 1:
        own = jnp.concatenate([jnp.roll(own, 1, 1), own], -1)
    others = _values_of(neighbours, centre, np.arange(len(centre)))
    others = jnp.broadcast_to(others, (*own.shape[:2], others.shape[-1]))
    values = jnp.concatenate([own, others, jnp.ones_like(own[..., :1])], -1)
    offsets = in_double(_times, blocks, values)  # Its terms nearly cancel.
    return jnp.concatenate([blocks[..., :-1], offsets[..., None]], -1)


def _passed_on(
    stage: Stage, left: jax.Array, neighbours: Any, groups: Any, scale: Any, source: int | None
) -> list[Rows]:
    places = neighbours[groups] if stage.nested else neighbours
    return [Rows(places, left[:, :-1], left[:, -1], scale, source)] * bool(stage.num_others)


def _along_chains(blocks: jax.Array, width: int, is_careful: bool) -> tuple[jax.Array, jax.Array]:
    """The carry is all that the steps so far say about the latest, as `width` rows."""
    num_groups, _, _, num_columns = blocks.shape

    def spaced(carry: jax.Array) -> jax.Array:
        gap = jnp.zeros((num_groups, width, width), carry.dtype)
        return jnp.concatenate([carry[..., :width], gap, carry[..., width:]], -1)

    def step(carry: jax.Array, rows: jax.Array) -> tuple[jax.Array, tuple]:
        top, left = eliminate(
            jnp.concatenate([spaced(carry), rows], 1), 2 * width, width, is_careful
        )
        return top[:, width:, width:], (top[:, :width], left)

    # A standard normal block, tied to nothing, comes before the first.
    first = jnp.tile(jnp.eye(width, num_columns - width, dtype=blocks.dtype), (num_groups, 1, 1))
    steps, is_parallel = blocks.swapaxes(0, 1), prefixes.pays(blocks.shape[1], 2 * width)
    if is_parallel:
        carries = _all_carries(spaced(first), steps, width, is_careful)
        before, last = jnp.concatenate([first[None], carries[:-1]]), carries[-1]
        _, (top, _) = jax.vmap(step)(before, steps)
    else:
        last, (top, left) = _scan(jax.checkpoint(step), first, steps)
    top = jnp.concatenate([top[1:], spaced(last)[None]]).swapaxes(0, 1)
    return top, _residuals(blocks, top, width) if is_parallel else left.swapaxes(0, 1)


def _all_carries(first: jax.Array, steps: jax.Array, width: int, is_careful: bool) -> jax.Array:
    """A span of steps is all that they say about its two ends. Joining two removes the middle."""

    def join(earlier: jax.Array, later: jax.Array) -> jax.Array:
        # The columns are the middle, the start, the end, and the rest.
        gap = jnp.zeros_like(earlier[..., :width])
        start, middle, rest = jnp.split(earlier, [width, 2 * width], -1)
        rows = [[middle, start, gap, rest], [later[..., :width], gap, later[..., width:]]]
        return eliminate(jnp.block(rows), 3 * width, 0, is_careful)[0][..., width:, width:]

    before = jnp.zeros_like(first, shape=(len(steps), *first.shape)).at[0].set(first)
    spans = eliminate(jnp.concatenate([before, steps], 2), 2 * width, 0, is_careful)[0]
    return prefixes.prefixes(join, spans)[..., width:, width:]


def _residuals(blocks: jax.Array, top: jax.Array, width: int) -> jax.Array:
    """The rows with the chain at its mean, as functions of the other columns.

    They come after as many rows of zeros as the loop's carry adds.
    """
    own, following, rest = jnp.split(top, [width, 2 * width], -1)

    def rows_of(column: jax.Array, right: jax.Array) -> jax.Array:
        mean = _back_substitute(_Triangle(own, following, rest, None), -right)
        pairs = jnp.concatenate([jnp.pad(mean[:, :-1], [(0, 0), (1, 0), (0, 0)]), mean], -1)
        return _times(blocks[..., : 2 * width], pairs) + column

    left = jax.vmap(rows_of, -1, -1)(blocks[..., 2 * width :], rest)
    return jnp.pad(left, [(0, 0), (0, 0), (width, 0), (0, 0)])


def _back_substitute(triangle: _Triangle, right: jax.Array) -> jax.Array:
    if triangle.following is None:
        return solve_upper(triangle.own, right[..., None])[..., 0]
    both = solve_upper(triangle.own, jnp.concatenate([triangle.following, right[..., None]], -1))

    def step(later: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (value := rows[..., -1] - _times(rows[..., :-1], later)), value

    last = jnp.zeros_like(right[:, 0])
    if prefixes.pays(*right.shape[1:]):
        rows = both.swapaxes(0, 1)[::-1]
        return prefixes.linear_recurrence(last, -rows[..., :-1], rows[..., -1])[::-1].swapaxes(0, 1)
    return _scan(step, last, both.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)


def _scan(step: Callable, first: jax.Array, rows: jax.Array, **options: bool) -> tuple:
    longest = max(_STRETCH * len(rows) // rows.size, _SHORTEST_STRETCH)
    # Stretches of one length spare a second loop for what is left over.
    even = (n for n in range(longest, longest // 2, -1) if len(rows) % n == 0)
    longest = longest if len(rows) <= longest else next(even, longest)
    return scan_in_stretches(step, first, rows, len(rows), longest, **options)


def _times(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
    return (matrices * vectors[..., None, :]).sum(-1)


def _times_rest(triangle: _Triangle, values: jax.Array, places: np.ndarray) -> jax.Array:
    others = _values_of(triangle.neighbours, values, places)
    return _times(triangle.rest[..., :-1], others) + triangle.rest[..., -1]


def _values_of(neighbours: Any, values: jax.Array, places: np.ndarray) -> jax.Array:
    """Picks the neighbours' values. `places` says where each variable is among the `values`."""
    at = _look_up(places, neighbours)
    return _take(values, at) if isinstance(at, np.ndarray) else values[at][:, None]


def _after_zero(x: jax.Array) -> jax.Array:
    return jnp.pad(x, (1, 0))


def _take(x: jax.Array, places: np.ndarray) -> jax.Array:
    """`x[places]`, with zeros for the place past the end. A few slices beat a gather."""
    flat = places.ravel()
    x = jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1)) if (flat == len(x)).any() else x
    starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    if not 0 < len(starts) <= _MOST_RUNS:
        return x[places]
    runs = [x[run[0] : run[-1] + 1] for run in np.split(flat, starts[1:])]
    return jnp.concatenate(runs).reshape(places.shape + x.shape[1:])
