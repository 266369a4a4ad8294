"""Lays a sparse set of rows out as dense pieces, with some rows for each block of a stage.

Each row goes to a block whose variables it reads, and each of its weights to that variable's
column. If the blocks have many rows, or unequal or unknown numbers of them, Gram-Schmidt first
compresses each block's rows to a triangle. That is an orthogonal change, so the sum of squares
stays the same.

Where the places that the rows read are the same for all data, they are NumPy arrays here. The
program then does no work on indices, and none on the pieces that must be zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..optimize.gram_schmidt import project_out_by_group
from .stages import Input, Stage
from .triangular import NUM_TRAILING, WIDEST_UNROLLED, Piece, Slab, cut, joined

# Up to this many terms times columns, comparing each term with each column is quicker than a
# scatter. Beyond it, the comparisons cost more. The value is a round choice.
_FEW_ENTRIES = 64
# Up to this many slices are quicker than a gather. Each slice is an operation to compile and run,
# so many more would be slower. The value is a round choice.
_MOST_RUNS = 8


class SparseRows(NamedTuple):
    """A set of rows, each of which is `scale * (weights @ v[places] + offsets)`, where v[0] is 0.

    The rows belong to members, each of which has one or more rows that read the same places.

    Attributes:
        places: Shaped (term, member), or (term, 1) if all the members read the same.
        weights: Shaped (term, row, member).
        offsets: Shaped (row, member).
        scale: One number, or None for 1.
        sign: With -1, the squares of these rows count against the others.
        source: `factor` sets this to the number of the given set that these rows stand for, and to
            None if they mix several.
    """

    places: Any
    weights: jax.Array
    offsets: jax.Array
    scale: Any = None
    sign: int = 1
    source: int | None = None


class Located(NamedTuple):
    """Rows with the block and the group of each member, and the column of each of its terms.

    `fits` is false if some member reads blocks that the stage took to be apart.
    """

    rows: SparseRows
    blocks: Any
    groups: Any
    columns: Any
    fits: Any


def look_up(table: np.ndarray, places: Any) -> Any:
    """Returns `table[places]`, as a NumPy array if the places are one."""
    table = table.astype(np.int32)
    return table[places] if _is_known(places) else jnp.asarray(table)[places]


def located(stage: Stage, given: Input, rows: SparseRows) -> Located:
    """Assigns each member to the highest-numbered block whose variables it reads."""
    rows = rows if given.places is None else rows._replace(places=given.places)
    _, num_steps, width = stage.variables.shape
    first = np.where(stage.blocks < 0, stage.num_own, stage.num_own - width)
    columns = look_up(np.where(stage.columns < 0, -1, first + stage.columns), rows.places)
    if stage.num_blocks == 1:
        zero = np.zeros(1, np.int32)
        return Located(rows, zero, zero, columns, True)
    read = look_up(stage.blocks, rows.places)
    xp = np if _is_known(read) else jnp
    block = given.blocks if given.is_constraint else xp.maximum(read.max(0), 0)
    lags = xp.where(read < 0, 0, block - read)
    fits = (lags <= (given.spans & (block % num_steps > 0))).all()
    return Located(rows, block, block // num_steps, columns - width * lags, fits)


def neighbours_of(stage: Stage, inputs: Sequence[Located]) -> tuple[Any, Any]:
    """Returns the other variables that the groups read, and whether the groups read no more.

    The variables are shaped (column, group), or (column, 1) if all groups read the same.
    """
    if not stage.nested:
        return stage.shared[:, None], True
    num_groups = len(stage.variables)
    parts: list = [jnp.broadcast_to(stage.shared[:, None], (len(stage.shared), num_groups))]
    fits: Any = True
    for entries, members in stage.nested:
        pairs = [jnp.broadcast_arrays(look_up(entries, x.rows.places), x.groups) for x in inputs]
        chosen = jnp.zeros(num_groups, jnp.int32)
        for read, groups in pairs:
            chosen = chosen.at[groups[0]].max(read.max(0))
        for read, groups in pairs:
            fits &= ((read < 0) | (read == chosen[groups[0]])).all()
        parts.append(look_up(members, chosen).T)
    return jnp.concatenate(parts), fits


def laid_out(stage: Stage, given: Input, one: Located) -> tuple[list[list[Piece]], Any]:
    """Returns one set of rows as slabs without their scale, and what compression leaves of them.

    A slab is a list of pieces shaped (column, row, group, step). If the rows are compressed to as
    many as a block has columns, the second result is what is left of the trailing columns, shaped
    (column, row, member). Otherwise it is None.
    """
    rows, columns = one.rows, one.columns
    batch = stage.variables.shape[:2]
    widths = [*stage.widths * (1 + stage.is_chain), stage.num_others]

    def shaped(pieces: list[Piece]) -> list[Piece]:
        return jax.tree.map(lambda x: x.reshape(len(x), -1, *batch), pieces)

    if given.is_compressed:
        slabs, left = _compressed(stage, given, one, widths)
        return list(map(shaped, slabs)), left
    if stage.num_blocks == 1:
        return [shaped([*_pieces(rows.weights, columns, widths), rows.offsets[None]])], None
    assert given.members is not None
    if columns.shape[1] > 1 and _is_known(columns):
        columns = np.pad(columns, [(0, 0), (0, 1)], constant_values=-1)

    def of(members: np.ndarray) -> list[Piece]:
        weights, offsets = (take(x, members.ravel(), -1) for x in (rows.weights, rows.offsets))
        chosen = take(columns, members.ravel(), -1) if columns.shape[1] > 1 else columns
        return shaped([*_pieces(weights, chosen, widths), offsets[None]])

    if not given.is_constraint:
        is_few = len(given.members) <= WIDEST_UNROLLED and stage.widths[0] == 1
        return list(map(of, given.members if is_few else [given.members])), None
    # Each piece of states gets a slab, with as many rows as the piece has columns.
    ends = np.cumsum(stage.widths)
    return list(map(of, np.split(given.members, ends[ends < len(given.members)]))), None


def _is_known(array: Any) -> bool:
    return isinstance(array, np.ndarray)


def _pieces(weights: jax.Array, columns: Any, widths: Sequence[int]) -> list[Piece]:
    """Puts each term's weights in its column. The pieces are shaped (column, row, member)."""
    starts = np.cumsum([0, *widths]).tolist()
    return [_piece(weights, columns - start, width) for start, width in zip(starts, widths)]


