"""Rules for matrix products and factorisations.

A large product goes to BLAS, and a small one is multiplied and summed in the graph. Factorisations
go to LAPACK. Both libraries take their matrices by columns, and every argument by its address.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._util.compat import Equation
from ..errors import Unsupported
from ..graph.arithmetic import apply, convert, select
from ..graph.control import scan
from ..graph.indexing import MOST_UNROLLED, reduce, take, update
from ..graph.loop_order import LANES
from ..graph.nodes import Buffer, LibraryNode, Result, current_graph
from ..graph.stacks import column_indices, constant, full, in_memory, iota, reshape, settled
from ..graph.views import Shape, StridedView, whole
from .translation import rule

_INTEGER = np.dtype(np.int32)
# A product with fewer multiplications than this is over before BLAS has begun, and a much larger
# one is faster there. The value is a round choice.
_LEAST_FOR_BLAS = 2000
# LAPACK works in blocks of at most this many columns, for each of which it wants a spare vector.
# With less room it would take smaller blocks, and be slower.
_BLOCK = 64


def _call(routine: str, dtype: np.dtype, *arguments: Any) -> None:
    """Adds a call of a routine to the graph. `routine` is its name without the type's letter.

    Among the arguments, flags are letters, and `Result`s are those that the routine writes.
    """

    def by_address(x: Any) -> StridedView | Buffer:
        if isinstance(x, str):
            return constant(ord(x), np.uint8)
        if isinstance(x, StridedView):
            return in_memory(_transposed(x))
        return x if isinstance(x, Buffer) else constant(x, _INTEGER if type(x) is int else dtype)

    call = LibraryNode(
        ("s" if dtype == np.float32 else "d") + routine, list(map(by_address, arguments))
    )
    graph = current_graph()
    home = graph.home([*call.operands, *(result.base for result in call.results if result.base)])
    for result in call.results:
        result.steps = [call]
        graph.add(result, home)


def _transposed(matrix: StridedView) -> StridedView:
    return matrix.transpose(range(matrix.ndim)[::-1])


def _overwritten(matrix: StridedView) -> Result:
    """Returns a buffer that begins as `matrix`, by columns, for a routine to overwrite."""
    return Result(matrix.dtype, matrix.size, settled(_transposed(matrix)))


def _matrix(result: Result, rows: int, columns: int) -> StridedView:
    """Returns a view of the matrix that a routine has written by columns."""
    return whole(result, (rows, columns), (1, 0))


def _unless_failed(info: Result, *views: StridedView) -> list[StridedView]:
    """Returns the views, filled with NaN if LAPACK's status `info` is not 0."""
    return [select(apply("eq", whole(info, ()), 0), view, math.nan) for view in views]


def _triangle(matrix: StridedView, comparison: str) -> StridedView:
    """Keeps the entries for which `comparison(row, column)` holds, and sets the others to 0."""
    rows, columns = (iota(n).broadcast(matrix.shape, [a]) for a, n in enumerate(matrix.shape))
    return select(apply(comparison, rows, columns), matrix, 0)


def _for_each(
    fun: Callable[..., Sequence[StridedView]],
    operands: Sequence[StridedView],
    batch: Shape,
    types: Sequence,
) -> list[StridedView]:
    """Maps a function over the leading `batch` axes. `types` has each result's shape and dtype."""
    count, rank = math.prod(batch), len(batch)
    rows = [reshape(x, (count, *x.shape[rank:])) for x in operands]
    flat = [((count, *shape[rank:]), dtype) for shape, dtype in types]
    results = scan(lambda _, row: ([], list(fun(*row))), [], rows, flat, count)[1]
    return [reshape(result, shape) for result, (shape, _) in zip(results, types)]


def _matrix_rule(name: str) -> Callable[[Callable], Callable]:
    """Returns a decorator that registers a function of one matrix as the rule for a batch.

    The function takes the equation's parameters as keywords, and returns a list of views.
    """

    def enter(fun: Callable) -> Callable:
        @rule(name)
        def batched(eqn: Equation, *operands: StridedView) -> Any:
            if not all(x.size and x.dtype.kind == "f" for x in operands):
                raise Unsupported(f"it has {name} of an empty matrix")
            types = [(out.aval.shape, out.aval.dtype) for out in eqn.outvars]
            on_one = functools.partial(fun, **eqn.params)
            results = _for_each(on_one, operands, operands[0].shape[:-2], types)
            return results if eqn.primitive.multiple_results else results[0]

        return fun

    return enter


