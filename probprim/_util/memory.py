"""Refuses work that would not fit in memory, and divides the rest into batches that do."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from . import compat, devices
from .errors import usage_error

# The most numbers in any one array of a batch, on a CPU and elsewhere. Both are round choices.
# Smaller batches take more turns of the loop. Larger ones take more memory, and a CPU is faster if
# they stay in its cache.
_AT_ONCE_ON_A_CPU, _AT_ONCE = 2**20, 2**24
# The share of the free memory that a result may take, a judgement. The rest is for the work on the
# result. A larger share risks running out, and a smaller one refuses runs that would fit.
_USABLE_SHARE = 0.8
# A request for no more bytes than this round number is granted without the system calls that would
# find the limits.
_TRIFLE = 2**20
# Where the system's files are read from.
_ROOT = Path("/")


def capacity() -> float:
    """Returns the bytes that a run may take, on the device that is to hold it."""
    on_device = (devices.default_device().memory_stats() or {}).get("bytes_limit")
    return _USABLE_SHARE * (on_device or max(0.0, min(_room_under_each_limit(), default=math.inf)))


def _room_under_each_limit() -> Iterator[float]:
    """Yields what this process has left of the machine's memory, and under each limit on it."""
    if not hasattr(os, "sysconf"):  # Windows does not say how much it has.
        return
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    pages = _read("proc/self/statm").split() or ["0"] * 6
    mapped, resident, written = (page * int(pages[i]) for i in (0, 1, 5))
    for limit in (page * os.sysconf("SC_PHYS_PAGES"), *_limits_of_control_groups()):
        yield limit - resident
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, written)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - used


def _limits_of_control_groups() -> Iterator[int]:
    """Yields the limit of the process's cgroup, as in a container, and of each group above it."""
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            folder, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # This is the first version of cgroups.
            folder, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            limit = _read(f"{folder}{group}/{name}").strip()
            if limit.isdigit():
                yield int(limit)


def _read(path: str) -> str:
    """Returns the text of a system file, which is empty if this system lacks it."""
    try:
        return (_ROOT / path).read_text()
    except OSError:
        return ""


def require(num_bytes: float, what: str, remedy: str) -> None:
    """Raises an error, which says that `what` would take too much, if `num_bytes` do not fit."""
    if num_bytes <= _TRIFLE:
        return
    room = capacity()
    if num_bytes > room:
        raise usage_error(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, "
            f"but there are {room / 1e9:,.1f} GB of memory for it.",
            remedy,
        )


def size_of(tree: Any) -> int:
    """Returns the bytes in a tree of arrays, or of their types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def arrays_of(jaxpr: compat.Jaxpr) -> Iterator[Any]:
    """Yields the type of each array that the jaxpr computes."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield from _arrays_made_by(eqn)


def _arrays_made_by(eqn: compat.Equation) -> Iterator[Any]:
    yield from (x.aval for x in eqn.outvars if hasattr(x.aval, "dtype"))
    for inner in compat.inner_jaxprs(eqn):
        yield from arrays_of(inner)


def _largest_array_of_a_row(closed: compat.Jaxpr) -> int:
    """Returns the size of the largest array that depends on the jaxpr's arguments.

    The other arrays do not grow with a batch, since its rows share them.
    """
    jaxpr, _ = compat.open_jaxpr(closed)
    varying, sizes = set(jaxpr.invars), [1, *(x.aval.size for x in jaxpr.outvars)]
    for eqn in jaxpr.eqns:
        if any(not isinstance(x, core.Literal) and x in varying for x in eqn.invars):
            varying.update(eqn.outvars)
            sizes += [x.size for x in _arrays_made_by(eqn)]
    return max(sizes)


def batch_size(fun: Callable, rows: Any) -> int:
    """Returns how many rows `fun` may be applied to at once, if all batches have one size."""
    types = [
        x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in jax.tree.leaves(rows)
    ]
    row = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in types]
    jaxpr = jax.make_jaxpr(fun)(jax.tree.unflatten(jax.tree.structure(rows), row))
    most = _AT_ONCE_ON_A_CPU if devices.platform() == "cpu" else _AT_ONCE
    count = max(1, types[0].shape[0])
    largest = min(count, max(1, most // _largest_array_of_a_row(jaxpr)))
    # A size that divides the rows is worth some more batches, since no row is then done twice.
    divisors = (size for size in range(largest, largest // 4, -1) if count % size == 0)
    return next(divisors, math.ceil(count / math.ceil(count / largest)))


def map_in_batches(fun: Callable, rows: Any) -> Any:
    """Returns `vmap(fun)(rows)`, computed in batches that are written straight into the result.

    Unlike `lax.map`, it copies no result to join on a last batch, or under a `vmap`.
    """
    count = jax.tree.leaves(rows)[0].shape[0]
    if jax.export.is_symbolic_dim(count):  # An exported program serves any number of rows.
        return lax.map(fun, rows)
    # The inner jit lets the sizes and the loop share one trace.
    fun = jax.jit(fun, inline=True)
    batch = batch_size(fun, rows)
    if batch >= count:
        return jax.vmap(fun)(rows)

    def results_from(start: Any) -> Any:
        return jax.vmap(fun)(
            jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, batch), rows)
        )

    def add_batch(number: jax.Array, results: Any) -> Any:
        # The last batch may overlap the one before, so that all have one shape.
        start = jnp.minimum(number * batch, count - batch)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, results_from(start))

    # These results are never computed. They give the zeros their type, with its mesh of devices.
    zeros = jax.tree.map(
        lambda x: jnp.broadcast_to(jnp.zeros_like(x[:1]), (count, *x.shape[1:])), results_from(0)
    )
    return lax.fori_loop(0, math.ceil(count / batch), add_batch, zeros)
