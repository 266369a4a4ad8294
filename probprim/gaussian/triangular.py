"""One step of a triangular factorisation, for many small least-squares problems side by side.

A step takes some variables out of a sum of squared rows. It finds the Cholesky factor of their
precision, and passes on what is left of the rows, and never a difference of precisions. That
difference would cancel in a funnel's neck, where some rows are far heavier than the others.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from .._util import devices
from ..optimize.gram_schmidt import inverse_root, project_out

# Up to this many columns are written out one by one, since a call of LAPACK would cost more. Beyond
# it, the written-out code grows fast and is slow to compile. The value is a judgement.
WIDEST_UNROLLED = 4
# On an accelerator, a loop over up to this many columns takes fewer launches than the library's
# factorisation does. The value is a round choice.
_WIDEST_LOOPED = 8
# A pivot from the precision must keep this share of its type's digits: ten in float64, and four in
# float32. Otherwise QR is used. This is a judgement: a higher share takes the slow path more often,
# and a lower one lets more rounding into the factor.
_KEPT_DIGITS = 0.64

# A slab ends in two pieces that its stage does not take out: the other variables, and a constant.
NUM_TRAILING = 2

# Some adjacent columns, shaped (column, row, ...), or None where they are known to be zero.
Piece = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slab:
    """Some rows of each problem, cut into pieces. With a `sign` of -1 their squares count against.

    All the slabs of one problem are cut in the same places.
    """

    pieces: list[Piece]
    sign: int = field(default=1, metadata={"static": True})


def eliminate(slabs: Sequence[Slab]) -> tuple[list[Piece] | None, list[Slab]]:
    """Takes the variables of the first piece out of the slabs.

    Returns those variables' rows of the triangular factor, or None if no slab reads them, and the
    slabs that are left without that piece. The squares of both add up to those of the given slabs.
    """
    reading = sorted((x for x in slabs if x.pieces[0] is not None), key=lambda x: -x.sign)
    others = [Slab(x.pieces[1:], x.sign) for x in slabs if x.pieces[0] is None]
    if not reading:
        return None, others
    if all(x.pieces[0].shape[:2] == (1, 1) for x in reading):
        top, left = _by_rotations(reading)
    elif len(reading[0].pieces[0]) == 1:
        top, left = _by_projection(reading)
    else:
        top, left = _at_once(reading)
    return top, others + left


def substitute(slabs: Sequence[Slab], constraint: Sequence[Piece]) -> list[Slab]:
    """Takes out the variables of the first piece, by a `constraint` whose rows must be zero.

    The first piece of the `constraint` is an identity matrix.
    """

    def without(slab: Slab) -> list[Piece]:
        if (first := slab.pieces[0]) is None:
            return slab.pieces[1:]
        changes = [y if y is None else (y[:, :, None] * first).sum(1) for y in constraint[1:]]
        return _differences(slab.pieces[1:], changes)

    return [Slab(without(slab), slab.sign) for slab in slabs]


def scaled(pieces: Sequence[Piece], weight: Any) -> list[Piece]:
    return [x if x is None else x * weight for x in pieces]


def _sum(x: Piece, y: Piece) -> Piece:
    return y if x is None else x if y is None else x + y


def _differences(first: Sequence[Piece], second: Sequence[Piece]) -> list[Piece]:
    """Subtracts pieces, and sets to zero what is only rounding in a piece that may be a pivot.

    Such an entry could be far smaller than the rounding of its derivative, which is divided by it.
    """

    def difference(x: Piece, y: Piece, is_trailing: bool) -> Piece:
        if x is None or y is None or is_trailing:
            return _sum(x, y if y is None else -y)
        left = x - y
        is_rounding = abs(left) < 8 * jnp.finfo(x.dtype).eps * abs(x)
        return lax.select(is_rounding, lax.full_like(left, 0), left)

    flags = (i >= len(first) - NUM_TRAILING for i in range(len(first)))
    return list(map(difference, first, second, flags))


def _by_rotations(slabs: list[Slab]) -> tuple[list[Piece], list[Slab]]:
    """Folds single rows into the first by Givens rotations, in which nothing heavy cancels."""
    (pivot, *top), left = slabs[0].pieces, []
    if len(slabs) == 1:
        direction = jnp.where(pivot < 0, -1, 1).astype(pivot.dtype)
        return scaled(slabs[0].pieces, direction), []
    for slab in slabs[1:]:
        pivot, cosine, sine = _rotation(pivot, slab.pieces[0], slab.sign)
        row, signed = slab.pieces[1:], sine if slab.sign > 0 else -sine
        left.append(Slab(_differences(scaled(row, cosine), scaled(top, sine)), slab.sign))
        top = list(map(_sum, scaled(top, cosine), scaled(row, signed)))
    return [pivot, *top], left


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rotation(a: jax.Array, b: jax.Array, sign: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the root of `a**2 + sign * b**2`, and `a` and `b` over that root."""
    square = a * a + b * b if sign > 0 else (a + b) * (a - b)
    length = lax.sqrt(square)
    inverse = _reciprocal(length)
    return length, lax.select(square == 0, lax.full_like(a, 1), a * inverse), b * inverse


