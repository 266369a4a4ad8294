"""Refuses work that would not fit in memory, and divides the rest into batches that do."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from probprim._util import compat, devices
from probprim._util.errors import usage_error

from .arrays import types_of

# The most numbers in any one array of a batch. A CPU is faster if they stay in its cache.
_AT_ONCE_ON_A_CPU, _AT_ONCE = 2**20, 2**24


def capacity() -> float:
    """The bytes that a run may take, on the device that is to hold it."""
    memory = (devices.default_device().memory_stats() or {}).get("bytes_limit")
    if not memory and hasattr(os, "sysconf"):  # Windows does not say how much it has.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 0.8 * (memory or float("inf"))


def require(num_bytes: float, what: str, remedy: str) -> None:
    if num_bytes > (room := capacity()):
        raise usage_error(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, "
            f"but there are {room / 1e9:,.1f} GB of memory for it.",
            remedy,
        )


def size_of(tree: Any) -> int:
    """In bytes. The leaves may be types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def arrays_of(jaxpr: compat.Jaxpr) -> Iterator[Any]:
    """The type of each array that it computes."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield from (x.aval for x in eqn.outvars if hasattr(x.aval, "dtype"))
        for inner in compat.inner_jaxprs(eqn):
            yield from arrays_of(inner)


def batch_size(fun: Callable, rows: Any) -> int:
    """To how many of the rows `fun` may be applied at once."""
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), types_of(rows))
    largest = max([1, *(x.size for x in arrays_of(jax.make_jaxpr(fun)(row)))])
    most = _AT_ONCE_ON_A_CPU if devices.platform() == "cpu" else _AT_ONCE
    return max(1, min(len(jax.tree.leaves(rows)[0]), most // largest))


def map_in_batches(fun: Callable, rows: jax.Array) -> Any:
    """`vmap`, in batches of one size, so that `fun` is compiled once."""
    if jax.export.is_symbolic_dim(rows.shape[0]):  # An exported program serves any number of rows.
        return lax.map(fun, rows)
    # The inner jit lets the sizes and the loop share one trace.
    fun = jax.jit(fun, inline=True)
    batch = max(n for n in range(1, batch_size(fun, rows) + 1) if len(rows) % n == 0)
    return jax.vmap(fun)(rows) if batch == len(rows) else lax.map(fun, rows, batch_size=batch)