@rule("dot_general")
def _dot_general(eqn: Equation, x: StridedView, y: StridedView) -> StridedView:
    aval = eqn.outvars[0].aval
    summed, batched = eqn.params["dimension_numbers"]
    # Each operand gets its batch axes first, then its own, and last those that are summed.
    x, y = (
        convert(view, aval.dtype).transpose(
            [*batch, *(a for a in range(view.ndim) if a not in (*batch, *inner)), *inner]
        )
        for view, batch, inner in zip((x, y), batched, summed)
    )
    rank, depth = len(batched[0]), len(summed[0])
    batch, inner = x.shape[:rank], x.shape[x.ndim - depth :]
    m, n = (math.prod(view.shape[rank : view.ndim - depth]) for view in (x, y))
    k = math.prod(inner)
    if aval.dtype.kind == "f" and min(m, n, k) >= LANES and m * n * k >= _LEAST_FOR_BLAS:
        matrices = reshape(x, (*batch, m, k)), reshape(y, (*batch, n, k))
        (product,) = _for_each(_gemm, matrices, batch, [((*batch, m, n), aval.dtype)])
        return reshape(product, aval.shape)
    shape, axes = (*aval.shape, *inner), range(aval.ndim, aval.ndim + depth)
    x = x.broadcast(shape, [*range(x.ndim - depth), *axes])
    y = y.broadcast(shape, [*range(rank), *range(len(shape) - y.ndim + rank, len(shape))])
    if not 0 < k <= MOST_UNROLLED:
        return reduce("add", apply("mul", x, y), axes)
    terms = (
        apply("mul", *(view.column(axes, index).transpose(range(aval.ndim)) for view in (x, y)))
        for index in column_indices(shape, axes)
    )
    return functools.reduce(functools.partial(apply, "add"), terms)


def _gemm(x: StridedView, y: StridedView) -> list[StridedView]:
    """Returns x times the transpose of y.

    BLAS is asked for the transpose of that product. It writes by columns, which gives the product
    by rows.
    """
    (m, k), n = x.shape, y.shape[0]
    (a, flag_a), (b, flag_b) = (
        (_transposed(view), "T") if view.is_contiguous else (view, "N")
        for view in (y, _transposed(x))
    )
    out = Result(x.dtype, m * n)
    sizes = (n, m, k, 1.0, a, a.shape[0], b, b.shape[0], 0.0, out, n)
    _call("gemm", x.dtype, flag_a, flag_b, *sizes)
    return [whole(out, (m, n))]


@_matrix_rule("cholesky")
def _cholesky(a: StridedView, **_: Any) -> list[StridedView]:
    n, factor, info = a.shape[0], _overwritten(a), Result(_INTEGER, 1)
    _call("potrf", a.dtype, "L", n, factor, n, info)
    return _unless_failed(info, _matrix(factor, n, n))