@_rotation.defjvp
def _rotation_jvp(sign: int, primals: tuple, tangents: tuple) -> tuple:
    da, db = tangents
    length, cosine, sine = _rotation(*primals, sign)
    angle = (cosine * db - sine * da) * _reciprocal(length)
    signed = sine if sign > 0 else -sine
    return (length, cosine, sine), (cosine * da + signed * db, -signed * angle, cosine * angle)


def _reciprocal(x: jax.Array) -> jax.Array:
    """Returns 1 / x, or 0 where x is 0."""
    return 1 / lax.select(x == 0, lax.full_like(x, np.inf), x)


def _by_projection(slabs: list[Slab]) -> tuple[list[Piece], list[Slab]]:
    """Projects one column of many rows out of the others.

    The column is normalised only after its products are summed, so that one pass makes them all.
    """

    def inner(number: int) -> Piece:
        terms = [
            slab.sign * (slab.pieces[0] * slab.pieces[number]).sum(1, keepdims=True)
            for slab in slabs
            if slab.pieces[number] is not None
        ]
        return functools.reduce(lax.add, terms) if terms else None

    products = list(map(inner, range(len(slabs[0].pieces))))
    inverse = inverse_root(products[0])
    top = scaled(products, inverse)
    fit = scaled(top[1:], inverse)
    left = [
        Slab(_differences(slab.pieces[1:], scaled(fit, slab.pieces[0])), slab.sign)
        for slab in slabs
    ]
    return top, left


def _at_once(slabs: list[Slab]) -> tuple[list[Piece], list[Slab]]:
    """Takes out several columns, from one matrix that holds all the slabs."""
    firsts = [slab.pieces[0] for slab in slabs]
    count, _, *batch = firsts[0].shape
    widths = [max(0 if x is None else len(x) for x in column) for column in _columns(slabs)]
    matrix = jnp.concatenate([joined(slab.pieces, widths) for slab in slabs], 1)
    signs = np.repeat([slab.sign for slab in slabs], [x.shape[1] for x in firsts])
    num_positive = (signs > 0).sum()
    if math.prod(batch) >= count or (devices.platform() != "cpu" and count <= _WIDEST_LOOPED):
        weights = signs.astype(matrix.dtype).reshape(-1, *[1] * len(batch))
        top, left = project_out(matrix, count, lambda x: (weights * x).sum(1), lambda x: x[:, None])
    else:
        matrix = _as_matrices(matrix)
        top = _top_rows(matrix[..., :num_positive, :], count)
        if num_positive < len(signs):
            top = _downdated(top, matrix[..., num_positive:, :])
        top, left = (jnp.moveaxis(x, (-1, -2), (0, 1)) for x in (top, _left_by(top, matrix)))
    ends = [0, num_positive, len(signs)]
    parts = [(left[:, a:b], sign) for a, b, sign in zip(ends, ends[1:], (1, -1)) if a < b]
    return cut(top, widths), [Slab(cut(x, widths[1:]), sign) for x, sign in parts]


def _columns(slabs: list[Slab]) -> list[tuple[Piece, ...]]:
    return list(zip(*(slab.pieces for slab in slabs)))


def joined(pieces: Sequence[Piece], widths: Sequence[int]) -> jax.Array:
    """Returns the pieces as one array, with zeros in place of None."""
    like = next(x for x in pieces if x is not None)
    return jnp.concatenate(
        [
            jnp.zeros((width, *like.shape[1:]), like.dtype) if x is None else x
            for x, width in zip(pieces, widths)
            if width
        ]
    )


def cut(matrix: jax.Array, widths: Sequence[int]) -> list[Piece]:
    """Returns the pieces of these widths, with None for an empty one."""
    pieces = iter(lax.split(matrix, [x for x in widths if x]) if any(widths) else ())
    return [next(pieces) if width else None for width in widths]