def _piece(weights: jax.Array, columns: Any, width: int) -> Piece:
    """Returns the dense columns 0 to `width` of some terms, or None if no term can fall in them."""
    is_inside, terms = (columns >= 0) & (columns < width), np.arange(len(columns))
    if _is_known(columns):
        terms = terms[is_inside.any(1)]
    if not (width and len(terms)):
        return None
    if _is_known(columns) and (columns[terms] == columns[terms, :1]).all():
        sources = np.full(width, len(weights))
        sources[columns[terms, 0]] = terms
        if (sources < len(weights)).sum() == len(terms):  # No two terms share a column.
            return take(weights, sources)
    if len(terms) * width <= _FEW_ENTRIES:
        own = np.arange(width)[:, None, None]
        return sum(jnp.where(columns[i] == own, weights[i], 0) for i in terms)
    _, depth, count = weights.shape
    places = (np if _is_known(columns) else jnp).where(is_inside, columns, width)[terms, None]
    at = (places, np.arange(depth)[:, None], np.arange(count))
    return (
        jnp.zeros((width, depth, count), weights.dtype)
        .at[at]
        .add(take(weights, terms), mode="drop")
    )


def _compressed(
    stage: Stage, given: Input, one: Located, widths: list[int]
) -> tuple[list[list[Piece]], jax.Array]:
    """Returns triangular slabs for each block, and the rows without the blocks' columns."""
    pieces = [*_pieces(one.rows.weights, one.columns, widths), one.rows.offsets[None]]
    skipped = len(stage.widths) * (stage.is_chain and not given.spans)
    widths = [0] * skipped + [*widths[skipped:], 1]
    matrix, count = joined(pieces, widths), sum(widths[:-2])
    if stage.num_blocks == 1 and not stage.num_others and matrix[0].size > count:
        upper = jnp.linalg.qr(matrix.reshape(len(matrix), -1).T, mode="r").T
        top, left = upper[:, :count], upper[count:, count:, None]
    else:
        blocks = jnp.broadcast_to(one.blocks, matrix.shape[-1:])
        top, left = project_out_by_group(matrix, count, blocks, stage.num_blocks)
    if stage.widths[0] > 1 or stage.widths[-1] > 1:
        return [cut(top, widths)], left
    return [
        [None] * (skipped + i) + cut(top[i:, i : i + 1], widths[skipped + i :])
        for i in range(count)
    ], left


def fillers(stage: Stage, dtype: Any) -> list[Slab]:
    """Returns rows that make each place which holds no variable standard normal."""
    slabs, count = [], len(stage.widths)
    for i, flags in enumerate(np.split(stage.by_column == 0, np.cumsum(stage.widths)[:-1])):
        if flags.any():
            pieces: list[Piece] = [None] * (count * (1 + stage.is_chain) + NUM_TRAILING)
            units = np.eye(len(flags), dtype=dtype)[..., None, None] * flags
            pieces[count * stage.is_chain + i] = jnp.asarray(units)
            slabs.append(Slab(pieces))
    return slabs


def take(x: Any, places: Any, axis: int = 0) -> Any:
    """Does what `np.take` does, with zeros for the place past the end."""
    axis %= x.ndim
    if _is_known(x) or not _is_known(places):
        return x.take(places, axis, mode="clip")
    flat, size = places.ravel(), x.shape[axis]
    shape = (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    is_past = flat == size
    is_joined = np.where(is_past[1:], is_past[:-1], np.diff(flat) == 1)
    if not flat.size or (~is_joined).sum() >= _MOST_RUNS:
        padding = [(0, int(i == axis and is_past.any())) for i in range(x.ndim)]
        return jnp.pad(x, padding).take(places.astype(np.int32), axis, mode="clip")
    runs = [
        jnp.zeros((*x.shape[:axis], len(run), *x.shape[axis + 1 :]), x.dtype)
        if run[0] == size
        else jax.lax.slice_in_dim(x, run[0], run[-1] + 1, axis=axis)
        for run in np.split(flat, np.flatnonzero(~is_joined) + 1)
    ]
    return jnp.concatenate(runs, axis).reshape(shape)