@_matrix_rule("triangular_solve")
def _triangular_solve(
    a: StridedView,
    b: StridedView,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[StridedView]:
    flags = "RL"[left_side], "UL"[lower], "NT"[transpose_a], "NU"[unit_diagonal]
    solution = _overwritten(b)
    _call("trsm", a.dtype, *flags, *b.shape, 1.0, a, a.shape[0], solution, b.shape[0])
    return [_matrix(solution, *b.shape)]


@_matrix_rule("qr")
def _qr(a: StridedView, full_matrices: bool, pivoting: bool, **_: Any) -> list[StridedView]:
    if pivoting:
        raise Unsupported("it has a QR factorisation with pivots")
    (m, n), dtype = a.shape, a.dtype
    k, columns = min(m, n), m if full_matrices else min(m, n)

    def workspace() -> tuple:
        size = _BLOCK * max(n, columns)
        return Result(dtype, size), size, Result(_INTEGER, 1)

    packed, scales = _overwritten(a), Result(dtype, k)
    _call("geqrf", dtype, m, n, packed, m, scales, *workspace())
    reflectors = _matrix(packed, m, n).slice(1, 0, k)
    if columns > k:
        reflectors = update(full((m, m), 0, dtype), lambda q: q.slice(1, 0, k), reflectors)
    q = _overwritten(reflectors)
    _call("orgqr", dtype, m, columns, k, q, m, whole(scales, (k,)), *workspace())
    return [_matrix(q, m, columns), _triangle(_matrix(packed, m, n).slice(0, 0, columns), "le")]


def _finite(a: StridedView) -> tuple[Result, Callable[..., list[StridedView]]]:
    """Returns a buffer of `a` for LAPACK to overwrite, and a function that checks the results.

    LAPACK's iterations may never end on a NaN, so a matrix that is not finite is given to it as
    zeros. The function, `checked(info, *views)`, makes the results NaN then, or if the routine
    failed.
    """
    is_finite = reduce("and", apply("is_finite", a, dtype=bool), (0, 1))

    def checked(info: Result, *views: StridedView) -> list[StridedView]:
        return [select(is_finite, view, math.nan) for view in _unless_failed(info, *views)]

    return _overwritten(select(is_finite, a, 0)), checked


@_matrix_rule("svd")
def _svd(
    a: StridedView, full_matrices: bool, compute_uv: bool, **options: Any
) -> list[StridedView]:
    (m, n), dtype, k = a.shape, a.dtype, min(a.shape)
    if options["subset_by_index"] not in (None, (0, k)):
        raise Unsupported("it asks for some singular values only")
    width, height = (m, n) if full_matrices and compute_uv else (k, k)
    values, u, vt = Result(dtype, k), Result(dtype, m * width), Result(dtype, height * n)
    # LAPACK documents these sizes of workspace. The last term leaves room for its blocks.
    size = 4 * k * k + 7 * k + _BLOCK * (m + n)
    info = Result(_INTEGER, 1)
    work = Result(dtype, size), size, Result(_INTEGER, 8 * k), info
    matrix, checked = _finite(a)
    job = "SA"[full_matrices] if compute_uv else "N"
    _call("gesdd", dtype, job, m, n, matrix, m, values, u, m, vt, height, *work)
    vectors = [_matrix(u, m, width), _matrix(vt, height, n)] if compute_uv else []
    return checked(info, whole(values, (k,)), *vectors)


@_matrix_rule("eigh")
def _eigh(a: StridedView, lower: bool, **options: Any) -> list[StridedView]:
    n, dtype = a.shape[0], a.dtype
    if options["subset_by_index"] not in (None, (0, n)):
        raise Unsupported("it asks for some eigenvalues only")
    size, integers = 1 + 6 * n + 2 * n * n, 3 + 5 * n  # LAPACK documents these as the least.
    info = Result(_INTEGER, 1)
    work = Result(dtype, size), size, Result(_INTEGER, integers), integers, info
    vectors, checked = _finite(_triangle(a, "ge" if lower else "le"))
    values = Result(dtype, n)
    _call("syevd", dtype, "V", "UL"[lower], n, vectors, n, values, *work)
    return checked(info, _matrix(vectors, n, n), whole(values, (n,)))


@_matrix_rule("lu")
def _lu(a: StridedView, **_: Any) -> list[StridedView]:
    m, n = a.shape
    factors, swaps = _overwritten(a), Result(_INTEGER, min(m, n))
    _call("getrf", a.dtype, m, n, factors, m, swaps, Result(_INTEGER, 1))
    pivots = apply("sub", whole(swaps, (swaps.size,)), 1)  # LAPACK counts rows from 1.

    def swap(
        state: list[StridedView], pair: list[StridedView]
    ) -> tuple[list[StridedView], list[StridedView]]:
        (order,) = state
        for place, value in zip(pair, [take(order, [place]) for place in pair[::-1]]):
            order = update(order, lambda x: x, value, [place])
        return [order], []

    (permutation,), _rows = scan(swap, [iota(m)], [iota(swaps.size), pivots], [], swaps.size)
    return [_matrix(factors, m, n), pivots, permutation]