def _as_matrices(piece: jax.Array) -> jax.Array:
    """Reshapes a piece from (column, row, ...) to (..., row, column)."""
    return jnp.moveaxis(piece, (0, 1), (-1, -2))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _top_rows(matrix: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` rows of the triangular factor. A column of zeros gets zeros.

    They come from the precision. Where that has lost its digits they come from a QR factorisation,
    which takes several times as long. An accelerator always uses that, since a branch would wait
    for the host.
    """
    if devices.platform() != "cpu":
        return _by_householder(matrix, count)
    precision = matrix[..., :count].mT @ matrix
    lower = lax.linalg.cholesky(_regular(precision[..., :count]), symmetrize_input=False)
    least = jnp.finfo(matrix.dtype).eps ** (1 - _KEPT_DIGITS) * _diagonal(precision[..., :count])
    return lax.cond(
        (_diagonal(lower) ** 2 > least).all(),
        lambda: _upper(solve_triangular(lower, precision, lower=True)),
        lambda: _by_householder(matrix, count),
    )


def _by_householder(matrix: jax.Array, count: int) -> jax.Array:
    """Returns the first `count` rows of the triangular factor, by a QR factorisation.

    A ridge at the size of rounding keeps dependent columns from having a pivot of zero.
    """
    sizes = jnp.abs(matrix[..., :count]).max(-2)[..., None]
    ridge = jnp.where(sizes == 0, 1, jnp.finfo(matrix.dtype).eps * sizes)
    whole = jnp.concatenate([ridge * np.eye(count, matrix.shape[-1], dtype=bool), matrix], -2)
    top = jnp.linalg.qr(whole, mode="r")[..., :count, :]
    return top * jnp.sign(sizes * _diagonal(top[..., :count])[..., None])


@_top_rows.defjvp
def _top_rows_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Returns the top rows and their tangent.

    The rows are Q'A. The change in Q is the rotation that keeps them triangular, and a tilt.
    """
    (matrix,), (change,) = primals, tangents
    top = _top_rows(matrix, count)
    divided = functools.partial(lax.linalg.triangular_solve, _regular(top[..., :count]))
    direct = divided(matrix[..., :count]).mT @ change
    turn = jnp.where(np.tri(count, count, -1, bool), divided(direct[..., :count]), 0)
    tilt = divided(_left_by(top, matrix).mT @ change[..., :count]).mT
    padding = [(0, 0)] * (top.ndim - 1) + [(count, 0)]
    return top, direct + (turn.mT - turn) @ top + jnp.pad(tilt, padding)


def _downdated(top: jax.Array, negative: jax.Array) -> jax.Array:
    """Returns the top rows once the squares of the `negative` rows have been taken away."""
    count = top.shape[-2]
    white = lax.linalg.triangular_solve(_regular(top[..., :count]), negative[..., :count]).mT
    lower = jnp.linalg.cholesky(jnp.eye(count) - white @ white.mT)
    return _upper(solve_triangular(lower, top - white @ negative, lower=True))


def _left_by(top: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns the other columns, less their least-squares fit by those that `top` takes out."""
    count = top.shape[-2]
    fit = solve_triangular(_regular(top[..., :count]), top[..., count:])
    return matrix[..., count:] - matrix[..., :count] @ fit


def _upper(matrix: jax.Array) -> jax.Array:
    return jnp.where(np.tri(matrix.shape[-2], matrix.shape[-1], -1, bool), 0, matrix)


def _diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-2)


def _regular(matrix: jax.Array) -> jax.Array:
    """Returns a square matrix with 1 in place of each zero on its diagonal."""
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool) & (matrix == 0), 1, matrix)


def pivots(diagonal_piece: jax.Array) -> jax.Array:
    """Returns the diagonal of a triangular piece, shaped (row, ...)."""
    if len(diagonal_piece) == 1:
        return diagonal_piece[0]
    return jnp.moveaxis(_diagonal(_as_matrices(diagonal_piece)), -1, 0)


def times(piece: jax.Array, values: jax.Array) -> jax.Array:
    """Returns the product of a piece with values shaped (column, ...)."""
    return (piece * values[:, None]).sum(0)


def divided_by(diagonal_piece: jax.Array, right: jax.Array) -> jax.Array:
    """Returns the values that a triangular piece takes to `right`, which is shaped (row, ...)."""
    if len(right) == 1:
        return right / diagonal_piece[0]
    solution = solve_upper(_as_matrices(diagonal_piece), jnp.moveaxis(right, 0, -1)[..., None])
    return jnp.moveaxis(solution[..., 0], -1, 0)


def solve_upper(upper: jax.Array, right: jax.Array) -> jax.Array:
    """Solves a stack of triangular systems. `right` is a stack of matrices too."""
    size = upper.shape[-1]
    if size > WIDEST_UNROLLED:
        return solve_triangular(upper, right)
    rows: dict[int, jax.Array] = {}
    for i in reversed(range(size)):
        known = sum(upper[..., i, j, None] * row for j, row in rows.items())
        rows[i] = (right[..., i, :] - known) / upper[..., i, i, None]
    return jnp.stack([rows[i] for i in range(size)], -2)
